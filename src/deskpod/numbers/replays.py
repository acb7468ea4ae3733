"""Replays a launch, compares that with the compiled program's results, and looks for shards that draw alike."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from deskpod.jaxapi.intercept.tracing import Traced
from deskpod.numbers import noise
from deskpod.numbers.counterparts import dimensions_worked_along
from deskpod.numbers.provenance import Operation, Provenance, note_of
from deskpod.numbers.spool import Launch
from deskpod.support.unnoticed import time

HELD_BACK = "held-back"  # in place of a kind: a guess keeps this from being a finding, and the report says so


@dataclass
class Found:
    """What becomes a `NumbersFound`."""

    kind: str
    launch: Launch
    leaf: str
    operations: list[tuple[Operation, str]] = field(default_factory=list)  # each with a note
    facts: dict[str, str] = field(default_factory=dict)


class Replay:
    """Of one launch. Making it raises what the interpreter does."""

    def __init__(self, launch: Launch, traced: Traced, seconds: float) -> None:
        self.launch, self.traced, self.deadline = launch, traced, time.monotonic() + seconds
        inputs, self._results = launch.arrays()
        self.inputs = [traced.unused_input(n) if array is None else array for n, array in enumerate(inputs)]
        self.carried: dict[int, int] = {}
        """The input that each result becomes in the next launch."""

        self.mapped = {n for n, leaf in enumerate(launch.inputs) if traced.is_pmap and (not leaf or leaf.is_sharded)}
        """A `pmap`'s inputs with an axis of devices, which those with `in_axes=None` lack."""

        self.provenance = Provenance(self.deadline)
        values = self.provenance(traced.closed, self.inputs)
        self.exact, self.notes = [value.parts[0] for value in values], list(map(note_of, values))

    def leaf(self, position: int) -> str:
        """A result's name. That of the argument which it replaces says more."""
        name, shape = self.traced.result_names[position].removeprefix("result"), self.exact[position].shape
        fed = (n for n, each in enumerate(self.inputs) if self.notes[position].inputs >> n & 1 and each.shape == shape)
        last_key = name[name.rfind("[") :] if name.endswith("']") else name[name.rfind(".") :] if "." in name else None
        names = [own for n in fed if (own := self.traced.input_names[n]) and last_key and own.endswith(last_key)]
        state = self.traced.input_names[self.carried[position]] if position in self.carried else ""
        return state or (names[0] if len(names) == 1 else f"result{name}")

    def is_parted_by_keys_alone(self, position: int) -> bool:
        """Whether all that a `pmap`'s devices get for a result is equal, except for keys."""
        given = (
            each for n, each in enumerate(self.inputs) if self.notes[position].inputs >> n & 1 and n in self.mapped
        )
        return all(has_equal_rows(each) or holds_keys(each) for each in given)

    def is_parted_by_settings_alone(self, position: int) -> bool:
        """Whether a `pmap`'s devices get the same for a result but for single numbers, and exchange nothing."""
        note = self.notes[position]
        given = (each for n, each in enumerate(self.inputs) if note.inputs >> n & 1 and n in self.mapped)
        return not note.collectives and all(has_equal_rows(each) or each.ndim == 1 for each in given)

    def is_a_logarithm_of_zero(self, position: int) -> bool:
        """In log space, that stands for what is impossible. Nothing trains on it here."""
        origin, values = self.notes[position].non_finite, self.exact[position]
        if getattr(origin, "name", "") not in ("log", "log1p") or self.provenance.behind_gradients:
            return False
        is_finite = np.isfinite(values)
        return bool(is_finite.any() and (values[~is_finite] < 0).all())

    def wrong_results(self) -> Iterator[Found]:
        got = {n: array for n, array in enumerate(self._results) if array is not None}
        got = {n: array for n, array in got.items() if self.traced.closed.out_avals[n].dtype != jax.dtypes.float0}
        if wrong := noise.beyond_noise(self.traced.closed, self.inputs, self.exact, got, self.deadline):
            if self.provenance.undefined:
                raise NotImplementedError(f"{self.provenance.undefined}, and its result differs from the replay's")
            is_meant = {n: self.traced.rule_may_exchange and bool(self.notes[n].ruled) for n in wrong}
            worst = max(wrong, key=lambda n: (not is_meant[n], wrong[n]))
            if is_meant[worst]:
                what = (
                    "is meant to depend on the layout: it differs on whole arrays, but it comes through a "
                    "custom_partitioning whose shards exchange parts, as for a halo"
                )
                yield Found(HELD_BACK, self.launch, self.leaf(worst), facts={"what": what})
                return
            made_by = self.notes[worst].made_by
            facts = largest_gap(got[worst], self.exact[worst], wrong[worst])
            operations = [(made_by, "")] if made_by else []
            if ruled := self.notes[worst].ruled:
                along = ", ".join(map(str, dimensions_worked_along(ruled.equation)))
                facts["rule"] = along
                operations = [(ruled, f"the kernel works along dimension {along} here" if along else "")]
            yield Found("wrong-result", self.launch, self.leaf(worst), operations, facts)

    def shared_draws(self) -> Iterator[Found]:
        # A model's `init` draws equal weights, and throws away what it has computed with them.
        used = frozenset[int]().union(*(note.shared_draws for note in self.notes))
        shared = [each for key, each in self.provenance.shared_draws.items() if key in used]
        for draw, meeting, axes in shared:
            names = [name for n, name in enumerate(self.traced.input_names) if draw.key.inputs >> n & 1]
            places = [(draw.operation, ""), (meeting, "the bits meet each shard's own data here")]
            places += [(draw.key.key_made_by, "the key is made here")] if draw.key.key_made_by else []
            facts = {"axes": ", ".join(axes), "pmap": "yes" if self.traced.is_pmap else ""}
            yield Found("same-randomness", self.launch, ", ".join(filter(None, names)), places, facts)
        if self.traced.is_pmap and not shared:
            yield from itertools.islice(self._draws_of_every_host(), 1)

    def _draws_of_every_host(self) -> Iterator[Found]:
        """Keys that differ between a host's devices are meant to differ between hosts too."""
        hosts = len(self.launch.site[3])
        for draw in self.provenance.partly_shared:
            given = [n for n, leaf in enumerate(self.launch.inputs) if leaf and draw.key.inputs >> n & 1]
            devices = len(self.inputs[given[0]]) if given else 0
            own = devices // hosts
            if own and draw.twins == tuple((n % own, n) for n in range(own, devices)):
                names, facts = ", ".join(self.traced.input_names[n] for n in given), {"axes": "", "pmap": "hosts"}
                yield Found("same-randomness", self.launch, names, [(draw.operation, "")], facts)


def has_equal_rows(array: np.ndarray) -> bool:
    return array.ndim > 0 and len({row.tobytes() for row in array}) == 1


def holds_keys(array: np.ndarray) -> bool:
    return bool(array.dtype == np.uint32 and array.shape[-1:] == (2,))


def largest_gap(got: np.ndarray, wanted: np.ndarray, ratio: float) -> dict[str, str]:
    gaps = np.nan_to_num(abs(noise.as_numbers(got) - noise.as_numbers(wanted)), nan=np.inf) * np.isfinite(
        noise.as_numbers(wanted)
    )
    worst = np.unravel_index(np.argmax(np.nan_to_num(gaps)), gaps.shape)
    return {
        "element": str(list(map(int, worst))) if worst else "",
        "got": f"{got[worst].item():.6g}",
        "wanted": f"{wanted[worst].item():.6g}",
        "noise": f"{ratio:,.0f}" if math.isfinite(ratio) else "",
    }
