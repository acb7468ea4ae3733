"""Stops a dry run where it cannot usefully go on.

A training loop may go on for ever, and a job may need a file or a host that a dry run cannot give it. Neither is the
job's fault, so the host records why it stops, and waits for the launcher.

Python's own errors carry an errno and a path, which tell whether the dry run has caused them. Native libraries and
other programs give only text, and that counts only if it names a path that the dry run has really kept from them.
"""

import contextlib
import errno
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from deskpod.record.events import DryRunEnded, Raised
from deskpod.record.own_faults import is_raised_by_user
from deskpod.record.recorder import Recorder, in_background
from deskpod.standin.dry.job_source import may_have_a_step
from deskpod.standin.dry.network import NO_NETWORK
from deskpod.standin.dry.overlay import Overlay
from deskpod.standin.host_spec import HostSpec, own_spec
from deskpod.support.stdlib_patching import hear_until_shutdown
from deskpod.support.unnoticed import time

_REFUSED = r"(?:Permission denied|PERMISSION_DENIED|Operation not permitted|Read-only file system)"
_MISSING = re.compile(r"NOT_FOUND|No such file|not exist|[Nn]ot found|No (steps|checkpoints?) found")
_QUOTES = "\"'<>\u2018\u2019"
_PATHS = re.compile(
    rf"[{_QUOTES}]([^{_QUOTES}\n]+)[{_QUOTES}]|([\w.~-]*/[^\s{_QUOTES}:,;)]+)|([^\s{_QUOTES}:]+): [A-Z]"
)
_CHANGES = ("os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.truncate", "sqlite3.connect")
_CANNOT_EXECUTE = 126  # a shell's status
_MOST_PATHS = 50
_LOG_BYTES = 8 << 10
_SECONDS_FOR_LOG = 0.3

_SECONDS_ALL_IDLE = 5
_LONGEST_MESSAGE = 200

WROTE = "it wrote in a way that a dry run cannot divert"
NEEDS_NETWORK = "it needed the network, which a dry run closes unless given --allow-network"


def _paths_in(text: str) -> list[str]:
    found = ("".join(groups).removeprefix("file://") for groups in _PATHS.findall(text))
    return [path for path in found if "\0" not in path and len(path) < 1024][:_MOST_PATHS]


class Blame:
    """What this host's dry run has kept from the job."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._undiverted: dict[str, str] = {}  # the latest path that each sort of change has aimed at the real files
        self._has_children = False
        self.skipped: set[str] = set()
        """The folders of the checkpoints that were not saved."""

        hear_until_shutdown(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _CHANGES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            if isinstance(args[0], str | bytes | os.PathLike):
                self._undiverted[event] = os.fsdecode(args[0])
        elif event in ("subprocess.Popen", "os.system"):
            self._has_children = True

    def _refused_in(self, text: str) -> Iterator[str]:
        for line in text.splitlines():
            if re.search(_REFUSED, line):
                yield from filter(self._overlay.could_write, _paths_in(line))

    def _childrens_errors(self) -> str:
        if not self._has_children:
            return ""
        time.sleep(_SECONDS_FOR_LOG)  # the launcher writes it
        log = own_spec().folder.log(own_spec().rank)
        return log.read_bytes()[-_LOG_BYTES:].decode(errors="replace") if log.exists() else ""

    def has_refused(self, error: BaseException) -> bool:
        if is_raised_by_user(error):
            return False
        if isinstance(error, OSError) and error.errno == errno.EFBIG:
            return True
        if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
            path = os.fsdecode(error.filename)
            return error.errno == errno.EACCES and path in self._undiverted.values() and self._overlay.could_write(path)
        if type(error).__module__ == "sqlite3":  # which names no path, and has no codes before Python 3.11
            database = self._undiverted.get("sqlite3.connect", "").removeprefix("file:").partition("?")[0]
            is_refusal = re.search(r"unable to open database|readonly database|disk I/O", str(error))
            return bool(database and is_refusal and self._overlay.could_write(database))
        if type(error).__name__ == "CalledProcessError":
            said = getattr(error, "stderr", None) or getattr(error, "output", None) or self._childrens_errors()
            return getattr(error, "returncode", 0) != _CANNOT_EXECUTE and any(self._refused_in(os.fsdecode(said)))
        return any(self._refused_in(str(error))) or bool(re.search(f"shared memory.*{_REFUSED}", str(error)))

    def has_withheld(self, error: BaseException) -> bool:
        """Whether the exception is for lack of a file that would be there outside a dry run."""
        if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
            paths = [os.fsdecode(error.filename)] if error.errno == errno.ENOENT else []
        else:
            text = f"{error} {os.fsdecode(getattr(error, 'stderr', None) or '')}"
            paths = _paths_in(text) if isinstance(error, FileNotFoundError) or _MISSING.search(text) else []
        if not paths:
            return False
        unwritten = {os.path.abspath(path) for path in self._refused_in(self._childrens_errors())}
        kept = tuple(f"{folder}/" for folder in (*self.skipped, *unwritten))
        return any(self._overlay.is_diverted(path) or f"{os.path.abspath(path)}/".startswith(kept) for path in paths)

    def has_skipped_its_save(self, error: BaseException) -> bool:
        """Orbax may fail on an empty checkpoint with an error that names no path."""
        calls = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if "/orbax/" in frame.f_code.co_filename)
        folders = (frame.f_locals.get("directory") for frame in calls)
        return any(isinstance(each, str | os.PathLike) and os.path.abspath(each) in self.skipped for each in folders)


class EarlyStop:
    """Stops a dry run, and watches its waits and exceptions for a reason to."""

    def __init__(self, spec: HostSpec, recorder: Recorder, overlay: Overlay) -> None:
        self._spec, self._recorder = spec, recorder
        self.blame = Blame(overlay)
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
        is_too_early = not self.has_seen_enough and bool(
            self._spec.options.until or self._spec.options.compile or may_have_a_step()
        )
        self._recorder.write(DryRunEnded(why, place, is_too_early, is_for_a_zero))
        self._spec.scratch.idle_mark(own_spec().rank).touch()
        while True:
            time.sleep(3600)

    def waiting(self, is_waiting: bool) -> None:
        if not in_background():
            self._seconds_all_idle = 0
            mark = self._spec.scratch.idle_mark(own_spec().rank)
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
        if self.blame.has_withheld(error) or self.blame.has_skipped_its_save(error):
            return "it needed a file that a dry run had kept it from writing"
        has_expired = "DEADLINE_EXCEEDED: GetKeyValue" in text and not is_raised_by_user(error)
        if has_expired and len(self._spec.dry_hosts) < self._spec.pod.hosts:
            return "it waited for a key which no played host sets"
        return ""
