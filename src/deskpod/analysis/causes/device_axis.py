"""Explains errors over an array's first axis, where that has a row for each device, as for `pmap`, or for each host."""

import ast
import math
import re

from deskpod.analysis.causes import lengths, operands
from deskpod.analysis.trails import Trail, Visit
from deskpod.pods import Pod
from deskpod.record.causes import Cause


def _calls_a_pmap(trail: Trail, failing: Visit) -> bool:
    """One that maps all its arguments, and has refused them before it traced anything."""
    functions = (function for function in operands.calls_of(failing) if re.fullmatch(r"[\w.]+", function))
    makers = filter(None, (trail.setter(failing, function) for function in functions))
    texts = [" ".join(map(ast.unparse, maker.statement.parts)) for maker in makers]
    return not failing.inner and any("pmap" in text and not re.search("in_axes|static_", text) for text in texts)


def of_first_axis(trail: Trail, failing: Visit, message: str, hosts: list[int], devices: int) -> Cause | None:
    is_cut = re.search(rf"into shape \({devices}, ?(newaxis|-1)", message) is not None
    if devices == 1 or not (is_cut or _calls_a_pmap(trail, failing)):
        return None
    for name, value, _ in operands.inputs_of(trail, failing, math.inf):
        first = int(next(iter(operands.shape_of(value)), 0))
        is_wrong = first % devices if is_cut else first not in (0, devices)
        path = name if name in failing.values else ""
        if is_wrong and (origin := lengths.origin_of(trail, failing, first, path)):
            wanted = "a multiple of jax.local_device_count()" if is_cut else "jax.local_device_count()"
            fix = (
                f"the first axis of `{name}` is dealt out to this host's {devices} devices, and has length {first}. "
                f"At line {origin.line}, make it {wanted}"
            )
            if not is_cut:
                fix += ", and put any other axis behind it" if first < devices else ", with only this host's share"
            return Cause([lengths.link_to(origin, hosts)], fix=fix, is_sure_of_fix=True)
    return None


def fix_for_an_axis_more(trail: Trail, failing: Visit, pod: Pod) -> str:
    """On one machine such an axis may have length 1, and pass unnoticed."""
    for _, value, visit in operands.behind(trail, failing):
        text = " ".join(map(ast.unparse, visit.statement.parts))
        if "process_allgather(" in text and "tiled" not in text and operands.shape_of(value)[:1] == [str(pod.hosts)]:
            return (
                f"process_allgather at line {visit.statement.line} puts an axis of the {pod.hosts} hosts in front. "
                "Reduce over that axis, or pass tiled=True to join the hosts' rows"
            )
    for name, value, _ in operands.inputs_of(trail, failing, math.inf):
        if "pmap" in value.layout and operands.shape_of(value) and not _calls_a_pmap(trail, failing):
            return (
                f"`{name}` comes from pmap, and has a row for each of this host's devices. Take one, as with "
                "flax.jax_utils.unreplicate, or reduce over that axis"
            )
    return ""
