"""Gives each host its own copy of the working directory, as on a pod with no shared disk.

`runs` calls this for `--separate-dirs`. Nothing is linked, since a write would reach the original through a link. The
copies are temporary, and the record keeps only what the job has written in them.
"""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from deskpod.errors import DeskpodError
from deskpod.findings import memory_text
from deskpod.record.layout import RecordFolder, is_reserved
from deskpod.record.run_folders import HOME

_LEFT_OUT = (HOME.name, "__pycache__", "node_modules")
_MOST_BYTES = 16 << 30  # for all hosts together
_MOST_ENTRIES = 20_000
_ADVICE = "Run the job from a smaller folder, and give it absolute paths to large data"


def own_directory(directories: Path, host: int) -> Path:
    return directories / f"host-{host}"


def _pointer_to(folder: Path) -> tuple[str, str] | None:
    """Python and Git can read one folder through another. This gives the file that tells them to, and its text."""
    if folder.name == "site-packages" and (folder.parent.parent.parent / "pyvenv.cfg").exists():
        return "original.pth", f"import site; site.addsitedir({str(folder)!a})\n"
    if folder.name == "objects" and folder.parent.name == ".git":
        return "info/alternates", f"{folder}\n"
    return None


def _version(path: Path) -> tuple[int, int, int]:
    facts = path.lstat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        yield from (Path(parent, name) for name in files)


class SeparateDirs:
    """The hosts' directories, under `path`. They outlast a restart."""

    def __init__(self, path: Path, record: RecordFolder, hosts: int) -> None:
        self.path, self._hosts = path, hosts
        self._source, self._record = Path.cwd(), RecordFolder(record.path.resolve())
        self._copied: dict[Path, tuple[int, int, int]] = {}

    def copy(self) -> None:
        try:
            entries = self._list()
            for host in range(self._hosts):
                self._copy_for(own_directory(self.path, host), entries)
            self._copied = {path: _version(path) for path in _files_under(self.path)}
        except OSError as error:
            what = error.filename or self._source
            raise DeskpodError(f"--separate-dirs cannot copy {what}: {error.strerror}") from None

    def _list(self) -> list[Path]:
        """Refuses a folder that is too large, before anything is copied."""
        entries, sizes = [], Counter[str]()
        about = f"--separate-dirs copies the working directory for each host, and {self._source} holds"
        for path in self._entries(self._source):
            entries.append(path)
            sizes[path.relative_to(self._source).parts[0]] += path.lstat().st_size
            if len(entries) > _MOST_ENTRIES:
                raise DeskpodError(f"{about} over {_MOST_ENTRIES:,} files. {_ADVICE}.")
        room = min(_MOST_BYTES, shutil.disk_usage(self.path).free // 2)
        if sizes.total() * self._hosts > room:
            largest, size = sizes.most_common(1)[0]
            raise DeskpodError(
                f"{about} {memory_text(sizes.total())}, with {memory_text(size)} in {largest}. "
                f"{self._hosts} copies may take {memory_text(room)} in {self.path.parent}. {_ADVICE}."
            )
        return entries

    def _entries(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            is_ours = path == self.path or (folder == self._record.path and is_reserved(path.name))
            if path.name in _LEFT_OUT or is_ours:
                continue
            if path.is_symlink() or (path.is_file() and os.access(path, os.R_OK)):
                yield path
            elif path.is_dir() and os.access(path, os.R_OK | os.X_OK):
                yield path
                if not _pointer_to(path):
                    yield from self._entries(path)

    def _copy_for(self, target: Path, entries: list[Path]) -> None:
        target.mkdir()
        for path in entries:
            copy = target / path.relative_to(self._source)
            if path.is_symlink():
                linked = Path(os.path.realpath(path))
                if linked.is_relative_to(self._source):
                    linked = target / linked.relative_to(self._source)
                copy.symlink_to(linked)
            elif not path.is_dir():
                shutil.copy2(path, copy)
            elif pointer := _pointer_to(path):
                name, text = pointer
                (copy / name).parent.mkdir(parents=True)
                (copy / name).write_bytes(os.fsencode(text))
            else:
                copy.mkdir()

    def keep_what_was_written(self) -> None:
        for path in list(_files_under(self.path)):
            if (path.is_file() or path.is_symlink()) and _version(path) != self._copied.get(path):
                kept = self._record.directories / path.relative_to(self.path)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, kept)


@contextlib.contextmanager
def separate_dirs(record: RecordFolder, hosts: int) -> Iterator[Path]:
    """Gives the folder of the hosts' directories."""
    with tempfile.TemporaryDirectory(prefix="deskpod-hosts-", ignore_cleanup_errors=True) as path:
        directories = SeparateDirs(Path(path).resolve(), record, hosts)
        directories.copy()
        try:
            yield directories.path
        finally:
            directories.keep_what_was_written()
