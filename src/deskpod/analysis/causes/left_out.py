"""Finds what a figure of the job's leaves out: the last rows of its data, or the other hosts' parts."""

import ast
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from deskpod.analysis import origins
from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import Differences, link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause
from deskpod.record.statements import paths_in
from deskpod.record.trail_file import Value

_ARRAY = re.compile(r"(?:b?float|u?int|bool)\d*\[(\d+)((?:,\d+)*)\]")
_LONG_LIST = re.compile(r"[(\[](\d+) items")
_A_FLOAT = re.compile(r"(?<![\w.'])-?\d+\.\d+")
_REPORTS = re.compile(r"(^|\.)(print|info|log\w*|write\w*|dump|(add_)?scalars?)$")
_ADDS_UP = re.compile(r"(^|\.)(nan|f)?(mean|sum|average|median|count_nonzero)$")
_SAYS_WHOSE = re.compile(r"local|host|process|rank|shard|worker|replica|\bmy|mine|\bown", re.IGNORECASE)


class Batch(NamedTuple):
    rows: int
    own_rows: int  # of one host
    row_shapes: Collection[str]  # such as ",28,28"


class Pass(NamedTuple):
    """The batches that a function was given, from one training step to the next."""

    rows: int
    batch: Batch
    end: float  # the time of its last launch


def _lengths(value: Value, row_shapes: Collection[str]) -> Iterator[int]:
    """Those of a list of records, or of arrays whose rows are like a batch's."""
    if found := _LONG_LIST.match(value.text):
        yield int(found[1])
    elif not value.layout:
        yield from (int(length) for length, row in _ARRAY.findall(value.text) if row in row_shapes)


def _cuts(visit: Visit, length: int, batch: Batch) -> bool:
    """Whether a statement counts whole batches in that length, or tells a library's loader about the remainder."""
    lengths = {str(length), str(length * batch.own_rows // batch.rows)}
    for node in (node for part in visit.statement.parts for node in ast.walk(part)):
        match node:
            case ast.keyword("drop_remainder" | "drop_last"):
                return True
            case ast.BinOp(whole, ast.FloorDiv() | ast.Mod(), size) | ast.Call(ast.Name("range"), [_, whole, size]):
                read = (visit.values.get(ast.unparse(path), Value("")).text for path in paths_in(whole))
                divisor = visit.values.get(ast.unparse(size))
                if lengths.intersection(read) and (not divisor or divisor.text in map(str, batch[:2])):
                    return True
    return False


def _skips(visit: Visit, left: int) -> bool:
    """As `if len(batch) < size: break` does."""
    has_seen = any(value.text == str(left) for path, value in visit.values.items() if "len(" in path or "shape" in path)
    node = visit.statement.node
    return has_seen and isinstance(node, ast.If) and isinstance(node.body[0], ast.Break | ast.Continue | ast.Return)


def _loop_around(launch: Visit) -> Visit | None:
    """The first visit of the nearest loop, which may be a comprehension."""
    for visit in launch.outwards():
        nodes = (node for part in visit.statement.parts for node in ast.walk(part))
        if any(isinstance(node, ast.comprehension) for node in nodes):
            return visit
        for head in reversed(visit.call[: visit.index]):
            if head.statement.is_loop and head.statement.encloses(visit.statement):
                return head
    return None


def of_last_rows(
    trails: tuple[Trail, Trail], launch: Visit, fed: Pass, hosts: list[int], is_step: Callable[[Visit], bool]
) -> Cause | None:
    """Data behind a pass's batches that is longer than they are together, by less than a batch."""
    trail, other = trails
    if not (loop := _loop_around(launch)):
        return None

    def is_earlier_step(visit: Visit) -> bool:  # the weights lead back through one to the training's data
        return visit.number < loop.number and visit not in launch.outwards() and is_step(visit)

    behind = (each for start in (launch, loop) for each in operands.behind(trail, start, True, is_earlier_step))
    users = [launch, loop, *(visit for _, _, visit in behind)]
    everyones = {value for visit in other.visits for value in visit.values.values()}
    for path, value in (pair for user in users for pair in user.values.items()):
        batch = fed.batch.rows if value in everyones else fed.batch.own_rows
        for length in _lengths(value, fed.batch.row_shapes):
            left = length - fed.rows * batch // fed.batch.rows
            if not 0 < left < batch:
                continue
            cuts = [visit for visit in trail.visits if visit.number > loop.number and _skips(visit, left)][:1]
            if not cuts and not _is_known(trail, loop, fed, length, left):
                cuts = [visit for visit in users if _cuts(visit, length, fed.batch)][:2]
            if not cuts:  # the job sees to the rest, or has asked for only so many
                continue
            links = [link_at(visit.statement, hosts, "this takes only whole batches") for visit in cuts]
            callers = (visit.caller for visit in cuts if visit.caller and visit.caller is not loop)
            links += [link_at(visit.statement, hosts, "called from here") for visit in callers]
            whose = "the" if value in everyones else f"host {hosts[0]}'s"
            size = f"{left} of {whose} {length} rows"
            return Cause(links, name=path, size=size)
    return None


def _takes_the_end(visit: Visit, length: int) -> bool:
    """As `data[start:]` does."""
    for node in (node for part in visit.statement.parts for node in ast.walk(part)):
        match node:
            case ast.Subscript(data, ast.Slice(ast.expr(), None)) if ast.unparse(data) in visit.values:
                if re.search(rf"\[{length}\b", visit.values[ast.unparse(data)].text):
                    return True
    return False


def _is_known(trail: Trail, loop: Visit, fed: Pass, length: int, left: int) -> bool:
    """Whether the job takes the remaining rows up after its loop, or works out there how many they are."""
    end = trail.number_at(fed.end)
    for visit in (each for each in trail.visits if each.number > end):
        if _takes_the_end(visit, length):
            return True
        for path, value in visit.values.items():
            is_counted = value.text == str(left) and visit.call is loop.call
            setter = trail.setter(visit, path) if is_counted else None
            if str(left) in dict(_ARRAY.findall(value.text)) or (setter and not setter.statement.is_loop):
                return True
    return False


def _reports(visit: Visit) -> bool:
    return isinstance(visit.statement.node, ast.Expr) and any(map(_REPORTS.search, operands.calls_of(visit)))


def _on_other_host(one: Visit, other: Visit, value: Value, is_step: Callable[[Visit], bool]) -> str | None:
    """What another host has made at the same place: "" if only its inputs were seen to differ, None if it is equal."""
    pairs = list(zip(one.results(math.inf), other.results(math.inf), strict=False))
    for own, theirs in pairs[-1:]:
        if own.result == value and theirs.result:
            return theirs.result.text if theirs.result != value else None
    read = [(own, other.values[path]) for path, own in one.values.items() if path in other.values]
    if is_step(one) or one.inner or all(own.digest == theirs.digest for own, theirs in read):
        return None
    return ""


def _adds_up_own(visit: Visit, everyones: Collection[Value]) -> bool:
    """Whether a statement takes a sum or a mean of something that the other host has not."""
    adds = isinstance(visit.statement.node, ast.AugAssign) or any(map(_ADDS_UP.search, operands.calls_of(visit)))
    given = [*visit.values.values(), *(each.result for each in visit.results(math.inf) if each.result)]
    return adds and any(value not in everyones for value in given)


def _passes_on(visit: Visit, setter: Visit, path: str, text: str) -> bool:
    """Whether a visit reads what a setter has made: by its name, or by its text if that is known."""
    is_by_name = path in visit.values and any(each.call is setter.call for each in visit.outwards())
    is_by_text = bool(text) and any(value.text == text for value in visit.values.values())
    return visit.number > setter.number and (is_by_name or is_by_text)


def of_own_part(
    differences: Differences, trails: tuple[Trail, Trail], hosts: tuple[int, int], is_step: Callable[[Visit], bool]
) -> Cause | None:
    """A number that the first host alone reports, which it has made of its own part of a model's results."""
    own, other = trails
    elsewhere = {visit.statement for visit in other.visits}
    sharing = [visit for visit in other.visits if _reports(visit) or is_step(visit)]
    everyones = {value for visit in other.visits for value in visit.values.values()}
    firsts = {visit.statement: visit for visit in reversed(own.visits) if visit.statement not in elsewhere}
    for report in filter(_reports, reversed(firsts.values())):
        if _SAYS_WHOSE.search(report.statement.text):
            continue
        for path, value, setter in operands.inputs_of(own, report, math.inf):
            if not setter or not _A_FLOAT.search(value.text) or _ARRAY.search(value.text):
                continue
            twin = other.counterpart(setter, own)
            theirs = _on_other_host(setter, twin, value, is_step) if twin else None
            if twin is None or theirs is None or any(_passes_on(visit, twin, path, theirs) for visit in sharing):
                continue
            behind = [(value, setter), *((each, visit) for _, each, visit in operands.behind(own, setter, True))]
            is_timed = any(origins.origin_in(visit.statement.parts, [origins.CLOCK]) for _, visit in behind)
            is_of_a_model = any(each.layout for _, visit in behind for each in visit.values.values())
            if not any(_adds_up_own(visit, everyones) for _, visit in behind):
                continue
            cause = differences.of_values((setter, twin), lambda path, value: False)
            is_a_share = cause and cause.origin in (origins.RANK.name, origins.OWN_DEVICES.name)
            if cause and is_a_share and is_of_a_model and not is_timed:
                links = [link_at(report.statement, [hosts[0]], f"`{path}` is reported here")]
                links.append(link_at(setter.statement, list(hosts), "each host works out its own here"))
                rows = dict(zip(hosts, (value.text, theirs), strict=True)) if theirs else {}
                return Cause(
                    [*links, *cause.links[:1], *cause.links[1:][-1:]], name=path, origin=cause.origin, rows=rows
                )
    return None
