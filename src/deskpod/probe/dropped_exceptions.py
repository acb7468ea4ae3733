"""Hears the exceptions that Python prints, or keeps, and then goes on without.

Those of threads, exit handlers, finalisers, futures and tasks that nobody asks, and log calls. `host.attach` installs
this before the job starts. A watched host hears only of threads.
"""

import contextlib
import errno
import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType, ModuleType
from typing import Any

from deskpod.probe.exits import ExitProbe, chain_of, is_failure, steps_of
from deskpod.record import frames
from deskpod.record.events import Fate, Raised
from deskpod.record.recorder import Recorder
from deskpod.support.import_isolation import after_import
from deskpod.support.stdlib_patching import hear_after, hear_before

_MOST_EVENTS = 64
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_SAVERS = ("orbax", "tensorstore", "safetensors", "flax.serialization", "flax.training.checkpoints")
_EVENT = "_deskpod_event"  # attributes of futures
SUBMITTED_AT = "_deskpod_submitted_at"


class LastWrite(threading.local):
    """The path that this thread last opened for writing, which tells a failed write from a failed read."""

    path: object = None


last_write = LastWrite()


def _frames_of(error: BaseException) -> list[FrameType]:
    return [step.tb_frame for each in chain_of(error) for step in steps_of(each)]


def _origins(error: BaseException) -> set[str | None]:
    return {frames.origin_of(frame.f_code.co_filename) for frame in _frames_of(error)}


def _was_saving(error: BaseException) -> bool:
    if any(str(frame.f_globals.get("__name__")).startswith(_SAVERS) for frame in _frames_of(error)):
        return True
    return any(
        isinstance(each, OSError)
        and (each.errno in _DISK_ERRORS or each.filename2 or (each.filename and str(each.filename) == last_write.path))
        for each in chain_of(error)
    )


def _loses_work(error: BaseException, event: Raised, is_awaited: bool) -> bool:
    """Whether there is evidence that a result or a file is lost. `is_awaited` is false for a daemon thread."""
    origins = _origins(error)
    if event.misuse or {"user", "jax"} <= origins:
        return True
    if is_awaited and _was_saving(error):
        return True
    # An exit handler is a part of the job's main line. Its other errors of the system are of tidying up or telemetry.
    return event.fate == "exit-handler" and "user" in origins and not isinstance(error, OSError)


def watch_threads(exit_probe: ExitProbe) -> None:
    """It hears a thread's exception before `threading.excepthook` does, which the job may replace."""
    make_invoker = vars(threading).get("_make_invoke_excepthook")
    if make_invoker is None:  # it is private, and a later Python must still run the job
        return

    def thread_died(thread: threading.Thread, error: BaseException | None) -> None:
        is_heard = not exit_probe.over and (not isinstance(error, SystemExit) or is_failure(error))
        if error and is_heard and (event := exit_probe.describe(error, "thread")):
            with contextlib.suppress(Exception):
                event.loses_work = _loses_work(error, event, not thread.daemon)
                exit_probe.dead_threads.note(_frames_of(error))
            exit_probe.record(event)

    def invoke(invoker: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        thread_died(thread, sys.exc_info()[1])
        invoker(thread)

    vars(threading)["_make_invoke_excepthook"] = lambda: functools.partial(invoke, make_invoker())


class DroppedExceptions:
    """Writes a `Raised` event for each. That of a future waits until the job ends, since the job may still ask."""

    def __init__(self, recorder: Recorder, exit_probe: ExitProbe) -> None:
        self._recorder, self._exit_probe = recorder, exit_probe
        self._guard = functools.partial(recorder.guarded, checks="exceptions that Python drops")
        self._unasked: dict[int, Raised] = {}
        self._heard: set[Hashable] = set()  # by the job, from another future of the same line
        self._counts: Counter[tuple[str, int]] = Counter()
        self.unraisable = self._guard(self._unraisable)

    def install(self) -> None:
        watch_threads(self._exit_probe)
        self._watch_finalize()
        after_import("concurrent.futures._base", self._watch_futures)
        after_import("multiprocessing.pool", self._watch_pools)
        after_import("asyncio.base_events", self._watch_tasks)
        after_import("logging", self._watch_logging)
        self._exit_probe.before_finishing.append(self.record_unasked)

    def _describe(self, error: BaseException | None, fate: Fate, submitted_at: Any = None) -> Raised | None:
        """Libraries drop exceptions of their own all the time, and those are left out unless they lose work."""
        is_ignored_exit = isinstance(error, SystemExit) and is_failure(error) and fate == "exit-handler"
        if error is None or not (isinstance(error, Exception) or is_ignored_exit) or self._exit_probe.has_failed:
            return None
        is_users = submitted_at or fate == "logging" or "user" in _origins(error)
        if not (is_users or (fate == "exit-handler" and _was_saving(error))):
            return None
        if event := self._exit_probe.describe(error, fate):
            event.loses_work = fate != "logging" and _loses_work(error, event, is_awaited=True)
            if submitted_at:
                outer = self._recorder.frames_of(self._recorder.stack_of([submitted_at]))
                inner = self._recorder.frames_of(event.stack)
                event.stack = self._recorder.define(outer + inner)
                event.loses_work |= any(frame.origin == "jax" for frame in inner)
        return event

    def _dropped(self, error: BaseException | None, fate: Fate) -> None:
        # An old JAX raises where a global array is logged. Logging then shows its `repr`, which has its own warning.
        if (event := self._describe(error, fate)) and not (fate == "logging" and event.array):
            self._counts[event.type, event.stack] += 1
            if self._counts[event.type, event.stack] == 1:  # a job may drop one at every step
                self._recorder.write(event)

    def _unraisable(self, hook: object, unraisable: Any) -> None:
        """Takes the audit event, which is heard whichever hook the job has set."""
        # Python tells the two apart only in its own words.
        self._dropped(unraisable.exc_value, "exit-handler" if "atexit" in (unraisable.err_msg or "") else "finaliser")

    def _watch_finalize(self) -> None:
        """At exit, `weakref.finalize` prints its callbacks' exceptions itself."""
        original, dropped = weakref.finalize.__call__, self._guard(self._dropped)

        @functools.wraps(original)
        def call(finalizer: Any, _: Any = None) -> Any:
            try:
                return original(finalizer, _)
            except Exception as error:
                if (caller := sys._getframe().f_back) and caller.f_code.co_name == "_exitfunc":
                    dropped(error, "finaliser")
                raise

        weakref.finalize.__call__ = call  # type: ignore[method-assign,assignment]

    def _submitted(self, future: Any, *args: Any, **kwargs: Any) -> None:
        callers = (f for f in frames.walk(sys._getframe()) if frames.origin_of(f.f_code.co_filename))
        pools = ("concurrent.futures", "multiprocessing")
        caller = next((f for f in callers if not str(f.f_globals.get("__name__")).startswith(pools)), None)
        if caller and frames.origin_of(caller.f_code.co_filename) == "user":
            vars(future)[SUBMITTED_AT] = caller.f_code, caller.f_lasti

    def _failed(self, future: Any, exception: Any) -> None:
        submitted_at = vars(future).get(SUBMITTED_AT)
        if isinstance(exception, StopIteration):  # a prefetch has read past the end
            return
        if len(self._unasked) < _MOST_EVENTS and (event := self._describe(exception, "future", submitted_at)):
            self._unasked[id(event)], vars(future)[_EVENT] = event, id(event)

    def _asked(self, future: Any) -> None:
        if event := self._unasked.pop(vars(future).pop(_EVENT, 0), None):
            self._heard.add(self._kind_of(event))

    def _kind_of(self, event: Raised) -> Hashable:
        """By its lines, since threads that define one stack at once may each get a number for it."""
        return event.type, *(frame[:2] for frame in self._recorder.frames_of(event.stack))

    def _watch_futures(self, module: ModuleType) -> None:
        hear_before(module.Future, "__init__", self._guard(self._submitted))
        hear_before(module.Future, "set_exception", self._guard(self._failed))
        for name in ("result", "exception"):
            hear_after(module.Future, name, self._asked)

    def _watch_pools(self, module: ModuleType) -> None:
        def finished(result: Any, index: int, outcome: tuple[bool, Any]) -> None:
            if not outcome[0] and not result._error_callback and _EVENT not in vars(result):
                self._failed(result, outcome[1])

        hear_before(module.ApplyResult, "__init__", self._guard(self._submitted))
        hear_before(module.ApplyResult, "_set", self._guard(finished))
        for name in ("get", "successful"):
            hear_after(module.ApplyResult, name, self._asked)

    def _watch_tasks(self, module: ModuleType) -> None:
        def unhandled(loop: Any, context: dict[str, Any]) -> None:
            self._dropped(context.get("exception"), "future")

        hear_before(module.BaseEventLoop, "default_exception_handler", self._guard(unhandled))

    def _watch_logging(self, module: ModuleType) -> None:
        def failed(handler: Any, record: Any) -> None:
            if frames.origin_of(record.pathname) == "user":
                self._dropped(sys.exc_info()[1], "logging")

        hear_before(module.Handler, "handleError", self._guard(failed))

    def record_unasked(self) -> None:
        while self._unasked and not self._exit_probe.has_failed:
            event = self._unasked.pop(next(iter(self._unasked)))
            if self._kind_of(event) not in self._heard:
                self._recorder.write(event)
