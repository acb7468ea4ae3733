"""Makes, in a program's text, the edits that a user would make in its source: a constraint, a sharding, a donation.

This needs the text as JAX writes it for Shardy. The compiler's own parser says whether the result is valid.
"""

import dataclasses
import functools
import itertools
import json
import re

from deskpod.programs.hlo import Op
from deskpod.programs.program import Spec
from deskpod.programs.stablehlo import (
    LOCATION_ALIAS,
    Location,
    attributes_text,
    bracketed,
    parse_attributes,
    split_list,
)
from deskpod.record.programs import LoweredProgram

_MAIN = "func.func public @main"
_MESH = re.compile(r"\s*sdy\.mesh (@\w+) = <\[([^\]]*)\]")
_AXIS = re.compile(r'"([^"]+)"=(\d+)')
_START = re.compile(r'\s*(%\w+) = "?([\w.]+)')
_END = re.compile(r"(tensor<((?:\d+x)*)\w+>) loc\((#loc\d+)\)$")
_LONGEST_END = 400
_CONSTRAINT = "sdy.sharding_constraint"
_ZERO = (" dense<0.000000e+00>", " dense<-0.000000e+00>")
_KEEPS_ZEROS = ("stablehlo.broadcast_in_dim", "stablehlo.convert", _CONSTRAINT)
_CONSTRAINS = ("sharding_constraint", "reshard")
_NAMES = {"dot": "dot_general", "broadcast": "broadcast_in_dim"}  # where StableHLO has another
_FRAMES_COMPARED = 3


class CannotEdit(Exception):
    pass


def _attributes_of(port: str) -> str:
    return port.partition(" loc(")[0].partition(" {")[2].removesuffix("}")


def _with_attribute(port: str, name: str, value: str | None) -> str:
    """For an argument or a result, which is a type, then any attributes, and then any location. None removes it."""
    head, located, location = port.partition(" loc(")
    kind = head.partition(" {")[0]
    attributes = parse_attributes(_attributes_of(port)) | {name: value or ""}
    if value is None:
        del attributes[name]
    return f"{kind} {attributes_text(attributes) if attributes else ''}{located}{location}"


class Editor:
    def __init__(self, program: LoweredProgram) -> None:
        self._program, self._lines = program, program.text.split("\n")
        self._main = next((n for n, line in enumerate(self._lines) if line.lstrip().startswith(_MAIN)), -1)
        if self._main < 0:
            raise CannotEdit("its text has no main function")
        arguments, rest = bracketed(self._lines[self._main].lstrip().removeprefix(_MAIN))
        results, self._after_results = bracketed(rest.removeprefix("-> ")) if rest.startswith("-> (") else ("", rest)
        self._arguments, self._results = split_list(arguments), split_list(results)
        self._pins: dict[int, str] = {}
        self._mesh, self._settings = program.mesh, program.settings

    @functools.cached_property
    def _mesh_line(self) -> tuple[int, str]:
        """Its number, and the mesh's symbol."""
        for number, line in enumerate(self._lines[: self._main]):
            match = _MESH.match(line)
            if match and {name: int(size) for name, size in _AXIS.findall(match[2])} == self._program.mesh:
                return number, match[1]
        raise CannotEdit("shardings can be edited only with the Shardy partitioner and a named mesh")

    def _sharding(self, spec: Spec) -> str:
        dimensions = ("{" + ", ".join(f'"{axis}"' for axis in axes) + "}" for axes in spec)
        return f"<{self._mesh_line[1]}, [{', '.join(dimensions)}]>"

    def shard_argument(self, number: int, spec: Spec) -> None:
        sharding = f"#sdy.sharding{self._sharding(spec)}"
        self._arguments[number] = _with_attribute(self._arguments[number], "sdy.sharding", sharding)

    def axes_named(self, number: int) -> list[str]:
        """In an argument's spec as the job wrote it. The compiler forgets those of one device."""
        sharding = parse_attributes(_attributes_of(self._arguments[number])).get("sdy.sharding", "")
        return re.findall(r'"([^"]+)"', sharding)

    def free_argument(self, number: int) -> None:
        """Leaves its sharding to the compiler, which goes by how it is used."""
        self._sharding(())  # which refuses a text that is not for Shardy
        self._arguments[number] = _with_attribute(self._arguments[number], "sdy.sharding", None)
        free = self._settings.free_inputs
        free = free * len(self._arguments) if len(free) == 1 else free or [False] * len(self._arguments)
        self._settings = dataclasses.replace(self._settings, free_inputs=[*free[:number], True, *free[number + 1 :]])

    def shard_result(self, number: int, spec: Spec) -> None:
        sharding = f"#sdy.sharding{self._sharding(spec)}"
        self._results[number] = _with_attribute(self._results[number], "sdy.sharding", sharding)

    def donate(self, number: int) -> None:
        self._arguments[number] = _with_attribute(self._arguments[number], "jax.buffer_donor", "true")

    def fold_zeros(self) -> None:
        """XLA does not, since zero times infinity is NaN."""
        zeros: set[str] = set()
        for number, line in enumerate(self._lines):
            if not (start := _START.match(line)):
                continue
            result, name = start.groups()
            operands = re.findall(r"%[\w#]+", line[start.end() : start.end() + _LONGEST_END].partition(" : ")[0])
            zero = next((each for each in operands if each in zeros), None)
            if name == "stablehlo.multiply" and zero:
                self._lines[number] = f"{start[0]} {zero}, {zero} : {line.partition(' : ')[2]}"
            if line.startswith(_ZERO, start.end()) or (zero and name in _KEEPS_ZEROS):
                zeros.add(result)
            else:
                zeros.discard(result)  # another function's value of that name may have been one

    def resize_mesh(self, axes: dict[str, int]) -> None:
        number, symbol = self._mesh_line
        sizes = ", ".join(f'"{name}"={size}' for name, size in axes.items())
        self._lines[number], self._mesh = f"  sdy.mesh {symbol} = <[{sizes}]>", axes

    @functools.cached_property
    def _operations(self) -> dict[tuple[object, ...], list[tuple[int, str]]]:
        """The number and the name of each line that makes one array, by that array's shape and the line's stack."""
        aliases = dict(LOCATION_ALIAS.findall(self._program.text))
        found: dict[tuple[object, ...], list[tuple[int, str]]] = {}

        @functools.cache
        def stack(alias: str) -> tuple[tuple[str, int, int], ...]:
            frames = itertools.islice(Location(alias, aliases).frames(), _FRAMES_COMPARED)
            return tuple((frame.file, frame.line, frame.column) for frame in frames)

        for number, line in enumerate(self._lines):
            if (start := _START.match(line)) and (end := _END.search(line[-_LONGEST_END:])):
                shape = tuple(map(int, end[2].split("x")[:-1]))
                found.setdefault((shape, *stack(end[3])), []).append((number, start[2]))
        return found

    @functools.cached_property
    def has_explicit_axes(self) -> bool:
        """JAX then follows each operation with a constraint at the same place."""
        return any(
            name != _CONSTRAINT and following == (number + 1, _CONSTRAINT) and self._is_one_place(number)
            for lines in self._operations.values()
            for (number, name), following in itertools.pairwise(lines)
        )

    def _is_one_place(self, number: int) -> bool:
        first, second = (line.rpartition(" loc(")[2] for line in self._lines[number : number + 2])
        return first == second

    def pin(self, op: Op, spec: Spec) -> bool:
        """Constrains what an operation of the compiler's came from, or changes the constraint that it is.

        False if it is not to be found.
        """
        sharding, stack = self._sharding(spec), [(frame.file, frame.line, frame.column) for frame in op.frames]
        name = _NAMES.get(op.opcode, op.opcode.replace("-", "_"))
        names = (_CONSTRAINT,) if op.primitive in _CONSTRAINS else (f"stablehlo.{name}", "call", "func.call")
        # In a function of its own, the text has only the calls since that function began.
        for depth in range(min(_FRAMES_COMPARED, len(stack)), 0, -1):
            candidates = self._operations.get((op.array().shape, *stack[:depth]), ())
            if numbers := [number for number, own in candidates if own in names]:
                self._pins |= dict.fromkeys(numbers, sharding)
                return True
        return False

    def replace_constraints(self, shape: list[int], before: Spec, after: Spec) -> None:
        """With explicit axes, JAX repeats an argument's sharding on all that is made of it."""
        for key, lines in self._operations.items():
            for number, name in lines if key[0] == tuple(shape) else ():
                if name == _CONSTRAINT and self._sharding(before) in self._lines[number]:
                    self._pins[number] = self._sharding(after)

    def _pinned(self, number: int, sharding: str) -> str:
        line = self._lines[number]
        start, end = _START.match(line), _END.search(line[-_LONGEST_END:])
        assert start and end, "that is how it was found"
        if start[2] == _CONSTRAINT:
            return f"{line.partition(' <')[0]} {sharding} : {end[0]}"
        made = line.replace(start[1], f"%unpinned{number}", 1)
        return f"{made}\n{start[1]} = {_CONSTRAINT} %unpinned{number} {sharding} : {end[0]}"

    def edited(self) -> LoweredProgram:
        lines = list(self._lines)
        for number, sharding in self._pins.items():
            lines[number] = self._pinned(number, sharding)
        results = f" -> ({', '.join(self._results)})" if self._results else ""
        lines[self._main] = f"  {_MAIN}({', '.join(self._arguments)}){results} {self._after_results}"
        edited = dataclasses.replace(self._program, text="\n".join(lines), mesh=self._mesh, settings=self._settings)
        if (ask := edited.partitioner) and self._mesh != self._program.mesh:  # the job's partitioners have its own mesh
            edited.partitioner = lambda question: ask(json.dumps([*json.loads(question), self._mesh]))
        return edited
