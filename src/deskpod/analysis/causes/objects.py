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

_LACKS = re.compile(r"'(?:\w+\.)*(\w+)' object (?:has no attribute '(\w+)'|is not \w+|does not support)")
_MOST_VISITS = 30


def _is_of_type(value: Value, name: str) -> bool:
    starts = {"NoneType": "None", "list": "[", "tuple": "(", "dict": "{", "str": "'"}
    if name in ("int", "float"):
        return re.fullmatch(r"-?\d+" if name == "int" else r"-?\d+\.\S+", value.text) is not None
    if name in ("ndarray", "ArrayImpl"):
        return bool(re.match(r"\w+\[", value.text)) and bool(value.layout) == (name == "ArrayImpl")
    return value.text.startswith(starts[name]) if name in starts else value.text.partition(" with ")[0] == f"a {name}"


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


def _is_asked(visit: Visit, path: str, attribute: str | None) -> bool:
    """Whether it is this variable that the statement asks for an attribute, indexes, calls or goes through."""
    node = visit.statement.node
    if attribute is None and path in (ast.unparse(getattr(node, part, node)) for part in ("iter", "value")):
        return True
    uses = [rf"\.{attribute}\b"] if attribute else [r"\[", r"\("]
    return any(re.search(rf"(?<![\w.]){re.escape(path)}{use}", visit.statement.text) for use in uses)


def of_wrong_object(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    if not (found := _LACKS.search(message)):
        return None
    kind, attribute = found[1], found[2]
    paths = [path for path, value in failing.values.items() if _is_of_type(value, kind)]
    paths = [path for path in paths if _is_asked(failing, path, attribute)]
    returned = [each for each in failing.results(math.inf)[-1:] if each.result and _is_of_type(each.result, kind)]
    if len(paths) == 1:
        maker = _maker(trail, failing, paths[0])
    else:
        paths, maker = [f"{each.statement.function}(...)" for each in returned], next(iter(returned), None)
    if maker is None or paths[0] == "__init__(...)":
        return None
    line, what = maker.statement.line, "None" if kind == "NoneType" else f"a {kind}"
    links = [link_at(maker.statement, hosts, f"`{paths[0]}` becomes {what} here")]
    earlier = [name for name in map(ast.unparse, maker.statement.targets) if name in maker.values]
    need = f"`.{attribute}`" if attribute else "another type"
    fix = f"line {line} makes `{paths[0]}` {what}, and the failing line needs {need}. "
    if earlier and not _is_of_type(maker.values[earlier[0]], kind):
        fix += f"Keep the earlier `{earlier[0]}` for this use, and give the result of line {line} a name of its own"
    elif attribute and kind != "NoneType":
        fix += "If that name is spelt rightly, make it there as that expects it"
    else:
        fix += "Make it there as that expects it, or allow for this case"
    if decided := operands.decider(trail, maker, hosts):
        links += decided.links
    return Cause(links, fix=fix)
