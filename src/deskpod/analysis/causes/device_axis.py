"""Explains errors over an array's first axis, where that has a row for each device, as for `pmap`, or for each host."""

import ast
import math
import re

from deskpod.analysis.causes import lengths, operands
from deskpod.analysis.trails import Trail, Visit
from deskpod.pods import Pod
from deskpod.record.causes import Cause
from deskpod.record.statements import is_path
from deskpod.record.trail_file import Value


def _given_to_a_pmap(trail: Trail, failing: Visit) -> set[str]:
    """The arguments of one that maps them all, and has refused them before it traced anything."""
    given = set[str]()
    nodes = (node for part in failing.statement.parts for node in ast.walk(part))
    for call in (node for node in nodes if isinstance(node, ast.Call) and not failing.inner):
        maker = trail.setter(failing, ast.unparse(call.func)) if is_path(call.func) else None
        text = ast.unparse(call.func) if isinstance(call.func, ast.Call) else maker.statement.text if maker else ""
        if "pmap" in text and not re.search("in_axes|static_", text):
            given.update(ast.unparse(each).removeprefix("*") for each in call.args)
    return given


def of_first_axis(trail: Trail, failing: Visit, message: str, hosts: list[int], devices: int) -> Cause | None:
    cut = re.search(rf"into shape \({devices}, ?(?:newaxis|-1)([\d, ]*)\)", message)
    mapped = _given_to_a_pmap(trail, failing)
    for name, value, _ in operands.inputs_of(trail, failing, math.inf) if devices > 1 else ():
        leaf = value._replace(text=value.text.lstrip("(["))  # of `*args`, the first
        first, *rest = map(int, operands.shape_of(leaf) or ["0"])
        is_cut = cut is not None and rest == list(map(int, re.findall(r"\d+", cut[1]))) and first % devices != 0
        if not (is_cut or (name in mapped and first not in (0, devices))):
            continue
        if origin := lengths.origin_of(trail, failing, first, name if name in failing.values else ""):
            fact = f"the first axis of `{name}` is dealt out to this host's {devices} devices, and has length {first}"
            step = f"line {origin.line}, make it {'a multiple of ' if is_cut else ''}jax.local_device_count()"
            if is_cut:
                fix = f"At {step}"
            elif origin.count_of_pod:
                fix = f"At {step}, with only this host's share. For more rows than devices, put a vmap inside the pmap"
            else:
                fix = (
                    f"If each device is to have a part, at {step}, and put any other axis behind it. If all are to "
                    "have the same, as of weights, replicate it, or give it in_axes=None"
                )
            return Cause([lengths.link_to(origin, hosts)], fix=f"{fact}. {fix}", is_sure_of_fix=True)
    return None


def _has_a_row_for_each_local_device(value: Value, pod: Pod) -> bool:
    """A `pmap` with an `axis_name` gives its mesh that name. That mesh has this host's devices alone."""
    shape, count = operands.shape_of(value), pod.devices_per_host
    is_local = re.search(rf"P\('(\w+)',?\) on mesh\(\1={count}\)", value.text) and pod.hosts > 1
    return bool(shape and ("pmap" in value.layout or (is_local and shape[0] == str(count))))


def fix_for_an_axis_more(trail: Trail, failing: Visit, pod: Pod) -> str:
    """On one machine such an axis may have length 1, and pass unnoticed."""
    shapes = [operands.shape_of(value) for _, value, _ in operands.inputs_of(trail, failing, math.inf)]
    for _, value, visit in operands.behind(trail, failing):
        is_still_there = operands.shape_of(value) in shapes and operands.shape_of(value)[:1] == [str(pod.hosts)]
        text = visit.statement.text
        if "process_allgather(" in text and "tiled" not in text and is_still_there:
            return (
                f"process_allgather at line {visit.statement.line} puts an axis of the {pod.hosts} hosts in front. "
                "Reduce over that axis, or pass tiled=True to join the hosts' rows"
            )
    for name, value, _ in operands.inputs_of(trail, failing, math.inf):
        if _has_a_row_for_each_local_device(value, pod) and not _given_to_a_pmap(trail, failing):
            return (
                f"`{name}` comes from pmap, and has a row for each of this host's devices. Take one, as with "
                "flax.jax_utils.unreplicate, or reduce over that axis"
            )
    return ""
