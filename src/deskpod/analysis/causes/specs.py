"""Finds the line on which a spec is written, which may be far from where it is used, as in a table of rules."""

import ast
import math
import re
from collections.abc import Callable, Iterator

from deskpod.analysis.causes import operands
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause, Link
from deskpod.record.statements import Statement
from deskpod.record.trail_file import Value

SPEC = r"P\((?:[^()]|\([^()]*\))*\)"


def _calls(statement: Statement) -> Iterator[ast.Call]:
    for node in (node for part in statement.parts for node in ast.walk(part)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("P", "PS", "PartitionSpec"):
            yield node


def _bare_tuples(trail: Trail, message: str) -> list[tuple[Statement, ast.Tuple]]:
    """Keras and Flax take a spec as a plain tuple, and JAX prints that as it was written."""
    statements = dict.fromkeys(visit.statement for visit in trail.visits)
    nodes = ((each, node) for each in statements for part in each.parts for node in ast.walk(part))
    tuples = ((each, node) for each, node in nodes if isinstance(node, ast.Tuple) and "'" in ast.unparse(node))
    return [(each, node) for each, node in tuples if f"P{ast.unparse(node)}" in message]


def _plain(spec: str) -> str:
    """JAX prints a spec with or without its last Nones."""
    return re.sub(r"(, None)*,?\)$", ")", "P" + spec[spec.index("(") :])


def _specs_in(value: Value) -> list[str]:
    return [_plain(spec) for spec in re.findall(SPEC, f"{value.text} {value.layout}")]


def _is_literal(call: ast.Call) -> bool:
    return not any(isinstance(node, ast.Name) for argument in call.args for node in ast.walk(argument))


def _writers(
    trail: Trail, given: tuple[str, Value, Visit], is_wanted: Callable[[str], bool], hosts: list[int], as_in: str = ""
) -> list[Link]:
    """For the nearest spec that `is_wanted`. Its spelling `as_in` a message tells it from its equals in a table."""
    behind = [given, *operands.behind(trail, given[2], through_objects=True)]
    seen = (spec for _, value, _ in behind for spec in _specs_in(value))
    if not (wanted := next(filter(is_wanted, seen), "")):
        return []
    for _, value, source in behind:
        statement, has_it = source.statement, wanted in _specs_in(value)
        calls = [c for c in _calls(statement) if (_plain(ast.unparse(c)) == wanted if _is_literal(c) else has_it)]
        calls = [call for call in calls if f"({ast.unparse(call).partition('(')[2]}" in as_in] or calls
        if lines := sorted({call.lineno for call in calls}):
            note = f"{wanted} is written here"
            return [Link(statement.file, line, hosts, note, statement.function) for line in lines[:2]]
    return []


def writers_of_refused(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> list[Link]:
    named = {_plain(spec) for spec in re.findall(SPEC, message) if "'" in spec}
    for path, value, setter in operands.inputs_of(trail, failing, math.inf):
        if setter and named.intersection(_specs_in(value)):
            return _writers(trail, (path, value, setter), named.__contains__, hosts, message)
    # No operand has it, as for an out_shardings. If the job has written it in one place only, that is the one.
    statements = {visit.statement for visit in trail.visits}
    calls = [(each, call) for each in statements for call in _calls(each) if _plain(ast.unparse(call)) in named]
    written = calls or _bare_tuples(trail, message)
    if len(written) != 1:
        return []
    ((statement, call),) = written
    return [
        Link(statement.file, call.lineno, hosts, f"{_plain(ast.unparse(call))} is written here", statement.function)
    ]


def of_input(trail: Trail, launch: Visit, name: str, axes: list[str], hosts: list[int]) -> Cause | None:
    """`name` is the function's own, such as `batch['ids']`. The call must have a variable of that name, or that key."""
    words = re.findall(r"\w+", name)
    for path, value, setter in operands.inputs_of(trail, launch, math.inf):
        if setter and (path.rpartition(".")[2] == words[0] or f"'{words[-1]}':" in value.text):
            links = _writers(trail, (path, value, setter), lambda spec: all(f"'{a}'" in spec for a in axes), hosts)
            return Cause(links)
    return None
