"""Finds the call that has donated an array which a statement then uses, and the line that has kept it."""

import ast
import itertools
import math
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause

_DELETED = re.compile(r"deleted|donated")
_COPIES_SHALLOWLY = frozenset(["copy", "copy.copy"])


def _arguments(visit: Visit) -> dict[str, str]:
    """For each argument of a statement's calls, the last name of what it is given to."""
    calls = (node for part in visit.statement.parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return {ast.unparse(each): ast.unparse(call.func).rpartition(".")[2] for call in calls for each in call.args}


def of_deleted(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    """The first call of a donating function that was given a deleted array, under this name or the one it came by."""
    deleted = (each for each in operands.inputs_of(trail, failing, math.inf) if "deleted" in each[1].layout)
    name, _, setter = next(deleted, ("", None, None))
    if setter is None:
        return _by_a_shallow_copy(trail, failing, hosts) if _DELETED.search(message) else None
    if found := _donated_after(trail, name, setter, failing, hosts):
        return found
    # It may have been handed on since, as to a logger or a tracker of the best state.
    for _, _, earlier in operands.behind(trail, setter, through_objects=True):
        if (kept := _alias_made_by(earlier)) and (found := _donated_after(trail, kept, earlier, failing, hosts)):
            return found
    return _by_a_shallow_copy(trail, failing, hosts)


def _donating(trail: Trail) -> set[str]:
    """The last names of the functions that donate."""
    statements = {visit.statement for visit in trail.visits if "donate_arg" in visit.statement.text}
    return {ast.unparse(target).rpartition(".")[2] for statement in statements for target in statement.targets}


def _by_a_shallow_copy(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    """The failing line has its arrays from a copy of an object or a container, which has shared them with a step."""
    donating = _donating(trail)
    users = itertools.islice(failing.outwards(), 2)  # a method's object is its caller's
    for _, _, visit in (each for user in users for each in operands.behind(trail, user, through_objects=True)):
        if not _COPIES_SHALLOWLY.intersection(operands.calls_of(visit)):
            continue
        later = (each for each in trail.visits if visit.number < each.number < failing.number)
        steps = (each for each in later if donating.intersection(_arguments(each).values()))
        step = next(steps, None)
        rebound = set(_arguments(step)) & set(map(ast.unparse, step.statement.targets)) if step else set()
        if step and rebound & set(failing.values):
            fix = (
                f"the copy at line {visit.statement.line} still shares its arrays with what line "
                f"{step.statement.line} donates. Copy those too, with jax.tree.map(jnp.copy, ...) or jax.device_get"
            )
            links = [(visit, "this copies no array"), (step, "and they are donated here")]
            return Cause([link_at(each.statement, hosts, note) for each, note in links], fix=fix, is_sure_of_fix=True)
    return None


def _alias_made_by(visit: Visit) -> str:
    match visit.statement.node:
        case ast.Assign([target], ast.Name() | ast.Attribute()):
            return ast.unparse(target)
    return ""


def _donated_after(trail: Trail, name: str, setter: Visit, failing: Visit, hosts: list[int]) -> Cause | None:
    later = [visit for visit in trail.visits if setter.number <= visit.number < failing.number]
    donating = _donating(trail)
    for visit in later:
        given = [each for each, function in _arguments(visit).items() if function in donating]
        if alias := next((each for each in given if each == name or each in setter.values), None):
            fix = f"use the result of line {visit.statement.line} in its place, or do not donate it there"
            if alias != name:
                copy = f"`{name}` is the same array as `{alias}`: copy it at line {setter.statement.line}"
                fix = f"{copy}, with jax.tree.map(jnp.copy, ...)"
            return Cause([link_at(visit.statement, hosts, f"`{alias}` is donated here")], fix=fix, is_sure_of_fix=True)
    return None
