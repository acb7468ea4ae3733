"""Compiles programs for the CPU: fits them to its compiler, and compiles each only once.

The CPU's compiler would refuse some of what a pod's accepts. So this drops accelerator options, interprets Pallas
kernels, and keeps JAX's persistent cache out of the run.

The host that needs a program first compiles it, unless an earlier run has. The others wait for that one through a file
lock, and load its result. Programs are shared only if they are equal, so no difference between hosts is hidden.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from deskpod.jaxapi.compilation import Compilation
from deskpod.jaxapi.intercept import compiles, kernels
from deskpod.jaxapi.intercept.compiles import Shareable, around_shareable_compiles
from deskpod.jaxapi.tracebacks import Calls
from deskpod.record import cache_files
from deskpod.record.digests import digest
from deskpod.record.events import NO_STACK, CompileSaved, KernelRaced
from deskpod.record.layout import ScratchFolder, open_private, write_whole
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import HostSpec
from deskpod.standin.xla_flags import is_for_accelerator
from deskpod.support import system
from deskpod.support.import_isolation import after_import
from deskpod.support.supported_jax import OLDEST_FOR_RACES, is_reached
from deskpod.support.unnoticed import open_file, time

_LARGEST = 64 << 20
_BYTES_BETWEEN_TRIMS = 8 << 20

_MOST_BYTES_OFFERED = 64 << 20  # by each host; beyond this its oldest go, and a late host compiles them itself
_LEAST_BYTES = 1 << 14  # what even a small one takes of the disk
_SECONDS_SAVED = struct.Struct("d")  # heads a packed program

_LINES_OF_A_RACE = 4


def mend_compiles(recorder: Recorder) -> None:
    @contextlib.contextmanager
    def mended(compilation: Compilation) -> Iterator[None]:
        if compilation.executable is None:
            if dropped := compilation.drop_options(is_for_accelerator):
                recorder.intervened(f"compiler options not applied: {' '.join(dropped)}")
            if compiles.NAMES_MUST_AGREE and compilation.spans_hosts:
                compilation.module = compilation.text.anonymous_module()
                recorder.intervened("programs that span hosts are compiled without their names and locations")
        yield

    compiles.around_compiles(mended)
    compiles.bypass_persistent_cache(lambda: recorder.intervened("the persistent compile cache is not used"))


def mend_kernels(recorder: Recorder, as_zeros: bool) -> None:
    def raced(access: Any, calls: Calls, lines: list[tuple[str, int]]) -> None:
        others = [recorder.extend(NO_STACK, *line) for line in lines[:_LINES_OF_A_RACE]]
        recorder.write(KernelRaced(access, recorder.stack_of(calls), others))

    @functools.cache
    def hears_races() -> bool:
        if not is_reached(OLDEST_FOR_RACES):
            recorder.not_checked(f"races in Pallas kernels, which needs JAX {OLDEST_FOR_RACES}")
            return False
        recorder.intervened("Pallas's interpreter looks for races")
        return kernels.observe_races(raced)

    def lower_on_cpu(module: ModuleType) -> None:
        kernels.lower_on_cpu(module, as_zeros, "Pallas cannot interpret this kernel", hears_races)
        if not as_zeros:
            recorder.intervened("Pallas kernels run interpreted")

    after_import(kernels.MODULE, lower_on_cpu)


@functools.cache
def _processor() -> str:
    """The code is made for this processor's instructions and cores, and a home folder may be shared."""
    facts = [os.uname().machine, os.uname().version, str(os.cpu_count())]
    if system.offers("proc"):
        with open_file("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            first = itertools.takewhile(str.strip, lines)
            facts += [line for line in first if line.startswith(("model name", "flags", "Features", "CPU part"))]
        facts.append(str(len(os.sched_getaffinity(0))))
    return repr(facts)


class CpuCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_until_trim = 0

    def _file(self, key: str) -> Path:
        return self._folder / digest(f"{key} {_processor()}".encode())

    def load(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return cache_files.read(self._file(key))
        return None

    def store(self, key: str, content: bytes) -> None:
        if len(content) > _LARGEST:
            return
        cache_files.write(self._file(key), content)
        self._bytes_until_trim -= max(len(content), cache_files.LEAST_BYTES)
        if self._bytes_until_trim < 0:
            self._bytes_until_trim = _BYTES_BETWEEN_TRIMS
            cache_files.trim(self._folder)


class _SharedExecutables:
    def __init__(self, scratch: ScratchFolder, recorder: Recorder, cache: CpuCache | None) -> None:
        self._scratch, self._cache = scratch, cache
        self._recorder = recorder
        self._offered: deque[tuple[Path, int]] = deque()
        self._bytes = 0

    def obtain(self, program: Shareable) -> Any:
        if not self._recorder.active:
            return program.compile()
        file = self._scratch.executable(program.key)
        with contextlib.ExitStack() as held:
            try:
                is_first = self._claim(file, held)
            except OSError:
                is_first = False
            if is_first:
                return self._obtain_for_all(program, file)
        with contextlib.suppress(Exception):
            executable = self._load(program, file.read_bytes())
            self._recorder.intervened("each program is compiled on one host, and loaded on the others")
            return executable
        return program.compile()  # and so fail as the first host did

    def _obtain_for_all(self, program: Shareable, file: Path) -> Any:
        cache, key = self._cache, None
        with contextlib.suppress(Exception):
            if cache and (key := program.lasting_key()) and (kept := cache.load(key)):
                executable = self._load(program, kept)
                self._offer(file, kept)
                return executable
        began = time.perf_counter()
        executable = program.compile()
        seconds = time.perf_counter() - began
        with contextlib.suppress(Exception):  # not every executable can be packed
            packed = program.pack(executable)
            self._offer(file, _SECONDS_SAVED.pack(0) + packed)
            if cache and key:
                cache.store(key, _SECONDS_SAVED.pack(seconds) + packed)
        return executable

    def _load(self, program: Shareable, content: bytes) -> Any:
        executable = program.load(content[_SECONDS_SAVED.size :])
        if seconds := _SECONDS_SAVED.unpack_from(content)[0]:
            self._recorder.write(CompileSaved(seconds))
            self._recorder.intervened("programs that an earlier run compiled for the CPU are loaded from the cache")
        return executable

    def _claim(self, file: Path, held: contextlib.ExitStack) -> bool:
        """Whether this host is the first. If not, it returns once that host has compiled, failed or died."""
        lock = open_private(file.with_suffix(".lock"), os.O_RDWR)
        held.callback(os.close, lock)
        held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a child forked meanwhile would keep it
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_first = not os.fstat(lock).st_size
        os.ftruncate(lock, 1)
        return is_first

    def _offer(self, file: Path, packed: bytes) -> None:
        write_whole(file, packed)
        self._offered.append((file, size := len(packed) + _LEAST_BYTES))
        self._bytes += size
        while self._bytes > _MOST_BYTES_OFFERED and len(self._offered) > 1:
            oldest, size = self._offered.popleft()
            self._bytes -= size
            oldest.unlink()
            oldest.with_suffix(".lock").unlink()


def share_compiles(spec: HostSpec, recorder: Recorder) -> None:
    cache = CpuCache(Path(spec.cache)) if spec.cache else None
    around_shareable_compiles(_SharedExecutables(spec.scratch, recorder, cache).obtain)
