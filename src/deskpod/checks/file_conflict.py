"""`file-conflict`: several hosts write one file, with no collective or barrier between their writes.

Hosts that take turns do not conflict, so a write counts together with the moment at which it was made.
"""

from collections.abc import Iterable

from deskpod.analysis import Check, Finding, History, Kind, Stack, places
from deskpod.analysis.file_order import Moment
from deskpod.record.events import Event, FileWritten
from deskpod.support import hostsets

KIND = Kind(
    "file-conflict",
    "warning",
    "On a shared disk they overwrite one another: one host's data survives, or a mixture.",
    "write it on one host only, and call multihost_utils.sync_global_devices before others read it. If each host's "
    "is meant to be its own, put jax.process_index() in its name",
)

_FEWEST_FOLDED = 1024


class FileConflictCheck(Check):
    """Collects each path's writers for each moment, and warns once for each line at which there are several."""

    reads = (FileWritten,)

    def start(self, run: History) -> None:
        self._writers: dict[tuple[str, Moment], dict[int, FileWritten]] = {}
        self._by_line: dict[str, tuple[dict[int, Stack], dict[str, None], Moment]] = {}
        self._fold_at = _FEWEST_FOLDED

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, FileWritten)
        self._writers.setdefault((event.path, self.run.hosts[host].moment), {}).setdefault(host, event)
        if len(self._writers) > self._fold_at:
            self._fold(self.run.reached_by_all())

    def _fold(self, reached_by_all: Moment | None) -> None:
        """Keeps only the conflicts, of the moments that every host has left behind."""
        for path, moment in list(self._writers):
            if reached_by_all is None or moment[0] < reached_by_all[0] or moment[1] < reached_by_all[1]:
                writes = self._writers.pop((path, moment))
                if len({write.content or host for host, write in writes.items()}) > 1:
                    writers = {host: self.run.hosts[host].stack(write.stack) for host, write in writes.items()}
                    position = places.position(self.run, writers[min(writers)])
                    self._by_line.setdefault(position, (writers, {}, moment))[1][path] = None
        self._fold_at = 2 * len(self._writers) + _FEWEST_FOLDED

    def warnings(self) -> Iterable[Finding]:
        self._fold(None)
        for writers, paths, moment in self._by_line.values():
            names = [places.short_path(self.run, path) for path in paths]
            groups = hostsets.group_hosts(writers, writers.__getitem__)
            yield KIND.finding(
                self.run,
                writers,
                f"{hostsets.name_hosts(writers)} write the same file, {names[0]}",
                [place for stack, hosts in groups.items() for place in places.at(self.run, stack, hosts)],
                f"and {len(names) - 1} more, such as {names[-1]}" if len(names) > 1 else "",
                fix=_fix(names[0], writers[min(writers)], is_joined=moment[0] > 0),
            )


def _fix(name: str, stack: Stack, is_joined: bool) -> str:
    if ".hydra/" in name:
        return (
            "give each host its own Hydra folder, from its launcher's rank:\nhydra.run.dir=outputs/rank-$SLURM_PROCID"
        )
    if not is_joined:
        return (
            "jax.process_index() cannot be called this early: put the launcher's rank in its name, such as "
            "SLURM_PROCID or TPU_WORKER_ID, or write it after jax.distributed.initialize() on one host"
        )
    if any("/keras/" in frame.file for frame in stack.frames):
        return "keep this call on every host, since it may gather arrays, and put jax.process_index() in the name"
    return KIND.fix
