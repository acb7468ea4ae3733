"""Replaces Python's functions for files and for shared memory, so that they go through a dry run's overlay.

The C library would put the semaphores and shared memory of `multiprocessing` in /dev/shm, where people also keep files,
so the sandbox lets nothing write there. `run` installs this in every Python process of a dry run, before the job
starts.
"""

import builtins
import contextlib
import errno
import io
import mmap
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from deskpod.standin.dry.overlay import Overlay
from deskpod.support import system
from deskpod.support.import_isolation import after_import
from deskpod.support.stdlib_patching import Replaced, replace_in_os

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Entry:
    """An `os.DirEntry` under the path that the job asked for."""

    def __init__(self, folder: Any, known: str, entry: os.DirEntry[str]) -> None:
        """`known` is the folder's resolved path."""
        self._entry, self._known = entry, os.path.join(known, entry.name)
        self.name: Any = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    # A link may lead from one layer into the other.
    def _is_followed(self, follow_symlinks: bool) -> bool:
        return follow_symlinks and self._entry.is_symlink()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._is_followed(follow_symlinks):
            return os.path.isdir(self._known)
        return self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._is_followed(follow_symlinks):
            return os.path.isfile(self._known)
        return self._entry.is_file(follow_symlinks=False)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._known) if self._is_followed(follow_symlinks) else self._entry.stat(follow_symlinks=False)


class _Scan(Iterator[_Entry]):
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close


class _Diversion:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._opened: dict[tuple[int, ...], str] = {}
        """The paths of the folders that were opened, by their inodes, where no /proc tells."""

    def _path_of(self, folder: int) -> str | None:
        if system.offers("proc"):
            return posix.readlink(f"/proc/self/fd/{folder}")
        facts = posix.fstat(folder)
        return self._opened.get((facts.st_ino, facts.st_dev))

    def _resolve(self, path: Any, follow: bool, folder: int | None = None) -> str:
        name = os.fsdecode(path)
        if not name:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if folder is not None and not os.path.isabs(name):
            if (base := self._path_of(folder)) is None:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)
            name = os.path.join(base, name)
        return self._overlay.resolve(name, follow)

    def reader(self, follows: bool) -> Callable[..., Any]:
        def read(original: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            if not self._overlay.is_in_use or not isinstance(path, str | bytes | os.PathLike):
                return original(path, *args, **kwargs)
            known = self._resolve(path, kwargs.get("follow_symlinks", follows), kwargs.get("dir_fd"))
            place = self._overlay.locate(known)
            try:
                return original(place, *args, **kwargs)
            except OSError as error:
                error.filename = os.fspath(path)
                raise

        return read

    def modify(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int):  # it may be open for reading, and so be the real file
            return original(path, *args, **kwargs) if original.__name__ == "truncate" else None
        known = self._resolve(path, kwargs.get("follow_symlinks", True), kwargs.pop("dir_fd", None))
        return original(known if self._overlay.is_exempt(known) else self._overlay.to_change(known), *args, **kwargs)

    def create(self, original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(self._new(path, dir_fd), *args, **kwargs)

    def _new(self, path: Any, folder: int | None) -> str:
        known = self._resolve(os.fsdecode(path).rstrip("/") or path, False, folder)
        return known if self._overlay.is_exempt(known) else self._overlay.to_create(known)

    def symlink(self, original: Any, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(src, self._new(dst, dir_fd), *args, **kwargs)

    def link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """A copy, since a write to a link would reach the real file."""
        source = self._overlay.locate(self._resolve(src, True, kwargs.get("src_dir_fd")))
        self._overlay.copy(source, self._new(dst, kwargs.get("dst_dir_fd")))

    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        known = self._resolve(path, False, dir_fd)
        if self._overlay.is_exempt(known):
            original(known)
        else:
            self._overlay.remove(known, is_folder=original.__name__ == "rmdir")

    def rename(self, original: Any, src: Any, dst: Any, **folders: int | None) -> None:
        self._overlay.rename(
            self._resolve(src, False, folders.get("src_dir_fd")), self._resolve(dst, False, folders.get("dst_dir_fd"))
        )

    def open(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        overlay = self._overlay
        if not flags & _WRITING:
            descriptor = self.reader(not flags & os.O_NOFOLLOW)(original, path, flags, mode, dir_fd=dir_fd)
            if not system.offers("proc") and stat.S_ISDIR((facts := posix.fstat(descriptor)).st_mode):
                with contextlib.suppress(OSError):
                    self._opened[facts.st_ino, facts.st_dev] = self._resolve(path, True, dir_fd)
            return descriptor
        known = self._resolve(path, not flags & (os.O_NOFOLLOW | os.O_EXCL), dir_fd)
        try:
            kind = posix.lstat(overlay.locate(known)).st_mode
        except OSError:
            kind = 0
        if overlay.is_exempt(known) or stat.S_ISFIFO(kind) or not (kind or flags & os.O_CREAT):
            return original(overlay.locate(known), flags, mode)
        if stat.S_ISREG(kind) and not flags & os.O_EXCL and not posix.access(overlay.locate(known), os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return original(overlay.to_create(known), flags, mode)
        return original(
            overlay.to_change(known, keep=not flags & os.O_TRUNC), flags | os.O_CREAT * stat.S_ISREG(kind), mode
        )

    def open_file(self, original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        # Through an opener, so that the file object keeps the name that the job gave.
        if not isinstance(file, int) and len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return original(file, *args, **kwargs)

    def listing(self, original: Any, path: Any = None) -> Any:
        if not self._overlay.is_in_use or (isinstance(path, int) and self._path_of(path) is None):
            return original(path)
        folder = "." if path is None else path if isinstance(path, int) else os.fspath(path)
        known = self._resolve(".", True, folder) if isinstance(folder, int) else self._resolve(folder, True)
        try:
            entries = [_Entry(folder, known, entry) for entry in self._overlay.entries(known).values()]
        except OSError as error:
            error.filename = folder
            raise
        return [entry.name for entry in entries] if original.__name__ == "listdir" else _Scan(entries)

    def getcwd(self, original: Any) -> str:
        return self._overlay.as_known(original())


def divert_files(overlay: Overlay) -> None:
    diversion = _Diversion(overlay)
    replacements: dict[str, Callable[..., Any]] = {
        "stat access chdir listxattr getxattr statvfs": diversion.reader(follows=True),
        "lstat readlink": diversion.reader(follows=False),
        "chmod fchmod chown fchown utime truncate setxattr removexattr": diversion.modify,
        "mkdir mkfifo": diversion.create,
        "remove unlink rmdir": diversion.remove,
        "rename replace": diversion.rename,
        "listdir scandir": diversion.listing,
        "symlink": diversion.symlink,
        "link": diversion.link,
        "open": diversion.open,
        "getcwd": diversion.getcwd,
    }
    replace_in_os({name: replacement for names, replacement in replacements.items() for name in names.split()})
    vars(builtins)["open"] = vars(io)["open"] = opener = Replaced(io.open, diversion.open_file)
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):  # Python 3.10
        accessor.open = opener


def _path(name: str, prefix: str = "") -> str:
    """The overlay diverts this path, like any other that Python writes."""
    return f"/dev/shm/{prefix}{name.lstrip('/')}"


def _divert_semaphores(module: ModuleType) -> None:
    import ctypes

    native: Any = module.SemLock
    names: dict[int, str | None] = {}  # by address
    library = ctypes.CDLL(None)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

    def attach(name: str, flags: int, keeps_name: bool) -> int:
        descriptor = os.open(_path(name, "sem."), os.O_RDWR | flags, 0o600)
        try:
            os.ftruncate(descriptor, mmap.PAGESIZE)
            # Not `mmap.mmap`, which would hold a descriptor for each semaphore.
            address: int = library.mmap(
                None, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
            )
        finally:
            os.close(descriptor)
        names[address] = name if keeps_name else None
        return address

    class SemLock(native):  # type: ignore[misc]
        __slots__ = ()

        def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
            address = attach(name, os.O_CREAT | os.O_EXCL, keeps_name=not unlink)
            library.sem_init(ctypes.c_void_p(address), 1, value)
            if unlink:
                os.unlink(_path(name, "sem."))
            return super()._rebuild(address, kind, maxvalue, None)

        @classmethod
        def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str | None) -> Any:
            return super()._rebuild(attach(name, 0, keeps_name=True) if name else handle, kind, maxvalue, None)

        @property
        def name(self) -> str | None:
            return names.get(self.handle)

    vars(module).update(SemLock=SemLock, sem_unlink=lambda name: os.unlink(_path(name, "sem.")))


def _divert_segments(module: ModuleType) -> None:
    def shm_open(path: str, flags: int, mode: int = 0o777) -> int:
        return os.open(_path(path), flags, mode)

    vars(module).update(shm_open=shm_open, shm_unlink=lambda path: os.unlink(_path(path)))


def divert_shared_memory() -> None:
    if system.offers("dev-shm"):
        after_import("_multiprocessing", _divert_semaphores)
        after_import("_posixshmem", _divert_segments)
