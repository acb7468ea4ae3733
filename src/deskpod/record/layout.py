"""Says which file of a record holds what, and writes files so that only their owner can read them.

Hosts, the launcher and sidecars all find their files through this.
"""

import contextlib
import os
import posix
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from deskpod.support import system

FORMAT_VERSION = 1
PART_BYTES = 8 << 20  # a host's events go on in a new file after this many
LATEST_PARTS = 2  # kept besides the first
SHARED = "shared"  # beside the hosts' own directories: what their links lead to
_LONGEST_ADDRESS = 100

_RESERVED = re.compile(r"run\.json(\.new)?|verdict\.json|host-\d+\.((\d+\.)?jsonl|log|reply)|lock")


def is_reserved(name: str) -> bool:
    """Whether a record writes to a file of this name in its folder."""
    return _RESERVED.fullmatch(name) is not None


def _file(name: str) -> Path:
    """Declares a file that has the same name in every such folder."""
    return cast(Path, property(lambda folder: folder.path / name))


def _files(pattern: str) -> Callable[..., Path]:
    """Declares a file for each host, program or the like, which fills the pattern in."""
    return cast(Callable[..., Path], property(lambda folder: lambda *parts: folder.path / pattern.format(*parts)))


@dataclass(frozen=True)
class RecordFolder:
    """The paths of one record's files. `docs/record.md` says what each holds."""

    path: Path

    manifest = _file("run.json")
    manifest_draft = _file("run.json.new")
    blobs = _file("blobs")
    programs = _file("programs")
    """Programs that are being compiled, and those on which a compiler failed."""

    def program(self, name: str) -> Path:
        return self.programs / f"{name}.mlir"

    lock = _file("lock")
    verdict = _file("verdict.json")
    directories = _file("directories")

    def written_by(self, host: int) -> Path:
        """What a host has written in a working directory of its own."""
        return self.directories / f"host-{host}"

    @property
    def restart(self) -> "RecordFolder":
        return RecordFolder(self.path / "restart")

    reply = _files("host-{}.reply")
    """What a function returned, or how a test went, until the caller has taken it."""

    def events(self, host: int, part: int = 0) -> Path:
        return self.path / (f"host-{host}.{part}.jsonl" if part else f"host-{host}.jsonl")

    def last_part(self, host: int) -> int:
        parts = (name.split(".")[1] for name in os.listdir(self.path) if name.startswith(f"host-{host}."))
        return max((int(part) for part in parts if part.isdecimal()), default=0)

    def make_parts(self) -> None:
        for part in (self.blobs, self.programs):
            part.mkdir(mode=0o700, parents=True, exist_ok=True)

    log = _files("host-{}.log")


@dataclass(frozen=True)
class ScratchFolder:
    """What the launcher and the hosts share during a run, and no one needs afterwards."""

    path: Path

    progress = _file("progress")
    """Memory that the hosts share while they run."""

    @property
    def record(self) -> RecordFolder:
        """Where a dry run's record grows, if it is to be kept in a folder of the user's."""
        return RecordFolder(self.path / "record")

    claim = _files("claim-{}")
    answer = _files("{}.json")
    compiled_text = _files("{}.hlo")
    question = _files("{}.question")
    failed_question = _files("{}.failed")
    reply = _files("{}.reply")
    """What the compiler asks a program's Python partitioners, and what a host that waits for it answers."""

    spool = _files("numbers-{}")
    spooled_arrays = _files("numbers-{}.{}")
    spool_owner = _files("numbers-{}.pid")
    spool_busy = _files("numbers-{}.busy")
    """It exists until the host has spooled its last launch, and for host 0 until the numbers are judged."""

    trail = _files("trail-{}-{}")
    """By host and process."""
    source = _files("{}.source")
    array = _files("{}.array")
    """The content of some data that must be equal on all hosts, by its digest."""

    fork_group = _files("fork_group-{}")
    executable = _files("{}.executable")
    rank_lock = _files("joined-{}")
    exit_turn = _files("exit-{}")
    flags_verdict = _files("{}.flags")
    idle_mark = _files("idle-{}")
    gathering = _files("{}.gathering")
    overtime = _file("overtime")
    overtime_over = _file("overtime-over")
    host_variables = _file("variables.json")
    """For each host, the variables in which it differs from host 0."""

    @property
    def short_link(self) -> Path:
        """A link to this folder, for whoever needs a short path."""
        return Path("/tmp", self.path.name)

    programs = _file("bin")
    """Those that stand in for a scheduler's."""

    pauses = _file("pauses")
    notice_given = _file("notice")
    """It exists once a drill has sent SIGTERM."""

    @contextlib.contextmanager
    def debugger_address(self) -> Iterator[str]:
        """Gives the address of the debugger's Unix socket. Its path must be short, which Linux's /proc can arrange."""
        folder = os.open(self.path, os.O_RDONLY)
        try:
            address = f"{self.path}/pdb"
            fits = len(os.fsencode(address)) <= _LONGEST_ADDRESS
            yield address if fits or not system.offers("proc") else f"/proc/self/fd/{folder}/pdb"
        finally:
            os.close(folder)

    temporary = _file("tmp")
    """A dry run's TMPDIR."""


def cache_folder() -> Path:
    """Where deskpod keeps what it could make again. It need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "deskpod"


def write_whole(path: Path, content: bytes) -> None:
    """No reader sees half of the file, and several writers do no harm."""
    draft = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}")
    # A host's job may have mocked `open` and `os.replace`.
    with os.fdopen(open_private(draft, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(content)
    posix.replace(draft, path)


def write_all(descriptor: int, content: bytes) -> None:
    """`os.write` may take only a part, as when a signal comes."""
    while content:
        content = content[os.write(descriptor, content) :]


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` whose new files only their owner can read."""
    return os.open(path, flags | os.O_CREAT, 0o600)
