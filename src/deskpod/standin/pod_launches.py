"""Follows the launches of programs that the pod's compiler has passed: do they fit beside the job's other arrays?

It also notes what becomes of large arguments and of held arrays, for `missed-donation` and `held-array`.
`compile_routing` calls this in a host: for every launch of a dry run, and otherwise for each program's first.
"""

import atexit
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from deskpod.jaxapi import tracebacks
from deskpod.jaxapi.arrays import on_device, shard_bytes
from deskpod.jaxapi.intercept import compiles
from deskpod.jaxapi.intercept.placeholders import address_of
from deskpod.jaxapi.signatures import sharding_text, type_text
from deskpod.record.costs import common_holder, parameter_of
from deskpod.record.events import ArgumentFollowed, Held, HeldRead, PodCompiled, PodLaunched
from deskpod.record.recorder import Recorder
from deskpod.record.variable_names import paths_by_id

_FOLLOWED_LAUNCHES = 3
_SMALLEST_LEAF = 64 << 10
_SMALLEST_ARGUMENT = 16 << 20
_HELD_KEPT = 32


def exhausted(function: str, needed: int, limit: int) -> str:
    return f"RESOURCE_EXHAUSTED: Out of memory: `{function}` needs {needed} of {limit} bytes"


def _held(kind: str, sharding: str, made_at: int, members: list[tuple[int, str]]) -> Held:
    sizes, paths = zip(*members, strict=True)
    return Held(sum(sizes), len(sizes), kind, sharding, made_at, common_holder(paths))


@dataclass
class Launchable:
    compiled: PodCompiled
    devices: list[Any]
    input_names: list[str]
    donated: Sequence[bool]
    launches: int = 0
    most_held: int = -1
    has_grown: bool = False  # what the job holds, by the latest count
    results: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    counted_at: int = 0  # the launch of the latest count
    counted: int = 0
    growth: float = 0  # for each launch before it

    def is_due_for_a_count(self) -> bool:
        """Counting is slow, so it is done ever more rarely, and when the growth so far would have filled the device."""
        if self.launches <= _FOLLOWED_LAUNCHES or self.launches.bit_count() == 1:
            return True
        expected = self.counted + self.growth * (self.launches - self.counted_at)
        room = (self.compiled.limit_bytes or 0) - (self.compiled.peak_bytes or 0)
        return self.growth > 0 and expected - self.compiled.margin_bytes > room

    def note_count(self, held: int) -> None:
        self.growth = (held - self.counted) / (self.launches - self.counted_at)
        self.counted_at, self.counted = self.launches, held


@dataclass
class _Argument:
    program: str
    name: str
    launched_at: int
    is_due: bool
    """Whether it should be gone by the next launch. A caller may well hold on to the first state."""

    leaves: dict[int, "weakref.ref[Any]"] = field(default_factory=dict)


class PodLaunches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._followed: dict[int, _Argument] = {}  # by a leaf's id
        self._unread: dict[int, tuple[int, str]] = {}  # by a held array's address: the stack that made it, and its type
        self.reading = recorder.guarded(self._read, "held-array")
        self._dropped = recorder.guarded(self._drop, "missed-donation")
        self._follow_safely = recorder.guarded(self._follow, "missed-donation")
        self._held_safely = recorder.guarded(self._record_held, "the arrays that the job holds beside a program")
        atexit.register(self._forget)

    def _forget(self) -> None:
        """What the interpreter drops as it shuts down says nothing, and could no longer be recorded."""
        for argument in list(self._followed.values()):
            argument.leaves.clear()

    def launching(self, program: Launchable | None, inputs: list[Any], counts_held: bool) -> None:
        """Raises what the pod would, if the program does not fit."""
        for leaf in inputs if self._followed else ():
            if argument := self._followed.get(id(leaf)):
                self._conclude(argument, "used")
        if program is None:
            return
        program.launches += 1
        for argument in {id(each): each for each in list(self._followed.values()) if each.is_due}.values():
            if argument.program == program.compiled.program:
                self._conclude(argument, "used")
        event, held = program.compiled, 0
        if program.is_due_for_a_count():
            held = self._held_safely(program, inputs, counts_held) or 0
            program.note_count(held)
        needed, limit = (event.peak_bytes or 0) + held, event.limit_bytes or 0
        if event.status == "too-large" or (held and needed - event.margin_bytes > limit):
            message = exhausted(event.function, needed, limit)
            self._recorder.write(
                dataclasses.replace(event, status="too-large", message=message, stack=self._recorder.stack())
            )
            raise compiles.runtime_error(message)
        if program.launches <= _FOLLOWED_LAUNCHES and event.defined_at:
            self._follow_safely(program, inputs)

    def launched(self, program: Launchable | None, outputs: Any) -> None:
        if program and program.launches < _FOLLOWED_LAUNCHES:
            program.results.update((id(array), array) for array in outputs if shard_bytes(array))

    def _read(self, values: Sequence[Any], is_by_own_function: bool) -> None:
        """Only a dry run hears of every use, in any thread. To stack arrays is to prepare them for a function."""
        groups = Counter(self._unread.get(address_of(value)) for value in values) if self._unread else {}
        for group, count in groups.items():
            if group:
                for address in [address for address, other in self._unread.copy().items() if other == group]:
                    self._unread.pop(address, None)
                self._recorder.write(HeldRead(*group, is_by_own_function or count > 1))

    def _record_held(self, program: Launchable, inputs: list[Any], counts_held: bool) -> int:
        device = next((each for each in program.devices if each.process_index == each.client.process_index()), None)
        arrays = on_device(device, but=inputs) if device and counts_held else []
        total = sum(size for _, size in arrays)
        had_grown, program.has_grown = program.has_grown, total > program.most_held
        if program.has_grown or had_grown:
            program.most_held = max(total, program.most_held)
            alike: dict[tuple[str, str, int], list[tuple[int, str]]] = {}
            paths = paths_by_id() if total >= _SMALLEST_ARGUMENT else {}
            for array, size in (each for each in arrays if each[1] > total // 10_000):
                layout = sharding_text(array.sharding).partition(" on mesh")[0]
                made_at = self._recorder.stack_of(tracebacks.birth_of(array))
                alike.setdefault((type_text(array), layout, made_at), []).append((size, paths.get(id(array), "")))
                self._unread[address_of(array)] = made_at, type_text(array)
            held = sorted((_held(*key, members) for key, members in alike.items()), reverse=True)
            births = [self._recorder.stack_of(tracebacks.birth_of(leaf)) for leaf in inputs]
            name, stack = program.compiled.program, self._recorder.stack()
            self._recorder.write(PodLaunched(name, stack, total, held[:_HELD_KEPT], births, program.launches))
        return total

    def _follow(self, program: Launchable, inputs: list[Any]) -> None:
        by_name: dict[str, list[Any]] = {}
        for name, leaf, is_donated in zip(program.input_names, inputs, program.donated, strict=False):
            if name and not is_donated and shard_bytes(leaf) >= _SMALLEST_LEAF:
                by_name.setdefault(parameter_of(name), []).append(leaf)
        for name, leaves in by_name.items():
            if sum(map(shard_bytes, leaves)) >= _SMALLEST_ARGUMENT:
                argument = _Argument(program.compiled.program, name, self._recorder.stack(), program.launches > 1)
                if all(id(leaf) in program.results for leaf in leaves):
                    self._write(argument, "replaced")
                for leaf in leaves:
                    self._followed[id(leaf)] = argument
                    argument.leaves[id(leaf)] = weakref.ref(leaf, functools.partial(self._dropped, id(leaf)))

    def _drop(self, key: int, reference: object) -> None:
        if argument := self._followed.pop(key, None):
            del argument.leaves[key]
            if not argument.leaves:
                self._conclude(argument, "dropped")

    def _conclude(self, argument: _Argument, fate: Any) -> None:
        for key in argument.leaves:
            self._followed.pop(key, None)
        argument.leaves.clear()
        self._write(argument, fate)

    def _write(self, argument: _Argument, fate: Any) -> None:
        stack = self._recorder.stack()
        self._recorder.write(ArgumentFollowed(argument.program, argument.name, fate, stack, argument.launched_at))
