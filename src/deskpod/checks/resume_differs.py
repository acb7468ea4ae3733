"""`resume-differs`: after `--restart`, the job does not go on from a state and a batch that it had before.

The run before the drill stands for an unbroken one, as far as it came. `reporting.drill_log` calls this with both runs'
checksums.
"""

import itertools

from deskpod.analysis import Finding, Kind
from deskpod.findings import States

KIND = Kind("resume-differs", "error", "Every restart then trains another model than an unbroken run would.")

_Sums = list[int | None]
NOTHING_COMPARED = "whether the job resumed with the right values: no function's state is one that the first run had"

_NAMED = 3


def _totals(launches: list[dict[int, _Sums]], hosts: int) -> list[_Sums]:
    """Up to the first launch that some host has not come to."""
    whole = itertools.takewhile(lambda shares: len(shares) == hosts, launches)
    return [
        [None if None in leaf else sum(leaf) % (1 << 64) for leaf in zip(*shares.values(), strict=False)]
        for shares in whole
    ]


def _finding(after: States, summary: str, evidence: str, fix: str) -> Finding:
    return Finding(
        KIND.name, "error", list(range(after.hosts)), summary, after.locations, evidence, KIND.explanation, fix
    )


def _names(after: States, positions: list[int]) -> str:
    names = [f"`{after.names[n]}`" if n < len(after.names) else f"input {n}" for n in positions[:_NAMED]]
    return ", ".join(names) + f" and {len(positions) - _NAMED} more" * (len(positions) > _NAMED)


def _compare(function: str, before: States, after: States) -> Finding | bool | None:
    """It gives True if the runs agree, False if they cannot be compared, and None if the function has no state."""
    inputs, outputs = _totals(before.inputs, before.hosts), _totals(before.outputs, before.hosts)
    resumed = _totals(after.inputs, after.hosts)
    if len({len(each) for each in (*inputs, *resumed)}) != 1 or not resumed:
        return False
    state = {  # for each input, the result that it comes from
        position: given.index(now)
        for earlier, given, later in zip(inputs, outputs, inputs[1:], strict=False)
        for position, (was, now) in enumerate(zip(earlier, later, strict=True))
        if now != was and now in given and position not in after.counters
    }
    # The state before each launch, and after the last. A job may change some of it between launches.
    states = [{n: each[n] for n in state} for each in inputs]
    states += [{n: outputs[-1][result] for n, result in state.items()}] * (len(outputs) == len(inputs))
    kept = [sum(resumed[0][n] == each[n] != states[0][n] for n in state) for each in states]
    step = max(range(len(states)), key=lambda number: (kept[number], number)) if any(kept) else 0
    lost = [n for n in state if resumed[0][n] != states[step][n]] if states else []
    if not state:
        return None
    if not step and lost:
        return False
    if lost:
        fresh = all(resumed[0][n] == states[0][n] for n in lost)
        return _finding(
            after,
            f"the restart resumes `{function}` after step {step}, but with another {_names(after, lost)}",
            "that is as it was at the very start" if fresh else "the rest of the state is as it was",
            "save and restore it with the rest of the state, at the same step and in its own dtype",
        )
    for number, given in enumerate(resumed[: len(inputs) + 1 - step], step):
        for position in (n for n in range(len(given)) if n not in state and n not in after.counters):
            if found := _moved(
                before, after, [each[position] for each in inputs], number, position, given[position], step
            ):
                return _finding(
                    after,
                    f"the restart gives step {number + 1} of `{function}` "
                    f"the {_names(after, [position])} of step {found}",
                    "",
                    "go on after the step that was saved, and restore the data's position and the key too",
                )
    return True


def _moved(
    before: States, after: States, earlier: _Sums, number: int, position: int, now: int | None, step: int
) -> int | None:
    """The other step whose batch or key this is. One that is merely new may be drawn without a seed."""
    if now not in earlier or len(set(earlier)) == 1:
        return None
    if number < len(earlier):
        return None if earlier[number] == now else earlier.index(now) + 1
    # The first run has not come this far, but the host that was stopped may have. Otherwise an epoch may have begun.
    shares = before.inputs[number] if number < len(before.inputs) and before.hosts == after.hosts else {}
    differs = any(sums[position] != after.inputs[number - step][host][position] for host, sums in shares.items())
    return earlier.index(now) + 1 if differs or (earlier[-1] == now and earlier.count(now) == 1) else None


def compare(before: dict[str, States], after: dict[str, States]) -> tuple[list[Finding], list[str]]:
    """The first difference, and what could not be compared."""
    results = {name: _compare(name, before[name], states) for name, states in after.items() if name in before}
    if findings := [result for result in results.values() if isinstance(result, Finding)]:
        return findings[:1], []
    if not any(results.values()):
        return [], [NOTHING_COMPARED]
    unknown = [name for name, result in results.items() if result is False]
    return [], [
        f"whether `{name}` resumed with the right values: the first run never had its state" for name in unknown
    ]
