"""Reads from a jaxpr what its results are made of, for a dry run, which does not run it.

Some results are an input unchanged, and some are small whole numbers that a few operations give, such as a step counter
or a length. `standin.compile_routing` reads this as a program is lowered.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax._src import core

Read = Callable[[int], np.ndarray]
"""Gives the value of the input at a position, or raises LookupError if that is not real."""

Formula = Callable[[Read], np.ndarray]

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat", "checkpoint", "shard_map")
_MOVES = ("sharding_constraint", "reshard", "mesh_cast", "copy", "copy_p", "device_put", "optimization_barrier")
_INSERTS = ("dynamic_update_slice", "scatter")
_MOST_ELEMENTS = 4096
_DEEPEST = 12
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "convert_element_type": np.asarray,
}


@dataclass
class Results:
    """What is known of a program's results, by their positions."""

    inputs: int = 0
    unchanged: dict[int, int] = field(default_factory=dict)
    """The input that a result merely repeats."""

    filled: set[int] = field(default_factory=set)
    """Those that are an input with a part overwritten, as a cache or a stack of weights is."""

    formulas: dict[int, Formula] = field(default_factory=dict)


class _Scope:
    """One jaxpr. `arguments` are what its caller has passed, each with the caller's scope."""

    def __init__(self, jaxpr: Any, arguments: Sequence[tuple["_Scope", Any]] = (), is_manual: bool = False) -> None:
        self.jaxpr, self._arguments, self.is_manual = jaxpr, arguments, is_manual
        self._positions = {id(variable): position for position, variable in enumerate(jaxpr.invars)}
        self._makers = {id(out): (each, n) for each in jaxpr.eqns for n, out in enumerate(each.outvars)}
        self._inner: dict[int, _Scope] = {}

    def source(self, atom: Any) -> tuple["_Scope", Any]:
        """Follows a value through calls and moves, to a literal, an input's position, an equation, or None."""
        scope = self
        while not isinstance(atom, core.Literal):
            if (position := scope._positions.get(id(atom))) is not None:
                if not scope._arguments:
                    return scope, position
                scope, atom = scope._arguments[position]
                continue
            equation, index = scope._makers.get(id(atom), (None, 0))
            if equation is not None and equation.primitive.name in _MOVES:
                atom = equation.invars[index]
            elif equation is not None and (inner := scope._called_by(equation)):
                scope, atom = inner, inner.jaxpr.outvars[index]
            else:
                return scope, equation
        return scope, atom

    def _called_by(self, equation: Any) -> "_Scope | None":
        name = equation.primitive.name
        if name in _CALLS and id(equation) not in self._inner:
            jaxpr = next(iter(core.jaxprs_in_params(equation.params)))
            arguments = [(self, atom) for atom in equation.invars]
            self._inner[id(equation)] = _Scope(jaxpr, arguments, self.is_manual or name == "shard_map")
        return self._inner.get(id(equation))


def _is_small_whole_number(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iub" and aval.size <= _MOST_ELEMENTS


def _formula(scope: _Scope, atom: Any, depth: int = 0) -> Formula | None:
    aval = atom.aval
    if depth > _DEEPEST or not _is_small_whole_number(aval):
        return None
    scope, source = scope.source(atom)
    if isinstance(source, core.Literal):
        return lambda read: np.asarray(source.val, aval.dtype)
    if isinstance(source, int):
        # Within a shard_map, a value of another shape is one shard of the input.
        return (lambda read: read(source)) if scope.jaxpr.invars[source].aval.shape == aval.shape else None
    if source is None or (scope.is_manual and aval.shape):
        return None
    is_spread = source.primitive.name == "broadcast_in_dim" and not source.invars[0].aval.shape
    operation = np.asarray if is_spread else _ARITHMETIC.get(source.primitive.name)
    if operation is None:
        return None
    operands = [formula for each in source.invars if (formula := _formula(scope, each, depth + 1))]
    if len(operands) < len(source.invars):
        return None
    return lambda read: np.broadcast_to(operation(*(each(read) for each in operands)), aval.shape).astype(aval.dtype)


def results_of(jaxpr: Any) -> Results:
    top, results = _Scope(jaxpr), Results(len(jaxpr.invars))
    for position, atom in enumerate(jaxpr.outvars):
        scope, source = top.source(atom)
        is_insertion = hasattr(source, "primitive") and source.primitive.name in _INSERTS
        if isinstance(source, int):
            results.unchanged[position] = source
        elif is_insertion and isinstance(scope.source(source.invars[0])[1], int):
            results.filled.add(position)
        if formula := _formula(top, atom):
            results.formulas[position] = formula
    return results
