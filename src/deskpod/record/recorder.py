"""What a host writes through: events, numbered stacks, and copies of the user's source.

The probe and the stand-in share one `Recorder` in each host. A stack is written once and then known by its number,
which keeps a launch's event small and quick.
"""

import contextlib
import errno
import functools
import itertools
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import ParamSpec, Protocol, TypeVar

from deskpod.record import frames
from deskpod.record.events import (
    NO_STACK,
    Event,
    Frame,
    Intervened,
    NotChecked,
    ProgramDefined,
    SourceSaved,
    StackDefined,
)
from deskpod.record.own_faults import own_fault, pass_on_if_the_jobs, traceback_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

CANNOT_RECORD = "deskpod cannot write its record"
_LARGEST_SOURCE = 2 << 20
_DEEPEST_STACK = 200
_STACKS_OF_A_PROCESS = 1 << 24
_NEEDED_LATER = (StackDefined, SourceSaved, ProgramDefined, NotChecked, Intervened)  # these are written only once


def in_background() -> bool:
    return threading.get_ident() != threading.main_thread().ident


class Sink(Protocol):
    """Where a recorder's events go: to a file under `run`, and to the sidecar's pipe under `watch`."""

    last_write: float

    def clock(self) -> float: ...

    def write(self, event: Event) -> None: ...

    def save_blob(self, content: bytes) -> str: ...


class Recorder:
    """Writes one host's events. In a process that the host forks it is not `active`, and writes nothing."""

    def __init__(self, writer: Sink) -> None:
        self.writer = writer
        self.active = True
        self._numbers = itertools.count(NO_STACK + 1)
        self._by_position: dict[tuple[int, ...], int] = {}
        self._by_frames: dict[tuple[Frame, ...], int] = {}
        self._frames: dict[int, tuple[Frame, ...]] = {NO_STACK: ()}
        self._codes: dict[int, CodeType] = {}  # kept alive, so that their ids stay theirs
        self._saved: set[str] = set()
        self._said: set[str] = set()
        self._off_the_record: set[int] = set()  # threads
        os.register_at_fork(after_in_child=self._fall_silent)

    def _fall_silent(self) -> None:
        self.active = False

    def speak_for_child(self) -> None:
        """Lets a child of the host write, with numbers for its stacks that no other process has."""
        self._numbers = itertools.count(os.getpid() * _STACKS_OF_A_PROCESS)
        self.active = True

    @contextlib.contextmanager
    def off_the_record(self) -> Iterator[None]:
        """What this thread does meanwhile is not the job's doing, as at the debugger's prompt."""
        self._off_the_record.add(threading.get_ident())
        try:
            yield
        finally:
            self._off_the_record.discard(threading.get_ident())

    def is_on_record(self) -> bool:
        return threading.get_ident() not in self._off_the_record

    def write(self, event: Event) -> None:
        if not self.active or not (self.is_on_record() or isinstance(event, _NEEDED_LATER)):
            return
        try:
            self.writer.write(event)
        except OSError as error:
            pass_on_if_the_jobs(error)
            self.cannot_write(error)

    def cannot_write(self, error: OSError) -> None:
        # A host with holes in its record would be blamed for launches that it did make.
        os.write(2, f"\n{CANNOT_RECORD}: {error}\n".encode())
        os._exit(2)

    def failed(self, checks: str, error: Exception, blind: bool, was_asked_for: bool = False) -> None:
        if not self._is_news(checks):
            return
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            why = f"{error.strerror}, for deskpod's temporary files. Set TMPDIR to a folder with more room"
            traceback = ""
        else:
            why, traceback = own_fault(f"it raised {error!r:.200}"), traceback_of(error)
        self.write(NotChecked(f"{checks}. {why}", blind, was_asked_for, traceback))

    def intervened(self, what: str) -> None:
        if self._is_news(what):
            self.write(Intervened(what))

    def not_checked(self, what: str, blind: bool = False, was_asked_for: bool = False, traceback: str = "") -> None:
        if self._is_news(what):
            self.write(NotChecked(what, blind, was_asked_for, traceback))

    def _is_news(self, text: str) -> bool:
        new = text not in self._said
        self._said.add(text)
        return new

    def guarded(
        self, observe: Callable[Arguments, Result], checks: str, blind: bool = False, was_asked_for: bool = False
    ) -> Callable[Arguments, Result | None]:
        """Keeps an observer's own failure out of the job, and says which checks it cost."""
        is_finalizing = sys.is_finalizing  # by then our modules' variables may all be None

        @functools.wraps(observe)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
            if not self.active:
                return None
            try:
                return observe(*args, **kwargs)
            except Exception as error:
                if not is_finalizing():
                    pass_on_if_the_jobs(error)
                    self.failed(checks, error, blind, was_asked_for)
                return None

        return call

    def stack(self, innermost: FrameType | None = None) -> int:
        """The number of the caller's stack. This is on the path of every launch."""
        start = frame = innermost or sys._getframe(1)
        position = []
        while frame is not None:
            position.append(id(frame.f_code))
            position.append(frame.f_lasti)
            frame = frame.f_back  # type: ignore[assignment]
        key = tuple(position)
        number = self._by_position.get(key)
        if number is None:
            calls = [(frame.f_code, frame.f_lasti) for frame in frames.walk(start)]
            number = self.stack_of(reversed(calls))
        return number

    def stack_of(self, calls: Iterable[tuple[CodeType, int]]) -> int:
        """The number of a stack given as code and instruction offsets, outermost first."""
        calls = list(calls)
        key = tuple(part for code, instruction in reversed(calls) for part in (id(code), instruction))
        if key not in self._by_position:  # a model's thousands of arrays are made at a few places
            self._codes.update((id(code), code) for code, _ in calls)
            self._by_position[key] = self._describe(calls)
        return self._by_position[key]

    def _describe(self, calls: list[tuple[CodeType, int]]) -> int:
        kept: list[Frame] = []
        for code, instruction in calls:
            frame = frames.describe(code, instruction)
            if frame is None:
                continue
            if frame.origin == "jax":
                # Of JAX's frames only the public function says anything, and not by its line.
                if kept and kept[-1].origin == "jax":
                    continue
                frame = Frame(frame.file, code.co_firstlineno, frame.function, "jax")
            kept.append(frame)
        return self.define(tuple(kept[-_DEEPEST_STACK:]))

    def define(self, stack: tuple[Frame, ...]) -> int:
        number = self._by_frames.get(stack) if stack else NO_STACK
        if number is None:
            for frame in stack:
                self.save_source(frame.file)
            number = next(self._numbers)
            self.write(StackDefined(number, list(stack)))
            self._frames[number] = stack
            self._by_frames[stack] = number
        return number

    def extend(self, number: int, file: str, line: int) -> int:
        """The number of a stack with one more place at its inner end."""
        place = Frame(os.path.abspath(file), line, "<module>", frames.origin_of(file) or "library")
        return self.define((*self._frames[number], place))

    def frames_of(self, number: int) -> tuple[Frame, ...]:
        return self._frames[number]

    def calls_of(self, number: int) -> list[tuple[str, int]]:
        """Gives a stack's files and lines outside JAX, which are the same whichever way JAX then took."""
        return [(frame.file, frame.line) for frame in self._frames[number] if frame.origin != "jax"]

    def save_source(self, file: str) -> None:
        """Findings quote the code as it ran, however it is edited later."""
        if file in self._saved or not self.active or frames.origin_of(file) != "user":
            return
        self._saved.add(file)
        try:
            if file in frames.cells:
                content = "".join(linecache.getlines(file)).encode(errors="replace")
            elif os.path.isfile(file):
                with Path(file).open("rb") as source:  # the job may have mocked `open`
                    content = source.read(_LARGEST_SOURCE)
            else:
                return
            blob = self.writer.save_blob(content)
        except OSError as error:
            pass_on_if_the_jobs(error)
            return  # the finding then has the line's number without its text
        self.write(SourceSaved(file, blob))
