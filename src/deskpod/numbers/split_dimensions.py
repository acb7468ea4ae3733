"""Finds the operation in a `shard_map` that works along a split dimension, as if a shard had the whole of it.

The same function traced for one device has the same operations, with longer dimensions where a shard has a part.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deskpod.numbers import collectives
from deskpod.numbers.collectives import Lane
from deskpod.numbers.counterparts import counterparts, dimensions_worked_along
from deskpod.numbers.interpreter import Interpreter, Value
from deskpod.numbers.provenance import Operation

_BROADCAST = ("add", "sub", "mul", "div", "max", "min", "pow")


@dataclass(frozen=True)
class Split:
    """A dimension of an array that enters a `shard_map`."""

    shard_map: Operation
    length: int
    axes: tuple[str, ...]
    inputs: int  # a bit for each of the program's that the array comes from


@dataclass(frozen=True)
class PartialResult:
    operation: Operation
    split: Split


@dataclass(frozen=True)
class _Note:
    inputs: int = 0
    splits: tuple[Split, ...] = ()
    partial: tuple[PartialResult, ...] = ()
    """Those behind it that no collective has put together since, the earliest first."""


def _spread_lengths(own: Any, other: Any) -> Iterator[int]:
    """Those of which a shard has one element, and broadcasts that to the whole length."""
    results = [getattr(each.outvars[0].aval, "shape", ()) for each in (own, other) if len(each.outvars) == 1]
    for operands in zip(own.invars, other.invars, strict=False) if len(results) == 2 else ():
        part, whole = (getattr(each.aval, "shape", ()) for each in operands)
        is_elementwise = len(own.invars) > 1 and len(part) == len(results[0]) and own.primitive.name in _BROADCAST
        places = own.params.get("broadcast_dimensions", range(len(part)) if is_elementwise else ())
        for length, full, place in zip(part, whole, places, strict=False):
            if length == 1 < full == results[0][place]:
                yield full


class PartialResults(Interpreter):
    def __init__(self, closed: Any, twin: Any, deadline: float) -> None:
        super().__init__(deadline)
        self._whole_lengths: dict[int, list[int]] = {}
        for (*_, own), (*_, other) in counterparts(closed, twin):
            if (dimensions := dimensions_worked_along(own)) and dimensions == dimensions_worked_along(other):
                part, whole = own.invars[0].aval.shape, other.invars[0].aval.shape
                self._whole_lengths[id(own)] = [whole[n] for n in dimensions if whole[n] != part[n]]
            elif lengths := list(_spread_lengths(own, other)):
                self._whole_lengths[id(own)] = lengths

    def first_behind(self, closed: Any, inputs: Sequence[np.ndarray], position: int) -> PartialResult | None:
        note = self(closed, inputs)[position].note
        return next(iter(note.partial), None) if note else None

    def entering(self, number: int, array: np.ndarray) -> Value:
        return Value([array], _Note(1 << number))

    def join_notes(self, values: Sequence[Value]) -> _Note:
        notes, inputs = [value.note for value in values if value.note], 0
        for note in notes:
            inputs |= note.inputs
        splits = {id(split): split for note in notes for split in note.splits}
        partial: dict[tuple[str, ...], PartialResult] = {}
        for each in (each for note in notes for each in note.partial):
            partial.setdefault(each.split.axes, each)
        return _Note(inputs, tuple(splits.values()), tuple(partial.values()))

    def entering_shards(self, value: Value, axes: list[list[str]]) -> _Note:
        note, shard_map = value.note or _Note(), Operation(tuple(self.under_way))
        dimensions = zip(value.parts[0].shape, axes, strict=False)
        splits = [Split(shard_map, length, tuple(names), note.inputs) for length, names in dimensions if names]
        return dataclasses.replace(note, splits=tuple(splits))

    def _splits_behind(self, equation: Any, inputs: list[Value]) -> tuple[Split, ...]:
        """Of a broadcast's operands, the smaller is the one that it spreads."""
        is_broadcast = equation.primitive.name in _BROADCAST
        return self.join_notes([min(inputs, key=lambda value: value.parts[0].size)] if is_broadcast else inputs).splits

    def computed(self, equation: Any, inputs: list[Value], outputs: list[Value], lanes: list[Lane]) -> None:
        note = self.join_notes(inputs)
        partial = note.partial
        if equation.primitive.name in collectives.NAMES:
            joined = set(collectives.axes_of(equation.params))
            partial = tuple(each for each in partial if joined.isdisjoint(each.split.axes))
        for length in self._whole_lengths.get(id(equation), ()):
            splits = [split for split in self._splits_behind(equation, inputs) if split.length == length]
            if len({split.axes for split in splits}) == 1:  # otherwise it is not known which axes split this one
                partial += (PartialResult(Operation(tuple(self.under_way)), splits[0]),)
        for value in outputs:
            value.note = dataclasses.replace(note, partial=partial)
