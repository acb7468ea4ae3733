"""Looks at what other threads are doing, without the risk of crashing the job.

Python 3.11 makes a frame's object only when asked, and may collect garbage as it does. A finaliser then lets the other
thread run on and free the frame, and the process dies of SIGSEGV. So the objects are made with the collector off.
"""

import functools
import gc
import itertools
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")


def _uncollected(native: Callable[[], _T]) -> _T:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return native()
    try:  # in one native call, so that the job's threads hardly get a turn at which to find the collector off
        results: list[Any] = list(map(operator.call, (gc.disable, native, gc.enable)))
    except BaseException:  # as from an audit hook
        gc.enable()
        raise
    return results[1]


def _with_callers(frame: FrameType) -> FrameType:
    """Each frame keeps its object, so that a later walk makes none."""
    callers = itertools.accumulate(itertools.repeat("f_back"), getattr, initial=frame)
    _uncollected(functools.partial(list, itertools.takewhile(bool, callers)))
    return frame


def _of_the_others() -> dict[int, FrameType]:
    found = _uncollected(sys._current_frames)
    found.pop(threading.get_ident(), None)  # that frame holds this table, and the cycle would keep arrays alive
    return found


def innermost_frame(thread: int) -> FrameType | None:
    frame = _of_the_others().get(thread)
    return frame and _with_callers(frame)


def innermost_frames() -> dict[int, FrameType]:
    return {thread: _with_callers(frame) for thread, frame in _of_the_others().items()}


def handled_exception(thread: int) -> Any:
    handled: Any = _uncollected(sys._current_exceptions).get(thread)
    return handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
