"""The model of a compiled program: operations with their arrays, shardings, lines and groups, a schedule, and buffers.

A TPU's and a GPU's compiler dump the same protocol buffers, and only this file reads those. Devices are numbered by
their position in the program, which is their position in the flattened mesh.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deskpod.programs.collectives import AxisPart, groups_along, iota
from deskpod.programs.schema import dump_class
from deskpod.record.events import Frame

Index = tuple[int, ...]
"""Which array of an operation's nested tuple is meant."""
Value = tuple["Op", Index]

HOST_MEMORY = 5  # XLA's number for that space

_TUPLE = 13
_HIGHEST = 2  # among precisions
_MANUAL = 4  # among the kinds of a sharding
_WHOLE_NUMBER = re.compile(rb"(\w+) = (-?\d+) : [us]?i\d+")
_ELEMENTS = {  # XLA's PrimitiveType, with the bits of one element
    1: ("bool", 8),
    10: ("float16", 16),
    11: ("float32", 32),
    12: ("float64", 64),
    16: ("bfloat16", 16),
    **{number: (f"int{bits}", bits) for number, bits in {2: 8, 3: 16, 4: 32, 5: 64, 21: 4, 26: 2, 30: 1}.items()},
    **{number: (f"uint{bits}", bits) for number, bits in {6: 8, 7: 16, 8: 32, 9: 64, 22: 4, 27: 2, 31: 1}.items()},
    **dict.fromkeys([19, 20, 23, 24, 25, 28, 29, 33, 37], ("float8", 8)),
    **dict.fromkeys([35, 36], ("float6", 6)),
    15: ("complex64", 64),
    18: ("complex128", 128),
    32: ("float4", 4),
}
_LOCAL_ID = 0xFFFFFFFF  # some releases refer to an operand by this part of its id alone
_HEAP_ACTIONS = ("take", "free", "take over")
_CALLS = ("fusion", "call", "async-start", "while", "conditional")


def start_of(frames: tuple[Frame, ...]) -> tuple[str, int, int] | None:
    """Where the innermost expression begins, which all of a program's modules agree on."""
    return (frames[0].file, frames[0].line, frames[0].column) if frames else None


class Array(NamedTuple):
    dtype: str
    bits: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: Any) -> "Array":
        return cls(*_ELEMENTS.get(shape.element, ("", 0)), tuple(shape.dimensions))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """Without padding."""
        return self.size * self.bits // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]" if self.dtype else ""


def _devices(listed: Any, sides: Any, order: Any, count: int) -> np.ndarray:
    return np.array(listed) if listed and not sides else iota(sides or [count], order)


def _groups_along(mesh: Any, axes: Any) -> np.ndarray:
    sizes = [axis.size for axis in mesh.axes]
    devices = _devices(mesh.ids, mesh.iota.sides, mesh.iota.order, math.prod(sizes))
    return groups_along(sizes, devices, [AxisPart(axis.index, axis.part.before, axis.part.size) for axis in axes])


class Sharding:
    """Of one array."""

    def __init__(self, proto: Any) -> None:
        self._proto = proto

    @property
    def key(self) -> bytes:
        """Equal for equal shardings."""
        return bytes(self._proto.SerializeToString())

    @property
    def is_manual(self) -> bool:
        """Whether the array is inside a `shard_map`, where its shape is that of one device's part."""
        return bool(self._proto.named.manual) or _MANUAL in (self._proto.kind, *self._proto.last_kinds)

    def splits(self, rank: int) -> list[np.ndarray]:
        """For each dimension of the array, a group of devices that hold its different parts."""
        proto = self._proto
        if proto.named.dimensions:
            return [_groups_along(proto.named.mesh, dimension.axes)[:1] for dimension in proto.named.dimensions]
        if not proto.tiles:
            return [np.zeros((1, 1), int)] * rank
        tiles = _devices(proto.ids, proto.sides, proto.order, math.prod(proto.tiles)).reshape(list(proto.tiles))
        return [np.moveaxis(tiles, axis, -1).reshape(-1, tiles.shape[axis])[:1] for axis in range(rank)]


def _of_each_array(shardings: Any) -> list[Sharding]:
    return [Sharding(part) for sharding in shardings for part in sharding.parts or [sharding]]


class Window(NamedTuple):
    """How a convolution's kernel moves along one axis."""

    source_axis: int
    result_axis: int
    size: int
    stride: int
    padding: int
    dilation: int
    source_dilation: int


@dataclass(eq=False)
class Computation:
    ops: list["Op"] = field(default_factory=list)  # each after its operands
    schedule: list["Op"] = field(default_factory=list)  # as they run; empty in a fusion, and before scheduling
    parameters: dict[int, "Op"] = field(default_factory=dict)
    callers: list["Op"] = field(default_factory=list)
    root: "Op" = field(init=False)


class Op:
    """One instruction. A loop calls its body and then its condition."""

    def __init__(self, proto: Any, computation: Computation, module: "Module") -> None:
        self._proto, self.computation, self.module = proto, computation, module
        self.opcode: str = proto.opcode
        self.label: str = proto.metadata.name
        """JAX's name for it, such as `jit(step)/transpose(jvp())/mul`."""

        self.target: str = proto.target  # of a custom call
        self.tuple_index: int = proto.tuple_index
        self.parameter_number: int = proto.parameter
        self.channel: int = proto.channel  # of a collective
        self.operands: list[Op] = []
        self.users: list[tuple[Op, int]] = []
        self.called: list[Computation] = []
        self._arrays: dict[Index, Array] = {}

    def array(self, index: Index = ()) -> Array:
        if index not in self._arrays:
            shape = self._proto.shape
            for position in index:
                shape = shape.parts[position]
            self._arrays[index] = Array.of(shape)
        return self._arrays[index]

    def arrays(self) -> list[tuple[Index, Array]]:
        def within(shape: Any, index: Index) -> Iterator[tuple[Index, Array]]:
            if shape.element != _TUPLE:
                yield index, Array.of(shape)
            for position, part in enumerate(shape.parts):
                yield from within(part, (*index, position))

        return [((), self.array())] if self.array().dtype else list(within(self._proto.shape, ()))

    @property
    def bytes_on_host(self) -> int:
        """Of its results, what is in the machine's memory."""
        shapes = self._proto.shape.parts or [self._proto.shape]
        return sum(Array.of(shape).bytes for shape in shapes if shape.layout.space == HOST_MEMORY)

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The calls outside JAX that made it, innermost first."""
        metadata = self._proto.metadata
        if not metadata.frame and metadata.file:
            return (Frame(metadata.file, metadata.line, "", "library"),)
        return self.module.frames(metadata.frame)

    @property
    def primitive(self) -> str:
        return self.label.rpartition("/")[2].partition("[")[0]

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.label

    @property
    def sharding(self) -> Sharding:
        """Only a module that is not yet partitioned has these."""
        return Sharding(self._proto.sharding)

    def groups(self, devices: int) -> np.ndarray:
        """A row for each group of devices that a collective joins, or for each pair."""
        proto = self._proto
        if proto.pairs:
            return np.array([(pair.source, pair.target) for pair in proto.pairs])
        if proto.HasField("mesh_groups"):
            return _groups_along(proto.mesh_groups.mesh, proto.mesh_groups.axes)
        short = proto.iota_groups if proto.iota_groups.count else proto.device_list.iota
        if short.count:
            return iota(short.sides or [devices], short.order).reshape(short.count, -1)
        listed = [list(group.members) for group in proto.device_list.groups or proto.groups]
        largest = max(map(len, listed), default=0)
        return np.array([group for group in listed if len(group) == largest] if largest else [range(devices)])

    def has_attribute(self, key: str) -> bool:
        return any(entry.key == key for entry in self._proto.attributes.entries)

    @property
    def integer(self) -> int | None:
        """The value of a constant that is one whole number."""
        literal = self._proto.literal
        numbers = [*literal.s32, *literal.s64, *literal.u32, *literal.u64]
        return int(numbers[0]) if len(numbers) == 1 else None

    @property
    def is_zero(self) -> bool:
        """Whether it is a constant of one float, which is 0."""
        literal = self._proto.literal
        return self.opcode == "constant" and (literal.f32[:2] == [0] or literal.bf16 == bytes(2))

    @property
    def is_less_than(self) -> bool:
        return self.opcode == "compare" and self._proto.direction == "LT"

    @property
    def contracted_axes(self) -> list[int]:
        """Of a matrix product's first factor. A call of cuBLAS has them among its notes."""
        numbers = self.config.get("gemm_backend_config", {}).get("dot_dimension_numbers", {}) if self.target else {}
        return list(self._proto.dot.contracted or map(int, numbers.get("lhs_contracting_dimensions", ())))

    @property
    def is_at_highest_precision(self) -> bool:
        """Of a product. A call of cuBLAS has that among its notes."""
        noted = self.config.get("gemm_backend_config", {}).get("precision_config", {}).get("operand_precision", ())
        return "HIGHEST" in noted or _HIGHEST in self._proto.precision.operands

    @property
    def ragged_columns(self) -> int:
        """Of a `ragged-dot`: how many elements of its second factor each one of the first meets."""
        ragged = self._proto.ragged_dot
        taken = {*ragged.dot.right_contracted, *ragged.dot.right_batch, *ragged.right_groups}
        return math.prod(side for axis, side in enumerate(self.operands[1].array().shape) if axis not in taken)

    @property
    def dimensions(self) -> list[int]:
        """Those that a broadcast fills, that a reduction removes, or that a transposition takes, in its order."""
        return list(self._proto.dimensions)

    @property
    def factor_axes(self) -> list[tuple[list[int], list[int]]]:
        """For each factor of a `dot`, its batch dimensions and its contracted ones."""
        dot = self._proto.dot
        return [(list(dot.batch), list(dot.contracted)), (list(dot.right_batch), list(dot.right_contracted))]

    @property
    def offset_axes(self) -> list[int]:
        """Those of a gather's result that run along the table, and not along the indices."""
        return list(self._proto.gather.offset)

    @property
    def windows(self) -> list[Window]:
        numbers = self._proto.convolution
        sides = zip(numbers.input_spatial, numbers.output_spatial, self._proto.window.dimensions, strict=False)
        return [
            Window(source, result, side.size, side.stride, side.padding, side.dilation, side.input_dilation or 1)
            for source, result, side in sides
        ]

    @property
    def kernel_output_axis(self) -> int:
        return int(self._proto.convolution.kernel_output)

    @property
    def _config_text(self) -> bytes:
        proto, payload = self._proto, self._proto.config_payload
        if proto.HasField("config_payload") and not payload.value:
            return bytes(self.module.payloads[payload.id]) if payload.id < len(self.module.payloads) else b""
        return bytes(payload.value or proto.config)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """What the backend has noted about it."""
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(self._config_text))
        return {}

    @property
    def kernel_numbers(self) -> dict[str, int]:
        """The whole numbers among the attributes that a foreign call gives its kernel."""
        return {name.decode(): int(number) for name, number in _WHOLE_NUMBER.findall(self._config_text)}


class Buffer(NamedTuple):
    """The place of one array in a block."""

    value: Value
    block: "Block"
    offset: int
    size: int


@dataclass(eq=False)
class Block:
    """One allocation of the runtime's, which arrays that are never live together may share."""

    size: int
    space: int  # the backend's number for a sort of memory
    is_thread_local: bool
    is_constant: bool
    is_result: bool
    parameter: tuple[int, ...] | None  # an argument's number, and then its index
    buffers: list[Buffer] = field(default_factory=list)

    @property
    def is_lasting(self) -> bool:
        return self.is_constant or self.is_result or self.parameter is not None


class HeapEvent(NamedTuple):
    action: str  # take, free, or take over another buffer's place
    buffer: Buffer


class Module:
    def __init__(self, content: bytes) -> None:
        dump = dump_class().FromString(content)
        proto = dump.module
        self.payloads, self._frame_table = proto.payloads, proto.frames
        self._frames: dict[int, tuple[Frame, ...]] = {0: ()}
        self.ops: dict[int, Op] = {}
        computations = {each.id: Computation() for each in proto.computations}
        schedules = {each.computation: each.sequence.instructions for each in proto.schedule.sequences}
        for each in proto.computations:
            self._read_computation(each, computations, schedules.get(each.id, ()))
        self.entry = computations[proto.entry]
        self.argument_shardings = _of_each_array(proto.parameter_shardings)
        self.result_shardings = _of_each_array([proto.output_sharding] if proto.HasField("output_sharding") else [])
        self.blocks: list[Block] = []
        self.heap_events: list[HeapEvent] = []
        """When each temporary comes and goes, in the order of the schedule."""
        self._read_buffers(dump.assignment)

    def _read_computation(self, proto: Any, computations: dict[int, Computation], schedule: Any) -> None:
        computation = computations[proto.id]
        local = {each.id & _LOCAL_ID: Op(each, computation, self) for each in proto.instructions}
        computation.ops, computation.root = list(local.values()), local[proto.root & _LOCAL_ID]
        computation.schedule = [local[number & _LOCAL_ID] for number in schedule]
        for instruction, op in zip(proto.instructions, computation.ops, strict=True):
            self.ops[instruction.id] = op
            op.operands = [local[number & _LOCAL_ID] for number in instruction.operands]
            for position, operand in enumerate(op.operands):
                operand.users.append((op, position))
            if op.opcode == "parameter":
                computation.parameters[op.parameter_number] = op
            elif op.opcode in _CALLS:
                op.called = [computations[number] for number in instruction.called]
                for called in op.called:
                    called.callers.append(op)

    def _read_buffers(self, assignment: Any) -> None:
        values = {each.id: (self.ops[each.value.instruction], tuple(each.value.index)) for each in assignment.buffers}
        buffers = {}
        for each in assignment.allocations:
            parameter = (each.parameter, *each.parameter_index) if each.is_parameter else None
            flags = bool(each.is_thread_local), bool(each.is_constant), bool(each.is_result)
            block = Block(each.size, each.space, *flags, parameter)
            self.blocks.append(block)
            for member in each.members:
                buffers[member.buffer] = Buffer(values[member.buffer], block, member.offset, member.size)
                block.buffers.append(buffers[member.buffer])
        for trace in assignment.traces:
            events = (event for event in trace.events if event.buffer in buffers)
            self.heap_events += [HeapEvent(_HEAP_ACTIONS[event.kind], buffers[event.buffer]) for event in events]

    def frames(self, number: int) -> tuple[Frame, ...]:
        """Whose code they are is for the record's reader to say."""
        if number not in self._frames:
            table, found, next_number = self._frame_table, list[Frame](), number
            while 0 < next_number <= len(table.frames):
                frame = table.frames[next_number - 1]
                place, next_number = table.places[frame.place - 1], frame.parent
                # JAX 0.10 loses the end on the way.
                has_end = (place.end_line, place.end_column) > (place.line, place.column)
                columns = (place.column, place.end_line, place.end_column) if has_end else (place.column, 0, 0)
                function = table.functions[place.function - 1].rpartition(".")[2]
                found.append(Frame(table.files[place.file - 1], place.line, function, "library", *columns))
            self._frames[number] = tuple(dict.fromkeys(found))
        return self._frames[number]

    def parameters(self) -> list[Value]:
        """The program's arguments. JAX passes very many as one tuple."""
        return [(op, index) for _, op in sorted(self.entry.parameters.items()) for index, _ in op.arrays()]
