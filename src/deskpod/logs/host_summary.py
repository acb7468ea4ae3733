"""Boils one host's lines down to the rules that they match, and follows it through work, failure and clean-up.

A stream may also hold several hosts that no prefix tells apart. `scanner` feeds it. An error that the job outlived is
no cause, so each match goes on watching the lines after it. What a process prints as it cleans up is no sign of life.
"""

import re
from collections import deque
from collections.abc import Callable

from deskpod.logs import line_shapes, tracebacks
from deskpod.logs.line_shapes import ANNOUNCEMENT, Label
from deskpod.logs.matches import PROSE, STEPS_AFTER_A_KILL, RuleMatch, Source
from deskpod.messages.table import EXCEPTION_ENDING, rule_for, rules

# Lines that matter though no rule has them.
LANDMARKS = [*tracebacks.BEGINNINGS, EXCEPTION_ENDING, ANNOUNCEMENT.pattern]
_PROGRESS_BAR = re.compile(r".*\| *([\d.]+\w?)/[\d.]+\w? \[[^\]]*\]")
_GRPC_DETAILS = re.compile(r"Additional GRPC|:[{A-Z]|RPC: ")
_OF_SOMETHING_ELSE = re.compile(r"\b(?:for|from|to|with|by) $|(?i:lora|low|adapter|matrix).$")  # a peer, or a matrix
_LEVEL = re.compile(r"^[IW]\d{4} |\b(?:INFO|WARNING)\b")
_LINES_AFTER = 80
_LINES_OF_A_MESSAGE = 3
_LINES_OF_A_WITHDRAWAL = 4  # XLA quotes the alarm that it withdraws
_LINES_OF_A_CLEANUP = 300  # after the last that a rule knows
_LONGEST_WATCH = 20_000
_MOST_MATCHES = 24
_LONGEST_KEPT = 4000


def _logged_at(line: str, text: str) -> float | None:
    """When a logger wrote the line. One with a time and no level may be a print, which a buffer has held back."""
    return (line_shapes.seconds(text) or line_shapes.seconds(line)) if _LEVEL.search(text[:60]) else None


class Stream(Source):
    """A source as it is read: the matches that later lines may change, and the traceback that it is in."""

    def __init__(
        self, file: str, name: str, label: Label | None, hear: Callable[[RuleMatch], object] = lambda match: None
    ) -> None:
        """`hear` gets each match before it is kept."""
        super().__init__(file, name, label)
        self._hear = hear
        self._watched: deque[RuleMatch] = deque(maxlen=_MOST_MATCHES)  # those that later lines may still change
        self._tracebacks = tracebacks.TracebackReader()
        self._last_exception: RuleMatch | None = None
        self._bar_count = ""
        self._position_in_work: object = None
        self._in_noise = False  # whose further lines may look like a failure
        self._position = 0
        self._cleanup_ends = -1  # a position
        self._since_withdrawal = _LINES_OF_A_WITHDRAWAL
        self.wants_every_line = False

    def read(self, line: str, position: int, may_matter: bool) -> bool:
        """Reads one line.

        False says that a stream which watches nothing can skip such lines, whatever their numbers.
        """
        self._position, self._since_withdrawal = position, self._since_withdrawal + 1
        while self._watched and (
            (self._watched[0].is_long_past and self._watched[0].lines > _LINES_AFTER)
            or self._watched[0].lines > _LONGEST_WATCH
        ):
            self._watched.popleft()
        matters = self._read(line, may_matter)
        if self._tracebacks.is_abandoned:
            self.finish()
        self.wants_every_line = bool(self._watched) or self._tracebacks.is_busy or self._in_noise
        return matters

    def finish(self) -> None:
        """Gives up on a traceback that has no end."""
        cut = self._tracebacks.abandon()
        # Without a heading, frames may be a dump or a warning's. But a paste may also have lost both of its ends.
        if cut.heading or (len(cut.frames) > 1 and not self.matches and b'File "' in self.last_line + self.line_before):
            last = f'File "{cut.frames[-1].file}", line {cut.frames[-1].line}' if cut.frames else ""
            text = " ".join(cut.heading.split()) or last
            self._see(RuleMatch(rules()["incomplete-log"], self, text, self._position, None, cut))

    def begin_anew(self, position: int) -> list[RuleMatch]:
        """Another run begins at this line. Gives up the matches before it."""
        earlier = [match for match in self.matches if match.position < position]
        self.matches = [match for match in self.matches if match.position >= position]
        self._watched = deque((match for match in self._watched if match.position >= position), _MOST_MATCHES)
        self.has_left = self.finished_before_cleanup = False
        self._cleanup_ends = -1
        return earlier

    def take_back(self, earlier: list[RuleMatch]) -> None:
        """It was no other run after all."""
        later, self.matches = self.matches, earlier
        for match in later:
            self._keep(match, watch=False)

    def _read(self, line: str, may_matter: bool) -> bool:
        stamp = line_shapes.STAMP.match(line)
        text = line[stamp.end() :] if stamp else line
        if "|" in text and (bar := _PROGRESS_BAR.match(text[:_LONGEST_KEPT])):
            self._note_bar(bar[1])
            if not (text := text[bar.end() :]).strip():
                return True
        text = self._tracebacks.without_margin(text[:_LONGEST_KEPT].rstrip())
        is_taken = self._tracebacks.takes(text, self.line_before)
        text = re.sub(r"^E(?: {2,}|$)", "", text)  # pytest's mark
        for match in self._watched:
            match.lines += 1
            if match.own_lines is None and _LEVEL.search(line[:80]) and line_shapes.seconds(line) is not None:
                match.own_lines = len(match.after)
            if len(match.after) < _LINES_AFTER:
                match.after.append(text[:800])
        self._in_noise = self._in_noise and bool(_GRPC_DETAILS.match(text))
        if is_taken or self._in_noise:
            return True
        is_exception = self._tracebacks.is_exception(text)
        rule = (
            rule_for(text.lstrip(), is_exception, self._tracebacks.open.frames) if may_matter or is_exception else None
        )
        if rule is None:
            return self._ordinary(line, text, may_matter)
        self._in_noise = rule.name == "orderly-shutdown"
        traceback = self._tracebacks.close() if is_exception else None
        before = self.line_before[:300].decode(errors="replace")
        self._see(RuleMatch(rule, self, text.strip(), self._position, line_shapes.seconds(line), traceback, before))
        return rule.role not in ("harmless", "hint") or rule.opens or is_exception or self._in_noise

    def _note_bar(self, count: str) -> None:
        """A bar is also drawn again when its job dies."""
        for match in self._watched if self._bar_count not in ("", count) else ():
            match.bars += 1
            match.ordinary += 1
        self._bar_count = count

    def _ordinary(self, line: str, text: str, may_matter: bool) -> bool:
        if self._watched and text.strip() and not tracebacks.is_of_a_dump(text):
            is_prose = bool(PROSE.search(text))
            is_step = not is_prose and bool(line_shapes.PROGRESS.search(text))
            if is_step:
                position = line_shapes.position_in_work(text)
                is_step, self._position_in_work = position != self._position_in_work, position
            is_at_work = is_step or self._position > self._cleanup_ends
            is_the_end = is_at_work and not is_prose and line_shapes.shows_the_end(text)
            time = _logged_at(line, text) if is_step else None
            for match in self._watched:
                match.ordinary += is_step or (is_at_work and not (match.is_death and match.is_followed_by_cleanup))
                match.steps += is_step
                if time is not None:
                    match.step_times = (match.step_times or [time])[0], time
                is_resumed = match.rule.closes and match.steps >= STEPS_AFTER_A_KILL  # so the clean-up is over
                match.has_finished = (
                    match.has_finished or is_the_end or (is_resumed and line_shapes.shows_the_end(text))
                )
        announcement = ANNOUNCEMENT.search(text) if may_matter else None
        if announcement and _OF_SOMETHING_ELSE.search(text[: announcement.start()]):
            return True
        if announcement is None or int(announcement[1]) > int(announcement[2]) or len(announcement[2]) > 5:
            return bool(re.search(r"(?i)exit|signal|process|host|rank|failed", text))  # another number may mean more
        self.announced.add(int(announcement[1]))
        self.total = int(announcement[2])
        return True

    def _link(self, match: RuleMatch) -> None:
        """A chain of exceptions, and the further lines of one's message, live and die together."""
        last = self._last_exception
        if match.traceback:
            if match.traceback.is_chained and last:
                match.raised_from = last.raised_from or last
                last.ends_in = match.raised_from.ends_in = match
            self._last_exception = match
            header = next((each for each in reversed(self._watched) if each.rule.brief), None)
            if header and match.is_logged and header.text[:40] in match.traceback.logged_with:
                header.ends_in = match
        elif last and last in self._watched and last.lines <= _LINES_OF_A_MESSAGE:
            is_in_its_message = match.text[:800] in map(str.strip, last.message[1:])
            if is_in_its_message and match.rule.role == "cause" and not match.rule.fatal:
                match.ends_in = last

    def _clean_up(self, match: RuleMatch) -> None:
        if self._position > self._cleanup_ends:
            self.finished_before_cleanup = line_shapes.shows_the_end(match.line_before)
        self._cleanup_ends = self._position + _LINES_OF_A_CLEANUP
        for earlier in self._watched:
            earlier.is_followed_by_cleanup = True

    def _see(self, match: RuleMatch) -> None:
        role = match.rule.role
        self._link(match)
        self._hear(match)
        match.in_cleanup = self._position <= self._cleanup_ends
        if match.rule.opens:
            self._cleanup_ends, self.finished_before_cleanup = -1, False
        if role == "cleanup" or (role == "ending" and not match.rule.brief):
            self._clean_up(match)
        if role == "withdrawal":
            for earlier in (earlier for earlier in self.matches if earlier.rule.role == "wait"):
                earlier.is_withdrawn = True
            self._since_withdrawal = 0
            return
        if match.rule.name == "slow-compile" and self._since_withdrawal < _LINES_OF_A_WITHDRAWAL:
            return
        self.has_left = self.has_left or role == "farewell"
        if role == "farewell" or (self.has_left and match.rule.kind == "host-lost" and not match.is_exception):
            return
        if match.rule.stack and any(earlier.rule.fatal for earlier in self._watched):
            return
        self._keep(match)

    def _keep(self, match: RuleMatch, watch: bool = True) -> None:
        """A few of each rule's, so that memory stays flat. A death takes the place of a lesser match."""
        role = match.rule.role
        is_noise = role in ("harmless", "cleanup")
        alike = [earlier for earlier in self.matches if earlier.rule is match.rule]
        current = [earlier for earlier in alike if not earlier.survived or is_noise or role == "hint"]
        if same := next((earlier for earlier in current if earlier.words == match.words or is_noise), None):
            same.repeats += match.repeats
            if is_noise or same.is_death or not match.is_death:
                return
            same.ends_in, same.repeats = match, same.repeats - match.repeats  # it was logged, and raised again
        if len(current) >= (_MOST_MATCHES if role == "ending" else 3):
            is_end_of_chain = match.raised_from is not None and current[-1].raised_from is match.raised_from
            if not is_end_of_chain and (not match.is_death or any(earlier.is_death for earlier in current)):
                return
            self.matches.remove(current[-1])
        if len(alike) - len(current) > 2:  # of those that it survived, the first two stay
            self.matches.remove([earlier for earlier in alike if earlier.survived][-1])
        self.matches.append(match)
        if watch and not is_noise and role != "hint":
            self._watched.append(match)
