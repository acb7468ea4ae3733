"""Says why an array cannot be dealt out to a host's devices, one row each, as `pmap` and its helpers do."""

import ast
import math
import re

from deskpod.analysis.causes import lengths, operands
from deskpod.analysis.trails import Trail, Visit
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
