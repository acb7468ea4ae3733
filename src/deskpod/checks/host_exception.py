"""`host-exception`: a host raised, or exited with a failing status, and no other kind says more.

The check in this file notices every host's failure. The first explainer that knows it chooses its kind.
"""

import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Mapping

from deskpod.analysis import (
    Check,
    Failure,
    Fault,
    Finding,
    History,
    Kind,
    Stack,
    causes,
    failures,
    origins,
    places,
    shard_maps,
    waits,
)
from deskpod.findings import MOST_LOCATIONS, PARTING_NOTE, Location, Severity
from deskpod.messages.advice import for_exception
from deskpod.messages.table import says
from deskpod.record.causes import Cause
from deskpod.record.events import Event, Exited, Frame, Raised
from deskpod.record.printed_stacks import PrintedFrame
from deskpod.support import hostsets

KIND = Kind("host-exception", "error")

_ONLY_AN_ECHO = "mend the error at this line"
_OWN_ADVICE = re.compile(r"\b(?:[Pp]lease|[Yy]ou (?:can|must)) (?P<advice>(?!file|report|open).{10,200}?)\.(?: |$)")
_BLOCKED_SECONDS = 3.0  # for which a main thread must be seen to stay where it cannot go on
_ALL_BLOCKED_SECONDS = 10.0
_SECONDS_FOR_A_WRITER = 10.0
_OF_A_FILE = re.compile("Decode|EOF|Zip|Unpickling|Permission")
_OF_A_MISSING_FILE = ("FileNotFoundError", "NotADirectoryError")

_DROPPED = {  # the explanation and the fix
    "thread": (
        "Python prints this and goes on without the thread. Whatever waits for the thread waits for ever.",
        "mend the error at this line, and pass the thread's exceptions on to the main thread",
    ),
    "exit-handler": (
        "Python prints this and still exits with 0, so the job seems to have gone well.",
        "mend the error at this line, and do work that matters before the script ends",
    ),
    "finaliser": (
        "Python prints this and goes on, without the rest of the finaliser.",
        "mend the error at this line, and close the object yourself, as in a `with` block",
    ),
    "future": (
        "Nothing asks for this task's result, so the job goes on as if it had gone well.",
        "mend the error at this line, and ask for the task's result before the job ends",
    ),
    "process": (
        "Python prints this, and the parent goes on.",
        "mend the error at this line, and have the parent look at the child's exitcode",
    ),
    "logging": ("The logging module prints this and drops the message.", "mend the call at this line"),
}


def read_the_log(run: History, failure: Failure) -> str:
    host = failure.hosts[0]
    return f"read host {host}'s log" if run.manifest.watched else f"read host-{host}.log in the record"


def explain(run: History, failure: Failure) -> Finding:
    return _finding(run, failure, "error")


def _finding(run: History, failure: Failure, severity: Severity) -> Finding:
    explanation, fix = (
        advice(run, failure.raised, failure.hosts) if failure.raised else ("", read_the_log(run, failure))
    )
    cause = _cause(run, failure) if failure.raised and severity == "error" else None
    behind = causes.locations(run, cause, most=4)
    specs = shard_maps.specs_around(run, [failure.stack], failure.hosts) if _is_about_shapes(failure) else []
    guards = guards_of(run, failure) if cause and len(failure.hosts) == len(run.hosts) else []
    if cause and cause.how == "branch" and failure.raised and failure.raised.is_jobs_own:
        # The test that guards the job's own `raise` says more than an earlier one by the rank.
        shown = {(each.file, each.line) for each in behind}
        tests = [each for each in guards_of(run, failure) if (each.file, each.line) not in shown]
        if tests and fix.startswith(_ONLY_AN_ECHO):
            behind, fix = [*tests, *behind], f"see why the test at line {tests[0].line} holds, and mend what it reads"
    locations = [*failure.locations[:1], *behind[: 4 - len(specs[:2])], *specs[:2], *guards, *failure.locations[1:]]
    if cause and cause.is_sure_of_fix:
        explanation = explanation.partition(" Possible causes")[0]
    explanation = (explanation + causes.staged(run, cause)).strip()
    if cause and (cause.links or cause.origin) and (fix.startswith(_ONLY_AN_ECHO) or cause.is_sure_of_fix):
        fix = causes.fix_for(cause) or _fix_at_the_cause(cause, failure) or fix
    if cause and cause.size and fix != cause.fix:
        fix = cause.size if fix.startswith(_ONLY_AN_ECHO) else f"{cause.size}, which gives that size. If so, {fix}"
    if fix.startswith(_ONLY_AN_ECHO) and (own := _OWN_ADVICE.search(failure.text)):
        fix = f"as the message says, {own['advice']}"
    if specs and fix.startswith(_ONLY_AN_ECHO):
        fix = (
            f"inside shard_map each array is one shard's part, as the specs at line {specs[0].line} cut it. Lay the "
            "arguments out for exactly that many shards, or name in the specs all the axes that they were laid out for"
        )
    return failure.finding(KIND, locations=locations, explanation=explanation, fix=fix, severity=severity)


def guards_of(run: History, failure: Failure) -> list[Location]:
    host = failure.hosts[0]
    moment = causes.Moment(host, failure.stack, failure.exceptions[host].time)
    return causes.locations(run, causes.of_guard(run, moment, failure.hosts))


def _is_about_shapes(failure: Failure) -> bool:
    text = failure.text.replace("traced array with shape", "")  # JAX's name for a tracer, whatever is wrong with it
    return failure.raised is not None and re.search(r"shape|size|length|dimension", text) is not None


def _cause(run: History, failure: Failure) -> Cause | None:
    """If other hosts have come through the line, what was different here. Otherwise, what the line was given."""
    host, stack = failure.hosts[0], failure.stack
    moment = causes.Moment(host, stack, failure.exceptions[host].time, failure.state.last_step_time)
    spared = [
        number for number, other in run.hosts.items() if not other.failure or failures.lost_contact(other.failure)
    ]
    alone = causes.of_failing_alone(run, moment, spared[0]) if spared else None
    if alone and alone.how == "value":
        return alone
    cause = causes.of_operands(run, moment, failure.hosts, failure.text)
    if alone:  # the others have gone another way, so this line may be wrong for any host that comes to it
        is_wrong = cause and cause.is_sure_of_fix and not alone.fix
        return dataclasses.replace(cause, links=[*cause.links, *alone.links[:1]]) if cause and is_wrong else alone
    if restored := causes.of_restart(run, moment, failure.hosts, failure.text):
        is_known = cause is not None and cause.is_sure_of_fix
        return dataclasses.replace(cause, links=[*restored.links, *cause.links]) if cause and is_known else restored
    is_a_librarys = stack.called is not None and stack.called.origin == "library"
    if is_a_librarys and not (cause and cause.fix) and (made := causes.of_object(run, moment, failure.hosts)):
        return Cause([*(cause.links if cause else ()), *made.links])
    return cause


def _fix_at_the_cause(cause: Cause, failure: Failure) -> str:
    parting = next((link for link in cause.links if link.note.startswith(PARTING_NOTE)), None)
    if cause.origin == causes.CAUGHT:
        return (
            "all hosts try this, and it works for only some, as with a lock or a file that one takes first. Let host "
            "0 alone do it, and send the outcome to the others with multihost_utils.broadcast_one_to_all. If it is a "
            "host's own threads that try it at once, put a lock around it"
        )
    if cause.origin == origins.RANK.name and (cause.how != "value" or (parting and not cause.is_through_data)):
        line = (parting or cause.links[0]).line
        needs = "do that on every host, or keep this line under the same test"
        if cause.how == "value":
            return f"the hosts part at line {line}, and this line needs what the others do there: {needs}"
        return (
            f"{_ONLY_AN_ECHO}, which only some hosts come to, by the test at line {line}. If it needs what the others "
            f"do there, {needs}"
        )
    if cause.origin == origins.OWN_DEVICES.name and any("Device(" in link.note for link in cause.links):
        return (
            "a device's id, and its place in a mesh, count over all hosts. For its place on this host, use "
            "enumerate(jax.local_devices())"
        )
    if cause.origin == origins.RANK.name and failure.raised and not _OF_A_FILE.search(failure.raised.type):
        return (
            "this host's share is one that the code cannot take. Divide the work so that every host gets a valid "
            "share, also where there are fewer items than hosts or they do not divide evenly: deal out records in "
            "place of whole files, or pad"
        )
    return ""


def advice(run: History, raised: Raised, hosts: list[int]) -> tuple[str, str]:
    """The explanation and the fix for an exception."""
    if raised.fate in _DROPPED:
        return _DROPPED[raised.fate]
    if raised.unwinding:
        explanation = "Its clean-up waits for something that will not come, so on a pod this error is never printed."
        return explanation, "mend the error at this line, and let the clean-up wait for other hosts only after success"
    if raised.type in ("SyntaxError", "IndentationError", "TabError"):
        return "Python cannot read this file.", "mend this line"
    if says(raised.message, "device-put-differs"):
        return (
            "JAX's comparison also fails for equal arrays of 64-bit floats, since it narrows one side to 32 bits, and "
            "for those that hold NaN.",
            "cast a float64 array to float32 first, or use jax.make_array_from_callback, which does not compare",
        )
    if raised.type == "ModuleNotFoundError" and not run.manifest.watched:
        return "", "install it where the job runs. For another environment: deskpod run -- path/to/python SCRIPT"
    stack = run.hosts[hosts[0]].stack(raised.stack)
    if known := _known_advice(run, raised, stack):
        return known
    if len(hosts) == len(run.hosts):
        if stack.frames and stack.frames[-1].origin == "jax" and says(raised.message, "wrong-device-count"):
            return (
                "Each host feeds only its own devices.",
                "split data by jax.local_device_count(), not jax.device_count()",
            )
        return "", "mend the error at this line"
    explanation = "On a pod this host waits in JAX's shutdown barrier, and the others hang at their next collective."
    if raised.type == "FileNotFoundError":
        return explanation, "if another host writes this file, wait for it with multihost_utils.sync_global_devices"
    if not any(run.matcher.head(other) for other in run.everyone - set(hosts)):
        return "The other hosts were not seen to get past this line, and may fail alike.", _ONLY_AN_ECHO
    return explanation, "mend the error at this line; look first at what is different on this host, such as its data"


def _known_advice(run: History, raised: Raised, stack: Stack) -> tuple[str, str] | None:
    """What `explain` would say of this exception."""

    def code(frame: Frame) -> str:
        return source.line(frame.line) if (source := run.source(frame.file)) else ""

    frames = [PrintedFrame(frame.file, frame.line, frame.function, code(frame)) for frame in stack.frames]
    sources = "\n".join(source.text for source in run.sources().values())
    if known := for_exception([f"{raised.type}: {raised.message}", *raised.causes], frames, sources):
        return f"In short: {known.summary}. {known.explanation}".strip(), known.fix
    return None


class FailureCheck(Check):
    """Groups the hosts that have failed in the same way.

    An exception that has not ended its host stops the job only once the host is seen to be unable to go on.
    """

    reads = (Raised, Exited)
    needs_launches = False

    def start(self, run: History) -> None:
        self._failed: dict[int, Raised | Exited] = {}
        self._dropped: dict[Hashable, dict[int, Raised]] = {}
        self._dead_threads: dict[int, Raised] = {}  # the latest
        self._explained: set[Hashable] = set()
        self._unexplained: set[Hashable] = set()
        """Failures whose kind the user has silenced. A job that has died cannot pass, so they get this kind."""

    def observe(self, host: int, event: Event) -> None:
        if failure := self.run.hosts[host].failure:
            self._failed[host] = failure
        elif isinstance(event, Raised) and event.fate in _DROPPED:
            self._dropped.setdefault(self._manner(host, event), {}).setdefault(host, event)
            if event.fate == "thread":
                self._dead_threads[host] = event

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        stuck = {h: death for h, death in self._dead_threads.items() if self._is_starved(h, death, now, final)}
        stuck |= {h: error for h in self.run.hosts if (error := self._hidden_error(h, now, final))}
        groups = self._groups({**stuck, **self._behind_the_driver(self._failed)})
        for key, dropped in self._dropped.items() if final else ():
            if key not in self._unexplained and any(event.loses_work for event in dropped.values()):
                groups.setdefault(key, dict(dropped))
        self._explained = set(groups)
        for key, group in groups.items():
            first = group[min(group)]
            kind = first.type if isinstance(first, Raised) else ""
            yield Fault(
                min(event.time for event in group.values()),
                functools.partial(self._explain, key, group),
                functools.partial(self._unexplained.add, key),
                is_consequence=failures.lost_contact(first),
                is_assertion=kind == "AssertionError",
                patience=_SECONDS_FOR_A_WRITER
                if kind in _OF_A_MISSING_FILE and group.keys() <= self._failed.keys()
                else 0,
            )

    def _behind_the_driver(self, failed: dict[int, Raised | Exited]) -> Mapping[int, Raised | Exited]:
        """Ray's driver, which counts as host 0, raises what a worker has raised, with neither its line nor its host."""
        if 0 not in failed or not self.run.is_rays:
            return failed
        said = failures.text_of(failed[0])
        sent = {number: host.sent for number, host in self.run.hosts.items() if host.sent}
        passed_on = {
            host: error
            for host, error in sent.items()
            if f"RayTaskError({error.type})" in said or f"{error.type}: {failures.first_line(error.message)}" in said
        }
        return {**{host: event for host, event in failed.items() if host}, **passed_on} if passed_on else failed

    def _has_timed_out(self, final: bool) -> bool:
        return final and self.run.manifest.ending == "timeout"

    def _is_starved(self, host: int, death: Raised, now: float, final: bool) -> bool:
        sample = self.run.hosts[host].sample
        if sample is None or sample.waits_for != "thread" or sample.is_starved is False:
            return False
        return self._has_timed_out(final) or now - max(sample.time, death.time) > _BLOCKED_SECONDS

    def _hidden_error(self, number: int, now: float, final: bool) -> Raised | None:
        """An exception that is not printed, because the host's clean-up does not end."""
        run, host = self.run, self.run.hosts[number]
        if not (error := host.unwinding) or host.failure or not (sample := host.sample) or not sample.is_unwinding:
            return None
        if self._has_timed_out(final) or (error.unwinding == "fatal" and now - sample.time > _BLOCKED_SECONDS):
            return error
        samples = [(each.sample, run.matcher.head(other)) for other, each in run.hosts.items()]
        all_wait = all(
            (step and step.is_last) or (seen and seen.waits_for and now - seen.time > _ALL_BLOCKED_SECONDS)
            for seen, step in samples
        )
        return error if all_wait and sample.waits_for == "peer" else None

    def _manner(self, host: int, event: Raised | Exited) -> Hashable:
        if isinstance(event, Raised):
            stack = self.run.hosts[host].stack(event.stack)
            if event.fate == "future":  # heard of when it is collected, wherever the event loop then is
                return event.type, stack.place
            return event.type, stack.site
        return event.status, failures.lost_contact(event)

    def _groups(self, events: Mapping[int, Raised | Exited]) -> dict[Hashable, dict[int, Raised | Exited]]:
        alike = hostsets.group_hosts(events, lambda host: self._manner(host, events[host]))
        return {key: {host: events[host] for host in hosts} for key, hosts in alike.items()}

    def _explain(self, key: Hashable, group: Mapping[int, Raised | Exited]) -> Finding:
        run = self.run
        finding = explain(run, Failure(run, group)) if key in self._unexplained else self.explain_failure(run, group)
        first, host = group[min(group)], min(group)
        if isinstance(first, Raised) and first.unwinding:
            finding.followed.append(f"host {host}'s clean-up was left {waits.status_of(run, host).text(run)}")
            finding.locations = places.distinct(
                [*finding.locations, *places.at(run, run.hosts[host].seen_at, group, "the clean-up waits here")]
            )[:MOST_LOCATIONS]
        elif isinstance(first, Raised) and first.fate in _DROPPED and finding.kind != KIND.name:
            finding.followed.append(f"it was raised in {failures.DROPPED_BY[first.fate]}, and Python went on")
        waiting = {host: step for host in run.everyone - self._failed.keys() if (step := run.matcher.head(host))}
        stuck = [host for host, step in waiting.items() if not step.is_last and step.group & group.keys()]
        for doing, hosts in list(hostsets.group_hosts(stuck, lambda h: waits.status_of(run, h).text(run)).items())[:2]:
            finding.followed.append(f"{hostsets.hosts_that(hosts, 'was', 'were')} left {doing}")
        return finding

    def warnings(self) -> Iterable[Finding]:
        has_failed = bool(self._failed)  # and so has its threads and its children, most likely
        for key, group in self._dropped.items():
            if key not in self._explained and not has_failed and not failures.lost_contact(group[min(group)]):
                yield _finding(self.run, Failure(self.run, group), "warning")
