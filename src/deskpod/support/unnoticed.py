"""The clock, the files and the threads for deskpod's code in a host, which the job must neither notice nor change."""

import _thread
import signal
import time as _time
from collections.abc import Callable
from typing import NamedTuple

_OF_A_FAULT = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class _Clock(NamedTuple):
    time: Callable[[], float]
    monotonic: Callable[[], float]
    perf_counter: Callable[[], float]
    sleep: Callable[[float], None]


time = _Clock(_time.time, _time.monotonic, _time.perf_counter, _time.sleep)
"""As it was before the job began. A job may mock the module, and freezegun also finds what was imported from it."""

open_file = open


def start_thread(function: Callable[..., object], *arguments: object) -> None:
    """One that `threading` does not list, and that takes no signal which the job has blocked in order to wait for."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _OF_A_FAULT)
    try:
        _thread.start_new_thread(function, arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
