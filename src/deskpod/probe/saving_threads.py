"""Records a daemon thread of the user's that is in the middle of a save as the job ends. Python stops it there."""

import linecache
import re
import sys
import threading
from types import CodeType, FrameType

from deskpod.probe import handlers
from deskpod.record import frames
from deskpod.record.events import SaveLeft
from deskpod.record.recorder import Recorder
from deskpod.support import other_threads
from deskpod.support.stdlib_patching import hear_before

_STARTED_AT = "_deskpod_started_at"  # an attribute of threads
_IS_FOR_SAVING = re.compile(r"save|checkpoint|ckpt|write|dump|upload|commit|persist", re.IGNORECASE)
_WRITES = re.compile(r"save.*|dump|write.*|replace|rename|tofile|copy(file|tree)?|move|tree_serialise_leaves")
_IS_A_WRITER = re.compile(r"save(z|z_compressed|_checkpoint|_file)?|tree_serialise_leaves")  # of a library's
_IDLE_IN = ("threading", "queue", "selectors", "socket", "multiprocessing.connection")


def _is_saving(innermost: FrameType) -> bool:
    """One that is in a loop, or waits for word from another, may only be ready to."""
    if innermost.f_globals.get("__name__") in _IDLE_IN or _waits_in_a_builtin(innermost):
        return False
    for frame in frames.walk(innermost):
        code = frame.f_code
        if frames.origin_of(code.co_filename) != "user":
            if _IS_A_WRITER.fullmatch(code.co_name):
                return True
        elif handlers.is_in_loop(frame):
            break
        elif _saves(code):
            return True
    return False


def _waits_in_a_builtin(frame: FrameType) -> bool:
    """For a `SimpleQueue`, or for its next turn: it sleeps, and its loop has handed it nothing to save."""
    code = frame.f_code
    line = linecache.getline(code.co_filename, frame.f_lineno)
    is_periodic = frame.f_back is not None and handlers.is_in_while_loop(frame.f_back)
    has_work = any(name != "self" for name in code.co_varnames[: code.co_argcount])
    return ".get()" in line or ("sleep(" in line and is_periodic and not has_work)


def _saves(code: CodeType) -> bool:
    name = getattr(code, "co_qualname", code.co_name)
    return bool(_IS_FOR_SAVING.search(name)) and any(map(_WRITES.fullmatch, code.co_names))


class SavingThreads:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.record = recorder.guarded(self._record, "saves in daemon threads")

    def install(self) -> None:
        hear_before(threading.Thread, "start", self._recorder.guarded(self._starting, "saves in daemon threads"))

    def _starting(self, thread: threading.Thread) -> None:
        if thread.daemon:
            callers = (f for f in frames.walk(sys._getframe()) if frames.origin_of(f.f_code.co_filename))
            if (caller := next(callers, None)) and frames.origin_of(caller.f_code.co_filename) == "user":
                vars(thread)[_STARTED_AT] = self._recorder.stack()

    def _record(self) -> None:
        current = other_threads.innermost_frames()
        for thread in threading.enumerate():
            frame = current.get(thread.ident or 0)
            if frame and _STARTED_AT in vars(thread) and _is_saving(frame):
                started_at = vars(thread).pop(_STARTED_AT)
                self._recorder.write(SaveLeft("", started_at, thread=self._recorder.stack(frame)))
