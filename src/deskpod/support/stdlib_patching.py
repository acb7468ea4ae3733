"""Replaces functions of Python's standard library, where deskpod must hear or divert what raises no audit event.

`probe` and `standin.dry` call this, in a host, before the job starts.
"""

import copyreg
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

# Their private classes keep functions of `os` from when they were imported, which deskpod itself has done by now.
_EARLY_BINDERS = ("glob", "pathlib")


_displaced: dict[int, str] = {}  # the names of replaced built-in functions, which their replacements keep alive


def _reduce_builtin(function: Any) -> Any:
    """The job may hold an original from before, and pickle refuses a function that its module no longer has."""
    if name := _displaced.get(id(function)):
        return importlib.import_module("pkgutil").resolve_name, (name,)
    return function.__reduce__()


class Replaced:
    """Like the built-in function that it stands for, it does not become a method in a class, and it pickles."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._replacement = original, replacement
        self.__module__ = {"posix": "os", "_io": "io"}.get(self.__module__, self.__module__)
        if type(original) is types.BuiltinFunctionType and not isinstance(original.__self__, type):
            _displaced[id(original)] = f"{self.__module__}:{original.__name__}"
            copyreg.pickle(types.BuiltinFunctionType, _reduce_builtin)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._original, *args, **kwargs)

    # Numba and others keep tables of the functions that they know.
    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        owner, name = getattr(self._original, "__self__", None), vars(self)["__name__"]
        if isinstance(owner, type):
            return getattr, (owner, name)
        return importlib.import_module("pkgutil").resolve_name, (f"{self.__module__}:{name}",)  # YAML takes no string

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)


class ReplacedClassMethod:
    """Stands for one of a built-in class. A `classmethod` of a `Replaced` would not pickle with cloudpickle."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        self._original, self._replacement = original, replacement

    def __get__(self, instance: object, owner: type) -> Replaced:
        return Replaced(self._original.__get__(None, owner), self._replacement)


def replace_in_os(replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Each replacement gets the original function, and then its arguments. Names that this system lacks are skipped."""
    new: dict[int, Replaced] = {}
    for name, replacement in replacements.items():
        if original := getattr(os, name, None):
            setattr(os, name, new.setdefault(id(original), Replaced(original, replacement)))
            for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in abilities:
                    abilities.add(new[id(original)])
    for module in filter(None, map(sys.modules.get, _EARLY_BINDERS)):
        for holder in [each for name, each in vars(module).items() if name[0] == "_" and isinstance(each, type)]:
            for name, value in list(vars(holder).items()):
                if replaced := new.get(id(value.__func__ if isinstance(value, staticmethod) else value)):
                    setattr(holder, name, replaced)


def hear_until_shutdown(hear: Callable[[str, tuple[Any, ...]], None]) -> None:
    """Adds an audit hook that spares the job's last finalisers: by then our modules' variables may all be None."""
    is_finalizing = sys.is_finalizing
    sys.addaudithook(lambda event, args: None if is_finalizing() else hear(event, args))


def hear_before(owner: Any, name: str, hear: Callable[..., object]) -> None:
    """Has `hear` get a method's arguments before each call."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        hear(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, method)


def hear_after(owner: Any, name: str, hear: Callable[[Any], object]) -> None:
    """Has `hear` get a method's object after each call, however that ends."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        finally:
            hear(self)
            del self  # or an exception's traceback would keep a future, and its result, alive

    setattr(owner, name, method)


def hear_buffer_reads(kind: type, hear: Callable[[Any], object]) -> None:
    """Has `hear` get each object of a native type whose memory is read, as by `np.asarray`.

    Before Python 3.12 the buffer protocol has no method to wrap, so this replaces the function in the type's slot.
    """
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    address = get_slot(kind, 1)  # Py_bf_getbuffer
    original, is_finalizing = signature(address), sys.is_finalizing

    def get_buffer(value: Any, view: int, flags: int) -> int:
        try:
            original(value, view, flags)
        except Exception:  # a callback cannot raise. NumPy asks in another way next
            return -1
        if not is_finalizing():
            hear(value)
        return 0

    replacement = signature(get_buffer)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(replacement))  # the type outlives our modules
    slots = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(id(kind))
    slots[list(slots).index(address)] = ctypes.cast(replacement, ctypes.c_void_p).value
