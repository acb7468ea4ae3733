"""`unfinished-save`: the job ends with a save that was begun and never committed, or that failed unheard.

It is a warning where a save that the job provides for is never begun.
"""

import dataclasses
import functools
from collections.abc import Iterable

from deskpod.analysis import Check, Fault, Finding, History, Kind, Stack, failures, places
from deskpod.findings import Location
from deskpod.record.events import Drilled, Event, Exited, HandlersDone, Met, Raised, SaveDeclined, SaveEnded, SaveLeft

KIND = Kind(
    "unfinished-save",
    "error",
    "Python gives a save no more threads once the script is over. The job exits with 0, and the checkpoint stays a "
    "temporary folder.",
    "call wait_until_finished() on the checkpointer or its manager before the script ends, or use it in a `with` "
    "block. An exit handler is too late",
)
_MOST_SAVES = 64


class SaveCheck(Check):
    """A save that the script has left is lost once it has failed, or its host has finished without it."""

    reads = (SaveLeft, SaveEnded, SaveDeclined, Drilled, Met, HandlersDone, Exited)
    needs_launches = False

    def start(self, run: History) -> None:
        self._left: dict[str, dict[int, SaveLeft]] = {}
        self._errors: dict[str, dict[int, str]] = {}
        self._committed: set[str] = set()
        self._finished: set[int] = set()
        self._declined: dict[int, SaveDeclined] = {}
        self._lost_handlers: dict[int, Stack] = {}

    def observe(self, host: int, event: Event) -> None:
        match event:
            case SaveLeft() if not self.run.hosts[host].failure and len(self._left) < _MOST_SAVES:
                self._left.setdefault(event.path, {})[host] = event
            case SaveEnded(path, ""):
                self._committed.add(path)
            case SaveEnded():
                self._errors.setdefault(event.path, {})[host] = event.error
            case Drilled() if event.lost_handler:
                self._lost_handlers[host] = self.run.hosts[host].stack(event.lost_handler)
            case SaveDeclined():
                self._declined.setdefault(host, event)
            case Met("finish") | HandlersDone() | Exited(status=0):
                self._finished.add(host)

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        manifest = self.run.manifest
        if final and manifest.preempted and manifest.ending == "drilled" and not manifest.killed:
            self._finished = set(self.run.everyone)  # each has left within the notice, in whatever way
        # A save cannot end while another host has failed or hangs elsewhere, and that is then the fault.
        ends = {host for saves in self._left.values() for host in saves} | self._finished
        if ends != self.run.everyone or any(isinstance(h.failure, Raised) for h in self.run.hosts.values()):
            return
        for path, saves in self._left.items():
            has_failed = path in self._errors or any(save.error for save in saves.values())
            if has_failed or (path not in self._committed and saves.keys() <= self._finished):
                began = min(save.time for save in saves.values())
                yield Fault(began, functools.partial(self._explain, path), functools.partial(self._dismiss, path))

    def warnings(self) -> Iterable[Finding]:
        findings = [self._of_handler()] if self._lost_handlers else []
        findings += [self._of_interval()] if self._declined else []
        return [dataclasses.replace(finding, severity="warning") for finding in findings]

    def _of_handler(self) -> Finding:
        stacks = self._lost_handlers
        return KIND.finding(
            self.run,
            stacks,
            "the job's handler for SIGTERM does not hear the notice",
            places.at(self.run, stacks[min(stacks)], stacks, "this never runs"),
            explanation="jax.distributed.initialize() has put a handler of JAX's in its place.",
            fix="call signal.signal after initialize(), or ask multihost_utils.reached_preemption_sync_point(step)",
        )

    def _of_interval(self) -> Finding:
        run, first = self.run, self._declined[min(self._declined)]
        stacks = {host: run.hosts[host].stack(event.stack) for host, event in self._declined.items()}
        return KIND.finding(
            run,
            stacks,
            f"Orbax declines the saves of steps {first.steps[0]} and {first.steps[1]}",
            places.with_callers(run, stacks[min(stacks)], stacks, "the manager says no here"),
            explanation=f"It saves only at multiples of its save_interval_steps, {first.interval}, and the job asks "
            "between those. At this pace it never saves again, and only a result of False tells of that.",
            fix="let one of the two choose the steps: call save() at every step, or give it force=True",
        )

    def _dismiss(self, path: str) -> None:
        del self._left[path]

    def _explain(self, path: str) -> Finding:
        run, saves = self.run, self._left[path]
        host, name = min(saves), places.short_path(run, path)
        stacks = {number: run.hosts[number].stack(save.stack) for number, save in saves.items()}
        begun = places.with_callers(run, stacks[host], saves, "the save begins here")
        if thread := saves[host].thread:
            return KIND.finding(
                run,
                stacks,
                "the job ends while a daemon thread is still saving",
                [*begun[:1], *places.at(run, run.hosts[host].stack(thread), saves, "it is stopped here"), *begun[1:]],
                explanation="Python does not wait for a daemon thread. The job exits with 0, and the save is lost.",
                fix="keep the thread, and join() it before the script ends",
            )
        if unheard := {number: failures.first_line(save.error) for number, save in saves.items() if save.error}:
            return KIND.finding(
                run,
                stacks,
                f"the save of {name} failed in the background, and the job never heard of it",
                begun,
                places.table(unheard),
                "Orbax only logs this until it is asked. The job exits with 0, without the checkpoint.",
                "mend this error, and call wait_until_finished() before the script ends, which raises it",
            )
        errors = {number: failures.first_line(error) for number, error in self._errors.get(path, {}).items()}
        summary = f"the script ends before the save of {name} is committed"
        place = stacks[host].place
        source = run.source(place.file) if place else None
        if source and place and (saver := source.callee_at(place).rpartition(".")[0]):
            waits = _waits(run, place.file, list(saves))
            fix = KIND.fix.replace("on the checkpointer or its manager", f"on `{saver}`, the very object that saves,")
            return KIND.finding(run, stacks, summary, [begun[0], *waits, *begun[1:]], places.table(errors), fix=fix)
        return KIND.finding(run, stacks, summary, begun, places.table(errors))


def _waits(run: History, file: str, hosts: list[int]) -> list[Location]:
    """The job may wait already, but too early, or on another object."""
    source = run.source(file)
    numbers = [n for n, line in enumerate(source.lines if source else (), 1) if ".wait_until_finished(" in line]
    return [places.line_of(run, file, number, hosts, "this has not waited for that save") for number in numbers[-2:]]
