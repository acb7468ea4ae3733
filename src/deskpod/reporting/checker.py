"""Feeds a run's events to every check, and assembles the report.

One fault is one finding: the earliest is the cause, and the rest are folded under it. The launcher's supervisor keeps
a `Checker` for a live run, `saved_run` for a stored one, and `watching.cluster_checker` extends it for a real cluster.
"""

from collections.abc import Callable, Iterable, Sequence

from deskpod.analysis import Fault, History, waits
from deskpod.analysis.trails import Trails
from deskpod.checks import host_exception, stall
from deskpod.findings import Finding, Report, RunFacts
from deskpod.findings.page_data import Overview
from deskpod.findings.silence import Rule
from deskpod.record.events import EVENT_TYPES, Event, FileUsed
from deskpod.record.layout import ScratchFolder
from deskpod.record.manifest import Manifest
from deskpod.record.own_faults import own_fault
from deskpod.reporting import not_checked, program_table
from deskpod.reporting.drill_log import DrillLog, ProgressLog
from deskpod.reporting.event_filter import EventFilter
from deskpod.reporting.overview import CompileLog, Timeline
from deskpod.reporting.ranking import CHECKS, explain_failure
from deskpod.reporting.reach import Reach
from deskpod.support.hostsets import name_hosts

_MOST_FOLLOWED = 4
_CATCH_UP_SECONDS = 4.0


class Checker:
    """Times given to it are those of the events. It takes the debugger's pauses out of both."""

    def __init__(self, manifest: Manifest, read_blob: Callable[[str], bytes | None], record: str) -> None:
        self._filter = EventFilter(manifest)
        self.run = run = History(manifest, lambda name: self._filter.blob(read_blob(name)), record)
        self.rules = [Rule.parse(text) for text in manifest.ignore]
        checks = [make(run, explain_failure) for make in CHECKS]
        self.checks = [check for check in checks if manifest.watched or not check.is_for_watch]
        self._notes, self._drills = not_checked.HostNotes(run), DrillLog(run)
        self._timeline, self._compiles = Timeline(run), CompileLog(run)
        self._branches, self._progress = not_checked.PlatformBranches(run), ProgressLog(run)
        self._reach = Reach(run)
        readers = [
            self._reach,
            *self.checks,
            self._branches,
            self._progress,
            self._notes,
            self._drills,
            self._timeline,
            self._compiles,
        ]
        self._readers = {kind: [each for each in readers if kind in each.reads] for kind in EVENT_TYPES.values()}
        self._silenced: dict[tuple[str, str], Finding] = {}
        self.latest = manifest.began
        """The time of the newest event."""

    def use_trails(self, scratch: ScratchFolder, secrets: Sequence[str]) -> None:
        """Lets the findings go by the hosts' trails. They show none of `secrets`."""
        self.run.trails = Trails(scratch, self._filter.original, self.run.manifest.job_time, secrets)

    def observe(self, host: int, event: Event) -> None:
        self.latest = max(self.latest, event.time)
        if own := self._filter.as_the_jobs_own(event):
            self.run.observe(host, own)
            for reader in self._readers[type(own)]:
                reader.observe(host, own)
        elif isinstance(event, FileUsed) and self._progress.hears_survivors:  # who may still save
            self._progress.observe(host, event)

    def has_fault(self, now: float) -> bool:
        """Whether the job can no longer pass. Asking also lets the checks drop what they have compared."""
        return self._notes.is_refused or bool(self._faults(self._filter.time(now), final=False))

    def has_cause(self, now: float) -> bool:
        """Whether some fault is more than a consequence, whose cause may yet be heard of."""
        faults = self._faults(self._filter.time(now), final=False)
        return self._notes.is_refused or any(not fault.is_consequence for fault in faults)

    def patience(self, now: float) -> float:
        """For how many seconds after the fault the other hosts may still show its cause."""
        faults = self._faults(self._filter.time(now), final=False)
        return faults[0].patience if faults and not self.run.files.races else 0.0

    def cause(self, now: float) -> Finding | None:
        faults = self._faults(self._filter.time(now), final=False)
        return _with_consequences(faults) if faults else None

    def all_have_stopped(self) -> bool:
        """Whether every host has failed or waits, so that no one can add to the picture."""
        at_barrier = {host for (host, _), wait in self.run.barriers.open.items() if wait.is_firm}
        return all(
            host.failure or host.dry_end or self.run.matcher.head(number) or number in at_barrier
            for number, host in self.run.hosts.items()
        )

    def dry_run_is_over(self, now: float, are_idle: Callable[[], bool]) -> bool:
        """Whether some host has stopped by itself, and the others wait for it or have long been idle."""
        hosts = self.run.hosts.values()
        if not any(host.dry_end for host in hosts):
            return False
        latest = max(host.dry_end.time if host.dry_end else host.last_step_time for host in hosts)
        have_had_time = self._filter.time(now) - latest > _CATCH_UP_SECONDS
        return self.all_have_stopped() or (have_had_time and not any(host.compiling for host in hosts) and are_idle())

    def stall(self, now: float) -> Finding | None:
        """The stall to show while the job runs, if there is one."""
        current = waits.current(self.run, self._filter.time(now))
        finding = stall.explain(self.run, current, "warning", "has waited", "have waited") if current else None
        return None if finding is None or any(rule.covers(finding) for rule in self.rules) else finding

    def is_silenced(self, finding: Finding) -> bool:
        """Whether a rule of the user's covers a finding. If so, the report will list it as silenced."""
        if not any(rule.covers(finding) for rule in self.rules):
            return False
        place = finding.locations[0] if finding.locations else None
        self._silenced.setdefault((finding.kind, f"{place.file}:{place.line}" if place else ""), finding)
        return True

    def _faults(self, now: float, final: bool) -> list[Fault]:
        """The faults that are not silenced, the cause first."""
        if self._notes.is_refused:
            return []
        checks = [check for check in self.checks if not (self._notes.problems and check.needs_launches)]
        while True:
            faults = [fault for check in checks for fault in check.faults(now, final)]
            dismissals = (f.dismiss for f in faults if self.rules and f.dismiss and self.is_silenced(f.explain()))
            if (dismiss := next(dismissals, None)) is None:
                return sorted(faults, key=lambda fault: (fault.is_consequence, fault.time))
            dismiss()  # which may bring further faults to light

    def _recast(self, cause: Finding) -> Finding:
        deeper = (finding for check in self.checks if (finding := check.recast(cause)))
        return next((finding for finding in deeper if not self.is_silenced(finding)), cause)

    def report(self, flaws: Iterable[str] = ()) -> Report:
        """`flaws` says what is missing from the record."""
        run, manifest, notes = self.run, self.run.manifest, self._notes
        now = self._filter.time(manifest.ended or self.latest)
        if manifest.ending is None:
            flaws = [*flaws, "its run is still going, or deskpod was killed"]
        if (missing := not_checked.incomplete(flaws)) and manifest.ending != "interrupted":
            manifest.ending = None  # so that no check takes the counts to be whole
        faults = self._faults(now, final=True)
        findings = [self._recast(_with_consequences(faults))] if faults else []
        if not notes.is_refused:
            findings += [w for check in self.checks for w in check.warnings() if not self.is_silenced(w)]
        if manifest.ending == "fault" and not faults and not notes.problems:
            missing.append(not_checked.STOPPED_EARLY)
        pod, seconds = manifest.pod, round(now - manifest.began, 2)
        jax = ", ".join(sorted({host.jax for host in run.hosts.values() if host.jax})) or None
        facts = RunFacts(
            pod.hosts, pod.devices_per_host, str(pod), seconds, manifest.ending or "unknown", jax, run.record
        )
        facts.dry_hosts, facts.self_test = manifest.dry_hosts, notes.self_test
        facts.seed = manifest.seed
        readers = (self._reach, *self.checks, self._branches, self._drills, notes)
        left_out = [what for reader in readers for what in reader.unchecked()]
        unvouched = [] if faults or notes.is_refused or missing else list(not_checked.unvouched(run, notes))
        if run.failed_search:
            left_out.append(f"the values behind a finding. {own_fault(run.failed_search)}")
        beyond = not_checked.beyond_this_run(run, bool(faults) or notes.is_refused)
        unchecked = [*beyond, *left_out, *program_table.unchecked(run), *missing, *unvouched]
        reasons = [*notes.asked_for, *unvouched]  # for which the run cannot pass, and which so come first
        return Report(
            facts,
            findings,
            not_checked=list(dict.fromkeys([*reasons, *unchecked])),
            stand_in=list(notes.interventions),
            silenced=list(self._silenced.values()),
            problems=[
                *notes.problems,
                *(f"cannot check {what}" for what in notes.asked_for),
                *self._drills.missed(),
                *missing,
                *(f"did not check {what}" for what in unvouched),
            ],
            strict=manifest.strict,
            programs=list(program_table.rows(run)),
            drills=list(self._drills.done()),
            overview=self.overview(findings[0] if faults else None, findings),
            tracebacks=list(notes.tracebacks),
            checked=self._reach.checked(),
            progress=self._progress.finished(),
        )

    def overview(self, cause: Finding | None, findings: list[Finding]) -> Overview:
        manifest = self.run.manifest
        lanes, sources = self._timeline.lanes(cause), program_table.sources(self.run, findings)
        return Overview(manifest.command, bool(manifest.watched), lanes, self._compiles.table(), sources)


def _with_consequences(faults: list[Fault]) -> Finding:
    """The first fault's finding, with a line for each of the others."""
    cause, followed = faults[0].explain(), dict[str, None]()
    for fault in faults[1 : 4 * _MOST_FOLLOWED + 1]:
        finding = fault.explain()
        is_assertion = fault.is_assertion and finding.kind == host_exception.KIND.name
        if fault.is_consequence:
            followed[f"{name_hosts(finding.hosts)} lost contact with the others"] = None
        elif finding.summary != cause.summary and not (is_assertion and finding.locations[:1] == cause.locations[:1]):
            where = "".join(f" ({place.file}:{place.line})" for place in finding.locations[:1])
            followed[finding.summary + where] = None
    cause.followed = [*followed, *cause.followed][:_MOST_FOLLOWED]
    return cause
