"""Turns the entries of Cloud Logging, or of a container runtime, into the lines that `kubectl logs --prefix` gives.

`gcloud logging read` writes YAML unless it is told `--format json`, and the newest entry first. `scanner` calls this.
"""

import codecs
import contextlib
import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec

from deskpod.logs.decoding import CONTINUED, clean, line_chunks
from deskpod.logs.line_shapes import label_of_pod

_JSON = re.compile(rb'\s*(\[\s*)?\{.{0,4000}?"(?:textPayload|jsonPayload|insertId)"\s*:', re.DOTALL)
_DOCKERS_ARRAY = re.compile(rb'\s*(\[\s*)\{\s*"log"\s*:')
_JSON_LINE = re.compile(rb'\s*\{.{0,4000}?"(?:log|message|msg)"\s*:.*\}\r?(?:\n|$)')  # of Docker, or of a logger
_YAML = re.compile(rb"(?:.*\n){0,5}?---\r?\n(?:\w+:.*\n(?:[ -].*\n)*)*?insertId: ")
_BETWEEN = re.compile(r"[\s,\[\]]*")
_LARGEST_ENTRY = 8 << 20
_COMPLETION_INDEX = "k8s-pod/batch_kubernetes_io/job-completion-index"
_JOB_INDEX = "k8s-pod/jobset_sigs_k8s_io/job-index"


def chunks_of_entries(head: bytes, blocks: Iterator[bytes], flaws: list[str]) -> Iterator[bytes] | None:
    """None if the file, which begins with `head`, holds no such entries."""
    if _YAML.match(head):
        return _oldest_first(_entries_of_yaml(blocks, flaws), is_gclouds=True)
    if not (entry := _JSON.match(head) or _DOCKERS_ARRAY.match(head)):
        return _oldest_first(_entries_by_line(blocks)) if _JSON_LINE.match(head) else None
    is_one_a_line = not entry[1] and head.lstrip().splitlines()[0].rstrip().endswith(b"}")
    return _oldest_first(_entries_by_line(blocks) if is_one_a_line else _entries_of_array(blocks, flaws))


def _entries_by_line(blocks: Iterator[bytes]) -> Iterator[list[Any]]:
    def decode(line: bytes) -> Any:
        try:
            entry = msgspec.json.decode(line.removeprefix(CONTINUED))
        except ValueError:
            entry = None
        if _text(entry) or _field(entry, "insertId") or _field(entry, "stream"):
            return entry
        return {"log": _with_traceback(entry) or line.decode(errors="replace")}

    return (list(map(decode, filter(None, chunk.split(b"\n")))) for chunk in line_chunks(blocks))


def _with_traceback(entry: Any) -> str:
    """A logger's line of JSON is read as it is, unless a field holds a traceback."""
    texts = [value for value in entry.values() if isinstance(value, str)] if isinstance(entry, dict) else []
    traceback = next((text for text in texts if "Traceback (most recent" in text), None)
    if traceback is None:
        return ""
    level = next((text.upper() for text in texts if text.upper() in ("INFO", "WARNING", "ERROR")), "")
    message = entry.get("message") or entry.get("msg")
    return f"{level} {message if message != traceback else ''}\n{traceback}".lstrip()


def _entries_of_array(blocks: Iterator[bytes], flaws: list[str]) -> Iterator[list[Any]]:
    decode, rest = json.JSONDecoder(strict=False).raw_decode, ""
    for text in codecs.iterdecode(blocks, "utf-8", errors="replace"):
        rest, entries, position = rest + text, [], 0
        with contextlib.suppress(ValueError, RecursionError):
            while gap := _BETWEEN.match(rest, position):
                entry, position = decode(rest, gap.end())
                entries.append(entry)
        rest = rest[position:]
        yield entries
        if len(rest) > _LARGEST_ENTRY:
            break
    if not _BETWEEN.fullmatch(rest):
        flaws.append("its JSON is cut off or damaged")


def _entries_of_yaml(blocks: Iterator[bytes], flaws: list[str]) -> Iterator[list[Any]]:
    import yaml  # which is slow to load

    def entries(documents: list[bytes]) -> Iterator[Any]:
        for document in documents:
            try:
                yield yaml.load(document, yaml.CBaseLoader)  # it builds nothing but texts, lists and tables
            except (yaml.YAMLError, RecursionError):
                flaws[:] = ["its YAML is cut off or damaged"]

    rest = b""
    for block in blocks:
        *whole, rest = re.split(rb"\n(?=---\r?\n)", rest + block)
        yield list(entries(whole))
        if len(rest) > _LARGEST_ENTRY:
            flaws.append("its YAML has an entry too large to read")
            return
    yield list(entries([rest]))


def _field(entry: Any, *path: str) -> Any:
    for name in path:
        entry = entry.get(name) if isinstance(entry, dict) else None
    return entry


def _time(entry: Any) -> str:
    return str(_field(entry, "timestamp") or _field(entry, "time") or "")


def _text(entry: Any) -> str:
    if text := _field(entry, "textPayload") or _field(entry, "log"):
        return str(text)
    payload, audit = _field(entry, "jsonPayload"), _field(entry, "protoPayload")
    texts = [_field(payload, name) for name in ("message", "msg", "MESSAGE", "exc_info", "stack_trace")]
    texts += [_field(audit, "methodName"), _field(audit, "status", "message")]
    return "\n".join(str(text) for text in texts if text)


def _source(entry: Any) -> str:
    """A name that ends with the numbers of the entry's slice and host, where the entry gives them."""
    resource, labels = _field(entry, "resource", "labels"), _field(entry, "labels")
    if pod := _field(resource, "pod_name"):
        index, job = str(_field(labels, _COMPLETION_INDEX)), str(_field(labels, _JOB_INDEX) or 0)
        # Kubernetes cuts a long name short, and a job's own name may end with a number.
        if index.isdecimal() and job.isdecimal() and label_of_pod(str(pod)) != (int(job), int(index)):
            pod = f"{pod}-{job}-{index}"
        return f"{pod}/{_field(resource, 'container_name') or '-'}"
    if (worker := _field(resource, "worker_id")) is not None:
        return f"{_field(resource, 'node_id') or 'worker'}-{worker}/-"
    if task := re.fullmatch(r"workerpool([01])-(\d+)", str(_field(resource, "task_name"))):
        return f"worker-{int(task[1]) + int(task[2])}/-"  # Vertex AI's first pool has the chief alone
    machine = _field(labels, "compute.googleapis.com/resource_name") or _field(resource, "instance_id")
    name = _field(resource, "task_name") or machine
    return f"{name}/-" if name else ""


def _as_lines(entry: Any) -> str:
    source, time = _source(entry), _time(entry)
    prefix = (f"[pod/{source}] " if source else "") + (f"{time} " if time else "")
    return prefix + _text(entry).removesuffix("\n").replace("\n", f"\n{prefix}")


def _oldest_first(batches: Iterator[list[Any]], is_gclouds: bool = False) -> Iterator[bytes]:
    """Entries that come newest first wait on the disk, to be read backwards."""

    def chunk(entries: list[Any]) -> bytes:
        return clean("\n".join(map(_as_lines, entries)).encode(errors="replace"))

    batches = filter(None, batches)
    first = next(batches, []) + next(batches, [])  # one entry shows no order
    times = [time for time in map(_time, first) if time]
    falls = sum((later < earlier) - (later > earlier) for earlier, later in itertools.pairwise(times))
    if falls < 0 or not (falls or (times and is_gclouds)):
        yield from map(chunk, itertools.chain([first], batches))
        return
    with tempfile.TemporaryFile() as spool:
        ends = [0, *(spool.write(chunk(batch[::-1])) and spool.tell() for batch in itertools.chain([first], batches))]
        for start, end in reversed(list(itertools.pairwise(itertools.accumulate(ends, max)))):
            spool.seek(start)
            yield spool.read(end - start)
