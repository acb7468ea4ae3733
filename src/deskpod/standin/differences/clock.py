"""Has hosts come to the clock at different times, where the user's code names or decides something by it.

The clock itself is never changed, since a cluster's machines agree on the time. A host really lags, as any may.
"""

import ast
import ctypes
import datetime
import gc
import linecache
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

from deskpod.record.recorder import Recorder, in_background
from deskpod.standin.differences.callers import users_frame
from deskpod.standin.host_spec import own_spec
from deskpod.support import unnoticed
from deskpod.support.stdlib_patching import Replaced, ReplacedClassMethod

Use = Literal["name", "branch"]

_OF_THE_DAY = {"time", "time_ns", "strftime", "localtime", "gmtime", "ctime", "asctime"}
_STOPWATCHES = {"monotonic", "perf_counter"}
_OF_DATETIME = {"now", "utcnow", "today"}
_READS = _OF_THE_DAY | _STOPWATCHES | _OF_DATETIME
_ONLY_TELLS = re.compile(r"print$|(^|\.)_?log(ger|ging)?\.|sleep$")
_MOST_NAMES = 3  # lines, each of which may cost a second
_LAST_FRACTION = 0.6  # of a second, after which a read might fall into the next
_LAG_SECONDS = 0.04  # at each branch
_MOST_LAGS = 50
_DEEPEST = 3


def _only_tells(statement: ast.AST) -> bool:
    match statement:
        case ast.Expr(ast.Call(function)):
            return bool(_ONLY_TELLS.search(ast.unparse(function)))
    return isinstance(statement, ast.Assert | ast.Raise)


def clock_uses(tree: ast.AST) -> dict[int, Use]:
    """The lines that read the clock for more than to time something, or to print it."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    loads: dict[str, list[ast.AST]] = {}
    for node in parents:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            loads.setdefault(_last_name(node), []).append(node)

    def uses_of(node: ast.AST, is_a_span: bool, depth: int) -> Iterator[Use]:
        is_compared = False
        while not isinstance(node, ast.stmt):
            node = parents[node]
            is_a_span |= isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
            is_compared |= isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot)
        if _only_tells(node):
            return
        if is_compared:
            yield "branch"
        elif isinstance(node, ast.Assign) and depth < _DEEPEST and _is_plain(node.value):
            for use in (use for target in node.targets for use in loads.get(_last_name(target), ())):
                yield from uses_of(use, is_a_span, depth + 1)
        elif isinstance(node, ast.Return) and is_a_span:
            function = next(filter(_is_function, _outwards(node, parents)))
            for use in loads.get(getattr(function, "name", ""), ()) if depth < _DEEPEST else ():
                yield from uses_of(use, is_a_span, depth + 1)
        elif not is_a_span and not isinstance(node, ast.If | ast.While):
            yield "name"

    found: dict[int, Use] = {}
    for node in parents:
        if isinstance(node, ast.Call) and (name := _last_name(node.func)) in _READS:
            uses = set(uses_of(node, name in _STOPWATCHES, 0))
            if uses:
                found[node.func.end_lineno or node.lineno] = "name" if "name" in uses else "branch"
    return found


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _is_plain(value: ast.expr) -> bool:
    """Whether an expression only passes a time on, or counts with it."""
    calls = (node for node in ast.walk(value) if isinstance(node, ast.Call))
    is_text = any(isinstance(node, ast.JoinedStr) for node in ast.walk(value))
    return not is_text and all(_last_name(call.func) in _READS - {"strftime"} | {"total_seconds"} for call in calls)


def _is_function(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Module)


def _outwards(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    while node in parents:
        node = parents[node]
        yield node


class Clock:
    """For a name, neighbouring hosts read it in different seconds. For a branch, every other host is a little late."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._uses: dict[tuple[str, int], Use] = {}
        self._replaced: set[str] = set()
        self._names = self._lags = 0

    def prepare_for(self, file: str, names: set[str]) -> None:
        if not names & _READS:
            return
        try:
            uses = clock_uses(ast.parse("".join(linecache.getlines(file))))
        except (SyntaxError, ValueError, RecursionError):
            return
        self._uses |= {(file, line): use for line, use in uses.items()}
        for name in (names & _READS) - self._replaced if uses else ():
            self._replaced.add(name)
            if name in _OF_DATETIME:
                self._replace_in_datetime(name)
            else:
                setattr(time, name, Replaced(getattr(time, name), self._read))

    def _replace_in_datetime(self, name: str) -> None:
        """A subclass would change the type of every date that the job makes, so this changes the class itself."""
        original = vars(datetime.datetime).get(name) or vars(datetime.date)[name]
        (attributes,) = gc.get_referents(vars(datetime.datetime))
        attributes[name] = ReplacedClassMethod(original, self._read)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))

    def _read(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        frame = users_frame()
        if frame and (place := (frame.f_code.co_filename, frame.f_lineno)) in self._uses and not in_background():
            self._lag(place)
        del frame
        return original(*args, **kwargs)

    def _lag(self, place: tuple[str, int]) -> None:
        spec = own_spec()
        if spec.pod.hosts == 1 or not self._recorder.active:
            return
        parity = (spec.rank + (spec.options.seed or 0)) % 2
        if self._uses[place] == "name":
            del self._uses[place]
            self._names += 1
            self._recorder.intervened("hosts read the clock in different seconds")
            while self._names <= _MOST_NAMES and not parity <= unnoticed.time.time() % 2 < parity + _LAST_FRACTION:
                unnoticed.time.sleep(0.02)
        elif parity and self._lags < _MOST_LAGS:
            self._lags += 1
            self._recorder.intervened("some hosts lag where the job branches on the clock")
            unnoticed.time.sleep(_LAG_SECONDS)
