"""Reads logs into streams, in memory that does not grow with their length.

Python sees only the lines that `finder` finds, and those that follow them from the same host.

`explanation` calls `scan`.
"""

import itertools
import operator
import os
import re
import sys
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import IO

from deskpod.logs import cloud_logging, decoding, line_shapes, pastes
from deskpod.logs.finder import finder
from deskpod.logs.first_cause import in_a_line
from deskpod.logs.host_summary import Stream
from deskpod.logs.job_logs import Logs
from deskpod.logs.line_shapes import Label
from deskpod.logs.matches import Source
from deskpod.logs.runs import Runs
from deskpod.record.layout import RecordFolder
from deskpod.support.errors import DeskpodError

_MOST_SHAPES = 100_000
_BAR_END = re.compile(rb"\| *[\d.]+\w?/[\d.]+\w? \[[^\]]*\]$")
_MOST_FOUND = 200
_MOST_STREAMS = 20_000
_NO_LOGS = (
    ".py",
    ".sh",
    ".sbatch",
    ".gin",
    ".toml",
    ".cfg",
    ".ini",
    ".patch",
    ".diff",
)  # a job keeps those beside them


def _chunks(file: IO[bytes], flaws: list[str]) -> Iterator[bytes]:
    blocks = decoding.utf8_blocks(file, flaws)
    head = next(blocks, b"")
    blocks = itertools.chain([head], blocks)
    if decoding.NOTEBOOK.match(head):
        return decoding.notebook_chunks(blocks, flaws)
    return cloud_logging.chunks_of_entries(head, blocks, flaws) or decoding.line_chunks(blocks)


def _tell(streams: list[Source]) -> str:
    return in_a_line(Logs(streams))


class _Scanner:
    def __init__(self, files: int) -> None:
        self.logs, self._may_be_pasted, self._has_many_files = Logs(), files <= pastes.MOST_FILES, files > 1
        self._position = 0
        self._finder = finder()
        self._dull: set[int] = set()  # hashes, without their numbers, of lines that were found in vain

    def read(self, file: IO[bytes], name: str, label: Label | None) -> None:
        """Reads one file into streams. Raises NotALog."""
        flaws: list[str] = []
        streams = _Streams(self.logs, name, label)
        pattern, is_numbered = line_shapes.line_pattern(False), False
        for chunk in self._mended(_chunks(file, flaws)):
            if not is_numbered and (is_numbered := line_shapes.is_numbered(chunk)):
                pattern = line_shapes.line_pattern(True)
            self._read_chunk(pattern.findall(chunk), streams)
        for stream in streams.all():
            stream.finish()
        streams.runs.settle()
        untold = streams.runs.count - 1 - len(streams.runs.earlier)
        earlier = [*([f"{untold} more before these"] if untold else []), *streams.runs.earlier]
        self.logs.earlier_runs += [
            f"{os.path.basename(name)}, {line}" if self._has_many_files else line for line in earlier
        ]
        self.logs.at_work |= {name} if streams.runs.has_worked else set()
        self.logs.started_again |= {name} if streams.runs.has_started_again else set()
        self.logs.files += 1
        self.logs.unread += [f"the end of {name}: {flaw}" for flaw in flaws]

    def _mended(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Counts the lines too, as they are in the file."""
        head, size = [], 0
        for chunk in chunks:
            self.logs.lines += chunk.count(b"\n") + 1
            head.append(chunk)
            if (size := size + len(chunk)) > pastes.LARGEST or not self._may_be_pasted:
                yield from head
                head.clear()
        if head:
            yield pastes.restore(b"\n".join(head))

    def _found_lines(self, chunk: bytes) -> Container[int]:
        """Where many lines match, it is quicker to take them all."""
        found: set[int] = set()
        line = offset = 0
        for match in self._finder.finditer(chunk):
            if len(found) > _MOST_FOUND:
                return range(chunk.count(b"\n") + 1)
            first = line = line + chunk.count(b"\n", offset, match.start())
            offset = match.start()
            found.update(range(first, first + chunk.count(b"\n", offset, match.end()) + 1))
        return found

    def _read_chunk(self, lines: list[tuple[bytes, bytes, bytes]], streams: "_Streams") -> None:
        chunk = b"\n".join(map(operator.itemgetter(2), lines))
        found, may_open = self._found_lines(chunk), streams.runs.wants(chunk)
        start, stream = self._position, streams.latest
        self._position += len(lines)
        last = {prefix: text for continued, prefix, text in lines if text and (prefix or not continued)}
        is_watched = stream.wants_every_line or any(streams[prefix].wants_every_line for prefix in last)
        if not (found or may_open or is_watched):
            streams.runs.note_end_of(chunk)
            for prefix, text in last.items():
                streams[prefix].last_line, streams[prefix].last_position = text, start
            return
        if len(self._dull) > _MOST_SHAPES:
            self._dull.clear()
        for index, (continued, prefix, text) in enumerate(lines):
            if prefix or not continued:
                stream = streams[prefix]
            if text and not (text.endswith(b"]") and _BAR_END.search(text, len(text) - 200)):
                stream.line_before, stream.last_line, stream.last_position = stream.last_line, text, start + index
            if may_open:
                streams.runs.read(stream, text, start + index)
            shape = hash(text.translate(None, b"0123456789")) if index in found else None
            may_matter = shape is not None and shape not in self._dull
            may_matter = may_matter and (isinstance(found, set) or bool(self._finder.search(text)))
            if may_matter or stream.wants_every_line:
                line = text[: decoding.LONGEST_LINE].decode(errors="replace")
                if not stream.read(line, start + index, may_matter) and may_matter and shape is not None:
                    self._dull.add(shape)
                may_open = may_open or streams.runs.is_starting
        streams.latest = stream
        streams.runs.note_end_of(chunk)


class _Streams(dict[bytes, Stream]):
    """The streams of one file, by the prefix of their lines."""

    def __init__(self, logs: Logs, file: str, label: Label | None) -> None:
        self._logs, self._file = logs, file
        self.runs = Runs(self.all, _tell)
        self._by_name = {"": Stream(file, "", label, self.runs.hear)}
        self.latest = self._by_name[""]
        logs.streams.append(self.latest)

    def all(self) -> list[Stream]:
        return list(self._by_name.values())

    def __missing__(self, prefix: bytes) -> Stream:
        name = line_shapes.stream_name(prefix)
        if name not in self._by_name:
            if len(self._by_name) > _MOST_STREAMS:  # these are no hosts
                return self._by_name[""]
            self._by_name[""].label = None  # the rest is the launcher's
            self._by_name[name] = Stream(self._file, name, line_shapes.label_of_prefix(name), self.runs.hear)
            self._logs.streams.append(self._by_name[name])
        self[prefix] = self._by_name[name]
        return self[prefix]


def _files_in(path: Path) -> Iterator[Path]:
    if RecordFolder(path).manifest.exists():
        yield from sorted(path.glob("host-*.log"))
        return
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = [name for name in sorted(files) if name[0] != "." and not name.endswith(_NO_LOGS)]
        yield from (Path(folder, name) for name in names if os.path.isfile(Path(folder, name)))


def scan(paths: Sequence[str]) -> Logs:
    """`-` is standard input."""
    files: dict[str, str] = {}  # each with the part of its path that may name a host
    for given in paths:
        if given != "-" and not os.path.exists(given):
            raise DeskpodError(f"no such file or folder: {given}")
        if os.path.isdir(given):
            base = Path(given).parent if len(paths) > 1 else given
            files |= {str(file): str(file.relative_to(base)) for file in _files_in(Path(given))}
        else:
            files[given] = os.path.join(*Path(given).parts[-2 if len(paths) > 1 else -1 :])
    scanner, refused = _Scanner(len(files)), []
    for name, label in zip(files, line_shapes.labels_of_files(list(files.values())), strict=True):
        try:
            if name == "-":
                scanner.read(sys.stdin.buffer, "standard input", None)
            else:
                with open(name, "rb") as file:
                    scanner.read(file, name, label)
        except (decoding.NotALog, OSError) as why:
            refused.append(f"{'standard input' if name == '-' else name}: {getattr(why, 'strerror', None) or why}")
    if not scanner.logs.files:
        raise DeskpodError(f"cannot read {refused[0]}" if refused else f"there are no files in {', '.join(paths)}")
    scanner.logs.unread += refused
    scanner.logs.number_hosts()
    return scanner.logs
