"""Follows a difference between two hosts back through their trails, to where it began.

At each statement it asks what the hosts had been given: by a function of the user's, in a variable, or by an earlier
branch. Where all of that was equal, the difference begins at this statement.
"""

import ast
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from deskpod.analysis import origins
from deskpod.analysis.causes import partings
from deskpod.analysis.causes.partings import Pair, Stretch, has_raised
from deskpod.analysis.trails import Trail, Visit
from deskpod.findings import PARTING_NOTE
from deskpod.record.causes import Cause, Link
from deskpod.record.statements import Statement, is_path
from deskpod.record.trail_file import Value

Values = tuple[Value, Value]
CAUGHT = "an error on one host"
_UNSET = Value("unset", "unset")
_IS_A_LABEL = re.compile(r"True|False|None|\d+|'.*'")  # as a rank is, and what is made of it alone
_IS_AN_ARRAY = re.compile(r"\w+\[[\d,]*\]")
_MOST_PAIRS = 150
_LONGEST_VALUE = 40
_LONGEST_IN_A_NOTE = 24
_SAME_START = 12  # characters shown before the first that differs


def link_at(statement: Statement, hosts: list[int], note: str) -> Link:
    return Link(statement.file, statement.line, hosts, note, statement.function, statement.source)


def _differ(values: Values) -> bool:
    return values[0].digest != values[1].digest and all(value.digest for value in values)


def _may_differ(values: Values) -> bool:
    return not _differ(values) and not all(value.is_whole for value in values)


def _read_by_both(pair: Pair) -> dict[str, Values]:
    one, other = (visit.values for visit in pair)
    found = {path: (one[path], other[path]) for path in one if path in other}
    # Where an item is missing on one host, its trail has only the container.
    found |= {path: (one[path], held) for path in one if (held := _holding(path, other))}
    found |= {path: (held, other[path]) for path in other if (held := _holding(path, one))}
    found |= {path: (_as_set(one[path]), _UNSET) for path in one if _is_unset(path, other)}
    found |= {path: (_UNSET, _as_set(other[path])) for path in other if _is_unset(path, one)}
    return found


def _holding(path: str, values: dict[str, Value]) -> Value | None:
    item = next((each for each in values if each.startswith((f"{path}[", f"{path}."))), None)
    return Value(f"one with {item.removeprefix(path)}", "held") if item and path not in values else None


def _is_unset(path: str, values: dict[str, Value]) -> bool:
    """For a variable or an attribute that another host has read at this statement."""
    return re.fullmatch(r"[\w.]+", path) is not None and path not in values and not _holding(path, values)


def _as_set(value: Value) -> Value:
    return value if value.digest else value._replace(digest="set")


@dataclass
class _Way:
    """The lines from some statement back to where its difference began."""

    links: list[Link] = field(default_factory=list)
    origin: str = ""
    name: str = ""
    is_through_data: bool = False
    fix: str = ""
    is_vague: bool = False
    """Whether the first of the links has a value that was not seen to differ."""

    def after(self, link: Link) -> "_Way":
        return dataclasses.replace(self, links=[link, *self.links])


class Differences:
    """Compares two trails. `names` are what the user calls them, such as "host 0"."""

    def __init__(
        self,
        trails: tuple[Trail, Trail],
        hosts: tuple[int, int],
        names: tuple[str, str],
        is_step: Callable[[Visit], bool],
    ) -> None:
        """`is_step` tells the visits at which hosts meet."""
        self._trails, self._hosts, self._names = trails, hosts, names
        self._is_step = is_step
        self._tried: set[tuple[Pair, tuple[float, float]]] = set()

    def of_ways(self, stretches: tuple[Stretch, Stretch]) -> Cause | None:
        """Why the hosts are at different places at the end of these stretches."""
        matters = partings.leading_to(*(stretch.at for stretch in stretches))
        if (pair := partings.first_parting(stretches, matters)) is None:
            matters = _feeding(stretches)
            if (pair := partings.first_parting(stretches, matters)) is None:
                return None
        inside = list(itertools.compress(self._hosts, partings.sides_that_matter(pair, stretches, matters)))
        if pair[0].statement.is_loop and not self._is_shorter_on_one(pair):
            pair = self._skipped_step(pair) or pair
        way, raised = self._from_parting(pair), any(map(has_raised, pair))
        rows = {host: self._outcome(pair, side) for side, host in enumerate(self._hosts)}
        how = "exception" if raised else "loop" if pair[0].statement.is_loop else "branch"
        texts = [each.text for values in _read_by_both(pair).values() if _differ(values) for each in values]
        is_a_count = any(text.isdecimal() and int(text) > max(self._hosts) for text in texts)  # and so no rank
        is_data = way.is_through_data or is_a_count
        return Cause(way.links, how, way.name, way.origin, rows, is_data, way.fix, inside=inside)  # type: ignore[arg-type]

    def of_values(self, pair: Pair, is_wanted: Callable[[str, Value], bool]) -> Cause | None:
        """Why one statement has worked on different values. It first follows those that it `is_wanted` for."""
        way = self._behind(pair, (math.inf, math.inf), is_sure=False, is_wanted=is_wanted)
        return Cause(way.links, "value", way.name, way.origin, {}, way.is_through_data, way.fix) if way else None

    def _is_shorter_on_one(self, pair: Pair) -> bool:
        """Whether the host that has left a loop had no more rounds to make, as opposed to having made them sooner."""
        stays, leaves = pair if _goes_round(pair[0]) else pair[::-1]
        return len(leaves.rounds()) <= len(stays.rounds())

    def _skipped_step(self, pair: Pair, uses: Pair | None = None) -> Pair | None:
        """The first parting in a loop by which one host has left out a step or an item, and so got ahead."""
        one, other = (
            Stretch(trail, visit.rounds()[0].number, _end_of(visit, use), visit)
            for trail, visit, use in zip(self._trails, pair, uses or pair, strict=True)
        )

        def matters(visit: Visit) -> bool:
            return self._is_step(visit) or _yields(visit) or (bool(uses) and visit.statement is pair[0].statement)

        return partings.first_parting((one, other), matters)

    def _outcome(self, pair: Pair, side: int) -> str:
        visit = pair[side]
        if raised := has_raised(visit):
            return f"raises {raised}, and goes on"
        differing = [(path, values) for path, values in _read_by_both(pair).items() if _differ(values)]
        had = [f"{path} = {self._texts(values)[side]}" for path, values in differing[:2]]
        if has_raised(pair[1 - side]):
            went = "comes through"
        elif visit.statement.is_loop:
            rounds = visit.rounds()
            is_counted = not self._trails[side].has_slept(visit.statement, rounds[0].number, visit.number)
            count = f" after {len(rounds) - 1} round{'' if len(rounds) == 2 else 's'}" if is_counted else ""
            went = f"goes round again{count}" if _goes_round(visit) else f"ends the loop{count}"
        else:
            went = f"goes on at line {visit.following.statement.line}" if visit.following else "skips to the end"
        return f"{', '.join(had)}: {went}" if had else went

    def _texts(self, values: Values) -> list[str]:
        """Shows two values around their first difference."""
        texts = [value.text for value in values]
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False)))
        if texts[0] == texts[1]:
            return [f"{text[:_LONGEST_VALUE]} #{value.digest[:4]}" for text, value in zip(texts, values, strict=True)]
        if max(map(len, texts)) > _LONGEST_VALUE and same > _LONGEST_VALUE - _SAME_START:
            texts = [f"...{text[same - _SAME_START :]}" for text in texts]
        return [text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..." for text in texts]

    def _link(self, pair: Pair, note: str) -> Link:
        return link_at(pair[0].statement, sorted(self._hosts), note)

    def _from_parting(self, pair: Pair) -> _Way:
        for side, visit in enumerate(pair):
            if raised := has_raised(visit):
                note = f"{self._names[side]} alone catches {raised.partition(':')[0]} from here"
                handler = visit.following.statement if visit.following else visit.statement
                way = _Way([link_at(handler, [self._hosts[side]], "and goes on from here")], CAUGHT)
                return way.after(link_at(visit.statement, [self._hosts[side]], note))
        way = self._behind(pair, (math.inf, math.inf), is_sure=True, prefers_rank=True) or _Way()
        links = [
            link for link in way.links if (link.file, link.line) != (pair[0].statement.file, pair[0].statement.line)
        ]
        note = f"{PARTING_NOTE}, by {way.origin}" if way.origin and not links else PARTING_NOTE
        return dataclasses.replace(way, links=[self._link(pair, note), *links])

    def _behind(
        self,
        pair: Pair,
        ends: tuple[float, float],
        is_sure: bool,
        is_wanted: Callable[[str, Value], bool] = lambda path, value: False,
        prefers_rank: bool = False,
    ) -> _Way | None:
        """Why a statement has done different things on the two hosts. Unless `is_sure`, it only may have."""
        statement, read = pair[0].statement, _read_by_both(pair)
        own = origins.origin_in(statement.parts)
        if own and own[1] is origins.SET_ORDER and not is_sure:  # most sets are only asked what they hold
            own = None
        if (pair, ends) in self._tried or len(self._tried) > _MOST_PAIRS:
            return _Way([], own[1].name, own[0]) if own else None
        self._tried.add((pair, ends))
        if own and own[1] is origins.RANK and prefers_rank:
            return _Way([], own[1].name, own[0])
        paths = sorted(read, key=lambda path: not is_wanted(path, read[path][0]))
        given = list(self._given(pair, ends))
        for path in (path for path in paths if is_wanted(path, read[path][0]) and _differ(read[path])):
            return self._of_variable(pair, path, read[path])
        # What is asked about may be an object that cannot be seen into, beside a batch that differs on purpose.
        for path in (path for path in paths if is_wanted(path, read[path][0]) and _may_differ(read[path])):
            if way := self._of_variable(pair, path, read[path]):
                return way
        for results, values in given:
            if _differ(values) or results[0].statement is not results[1].statement:
                return self._of_setters(results, "the result", values, "returned", pair)
        if differing := [path for path in paths if _differ(read[path])]:
            # A share's start differs on purpose. An end that one host has set at another line may not.
            path = next((path for path in differing if self._is_set_apart(pair, path)), differing[0])
            return self._of_variable(pair, path, read[path])
        for results, values in given:
            if _may_differ(values) and (way := self._of_setters(results, "the result", values, "returned", pair)):
                return way
        if own:
            return self._from_origin(pair, *own)
        if is_sure and any(values[0].text.startswith("{") and ": " not in values[0].text for values in read.values()):
            return _Way([], origins.SET_ORDER.name)
        for path in paths:
            if _may_differ(read[path]) and (way := self._of_variable(pair, path, read[path])):
                return way
        return self._within(pair, ends) or (self._from_outside(pair) if is_sure else None)

    def _is_set_apart(self, uses: Pair, path: str) -> bool:
        one, other = (trail.setter(use, path) for trail, use in zip(self._trails, uses, strict=True))
        return bool(one and other and one.statement is not other.statement)

    def _given(self, pair: Pair, ends: tuple[float, float]) -> Iterator[tuple[Pair, Values]]:
        """What the user's functions have returned to a statement, the last first."""
        visits = [visit.rounds()[0] if visit.statement.is_loop and not visit.inner else visit for visit in pair]
        one, other = (visit.results(end) for visit, end in zip(visits, ends, strict=True))
        for results in reversed(list(zip(one, other, strict=False))):
            if results[0].result and results[1].result and results[0].statement.scopes == results[1].statement.scopes:
                yield results, (results[0].result, results[1].result)

    def _within(self, pair: Pair, ends: tuple[float, float]) -> _Way | None:
        """A generator or an iterator that the statement has asked may have ended on one host."""
        one, other = (
            [each for each in visit.inner if each.number < end] for visit, end in zip(pair, ends, strict=True)
        )
        if one and other and len(one) != len(other):
            stretches = [
                Stretch(trail, visits[0].number - 0.5, visits[-1].number + 0.5)
                for trail, visits in zip(self._trails, (one, other), strict=True)
            ]
            if found := partings.first_parting((stretches[0], stretches[1]), lambda visit: bool(visit.result)):
                return self._from_parting(found)
        return None

    def _from_origin(self, pair: Pair, expression: str, origin: origins.Origin) -> _Way:
        if origin is origins.GLOBAL_GENERATOR:
            one, other = (_last_seeding(trail, visit) for trail, visit in zip(self._trails, pair, strict=True))
            if one and other and (way := self._behind((one, other), (math.inf, math.inf), is_sure=False)):
                note = "the generator is seeded here" + (f", from {way.origin}" if not way.links else "")
                return way.after(self._link((one, other), note))
        return _Way([], origin.name, expression)

    def _from_outside(self, pair: Pair) -> _Way:
        """The statement has got different results from equal values."""
        found = origins.origin_in(pair[0].statement.parts, [origins.FILE])
        return _Way([], found[1].name if found else "")

    def _of_variable(self, uses: Pair, path: str, values: Values) -> _Way | None:
        one, other = (trail.setter(use, path) for trail, use in zip(self._trails, uses, strict=True))
        setters = [None if value is _UNSET else setter for value, setter in zip(values, (one, other), strict=True)]
        if setters.count(None) == 1 and _differ(values) and (way := self._set_on_one(uses, path, setters)):
            return way
        if one is None or other is None:
            return _Way([], name=path) if _differ(values) else None
        way = self._of_setters((one, other), f"`{path}`", values, "passed" if one is uses[0].caller else "set", uses)
        if way and way.name and _may_differ(values) and _IS_AN_ARRAY.match(values[0].text):
            return way  # the array has only led to what differs
        return way and dataclasses.replace(way, name=path)

    def _set_on_one(self, uses: Pair, path: str, setters: list[Visit | None]) -> _Way | None:
        one, other = (Stretch(trail, end=use.number + 0.5) for trail, use in zip(self._trails, uses, strict=True))
        if not (parting := partings.first_parting((one, other), partings.leading_to(*setters))):
            return None
        side, setter = next((side, setter) for side, setter in enumerate(setters) if setter)
        link = link_at(setter.statement, [self._hosts[side]], f"`{path}` is set here, on {self._names[side]} alone")
        fix = (
            f"the test at line {parting[0].statement.line} keeps some hosts from line {setter.statement.line}, which "
            f"sets `{path}`. Set it on every host, or use it only under the same test"
        )
        return dataclasses.replace(self._from_parting(parting).after(link), name=path, fix=fix)

    def _of_setters(self, pair: Pair, subject: str, values: Values, verb: str, uses: Pair) -> _Way | None:
        is_sure, statement = _differ(values), pair[0].statement
        if (is_sure or statement is not pair[1].statement) and (parting := self._parting_before(pair, uses)):
            return dataclasses.replace(self._from_parting(parting), fix=_fix_for_a_skip(parting))
        if statement is not pair[1].statement:
            links = [
                link_at(visit.statement, [host], f"{subject} is {verb} here on {name}")
                for visit, host, name in zip(pair, self._hosts, self._names, strict=True)
            ]
            return _Way(links) if is_sure else None
        if any(
            t.has_slept(statement, v.number, use.number) for t, v, use in zip(self._trails, pair, uses, strict=True)
        ):
            # These visits are not the last, and say something only if they are of the same round.
            counts = {sum(each.statement is statement for each in trail.visits) for trail in self._trails}
            if len(counts) > 1:
                return _Way([self._link(pair, f"{subject} is {verb} here")]) if is_sure else None
        ends = (uses[0].number, uses[1].number) if verb != "returned" else (math.inf, math.inf)
        way = self._behind(pair, ends, is_sure, lambda path, value: bool(value.digest) and value == values[0])
        if way is None and not is_sure:
            return None
        way = way or _Way()
        way.is_through_data |= not _IS_A_LABEL.fullmatch(values[0].text)
        is_shown = any((link.file, link.line) == (statement.file, statement.line) for link in way.links[:1])
        if way.links and (_only_passes_on(statement) or verb == "passed" or is_shown):
            return way
        if way.is_vague and not is_sure:  # of the lines that only may pass a difference on, the first says most
            return way
        way.is_vague = not is_sure
        note = f"{subject} is {verb} here" + (f", from {way.origin}" if way.origin and not way.links else "")
        texts = self._texts(values) if is_sure else []
        if texts and max(map(len, texts)) <= _LONGEST_IN_A_NOTE:
            note += ": " + ", ".join(f"{text} on {name}" for text, name in zip(texts, self._names, strict=True))
        return way.after(self._link(pair, note))

    def _parting_before(self, pair: Pair, uses: Pair) -> Pair | None:
        """A parting by which the hosts have run these statements unequally often."""
        same = pair[0].statement is pair[1].statement
        counts = {sum(each.statement is visit.statement for each in visit.call[: visit.index]) for visit in pair}
        if same and any(map(has_raised, pair)) and not all(map(has_raised, pair)):
            return pair
        if same and len(counts) == 1:
            return None
        if same and pair[0].statement.is_loop:
            return self._skipped_step(pair, uses)
        is_one_call = pair[0].statement.scopes == pair[1].statement.scopes and pair[0].place[0] == pair[1].place[0]
        one, other = (
            Stretch(trail, visit.call[0].number - 0.5 if is_one_call else -1, _end_of(visit, use))
            for trail, visit, use in zip(self._trails, pair, uses, strict=True)
        )
        return partings.first_parting((one, other), partings.leading_to(*pair))


def _end_of(setter: Visit, use: Visit) -> float:
    """A result is returned after its use has begun."""
    return max(setter.number, use.number) + 0.5


def _fix_for_a_skip(parting: Pair) -> str:
    """Sharing the value that differs would only hide that the hosts are at different items."""
    ways = [visit.following.statement.node for visit in parting if visit.following]
    if not any(isinstance(way, ast.Continue) for way in ways):
        return ""
    return (
        f"line {parting[0].statement.line} skips an item on some hosts only. Skip it on all, if "
        "multihost_utils.process_allgather(condition).any(), or keep it and mask it"
    )


def _yields(visit: Visit) -> bool:
    return isinstance(getattr(visit.statement.node, "value", None), ast.Yield)


def _feeding(stretches: tuple[Stretch, Stretch]) -> Callable[[Visit], bool]:
    """A comprehension has no head of its own. It goes on for as long as its generator yields."""
    is_under_way = partings.leading_to(*(stretch.at for stretch in stretches))
    return lambda visit: _yields(visit) and visit.caller is not None and is_under_way(visit.caller)


def _goes_round(head: Visit) -> bool:
    return head.following is not None and head.statement.encloses(head.following.statement)


def _only_passes_on(statement: Statement) -> bool:
    value = getattr(statement.node, "value", None)
    return isinstance(statement.node, ast.Return | ast.Assign) and value is not None and is_path(value)


def _last_seeding(trail: Trail, before: Visit) -> Visit | None:
    earlier = (visit for visit in reversed(trail.visits) if visit.number < before.number)
    return next((visit for visit in earlier if "random.seed(" in visit.statement.source), None)
