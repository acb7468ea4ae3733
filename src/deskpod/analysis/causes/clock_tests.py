"""Tells whether a test has compared this host's own time with a limit.

It follows only arithmetic, plain variables and the job's own functions. Any other call may share a value among hosts.
"""

import ast
import math

from deskpod.analysis import origins, places
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause
from deskpod.record.trail_file import Value

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_FALSE = ("None", "False", "0", "0.0")
_DEEPEST = 12


def _evaluated(visit: Visit, node: ast.BoolOp) -> list[ast.expr]:
    """An `and` ends at a setting that is off."""
    off: tuple[str, ...]
    for number, part in enumerate(node.values if isinstance(node.op, ast.And) else ()):
        match part:
            case ast.Compare(setting, [ast.IsNot()], [ast.Constant(None)]):
                off = ("None",)
            case _:
                setting, off = part, _FALSE
        if visit.values.get(ast.unparse(setting), Value("")).text in off:
            return node.values[: number + 1]
    return node.values


def _sources(trail: Trail, visit: Visit, node: ast.AST) -> list[tuple[Visit, ast.AST]]:
    """The expressions whose values go into this one."""
    parts: list[ast.expr] = []
    match node:
        case ast.Compare(left, [order], others) if isinstance(order, _ORDERS):
            parts = [left, *others]
        case ast.BoolOp():
            parts = _evaluated(visit, node)
        case ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.UnaryOp(_, operand) | ast.Call(ast.Name("bool" | "int" | "float"), [operand]):
            parts = [operand]
        case ast.Call(ast.Attribute(span, "total_seconds")):
            parts = [span]
        case ast.Call(function):
            own = (each for each in visit.results(math.inf) if each.statement.function == places.last_name(function))
            return [(each, value) for each in own if (value := getattr(each.statement.node, "value", None))]
        case ast.Name() | ast.Attribute() if ast.unparse(node) in visit.values:
            setter = trail.setter(visit, ast.unparse(node))
            is_plain = setter and setter is not visit.caller and len(setter.statement.targets) == 1
            if setter and is_plain and isinstance(setter.statement.node, ast.Assign):
                return [(setter, setter.statement.node.value)]
    return [(visit, part) for part in parts]


def _reader(trail: Trail, visit: Visit, node: ast.AST, is_compared: bool, depth: int) -> Visit | None:
    found = origins.origin_in([node], [origins.CLOCK]) if isinstance(node, ast.Call) else None
    if found and found[0] == ast.unparse(node):
        return visit if is_compared else None
    for source, part in _sources(trail, visit, node) if depth < _DEEPEST else ():
        if reader := _reader(trail, source, part, is_compared or isinstance(node, ast.Compare), depth + 1):
            return reader
    return None


def _only_delays_or_fails(node: ast.If | ast.While) -> bool:
    """As a limit on the rate does, or a time-out."""
    match node:
        case ast.If(body=[ast.Expr(ast.Call(function)), ast.Continue()]):
            return places.last_name(function) == "sleep"
        case ast.While(orelse=[*_, ast.Raise()]):
            return True
    return False


def of_test(trail: Trail, test: Visit, hosts: list[int]) -> Cause | None:
    node = test.statement.node
    if not isinstance(node, ast.If | ast.While) or _only_delays_or_fails(node):
        return None
    if (reader := _reader(trail, test, node.test, False, 0)) is None:
        return None
    links = [link_at(test.statement, hosts, "each host decides this by its own clock")]
    links += [link_at(reader.statement, hosts, "which it reads here")] if reader is not test else []
    return Cause(links, "branch", origin=origins.CLOCK.name)
