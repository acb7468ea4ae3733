"""Puts one stream's lines back together into stacks: Python's, IPython's, Rich's, pytest's, and those of C++.

`host_summary` gives this each line first. The source that a traceback shows is no message, whatever it says. A native
stack is read for the compiler pass in which a crash happened.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from deskpod.logs.line_shapes import NATIVE_LINE, STAMP
from deskpod.messages.table import EXCEPTION
from deskpod.record import printed_stacks

BEGINNINGS = [
    r"Traceback \(most recent",
    "Exception ignored",
    "--- Logging error",
    r"^_{3,} \S.* _{3,}$",
    printed_stacks.BEGINS_A_FRAME,
]
_HEADING = re.compile(r"Traceback \(most recent call last\)")
_SECTION = re.compile(r"_{3,} \S.* _{3,}$")
_END_OF_SECTION = re.compile(r"-{3,} Captured|={3,}")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_SOURCE = re.compile(r"\s*(?:-+> *)?\d+(?: |$)|\s*[│╰]")
_ANY_CLASS = re.compile(r"(?:[\w<>]+\.)*(?:[A-Z]\w+[a-z]\w*|(?<=\.)[a-z]*(?:error|timeout))(?:: |$)")
_FIGURE = re.compile(r"\w+: +[-+]?\d[\d.eE+/%± -]*$")  # a setting or a metric, such as `ConnectTimeout: 30`
_LOG_MESSAGE = re.compile(r"\b(?:WARNING|ERROR)\b|[Rr]etry|plugin configuration error|^[WE]\d{4} .*\.py:\d+\]")
_WITH_A_NUMBER = ("KeyError", "SystemExit")
_AT_THE_EXIT = ("__del__", "_exitfunc")
_OUTERMOST = ("<module>", "_run_module_as_main")
_OF_THE_ALLOCATOR = re.compile(r"bfc_allocator\.cc|^\s+(?:Size|Operator|XLA label|Shape|Unpadded size): ")
_MOST_FRAMES = 400
_MOST_LINES_IN_A_FRAME = 40

NATIVE_FRAME = re.compile(r"\s*(?:#\d+ +(?:0x\w+ in )?|(?:PC: )?@ +0x\w+ +(?:\(unknown\) +|\d+ +)?|(?=xla::))(.*)")
_RUNS_A_PASS = re.compile(r"HloPassPipeline|OpToOpPassAdaptor")
_PASS = re.compile(r"\b(?!HloPass)(\w+)::(?:Run|RunImpl|runOnOperation)\b")
_COMPILING = re.compile(r"HloPassPipeline|Compiler::|Compile(?:AndLoad)?\b|mlir::PassManager|backend_compile")
_OF_THE_DYING = re.compile(r"LogMessage|abort|raise|FailureSignalHandler|^\(unknown\)$|^\?\?|^$|pthread_kill|libc")


@dataclass
class Traceback:
    """What is known of an exception before its own line."""

    heading: str = ""  # empty for frames without one, as in a dump or after a cut
    frames: list[printed_stacks.PrintedFrame] = field(default_factory=list)
    is_ignored: bool = False  # Python said so
    logged_with: str = ""  # the log message before it, which suggests that something caught it
    script: str = ""  # the program, if the exception has come up to its top
    is_chained: bool = False  # to the exception before it
    is_in_handler: bool = False  # of that one, which need not be its cause
    is_test: bool = False  # it has failed a test

    @property
    def is_logged(self) -> bool:
        return bool(self.logged_with)


def _log_message(text: str) -> str:
    return text if _LOG_MESSAGE.search(text) and not NATIVE_LINE.match(text) else ""


def is_of_a_dump(text: str) -> bool:
    """Whether a line is part of a native stack or of XLA's list of buffers, which may run to thousands of lines."""
    return text.startswith("\t") or bool(NATIVE_FRAME.match(text) or _OF_THE_ALLOCATOR.search(text))


class TracebackReader:
    """The traceback that a stream is in."""

    def __init__(self) -> None:
        self.open = Traceback()
        self.other_lines = 0  # since its last frame
        self._previous = Traceback()
        self._margin: re.Pattern[str] | None = None
        self._in_section = False

    @property
    def is_busy(self) -> bool:
        return bool(self.open.heading or self.open.frames or self._in_section)

    @property
    def is_abandoned(self) -> bool:
        return self.other_lines > _MOST_LINES_IN_A_FRAME and self.is_busy

    def without_margin(self, text: str) -> str:
        """Whatever a logger or a paste has put before a traceback's first line, it puts before the others too."""
        start = _HEADING.search(text) or (None if self.is_busy else re.search(r'  File "', text))
        if start and (lead := text[: start.start()]) and not re.fullmatch(r"\w+ {2,}|[╭─ ]+", lead):
            self.open.logged_with = self.open.logged_with or _log_message(lead)
            if not (self._margin and self._margin.fullmatch(lead)):
                shape = re.sub(r"\d+", r"\\d+", re.escape(lead.replace("+ Exception Group ", "| ")))
                self._margin = re.compile(shape.removesuffix(r"\ ") + ("(?: |$)" if lead.endswith(" ") else ""))
        if self._margin and (margin := self._margin.match(text)):
            text = text[margin.end() :]
        elif text and not self.is_busy:
            self._margin = None
        return text

    def takes(self, text: str, line_before: bytes) -> bool:
        """Whether the line belongs to a traceback, short of its exception."""
        own = self.open
        if _HEADING.search(text):
            own.heading, own.frames = text, []
            before = line_before[:200].decode(errors="replace")
            stamp = STAMP.match(before)
            own.logged_with = own.logged_with or _log_message(before[stamp.end() :] if stamp else before)
            if "Error executing job with overrides" in before:  # Hydra leaves out the frames above the job's
                own.script = "Hydra"
        elif re.match(r"\s*Exception ignored (?:in|on|while)|--- Logging error ---", text):
            own.is_ignored = True
        elif _CHAINED.search(text):
            own.is_ignored, own.logged_with = self._previous.is_ignored, self._previous.logged_with
            own.script, own.is_chained = self._previous.script, True
            own.is_in_handler = "During handling" in text
        elif _SECTION.match(text):
            self.open, self._in_section = Traceback(), True
        elif self._in_section and _END_OF_SECTION.match(text):
            self.open, self._in_section = Traceback(), False
            return False
        elif not printed_stacks.add_to_traceback(own.frames, text) and not self._is_source(text):
            self.other_lines += 1
            return False
        if own.frames and own.frames[0].function in _OUTERMOST and own.frames[0].file != "<string>":
            own.script = own.script or own.frames[0].file
        own.is_ignored = own.is_ignored or (bool(own.frames) and own.frames[0].function in _AT_THE_EXIT)
        del own.frames[:-_MOST_FRAMES]
        self.other_lines = 0
        return True

    def _is_source(self, text: str) -> bool:
        if self._in_section:
            return not text.startswith("E ")
        is_indented = bool(self.open.heading) and text.startswith("  ") and not NATIVE_FRAME.match(text)
        return self.is_busy and (is_indented or bool(_SOURCE.match(text))) and not EXCEPTION.match(text.lstrip())

    def is_exception(self, text: str) -> bool:
        """An exception's class may have any name."""
        ends_it = bool(self.open.heading and self.open.frames and _ANY_CLASS.match(text))
        if text.startswith("\t") and ":" not in text and not self.is_busy:
            return False  # a native stack's frame, such as Py_Exit
        if _FIGURE.match(text.lstrip()) and not self.is_busy and not text.lstrip().startswith(_WITH_A_NUMBER):
            return False
        return ends_it or bool(EXCEPTION.match(text.lstrip())) or (self._in_section and text.startswith("assert "))

    def close(self) -> Traceback:
        self.open.is_test = self._in_section
        self._previous, self.open, self.other_lines = self.open, Traceback(), 0
        return self._previous

    def abandon(self) -> Traceback:
        self._in_section = False
        return self.close()


@dataclass
class NativeStack:
    """The part of a C++ stack that is worth showing, and what it says of the compiler."""

    frames: list[str]  # innermost first, as far as the pass
    in_pass: str
    is_compiling: bool


def native_stack(lines: Iterable[str]) -> NativeStack:
    lines = list(lines)
    names = [
        re.sub(r" ?\(\)( from \S+| const)*$", "", frame[1]).strip()
        for line in lines
        if (frame := NATIVE_FRAME.match(line))
    ]
    names = [name for name in dict.fromkeys(names) if not _OF_THE_DYING.search(name)]
    end = next((index for index, name in enumerate(names) if _RUNS_A_PASS.search(name)), None)
    inner = [name for name in names[:end] if "HloPassInterface" not in name]
    passes = [found[1] for name in inner if (found := _PASS.search(name))] if end is not None else []
    shown = inner[:5] + (["...", inner[-1]] if end is not None and len(inner) > 6 else inner[5:6])
    return NativeStack(shown, "".join(passes[-1:]), any(map(_COMPILING.search, lines)))
