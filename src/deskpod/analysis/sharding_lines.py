"""Finds the lines of the job's source on which an argument's sharding is written, which no stack shows.

`tried_fixes` adds them to the lines that place or use the array. They are read from the source, and so are a guess.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence

from deskpod.analysis import places
from deskpod.analysis.costs import CostedProgram
from deskpod.analysis.places import last_name
from deskpod.analysis.user_source import Source
from deskpod.findings import Location

_SPECS = ("P", "PartitionSpec")
_TAKE_ONE = ("out_shardings", "out_sharding", "device", "sharding", "in_specs")
_TAKE_ONE_SECOND = ("device_put", "make_array_from_callback", "with_sharding_constraint", "reshard")
_NOTE = "its sharding is written here"
_MOST_FOLLOWED = 200


def _has_a_spec(node: ast.AST, program: CostedProgram) -> bool:
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and last_name(part.func) in _SPECS:
            return True
        if isinstance(part, ast.Constant) and part.value in program.cost.mesh:
            return True
    return False


def naming(program: CostedProgram, argument: str) -> list[Location]:
    """The entry for it in a table of shardings: one that has a key of its path, beside a spec."""
    for key in reversed(re.findall(r"\['(\w+)'\]|\.(\w+)", argument)):
        for file, source in program.run.sources().items():
            for node in source.nodes():
                if isinstance(node, ast.Constant) and node.value == "".join(key):
                    table = next(source.outwards(node))
                    is_key = isinstance(table, ast.Dict) and node in table.keys
                    entry = table.values[table.keys.index(node)] if isinstance(table, ast.Dict) and is_key else table
                    if (is_key or isinstance(table, ast.Tuple)) and _has_a_spec(entry, program):
                        return [places.line_of(program.run, file, node.lineno, program.hosts, _NOTE)]
    return []


def aliases_of(program: CostedProgram, axis: str) -> list[Location]:
    """The variables that stand for an axis in specs, as in `FSDP = "data"`."""
    return [
        places.line_of(program.run, file, node.lineno, program.hosts, "that axis is chosen here")
        for file, source in program.run.sources().items()
        for node in source.nodes()
        if isinstance(node, ast.Assign | ast.AnnAssign) and getattr(node.value, "value", None) == axis
    ][:1]


def _shardings_given(source: Source, line: int) -> Iterator[ast.AST]:
    for call in (part for each in source.evaluated_at(line) for part in ast.walk(each) if isinstance(part, ast.Call)):
        yield from (keyword.value for keyword in call.keywords if keyword.arg in _TAKE_ONE)
        if last_name(call.func) in _TAKE_ONE_SECOND:
            yield from call.args[1:2]


def _origins(source: Source, node: ast.AST, axes: Collection[str], seen: set[ast.AST]) -> Iterator[ast.expr]:
    """The expressions that decide a sharding: written specs, and calls of code that is not in this file."""
    if node in seen or len(seen) > _MOST_FOLLOWED or not isinstance(node, ast.expr):
        return
    seen.add(node)
    parts: Sequence[ast.AST] = []
    decides = isinstance(node, ast.Call)
    match node:
        case ast.Call(function, arguments) if last_name(function) in _SPECS:
            parts = [each.value for each in arguments if isinstance(each, ast.Starred)]
            decides = not parts
        case ast.Call(function, [_, spec]) if last_name(function) == "NamedSharding":
            parts, decides = [spec], False
        case ast.Call(function, arguments):
            is_given_axes = all(isinstance(each, ast.Constant) and each.value in (*axes, None) for each in arguments)
            parts = [] if is_given_axes else source.results_of(last_name(function))
        case ast.Tuple(elements) | ast.List(elements) | ast.Dict(_, elements):
            parts = elements
        case ast.IfExp(_, first, second):
            parts = [first, second]
        case ast.Subscript(value):
            parts = [value]
        case _:
            parts = source.values_of(node)
    found = [origin for part in parts for origin in _origins(source, part, axes, seen)]
    yield from found or ([node] if decides else [])


def behind(program: CostedProgram, locations: list[Location], unless: Collection[str]) -> list[Location]:
    """Where the shardings are decided that these lines give. Those with no axis come first, and none with `unless`."""
    found: list[tuple[int, Location]] = []
    for file, source in program.run.sources().items():
        for place in (each for each in locations if each.file == places.short_path(program.run, file)):
            given = _shardings_given(source, place.line)
            for origin in (origin for each in given for origin in _origins(source, each, program.cost.mesh, set())):
                written = {part.value for part in ast.walk(origin) if isinstance(part, ast.Constant)}
                axes = written.intersection(program.cost.mesh)
                if not unless or not axes.issuperset(unless):
                    found.append((len(axes), places.line_of(program.run, file, origin.lineno, program.hosts, _NOTE)))
    return places.distinct(place for _, place in sorted(found, key=lambda pair: pair[0]))


def around_use(program: CostedProgram, at: int) -> list[Location]:
    """The `in_specs` of a `shard_map` that is called on the way to a line."""
    for frame in program.cost.stacks[at]:
        source = program.run.source(frame.file)
        node = source.node_at(frame) if source else None
        if source and isinstance(node, ast.Call):
            for part in (part for each in (node.func, *source.values_of(node.func)) for part in ast.walk(each)):
                if isinstance(part, ast.keyword) and part.arg == "in_specs":
                    given = places.line_of(program.run, frame.file, part.lineno, program.hosts, "it is asked for here")
                    return [given, *behind(program, [given], ())[:3]]
    return []
