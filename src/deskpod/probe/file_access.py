"""Records the paths that a host uses, and what it has done to be sure that the other hosts are ready for that.

`file-conflict` and `file-race` read these events. `audit_events` calls this in a host, and `os.stat`, which raises no
audit event, is wrapped. What native code does with files is not seen.
"""

import contextlib
import fcntl
import fnmatch
import gc
import io
import itertools
import os
import pickle
import posix  # `os.stat` is wrapped
import re
import stat
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from deskpod.probe import handlers
from deskpod.probe.dropped_exceptions import last_write
from deskpod.record import frames
from deskpod.record.digests import digest
from deskpod.record.events import POLLED, FileUsed, FileWritten
from deskpod.record.recorder import Recorder, in_background
from deskpod.support.stdlib_patching import replace_in_os
from deskpod.support.unnoticed import time

# Devices, bytecode, locks and libraries' caches are written by every host on purpose.
_SHARED_BY_DESIGN = re.compile(r"^/(dev(?!/shm/)|proc|sys)/|/(__pycache__|(site|dist)-packages)(/|$)|[./]lock$")
_CACHE = re.compile(r"/(\.cache|\.config|\.\w+_cache|Caches)(/|$)")
_MOST_OLD_PATHS = 64  # at one call site, of those that this run has not changed: a loader may read millions
_MOST_PATHS = 4096
_CLOCK_TICK = 0.02  # files' times come from a coarse clock
_HEARERS = (
    __name__,
    "deskpod.probe.audit_events",
    "deskpod.probe.missed_files",
    "deskpod.record.recorder",
    "deskpod.standin.differences.listings",
    "deskpod.support.stdlib_patching",
)
_NO_USERS = (frames.PACKAGE_ROOT, "<frozen importlib")
_CHECKS = "files that several hosts use"

# A handler of one of these shows that the code expects the other hosts' doings.
_EXPECTED: dict[str, tuple[type, ...]] = {
    "make": (FileExistsError,),
    "remove": (FileNotFoundError,),
    "read": (FileNotFoundError, ValueError, EOFError, pickle.UnpicklingError),
    "write": (FileNotFoundError,),
}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> list[FrameType]:
    """The frames that use a path, up to the first outside the standard library. None if deskpod or an import does."""
    outwards = itertools.dropwhile(
        lambda frame: frame.f_globals.get("__name__") in _HEARERS, frames.walk(sys._getframe())
    )
    stack = []
    for frame in outwards:
        module = _module_of(frame)
        if frame.f_code.co_filename.startswith(_NO_USERS) or module in ("linecache", "inspect"):
            return []
        stack.append(frame)
        if module not in sys.stdlib_module_names:
            break
    return stack


def _is_users_own_call() -> bool:
    """Whether the user's code uses the path, by itself or through NumPy."""
    callers = _callers()
    return bool(callers) and (
        frames.origin_of(callers[-1].f_code.co_filename) == "user" or _module_of(callers[-1]) == "numpy"
    )


def _is_library_loading() -> bool:
    for frame in frames.walk(sys._getframe(1)):
        if frames.origin_of(frame.f_code.co_filename) == "user":
            return False
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return True
    return False


def _status(path: str) -> os.stat_result | None:
    try:
        return posix.stat(path)
    except (OSError, ValueError):
        return None


class _Thread(threading.local):
    is_busy = False  # reading a source file for one event must not make another


class FileAccess:
    """Writes `FileWritten` and `FileUsed`. Without `orders`, as in a dry run, it writes only the first."""

    def __init__(self, recorder: Recorder, own_folders: list[str], orders: bool) -> None:
        self._recorder, self._orders = recorder, orders
        self._own_folders = (frames.PACKAGE_ROOT, *(folder + os.sep for folder in own_folders))
        self._began = time.time() - _CLOCK_TICK
        self._is_started = self._holds_lock = self._has_written = False
        self._thread = _Thread()
        self._counts: Counter[tuple[int, bool]] = Counter()
        self._seen: dict[str, float] = {}
        """The paths of this run's making that the host has found to exist, and when each was last changed."""

        self._heard_at = self._connected_at = 0.0
        self._last: tuple[object, ...] = ()
        self._last_time = 0.0
        self._polled = ""  # a pattern of paths
        if orders:
            found = self._quietly(self._looked)

            def look(original: Any, path: Any, **options: Any) -> Any:
                result = None
                try:
                    return (result := original(path, **options))
                finally:
                    if options.get("dir_fd") is None:
                        found(path, result)

            replace_in_os({"stat": look})

    def start(self) -> None:
        """Call it once this process is a host. A template has forked before it does anything to a file."""
        self._is_started = True

    def watch_jax(self) -> None:
        from deskpod.jaxapi.observe.cluster import observe_key_reads

        observe_key_reads(self._hear)

    def _hear(self, *details: object) -> None:
        self._heard_at = time.time()

    def _connecting(self, *details: object) -> None:
        self._connected_at = time.time()

    def _quietly(self, handle: Callable[..., object]) -> Callable[..., object]:
        guarded = self._recorder.guarded(handle, _CHECKS)

        def call(*args: Any) -> None:
            if self._is_started and not self._thread.is_busy:
                self._thread.is_busy = True
                try:
                    guarded(*args)
                finally:
                    self._thread.is_busy = False

        return call

    def audit_handlers(self) -> dict[str, Callable[..., object]]:
        def unless_relative(how: str) -> Callable[..., object]:
            return lambda path, *rest: self._use(path, how) if rest[-1] in (-1, None) else None

        handlers: dict[str, Callable[..., object]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.mkdir": unless_relative("make"),
            **dict.fromkeys(("os.remove", "os.rmdir"), unless_relative("remove")),
            "shutil.rmtree": lambda path, *folder: self._use(path, "remove"),
            **dict.fromkeys(("os.listdir", "os.scandir"), lambda path: self._use(path or ".", "list")),
            "glob.glob": lambda pattern, recursive: self._use(pattern, "glob"),
            "pathlib.Path.glob": lambda folder, pattern: self._use(os.path.join(folder, pattern), "glob"),
            **dict.fromkeys(("fcntl.flock", "fcntl.lockf"), self._locking),
            "socket.connect": self._connecting,
        }
        return {event: self._quietly(handle) for event, handle in handlers.items()}

    def _name_of(self, path: Any) -> str:
        """The real path, or nothing if hosts may do as they like with it."""
        if not isinstance(path, str | bytes | os.PathLike) or _SHARED_BY_DESIGN.search(given := os.fsdecode(path)):
            return ""
        if "\0" in given or f"{given}/".startswith(self._own_folders):
            return ""
        name = os.path.realpath(given)
        if _CACHE.search(name) and not _is_users_own_call():
            return ""
        return "" if _SHARED_BY_DESIGN.search(name) or f"{name}/".startswith(self._own_folders) else name

    def _locking(self, descriptor: int, operation: int, *region: int) -> None:
        if _callers():
            self._holds_lock = operation != fcntl.LOCK_UN
            self._hear()

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            last_write.path = str(path)
            self._has_written = self._has_written or bool(self._name_of(path))
        if flags & os.O_EXCL:  # which may be a lock
            self._hear()
        if flags & (os.O_TRUNC | os.O_EXCL):  # appending, or filling one's own region, loses nothing
            self._wrote(path, "write", replaces=bool(flags & os.O_TRUNC))
        elif not flags & (os.O_WRONLY | os.O_RDWR):
            self._use(path, "read")

    def _renamed(self, source: Any, target: Any, *folders: Any) -> None:
        self._wrote(target, "publish", replaces=not os.path.isdir(source), source=self._name_of(source))
        self._use(source, "remove", self._name_of(source))

    def _wrote(self, path: Any, how: str, replaces: bool, source: str = "") -> None:
        if _is_library_loading() or not _callers():  # as Keras writes its settings, and deskpod its record
            return
        name = self._name_of(path)
        if how == "write" and os.path.isdir(name):  # `tempfile` opens its folder, with an opener that makes the file
            return
        if replaces and name:
            # Hydra notes the job's arguments and configuration, which are equal on hosts that were started alike.
            content = digest(repr(sys.argv[1:]).encode()) if f"{os.sep}.hydra{os.sep}" in name else ""
            # Only one host can rename one file.
            content = digest(os.fsencode(source)) if source else content
            self._recorder.write(FileWritten(name, self._recorder.stack(), content))
        self._use(path, how, source)

    def _looked(self, path: Any, found: os.stat_result | None) -> None:
        # Libraries look for files by the thousand, and only what they find of this run's making matters.
        if found is None:
            self._use(path, "look")
        elif found.st_ctime >= self._began and (name := self._name_of(path)) and _callers():
            self._use(name, "look")
            self._note_seen(name, found)

    def _note_seen(self, name: str, status: os.stat_result) -> None:
        if len(self._seen) < _MOST_PATHS:
            self._seen[name] = 0.0 if stat.S_ISDIR(status.st_mode) else status.st_ctime

    def _use(self, path: Any, how: Any, source: str = "") -> None:
        if not self._orders or not (callers := _callers()):
            return
        is_direct = frames.origin_of(callers[-1].f_code.co_filename) == "user"
        if how in ("look", "list", "glob") and not is_direct:
            return
        if how == "list" and _module_of(callers[0]) in ("glob", "shutil"):
            return
        if not (name := self._name_of(path)) or _is_library_loading():
            return
        stack, status, now = self._recorder.stack(), _status(name), time.time()
        is_old = status is not None and status.st_ctime < self._began
        if how in ("read", "look", "list", "glob"):
            if (name, how, stack) == self._last and now - self._last_time < 1:  # a poll
                return
            self._counts[stack, is_old] += 1
            if self._counts[stack, is_old] > (_MOST_OLD_PATHS if is_old else _MOST_PATHS):
                return
        self._last, self._last_time = (name, how, stack), now
        event = FileUsed(name, how, stack, heard_at=self._heard_at, background=in_background())
        event.is_careful, event.excuse = self._care(how, list(frames.walk(callers[0])))
        if how in ("list", "glob", "read"):
            event.excuse = self._after_polling(name, how, event.excuse)
        event.connected_at = self._connected_at
        if "mpi4py.MPI" in sys.modules:
            event.excuse = "mpi4py is loaded, and MPI's barriers are not seen"
        event.is_folder_known, event.source = os.path.dirname(name) in self._seen, source
        event.is_there = status is not None
        # A file that was changed later, and that this host has seen, may be a mark that this one is ready.
        marks = (changed for other, changed in self._seen.items() if other != name)
        if status and how == "read" and any(changed >= status.st_mtime for changed in marks):
            event.heard_at = now
        self._recorder.write(event)

    def _after_polling(self, name: str, how: str, excuse: str) -> str:
        """A loop that lists a folder may wait for the files that are used next, or for their marks."""
        pattern = os.path.join(name, "*") if how == "list" else name
        if excuse and how != "read":
            self._polled = pattern
        if excuse or os.path.dirname(pattern) != os.path.dirname(self._polled):
            return excuse
        is_awaited = how == "read" and fnmatch.fnmatchcase(name, self._polled)
        return POLLED if is_awaited else "it follows a loop that lists this folder, which may be a poll"

    def _care(self, how: str, callers: list[FrameType]) -> tuple[bool, str]:
        """Whether the code expects the other hosts' doings, and otherwise why it might."""
        users = [frame for frame in callers if frames.origin_of(frame.f_code.co_filename) == "user"]
        # Orbax has its own barriers and keys.
        if self._holds_lock or not users or any(_module_of(frame) == "orbax" for frame in callers):
            return True, ""
        inner = callers[: callers.index(users[0])]
        if any(frame.f_locals.get(flag) for frame in inner for flag in ("exist_ok", "missing_ok", "ignore_errors")):
            return True, ""
        if how in ("look", "list", "glob"):
            in_loop = any(map(handlers.is_in_while_loop, users[:2]))
            return in_loop and how == "look", "it is in a while loop, which may be a poll" if in_loop else ""
        libraries = [frame for frame in inner if _module_of(frame) not in sys.stdlib_module_names]
        asked = [*users[:2], *libraries[:2]] if how in ("make", "remove") else users[:2]
        catching = [frame for frame in asked if how in _EXPECTED and handlers.catches(frame, *_EXPECTED[how])]
        if catching == users[1:2] != [] and handlers.catches(catching[0], Exception):
            return False, "its caller catches every exception"
        is_poll = how == "read" and any(map(handlers.is_polling, users[:2]))
        return bool(catching), POLLED if is_poll else ""

    def flush_open_files(self) -> None:
        """The interpreter would do this as it shuts down, which it may never finish."""
        kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        opened = [each for each in gc.get_objects() if type(each) in kinds] if self._has_written else []
        for file in (sys.stdout, sys.stderr, *opened):
            with contextlib.suppress(Exception):
                file.flush()
