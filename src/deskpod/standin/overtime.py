"""Lets a killed job go on for a while without a trace, as the unbroken run that its restart is compared with.

From the kill on, a thread that would change a file or begin a save is stopped for good, and what is written to open
files goes nowhere. So the restart finds what it would have found had all hosts been killed.
"""

import atexit
import contextlib
import fcntl
import os
import re
import stat
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from deskpod.record import frames
from deskpod.record.recorder import in_background
from deskpod.standin.host_spec import HostSpec
from deskpod.support.stdlib_patching import hear_until_shutdown
from deskpod.support.unnoticed import open_file, time

_MOST_LAUNCHES = 200
_OF_THE_RECORD = ("host-", "blobs/", "programs/")  # the job may keep its own files beside those
_WRITING = os.O_WRONLY | os.O_RDWR
# These write from native code, which no audit event tells of.
_NATIVE_WRITERS = (
    *("tensorstore", "jax.experimental.array_serialization", "safetensors", "h5py", "netCDF4", "pyarrow"),
    *("array_record", "torch.serialization", "tensorflow.python.lib.io", "tensorflow.python.checkpoint"),
)
_MAY_WRITE = re.compile(r"save|write|serialize|open$|create|delete|remove|rename|make_fid", re.IGNORECASE)
_CHANGES = frozenset(
    [
        *("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate", "shutil.rmtree"),
        *("os.chmod", "os.utime", "sqlite3.connect", "subprocess.Popen", "os.system", "os.fork", "os.exec"),
    ]
)


def _has_helpers() -> bool:
    """Another process of the job's would go on, and may write what this one hands it."""
    children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in _read(file).split()]
    commands = [_read(Path("/proc", pid.decode(), "cmdline")) for pid in children]
    has_parent = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None
    return has_parent or any(command and b"resource_tracker" not in command for command in commands)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # the thread or the process has just ended
        return b""


class Overtime:
    def __init__(self, spec: HostSpec) -> None:
        self._scratch, self._flag = spec.scratch, str(spec.scratch.overtime)
        folders = (os.path.join(folder, "") for folder in (spec.scratch_path, spec.cache) if folder)
        self._own = (*folders, *(os.path.join(spec.record, start) for start in _OF_THE_RECORD))
        self._is_on, self._launches = False, 0
        hear_until_shutdown(self._hear)

    def has_begun(self) -> bool:
        if not self._is_on and os.access(self._flag, os.F_OK):
            self._is_on = True
            atexit.register(self._stop)  # the last in, and so before the job's own handlers
            self._divert_open_files()
            getattr(threading, "setprofile_all_threads", threading.setprofile)(self._hear_call)  # from Python 3.12
            sys.setprofile(self._hear_call)
            self._stop_at_assignments()
            if self._has_mapped_files() or _has_helpers():
                self._stop()
        return self._is_on

    def before_launch(self) -> None:
        if self.has_begun():
            self._launches += 1
            # Orbax begins a save with a barrier, and may then write to an object store, unseen.
            modules = (str(frame.f_globals.get("__name__")) for frame in frames.walk(sys._getframe()))
            if self._launches > _MOST_LAUNCHES or any(name.startswith("orbax.") for name in modules):
                self._stop()

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        is_change = event in _CHANGES or (event == "open" and args[2] & _WRITING and not isinstance(args[0], int))
        if is_change and not self._is_own(args[0] if args else "") and self.has_begun():
            self._stop()

    def _hear_call(self, frame: FrameType, event: str, native: Any) -> None:
        if event == "call":
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        elif event == "c_call":
            module, name = getattr(native, "__module__", ""), getattr(native, "__name__", "")
        else:
            return
        if isinstance(module, str) and module.startswith(_NATIVE_WRITERS) and _MAY_WRITE.search(name):
            self._stop()

    def _stop_at_assignments(self) -> None:
        """`store[...] = x` is no call that a profiler hears of."""
        for name in ("TensorStore", "KvStore"):
            if kind := getattr(sys.modules.get("tensorstore"), name, None):
                with contextlib.suppress(TypeError):
                    kind.__setitem__ = kind.__delitem__ = lambda *_: self._stop()

    def _is_own(self, path: object) -> bool:
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        return f"{name}/".startswith(self._own) or name == os.devnull or "__pycache__" in name

    def _divert_open_files(self) -> None:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                is_written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & _WRITING
                status = os.fstat(descriptor)
                is_file = stat.S_ISREG(status.st_mode) and status.st_nlink and not self._may_stay(descriptor)
                if descriptor in (1, 2) or (is_written and is_file):
                    os.dup2(nowhere, descriptor)

    def _may_stay(self, descriptor: int) -> bool:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        return self._is_own(path) or path.startswith("/dev/shm/")

    def _has_mapped_files(self) -> bool:
        """Nothing can keep the job from writing to those."""
        with open_file("/proc/self/maps", encoding="utf-8", errors="replace") as lines:
            paths = [line.split(maxsplit=5)[-1].rstrip("\n") for line in lines if " rw-s " in line]
        return any(os.path.isfile(path) and not path.startswith("/dev/") and not self._is_own(path) for path in paths)

    def _stop(self) -> NoReturn:
        if not in_background():
            self._scratch.overtime_over.touch()
        while True:
            time.sleep(3600)
