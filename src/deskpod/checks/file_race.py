"""`file-race`: one host uses a path that another changes, and nothing orders the two.

`analysis.file_order` finds such pairs from the order of events, so a run in which the timing was lucky shows them
too. That is a warning. It is an error where a host has failed by it.
"""

import ast
import os
import re
from collections.abc import Iterable

from deskpod.analysis import Check, Failure, Finding, History, Kind, causes, places
from deskpod.analysis.file_order import Race, Use
from deskpod.analysis.rank_flow import callee, variables_in
from deskpod.record.events import Raised
from deskpod.support import hostsets

KIND = Kind("file-race", "warning")

_VERBS = {
    "write": ("writes", "write"),
    "publish": ("writes", "write"),
    "make": ("makes", "make"),
    "remove": ("removes", "remove"),
    "read": ("reads", "read"),
    "look": ("looks for", "look for"),
    "list": ("lists", "list"),
    "glob": ("lists", "list"),
}
_BARRIER = 'multihost_utils.sync_global_devices("files")'
_NEVER_OF_CONTENT = re.compile(r"(Name|UnboundLocal|Import|ModuleNotFound|Syntax|NotImplemented)Error")
_LINES_FROM_OPEN = 3  # a half-written file fails where it is parsed


def _failed_by(run: History, race: Race, error: Raised | None) -> bool:
    """Whether an exception names the path, or comes from the lines that have just opened it."""
    use, state = race.use, run.hosts[race.use.host]
    if (
        error is None
        or use.event.how == "look"
        or state.epoch != use.moment[0]
        or run.files.last[use.host].stack is not use.stack
    ):
        return False
    here, there = use.stack.place, state.stack(error.stack).place
    if not (here and there and here.file == there.file and 0 <= there.line - here.line <= _LINES_FROM_OPEN):
        return False
    if f"{os.path.basename(use.event.path)}'" in " ".join([error.message, *error.causes]):
        return True
    # If the host that wrote it fails there too, the content is wrong, and not the timing.
    theirs = run.hosts[race.change.host].failure
    is_shared = isinstance(theirs, Raised) and (theirs.type, theirs.message) == (error.type, error.message)
    return use.event.how in ("read", "list", "glob") and not is_shared and not _NEVER_OF_CONTENT.fullmatch(error.type)


def _fatal(run: History, hosts: Iterable[int]) -> list[Race]:
    failures = {host: failure for host in hosts if isinstance(failure := run.hosts[host].failure, Raised)}
    return [race for race in run.files.races.values() if _failed_by(run, race, failures.get(race.use.host))]


def explain(run: History, failure: Failure) -> Finding | None:
    if not failure.raised or not (races := _fatal(run, failure.hosts)):
        return None
    finding = _finding(run, races)
    finding.severity, finding.evidence = "error", failure.summary
    finding.locations = places.distinct([*finding.locations, *failure.locations[:1]])
    return finding


def _would_be_shared(run: History, race: Race) -> str:
    """The file that both would go on to write, if the folder did not stop one of them."""
    for made in (race.change, race.use):
        if made.filled:
            name = os.path.basename(made.filled.event.path)
            outer, inner = (causes.guard_of(run, each.stack, [made.host]) for each in (made, made.filled))
            if inner == outer and not re.search(r"\d", name):  # a number may be the host's
                return name
    return ""


def _is_overruled(run: History, use: Use) -> bool:
    """Whether what a host has found goes straight into `broadcast_one_to_all`, which takes host 0's."""
    for frame in use.stack.user_frames:
        if not (source := run.source(frame.file)) or not (node := source.node_at(frame)):
            continue
        around = [node, *source.outwards(node)]
        statement = next(each for each in around if isinstance(each, ast.stmt))
        block = getattr(next(source.outwards(statement)), "body", [])
        following = block[block.index(statement) + 1 :] if statement in block else []
        names = variables_in(statement, ast.Store)
        reader = next((each for each in following if names & variables_in(each, ast.Load)), None)
        is_plain = isinstance(reader, ast.Assign | ast.Return)
        calls = (
            [each for each in ast.walk(reader) if names & variables_in(each, ast.Load)] if reader and is_plain else []
        )
        if any(callee(each) == "broadcast_one_to_all" for each in (*around, *calls)):
            return True
    return False


def _advice(run: History, race: Race) -> tuple[str, str]:
    change, use = race.change.event, race.use.event
    if change.source == change.path and use.path.startswith(change.path + os.sep):
        return "The folder may be gone by then.", f"call {_BARRIER} on every host, before the folder is renamed"
    if change.source and use.how not in ("read", "list", "glob"):
        return (
            "The first host to rename it takes it from the others.",
            "save it on one host only, or put jax.process_index() in its name",
        )
    if change.how == use.how == "make" or (change.how, use.how) == ("make", "look"):
        fix = "use os.makedirs(path, exist_ok=True)"
        if name := _would_be_shared(run, race):
            fix = (
                "put jax.process_index() in the folder's path, or make and fill it on one host only. With "
                f"exist_ok=True alone, both would write {name} there"
            )
        return "Both may find it missing, and the second then fails.", fix
    if change.how == "remove" and use.path == change.path and use.how in ("remove", "look"):
        return (
            "Both may find it there, and the second then fails.",
            f"remove it on one host, then call {_BARRIER} on all",
        )
    if change.how == "remove":
        return "It may be gone by then, or be removed afterwards.", f"call {_BARRIER} on every host between the two"
    if change.how == "make":
        return "The folder may not be there yet.", "call os.makedirs(folder, exist_ok=True) on every host"
    if change.how == "write" and race.use.look:
        return (
            "A file exists from the moment that it is opened, before it is whole.",
            f"write it under another name and os.replace() it when whole, or call {_BARRIER} after the write",
        )
    if change.how == "publish":
        return (
            "On a pod it may find the new file, or the old one or none.",
            f"call {_BARRIER} on every host between the two, in the order that you mean",
        )
    return (
        "On a pod it may be missing, old or half written by then.",
        f"call {_BARRIER} on every host, after the file is closed and before it is used",
    )


def _finding(run: History, races: list[Race]) -> Finding:
    change, use = races[0].change, races[0].use
    users = {race.use.host: race.use.stack for race in races}
    changers = sorted({race.change.host for race in races})
    verbs = ("renames", "rename") if change.event.source == change.event.path else _VERBS[change.event.how]
    name, other = (places.short_path(run, each.event.path) for each in (use, change))
    uses, changes = (hostsets.hosts_that(users, *_VERBS[use.event.how]), hostsets.hosts_that(changers, *verbs))
    if len(changers) > 1 and users.keys() & set(changers):
        changes = f"another host {verbs[0]}"
    explanation, fix = _advice(run, races[0])
    return KIND.finding(
        run,
        {change.host: change.stack, **users},
        f"{uses} {name} while {changes} {'it' if other == name else other}, and nothing orders the two",
        places.at(run, use.stack, users, f"{uses} it here")
        + places.at(run, change.stack, changers, f"{changes} it here")
        + (places.at(run, use.look.stack, users, "looked for here") if use.look else [])
        + places.callers(run, use.stack, users, most=1),
        explanation=explanation,
        fix=fix,
        hosts=[*users, *changers],
    )


class FileRaceCheck(Check):
    """Warns once for each line that uses such a path, unless the run's error or `file-conflict` is about that."""

    def warnings(self) -> Iterable[Finding]:
        return [_finding(self.run, races) for races in self._by_line(are_excused=False).values()]

    def unchecked(self) -> Iterable[str]:
        for position, (race, *_) in self._by_line(are_excused=True).items():
            name = places.short_path(self.run, race.use.event.path)
            yield f"a file-race on {name} at {position}: no order between the hosts was seen, but {race.excuse}"

    def _by_line(self, are_excused: bool) -> dict[str, list[Race]]:
        run = self.run
        explained = {places.position(run, race.use.stack) for race in _fatal(run, run.hosts)}
        listers = {(race.use.host, race.use.stack.site) for race in run.files.races.values()}
        by_line: dict[str, list[Race]] = {}
        for race in run.files.races.values():
            use, change = race.use, race.change
            if bool(race.excuse) != are_excused:
                continue
            if use.event.how == "look" and causes.guard_of(run, change.stack, [change.host]):
                continue  # only that host would ever make the change
            if change.event.how == "write" and use.event.how == "read" and use.has_written:
                continue
            if change.event.source and (use.event.source or use.event.how == "write"):
                continue  # all hosts write these files, which is a `file-conflict`
            if use.event.how == "list" and (change.host, use.stack.site) in listers:
                continue  # each host may be after its own files, and reading another's is a race of its own
            if change.host == 0 and use.event.how in ("look", "list", "glob") and _is_overruled(run, use):
                continue
            if (position := places.position(run, use.stack)) not in explained:
                by_line.setdefault(position, []).append(race)
        return by_line
