"""Renders the results of `reduce` and `bisect`, for `cli`."""

from pathlib import Path

from rich.text import Text

from deskpod.reduce.bisection import Bisection
from deskpod.reduce.reduction import Reduction
from deskpod.views.safe_text import harmless
from deskpod.views.terminal import labelled

_KEPT_SHOWN = 20
_ENDINGS = {"budget": ", until the budget ran out", "interrupted": ", until it was interrupted"}
_CHANGES = {"fails": "begins to fail", "passes": "passes", "other": "fails in another way"}


def render_reduction(result: Reduction, out: Path) -> Text:
    text, reproducer = Text(), result.reproducer
    if reproducer is None:
        what = (
            f"{result.source} compiles"
            if result.programs_tried == 1
            else f"all {result.programs_tried} programs compile"
        )
        text.append_text(labelled("no failure", f"{what} with {result.compiler} of JAX {result.jax}", "bold green", ""))
        advice = "Nothing was written. For another compiler or release, give --pod or --jax."
        return text.append(f"  {advice}\n")
    how = f"in {result.calls} compiles and {result.seconds:.0f} s{_ENDINGS.get(result.ending, '')}"
    text.append_text(
        labelled("reduced", f"from {result.operations_before} operations to {result.operations}, {how}", "bold", "")
    )
    text.append_text(labelled("program", str(result.source), "dim"))
    text.append_text(labelled("failure", reproducer.error, "bold red"))
    text.append_text(labelled("where", f"{result.compiler} of JAX {result.jax}, {reproducer.where}", "dim"))
    if reproducer.workaround:
        text.append_text(
            labelled("workaround", "your program compiles with this beside its flags; check its results:", "bold green")
        )
        text.append(f"      {harmless(reproducer.flag)}\n", "bold")
    elif reproducer.in_pass and result.ending != "interrupted":
        text.append_text(labelled("workaround", "none found by disabling one of the last passes", "dim"))
    if result.kept:
        why = "had to stay for the failure to stay" if result.ending == "finished" else "is still in the program"
        text.append_text(labelled("review before you share it", f"this {why}, and may be yours", "bold yellow"))
        text.append("".join(f"      {harmless(secret[:200])}\n" for secret in result.kept[:_KEPT_SHOWN]))
        text.append(f"      and {len(result.kept) - _KEPT_SHOWN} more\n" if result.kept[_KEPT_SHOWN:] else "")
    else:
        text.append_text(
            labelled("anonymous", "none of your names or constants is left; its operations and shapes are", "dim")
        )
    if result.unproved:
        text.append_text(
            labelled("problem", f"repro.py was not seen to fail the same way: {result.unproved}", "bold red")
        )
    proved = "" if result.unproved else " (run once: it fails the same way)"
    return text.append_text(labelled("written", f"{out}: ISSUE.md, program.mlir and repro.py{proved}", "dim"))


def render_bisection(result: Bisection) -> Text:
    text = Text()
    for version, label in result.versions.items():
        error = harmless(" ".join(result.errors.get(version, "").split()))
        text.append(f"{version:<9} ").append(f"{label:<7}", {"fails": "red", "passes": "green"}.get(label, "yellow"))
        text.append(f" {error if len(error) <= 62 else error[:59] + '...'}".rstrip() + "\n", "dim")
    text.append("\n")
    for change in result.changes:
        what = "mended" if (change.before, change.now) == ("fails", "passes") else _CHANGES[change.now]
        text.append_text(labelled(what, f"in {change.at}, after {change.after}", "bold", ""))
    labels = set(result.versions.values())
    if "fails" not in labels:
        why = (
            "every release passes"
            if labels == {"passes"}
            else "it fails only for lack of a package, a name or a parser"
        )
        text.append_text(
            labelled("no failure", why + ("; --with adds packages" if "other" in labels else ""), "bold", "")
        )
    elif not result.changes:
        text.append_text(labelled("no change", "every release tried fails in the same way", "bold", ""))
    for version, why in result.skipped.items():
        text.append_text(labelled("skipped", f"{version} cannot be installed: {why}", "yellow"))
    if result.not_tried:
        text.append_text(labelled("not tried", f"{', '.join(result.not_tried)} (--all tries them)", "dim"))
    return text
