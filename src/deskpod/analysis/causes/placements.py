"""Says why arrays that lie on different devices have met in one computation."""

import ast
import math
import re

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.messages.table import says
from deskpod.record.causes import Cause
from deskpod.record.statements import Statement

_MAKES_A_MESH = re.compile(r"(^|\.)(Mesh|make_mesh)$")
_SETS_THE_MESH = re.compile(r"(^|\.)(set|use)_mesh$")
_ONE_DEVICE = "one device"


def makes_a_mesh(visit: Visit) -> bool:
    return any(map(_MAKES_A_MESH.search, operands.calls_of(visit)))


def mesh_makers(trail: Trail) -> list[Statement]:
    return list(dict.fromkeys(visit.statement for visit in trail.visits if makes_a_mesh(visit)))


def of_different_devices(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    if not says(message, "meshes-differ"):
        return None
    if not re.search(r"ids \[\d+\]", message):
        return _two_meshes(trail, hosts)
    return _under_a_mesh(trail, failing, message, hosts) or _on_one_device(trail, failing, hosts)


def _two_meshes(trail: Trail, hosts: list[int]) -> Cause | None:
    makers = mesh_makers(trail)
    if len(makers) != 2:
        return None
    first, second = makers
    links = [link_at(second, hosts, "a second mesh is made here"), link_at(first, hosts, "the first is made here")]
    fix = (
        f"use the mesh of line {first.line} at line {second.line} too, with its axis names. If two are needed, give "
        "both the same devices in the same order, and move arrays between them with jax.device_put"
    )
    return Cause(links, fix=fix, is_sure_of_fix=True)


def _is_in_force(setter: Visit, failing: Visit) -> bool:
    is_around = any(setter.statement.encloses(visit.statement) for visit in failing.outwards())
    if "_mesh(None)" in setter.statement.text:
        return False
    return is_around or not isinstance(setter.statement.node, ast.With)


def _under_a_mesh(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    """While a mesh is set, every operation runs on all of its devices."""
    earlier = (visit for visit in reversed(trail.visits) if visit.number < failing.number)
    setting = (visit for visit in earlier if any(map(_SETS_THE_MESH.search, operands.calls_of(visit))))
    in_force = (visit for visit in setting if _is_in_force(visit, failing))
    if "context mesh" not in message or not (setter := next(in_force, None)):
        return None
    fix = (
        f"line {setter.statement.line} makes every operation run on the whole mesh, and line {failing.statement.line} "
        "works on an array of one device. If that is a piece of a larger array, do this in NumPy before it is put on "
        "its device, or under `with jax.set_mesh(None):`. Otherwise put it on the mesh with jax.device_put"
    )
    return Cause([link_at(setter.statement, hosts, "the mesh is set here")], fix=fix, is_sure_of_fix=True)


def _on_one_device(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    """The line that has put an operand there, and any test that has let it come this far as it is."""
    inputs = operands.inputs_of(trail, failing, math.inf)
    name, value, source = next((each for each in inputs if each[1].layout == _ONE_DEVICE), ("", None, None))
    if value is None or source is None:
        return None
    way = operands.way_to_maker(trail, value, source, source.end_for(failing))
    links = [link_at(way[-1].statement, hosts, f"`{name}` is put on one device here")]
    fix = (
        f"make `{name}` an array on the mesh. If it is each host's own part, use "
        "jax.make_array_from_process_local_data or make_array_from_single_device_arrays; if it is the same on all "
        "hosts, jax.device_put(x, NamedSharding(mesh, P()))"
    )
    handed_on = [each for visit in way for each in (visit, *visit.results(math.inf)) if each.result]
    for visit in (each for each in handed_on if each.result and each.result.layout == _ONE_DEVICE):
        tests = (each for each in visit.call[: visit.index] if isinstance(each.statement.node, ast.If))
        if test := next((each for each in tests if each.statement.encloses(visit.statement)), None):
            links.append(link_at(test.statement, hosts, "this test lets it through on that device"))
            fix = f"see whether the test at line {test.statement.line} should hold here. In any case, {fix}"
            break
    return Cause(links, fix=fix, is_sure_of_fix=True)
