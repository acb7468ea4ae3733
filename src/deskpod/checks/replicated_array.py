"""`replicated-array`: a large array is whole on every device, and the rest of the job shows that it need not be.

Data parallelism replicates everything but the batch, and ZeRO only the weights. Neither gets a warning.
"""

from collections.abc import Iterable, Iterator

from deskpod.analysis import Finding, Kind, places, tried_fixes
from deskpod.analysis.costs import CostedProgram, JobCost, WasteCheck, is_replicated, name_arrays
from deskpod.analysis.pod_compiles import is_out_of_memory
from deskpod.findings import Location, memory_text
from deskpod.record.costs import MemoryUse

KIND = Kind("replicated-array", "warning")

_SET_UP_SHARE = 0.5
_EXPLANATIONS = {
    "twin": "An array of the same shape is sharded. Zeros and constants depend on no input, so the compiler replicates "
    "them unless it is told otherwise.",
    "idle": "The mesh has an axis that splits no argument at all, so the rules that shard the weights may not be in "
    "force where their shardings are worked out.",
    "sliced": "Each device reads only its own part of it.",
    "siblings": "The other weights of this argument are sharded, so a partition rule may have missed it.",
}


class ReplicatedCheck(WasteCheck):
    def wastes(self, job: JobCost) -> Iterable[Finding]:
        return [*_whole_arguments(job), *(list(_made_whole(job)) or _set_up_on_one_device(job)), *_kept_whole(job)]


def _whole_arguments(job: JobCost) -> Iterator[Finding]:
    explained = {result.type for _, pairs, _ in job.lost_shardings() for _, result in pairs}
    for program, trial in tried_fixes.warned_of(job, "shard"):
        if trial.arrays[0].type not in explained:
            explained.update(array.type for array in trial.arrays)
            advice = tried_fixes.advice(job, program, trial)
            why = job.why_whole_needlessly(program, trial)
            if not trial.arrays[0].lone_axes:
                advice.explanation = _EXPLANATIONS.get(why, advice.explanation)
            if why == "idle":
                advice.fix += ". If axis rules should do that, work the shardings out inside their context"
            yield advice.finding(program, KIND)


def _sharded_types(program: CostedProgram) -> dict[str, int]:
    """Of the job's own function's arguments, with the bytes that one takes of a device."""
    ports = program.cost.arguments if program.event.defined_at else ()
    return {port.type: port.bytes for port in ports if port.shards > 1}


def _made_whole(job: JobCost) -> Iterator[Finding]:
    """State that is made whole and only then sharded, where that sets the job's highest peak."""
    for number, maker in enumerate(job.programs):
        later = job.programs[number + 1 :]
        takers = [each for each in later if _sharded_types(each)]
        sharded = {kind: size for each in takers for kind, size in _sharded_types(each).items()}
        needed_whole = {port.type for each in takers for port in each.cost.arguments if port.shards == 1}
        unneeded = sharded.keys() - needed_whole - {port.type for port in maker.cost.arguments}
        whole = [port for port in maker.cost.results if port.shards == 1 and port.type in unneeded]
        if not whole or is_out_of_memory(maker.event):
            continue
        saved = sum(port.bytes - sharded[port.type] for port in whole)
        if job.scale.is_much_memory(min(saved, maker.cost.bytes - max(each.cost.bytes for each in takers))):
            largest = max(whole, key=lambda port: port.bytes)
            yield maker.finding(
                KIND,
                f"`{maker.name}` makes {name_arrays(whole, 'an array')} whole, and it is sharded only later",
                tried_fixes.out_shardings(maker) + maker.call() + maker.at(largest.at),
                f"{largest.type} takes {memory_text(largest.bytes)} here, and {memory_text(sharded[largest.type])} "
                f"in `{takers[-1].name}`\nby estimate, mending it saves {memory_text(saved)} on a device",
                explanation="That takes more memory than any later step, and a larger model will not fit.",
                fix="make it inside jax.jit, with out_shardings; jax.eval_shape gives the shapes to choose them by",
            )


def _set_up_on_one_device(job: JobCost) -> Iterator[Finding]:
    """Work on one device that takes far more memory than the sharded steps which follow it."""
    fullest = max(job.programs, key=lambda each: each.cost.bytes, default=None)
    if fullest is None or fullest.cost.devices > 1 or is_out_of_memory(fullest.event):
        return
    steps = filter(_sharded_types, job.programs[job.programs.index(fullest) :])
    step = max(steps, key=lambda each: each.cost.bytes, default=None)
    if step and job.scale.is_much_memory(fullest.cost.bytes - step.cost.bytes, _SET_UP_SHARE):
        calls = [places.locate(job.run, frame, fullest.hosts) for frame in fullest.stack.user_frames]
        yield fullest.finding(
            KIND,
            f"`{fullest.name}` runs unsharded, and needs more of one device than `{step.name}` does of each",
            calls[:4],
            f"{memory_text(fullest.cost.bytes)} on one device, against {memory_text(step.cost.bytes)}",
            explanation="Outside a sharded jit, all of an array is on one device. A larger job will fail here first.",
            fix="if only the shapes are needed, use jax.eval_shape or a batch of one; "
            "otherwise do it inside jax.jit, with sharded inputs and out_shardings",
        )


def whole_copies(job: JobCost, program: CostedProgram) -> list[MemoryUse]:
    in_use = {port.type for each in job.programs if each.computes for port in each.cost.arguments if port.shards == 1}
    sharded = {kind: size for kind, size in _sharded_types(program).items() if kind not in in_use}
    held = (use for use in program.memory() if use.role == "held" and use.type in sharded)
    return [use for use in held if is_replicated(use.sharding) or use.sharding == "one device"]


def _kept_whole(job: JobCost) -> Iterator[Finding]:
    """A whole copy of a sharded argument, which the job still holds as it launches a step."""
    program = max(filter(_sharded_types, job.programs), key=lambda each: each.cost.bytes, default=None)
    if program is None or is_out_of_memory(program.event):
        return
    copies = whole_copies(job, program)
    total = sum(use.bytes for use in copies)
    if job.scale.is_much_memory(total):
        first = copies[0]
        place = Location(first.file or "", first.line or 0, program.hosts, "it is made here", source=first.source)
        yield program.finding(
            KIND,
            f"the job holds a whole copy of what `{program.name}` takes sharded",
            [place] if first.file else [],
            f"{first.type} {first.sharding}\ndropping such copies saves {memory_text(total)} on a device, "
            f"beside the step's {memory_text(program.cost.bytes)}",
            explanation="An array stays on its devices for as long as anything refers to it.",
            fix="drop it with `del` once it is sharded, or shard it too",
        )
