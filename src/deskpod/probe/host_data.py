"""Digests a host's own data as it enters a global array or a program that spans hosts.

The launch and placement hooks call this. `replica-mismatch` and `duplicate-data` compare the digests. Under `watch
--numbers` it also digests some replicated results now and then, the same on all hosts, to find copies that have parted.
That reads only this host's own copies, and launches nothing.
"""

import functools
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deskpod.jaxapi import host_values
from deskpod.jaxapi.observe import launches, placement
from deskpod.jaxapi.observe.launches import Program
from deskpod.jaxapi.signatures import type_text
from deskpod.probe.array_misuse import MisuseProbe
from deskpod.probe.programs import ProgramProbe
from deskpod.probe.weak_notes import WeakNotes
from deskpod.record import variable_names
from deskpod.record.events import NO_STACK, DataEntered, Shard
from deskpod.record.recorder import Recorder, in_background

_CHECKS = "data that must be equal across hosts"
_DEFERRED_KEPT = 8
_SEARCHES_PER_PLACE = 3
# On a real cluster, reading a device's array would hold up the launches queued behind it.
_EARLY_STEPS = 100
_MOST_EARLY_BYTES = 4 << 20
_MOST_LATER_BYTES = 64 << 10

_FIRST, _EVERY = 2, 100  # launches of a program
_MOST_BYTES = 4 << 20  # from each device
_MOST_LEAVES = 32


@dataclass(eq=False)
class _Deferred:
    event: DataEntered
    written: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.deferred: list[_Deferred] = []  # those behind the launch under way


def _is_private_arithmetic(program: Program) -> bool:
    """An eager operation on replicated values, which each host works out alone.

    A host may mix its own scalar into one and keep the result to itself, as in `tokens / elapsed` or
    `keys[process_index]`. Such a scalar is compared only once its result reaches any other program.
    """
    return program.replicated and not program.collectives and not program.signature.defined_at


class DataProbe(launches.Listener, placement.PlacementListener):
    """Writes `DataEntered`. On a real cluster it `is_frugal`, and reads only what cannot slow the job."""

    def __init__(
        self, recorder: Recorder, programs: ProgramProbe, misuse: MisuseProbe, real_values: bool, is_frugal: bool
    ) -> None:
        self._is_frugal = is_frugal
        self._real_values = real_values  # in a dry run only transfers and placings count
        self._recorder = recorder
        self._programs = programs
        self._misuse = misuse
        self._thread = _Thread()
        self._deferred: WeakNotes[list[_Deferred]] = WeakNotes()
        self._digested: WeakNotes[tuple[str, str, str]] = WeakNotes()
        self._names: WeakNotes[tuple[int, str]] = WeakNotes()
        self._failed_searches: Counter[int] = Counter()
        # A real job's step must stay in C++, where its inputs are not seen. So a line whose scalar has once reached
        # another program is compared at once from then on.
        self._feeding: set[int] = set()

    def install(self) -> None:
        guard = functools.partial(self._recorder.guarded, checks=_CHECKS, blind=True)
        if self._real_values:
            launches.subscribe(self, guard)
        placement.observe_placements(self, guard)

    def _can_afford(self, parts: Sequence[Any]) -> bool:
        if any(map(host_values.is_deleted, parts)):  # JAX is about to tell the job so
            return False
        if not self._is_frugal:
            return self._real_values
        size = sum(map(host_values.size_of, parts))
        if self._programs.steps < _EARLY_STEPS:
            return size <= _MOST_EARLY_BYTES
        return size <= _MOST_LATER_BYTES and not any(map(host_values.is_on_device, parts))

    def before_launch(self, program: Program, inputs: Sequence[Any] | None) -> None:
        self._thread.deferred = []
        if inputs:
            is_fed = [self._follow(program, value) for value in inputs]
            if _is_private_arithmetic(program) or (any(is_fed) and not self._is_frugal):
                program.needs_inputs = True

    def _follow(self, program: Program, value: Any) -> bool:
        """Whether a host's own scalar went into this input."""
        behind = [entry for array in host_values.arrays_in(value) for entry in self._deferred.get(array) or ()]
        if _is_private_arithmetic(program):
            self._thread.deferred += behind
        else:
            for entry in (entry for entry in behind if not entry.written):
                entry.written = True
                self._feeding.update([entry.event.stack] if self._is_frugal else ())
                self._recorder.write(entry.event)
        return bool(behind)

    def host_input(self, program: Program, position: int, value: Any) -> None:
        self._input_entered(program, position, value, False)

    def local_input(self, program: Program, value: Any) -> None:
        if program.launches <= _EARLY_STEPS and (construction := placement.pmap_input(value)):
            self.constructed(construction)

    def constant(self, program: Program, position: int, value: Any) -> None:
        self._input_entered(program, position, value, True)

    def after_launch(self, program: Program, outputs: Any) -> None:
        entries = self._thread.deferred
        if entries and (deferred := [entry for entry in dict.fromkeys(entries) if not entry.written]):
            for array in host_values.arrays_in(outputs):
                self._deferred.set(array, deferred[-_DEFERRED_KEPT:])

    def put_everywhere(self, value: Any, hosts: str) -> None:
        if not self._can_afford([value]):
            return
        stack = self._recorder.stack()
        value_type, shard = self._whole(value, hosts)
        name = self._name(value, stack)
        self._recorder.write(DataEntered("device_put", name, value_type, stack, [shard], background=in_background()))

    def put_elsewhere(self, host: int) -> None:
        self._misuse.put_elsewhere(host)

    def transferred(self, description: str, route: str, hosts: list[int]) -> None:
        self._programs.transferred(description, route, hosts)

    def constructed(self, construction: placement.Construction) -> None:
        is_own = all(part.holders.isdecimal() for part in construction.parts)  # only the first batches are compared
        if is_own and self._is_frugal and self._programs.steps >= _EARLY_STEPS:
            return
        if not self._can_afford([part.value for part in construction.parts]):
            return
        stack = self._recorder.stack()
        arrays = [host_values.to_numpy(part.value) for part in construction.parts]
        shards = [self._shard(part, array) for part, array in zip(construction.parts, arrays, strict=True)]
        event = DataEntered(
            construction.route, self._name(construction.source, stack), construction.type, stack, shards
        )
        event.varied, event.background = host_values.has_varied_rows(arrays), in_background()
        self._recorder.write(event)

    def _shard(self, part: placement.Part, array: Any) -> Shard:
        digest, preview = self._digest(array, part.holders), host_values.preview_of(array)
        for copy in map(host_values.to_numpy, () if self._is_frugal else part.copies):
            if (other := host_values.digest_of(copy)) != digest:
                previews = f"{preview} and {host_values.preview_of(copy)}"
                return Shard(part.index, part.holders, f"{digest} {other}", previews)
        return Shard(part.index, part.holders, digest, preview)

    def _input_entered(self, program: Program, position: int, value: Any, is_constant: bool) -> None:
        if not self._can_afford([value]):
            return
        defer = not is_constant and _is_private_arithmetic(program) and host_values.is_scalar(value)
        definition = self._programs.definition_of(program)
        stack = self._recorder.stack()
        value_type, shard = self._whole(value, definition.hosts)
        event = DataEntered("argument", "", value_type, stack, [shard], definition.function)
        event.slot, event.background = f"{definition.digest}/{position}", in_background()
        event.eager = not definition.defined_at
        if program.collectives and definition.digest:
            # Inputs are heard after their launch is counted, constants before.
            event.launch = self._programs.launch_counts[definition.digest] + is_constant
        if is_constant:
            capture = self._misuse.capture_of(value)
            event.route = "constant"
            event.name, event.captured_at = (capture.name, capture.stack) if capture else ("", NO_STACK)
        elif definition.defined_at and position < len(program.signature.input_names):
            event.name = program.signature.input_names[position]
        else:
            event.name = self._name(value, stack)
        if defer and stack not in self._feeding:
            self._thread.deferred.append(_Deferred(event))
        else:
            self._recorder.write(event)

    def _digest(self, array: Any, holders: str) -> str:
        digest = host_values.digest_of(array)
        if self._programs.trail and not holders.isdecimal():
            self._programs.trail.save_array(digest, array)
        return digest

    def _whole(self, value: Any, hosts: str) -> tuple[str, Shard]:
        immutable = bool(host_values.arrays_in(value))
        facts = self._digested.get(value) if immutable else None
        if facts is None:
            array = host_values.to_numpy(value)
            facts = (
                type_text(value if immutable else array),
                self._digest(array, hosts),
                host_values.preview_of(array),
            )
            if immutable:
                self._digested.set(value, facts)
        return facts[0], Shard("", hosts, *facts[1:])

    def _name(self, value: Any, stack: int) -> str:
        """One search names every leaf of a pytree, and a line that passes only temporaries is soon left alone."""
        if not host_values.is_array(value) or self._failed_searches[stack] >= _SEARCHES_PER_PLACE:
            return ""
        sources = host_values.sources_of(value)
        if not (name := self._known_name(sources[:1], stack)):
            for frame in reversed(variable_names.user_frames()):
                for path, found in variable_names.named_objects(frame, frame.f_lasti):
                    # An outer frame's `batch['x']` says more than an inner one's `leaf`.
                    if host_values.is_array(found) and not self._known_name([found], stack):
                        self._names.set(found, (stack, path))
            name = self._known_name(sources, stack)
        self._failed_searches[stack] = 0 if name else self._failed_searches[stack] + 1
        return name

    def _known_name(self, sources: list[Any], stack: int) -> str:
        return next((known[1] for source in sources if (known := self._names.get(source)) and known[0] == stack), "")


class ResultProbe(launches.Listener):
    def __init__(self, recorder: Recorder, programs: ProgramProbe) -> None:
        self._recorder, self._programs = recorder, programs

    def install(self) -> None:
        launches.subscribe(self, functools.partial(self._recorder.guarded, checks="copies of replicated results"))

    def after_launch(self, program: Program, outputs: Any) -> None:
        if program.launches % _EVERY != _FIRST or not program.signature.defined_at:
            return
        arrays = list(enumerate(host_values.arrays_in(outputs)))
        copied = [(n, each) for n, each in arrays if each.is_fully_replicated and each.nbytes <= _MOST_BYTES]
        definition, room = self._programs.definition_of(program), _MOST_BYTES
        # Each reading starts at another leaf, so that all have their turn.
        start = program.launches // _EVERY % max(1, len(copied))
        for position, array in (*copied[start:], *copied[:start])[:_MOST_LEAVES] if definition.digest else ():
            if (room := room - array.nbytes) < 0:
                break
            copies = {
                host_values.digest_of(each): each
                for each in (host_values.to_numpy(s.data) for s in array.addressable_shards)
            }
            preview = " and ".join(map(host_values.preview_of, list(copies.values())[:2]))
            shard = Shard("", definition.hosts, " ".join(copies), preview)
            event = DataEntered("result", f"result {position}", type_text(array), self._recorder.stack(), [shard])
            event.function, event.slot = definition.function, f"{definition.digest}/result {position}"
            event.launch = program.launches
            self._recorder.write(event)
