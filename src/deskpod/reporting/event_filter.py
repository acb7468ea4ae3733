"""Keeps what deskpod itself has caused from the checks.

That is time spent in the debugger, deaths by a drill, and the paths of each host's copy of the working directory.
`checker` passes every event through this first.
"""

import builtins
import os
import re
import signal
from collections.abc import Callable

from deskpod.analysis.failures import lost_contact
from deskpod.record import events
from deskpod.record.events import Event
from deskpod.record.manifest import Manifest

_PLAIN_EXCEPTIONS = ("Exception", "RuntimeError", "InterruptedError")
_OUTLASTS_A_KILL = (events.StateSeen, events.StackDefined, events.SourceSaved)
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)


class EventFilter:
    """Gives events, times and blobs as they would have been without deskpod's own doings."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._own_directory = re.compile(rf"{re.escape(manifest.directories)}/host-\d+/")

    def as_the_jobs_own(self, event: Event) -> Event | None:
        manifest = self._manifest
        if manifest.killed and event.time > manifest.killed and not isinstance(event, _OUTLASTS_A_KILL):
            return None
        if manifest.preempted and event.time > manifest.preempted and _is_leaving(event):
            return None
        if manifest.preempted and event.time > manifest.preempted and isinstance(event, events.Raised):
            event = _as_a_way_to_leave(event)
        if manifest.pauses:
            event.time = manifest.job_time(event.time)
        if manifest.directories:
            rename_files(event, self.original)
        return event

    def time(self, now: float) -> float:
        return self._manifest.job_time(min(now, self._manifest.killed or now))

    def blob(self, content: bytes | None) -> bytes | None:
        """Programs' listings name files too."""
        return content and os.fsencode(self.original(os.fsdecode(content)))

    def original(self, text: str) -> str:
        """Renames the paths of each host's copy of the working directory, so that the checks see one file."""
        if not self._manifest.directories:
            return text
        return self._own_directory.sub(lambda _: os.path.join(self._manifest.directory, ""), text)


def rename_files(event: Event, rename: Callable[[str], str]) -> None:
    """`rename` takes any text with paths in it."""
    match event:
        case events.StackDefined():
            event.frames = [frame._replace(file=rename(frame.file)) for frame in event.frames]
        case events.SourceSaved():
            event.file = rename(event.file)
        case events.CompileBegan() | events.ProgramDefined() | events.PodCompiled() | events.NumbersFound():
            event.defined_at = rename(event.defined_at)
        case events.Unreached():
            event.functions = [(rename(file), line, name) for file, line, name in event.functions]
        case events.Exited():
            event.last_output = [rename(line) for line in event.last_output]
        case events.Raised():
            event.message, *event.causes = map(rename, (event.message, *event.causes))


def _is_leaving(event: Event) -> bool:
    """A job may answer a preemption by leaving, with any status and without waiting for the other hosts."""
    match event:
        case events.Met():
            return event.what in ("finish", "shutdown")
        case events.Raised():
            return event.type in ("SystemExit", "KeyboardInterrupt") or lost_contact(event)
        case events.Exited():
            return event.status not in _CRASHES
    return False


def _as_a_way_to_leave(event: events.Raised) -> Event:
    """A job may leave by its own `raise`. A type such as ValueError says that something was wrong."""
    names_a_fault = hasattr(builtins, event.type) and event.type not in _PLAIN_EXCEPTIONS
    if names_a_fault or not event.is_jobs_own or event.fate != "uncaught":
        return event
    message = event.message.partition("\n")[0][:100]
    what = f"whether the job meant to leave by its `{event.type}: {message}`, which it raised after the notice"
    return events.NotChecked(what, time=event.time)
