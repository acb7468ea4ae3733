"""Turns a file into chunks of whole UTF-8 lines, for `scanner`.

Of a notebook it gives the outputs. Logs may be gigabytes long, so nothing here holds more than a chunk.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from deskpod.support import user_files

CHUNK = 1 << 18
LONGEST_LINE = 1 << 14
CONTINUED = b"\x01"  # begins what followed a carriage return: a line of the same host's

_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\([A-Z0-9])")
_CONTROLS = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]")

NOTEBOOK = re.compile(rb'\s*\{.{0,4000}?"(?:cells"\s*:\s*\[\s*[{\]]|nbformat"\s*:)', re.DOTALL)
_LARGEST_VALUE = 64 << 20


class NotALog(Exception):
    """Says what the file is instead."""


def _blocks(file: IO[bytes], flaws: list[str]) -> Iterator[bytes]:
    pending = b""
    try:
        source = user_files.uncompressed(file)
        # `read` would drop what comes before a damaged part.
        while block := source.read1(CHUNK):  # type: ignore[attr-defined]
            pending += block
            if len(pending) >= CHUNK:
                yield pending
                pending = b""
    except Exception as error:  # each decompressor has its own
        flaws.append(f"it is cut off or damaged ({error})")
    yield pending


def utf8_blocks(file: IO[bytes], flaws: list[str]) -> Iterator[bytes]:
    """Gives a file's content as UTF-8, or raises NotALog. `flaws` gets what could not be read."""
    # NFS leaves runs of zeros in logs.
    texts = filter(None, (text.replace("\0", "") for text in user_files.decode_blocks(_blocks(file, flaws))))
    head = next(texts, "")
    if not head.strip() and len(head) < CHUNK // 2:
        raise NotALog(flaws.pop() if flaws else "it is empty")
    sample = head[: 1 << 16]
    if len(_CONTROLS.findall(sample)) > 0.1 * len(sample):
        raise NotALog("it is not text")
    return (text.encode() for text in itertools.chain([head], texts))


def clean(lines: bytes) -> bytes:
    lines = _ESCAPES.sub(b"", lines) if b"\x1b" in lines else lines
    return re.sub(rb"\r+\n", b"\n", lines).replace(b"\r", b"\n" + CONTINUED) if b"\r" in lines else lines


def line_chunks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Cuts blocks at line ends, which are left out. Of a line longer than a chunk, only the start is kept."""
    rest, is_cut = b"", False
    for block in blocks:
        if is_cut:
            end = re.search(rb"[\r\n]", block)
            block, is_cut = (block[end.start() :], False) if end else (b"", True)
        rest += block
        cut = rest.rfind(b"\n")
        if cut < len(rest) - CHUNK:  # progress bars may go on for megabytes with no new line
            cut = rest.rfind(b"\r", 0, -1)
        if cut >= 0:
            yield clean(rest[:cut].rstrip(b"\r"))
            rest = rest[cut + (rest[cut] == ord("\n")) :]
        if len(rest) > CHUNK:
            rest, is_cut = rest[:LONGEST_LINE], True
    if rest:
        yield clean(rest)


def notebook_chunks(blocks: Iterator[bytes], flaws: list[str]) -> Iterator[bytes]:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > _LARGEST_VALUE:
            flaws.append("it is a notebook too large to read: save the failing cell's output as text")
            return
    try:
        outputs = [output for cell in json.loads(content)["cells"] for output in cell.get("outputs", ())]
        texts = ["\n".join(output.get("traceback", ())) or "".join(output.get("text", ())) for output in outputs]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        flaws.append("it is a damaged notebook")
        return
    yield from (clean(text.encode(errors="replace")) for text in texts)
