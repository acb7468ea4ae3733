"""Knows what log lines begin with: time stamps, headers, and the prefixes by which a launcher names their host.

Those are the prefixes of Slurm, Open MPI, Kubernetes and Ray. A file's name may tell its host too. It also knows the
lines that show progress.
"""

import calendar
import re
import time
from collections.abc import Sequence
from pathlib import PurePath

from deskpod.messages.table import EXCEPTION

# What a collector puts before every line: Kubernetes and CI, a clock, the journal, Kaggle, and Logs Explorer.
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d| [A-Z]{3})?"
STAMP = re.compile(
    rf"(?:{_ISO}|\[{_ISO}\]|[A-Z][a-z]{{2}} [ \d]\d [\d:]{{8}} \S+ \S+\[\d+\]:|\d+\.\ds[ \t]\d+"
    rf"|[A-Z]{{4,8}} {_ISO} \[resource\.labels\.\w+: [^\]]*\])(?:[ \t]|$)"
)
CLOCK = re.compile(
    r"(?:(?:[A-Z]{4,8}[ :]+)?\[?(?:\d{4}-)?(\d\d)-(\d\d)[ T]|[IWEF](\d\d)(\d\d) )(\d\d):(\d\d):(\d\d)([.,]\d+)?"
)
_COUNT = r"""(?:\b(?:step|epoch|iter(?:ation)?|batch)s?\b[ :=#\[]*|\b(?:global_)?step["']: ?)"""
_LOSS = r"""(?:\b|_)loss["']?[ :=]+\d"""
PROGRESS = re.compile(rf"(?i){_COUNT}\d+\D+\d|{_LOSS}")
_COUNTS = re.compile(rf"(?i){_COUNT}(\d+)")
_IS_NO_WORK = re.compile(r"(?i)\bsav(?:e|ing)|checkpoint|\bwait")
THE_END = re.compile(
    r"(?i)(?:^|[\]:\d=*-] )(?:(?:all |job )?done|finished|completed?(?= succ)|success\w*)(?: successfully)?[.!]?$"
    r"|(?:^|[\]:\d=*-] )(?:training|job|run|script|experiment|all(?: \w+){1,2}) (?:is |has )?"
    r"(?:complete|finished|succeeded|passed)|^finished(?::| at) |\b(?:done|finished) training[.!]?$|\bexit=0$"
    r"|\bexit(?:ed|ing)?(?: with)?(?: exit)?[ _](?:code|status)[ :=]+0$|^State: COMPLETED"
    r"|^(?-i:OK)$|(?:^|= )\d+ passed\b.* in [\d.]+s"
    r'|"key": "run_stop".*"status": "success"'  # MLPerf
)
NATIVE_LINE = re.compile(r"(?:[IWEF]\d{4} [\d:. ]+|(?:[-\d]+ [\d:.]+: )?[IWEF] )\S+\.(?:cc|h|cpp):\d+\]")
_EPOCH = re.compile(r"[IWEF]0000 00:00:(\d{9,10})(\.\d+)")
_HEADER = re.compile(
    r"[IWEF]\d{4} \d|\[?\d{4}-\d\d-\d\d[ T]\d|\s*Traceback \(most|\s+File \"|```|\x01|\s*$"
    r"|\[?(?:DEBUG|INFO|WARNING|ERROR)(?:[:\]]| +[-\d\[])"
)
_LIKELY_START = re.compile(
    r"\s\s|\t|(?i:step|epoch) \d|srun: |slurmstepd: |\*\*\* |#+ ?\w|[-=_]{3}|PC: @|Fatal Python|/job:|RPC: "
    r"|Killed$|Aborted|Segmentation fault|Bus error|terminate called|FAILED |During handling|The above exception|[│╭╰]"
    r"|File \S|E   |\S+:\d+:\d+ \[\d+\] |\S+\.py:\d+: |(?i:done|finished)\b"
)

_LAUNCHERS = (
    rb"\[[^\]\s]{1,80},\d+\](?:\[[^\]\s]*\])?<std(?:out|err)>: ?"  # mpirun --tag-output
    rb"|\[pod/[^\]\s]+\] ?"  # kubectl logs --prefix
    rb"|\([^()\n]{0,80}(?:\([^()\n]*\))? ?pid=\d+[^()\n]{0,60}\) ?"  # Ray, SkyPilot
    rb"|\[(?:rank|host|worker|process)[ =_-]?\d+\]:? ?"
    rb"|[a-z][\w.-]{0,60}[-_]\d+ +\|(?: |$)"  # Docker Compose
)
_NUMBERED = rb" *\d{1,5}:(?: |$)|\[\d{1,5}\] "  # srun -l, MPICH and deskpod; ordinary text has these too
_NUMBERED_LINE = re.compile(rb"^\x01?(?:> ?)*(?:%s)" % _NUMBERED, re.MULTILINE)
_ANY_PREFIX = re.compile(_LAUNCHERS + b"|" + _NUMBERED)
_NAMED_IN_PATH = re.compile(r"(?:rank|host|worker|task|proc(?:ess)?|(?<![a-z])(?:node|w))[-_.]?(\d+)", re.IGNORECASE)
_SLICE_IN_PATH = re.compile(r"slice[-_.]?(\d+)", re.IGNORECASE)
_FEWEST_IN_A_COUNT = 20
_POD = re.compile(r"(?:-(\d{1,3}))?-(\d{1,4})(?:-[a-z0-9]{5})?$")

Label = tuple[int, int]  # a slice, and a host within it
ANNOUNCEMENT = re.compile(
    r"\b(?:[Pp]rocess|[Hh]ost|[Rr]ank)(?:[ _](?:index|id))?[ :=]+(\d+)(?: of |, process[ _]count[ :=]+| ?/ ?)(\d+)\b"
)


def begins_a_record(line: str, surely: bool = False) -> bool:
    """Whether a line starts something new. With `surely`, a look that the middle of a line may have is not enough."""
    if _HEADER.match(line) or prefix_of(line.encode()) or STAMP.match(line):
        return True
    return not surely and bool(_LIKELY_START.match(line) or EXCEPTION.match(line))


def shows_the_end(text: str) -> bool:
    """Whether the job says that it has finished. Native libraries say "done" of their own affairs."""
    return bool(THE_END.search(text.rstrip(" =*-"))) and not NATIVE_LINE.match(text)


def position_in_work(text: str) -> object:
    """It stays the same over lines that speak of one step, as those of a last save do."""
    return _COUNTS.findall(text) if _IS_NO_WORK.search(text) else object()


def seconds(text: str) -> float | None:
    """Reads a line's time stamp as seconds within one year, since glog leaves the year out."""
    if epoch := _EPOCH.match(text):
        return calendar.timegm((2000, *time.gmtime(int(epoch[1]))[1:6])) + float(epoch[2])
    if not (clock := CLOCK.match(text)) or not 1 <= (month := int(clock[1] or clock[3])) <= 12:
        return None
    whole = calendar.timegm((2000, month, int(clock[2] or clock[4]), *map(int, clock.group(5, 6, 7))))
    return whole + float((clock[8] or "0").replace(",", "."))


def line_pattern(numbered: bool) -> re.Pattern[bytes]:
    """Splits each line of a chunk into a launcher's prefix and the rest. A thread may quote either."""
    prefixes = _LAUNCHERS + b"|" + _NUMBERED if numbered else _LAUNCHERS
    return re.compile(rb"^(\x01?)(?:> ?)*(%s)?(.*)" % prefixes, re.MULTILINE)


def prefix_of(line: bytes) -> bytes:
    return prefix[0] if (prefix := _ANY_PREFIX.match(line)) else b""


def is_numbered(chunk: bytes) -> bool:
    sample = chunk[: 1 << 15]
    numbers = [int(re.sub(rb"\D", b"", prefix)) for prefix in _NUMBERED_LINE.findall(sample)]
    count = len(numbers)
    if count >= _FEWEST_IN_A_COUNT and numbers == sorted(set(numbers)):
        return False  # they count steps: hosts never take turns so well
    return count >= 2 and count > (sample.count(b"\n") - sample.count(b"\x01") - sample.count(b"\n\n")) / 5


def stream_name(prefix: bytes) -> str:
    """The same for a host's standard output and error."""
    return re.sub(r"<std\w+>|[\s:]+$|^\s+", "", prefix.decode(errors="replace").strip())


def label_of_prefix(name: str) -> Label | None:
    if name.startswith("[pod/"):
        return label_of_pod(name.split("/")[1].rstrip("]"))
    if name.startswith("("):
        number = re.search(r"\brank=(\d+)", name)
    else:
        number = re.search(r"(\d+)\]?(?:\[[^\]]*\])?:?$", name)
    return (0, int(number[1])) if number else None


def label_of_pod(name: str) -> Label | None:
    """JobSet ends a pod's name with its job's index and its own; a plain indexed Job, with its own."""
    pod = _POD.search(name)
    return (int(pod[1] or 0), int(pod[2])) if pod and "pathways-head" not in name else None


def labels_of_files(names: Sequence[str]) -> list[Label | None]:
    """Tells each file's host by a word such as "worker" in its name, or else by a small number in which they differ."""
    numbers = [re.findall(r"\d+", name) for name in names]
    found = [_NAMED_IN_PATH.findall(name)[::-1] or [None] for name in names]
    in_all = list(zip(*found, strict=False))  # the last such word of each name, the one before it, and so on
    named = list(next((column for column in in_all if len(set(column)) > 1), in_all[0] if names else ()))
    pods = [label_of_pod(PurePath(name).name.partition(".")[0]) for name in names]
    are_of_jobs = all(re.fullmatch(r"slurm-\d+\.\w+", PurePath(name).name) for name in names)
    if all(pods) and len(set(pods)) > 1 and not all(named) and not are_of_jobs:
        return pods
    if not any(named) and len(names) > 1 and all(numbers):
        columns = zip(*(reversed(each) for each in numbers), strict=False)
        named = list(next((c for c in columns if len(set(c)) > 1 and min(map(int, c)) == 0), named))
    # Machines are often counted from 1, and hosts never are.
    first = int(
        all("node" in name.lower() for name in names)
        and sorted(map(int, filter(None, named))) == list(range(1, len(names) + 1)) != [1]
    )
    slices = [int(match[1]) if (match := _SLICE_IN_PATH.search(name)) else 0 for name in names]
    return [None if host is None else (index, int(host) - first) for index, host in zip(slices, named, strict=True)]


def numbers_in(text: str) -> list[int]:
    """Lists the numbers in ranges such as `0-2,5`."""
    ranges = ((int(first), int(last or first)) for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", text))
    return [number for first, last in ranges for number in range(first, last + 1)]
