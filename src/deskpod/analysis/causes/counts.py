"""Finds where a count of the pod's devices or hosts has gone into a statement that has failed."""

import ast
import itertools
import math
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.pods import Pod
from deskpod.record.causes import Cause, Link
from deskpod.record.trail_file import Value

_A_COUNT = re.compile(
    r"[\w.]*\b((local_)?device_count|(process|host)_count|(local_)?devices)\(\)|[\w.]*mesh\.(shape|size)\b|\baxis_size\b"
)
_JOINS_PARTS = re.compile(r"make_array_from_process_local_data|host_local_array_to_global_array|process_allgather")
_TAKES_A_SHARE = re.compile(r"process_(index|count)$")
_IS_A_PLACE = re.compile(r"index|idx|rank|id\b|start|offset")
_MOST_VISITS = 100


def count_in(visit: Visit) -> str:
    found = (_A_COUNT.search(ast.unparse(part)) for part in visit.statement.parts)
    return next((each[0] for each in found if each), "")


def count_behind(trail: Trail, visit: Visit, end: float) -> tuple[str, Visit] | None:
    """A count of the pod's that has gone into a statement by way of plain numbers."""
    pending = [(visit, end)]
    for user, before in itertools.islice(pending, _MOST_VISITS):
        if count := count_in(user):
            return count, user
        for _, value, source in operands.inputs_of(trail, user, before):
            if source and value.text.isdecimal():
                pending.append((source, source.end_for(user)))
    return None


def _joined(trail: Trail, failing: Visit, numbers: set[int], hosts: list[int], count: int) -> Cause | None:
    """An array is longer than another by the number of hosts, since their parts of it were joined."""
    for _, value, visit in operands.behind(trail, failing):
        lengths = {int(length) for length in re.findall(r"\w\[(\d+)", value.text)} & numbers
        is_longer = count > 1 and any(length % count == 0 and length // count in numbers for length in lengths)
        if is_longer and (cause := joined_at(trail, failing, visit, hosts, count)):
            return cause
    return None


def joined_at(trail: Trail, failing: Visit, visit: Visit, hosts: list[int], count: int) -> Cause | None:
    """If this visit joins the parts of `count` hosts."""
    if not (call := next(filter(_JOINS_PARTS.search, operands.calls_of(visit)), None)):
        return None
    fix = (
        f"{call} at line {visit.statement.line} joins the hosts' arrays into one that is {count} times as "
        "long. Give it only this host's rows. If each has the whole array, use jax.make_array_from_callback"
    )
    given = (each for _, _, each in operands.behind(trail, visit))
    if any(_TAKES_A_SHARE.search(name) for each in given for name in operands.calls_of(each)):
        fix = (
            f"{call} at line {visit.statement.line} makes an array of all hosts' rows, and at line "
            f"{failing.statement.line} that meets one host's number of rows. Make the other array global in "
            "the same way, or take its length from the global array's shape"
        )
    return Cause([link_at(visit.statement, hosts, "the hosts' arrays are joined here")], fix=fix)


def _rounded_to_zero(behind: list[tuple[str, Value, Visit]], hosts: list[int]) -> Cause | None:
    """A pod has more devices than the job has items to share out."""
    for name, value, visit in behind:
        share = getattr(visit.statement.node, "value", None)
        if value.text != "0" or not (isinstance(share, ast.BinOp) and isinstance(share.op, ast.FloorDiv)):
            continue
        is_a_place = _IS_A_PLACE.search(f"{name} {ast.unparse(share.left)}")  # which may rightly be 0
        if not is_a_place and (count := _A_COUNT.search(ast.unparse(share.right))):
            fix = (
                f"line {visit.statement.line} divides `{ast.unparse(share.left)}` by {count[0]}, which is larger, so "
                f"`{name}` is 0. Round up there, or make it a multiple of that count"
            )
            return Cause([link_at(visit.statement, hosts, f"`{name}` becomes 0 here")], fix=fix)
    return None


def of_numbers(trail: Trail, failing: Visit, message: str, hosts: list[int], pod: Pod) -> Cause:
    """Where a number that the message names was worked out, and which count of the pod's that has gone by."""
    behind, numbers = operands.behind(trail, failing), set(map(int, re.findall(r"\b\d{1,12}\b", message)))
    if zero := _rounded_to_zero(behind, hosts):
        return zero
    if isinstance(failing.statement.node, ast.Assert | ast.Raise):
        tests = [failing, *(visit for name, _, visit in behind if not name)]
        read = [value for visit in tests for value in visit.values.values()]
        numbers |= {int(value.text) for value in read if value.text.isdecimal()}
    links = list[Link]()
    for name, value, visit in behind:
        is_worked_out = any(isinstance(node, ast.BinOp) for part in visit.statement.parts for node in ast.walk(part))
        if value.text in map(str, numbers) and is_worked_out and not visit.inner:
            links.append(link_at(visit.statement, hosts, f"`{name}` becomes {value.text} here"))
            if visit.result and visit.caller and visit.caller is not failing:
                links.append(link_at(visit.caller.statement, hosts, "and is used here"))
            break
    visits = (failing, *(visit for _, _, visit in behind))
    beside_meshes = (visit for visit in visits if "mesh" not in visit.statement.source.lower())
    asking = [(visit, count) for visit in beside_meshes if (count := count_in(visit))]
    if "shard" not in message.lower() and (joined := _joined(trail, failing, numbers, hosts, pod.hosts)):
        return joined
    asking.sort(key=lambda each: "device" not in each[1])
    links += [link_at(visit.statement, hosts, f"this depends on {count}") for visit, count in asking[:2]]
    given = (value.text for _, value, _ in operands.inputs_of(trail, failing, math.inf))
    sizes = numbers | {int(rows[1]) for text in given if (rows := re.match(r"\w+\[(\d+)", text))}
    # Any two sizes may differ by the number of hosts. One of them must be seen to come from a count of the pod's.
    askers = {visit for visit, _ in asking}
    counted = {pod.devices_per_host} | {
        int(value.text)
        for _, value, visit in behind
        if value.text.isdecimal() and askers & {visit, *(each for _, _, each in operands.behind(trail, visit))}
    }
    telling = {n for n in numbers if n > 1 or n == pod.devices_per_host}  # any shape may have a 1
    own = max((n for n in telling if n * pod.hosts in sizes and counted & {n, n * pod.hosts}), default=0)
    if not (asking and own and pod.hosts > 1):
        return Cause(links)
    lines = " and ".join(dict.fromkeys(f"{count} at line {visit.statement.line}" for visit, count in asking[:2]))
    return Cause(
        links,
        fix=f"{own * pod.hosts} is {own} times the number of hosts, so the pod's size may stand where one host's "
        f"belongs, or the reverse. Look at {lines}. What a host holds or feeds goes by jax.local_device_count(), and "
        "a global array by jax.device_count()",
    )
