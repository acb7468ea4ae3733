"""Replays a program, and follows where each value's NaNs and random bits come from and where its copies part."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from deskpod.jaxapi.signatures import function_of
from deskpod.jaxapi.tracebacks import Calls, calls_of
from deskpod.numbers import collectives
from deskpod.numbers.collectives import Lane
from deskpod.numbers.counterparts import dimensions_worked_along
from deskpod.numbers.interpreter import Interpreter, Value, is_inexact
from deskpod.record.frames import origin_of

_MAKES_KEYS = ("random_", "threefry")
# After these, one draw serves many rows on purpose, as a shared mask, a weight or an index does.
_SPREADS = ("broadcast_in_dim", "dot_general", "conv_general_dilated", "gather", "dynamic_slice", "reduce_")
_COLLECTIVES_KEPT = 3
_MAY_OVERFLOW = ("dot_general", "conv_general_dilated", "reduce_sum", "psum", "mul", "convert_element_type")


@dataclass(frozen=True)
class Operation:
    under_way: tuple[Any, ...]
    shard: str = ""

    @property
    def equation(self) -> Any:
        return self.under_way[-1]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name).removesuffix("_invariant")

    @property
    def is_backward(self) -> bool:
        return any("transpose" in str(each.source_info.name_stack) for each in self.under_way)

    @property
    def calls(self) -> Calls:
        """The user's innermost line. JAX traces a function of its own once, at whichever line first calls it."""
        found: Calls = []
        for equation in self.under_way:
            calls = calls_of(equation.source_info.traceback)
            found = calls if any(origin_of(code.co_filename) == "user" for code, _ in calls) or not found else found
            inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
            is_function = equation.primitive.name in ("jit", "custom_jvp_call")
            if inner and is_function and not function_of("", getattr(inner, "jaxpr", inner).debug_info)[1]:
                break
        return found


@dataclass(frozen=True)
class Draw:
    """Random bits that several shards have alike."""

    operation: Operation
    key: "Note"
    twins: tuple[tuple[int, int], ...]  # pairs of shards


@dataclass(frozen=True)
class Note:
    inputs: int = 0  # a bit for each of the program's
    is_gradient: bool = False
    depends_on_place: frozenset[str] = frozenset()
    """The axes of each `axis_index` or permutation behind it, other than through a key. It may differ by layout."""

    made_by: Operation | None = None
    key_made_by: Operation | None = None
    collectives: tuple[Operation, ...] = ()
    non_finite: Operation | int | None = None
    """The operation that made its NaN or infinity, or the input that had it."""

    parted: Operation | None = None
    """The latest operation at which a value that all shards had alike met one that differs."""

    draw: Draw | None = None
    scaled: Operation | None = None
    """The first division by one number that differs between shards, such as a shard's own count or norm."""

    own_key: Operation | None = None
    """The first operation behind it that has given each shard a key of its own."""

    ruled: Operation | None = None
    """One behind it that a `custom_partitioning` rule splits: the first that works along a dimension, or any."""

    is_reduced: bool = False
    """Whether a sum, a maximum or the like lies behind it."""

    row_numbers: int = 0
    """The inputs from which rows were chosen of an array that each shard has its own part of."""

    split: frozenset[str] = frozenset()
    rows_split: frozenset[str] = frozenset()
    """The mesh axes that split what it comes from, and those of them that split the first dimension."""

    shard_map: Operation | None = None
    """The last that has split what it comes from."""

    misindexed: tuple[Operation, Operation, frozenset[str]] | None = None
    """An indexing, its `shard_map`, and the axes that split the rows there but not the indices."""

    sent_alike: Operation | None = None
    """What has made the values of a permutation in which all shards sent the same."""

    is_update: bool = False
    """Whether a gradient has gone into it element by element, as into a weight, and not through a forward pass."""

    shared_draws: frozenset[int] = frozenset()
    """The keys of those in `Provenance.shared_draws` that it comes of."""


_NOTHING = Note()


def note_of(value: Value) -> Note:
    return value.note or _NOTHING


def is_finite(array: np.ndarray) -> bool:
    return not is_inexact(array.dtype) or bool(np.isfinite(array).all())


def _is_near_overflow(array: np.ndarray) -> bool:
    """A partial sum may then overflow where the whole does not, and the compiler may keep a wider type."""
    if not array.size or not is_inexact(array.dtype) or (largest := float(jnp.finfo(array.dtype).max)) > 1e5:
        return False
    return bool(abs(array.astype(np.float32)).max() > largest / 16)


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or first.tobytes() == second.tobytes()


def _is_uniform(value: Value) -> bool:
    return all(_are_equal(part, value.parts[0]) for part in value.parts)


def _has_own_rows(value: Value) -> bool:
    """The shards of a cache are all zeros at first."""
    return not _is_uniform(value) or (bool(note_of(value).rows_split) and not value.parts[0].any())


def _indexed_axes(equation: Any) -> tuple[int, ...]:
    numbers = equation.params.get("dimension_numbers")
    return tuple(getattr(numbers, "start_index_map", None) or getattr(numbers, "scatter_dims_to_operand_dims", ()))


def _chosen_rows(equation: Any, inputs: list[Value]) -> tuple[Value, list[np.ndarray]] | None:
    """If an equation indexes its operand's first axis: the indices, and each shard's along that axis."""
    name, axes = equation.primitive.name, _indexed_axes(equation)
    if name in ("dynamic_slice", "dynamic_update_slice") and equation.invars[0].aval.ndim:
        start = inputs[1] if name == "dynamic_slice" else inputs[2]
        return start, start.parts
    return (inputs[1], [part[..., axes.index(0)] for part in inputs[1].parts]) if 0 in axes else None


def _is_symmetric(array: np.ndarray) -> bool:
    """As a curvature's inverse is, and no batch."""
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 2:
        return False
    matrix = np.asarray(array, np.complex128)
    return bool(np.abs(matrix - matrix.swapaxes(-1, -2).conj()).max() <= 0.01 * np.abs(matrix).max())


def _stays_an_update(operation: Operation, inputs: list[Value], result: Value) -> bool:
    if operation.name in ("dot_general", "conv_general_dilated"):  # an optimiser may multiply its gradients
        updates = [each.parts[0] for each in inputs if note_of(each).is_update]
        others = [each.parts[0] for each in inputs if not note_of(each).is_update]
        is_preconditioned = len(updates) == 1 and updates[0].size == result.parts[0].size and _is_symmetric(others[0])
        return not others or is_preconditioned
    return any(note_of(each).is_update and each.parts[0].size == result.parts[0].size for each in inputs)


@functools.cache
def _primitives_of_jax() -> set[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return {each for module in modules for each in list(vars(module).values()) if issubclass(type(each), Primitive)}


def _shard_name(lane: Lane) -> str:
    return ", ".join(f"{axis}={index}" for axis, (index, size) in lane.items() if size > 1)


class Provenance(Interpreter):
    def __init__(self, deadline: float) -> None:
        super().__init__(deadline)
        self.shared_draws: dict[int, tuple[Draw, Operation, list[str]]] = {}
        """Each that has met data in which its shards differ: where, and the axes along which those shards lie."""

        self.partly_shared: list[Draw] = []
        """Those that some shards have alike, and others do not."""

        self.false_copies: list[tuple[Operation, Note]] = []
        self.undefined = ""
        """What the program did whose result XLA leaves open."""

        self.may_overflow = False
        self.behind_gradients = 0  # a bit for each input that a backward pass depends on
        self._parted_updates: dict[int, Operation] = {}
        self.beside_equal_updates: dict[int, int] = {}
        """For an operation that parts a gradient which was equal, the inputs behind its operand that differs."""

    def entering(self, number: int, array: np.ndarray) -> Value:
        return Value([array], Note(1 << number, non_finite=None if is_finite(array) else number))

    def join_notes(self, values: Sequence[Value]) -> Note:
        notes, inputs = [note_of(value) for value in values], 0
        for note in notes:
            inputs |= note.inputs
        return Note(
            inputs,
            any(note.is_gradient for note in notes),
            frozenset().union(*(note.depends_on_place for note in notes)),
            next((note.made_by for note in notes if note.made_by), None),
            next((note.key_made_by for note in notes if note.key_made_by), None),
            tuple({id(each.equation): each for note in notes for each in note.collectives}.values())[
                -_COLLECTIVES_KEPT:
            ],
            next((note.non_finite for note in notes if note.non_finite is not None), None),
            next((note.parted for note in notes if note.parted), None),
            scaled=next((note.scaled for note in notes if note.scaled), None),
            own_key=next((note.own_key for note in notes if note.own_key), None),
            ruled=next((note.ruled for note in notes if note.ruled), None),
            is_reduced=any(note.is_reduced for note in notes),
            row_numbers=functools.reduce(operator.or_, (note.row_numbers for note in notes), 0),
            split=frozenset().union(*(note.split for note in notes)),
            rows_split=frozenset().union(*(note.rows_split for note in notes)),
            shard_map=next((note.shard_map for note in notes if note.shard_map), None),
            misindexed=next((note.misindexed for note in notes if note.misindexed), None),
            sent_alike=next((note.sent_alike for note in notes if note.sent_alike), None),
            is_update=any(note.is_update for note in notes),
            shared_draws=frozenset().union(*(note.shared_draws for note in notes)),
        )

    def entering_shards(self, value: Value, axes: list[list[str]]) -> Note:
        split, rows_split = frozenset().union(*axes), frozenset().union(*axes[:1])
        shard_map = Operation(tuple(self.under_way)) if split else None
        return dataclasses.replace(note_of(value), split=split, rows_split=rows_split, shard_map=shard_map)

    def _indexed(self, operation: Operation, rows: Note, indices: Note, is_past: bool) -> dict[str, Any]:
        """Indices that stay within a shard's rows may be meant for each shard's own, as in a replay buffer."""
        shard_maps = [n for n, each in enumerate(self.under_way) if each.primitive.name == "shard_map"]
        axes = rows.rows_split - indices.split
        if is_past and shard_maps and axes and indices.inputs and not (indices.depends_on_place or rows.collectives):
            return {"misindexed": (operation, Operation(tuple(self.under_way[: shard_maps[-1] + 1])), axes)}
        if rows.rows_split or rows.split & indices.split:
            return {"row_numbers": rows.row_numbers | indices.row_numbers | indices.inputs}
        return {}

    def leaving_shards(self, equation: Any, value: Value, copies: list[np.ndarray]) -> None:
        if not _is_uniform(Value(copies)):
            self.false_copies.append((Operation(tuple(self.under_way)), note_of(value)))

    def computed(self, equation: Any, inputs: list[Value], outputs: list[Value], lanes: list[Lane]) -> None:
        operation, note = Operation(tuple(self.under_way)), self.join_notes(inputs)
        changes: dict[str, Any] = {"made_by": operation}
        is_backward = operation.is_backward
        changes["is_gradient"] = note.is_gradient or is_backward
        self.behind_gradients |= note.inputs if is_backward else 0
        if operation.name.startswith(_MAKES_KEYS):
            changes["depends_on_place"] = frozenset()
            changes["key_made_by"] = (
                operation if operation.name in ("random_seed", "random_split", "random_fold_in") else note.key_made_by
            )
        elif operation.name in ("axis_index", "ppermute", "all_to_all"):
            changes["depends_on_place"] = note.depends_on_place | set(map(str, collectives.axes_of(equation.params)))
        if equation.primitive.name in collectives.NAMES:
            changes["collectives"] = (*note.collectives, operation)[-_COLLECTIVES_KEPT:]
        if operation.name in ("random_fold_in", "random_seed") and not note.own_key and not _is_uniform(outputs[0]):
            changes["own_key"] = operation
        is_ruled = any(each.primitive.name == "custom_partitioning" for each in self.under_way)
        if is_ruled and not (note.ruled and dimensions_worked_along(note.ruled.equation)):
            changes["ruled"] = operation
        if dimensions_worked_along(equation):
            changes["is_reduced"] = True
        if operation.name == "div" and note_of(inputs[1]).is_reduced and inputs[1].parts[0].size == 1:
            changes["scaled"] = note.scaled or (None if _is_uniform(inputs[1]) else operation)
        if chosen := _chosen_rows(equation, inputs):
            rows, (indices, numbers) = inputs[0], chosen
            is_past = any((each >= len(rows.parts[0])).any() for each in numbers)
            # Each row's own label indexes another axis, and is no number of a row.
            has_labels = len(_indexed_axes(equation)) > 1 and bool(note_of(indices).split)
            if is_past or (_has_own_rows(rows) and not has_labels):
                changes |= self._indexed(operation, note_of(rows), note_of(indices), is_past)
        if operation.name == "ppermute" and len(lanes) > 1 and _is_uniform(inputs[0]):
            changes["sent_alike"] = note.sent_alike or note_of(inputs[0]).made_by
        self._look_for_undefined(equation, inputs)
        if note.inputs and operation.name in _MAY_OVERFLOW and any(map(_is_near_overflow, outputs[0].parts)):
            self.may_overflow, self.undefined = True, "a value near the largest that its type holds"
        for value in outputs:
            changes["is_update"] = is_backward or _stays_an_update(operation, inputs, value)
            if len(lanes) > 1:
                changes["parted"] = self._parting(operation, inputs, value, note)
                changes["draw"] = draw = self._draw(operation, inputs, value, lanes)
                if draw and self._meets_own_data(draw, operation, inputs, lanes):
                    changes |= {"draw": None, "shared_draws": note.shared_draws | {id(draw.operation.equation)}}
            value.note = dataclasses.replace(note, **changes, non_finite=self._origin(equation, inputs, value, lanes))

    def _origin(self, equation: Any, inputs: list[Value], value: Value, lanes: list[Lane]) -> Operation | int | None:
        """An infinity that the job wrote, as for a mask, has no origin. A NaN that comes of it does."""
        bad = [number for number, part in enumerate(value.parts) if not is_finite(part)]
        if not bad:
            return None
        has_nan = any(np.isnan(value.parts[number]).any() for number in bad)
        origins = [origin for each in inputs if (origin := note_of(each).non_finite) is not None]
        parts = [part for each in inputs for part in each.parts if is_inexact(part.dtype)]
        had_nan = any(np.isnan(part).any() for part in parts)
        made = [each for each in origins if isinstance(each, Operation)]
        if made or (origins and (had_nan or not has_nan)):
            return (made or origins)[0]
        if had_nan or (not has_nan and not all(map(is_finite, parts))):
            return None
        return Operation(tuple(self.under_way), _shard_name(lanes[bad[0]]) * (len(bad) < len(lanes)))

    def _parting(self, operation: Operation, inputs: list[Value], value: Value, note: Note) -> Operation | None:
        if _is_uniform(value):
            return None
        alike = (each for each in inputs if note_of(each).inputs and each.parts[0].shape == value.parts[0].shape)
        if not any(map(_is_uniform, alike)) or id(note.parted) in self._parted_updates:
            return note.parted
        if note.is_update and not operation.is_backward:  # the rest of the optimiser only passes that on
            self._parted_updates[id(operation)] = operation
            if all(_is_uniform(each) for each in inputs if note_of(each).is_update):
                self.beside_equal_updates[id(operation)] = functools.reduce(
                    operator.or_, (note_of(each).inputs for each in inputs if not _is_uniform(each)), 0
                )
        return operation

    def _draw(self, operation: Operation, inputs: list[Value], value: Value, lanes: list[Lane]) -> Draw | None:
        """The equal bits that a value is still made of, element by element."""
        if operation.name == "random_bits":
            firsts: dict[bytes, int] = {}
            pairs = ((firsts.setdefault(part.tobytes(), n), n) for n, part in enumerate(value.parts))
            twins = tuple(pair for pair in pairs if pair[0] != pair[1])
            if twins and len(firsts) > 1:
                self.partly_shared.append(Draw(operation, note_of(inputs[0]), twins))
            return Draw(operation, note_of(inputs[0]), twins) if twins and value.parts[0].size > 1 else None
        drawn = next((each for each in inputs if note_of(each).draw), None)
        if drawn is None or (draw := note_of(drawn).draw) is None or max(map(max, draw.twins)) >= len(lanes):
            return None
        if operation.name.startswith(_SPREADS) and value.parts[0].size != drawn.parts[0].size:
            return None
        return None if operation.name in ("dot_general", "conv_general_dilated", "gather") else draw

    def _meets_own_data(self, draw: Draw, operation: Operation, inputs: list[Value], lanes: list[Lane]) -> bool:
        shapes = [each.parts[0].shape for each in inputs if note_of(each).draw is draw]
        data = [each for each in inputs if each.parts[0].shape in shapes[:1] and not note_of(each).draw]
        if operation.name == "mul":  # one probe or mask for all parts of a gradient gives that of their sum
            data = [each for each in data if not note_of(each).is_update]
        met = [(a, b) for a, b in draw.twins if any(not _are_equal(each.parts[a], each.parts[b]) for each in data)]
        if met:
            axes = [str(axis) for axis in lanes[0] if any(lanes[a][axis] != lanes[b][axis] for a, b in met)]
            self.shared_draws.setdefault(id(draw.operation.equation), (draw, operation, axes))
        return bool(met)

    def _look_for_undefined(self, equation: Any, inputs: list[Value]) -> None:
        name, params = equation.primitive.name, equation.params
        if equation.primitive not in _primitives_of_jax():  # its lowering need not do what it does by itself
            self.undefined = f"`{name}`, a primitive that is not JAX's own"
        elif name == "empty":
            self.undefined = "an array that it leaves empty"
        elif name == "gather" or name.startswith("scatter"):
            numbers, operand = params["dimension_numbers"], inputs[0].parts[0]
            axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
            for indices in {id(part): part for part in inputs[1].parts}.values():
                is_outside = ((indices < 0) | (indices >= [operand.shape[axis] for axis in axes])).any()
                if is_outside and "PROMISE" in str(params["mode"]):
                    self.undefined = "an index that is out of bounds"
                rows = indices.reshape(-1, max(1, len(axes)))
                if name == "scatter" and not numbers.operand_batching_dims and len(np.unique(rows, axis=0)) < len(rows):
                    self.undefined = "a scatter that sets one element twice"
