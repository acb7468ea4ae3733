"""Gives a compiled program's cost in the job's own lines, and says whether a saving is large enough to speak of.

The checks on memory, traffic and time call this, and so does the report's table of programs.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from deskpod.analysis import places
from deskpod.analysis.call_stack import EMPTY, Stack
from deskpod.analysis.check import Check, Kind, first_place
from deskpod.analysis.history import History
from deskpod.analysis.pod_compiles import each_program, fullest_launch, limit_of, name_of
from deskpod.findings import Finding, Location
from deskpod.programs import savings
from deskpod.record.costs import MemoryUse, Port, ProgramCost, TimeUse, Trial
from deskpod.record.events import Frame, PodCompiled

_MESH_OF_HOSTS = ["processes", "local_devices"]  # that of `multihost_utils`


@dataclass(eq=False)
class CostedProgram:
    run: History
    hosts: list[int]
    event: PodCompiled
    cost: ProgramCost

    @classmethod
    def of(cls, run: History, hosts: list[int], event: PodCompiled) -> "CostedProgram | None":
        if not (cost := run.cost(event.cost)):
            return None
        for kind, size, at in event.folded:
            calls = [frame for frame in reversed(run.hosts[hosts[0]].stack(at).frames) if frame.origin != "jax"]
            constant = MemoryUse(size, "constant", kind, at=len(cost.stacks))
            cost = replace(cost, stacks=[*cost.stacks, calls], live=[*cost.live, constant])
        return cls(run, hosts, event, cost)

    @property
    def name(self) -> str:
        return name_of(self.run, self.hosts[0], self.event)

    @property
    def stack(self) -> Stack:
        return self.run.hosts[self.hosts[0]].stack(self.event.stack)

    @property
    def computes(self) -> bool:
        """Whether it does more than to copy or reshard its arguments."""
        return any(port.is_computed for port in self.cost.results)

    @property
    def gathers_from_hosts(self) -> bool:
        return list(self.cost.mesh) == _MESH_OF_HOSTS and not self.event.defined_at

    def frame(self, at: int) -> Frame | None:
        """The user's innermost line, or else a library's. An eager operation is all at the line that calls it."""
        frames = self.cost.stacks[at]
        own = next((frame._replace(origin="user") for frame in frames if self.run.source(frame.file)), None)
        if self.event.defined_at:
            return own or next(iter(frames), None)
        launch = self.stack.place
        is_mapped = launch and any(frame[:2] == launch[:2] for frame in frames)  # a pmap's function is called by that
        return own if is_mapped and own else launch or own

    def at(self, at: int, note: str = "") -> list[Location]:
        return [places.locate(self.run, frame, self.hosts, note)] if (frame := self.frame(at)) else []

    @functools.cached_property
    def _callers(self) -> dict[int, Frame]:
        """Of each stack whose line is a helper's, the innermost call that tells it from the helper's other uses."""
        by_line: dict[Hashable, dict[int, list[Frame]]] = {}
        launch = self.stack.place and self.stack.place[:2]
        for at, frames in enumerate(self.cost.stacks if self.event.defined_at else ()):
            if own := [frame._replace(origin="user") for frame in frames if self.run.source(frame.file)] or frames:
                inside = itertools.takewhile(lambda frame: frame[:2] != launch, own)
                by_line.setdefault(own[0][:2], {})[at] = [frame for frame in inside if frame[:2] != own[0][:2]]
        found: dict[int, Frame] = {}
        for each_line in by_line.values():
            stacks = {at: frames for at, frames in each_line.items() if frames}
            lines = zip(*([frame[:2] for frame in frames] for frames in stacks.values()), strict=False)
            if (depth := next((n for n, each in enumerate(lines) if len(set(each)) > 1), None)) is not None:
                found |= {at: frames[depth] for at, frames in stacks.items()}
        return found

    def with_caller(self, at: int, note: str = "") -> list[Location]:
        """A line, and its caller if it is in a helper that serves several."""
        if (caller := self._callers.get(at)) is None:
            return self.at(at, note)
        return [*self.at(at, note), places.locate(self.run, caller, self.hosts, "called from here")]

    def callers(self, at: int) -> list[Location]:
        """The user's lines inside the program that lead to this one, the innermost first."""
        own = [frame._replace(origin="user") for frame in self.cost.stacks[at] if self.run.source(frame.file)]
        calls = (frame for frame in own if frame[:2] != own[0][:2])
        return [places.locate(self.run, frame, self.hosts, "called from here") for frame in calls]

    def _caller_text(self, at: int) -> str:
        caller = self._callers.get(at)
        return f"{places.short_path(self.run, caller.file)}:{caller.line}" if caller else ""

    def made_at(self, argument: str) -> Stack:
        """Where the job made the array that it first passes as this. Later it may be this program's own result."""
        if launch := self.run.first_pod_launches.get(self.event.program):
            for port, made in zip(reversed(self.cost.arguments), reversed(launch[1].made_at), strict=False):
                if port.name == argument:
                    return self.run.hosts[launch[0]].stack(made)
        return EMPTY

    def line(self, frame: Frame | None) -> dict[str, Any]:
        """The fields of `AtLine`."""
        place = places.locate(self.run, frame, ()) if frame else None
        return {"file": place.file, "line": place.line, "source": place.source.strip()} if place else {}

    def call(self, note: str = "") -> list[Location]:
        return places.at(self.run, self.stack, self.hosts, note or f"`{self.name}` is called here")

    def memory(self) -> list[MemoryUse]:
        """What is live at the peak, with what the job holds besides, the largest first."""
        uses = [
            replace(use, caller=self._caller_text(use.at), **self.line(self.frame(use.at))) if use.type else use
            for use in self.cost.live
        ]
        if launch := fullest_launch(self.run, self.event):
            host, rest = self.run.hosts[launch[0]], launch[1].held_bytes
            for held in launch[1].held:
                made = self.line(host.stack(held.made_at).place)
                uses.append(MemoryUse(held.bytes, "held", held.type, held.sharding, "", held.number, **made))
                rest -= held.bytes
            if rest > 0:
                uses.append(MemoryUse(rest, "held", ""))
        return sorted(uses, key=lambda use: -use.bytes)

    def time(self) -> list[TimeUse]:
        """By line, the longest first."""
        merged: dict[Hashable, TimeUse] = {}
        for use in self.cost.time:
            row = replace(use, seconds=0, caller=self._caller_text(use.at), **self.line(self.frame(use.at)))
            merged.setdefault((row.place, row.caller, row.activity, row.way), row).seconds += use.seconds
        return sorted(merged.values(), key=lambda use: -use.seconds)

    def finding(self, kind: Kind, summary: str, locations: Iterable[Location], evidence: str, **more: Any) -> Finding:
        stacks = dict.fromkeys(self.hosts, self.stack)
        return kind.finding(self.run, stacks, summary, [*locations, *self.call()], evidence, **more)


def costed_programs(run: History) -> list[CostedProgram]:
    """In the order of their compiles."""
    found = (CostedProgram.of(run, hosts, event) for hosts, event in each_program(run))
    return [program for program in found if program]


class JobCost:
    def __init__(self, run: History) -> None:
        self.run = run
        self.programs = costed_programs(run)
        costs = [program.cost for program in self.programs]
        self.scale = savings.Scale(max((c.bytes for c in costs), default=0), max((c.seconds for c in costs), default=0))

    def scale_of(self, program: CostedProgram) -> savings.Scale:
        """The time of what is launched again and again is not judged against a set-up, however long that takes."""
        repeated = [each for each in self.programs if each.event.program in self.run.launched_again and each.cost.flops]
        if not any(each.event.program == program.event.program for each in repeated):
            return self.scale
        return replace(self.scale, seconds=max(each.cost.seconds for each in repeated))

    def worthwhile(self, program: CostedProgram, *edits: str) -> Trial | None:
        """The fix of one of these sorts that was tried on a program, and that the user is to be told of."""
        limit = limit_of(self.run, program.event)
        trials = (trial for trial in program.cost.trials if trial.edit in edits)
        saving = [trial for trial in trials if self.scale_of(program).is_worth(trial, program.cost, limit)]
        if program.cost.bytes <= limit:
            saving = [trial for trial in saving if not self._is_meant(program, trial)]
        return next(iter(saving), None)

    def why_whole_needlessly(self, program: CostedProgram, trial: Trial) -> str:
        """The reason behind a fix that shards arguments, if the rest of the job bears it out."""
        arguments = program.cost.arguments
        largest = next(port for port in arguments if port.name == trial.names[0])
        return "idle" if trial.axes else savings.why_needless(largest, arguments, self._replicated_weights)

    def _is_meant(self, program: CostedProgram, trial: Trial) -> bool:
        if trial.edit == "free":
            return program.event.program not in self.run.launched_again or self._suits_another(program, trial)
        if trial.edit == "shard":
            return not program.computes or not self.why_whole_needlessly(program, trial)
        if trial.edit != "split":
            return False
        if not program.event.defined_at:
            # As in a library's initialiser, or for the indices that JAX makes of a subscript.
            is_out_of_reach = any(program.made_at(name).site == program.stack.site for name in trial.names)
            if is_out_of_reach or program.cost.bytes < self.scale.bytes:
                return not self.scale_of(program).is_much_time(program.cost.seconds - trial.seconds)
        return not trial.is_of_a_batch and self._is_data_parallel(program, trial)

    def _suits_another(self, program: CostedProgram, trial: Trial) -> bool:
        """Whether a longer program, or one that trains, takes these arguments as they are."""
        moved = {(port.type, port.sharding) for port in program.cost.arguments if port.name in trial.names}
        others = (each for each in self.programs if each.event.function != program.event.function)
        return any(
            (port.type, port.sharding) in moved
            for each in others
            if each.event.has_gradient or each.cost.seconds > program.cost.seconds
            for port in each.cost.arguments
        )

    def is_step(self, program: CostedProgram) -> bool:
        """Whether it is a function of the job's that works on its arguments, for much of the longest launch's time."""
        works = program.computes and bool(program.cost.arguments)
        return works and bool(program.event.defined_at) and self.scale_of(program).is_much_time(program.cost.seconds)

    @functools.cached_property
    def _replicated_weights(self) -> set[str]:
        """The shapes of those that some program multiplies with a sharded batch."""
        costs = (each.cost for each in self.programs if any(port.shards > 1 for port in each.cost.arguments))
        return savings.replicated_weights(port for cost in costs for port in cost.arguments)

    def _is_data_parallel(self, program: CostedProgram, trial: Trial) -> bool:
        """Whether a fix would only shard weights along the batch's axes, as in a program that averages them."""

        def uses_the_axes(port: Port) -> bool:
            return any(repr(axis) in port.sharding for axis in trial.axes)

        steps = (each.cost.arguments for each in self.programs if any(map(uses_the_axes, each.cost.arguments)))
        weights = {savings.shape_of(p) for ports in steps for p in ports if p.is_multiplied and not uses_the_axes(p)}
        ports = [port for port in program.cost.arguments if port.name in trial.names]
        return bool(ports) and all(savings.shape_of(port) in weights for port in ports)

    def maker_of(self, program: CostedProgram, argument: str) -> CostedProgram | None:
        """The earlier program whose result this is."""
        site, earlier = program.made_at(argument).site, self.programs[: self.programs.index(program)]
        kind = next(port.type for port in program.cost.arguments if port.name == argument)
        makers = [each for each in earlier if any(port.type == kind for port in each.cost.results)]
        return next((each for each in reversed(makers) if each.stack.site == site), None)

    def lost_shardings(self) -> Iterator[tuple[CostedProgram, list[tuple[Port, Port]], CostedProgram]]:
        """A program, its sharded arguments with the replicated results that replace them, and one that takes those."""
        for number, program in enumerate(self.programs):
            cost, pairs = program.cost, list[tuple[Port, Port]]()
            for kind in dict.fromkeys(port.type for port in cost.results if port.shards == 1):
                (sharded, whole), (still, made) = _parted(cost.arguments, kind), _parted(cost.results, kind)
                lost = [port for port in made if port.is_free or port.is_computed][len(whole) :]
                pairs += zip(sharded[len(still) :], lost, strict=False)
            lost_types = {result.type for _, result in pairs}
            later = (
                other for other in self.programs[number + 1 :] if other.event.defined_at and other.cost.devices > 1
            )
            takers = (p for p in later if any(a.shards == 1 and a.type in lost_types for a in p.cost.arguments))
            saved = sum(result.bytes - argument.bytes for argument, result in pairs)
            taker = next(takers, None) if self.scale.is_much_memory(saved) else None
            if taker and not self._is_for_inference(program, pairs, taker):
                yield program, pairs, taker

    def _is_for_inference(self, program: CostedProgram, pairs: list[tuple[Port, Port]], taker: CostedProgram) -> bool:
        """Whether whole weights were asked for, for another function that only applies them and has room for them."""
        types = {result.type for _, result in pairs}
        applies = all(port.is_multiplied for port in taker.cost.arguments if port.type in types)
        trains = program.event.has_gradient or taker.event.has_gradient
        is_asked_for = not any(result.is_free for _, result in pairs)
        is_another = program.event.defined_at != taker.event.defined_at
        fits = taker.cost.bytes <= limit_of(self.run, taker.event)
        return applies and is_asked_for and is_another and fits and not trains


def _parted(ports: list[Port], kind: str) -> tuple[list[Port], list[Port]]:
    """Those of one type that are sharded, and those that are not."""
    alike = [port for port in ports if port.type == kind]
    return [port for port in alike if port.shards > 1], [port for port in alike if port.shards == 1]


class WasteCheck(Check):
    """Warns of memory or traffic that one edit would save."""

    def wastes(self, job: JobCost) -> Iterable[Finding]:
        raise NotImplementedError

    def warnings(self) -> Iterable[Finding]:
        """A function that is compiled for several shapes wastes at the same line in each."""
        first: dict[Hashable, Finding] = {}
        for finding in self.wastes(JobCost(self.run)):
            first.setdefault(first_place(finding), finding)
        return first.values()


def name_arrays(ports: list[Port], unnamed: str) -> str:
    """Names the largest, and counts the others."""
    largest, others = max(ports, key=lambda port: port.bytes), len(ports) - 1
    name = f"`{largest.name}`" if largest.name.removeprefix("result") else unnamed
    return f"{name} and {others} more" if others else name


def is_replicated(sharding: str) -> bool:
    """Of its text in a report."""
    return sharding.startswith("replicated") or (sharding.startswith("P(") and "'" not in sharding)
