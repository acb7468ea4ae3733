"""Compares a statement that has failed with the last time that it came through, on the same host."""

import ast
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause
from deskpod.record.events import Frame
from deskpod.record.trail_file import Value

_LONGEST_TEXT = 70


def _type_of(value: Value) -> str:
    """Without the elements, which change from step to step."""
    return value.text.partition(" [")[0] if operands.shape_of(value) else ""


def _last_success(trail: Trail, failing: Visit) -> Visit | None:
    under_way = set(failing.outwards())
    own = (each for each in reversed(trail.visits) if each.statement is failing.statement and each not in under_way)
    last = next((each for each in own if each.number < failing.number), None)
    has_raised = last is not None and last.following is not None and bool(last.following.caught)
    return None if has_raised else last


def _other_type(trail: Trail, failing: Visit, earlier: Visit, hosts: list[int]) -> Cause | None:
    for path, value in failing.values.items():
        before, now = _type_of(earlier.values.get(path, value)), _type_of(value)
        if before and now and before != now and (setter := trail.setter(failing, path)):
            maker = operands.maker_behind(trail, value, setter, failing.number)
            note = f"`{path}` becomes {now[:_LONGEST_TEXT]} here. It was {before[:_LONGEST_TEXT]} the time before"
            fix = (
                f"line {failing.statement.line} has worked while `{path}` was {before[:_LONGEST_TEXT]}. See why line "
                f"{maker.statement.line} now makes it otherwise"
            )
            shapes = operands.shape_of(value), operands.shape_of(earlier.values[path])
            if shapes[0][1:] == shapes[1][1:] and int(shapes[0][0]) < int(shapes[1][0]):
                fix += ". If it is a short last batch, pad it or drop it"
            return Cause([link_at(maker.statement, hosts, note)], fix=fix)
    return None


def _other_caller(failing: Visit, earlier: Visit, hosts: list[int]) -> Cause | None:
    calls = (reversed(list(visit.outwards())) for visit in (failing, earlier))
    parting = next(((now, then) for now, then in zip(*calls, strict=False) if now is not then), None)
    if parting is None:
        return None
    now, then = (visit.statement for visit in parting)
    links = [link_at(then, hosts, "it has already come through, called from here")] if then is not now else []
    links += [link_at(now, hosts, "and is called again from here")] if now is not failing.statement else []
    # A call with no new input that fails the second time has found the state that its first time has left.
    is_a_bare_call = isinstance(failing.statement.node, ast.Expr) and not failing.inner
    is_alike = failing.values == earlier.values and all(value.is_whole for value in failing.values.values())
    if not (is_a_bare_call and is_alike):
        return Cause(links) if then is not now else None
    fix = (
        f"line {failing.statement.line} has already run with the same values, and fails when it is repeated. Note "
        f"that it has been done, and skip it when line {now.line} comes to it again"
    )
    return Cause(links, fix=fix)


def of_earlier_success(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    if not (earlier := _last_success(trail, failing)) or failing.statement.is_loop:
        return None
    is_about_a_spec_alone = "P(" in message and not re.search(r"\w\[\d|shape|size", message)
    changed = None if is_about_a_spec_alone else _other_type(trail, failing, earlier, hosts)
    return changed or _other_caller(failing, earlier, hosts)


def of_late_lines(trail: Trail, place: Frame, hosts: list[int]) -> Cause:
    """What the function around a line has called for the first time in a later round, the latest first."""
    own = [each for each in trail.visits if each.statement.file == place.file and each.statement.has_line(place.line)]
    if len(own) < 2:
        return Cause()
    early = {visit.statement for visit in trail.visits if visit.number <= own[1].number}
    scopes = own[0].statement.scopes
    late = (visit for visit in trail.visits if visit.statement not in early and visit.number < own[-1].number)
    below = (visit for visit in late if any(each.statement.scopes == scopes for each in visit.outwards()))
    statements = dict.fromkeys(visit.statement for visit in below if visit.statement.targets or visit.result)
    return Cause([link_at(each, hosts, "this runs only late in the job") for each in list(statements)[::-1][:3]])
