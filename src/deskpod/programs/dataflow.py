"""Follows a value through a module's tuples, fusions, calls and loops: to what made it, and to what uses it."""

from collections.abc import Callable, Iterator

from deskpod.programs.hlo import Index, Op, Value
from deskpod.record.events import Frame

MOVES = frozenset(["bitcast", "copy", "reshape", "transpose", "convert", "bitcast-convert"])
SLICES = frozenset(["slice", "dynamic-slice"])
SPREADS = frozenset(["broadcast"])
ELEMENTWISE = {
    *("abs", "add", "and", "atan2", "broadcast", "cbrt", "ceil", "clamp", "compare", "complex", "cosine", "divide"),
    *("erf", "exponential", "exponential-minus-one", "floor", "imag", "is-finite", "log", "log-plus-one", "logistic"),
    *("maximum", "minimum", "multiply", "negate", "not", "or", "power", "real", "reduce-precision", "remainder"),
    *("round-nearest-afz", "round-nearest-even", "rsqrt", "select", "shift-left", "shift-right-arithmetic"),
    *("shift-right-logical", "sign", "sine", "sqrt", "subtract", "tan", "tanh", "xor"),
}
_INLINE = ("fusion", "call", "async-start")
_PASSES_ON = ("async-update", "opt-barrier", "add-dependency", "all-reduce-done")
# These take a tuple, and give the part that has this number.
_FINISHES = {"async-done": 1, "all-gather-done": 1, "collective-permute-done": 1, "copy-done": 0}
_ANNOTATIONS = ("Sharding", "xla.sdy.", "SPMD", "LayoutConstraint")


def _is_annotation(op: Op) -> bool:
    return op.opcode == "custom-call" and op.target.startswith(_ANNOTATIONS)


def uses(
    value: Value, through: Callable[[Op, int], bool] = lambda op, position: False
) -> Iterator[tuple[Op | None, int]]:
    """The operations that take a value, each with the operand's position. None stands for the program's result.

    It goes on to the users of those for which `through` holds, and does not give them.
    """
    seen, pending = {value}, [value]
    for op, index in pending:
        following: list[Value] = []
        if op is op.computation.root:
            if op.computation is op.module.entry:
                yield None, index[0] if index else 0
            following += _returned(op, index)
        for user, position in op.users:
            if (passed := _passed(user, position, index)) is not None:
                following += passed
            elif through(user, position):
                following += [(user, each) for each, _ in user.arrays()]
            else:
                yield user, position
        fresh = [each for each in following if each not in seen]
        seen.update(fresh)
        pending += fresh


def _returned(root: Op, index: Index) -> Iterator[Value]:
    for caller in root.computation.callers:
        if caller.opcode != "while":
            yield caller, (1, *index) if caller.opcode == "async-start" else index
        elif root.computation is caller.called[0]:
            yield from ((caller, index), (root.computation.parameters[0], index))


def _passed(user: Op, position: int, index: Index) -> list[Value] | None:
    """Where a value goes, if this user only hands it on."""
    opcode = user.opcode
    if opcode == "tuple":
        return [(user, (position, *index))]
    if opcode == "get-tuple-element" or opcode in _FINISHES:
        return [(user, index[1:])] if index[:1] == (_FINISHES.get(opcode, user.tuple_index),) else []
    if opcode in _INLINE:
        return [(user.called[0].parameters[position], index)]
    if opcode == "while":
        return [(user.called[0].parameters[0], index)]
    if opcode == "conditional" and position:
        return [(user.called[position - 1].parameters[0], index)]
    if opcode == "copy-start":
        return [(user, (0, *index))]
    if opcode in _PASSES_ON or _is_annotation(user):
        return [(user, index if len(user.operands) == 1 or opcode in _PASSES_ON else (position, *index))]
    return None


def definition(value: Value) -> Value:
    """The operation that computes a value. For one that a loop changes, that is in the loop's body."""
    seen = set()
    while value not in seen and (earlier := _step_back(*value)):
        seen.add(value)
        value = earlier
    return value


def constraint_on(value: Value) -> Op | None:
    """The `with_sharding_constraint` that a value has just come through, in a module that is not yet partitioned."""
    seen = set()
    while value[0].primitive != "sharding_constraint" and value not in seen and (earlier := _step_back(*value)):
        seen.add(value)
        value = earlier
    return value[0] if value[0].primitive == "sharding_constraint" else None


def _step_back(op: Op, index: Index) -> Value | None:
    opcode = op.opcode
    if opcode == "get-tuple-element" or opcode in _FINISHES:
        return op.operands[0], (_FINISHES.get(opcode, op.tuple_index), *index)
    if opcode == "tuple" and index:
        return op.operands[index[0]], index[1:]
    if opcode == "async-start":
        return (op.called[0].root, index[1:]) if index[:1] == (1,) else None
    if op.called:
        return op.called[0].root, index
    if opcode in _PASSES_ON or opcode == "copy-start":
        return op.operands[0], () if opcode == "copy-start" else index
    if _is_annotation(op) and len(op.operands) == 1:
        return op.operands[0], index
    if opcode != "parameter" or not op.computation.callers:
        return None
    caller = op.computation.callers[0]
    if caller.opcode == "while":
        return (caller.operands[0] if _is_kept(caller, index) else caller.called[0].root), index
    position = caller.called.index(op.computation) + 1 if caller.opcode == "conditional" else op.parameter_number
    return caller.operands[position], index


def _is_kept(loop: Op, index: Index) -> bool:
    """Whether a loop leaves this part of its state as it is."""
    root = loop.called[0].root
    part = root.operands[index[0]] if root.opcode == "tuple" and index else root
    return (
        part.opcode == "get-tuple-element" and part.operands[0].opcode == "parameter" and part.tuple_index == index[0]
    )


def lineage(value: Value, also: frozenset[str] = frozenset()) -> list[Value]:
    """A value's definition, and then those that it is a copy of. `also` names further operations to look behind."""
    found = [definition(value)]
    while (op := found[-1][0]).operands and (op.opcode in MOVES or op.opcode in also):
        # What is stacked in a loop is the update, and an asynchronous collective's result follows its inputs.
        position = 1 if op.opcode == "dynamic-update-slice" else (0, *found[-1][1])[-1] % len(op.operands)
        if (earlier := definition((op.operands[position], ()))) in found:
            break
        found.append(earlier)
    return found


def frames_of_maker(value: Value) -> tuple[Frame, ...]:
    """The line that computes a value, and not one that only stacks or copies it."""
    ops = [op for op, _ in lineage(value, frozenset(["dynamic-update-slice"]))]
    made = next((op.frames for op in reversed(ops) if op.frames), ())
    # The compiler's own operations have no line, so they get their neighbours'.
    near = (
        *(caller for op in ops for caller in op.computation.callers if caller.opcode == "fusion"),
        *ops[-1].operands,
    )
    return made or next((frames for op in near if (frames := op.frames or definition((op, ()))[0].frames)), ())


def frames_around(op: Op) -> tuple[Frame, ...]:
    """For an operation in a loop of the compiler's own making, the line that the loop works for."""
    while op.computation.callers:
        op = op.computation.callers[0]
        found = (frames_of_user((op, index)) for index, _ in op.arrays())
        if frames := op.frames or next(filter(None, found), ()):
            return frames
    return ()


def frames_of_user(value: Value) -> tuple[Frame, ...]:
    """The first line that does more with a value than to slice or copy it."""

    def is_passing(op: Op, position: int) -> bool:
        return not op.frames or op.opcode in MOVES | SLICES or op.opcode.startswith("all-gather")

    for through in (is_passing, lambda op, position: not op.frames):
        if user := next((op for op, _ in uses(value, through) if op), None):
            return user.frames
    return ()


def is_product(op: Op) -> bool:
    """Whether it multiplies matrices. A kernel or a library's routine is taken to."""
    if op.opcode == "custom-call":
        return not any(word in op.target.lower() for word in ("sort", "topk", "solver", "triangular", "cub_scan"))
    return op.opcode in ("dot", "convolution", "ragged-dot", "scaled-dot")
