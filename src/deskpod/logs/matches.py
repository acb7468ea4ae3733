"""An event of a job's life: a line that a rule has labelled, and whether the job lived on after it.

A death is a fact: an exception that has reached the top of the program, or a signal. Only work shows that some process
outlived one. An error that something has caught is outlived far more easily. `host_summary` makes these.
"""

import re
from dataclasses import dataclass, field

from deskpod.logs import line_shapes
from deskpod.logs.line_shapes import Label
from deskpod.logs.tracebacks import Traceback
from deskpod.messages.table import Rule
from deskpod.record.printed_stacks import PrintedFrame

PROSE = re.compile(r"(?:\b[A-Za-z']+,? ){7}")
OPTIONAL_IMPORT = re.compile(r"(?:ModuleNotFound|Import)Error")

_STARTS_A_MESSAGE = re.compile(
    r"[IWEF]\d{4} |\d{4}-\d\d-\d\d |Traceback \(|```|={3,} short test|During handling of|The above exception"
)
_REMARK = re.compile(
    r"[-\[\]\d:,.| ]*(?:\[?\w[\w.-]*[-\]\[:| ]+)?(?:WARNING|INFO|DEBUG)\b|[IW]\d{4} [\d:. ]+\S+\.py:\d+\]"
)
_OF_AN_ERROR = re.compile(r"(?i)^E\d{4} |error|exception|retry|fail|unable|could not")
STEPS_AFTER_A_KILL = 20  # then it was some other process that died, or none
_SECONDS_AFTER_A_DEATH = 60
# Ordinary lines after which a host has gone on, whatever they say.
_LINES_AFTER_A_DEATH = 5000
_LINES_AFTER_AN_ERROR = 500
_LINES_AFTER_A_STATUS = 30
_LINES_AFTER_LAST_WORDS = 3
_LINES_OF_AN_EPILOGUE = 10


@dataclass(eq=False)
class Source:
    """The lines of one file that have one prefix: those of a host, or of several that nothing tells apart."""

    file: str
    name: str
    label: Label | None
    host: int | None = None  # once all is read
    announced: set[int] = field(default_factory=set)
    total: int = 0  # of hosts, as announced
    matches: list["RuleMatch"] = field(default_factory=list)
    last_line: bytes = b""
    line_before: bytes = b""
    last_position: int = 0
    has_left: bool = False  # in good order
    finished_before_cleanup: bool = False

    @property
    def has_finished(self) -> bool:
        lines = (line[-200:].decode(errors="replace") for line in (self.last_line, self.line_before))
        return self.has_left or self.finished_before_cleanup or any(map(line_shapes.shows_the_end, lines))


@dataclass(eq=False)
class RuleMatch:
    """A line that a rule has matched, with what came before it and after it."""

    rule: Rule
    stream: Source
    text: str
    position: int  # among all lines read
    time: float | None
    traceback: Traceback | None = None  # of an exception
    line_before: str = ""
    after: list[str] = field(default_factory=list)  # the stream's next lines
    repeats: int = 1
    raised_from: "RuleMatch | None" = None  # the first exception of its chain
    ends_in: "RuleMatch | None" = None  # the exception that it heads or led to, or in whose message it stands
    in_cleanup: bool = False
    own_lines: int | None = None  # of `after`, if a later entry of the log has ended its message

    # What the stream showed afterwards.
    lines: int = 0
    ordinary: int = 0  # those of them that no rule knows, and that are no part of a dump or a clean-up
    steps: int = 0
    step_times: tuple[float, float] | None = None  # of the first and the last that a logger wrote
    bars: int = 0  # moves of a progress bar
    has_finished: bool = False
    is_withdrawn: bool = False
    is_followed_by_cleanup: bool = False

    @property
    def is_exception(self) -> bool:
        return self.traceback is not None

    @property
    def words(self) -> str:
        """Without the time and the thread that a native logger puts first."""
        return self.text.partition("] ")[2] if line_shapes.NATIVE_LINE.match(self.text) else self.text

    @property
    def frames(self) -> list[PrintedFrame]:
        return self.traceback.frames if self.traceback else []

    @property
    def is_ignored(self) -> bool:
        return bool(self.traceback and self.traceback.is_ignored)

    @property
    def is_logged(self) -> bool:
        return bool(self.traceback and self.traceback.is_logged)

    @property
    def reaches_the_top(self) -> bool:
        return bool(self.traceback and self.traceback.script and not self.is_ignored)

    @property
    def is_death(self) -> bool:
        if self.ends_in:
            return self.ends_in.is_death
        return self.reaches_the_top or (self.rule.fatal and not self.is_ignored)

    @property
    def is_sure_death(self) -> bool:
        """A module may also catch an exception at its own top, as of an import that it can do without, and log it."""
        seems_logged = bool(self.traceback and _OF_AN_ERROR.search(self.traceback.logged_with))
        return self.is_death and (self._has_left_the_module or not seems_logged)

    @property
    def _has_left_the_module(self) -> bool:
        """The frames of `python -m` show only in an exception that nothing has caught."""
        return bool(self.frames) and self.frames[0].function == "_run_module_as_main"

    @property
    def is_long_past(self) -> bool:
        if self.rule.brief:
            return self.ordinary >= (_LINES_AFTER_A_STATUS if self.rule.is_status else _LINES_AFTER_LAST_WORDS)
        return self.ordinary >= (_LINES_AFTER_A_DEATH if self.is_sure_death else _LINES_AFTER_AN_ERROR)

    @property
    def survived(self) -> bool:
        rule, progress = self.rule, self.steps + self.bars
        if self.ends_in:
            return self.ends_in.survived
        if self.traceback and self.traceback.is_test:
            return False
        if rule.role == "ending" and not rule.brief:
            # After srun's word, the other tasks print what they had held back, and the batch script says "done".
            may_be_of_an_earlier_try = rule.closes or "Command execution on worker" in self.text
            return may_be_of_an_earlier_try and self.steps >= STEPS_AFTER_A_KILL and self.has_finished
        if self.is_ignored or self.is_withdrawn or self.is_long_past:
            return True
        if rule.closes or (rule.fatal and rule.weak):
            return self.steps >= STEPS_AFTER_A_KILL
        if self.is_sure_death and (self._has_left_the_module or not OPTIONAL_IMPORT.match(self.text)):
            # What a process has printed comes out as it exits, after its traceback. What it logs comes at once.
            first, last = self.step_times or (0, 0)
            return last - first >= _SECONDS_AFTER_A_DEATH
        if self.is_death or rule.is_status:
            return progress >= 2
        # A batch script says that it has finished, whatever has happened.
        has_finished = self.has_finished and (not self.frames or self.ordinary > _LINES_OF_AN_EPILOGUE)
        return has_finished or progress >= (1 if rule.role == "wait" or rule.brief else 2)

    @property
    def is_remark(self) -> bool:
        """Its writer has most likely handled the matter."""
        return self.is_below_an_error and not (self.rule.startup or self.is_death)

    @property
    def is_below_an_error(self) -> bool:
        """By the level that Python's logging gives it."""
        words = self.traceback.logged_with if self.traceback else self.text
        return bool(_REMARK.match(words)) or (self.is_logged and "retrying" in words.lower())

    @property
    def is_prose(self) -> bool:
        """Someone's words in a thread, perhaps about another error."""
        found = self.rule.regex.search(self.text)
        return not (self.is_exception or self.ends_in) and bool(
            found and found.start() and re.match(r"[A-Z][a-z']*,? [a-zA-Z]", self.text) and PROSE.search(self.text)
        )

    @property
    def message(self) -> list[str]:
        """Its line, and the following ones that belong to the same message."""
        lines = [self.text]
        for line in self.after[: self.own_lines]:
            if _STARTS_A_MESSAGE.match(line):
                break
            lines.append(line)
        return lines

    def is_part_of(self, first: "RuleMatch") -> bool:
        """Whether it is a later line of that message, or a later exception of that chain."""
        return self.raised_from is first or self.text[:800] in map(str.strip, first.after)
