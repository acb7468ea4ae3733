"""Follows an object that lacks what a statement asks of it back to the line that has put it in that variable."""

import ast
import math
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause
from deskpod.record.statements import is_path
from deskpod.record.trail_file import Value

_LACKS = re.compile(
    r"'(?:\w+\.)*(\w+)' object (?:has no attribute '(\w+)'|is not \w+|does not support)|type '(\w+)' has no"
)
_MOST_VISITS = 30


def _is_of_type(value: Value, name: str) -> bool:
    starts = {"NoneType": "None", "list": "[", "tuple": "(", "dict": "{", "str": "'"}
    if name in ("int", "float"):
        return re.fullmatch(r"-?\d+" if name == "int" else r"-?\d+\.\S+", value.text) is not None
    if name in ("ndarray", "ArrayImpl"):
        return bool(re.match(r"\w+\[", value.text)) and bool(value.layout) == (name == "ArrayImpl")
    return value.text.startswith(starts[name]) if name in starts else value.text == f"a {name}"


def _maker(trail: Trail, visit: Visit, path: str) -> Visit | None:
    """The first statement on the way back that has not merely handed the object on."""
    value, user, maker = visit.values[path], visit, trail.setter(visit, path)
    for _ in range(_MOST_VISITS):
        if maker is None:
            break
        is_a_call = maker is user.caller
        hands_on = is_a_call or is_path(getattr(maker.statement.node, "value", None) or maker.statement.node)
        inputs = operands.inputs_of(trail, maker, user.number if is_a_call else math.inf)
        same = [source for name, each, source in inputs if source and each == value and (hands_on or "(...)" in name)]
        if not same:
            break
        user, maker = maker, same[-1]
    return maker


def of_wrong_object(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    if not (found := _LACKS.search(message)):
        return None
    kind, attribute = found[1] or found[3], found[2]
    fitting = (path for path, value in failing.values.items() if _is_of_type(value, kind))
    paths = [path for path in fitting if not attribute or f"{path}.{attribute}" in failing.statement.text]
    if len(paths) != 1 or not (maker := _maker(trail, failing, paths[0])):
        return None
    line, what = maker.statement.line, "None" if kind == "NoneType" else f"a {kind}"
    links = [link_at(maker.statement, hosts, f"`{paths[0]}` becomes {what} here")]
    need = f"`.{attribute}`" if attribute else "another type"
    fix = f"line {line} makes `{paths[0]}` {what}, and the failing line needs {need}. "
    if replaced := [name for name in map(ast.unparse, maker.statement.targets) if name in maker.values]:
        fix += f"Keep the earlier `{replaced[0]}` for this use, and give the result of line {line} a name of its own"
    else:
        fix += "Make it there as that expects it, or allow for this case"
    if decided := operands.decider(trail, maker, hosts):
        links += decided.links
    return Cause(links, fix=fix)
