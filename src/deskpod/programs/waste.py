"""Finds the memory and traffic in a compiled program that one edit would save."""

import re
from collections.abc import Iterator

from deskpod.programs import dataflow
from deskpod.programs.dataflow import ELEMENTWISE, MOVES, SLICES, SPREADS
from deskpod.programs.hlo import Array, Module, Op, Value, start_of
from deskpod.programs.memory import Memory
from deskpod.programs.program import Program, origin
from deskpod.programs.schedule import Schedule
from deskpod.programs.traffic import Exchange
from deskpod.record.costs import Gather, Upcast

_MOST_SLICED = 1 / 4
_MOST_LOOKED_UP = 1 / 32  # FSDP gathers an embedding table, of which a batch reads some part
_REPEATED = (
    *("fft", "sort", "topk", "custom-call", "cholesky", "triangular-solve"),
    *("reduce", "reduce-window", "scan", "reverse", "scatter"),
)
_REARRANGES = frozenset(["pad", "concatenate", "reverse"])

_COMBINES = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "select", "clamp", "concatenate"),
    *("dot", "convolution"),
}
_QUANTISED_BITS = 8  # JAX never promotes such a type by itself
_SMALLEST = 1 << 16  # elements
_RANDOM_SCOPE = re.compile(r"jit\(_?(uniform|normal|bernoulli|randint|gumbel|truncated_normal|threefry\w*)\)")
_FLAX_PROMOTES = "promote_dtype"


def needless_gathers(program: Program, schedule: Schedule) -> Iterator[Gather]:
    """The partitioner's all-gathers whose results are not needed whole.

    A gathered factor of a product is how FSDP and tensor parallelism work, and a gathered result was asked for. It is
    waste where a device takes only a small part, or where all devices then repeat one operation.
    """
    inserted = (each for each in schedule.exchanges if not each.row.written)
    gathers = {each.result: each for each in inserted if each.row.kind == "all-gather"}
    update = _update(program) if gathers else set()
    for value, each in gathers.items():
        if waste := _waste(program, each, gathers, update):
            (use, share, user), row = waste, each.row
            at = program.at(user.frames) if user.frames else row.at
            made_at, size = program.at(dataflow.frames_of_maker(each.operand)), value[0].array(value[1]).bytes
            also = [number for number in (program.at(each.op.frames), row.at) if number]
            seconds = schedule.exposed(each)
            yield Gather(row.type, row.axes, size, row.runs, share, seconds, use, at, made_at, also, row.name)


def reshuffles(program: Program, schedule: Schedule) -> Iterator[Gather]:
    """The partitioner's all-to-alls for an operation that changes the length of a split dimension."""
    ops = program.sharded.ops.values() if program.sharded else ()
    resized = {origin(op): op.array() for op in ops if _resizes_a_split(op)}
    for each in schedule.exchanges:
        if each.row.kind == "all-to-all" and not each.row.written and (array := resized.get(origin(each.op))):
            row, seconds = each.row, schedule.exposed(each)
            yield Gather(str(array), row.axes, array.bytes, row.runs, 1, seconds, "resize", row.at, 0, [])


def _resizes_a_split(op: Op) -> bool:
    if op.opcode not in ("concatenate", "pad", "slice") or not op.frames:
        return False
    source, rank = op.operands[0], len(op.array().shape)
    splits = zip(source.sharding.splits(rank), op.sharding.splits(rank), strict=True)
    sides = zip(source.array().shape, op.array().shape, splits, strict=True)
    return any(before != after and min(first.size, second.size) > 1 for before, after, (first, second) in sides)


def _update(program: Program) -> set[Op]:
    """The operations that work on the gradients, as an optimiser's do. A product with a batch ends that."""
    reached = {op for op, _ in program.runs if op.is_backward}

    factors = set[tuple[Op, int]]()

    def goes_on(op: Op, position: int) -> bool:
        factors.add((op, position))
        if dataflow.is_product(op) and not {(op, 0), (op, 1)} <= factors:
            return False
        is_new = op not in reached
        reached.add(op)
        return is_new

    for op in list(reached):
        for index, _ in op.arrays():
            list(dataflow.uses((op, index), goes_on))
    return {op for op in reached if op.label and "jvp(" not in op.label}


def _larger_factor(program: Program, gather: Exchange, products: list[Op]) -> tuple[str, float, Op] | None:
    """A `shard_map` has asked for all of a batch from other machines, where the weights would be less to fetch."""
    if gather.is_of_weights or gather.row.link != program.pod.link_names[1]:
        return None
    for product in (op for op in products if "shard_map" in op.label and not op.is_backward):
        weights = [operand.array() for operand in product.operands[:2] if program.argument_behind((operand, ()))]
        share = weights[0].bytes * gather.row.devices / gather.size if len(weights) == 1 else 1
        if share <= _MOST_SLICED:
            return "larger factor", 1 - share, product
    return None


def _hands_on(op: Op, position: int) -> bool:
    """A fixed slice does if each device then takes only its own part of that."""
    if op.opcode == "slice":
        return all(user and user.opcode == "dynamic-slice" for user, _ in dataflow.uses((op, ()), _hands_on))
    return op.opcode in MOVES | ELEMENTWISE | _REARRANGES


def _waste(
    program: Program, gather: Exchange, gathers: dict[Value, Exchange], update: set[Op]
) -> tuple[str, float, Op] | None:
    """What the gathered array is used for, the share of it that was not needed, and the operation that uses it."""
    size, members = gather.op.array(gather.result[1]).size, gather.row.devices
    found = list(dataflow.uses(gather.result, _hands_on))
    users = list({op: None for op, _ in found if op})
    if not users or any(op is None for op, _ in found):
        return None
    if all(op.opcode in SLICES for op in users) and _is_random(gather.op):
        return "random bits", 1 - 1 / members, users[0]
    if all(op.opcode in SLICES for op in users):
        # A stack that is gathered before its loop is all used in the end, but never at once.
        own_parts = {origin(op): op for op in users if op.opcode == "dynamic-slice"}  # each fusion has a copy of one
        share = sum(op.array().size for op in users if op.opcode == "slice" or op in own_parts.values()) / size
        if share > _MOST_SLICED and members * share > 1:
            return None
        is_reshaped = "reshape" in (gather.op.primitive, users[0].primitive)
        return "reshape" if is_reshaped else "slice", 1 - max(share, 1 / members), users[0]
    if all(op and (op.opcode, position) == ("gather", 0) for op, position in found):
        share = sum(op.array().size for op in users) / size
        return ("look-up", 1 - max(share, 1 / members), users[0]) if share <= _MOST_LOOKED_UP else None
    if products := list(filter(dataflow.is_product, users)):
        if not gather.is_of_weights and update.issuperset(products):
            return "update", 1 - 1 / members, products[0]
        factors = [dataflow.lineage((operand, ()))[-1] for op in products for operand in op.operands[:2]]
        are_all_whole = all(factor in gathers and gathers[factor].row.axes == gather.row.axes for factor in factors)
        is_repeated = are_all_whole and all(op.opcode == "dot" for op in products)
        return (
            ("matrix product", 1 - 1 / members, products[0])
            if is_repeated
            else _larger_factor(program, gather, products)
        )
    repeated = [op for op in users if op.opcode in _REPEATED]
    if not repeated or (gather.is_of_weights and any(op.opcode == "gather" for op in users)):
        return None
    user = min(repeated, key=lambda op: _REPEATED.index(op.opcode))
    if _is_flattened(program, gather, user):
        return "flatten", 1 - 1 / members, user
    return user.primitive or user.opcode, 1 - 1 / members, user


def _is_flattened(program: Program, gather: Exchange, user: Op) -> bool:
    """Whether the job makes a vector of just that array, though it is split along a later dimension."""
    gathered = gather.op.array(gather.result[1])
    lines = {frame[:2] for op in (gather.op, user) for frame in op.frames[:1]}
    for op in program.sharded.ops.values() if program.sharded else ():
        if op.opcode == "reshape" and len(op.array().shape) == 1 and op.frames and op.frames[0][:2] in lines:
            source = op.operands[0]
            sizes = [split.size for split in source.sharding.splits(len(source.array().shape))]
            if max(sizes[1:], default=1) > 1 and source.array().shape[1:] == gathered.shape[1:]:
                return True
    return False


def _is_random(op: Op) -> bool:
    """Whether it is part of a function of `jax.random`, of which each has a scope of its own."""
    return _RANDOM_SCOPE.search(op.label) is not None


def _is_float(array: Array) -> bool:
    return "float" in array.dtype


def _promotions(written: Module) -> Iterator[tuple[Op, Array, Array]]:
    """Each operation that promotes, with its narrow operand and the wide one that made it so."""
    for op in written.ops.values():
        wide = op.array()
        if op.opcode not in _COMBINES or op.is_backward or not op.frames or not _is_float(wide):
            continue
        narrow, others = list[Array](), list[Array]()
        for operand in (operand for operand in op.operands if _is_float(operand.array())):
            made = dataflow.lineage((operand, ()), SPREADS)
            converted = next((each for each, _ in made if each.opcode == "convert"), None)
            source = converted.operands[0].array() if converted else operand.array()
            is_unwritten = not converted or converted.frames[:1] == op.frames[:1] or _is_by_flax(converted)
            if _is_float(source) and source.bits < wide.bits:
                if is_unwritten and source.bits > _QUANTISED_BITS:
                    narrow.append(source)
                else:  # the job has asked for the wide type
                    others.append(Array("", 0, (1 << 62,)))
            else:
                others.append(min((each.array(index) for each, index in made), key=lambda array: array.size))
        largest = max(narrow, key=lambda array: array.size, default=None)
        if largest and others and max(other.size for other in others) <= largest.size >= _SMALLEST:
            yield op, largest, others[0]._replace(dtype=wide.dtype)


def _wide_sums(written: Module) -> set[Op]:
    """The additions to a value that the job has widened itself, as to a residual stream in float32."""
    sums: set[Op] = set()

    def adds(op: Op, position: int) -> bool:
        if op.opcode == "add":
            sums.add(op)
        return op.opcode == "add"

    for op in written.ops.values():
        if op.opcode == "convert" and op.operands[0].array().bits < op.array().bits and not _is_by_flax(op):
            users = [user for user, _ in dataflow.uses((op, ()), lambda user, _: user.opcode in SPREADS)]
            if not any(user and user.frames[:1] == op.frames[:1] for user in users):
                list(dataflow.uses((op, ()), adds))
    return sums


def _is_by_flax(op: Op) -> bool:
    return bool(op.frames) and op.frames[0].function == _FLAX_PROMOTES


def _spread(first: Op, known: set[Op]) -> tuple[set[Op], list[Op | None]]:
    """The operations that are wide because this one is, and those at which that ends."""
    ops, dtype = {first}, first.array().dtype

    def stays_wide(op: Op, position: int) -> bool:
        is_wide = op not in known and any(array.dtype == dtype and array.size >= _SMALLEST for _, array in op.arrays())
        if is_wide:
            ops.add(op)
        return is_wide

    return ops, [op for op, _ in dataflow.uses((first, ()), stays_wide)]


def upcasts(program: Program, memory: Memory, schedule: Schedule) -> Iterator[Upcast]:
    """Promotions to a wider float that nobody wrote, and what they cost from there on.

    A promotion is a conversion at the very expression that then combines the value with a wider one; `astype` has an
    expression of its own. It matters only if the wide value reaches a matrix product or becomes a result. One that is
    cast back first, as in a norm or a softmax, is ordinary mixed precision.
    """
    written = program.written
    if written is None:
        return
    widened: set[Op] = set()
    promotions = list(_promotions(written))
    meant = _wide_sums(written) if promotions else set()
    order = {op: number for number, op in enumerate(written.entry.ops)}
    for first, narrow, other in sorted(promotions, key=lambda found: order.get(found[0], len(order))):
        if first in widened or (first in meant and other.size == narrow.size):
            continue
        wide, (ops, ends) = first.array(), _spread(first, widened)
        multiplies = any(dataflow.is_product(op) and not op.is_backward for op in ops - {first})
        is_returned = None in ends and other.size < narrow.size
        if multiplies or (is_returned and not any(op and op.opcode == "convert" for op in ends)):
            widened |= ops
            by_flax = any(_is_by_flax(op) for each in first.operands for op, _ in dataflow.lineage((each, ())))
            share = 1 - narrow.bits / wide.bits
            size, seconds = _bytes_of(memory, ops, wide.dtype), _seconds_in(program, schedule, ops, wide.dtype)
            at = program.at(first.frames)
            yield Upcast(str(narrow), wide.dtype, str(other), at, int(share * size), share * seconds, by_flax)


def _bytes_of(memory: Memory, ops: set[Op], dtype: str) -> int:
    """At the peak. The compiled program's operations are known by the places in the source that they come from."""
    places = {start_of(op.frames) for op in ops if op.frames}
    total = 0
    for row, value in memory.rows:
        is_wide = row.role not in ("argument", "constant") and row.type.startswith(dtype)
        if is_wide and value and start_of(dataflow.frames_of_maker(value)) in places:
            total += row.bytes
    return total


def _seconds_in(program: Program, schedule: Schedule, ops: set[Op], dtype: str) -> float:
    """A TPU multiplies wide operands as fast as narrow ones."""
    origins = set(map(origin, ops))
    return sum(
        seconds
        for (op, activity), seconds in schedule.spent.items()
        if origin(op) in origins and op.arrays() and op.arrays()[0][1].dtype == dtype
        if activity != "compute" or program.pod.platform == "gpu"
    )
