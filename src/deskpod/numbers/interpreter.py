"""Interprets a jaxpr. Inside a `shard_map` a value has a part for each shard, and each operation runs on every part.

Each operation is compiled alone, so neither the partitioner nor any fusion has a part in the result. Values are NumPy
arrays, and a typed key is the array inside it.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from deskpod.jaxapi.jaxprs import is_literal, is_mutable
from deskpod.numbers import collectives
from deskpod.numbers.collectives import Lane
from deskpod.support.unnoticed import time

_CALLS = ("jit", "pjit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_PLACE_ON_A_MESH = ("sharding_constraint", "reshard", "mesh_cast")
_ONLY_PLACE = (
    *(*_PLACE_ON_A_MESH, "device_put", "layout_constraint", "relayout", "name", "stage"),
    *("pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast", "optimization_barrier", "copy"),
)
_NOT_REPEATABLE = {
    "callback": "a callback, which would run twice",
    "ffi_call": "a call of native code",
    "approx_top_k": "approx_top_k, which may differ by layout",
    "rng_": "the rbg generator, whose bits differ by layout",
    "pallas_call": "a Pallas kernel",
    "call_exported": "an exported function",
}


@dataclass(eq=False)
class Value:
    parts: list[np.ndarray]  # shards that are known to agree share one object
    note: Any = None
    """Whatever a subclass knows of it."""

    def of(self, numbers: Sequence[int]) -> "Value":
        return Value([self.parts[number] for number in numbers], self.note)


@contextlib.contextmanager
def without_the_jobs_settings() -> Iterator[None]:
    """The job's mesh, device and guards would still apply. A thread cannot be started while Python exits."""
    no_mesh = jax.sharding.Mesh(np.empty((), object), ())
    with (
        jax.set_mesh(no_mesh),
        jax.default_device(jax.local_devices()[0]),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(False),
        jax.log_compiles(False),
    ):
        yield


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def epsilon(dtype: Any) -> float:
    return float(jax.numpy.finfo(dtype).eps)


def _to_numpy(value: Any, aval: Any) -> np.ndarray:
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        raise NotImplementedError("a captured array that is sharded")
    return np.asarray(getattr(value, "_base_array", value), None if is_key(aval) else aval.dtype)


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _split(spec: Any) -> Sequence[Any]:
    """JAX refuses to iterate over a spec with reduced or unreduced axes."""
    return tuple(getattr(spec, "partitions", spec))


def _where_rows(chosen: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(chosen.reshape(chosen.shape + (1,) * (new.ndim - chosen.ndim)), new, old)


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {atom for atom in atoms if not is_literal(atom)}


def _involves_devices(value: Any) -> bool:
    """Whether an equation's parameters hold a jaxpr that names a mesh or its axes."""
    if isinstance(value, dict | tuple | list):
        return any(map(_involves_devices, value.values() if isinstance(value, dict) else value))
    return any(
        each.primitive.name in ("shard_map", "axis_index", *_PLACE_ON_A_MESH, *collectives.NAMES)
        or _involves_devices(each.params)
        for each in getattr(getattr(value, "jaxpr", value), "eqns", ())
    )


class Interpreter:
    """Raises NotImplementedError for what it cannot run, and TimeoutError past its deadline."""

    def __init__(self, deadline: float, fixes_bits: bool = False) -> None:
        self._deadline = deadline
        self.under_way: list[Any] = []
        """The equation that is running, after the calls and loops that it is in."""

        self._fixes_bits = fixes_bits
        """Whether a shard's random bits are one constant, so that they do not depend on its shape or its key."""

    def __call__(self, closed: Any, arrays: Sequence[np.ndarray]) -> list[Value]:
        return self.run(closed, [self.entering(number, array) for number, array in enumerate(arrays)], [{}])

    def entering(self, number: int, array: np.ndarray) -> Value:
        return Value([array])

    def computed(self, equation: Any, inputs: list[Value], outputs: list[Value], lanes: list[Lane]) -> None:
        """Hears each operation that is no call or loop, and may change its outputs."""

    def entering_shards(self, value: Value, axes: list[list[str]]) -> Any:
        """Gives the note for a `shard_map`'s input. `axes` are those that split each of its dimensions."""
        return value.note

    def leaving_shards(self, equation: Any, value: Value, copies: list[np.ndarray]) -> None:
        """Hears of a `shard_map`'s result, with those of its parts that are declared to be equal."""

    def join_notes(self, values: Sequence[Value]) -> Any:
        return None

    def run(self, closed: Any, inputs: Sequence[Value], lanes: list[Lane]) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(inputs) :], inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            known[variable] = Value([_to_numpy(constant, variable.aval)] * len(lanes))

        def read(atom: Any) -> Value:
            return Value([_to_numpy(atom.val, atom.aval)] * len(lanes)) if is_literal(atom) else known[atom]

        # What no result needs is left out, as the compiler does. An input that only such code uses was never captured.
        last_uses: dict[Any, Any] = dict.fromkeys(_variables(jaxpr.outvars))
        needed = []
        for equation in reversed(jaxpr.eqns):
            if any(variable in last_uses for variable in equation.outvars):
                needed.append(equation)
                for variable in _variables(equation.invars):
                    last_uses.setdefault(variable, equation)
        for equation in reversed(needed):
            if time.monotonic() > self._deadline:
                raise TimeoutError
            outputs = self._step(equation, list(map(read, equation.invars)), lanes)
            known.update(zip(equation.outvars, outputs, strict=True))
            for variable in _variables(equation.invars):
                if last_uses[variable] is equation:
                    del known[variable]
        return list(map(read, jaxpr.outvars))

    def _step(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        self.under_way.append(equation)
        try:
            return self._dispatch(equation, inputs, lanes)
        finally:
            self.under_way.pop()

    def _dispatch(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS or name == "custom_partitioning":
            inner = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            return self.run(inner, inputs, lanes)
        if name in _ONLY_PLACE:
            return inputs
        if any(is_mutable(atom.aval) for atom in (*equation.invars, *equation.outvars)):
            raise NotImplementedError("a mutable array")
        if why := next((why for word, why in _NOT_REPEATABLE.items() if word in name), None):
            raise NotImplementedError(why)
        if flow := {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard}.get(name):
            return flow(equation, inputs, lanes)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            first, given = lengths.matvec + lengths.vecmat, inputs[sum(lengths) :]
            return self.run(params["jaxprs"].solve, [*inputs[first : first + lengths.solve], *given], lanes)
        if _involves_devices(params):  # JAX would launch it on the job's mesh, and wait for the other hosts
            raise NotImplementedError(f"a sharded computation inside {name}")
        if name in collectives.NAMES:
            outputs = [Value(collectives.run(name, params, value.parts, lanes)) for value in inputs]
        elif name == "axis_index":
            axes = collectives.axes_of(params)
            outputs = [Value([np.array(collectives.position(lane, axes)[0], np.int32) for lane in lanes])]
        else:
            outputs = self._on_each_part(equation, inputs, lanes)
        self.computed(equation, inputs, outputs, lanes)
        return outputs

    def _on_each_part(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        done: dict[tuple[int, ...], list[np.ndarray]] = {}
        results = []
        for number in range(len(lanes)):
            arrays = [value.parts[number] for value in inputs]
            if (key := tuple(map(id, arrays))) not in done:
                done[key] = self._bind(equation, arrays, is_in_shard=bool(lanes[0]))
            results.append(done[key])
        return [Value(list(parts)) for parts in zip(*results, strict=True)]

    def _bind(self, equation: Any, arrays: list[np.ndarray], is_in_shard: bool) -> list[np.ndarray]:
        primitive, avals = equation.primitive, [variable.aval for variable in equation.outvars]
        if primitive.name == "random_bits" and is_in_shard and self._fixes_bits:
            return [np.full(avals[0].shape, np.iinfo(avals[0].dtype).max // 3, avals[0].dtype)]
        if primitive.name == "random_bits" and "rbg" in str(equation.invars[0].aval.dtype):
            raise NotImplementedError(_NOT_REPEATABLE["rng_"])
        operands = [
            jax.random.wrap_key_data(array, impl=atom.aval.dtype._impl) if is_key(atom.aval) else array
            for array, atom in zip(arrays, equation.invars, strict=True)
        ]
        params = {key: None if key in ("sharding", "out_sharding") else value for key, value in equation.params.items()}
        try:
            results = primitive.bind(*operands, **params)
        except NotImplementedError:  # a job's own primitive may have only a lowering
            results = jax.jit(functools.partial(primitive.bind, **params))(*operands)
        return list(map(_to_numpy, results if primitive.multiple_results else [results], avals))

    def _scan(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        params, length = equation.params, equation.params["length"]
        has_counts = "num_carry" in params
        fixed, carried = (
            (params["num_consts"], params["num_carry"]) if has_counts else map(len, params["ft_in"].unpack()[:2])
        )
        state, steps = inputs[fixed : fixed + carried], {}
        if not length:
            avals = [each.aval for each in equation.outvars[carried:]]
            if any(map(is_key, avals)):
                raise NotImplementedError("an empty scan that gives keys")
            note = self.join_notes(inputs)
            return [*state, *(Value([np.zeros(aval.shape, aval.dtype)] * len(lanes), note) for aval in avals)]
        for index in range(length)[:: -1 if params["reverse"] else 1]:
            rows = [
                Value(on_each(operator.itemgetter((index, ...)), value.parts), value.note)
                for value in inputs[fixed + carried :]
            ]
            outputs = self.run(params["jaxpr"], [*inputs[:fixed], *state, *rows], lanes)
            state, steps[index] = outputs[:carried], outputs[carried:]
        columns = zip(*(steps[index] for index in range(length)), strict=True)
        stacked = (
            Value(on_each(lambda *parts: np.stack(parts), *(v.parts for v in c)), self.join_notes(c)) for c in columns
        )
        return [*state, *stacked]

    def _on_some(
        self, closed: Any, inputs: list[Value], lanes: list[Lane], numbers: list[int], into: list[Value]
    ) -> list[Value]:
        """Runs on these shards, while the others keep their parts of `into`."""
        outputs = self.run(closed, [value.of(numbers) for value in inputs], [lanes[number] for number in numbers])
        if len(numbers) == len(lanes):
            return outputs
        merged = []
        for output, earlier in itertools.zip_longest(outputs, into):
            parts = dict(zip(numbers, output.parts, strict=True))
            rest = earlier.parts if earlier else output.parts[:1] * len(lanes)
            merged.append(
                Value([parts.get(n, part) for n, part in enumerate(rest)], self.join_notes([output, earlier or output]))
            )
        return merged

    def _while(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = inputs[second:]
        while True:
            (goes_on,) = self.run(params["cond_jaxpr"], [*inputs[:first], *state], lanes)
            if not (numbers := [number for number, part in enumerate(goes_on.parts) if part.any()]):
                return state
            following = self._on_some(params["body_jaxpr"], [*inputs[first:second], *state], lanes, numbers, state)
            if goes_on.parts[0].ndim:  # under vmap, the rows that have finished stay as they are
                pairs = zip(following, state, strict=True)
                following = [
                    Value(on_each(_where_rows, goes_on.parts, new.parts, old.parts), new.note) for new, old in pairs
                ]
            state = following

    def _cond(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        branches, outputs = equation.params["branches"], list[Value]()
        chosen = [min(max(int(part), 0), len(branches) - 1) for part in inputs[0].parts]
        for index in sorted(set(chosen)):
            numbers = [number for number, own in enumerate(chosen) if own == index]
            outputs = self._on_some(branches[index], inputs[1:], lanes, numbers, outputs)
        return outputs

    def _shard(self, equation: Any, inputs: list[Value], lanes: list[Lane]) -> list[Value]:
        params, sizes = equation.params, equation.params["mesh"].shape
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        axes = [axis for axis in sizes if axis in manual and axis not in lanes[0]]
        places = [
            {axis: (index, sizes[axis]) for axis, index in zip(axes, indices, strict=True)}
            for indices in itertools.product(*(range(sizes[axis]) for axis in axes))
        ]

        def block(spec: Any, place: Lane) -> tuple[tuple[int, int], ...]:
            return tuple(collectives.position(place, [a for a in _names(entry) if a in axes]) for entry in _split(spec))

        def term(spec: Any, place: Lane) -> int:
            """Which of the terms whose sum an unreduced array is. Outside a `shard_map`, a value is that sum."""
            return collectives.position(place, [a for a in axes if a in getattr(spec, "unreduced", ())])[0]

        def split(value: Value, spec: Any) -> Value:
            blocks = [block(spec, place) for place in places]
            cuts = {(id(part), each): part[_index(each, part.shape)] for part in value.parts for each in blocks}
            parts = [cuts[id(part), each] for part in value.parts for each in blocks]
            terms = zip(parts, itertools.cycle(term(spec, place) for place in places))
            along = [[a for a in _names(entry) if a in axes and sizes[a] > 1] for entry in _split(spec)]
            return Value([np.zeros_like(part) if n else part for part, n in terms], self.entering_shards(value, along))

        def join(value: Value, spec: Any, start: int) -> np.ndarray:
            copies: dict[tuple[tuple[tuple[int, int], ...], int], list[np.ndarray]] = {}
            for place, part in zip(places, value.parts[start:], strict=False):
                copies.setdefault((block(spec, place), term(spec, place)), []).append(part)
            counts = [count for _, count in block(spec, places[0])]
            shape = [side * count for side, count in itertools.zip_longest(part.shape, counts, fillvalue=1)]
            whole = np.empty(shape, part.dtype)
            for (each, number), parts in copies.items():
                whole[_index(each, shape)] = whole[_index(each, shape)] + parts[0] if number else parts[0]
                self.leaving_shards(equation, value, parts)
            return whole

        inner: list[Lane] = [{**lane, **place} for lane in lanes for place in places]
        outputs = self.run(params["jaxpr"], list(map(split, inputs, params["in_specs"])), inner)
        starts = range(0, len(inner), len(places))
        return [
            Value([join(v, spec, n) for n in starts], v.note)
            for v, spec in zip(outputs, params["out_specs"], strict=True)
        ]


def _index(block: tuple[tuple[int, int], ...], shape: Sequence[int]) -> tuple[Any, ...]:
    pairs = zip(block, shape, strict=False)
    return *(slice(own * side // count, (own + 1) * side // count) for (own, count), side in pairs), ...


def on_each(function: Callable[..., np.ndarray], *values: list[np.ndarray]) -> list[np.ndarray]:
    """Calls a function for each shard, and only once for those that share their parts."""
    done: dict[tuple[int, ...], np.ndarray] = {}
    for parts in zip(*values, strict=True):
        if (key := tuple(map(id, parts))) not in done:
            done[key] = function(*parts)
    return [done[tuple(map(id, parts))] for parts in zip(*values, strict=True)]
