"""Finds work that a program need not do: products of which it keeps little or nothing, and copies of arguments."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from deskpod.programs import dataflow, work
from deskpod.programs.dataflow import ELEMENTWISE, MOVES, SLICES, SPREADS
from deskpod.programs.hlo import Op
from deskpod.programs.program import Program, Runs
from deskpod.programs.schedule import Schedule
from deskpod.record.costs import Copy, Discard, Port

_MOST_SLICED = 1 / 4
_REARRANGES = frozenset([*MOVES, *SLICES, "concatenate", "pad", "dynamic-update-slice", "scatter", "broadcast"])
_HOLDS = ("parameter", "constant", "tuple", "select", "compare", "iota")


def _lines(op: Op) -> tuple[tuple[str, int], ...]:
    return tuple(frame[:2] for frame in op.frames)


def discards(program: Program, schedule: Schedule) -> Iterator[Discard]:
    """Products of which only a small slice is used. The compiler computes all of them first."""
    if program.written is None:
        return
    runs, seconds = Runs(program.written), defaultdict[Hashable, float](float)
    for (op, activity), spent in schedule.spent.items():
        seconds[_lines(op)] += spent if activity == "compute" and not op.is_backward else 0
    flops = defaultdict[Hashable, float](float)  # the layers of a loop in Python all have the same lines
    for op, times in runs:
        flops[_lines(op)] += 0 if op.is_backward else times * work.flops(op)
    for op, times in runs:
        if op.opcode != "dot" or op.is_backward or not op.frames or seconds[_lines(op)] < schedule.seconds / 100:
            continue
        found = list(dataflow.uses((op, ()), lambda user, _: user.opcode in MOVES | ELEMENTWISE))
        parts = [user for user, position in found if user and not position and user.opcode in SLICES | {"gather"}]
        is_in_unknown_loop = runs.has_unknown_trips and any(each.computation is not op.computation for each in parts)
        if not parts or len(parts) < len(found) or is_in_unknown_loop:
            continue
        kept = sum(each.array().size * runs.of.get(each.computation, 0) for each in parts) / times / op.array().size
        if kept <= _MOST_SLICED:
            cut = parts[0]
            while not cut.frames and cut.computation.callers:  # within one of JAX's own functions
                cut = cut.computation.callers[0]
            lines = program.at(op.frames), program.at(cut.frames)
            own = seconds[_lines(op)] * times * work.flops(op) / flops[_lines(op)]
            yield Discard(str(op.array()), str(parts[0].array()), *lines, (1 - kept) * own)


def _is_a_gradient(op: Op) -> bool:
    """Within a scan, only the loop's own label says so."""
    made = [each for each, _ in dataflow.lineage((op, ()))]
    return any(each.is_backward for each in (*made, *made[-1].computation.callers, *op.operands[:1]))


def zeroed_gradients(program: Program) -> list[Op]:
    """The products of zero with a gradient that nothing else uses, the largest first."""
    found = []
    for op in program.written.ops.values() if program.written else ():
        if op.opcode == "multiply" and not op.is_backward and "jvp(" not in op.label:
            for zero, other in (op.operands, op.operands[::-1]):
                is_zeroed = dataflow.lineage((zero, ()), SPREADS)[-1][0].is_zero and _is_a_gradient(other)
                if is_zeroed and all(user is op for user, _ in dataflow.uses((other, ()))):
                    found.append(op)
    return sorted(found, key=lambda op: -op.array().bytes)


def _only_rearranges(kernel: Op) -> bool:
    """Arithmetic on its indices does not count. To widen a type is how quantised weights are used."""
    size = max(array.size for _, array in kernel.arrays())
    large = [op for op in work.parts_of(kernel) if op.array().size > size / 16 and op.opcode not in _HOLDS]
    widens = any(op.opcode == "convert" and op.array().bits > op.operands[0].array().bits for op in large)
    done = {op.opcode for op in large}
    is_compilers_layout = "transpose" in done and not done & {"concatenate", "broadcast", "convert"}
    return done <= _REARRANGES and not widens and not is_compilers_layout


def copies(program: Program, schedule: Schedule, results: list[Port]) -> list[Copy]:
    if any(op.is_backward for op, _ in program.runs):
        return []
    result_sizes = {port.bytes for port in results}
    donated = {port.bytes for port in results if port.is_donated}
    states = {op.array(index): (op, index) for op, index in program.names if op.array(index).bytes in donated}
    found: dict[Hashable, Copy] = {}
    for (op, activity), seconds in schedule.spent.items():
        if activity != "memory" or not op.operands or not _only_rearranges(op):
            continue
        source = max(op.operands, key=lambda operand: operand.array().bytes)
        argument, copy = dataflow.lineage((source, ()), _REARRANGES - {"dynamic-update-slice"})[-1], op.arrays()[0][1]
        if argument[0].opcode == "dynamic-update-slice":  # of a state, in place
            argument = dataflow.lineage((argument[0].operands[0], ()), _REARRANGES)[-1]
        if not program.names.get(argument):  # a scan stacks its ys in an array of its own
            argument = states.get(copy, argument)
        if program.names.get(argument):
            at = program.at(op.frames or dataflow.frames_of_user((op, op.arrays()[0][0])))
            is_state = argument[0].array(argument[1]).bytes in result_sizes
            if not is_state and any(part.opcode == "dynamic-slice" for part in work.parts_of(op)):
                continue  # as a scan takes each layer
            is_repeated = copy.size >= 2 * sum(operand.array().size for operand in op.operands) * 0.9
            row = Copy(program.names[argument], str(copy), is_state, is_repeated, at, 0)
            found.setdefault((at, is_state), row).seconds += seconds
    return sorted(found.values(), key=lambda copy: -copy.seconds)
