"""Notes collectives that two threads of a host launch with nothing to order them.

Hosts then launch in whichever order their threads happen to run, and one run on this machine may well be lucky.
`probe.programs` calls this, under `deskpod run` only.

A thread has waited for another if it has used a queue, an event, a pipe, a future or `join` since that one's launch,
whichever object it was. So a real fault may be missed, but a hand-over is not taken for one.
"""

import queue
import sys
import threading
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from deskpod.probe.dropped_exceptions import SUBMITTED_AT
from deskpod.probe.thread_waits import reachable
from deskpod.record import frames
from deskpod.record.events import LaunchUnordered, ProgramDefined
from deskpod.record.recorder import Recorder
from deskpod.support import hostsets
from deskpod.support.import_isolation import after_import
from deskpod.support.stdlib_patching import hear_after, hear_before

_KNOWN = "_deskpod_launches_known"  # an attribute of futures and threads
_MODULES = ("threading", "queue", "concurrent.futures.thread")
_GIVING = ("start", "submit", "set", "put_nowait", "release")  # `put` may wait for room


class _Thread(threading.local):
    known: int | None = None
    """How many launches there had been when it last heard from another thread."""

    submitted_at: Any = None
    """The user's line that gave it its task, if it is a pool's."""


def _is_giving() -> bool:
    """Whether this thread is handing something over. It takes a condition for that too, and learns nothing."""
    for frame in frames.walk(sys._getframe()):
        if frames.origin_of(frame.f_code.co_filename) is not None:
            if frame.f_globals.get("__name__") not in _MODULES:
                return False
            if frame.f_code.co_name in _GIVING:
                return True
    return False


class ThreadOrder:
    """Counts the host's collectives, and how many of them each thread knows to be over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._thread = recorder, _Thread()
        self._count = 0
        self._at_last_task = 0  # that was given to a `ThreadPool`, whose workers take it from a queue written in C
        self._last: tuple[int, int, str] | None = None

    def install(self) -> None:
        def hear(*args: Any, **kwargs: Any) -> None:
            if self._thread.known != self._count and not _is_giving():
                self._thread.known = self._count

        def submitted(future: Any, *args: Any, **kwargs: Any) -> None:
            vars(future)[_KNOWN] = self._count

        def begun(future: Any) -> None:
            self._thread.known = vars(future).get(_KNOWN, self._count)
            self._thread.submitted_at = vars(future).get(SUBMITTED_AT)

        def given_to_a_pool(*args: Any, **kwargs: Any) -> None:
            self._at_last_task = self._count

        def watch_pools(module: ModuleType) -> None:
            for result in (module.ApplyResult, module.IMapIterator):
                hear_before(result, "__init__", given_to_a_pool)

        def watch_pipes(module: ModuleType) -> None:
            for name in ("recv", "recv_bytes"):
                hear_after(module.Connection, name, hear)

        after_import("multiprocessing.pool", watch_pools)
        after_import("multiprocessing.connection", watch_pipes)
        self._thread.known = 0
        # Queues, events, semaphores, barriers and futures all rest on a condition.
        hear_after(threading.Condition, "__exit__", hear)
        for owner, name in ((threading.Thread, "join"), (threading.Thread, "is_alive"), (threading.Event, "is_set")):
            hear_after(owner, name, hear)
        hear_after(threading.Condition, "wait", hear)
        hear_before(threading.Thread, "start", submitted)
        hear_before(Future, "__init__", submitted)
        hear_after(Future, "set_running_or_notify_cancel", begun)

    def launching(self, program: ProgramDefined, stack: int) -> None:
        """Takes each launch of a collective."""
        if not self._recorder.is_on_record():
            return
        thread, last, count = threading.get_ident(), self._last, self._count
        if (at := self._thread.submitted_at) and all(f.origin != "user" for f in self._recorder.frames_of(stack)):
            stack = self._recorder.stack_of([at])
        self._count, self._last = count + 1, (thread, stack, program.hosts)
        if last is None or last[0] == thread:
            return
        if self._thread.known is None:  # a native thread may have heard at any time
            self._thread.known = vars(threading.current_thread()).get(_KNOWN, sys.maxsize)
        is_of_a_pool = type(threading.current_thread()).__module__ == "multiprocessing.dummy"
        if self._thread.known >= count or (is_of_a_pool and self._at_last_task >= count):
            return
        if len(hostsets.unpack(last[2]) & hostsets.unpack(program.hosts)) < 2:
            return
        if _may_use_simple_queue():
            self._recorder.not_checked("the order of two threads' collectives: a SimpleQueue may order them, unseen")
        else:
            self._recorder.write(LaunchUnordered(stack, last[1], self._recorder.stack_of([at] if at else [])))


def _may_use_simple_queue() -> bool:
    """That queue is written in C, and its use cannot be heard. A pool of threads has one of its own."""
    users = [frame for frame in frames.walk(sys._getframe()) if frames.origin_of(frame.f_code.co_filename) == "user"]
    return any(isinstance(value, queue.SimpleQueue) for value in reachable(users))
