"""Finds what the user calls an object, by identity, among the things that their current statement mentions.

It only looks: no property, `__getattr__` or `__getitem__` of the user's runs.

The probes and the stand-in call this, in a host, so that a finding can say `batch['x']` and not "an array".
"""

import ast
import functools
import linecache
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from deskpod.record import frames
from deskpod.record.statements import is_path

_MOST_OBJECTS = 3000
_MOST_FRAMES = 5
MISSING = object()
_OPAQUE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, str, bytes, int, float)


@functools.lru_cache(maxsize=64)
def parse(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None


def _end_of_call(tree: ast.Module, line: int) -> int:
    """Finds the last line of a call, since Python 3.10 does not say where an instruction's expression ends."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno == line)
    return max((call.end_lineno or line for call in calls), default=line)


@functools.lru_cache(maxsize=1024)
def _paths_at(code: types.CodeType, instruction: int) -> list[tuple[str, ast.expr]]:
    """The paths on an instruction's lines: first those inside its own expression, and the longest first."""
    place = frames.describe(code, instruction)
    tree = parse(code.co_filename)
    if place is None or tree is None:
        return []
    start, end = (place.line, place.column), (place.end_line or _end_of_call(tree, place.line), place.end_column)
    nodes = [n for n in ast.walk(tree) if isinstance(n, ast.expr) and start[0] <= n.lineno <= end[0] and is_path(n)]
    paths = [(ast.unparse(node), node) for node in nodes]
    paths.sort(key=lambda path: (not start <= (path[1].lineno, path[1].col_offset) < end, -len(path[0])))
    return paths


_mro_of, _dict_of = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


def item(container: Any, key: Any) -> Any:
    if issubclass(type(container), dict) and type(key) in (str, int):
        return dict.get(container, key, MISSING)
    if type(container) in (list, tuple) and type(key) is int and -len(container) <= key < len(container):
        return container[key]
    return MISSING


def attribute(owner: Any, name: str) -> Any:
    """Runs no code of the owner's. `inspect.getattr_static` would keep its class alive, on Python 3.12."""
    is_class = issubclass(type(owner), type)
    classes = _mro_of(owner if is_class else type(owner))
    fields = next((found for each in classes if (found := _dict_of(each).get("__dict__")) is not None), None)
    if not is_class and type(fields) in (types.GetSetDescriptorType, types.MemberDescriptorType):
        own = fields.__get__(owner)  # type: ignore[union-attr]
        if type(own) is dict and name in own:
            return own[name]
    value: Any = next((_dict_of(each)[name] for each in classes if name in _dict_of(each)), MISSING)
    is_plain_field = type(value) is types.MemberDescriptorType or type(value).__name__ == "_tuplegetter"
    if is_plain_field and not is_class:
        try:
            return value.__get__(owner)
        except AttributeError:
            return MISSING
    return value


def evaluate(node: ast.expr, variables: Any, module: dict[str, Any]) -> Any:
    """Gives what a path such as `a.b[0]` stands for, or else an object that is nothing of the job's."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return variables.get(node.id, module.get(node.id, MISSING))
    if isinstance(node, ast.Attribute):
        return attribute(evaluate(node.value, variables, module), node.attr)
    if isinstance(node, ast.Subscript):
        return item(evaluate(node.value, variables, module), evaluate(node.slice, variables, module))
    return MISSING


def _package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "jaxlib")).partition(".")[0]  # the old `pmap`'s native type has none


def _children(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((f"{name}[{key!r}]", each) for key, each in dict.items(value) if isinstance(key, str | int))
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from ((f"{name}.{field}", each) for field, each in zip(value._fields, value, strict=False))
    elif kind in (list, tuple):
        yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
    elif kind is functools.partial:
        yield from ((f"{name}.args[{index}]", each) for index, each in enumerate(value.args))
        yield from ((f"{name}.keywords[{key!r}]", each) for key, each in value.keywords.items())
    elif kind is types.MethodType:
        yield name.rpartition(".")[0] or name, value.__self__
    elif not issubclass(kind, _OPAQUE) and _package_of(kind) not in ("jax", "jaxlib", "numpy"):
        try:
            fields = object.__getattribute__(value, "__dict__")
        except AttributeError:
            fields = {slot: attribute(value, slot) for slot in getattr(kind, "__slots__", ())}
        yield from ((f"{name}.{field}", each) for field, each in fields.items())


def mentioned(frame: types.FrameType, instruction: int) -> list[tuple[str, Any]]:
    """What the expression at this instruction itself names."""
    place = frames.describe(frame.f_code, instruction)
    if place is None:
        return []
    start, end = (place.line, place.column), (place.end_line, place.end_column)
    paths = {name: n for name, n in _paths_at(frame.f_code, instruction) if start <= (n.lineno, n.col_offset) < end}
    return [(name, evaluate(node, frame.f_locals, frame.f_globals)) for name, node in paths.items()]


def named_objects(frame: types.FrameType, instruction: int) -> Iterator[tuple[str, Any]]:
    """What the statement at this instruction mentions, and then what those objects hold."""
    variables = frame.f_locals
    paths = _paths_at(frame.f_code, instruction)
    return _within((name, evaluate(node, variables, frame.f_globals)) for name, node in paths)


def _within(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    waiting = deque(roots)
    seen = {id(MISSING)}
    while waiting:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        try:
            for child in _children(name, value):
                if len(seen) + len(waiting) > _MOST_OBJECTS:
                    break
                waiting.append(child)
        except RuntimeError:  # another thread changed the container
            continue


def user_frames() -> list[types.FrameType]:
    callers = frames.walk(sys._getframe(1))
    return [frame for frame in callers if frames.origin_of(frame.f_code.co_filename) == "user"][:_MOST_FRAMES]


def _is_passing_name(name: str, frame: types.FrameType, is_captured: bool) -> bool:
    """Whether a name only stands for what some caller has handed over, as the parameter of a lambda does."""
    code, root = frame.f_code, re.split(r"[.\[]", name)[0]
    if code.co_name == "<module>" or root == "self" or root not in (*code.co_varnames, *code.co_cellvars):
        return False
    is_called_back = frame.f_back is not None and frames.origin_of(frame.f_back.f_code.co_filename) == "jax"
    is_parameter = root in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name.startswith("<") or (is_parameter and (is_captured or is_called_back))


def name_of(*candidates: Any, is_captured: bool = False, places: Iterable[tuple[types.FrameType, int]] = ()) -> str:
    """The user's name for any of these objects. Empty for a temporary.

    It looks at the frames and instructions in `places`, innermost first, or else at the user's live frames.
    """
    found = ""
    for frame, instruction in places or [(frame, frame.f_lasti) for frame in user_frames()]:
        for name, value in named_objects(frame, instruction):
            if any(value is candidate for candidate in candidates):
                found = name
                if not _is_passing_name(name, frame, is_captured):
                    return name
    return found


def paths_by_id() -> dict[int, str]:
    """How the user's live frames reach each object, the innermost first.

    Before Python 3.13 it has only global variables, since to read a function's would keep their values alive.
    """
    callers = user_frames()
    scopes = [*(frame.f_locals for frame in callers if sys.version_info >= (3, 13)), *(f.f_globals for f in callers)]
    roots = [item for scope in scopes for item in list(scope.items()) if not item[0].startswith("__")]
    return {id(value): name for name, value in _within(roots)}
