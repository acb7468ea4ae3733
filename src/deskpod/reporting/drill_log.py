"""Says what each drill did, and joins a run's report with that of its restart.

`checker` feeds it, in the launcher. A drill that never happened is a problem, since the run would otherwise pass
untested.
"""

import ast
import dataclasses
import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from deskpod.analysis import causes, places, resumed_state
from deskpod.analysis.call_stack import Stack
from deskpod.analysis.check import EventReader, first_place
from deskpod.analysis.history import History
from deskpod.checks import resume_differs
from deskpod.findings import Location, Progress, Report, States
from deskpod.findings.silence import Rule
from deskpod.record.drills import Drill
from deskpod.record.events import NAMELESS, BarrierEntered, Drilled, Event, FileUsed, Launched, StateSeen
from deskpod.reporting import failed_restart
from deskpod.reporting.not_checked import NO_REPLAY, UNFINISHED, WITHOUT_COMPILE

_VALUES = "whether the job resumed with the right values (add --numbers)"
_FUNCTIONS_NAMED = 5
_MOST_PATHS = 2048


def _name_of(run: History, host: int, launch: Launched) -> str:
    """As a drill names it: a pmap or a lambda by the variable through which it is called."""
    state = run.hosts[host]
    program = state.programs[launch.program]
    if not program.function.startswith(NAMELESS):
        return program.function.rpartition(".")[2]
    return places.function_name(run, program.function, program.defined_at, state.stack(launch.stack)).rpartition(".")[2]


class DrillLog(EventReader):
    """Notes where each drill struck, and counts the launches of the hosts that drills name."""

    def start(self, run: History) -> None:
        self.reads = (Drilled, Launched) if run.manifest.drills else ()
        self._launches: dict[int, Counter[str]] = {drill.host: Counter() for drill in run.manifest.drills}
        self._places: dict[int, str] = {}

    def observe(self, host: int, event: Event) -> None:
        state = self.run.hosts[host]
        if isinstance(event, Drilled):
            self._places[event.index] = places.position(self.run, state.stack(event.stack))
        elif isinstance(event, Launched) and host in self._launches and event.program in state.programs:
            self._launches[host][_name_of(self.run, host, event)] += 1

    def done(self) -> Iterator[str]:
        manifest = self.run.manifest
        if manifest.directories:
            yield "each host had its own working directory. What it wrote there is in the record, under directories/"
        for index, drill in enumerate(manifest.drills):
            if (place := self._places.get(index)) is not None:
                yield self._describe(drill, f"{drill.moment} ({place})" if place else drill.moment)

    def _describe(self, drill: Drill, moment: str) -> str:
        if drill.action == "delay":
            return f"host {drill.host} was delayed by {drill.seconds:g} s at {moment}"
        if drill.action == "kill":
            return f"host {drill.host} was killed at {moment}{self._after_the_kill()}"
        manifest = self.run.manifest
        outcome = f", and the job was killed {drill.seconds:g} s later" if manifest.killed else ""
        if not outcome and manifest.ending == "drilled" and manifest.ended and manifest.preempted:
            outcome = f", and after {manifest.ended - manifest.preempted:.0f} s the job ended within its notice"
        others = ", as did all the others," if manifest.preempts_all else ""
        return f"host {drill.host} got SIGTERM{others} at {moment}{outcome}"

    def _after_the_kill(self) -> str:
        manifest = self.run.manifest
        if not manifest.lost:
            return ""
        if manifest.killed:
            return ". The job is recoverable, but the other hosts failed with it"
        return ", and the other hosts went on" + (" to the end" if manifest.ending == "drilled" else "")

    def missed(self) -> Iterator[str]:
        """A run that was asked for a drill must not pass without it."""
        for index, drill in enumerate(self.run.manifest.drills):
            if index not in self._places and self.run.manifest.ending in ("finished", "drilled"):
                counts = self._launches[drill.host]
                made = ", ".join(f"{count} of `{name}`" for name, count in counts.most_common(_FUNCTIONS_NAMED))
                yield (
                    f"--{drill.action} never happened: host {drill.host} did not reach {drill.moment}. "
                    f"It made {counts.total()} that span hosts" + (f": {made}" if made else "")
                )

    def unchecked(self) -> Iterator[str]:
        manifest = self.run.manifest
        if manifest.lost and not manifest.killed:
            yield "a host's coming back, and a collective that hangs on the lost host: here each fails at once"
        elif manifest.ending == "drilled" and not manifest.restarts:
            yield "whether the job resumes (add --restart)"
        if manifest.directories:
            yield "files outside the working directory, which the hosts still share"


class ProgressLog(EventReader):
    """Counts host 0's launches, and notes how many a path's writer had made when it was saved."""

    def start(self, run: History) -> None:
        is_needed = run.manifest.restarts or run.manifest.is_restart
        self.reads = (Launched, BarrierEntered, FileUsed, StateSeen, Drilled) if is_needed else ()
        self.hears_survivors = False
        """Whether their writes after the kill are real, as they are not in overtime."""

        self.progress = Progress(run.manifest.began) if self.reads else None
        for drill in run.manifest.drills:
            if self.progress and drill.action != "delay":
                self.progress.named = drill.function
                self.progress.killed_at = drill.launch if drill.action == "kill" else 0
        self._seen = Counter[tuple[int, str, str]]()
        self._launches = defaultdict[int, Counter[str]](Counter)
        self._begun: dict[str, dict[str, int]] = {}  # a checkpoint gets its name long after it was begun
        self._launched_at: dict[str, Stack] = {}
        self._at_barrier: dict[str, int] | None = None

    def observe(self, host: int, event: Event) -> None:
        assert self.progress
        progress, program = self.progress, self.run.hosts[host].programs.get(getattr(event, "program", 0))
        if isinstance(event, StateSeen):
            self._add_state(progress, host, event)
        elif isinstance(event, Drilled):
            self.hears_survivors = not event.then
        elif isinstance(event, FileUsed):
            self._note_use(progress, host, event)
            if event.how == "read" and len(progress.read) < _MOST_PATHS:
                path = self._name(event.path)
                if path not in progress.saved:  # a restart may read what it has just written
                    progress.read.append(path)
            elif event.how == "look" and len(progress.looked_for) < _MOST_PATHS:
                progress.looked_for.append(self._name(event.path))
            elif event.how in ("list", "glob") and len(progress.listings) < _MOST_PATHS:
                pattern = event.path if event.how == "glob" else os.path.join(glob.escape(event.path), "*")
                for line in places.at(self.run, self.run.hosts[host].stack(event.stack), self.run.hosts)[:1]:
                    progress.listings.setdefault(self._name(pattern), line)
            elif event.how in ("make", "write", "publish"):
                # A thread saves what the main thread handed it, at the barrier with which such a save begins.
                own = progress.launches | self._launches[host]  # host 0's events may be read sooner or later
                now = self._at_barrier if event.background and self._at_barrier is not None else own
                if (
                    progress.killed_at and now.get(progress.named, 0) >= progress.killed_at
                ):  # which never came to an end
                    now = now | {progress.named: progress.killed_at - 1}
                path = self._name(event.path)
                self._begun[path] = self._begun.pop(self._name(event.source), dict(now))
                if event.how != "make":
                    progress.saved[path] = self._begun[path]
                for paths in (self._begun, progress.saved):
                    if len(paths) > _MOST_PATHS:
                        del paths[next(iter(paths))]
        elif isinstance(event, Launched) and event.barrier is None:
            name = _name_of(self.run, host, event) if program else ""
            if program and (program.defined_at or program.function.startswith(NAMELESS) or name == progress.named):
                self._launches[host][name] += 1
                if host == 0:
                    progress.operands[name] = len(program.operands)
                    progress.launches[name] = self._launches[host][name]
        elif host == 0 and not getattr(event, "background", False):
            self._at_barrier = dict(progress.launches)

    def _note_use(self, progress: Progress, host: int, event: FileUsed) -> None:
        run, path = self.run, places.short_path(self.run, re.sub(r"^host-\d+/", "", self._name(event.path)))
        if event.how in ("read", "look"):
            progress.last_used[host] = path
            is_new_look = event.how == "look" and path not in progress.guards and len(progress.guards) < _MOST_PATHS
            if is_new_look and (guard := resumed_state.guard(run, run.hosts[host].stack(event.stack))):
                progress.guards[path] = guard
            if event.how == "read" and (path in progress.readers or len(progress.readers) < _MOST_PATHS):
                progress.readers[path] = sorted({*progress.readers.get(path, ()), host})
        elif event.how in ("make", "write", "publish"):
            stack = run.hosts[host].stack(event.stack)
            line = places.at(run, stack, []) if stack.is_users else [Location("", 0, [])]
            written = progress.written.setdefault(path, line[0])
            written.hosts = sorted({*written.hosts, host})
            if len(progress.written) > _MOST_PATHS:
                del progress.written[next(iter(progress.written))]

    def finished(self) -> Progress | None:
        if self.progress and self.run.manifest.restarts:
            self.progress.readings = causes.first_run(self.run)
        if self.progress and self.progress.states:
            for function, states in self.progress.states.items():
                stack = self._launched_at[function]
                programs = (each for each in self.run.hosts[0].programs.values() if each.function == function)
                states.has_gradient = any(map(self.run.has_gradient, programs))
                for name, argument in resumed_state.arguments(self.run, stack, states.names).items():
                    if isinstance(argument, ast.Name):
                        states.variables[name] = argument.id
                    states.afresh[name] = causes.locations(self.run, causes.of_fresh_start(self.run, stack, argument))
            self.progress.swallowed = causes.locations(self.run, causes.of_swallowed_error(self.run))
            self.progress.skipping = causes.locations(self.run, causes.of_skipping(self.run))
            self.progress.unrestored = list(resumed_state.unrestored(self.run))
            self.progress.restoring = list(resumed_state.restoring(self.run))
            self.progress.saving = list(resumed_state.saving(self.run))
            self.progress.is_unseeded = resumed_state.is_unseeded(self.run)
        return self.progress

    def _name(self, path: str) -> str:
        """Under `--separate-dirs`, a path is named as in the record, from its host's folder on."""
        directories = self.run.manifest.directories
        return path.removeprefix(directories + os.sep) if directories else path

    def _add_state(self, progress: Progress, host: int, event: StateSeen) -> None:
        run, progress.states = self.run, progress.states or {}
        if event.function not in progress.states:
            stack = self._launched_at[event.function] = run.hosts[host].stack(event.stack)
            called, loop = places.at(run, stack, run.hosts), resumed_state.loop_around(run, stack)
            starts = resumed_state.starts(run, stack, event.names)
            progress.states[event.function] = States(event.names, called, len(run.hosts), event.counters, starts, loop)
            progress.states[event.function].totals = event.totals
        states, key = progress.states[event.function], (host, event.function, event.side)
        launches = states.inputs if event.side == "inputs" else states.outputs
        launches += [{}] * (len(launches) == self._seen[key])
        launches[self._seen[key]][host] = event.sums
        self._seen[key] += 1


def _step_of(before: Progress, after: Progress) -> str:
    """The function whose launches are counted: the one that a drill names, or else the largest that is repeated."""
    if before.named in before.launches:
        return before.named
    return max(
        before.launches,
        key=lambda name: (
            before.launches[name] > 1,
            before.operands.get(name, 0),
            name in after.launches,
            before.launches[name],
        ),
    )


def _resumption(
    before: Progress, after: Progress, has_failed: bool, directory: str, steps: dict[str, int]
) -> Iterator[str]:
    """Says where the restart resumed: by `steps`, which its values show, or else by the first run's files it read."""
    if not before.launches:
        return
    function = _step_of(before, after)
    made = before.launches[function]
    if function == before.named and before.killed_at:  # the other hosts may have launched more, to no end
        made = min(made, before.killed_at - 1)
    if has_failed and function not in after.launches:
        yield f"it did not resume: the restart failed before it had launched `{function}`"
        return
    if function not in after.launches:
        yield f"the restart never launched `{function}`: the job had finished, or takes itself for finished"
        return
    if steps and not any(steps.values()):
        yield f"it did not resume: it began from the first step, and so lost all {made} launches of `{function}`"
        return
    read = [path for path in before.saved if any(f"{each}/".startswith(f"{path}/") for each in after.read)]
    # Orbax also reads a save that was cut short, only to remove it.
    read = [path for path in read if ".orbax-checkpoint-tmp" not in path]
    if not read:
        yield f"it read none of the first run's files through Python, so {made} launches of `{function}` may be lost"
        return
    # An index that names a checkpoint may be newer than it, and a log too. Which of them holds the state is not known.
    series: dict[str, tuple[int, str]] = {}
    for path in sorted(read, key=lambda each: (before.saved[each].get(function, 0), -len(each))):
        name = path.removeprefix(directory + os.sep)
        series[re.sub(r"\d+", "", name)] = (before.saved[path].get(function, 0), name)
    shortest = dict(sorted(series.values(), key=lambda each: -len(each[1])))  # for each launch
    latest = max(shortest)
    earliest = min((launch for launch in shortest if launch), default=0)
    if step := steps.get(function):  # a thread may write a checkpoint some launches after it was taken
        shortest[step] = shortest[min(shortest, key=lambda launch: (launch < step, abs(launch - step)))]
        latest = earliest = step
    if not latest:
        yield f"it read only {shortest[0]}, from before the first launch, so {made} of `{function}` may be lost"
        return
    made = max(made, latest)
    resumed = f"it resumed from {shortest[latest]}, saved after launch {latest} of `{function}`"
    if earliest == latest:
        yield f"{resumed}, and so lost {made - latest} of {made} launches"
    else:
        yield (
            f"{resumed}, or from {shortest[earliest]}, saved after launch {earliest}. It read both, and so lost "
            f"{made - latest} to {made - earliest} of {made} launches"
        )


def _without_a_step(after: Report, step: str) -> resume_differs.Outcome:
    """It takes the place of what the restart's own report has made of that."""
    what = f"resuming `{step}`: the restart never launched it. If the job had finished, stop it earlier"
    after.problems = [problem for problem in after.problems if NO_REPLAY not in problem]
    after.not_checked = [each for each in after.not_checked if each != NO_REPLAY]
    return resume_differs.Outcome([], [what], [what], {})


def after_restart(before: Report, after: Report, directory: str, ignore: list[str]) -> Report:
    """Joins the report of a run that a drill ended with that of its restart, which may be on another pod."""
    repeated = {(finding.kind, first_place(finding)) for finding in after.findings}
    unchecked_before = [what for what in before.not_checked if what not in (UNFINISHED, *WITHOUT_COMPILE.values())]
    restart = f"the job was restarted after {before.run.seconds:.1f} s, on {after.run.pod}"
    resumed = []
    outcome = resume_differs.Outcome([], [] if before.progress and before.progress.states else [_VALUES], [], {})
    if before.progress and after.progress:
        step = _step_of(before.progress, after.progress) if before.progress.launches else ""
        if before.progress.states and after.progress.states:
            outcome = resume_differs.compare(before.progress, after.progress, step)
        seconds = after.progress.began + after.run.seconds - before.progress.began
        has_failed = any(finding.severity == "error" for finding in after.findings)
        resumed = [*_resumption(before.progress, after.progress, has_failed, directory, outcome.steps)]
        if has_failed:
            failed_restart.explain(before, after)
        else:
            outcome.findings.extend(resume_differs.older_checkpoint(before.progress, after.progress, step))
            if (resumed_after := outcome.steps.get(step)) and not outcome.findings:
                outcome.findings.extend(
                    resume_differs.counted_anew(before.progress, after.progress, step, resumed_after)
                )
        if step and step not in after.progress.launches and not has_failed:
            outcome = _without_a_step(after, step)
        failed_restart.explain_equal_rows(before, after)
        resumed.append(f"the whole drill took {seconds:.1f} s")
    differences, unchecked, unmet, _ = outcome
    silenced = [finding for finding in differences if any(Rule.parse(rule).covers(finding) for rule in ignore)]
    differences = [finding for finding in differences if finding not in silenced]
    earlier = [finding for finding in before.findings if (finding.kind, first_place(finding)) not in repeated]
    return dataclasses.replace(
        after,
        findings=sorted([*differences, *after.findings, *earlier], key=lambda finding: finding.severity != "error"),
        run=dataclasses.replace(after.run, record=before.run.record),
        problems=before.problems + after.problems + [f"did not check {what}" for what in unmet],
        checked=[*before.checked, *(f"{what}, after the restart" for what in after.checked)],
        silenced=before.silenced + after.silenced + silenced,
        not_checked=list(dict.fromkeys([*unmet, *after.not_checked, *unchecked_before, *unchecked])),
        drills=list(dict.fromkeys([*before.drills, restart, *after.drills, *resumed])),
    )
