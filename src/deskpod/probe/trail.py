"""Writes a host's trail: each statement of the user's that it runs, the values that this reads, and what it catches.

`analysis.causes` compares the hosts' trails after a fault. This needs `sys.monitoring`, and so Python 3.12. The older
`sys.settrace` would slow all of JAX, and can undo a thread's change to a shared variable.

A statement that has run often falls asleep, and then costs nothing. All wake at the host's next step, provided that the
trail has taken less than a hundredth of the time.
"""

import ast
import ctypes
import inspect
import json
import linecache
import os
import sys
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from deskpod.probe import value_summaries
from deskpod.record import frames
from deskpod.record.digests import digest
from deskpod.record.layout import ScratchFolder, write_whole
from deskpod.record.recorder import Recorder
from deskpod.record.statements import Statement, statements_by_line
from deskpod.record.trail_file import TrailWriter, Value
from deskpod.record.variable_names import MISSING
from deskpod.support.unnoticed import time

_MONITORING: Any = getattr(sys, "monitoring", None)
_TOOLS = (4, 3)  # the ids that Python has not set aside for debuggers, coverage, profilers and optimisers
_RUNS_AWAKE = 48
_REPEATS_AWAKE = 512  # of a statement's own lines, as in a comprehension
_SHARE_OF_TIME = 0.01
_MOST_CREDIT = 0.05  # in seconds, like the debt
_MOST_DEBT = 0.05
_MOST_PATHS = 16
_MOST_FRAMES = 4096
_LARGEST_SOURCE = 2 << 20
_ROOM_FOR_ARRAYS = 32 << 20
_LARGEST_ARRAY = 8 << 20
_SMALLEST_ARRAY_COST = 128 << 10  # which limits their number
_clock = time.perf_counter  # the stand-in may wrap it later


def has_statements(code: CodeType) -> bool:
    """A lambda or a generator expression is only a part of one."""
    return code.co_name == "<module>" or not code.co_name.startswith(("<", "__annotate__"))


def _variables_of(frame: FrameType) -> Callable[[str], Any]:
    code, module = frame.f_code, frame.f_globals
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_function else ()

    def variable(name: str) -> Any:
        if name not in own:
            return module.get(name, MISSING)
        if sys.version_info >= (3, 13):
            return frame.f_locals.get(name, MISSING)
        try:  # here `f_locals` would make a copy, which keeps the job's arrays alive
            return _get_variable(frame, name)
        except NameError:
            return MISSING

    return variable


def _get_variable(frame: FrameType, name: str) -> Any:
    function = ctypes.pythonapi.PyFrame_GetVar
    function.restype = ctypes.py_object
    return function(ctypes.py_object(frame), ctypes.py_object(name))


class Trail:
    """Follows the code that it is shown. Where Python has no `sys.monitoring`, or no free tool, it does nothing."""

    def __init__(self, recorder: Recorder, scratch: ScratchFolder) -> None:
        self._recorder, self._scratch, self._writer = recorder, scratch, TrailWriter()
        self._monitoring: Any = _MONITORING
        self._tool = next((tool for tool in _TOOLS if self._monitoring and not self._monitoring.get_tool(tool)), None)
        self._files: dict[str, tuple[str, dict[int, Statement]]] = {}
        self._unsaved: dict[str, str] | None = {}  # sources, until this process is a host
        self._texts: dict[ast.expr, str] = {}
        self._followed: dict[int, CodeType] = {}
        self._current: dict[int, Statement | None] = {}  # by frame
        self._caught: dict[int, int] = {}
        self._runs: Counter[object] = Counter()
        self._asleep: dict[object, CodeType] = {}
        self._credit, self._woken_at = _MOST_CREDIT, _clock()
        self._room = _ROOM_FOR_ARRAYS
        self.started: set[int] = set()
        """The ids of the functions' codes that have run."""
        if self._tool is None:
            return
        events = self._monitoring.events
        callbacks: dict[int, Callable[..., bool]] = {
            events.LINE: self._line,
            events.PY_START: self._start,
            events.PY_RETURN: self._result,
            events.PY_YIELD: self._result,
        }
        self._events = sum(callbacks)
        self._monitoring.use_tool_id(self._tool, "deskpod")
        for event, callback in callbacks.items():
            self._monitoring.register_callback(self._tool, event, self._timed(callback))

    def save_array(self, name: str, array: Any) -> None:
        """Keeps some data that must be equal on all hosts, while there is room, so that the copies can be compared."""
        size = max(array.nbytes, _SMALLEST_ARRAY_COST)
        if array.ndim and array.size and size <= min(self._room, _LARGEST_ARRAY) and array.dtype.kind in "biufV":
            self._room -= size
            if not (path := self._scratch.array(name)).exists():
                plain = array if array.dtype.char in "?bBhHiIlLqQfd" else array.astype("float32")
                write_whole(path, json.dumps([plain.dtype.char, plain.shape]).encode() + b"\n" + plain.tobytes())

    @property
    def is_on(self) -> bool:
        return self._tool is not None

    def follow(self, code: CodeType) -> None:
        """Takes code of the user's that is about to run, or is running."""
        if self._tool is not None:
            for each in filter(has_statements, frames.codes_in(code)):
                self._followed[id(each)] = each
                self._monitoring.set_local_events(self._tool, each, self._events)

    def open(self, host: int) -> None:
        """Call it once this process is a host."""
        if self._tool is not None:
            self._writer.open(self._scratch.trail(host, os.getpid()))
            unsaved, self._unsaved = self._unsaved or {}, None
            for name, content in unsaved.items():
                self._save(name, content)

    def wake(self) -> None:
        """Call it at each step."""
        if not self._runs:
            return
        now = _clock()
        self._credit = min(max(self._credit, -_MOST_DEBT) + (now - self._woken_at) * _SHARE_OF_TIME, _MOST_CREDIT)
        self._woken_at = now
        if self._credit < 0:
            return
        asleep, self._asleep, self._runs = self._asleep, {}, Counter()
        for code in {id(code): code for code in list(asleep.values())}.values():
            self._monitoring.set_local_events(self._tool, code, 0)  # `restart_events` would affect other tools too
            self._monitoring.set_local_events(self._tool, code, self._events)
        if asleep:
            self._writer.write("wake")
        if len(self._current) > _MOST_FRAMES:  # of frames that an exception has ended
            self._current.clear()
            self._caught.clear()
        self._credit -= _clock() - now

    def _timed(self, callback: Callable[..., bool]) -> Callable[..., object]:
        """`callback` says whether it wants to hear of this place again."""
        guarded = self._recorder.guarded(callback, "where the values behind a fault came from")
        disable, get_frame, clock = self._monitoring.DISABLE, sys._getframe, _clock  # these outlast our module

        def timed(code: CodeType, *details: object) -> object:
            began = clock()
            stays = guarded(get_frame(1), *details)
            self._credit -= clock() - began
            return None if stays else disable

        return timed

    def _is_awake(self, place: object, code: CodeType, most: int = _RUNS_AWAKE) -> bool:
        self._runs[place] += 1
        if self._runs[place] > most:
            self._asleep[place] = code
        return place not in self._asleep

    def _start(self, frame: FrameType, instruction: int) -> bool:
        self.started.add(id(frame.f_code))
        if not self._is_awake(id(frame.f_code), frame.f_code):
            return False
        self._current[id(frame)] = None
        self._writer.write("call", id(frame))
        return True

    def _result(self, frame: FrameType, instruction: int, value: Any) -> bool:
        if not self._is_awake((id(frame.f_code), instruction), frame.f_code):
            return False
        self._caught.pop(id(frame), None)
        if self._current.pop(id(frame), None):
            self._writer.write("result", id(frame), _summary(value))
        return True

    def _line(self, frame: FrameType, line: int) -> bool:
        code, key = frame.f_code, id(frame)
        name, statements = self._files.get(code.co_filename) or self._read(code.co_filename)
        if (statement := statements.get(line)) is None or statement in self._asleep:
            self._current[key] = None
            return False
        if self._current.get(key) is statement:
            if self._is_awake((statement, line), code, _REPEATS_AWAKE):
                return True
            self._asleep[statement] = code
        if not self._is_awake(statement, code):
            self._current[key] = None
            self._writer.write("sleep", name, statement.line)
            return False
        self._current[key] = statement
        caller = frame.f_back
        while caller and id(caller.f_code) not in self._followed:
            caller = caller.f_back
        values, caught = self._values(frame, statement), self._newly_caught(frame)
        self._writer.write("line", key, id(caller), name, statement.line, values, caught)
        return True

    def _values(self, frame: FrameType, statement: Statement) -> dict[str, Value]:
        variable, values = _variables_of(frame), {}
        for path in statement.paths[:_MOST_PATHS]:
            found, value = value_summaries.resolve(path, variable)
            if value is MISSING:
                continue
            summary = _summary(value)
            if summary.text or not summary.is_whole:  # modules and plain functions are alike everywhere
                values[self._texts.get(found) or self._texts.setdefault(found, ast.unparse(found))] = summary
        return values

    def _newly_caught(self, frame: FrameType) -> str:
        error = sys.exc_info()[1]
        step = error.__traceback__ if error else None
        if error is None or step is None or step.tb_frame is not frame or self._caught.get(id(frame)) == id(step):
            return ""
        self._caught[id(frame)] = id(step)
        words = next((argument for argument in error.args if type(argument) is str), "").partition("\n")[0]
        return f"{type(error).__name__}: {words[:200]}" if words else type(error).__name__

    def _read(self, file: str) -> tuple[str, dict[int, Statement]]:
        text = "".join(linecache.getlines(file))
        text = text if len(text) <= _LARGEST_SOURCE else ""
        content = json.dumps([file if file.startswith("<") else os.path.abspath(file), text])
        name = digest(content.encode())[:12]
        self._files[file] = name, statements_by_line(file, text)
        self._save(name, content)
        return self._files[file]

    def _save(self, name: str, content: str) -> None:
        if self._unsaved is not None:
            self._unsaved[name] = content
        elif not self._scratch.source(name).exists():
            write_whole(self._scratch.source(name), content.encode())


def _summary(value: Any) -> Value:
    try:
        return value_summaries.summarise(value)
    except RuntimeError:  # another thread has changed the container, or the job is at the limit of recursion
        return Value("")
