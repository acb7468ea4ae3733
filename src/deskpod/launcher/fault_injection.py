"""Sends the signals of `--kill` and `--preempt`, and says when such a run is over.

`standin.fault_injection` stops the host at the launch and writes an event, which `supervisor` passes here.
"""

import contextlib
import os
import signal
import time
from collections import deque

from deskpod.launcher.processes import Hosts
from deskpod.record.events import Drilled, Event, Exited, FileUsed, Launched, Raised, StateSeen
from deskpod.record.layout import ScratchFolder
from deskpod.record.manifest import Manifest

_SURVIVORS_SECONDS = 1.0  # on a pod the others live on for a while, and may go on writing
_SECONDS_FOR_A_WRITE = 10.0
_LATEST_WRITES = 8
_SECONDS_TO_CATCH_UP = 0.5  # with a host whose overtime is over
_SECONDS_FOR_A_LAUNCH = 10.0
_LONGEST_OVERTIME = 60.0


class FaultInjector:
    """Signals the host that a drill names, and notes the time in the manifest, so that its death is no finding."""

    def __init__(self, manifest: Manifest, scratch: ScratchFolder, hosts: Hosts) -> None:
        self._manifest, self._scratch, self._hosts = manifest, scratch, hosts
        self._victim, self._has_own_failure = 0, False
        self._kill_at: float | None = None
        self._is_overtime, self._last_launch = False, 0.0
        self._has_launched = False
        self._written: deque[str] = deque(maxlen=_LATEST_WRITES)  # but for a log, which is opened before the work

    def hear(self, event: Event) -> None:
        """Call it before the checks get the event."""
        manifest = self._manifest
        if isinstance(event, Drilled):
            self._strike(event)
        elif isinstance(event, Launched):
            self._has_launched = True
        elif isinstance(event, FileUsed) and event.how == "write" and self._has_launched:
            self._written.append(event.path)
        elif isinstance(event, StateSeen):
            self._last_launch = time.time()
        elif manifest.lost and not manifest.killed and not self._has_own_failure:
            if _ends_with_the_victim(event):
                manifest.killed = manifest.lost
            elif isinstance(event, Raised) and event.fate == "uncaught":
                self._has_own_failure = True

    def _strike(self, event: Drilled) -> None:
        drill, now = self._manifest.drills[event.index], time.time()
        if drill.action == "delay":
            return
        self._victim = drill.host
        if event.then == "overtime":
            self._manifest.killed, self._last_launch, self._is_overtime = now, now, True
            self._scratch.overtime.touch()
        elif event.then == "survive":
            self._manifest.lost = now
            self._hosts.send_signal(drill.host, signal.SIGKILL)
        else:
            self._kill_at = self._manifest.job_time(now) + drill.seconds
        if drill.action == "preempt":
            self._manifest.preempted = now
            self._give_notice(drill.host, event.pid)
        if drill.action == "preempt" or event.then:
            self._scratch.notice_given.touch()

    def _give_notice(self, rank: int, pid: int) -> None:
        """Slurm signals every process of every task. Kubernetes spares a loader's workers, but not a wrapper."""
        if self._manifest.preempts_all:
            for host in range(self._manifest.pod.hosts):
                self._hosts.send_signal(host, signal.SIGTERM)
        else:
            for each in {pid, self._hosts.pid_of(rank)}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(each, signal.SIGTERM)

    def _survivor_is_writing(self) -> bool:
        return any(self._hosts.has_open(path) for path in self._written)

    def is_over(self) -> bool:
        """Whether a drill has ended the run. It also kills the host, once that is due."""
        manifest, now = self._manifest, time.time()
        if manifest.killed and self._is_overtime and self._hosts.any_running:
            patience = _SECONDS_TO_CATCH_UP if self._scratch.overtime_over.exists() else _SECONDS_FOR_A_LAUNCH
            return now - self._last_launch > patience or now - manifest.killed > _LONGEST_OVERTIME
        if manifest.killed:
            waited = now - manifest.killed
            is_due = waited > _SURVIVORS_SECONDS and (waited > _SECONDS_FOR_A_WRITE or not self._survivor_is_writing())
            return is_due or not self._hosts.any_running
        if self._kill_at is not None and manifest.job_time(now) >= self._kill_at:
            manifest.killed = now
            self._hosts.send_signal(self._victim, signal.SIGKILL)
        return False


def _ends_with_the_victim(event: Event) -> bool:
    """A recoverable job need not go on. It may count on being started again."""
    from deskpod.analysis.failures import lost_contact  # the checks load only once the hosts have started

    if isinstance(event, Raised):
        return event.fate == "uncaught" and (event.type == "ProcessFailureError" or lost_contact(event))
    return isinstance(event, Exited) and bool(event.status) and lost_contact(event)
