"""Tells the job's exceptions from deskpod's own, in code that runs inside the job's calls.

An exception that leaves deskpod's code is deskpod's failure, unless it is marked as the job's or comes from one of
the job's signal handlers.

The hooks use this inside a host, so that a bug of deskpod's is never reported as the job's.
"""

import contextlib
import opcode
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import TypeVar

from deskpod.record import frames

Error = TypeVar("Error", bound=BaseException)

_MARK = "_deskpod_is_the_jobs"
_LONGEST_TRACEBACK = 8000


def for_the_job(error: Error) -> Error:
    """Marks an exception that the job would also get without deskpod, or on the pod."""
    vars(error)[_MARK] = True  # a frozen dataclass would refuse `setattr`
    return error


@contextlib.contextmanager
def as_the_job() -> Iterator[None]:
    """Marks what is raised by work that deskpod does in the job's place."""
    try:
        yield
    except Exception as error:
        for_the_job(error)
        raise


def is_the_jobs(error: BaseException) -> bool:
    """A signal's handler may raise in the middle of a hook, as for a time-out or a preemption."""
    if _MARK in vars(error):
        return True
    handlers = [getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals())]
    codes = {getattr(each, "__code__", None) for handler in handlers for each in (handler, type(handler).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def is_raised_by_user(error: BaseException) -> bool:
    """Whether a `raise` statement of the user's or `sys.exit` made the exception. Its words prove nothing."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if isinstance(error, SystemExit):
        return True
    if step is None or frames.origin_of(step.tb_frame.f_code.co_filename) != "user":
        return False
    return opcode.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def pass_on_if_the_jobs(error: Exception) -> None:
    if is_the_jobs(error):
        raise error


def own_fault(what: str) -> str:
    """The words in which a report gives a failure of deskpod's."""
    version = getattr(sys.modules.get("jax"), "__version__", None)
    return f"This is deskpod's fault, not the job's: {f'on JAX {version}, ' if version else ''}{what}"


def traceback_of(error: BaseException) -> str:
    """The whole traceback, with deskpod's frames, for a bug report."""
    return "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
