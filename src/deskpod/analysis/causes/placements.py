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
from deskpod.record.trail_file import Value

_MAKES_A_MESH = re.compile(r"(^|\.)(Mesh|make_mesh)$")
_SETS_THE_MESH = re.compile(r"(^|\.)(set|use)_mesh$")
_GETS_THE_MESH = re.compile(r"(^|\.)get_(abstract_|concrete_)?mesh$")
_PLACES = re.compile(r"devices\(|device_put|make_array|jnp\.")
_ONE_DEVICE = "one device"


def makes_a_mesh(visit: Visit) -> bool:
    return any(map(_MAKES_A_MESH.search, operands.calls_of(visit)))


def mesh_makers(trail: Trail) -> list[Statement]:
    return list(dict.fromkeys(visit.statement for visit in trail.visits if makes_a_mesh(visit)))


def of_different_devices(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    if not says(message, "meshes-differ"):
        return None
    is_of_one_device = re.search(r"ids \[\d+\]", message) is not None
    if setter := _mesh_in_force(trail, failing) if "context mesh" in message else None:
        if re.search(r"context mesh with device ids \[\d+\]", message):
            return _under_one_device(setter, failing, hosts)
        return _under_a_mesh(trail, setter, failing, is_of_one_device, hosts)
    return _on_one_device(trail, failing, hosts) if is_of_one_device else _two_meshes(trail, hosts)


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
    last = [visit for visit in setter.call if visit.number <= failing.number][-1]
    is_around |= isinstance(getattr(last.statement.node, "value", None), ast.Yield)  # a context manager's
    if "_mesh(None)" in setter.statement.text:
        return False
    return is_around or not isinstance(setter.statement.node, ast.With)


def _mesh_in_force(trail: Trail, failing: Visit) -> Visit | None:
    earlier = (visit for visit in reversed(trail.visits) if visit.number < failing.number)
    setting = (visit for visit in earlier if any(map(_SETS_THE_MESH.search, operands.calls_of(visit))))
    return next((visit for visit in setting if _is_in_force(visit, failing)), None)


def _under_one_device(setter: Visit, failing: Visit, hosts: list[int]) -> Cause:
    around = (each for each in failing.call[: failing.index] if each.statement.encloses(failing.statement))
    entry = next((each for each in around if each in setter.outwards()), setter).statement
    fix = (
        f"line {entry.line} sets a mesh of one device, and line {failing.statement.line} is given an array that lies "
        f"on others. Fetch it before line {entry.line}, with jax.device_get, or make it under this mesh"
    )
    return Cause([link_at(entry, hosts, "a mesh of one device is set here")], fix=fix, is_sure_of_fix=True)


def _is_another_mesh(value: Value, setter: Visit) -> bool:
    return value.text.startswith("mesh(") and value not in setter.values.values()


def _plain_with_around(failing: Visit, setter: Visit) -> Visit | None:
    """A `with mesh:` that was entered since the mesh was set."""
    earlier = (each for visit in failing.outwards() for each in visit.call if each.statement.encloses(visit.statement))
    for visit in (
        each for each in earlier if each.number > setter.number and isinstance(each.statement.node, ast.With)
    ):
        if makes_a_mesh(visit) or any(_is_another_mesh(value, setter) for value in visit.values.values()):
            return visit if "set_mesh" not in visit.statement.text else None
    return None


def _asks_in_a_thread(trail: Trail, setter: Visit) -> Visit | None:
    """Where another thread, which has set no mesh, asks for the current one. No line of the job's has called it."""
    for visit in (each for each in trail.visits if each.number > setter.number):
        if any(_GETS_THE_MESH.search(call) for call in operands.calls_of(visit)):
            callers = list(visit.outwards())
            has_set = any(
                _SETS_THE_MESH.search(c) for each in callers for own in each.call for c in operands.calls_of(own)
            )
            root = callers[-1].call
            own = (
                each for each in trail.visits if each.number >= visit.number and list(each.outwards())[-1].call is root
            )
            if callers[-1].statement.scopes and not has_set and any(_PLACES.search(e.statement.text) for e in own):
                return visit
    return None


def _under_a_mesh(trail: Trail, setter: Visit, failing: Visit, is_of_one_device: bool, hosts: list[int]) -> Cause:
    """While a mesh is set, every operation runs on all of its devices."""
    links = [link_at(setter.statement, hosts, "the mesh is set here")]
    fix = (
        f"line {setter.statement.line} makes every operation run on that whole mesh, and line {failing.statement.line}"
    )
    if asker := _asks_in_a_thread(trail, setter):
        *_, root = asker.outwards()
        links += [
            link_at(root.statement, hosts, "this thread has no mesh"),
            link_at(asker.statement, hosts, "and asks for it"),
        ]
        fix = (
            f"a thread does not inherit the mesh of line {setter.statement.line}. Pass the mesh to what runs at line "
            f"{root.statement.line}, or take jax.sharding.get_mesh() before the thread starts and set it in there"
        )
        return Cause(links, fix=fix, is_sure_of_fix=True)
    if older := _plain_with_around(failing, setter):
        links.append(link_at(older.statement, hosts, "this does not replace it"))
        fix = (
            f"a plain `with mesh` does not replace the mesh that line {setter.statement.line} has set. At line "
            f"{older.statement.line}, write `with jax.set_mesh(...)`"
        )
        return Cause(links, fix=fix, is_sure_of_fix=True)
    if is_of_one_device:
        fix += (
            " works on an array of one device. If that is a piece of a larger array, do this in NumPy before it is put "
            "on its device, or under `with jax.set_mesh(None):`. Otherwise put it on the mesh with jax.device_put"
        )
        return Cause(links, fix=fix, is_sure_of_fix=True)
    own = {visit.statement for _, _, visit in operands.behind(trail, setter, through_objects=True)}
    others = [each for each in mesh_makers(trail) if each not in own and each is not setter.statement]
    links += [link_at(each, hosts, "another mesh is made here") for each in others[:2]]
    fix += (
        " works on another. Put `with jax.set_mesh(...)` for that other mesh around it, or do it outside the first. If "
        "only one mesh is meant, make only one"
    )
    return Cause(links, fix=fix, is_sure_of_fix=True)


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


def of_free_result(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    """A jitted function that the failing line calls, and whose `out_shardings` is written as None."""
    for visit in (each for each in reversed(trail.visits) if re.search(r"out_shardings=None\b", each.statement.text)):
        names = {ast.unparse(target) for target in visit.statement.targets}
        if names.intersection(operands.calls_of(failing)):
            fix = (
                f"at line {visit.statement.line}, give out_shardings=NamedSharding(mesh, P()). None does not "
                "replicate: it leaves the choice to the compiler"
            )
            return Cause([link_at(visit.statement, hosts, "this leaves its result sharded")], fix=fix)
    return None
