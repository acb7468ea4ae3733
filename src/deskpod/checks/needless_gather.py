"""`needless-gather`: the partitioner gathers an array on every device, which none of them needs whole.

`programs.waste` finds those. Where another sharding of an argument was tried, that decides. For the others the saving
is an estimate.
"""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from deskpod.analysis import Finding, Kind, places, sharding_lines, tried_fixes
from deskpod.analysis.costs import CostedProgram, JobCost, WasteCheck
from deskpod.checks.out_of_memory import fills_a_device
from deskpod.findings import Location, memory_text, time_text
from deskpod.programs.savings import LOOK_UP_SHARE, SHARE
from deskpod.record.costs import Gather

KIND = Kind("needless-gather", "warning")

_SAVED_SHARE = 0.4
_ADVICE = {
    "slice": (
        "Each device then takes only a slice. The partitioner cannot index along an axis that is sharded.",
        "shard the array along another axis than the one that is scanned or indexed, as P(None, {axis!r}) does",
    ),
    "part": (
        "Each device then keeps only a part. The partitioner has no direct way from the one sharding to the other.",
        "if this line slices, keep {axis!r} on another dimension, or slice inside shard_map. Otherwise change the "
        "sharding in two constraints, each of which moves one axis",
    ),
    "reshape": (
        "Each device then takes only a slice. After the reshape, its part of the array is not the one that it had.",
        "order the dimension that is split up so that the sharded part comes first, as (heads, 3, size) and not "
        "(3, heads, size); or keep the parts as separate arrays",
    ),
    "resize": (
        "The line changes the length of a dimension that is split, so each device's part begins at another place.",
        "keep that dimension's length, as jnp.roll does and separate arrays do; or do it inside shard_map, with "
        "jax.lax.ppermute for the edges; or keep {axis!r} on another dimension",
    ),
    "random bits": (
        "Each device draws the random bits for the whole array, and keeps its own part.",
        "leave jax_threefry_partitionable on, as it is from JAX 0.5, and use threefry keys; "
        "or draw inside shard_map, with a key that is folded with jax.lax.axis_index",
    ),
    "flatten": (
        "A reshape merges a split dimension into another, after which no device has a block of it.",
        "leave out the reshape or flatten, and work on the array in its own shape: .at[indices].add takes indices of "
        "any shape. Or reshape inside shard_map, and combine the shards' results",
    ),
    "update": (
        "The optimiser multiplies whole matrices, as Muon and Shampoo do, and each is split between the devices.",
        "stack the matrices of one shape, and shard that stack along its first axis in the gradients, the optimiser's "
        "state and the updates, so that each device works on whole matrices of its own",
    ),
    "larger factor": (
        "The shard_map's specs keep the weights split, and so fetch the much larger batch from other machines.",
        "in in_specs and out_specs, keep the batch split along {axes}, and leave those axes out of the weights' "
        "spec, so that the weights are gathered. If a rule chooses the specs, see why it takes these for tensor "
        "parallelism",
    ),
    "look-up": (
        "Each device then reads only a few of its rows.",
        "shard the table along its columns, or look the rows up inside shard_map and psum the results",
    ),
}
_REPEATS = (
    "Every device then runs the same `{use}` on all of it.",
    "run it inside shard_map on each device's own part, with the array sharded along an axis that `{use}` leaves "
    "alone; and look for a reshape or a constraint before it that drops the sharding",
)


class GatherCheck(WasteCheck):
    def wastes(self, job: JobCost) -> Iterable[Finding]:
        for program, trial in (*tried_fixes.warned_of(job, "move"), *tried_fixes.warned_of(job, "free")):
            yield tried_fixes.advice(job, program, trial).finding(program, KIND)
        yield from _compared_across_hosts(job)
        for program in job.programs:
            if job.worthwhile(program, *tried_fixes.RESHARDINGS):
                continue
            yield from _saved_whole(job, program)
            tried = {
                name for trial in program.cost.trials if trial.edit == "move" and trial.bytes for name in trial.names
            }
            by_line: dict[object, list[Gather]] = {}
            for gather in (each for each in program.cost.gathers if each.name not in tried):
                frame = program.frame(gather.at)
                by_line.setdefault((frame and frame[:2], gather.use), []).append(gather)
            for gathers in by_line.values():
                largest = max(gathers, key=lambda gather: gather.size)
                traffic = sum(gather.size * gather.runs * gather.wasted_share for gather in gathers)
                seconds = sum(gather.seconds * gather.wasted_share for gather in gathers)
                share = LOOK_UP_SHARE if largest.use == "look-up" else SHARE
                is_large = largest.use != "resize" and job.scale.is_much_memory(
                    largest.size * largest.wasted_share, share
                )
                time_share = share if largest.use in ("look-up", "resize") else share / 2
                if is_large or job.scale_of(program).is_much_time(seconds, time_share):
                    yield _explain(program, largest, traffic, seconds)


def _saved_whole(job: JobCost, program: CostedProgram) -> Iterator[Finding]:
    """FSDP holds one layer's whole weights at a time, unless a loop keeps them."""
    stacks = [use for use in program.cost.live if (use.role, use.sharding) == ("saved", "gathered")]
    size = sum(use.bytes for use in stacks)
    if job.scale.is_much_memory(size, _SAVED_SHARE):
        yield program.finding(
            KIND,
            f"`{program.name}` keeps what each round of a loop has gathered, for the backward pass",
            program.at(stacks[0].at, "it is used here")
            + program.callers(stacks[0].at)[:2]
            + sharding_lines.around_use(program, stacks[0].at),
            f"{memory_text(size)} of the peak's {memory_text(program.cost.bytes)}, such as {stacks[0].type}\n"
            "by estimate, mending it saves nearly all of that, for a second gather in each round",
            explanation="Each device then holds all layers whole, though the job has sharded them.",
            fix="put the gather and its use under one jax.checkpoint in the loop's body: scan(checkpoint(layer))",
        )


def _compared_across_hosts(job: JobCost) -> Iterator[Finding]:
    """Where `device_put`'s own check takes more memory than any of the job's steps."""
    own = [each.cost.bytes for each in job.programs if job.is_step(each)]
    fullest = max(job.programs, key=lambda each: each.cost.bytes, default=None)
    if not fullest or not own or not fullest.gathers_from_hosts or not fullest.name.endswith("device_put"):
        return
    if job.scale.is_much_memory(fullest.cost.bytes - max(own)) and not fills_a_device(fullest):
        yield fullest.finding(
            KIND,
            f"`{fullest.name}` gathers every host's copy of an array on each device",
            places.with_callers(job.run, fullest.stack, fullest.hosts),
            f"{memory_text(fullest.cost.bytes)} and {time_text(fullest.cost.seconds)}, "
            f"where the job's own steps take {memory_text(max(own))}",
            explanation="It does that to compare a NumPy array across the hosts, so it grows with their number.",
            fix="place it with jax.make_array_from_callback, which gives each device only its own part",
        )


def _naming(program: CostedProgram, option: str) -> list[Location]:
    return [
        places.line_of(program.run, file, node.lineno, program.hosts, "it is set here")
        for file, source in program.run.sources().items()
        for node in source.nodes()
        if isinstance(node, ast.Constant) and node.value in (option, option.upper())
    ]


def _optimisers(program: CostedProgram, at: int) -> list[Location]:
    """The job's calls that are named like a library's file on the way, as `muon` is like `_muon.py`."""
    names = {
        Path(frame.file).stem.strip("_") for frame in program.cost.stacks[at] if not program.run.source(frame.file)
    }
    calls = list(places.calls_to(program.run, *names))[:1]
    return [places.line_of(program.run, file, call.lineno, program.hosts, "it is chosen here") for file, call in calls]


def _explain(program: CostedProgram, gather: Gather, traffic: float, seconds: float) -> Finding:
    what, axes = f"`{gather.name}`" if gather.name else gather.type, ", ".join(gather.axes)
    words = {"use": gather.use, "axis": axes or "axis", "axes": ", ".join(f"`{axis}`" for axis in gather.axes)}
    use = "part" if gather.use == "slice" and not gather.name else gather.use
    explanation, fix = (text.format(**words) for text in _ADVICE.get(use, _REPEATS))
    saved = f"{time_text(seconds)} of a launch's {time_text(program.cost.seconds)}"
    if use != "resize":
        memory = memory_text(gather.size * gather.wasted_share)
        saved = f"{memory} of memory, and {memory_text(traffic)} of traffic in a launch"
    does = f"deals {what} out anew between the devices" if use == "resize" else f"gathers all of {what} on each device"
    return program.finding(
        KIND,
        f"`{program.name}` {does}" + (f", {gather.runs} times in a launch" if gather.runs > 1 else ""),
        [
            *(place for at in (gather.at, *gather.also_at) for place in program.at(at)),
            *(_optimisers(program, gather.at) if use == "update" else ()),
            *(sharding_lines.around_use(program, gather.at) if use == "larger factor" else ()),
            *program.at(gather.made_at, "it is sharded up to here"),
            *(_naming(program, "jax_threefry_partitionable") if use == "random bits" else ()),
        ],
        f"{gather.type}, {memory_text(gather.size)}{f', over {axes}' if axes else ''}\n"
        f"by estimate, mending it saves up to {saved}",
        explanation=explanation,
        fix=fix,
    )
