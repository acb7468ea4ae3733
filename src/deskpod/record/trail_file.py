"""The file of a host's trail: the statements of the user's that it ran, and the values that they read.

A trail holds the job's data, so it is no part of the record. It lives in the run's scratch folder, and the record keeps
only what a finding shows of it. Its form may therefore change in any release.
"""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from deskpod.record.layout import open_private
from deskpod.support.unnoticed import time

# The start-up is kept, since most values come from there. The rest is a ring.
_KEPT_BYTES = 4 << 20
_RING_BYTES = 2 << 20
_encode = json.JSONEncoder(separators=(",", ":")).encode
_now = time.time  # the stand-in wraps it later


class Value(NamedTuple):
    """What can be told of an object by only looking at it."""

    text: str
    digest: str = ""
    """Values whose digests differ are different."""
    is_whole: bool = False
    """Whether values with equal digests are equal, too."""
    layout: str = ""
    """A JAX array's sharding."""


class TrailWriter:
    """Each entry is one unbuffered write, so that it survives SIGKILL. A template holds them until it has forked."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._held: list[bytes] = []
        self._descriptor, self._offset = -1, 0

    def open(self, path: Path) -> None:
        self._descriptor, self._offset = open_private(path, os.O_WRONLY), 0
        self._put(b"".join(self._held))
        self._held.clear()

    def write(self, *fields: object) -> None:
        line = f"\n{_encode([next(self._numbers), _now(), *fields])}\n".encode()
        if self._descriptor >= 0:
            self._put(line)
        else:
            self._held.append(line)

    def _put(self, content: bytes) -> None:
        start = _KEPT_BYTES if self._offset > _KEPT_BYTES + _RING_BYTES else self._offset
        self._offset = start + len(content)
        os.pwrite(self._descriptor, content, start)


def read_trail(path: Path) -> list[list[Any]]:
    """Gives the entries in order. Each is its number, its time and its fields."""

    def entries() -> Iterator[list[Any]]:
        for line in path.read_bytes().split(b"\n"):
            try:
                entry = json.loads(line)
            except ValueError:  # the ring has run over a part of it
                continue
            match entry:
                case [int(), float(), str(), *_]:
                    yield entry

    return sorted(entries(), key=lambda entry: entry[0])
