"""Follows the sizes that an error names back to the lines that have worked them out, for `refusals`."""

import ast
import itertools
import math
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.messages.table import says
from deskpod.pods import Pod
from deskpod.record.causes import Cause
from deskpod.record.trail_file import Value

_LENGTH_ZERO = re.compile(r"(shapes?:? ?|\d)[(\[](\d+, ?)*0[,)\]]|size (is |of )?0\b|zero")
_EXPECTED_AND_GIVEN = re.compile(r"[Ee]xpected shard shape \(([\d, ]+)\)[^()]*\(([\d, ]+)\)")
_LONGEST_TEXT = 90


def _divisions(visit: Visit) -> list[ast.BinOp]:
    nodes = (node for part in visit.statement.parts for node in ast.walk(part))
    return [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)]


def _whole_number(visit: Visit, node: ast.expr) -> int | None:
    text = ast.unparse(node)
    text = visit.values[text].text if text in visit.values else text
    return int(text) if text.isdecimal() else None


def _remainder(visit: Visit, result: Value, message: str) -> str:
    """Words for a division that has lost something, if the message has what is left."""
    numbers, is_of_nothing = set(map(int, re.findall(r"\b\d{1,12}\b", message))), _LENGTH_ZERO.search(message)
    for node in _divisions(visit):
        size, parts = _whole_number(visit, node.left), _whole_number(visit, node.right)
        if isinstance(node.op, ast.Mod) and not (size and parts and result.text == str(size - size % parts)):
            continue  # it rounds nothing down
        if size and parts and size % parts:
            is_named = size in numbers and {size // parts, size - size % parts} & (numbers - {0, 1})
            if is_named or (size < parts and is_of_nothing):
                return f"{size} does not divide by {parts}"
        elif is_of_nothing and re.fullmatch(r"[(\[]?(\d+, )*0(, \d+)*,?[)\]]?", result.text):
            return "a size is divided by a larger number"
    return ""


def of_uneven_division(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    for name, value, visit in operands.behind(trail, failing):
        if words := _remainder(visit, value, message):
            links = [link_at(visit.statement, hosts, f"`{name}` becomes {value.text[:_LONGEST_TEXT]} here")]
            for given, each, source in operands.behind(trail, visit):
                if source.statement.targets and source.statement not in (visit.statement, failing.statement):
                    links.append(link_at(source.statement, hosts, f"`{given}` is {each.text[:_LONGEST_TEXT]}"))
            fix = (
                f"at line {visit.statement.line}, {words}, and the remainder is lost. Divide a size that is a multiple "
                "of it, choose other sizes, or round up and pad"
            )
            return Cause(links[:3], fix=fix, is_sure_of_fix=True)
    return None


def of_wrong_number_of_parts(trail: Trail, failing: Visit, message: str, hosts: list[int], pod: Pod) -> Cause | None:
    """A part is not as long as JAX expects, since the whole was divided by another number."""
    if not (shapes := _EXPECTED_AND_GIVEN.search(message)):
        return None
    expected, given = (list(map(int, re.findall(r"\d+", shape))) for shape in shapes.groups())
    differing = [pair for pair in zip(expected, given, strict=False) if pair[0] != pair[1]]
    if len(expected) != len(given) or len(differing) != 1 or not differing[0][0]:
        return None
    ((right, wrong),) = differing
    for _, _, visit in operands.behind(trail, failing, through_objects=True):
        read = list(operands.inputs_of(trail, visit, math.inf))
        lengths = {length for _, value, _ in read for length in (value.text, *operands.shape_of(value))}
        for name, value, source in read:
            whole = wrong * int(value.text) if value.text.isdecimal() else 0
            if source and whole > wrong and str(whole) in lengths and not whole % right:
                maker = source.statement
                fix = (
                    f"line {visit.statement.line} cuts {whole} into {value.text} parts of {wrong}, and the sharding "
                    f"wants {whole // right} of {right}. At line {maker.line}, take `{name}` from the size of the mesh "
                    "axes that split this dimension, as with mesh.shape[name]"
                )
                if int(value.text) == pod.devices_per_host and wrong == right * pod.hosts:
                    fix = (
                        f"if these {whole} are this host's own rows, give the global shape at line "
                        f"{failing.statement.line}, with {whole * pod.hosts}. If they are all rows: {fix}"
                    )
                links = [(maker, f"`{name}` becomes {value.text} here"), (visit.statement, "and divides here")]
                return Cause([link_at(each, hosts, note) for each, note in links], fix=fix, is_sure_of_fix=True)
    return None


def _cut_lengths(part: list[str], wholes: list[list[str]], numbers: set[str]) -> set[str]:
    """The lengths of which this shape has a fraction, where `numbers` has both."""
    pairs = (pair for whole in wholes if len(whole) == len(part) for pair in zip(part, whole, strict=True))
    named = ((own, full) for own, full in pairs if own != full and {own, full} <= numbers)
    return {full for own, full in named if int(own) and not int(full) % int(own)}


def _kept_beside_cut(call: Visit, given: dict[str, list[str]], numbers: set[str]) -> tuple[str, int, str] | None:
    """An argument that keeps the length of a dimension, that dimension, and another argument that has it cut."""
    outside = {name: operands.shape_of(call.values[name]) for name in given if name in call.values}
    for name, other in itertools.permutations(outside, 2):
        shapes = outside[name], given[name], outside[other], given[other]
        sides = list(zip(*shapes, strict=False))
        if any(whole != kept and full == part for whole, kept, full, part in sides):
            continue  # that axis may split it elsewhere already
        for dimension, (whole, kept, full, part) in enumerate(sides):
            if whole == kept == full != part and {whole, part} <= numbers:
                return name, dimension, other
    return None


def of_whole_beside_part(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    """In a `shard_map`, an array that is as long as it is outside meets one that is a shard's part."""
    if says(message, "indivisible"):  # no shard has got anything yet
        return None
    statements = {visit.statement for visit in trail.visits}
    if not any("shard_map" in ast.unparse(part) for statement in statements for part in statement.parts):
        return None
    numbers = set(re.findall(r"\d+", message))
    inputs = [*operands.inputs_of(trail, failing, math.inf)]
    behind = [visit for _, _, visit in operands.behind(trail, failing, through_objects=True)]
    inputs += [each for visit in behind for each in operands.inputs_of(trail, visit, visit.number)]
    for call in itertools.islice(failing.outwards(), 1, None):
        outside = [operands.shape_of(value) for value in call.values.values()]
        given = {name: operands.shape_of(value) for name, value, source in inputs if source is call}
        cut = {name: _cut_lengths(shape, outside, numbers) for name, shape in given.items() if shape not in outside}
        lengths = set().union(*cut.values())
        wholes = [name for name, shape in given.items() if shape in outside and lengths.intersection(shape)]
        if not wholes and (kept := _kept_beside_cut(call, given, numbers)):
            name, dimension, other = kept
            setter = trail.setter(call, name)
            fix = (
                f"dimension {dimension} of `{other}` is split among the shards, and that of `{name}` is not. In "
                f"in_specs, split it alike for `{name}`; or give `{name}` that length only inside the shard_map"
            )
            links = [link_at(call.statement, hosts, f"each shard gets all of dimension {dimension} of `{name}`")]
            links += [link_at(setter.statement, hosts, "and that is made here")] if setter else []
            return Cause(links, fix=fix, is_sure_of_fix=True)
        if wholes:
            whole, part = (", ".join(f"`{name}`" for name in names) for names in (wholes, filter(cut.get, cut)))
            fix = (
                f"the arrays that meet at line {failing.statement.line} must be split alike. In in_specs, split the "
                "whole one as the other, wherever it has that dimension. If each shard needs all of it, as of "
                "attention's keys, pass whole what goes with it too"
            )
            note = f"each shard gets all of {whole}, and only a part of {part}"
            return Cause([link_at(call.statement, hosts, note)], fix=fix, is_sure_of_fix=True)
        is_shard_map = any("varying" in value.text for _, value, source in inputs if source is call)
        inside = [each for each in (failing, *behind) if each.number > call.number]
        read = (each for visit in inside for each in operands.inputs_of(trail, visit, math.inf))
        for name, value, source in read if is_shard_map else ():
            if source and source.number < call.number and lengths.intersection(operands.shape_of(value)):
                fix = f"pass `{name}` to the function as an argument, with an entry in in_specs that splits it alike"
                note = f"`{name}` is no argument here, so each shard gets all of it"
                return Cause([link_at(call.statement, hosts, note)], fix=fix, is_sure_of_fix=True)
    return None
