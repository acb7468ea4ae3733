"""Reads what a traced program holds from its jaxpr, before any lowering: its largest array, its work and its kernels.

`standin.compile_routing` decides by this whether a dry run can afford to run it.
"""

import itertools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

from jax._src import core, source_info_util

from deskpod.jaxapi.tracebacks import Calls, calls_of
from deskpod.record import frames

_EQUATIONS_SEARCHED = 64
_KERNELS = ("pallas_call", "mpmd_map", "core_map")


@dataclass
class Outline:
    """The size of a traced program, and the Pallas kernels in it."""

    largest_array: int = 0  # bytes, across all devices
    work: float = 0  # bytes of all results; infinite where a loop has no fixed length
    kernels: list[Calls] = field(default_factory=list)  # where each Pallas kernel is called
    interpreted_kernels: list[Calls] = field(default_factory=list)
    data: int = 0  # bytes of its arguments and results
    operations: int = 0
    has_gradient: bool = False
    empty: set[str] = field(default_factory=set)  # the types of its arguments and results that have no elements


def bytes_of(aval: Any, shape: tuple[int, ...] | None = None) -> int:
    """`shape` is that of one shard."""
    if not hasattr(aval, "dtype"):  # a token
        return 0
    sizes = (size for size in (aval.shape if shape is None else shape) if isinstance(size, int))
    return math.prod(sizes) * int(getattr(aval.dtype, "itemsize", 0))


def _is_backward(name_stack: Any) -> bool:
    """Whether JAX makes this for a gradient, by transposing what the job has written."""
    return any(scope.name == "transpose" and type(scope).__name__ == "Transform" for scope in name_stack.stack)


def wrapped_function(program: Any) -> str:
    """The name of the job's function within one of JAX's wrappers, such as `pmap`. Call it as JAX lowers that."""
    running = {frame.f_code for frame in frames.walk(sys._getframe())}
    jaxprs = [program]
    for equation in itertools.islice((each for jaxpr in jaxprs for each in jaxpr.eqns), _EQUATIONS_SEARCHED):
        jaxprs += core.jaxprs_in_params(equation.params)
        calls = [code for code, _ in calls_of(equation.source_info.traceback)]
        for before, code in itertools.pairwise(calls):
            is_traced = frames.origin_of(before.co_filename) == "jax" and code not in running
            if is_traced and frames.origin_of(code.co_filename) in ("user", "library"):
                return code.co_name
    return ""


def outline_of(program: Any) -> Outline:
    outline = Outline(has_gradient=_is_backward(source_info_util.current_name_stack()))  # as under `grad` of a `jit`
    work_of: dict[int, float] = {}  # a model's layers share one jaxpr

    def sizes(variables: Any) -> int:
        each = [bytes_of(variable.aval) for variable in variables]
        outline.largest_array = max([outline.largest_array, *each])
        return sum(each)

    def visit(jaxpr: Any) -> float:
        if id(jaxpr) not in work_of:
            work_of[id(jaxpr)] = sizes([*jaxpr.invars, *jaxpr.constvars]) + sum(map(visit_equation, jaxpr.eqns))
        return work_of[id(jaxpr)]

    def visit_equation(equation: Any) -> float:
        name, work = equation.primitive.name, sizes(equation.outvars)
        outline.operations += 1
        outline.has_gradient = outline.has_gradient or _is_backward(equation.source_info.name_stack)
        if name in _KERNELS:
            kernels = outline.interpreted_kernels if equation.params.get("interpret") else outline.kernels
            kernels.append(calls_of(equation.source_info.traceback))
            return math.inf
        inner = sum(map(visit, core.jaxprs_in_params(equation.params)))
        rounds = equation.params["length"] if name == "scan" else 1
        return work + inner * max(rounds, 1) if name != "while" and isinstance(rounds, int) else math.inf

    outline.work = visit(program)
    avals = [variable.aval for variable in (*program.invars, *program.outvars)]
    outline.data = sum(map(bytes_of, avals))
    outline.empty = {f"{aval.dtype}{list(aval.shape)}" for aval in avals if 0 in getattr(aval, "shape", ())}
    return outline
