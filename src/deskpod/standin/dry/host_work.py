"""Counts what the main thread does in the job's loops: launches, copies, and its own Python.

A dry run waits for no device, so that is all of the host's share of a step. A loop begins at the first launch of one of
the job's functions since anything was compiled. Its work counts once such a launch has come round again.
"""

import opcode
import threading
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from deskpod.record import frames
from deskpod.record.events import HostWork, LoopSeen
from deskpod.record.recorder import Recorder, in_background
from deskpod.support import other_threads, unnoticed

_INTERVAL = 0.003
_ALWAYS_WRITTEN = 16  # rounds; after those, only powers of two
_MOST_ROWS = 200
_TREES = ("tree_util.py", "tree.py")  # the job's own work, though it is done in JAX
# The GIL changes hands at one of these only in a destructor, as while a stand-in's array is given back.
_DROPS = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_", "POP_TOP", "RETURN_")


@dataclass
class _Sum:
    times: int = 0
    amount: float = 0


_Key = tuple[Any, int | tuple[tuple[CodeType, int], ...], str]  # what, a stack or its calls, and a program


class HostWorkCounter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._number = self._rounds = 0
        self._launched: set[Hashable] = set()
        self._pending: dict[_Key, _Sum] = {}
        self._total: dict[_Key, _Sum] = {}
        self._rounds_with = Counter[Hashable]()

    def start(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):  # macOS has none
            unnoticed.start_thread(self._recorder.guarded(self._sample_for_ever, "the host's share of a step"))

    def compiling(self) -> None:
        self._number, self._rounds, self._rounds_with = self._number + 1, 0, Counter()
        self._launched, self._pending, self._total = set(), {}, {}

    def launching(self, key: Hashable, stack: int, is_own: bool, arrays: int, program: str) -> None:
        if is_own and (key, stack) in self._launched:
            self._end_round()
        elif is_own:
            self._launched.add((key, stack))
        self._add(("launch" if is_own else "eager", stack, program), arrays)

    def copying(self, what: str, size: int) -> None:
        if self._launched and not in_background():
            self._add((what, self._recorder.stack(), ""), size)

    def _add(self, key: _Key, amount: float) -> None:
        if self._launched:
            entry = self._pending.setdefault(key, _Sum())
            entry.times += 1
            entry.amount += amount

    def _end_round(self) -> None:
        pending, self._pending = self._pending, {}
        for key, entry in list(pending.items()):
            total = self._total.setdefault(key, _Sum())
            total.times += entry.times
            total.amount += entry.amount
        self._rounds += 1
        self._rounds_with.update(set(map(_occasion, list(pending))))
        if self._rounds <= _ALWAYS_WRITTEN or self._rounds.bit_count() == 1:
            usual = (item for item in self._total.items() if self._is_usual(item[0]))
            rows = sorted(usual, key=lambda item: (not item[0][2], -item[1].times))[:_MOST_ROWS]
            work = []
            for (what, at, program), entry in rows:
                stack = at if isinstance(at, int) else self._recorder.stack_of(at)
                work.append(HostWork(what, stack, entry.times, entry.amount, program))
            self._recorder.write(LoopSeen(self._number, work))

    def _is_usual(self, key: _Key) -> bool:
        """What has come only once may be for every 5,000th step."""
        return self._rounds == 1 or self._rounds_with[_occasion(key)] > 1

    def _sample_for_ever(self) -> None:
        """By the thread's CPU clock, which stands still while other hosts have this machine's cores."""
        main = threading.main_thread().ident or 0
        clock = time.pthread_getcpuclockid(main)
        before = time.clock_gettime(clock)
        while self._recorder.active:
            loop = self._number if self._launched else None
            unnoticed.time.sleep(_INTERVAL)
            now = time.clock_gettime(clock)
            if loop == self._number and (calls := _own_calls(other_threads.innermost_frame(main))):
                self._add(("python", calls, ""), now - before)
            before = now


def _occasion(key: _Key) -> Hashable:
    """Samples of one piece of Python differ in their innermost call."""
    what, at, _ = key
    return (what, at) if isinstance(at, int) else at[:-1] or at


def _own_calls(innermost: FrameType | None) -> tuple[tuple[CodeType, int], ...]:
    """The user's frames, outermost first. None while JAX or deskpod is at work, which is slower here than on a pod."""
    if innermost and opcode.opname[innermost.f_code.co_code[innermost.f_lasti]].startswith(_DROPS):
        return ()
    calls, is_ours = list[tuple[CodeType, int]](), False
    for frame in frames.walk(innermost):
        file = frame.f_code.co_filename
        origin = frames.origin_of(file)
        if origin == "user":
            if is_ours:
                return ()
            calls.append((frame.f_code, frame.f_lasti))
        elif origin is None or (origin == "jax" and not file.endswith(_TREES)):
            is_ours = True
    return tuple(reversed(calls))
