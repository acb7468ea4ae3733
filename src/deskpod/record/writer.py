"""Appends events to one host's file, in that host's process.

Each event is one unbuffered write, made before the step that may block or crash, so the record survives SIGKILL.
"""

import functools
import json
import os
import sys
import threading

from deskpod.record.digests import digest
from deskpod.record.events import Event, Launched
from deskpod.record.layout import LATEST_PARTS, PART_BYTES, RecordFolder, open_private, write_all, write_whole
from deskpod.support.credentials import masked, secrets_in
from deskpod.support.unnoticed import time

_APPEND = os.O_WRONLY | os.O_APPEND
_SECONDS_FOR_LAUNCHER = 20.0
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=vars).encode


def line_of(event: Event) -> bytes:
    if type(event) is Launched:  # the job waits for this at every launch
        return _launch_format(event.program, event.stack, event.background, event.barrier) % event.time
    return _encoded(event)


def _encoded(event: Event) -> bytes:
    return f'["{event.tag}",{masked(_encode(vars(event)), _secrets())}]\n'.encode(errors="replace")


@functools.cache
def _secrets() -> list[str]:
    """Those of this process's command and variables, as JSON writes them. Jobs put them in errors, paths and names."""
    variables = (f"{name}={value}" for name, value in os.environ.items())
    return [_encode(secret)[1:-1] for secret in secrets_in([*sys.orig_argv, *sys.argv, *variables])]


@functools.lru_cache(maxsize=256)
def _launch_format(program: int, stack: int, background: bool, barrier: str | None) -> bytes:
    line = _encoded(Launched(program, stack, background, barrier))
    return line.replace(b"%", b"%%").replace(b'"time":0.0', b'"time":%r', 1)


class EventWriter:
    """Writes one host's file of events, and goes on in a new part when that is full."""

    def __init__(self, folder: RecordFolder, host: int | None) -> None:
        """A template has no `host` yet, so its events are held until each forked host calls `open`."""
        self.folder = folder
        self.last_write = time.time()
        self._descriptor = -1
        self._held: list[Event] = []
        self.is_shared = False
        """Whether another process may be writing this host's events, and so may have begun a new part."""
        self._lock = threading.RLock()  # a signal's handler, or a finaliser, may write in the middle of a write
        if host is not None:
            self.open(host)

    def clock(self) -> float:
        return time.time()

    def open(self, host: int) -> None:
        self._lock = threading.RLock()  # in a forked child, a thread that is gone may hold the old one
        self._host, self._part = host, self.folder.last_part(host)
        self._descriptor = open_private(self.folder.events(host, self._part), _APPEND)
        self._bytes = os.fstat(self._descriptor).st_size
        while self._held:
            self.write(self._held.pop(0))

    def write(self, event: Event) -> None:
        if self._descriptor < 0:
            self._held.append(event)
            return
        event.time = self.last_write = time.time()
        line = line_of(event)
        with self._lock:
            if self.is_shared and (part := self.folder.last_part(self._host)) != self._part:
                self._open_part(part)
            self._bytes += len(line)
            write_all(self._descriptor, line)
            if self._bytes > PART_BYTES:
                self._begin_part()

    def _begin_part(self) -> None:
        # The launcher drops a part once it has checked it. A host must not outrun it, or the record would grow.
        oldest, self._bytes = self._part - LATEST_PARTS, 0
        deadline = time.monotonic() + _SECONDS_FOR_LAUNCHER
        while oldest > 0 and self.folder.events(self._host, oldest).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._open_part(self._part + 1)

    def _open_part(self, part: int) -> None:
        self._part, self._bytes = part, 0
        full, self._descriptor = self._descriptor, open_private(self.folder.events(self._host, part), _APPEND)
        os.close(full)

    def save_blob(self, content: bytes) -> str:
        """Stores content once for all hosts, and returns its name."""
        name = digest(content)
        path = self.folder.blobs / name
        if not path.exists():
            write_whole(path, content)
        return name

    def close(self) -> None:
        os.close(self._descriptor)
