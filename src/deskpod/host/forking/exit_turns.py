"""Lets forked hosts shut their interpreters down in turns.

Python touches every object as it shuts down, and so copies the pages that a host has shared with its template. With
many hosts at once, that would be the run's peak of memory. `attach` calls this after the job's exit handlers.
"""

import contextlib
import fcntl
import os

from deskpod.record.layout import open_private
from deskpod.standin.host_spec import HostSpec
from deskpod.support.unnoticed import time

_AT_ONCE = 16  # fewer would cost time: Gloo takes 10 ms to close each connection that its peer still holds
_LONGEST_TURN = 1.0  # a finaliser may hang, or wait for a host that is behind it


def wait_for_turn(spec: HostSpec, rank: int) -> None:
    """The turn lasts until this process ends."""
    deadline = time.monotonic() + _LONGEST_TURN * ((spec.pod.hosts - 1) // _AT_ONCE)
    with contextlib.suppress(OSError):
        lock = open_private(spec.scratch.exit_turn(rank % _AT_ONCE), os.O_RDWR)
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.02)
