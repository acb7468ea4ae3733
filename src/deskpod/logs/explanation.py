"""Words a log's first cause as a finding, with all else folded under it.

`cli` calls `explain`.
"""

import itertools
import os
import re
import sys
from collections.abc import Sequence

from deskpod.findings import Diagnosis, Finding, Location, Severity
from deskpod.logs import slurm, tracebacks
from deskpod.logs.blame import speakers
from deskpod.logs.first_cause import Cause, first_cause
from deskpod.logs.job_logs import Logs
from deskpod.logs.line_shapes import PROGRESS
from deskpod.logs.matches import RuleMatch, Source
from deskpod.logs.scanner import scan
from deskpod.messages.advice import advise
from deskpod.messages.table import rules
from deskpod.record.frames import origin_by_path
from deskpod.record.printed_stacks import PrintedFrame, frames_in
from deskpod.support import hostsets
from deskpod.support.credentials import without_credentials
from deskpod.support.hostsets import counted

_MOST_EVIDENCE = 16
_MOST_MESSAGES = 5
_MOST_FOLDED = 5
_MOST_WARNINGS = 3
_MOST_UNREAD = 8
_MOST_RUNS = 12
_MAY_BE_PAST = "Either the job got past it, or it was started again, or it died here and its prints came late."
_END_OF_JAXS = re.compile(r"See https://|-{20}$")
_LISTS_CHOICES = re.compile(r"(?:Available|Expected|Valid|Possible|Closest)\b.*:$")
_GOES_ON = re.compile(
    r"\s*(?:# of tasks|The first task|/job:|\d+$|Original error|DEADLINE_EXCEEDED|RPC: |The hosts? that"
    r"|Memory on the node|Potential c|what\(\)|Perhaps you meant|Used \d|Total hbm|Please |Last NCCL)"
)


def explain(paths: Sequence[str], job_id: str | None = None) -> tuple[Diagnosis, bool]:
    """The diagnosis, and whether the logs show that the job came to its end."""
    job = slurm.look_up(job_id) if job_id is not None else None
    logs = _logs_of(job, paths) if job else scan(paths)
    cause = first_cause(logs)
    findings = [_finding(logs, cause, "error")] if cause else []
    if cause:
        _note_doubt(findings[0], logs, cause)
        findings[0].followed = _folded(logs, cause)
    else:
        findings = _warnings(logs)
    if job and cause and job.verdict not in findings[0].evidence:
        findings[0].followed.append(job.verdict)
    for finding in findings:
        _mask_credentials(finding)
    unread = logs.unread[:_MOST_UNREAD]
    if len(logs.unread) > _MOST_UNREAD:
        unread.append(f"{len(logs.unread) - _MOST_UNREAD} more files")
    total = max((stream.total for stream in logs.streams), default=0)
    if logs.hosts and (missing := set(range(total)) - logs.hosts):
        unread.append(f"{hostsets.name_hosts(missing)}, of which no log was given")
    has_ended = job.state == "COMPLETED" if job else any(stream.has_finished for stream in logs.streams)
    if not cause and not has_ended:
        silent = "a hang or a kill that left no line; under Slurm, add --job ID"
        unread.append(f"how it ends ({job.verdict})" if job else silent)
    who = f" from {hostsets.name_hosts(logs.hosts)}" if logs.hosts else ""
    read = f"{counted(logs.lines, 'line')}{who}, in {counted(logs.files, 'file')}"
    earlier = list(map(_shortened, logs.earlier_runs[:_MOST_RUNS]))
    return Diagnosis(f"the last run of {read}" if earlier else read, findings, unread, earlier_runs=earlier), has_ended


def _logs_of(job: slurm.SlurmJob, paths: Sequence[str]) -> Logs:
    """The job's logs, and Slurm's verdict as one more line."""
    readable = [path for path in job.logs if os.path.isfile(path) and os.path.getsize(path)]
    logs = scan(paths or readable) if paths or readable else Logs()
    if not paths and not readable:
        logs.unread.append(f"the job's log, which is missing or empty: {', '.join(job.logs) or 'Slurm names none'}")
    logs.unread += job.remarks
    if name := slurm.RULES.get(job.state):
        logs.streams.append(stream := Source("Slurm", "", None))
        stream.matches.append(RuleMatch(rules()[name], stream, job.verdict, sys.maxsize, None))
    return logs


def _note_doubt(finding: Finding, logs: Logs, cause: Cause) -> None:
    """A traceback that a script's own top has caught and printed looks just like a death. So does an earlier run's."""
    match = cause.match
    if not match.is_death or not (match.steps >= 2 or match.is_below_an_error):
        return
    if match.is_exception and not (match.frames and _whole_stack(match)[0].function == "<module>"):
        return  # the frames of `python -m` show only in an exception that nothing has caught
    others = [other for other in logs.matches if other.rule.role in ("cause", "echo", "ending")]
    others = [other for other in others if other.is_death or not other.survived]
    others = [other for other in others if other.words != match.words and other.raised_from is not match]
    later = [other for other in others if other.stream is match.stream and other.position > match.position]
    went_on = "The log goes on after this"
    if match.has_finished and not others:
        finding.severity = "warning"
        doubt = f"{went_on}, and the job says that it has finished. {_MAY_BE_PAST} The exit status tells which."
    elif match.steps >= 2 and (ends := [other for other in later if other.is_death]):
        doubt = f"{went_on}, and ends with `{_shortened(ends[-1].text)}`. {_MAY_BE_PAST} In the first two cases, "
        doubt += "give deskpod only the later lines."
    else:
        return
    finding.explanation = f"{doubt} {finding.explanation}".strip()


def _mask_credentials(finding: Finding) -> None:
    """People paste this into issues."""
    for name in ("summary", "evidence", "explanation"):
        setattr(finding, name, without_credentials(getattr(finding, name)))
    finding.followed = list(map(without_credentials, finding.followed))
    for location in finding.locations:
        location.source = without_credentials(location.source)


def _finding(logs: Logs, cause: Cause, severity: Severity) -> Finding:
    match, rule = cause.match, cause.match.rule
    hosts = sorted(set(cause.hosts))
    nearby = [
        s
        for s in match.stream.matches
        if s.rule.role == "cause" and not s.is_prose and (_is_part_of(s, match) or _is_part_of(match, s))
    ]
    nearby = [s for s in nearby if s not in cause.unrelated and not (s.in_cleanup and s.position > match.position)]
    # The last words before an error often say more than the error.
    last_words = [s for s in match.stream.matches if s.rule.brief and s.ends_in not in cause.unrelated]
    nearby += [s for s in last_words if _is_part_of(match, s)][-2:]
    related = list(dict.fromkeys([match, *nearby, *cause.support]))
    company = {other.rule.name for other in logs.matches}
    advice = advise(rule, "\n".join(match.message), _whole_stack(match), company=company)
    kind, summary = advice.kind, advice.summary
    native = tracebacks.native_stack([match.text, *match.after] if rule.fatal or rule.stack else ())
    if native.is_compiling and kind in ("host-crash", "unknown", "compiler-failure"):
        kind, advice = "compiler-failure", advise(rules()["compiler-check"], "")
        summary = f"the compiler crashed in the pass {native.in_pass}" if native.in_pass else "the compiler crashed"
    elif kind == "unknown" and (match.is_exception or rule.brief):
        summary += f": {_shortened(' '.join(match.message[:2]) if match.text.endswith(':') else match.text)}"
    evidence = _evidence(related)
    evidence += [f"  in {name[:200]}" for name in native.frames if not any(name in line for line in evidence)]
    remark = _of_the_silent(logs, hosts) if cause.is_inferred else ""
    if rule.startup and match.survived and severity == "error":
        remark = "The job went on after this, and failed later in a way that fits it. Both are quoted."
    if rule.closes and PROGRESS.search(match.line_before):
        remark = f"The last thing that it printed was progress: `{_shortened(match.line_before.strip())}`."
    where = f", on {hostsets.name_hosts(hosts)}" if hosts else ""
    return Finding(
        kind,
        severity,
        hosts,
        f"{hostsets.name_hosts(hosts)}: {summary}" if where else summary,
        _locations([] if cause.is_inferred and hosts else related, hosts),
        "\n".join(evidence),
        " ".join(filter(None, [remark, advice.explanation])),
        advice.fix_and_check,
    )


def _is_part_of(later: RuleMatch, first: RuleMatch) -> bool:
    return later.is_part_of(first) and not first.survived


def _whole_stack(match: RuleMatch) -> list[PrintedFrame]:
    """An exception that was caught shows only the frames below its handler. The last of its chain has those above."""
    outer = match.ends_in.frames if match.ends_in else []
    if not match.frames or not outer or match.reaches_the_top:
        return match.frames or outer
    handler = match.frames[0]
    above = itertools.takewhile(lambda frame: (frame.file, frame.function) != (handler.file, handler.function), outer)
    return [*above, *match.frames]


def _shortened(text: str) -> str:
    text = without_credentials(text)  # which a cut could keep from being known
    return text if len(text) <= 160 else f"{text[:160].rpartition(' ')[0] or text[:160]} ..."


def _evidence(matches: list[RuleMatch]) -> list[str]:
    """Quotes each message once, however many hosts say it."""
    messages: dict[str, list[str]] = {}
    for match in matches:
        first, *rest = match.message
        is_unfinished = first.endswith(":")
        rest = list(filter(str.strip, rest))
        # Only JAX marks where a message ends.
        marked = next((index for index, line in enumerate(rest[:12]) if _END_OF_JAXS.match(line)), 0)
        own = min(marked, 3) if match.is_exception else 0
        if is_unfinished or (match.is_exception and rest and _LISTS_CHOICES.match(rest[0])):
            own = max(own, 2 if is_unfinished else 4)
        more = [line for index, line in enumerate(rest[:12]) if _GOES_ON.match(line) or index < own]
        wording = re.sub(r"\d+", "", first)
        if not any(wording.partition(": ")[2] in other for other in messages if len(wording) > 40 and ": " in wording):
            messages.setdefault(wording, [first, *(line for line in more if line.strip())][:8])
    lines = [line for message in list(messages.values())[:_MOST_MESSAGES] for line in message]
    return list(dict.fromkeys(lines))[:_MOST_EVIDENCE]


def _each_once(frames: list[PrintedFrame]) -> list[PrintedFrame]:
    """Where hosts print into one file at once, a frame comes many times, and may be followed by another's source."""
    sources: dict[tuple[str, int, str], set[str]] = {}
    for frame in frames:
        sources.setdefault((frame.file, frame.line, frame.function), set()).update(filter(None, [frame.source]))
    return [PrintedFrame(*place, seen.pop() if len(seen) == 1 else "") for place, seen in sources.items()]


def _locations(matches: list[RuleMatch], hosts: list[int]) -> list[Location]:
    for match in matches:
        # A crash or a dump prints its stack afterwards, and innermost first.
        is_dump = not match.is_exception and (match.rule.fatal or match.rule.stack)
        frames = frames_in(match.after) if is_dump else _whole_stack(match)[::-1]
        if match.traceback and match.traceback.is_test:  # pytest names the innermost place last
            places = filter(None, (re.fullmatch(r"(\S+\.py):(\d+): \w+", line) for line in match.message))
            frames = [*(PrintedFrame(place[1], int(place[2]), "") for place in list(places)[:1]), *frames]
        frames = [frame for frame in frames if frame.line and not frame.file.endswith(".pyx")]  # a library's, as built
        if own := _each_once([frame for frame in frames if origin_by_path(frame.file) == "user"])[:3]:
            notes = [(frame, "called from here" if index else "") for index, frame in enumerate(own)]
            if match.rule.kind == "unknown" and origin_by_path(frames[0].file) == "library":
                notes.append((frames[0], "raised here, in a library"))
            return [Location(each.file, each.line, hosts, note, each.function, each.source) for each, note in notes]
    return []


def _of_the_silent(logs: Logs, hosts: list[int]) -> str:
    if not hosts:
        return "These logs do not show which host is at fault."
    streams = [stream for stream in logs.streams if stream.host == hosts[0] and stream.last_line]
    if not streams:
        return f"This is what the others say. No line here is known to be host {hosts[0]}'s: look in its own log."
    if any(match.rule.role == "echo" for match in streams[-1].matches):
        return f"Host {hosts[0]} reports no failure of its own, only that it has lost the others."
    last = _shortened(streams[-1].last_line[:4000].decode(errors="replace").strip())
    return f"Host {hosts[0]} reports no failure of its own. Its log, in {streams[-1].file}, ends with `{last}`."


def _folded(logs: Logs, cause: Cause) -> list[str]:
    used = {match.rule for match in [cause.match, *([] if cause.is_inferred else cause.support)]}
    groups: dict[str, set[int]] = {}
    harmless: dict[str, None] = {}
    for match in logs.matches:
        rule = match.rule
        if rule.role in ("harmless", "cleanup"):
            harmless[rule.summary] = None
        elif rule.closes and rule not in used and not cause.match.is_death and not match.survived:
            groups.setdefault(f"was ended: {_shortened(match.text)}", set())
        elif match.in_cleanup and match.position > cause.match.position and match.stream is cause.match.stream:
            continue
        elif rule.role == "hint" and rule not in used:
            groups.setdefault(f"also warned: {_shortened(match.words)}", set()).update(speakers(match))
        elif (match.is_prose and rule.role == "cause") or (
            rule.kind == "incomplete-log" and match.stream is cause.match.stream  # its own traceback, cut by a paste
        ):
            continue
        elif (rule not in used or rule.kind == "unknown") and not match.survived and match not in cause.support:
            what = {"echo": "lost contact", "wait": "waited for the others"}.get(rule.role)
            what = what or ("got SIGTERM" if "SIGTERM caught" in match.text else None)
            is_part_of_it = match.stream is cause.match.stream and _is_part_of(match, cause.match)
            is_part_of_it = is_part_of_it or (match.stream is cause.match.stream and _is_part_of(cause.match, match))
            if rule.role != "ending" and rule.name != "relayed" and not is_part_of_it:
                was_caught = match.is_logged or (match.position < cause.match.position and not match.is_death)
                what = what or f"{'logged, and went on' if was_caught else 'failed too'}: {_shortened(match.text)}"
                groups.setdefault(what, set()).update(speakers(match))
    others = {what: hosts - set(cause.hosts) or hosts for what, hosts in groups.items()}
    folded = [f"{hostsets.name_hosts(hosts) if hosts else 'a host'} {what}" for what, hosts in others.items()]
    return folded[:_MOST_FOLDED] + ([f"not the cause: {'; '.join(harmless)}"] if harmless else [])


def _is_worth_a_warning(match: RuleMatch) -> bool:
    rule = match.rule
    if match.in_cleanup or match.is_ignored:
        return False
    if rule.warns and not match.survived:
        return not (rule.brief and (match.is_remark or match.stream.has_finished))
    # Whoever logs below the level of errors has a way on. And a line may only begin with a word such as Error.
    is_mere_text = rule.kind == "unknown" and not match.frames
    if rule.role == "ending":
        return match.survived and not rule.brief
    return rule.role in ("cause", "echo") and not match.is_remark and not is_mere_text


def _warnings(logs: Logs) -> list[Finding]:
    """Lists what looked like a failure, in the logs of a job that went on."""
    seen: dict[object, list[RuleMatch]] = {}
    for match in logs.matches:
        if _is_worth_a_warning(match):
            is_told = any(
                match.text[:800] in first.after for first, *_ in seen.values() if first.rule is not match.rule
            )
            if not is_told:
                seen.setdefault(match.rule, []).append(match)
    findings = []
    for first, *others in list(seen.values())[:_MOST_WARNINGS]:
        hosts = [host for match in (first, *others) for host in speakers(match)]
        findings.append(_finding(logs, Cause(first, hosts), "warning"))
        if first.survived:
            findings[-1].explanation = f"The job went on after this. {findings[-1].explanation}".strip()
    return findings
