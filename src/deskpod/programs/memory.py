"""Describes a program's arguments and results, what is live at its peak, and how its memory goes.

Arguments, results and constants have their memory throughout. Temporaries share one block, and the compiler's trace
of that block says when each comes and goes.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from deskpod.programs import dataflow
from deskpod.programs.dataflow import MOVES, SLICES
from deskpod.programs.hlo import HOST_MEMORY, Block, Buffer, Op, Sharding, Value
from deskpod.programs.program import Program, from_the_end
from deskpod.record.costs import MemoryUse, Port, Role

_GATHERS = ("all-gather", "all-gather-start")

_Place = tuple[Block, int]  # with an offset

_POINTS = 200
_LEAST_PADDING = 1.1
_STACKING = frozenset(["dynamic-update-slice"])


def _port(program: Program, value: Value, name: str, sharding: Sharding | None, at: int) -> Port:
    array = value[0].array(value[1])
    splits = sharding.splits(len(array.shape)) if sharding else []
    factors = [split.size for split in splits] or [1] * len(array.shape)
    whole = array._replace(shape=tuple(side * factor for side, factor in zip(array.shape, factors, strict=True)))
    return Port(name, str(whole), program.mesh.describe(splits), array.bytes, math.prod(factors), at)


def for_each(items: Sequence[Any], count: int, missing: Any) -> list[Any]:
    """XLA gives one item for all of a program's arguments or results, or one for each."""
    return [items[0]] * count if len(items) == 1 else from_the_end(items, count, missing)


def arguments_of(program: Program) -> dict[Value, Port]:
    count, module = len(program.names), program.module
    donated = {block.parameter for block in module.blocks if block.is_result}
    shardings = for_each(module.argument_shardings, count, None)
    freedoms, ports = for_each(program.lowered.settings.free_inputs, count, False), {}
    for (value, name), sharding, is_free in zip(program.names.items(), shardings, freedoms, strict=True):
        ports[value] = port = _port(program, value, name, sharding, program.at(dataflow.frames_of_user(value)))
        port.is_free, port.is_donated = is_free, (value[0].parameter_number, *value[1]) in donated
        users = dataflow.uses(value, lambda op, position: op.opcode in MOVES | SLICES or op.opcode in _GATHERS)
        port.is_multiplied = any(op and (dataflow.is_product(op) or (op.opcode, n) == ("gather", 0)) for op, n in users)
        direct = [op for op, _ in dataflow.uses(value, lambda op, position: op.opcode in MOVES)]
        port.is_only_sliced = bool(direct) and all(op and _takes_own_part(op) for op in direct)
    return ports


def _takes_own_part(op: Op) -> bool:
    """Whether this is the partitioner's slice, which begins where the device's number says."""
    pending, seen = op.operands[1:] if op.opcode == "dynamic-slice" else [], set()
    for each in pending:
        maker = dataflow.definition((each, ()))[0]
        if maker.opcode == "partition-id":
            return True
        pending += [operand for operand in maker.operands if operand not in seen and operand.array().size == 1]
        seen.update(maker.operands)
    return False


def results_of(program: Program) -> dict[Value, Port]:
    root, written, ports = program.module.entry.root, program.written, {}
    values = [(root, index) for index, _ in root.arrays()]
    names = from_the_end(program.lowered.results, len(values), "")
    shardings = for_each(program.module.result_shardings, len(values), None)
    freedoms = for_each(program.lowered.settings.free_outputs, len(values), False)
    for value, name, sharding, is_free in zip(values, names, shardings, freedoms, strict=True):
        ports[value] = port = _port(program, value, name, sharding, program.at(dataflow.frames_of_maker(value)))
        port.is_free, port.is_computed = is_free, program.argument_behind(value) is None
        made = dataflow.lineage(value, SLICES | _STACKING)
        if made[-1] in program.names and any(op.opcode in _STACKING for op, _ in made):
            is_same = str(made[-1][0].array(made[-1][1])) == str(root.array(value[1]))
            port.restacks = program.names[made[-1]] if is_same else ""
    if written and len(own := written.entry.root.arrays()) == len(ports):
        for port, (index, _) in zip(ports.values(), own, strict=True):
            if constraint := dataflow.constraint_on((written.entry.root, index)):
                port.constrained_at = program.at(constraint.frames)
    return ports


def _blocks_on_device(program: Program) -> list[Block]:
    """A TPU's other spaces are its small memories, and a GPU's are parts of the main one."""
    blocks = [block for block in program.module.blocks if block.buffers and not block.is_thread_local]
    if program.pod.platform == "gpu":
        return [block for block in blocks if block.space != HOST_MEMORY]
    return [block for block in blocks if not block.space]


def peak_bytes(program: Program) -> int:
    return sum(block.size for block in _blocks_on_device(program))


class Memory:
    def __init__(self, program: Program, arguments: dict[Value, Port], results: dict[Value, Port]) -> None:
        self._program, self._arguments = program, arguments
        self._results = {dataflow.lineage(value)[-1]: port for value, port in results.items()}
        self._results |= {dataflow.definition(value): port for value, port in results.items()}
        blocks = _blocks_on_device(program)
        traced = {event.buffer.block for event in program.module.heap_events}
        self._shared = [block for block in blocks if block in traced and not block.is_lasting]
        self._events = [event for event in program.module.heap_events if event.buffer.block in self._shared]
        self.rows: list[tuple[MemoryUse, Value | None]] = []
        """What is live at the peak, and the value that each row holds."""
        for block in blocks:
            if block not in self._shared:
                self._add_lasting(block)
        lasting, totals = sum(live.bytes for live, _ in self.rows), [total for total, _ in self._replay()]
        self._add_temporaries(totals.index(max(totals)) if totals else 0)
        self.course = self._sample(lasting, totals)

    def _add(self, value: Value, size: int, row: MemoryUse) -> None:
        """Parts the array from its padding."""
        array = value[0].array(value[1])
        if self._program.pod.platform == "tpu" and size > _LEAST_PADDING * array.bytes > 0:
            padding = dataclasses.replace(row, bytes=size - array.bytes, role="padding", is_tile_padding=True)
            self.rows.append((padding, None))
            row.bytes = array.bytes
        self.rows.append((row, value))

    def _add_lasting(self, block: Block) -> None:
        values = [buffer.value for buffer in sorted(block.buffers, key=lambda buffer: -buffer.size)]
        argument = next((value for value in values if value in self._arguments), None)
        results = (value for value in values if block.is_result and dataflow.definition(value) in self._results)
        if result := next(results, None):
            self._results[dataflow.definition(result)].is_donated = bool(argument)
        value = argument or result or values[0]
        port = self._arguments[argument] if argument else result and self._results[dataflow.definition(result)]
        array = str(value[0].array(value[1]))
        if port:
            is_constant = argument and not port.name and self._program.lowered.constants
            role: Role = "constant" if is_constant else "argument" if argument else "result"
            self._add(value, block.size, MemoryUse(block.size, role, port.type, port.sharding, port.name, at=port.at))
        elif block.is_constant:
            at = self._program.at(dataflow.frames_of_user(value))
            self._add(value, block.size, MemoryUse(block.size, "constant", array, at=at))
        else:
            self._add(value, block.size, self._temporary(value, block.size))

    def _replay(self) -> Iterator[tuple[int, dict[_Place, Buffer]]]:
        """After each event, the bytes in use and the buffer that has each place."""
        holders, live, total = Counter[_Place](), dict[_Place, Buffer](), 0
        for action, buffer in self._events:
            place = buffer.block, buffer.offset
            holders[place] += -1 if action == "free" else 1
            if action != "free":
                total += buffer.size - (live[place].size if place in live else 0)
                live[place] = buffer
            elif not holders[place]:
                total -= live.pop(place).size
            yield total, live

    def _add_temporaries(self, peak: int) -> None:
        live = next((dict(live) for n, (_, live) in enumerate(self._replay()) if n == peak), {})
        empty = {place for place, buffer in live.items() if _is_empty(buffer.value)}
        # A loop's stack is made empty, and named by what fills it.
        for action, buffer in self._events[peak:] if empty else ():
            place = buffer.block, buffer.offset
            if action == "take over" and place in empty and not _is_empty(buffer.value):
                empty.remove(place)
                live[place] = buffer._replace(size=live[place].size)
        for buffer in live.values():
            self._add(buffer.value, buffer.size, self._temporary(buffer.value, buffer.size))
        self._add_gaps(list(live.values()))

    def _temporary(self, value: Value, size: int) -> MemoryUse:
        program, array, made = self._program, value[0].array(value[1]), dataflow.lineage(value, _STACKING)
        if made[-1][0].opcode.startswith("all-gather"):
            at = program.at(dataflow.frames_of_user(value) or dataflow.frames_of_maker(value))
            is_stacked = any(op.opcode in _STACKING for op, _ in made) and any(_backward_users(made[0]))
            kept: Role = "saved" if is_stacked else "temporary"
            return MemoryUse(size, kept, str(array), "gathered", program.name_behind(value), at=at)
        frames = dataflow.frames_of_maker(value) or dataflow.frames_of_user(value)
        whole, sharding = program.whole([op for op, _ in made], array)
        role: Role = "saved" if _is_saved(made) else "temporary"
        use = MemoryUse(size, role, whole, sharding, program.name_behind(value), at=program.at(frames))
        if role == "saved" and any("checkpoint" in op.label.split("/") for op in _backward_users(made[0])):
            use.kept_by = "policy" if frames[:1] and frames[0][:2] in self._saved_by_policy else "checkpoint"
        use.is_stacked_again = _is_stacked_again(made)
        if any("rematted_computation" in op.label for op, _ in made):
            use.recomputed = "product" if dataflow.is_product(made[-1][0]) else "other"
        return use

    @functools.cached_property
    def _saved_by_policy(self) -> set[tuple[object, ...]]:
        """The lines of such values. `jax.checkpoint` rounds each, so that XLA cannot keep a more exact one."""
        ops = self._program.written.ops.values() if self._program.written else ()
        return {op.frames[0][:2] for op in ops if op.opcode == "reduce-precision" and op.frames}

    def _add_gaps(self, live: list[Buffer]) -> None:
        """The compiler cannot pack a block tightly. Each gap is charged to the largest buffer that needs it later."""
        for block in self._shared:
            size = block.size
            taken = sorted((each.offset, each.offset + each.size) for each in live if each.block == block)
            ends = [0, *(end for _, end in taken)], [*(start for start, _ in taken), size]
            gaps = [(start, end) for start, end in zip(*ends, strict=True) if end - start > size // 1000]
            rest = size - sum(end - start for start, end in taken)
            for buffer in sorted(block.buffers, key=lambda b: -b.size):
                low, high = buffer.offset, buffer.offset + buffer.size
                if covered := sum(max(0, min(end, high) - max(start, low)) for start, end in gaps):
                    row = self._temporary(buffer.value, covered)
                    self.rows.append((dataclasses.replace(row, role="padding"), None))
                    pieces = (piece for a, b in gaps for piece in ((a, min(b, low)), (max(a, high), b)))
                    gaps, rest = [(a, b) for a, b in pieces if b - a > size // 1000], rest - covered
            if rest > 0:
                self.rows.append((MemoryUse(rest, "padding", ""), None))

    def _sample(self, lasting: int, totals: list[int]) -> list[tuple[int, int]]:
        """The highest point of each stretch of the trace."""
        step = -(-len(totals) // _POINTS) or 1
        tops = (max(range(n, min(n + step, len(totals))), key=totals.__getitem__) for n in range(0, len(totals), step))
        made = ((totals[top], self._events[top].buffer.value) for top in tops)
        points = [(lasting + total, self._program.at(dataflow.frames_of_maker(value))) for total, value in made]
        return [(lasting, 0), *points]

    def merged(self) -> list[MemoryUse]:
        """The rows, the largest first, with equal ones as one."""
        merged: dict[tuple[Any, ...], MemoryUse] = {}
        for row, _ in self.rows:
            empty = dataclasses.replace(row, bytes=0, count=0)
            first = merged.setdefault(dataclasses.astuple(empty), empty)
            first.bytes, first.count = first.bytes + row.bytes, first.count + 1
        return sorted((row for row in merged.values() if row.bytes), key=lambda row: -row.bytes)


def _is_empty(value: Value) -> bool:
    op = dataflow.lineage(value)[-1][0]
    return op.target == "AllocateBuffer" or (op.opcode == "broadcast" and not op.operands[0].array().shape)


def _backward_users(value: Value) -> Iterator[Op]:
    users = dataflow.uses(value, lambda op, position: not op.label or op.opcode in MOVES | SLICES)
    return (op for op, _ in users if op and op.is_backward)


def _is_saved(made: list[Value]) -> bool:
    """Whether the forward pass has made a value that the backward pass reads."""
    label = next((op.label for op, _ in made if op.label), "")
    users = dataflow.uses(made[0], lambda op, position: not op.label or op.opcode in dataflow.MOVES)
    return "jvp(" in label and "transpose(" not in label and any(op and op.is_backward for op, _ in users)


def _is_stacked_again(made: list[Value]) -> bool:
    def is_in_a_bare_loop(label: str) -> bool:
        return "while" in label.rpartition("checkpoint")[2].split("/")

    stacker = next((op for op, _ in made if op.opcode in _STACKING), None)
    outside, _, inside = stacker.label.partition("rematted_computation") if stacker else ("", "", "")
    if "while" in outside.split("/") or "while" not in inside.split("/"):  # a loop of such loops does save memory
        return False
    return all(is_in_a_bare_loop(op.label) for op in _backward_users(made[0]))
