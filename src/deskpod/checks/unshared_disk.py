"""`unshared-disk`: hosts that must share a folder do not.

They give one Orbax save different folders, or pass a file through /tmp. Or a host waits for a file, or dies for lack of
one, that only another host's directory has. That can happen only under `--separate-dirs`, where `probe.missed_files`
records each such look.
"""

import ast
import functools
from collections.abc import Iterable, Mapping

from deskpod.analysis import Check, Failure, Fault, Finding, History, Kind, causes, places, waits
from deskpod.analysis.rank_flow import callee
from deskpod.findings import Location, Severity
from deskpod.record.events import Event, FileMissed, FileUsed, Raised, SaveBegun
from deskpod.support import hostsets

KIND = Kind("unshared-disk", "error")

_WAIT_SECONDS = 8.0  # the host may be about to make the file itself
_LONGEST_POLL = 12.0
_ASKS = ("exists", "isfile", "isdir", "is_file", "is_dir")
_MAY_END_A_LOOP = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Assign, ast.AugAssign, ast.Yield)

_STUCK_SECONDS = 3.0  # before the stall's own warning, whose advice would mislead
_MOST_OPEN = 256
_LOCAL_FOLDERS = ("/tmp/", "/var/tmp/", "/dev/shm/")


class UnsharedDiskCheck(Check):
    """Finds a host that keeps looking for such a file, and launches nothing meanwhile."""

    reads = (FileMissed,)

    def start(self, run: History) -> None:
        self._polls: dict[tuple[int, str], tuple[float, FileMissed]] = {}  # since when, and the latest look
        self._dismissed: set[str] = set()

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, FileMissed)
        since, last = self._polls.get((host, event.path), (event.time, event))
        goes_on = event.stack == last.stack and event.time - last.time < _LONGEST_POLL
        self._polls[host, event.path] = since if goes_on else event.time, event

    def _does_without(self, host: int, miss: FileMissed) -> bool:
        """Whether it asks for the file in an `if` whose outcome cannot end a loop."""
        frame = self.run.hosts[host].stack(miss.stack).place
        if not frame or not (source := self.run.source(frame.file)) or not (parts := source.evaluated_at(frame.line)):
            return False
        statement = next(source.outwards(parts[0]))
        if not isinstance(statement, ast.If) or not any(callee(each) in _ASKS for each in ast.walk(statement.test)):
            return False
        return not any(isinstance(each, _MAY_END_A_LOOP) for each in ast.walk(statement))

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        for (host, path), (since, last) in self._polls.items():
            # A host that goes on launching between its looks does not wait.
            waited = last.time - max(since, self.run.hosts[host].last_step_time)
            if waited > _WAIT_SECONDS and path not in self._dismissed and not self._does_without(host, last):
                misses = {h: miss for (h, other), (_, miss) in self._polls.items() if other == path}
                explain = functools.partial(_finding, self.run, misses, ("waits for", "wait for"))
                yield Fault(since, explain, functools.partial(self._dismissed.add, path))


def explain(run: History, failure: Failure) -> Finding | None:
    """Explains an exception that names such a file."""
    misses = {
        host: miss
        for host, event in failure.exceptions.items()
        if (miss := run.hosts[host].last_miss) and any(miss.path in text for text in (event.message, *event.causes))
    }
    if not misses:
        return None
    first = failure.exceptions[min(misses)]
    finding = _finding(run, misses, ("fails for lack of", "fail for lack of"))
    finding.evidence += f"\n{first.type}: {first.message.strip().partition(chr(10))[0][:200]}"
    return finding


def _finding(run: History, misses: Mapping[int, FileMissed], verb: tuple[str, str]) -> Finding:
    hosts, miss = sorted(misses), misses[min(misses)]
    state = run.hosts[hosts[0]]
    looking = state.stack(miss.stack)
    # A library's own thread has no line of the user's; the main thread's is the next best.
    main = state.stack(state.failure.stack) if isinstance(state.failure, Raised) else state.seen_at
    stack = looking if looking.is_users else main
    holders = hostsets.unpack(miss.holders)
    is_orbax = any("/orbax/" in frame.file for frame in (*looking.frames, *main.frames))
    made = causes.of_object(run, causes.Moment(hosts[0], stack, miss.time), hosts) if is_orbax else None
    why = (
        "Orbax has host 0 make a checkpoint's folders and gather its parts, and the others expect to see them."
        if is_orbax
        else "The job expects one host to see what another has written."
    )
    return KIND.finding(
        run,
        {host: run.hosts[host].stack(event.stack) for host, event in misses.items()},
        f"the hosts share no disk: {hostsets.hosts_that(hosts, *verb)} a file that only "
        f"{hostsets.hosts_that(holders, 'has', 'have')}",
        [*places.at(run, stack, hosts), *causes.locations(run, made), *places.callers(run, stack, hosts)],
        miss.path,
        f"{why} On a pod, each host's own disk is separate.",
        f"{'save checkpoints' if is_orbax else 'put it'} where all hosts can read and write, such as gs:// or NFS"
        + ("" if is_orbax else ", or let every host write its own"),
    )


class LocalFolderCheck(Check):
    """One machine reads what another has written under /tmp, which on a laptop they share.

    It counts only if the source names that folder. A path that the job was given may stand in for a shared one.
    """

    reads = (FileUsed,)
    needs_launches = False

    def start(self, run: History) -> None:
        self._uses: dict[str, dict[tuple[bool, int], tuple[int, FileUsed]]] = {}  # by path; whether it reads; machine
        self._looks: set[tuple[int, str]] = set()

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, FileUsed)
        is_local = event.path.startswith(_LOCAL_FOLDERS) and not event.path.startswith(self.run.manifest.directory)
        if is_local and event.how in ("look", "list", "glob") and len(self._looks) < _MOST_OPEN:
            self._looks.add((host, event.path if event.how == "look" else ""))
        has_room = event.path in self._uses or len(self._uses) < _MOST_OPEN
        if is_local and has_room and event.how in ("read", "write", "publish"):
            machine = host // self.run.manifest.pod.hosts_per_machine
            self._uses.setdefault(event.path, {}).setdefault((event.how == "read", machine), (host, event))

    def _may_do_without(self, host: int, read: FileUsed) -> bool:
        """It has asked what is there. To make a folder is also to look for it, which does not count."""
        looks = (path for looker, path in self._looks if looker == host)
        is_asking = any(not path or not read.path.startswith(f"{path}/") for path in looks)
        return read.is_careful or is_asking or len(self._looks) == _MOST_OPEN

    def _written_at(self, path: str, hosts: list[int]) -> list[Location]:
        return [
            places.line_of(self.run, file, node.lineno, hosts, "the folder is named here")
            for file, source in self.run.sources().items()
            for node in source.nodes()
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
            if node.value.rstrip("/").startswith(_LOCAL_FOLDERS) and path.startswith(node.value)
        ][:1]

    def warnings(self) -> Iterable[Finding]:
        run = self.run
        for path, uses in sorted(self._uses.items()):
            writes = [use for (is_read, _), use in sorted(uses.items()) if not is_read]
            reads = [use for (_, machine), use in uses.items() if (False, machine) not in uses]
            sure = [(host, event) for host, event in reads if not self._may_do_without(host, event)]
            stacks = {host: run.hosts[host].stack(event.stack) for host, event in sure}
            if writes and stacks and (named := self._written_at(path, sorted(stacks))):
                (writer, write), readers = writes[0], sorted(stacks)
                yield KIND.finding(
                    run,
                    stacks,
                    f"{hostsets.hosts_that(readers, 'reads', 'read')} {path}, which only host {writer} has written",
                    places.at(run, stacks[readers[0]], readers, "it is read here")
                    + places.at(run, run.hosts[writer].stack(write.stack), [writer], "it is written here")
                    + named,
                    explanation="Here the hosts share that folder. On a pod each machine has its own.",
                    fix="put it where all hosts can read and write, such as gs:// or NFS, or let every host write its "
                    "own",
                    severity="warning",
                )
                return


class CheckpointFolderCheck(Check):
    """Matches saves by their folder and not by their order, which threads may change."""

    reads = (SaveBegun,)

    def start(self, run: History) -> None:
        self._open: dict[str, dict[int, SaveBegun]] = {}  # the folders that some host has not yet given
        self._is_dismissed = self._is_fatal = False

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, SaveBegun)
        if event.path in self._open or len(self._open) < _MOST_OPEN:
            self._open.setdefault(event.path, {})[host] = event
            if len(self._open[event.path]) == len(self.run.hosts):
                del self._open[event.path]

    def _differing(self) -> dict[int, SaveBegun]:
        """The first save in which a host gave a folder that the primary host did not."""
        led = [saves for saves in self._open.values() if any(save.is_primary for save in saves.values())]
        differing = dict(led[0]) if led else {}
        for saves in self._open.values():
            if led and not any(save.is_primary for save in saves.values()):
                differing = saves | differing
        return dict(sorted(differing.items())) if len({save.path for save in differing.values()}) > 1 else {}

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        self._is_fatal = False
        if self._is_dismissed or not (saves := self._differing()):
            return
        made = next(save.path for save in saves.values() if save.is_primary)
        # A host with nothing to write comes through, and the job may never miss its folder.
        self._is_fatal = any(
            host in saves and saves[host].path != made and any("/orbax/" in frame.file for frame in status.stack.frames)
            for stall in waits.open_stalls(self.run, now)
            if stall.seconds > _STUCK_SECONDS
            for host, status in stall.awaited.items()
        )
        if self._is_fatal:
            began = max(save.time for save in saves.values())
            dismiss = functools.partial(setattr, self, "_is_dismissed", True)
            yield Fault(began, functools.partial(self._explain, saves, "error"), dismiss)

    def warnings(self) -> Iterable[Finding]:
        if not self._is_fatal and (saves := self._differing()):
            yield self._explain(saves, "warning")

    def _explain(self, saves: dict[int, SaveBegun], severity: Severity) -> Finding:
        run = self.run
        stacks = {host: run.hosts[host].stack(save.stack) for host, save in saves.items()}
        first = stacks[min(stacks)]
        apart = [hosts[0] for hosts in hostsets.group_hosts(saves, lambda host: saves[host].path).values()]
        moments = [causes.Moment(host, stacks[host], saves[host].time) for host in apart]
        cause = causes.of_value(run, moments, first.user_frames[:3], saves[apart[0]].path)
        return KIND.finding(
            run,
            stacks,
            "hosts give one Orbax save different folders",
            [*places.at(run, first, saves), *causes.locations(run, cause), *places.callers(run, first, saves)],
            places.table({host: save.path for host, save in saves.items()}),
            "Orbax has one host make and commit the folder. Any other folder never becomes a checkpoint: "
            "a host with a part to write hangs, or its part is lost." + causes.staged(run, cause),
            "build the folder's name only from values that all hosts share; "
            "send a time or a random name round with broadcast_one_to_all",
            severity=severity,
        )
