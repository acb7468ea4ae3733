"""`non-addressable-fetch`: a host reads a global array that it does not hold whole.

JAX raises for that, which is an error. Printing such an array shows only its shape, which is a warning.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from deskpod.analysis import Check, Failure, Finding, History, Kind, Stack, causes, places
from deskpod.record.events import ArrayFacts, ArrayPrinted, Event
from deskpod.support import hostsets

KIND = Kind(
    "non-addressable-fetch",
    "error",
    "A host can read only the shards on its own devices. One process holds them all, so it works there.",
)


def explain(run: History, failure: Failure) -> Finding | None:
    array = failure.raised.array if failure.raised else None
    if not (failure.raised and array):
        return None
    finding, host = _finding(run, failure.stacks, array, is_printed=False), failure.hosts[0]
    made, read = run.hosts[host].stack(array.made_at).place, failure.stack.place
    is_made_there = not array.name and (made is None or read is None or made[:2] == read[:2])
    moment = causes.Moment(host, failure.stack, failure.raised.time)
    if is_made_there and (cause := causes.of_free_result(run, moment, failure.hosts)):
        finding.locations[1:1] = causes.locations(run, cause)
        finding.fix = f"{cause.fix}. Or {finding.fix}"
    return finding


def _finding(run: History, stacks: Mapping[int, Stack], array: ArrayFacts, is_printed: bool) -> Finding:
    hosts, named = list(stacks), array
    stack = stacks[hosts[0]]
    if not array.name and stack.place and (source := run.source(stack.place.file)):
        named = dataclasses.replace(array, name=source.operand_at(stack.place))
    summary = (
        f"{hostsets.hosts_that(hosts, 'reads', 'read')} {places.array_name(named)}, but "
        f"{'holds' if len(hosts) == 1 else 'each holds'} {'only part' if array.held_here else 'no part'} of it"
    )
    printing = f"printing {places.array_name(array)} shows only its shape, because it spans hosts"
    source = run.source(stack.place.file) if stack.place else None
    tree = source.operand_at(stack.place) if source and stack.place else ""
    gathered = tree if tree and named.name.startswith((f"{tree}.", f"{tree}[")) else named.name or "x"  # all its leaves
    others = f". Do the same for {', '.join(array.others[:3])}, if it is read there too" if array.others else ""
    return KIND.finding(
        run,
        stacks,
        printing if is_printed else summary,
        places.at(run, stack, hosts) + places.array_made(run, hosts, array)[:1] + places.callers(run, stack, hosts),
        places.array_layout(array),
        fix=f"gather it on every host with multihost_utils.process_allgather({gathered}, tiled=True), "
        f"or read this host's part from {named.name or 'x'}.addressable_shards{others}",
        severity="warning" if is_printed else "error",
        picture=places.array_picture(array),
    )


class PrintCheck(Check):
    """Warns once for each line that prints a global array."""

    reads = (ArrayPrinted,)

    def start(self, run: History) -> None:
        self._printed: dict[str, tuple[ArrayFacts, Stack, list[int]]] = {}

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, ArrayPrinted)
        stack = self.run.hosts[host].stack(event.stack)
        hosts = self._printed.setdefault(places.position(self.run, stack), (event.array, stack, []))[2]
        if host not in hosts:
            hosts.append(host)

    def warnings(self) -> Iterable[Finding]:
        for array, stack, hosts in self._printed.values():
            yield _finding(self.run, dict.fromkeys(hosts, stack), array, is_printed=True)
