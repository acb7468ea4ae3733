"""`recompile`: one function compiles again and again at one place, or a step twice for the same shapes.

Many correct jobs compile a function several times: for buckets of lengths, for each leaf of a model, or for each case
of a test. Most of this file tells those apart from a shape or a static argument that never settles.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from deskpod.analysis import Check, Finding, History, Kind, Stack, places
from deskpod.analysis.costs import costed_programs
from deskpod.analysis.second_compiles import MAKE_IT_ONCE, SecondCompiles
from deskpod.record.events import (
    CompileBegan,
    CompileEnded,
    CompileSaved,
    Event,
    Launched,
    LoopSeen,
    Mark,
    Operand,
    PodCompiled,
    PodLaunched,
)
from deskpod.record.frames import origin_by_path
from deskpod.support import hostsets

KIND = Kind(
    "recompile",
    "warning",
    "A pod's compiler is far slower than the CPU's, and every host waits for the one that compiles.",
)

# A few shapes are buckets, or a first step and a last. JAX's own operations serve every shape in a model.
_FEWEST_COMPILES = 10
_FEWEST_COMPILES_OF_AN_OPERATION = 20
_COMPILES_COMPARED = 64
_MOST_BUCKETS, _NARROWEST_BUCKET = 16, 16
_TEST_RUNNER = re.compile(r"/(unittest/case|_pytest/python)\.py$")


@dataclass
class _Site:
    first: CompileBegan
    stack: Stack
    compiles: Counter[int] = field(default_factory=Counter)
    epochs: set[int] = field(default_factory=set)  # in which it has compiled
    launches: Counter[int] = field(default_factory=Counter)  # known only for programs that span hosts
    later_launches: Counter[int] = field(default_factory=Counter)  # at other places, since it last compiled
    milliseconds: Counter[int] = field(default_factory=Counter)
    operands: dict[int, list[list[Operand]]] = field(default_factory=dict)


class RecompileCheck(Check):
    """Counts the compiles and the launches at each place, and keeps the inputs of the first compiles."""

    reads = (CompileBegan, CompileEnded, CompileSaved, Launched, Mark, PodCompiled, PodLaunched, LoopSeen)

    def start(self, run: History) -> None:
        self._sites: dict[Hashable, _Site] = {}
        self._frequent: dict[tuple[str, str], dict[Hashable, _Site]] = {}  # by function
        self._compiling: dict[int, _Site] = {}
        self._twice = SecondCompiles(run)

    def observe(self, host: int, event: Event) -> None:
        state = self.run.hosts[host]
        if not host:
            self._twice.observe(event)
        match event:
            case CompileBegan():
                stack = state.stack(event.stack)
                site = self._sites.setdefault((event.function, event.defined_at, stack.site), _Site(event, stack))
                site.compiles[host] += 1
                site.later_launches[host] = 0
                if site.compiles[host] == _FEWEST_COMPILES and event.defined_at:
                    self._frequent.setdefault((event.function, event.defined_at), {})[stack.site] = site
                if site.compiles[host] <= _COMPILES_COMPARED:
                    site.operands.setdefault(host, []).append(event.operands)
                    site.epochs.add(state.epoch)
                self._compiling[host] = site
            case CompileEnded() if host in self._compiling:
                self._compiling.pop(host).milliseconds[host] += round(1000 * event.seconds)
            case CompileSaved() if host in self._compiling:
                self._compiling[host].milliseconds[host] += round(1000 * event.seconds)
            case Launched():
                self._count(host, event.program, event.stack, 1)
            case Mark():
                for launches in event.launches:
                    self._count(host, *launches)

    def _count(self, host: int, number: int, stack: int, times: int) -> None:
        state = self.run.hosts[host]
        if not (program := state.programs.get(number)):
            return
        place = state.stack(stack).site
        if known := self._sites.get((program.function, program.defined_at, place)):
            known.launches[host] += times
        else:  # it has never compiled here, so a warm-up may have served it
            for warm_up in self._frequent.get((program.function, program.defined_at), {}).values():
                warm_up.later_launches[host] += times

    def warnings(self) -> Iterable[Finding]:
        reported: set[str] = set()
        for site in sorted(self._sites.values(), key=lambda site: -max(site.milliseconds.values(), default=0)):
            position = places.position(self.run, site.stack)
            hosts = _recompiling_hosts(site)
            if not hosts or position in reported or _excuse(site):
                continue
            if not (self._is_test_case(site) or self._only_makes_arrays(site) or self._is_one_call_of_jax(site)):
                reported.add(position)
                yield self._explain(site, hosts)
        if not reported:
            yield from itertools.islice(self._twice.findings(KIND), 1)

    def unchecked(self) -> Iterable[str]:
        """A loop over a model's leaves is over before the job's steps begin, and these have gone on between them."""
        held_back = {
            places.position(self.run, site.stack): excuse
            for site in self._sites.values()
            if len(site.epochs) >= _FEWEST_COMPILES and _recompiling_hosts(site) and (excuse := _excuse(site))
        }
        return [
            f"recompile at {place}: a function compiles between many steps, but {why}"
            for place, why in held_back.items()
        ]

    def _only_makes_arrays(self, site: _Site) -> bool:
        """As a helper does for each weight. Only the pod's compiler tells that from a step which captures all."""
        own = [each for each in costed_programs(self.run) if each.event.defined_at == site.first.defined_at]
        takes_nothing = all(not each.cost.arguments and not each.cost.flops for each in own)
        return bool(own) and takes_nothing and len(site.epochs) < _FEWEST_COMPILES

    def _is_one_call_of_jax(self, site: _Site) -> bool:
        """One `device_put` may compile an operation of JAX's for each device."""
        sources = [(self.run.source(frame.file), frame) for frame in site.stack.user_frames]
        is_repeated = any(not source or source.is_in_loop(frame) for source, frame in sources)
        has_cause = bool(_what_changes(max(site.operands.values(), key=len))[1])
        return bool(sources) and not (site.first.defined_at or is_repeated or has_cause)

    def _is_test_case(self, site: _Site) -> bool:
        """Each case of a parametrised test comes by the same stack, and the loop is the test runner's."""
        frames = site.stack.frames
        runner = [index for index, frame in enumerate(frames) if _TEST_RUNNER.search(frame.file)]
        inside = ((self.run.source(frame.file), frame) for frame in frames[runner[-1] :]) if runner else ()
        return bool(runner) and not any(source and source.is_in_loop(frame) for source, frame in inside)

    def _explain(self, site: _Site, hosts: list[int]) -> Finding:
        run, worst = self.run, max(hosts, key=site.compiles.__getitem__)
        name = places.function_name(run, site.first.function, site.first.defined_at, site.stack)
        argument, aspect, values = _what_changes(site.operands[worst])
        argument = f"`{argument}`" if argument and site.first.defined_at else "an argument"
        cause = f"the {aspect} of {argument} keeps changing" if aspect else "it is a new function each time"
        fix = {
            "static value": f"make {argument} an ordinary argument; if it sets a shape, round it to a few values",
            "shape": f"pad {argument} to one shape, or to a few",
            "dtype": f"convert {argument} to one dtype",
            "sharding": f"give {argument} one sharding, with out_shardings or device_put",
            "structure": "pass pytrees of one structure",
            "": MAKE_IT_ONCE,
        }[aspect]
        lost = {host: site.milliseconds[host] / 1000 * (1 - 1 / site.compiles[host]) for host in hosts}
        counts = hostsets.group_hosts(hosts, site.compiles.__getitem__)
        rows = [
            (hostsets.name_hosts(group), f"{count} compiles, {max(lost[host] for host in group):.1f} s lost here")
            for count, group in list(counts.items())[:4]
        ]
        rows += [(aspect, ", ".join(values[:3]) + ", ...")] if aspect else []
        return KIND.finding(
            run,
            dict.fromkeys(hosts, site.stack),
            f"`{name}` compiles {site.compiles[worst]} times: {cause}",
            places.at(run, site.stack, hosts) + places.definition(run, site.first.defined_at, hosts),
            places.columns(rows),
            fix=fix,
        )


def _recompiling_hosts(site: _Site) -> list[int]:
    fewest = _FEWEST_COMPILES if site.first.defined_at else _FEWEST_COMPILES_OF_AN_OPERATION
    # Buckets are each used many times.
    launches = site.launches + site.later_launches
    return [host for host, count in sorted(site.compiles.items()) if count >= max(fewest, launches[host] / 3)]


def _excuse(site: _Site) -> str:
    """Why many compiles may be no fault: one function that is mapped over a model's leaves meets each shape once."""
    frames = site.stack.frames
    if any(frame.origin == "jax" and frame.file.endswith(("tree.py", "tree_util.py")) for frame in frames):
        return "it is mapped over a pytree"
    _, aspect, values = _what_changes(max(site.operands.values(), key=len))
    if aspect and site.stack.called and site.stack.called.function == "compile" and len(site.epochs) == 1:
        return "it is compiled ahead of time"
    if aspect == "shape" and not site.launches and _are_rounded(values):
        return "its lengths are rounded already, and its launches on one host are not counted"
    is_shape = aspect == "shape" or (aspect == "static value" and values[0].startswith("("))
    if is_shape and len({value.count(",") for value in values}) > 1:
        return "its shapes have several ranks, as a model's leaves do"
    is_from_users_line = [frame.origin for frame in frames if frame.origin != "jax"][-1:] == ["user"]
    is_users_function = site.first.defined_at and origin_by_path(site.first.defined_at) == "user"
    return "" if is_from_users_line or is_users_function else "it is a library's own"


def _are_rounded(shapes: list[str]) -> bool:
    sides = zip(*(map(int, re.findall(r"\d+", shape)) for shape in shapes), strict=False)
    changing = [side for lengths in sides if len(set(lengths)) > 1 for side in lengths]
    return len(shapes) <= _MOST_BUCKETS and math.gcd(*changing) >= _NARROWEST_BUCKET


def _what_changes(history: list[list[Operand]]) -> tuple[str, str, list[str]]:
    """The argument that takes the most values, what about it changes, and those values."""
    if len({len(operands) for operands in history}) > len(history) / 2:
        return "", "structure", [f"{len(operands)} arrays" for operands in history]
    best: tuple[str, str, list[str]] = ("", "", [])
    for same in zip(*history, strict=False):
        aspects = {
            "shape": ["[" + operand.type.partition("[")[2].removesuffix(" weak") for operand in same],
            "dtype": [operand.type.partition("[")[0] for operand in same],
            "static value" if same[0].type == "static" else "sharding": [operand.layout for operand in same],
        }
        for aspect, values in aspects.items():
            distinct = list(dict.fromkeys(values))
            # A sharding that settles after the first step does not explain the compiles that follow.
            if len(distinct) > max(len(best[2]), 2):
                best = same[0].name, aspect, distinct
    return best
