"""Adds to the finding of a restart that has gone wrong what the first run had written, and on how many hosts."""

import os
import re
from dataclasses import replace

from deskpod.analysis import places
from deskpod.findings import MOST_LOCATIONS, Finding, Location, Progress, Report
from deskpod.messages.table import says
from deskpod.support.hostsets import name_hosts

_OF_A_FAILURE = ("host-exception", "unshared-disk", "file-race")
_CUT_SHORT = re.compile(r"raised (JSONDecodeError|EOFError|BadZipFile|UnpicklingError)\b(?!: Extra data)")
_OF_NOTHING = re.compile(r"raised (FileNotFound|Index|Assertion)Error|empty|NoneType|(?i:no (checkpoint|step))")
_DUPLICATES = "duplicate-data"
_ANY_LAYOUT = (
    "save whole arrays and global counts, which any number of hosts can read, as Orbax does for a sharded jax.Array. "
    "Or note the host count in the checkpoint, read every host's part, and divide that anew"
)
_ONLY_WHOLE = (
    "save under a temporary name, rename that once every host has written its part, and resume only from renamed "
    "checkpoints"
)
_MARK_LAST = "wait for that write on every host before the one that marks the checkpoint as whole"


def _family(path: str) -> str:
    return re.sub(r"\d+", "#", path)


def _writers(written: dict[str, Location], paths: list[str]) -> list[int]:
    return sorted({host for path in paths for host in written[path].hosts})


def _is_one_for_each_host(written: dict[str, Location], paths: list[str]) -> bool:
    return all(len(written[path].hosts) == 1 for path in paths) and len(_writers(written, paths)) > 1


def explain(before: Report, after: Report) -> None:
    """Only a failure before the job's step is laid to the checkpoint, unless the pod has changed."""
    first, second, finding = before.progress, after.progress, after.findings[0]
    if not (first and second and finding.kind in _OF_A_FAILURE):
        return
    is_resized = before.run.hosts != after.run.hosts
    repeated = [name for name, count in first.launches.items() if count == max(first.launches.values()) > 1]
    if is_resized or not any(second.launches.get(name, 0) > 1 for name in repeated):
        used = [second.last_used[host] for host in finding.hosts if host in second.last_used]
        _add(finding, first, next(iter(used), ""), before.run.hosts, after.run.hosts)
        if finding.fix == _ONLY_WHOLE:
            _add_index(finding, first, second)
        if not is_resized and _has_found_nothing(finding, first, second):
            _add_folder(finding, first, second)


def _has_found_nothing(finding: Finding, first: Progress, second: Progress) -> bool:
    """Whether the restart has failed for lack of a checkpoint, and not on one that it has read."""
    trained = [path for path, launches in first.saved.items() if any(launches.values())]
    has_read = any(f"{each}/".startswith(f"{path}/") for path in trained for each in second.read)
    has_searched = bool(second.listings) or not trained
    return (
        finding.kind == "host-exception" and bool(_OF_NOTHING.search(finding.summary)) and has_searched and not has_read
    )


def _add_folder(finding: Finding, first: Progress, second: Progress) -> None:
    """A test that the first run's folder has passed, and that has led to the failure."""
    for folder, guard in first.guards.items():
        is_a_folder = any(path.startswith(f"{folder}/") for path in first.written) or (
            folder in first.written and not any(f"/{path}".endswith(f"/{folder}") for path in first.saved)
        )
        start, end = guard.lines
        leads_there = any(each.file == guard.file and start < each.line <= end for each in finding.locations)
        if is_a_folder and leads_there and folder not in second.guards:
            look = replace(guard.look, note=f"this finds {folder}, which the first run has made")
            finding.locations = places.distinct([*finding.locations[:1], look, *finding.locations[1:]])[:MOST_LOCATIONS]
            finding.explanation = f"A folder exists before a checkpoint in it is whole. {finding.explanation}".strip()
            finding.fix = f"let line {look.line} ask for a whole checkpoint, and not for its folder"
            return


def _add_index(finding: Finding, first: Progress, second: Progress) -> None:
    """The file from which the restart has learnt of a checkpoint that is not whole."""
    # Settings that were written before the first launch mark no checkpoint.
    saved = (each for each in second.read if any(first.saved.get(each, {}).values()))
    read = (path for each in saved for path in first.written if each.endswith(f"/{path}") or each == path)
    if (path := next(read, None)) and first.written[path].file and path not in second.last_used.values():
        line = replace(first.written[path], note=f"this writes {os.path.basename(path)}, which the restart goes by")
        finding.locations = places.distinct([*finding.locations[:1], line, *finding.locations[1:]])[:MOST_LOCATIONS]
        finding.fix = (
            f"run line {line.line} only once the checkpoint is whole: when every host has finished its part, and has "
            f"passed a barrier. Or {_ONLY_WHOLE}"
        )


def explain_equal_rows(before: Report, after: Report) -> None:
    """Hosts that feed equal rows only after a restart have all restored one host's state."""
    if not before.progress or any(finding.kind == _DUPLICATES for finding in before.findings):
        return
    alone = [line for line in before.progress.written.values() if line.file and len(line.hosts) == 1]
    for finding in (each for each in after.findings if each.kind == _DUPLICATES and "same rows" in each.summary):
        finding.summary += " after the restart"
        finding.explanation = f"Before it, their rows differed. {finding.explanation}"
        finding.fix = (
            "save and restore each host's own state of what gives those rows, such as its key or its place in the "
            "data: gather all hosts' for the checkpoint, or write a file for each"
        )
        saved = [replace(line, note=f"{name_hosts(line.hosts)} alone saves here") for line in alone[-1:]]
        finding.locations = places.distinct([*finding.locations[:1], *saved, *finding.locations[1:]])[:MOST_LOCATIONS]


def _add(finding: Finding, first: Progress, used: str, hosts: int, now: int) -> None:
    written = first.written
    family = [path for path in written if _family(path) == _family(used)]
    holders = [path for path in written if used.startswith(f"{path}/")]
    if not family and not holders:
        return
    path = used if used in written else family[-1] if family else max(holders, key=len)
    fact, fix = f"The first run wrote {path} on {name_hosts(written[path].hosts)} of {hosts}", ""
    if hosts != now:
        if _is_one_for_each_host(written, family):
            fact = f"The first run wrote one {os.path.basename(_family(path))} for each of its {hosts} hosts"
        elif path not in f"{finding.summary} {finding.evidence}":  # it may only have been listed
            fact = f"The first run had {hosts} hosts"
        fact, fix = f"{fact}, and the restart has {now}", _ANY_LAYOUT
    elif family and used not in written and os.path.dirname(used) in written:
        fact, fix = f"The first run made {os.path.dirname(used)}, and was stopped before it wrote {used}", _ONLY_WHOLE
    elif not family and (beside := [each for each in written if os.path.dirname(each) == os.path.dirname(used)]):
        path = beside[-1]
        fact = f"The first run wrote {path}, but never {os.path.basename(used)} beside it"
        fix = f"see that the job writes a file of that name. If it does, {_MARK_LAST}"
    elif used in written and _CUT_SHORT.search(finding.summary):
        fact, fix = f"{fact}, and may have been stopped in the middle of that", _ONLY_WHOLE
    elif used not in written and family:
        fact = f"{fact}, but never {used}"
    finding.explanation = f"{fact}. {finding.explanation}".strip()
    said = finding.evidence or finding.summary
    has_own_advice = says(said, "state-by-host") or says(said, "restored-without-shardings")
    if fix and finding.kind == "host-exception" and not has_own_advice:
        finding.fix = fix
    if (line := written[path]).file:
        line.note = "the first run saved it here"
        finding.locations = places.distinct([*finding.locations[:1], line, *finding.locations[1:]])[:MOST_LOCATIONS]
