"""Says what a run has not checked, so that no report calls a job clean on less than it seems to have seen.

Some of that follows from how the job was run, and some the hosts have recorded. `checker` calls this for the report,
in the launcher or in a sidecar.
"""

import math
import re
from collections.abc import Iterable, Iterator

from deskpod.analysis import History, Stack, places, pod_compiles
from deskpod.analysis.check import EventReader
from deskpod.analysis.history import Host
from deskpod.analysis.waits import Status
from deskpod.programs.targets import compiler_name
from deskpod.record.events import BackendAsked, Event, Intervened, JaxLoaded, NotChecked, Refused
from deskpod.record.programs import is_helper
from deskpod.support.errors import did_you_mean
from deskpod.support.hostsets import name_hosts

_IS_PYTHON = re.compile(r"python[\d.]*$|\.py$|^-m$")  # whose exit status is the job's own
_LINES_NAMED = 3
UNFINISHED = "the rest of the job"
NO_REPLAY = "any numbers against a replay: only functions under jit, or under pmap from JAX 0.10, are replayed"
STOPPED_EARLY = "the job was stopped early, so the rest of it was not checked"
WITHOUT_COMPILE = {  # by the pod's platform
    "": "a TPU or GPU compiler and its memory (add --pod and --compile)",
    "tpu": "the TPU compiler and its memory (add --compile)",
    "gpu": "the GPU compiler and its memory (add --compile)",
}


def incomplete(flaws: Iterable[str]) -> list[str]:
    return [f"the record is incomplete: {flaw}" for flaw in flaws]


class HostNotes(EventReader):
    """What the hosts have said about deskpod's own work. Each dict is a set that keeps its order."""

    reads = (JaxLoaded, Intervened, NotChecked, Refused)

    def start(self, run: History) -> None:
        self.interventions: dict[str, None] = {}
        self.tracebacks: dict[str, None] = {}
        self.problems: dict[str, None] = {}
        """Why the record lacks launches. With any, only a failure or the time-out proves a fault."""

        self.asked_for: dict[str, None] = {}
        """What was asked for and could not be checked. Faults are still found, but the run cannot pass."""

        self._left_out: dict[str, None] = {}
        self.self_test, self.is_refused = "", False

    def observe(self, host: int, event: Event) -> None:
        match event:
            case JaxLoaded():
                self.self_test = event.self_test or self.self_test
            case Intervened():
                self.interventions[event.what] = None
            case NotChecked():
                self._left_out[event.what] = None
                if event.blind:
                    self.problems[f"launches could not be compared: {event.what}"] = None
                if event.was_asked_for:
                    self.asked_for[event.what] = None
            case Refused():
                self.problems[event.why], self.is_refused = None, True
        if isinstance(event, NotChecked | Refused) and event.traceback:
            self.tracebacks[event.traceback] = None

    def unchecked(self) -> Iterable[str]:
        return self._left_out


def _child_at(run: History, *what: str) -> str:
    """Where the first host's child did one of these, as " at file:line". It is empty if none did."""
    for host in run.hosts.values():
        for event in filter(None, map(host.children.get, what)):
            return f" at {places.position(run, host.stack(event.stack)) or 'an unknown line'}"
    return ""


def unvouched(run: History, notes: HostNotes) -> list[str]:
    """Why a run that has ended well cannot be called clean."""
    if run.manifest.watched or run.manifest.ending not in ("finished", "stopped", "drilled"):
        return []
    if run.manifest.ending == "finished" and (unseen := list(_out_of_sight(run))):
        return unseen
    unmet = list(_unreached(run))
    if not notes.asked_for:  # or that says why
        unmet += [*_uncompiled(run, is_whole=not unmet), *_unjudged(run)]
    return unmet


def _dry_stop(run: History, host: Host) -> str:
    assert host.dry_end
    stopped = Status("the dry run stopped", host.stack(host.dry_end.stack)).text(run)
    return f"{UNFINISHED}: {stopped}, as {host.dry_end.why}"


def _unreached(run: History) -> Iterator[str]:
    """Says so if a dry run has ended before the part of the job that it was for."""
    until, stopped = run.manifest.until, [(host, host.dry_end) for host in run.hosts.values() if host.dry_end]
    for host, end in stopped:
        if end.is_for_a_zero and host.size_read:
            read = places.position(run, host.stack(host.size_read.stack))
            yield f"{_dry_stop(run, host)}. If the size comes from {read}, give it to the job in another way"
            return
    early = [host for host, end in stopped if end.is_too_early]
    if early and (not until or len(early) == len(stopped)):  # the job may launch that function on some hosts only
        advice = (
            f"`{until}` had not been launched" if until else "No training step was seen; --until FUNCTION names one"
        )
        yield f"{_dry_stop(run, early[0])}. {advice}"
    elif until and not stopped:
        functions = run.functions_compiled
        known = (
            did_you_mean(until, functions)
            or f" It compiled: {', '.join(list(functions)[: _LINES_NAMED * 3]) or 'none'}."
        )
        yield f"`{until}`: the job ended, and its main thread never launched a jitted function of that name.{known}"


def _uncompiled(run: History, is_whole: bool) -> Iterator[str]:
    if not run.manifest.compile:
        return
    programs = list(pod_compiles.each_program(run))
    compiler = compiler_name(run.manifest.pod.platform)
    if not programs and is_whole:
        yield f"anything with {compiler}: the job has no jitted function, and no program on several devices"
    checked = [event for _, event in programs if event.status != "unchecked"]
    largest = max((event.data_bytes for event in checked), default=0)
    for hosts, event in programs:
        is_step = event.has_gradient or event.function == run.manifest.until
        if event.status != "unchecked" or not event.data_bytes:  # a record of 0.2.0 has no sizes
            continue
        is_outdone = any(
            each.data_bytes >= event.data_bytes and each.operations >= 4 * event.operations for each in checked
        )
        if not is_helper(event.data_bytes, is_step, math.inf if is_outdone else largest):
            yield pod_compiles.left_out(run, hosts, event)


def _unjudged(run: History) -> Iterator[str]:
    if run.manifest.numbers and run.manifest.ending == "finished":
        if not run.numbers_judged:
            yield "the job's numbers: host 0 judges them as its script ends, and did not come to that"
        elif not run.numbers_judged.replays:
            yield NO_REPLAY


def _out_of_sight(run: History) -> Iterator[str]:
    """Says so if the job's JAX work, if any, was done where deskpod did not see it."""
    hosts = run.hosts.values()
    has_joined = any(host.has_ever_joined for host in hosts)
    if run.is_rays:
        if not has_joined:
            yield "anything: no Ray worker calls jax.distributed.initialize(). Call it in each, before JAX is used"
        return
    if place := _child_at(run, "too-late"):
        yield f"the child process that calls initialize(){place}, since its parent had used JAX first"
    elif (place := _child_at(run, "own-cluster")) and not has_joined:
        yield (
            f"anything: the child process that calls initialize(){place} gives a count or a rank that is not this "
            "run's. Start the child's own command, or pass it {rank} and {hosts}"
        )
    elif (place := _child_at(run, "alone")) and not any(
        host.last_compile or host.children.get("joins") for host in hosts
    ):
        yield (
            f"anything: all JAX work was done{place}, in a child process that never calls "
            "jax.distributed.initialize(). Call it there, and not in the parent"
        )
    elif not any(host.jax for host in hosts):
        yield (
            "anything: no host was seen to import JAX. Python must be 3.10 or later, without -I, -E or -S, and keep "
            "its PYTHONPATH"
        )
    elif not has_joined:
        yield "anything: the job imports JAX, but never calls jax.distributed.initialize() or uses a device"
    if lost := [n for n, host in run.hosts.items() if "joins" in host.children and host.is_joined]:
        yield f"how the job ended on {name_hosts(lost)}: the child process that had joined vanished, as by a signal"
    elif not _IS_PYTHON.search(run.manifest.command[0]) and (
        lost := [n for n, host in run.hosts.items() if host.is_joined and not (host.has_left or host.dry_end)]
    ):
        yield (
            f"how the job ended on {name_hosts(lost)}: its Python vanished, as by a signal or a library's os._exit, "
            "though the command exited with 0. In a shell script, set -eo pipefail"
        )


class PlatformBranches(EventReader):
    """Finds the lines at which the job chose its way by the platform, which here is "cpu"."""

    reads = (BackendAsked,)

    def start(self, run: History) -> None:
        self._asked: dict[str, Stack] = {}

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, BackendAsked)
        stack = self.run.hosts[host].stack(event.stack)
        self._asked.setdefault(places.position(self.run, stack), stack)

    def unchecked(self) -> Iterator[str]:
        lines = [
            position
            for position, stack in self._asked.items()
            if stack.place and (source := self.run.source(stack.place.file)) and source.is_decided_by(stack.place)
        ]
        if lines:
            advice = "leave out --platform cpu" if self.run.manifest.pod.platform else "add --pod"
            where = ", ".join(lines[:_LINES_NAMED]) + " and more" * (len(lines) > _LINES_NAMED)
            yield f'the code for an accelerator: at {where} the job was told "cpu" ({advice})'


def beyond_this_run(run: History, has_failed: bool) -> Iterator[str]:
    """What a run of this sort cannot have seen."""
    manifest = run.manifest
    if manifest.watched:
        if manifest.pod.hosts == 1:
            yield "anything between hosts: this job had only one"
        yield "large arrays that must be equal across hosts, and after the first steps those on devices"
        yield "files that several hosts write"
        return
    without_jax = [number for number, host in run.hosts.items() if host.jax is None]
    has_survived = manifest.lost and not manifest.killed and manifest.ending == "drilled"
    dry_ends = [host for host in run.hosts.values() if host.dry_end]
    if manifest.ending == "finished" and not has_failed:
        if 0 < len(without_jax) < len(run.hosts):
            yield f"{name_hosts(without_jax)}, which never imported JAX"
        elif len(run.hosts) == 1:
            yield "anything between hosts: this run had only one"
    elif manifest.ending in ("fault", "timeout", "interrupted", "drilled") and not (dry_ends or has_survived):
        yield UNFINISHED
    if dry_ends and (has_failed or not any(_unreached(run))):
        yield _dry_stop(run, dry_ends[0])
    if manifest.numbers and manifest.ending not in ("finished", "drilled") and not run.numbers_judged:
        yield "the job's numbers, which are judged when it finishes"
    elif manifest.ending != "finished" and run.numbers_judged and not run.numbers_judged.replays:
        yield NO_REPLAY
    if manifest.dry_hosts:
        yield "values, and so replica-mismatch, duplicate-data and callbacks: a dry run has no real ones"
        yield "writing files, and so file-race: Python's writes were diverted, and all others refused"
        if absent := set(range(manifest.pod.hosts)) - run.everyone:
            yield f"{name_hosts(absent)}, which no process played"
    if not manifest.compile:
        yield WITHOUT_COMPILE.get(manifest.pod.platform, WITHOUT_COMPILE[""])
    if run.is_rays:
        yield "files that Ray's workers share"
