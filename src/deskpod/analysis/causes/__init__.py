"""Follows a fault back to its cause in the user's code. The checks call this as they build a finding.

It goes by the hosts' trails, which say what really ran and with which values. Without them, as before Python 3.12 and
under `watch`, it reads the source and says what may have.
"""

import ast
import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from deskpod.analysis import origins, places
from deskpod.analysis.call_stack import EMPTY, Stack
from deskpod.analysis.causes import (
    clock_tests,
    elements,
    left_out,
    operands,
    placements,
    refusals,
    repeats,
    restarts,
    specs,
)
from deskpod.analysis.causes.differences import CAUGHT as CAUGHT
from deskpod.analysis.causes.differences import Differences, link_at
from deskpod.analysis.causes.partings import Stretch, has_raised
from deskpod.analysis.history import History
from deskpod.analysis.trails import Trail, Trails, Visit
from deskpod.findings import PARTING_NOTE, Location
from deskpod.record.causes import Cause, FirstRun, Link
from deskpod.record.events import Frame
from deskpod.record.trail_file import Value

_HOLDS_KEYS = re.compile(r"key<|uint32\[\d+,2\]")


@dataclass(frozen=True)
class Moment:
    """Where a host was at some time, and when it had last met the others."""

    host: int
    stack: Stack
    time: float
    since: float = 0.0
    is_first: bool = False
    """Whether it stands for the first time at which the host came there, and not the last."""

    def visit(self, trail: Trail, frame: Frame | None = None) -> Visit | None:
        frame = frame or self.stack.place
        if frame is None:
            return None
        if self.is_first:
            return trail.first_visit_at(frame.file, frame.line)
        return trail.visit_at(frame.file, frame.line, self.time)


def _from_trails(run: History, question: str, answer: Callable[[Trails], Cause | None]) -> Cause | None:
    """The record keeps each answer, so that `deskpod report` gives it too."""
    try:
        if question not in run.manifest.causes and run.trails and (cause := answer(run.trails)):
            run.manifest.causes[question] = cause
    except Exception as error:  # the finding stands without its cause
        logging.getLogger(__name__).debug("a cause cannot be followed", exc_info=True)
        run.failed_search = repr(error)[:200]
    return run.manifest.causes.get(question)


def _question(about: str, *moments: Moment) -> str:
    return " ".join([about, *(f"{moment.host}@{moment.time:.6f}" for moment in moments)])


def _steps_of(run: History) -> Callable[[Visit], bool]:
    """Tells the visits at which hosts meet."""
    lines: dict[str, set[int]] = {}
    for frame in (frame for stack in run.step_stacks for frame in stack.user_frames):
        lines.setdefault(frame.file, set()).add(frame.line)
    return lambda visit: any(visit.statement.has_line(line) for line in lines.get(visit.statement.file, ()))


def _compare(run: History, trails: Trails, one: Moment, other: Moment) -> tuple[Differences, Trail, Trail] | None:
    first, second = trails.of(one.host), trails.of(other.host)
    if first is None or second is None:
        return None
    names = f"host {one.host}", f"host {other.host}"
    return Differences((first, second), (one.host, other.host), names, _steps_of(run)), first, second


def of_parting(run: History, one: Moment, other: Moment) -> Cause | None:
    """Why two hosts are at different places. The first link is the statement after which they parted."""

    def answer(trails: Trails) -> Cause | None:
        if not (compared := _compare(run, trails, one, other)):
            return None
        stretches = []
        for moment, trail in zip((one, other), compared[1:], strict=True):
            visit = moment.visit(trail)
            if visit is None and moment.stack.is_users:
                return None
            stretches.append(Stretch(trail, trail.number_at(moment.since), trail.number_at(moment.time), visit))
        return compared[0].of_ways((stretches[0], stretches[1]))

    found = _from_trails(run, _question("parting", one, other), answer)
    found = found or guard_of(run, one.stack, [one.host], other.stack)
    if found or any(frame.file.endswith("/threading.py") for frame in one.stack.frames[:1]):
        return found  # a thread's stack does not show whether its host is under the other's branch too
    return guard_of(run, other.stack, [other.host])


def guard_of(run: History, stack: Stack, hosts: list[int], elsewhere: Stack | None = None) -> Cause | None:
    """The branch or loop that has sent these hosts here, by the source alone.

    It is one that depends on the host. Failing that, it is the nearest that the hosts `elsewhere` are not inside of.
    """
    sources = [(frame, source) for frame in stack.user_frames if (source := run.source(frame.file))]
    for frame, source in sources:
        if guard := source.guard_of(frame):
            origin = f", through {guard.origin}" if guard.origin not in ("", origins.RANK.name) else ""
            link = Link(frame.file, guard.line, hosts, f"this depends on the host{origin}")
            return Cause([link], "loop" if guard.is_loop else "branch", origin=guard.origin)
    for frame, source in sources if elsewhere else ():
        theirs = [each for each in elsewhere.user_frames if each.file == frame.file] if elsewhere else []
        if guard := source.guard_apart(frame, theirs):
            link = Link(frame.file, guard.line, hosts, "the hosts may have parted here")
            return Cause([link], "loop" if guard.is_loop else "branch")
    return None


def of_poll(run: History, moment: Moment, loop: Frame) -> Cause | None:
    """The line that turns a host away, in the function that its loop's test calls."""

    def answer(trails: Trails) -> Cause | None:
        trail = trails.of(moment.host)
        heads = (each for each in reversed(trail.visits if trail else []) if each.statement.file == loop.file)
        head = next((each for each in heads if each.statement.line == loop.line and each.inner), None)
        if head is None:
            return None
        refused = next(filter(has_raised, head.inner), head.inner[-1])
        return Cause([link_at(refused.statement, [moment.host], "and is turned away here")])

    return _from_trails(run, _question("poll", moment), answer)


def of_clock_test(run: History, file: str, line: int) -> Cause | None:
    """Where a test has got this host's own time from, if it has. Host 0 may rightly be the one that reads it."""
    hosts = sorted(run.hosts)

    def answer(trails: Trails) -> Cause | None:
        trail = trails.of(hosts[-1])
        test = trail.first_visit_at(file, line) if trail else None
        return clock_tests.of_test(trail, test, hosts) if trail and test else None

    return _from_trails(run, f"clock {file}:{line}", answer)


def of_value(
    run: History,
    moments: Sequence[Moment],
    frames: Iterable[Frame],
    hint: str = "",
    guess: bool = False,
    of_shape: bool = False,
) -> Cause | None:
    """Where something that differs between hosts has come from, which one of these places has used.

    `moments` are of hosts that differ. `hint` has its name or its value on the first of them, if that is known. With
    `of_shape`, arrays differ only if their shapes do.
    """
    frames = list(frames)

    def is_wanted(path: str, value: Value) -> bool:
        is_named = any(word == path or word.startswith((f"{path}.", f"{path}[")) for word in hint.split())
        return is_named or (len(value.text) > 2 and value.text.strip("'") in hint)

    def answer(trails: Trails) -> Cause | None:
        if not (compared := _compare(run, trails, *moments[:2])):
            return None
        for trail in compared[1:] if of_shape else ():
            trail.ignore_contents()
        for frame in frames:
            one, other = (moment.visit(trail, frame) for moment, trail in zip(moments, compared[1:], strict=False))
            if one and other and (cause := compared[0].of_values((one, other), is_wanted)):
                if of_shape:  # it is decided on the way, and the start only says why the data differs
                    del cause.links[3:-1]
                return cause
        return None

    if len(moments) > 1 and (found := _from_trails(run, _question("value", *moments[:2]), answer)):
        return found
    for frame in frames:
        source = run.source(frame.file)
        if source and (suspect := source.suspect_at(frame, guess)):
            hosts = [moment.host for moment in moments]
            links = [Link(frame.file, line, hosts, f"`{name}` is set here") for name, line in suspect.lines]
            if links and suspect.origin:
                links[-1].note += f", from {suspect.origin}"
            return Cause(links, "value", suspect.name, suspect.origin)
    return None


def of_failing_alone(run: History, failing: Moment, spared: int) -> Cause | None:
    """What was different for a host that has raised, from another that has come through that line or avoided it."""

    def answer(trails: Trails) -> Cause | None:
        compared = _compare(run, trails, failing, dataclasses.replace(failing, host=spared))
        if not compared or not (visit := failing.visit(compared[1])):
            return None
        differences, own, other = compared
        if (twin := other.counterpart(visit, own)) is not None:
            return differences.of_values((visit, twin), lambda path, value: False)
        return differences.of_ways((Stretch(own, end=visit.number + 0.5, at=visit), Stretch(other)))

    return _from_trails(run, _question(f"alone {spared}", failing), answer)


def first_run(run: History) -> FirstRun:
    trail = run.trails.of(0) if run.trails else None
    return restarts.readings_in(trail) if trail else {}


def of_fresh_start(run: History, stack: Stack, argument: ast.expr) -> Cause | None:
    """The state behind an argument of a restart's first launch at a line that is as at the very start."""

    def answer(trail: Trail, visit: Visit) -> Cause:
        return restarts.begun_afresh(trail, visit, argument, run.first_run, list(run.hosts))

    about = f"afresh {argument.lineno}:{argument.col_offset}"
    return _of_visit(run, Moment(0, stack, 0.0, is_first=True), about, answer) if run.manifest.is_restart else None


def of_swallowed_error(run: History) -> Cause | None:
    return _of_restarts_own_lines(run, "swallowed", restarts.swallowed)


def of_skipping(run: History) -> Cause | None:
    return _of_restarts_own_lines(run, "skipping", restarts.skipping)


def _of_restarts_own_lines(
    run: History, about: str, find: Callable[[Trail, FirstRun, list[int]], Cause | None]
) -> Cause | None:
    def answer(trails: Trails) -> Cause | None:
        trail = trails.of(0)
        return find(trail, run.first_run, list(run.hosts)) if trail and run.first_run else None

    return _from_trails(run, about, answer) if run.manifest.is_restart else None


def of_restart(run: History, moment: Moment, hosts: list[int], message: str) -> Cause | None:
    """What a statement was given after a restart, that it never got in the first run."""

    def answer(trail: Trail, visit: Visit) -> Cause | None:
        return restarts.of_restart(trail, visit, message, run.first_run, hosts)

    return _of_visit(run, moment, "restart", answer) if run.manifest.is_restart else None


def of_operands(run: History, moment: Moment, hosts: list[int], message: str) -> Cause | None:
    """Where the arrays that a statement has failed on got their shardings and shapes."""

    def answer(trail: Trail, visit: Visit) -> Cause:
        return refusals.of_refusal(trail, visit, message, hosts, run.manifest.pod)

    if found := _of_visit(run, moment, "operands", answer):
        return found
    place = moment.stack.place
    source = run.source(place.file) if place and "shard" in message.lower() else None
    return operands.by_source(source, place, hosts) if source and place else None


def of_free_result(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """The `jit` that was to gather what a statement reads, and has left its sharding to the compiler."""
    return _of_visit(run, moment, "free", lambda trail, visit: placements.of_free_result(trail, visit, hosts))


def of_device(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """Where the device was chosen that a statement has put data on."""

    def answer(trail: Trail, visit: Visit) -> Cause | None:
        return operands.maker_of(trail, visit, lambda name, value: "Device(" in value.text, hosts)

    return _of_visit(run, moment, "device", answer)


def of_device_list(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """Where the devices of all hosts were listed, for a statement that can use only the host's own."""
    return _of_visit(run, moment, "devices", lambda trail, visit: operands.lister_of_devices(trail, visit, hosts))


def of_rows(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """Where the rows of a batch were chosen."""
    return _of_visit(run, moment, "rows", lambda trail, visit: operands.choosers_of_rows(trail, visit, hosts))


def of_keys(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """Where the random keys were made that a launch is given."""

    def answer(trail: Trail, visit: Visit) -> Cause | None:
        for name, value, source in operands.inputs_of(trail, visit, math.inf):
            if source and _HOLDS_KEYS.match(value.text):
                return Cause([link_at(source.statement, hosts, f"`{name}` comes from here")])
        return None

    return _of_visit(run, moment, "keys", answer)


def of_change(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """The lines that have worked for a statement only late in the run."""

    def answer(trails: Trails) -> Cause | None:
        trail, place = trails.of(moment.host), moment.stack.place
        return repeats.of_late_lines(trail, place, hosts) if trail and place else None

    return _from_trails(run, _question("change", moment), answer)


def of_data(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """The last lines that have worked on the arrays which a statement is given."""
    return _of_visit(run, moment, "data", lambda trail, visit: operands.makers_of_data(trail, visit, hosts))


def of_input_sharding(run: History, moment: Moment, name: str, axes: list[str], hosts: list[int]) -> Cause | None:
    """Where the spec is written that splits an input of a launch along these axes."""

    return _of_visit(run, moment, f"sharding {name}", lambda trail, at: specs.of_input(trail, at, name, axes, hosts))


def was_followed(run: History) -> bool:
    return _from_trails(run, "followed", lambda trails: Cause() if trails.file_of(0) else None) is not None


def of_last_rows(run: History, moment: Moment, fed: left_out.Pass) -> Cause | None:
    """The rows that a pass over some data has not come to. `moment` is that of its first launch."""

    def answer(trails: Trails) -> Cause | None:
        own, other = trails.of(moment.host), trails.of(max(run.hosts))
        if not (own and other and (visit := moment.visit(own))):
            return None
        return left_out.of_last_rows((own, other), visit, fed, sorted(run.hosts), _steps_of(run))

    return _from_trails(run, _question("last rows", moment), answer)


def of_own_part(run: History) -> Cause | None:
    """A number that host 0 alone reports, where the last host has another."""
    hosts = min(run.hosts), max(run.hosts)

    def answer(trails: Trails) -> Cause | None:
        compared = _compare(run, trails, Moment(hosts[0], EMPTY, 0), Moment(hosts[1], EMPTY, 0))
        return left_out.of_own_part(compared[0], compared[1:], hosts, _steps_of(run)) if compared else None

    return _from_trails(run, "own part", answer)


def of_guard(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """The branch that has led all hosts to a statement."""
    return _of_visit(run, moment, "guard", lambda trail, visit: operands.decider(trail, visit, hosts))


def of_object(run: History, moment: Moment, hosts: list[int]) -> Cause | None:
    """Where the object was made whose method a statement has called."""

    def answer(trail: Trail, visit: Visit) -> Cause | None:
        return operands.maker_of(trail, visit, operands.is_called_on(visit), hosts)

    return _of_visit(run, moment, "object", answer)


def _of_visit(run: History, moment: Moment, about: str, answer: Callable[[Trail, Visit], Cause | None]) -> Cause | None:
    """Answers a question about one host's visit, if its trail has that."""

    def from_visit(trails: Trails) -> Cause | None:
        trail = trails.of(moment.host)
        visit = moment.visit(trail) if trail else None
        return answer(trail, visit) if trail and visit else None

    return _from_trails(run, _question(about, moment), from_visit)


def first_element(run: History, digests: Mapping[int, str]) -> Cause | None:
    question = " ".join(["element", *(f"{host}:{digest[:8]}" for host, digest in sorted(digests.items()))])
    return _from_trails(run, question, lambda trails: elements.first_differing_element(trails.scratch, digests))


def locations(run: History, cause: Cause | None, most: int = 3) -> list[Location]:
    """A long way back keeps its first link, where the hosts parted, and its last ones, which are the cause."""
    links = cause.links if cause else []
    partings = [link for link in links[1:] if link.note.startswith(PARTING_NOTE)]
    kept = [*links[:1], *partings[-1:]]
    kept += [link for link in reversed(links) if link not in kept]
    found = []
    for link in (link for link in links if link in kept[:most]):
        location = places.line_of(run, link.file, link.line, link.hosts, link.note)
        found.append(dataclasses.replace(location, function=link.function, source=location.source or link.source))
    return found


def staged(run: History, cause: Cause | None) -> str:
    """A sentence on the difference between the hosts that deskpod has made, if that has brought the fault out."""
    what = origins.named(cause.origin).staged if cause else ""
    if not what or run.manifest.seed is None:
        return ""
    return f" deskpod {what}, as real machines do; --seed {run.manifest.seed} repeats that."


def fix_for(cause: Cause | None) -> str:
    return (cause.fix or origins.named(cause.origin).fix) if cause else ""
