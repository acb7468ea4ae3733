"""Tells the runs in one file apart, as in a nohup.out or the log of a requeued job. The last is the one asked about.

A run seems to begin where the file's first lines come again, or where a library says that it starts. But so may a slow
host's lines, a worker's, or an epilogue. So an earlier failure is set aside only once the later lines have shown a
life of their own. `scanner` feeds this.
"""

import copy
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import re2

from deskpod.logs import finder, line_shapes
from deskpod.logs.blame import named_by_launcher
from deskpod.logs.host_summary import Stream
from deskpod.logs.matches import RuleMatch, Source
from deskpod.record.printed_stacks import BEGINS_A_FRAME

_DIGITS = b"0123456789"
_OWN_WORDS = re.compile(rb"(?![\s|+])(?:[^A-Za-z]*[A-Za-z]){12}")  # and no row of a table
_OF_A_TRACEBACK = re.compile(rf"Traceback \(most|{BEGINS_A_FRAME}")
_MOVING_BAR = re.compile(r"\| *[1-9]\d*/\d+ \[")
_OF_THE_RUNTIME = re.compile(r"(?:Xla|Jax)RuntimeError|Connection\w*Error|BrokenPipe|Timeout|EOFError|^SystemExit")
_LINES_OF_AN_OPENING = 40
_LINES_OF_A_START = 2000  # in which a new run's steps are counted
_MOST_OPENERS = 6
_MOST_REPEATS = 1000  # of an opening line within one run, after which it is not looked for
_MOST_FAILURES = 50
_MOST_TOLD = 8
_SAME_LAUNCH_SECONDS = 5
_LATER_SECONDS = 60
_OTHER_LAUNCH_SECONDS = 600  # twice as long as JAX waits for a host


@dataclass
class _Opener:
    """One of the file's first lines."""

    speaker: object
    pattern: bytes  # the line, with any numbers
    repeats: int = 0
    is_each_hosts: bool = False  # several hosts have printed it as they started, and so not late, from a buffer


@dataclass
class _Run:
    began: float | None = None
    failures: list[RuleMatch] = field(default_factory=list)
    signs: set[object] = field(default_factory=set)  # of its start: the opening lines that it has, and the rules
    has_worked: bool = False
    has_finished: bool = False
    is_no_late_host: bool = False  # a line of its start had come from every host that could have printed it
    matches: dict[Stream, list[RuleMatch]] = field(default_factory=dict)  # once another seems to have begun

    @property
    def standing(self) -> list[RuleMatch]:
        return [match for match in self.failures if not match.survived]

    @property
    def deaths(self) -> list[RuleMatch]:
        return [match for match in self.standing if match.is_death and match.rule.role == "cause"]


def _speaker(stream: Source) -> object:
    """A pod that starts again has another name, and the same number. PyTorch puts a rank before tracebacks alone."""
    return "" if stream.name.startswith("[rank") else stream.name and (stream.label or stream.name)


def _stands_alone(death: RuleMatch) -> bool:
    """Whether a process would die of this by itself, and not for the loss of another."""
    rule = death.rule
    return not (rule.weak or rule.late or rule.blameless or (rule.vague and rule.fatal))


def _ends_all_hosts(match: RuleMatch) -> bool:
    """A host has died of the loss of another, or the launcher has seen one fail."""
    rule = match.rule
    if rule.role == "echo":
        return match.is_death or rule.name == "told-to-end"
    return rule.role == "ending" and not rule.brief


class Runs:
    """Those of one file. `tell` words the end of an earlier run, from copies of its streams."""

    def __init__(self, streams: Callable[[], Iterable[Stream]], tell: Callable[[list[Source]], str]) -> None:
        self._streams, self._tell = streams, tell
        self.count = 1
        self.earlier: deque[str] = deque(maxlen=_MOST_TOLD)
        self._openers: dict[bytes, _Opener] = {}
        self._lines = self._steps = 0  # of this run, as far as they are counted
        self._is_opening = True
        self._has_many_hosts = self.has_started_again = False
        self._run = _Run()
        self._before: _Run | None = None  # until this run has shown that it is one

    @property
    def has_worked(self) -> bool:
        return self._run.has_worked

    @property
    def is_starting(self) -> bool:
        """Whether `read` must see every line."""
        return self._is_opening or (self._before is not None and self._lines < _LINES_OF_A_START)

    def wants(self, chunk: bytes) -> bool:
        """Whether `read` must see the lines of a chunk, which has no prefixes."""
        if self.is_starting or not self._openers:
            return self.is_starting
        return bool(finder.for_bytes(b"|".join(opener.pattern for opener in self._openers.values())).search(chunk))

    def note_end_of(self, chunk: bytes) -> None:
        if not self._run.has_worked and not self.is_starting:
            self._run.has_worked = len(line_shapes.PROGRESS.findall(chunk[-4000:].decode(errors="replace"))) > 1

    def read(self, stream: Stream, line: bytes, position: int) -> None:
        self._lines += 1
        shape = line.translate(None, _DIGITS)
        self._is_opening = self._is_opening and self._lines <= _LINES_OF_AN_OPENING
        if (opener := self._openers.get(shape)) is not None:
            if opener.speaker == _speaker(stream):
                self._opens(stream, shape, line_shapes.seconds(line[:80].decode(errors="replace")), position)
                if self._before:
                    is_of_one_host = bool(stream.label) and len(stream.announced) < 2
                    self._run.is_no_late_host = self._run.is_no_late_host or opener.is_each_hosts or is_of_one_host
                elif not self._run.failures:
                    opener.is_each_hosts = opener.is_each_hosts or self._is_opening
                    self._has_many_hosts = self._has_many_hosts or self._is_opening
                    self.has_started_again = self.has_started_again or not self._is_opening
            opener.repeats += 1
            if opener.repeats > _MOST_REPEATS:
                del self._openers[shape]
        elif self._is_opening or (self._before and self._steps < 2):
            text = line[:400].decode(errors="replace")
            self._run.has_finished = self._run.has_finished or line_shapes.shows_the_end(text)
            if line_shapes.PROGRESS.search(text) or _MOVING_BAR.search(text):
                self._steps += 1
                self._run.has_worked = self._run.has_worked or self._steps >= 2
                self._is_opening = False
            elif _OF_A_TRACEBACK.search(text):
                self._is_opening = False
            elif self._is_opening and len(self._openers) < _MOST_OPENERS and len(line) < 400 and _OWN_WORDS.match(line):
                self._openers[shape] = _Opener(_speaker(stream), rb"\d+".join(map(re2.escape, re.split(rb"\d+", line))))
                self._run.began = self._run.began or line_shapes.seconds(text)

    def hear(self, match: RuleMatch) -> None:
        rule = match.rule
        shape = match.stream.last_line.translate(None, _DIGITS)
        if rule.opens:
            self._openers.pop(shape, None)  # or it would count twice
            self._opens(match.stream, rule, match.time, match.position)
        elif rule.role in ("cause", "echo", "ending", "wait") and not match.is_remark and not match.is_ignored:
            is_of_many = rule.role == "echo" or len(match.stream.announced) > 1 or any(named_by_launcher(match))
            self._has_many_hosts = self._has_many_hosts or is_of_many
            if match.is_death or (rule.role != "wait" and not rule.startup):
                self._is_opening = False
                self._openers.pop(shape, None)
            if earlier := self._other_death(match):
                self._begin(None, earlier.position + 1)
            if len(self._run.failures) < _MOST_FAILURES or (match.is_death and not self._run.deaths):
                self._run.failures.append(match)

    def _other_death(self, match: RuleMatch) -> RuleMatch | None:
        """A process dies once. So the same script has run again, unless hosts share the stream."""
        if not match.reaches_the_top or match.is_logged or match.raised_from or not match.traceback:
            return None
        if _OF_THE_RUNTIME.search(match.text[:80]):
            return None
        if requeued := [each for each in self._run.standing if each.rule.name == "requeued"]:
            return requeued[-1] if _stands_alone(match) else None
        if self._has_many_hosts or match.stream.total > 1:
            return None
        earlier = [each for each in self._run.deaths if each.stream is match.stream and not each.ends_in]
        earlier = [each for each in earlier if each.is_sure_death]
        is_other = all(
            each.traceback and each.traceback.script == match.traceback.script and each.text[:30] != match.text[:30]
            for each in earlier
        )
        return earlier[-1] if earlier and is_other and match.traceback.heading and _stands_alone(match) else None

    def _opens(self, stream: Source, sign: object, time: float | None, position: int) -> None:
        run = self._run
        has_ended = any(
            (match.is_sure_death or match.is_followed_by_cleanup or match.rule.closes or _ends_all_hosts(match))
            and _speaker(match.stream) in ("", _speaker(stream))
            for match in run.standing
        )
        # Workers that start again and again make libraries speak. They do not print the job's own first line.
        is_first_line = sign == next(iter(self._openers), None)
        if has_ended or (is_first_line and _gap(run.began, time) >= _OTHER_LAUNCH_SECONDS and self._is_rare(sign)):
            self._begin(time, position)
        self._run.signs.add(sign)
        self._run.began = self._run.began or time

    def _is_rare(self, sign: object) -> bool:
        return isinstance(sign, bytes) and self._openers[sign].repeats <= len(self._openers)

    def _begin(self, time: float | None, position: int) -> None:
        self.settle()
        self._before, self._run = self._run, _Run(time)
        self._before.matches = {stream: stream.begin_anew(position) for stream in self._streams()}
        self._run.failures = [match for match in self._before.failures if match.position >= position]
        self._before.failures = [match for match in self._before.failures if match.position < position]
        self._lines = self._steps = 0
        for opener in self._openers.values():
            opener.repeats = 0

    def _is_a_run(self, before: _Run) -> bool:
        run, gap = self._run, _gap(before.began, self._run.began)
        has_begun = len(run.signs) >= min(2, max(1, len(self._openers)))
        if gap >= _OTHER_LAUNCH_SECONDS and len(run.signs) >= 2:
            return True
        if not before.standing or (before.began and run.began and gap < _SAME_LAUNCH_SECONDS and not run.deaths):
            return False
        has_lived = run.has_worked or (run.has_finished and len(run.signs) >= len(self._openers))
        if any(match.rule.closes for match in before.standing) and any(
            m.is_death or m.rule.closes for m in run.standing
        ):
            return True  # the scheduler had ended the whole job
        if any(match.rule.name == "requeued" for match in before.standing) and has_lived:
            return True
        if has_lived and run.is_no_late_host and any(map(_ends_all_hosts, before.standing)):
            return True
        if any(match.rule.role in ("echo", "wait") for match in run.standing[:1]):
            return False
        # Each host's prints come out as it exits, first lines and steps alike.
        if has_begun and has_lived and (not self._has_many_hosts or gap >= _LATER_SECONDS):
            return True
        if self._has_many_hosts and not any(match.rule.role == "ending" for match in before.standing):
            return False
        scripts = {death.traceback.script for death in before.deaths if death.traceback}
        own = [death for death in run.deaths if _stands_alone(death) and death.raised_from not in before.failures]
        # A script that fails after another has may only lack what that one was to make.
        is_same_script = all(not death.traceback or not scripts or death.traceback.script in scripts for death in own)
        is_new = not {death.text for death in own} <= {death.text for death in before.deaths}
        return is_same_script and is_new

    def settle(self) -> None:
        """Decides whether the lines since the last seeming start are a run of their own."""
        before, self._before = self._before, None
        if before is None:
            return
        if self._is_a_run(before):
            self.earlier.append(f"run {self.count}: {self._tell(_copies(before.matches))}")
            self.count += 1
            return
        for stream, matches in before.matches.items():
            stream.take_back(matches)
        before.failures = (before.failures + self._run.failures)[:_MOST_FAILURES]
        before.matches, self._run = {}, before


def _gap(earlier: float | None, later: float | None) -> float:
    """0 if either is unknown. The times have no year."""
    if earlier is None or later is None:
        return 0
    half_a_year = 183 * 86400
    return (later - earlier + half_a_year) % (2 * half_a_year) - half_a_year


def _copies(matches: dict[Stream, list[RuleMatch]]) -> list[Source]:
    streams: list[Source] = []
    for stream, own in matches.items():
        streams.append(past := copy.copy(stream))
        past.matches, past.last_line, past.line_before = own, b"", b""
        for match in own:
            match.stream = past
    return streams
