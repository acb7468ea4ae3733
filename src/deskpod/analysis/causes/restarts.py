"""Compares what a statement reads after a restart with what it has read in the first run."""

import ast
import itertools
import math
import re
from collections.abc import Iterator

from deskpod.analysis.causes import operands, specs
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.causes.partings import has_raised
from deskpod.analysis.rank_flow import variables_in
from deskpod.analysis.trails import Trail, Visit, names_of
from deskpod.record.causes import Cause, FirstRun, Link, Readings
from deskpod.record.trail_file import Value

_PREVIEW = re.compile(r"(?<=\]) \[[^\]]*\]| on mesh\([^)]*\)")
_A_STRING = re.compile(rf"({specs.SPEC})|'[^']*'(?!:)")  # but for a spec's axes and a dict's keys
_A_FLOAT = re.compile(r"-?\d+\.\d+(e-?\d+)?|-?\d+e-?\d+")
_AN_INT = re.compile(r"(?<![\w\[,])-?\d+(?![\w\]]| items)")
_HAS_AN_ARRAY = re.compile(r"\w+\[[\d,]*\]")
_LAYOUT = re.compile(specs.SPEC)
_ABOUT_A_FORM = re.compile(r"structure|type|shape|shard|device|attribute|pytree|hashable", re.IGNORECASE)
_LONGEST_TEXT = 60
_MOST_LINKS = 3
_MOST_VISITS = 30
_MOST_VISITS_BEHIND = 200


def _form(value: Value) -> str:
    """Its containers, types, shapes and shardings, without its numbers."""
    is_cut = value.text.endswith("...")  # at a place that depends on its numbers
    text = _PREVIEW.sub("", value.text.rpartition(" [" if " [" in value.text else ",")[0] if is_cut else value.text)
    text = _A_STRING.sub(lambda found: found[1] or "str", text)
    return _AN_INT.sub("int", _A_FLOAT.sub("float", text))


def readings_in(trail: Trail) -> FirstRun:
    found: FirstRun = {}
    for visit in trail.visits:
        read = found.setdefault((visit.statement.file, visit.statement.line), {})
        for path, value in visit.values.items():
            readings = read.setdefault(path, Readings(value.digest))
            readings.forms[_form(value)] = None
            if value.digest != readings.first:
                readings.later = value.text
    return found


def _readings(visit: Visit, path: str, first: FirstRun) -> Readings:
    return first.get((visit.statement.file, visit.statement.line), {}).get(path, Readings(""))


def _changed(visit: Visit, first: FirstRun) -> Iterator[tuple[str, Value, str]]:
    """What it reads in a form that the first run never had there, and the form that this had."""
    for path, value in visit.values.items():
        forms = _readings(visit, path, first).forms
        now = _form(value)
        is_new = not any(now.startswith(each) or each.startswith(now) for each in forms)
        if forms and is_new and any(map(_HAS_AN_ARRAY.search, (now, *forms))):
            yield path, value, next(iter(forms))


def _shapes(form: str) -> list[str]:
    return re.findall(r"\w(\[[\d,]*\])", form)


def _gravity(change: tuple[str, Value, str]) -> tuple[bool, bool]:
    """JAX takes a NumPy array for one of its own, but no other container, and seldom another type."""
    forms = _form(change[1]), change[2]
    types = [_HAS_AN_ARRAY.findall(form) for form in forms]
    containers = [re.sub(r"[^][(){}]", "", _LAYOUT.sub("", _HAS_AN_ARRAY.sub("", form))) for form in forms]
    return containers[0] != containers[1], types[0] != types[1]


def _maker(trail: Trail, visit: Visit, value: Value) -> Visit:
    """Follows a value into the functions that have returned it, also as one of several."""
    for _ in range(_MOST_VISITS):
        returned = next(reversed(visit.results(math.inf)), None)
        if returned is None:
            break
        path = next((path for path, each in returned.values.items() if each == value), "")
        setter = trail.setter(returned, path) if path else None
        if setter is None or setter is visit:
            return returned
        visit = setter
    return visit


def _has_run(visit: Visit, first: FirstRun) -> bool:
    return (visit.statement.file, visit.statement.line) in first


def _passed_by(setter: Visit, use: Visit, path: str, first: FirstRun, hosts: list[int]) -> Link | None:
    """An assignment to a variable, in an `if` between these two, that only the first run has come to."""
    if setter.call is not use.call:
        return None
    visited = {each.statement.line for each in use.call}
    for test in use.call[setter.index + 1 : use.index]:
        statement = test.statement
        for node in ast.walk(statement.node) if isinstance(statement.node, ast.If) else ():
            if not isinstance(node, ast.Assign) or path not in variables_in(node, ast.Store):
                continue
            if (statement.file, node.lineno) in first and node.lineno not in visited:
                note = f"only the first run sets `{path}` here"
                return Link(statement.file, node.lineno, hosts, note, statement.function, ast.unparse(node))
    return None


def of_restart(trail: Trail, failing: Visit, message: str, first: FirstRun, hosts: list[int]) -> Cause | None:
    """Follows an input whose form has changed back to a line that only the restart runs."""
    pending = [failing] if _has_run(failing, first) else []
    for visit in itertools.islice(pending, _MOST_VISITS):
        for path, value, before in sorted(_changed(visit, first), key=_gravity, reverse=True):
            is_grave = _shapes(_form(value)) != _shapes(before) and all(map(_shapes, (_form(value), before)))
            if not (is_grave or _ABOUT_A_FORM.search(message)) or not (setter := trail.setter(visit, path)):
                continue
            maker = setter if setter in failing.outwards() else _maker(trail, setter, value)
            if passed_by := _passed_by(setter, visit, path, first, hosts):
                fix = (
                    f"the first run sets `{path}` at line {passed_by.line}, and the restart does not come there. So it "
                    f"is {_form(value)[:_LONGEST_TEXT]}, where it was {before[:_LONGEST_TEXT]}. Do that on both ways, "
                    "or save and restore it"
                )
                return Cause([passed_by], fix=fix, is_sure_of_fix=True)
            if _has_run(maker, first):
                pending += [] if maker in pending else [maker]
                continue
            fix = (
                f"the first run came through line {failing.statement.line}. After the restart, line "
                f"{maker.statement.line} gives `{path}` in another form: {_form(value)[:_LONGEST_TEXT]}, where it was "
                f"{before[:_LONGEST_TEXT]}. Give it the containers, shapes and shardings of a fresh one there: "
                "replicate or place it as the first run did, or restore into a fresh one as the target"
            )
            links = [link_at(maker.statement, hosts, f"`{path}` comes back in another form here")]
            return Cause(links, fix=fix, is_sure_of_fix=True)
    return None


def begun_afresh(trail: Trail, launch: Visit, argument: ast.AST, first: FirstRun, hosts: list[int]) -> Cause:
    """The variables behind a launch's argument that the first run has changed, and that are at their start again."""
    names = {node.id for node in ast.walk(argument) if isinstance(node, ast.Name)}
    callers = set(launch.outwards())
    pending, links = [(launch, math.inf)], list[Link]()
    for visit, end in itertools.islice(pending, _MOST_VISITS_BEHIND):
        for path, value, setter in operands.inputs_of(trail, visit, end):
            is_a_result = path.endswith("(...)")
            if setter is None or (visit is launch and not is_a_result and names_of(path)[0] not in names):
                continue
            readings = _readings(visit, path, first)
            is_at_start = value.is_whole and readings.later and readings.first == value.digest
            if is_at_start and setter is not visit.caller and _is_as_at_first(trail, setter, first):
                now, then = value.text[:_LONGEST_TEXT], readings.later[:_LONGEST_TEXT]
                note = f"`{path}` starts again from {now} here, where the first run went on to {then}"
                links.append(link_at(setter.statement, hosts, note))
                if setter.caller and setter.caller not in callers:
                    links.append(link_at(setter.caller.statement, hosts, "a restart begins this afresh"))
            elif (setter, setter.end_for(visit)) not in pending:
                pending.append((setter, setter.end_for(visit)))
    return Cause(links[:_MOST_LINKS])


def _is_as_at_first(trail: Trail, setter: Visit, first: FirstRun) -> bool:
    """A line that only the restart runs has restored the value, which may be the first one by chance."""
    sources = (setter, *(visit for _, _, visit in operands.behind(trail, setter)))
    return not _is_in_a_loop(setter) and all(_has_run(visit, first) for visit in sources)


def _is_in_a_loop(visit: Visit) -> bool:
    """What each round works out anew is no state."""
    earlier = ((head, each) for each in visit.outwards() for head in each.call[: each.index + 1])
    return any(head.statement.is_loop and head.statement.encloses(each.statement) for head, each in earlier)


def swallowed(trail: Trail, first: FirstRun, hosts: list[int]) -> Cause | None:
    """The first exception that the job has caught from a line which only the restart runs."""
    for visit in trail.visits:
        if (error := has_raised(visit)) and not _has_run(visit, first) and visit.following:
            raised = link_at(visit.statement, hosts, f"this raises {error}")
            return Cause([raised, link_at(visit.following.statement, hosts, "and the job catches that here")])
    return None


def skipping(trail: Trail, first: FirstRun, hosts: list[int]) -> Cause | None:
    """The loop in which a restart alone takes items and drops them, and where its count comes from."""
    for visit in trail.visits:
        is_dropped = isinstance(visit.statement.node, ast.Expr) and "next" in operands.calls_of(visit)
        if is_dropped and visit.index and not _has_run(visit, first):
            head = visit.call[visit.index - 1]
            links = [link_at(head.statement, hosts, "the restart skips items here")]
            for path, value, setter in operands.inputs_of(trail, head, math.inf):
                if setter and value.text.isdecimal():
                    links.append(link_at(setter.statement, hosts, f"`{path}` becomes {value.text} here"))
            return Cause(links)
    return None
