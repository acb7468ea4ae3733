"""Describes a value of the job's for the trail, in a few microseconds.

It only looks: no code of the user's runs, nothing is fetched from a device, and no reference is kept.
"""

import ast
import collections
import datetime
import enum
import itertools
import pathlib
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

from deskpod.record import variable_names
from deskpod.record.statements import is_length
from deskpod.record.trail_file import Value

_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes, range, slice])
_PLAIN = (pathlib.PosixPath, pathlib.PurePosixPath, datetime.datetime, datetime.date, datetime.timedelta)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CODE = (types.FunctionType, types.BuiltinFunctionType, type, types.ModuleType)
_SHAPE = ("shape", "ndim", "size", "dtype")
_LONGEST_TEXT = 200
_MOST_SCALARS = 256  # of a container that holds nothing else
_MOST_ITEMS = 6
_DEEPEST = 2
_MOST_ELEMENTS = 4096  # of an array. A larger one is sampled
_PREVIEWED = 4

of_jax: Callable[[Any], Value | None] = lambda value: None  # noqa: E731
"""Describes one of JAX's objects. The probe sets it once JAX is imported."""


def _digest(content: Any) -> str:
    return format(zlib.crc32(content), "x")


def _of_text(text: str, is_whole: bool = True) -> Value:
    short = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return Value(short, _digest(text.encode(errors="replace")), is_whole)


def _is_of(kind: type, package: str) -> bool:
    return str(getattr(kind, "__module__", "")).startswith(package)


def _is_small_scalar(value: Any) -> bool:
    kind = type(value)
    if kind in (str, bytes):
        return len(value) <= _MOST_ELEMENTS
    return value.bit_length() <= _MOST_ELEMENTS if kind is int else kind in _SCALARS and kind is not slice


def summarise(value: Any, depth: int = 0) -> Value:
    kind = type(value)
    if _is_small_scalar(value) or kind in _PLAIN:
        return _of_text(repr(value))
    if kind in (str, bytes):
        return _of_text(f"{value[:_LONGEST_TEXT]!r} of {len(value)}", is_whole=False)
    if kind is slice:
        return _of_container((value.start, value.stop, value.step), tuple, depth)
    if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        return _of_container(value, base, depth)
    if issubclass(kind, enum.Enum):
        return _of_text(f"{kind.__name__}.{value._name_}")
    if issubclass(kind, _CODE):
        # A function may have captured anything.
        return Value("", "", kind is not types.FunctionType or value.__closure__ is None)
    if _is_of(kind, "numpy") and (summary := _of_numpy(value)):
        return summary
    if _is_of(kind, "jax") and (summary := of_jax(value)):
        return summary
    if "_flax_dataclass" in vars(kind) and not depth:
        return _of_state(value)
    return Value(f"a {kind.__name__}")


def _of_state(value: Any) -> Value:
    """Flax's TrainState and its like. The first array among its fields shows how all of it is laid out."""
    names = itertools.islice(vars(type(value))["__dataclass_fields__"], _MOST_ITEMS)
    fields = ((name, variable_names.attribute(value, name)) for name in names)
    arrays = [
        f"{name}: {summarise(each, _DEEPEST).text.partition(' [')[0]}" for name, each in fields if _is_array(each)
    ]
    return Value(" with ".join([f"a {type(value).__name__}", *arrays[:1]]))


def _of_container(value: Any, base: Any, depth: int) -> Value:
    length, is_set = base.__len__(value), base in (set, frozenset)
    items = list(itertools.islice(base.__iter__(value), _MOST_SCALARS))
    if base is not dict and all(map(_is_small_scalar, items)):
        # Equal sets may be walked in different orders. That shows once the job makes a list of one.
        texts = sorted(map(repr, items)) if is_set else list(map(repr, items))
        is_whole = length == len(items)
        content = ", ".join(texts if is_whole or not is_set else ())
        return _of_text(_enclosed(base, content if is_whole else f"{length} items: {content}"), is_whole)
    if depth >= _DEEPEST or is_set:
        return _of_text(_enclosed(base, f"{length} items"), is_whole=False)
    shown = items[:_MOST_ITEMS]
    contents = list(itertools.islice(dict.values(value), len(shown))) if base is dict else shown
    parts = [summarise(item, depth + 1) for item in contents]
    texts = [part.text for part in parts]
    if base is dict:
        texts = [f"{summarise(key, _DEEPEST).text}: {text}" for key, text in zip(shown, texts, strict=False)]
    text = _enclosed(base, f"{length} items: {', '.join(texts)}" if length > len(shown) else ", ".join(texts))
    keys = [repr(key) for key in items if base is dict and _is_small_scalar(key)]
    digest = _of_text(" ".join([text, *keys, *(part.digest for part in parts)])).digest
    layouts = {part.layout for part in parts} - {""}
    is_whole = length == len(shown) and all(part.is_whole for part in parts)
    return Value(_of_text(text).text, digest, is_whole, " and ".join(sorted(layouts)))


def _enclosed(base: type, content: str) -> str:
    opening, closing = "()" if base is tuple else "{}" if base in (dict, set, frozenset) else "[]"
    return f"{opening}{content}{closing}"


def _of_numpy(value: Any) -> Value | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.dtype) or (isinstance(value, numpy.generic) and value.dtype.kind in "biufcSU"):
        return _of_text(str(value))
    if not isinstance(value, numpy.ndarray):
        return None
    described = f"{value.dtype.name}[{','.join(map(str, value.shape))}]"
    # A mapping may have been closed, or have to be read from a file. An array of objects holds addresses.
    if type(value) is not numpy.ndarray or value.dtype.hasobject or not _is_safe_to_read(value, numpy.ndarray):
        return _of_text(described, is_whole=False)
    is_whole = value.size <= _MOST_ELEMENTS
    sample = value.reshape(-1) if is_whole else value.flat[:: value.size // _MOST_SCALARS]
    head = [f"{x:.4g}" if isinstance(x, float) else repr(x)[:20] for x in value.flat[:_PREVIEWED].tolist()]
    preview = ", ".join([*head, "..."] if value.size > _PREVIEWED else head)
    return Value(f"{described} [{preview}]", _digest(described.encode() + sample.tobytes()), is_whole)


def _is_safe_to_read(owner: Any, array_type: type) -> bool:
    """Whether an array's memory lasts as long as the array does."""
    while type(owner) is array_type and owner.base is not None:  # type: ignore[attr-defined]
        owner = owner.base  # type: ignore[attr-defined]
    if type(owner) is array_type:
        return bool(owner.flags.owndata)  # type: ignore[attr-defined]
    if type(owner) is memoryview:
        try:
            owner = owner.obj
        except ValueError:  # it has been released
            return False
    return type(owner) is bytes or _is_of(type(owner), "jax")


def _is_array(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ == "ndarray" or (_is_of(kind, "jax") and kind.__name__.endswith(("ArrayImpl", "Tracer")))


def resolve(path: ast.expr, variable: Callable[[str], Any]) -> tuple[ast.expr, Any]:
    """Gives the longest part of a path that can be looked up, and its value: `x` for `x.sum` or for a property."""
    if isinstance(path, ast.Name):
        return path, variable(path.id)
    inner = path.args[0] if isinstance(path, ast.Call) else path.value  # type: ignore[attr-defined]
    found, owner = resolve(inner, variable)
    if found is not inner or owner is variable_names.MISSING:
        return found, owner
    value: Any = variable_names.MISSING
    if is_length(path):
        if type(owner) in (*_CONTAINERS, str, range):
            value = len(owner)
        elif _is_array(owner) and owner.shape:
            value = owner.shape[0]
    elif isinstance(path, ast.Subscript):
        key = variable(path.slice.id) if isinstance(path.slice, ast.Name) else getattr(path.slice, "value", None)
        value = variable_names.item(owner, key)
    elif isinstance(path, ast.Attribute):
        value = _attribute(owner, path.attr)
    return (found, owner) if value is variable_names.MISSING else (path, value)


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is types.ModuleType:
        return vars(owner).get(name, variable_names.MISSING)
    if _is_array(owner):
        return getattr(owner, name, variable_names.MISSING) if name in _SHAPE else variable_names.MISSING
    value = variable_names.attribute(owner, name)
    is_computed = any("__get__" in vars(each) for each in type(value).__mro__)
    return variable_names.MISSING if is_computed else value
