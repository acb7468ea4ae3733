"""Finds the array behind an error about global arrays, and notes global arrays that are printed.

JAX's errors name neither the variable nor the line that made the array. This finds both while the frames are still
live, and hangs them on the exception. `exits` records them only if that exception ends the host.
"""

import ast
import itertools
import re
import sys
from dataclasses import dataclass
from typing import Any

from deskpod.jaxapi import arrays, host_values, tracebacks
from deskpod.jaxapi.compilation import Compilation
from deskpod.jaxapi.observe import arrays as reads
from deskpod.jaxapi.observe import placement
from deskpod.jaxapi.signatures import sharding_text, type_text
from deskpod.probe import handlers
from deskpod.probe.exits import chain_of, steps_of
from deskpod.probe.programs import FROM_COMPILER
from deskpod.probe.weak_notes import WeakNotes
from deskpod.record import frames, variable_names
from deskpod.record.events import NO_STACK, ArrayFacts, ArrayPrinted, Raised
from deskpod.record.own_faults import is_raised_by_user
from deskpod.record.recorder import Recorder

_DIAGNOSIS = "_deskpod_diagnosis"  # an attribute of exceptions: the job may yet catch them, and then all is well
_ABOUT_ADDRESSING = re.compile(r"addressable|(non|host).local|must be local", re.IGNORECASE)
_OF_LOCALITY = ("is_fully_addressable", "is_fully_replicated", "addressable_shards", "addressable_devices")
_PRINTERS = re.compile(r"[/\\](logging[/\\]\w+|pprint|string)\.py$")
_CAPTURES_KEPT = 8


@dataclass
class Capture:
    """Where a traced function captured an array, and by which name."""

    name: str
    stack: int


def _other_global_arrays(error: BaseException, name: str) -> list[str]:
    """Those that the failing expression names too, and would fail on next."""
    users = [step for step in steps_of(error) if frames.origin_of(step.tb_frame.f_code.co_filename) == "user"]
    named = variable_names.mentioned(users[-1].tb_frame, users[-1].tb_lasti) if users and name else ()
    return [other for other, value in named if other != name and arrays.is_global(value)]


class MisuseProbe:
    """Remembers where global arrays were captured and placed, in case an error follows."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._captures: WeakNotes[list[Capture]] = WeakNotes()
        self._printed: set[int] = set()
        self._placed_at: dict[int, int] = {}  # by the host that owns the device

    def install(self) -> None:
        reads.observe_failed_reads(self._read_failed)
        reads.observe_printing(self._printing)
        reads.observe_captures(self._captured)

    def note_device(self, compilation: Compilation) -> None:
        """Under `jax.default_device` a program makes an array on another host, with nothing put there."""
        device = compilation.devices[0]
        if not compilation.spans_hosts and device.process_index != device.client.process_index():
            self._placed_at.setdefault(device.process_index, self._recorder.stack())

    def put_elsewhere(self, host: int) -> None:
        stack = self._recorder.stack()
        # Operations on such an array put their own operands there too, and are not to blame.
        if host not in self._placed_at or self._recorder.frames_of(stack)[-1].function == "device_put":
            self._placed_at[host] = stack

    def capture_of(self, array: Any) -> Capture | None:
        """Where the call under way captured this array. Nested traces capture it again, further out."""
        captures = self._captures.get(array) or self._captures.get(host_values.sources_of(array)[-1]) or []
        call = self._recorder.calls_of(self._recorder.stack())
        own = (capture for capture in captures if self._recorder.calls_of(capture.stack)[: len(call)] == call)
        return next(own, captures[-1] if captures else None)

    def diagnose(self, error: BaseException, event: Raised) -> None:
        for cause in chain_of(error):
            if found := getattr(cause, _DIAGNOSIS, None):
                event.misuse, event.array = found
                found[1].others = _other_global_arrays(cause, found[1].name)
                return
            if getattr(cause, FROM_COMPILER, False):
                event.misuse = "compile"
                return
        stack = self._recorder.frames_of(event.stack)
        self._diagnose_put(error, event)
        if event.array is None and stack and stack[-1].origin == "jax" and _ABOUT_ADDRESSING.search(event.message):
            self._diagnose_from_variables(error, event)
        if event.array is None:
            self._diagnose_refusal(error, event)
        owner = placement.refused_owner(step.tb_frame for step in steps_of(error))
        if owner is not None and event.array is None:
            event.misuse, event.array = "put", ArrayFacts("", "", "", [(str(owner), "")], False, NO_STACK)
        if event.array is None and _ABOUT_ADDRESSING.search(event.message):
            self._diagnose_device(error, event)

    def _diagnose_from_variables(self, error: BaseException, event: Raised) -> None:
        """JAX has many ways to refuse a global array; the failing statement mentions it in all of them."""
        steps = [step for step in steps_of(error) if frames.origin_of(step.tb_frame.f_code.co_filename) == "user"]
        for name, value in variable_names.named_objects(steps[-1].tb_frame, steps[-1].tb_lasti) if steps else ():
            if arrays.is_global(value):
                facts = self._facts(value, name)
                if not facts.held_here:
                    event.misuse, event.array = "fetch", facts
                return

    def _diagnose_device(self, error: BaseException, event: Raised) -> None:
        """A device's own methods are native, so the line that has called one is the last of the traceback."""
        step = next((s for s in reversed(steps_of(error)) if frames.origin_of(s.tb_frame.f_code.co_filename)), None)
        if step is None or is_raised_by_user(error):
            return
        for name, value in variable_names.named_objects(step.tb_frame, step.tb_lasti):
            if arrays.is_other_hosts_device(value):
                is_users = frames.origin_of(step.tb_frame.f_code.co_filename) == "user"
                facts = ArrayFacts(name if is_users else "", "", "", [(str(value.process_index), "")], False, NO_STACK)
                event.misuse, event.array = "device", facts
                return

    def _diagnose_put(self, error: BaseException, event: Raised) -> None:
        steps = steps_of(error)
        users = [(s.tb_frame, s.tb_lasti) for s in steps if frames.origin_of(s.tb_frame.f_code.co_filename) == "user"]
        if (array := placement.brought_home(step.tb_frame for step in steps)) is not None:
            name = variable_names.name_of(array, places=users[::-1]) if users else ""
            event.misuse, event.array = "fetch" if arrays.is_global(array) else "copy", self._facts(array, name)

    def _diagnose_refusal(self, error: BaseException, event: Raised) -> None:
        """A library that refuses an array for where it lives has just asked about that, in the `if` above its raise."""
        steps = [step for each in reversed([*chain_of(error)]) for step in reversed(steps_of(each))]
        origins = [frames.origin_of(step.tb_frame.f_code.co_filename) for step in steps]
        if not steps or origins[0] not in ("library", "jax"):
            return
        frame = steps[0].tb_frame
        tests = handlers.conditions_of(frame.f_code.co_filename, steps[0].tb_lineno)
        asked = [
            variable_names.evaluate(owner, frame.f_locals, frame.f_globals)
            for node in itertools.chain.from_iterable(map(ast.walk, tests))
            if isinstance(node, ast.Attribute) and node.attr in _OF_LOCALITY
            for owner in (node.value, getattr(node.value, "value", node.value))  # x, or x.sharding
        ]
        if origins[0] == "library" and _ABOUT_ADDRESSING.search(str(error)):
            asked += [value for _, value in variable_names.named_objects(frame, steps[0].tb_lasti)]
        for array in filter(arrays.is_concrete, asked):
            is_local = array.sharding.is_fully_addressable
            if arrays.is_global(array) or (is_local and origins[0] == "library" and arrays.has_other_hosts()):
                users = [(s.tb_frame, s.tb_lasti) for s, origin in zip(steps, origins, strict=True) if origin == "user"]
                name = variable_names.name_of(array, places=users) if users else ""
                event.misuse, event.array = "local" if is_local else "fetch", self._facts(array, name)
                return

    def _captured(self, array: Any) -> None:
        sources = host_values.sources_of(array)
        capture = Capture(variable_names.name_of(*sources, is_captured=True), self._recorder.stack())
        for subject in (array, sources[-1]):
            earlier = self._captures.get(subject) or []
            if capture not in earlier:
                self._captures.set(subject, [*earlier[-_CAPTURES_KEPT:], capture])

    def _read_failed(self, error: BaseException, array: Any, while_lowering: bool) -> None:
        if while_lowering:
            capture = self.capture_of(array) or Capture("", NO_STACK)
            facts = self._facts(array, capture.name)
            facts.captured_at, facts.hoist_above = capture.stack, arrays.hoisting_limit()
            setattr(error, _DIAGNOSIS, ("closure", facts))
        else:
            setattr(error, _DIAGNOSIS, ("fetch", self._facts(array, variable_names.name_of(array))))

    def _printing(self, array: Any) -> None:
        # Only the user's own print counts: JAX and libraries put arrays in messages and keys that nobody reads.
        for frame in frames.walk(sys._getframe()):
            file = frame.f_code.co_filename
            origin = frames.origin_of(file)
            if origin == "user":
                break
            is_relay = frame.f_code.co_name in ("__str__", "__repr__", "__format__") or _PRINTERS.search(file)
            if origin is not None and not is_relay:
                return
        stack = self._recorder.stack()
        if stack not in self._printed:
            self._printed.add(stack)
            self._recorder.write(ArrayPrinted(self._facts(array, variable_names.name_of(array)), stack))

    def _facts(self, array: Any, name: str) -> ArrayFacts:
        owners = placement.hosts_of(array.sharding)
        return ArrayFacts(
            name,
            type_text(array),
            sharding_text(array.sharding),
            arrays.holdings(array),
            held_here=bool(array.sharding.addressable_devices),
            made_at=self._recorder.stack_of(tracebacks.birth_of(array)),
            placed_at=self._placed_at.get(owners[0], NO_STACK) if len(owners) == 1 else NO_STACK,
            tiles=arrays.tiles(array),
        )
