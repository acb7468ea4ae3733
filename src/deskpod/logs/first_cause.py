"""Chooses the first cause among all that the rules have matched, and the hosts at fault.

When one host fails, the others soon say that they have lost contact, and often they say so first. So a host's own
failure comes before any such echo, whatever the order of the lines. The hosts at fault are those that a message names,
or that are silent where all others complain.

A run fails at its first death. An error before that is the cause only if something ties the two together, and nothing
in the clean-up after it is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from deskpod.logs import line_shapes
from deskpod.logs.blame import failed_alike, named_by_cause, named_by_launcher, pointed_at, silent, speakers
from deskpod.logs.job_logs import Logs
from deskpod.logs.matches import OPTIONAL_IMPORT, STEPS_AFTER_A_KILL, RuleMatch
from deskpod.messages.table import rules

# What a job may die of once JAX has gone on without its accelerator.
_KINDS_OF_SYMPTOM = (
    *("no-accelerator", "mesh", "sharding", "checkpoint-topology", "incomplete-log", "host-crash"),
    *("host-out-of-memory", "gpu-library", "gpu-driver", "nccl", "init-timeout"),
)
_LINES_OF_AN_AFTERMATH = 60
_LINES_OF_GOING_ON = 15  # between two errors that were both caught
_SETS_UP = re.compile(r"bin/(?:conda|mamba|pip[\d.]*)$")
_TRIED_ON_PURPOSE = re.compile(r"(?:FileNotFound|ModuleNotFound|Import|Key|Attribute)Error|StopIteration")
_WORDS_OF_SYMPTOM = re.compile(
    r"(?i)^Assertion|^ZeroDivision|XlaRuntime|JaxRuntime|shape|device|mesh|divis|\b[gt]pu|cuda"
)


@dataclass
class Cause:
    """The match that explains the failure, the hosts at fault, and the matches that support it."""

    match: RuleMatch
    hosts: list[int]
    is_inferred: bool = False  # from what other hosts say
    support: list[RuleMatch] = field(default_factory=list)
    unrelated: list[RuleMatch] = field(default_factory=list)  # errors that the job had got past


class _CauseSearch:
    def __init__(self, logs: Logs) -> None:
        self.logs = logs
        self.all = logs.matches
        self.standing = [match for match in self.all if not match.survived and not self._was_requeued(match)]
        if limit := next((match for match in self.standing if match.rule.name == "time-limit"), None):
            self.standing = [match for match in self.standing if not _is_effect_of_limit(match, limit)]
        self.deaths = [match for match in self.standing if match.is_death and not match.ends_in]
        self.standing = [match for match in self.standing if not self._is_of_the_cleanup(match)]
        self.echoes = self.with_role("echo")
        self._echoing = {host for echo in self.echoes for host in speakers(echo)}
        self._drop_launchers_signals()
        self._first_echo = {echo.stream: echo.position for echo in reversed(self.echoes)}
        self.suspects, self.pointer = self._suspects()

    def with_role(self, role: str) -> list[RuleMatch]:
        return [match for match in self.standing if match.rule.role == role]

    def _was_requeued(self, match: RuleMatch) -> bool:
        """Slurm says so in its own stream, and only standard output or a task's stream may show the next start."""
        if match.rule.name != "requeued":
            return False
        for stream in self.logs.streams:
            if stream.file == match.stream.file:
                goes_on = stream.last_position > match.position + STEPS_AFTER_A_KILL and stream is not match.stream
            else:
                goes_on = stream.file in self.logs.started_again
            if goes_on and stream.has_finished:
                return True
        return False

    def _is_of_the_cleanup(self, match: RuleMatch) -> bool:
        """A library may also clean up while an exception is on its way, and print that afterwards."""
        if not match.in_cleanup or match.rule.late or (match.rule.role == "ending" and not match.rule.brief):
            return False
        earlier = [death for death in self.deaths if death.position < match.position and death.is_followed_by_cleanup]
        earlier = [death for death in earlier if death.stream is match.stream]
        if any(death.rule.role == "cause" and not death.rule.weak for death in earlier):
            return match.ends_in not in earlier
        return not match.is_death and not match.rule.closes and match.rule.role == "cause" and bool(match.frames)

    def _has_failed(self) -> bool:
        """Whether more than a caught error says so."""
        endings = (ending for ending in self.with_role("ending") if not ending.rule.brief)
        return bool(self.deaths or self.echoes or any(endings))

    def _is_left_behind(self, match: RuleMatch) -> bool:
        """Whether the job got past an error that was caught, though no step follows it in its own stream."""
        others = [stream for stream in self.logs.streams if stream.file != match.stream.file]
        others = [stream for stream in others if stream.host == match.stream.host]
        has_finished = any(stream.has_finished and stream.file in self.logs.at_work for stream in others)
        if match.rule.brief:
            return bool(match.ends_in) or (has_finished and not match.rule.is_status)
        is_caught = match.is_logged and not match.is_death
        return match.is_remark or (is_caught and (has_finished or match.ordinary > _LINES_OF_AN_AFTERMATH))

    def _drop_launchers_signals(self) -> None:
        """Once a host has died, its launcher sends SIGTERM to the others, and JAX takes that for a preemption."""
        signals = [match for match in self.standing if match.rule.name == "preempted" and "SIGTERM" in match.text]
        signalled = {host for match in signals for host in speakers(match)}
        dead = {host for match in self.standing for host in named_by_launcher(match)}
        if signalled and dead - signalled - self._echoing:
            self.standing = [match for match in self.standing if match not in signals]
            self._echoing |= signalled

    def _suspects(self) -> tuple[list[int], RuleMatch | None]:
        """Where the follow-on errors point, and the one that says most."""
        order = list(rules().values())
        echoes = sorted(self.echoes, key=lambda echo: order.index(echo.rule))
        if pointing := [echo for echo in echoes if pointed_at(echo)]:
            echo = _likeliest(pointing, lambda echo: echo.rule.blames == "first")
            return sorted(set(pointed_at(echo))), echo
        if not echoes:
            return [], None
        if echoes[0].rule.blames == "coordinator" and 0 not in self._echoing:
            return [0], echoes[0]
        return silent(self.logs, echoes), echoes[0]

    def own_failure(self) -> Cause | None:
        candidates = self.with_role("cause")
        failed = {host for ending in self.with_role("ending") for host in named_by_launcher(ending)}
        failed -= self._echoing
        candidates += [s for s in self.all if s.stream.host in failed and _seems_outlived(s)]
        if self.echoes or self.with_role("ending"):  # where hosts share a stream, others' progress follows a failure
            candidates += [s for s in self.all if _seems_outlived(s) and _is_shared(s)]
        candidates = [s for s in candidates if s.rule.late or not self._follows_an_echo(s)]
        unrelated = [s for s in candidates if _is_beside_the_point(s, candidates)]
        candidates = [s for s in candidates if s not in unrelated]
        if not self._has_failed() and all(map(self._is_left_behind, candidates)):
            return None
        if candidates and all(s.rule.name == "relayed" for s in candidates):
            return None if self.echoes else self._behind(candidates[0])
        firsts: dict[object, RuleMatch] = {}
        for match in sorted(candidates, key=lambda match: (match.survived, match.is_prose)):
            key = (match.stream, *named_by_launcher(match))
            first = firsts.setdefault(key, match)
            if _says_more(match, first):
                firsts[key] = match

        def doubt(match: RuleMatch) -> tuple[bool, ...]:
            is_suspect = bool(set(speakers(match)) & set(self.suspects))
            is_hearsay = match.stream.host is None and bool(named_by_launcher(match))
            return (
                match.survived,
                match.is_prose,
                match.rule.weak,
                not match.rule.late,
                not is_suspect,
                is_hearsay and match.rule.kind == "host-crash",
            )

        if not firsts:
            return None
        first = _likeliest(list(firsts.values()), doubt)
        is_secondary = first.rule.weak and self.pointer and pointed_at(self.pointer)
        if is_secondary and (said_by := speakers(first)) and not set(said_by) & set(self.suspects):
            return None  # such as the scheduler's kill of the others
        alike = [s for s in candidates if s.rule.kind == first.rule.kind and _is_same_failure(first, s)]
        death = [s for s in candidates if s.is_death and s.position > first.position and _are_of_one_host(first, s)]
        support = alike if first.is_death else alike + death[:1]
        return Cause(first, self._hosts_of(first, alike), support=support, unrelated=unrelated)

    def _behind(self, relay: RuleMatch) -> Cause:
        """Another process has failed with no exception. The last error that it printed says more than its parent."""
        last_words = [
            match
            for match in self.all
            if match.rule.brief and 0 < relay.position - match.position <= 3 * _LINES_OF_AN_AFTERMATH
        ]
        first = last_words[-1] if last_words else relay
        return Cause(first, self._hosts_of(relay, [relay]), support=[relay])

    def _follows_an_echo(self, match: RuleMatch) -> bool:
        """What a host does once it has lost the others is no cause."""
        said_by = speakers(match)
        if self._first_echo.get(match.stream, match.position) < match.position:
            return bool(said_by) or match.rule.kind == "host-crash"
        is_launchers = match.stream.host is None and match.stream not in self._first_echo
        return match.rule.weak and is_launchers and bool(self._echoing.intersection(said_by))

    def _hosts_of(self, first: RuleMatch, alike: list[RuleMatch]) -> list[int]:
        if first.rule.late and first.rule.blameless:
            return []
        if first.rule.late:
            return [host for match in alike for host in named_by_cause(match, self.logs)] or self.suspects
        if first.rule.blameless:
            return silent(self.logs, alike)
        if hosts := [host for match in alike for host in speakers(match)]:
            return hosts
        if first.rule.name == "port-taken" and "server" in first.text:
            return [0]
        if self.suspects and first.repeats <= len(self.suspects):
            return self.suspects
        return failed_alike(first, self.with_role("ending"))

    def hinted(self, cause: Cause) -> Cause:
        """A warning, or an error that the job outlived, which in this company is the cause."""
        outlived = [match for match in self.all if match.rule.startup and match.position < cause.match.position]
        name = cause.match.rule.name
        if name == "incomplete-log" and any(frame.function == "_init_backend" for frame in cause.match.frames):
            name = "no-backend"
        for hint in outlived * _may_be_symptom(cause.match) + [s for s in self.all if s.rule.role == "hint"]:
            is_near = hint.stream.host in (None, *cause.hosts) or (
                not cause.hosts and hint.stream is cause.match.stream
            )
            is_near = is_near or (hint.rule.name == "proxy" and hint.stream.host == cause.match.stream.host)
            if (hint.rule.startup or name in hint.rule.explains) and is_near:
                hinting = {host for other in self.all if other.rule is hint.rule for host in speakers(other)}
                hosts = sorted(hinting) if cause.is_inferred else cause.hosts
                return Cause(hint, hosts, support=[cause.match, *cause.support])
        return cause

    def inferred(self) -> Cause | None:
        waits = self.with_role("wait")
        endings = [ending for ending in self.with_role("ending") if not self._is_left_behind(ending)]
        if last_words := [ending for ending in endings if ending.rule.brief and ending.stream.host in self.suspects]:
            return Cause(last_words[0], self.suspects)
        if self.pointer and (self.suspects or not waits):
            alike = [echo for echo in self.echoes if echo.rule is self.pointer.rule]
            return Cause(self.pointer, self.suspects, True, [*alike, *waits, *self.echoes])
        if waits and (endings or not all(wait.rule.warns for wait in waits)):
            return Cause(waits[0], silent(self.logs, [s for s in waits if s.rule is waits[0].rule]), True, waits)
        if not endings:
            return None
        if all(ending.rule.warns for ending in endings):
            return None
        if (task := next(filter(named_by_launcher, endings), None)) and "Terminated" not in task.text:
            # srun cancels a step once one of its tasks has failed.
            endings = [s for s in endings if s.rule.name != "cancelled" or s.position < task.position]
        ending = _likeliest(endings, lambda ending: (ending.rule.kind == "unknown", not ending.rule.brief))
        alike = [s for s in endings if s.rule is ending.rule and s.text[-12:] == ending.text[-12:]]
        hosts = [host for match in alike for host in speakers(match)] if ending.rule.kind == "unknown" else []
        return Cause(ending, hosts, support=endings)


def _is_effect_of_limit(match: RuleMatch, limit: RuleMatch) -> bool:
    """The scheduler signals every host, and they lose one another."""
    is_later = match.position > limit.position or match.stream.file != limit.stream.file
    return match.rule.name in ("preempted", "killed") or (match.rule.kind == "host-lost" and is_later)


def _may_be_symptom(match: RuleMatch) -> bool:
    if match.rule.kind == "unknown":
        return not match.is_exception or bool(_WORDS_OF_SYMPTOM.search(match.text))
    return not match.rule.startup and (match.rule.vague or match.rule.kind in _KINDS_OF_SYMPTOM)


def _are_of_one_host(first: RuleMatch, second: RuleMatch) -> bool:
    """A host's subprocesses may have streams of their own."""
    hosts = {first.stream.host, second.stream.host}
    return first.stream is second.stream or None in hosts or len(hosts) == 1


def _is_beside_the_point(match: RuleMatch, causes: list[RuleMatch]) -> bool:
    """Whether the job went on after this, and then failed in a way that has nothing to do with it."""
    later = [s for s in causes if s.position > match.position and _are_of_one_host(match, s)]
    if match.traceback and _SETS_UP.search(match.traceback.script or ""):
        # The script went on, and only a package that is missing afterwards can be a result.
        return any(s.is_death and s.rule.name != "missing-package" and not s.rule.weak for s in later)
    if match.is_sure_death or match.rule.late or match.rule.closes:
        return False
    if (match.rule.startup or match.is_remark) and (match.is_logged or not match.is_exception):
        own = [s for s in later if s.stream is match.stream]
        ends = [s for s in own if s.rule.fatal or (s.is_exception and (match.is_remark or not s.is_logged))]
        end = next(iter(ends or [s for s in own if s.frames and not s.is_remark]), None)
        if end is not None:
            return not (end.rule.startup or _may_be_symptom(end))
    death = next((s for s in later if s.is_death), None)
    if death and match.is_logged and OPTIONAL_IMPORT.match(match.text) and death.raised_from is not match:
        return match.text != death.text
    if any(_supersedes(other, match) for other in later if not (other.is_death and other.is_exception)):
        return True
    return death is not None and not _leads_to(match, death)


def _supersedes(later: RuleMatch, first: RuleMatch) -> bool:
    """The job went on with its work after the first, and then met another error."""
    if later.stream is not first.stream or later.survived or later.is_remark or later.is_prose or first.rule.fatal:
        return False
    is_alike = later.rule.kind == first.rule.kind and later.rule.name != "relayed" and not later.is_death
    is_telling = is_alike or ((later.is_exception or later.is_death) and not (later.rule.weak or later.rule.vague))
    is_other = _last_words(later) not in first.text and _last_words(first) not in later.text
    return is_telling and is_other and first.ordinary - later.ordinary >= _LINES_OF_GOING_ON


def _last_words(match: RuleMatch) -> str:
    return match.text.rpartition(": ")[2][:60]


def _leads_to(match: RuleMatch, death: RuleMatch) -> bool:
    rule = death.rule
    if death.raised_from is not None and death.raised_from in (match, match.raised_from):
        return True
    if rule.weak or rule.vague or rule.fatal or rule.kind == match.rule.kind != "unknown":
        return True
    if _last_words(death) in match.text or _last_words(match) in death.text:
        return True
    if line_shapes.NATIVE_LINE.match(match.text):
        return "RuntimeError" in death.text or match.ordinary - death.ordinary <= _LINES_OF_AN_AFTERMATH
    # A thread or a worker has failed, and the main program has missed its work. That may have left any error.
    is_just_before = match.ordinary - death.ordinary * (match.stream is death.stream) <= _LINES_OF_AN_AFTERMATH
    return bool(match.frames) and not match.is_remark and is_just_before and rule.kind == "unknown"


def _seems_outlived(match: RuleMatch) -> bool:
    return match.rule.role == "cause" and match.survived and not (match.is_ignored or match.is_logged)


def _is_shared(match: RuleMatch) -> bool:
    stream = match.stream
    return stream.host is None and (len(stream.announced) > 1 or any(map(named_by_launcher, stream.matches)))


def _says_more(later: RuleMatch, first: RuleMatch) -> bool:
    """Whether the later of one host's two failures in a row is the more telling, as in a chain of exceptions."""
    is_next = later.raised_from is first or later.text[:800] in map(str.strip, first.after[:40])
    scripts = {match.traceback.script for match in (first, later) if match.traceback and match.is_sure_death}
    is_next = is_next and (later.raised_from is first or len(scripts) < 2)
    is_vague = first.rule.kind == "unknown" or first.rule.weak or first.rule.vague
    is_telling = later.rule.kind != "unknown" and not later.rule.weak
    was_caught = first.is_logged or "plugin configuration error" in first.text
    if later.rule.late > first.rule.late:
        return True
    if (
        later.raised_from is not None
        and later.raised_from in (first, first.raised_from)
        and later.traceback
        and later.traceback.is_in_handler
        and _TRIED_ON_PURPOSE.match(first.text)
    ):
        return first.rule.kind in ("unknown", "host-exception")
    if later.rule.name == "no-backend" or later.is_prose:
        return False
    if was_caught and not later.is_logged and (is_telling or later.rule.fatal):
        return True
    if later.rule.vague and (first.rule.vague or later.rule.fatal):
        return False
    return is_next and is_vague and is_telling


def _is_same_failure(first: RuleMatch, other: RuleMatch) -> bool:
    return first.rule.kind != "unknown" or first.text.partition(":")[0][:5] == other.text.partition(":")[0][:5]


def _likeliest(matches: list[RuleMatch], doubt: Callable[[RuleMatch], object]) -> RuleMatch:
    """Chooses the least doubtful. Among equals it takes the first by the clock if all have one, or else as read."""
    is_timed = all(match.time is not None for match in matches)
    return min(matches, key=lambda s: (doubt(s), s.time if is_timed else 0, s.position))


def first_cause(logs: Logs) -> Cause | None:
    search = _CauseSearch(logs)
    cause = search.own_failure() or search.inferred()
    cause = cause and search.hinted(cause)
    named = {host for match in search.all for host in named_by_launcher(match)}
    if cause and logs.hosts | named == {0} and not cause.is_inferred:
        cause.hosts = []  # the log shows no other that did better
    return cause


def in_a_line(logs: Logs) -> str:
    """How an earlier run has ended."""
    cause = first_cause(logs)
    return cause.match.text if cause else "it shows no failure"
