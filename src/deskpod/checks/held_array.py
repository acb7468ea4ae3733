"""`held-array`: the job holds much device memory beside its step, which it never uses again or which keeps growing.

Only a dry run hears every use of an array.
"""

import ast
from collections.abc import Iterable

from deskpod.analysis import Check, Finding, History, Kind, places
from deskpod.analysis.costs import CostedProgram, JobCost
from deskpod.analysis.keeping import is_bounded
from deskpod.analysis.later_uses import is_a_fallback, may_be_used_later
from deskpod.analysis.pod_compiles import is_out_of_memory, limit_of
from deskpod.analysis.user_source import Source
from deskpod.checks.replicated_array import whole_copies
from deskpod.findings import Location, memory_text
from deskpod.record.costs import common_holder
from deskpod.record.events import Event, Held, HeldRead, LoopSeen, PlaceholderRead, PodLaunched

KIND = Kind("held-array", "warning", "An array stays on its devices for as long as anything refers to it.")

_FEWEST_LAUNCHES = 3
_LONGEST_RUN = 10_000  # launches, within which a growth would have to fill the device


class HeldCheck(Check):
    reads = (PodLaunched, HeldRead, LoopSeen, PlaceholderRead)

    def start(self, run: History) -> None:
        self._launches: dict[str, list[PodLaunched]] = {}
        self._reads: dict[tuple[int, str], HeldRead] = {}  # the latest
        self._in_loops: set[object] = set()
        self._has_skipped_a_save = False

    def observe(self, host: int, event: Event) -> None:
        match event:
            case _ if host:
                pass
            case PodLaunched() if event.launch:
                if event.launch == 1:  # the job may have jitted the same function anew
                    self._launches[event.program] = []
                launches = self._launches.setdefault(event.program, [])
                if not launches or event.launch > launches[-1].launch:
                    launches.append(event)
            case PlaceholderRead(is_a_save=True):
                self._has_skipped_a_save = True
            case HeldRead():
                self._reads[event.made_at, event.type] = event
            case LoopSeen():
                self._in_loops.update(self.run.hosts[0].stack(each.stack).site for each in event.work)

    def warnings(self) -> Iterable[Finding]:
        job = JobCost(self.run)
        steps = [
            each for each in job.programs if job.is_step(each) and len(self._launches.get(each.event.program, ())) > 1
        ]
        if not self._in_loops or any(is_out_of_memory(each.event) for each in job.programs):
            return []
        found = (self._growing(job, step) or self._unused(job, step) for step in steps)
        return [finding for finding in found if finding][:1]

    def _made(self, held: Held) -> list[Location]:
        """With its outermost callers, which are the likeliest to keep it."""
        stack = self.run.hosts[0].stack(held.made_at)
        callers = places.callers(self.run, stack, [0], most=len(stack.frames))
        return places.at(self.run, stack, [0], "it is made here") + callers[-3:]

    def _growing(self, job: JobCost, step: CostedProgram) -> Finding | None:
        launches = self._launches[step.event.program]
        if len(launches) < _FEWEST_LAUNCHES:
            return None
        first, before, last = launches[-3:]
        grown: dict[Held, float] = {}
        for held in last.held:
            sizes = [sum(each.bytes for each in launch.held if each[2:5] == held[2:5]) for launch in (first, before)]
            read = self._reads.get((held.made_at, held.type))
            if sizes[0] < sizes[1] < held.bytes and not (read and read.is_by_own_function):
                grown[held] = (held.bytes - sizes[1]) / (last.launch - before.launch)
        if not grown:
            return None
        rate, room = sum(grown.values()), limit_of(self.run, step.event) - step.cost.bytes
        will_fill = step.event.has_gradient and room / rate <= _LONGEST_RUN
        if not will_fill and not job.scale.is_much_memory(sum(held.bytes for held in grown)):
            return None
        largest = max(grown, key=grown.__getitem__)
        keepers = _keepers(self.run, largest)
        if keepers and all(is_bounded(source, call) for _, source, call in keepers):
            return None
        kept = [places.line_of(self.run, file, call.lineno, [0], "it may be kept here") for file, _, call in keepers]
        return step.finding(
            KIND,
            f"the job keeps {memory_text(rate)} more on each device with each launch of `{step.name}`",
            self._made(largest) + kept[:2],
            f"{largest.number} of {largest.type} {largest.sharding}{_in(largest.holder)} at launch {last.launch}\n"
            f"at that rate a device is full by launch {int(room / rate) + 1:,}",
            fix="keep only what you need of it: a running sum, or a copy on the host from jax.device_get",
        )

    def _never_read_after(self, launch: PodLaunched) -> list[Held]:
        """What a loop makes is replaced in its next round. Where not all was run, the source must agree."""
        host = self.run.hosts[0]
        has_seen_all = not host.dry_end and not self._has_skipped_a_save
        return [
            held
            for held in launch.held
            if not ((read := self._reads.get((held.made_at, held.type))) and read.time >= launch.time)
            and host.stack(held.made_at).site not in self._in_loops
            and not is_a_fallback(self.run, host.stack(held.made_at))
            and (has_seen_all or not may_be_used_later(self.run, host.stack(held.made_at), host.stack(launch.stack)))
        ]

    def _unused(self, job: JobCost, step: CostedProgram) -> Finding | None:
        launches = self._launches[step.event.program]
        fullest = max(launches, key=lambda each: each.held_bytes)
        # In a later epoch, what the set-up had made may have given way to the loop's own results.
        candidates = map(self._never_read_after, (fullest, launches[1]))
        unused = max(candidates, key=lambda each: sum(held.bytes for held in each))
        total = sum(held.bytes for held in unused)
        if not job.scale.is_much_memory(total - sum(use.bytes for use in whole_copies(job, step))):
            return None
        rows = [(memory_text(held.bytes), f"{held.number} of {held.type} {held.sharding}") for held in unused[:3]]
        holder = common_holder(held.holder for held in unused[:3])
        return step.finding(
            KIND,
            f"the job holds {memory_text(total)} on a device{_in(holder)} beside `{step.name}`, "
            "and does not use it again",
            [place for held in unused[:3] for place in self._made(held)],
            f"{places.columns(rows)}\nthe step itself takes {memory_text(step.cost.bytes)}",
            fix=f"drop these arrays{_in(holder)} before the loop, as with `del`, or do not make them. No attribute, "
            "list or closure may refer to them. Or donate them to the function that replaces them",
        )


def _in(holder: str) -> str:
    return f" in `{holder}`" if holder else ""


def _keepers(run: History, held: Held) -> list[tuple[str, Source, ast.Call]]:
    """The calls that add to a collection, in the loop that makes these arrays."""
    for frame in run.hosts[0].stack(held.made_at).user_frames:
        if (source := run.source(frame.file)) and (calls := source.appends_in_loop(frame)):
            return [(frame.file, source, call) for call in calls]
    return []
