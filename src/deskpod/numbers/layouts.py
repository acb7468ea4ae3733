"""Compares a launch that is written shard by shard with the same function on one device, and explains a difference."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from deskpod.numbers import noise, one_device
from deskpod.numbers.first_difference import first_difference
from deskpod.numbers.interpreter import Interpreter, is_inexact
from deskpod.numbers.replays import HELD_BACK, Found, Replay, has_equal_rows, holds_keys, largest_gap
from deskpod.numbers.split_dimensions import PartialResults
from deskpod.record.costs import parameter_of

_MOST_COUNTS_TRIED = 8
_AGREES = 1e-3  # of the largest difference
_FITS = 0.05  # of a difference may be left over once a pattern is taken out
_FUSED = "each shard cuts its part into pieces, as of fused weights that are interleaved for the shards"

_Gaps = dict[int, tuple[np.ndarray, float]]
"""For each result that differs: its value on one device, and the gap as a multiple of what rounding explains."""


def layout_differences(replay: Replay) -> Iterator[Found]:
    traced, axes = replay.traced, one_device.manual_axes(replay.traced.closed)
    sharded = sum(1 << n for n, leaf in enumerate(replay.launch.inputs) if leaf and leaf.is_sharded)
    positions = [n for n, note in enumerate(replay.notes) if note.inputs & sharded and _ought_to_agree(replay, n)]
    if not axes or not positions:
        return
    if traced.has_refs:
        raise NotImplementedError("it has a mutable array")
    if not traced.call:
        raise NotImplementedError("it was compiled ahead of time, or takes more than arrays")
    if traced.is_pmap and not one_device.maps_first_axes(traced.closed):
        raise NotImplementedError("it maps another axis than the first")
    found = _Comparison(replay, axes, positions).verdict()
    is_vague = found and "split" in found.facts and not found.facts.keys() & {"how", "operation", "forward"}
    if found and (found.kind == HELD_BACK or is_vague) and len(axes) > 1 and not traced.is_pmap:
        found = next(_along_one_axis(replay, axes, positions), found)
    if found:
        yield found


def _along_one_axis(replay: Replay, axes: dict[str, int], positions: list[int]) -> Iterator[Found]:
    """What excuses a difference along one axis, or hides its start, may have no part in that along another."""
    for axis, size in axes.items():
        with contextlib.suppress(NotImplementedError, TimeoutError):
            kept = tuple(other for other in axes if other != axis)
            found = _Comparison(replay, {axis: size}, positions, kept).verdict()
            if found and found.kind != HELD_BACK:
                found.facts["along"] = axis
                yield found


def _ought_to_agree(replay: Replay, position: int) -> bool:
    """A `pmap` gives each device's own result. Only what a gradient has updated, alike on all, is the model's."""
    note, leaf = replay.notes[position], replay.launch.outputs[position]
    if note.made_by and note.made_by.name in ("pmax", "pmin") and position not in replay.carried:
        return False  # the worst shard's figure, for a log
    if not replay.traced.is_pmap:
        return True
    is_unmapped = leaf is not None and not leaf.is_sharded  # by `out_axes=None`
    return note.is_gradient and (is_unmapped or has_equal_rows(replay.exact[position]))


class _Comparison:
    """Of the results at `positions`. Random bits are fixed on both sides, since they go by a shard's shape.

    The twin has one device along `axes`, and as many as before along those `kept`.
    """

    def __init__(self, replay: Replay, axes: dict[str, int], positions: list[int], kept: tuple[str, ...] = ()) -> None:
        self._replay, self._axes, self._positions, self._kept = replay, axes, positions, kept
        self._traced, self._inputs, self._notes = replay.traced, replay.inputs, replay.notes
        self._deadline = replay.deadline
        self._cut_inputs = 0  # a bit for each of which one device gets only a part
        self._twin_inputs, self._twin = self._for_one_device()
        self._may_be_stages = one_device.takes_its_one_row(self._traced.closed, self._twin)
        self._sharded = self._run(self._traced.closed, self._inputs)
        self._compared: set[int] = set()

    def verdict(self) -> Found | None:
        if not (gaps := self._gaps(self._twin)):
            return None
        variables, asks_for_count = one_device.captured_numbers(self._traced)
        if not (left := self._not_scaled_on_purpose(gaps, variables)):
            excuse = "a number in it that equals a count of devices or a shard's length explains that"
            return self._held_back(next(iter(gaps)), excuse)
        found = {n: self._difference(n, *gap) for n, gap in left.items()}
        is_gradient_alone = self._is_gradient_alone(found, self._compared - gaps.keys())
        first, is_cut = next(iter(found)), False
        for position in sorted(found, key=lambda n: "pattern" not in found[n].facts):
            facts = found[position].facts
            if position == first and not asks_for_count and self._is_unexplained(position, facts):
                with contextlib.suppress(TimeoutError):  # the finding does without
                    self._find_the_first_difference(found[position], position)
            is_sure = "pattern" in facts or facts.get("how") in ("added", "split-twice", "averaged", "summed")
            note = self._notes[position]
            if self._kept and note.depends_on_place.isdisjoint(self._axes):
                is_sure = is_sure or bool(note.scaled) or facts.get("how") == "counted"
            is_excused = not is_sure and note.depends_on_place
            if is_excused and is_gradient_alone and self._is_a_weights_update(position):
                facts["forward"], is_sure = "agrees", True
            is_cut = is_cut or facts.get("how") == "cut"  # the later results come of it too
            excuse = self._excuse(position, is_sure, asks_for_count) or (_FUSED if is_cut and not is_sure else "")
            if not excuse and self._kept and not is_sure:
                excuse = "the other axes may explain that"
            if not excuse:
                self._check_unchanged()
                if not is_sure and "split" in facts and not self._traced.is_pmap:  # nothing more telling is known
                    self._name_the_operation(found[position], position)
                return found[position]
        return self._held_back(position, excuse)

    def _held_back(self, position: int, excuse: str) -> Found:
        what = f"is meant to depend on the layout: it differs on one device, but {excuse}"
        return Found(HELD_BACK, self._replay.launch, self._replay.leaf(position), facts={"what": what})

    def _gaps(self, twin: object, interpreter: Interpreter | None = None) -> _Gaps:
        results, sharded = self._run(twin, self._twin_inputs, interpreter), self._sharded
        comparable = (n for n in self._positions if self._is_comparable(results[n], sharded[n]))
        alone = {n: np.broadcast_to(results[n], sharded[n].shape) for n in comparable}
        self._compared.update(alone)
        ratios = noise.beyond_noise(self._traced.closed, self._inputs, sharded, alone, self._deadline, fixes_bits=True)
        return {n: (alone[n], ratio) for n, ratio in ratios.items()}

    def _not_scaled_on_purpose(self, gaps: _Gaps, variables: list[one_device.Variable]) -> _Gaps:
        """The job may scale by the number of devices, or by a shard's rows. That number is another on one device."""
        traced, shapes = self._traced, self._shapes(self._twin_inputs)
        kept = [size for axis, size in one_device.manual_axes(traced.closed).items() if axis in self._kept]
        for sizes in one_device.sizes_by_layout(traced.closed, self._twin, self._axes.values(), kept):
            for literals in _all_and_each(one_device.sizes_in(self._twin, sizes)) if gaps else ():
                still = self._gaps(self._twin, one_device.WithSizes(literals, self._deadline))
                gaps = {n: gaps[n] for n in still if n in gaps}
            suspects = [each for each in variables if not isinstance(each.value, int) or each.value in sizes]
            for chosen in _all_and_each(suspects):
                if gaps and (other := one_device.trace_with_sizes(traced, shapes, chosen, sizes, self._kept)):
                    gaps = {n: gaps[n] for n in self._gaps(other) if n in gaps}
        return gaps

    def _is_gradient_alone(self, differing: Iterable[int], agreeing: Iterable[int]) -> bool:
        """If the forward pass comes through the shards' exchange unchanged, no dependence on the layout is meant."""
        forward = [
            self._notes[n]
            for n in agreeing
            if not self._notes[n].is_gradient and is_inexact(self._replay.exact[n].dtype)
        ]
        # Behind a layer that starts at zero, any forward pass gives the same.
        zeros = sum(1 << n for n, each in enumerate(self._inputs) if each.ndim > 1 and not each.any())
        agrees = any(note.depends_on_place and not note.inputs & zeros for note in forward)
        return agrees and not self._may_be_stages and all(self._notes[n].is_gradient for n in differing)

    def _is_a_weights_update(self, position: int) -> bool:
        """A figure for a log, such as the norm of a shard's own gradient, is not."""
        return self._notes[position].is_update and self._replay.exact[position].size > 1

    def _shapes(self, inputs: list[np.ndarray]) -> list[tuple[int, ...]]:
        """Without the dimension in which NumPy holds a key's words."""
        avals = self._traced.closed.in_avals
        return [array.shape[: len(aval.shape)] for array, aval in zip(inputs, avals, strict=True)]

    def _for_one_device(self) -> tuple[list[np.ndarray], Any]:
        """The inputs, and the function traced for them.

        State that differs between a `pmap`'s devices may be a batch, as walkers and environments are. If the function
        cannot take it so, as with running statistics, one device keeps the first one's.
        """
        inputs = [_as_one_row(each) if n in self._replay.mapped else each for n, each in enumerate(self._inputs)]
        if columns := self._constant_columns(inputs):
            whole = [_joined(self._inputs[n]) if n in columns else each for n, each in enumerate(inputs)]
            with contextlib.suppress(NotImplementedError):
                return whole, one_device.trace_again(self._traced, self._shapes(whole), self._kept)
        own = [
            n
            for n in self._replay.carried.values()
            if n in self._replay.mapped and inputs[n].size == self._inputs[n].size
        ]
        try:
            return inputs, one_device.trace_again(self._traced, self._shapes(inputs), self._kept)
        except NotImplementedError:
            if not own:
                raise
        for number in own:
            inputs[number] = self._inputs[number][:1]
            self._cut_inputs |= 1 << number
        return inputs, one_device.trace_again(self._traced, self._shapes(inputs))

    def _constant_columns(self, rows: list[np.ndarray]) -> list[int]:
        """The parts of a batch that happen to be equal on all devices, as a mask without padding is."""
        given = [n for n in self._replay.mapped if n not in self._replay.carried.values() and self._inputs[n].ndim > 1]
        joined = [n for n in given if rows[n].size == self._inputs[n].size]
        names = [parameter_of(name) for name in self._traced.input_names]

        def goes_with(number: int, other: int) -> bool:
            column, batch = self._inputs[number], self._inputs[other]
            is_a_mask = batch.shape[: column.ndim] == column.shape and bool(np.all(column == 1))
            return is_a_mask or (names[number] == names[other] and column.shape[1] == batch.shape[1])

        equal = (n for n in given if n not in joined and not holds_keys(self._inputs[n]))
        return [n for n in equal if any(goes_with(n, other) for other in joined)]

    def _is_unexplained(self, position: int, facts: dict[str, str]) -> bool:
        is_plain_pmap = self._traced.is_pmap and not ("pattern" in facts or self._notes[position].scaled)
        return "split" in facts or is_plain_pmap

    def _find_the_first_difference(self, found: Found, position: int) -> None:
        closed, twin = self._traced.closed, self._twin
        if first := first_difference(
            closed, twin, self._inputs, self._twin_inputs, position, self._kept, self._deadline
        ):
            split = " and ".join(f"`{axis}`" for axis in first.axes) or found.facts.get("split", "its devices")
            found.facts |= {"how": first.how, "split": split}
            found.operations = [(first.operation, "the shards' values part from one device's here")]
            found.operations += [(first.psum, "and are added up here")] if first.psum else []

    def _name_the_operation(self, found: Found, position: int) -> None:
        closed, twin = self._traced.closed, self._twin
        if partial := PartialResults(closed, twin, self._deadline).first_behind(closed, self._inputs, position):
            split = partial.split
            names = [name for n, name in enumerate(self._traced.input_names) if split.inputs >> n & 1]
            found.facts |= {
                "split": " and ".join(f"`{axis}`" for axis in split.axes),
                "operation": partial.operation.name,
                "length": str(split.length),
                "input": names[0] if len(names) == 1 else "",
            }
            found.operations = [
                (partial.operation, "each shard does this on its own part alone"),
                (split.shard_map, "this shard_map splits it"),
            ]

    def _excuse(self, position: int, has_pattern: bool, asks_for_count: bool) -> str:
        """Why a result may rightly be another on one device, if there is a reason."""
        if asks_for_count:
            return "the function asks JAX for the count of devices"
        if has_pattern:
            return ""
        if self._notes[position].inputs & self._cut_inputs:
            return "it comes of state that each device has for itself"
        if self._notes[position].depends_on_place:
            return "it comes of axis_index or a permutation"
        integers = (n for n, array in enumerate(self._inputs) if array.dtype.kind in "iu")
        if any(self._notes[position].row_numbers >> n & 1 for n in integers):
            return "each shard gets numbers of rows, such as offsets, that may count within its own part"
        if not self._traced.is_pmap and self._may_be_stages:
            return "each shard gets one row of an array, as a pipeline's stage does"
        return "a value is near the largest that its type holds" if self._replay.provenance.may_overflow else ""

    def _run(
        self, closed: object, inputs: list[np.ndarray], interpreter: Interpreter | None = None
    ) -> list[np.ndarray]:
        interpreter = interpreter or Interpreter(self._deadline, fixes_bits=True)
        return [value.parts[0] for value in interpreter(closed, inputs)]

    def _is_comparable(self, alone: np.ndarray, sharded: np.ndarray) -> bool:
        return bool(alone.shape[self._traced.is_pmap :] == sharded.shape[self._traced.is_pmap :])

    def _check_unchanged(self) -> None:
        """The job may have changed what the function captures, since it was first traced."""
        again = self._run(one_device.trace_again(self._traced, None), self._inputs)
        if any(noise.distance(now, then) for now, then in zip(again, self._sharded, strict=True)):
            raise NotImplementedError("it no longer traces as it did")

    def _difference(self, position: int, alone: np.ndarray, ratio: float) -> Found:
        sharded = self._sharded[position]
        note, facts = self._notes[position], largest_gap(sharded, alone, ratio)
        sources = [(self._traced.input_names[n], each) for n, each in enumerate(self._inputs) if note.inputs >> n & 1]
        if pattern := _pattern(noise.as_numbers(sharded), noise.as_numbers(alone), sources, self._axes):
            facts["pattern"] = pattern
        operations = [(each, f"`{each.name}`") for each in reversed(note.collectives)]
        is_exchanged = any(each.name == "ppermute" for each in note.collectives)
        if not pattern and note.misindexed and not (note.depends_on_place or self._may_be_stages):
            indexing, shard_map, split = note.misindexed
            along = " and ".join(f"`{axis}`" for axis in sorted(split))
            facts["pattern"] = f"rows are split along {along}, and the indices into them are not"
            operations[:0] = [(indexing, "each shard looks them up in its own part here"), (shard_map, "the specs")]
        elif not pattern and is_exchanged and not self._may_be_stages:
            if few := _few_elements(noise.as_numbers(sharded), noise.as_numbers(alone)):
                facts["pattern"] = few
                if note.sent_alike:
                    operations.insert(0, (note.sent_alike, "every shard sends the same values, which it takes here"))
        elif note.scaled and not pattern:
            operations.insert(0, (note.scaled, "each shard divides by a number of its own here"))
        elif not pattern and note.shard_map and not self._traced.is_pmap:
            facts["split"] = " and ".join(f"`{axis}`" for axis in sorted(note.split)) or "its axes"
            is_inside = note.made_by and note.shard_map.equation in note.made_by.under_way
            inner = [(note.made_by, "")] if note.made_by and is_inside and not operations else operations
            operations = [*inner[:3], (note.shard_map, "each shard sees only its own part in this shard_map")]
        return Found(
            "layout-dependent",
            self._replay.launch,
            self._replay.leaf(position),
            operations or [(note.made_by, "")] if note.made_by else operations,
            facts,
        )


def _all_and_each(suspects: list[Any]) -> list[list[Any]]:
    singles = [[each] for each in suspects[:_MOST_COUNTS_TRIED]]
    pairs = [list(pair) for pair in itertools.combinations(suspects, 2)] if len(suspects) in (3, 4) else []
    return [suspects, *singles, *pairs] if len(suspects) > 1 else singles


def _as_one_row(array: np.ndarray) -> np.ndarray:
    """A `pmap`'s input for one device: one copy, one key, or all the devices' batches as one."""
    if has_equal_rows(array) or (holds_keys(array) and array.ndim == 2):
        return array[:1]
    return _joined(array)


def _joined(array: np.ndarray) -> np.ndarray:
    return array.reshape(1, -1, *array.shape[2:]) if array.ndim > 1 else array


def _pattern(
    sharded: np.ndarray, alone: np.ndarray, sources: list[tuple[str, np.ndarray]], axes: dict[str, int]
) -> str:
    """How a result goes with the number of devices: as a whole, in its change from an input, or by an input more."""
    fits = functools.partial(_fits, sharded - alone)
    counts = [(size, "on " + " or ".join(f"`{axis}`" for axis in axes if axes[axis] == size)) for size in axes.values()]
    counts.append((math.prod(axes.values()), "in the mesh"))
    numbers = [(name, noise.as_numbers(array)) for name, array in sources if array.size <= alone.size]
    bases = [
        ("", 0.0),
        *((f"its change from `{name}` is ", each) for name, each in numbers if each.shape == alone.shape),
    ]
    for count, where in counts:
        for words, base in bases:
            for factor, how in ((count, "large"), (1 / count, "small")):
                if fits((factor - 1) * (alone - base)):
                    return f"{words or 'it is '}{count} times too {how}, the number of devices {where}"
        for name, each in numbers:
            if each.shape == alone.shape[alone.ndim - each.ndim :] and fits((count - 1) * each):
                return f"`{name}` is added {count} times, the number of devices {where}"
    return ""


def _few_elements(sharded: np.ndarray, alone: np.ndarray) -> str:
    """A shift that is meant changes nearly all elements. A wrong halo changes only those near the shards' edges."""
    gaps = abs(sharded - alone)
    differs = gaps > _AGREES * gaps.max()
    if np.count_nonzero(differs) >= np.count_nonzero(~differs & (alone != 0)):
        return ""
    return f"{np.count_nonzero(differs):,} of its {differs.size:,} elements differ, and the rest agree"


def _fits(gap: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.linalg.norm((gap - expected).ravel()) < _FITS * np.linalg.norm(gap.ravel()))
