"""Says what a run has reached: the user's functions that it launched, and those that never ran.

`checker` feeds it. A run that passes vouches only for the first.
"""

from collections import Counter
from collections.abc import Iterator

from deskpod.analysis import History, Stack, places
from deskpod.analysis.check import EventReader
from deskpod.record.events import Event, Launched, NumbersJudged, ProgramDefined, Unreached

_MOST_NAMED = 4


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def _first_few(texts: list[str]) -> list[str]:
    return texts if len(texts) <= _MOST_NAMED + 1 else [*texts[:_MOST_NAMED], f"and {len(texts) - _MOST_NAMED} more"]


def _is_called_by_user(program: ProgramDefined, stack: Stack) -> bool:
    """A step may be defined in a library. The small programs that a library launches for itself are left out."""
    is_pmap = any(frame.file.endswith("/pmap.py") for frame in stack.frames)
    return (is_pmap or bool(program.defined_at)) and (stack.called is None or stack.called.origin == "jax")


class Reach(EventReader):
    reads = (Launched, NumbersJudged, Unreached)

    def start(self, run: History) -> None:
        self._launches: Counter[tuple[int, int]] = Counter()  # by host and program
        self._first: dict[tuple[int, int], tuple[ProgramDefined, Stack]] = {}
        self._replays = 0
        self._unreached: dict[int, list[tuple[str, int, str]]] = {}

    def observe(self, host: int, event: Event) -> None:
        if isinstance(event, Launched):
            key, state = (host, event.program), self.run.hosts[host]
            self._launches[key] += 1
            if key not in self._first and event.program in state.programs:
                self._first[key] = state.programs[event.program], state.stack(event.stack)
        elif isinstance(event, NumbersJudged):
            self._replays += event.replays
        elif isinstance(event, Unreached):
            earlier = self._unreached.get(host, event.functions)  # of the command's other processes
            self._unreached[host] = [function for function in event.functions if function in earlier]

    def checked(self) -> list[str]:
        """The functions that span hosts, the most launched first. A watched job's launches are not all read."""
        counts: dict[str, Counter[int]] = {}
        for (host, number), (program, stack) in self._first.items() if not self.run.manifest.watched else ():
            if self.run.source(program.defined_at.rpartition(":")[0]) or _is_called_by_user(program, stack):
                name = places.program_name(self.run, program, stack)
                counts.setdefault(name, Counter())[host] += self._launches[host, number]
        ranked = sorted(counts.items(), key=lambda entry: -entry[1].total())
        functions = [
            f"{name}: {_counted(min(own.values()), 'launch', 'launches')} on {_counted(len(own), 'host', 'hosts')}"
            for name, own in ranked
        ]
        numbers = [f"the numbers, in {_counted(self._replays, 'replay', 'replays')}"] if self._replays else []
        return functions + numbers

    def unchecked(self) -> Iterator[str]:
        run = self.run
        # A function may run in a child process, which does not tell.
        if self._unreached.keys() != run.everyone or any(host.children or host.failure for host in run.hosts.values()):
            return
        first, *others = self._unreached.values()
        names = [
            f"`{name}` ({places.short_path(run, file)}:{line})"
            for file, line, name in first
            if all((file, line, name) in functions for functions in others)
        ]
        if names and run.manifest.ending == "finished" and not run.manifest.is_restart:  # the first run may have
            yield f"{', '.join(_first_few(names))}, which never ran"
