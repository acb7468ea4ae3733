"""The file system as a dry run sees it: the real one, under a layer that takes every change.

The layer is two folders, which all of a run's processes share. `changed/` mirrors the real paths. A mark in `hidden/`
says that a real path, with all below it, was removed or replaced.

`file_functions` sends each file operation here.
"""

import errno
import os
import posix  # the functions of `os`, which are about to be replaced there
import re
import stat
from collections.abc import Callable, Iterable

from deskpod.record.digests import digest

_MOST_BYTES = 1 << 30  # that one process may copy or write
_MOST_LINKS = 40
_CHUNK = 1 << 20
_LEADS_TO_A_STREAM = re.compile(r"/dev/(?!shm/).*|/proc/.*/fd/\d+")  # such a link may name no path, as for a pipe


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _mode(path: str) -> int:
    """Gives a path's mode, or 0 if it does not exist."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


class Overlay:
    """Maps the paths that the job knows to the places where their content now is."""

    def __init__(self, scratch: str, untouched: Iterable[str]) -> None:
        """Writes under `untouched` go where they are aimed."""
        self._changed, self._hidden = os.path.join(scratch, "changed"), os.path.join(scratch, "hidden")
        self._own = tuple(f"{folder}/" for folder in (scratch, *untouched))
        self._in_use = False
        self._spent = 0
        self._last_written = ""
        self.on_change: Callable[[], object] = lambda: None

    @property
    def is_in_use(self) -> bool:
        self._in_use = self._in_use or bool(_mode(self._changed))
        return self._in_use

    def resolve(self, path: str, follow: bool) -> str:
        """The absolute path as the job knows it, through links of either layer. `follow` is for the last one."""
        start = "" if os.path.isabs(path) else self.as_known(posix.getcwd())  # which may be gone
        parts = os.path.join(start, self.as_known(path)).split("/")[::-1]
        current, links = "", 0
        while parts:
            part = parts.pop()
            if part in ("", ".", ".."):
                current = current.rpartition("/")[0] if part == ".." else current
                continue
            candidate = f"{current}/{part}"
            is_followed = (follow or parts) and not _LEADS_TO_A_STREAM.fullmatch(candidate)
            if is_followed and stat.S_ISLNK(_mode(place := self.locate(candidate))):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = posix.readlink(place)
                parts += target.split("/")[::-1]
                current = "" if target.startswith("/") else current
            else:
                current = candidate
        return current or "/"

    def as_known(self, path: str) -> str:
        return path.removeprefix(self._changed) if path.startswith(f"{self._changed}/") else path

    def is_exempt(self, path: str) -> bool:
        is_systems = f"{path}/".startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")
        return is_systems or f"{path}/".startswith(self._own)

    def _mark(self, path: str) -> str:
        return os.path.join(self._hidden, digest(os.fsencode(path)))

    def _shows_through(self, path: str) -> bool:
        while path:
            if _mode(self._mark(path)):
                return False
            path = path.rpartition("/")[0]
        return True

    def locate(self, path: str) -> str:
        """Where a resolved path is now."""
        if not self.is_in_use or self.is_exempt(path):
            return path
        mode = _mode(self._changed + path)
        is_own = mode and not (stat.S_ISDIR(mode) and _mode(path))
        return self._changed + path if is_own or not self._shows_through(path) else path

    def entries(self, folder: str) -> dict[str, os.DirEntry[str]]:
        place = self.locate(folder)
        with posix.scandir(place) as found:
            entries = {entry.name: entry for entry in found}
        if place == folder and not self.is_exempt(folder):
            entries = {name: entry for name, entry in entries.items() if not _mode(self._mark(entry.path))}
            if stat.S_ISDIR(_mode(self._changed + folder)):
                with posix.scandir(self._changed + folder) as found:
                    # A folder that is in both layers is the real one, as for `locate`.
                    entries |= {e.name: e for e in found if not (e.name in entries and e.is_dir(follow_symlinks=False))}
        return entries

    def _make_folders(self, folder: str) -> None:
        if not _mode(folder):
            self._make_folders(os.path.dirname(folder))
            try:
                posix.mkdir(folder)
            except FileExistsError:
                return

    def _spend(self, size: int, path: str) -> None:
        self._spent += size
        if self._spent > _MOST_BYTES:
            raise _error(errno.EFBIG, path)  # as for the sandbox's own limit on a file's size

    def to_create(self, path: str) -> str:
        """Where to make something that must not exist yet."""
        if _mode(self.locate(path)):
            raise _error(errno.EEXIST, path)
        return self.to_change(path, keep=False)

    def to_change(self, path: str, keep: bool = True) -> str:
        """Where to change a path. With `keep`, that starts as a copy of the real one."""
        folder = _mode(self.locate(os.path.dirname(path)))
        if not stat.S_ISDIR(folder):
            raise _error(errno.ENOTDIR if folder else errno.ENOENT, path)
        source, copy = self.locate(path), self._changed + path
        if not _mode(source) and not self.could_write(path):
            raise _error(errno.EACCES, path)
        self._make_folders(os.path.dirname(copy))
        self.on_change()
        if self._last_written != copy and stat.S_ISREG(_mode(self._last_written)):
            self._spend(posix.lstat(self._last_written).st_size, path)
        self._last_written, mode = copy, _mode(source)
        if stat.S_ISDIR(mode):
            self._make_folders(copy)
        elif keep and source != copy and stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(source), copy)
        elif keep and source != copy and mode:
            self.copy(source, copy)
        return copy

    def copy(self, source: str, target: str) -> None:
        facts = posix.stat(source)
        self._spend(facts.st_size, source)
        with open(posix.open(source, os.O_RDONLY), "rb") as old:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(posix.open(target, flags, stat.S_IMODE(_mode(source)) | 0o600), "wb") as new:
                while chunk := old.read(_CHUNK):
                    new.write(chunk)
        posix.utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))

    def _hide(self, path: str) -> None:
        self._make_folders(self._changed)
        self._make_folders(self._hidden)
        posix.close(posix.open(self._mark(path), os.O_WRONLY | os.O_CREAT))
        self.on_change()

    def remove(self, path: str, is_folder: bool) -> None:
        mode = _mode(self.locate(path))
        if not mode or is_folder != stat.S_ISDIR(mode):
            raise _error(errno.ENOENT if not mode else errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.entries(path):
            raise _error(errno.ENOTEMPTY, path)
        self._hide(path)
        if _mode(self._changed + path):
            (posix.rmdir if is_folder else posix.unlink)(self._changed + path)

    def _copy_tree(self, path: str) -> str:
        copy = self.to_change(path)
        for name in self.entries(path) if stat.S_ISDIR(_mode(copy)) else ():
            self._copy_tree(f"{path}/{name}")
        return copy

    def _move(self, source: str, target: str) -> None:
        try:
            posix.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # which Landlock before Linux 5.19 says of every move to another folder
                raise
            self._move_by_copying(source, target)

    def _move_by_copying(self, source: str, target: str) -> None:
        facts = posix.lstat(source)
        if stat.S_ISDIR(facts.st_mode):
            self._make_folders(target)
            for name in posix.listdir(source):
                self._move_by_copying(f"{source}/{name}", f"{target}/{name}")
            posix.rmdir(source)
            return
        beside = f"{target}.{posix.getpid()}.moving"  # so that no other host sees half of it
        if stat.S_ISLNK(facts.st_mode):
            posix.symlink(posix.readlink(source), beside)
        else:
            self.copy(source, beside)
        posix.rename(beside, target)
        posix.unlink(source)

    def rename(self, source: str, target: str) -> None:
        if not _mode(self.locate(source)):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        old = _mode(self.locate(target))
        if old and stat.S_ISDIR(_mode(self.locate(source))) and (not stat.S_ISDIR(old) or self.entries(target)):
            raise _error(errno.ENOTEMPTY if stat.S_ISDIR(old) else errno.ENOTDIR, target)
        place = target if self.is_exempt(target) else self.to_change(target, keep=False)
        self._move(source if self.is_exempt(source) else self._copy_tree(source), place)
        for path in (source, target):
            if not self.is_exempt(path):
                self._hide(path)

    def is_diverted(self, path: str) -> bool:
        """Whether a path has content that native code, which sees only the real files, does not find."""
        known = self.resolve(path, True)
        return self.locate(known) != known and bool(_mode(self.locate(known)))

    def could_write(self, path: str) -> bool:
        """Whether the job could write a path outside a dry run. The sandbox does not change what `access` says."""
        known = self.resolve(path, True)
        place = self.locate(known)
        if _mode(place):
            return posix.access(place, os.R_OK | os.W_OK)
        return posix.access(self.locate(os.path.dirname(known)), os.W_OK | os.X_OK)
