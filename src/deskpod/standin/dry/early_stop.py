"""Stops a dry run where it cannot usefully go on.

A training loop may go on for ever, and a job may need a file or a host that a dry run cannot give it. Neither is the
job's fault, so the host records why it stops, and waits for the launcher.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from deskpod.record.events import DryRunEnded, Raised
from deskpod.record.own_faults import is_raised_by_user
from deskpod.record.recorder import Recorder, in_background
from deskpod.standin.dry.blame import Blame
from deskpod.standin.dry.job_source import may_have_a_step
from deskpod.standin.dry.network import NO_NETWORK
from deskpod.standin.dry.overlay import Overlay
from deskpod.standin.host_spec import HostSpec

_SECONDS_ALL_IDLE = 5
_LONGEST_MESSAGE = 200

WROTE = "it wrote in a way that a dry run cannot divert"
NEEDS_NETWORK = "it needed the network, which a dry run closes unless given --allow-network"


class EarlyStop:
    """Stops a dry run, and watches its waits and exceptions for a reason to."""

    def __init__(self, spec: HostSpec, recorder: Recorder, overlay: Overlay) -> None:
        self._spec, self._recorder = spec, recorder
        self.blame = Blame(overlay, spec.folder.log(spec.rank))
        self.has_seen_enough = False
        """Whether the job has come to its training step, or to the function that `--until` names."""

        self._seconds_all_idle = 0
        overlay.on_change = lambda: recorder.intervened("what the job wrote went to a folder that is now removed")

    def end(self, why: str, stack: int | None = None, is_for_a_zero: bool = False) -> NoReturn:
        """Waits to be stopped: a host that left would take the coordination service, and so the others, with it."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        place = self._recorder.stack() if stack is None else stack
        is_too_early = not self.has_seen_enough and bool(self._spec.until or self._spec.compile or may_have_a_step())
        self._recorder.write(DryRunEnded(why, place, is_too_early, is_for_a_zero))
        self._spec.scratch.idle_mark(self._spec.rank).touch()
        while True:
            time.sleep(3600)

    def waiting(self, is_waiting: bool) -> None:
        if not in_background():
            self._seconds_all_idle = 0
            mark = self._spec.scratch.idle_mark(self._spec.rank)
            mark.touch() if is_waiting else mark.unlink(missing_ok=True)

    def still_waiting_for(self, key: str) -> None:
        played = self._spec.dry_hosts
        if in_background() or len(played) == self._spec.pod.hosts:
            return
        all_idle = all(self._spec.scratch.idle_mark(host).exists() for host in played)
        self._seconds_all_idle = self._seconds_all_idle + 1 if all_idle else 0
        if self._seconds_all_idle >= _SECONDS_ALL_IDLE:
            self.end(f"it waited for the key {key!r}, which no played host sets")

    def end_if_ours(self, errors: Iterable[BaseException], event: Raised) -> None:
        """Stops the host if the dry run itself has caused an exception, or one that led to it."""
        chain = list(errors)
        if why := next(filter(None, map(self._why_ours, chain)), ""):
            said = f"{event.type}: {event.message.strip().partition(chr(10))[0][:_LONGEST_MESSAGE]}"
            self.end(f"{why} ({said})", event.stack)
        # A placeholder gets into a path only as a 0, or as the None of a checkpoint that was skipped.
        path = (chain[0].filename or event.message) if isinstance(chain[0], OSError) else None
        event.is_unrelated_to_values = bool(path) and not re.search(
            r"(?<![\w.])0+(?!\d)|[_-]0+(?!\d)|None", os.path.basename(str(path))
        )

    def _why_ours(self, error: BaseException) -> str:
        text = f"{error} {getattr(error, 'stderr', '')}"
        if NO_NETWORK in text:  # these words are deskpod's own
            return NEEDS_NETWORK
        if self.blame.has_refused(error):
            return WROTE
        if self.blame.has_withheld(error):
            return "it needed a file that a dry run had kept it from writing"
        has_expired = "DEADLINE_EXCEEDED: GetKeyValue" in text and not is_raised_by_user(error)
        if has_expired and len(self._spec.dry_hosts) < self._spec.pod.hosts:
            return "it waited for a key which no played host sets"
        return ""
