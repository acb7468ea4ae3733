"""Records how a host ends, before it enters JAX's shutdown barrier and waits there for the others.

A host that raises does not exit: JAX's exit handler makes it wait for its peers, which hang. So `host.runner` and the
audit hook tell this of the exception first.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, NoReturn

from deskpod.probe import handlers
from deskpod.probe.thread_waits import DeadThreads
from deskpod.record import frames
from deskpod.record.events import NO_STACK, Fate, Met, Raised, Refused, Sampled
from deskpod.record.own_faults import is_raised_by_user, is_the_jobs, own_fault, traceback_of
from deskpod.record.recorder import Recorder, in_background
from deskpod.support import other_threads
from deskpod.support.stdlib_patching import replace_in_os
from deskpod.support.unnoticed import time

_ONLY_STACKS = ("UnfilteredStackTrace", "SimplifiedTraceback", "JaxStackTraceBeforeTransformation")
_LONGEST_MESSAGE = 4000
_MOST_CAUSES = 5
_LASTING_SECONDS = 0.25
_RECORDED = "_deskpod_recorded"  # an attribute of exceptions in flight. Their ids would not do, as those are used again


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that led to it."""
    for _ in range(2 * _MOST_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def steps_of(error: BaseException) -> list[TracebackType]:
    steps = []
    step = error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    return steps


def _message(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return str(int(error.code))  # unittest exits with True
    try:
        message = str(error)
        if len(message) > _LONGEST_MESSAGE:  # XLA quotes the whole traceback of a callback before its error
            message = re.sub(r'\n  File ".*', "", message)
        return message[:_LONGEST_MESSAGE]
    except Exception:
        return "(its message cannot be printed)"


def _lacking(error: BaseException) -> str:
    """The module, the program, the file or the shared library that was not found."""
    if isinstance(error, ModuleNotFoundError):
        return (error.name or "").partition(".")[0]
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | os.PathLike):
        return os.fsdecode(error.filename)
    # The dynamic loader gives only text.
    library = isinstance(error, OSError | ImportError) and re.match(r"(\S+\.so[\d.]*): cannot open", _message(error))
    return os.path.basename(library[1]) if library else ""


def is_failure(exit_request: SystemExit) -> bool:
    return exit_request.code is not None and exit_request.code != 0


def _hides_an_error(exit_request: SystemExit) -> bool:
    """As `finally: sys.exit(0)` does. An exception that the job raises itself may be its way to stop."""
    error = exit_request.__context__
    if not isinstance(error, Exception) or isinstance(error, StopIteration) or is_raised_by_user(error):
        return False
    thrown = error.__traceback__
    return thrown is not None and any(
        step.tb_frame is thrown.tb_frame and handlers.is_in_finally(step, thrown.tb_lineno)
        for step in steps_of(exit_request)
    )


def _is_our_failure(error: BaseException) -> bool:
    """Whether deskpod's code raised where JAX calls it outside any hook's wrapper, as in a device's property."""
    files = [step.tb_frame.f_code.co_filename for step in steps_of(error)]
    in_hook = bool(files) and files[-1].startswith(frames.PACKAGE_ROOT) and "jax" in map(frames.origin_of, files)
    return (
        in_hook and not is_the_jobs(error) and isinstance(error, AttributeError | LookupError | NameError | ImportError)
    )


@dataclass
class _ExitRequest:
    error: SystemExit
    stack: int
    outermost: FrameType
    instruction: int


class ExitProbe:
    """Hears every way in which a host can end. Other probes set its callbacks, to add to an exception's event."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._exit_stack = NO_STACK
        self._exit_request: _ExitRequest | None = None
        self.over = self.has_failed = self.waits_for_peer = False
        self.records_finish = True
        self.status = 0
        """The status with which Python will exit, as far as is known."""

        self.dead_threads = DeadThreads()
        self.diagnose: Callable[[BaseException, Raised], None] = lambda error, event: None
        self.before_failing: Callable[[Iterator[BaseException], Raised], None] = lambda errors, event: None
        self.after_failing: Callable[[BaseException], None] = lambda error: None
        self.before_finishing: list[Callable[[], None]] = []
        self.after_finishing: Callable[[], None] = lambda: None
        self.raised = recorder.guarded(self._raised, "an exception's details")
        self.describe = recorder.guarded(self._describe, "an exception's details")

    def watch_sys_exit(self) -> None:
        """Remembers the last `sys.exit` of a job that Python itself runs, since no hook hears a SystemExit."""

        def exit(status: Any = None, /) -> Any:
            error = SystemExit(status)
            if not in_background():
                *_, outermost = frames.walk(sys._getframe())
                self._exit_request = _ExitRequest(error, self._recorder.stack(), outermost, outermost.f_lasti)
            raise error

        sys.exit = exit

    def watch_os_exit(self, is_joined: Callable[[], bool]) -> None:
        """`os._exit` runs no exit handler. A host that is still joined must not wait, which would hide its haste."""

        def exiting() -> None:
            stack = self._recorder.stack()
            is_users = any(frame.origin == "user" for frame in self._recorder.frames_of(stack)[-1:])
            if is_users and not self.over and not in_background():
                error = sys.exc_info()[1]
                if isinstance(error, Exception) and handlers.unwinding(error, sys._getframe()) == "fatal":
                    self.ended_by(error)  # which `finally: os._exit(0)` would hide
                    return
                self._recorder.write(Sampled(stack, is_exiting=True))
                if not is_joined():
                    self.finish(joined=False)

        def exit_now(original: Callable[[int], NoReturn], status: int) -> NoReturn:
            if self._recorder.active and status == 0:
                self._recorder.guarded(exiting, "how hosts end")()
            original(status)

        replace_in_os({"_exit": exit_now})

    def ended_by(self, error: BaseException) -> None:
        if isinstance(error, SystemExit) and not is_failure(error) and not _hides_an_error(error):
            self._exit_stack = self._stack_of(error)
        elif not self.over:
            self.over = self.has_failed = True
            code = error.code if isinstance(error, SystemExit) else 1
            self.status = int(code) if isinstance(code, int) else int(code is not None)  # unittest exits with a bool
            self.raised(error, "uncaught")
            self.after_failing(error)

    def finish(self, joined: bool) -> None:
        """Runs at exit: after the job's threads and exit handlers, and before JAX's."""
        request = self._exit_request
        if request and request.outermost.f_lasti == request.instruction:  # the job got no further: nothing caught it
            self.ended_by(request.error)
        for audit in self.before_finishing:
            audit()
        if joined and not self.over and self.records_finish:
            self._recorder.write(Met("finish", self._exit_stack))
        has_finished, self.over = not self.over, True
        if has_finished:
            self.after_finishing()

    def before_waiting(self) -> None:
        """A `finally` block that waits for the other hosts would hide its exception for ever."""
        if error := sys.exc_info()[1]:
            self._in_flight(error, sys._getframe(), is_at_step=True)

    def note_peer_wait(self, is_waiting: bool) -> None:
        if not in_background():
            self.waits_for_peer = is_waiting

    def look_for_unwinding(self, thread: int) -> bool:
        """A clean-up may wait for anything, so the sampler looks at a main thread that has fallen silent."""
        if self.over or (error := other_threads.handled_exception(thread)) is None:
            return False
        # Most exceptions are gone in a moment, and the thread's frames would move on while they are read.
        time.sleep(_LASTING_SECONDS)
        innermost = other_threads.innermost_frame(thread)
        if self.over or innermost is None or other_threads.handled_exception(thread) is not error:
            return False
        return self._in_flight(error, innermost, is_at_step=False)

    def _in_flight(self, error: BaseException, innermost: FrameType, is_at_step: bool) -> bool:
        """Records an exception once, and says whether the main thread is cleaning up after it."""
        # The clean-up may be handling an exception of its own, on top of the one that matters.
        for each in chain_of(error):
            if not (isinstance(each, Exception) or (isinstance(each, SystemExit) and is_failure(each))):
                continue
            unwinding = "" if is_at_step and in_background() else handlers.unwinding(each, innermost)
            if (unwinding or (is_at_step and each is error)) and vars(each).get(_RECORDED) != unwinding:
                vars(each)[_RECORDED] = unwinding
                if event := self.describe(each, "in-flight"):
                    event.unwinding = unwinding
                    self._recorder.write(event)
            if unwinding:
                return True
        return False

    def _raised(self, error: BaseException, fate: Fate) -> None:
        self._recorder.write(self._describe(error, fate))

    def _describe(self, error: BaseException, fate: Fate) -> Raised:
        if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
            error = error.__context__  # `except Exception: ...; sys.exit(1)`
        causes = [f"{type(cause).__name__}: {_message(cause)}" for cause in chain_of(error)][1:]
        causes = [cause for cause in causes if not cause.startswith(_ONLY_STACKS)]
        event = Raised(type(error).__name__, _message(error), self._stack_of(error), fate, causes[:_MOST_CAUSES])
        event.is_jobs_own = all(map(is_raised_by_user, chain_of(error)))
        event.lacks = next(filter(None, map(_lacking, chain_of(error))), "")
        if fate in ("uncaught", "thread", "exit-handler"):
            if _is_our_failure(error):
                self._recorder.write(Refused(own_fault(f"it raised {error!r:.200}"), traceback_of(error)))
            self.before_failing(chain_of(error), event)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            event.stack = self._recorder.extend(event.stack, error.filename, error.lineno)
        self._recorder.guarded(self.diagnose, "which array an exception is about")(error, event)
        return event

    def record(self, event: Raised) -> None:
        self._recorder.write(event)

    def _stack_of(self, error: BaseException) -> int:
        if self._exit_request and error is self._exit_request.error:
            return self._exit_request.stack
        steps = steps_of(error)
        callers = frames.walk(steps[0].tb_frame.f_back) if steps else ()  # of an exception that is still in flight
        outer = [(frame.f_code, frame.f_lasti) for frame in callers][::-1]
        return self._recorder.stack_of(outer + [(step.tb_frame.f_code, step.tb_lasti) for step in steps])
