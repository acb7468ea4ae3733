"""`stall`: hosts wait for one that is alive elsewhere. Nothing proves that it will not come.

`analysis.waits` finds stalls, and this file words them: for a run on this machine, for a real cluster, and for a
watched host that can reach no other. A stall is a warning until some time limit makes it an error.
"""

import ast
import functools
from collections.abc import Iterable
from typing import Literal

from deskpod.analysis import Check, Fault, Finding, History, Kind, Stack, causes, failures, places, waits
from deskpod.analysis.step_matching import Step
from deskpod.analysis.waits import STALL_SECONDS, Stall, Status
from deskpod.findings import MOST_LOCATIONS, Location, Severity
from deskpod.record.events import Frame
from deskpod.support import hostsets

KIND = Kind(
    "stall",
    "warning",
    "A pod goes at the pace of its slowest host, and is paid for while it waits.",
    "see what holds this host up; move slow work of one host to a thread, or share it out",
)

Isolation = Literal["joining", "coordinator", "unjoined"]
"""Why a watched host hears from no other: it is still joining, host 0 does not answer, or the job never joins."""

_WHEN_ALONE = {  # the end of the summary, the explanation, and the fix
    "joining": (
        "for the other hosts to join",
        "Some host has not come to jax.distributed.initialize(), or cannot reach host 0.",
        "see that every host has started, each with its own process_id and with host 0's address",
    ),
    "coordinator": (
        "for a result, and host 0 does not answer",
        "JAX's coordination service runs on host 0. That process is stopped or gone, or the network to it is down.",
        "look at host 0's log and machine",
    ),
    "unjoined": (
        "for a result",
        "The job has no coordination service, so it is not known where the other hosts are.",
        "gather the hosts' records for `deskpod report`, and call jax.distributed.initialize() next time",
    ),
}


def explain(run: History, stall: Stall, severity: Severity, singular: str, plural: str = "") -> Finding:
    """`singular` and `plural` are the verb of the summary, such as "has waited"."""
    everyone = {**stall.waiting, **stall.awaited}
    waiting = hostsets.hosts_that(stall.waiting, singular, plural or singular)
    locations = [
        location
        for side in (stall.awaited, stall.waiting)
        for status, hosts in list(hostsets.group_hosts(side, side.__getitem__).items())[:3]
        for location in places.at(run, status.stack, hosts, f"{hostsets.name_hosts(hosts)}: {status.doing}")
    ]
    finding = KIND.finding(
        run,
        {host: status.stack for host, status in everyone.items()},
        f"{waiting} {stall.seconds:.0f} s for {hostsets.name_hosts(stall.awaited) if stall.awaited else 'a result'}",
        locations + [c for host in list(stall.awaited)[:1] for c in places.callers(run, everyone[host].stack, [host])],
        places.table({host: status.text(run) for host, status in everyone.items()}),
        severity=severity,
    )
    at_barrier = {host for host, _ in run.barriers.open}
    at_a_key = [host for host, status in stall.awaited.items() if status.phase == "peer" and host not in at_barrier]
    if at_a_key:
        _add_wait_for_key(run, at_a_key[0], stall.awaited[at_a_key[0]].stack, finding)
    return finding


def _add_wait_for_key(run: History, host: int, stack: Stack, finding: Finding) -> None:
    """The host that the others wait for waits itself. A thread may yet set its key, so this proves no hang."""
    finding.explanation = (
        f"Host {host} waits for a key in the coordination service. If a host that waits for it is to set that key, "
        "neither will go on."
    )
    finding.fix = f"let every host come to {places.position(run, stack)} at the same point of the job, and as often"
    if frame := next((each for each in stack.user_frames if each.function in run.functions_compiled), None):
        note = f"host {host} is tracing `{frame.function}` again, which the others need not do"
        finding.locations = places.distinct([places.locate(run, frame, [host], note), *finding.locations])
        finding.fix = (
            f"move this exchange between the hosts out of `{frame.function}`. Python under jit runs only when it is "
            "traced, and a host traces it again for each new shape of its own"
        )


def _poll_at(run: History, frame: Frame) -> Frame | None:
    """The `while` around a line that sleeps."""
    source = run.source(frame.file)
    node = source.node_at(frame) if source and "sleep(" in source.line(frame.line) else None
    loops = (each for each in source.outwards(node) if isinstance(each, ast.While)) if source and node else ()
    loop = next(iter(loops), None)
    return Frame(frame.file, loop.lineno, frame.function, frame.origin) if loop else None


def _add_cause(run: History, stall: Stall, finding: Finding) -> None:
    """Leads a wait that has not ended back to where the hosts parted."""
    waiter, late = min(stall.waiting), min(stall.awaited, default=None)
    if late is None or not (step := run.matcher.head(waiter)):
        return
    stack = stall.awaited[late].stack
    poll = next(filter(None, (_poll_at(run, frame) for frame in stack.user_frames[:2])), None)
    seen = causes.Moment(late, stack, run.manifest.job_time(run.manifest.ended or stall.since), step.since)
    if poll is None:
        waits_here = causes.Moment(waiter, step.stack, step.time, step.since)
        behind = causes.locations(run, causes.of_parting(run, waits_here, seen))
    else:
        behind = [places.locate(run, poll, [late], f"host {late} polls here")]
        behind += causes.locations(run, causes.of_poll(run, seen, poll))
        finding.explanation = (
            f"If host {late} polls for something that host {waiter} holds or does later, neither will ever go on."
        )
        finding.fix = (
            f"let all hosts come to {places.position(run, step.stack)} together: run what needs them all outside any "
            f"lock or turn that line {poll.line} waits for, and keep that for one host's own work"
        )
    finding.locations = places.distinct([*finding.locations[:2], *behind, *finding.locations[2:]])[:MOST_LOCATIONS]


def explain_given_up(run: History, stall: Stall) -> Finding:
    """Explains a wait that one of JAX's own time-outs has ended."""
    finding = explain(run, stall, "error", "gave up after waiting")
    finding.explanation = "JAX waits only so long for a host at start-up and at shutdown, on a pod too."
    finding.fix = "raise the time-out in jax.distributed.initialize(), or call shutdown() before one host's long work"
    return finding


def explain_on_cluster(run: History, stall: Stall, severity: Severity) -> Finding:
    """On a real cluster a stall is often a hang that cannot be proved, so the advice names the likely causes."""
    finding = explain(run, stall, severity, *(["had waited"] if run.manifest.ended else ["has waited", "have waited"]))
    if not stall.awaited:
        finding.explanation = "All hosts have launched the same programs, and none of them is known to be late."
        finding.fix = (
            "if no program takes this long, suspect a device or the network between them, "
            "or a key that no host sets in the coordination service"
        )
    step = next(filter(None, map(run.matcher.head, stall.waiting)), None)
    if (
        step
        and step.program
        and (guard := causes.locations(run, causes.guard_of(run, step.stack, list(stall.waiting))))
    ):
        waiting = [host for host in stall.waiting if run.matcher.head(host)]
        here = places.at(run, step.stack, waiting, f"{hostsets.hosts_that(waiting, 'waits', 'wait')} here")
        finding.locations = places.distinct([*here, *guard, *finding.locations])[:MOST_LOCATIONS]
        finding.explanation = "This program has a collective, which needs every host of its mesh."
        finding.fix = "if the others never come to this line, run it on every host; otherwise see what holds them up"
    if silent := [host for host in stall.awaited if run.hosts[host].silent_for]:
        seconds = min(run.hosts[host].silent_for for host in silent)
        finding.explanation = (
            f"Nothing has come from {hostsets.name_hosts(silent)} for {seconds:.0f} s. Its process is stopped or "
            "gone, its network is down, or native code holds Python's lock."
        )
        finding.fix = "look at that host's log and machine; SIGUSR1 makes it say where it is"
    return finding


def explain_alone(host: int, locations: list[Location], seconds: float, why: Isolation, severity: Severity) -> Finding:
    """Explains the wait of a watched host that knows nothing of the others, and so has no `History`."""
    what, explanation, fix = _WHEN_ALONE[why]
    summary = f"host {host} has waited {seconds:.0f} s {what}"
    return Finding(KIND.name, severity, [host], summary, locations, "", explanation, fix)


class StallCheck(Check):
    """Warns of the stalls that are over, and makes an error of one that `--timeout` or JAX has ended."""

    needs_launches = False

    def start(self, run: History) -> None:
        self._past: dict[str, Stall] = {}  # the longest at each place
        if not run.manifest.watched:  # where only a long stall counts, and is noted as it happens
            run.matcher.on_match.append(self._matched)

    def _matched(self, steps: dict[int, Step]) -> None:
        first = min(steps.values(), key=lambda step: step.time)
        # Compiling is no stall, nor is a slow start or one host's work after the others have finished.
        delays = {h: step.time - max(first.time, step.since) - step.preparing_seconds for h, step in steps.items()}
        late = {h: at for h, delay in delays.items() if delay > STALL_SECONDS and (at := steps[h].paused_at)}
        if not late or not first.program:
            return
        waiting = {h: waits.at_step(self.run, step, "waiting") for h, step in steps.items() if h not in late}
        stall = Stall(first.time, max(delays.values()), waiting, {h: Status("running", at) for h, at in late.items()})
        position = places.position(self.run, next(iter(late.values())))
        if position not in self._past or self._past[position].seconds < stall.seconds:
            self._past[position] = stall

    def _explain_timeout(self, now: float) -> Finding:
        run, limit = self.run, f"the time-out of {self.run.manifest.timeout or 0:g} s"
        if (stalls := waits.open_stalls(run, now)) and stalls[0].seconds > 1:
            finding = explain(run, stalls[0], "error", "had waited")
            finding.summary += f" at {limit}"
            _add_cause(run, stalls[0], finding)
            return finding
        finding = explain(
            run, Stall(now, 0, {}, {host: waits.status_of(run, host) for host in run.everyone}), "error", ""
        )
        finding.summary = f"the job was still running at {limit}"
        finding.explanation = "No host was seen to wait for another."
        finding.fix = "raise --timeout or run fewer steps; if the job is stuck, it is at these lines"
        return finding

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        run, hosts = self.run, self.run.hosts
        if final and run.manifest.ending == "timeout":
            yield Fault(now, lambda: self._explain_timeout(now), None)
        # The late host dies of an expired shutdown barrier too, and may be the first to.
        expired = any(failures.shutdown_expired(host.failure) for host in hosts.values())
        for arrived in run.matcher.waiting.values():
            gave_up = [
                host
                for host, step in arrived.items()
                if (expired and step.is_last) or (not step.program and failures.lost_contact(hosts[host].failure))
            ]
            if gave_up and all(not host.failure or failures.lost_contact(host.failure) for host in hosts.values()):
                for stall in (stall for stall in waits.open_stalls(run, now) if gave_up[0] in stall.waiting):
                    yield Fault(stall.since, functools.partial(explain_given_up, run, stall), None)

    def warnings(self) -> Iterable[Finding]:
        run, stalls = self.run, list(self._past.values())
        ended = run.manifest.job_time(run.manifest.ended or 0)
        if run.manifest.ending == "interrupted" and (current := waits.current(run, ended)):
            stalls.insert(0, current)
        findings = [explain(run, stall, "warning", "waited") for stall in stalls]
        if len(stalls) > len(self._past):  # Ctrl-C has ended the first
            _add_cause(run, stalls[0], findings[0])
        return findings
