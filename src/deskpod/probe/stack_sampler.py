"""Notes where the main thread is while a host writes no other event.

A background thread of each host does this, so that a `stall` can name the line that holds the others up.
"""

import threading
from collections.abc import Callable
from types import FrameType
from typing import Literal

from deskpod.probe.exits import ExitProbe
from deskpod.record import frames
from deskpod.record.events import Sampled
from deskpod.record.recorder import Recorder
from deskpod.support import other_threads
from deskpod.support.unnoticed import start_thread, time

_INTERVAL = 0.5
_LONGEST_INTERVAL = 10.0
_READS_A_RESULT = {"_value", "block_until_ready", "try_to_block", "device_get", "sync_global_devices", "assert_equal"}


def start_sampling(recorder: Recorder, exit_probe: ExitProbe, is_elsewhere: Callable[[], bool] = lambda: False) -> None:
    """`is_elsewhere` says whether a child of this process is the host, and so says for itself where that is."""
    main = threading.main_thread().ident or 0

    def sample() -> Sampled | None:
        is_unwinding = exit_probe.look_for_unwinding(main)
        live = other_threads.innermost_frames()
        if (frame := live.get(main)) is None:
            return None
        is_starved = exit_probe.dead_threads.starve(main, live)
        waits_for = "peer" if exit_probe.waits_for_peer else _waits_for(frame)
        return Sampled(recorder.stack(frame), _importing(frame), waits_for, is_starved, is_unwinding)

    def sample_for_ever() -> None:
        last: Sampled | None = None
        silent_since = recorder.writer.clock()
        while recorder.active:
            time.sleep(_INTERVAL)
            now, written = recorder.writer.clock(), recorder.writer.last_write
            if last is None or written != last.time:
                last, silent_since = None, written
            # A host that computes for hours must not fill its record with samples.
            if now - written < min(max(_INTERVAL, (now - silent_since) / 10), _LONGEST_INTERVAL) or is_elsewhere():
                continue
            if (latest := sample()) is None:
                return
            if last is None or _state(latest) != _state(last):
                recorder.write(last := latest)

    # Not a `threading.Thread`, which the job would find among its own.
    start_thread(recorder.guarded(sample_for_ever, "where silent hosts are"))


def _state(sample: Sampled) -> tuple[int, bool | None, bool]:
    return sample.stack, sample.is_starved, sample.is_unwinding


def _importing(innermost: FrameType) -> str:
    """The outermost module that is being imported."""
    importing = ""
    for frame in frames.walk(innermost):
        caller = frame.f_back
        if frame.f_code.co_name == "<module>" and caller and caller.f_code.co_filename.startswith("<frozen importlib"):
            importing = str(frame.f_globals.get("__name__", ""))
    return importing


def _waits_for(innermost: FrameType) -> Literal["", "result", "thread", "peer"]:
    if innermost.f_code.co_filename == threading.__file__:
        return "thread"
    for frame in frames.walk(innermost):
        origin = frames.origin_of(frame.f_code.co_filename)
        if origin == "jax" and frame.f_code.co_name in _READS_A_RESULT:
            return "result"
        if origin in ("user", "library"):
            break
    return ""
