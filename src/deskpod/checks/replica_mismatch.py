"""`replica-mismatch`: data that must be equal on all hosts is not, as it enters a program or as it leaves one.

JAX takes a NumPy argument, a captured array or a replicated shard to be the same everywhere, and mostly does not look.
`probe.host_data` records a digest of each as it enters, and this compares them. `--numbers` sees copies that part
inside a program.
"""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Set

from deskpod.analysis import Check, Failure, Fault, Finding, History, Kind, Stack, causes, places, shard_maps
from deskpod.analysis.check import as_caught
from deskpod.analysis.numbers import NumbersCheck
from deskpod.analysis.origins import RANK
from deskpod.analysis.unordered_comparison import UnorderedComparison
from deskpod.checks import host_exception
from deskpod.checks.program_mismatch import eager_fix
from deskpod.findings import MOST_LOCATIONS, Location
from deskpod.findings.page_data import Picture
from deskpod.messages.table import says
from deskpod.record.causes import Cause
from deskpod.record.events import DataEntered, Event, NumbersFound, Shard
from deskpod.support import hostsets

KIND = Kind("replica-mismatch", "error")

Entry = tuple[DataEntered, Shard]

_MOST_UNMATCHED = 20_000
_PUT_DIFFERS = "passed to device_put is not the same"
_REDUCE = (
    "reduce the part that differs, before it is used here: with jax.lax.psum if each shard has a partial sum, as after "
    "a product over a sharded axis, or with pmean for a mean or its gradient. If the shards are meant to hold "
    "different rows, as after psum_scatter, name that axis in the specs. Unless check_vma is off, JAX checks this "
    "for its own operations"
)
_ONE_KEY = (
    "draw what all shards must share from the key that they share, before each one's index is folded in. If the shards "
    "are meant to hold different parts of it, name that axis in its out_specs"
)
_REDUCE_IN_A_RULE = (
    "in the custom_partitioning rule, give jax.lax.psum each result that is summed over a sharded dimension, as a "
    "weight's or a bias's gradient is, before the function for a shard returns it"
)
_WHY = {
    "argument": "JAX takes a NumPy, scalar or single-host argument to be the same on every host, and never checks.",
    "constant": "JAX takes an array that a jitted function captures to be the same on every host, and never checks.",
    "device_put": "device_put to a sharding that spans hosts needs the same whole array on each of them.",
    "constructor": "The sharding says that these hosts hold the same part, and JAX never checks that they do.",
    "result": "Its copies have parted: by a missing pmean where check_vma is off, or by a chip that miscounts.",
}


class ReplicaCheck(Check):
    """Compares a collective's inputs launch by launch, and all other data place by place."""

    reads = (DataEntered,)

    def start(self, run: History) -> None:
        self._comparison: UnorderedComparison[Entry] = UnorderedComparison()
        # Inputs of collective programs are in step, so they are compared launch by launch.
        self._by_launch: dict[tuple[str, int], dict[int, Entry]] = {}
        self._differing: dict[Hashable, dict[int, Entry]] = {}
        self._dismissed: set[Hashable] = set()
        self._last_put: dict[int, Entry] = {}
        self._slots: set[str] = set()

    def observe(self, host: int, event: Event) -> None:
        if not isinstance(event, DataEntered) or event.route == "pmap":  # pmap's inputs are each host's own
            return
        state = self.run.hosts[host]
        if event.route == "argument":
            self._slots.add(event.slot)
        for shard in event.shards:
            holders = self.run.members(shard.holders)
            if event.route == "constructor" and shard.has_differing_copies:
                if (site := state.stack(event.stack).site) not in self._dismissed:
                    self._differing.setdefault(site, {}).setdefault(host, (event, shard))
                continue
            if len(holders) < 2:
                continue
            if event.route == "device_put" and holders is self.run.everyone:
                self._last_put[host] = event, shard
            if event.launch is not None:
                self._compare_now(host, event.slot, event.launch, len(holders), (event, shard))
            else:
                key = (state.stack(event.stack).site, event.slot, shard.part, shard.holders)
                epoch = None if event.background else state.epoch
                self._comparison.add(key, holders, host, epoch, event.type + shard.digest, (event, shard))

    def _compare_now(self, host: int, slot: str, launch: int, holders: int, entry: Entry) -> None:
        if slot in self._dismissed:
            return
        entries = self._by_launch.setdefault((slot, launch), {})
        entries[host] = entry
        if entry[1].digest != next(iter(entries.values()))[1].digest or entry[1].has_differing_copies:
            self._differing.setdefault(slot, entries)
        if len(entries) == holders:
            del self._by_launch[slot, launch]
        elif len(self._by_launch) > _MOST_UNMATCHED:  # some host passes a global array in this place
            del self._by_launch[next(iter(self._by_launch))]

    def faults(self, now: float, final: bool) -> Iterable[Fault]:
        self._comparison.settle(min(host.epoch for host in self.run.hosts.values()))
        if final:
            self._comparison.settle_threads(self.run.manifest.ending == "finished")
        found = dict(self._comparison.disagreements()) | self._differing
        # Hosts that come to one device_put through different calls are not compared, until JAX says that they differ.
        digests = {shard.digest for _, shard in self._last_put.values()}
        if not found and len(digests) > 1 and "put" not in self._dismissed and self.run.died_of(_PUT_DIFFERS):
            found["put"] = self._last_put
        for key, entries in found.items():
            if self._may_be_caught(entries):
                continue
            in_order = sorted(entries.values(), key=lambda entry: entry[0].time)
            began = in_order[0][0].time
            if key in self._differing:  # once it is certain: hosts that are out of order get here too, but later
                began = next((e.time for e, shard in in_order if shard.digest != in_order[0][1].digest), began)
            finding = functools.partial(explain, self.run, entries, self._slots)
            yield Fault(began, finding, functools.partial(self._dismiss, key))

    def warnings(self) -> Iterable[Finding]:
        found = (entries for _, entries in self._comparison.disagreements() if self._may_be_caught(entries))
        return [as_caught(explain(self.run, entries)) for entries in found]

    def unchecked(self) -> Iterable[str]:
        if self._comparison.is_partial:
            yield "some data that must be equal: one host was thousands of values ahead, with no collective between"

    def _may_be_caught(self, entries: Mapping[int, Entry]) -> bool:
        """JAX compares what `device_put` gets on all hosts, if the shapes agree, and raises."""
        event, shard = next(iter(entries.values()))
        is_compared = event.route == "device_put" and self.run.members(shard.holders) is self.run.everyone
        same_type = len({event.type for event, _ in entries.values()}) == 1
        return is_compared and same_type and not self.run.died_of(_PUT_DIFFERS)

    def _dismiss(self, key: Hashable) -> None:
        self._comparison.dismiss(key)
        self._dismissed.add(key)
        self._differing.pop(key, None)


def _fix(event: DataEntered, shard: Shard, stack: Stack, cause: Cause | None, is_one_call: bool) -> str:
    is_by_rank = cause and cause.links and cause.origin == RANK.name
    alike = f"leave the process index out at line {cause.links[-1].line}" if cause and is_by_rank else "seed it alike"
    share = f"{alike} on every host, or share it with multihost_utils.broadcast_one_to_all"
    if event.route == "result":
        return "find the operation with `deskpod run --numbers`. If that finds none, suspect the odd host's chips"
    if not is_one_call:
        return (
            "the hosts come here by different ways, and this call sends nothing between them. If one has the real "
            "value, send it to the others first, with multihost_utils.broadcast_one_to_all"
        )
    if event.type.endswith("[]") or event.route == "constant":
        return share
    if event.route == "constructor" and stack.frames[-2:-1] and stack.frames[-2].origin == "library":
        return (
            "the library takes it to be the same on all hosts, as some do when its rows do not divide by the number "
            "of devices. Give it a number of rows that does, or the same data on every host"
        )
    if event.route == "constructor" and any(map(str.isdigit, shard.part)):
        return (
            "this sharding gives these hosts the same rows, so they must load the same. Choose a host's rows by "
            "sharding.addressable_devices_indices_map(shape), and not by its index; or order the mesh so that the "
            "batch's axis is the one that crosses hosts"
        )
    own = (
        "shard its rows over a mesh axis that crosses the hosts, in place of replicating it"
        if event.route == "constructor"
        else "make one global array of them first, with jax.make_array_from_process_local_data(sharding, rows)"
    )
    return f"if it should be equal, as parameters and keys must, {share}. If it is a host's own rows, {own}"


def _mesh_context(run: History, event: DataEntered, stack: Stack, hosts: list[int], slots: Set[str]) -> list[Location]:
    """The `with` that alone has made a program span hosts, all of whose inputs are a host's own."""
    digest = event.slot.partition("/")[0]
    program = next((each for each in run.hosts[hosts[0]].programs.values() if each.digest == digest), None)
    inputs = sum(operand.type != "static" for operand in program.operands) if program else 0
    if event.route != "argument" or inputs != sum(slot.startswith(f"{digest}/") for slot in slots):
        return []
    for frame in stack.user_frames:
        if (source := run.source(frame.file)) and (line := source.mesh_context_of(frame)):
            return [places.line_of(run, frame.file, line, hosts, "under this mesh, the call spans all hosts")]
    return []


def _explain_own_devices(run: History, entries: Mapping[int, Entry]) -> Finding:
    hosts = sorted(entries)
    event, shard = entries[hosts[0]]
    stack = run.hosts[hosts[0]].stack(event.stack)
    made = causes.locations(run, causes.of_data(run, causes.Moment(hosts[0], stack, event.time), hosts))
    return KIND.finding(
        run,
        dict.fromkeys(hosts, stack),
        f"devices that hold the same part of an array of {event.type} are given different data",
        places.at(run, stack, hosts) + made + places.callers(run, stack, hosts),
        f"part {shard.part}, on two devices of host {hosts[0]}\n{shard.preview}",
        "Devices hold copies along each mesh axis that the sharding does not name, and JAX never checks that those "
        "are equal. The numbers are silently wrong.",
        "cut the data by sharding.addressable_devices_indices_map(shape), and not into one piece for each device. "
        "For a host's rows, jax.make_array_from_process_local_data(sharding, rows) does that",
    )


def explain(run: History, entries: Mapping[int, Entry], slots: Set[str] = frozenset()) -> Finding:
    """`slots` are the inputs of programs that have been given a host's own data."""
    if all(event.route == "constructor" and shard.has_differing_copies for event, shard in entries.values()):
        return _explain_own_devices(run, entries)
    groups = list(hostsets.group_hosts(entries, lambda host: entries[host][1].digest + entries[host][0].type).values())
    hosts = sorted(entries)
    event, shard = entries[hosts[0]]
    state = run.hosts[hosts[0]]
    stack, capture = state.stack(event.stack), state.stack(event.captured_at)
    stacks = {host: run.hosts[host].stack(each.stack) for host, (each, _) in entries.items()}
    moments = [causes.Moment(group[0], stacks[group[0]], entries[group[0]][0].time) for group in groups]
    frames = [*capture.user_frames[:1], *stack.user_frames[:2]]
    cause = causes.of_value(run, moments, frames, f"{event.name} {shard.preview}")
    function = places.function_name(run, event.function, "", stack) if event.function else ""
    if event.route == "result":
        subject = event.name
    elif event.name:
        subject = f"`{event.name}`"
    else:
        subject = "a scalar" if event.type.endswith("[]") else f"an array of {event.type}"
        subject += f" that depends on `{cause.name}`" if cause and cause.name else ""
    role = {
        "argument": f"passed to `{function}`",
        "constant": f"captured by `{function}`",
        "device_put": "given to device_put",
        "constructor": "made into a replicated array",
        "result": f"replicated by `{function}` at launch {event.launch}",
    }[event.route]
    odd = places.minority(groups)
    where = f"on {hostsets.name_hosts(odd)}" if odd else "between hosts" if len(groups) > 1 else "between devices"
    rows = {host: f"{e.type} {s.preview}" for host, (e, s) in entries.items()}
    element = causes.first_element(run, {host: shard.digest for host, (_, shard) in entries.items()})
    if element and element.name.strip("[0, ]"):
        rows = {host: f"{event.type}, with {value} at {element.name}" for host, value in element.rows.items()}
    if len(set(rows.values())) < len(groups):
        rows = {host: f"{row} #{entries[host][1].digest[:6]}" for host, row in rows.items()}
    heading = f"part {shard.part}\n" if any(map(str.isdigit, shard.part)) else ""
    outcome = (
        "it raises, or goes on with mixed data" if event.route == "device_put" else "the numbers are silently wrong"
    )
    entered = places.at(run, stack, hosts, "it enters here" if capture.place else "")
    fix = causes.fix_for(cause) or _fix(event, shard, stack, cause, len({each.site for each in stacks.values()}) == 1)
    context = _mesh_context(run, event, stack, hosts, slots)
    if context:
        outside = f"outside the mesh context of line {context[0].line}"
        fix = f"if this is each host's own work, do it {outside}. Otherwise, {fix}"
    elif event.eager and not causes.fix_for(cause):
        fix = eager_fix(run, stack, fix)
    return KIND.finding(
        run,
        stacks,
        f"{subject}, {role}, differs {where}",
        places.at(run, capture, hosts)
        + entered
        + context
        + causes.locations(run, cause)
        + places.callers(run, stack, hosts),
        heading + places.table(rows),
        f"{_WHY[event.route]} On a pod {outcome}.{causes.staged(run, cause)}",
        fix,
        hosts=odd or hosts,
        picture=Picture(
            variants=[(group, rows[group[0]]) for group in groups],
            copies_of=f"{heading.strip()} of {subject}" if heading else subject,
            time=min(event.time for event, _ in entries.values()),
            call=function if event.route == "argument" else "",
            launch=event.launch or 0,
        ),
    )


def explain_jaxs_comparison(run: History, failure: Failure) -> Finding | None:
    """Explains the exceptions of the two comparisons that JAX makes itself, where there are no digests to show."""
    raised, called = failure.raised, failure.stack.called
    if (
        raised
        and raised.type == "AssertionError"
        and called
        and (called.origin, called.function) == ("jax", "assert_equal")
    ):
        return failure.finding(
            KIND,
            "the values given to multihost_utils.assert_equal differ between hosts",
            evidence=re.sub(r"(?m)(^|  )\. (?=Expected)", r"\1", failure.message),  # JAX's empty message
            explanation=host_exception.advice(run, raised, failure.hosts)[0],
            fix="seed them alike on every host, or share them with multihost_utils.broadcast_one_to_all",
        )
    if raised and run.manifest.dry_hosts and says(raised.message, "device-put-differs"):
        fix = "seed it alike on every host, or share it with broadcast_one_to_all"
        return failure.finding(KIND, "the array given to device_put differs between hosts", fix=fix)
    return None


class PartedCopiesCheck(NumbersCheck, Check):
    kind = KIND

    def explain(self, event: NumbersFound) -> Finding:
        name, how = self.name(event), event.facts.get("pmap")
        if how == "hosts":
            stack = self.run.hosts[0].stack(event.stack)
            moments = [causes.Moment(host, stack, event.time, is_first=True) for host in sorted(self.run.hosts)[:2]]
            cause = causes.of_value(self.run, moments, stack.user_frames[:1], event.leaf)
            return self.finding(
                event,
                f"`{event.leaf}` starts equal on each host's devices, but differs between hosts",
                more=causes.locations(self.run, cause),
                explanation=f"{name} gives all of them the same update, so they never come to agree.",
                fix=causes.fix_for(cause)
                or "make it from one seed on every host, or send it with multihost_utils.broadcast_one_to_all",
            )
        # A replay finds the line in a shard_map. It cannot see into a rule of the job's own for the partitioner.
        rules = [] if how or event.places else shard_maps.partition_rules(self.run)
        fix = _REDUCE_IN_A_RULE if rules else "average the gradient behind it with jax.lax.pmean" if how else _REDUCE
        stacks = [self.run.hosts[0].stack(stack) for stack, _ in event.places[:2]]
        more = rules or shard_maps.specs_around(self.run, stacks, self.run.hosts, "out_specs")[:2]
        if "drawn" in event.facts:
            fix = _ONE_KEY
        if "own" in event.facts:
            fix = (
                f"the gradient is equal on all devices, but what it meets here comes of each one's own "
                f"{event.facts['own']}. Average each statistic of a device's batch with jax.lax.pmean, where it is made"
            )
        finding = self.finding(
            event,
            f"the copies of `{event.leaf}` part at {self.step(event)} of {name}",
            "they began equal, and a gradient updates them" if how else f"{event.facts['devices']} differ",
            explanation="Each device then goes on with a value of its own, and the job sees only the first one's.",
            more=more,
            fix=fix,
        )
        if "mapped" in event.facts and all(each.function != event.facts["function"] for each in stacks[0].frames):
            position, count = int(event.facts["result"]), int(event.facts["results"])
            made = shard_maps.result_of(self.run, event.facts["mapped"], position, count)
            finding.locations = places.distinct([*made, *finding.locations])[:MOST_LOCATIONS]
        return finding
