"""Follows what a job carries and feeds from launch to launch: state that is not finite or whose copies part, and rows.

Rows are wrong if they come on several hosts, though no host repeats one of its own. That is what hosts do who each take
their share of an order of their own. A next epoch, a draw with replacement or a data set with copies in it would repeat
rows within a host too.
"""

import itertools
from collections.abc import Callable, Iterator

from deskpod.jaxapi.intercept.tracing import Traced
from deskpod.jaxapi.signatures import function_of
from deskpod.numbers.provenance import Note, Operation
from deskpod.numbers.replays import HELD_BACK, Found, Replay
from deskpod.numbers.spool import Launch, Leaf

Replayer = Callable[[Launch], Replay | None]

_MOST_CHANCE = 1e-3
_LEAST_SHARE = 0.05  # a sampler may pad an epoch with a few rows


def carried(launches: list[Launch]) -> dict[int, int]:
    """For one site, the input that each result becomes in the next launch. What never changes is no state."""
    found: dict[int, int] = {}
    for earlier, later in itertools.pairwise(launches):
        given = {leaf.digest: position for position, leaf in enumerate(earlier.outputs) if leaf}
        for position, (was, leaf) in enumerate(zip(earlier.inputs, later.inputs, strict=False)):
            if was and leaf and leaf.digest != was.digest and leaf.digest in given:
                found.setdefault(given[leaf.digest], position)
    return found


def _spoilt(launches: list[Launch]) -> tuple[Launch, int, int | None] | None:
    """The first launch after which an input that was finite is not: that input, and the result that it comes from.

    One that is finite again later has been thrown away, as gradients are that overflow under a loss scale.
    """
    state = carried(launches)
    last_finite = {n: each.number for each in launches for n, leaf in enumerate(each.inputs) if leaf and leaf.is_finite}
    for launch, following in itertools.zip_longest(launches, launches[1:]):
        bad = [position for position, leaf in enumerate(launch.outputs) if leaf and not leaf.is_finite]
        for position in range(len(launch.inputs) if bad else 0):
            result = next((n for n in bad if state.get(n) == position), None)
            # The job may update its state outside jit, from these results.
            later = following.inputs[position] if following and position < len(following.inputs) else None
            last = launches[-1].inputs[position] if position < len(launches[-1].inputs) else None
            is_spoilt_outside = later and last and not later.is_finite and not last.is_finite
            if last_finite.get(position) == launch.number and (result is not None or is_spoilt_outside):
                return launch, position, bad[0] if result is None else result
    return None


def first_nan(
    everything: list[Launch], sites: list[list[Launch]], traces: list[Traced], replay: Replayer
) -> Iterator[Found]:
    order = {id(launch): number for number, launch in enumerate(everything)}
    for launch, position, result in sorted(filter(None, map(_spoilt, sites)), key=lambda found: order[id(found[0])]):
        found = Found("first-nan", launch, traces[launch.trace].input_names[position])
        while result is not None and (again := replay(launch)):
            origin = None if again.is_a_logarithm_of_zero(result) else again.notes[result].non_finite
            result = None
            if isinstance(origin, Operation):
                found.operations, found.facts = [(origin, "")], {"operation": origin.name, "shard": origin.shard}
            elif origin is None:
                break
            elif (leaf := launch.inputs[origin]) and (maker := _maker(everything[: order[id(launch)]], leaf)):
                launch, result = maker
            elif leaf:
                holders = [piece.device for piece in leaf.pieces if not piece.is_finite] if leaf.is_sharded else []
                found.facts = {"input": again.traced.input_names[origin], "shard": "".join(holders[:1])}
        # An infinity that no operation has made is one that the job wrote, as a search does for a dead end.
        if found.facts or not launch.has_arrays or not replay(launch):
            found.launch = launch
            yield found
            return
    for launches in sites:
        if found_late := _spoilt_unseen(launches, traces):
            yield found_late
            return


def _spoilt_unseen(launches: list[Launch], traces: list[Traced]) -> Found | None:
    """State that has stopped being finite in a launch that was not read, and has stayed so."""
    for result, position in carried(launches).items():
        leaves = [(each, leaf) for each in launches if (leaf := next(iter(each.outputs[result:]), None))]
        bad = list(itertools.takewhile(lambda pair: not pair[1].is_finite, reversed(leaves)))
        if 0 < len(bad) < len(leaves):
            last_good, first_bad = leaves[-len(bad) - 1][0], bad[-1][0]
            if first_bad.number > last_good.number + 1:
                name = traces[first_bad.trace].input_names[position]
                return Found("first-nan", first_bad, name, facts={"finite_at": str(last_good.number + 1)})
    return None


def _maker(earlier: list[Launch], leaf: Leaf) -> tuple[Launch, int] | None:
    made = (
        (launch, n) for launch in earlier for n, own in enumerate(launch.outputs) if own and own.digest == leaf.digest
    )
    return next(made, None)


def _mapped_result(shard_map: Operation, note: Note) -> dict[str, str]:
    """Where its function is defined, and which result this is. Before JAX 0.12.2, a custom gradient has no lines."""
    body = shard_map.equation.params["jaxpr"]
    made = note.made_by.equation.outvars if note.made_by else ()
    positions = [n for n, atom in enumerate(body.outvars) if any(atom is each for each in made)]
    defined_at = function_of("", body.debug_info)[1]
    if not positions or not defined_at:
        return {}
    function = body.debug_info.func_name
    return {"mapped": defined_at, "function": function, "result": str(positions[0]), "results": str(len(body.outvars))}


def parted_copies(launches: list[Launch], traced: Traced, replay: Replayer) -> Iterator[Found]:
    """Copies of a result that differ, from inputs whose copies agree."""
    for launch in launches:
        if any(leaf and leaf.differing_copies() for leaf in launch.inputs):
            return
        for position, leaf in enumerate(launch.outputs):
            if leaf and (pair := leaf.differing_copies()):
                state = carried(launches).get(position)
                name = traced.result_names[position] if state is None else traced.input_names[state]
                found = Found(
                    "replica-mismatch", launch, name, facts={"devices": f"{pair[0].device} and {pair[1].device}"}
                )
                if (again := replay(launch)) and (false := again.provenance.false_copies):
                    shard_map, note = next((each for each in false if each[1] is again.notes[position]), false[0])
                    parting = note.parted or note.made_by
                    found.operations = [(parting, "the copies part here")] if parting else []
                    if note.own_key and not (note.is_gradient or note.is_reduced or note.split):
                        found.facts["drawn"] = "from each shard's own key"
                        found.operations.insert(0, (note.own_key, "each shard gets a key of its own here"))
                    found.facts |= _mapped_result(shard_map, note)
                    found.operations.append((shard_map, "out_specs says that they are equal"))
                yield found
                return


def _rows(leaf: Leaf | None, hosts: bool = False) -> set[object]:
    """What the devices of a `pmap` hold. With `hosts`, equal rows on different hosts count apart."""
    return (
        {(piece.digest, host if hosts else 0) for piece, host in zip(leaf.pieces, leaf.hosts, strict=True)}
        if leaf
        else set()
    )


def _is_averaged(leaf: Leaf | None, everything: list[Launch]) -> bool:
    """Whether some launch takes these copies, and gives equal ones of their shape."""
    takers = (each for each in everything if leaf and any(own and own.digest == leaf.digest for own in each.inputs))
    results = (result for each in takers for result in each.outputs if result)
    return any(leaf and result.shape == leaf.shape and len(_rows(result)) == 1 for result in results)


def _is_beside_the_model(launch: Launch, result: int, state: dict[int, int], again: Replay) -> bool:
    """As a residual of compression: no gradient comes of it, and weights of its shape stay equal."""
    own, others = launch.outputs[result], (launch.outputs[n] for n in state if again.notes[n].is_update)
    has_equal_weights = any(own and each and each.shape == own.shape and len(_rows(each)) == 1 for each in others)
    return has_equal_weights and not again.provenance.behind_gradients >> state[result] & 1


def parted_pmap_state(
    launches: list[Launch], everything: list[Launch], traced: Traced, replay: Replayer
) -> Iterator[Found]:
    """State that a gradient updates is the model, and ought to be one. A device's running statistics are its own."""
    first = launches[0]
    for result, position in carried(launches).items():
        start, hosts = first.inputs[position], len(first.site[3])
        is_equal_by_host = start is not None and len(_rows(start, hosts=True)) == hosts
        apart = list(itertools.dropwhile(lambda launch, n=result: len(_rows(launch.outputs[n])) == 1, launches))  # type: ignore[misc]
        # Copies that come together again are averaged now and then.
        rejoins = any(
            len(_rows(leaf)) == 1 for each in apart[1:] for leaf in (each.inputs[position], each.outputs[result])
        )
        rejoins = rejoins or _is_averaged(launches[-1].outputs[result], everything)
        if not apart or rejoins or not (len(_rows(start)) == 1 or is_equal_by_host):
            continue
        if (again := replay(apart[0]) or replay(first)) and (note := again.notes[result]).is_gradient:
            began_apart = len(_rows(start)) > 1
            if began_apart and not note.collectives:  # each host may train a model of its own
                continue
            if not began_apart and not note.is_update:  # as an environment, which the one policy steers
                continue
            if _is_beside_the_model(launches[-1], result, carried(launches), again):
                continue
            what = ""
            if began_apart and start and len(start.pieces) == hosts:
                what = "should be equal on all hosts: it differs, and with one device each it may be a host's own share"
            elif not began_apart and again.is_parted_by_keys_alone(result):
                what = "should be equal on all devices: it differs, but only by their keys, as a sampler's chains do"
            elif not began_apart and again.is_parted_by_settings_alone(result):
                what = "should be equal on all devices: it differs, but only by a number of each one's, as in a sweep"
            if what:
                yield Found(HELD_BACK, first, traced.input_names[position], facts={"what": what})
                return
            places = [(note.parted, "the copies part here")] if note.parted and not began_apart else []
            facts = {"pmap": "hosts" if began_apart else "devices"}
            if (behind := again.provenance.beside_equal_updates.get(id(note.parted))) is not None:
                inputs = enumerate(again.launch.inputs)
                own = [traced.input_names[n] for n, leaf in inputs if behind >> n & 1 and len(_rows(leaf)) > 1]
                facts["own"] = ", ".join(f"`{name}`" for name in own[:3]) or "a value"
            yield Found("replica-mismatch", apart[0], traced.input_names[position], places, facts)
            return


def _by_host(leaf: Leaf) -> dict[int, list[str]]:
    """Hosts that hold the same part on purpose count as the first of them."""
    firsts = {
        piece.bounds[0]: (host, piece)
        for piece, host in reversed(list(zip(leaf.pieces, leaf.hosts, strict=True)))
        if piece.rows and not any(start for start, _ in piece.bounds[1:])
    }
    rows: dict[int, list[str]] = {}
    for host, piece in firsts.values():
        rows.setdefault(host, []).extend(piece.rows)
    return rows


def repeated_rows(launches: list[Launch], traced: Traced) -> Iterator[Found]:
    state = set(carried(launches).values())
    for position in (n for n in range(len(launches[0].inputs)) if n not in state):
        seen: dict[int, set[str]] = {}
        distinct, steps = set[str](), 0
        for number, launch in enumerate(launches):
            leaf = launch.inputs[position] if position < len(launch.inputs) and launch.number == number else None
            rows = _by_host(leaf) if leaf else {}
            repeats_own = any(
                len({*own, *seen.get(host, ())}) < len(own) + len(seen.get(host, ())) for host, own in rows.items()
            )
            if len(rows) < 2 or repeats_own or all(distinct.issuperset(own) for own in rows.values()):
                break
            for host, own in rows.items():
                seen.setdefault(host, set()).update(own)
                distinct.update(own)
            steps += 1
        fed = sum(map(len, seen.values()))
        repeats = fed - len(distinct)
        if steps > 1 and repeats >= _LEAST_SHARE * fed and (1 - 1 / len(seen)) ** repeats < _MOST_CHANCE:
            facts = {"repeats": str(repeats), "rows": str(fed), "steps": str(steps)}
            yield Found("duplicate-data", launches[0], traced.input_names[position], facts=facts)
            return
