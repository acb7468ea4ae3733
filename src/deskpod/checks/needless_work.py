"""`needless-work`: a program does work that gains it nothing. The savings are estimates."""

import ast
from collections import Counter
from collections.abc import Iterable

from deskpod.analysis import Finding, History, Kind, places, tried_fixes
from deskpod.analysis.costs import CostedProgram, JobCost, WasteCheck
from deskpod.analysis.rank_flow import argument
from deskpod.findings import Location, memory_text, time_text
from deskpod.record.costs import parameter_of
from deskpod.record.events import Event, Launched

KIND = Kind(
    "needless-work",
    "warning",
    "The compiler does not move a slice in front of a product.",
    "take that part of the product's input, and multiply only that",
)

_TAKE_A_RATE = ("scale", "sgd", "scale_by_learning_rate")
_COPIED_SHARE = 0.3
_STACKED_SHARE = 0.5
_FEWEST_LAYERS = 3  # the compiler may begin with one layer before it has finished the last
_FOR_WEIGHTS = "do that once, where the weights are loaded, and pass them in the shape, order and type that are used"
_FOR_REPEATS = "leave the repeat out: give the other operand a dimension for the groups, so that the product shares it"
_FOR_A_SUM_BY_HAND = (
    "psum the total once, before the update. In a shard_map, jax.grad sums for weights that all shards share, so take "
    "it for a copy from jax.lax.pcast(weights, axis, to='varying')"
)
_FOR_STATE = (
    "update it in place: give it its full size from the start, donate it, carry it through loops and not as a scan's "
    "xs and ys, and write only the new part with .at[].set"
)


def _copied(job: JobCost, program: CostedProgram) -> Finding | None:
    copies = program.cost.copies
    seconds = sum(copy.seconds for copy in copies)
    is_step = job.is_step(program) and program.cost.flops and program.event.program in job.run.launched_again
    if not is_step or not job.scale_of(program).is_much_time(seconds, _COPIED_SHARE) or program.event.has_gradient:
        return None
    if job.worthwhile(program, "donate", *tried_fixes.RESHARDINGS):  # that is the cause
        return None
    first = copies[0]
    return program.finding(
        KIND,
        f"`{program.name}` spends {seconds / program.cost.seconds:.0%} of its time copying `{first.name}` and its like",
        [place for copy in copies[:3] if copy.seconds > seconds / 10 for place in program.with_caller(copy.at)],
        f"to {first.type} on each device\n"
        f"by estimate, mending it saves up to {time_text(seconds)} of a launch's {time_text(program.cost.seconds)}",
        explanation="These kernels compute nothing, and run again in each launch.",
        fix=_FOR_REPEATS if first.is_repeated else _FOR_STATE if first.is_state else _FOR_WEIGHTS,
    )


def _is_read_seldom(job: JobCost, program: CostedProgram, total: str, launches: Counter[str]) -> bool:
    """Whether several launches add to an argument for each that may use it."""
    kind = next(port.type for port in program.cost.arguments if port.name == total)
    others = (each for each in job.programs if each.event.function != program.event.function)
    # The weights have its type too, and are multiplied.
    users = (each for each in others if any(p.type == kind and not p.is_multiplied for p in each.cost.arguments))
    uses = max((launches[each.event.function] for each in users), default=0)
    return launches[program.event.function] >= 2 * max(1, uses)


def _summed_early(job: JobCost, program: CostedProgram, launches: Counter[str]) -> Finding | None:
    early = max(program.cost.early_sums, key=lambda each: each.saved_seconds, default=None)
    if early is None or not job.scale_of(program).is_much_time(early.saved_seconds):
        return None
    if not program.event.has_gradient or (early.name and not _is_read_seldom(job, program, early.name, launches)):
        return None
    axes = ", ".join(f"`{axis}`" for axis in early.axes) or "its devices"
    each = f"each of {early.rounds} rounds" if early.rounds else "each launch"
    total = f"`{parameter_of(early.name)}`" if early.name else "a running total"
    by_vmap = (
        f"give the total a leading axis that is sharded along {axes}, add each shard's own gradient to it, as from "
        "jax.vmap over that axis of the batch, and sum over that axis once, before the update"
    )
    return program.finding(
        KIND,
        f"`{program.name}` sums {memory_text(early.size)} over {axes} in {each}, and only adds that to {total}",
        program.with_caller(early.at, "it is added here") + program.at(early.made_at, "the largest part is made here"),
        f"by estimate, mending it saves {time_text(early.saved_seconds)} of a launch's "
        f"{time_text(program.cost.seconds)}",
        explanation="Each device could add up its own micro-batches, and one sum over the devices would do for all.",
        fix=_FOR_A_SUM_BY_HAND if early.is_in_shard_map else by_vmap,
    )


def _restacked(job: JobCost, program: CostedProgram) -> Finding | None:
    ports = [port for port in program.cost.results if port.restacks and not port.is_donated]
    size = sum(port.bytes for port in ports)
    if not job.scale.is_much_memory(size) or not program.cost.flops:
        return None
    largest = max(ports, key=lambda port: port.bytes)
    returns: list[Location] = []
    if (frame := program.frame(largest.at)) and (source := job.run.source(frame.file)):
        names = (node for part in source.evaluated_at(frame.line) for node in ast.walk(part))
        results = (each for name in names if isinstance(name, ast.Name) for each in source.results_of(name.id))
        lines = [each.lineno for each in results if isinstance(each, ast.Tuple)][:1]
        returns = [places.line_of(job.run, frame.file, n, program.hosts, "the loop's body returns it") for n in lines]
    return program.finding(
        KIND,
        f"`{program.name}` returns a copy of `{largest.restacks}`"
        + (f" and {len(ports) - 1} more" if ports[1:] else ""),
        returns + program.at(largest.at, "it is stacked again here"),
        f"by estimate, mending it saves {memory_text(size)} of the peak's {memory_text(program.cost.bytes)}",
        explanation="A loop hands out each round's part unchanged, so all of it is written a second time.",
        fix="return from the scan's body only what it changes, and keep the rest as it came in",
    )


def _zeroed(job: JobCost, program: CostedProgram) -> Finding | None:
    if not (trial := job.worthwhile(program, "fold")):
        return None
    given = (
        (file, call)
        for file, call in places.calls_to(job.run, *_TAKE_A_RATE)
        if (rate := argument(call, 0, "learning_rate")) and ast.unparse(rate) in ("0", "0.0")
    )
    zeros = [places.line_of(job.run, file, call.lineno, program.hosts, "the zero") for file, call in given]
    return program.finding(
        KIND,
        f"`{program.name}` computes gradients only to multiply them by zero",
        zeros[:2] + program.at(trial.at, "they are multiplied here"),
        tried_fixes.saving(program, trial),
        explanation="The compiler keeps all that work, since zero times infinity is not zero.",
        fix="freeze those weights with optax.set_to_zero(), or leave them out of what jax.grad is taken for",
    )


def _checkpoints(program: CostedProgram) -> list[Location]:
    calls = list(places.calls_to(program.run, "checkpoint", "remat", "filter_checkpoint"))[:2]
    return [places.line_of(program.run, file, call.lineno, program.hosts, "a checkpoint") for file, call in calls]


def _recomputed_together(job: JobCost, program: CostedProgram) -> Finding | None:
    """One expression's product is live several times over, so one checkpoint holds as many layers."""
    again = [use for use in program.cost.live if use.recomputed and use.role != "padding"]
    product = max((use for use in again if use.recomputed == "product"), key=lambda use: use.bytes, default=None)
    if product is None or product.count < _FEWEST_LAYERS:
        return None
    size, layers = sum(use.bytes for use in again), product.count
    inputs = sum(use.bytes for use in program.cost.live if use.kept_by == "checkpoint")
    saved = size - size // layers - (layers - 1) * inputs
    if not job.scale.is_much_memory(saved):
        return None
    return program.finding(
        KIND,
        f"`{program.name}` computes {layers} like layers or parts again at once for its gradient, and holds them all",
        _checkpoints(program)
        + program.at(product.at, f"this is live {layers} times")
        + program.callers(product.at)[:2],
        f"{memory_text(size)} of the peak's {memory_text(program.cost.bytes)}, such as {product.type}\n"
        f"by estimate, mending it saves {memory_text(saved)}",
        explanation="All that one jax.checkpoint encloses is live together in the backward pass. Outside a scan, the "
        "compiler may also overlap several.",
        fix="make the Python loop over those a scan of its own, with the checkpoint on its body: "
        "scan(checkpoint(layer)), or nn.scan(nn.remat(Layer))",
    )


def _stacked_again(job: JobCost, program: CostedProgram) -> Finding | None:
    stacks = [use for use in program.cost.live if use.is_stacked_again and use.role != "padding"]
    size = sum(use.bytes for use in stacks)
    if not job.scale.is_much_memory(size, _STACKED_SHARE):
        return None
    return program.finding(
        KIND,
        f"`{program.name}` computes a whole loop again for its gradient, and then keeps the values of all its rounds",
        _checkpoints(program)
        + program.at(stacks[0].at, "the largest is made here")
        + program.callers(stacks[0].at)[:2],
        f"{memory_text(size)} of the peak's {memory_text(program.cost.bytes)}, such as {stacks[0].type}\n"
        "by estimate, mending it saves all of that but the loop's carries",
        explanation="A jax.checkpoint around a scan only puts off when the values are kept.",
        fix="put the checkpoint on the scan's body: scan(checkpoint(layer)), or nn.scan(nn.remat(Layer))",
    )


class NeedlessWorkCheck(WasteCheck):
    reads = (Launched,)

    def start(self, run: History) -> None:
        self._launches = Counter[str]()

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, Launched)
        if host == 0 and (program := self.run.hosts[0].programs.get(event.program)):
            self._launches[program.function] += 1

    def wastes(self, job: JobCost) -> Iterable[Finding]:
        for program in job.programs:
            held = _stacked_again(job, program) or _recomputed_together(job, program)
            found = _copied(job, program), _summed_early(job, program, self._launches), held, _restacked(job, program)
            yield from filter(None, (*found, _zeroed(job, program)))
            for discard in program.cost.discards:
                shape, frame = discard.type.partition("[")[2], program.frame(discard.at)
                there = (use for use in program.cost.live if program.frame(use.at) == frame)
                sizes = (use.bytes // use.count for use in there if use.type.endswith(f"[{shape}"))
                size = max(sizes, default=0)
                is_large = job.scale.is_much_memory(size) and job.scale_of(program).is_some_time(discard.saved_seconds)
                if is_large or job.scale_of(program).is_much_time(discard.saved_seconds):
                    yield program.finding(
                        KIND,
                        f"`{program.name}` computes all of {discard.type}, and uses only {discard.kept_type} of it",
                        program.with_caller(discard.at) + program.with_caller(discard.kept_at, "it is cut here"),
                        f"by estimate, mending it saves {time_text(discard.saved_seconds)} of a launch's "
                        f"{time_text(program.cost.seconds)}" + (f", and up to {memory_text(size)}" if size else ""),
                    )
