"""Says why a step was compiled twice for the same shapes and static values. The `recompile` check calls this."""

import itertools
from collections.abc import Iterator

from deskpod.analysis import places, tried_fixes
from deskpod.analysis.call_stack import Stack
from deskpod.analysis.check import Kind
from deskpod.analysis.costs import CostedProgram, JobCost
from deskpod.analysis.history import History
from deskpod.findings import Finding, Location
from deskpod.record.events import CompileBegan, Event, LoopSeen, Operand, PodCompiled, PodLaunched

MAKE_IT_ONCE = "create the function and call jax.jit on it once, outside the loop"

_MOST_COMPARED = 64
_UNPLACED = "on no mesh"

_Cause = tuple[str, list[Location], str]  # what changes, its lines, and the fix


class SecondCompiles:
    """Hears host 0's events."""

    def __init__(self, run: History) -> None:
        self._run = run
        self._began: dict[tuple[str, str], list[CompileBegan]] = {}
        self._compiled: dict[tuple[str, str], list[PodCompiled]] = {}
        self._launched_at: dict[str, float] = {}  # the latest time that is known, by program

    def observe(self, event: Event) -> None:
        match event:
            case CompileBegan() if len(self._began.get((event.function, event.defined_at), ())) < _MOST_COMPARED:
                self._began.setdefault((event.function, event.defined_at), []).append(event)
            case PodCompiled(status="ok"):
                self._compiled.setdefault((event.function, event.defined_at), []).append(event)
            case PodLaunched():
                self._launched_at[event.program] = event.time
            case LoopSeen():
                self._launched_at |= {work.program: event.time for work in event.work}

    def findings(self, kind: Kind) -> Iterator[Finding]:
        job = JobCost(self._run)
        for step in (each for each in job.programs if job.is_step(each) and each.cost.flops):
            function = step.event.function, step.event.defined_at
            compiles = zip(self._began.get(function, ()), self._compiled.get(function, ()), strict=False)
            for (first, one), (second, other) in itertools.combinations(compiles, 2):
                if _differ_in_dtype(first, second) and one.program in self._run.launched_again:
                    continue  # a type that drifts does so in the first launch
                if _shapes(first) == _shapes(second) and self._replaces(other, one, first.operands != second.operands):
                    yield _explain(kind, job, step, first, second)

    def _replaces(self, later: PodCompiled, earlier: PodCompiled, has_other_operands: bool) -> bool:
        """A job may well use one function for two things, as for a model and its reference."""
        if later.program == earlier.program or not has_other_operands:
            return later.program == earlier.program
        is_same_code = abs(later.operations - earlier.operations) <= max(2, earlier.operations / 50)
        is_still_used = self._launched_at.get(earlier.program, 0) > later.time
        sites = {self._run.hosts[0].stack(each.stack).site for each in (later, earlier)}
        is_for_good = len(sites) == 1 or later.program in self._run.launched_again
        return is_same_code and later.has_gradient == earlier.has_gradient and is_for_good and not is_still_used


def _explain(kind: Kind, job: JobCost, step: CostedProgram, first: CompileBegan, second: CompileBegan) -> Finding:
    run = job.run
    changed = [pair for pair in zip(first.operands, second.operands, strict=True) if pair[0] != pair[1]]
    stacks = [run.hosts[0].stack(each.stack) for each in (first, second)]
    what, lines, fix = _of_arguments(job, step, stacks[0], changed) if changed else _of_same(step)
    if any(stack.called and stack.called.function == "compile" for stack in stacks):
        what, lines, fix = _ahead_of_time(step) or (what, lines, fix)
    lines += places.at(run, stacks[0], step.hosts, "it is compiled here")
    lines += places.with_callers(run, stacks[1], step.hosts, "and again here", most=1)
    rows = [(before.name, f"{_text(before)}, and then {_text(after)}") for before, after in changed[:2]]
    lost = f"a compile took {step.event.seconds:.1f} s here, and each keeps its own buffers and code"
    summary = f"`{step.name}` compiles twice for the same shapes: {what}"
    return step.finding(kind, summary, lines, f"{places.columns(rows)}\n{lost}".strip(), fix=fix)


def _shapes(event: CompileBegan) -> list[tuple[str, str]]:
    """With the values of static arguments."""
    return [
        (each.name, each.layout if each.type == "static" else each.type.partition("[")[2].removesuffix(" weak"))
        for each in event.operands
    ]


def _differ_in_dtype(first: CompileBegan, second: CompileBegan) -> bool:
    one, other = ([each.type.partition("[")[0] for each in event.operands] for event in (first, second))
    return one != other


def _text(operand: Operand) -> str:
    return f"{operand.type} {operand.layout or _UNPLACED}"


def _of_same(step: CostedProgram) -> _Cause:
    lines = tried_fixes.jitted_at(step) + places.definition(step.run, step.event.defined_at, step.hosts)
    fix = (
        f"{MAKE_IT_ONCE}. If the job does, call it under the same mesh and settings each time, with arguments that "
        "are all on the mesh already"
    )
    return "the program is the very same, but JAX does not know the call again", lines, fix


def _ahead_of_time(step: CostedProgram) -> _Cause | None:
    """An argument's mesh is part of its type, whatever `in_shardings` says."""
    bare = [
        places.line_of(step.run, file, call.lineno, step.hosts, "this has no sharding")
        for file, call in places.calls_to(step.run, "ShapeDtypeStruct")
        if all(keyword.arg != "sharding" for keyword in call.keywords)
    ]
    fix = "give ShapeDtypeStruct the real argument's sharding, or call what `compile()` has returned"
    return ("it is compiled ahead of time for other arguments than it gets", bare[:2], fix) if bare else None


def _of_arguments(job: JobCost, step: CostedProgram, called: Stack, changed: list[tuple[Operand, Operand]]) -> _Cause:
    before, after = changed[0]
    aspect = "sharding" if before.type == after.type else "type"
    more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
    what = f"the {aspect} of `{before.name}`{more} changes"
    same = (each for each in job.programs if each.event.defined_at == step.event.defined_at)
    first = next((each for each in same if each.stack.site == called.site), step)
    is_used = any(port.name == before.name for port in first.cost.arguments)
    made = tried_fixes.where_made(job, first, before.name)[:3] if is_used else []
    if aspect == "type":
        return what, made, f"keep it {before.type} or {after.type}: give it a dtype, and cast what replaces it"
    was_split = "'" in before.layout.partition(" on mesh")[0]
    if was_split and any(port.type == before.type for port in first.cost.results):  # the step has changed it
        lines = tried_fixes.out_shardings(first) or tried_fixes.jitted_at(first)
        return what, lines + made[:1], f"have the step return it as it came, {before.layout}, with out_shardings"
    return what, made, f"make it {after.layout} from the first call on, with jax.device_put or out_shardings"
