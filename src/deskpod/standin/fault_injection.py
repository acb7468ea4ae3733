"""Counts this host's launches, and stops at those that a drill names.

It makes a delay itself. For a kill or a preemption it waits for `launcher.fault_injection`.
"""

import ctypes
import linecache
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from deskpod.jaxapi import cluster, host_values
from deskpod.jaxapi.observe import launches
from deskpod.jaxapi.observe.launches import Program
from deskpod.record import frames
from deskpod.record.drills import Drill
from deskpod.record.events import NAMELESS, NO_STACK, Drilled
from deskpod.record.own_faults import as_the_job
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import HostSpec, own_spec
from deskpod.standin.overtime import Overtime
from deskpod.support import system
from deskpod.support.unnoticed import time


def _name_at_the_call(names: Iterable[str]) -> str:
    """A `pmap` or a lambda has no name of its own, so a drill goes by what the user's line calls."""
    calls = (frames.describe(frame.f_code, frame.f_lasti) for frame in frames.walk(sys._getframe()))
    if (call := next((each for each in calls if each and each.origin == "user"), None)) is None:
        return ""
    text = linecache.getline(call.file, call.line).encode()[call.column :].decode(errors="replace")
    before = r"([\w.]+\.)?" if call.end_line else r".*\b"  # Python 3.10 gives no columns
    return next((name for name in names if name and re.match(rf"{before}{re.escape(name)}\(", text)), "")


def _replaced_handler() -> CodeType | None:
    """The user's handler for SIGTERM, if Python takes it to be in place and the system has jaxlib's."""
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    if code is None or frames.origin_of(code.co_filename) != "user":
        return None
    in_place = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM)
    about = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the library's path
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(in_place), about)
    return code if b"/jaxlib/" in (about[0] or b"") else None


class _Counter(launches.Listener):
    def __init__(self, recorder: Recorder, overtime: Overtime | None) -> None:
        self._recorder, self._overtime = recorder, overtime
        self._launches: Counter[str] = Counter()
        self._last_outputs: Any = ()

    def before_launch(self, program: Program, inputs: Sequence[Any] | None) -> None:
        if not self._recorder.is_on_record():
            return
        spec, function = own_spec(), program.signature.function
        if function.startswith(NAMELESS):
            function = _name_at_the_call(drill.function for drill in spec.drills) or function
        self._launches.update({"", function})
        for index, drill in enumerate(spec.drills):
            is_counted = drill.host == spec.rank and drill.function in ("", function)
            if is_counted and self._launches[drill.function] == drill.launch:
                self._strike(index, drill)
        if self._overtime:
            self._overtime.before_launch()

    def _strike(self, index: int, drill: Drill) -> None:
        spec, event = own_spec(), Drilled(index, self._recorder.stack(), pid=os.getpid())
        if drill.action == "kill" and self._overtime:
            event.then = "overtime"
        elif drill.action == "kill" and spec.host_to_outlive and cluster.is_recoverable():
            event.then = "survive"
            with as_the_job():  # Gloo would leave some hosts inside an earlier collective for ever
                host_values.wait_for_any(self._last_outputs)
        elif drill.action == "preempt" and (code := _replaced_handler()):
            event.lost_handler = self._recorder.extend(NO_STACK, code.co_filename, code.co_firstlineno)
        self._recorder.write(event)
        if drill.action == "delay":
            time.sleep(drill.seconds)
        # The launcher sends signals, so that it knows of one before any host has answered to it.
        while drill.action != "delay" and not spec.scratch.notice_given.exists():
            time.sleep(0.01)
        while event.then == "survive":  # the notice is for the others
            time.sleep(1)

    def after_launch(self, program: Program, outputs: Any) -> None:
        if program.collectives and own_spec().rank == own_spec().host_to_outlive and cluster.is_recoverable():
            self._last_outputs = outputs
        if self._overtime and program.collectives:
            with as_the_job():  # a result that needs the killed host is the first thing that must leave no trace
                host_values.wait_for_any(outputs)
            self._overtime.has_begun()


def count_for_drills(spec: HostSpec, recorder: Recorder) -> None:
    """It must hear of a launch before the probe does: one that a drill stops is not made."""
    has_overtime = spec.compares_state and spec.is_killed and system.offers("proc")
    launches.subscribe(_Counter(recorder, Overtime(spec) if has_overtime else None))
