"""Writes a watched host's record to the disk, from a thread of the sidecar.

A disk that hangs or fills up must not stop the checks or harm the job, so either only turns recording off.
`host_record` calls this.
"""

import contextlib
import errno
import functools
import os
import queue
import shutil
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

from deskpod.record import run_folders
from deskpod.record.layout import LATEST_PARTS, RecordFolder, open_private, write_all, write_whole
from deskpod.record.manifest import as_json
from deskpod.watching.host_folders import EARLIER, LABEL, HostFolder, Label

_MOST_WAITING = 64 << 20
_MOST_BLOB_BYTES = 64 << 20


class RecordWriter:
    """Queues writes for its thread. `failed` hears why, if recording turns off."""

    def __init__(self, failed: Callable[[str], None]) -> None:
        """What is written before `open` waits for it."""
        self._failed = failed
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._queued = self._done = self._blob_bytes = 0
        self._thread: threading.Thread | None = None
        self.is_off = False
        self._file: tuple[int, int] | None = None  # its part, and its descriptor
        self.path: Path | None = None

    def open(self, out: Path, label: Label) -> None:
        self.path, self._rank = out / f"host-{label.rank}", label.rank
        self._folder = RecordFolder(self.path)
        self._thread = threading.Thread(target=self._work, args=(out, label), daemon=True)
        self._thread.start()

    def relabel(self, label: Label) -> None:
        self._do(lambda: write_whole(self._folder.path / LABEL, as_json(label)), 0)

    def append(self, part: int, lines: bytes) -> None:
        self._do(functools.partial(self._append, part, lines), len(lines))

    def save_blob(self, name: str, compressed: bytes) -> None:
        self._do(functools.partial(self._save_blob, name, compressed), len(compressed))

    def close(self, seconds: float) -> None:
        self._tasks.put(None)
        if self._thread:
            self._thread.join(seconds)

    def _do(self, task: Callable[[], object], size: int) -> None:
        if self._queued - self._done > _MOST_WAITING:
            self._fail("the disk is too slow" if self._thread else "")
        if not self.is_off:
            self._queued += size
            self._tasks.put((task, size))

    def _fail(self, why: str) -> None:
        if not self.is_off:
            self.is_off = True
            self._failed(why)

    def _work(self, out: Path, label: Label) -> None:
        try:
            self._make_folder(out, label)
            while item := self._tasks.get():
                item[0]()
                self._done += item[1]
        except OSError as error:
            self._fail(error.strerror or repr(error))
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._make_room()

    def _make_folder(self, out: Path, label: Label) -> None:
        path = self._folder.path
        if out.parent == run_folders.HOME:
            run_folders.make_home()
        out.mkdir(parents=True, exist_ok=True)
        if path.exists() and any(path.iterdir()):
            if not (path / LABEL).is_file():
                raise OSError(errno.EEXIST, "it holds files that deskpod did not write")
            os.close(self._lock())
            # A job that is restarted after a fault must not wipe out the record of that fault.
            earlier = out / EARLIER / path.name
            if (earlier / LABEL).is_file():
                self._remove_record(RecordFolder(earlier))
                (earlier / LABEL).unlink()
            earlier.mkdir(parents=True, exist_ok=True)
            record = HostFolder(self._folder, label)
            for own in (*record.parts().values(), self._folder.blobs, path / LABEL):
                with contextlib.suppress(FileNotFoundError):
                    own.rename(earlier / own.name)
            self._folder.lock.unlink()
        self._folder.blobs.mkdir(mode=0o700, parents=True)
        path.chmod(0o700)
        self._lock()
        write_whole(path / LABEL, as_json(label))
        run_folders.remember_as_latest(RecordFolder(out))

    def _lock(self) -> int:
        descriptor = open_private(self._folder.lock, os.O_RDWR)
        is_ours = True
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            is_ours = run_folders.try_lock(descriptor)
        if not is_ours:
            raise OSError(errno.EBUSY, "another job is writing there")
        return descriptor

    def _append(self, part: int, lines: bytes) -> None:
        if self._file is None or self._file[0] != part:
            if self._file:
                os.close(self._file[1])
            if part > LATEST_PARTS:
                self._folder.events(self._rank, part - LATEST_PARTS).unlink(missing_ok=True)
            self._file = part, open_private(self._folder.events(self._rank, part), os.O_WRONLY | os.O_APPEND)
        write_all(self._file[1], lines)

    def _save_blob(self, name: str, compressed: bytes) -> None:
        content = zlib.decompress(compressed)
        if self._blob_bytes + len(content) <= _MOST_BLOB_BYTES:
            self._blob_bytes += len(content)
            write_whole(self._folder.blobs / name, content)

    def _make_room(self) -> None:
        """A record that breaks off is of no use, and the job may need the space."""
        with contextlib.suppress(OSError):
            if self._file:
                os.close(self._file[1])
            if self._file or self._blob_bytes:
                self._remove_record(self._folder)

    def _remove_record(self, folder: RecordFolder) -> None:
        """Leaves the label, and whatever deskpod did not write."""
        for path in HostFolder(folder, Label(self._rank)).parts().values():
            path.unlink()
        folder.lock.unlink(missing_ok=True)
        shutil.rmtree(folder.blobs, ignore_errors=True)  # a host's folder is not the one that the user names
