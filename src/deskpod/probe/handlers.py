"""Reads the source of live frames, to say whether anything would catch an exception.

`exits` asks this of an exception in flight, and `file_access` of one that a read could raise. It runs in a host, and
runs none of the user's code.
"""

import ast
import builtins
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Literal

from deskpod.record import frames
from deskpod.record.variable_names import evaluate, parse

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CAUGHT_BY_PYTHON = (StopIteration, StopAsyncIteration, AttributeError)  # by `for` and `hasattr`, in no frame's source
_SWALLOWS = re.compile(r"suppress|raises|ignore|catch|attempt", re.IGNORECASE)  # names of context managers


def _within(line: int, block: list[ast.stmt]) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


@functools.lru_cache(maxsize=1024)
def _around(file: str, line: int) -> list[ast.stmt] | None:
    """The statements that enclose a line within its function, innermost first. None without the source."""
    tree = parse(file)
    if tree is None or not tree.body:
        return None
    found: list[ast.stmt] = []
    for node in ast.walk(tree):  # outside in
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [node] if isinstance(node, _FUNCTIONS) and _within(line, node.body) else [node, *found]
    return found


def _passes_on(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    leaves = any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler))
    exits = isinstance(last, ast.Expr) and re.fullmatch(r"(\w+\.)?_?exit\((?!0?\)).*", ast.unparse(last))
    return not leaves and bool(isinstance(last, ast.Raise) or exits)


def _may_match(handler: ast.ExceptHandler, frame: FrameType, kinds: Iterable[type]) -> bool:
    if handler.type is None:
        return True
    for name in handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]:
        caught = evaluate(name, frame.f_locals, {**vars(builtins), **frame.f_globals})
        if not isinstance(caught, type) or any(issubclass(kind, caught) for kind in kinds):
            return True
    return False


def catches(frame: FrameType, *kinds: type) -> bool:
    """Whether this frame might stop one of these exceptions, if it came from its current line."""
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    if frames.origin_of(file) is None:
        return False
    if (statements := _around(file, line)) is None:
        return not file.startswith("<frozen")
    for node in statements:
        if isinstance(node, ast.With) and _within(line, node.body):
            if any(_SWALLOWS.search(ast.unparse(item).partition("(")[0]) for item in node.items):
                return True
        elif isinstance(node, ast.Try):
            if any(isinstance(part, ast.Return) for last in node.finalbody for part in ast.walk(last)):
                return True
            handlers = node.handlers if _within(line, node.body) else []
            if any(_may_match(handler, frame, kinds) and not _passes_on(handler) for handler in handlers):
                return True
    return False


def conditions_of(file: str, line: int) -> Iterator[ast.expr]:
    """The tests of the `if` and `assert` statements that lead to a line, innermost first."""
    return (node.test for node in _around(file, line) or () if isinstance(node, ast.If | ast.Assert))


def is_in_loop(frame: FrameType) -> bool:
    around = _around(frame.f_code.co_filename, frame.f_lineno or 0) or ()
    return any(isinstance(node, ast.While | ast.For) for node in around)


def is_in_while_loop(frame: FrameType) -> bool:
    return any(isinstance(node, ast.While) for node in _around(frame.f_code.co_filename, frame.f_lineno or 0) or ())


def is_in_finally(step: TracebackType, thrown_at: int) -> bool:
    """Whether this line is in the `finally` of a `try` that an exception from that line has come out of."""
    line = step.tb_lineno or 0
    for node in _around(step.tb_frame.f_code.co_filename, line) or ():
        if isinstance(node, ast.Try) and node.lineno < thrown_at and not _within(line, node.body):
            return _within(line, node.finalbody)
    return False


def is_polling(frame: FrameType) -> bool:
    """Whether it is in a `while` loop that sleeps."""
    around = _around(frame.f_code.co_filename, frame.f_lineno or 0) or ()
    inside = (node for loop in around if isinstance(loop, ast.While) for node in ast.walk(loop))
    return any(isinstance(node, ast.Call) and ast.unparse(node.func).endswith("sleep") for node in inside)


def _is_cleaning_up(frame: FrameType, thrown_at: int) -> bool:
    line = frame.f_lineno or 0
    for node in _around(frame.f_code.co_filename, line) or ():
        if isinstance(node, ast.With) and _within(thrown_at, node.body) and not _within(line, node.body):
            return True
        if isinstance(node, ast.Try) and node.lineno < thrown_at < line:
            if _within(line, node.finalbody):
                return True
            if handler := next((each for each in node.handlers if _within(line, each.body)), None):
                return _passes_on(handler)
    return False


def _exits_that_may_swallow(inner: Iterable[FrameType]) -> Iterator[FrameType]:
    for frame in inner:
        if frame.f_code.co_name == "__exit__" and frame.f_code.co_filename != contextlib.__file__:
            function = (_around(frame.f_code.co_filename, frame.f_lineno or 0) or [ast.Pass()])[-1]
            results = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
            if any(result and ast.unparse(result) not in ("False", "None") for result in results):
                yield frame


def unwinding(error: BaseException, innermost: FrameType) -> Literal["", "perhaps-fatal", "fatal"]:
    """Whether a thread is only cleaning up after an exception that it is handling, and whether that will end it."""
    head, stack = error.__traceback__, list(frames.walk(innermost))
    if head is None or head.tb_frame not in stack or not _is_cleaning_up(head.tb_frame, head.tb_lineno or 0):
        return ""
    if isinstance(error, _CAUGHT_BY_PYTHON):
        return "perhaps-fatal"
    position = stack.index(head.tb_frame)
    may_stop = any(_exits_that_may_swallow(stack[:position])) or any(catches(f, type(error)) for f in stack[position:])
    return "perhaps-fatal" if may_stop else "fatal"
