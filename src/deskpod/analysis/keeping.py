"""Reads from the source whether a statement puts a variable's value into something that keeps it."""

import ast
from collections.abc import Iterator

from deskpod.analysis.rank_flow import callee
from deskpod.analysis.user_source import Source

_ADDS = ("append", "appendleft", "extend", "add", "insert", "put", "put_nowait", "submit", "setdefault")
_COLLECTS = ("dict", "list", "tuple", "partial", "replace", "_replace")
_REMOVES = ("pop", "popleft", "popitem", "clear")


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def held_by(value: ast.AST | None) -> set[str]:
    """The variables and attributes that an expression is, or has in a container or a new object."""
    match value:
        case ast.Name() | ast.Attribute():
            return {ast.unparse(value)}
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts) | ast.Dict(_, parts):
            return {name for part in parts for name in held_by(part)}
        case ast.IfExp(_, first, second):
            return held_by(first) | held_by(second)
        case ast.Call() if callee(value) in _COLLECTS or callee(value)[:1].isupper():
            return {name for part in _arguments(value) for name in held_by(part)}
    return set()


def kept_by(source: Source, node: ast.AST) -> set[str]:
    """Those that an assignment or a call stores, also by way of a method in the same file."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return held_by(node.value)
    if not isinstance(node, ast.Call):
        return set()
    stored = _arguments(node) if callee(node) in _ADDS else _stored_by_method(source, node)
    return {name for part in stored for name in held_by(part)}


def _stored_by_method(source: Source, call: ast.Call) -> Iterator[ast.expr]:
    if not isinstance(call.func, ast.Attribute):
        return
    for method in source.nodes():
        if isinstance(method, ast.FunctionDef) and method.name == call.func.attr:
            given = dict(zip((each.arg for each in method.args.args[1:]), call.args, strict=False))
            given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
            for node in ast.walk(method):
                if isinstance(node, ast.Assign) and not all(isinstance(each, ast.Name) for each in node.targets):
                    yield from (given[name] for name in held_by(node.value) & given.keys())


def is_bounded(source: Source, adding: ast.Call) -> bool:
    """Whether the collection that a call adds to has a greatest length, or items are taken out of it."""
    name = ast.unparse(getattr(adding.func, "value", adding.func))
    for node in source.nodes():
        match node:
            case ast.Assign([target], ast.Call(keywords=keywords)) if ast.unparse(target) == name:
                if any(keyword.arg == "maxlen" for keyword in keywords):
                    return True
            case ast.Call(ast.Attribute(owner, method)) if method in _REMOVES and ast.unparse(owner) == name:
                return True
            case ast.Subscript(owner, ctx=ast.Del()) if ast.unparse(owner) == name:
                return True
    return False
