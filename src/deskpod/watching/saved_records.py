"""Makes the report of a watched job, from the records that were gathered from its hosts.

`deskpod report` calls this. Records may be missing, cut short, or have dropped their middle, so most of this file
decides what can still be concluded.
"""

import contextlib
import mmap
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from deskpod.analysis.check import KINDS
from deskpod.analysis.waits import CLUSTER_STALL_SECONDS, STALL_SECONDS, Limits
from deskpod.findings import Finding, Report
from deskpod.record import events
from deskpod.record.layout import LATEST_PARTS
from deskpod.record.manifest import Manifest
from deskpod.record.reader import chunks_of, event_in, read_blob
from deskpod.reporting import not_checked
from deskpod.support import hostsets
from deskpod.support.errors import DeskpodError
from deskpod.watching.cluster_checker import ClusterChecker, HostFacts, HostMap, Lines, find_event
from deskpod.watching.event_merge import Damaged, Merger
from deskpod.watching.host_folders import HostFolder, find_records

_TAIL = 1 << 16
_MOST_HOSTS = 1 << 20
_BROKE_OFF_SECONDS = 15.0  # a live host's record has an event every few seconds
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_AT_ONCE_SECONDS = 0.5
_ABORT_FOLLOWS_SECONDS = 2.0


@dataclass
class _Outline:
    """What a look at the ends of a host's files tells. Times are the host's own."""

    record: HostFolder
    facts: HostFacts = field(default_factory=HostFacts)
    lost: list[int] = field(default_factory=list)  # the first and last stretches of its gaps
    last_stretch: int = 0
    last_launch: float = 0.0
    last_event: float = 0.0
    closed: events.Closed | None = None
    has_exited: bool = False
    is_cut: bool = False  # some file other than the last


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[Lines]:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            yield b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            yield lines


def _outline(record: HostFolder) -> _Outline:
    outline, expected, is_whole = _Outline(record), 0, True
    for part, path in record.parts().items():
        with _mapped(path) as lines:
            outline.facts.read(lines)
            resumed = find_event(lines, events.Resumed) if part else None
            if part != expected and resumed:
                outline.lost += [outline.last_stretch, resumed.stretch]
            goes_on = resumed is not None and (part != expected or resumed.stretch == outline.last_stretch)
            outline.is_cut |= not is_whole or (part > 0 and not goes_on)
            is_whole = lines[-1:] == b"\n"
            mark, launch = find_event(lines, events.Mark, last=True), find_event(lines, events.Launched, last=True)
            outline.last_stretch = mark.stretch + 1 if mark else resumed.stretch if resumed else 0
            outline.last_launch = launch.time if launch else outline.last_launch
            for event in filter(None, map(event_in, bytes(lines[-_TAIL:]).split(b"\n")[-4:])):
                outline.last_event = max(outline.last_event, event.time)
                outline.closed = event if isinstance(event, events.Closed) else outline.closed
                outline.has_exited |= isinstance(event, events.Exited)
        expected = part + 1
    return outline


def _lines(record: HostFolder) -> Iterator[bytes]:
    """Gives a host's events in runs of whole lines. Half a last line is left out."""
    for path in record.parts().values():
        unfinished = b""
        try:
            for chunk in chunks_of(path):
                if end := chunk.rfind(b"\n") + 1:
                    yield unfinished + chunk[:end]  # a named copy would stay alive, for each of a thousand hosts
                    unfinished = b""
                unfinished += chunk[end:]
        except OSError:
            raise Damaged(record.label.rank) from None


def analyse_hosts(paths: Sequence[Path], adjust: Callable[[Manifest], None] = lambda manifest: None) -> Report:
    records, flaws = find_records(paths)
    outlines: dict[int, _Outline] = {}
    left_out: dict[int, str] = {}
    for record in records:
        try:
            outline = _outline(record)
        except OSError as error:
            left_out[record.label.rank] = f"cannot be read ({error.strerror})"
            continue
        host = outline.facts.host
        if host and 0 <= host.rank == record.label.rank < host.hosts <= _MOST_HOSTS:
            outlines[host.rank] = outline
        else:
            left_out[record.label.rank] = "has no events that can be read"
    if len({outline.facts.host.hosts for outline in outlines.values() if outline.facts.host}) > 1:
        raise DeskpodError("these are records of different jobs, with different numbers of hosts")
    left_out |= _broken_off(outlines)
    name = " ".join(map(str, paths[:3])) + " ..." * (len(paths) > 3)
    while usable := {rank: outline for rank, outline in outlines.items() if rank not in left_out}:
        try:
            return _Reading(usable, adjust, name).report(left_out, flaws)
        except Damaged as damage:
            left_out[damage.rank] = "is damaged"
    rank, why = min(left_out.items())
    raise DeskpodError(f"no record in {name} can be used: that of host {rank} {why}")


def _host_map(outlines: Mapping[int, _Outline]) -> HostMap:
    return HostMap({rank: outline.facts for rank, outline in outlines.items()}, min(outlines))


def _broken_off(outlines: Mapping[int, _Outline]) -> dict[int, str]:
    """Hosts whose records end while the job goes on. They would be blamed for launches that they did make."""
    if not outlines:
        return {}
    shifts = _host_map(outlines).shifts
    last_launch = max(outline.last_launch + shifts[rank] for rank, outline in outlines.items())
    broken = {}
    for rank, outline in outlines.items():
        if outline.is_cut:
            broken[rank] = "has a file that is cut short"
        elif outline.closed and outline.closed.how == "off":
            broken[rank] = f"breaks off: {outline.closed.why}"
        elif not (outline.closed or outline.has_exited) and (
            outline.last_event + shifts[rank] < last_launch - _BROKE_OFF_SECONDS
        ):
            broken[rank] = "breaks off while the job goes on"
    return broken


class _Reading:
    def __init__(self, outlines: Mapping[int, _Outline], adjust: Callable[[Manifest], None], name: str) -> None:
        self._outlines = outlines
        self._host_map = host_map = _host_map(outlines)
        self._manifest = manifest = host_map.manifest(list(outlines[min(outlines)].record.label.ignore))
        adjust(manifest)
        aborts = [
            o.closed.time + host_map.shifts[r] for r, o in outlines.items() if o.closed and o.closed.how == "aborted"
        ]
        manifest.killed = min(aborts, default=None)  # whatever comes later is our own doing
        gaps = [stretch for outline in outlines.values() for stretch in outline.lost]
        self._lost = range(min(gaps), max(gaps) + 1) if gaps else range(0)
        self._checker = ClusterChecker(
            host_map, manifest, lambda rank, blob: read_blob(outlines[rank].record.folder, blob), name
        )
        merger = Merger({rank: _lines(o.record) for rank, o in outlines.items()}, self._checker.hear, self._lost)
        while merger.pass_stretch() or merger.pass_piece():
            self._checker.has_fault(manifest.began)  # lets the checks drop what they have compared

    def report(self, left_out: Mapping[int, str], flaws: list[str]) -> Report:
        checker, manifest, host_map, outlines = self._checker, self._manifest, self._host_map, self._outlines
        ends = {rank: outline.last_event + host_map.shifts[rank] for rank, outline in outlines.items()}
        manifest.ended = now = manifest.killed or max(ends.values())
        for rank, outline in outlines.items():
            if not (outline.closed or outline.has_exited) and now - ends[rank] > _BROKE_OFF_SECONDS:
                checker.run.hosts[host_map.numbers[rank]].silent_for = now - ends[rank]
        is_cut_short = bool(checker.deaths) or not all(o.closed or o.has_exited for o in outlines.values())
        stall = self._stall(min([now, *(death.time for death in checker.deaths.values())]), is_cut_short)
        if not (stall and stall.severity == "error"):  # or the deaths are someone's answer to it
            stall = self._admit_deaths() or stall
        has_fault = checker.has_fault(now)
        manifest.ending = "aborted" if manifest.killed else "fault" if has_fault else "finished"
        ending = "unknown" if is_cut_short and manifest.ending == "finished" else manifest.ending
        if ending == "unknown":
            manifest.ending = "stopped"  # so that no check takes the counts to be whole
        report = checker.report()
        report.run.ending = ending
        self._add_findings(report, stall)
        report.overview = checker.overview(
            next((f for f in report.findings if f.severity == "error"), None), report.findings
        )
        missing = [*flaws, *self._missing(left_out)]
        if ending == "unknown":
            missing.append("the job was still running, or was killed from outside")
        report.problems += not_checked.incomplete(missing)
        report.not_checked += not_checked.incomplete(missing)
        if self._lost:
            report.not_checked.append(
                "the middle of the job, which the records have dropped, but for what was found then"
            )
        return report

    def _stall(self, now: float, is_cut_short: bool) -> Finding | None:
        checker, is_aborted = self._checker, bool(self._manifest.killed)
        if not (is_cut_short or is_aborted) or checker.has_cause(now) or self._has_crashed_before_the_abort():
            return None
        compiles = [host.last_compile.time for host in checker.run.hosts.values() if host.last_compile]
        launches = [outline.last_launch + self._host_map.shifts[rank] for rank, outline in self._outlines.items()]
        still = now - max(self._manifest.began, *compiles, *launches)
        limits = Limits(0, 0) if is_aborted else Limits(STALL_SECONDS, CLUSTER_STALL_SECONDS)
        stall = checker.standstill(now, still, lambda _: limits)
        if stall and len(self._outlines) < self._host_map.size:
            absent = hostsets.name_hosts(set(range(self._host_map.size)) - checker.run.everyone)
            stall.explanation = f"There is no record of {absent}, which may be what holds the others up."
            stall.fix = "look at the log and the machine of any host that left no record"
        return stall

    def _has_crashed_before_the_abort(self) -> bool:
        """The stall is then only what the others made of that."""
        aborted = self._manifest.killed or 0
        return any(-death.status in _CRASHES and death.time < aborted for death in self._checker.deaths.values())

    def _admit_deaths(self) -> Finding | None:
        """The first to die: JAX or a scheduler ends the others. Returns the stall, if they died of one."""
        deaths = self._checker.deaths
        when = {h: d.time + (_ABORT_FOLLOWS_SECONDS if d.status == -signal.SIGABRT else 0) for h, d in deaths.items()}
        first = [host for host in deaths if when[host] <= min(when.values()) + _AT_ONCE_SECONDS]
        crashed = [host for host in first if deaths[host].status != events.UNKNOWN_SIGNAL]
        is_by_the_abort = self._manifest.killed and not self._has_crashed_before_the_abort()
        if is_by_the_abort or not first or (len(first) == len(self._outlines) and not crashed):
            return None
        if all(deaths[host].status == -signal.SIGABRT for host in first) and (
            late := self._checker.late_to_shutdown(min(death.time for death in deaths.values()))
        ):
            return late
        for host in crashed or first:
            self._checker.observe(host, deaths[host])
        return None

    def _add_findings(self, report: Report, stall: Finding | None) -> None:
        """What was found while the job ran may rest on events that have been dropped, or on a missing host's."""
        rules = self._checker.rules
        found = [stall] if stall else []
        for _, event in sorted(self._checker.announced.items()):
            with contextlib.suppress(msgspec.ValidationError):
                found.append(msgspec.convert(event.finding, Finding))
        for finding in [*report.findings, *found[: bool(stall)]]:
            self._checker.name_machines(finding)
        for finding in found:
            known = [*report.findings, *report.silenced]
            if not any(_is_same(finding, other) for other in known):
                (report.silenced if any(rule.covers(finding) for rule in rules) else report.findings).append(finding)
        errors = [finding for finding in report.findings if finding.severity == "error"]
        # One fault is one finding. With parts of the records missing, the one that was seen at the time is it.
        cause = errors[-1:] if self._lost or len(self._outlines) < self._host_map.size else errors[:1]
        warnings = [f for f in report.findings if f.severity == "warning" and not any(_is_same(f, e) for e in cause)]
        report.findings = cause + warnings

    def _missing(self, left_out: Mapping[int, str]) -> Iterator[str]:
        numbers = self._host_map.numbers
        for why, ranks in hostsets.group_hosts(left_out, left_out.__getitem__).items():
            yield f"that of {hostsets.name_hosts(numbers.get(rank, rank) for rank in ranks)} {why}"
        if absent := [
            number for rank, number in numbers.items() if rank not in self._outlines and rank not in left_out
        ]:
            yield f"there is none of {hostsets.name_hosts(absent)}"
        parts = {rank: outline.record.parts().keys() for rank, outline in self._outlines.items()}
        due = {rank: {0, *range(max(0, max(own) + 1 - LATEST_PARTS), max(own))} for rank, own in parts.items()}
        if lacking := [numbers[rank] for rank, own in parts.items() if due[rank] - own]:
            yield f"that of {hostsets.name_hosts(lacking)} lacks a file"
        if any(outline.last_stretch in self._lost for outline in self._outlines.values()):
            yield "the hosts' last launches cannot be lined up, since no step of all hosts is left before them"


def _is_same(one: Finding, other: Finding) -> bool:
    """Whether `one` adds nothing to `other`."""
    kind = KINDS.get(one.kind)  # a record of a later release may hold a kind that this one lacks
    is_worse = (one.severity, other.severity) == ("error", "warning")
    return bool(kind and one.kind == other.kind and not is_worse and kind.identity(one) == kind.identity(other))
