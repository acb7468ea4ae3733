"""Says why a statement has failed on all hosts alike, from what has gone into it.

Such a job has most often worked on one machine. So this looks for what a pod changes: the counts of devices and hosts,
the meshes, and the shardings that types carry.
"""

import ast
import itertools
import math
import re
from collections import Counter

from deskpod.analysis.causes import (
    counts,
    device_axis,
    donations,
    lengths,
    objects,
    operands,
    placements,
    quoted,
    repeats,
    resharding,
    sizes,
    specs,
)
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.messages.table import says
from deskpod.pods import Pod
from deskpod.record.causes import Cause, Link

_REPLICATES = re.compile(r"(^|[._])replicate$|device_put_replicated")
_ABOUT_RESULTS = re.compile(r"output|result|carry|out_specs|out_shardings|branches|return", re.IGNORECASE)
_COMPARES = re.compile(r"must|expect|match|differ|only|requires?|compatible|too (long|short)", re.IGNORECASE)
_ABOUT_A_NAME = re.compile(r"KeyError|not found|[Uu]nbound|[Uu]nknown|undefined|[Mm]issing|duplicate")
_ABOUT_A_SHAPE = re.compile(r"shape|dimension|size|rank|scalar|more than one element")
_TYPE = re.compile(r"\b((?:b?float|u?int|complex|bool|[fiu]|bf)\d*)\[([^\]]*)\](\{[^}]*\})?")
_SIZES = re.compile(r"[(\[]-?\d+(, -?\d+)+[)\]]")
_LONGEST_TEXT = 90
_MOST_LINKS = 4


def of_refusal(trail: Trail, failing: Visit, message: str, hosts: list[int], pod: Pod) -> Cause:
    cause = _by_its_inputs(trail, failing, message, hosts, pod)
    if cause.is_sure_of_fix:
        return cause
    if _ABOUT_A_SHAPE.search(message):
        cause.fix = cause.fix or device_axis.fix_for_an_axis_more(trail, failing, pod)
    own_test = None if cause.fix else lengths.of_own_test(trail, failing, hosts)
    for more in filter(None, [repeats.of_earlier_success(trail, failing, message, hosts), own_test]):
        if not more.fix and len(cause.links) + len(more.links) > _MOST_LINKS:
            continue
        lines = {link.line for link in more.links}
        cause.links = [*(link for link in cause.links if link.line not in lines), *more.links]
        cause.fix = cause.fix or more.fix
    return cause


def _by_its_inputs(trail: Trail, failing: Visit, message: str, hosts: list[int], pod: Pod) -> Cause:
    arrays = operands.operands_of(trail, operands.guard_of(failing) or failing, message, hosts)
    of_sharding = resharding.fix_for(trail, failing, message)
    found = (
        _fallback(trail, failing, hosts)
        or donations.of_deleted(trail, failing, message, hosts)
        or objects.of_wrong_object(trail, failing, message, hosts)
        or _replicated_twice(trail, message, hosts)
        or placements.of_different_devices(trail, failing, message, hosts)
        or _refused_result(trail, failing, message, hosts)
        or sizes.of_uneven_division(trail, failing, message, hosts)
        or sizes.of_wrong_number_of_parts(trail, failing, message, hosts, pod)
        or device_axis.of_first_axis(trail, failing, message, hosts, pod.devices_per_host)
        or _captured(trail, failing, message, hosts)
        or (None if of_sharding else sizes.of_whole_beside_part(trail, failing, message, hosts))
    )
    if found:
        given = [link for link in arrays if "(...)" not in link.note]
        lines = {link.line for link in found.links}
        found.links = [*(link for link in given[:1] if link.line not in lines), *found.links]
        return found
    arrays += specs.writers_of_refused(trail, failing, message, hosts)
    if by_default := resharding.of_default_axes(trail, message, hosts):
        fixes = filter(None, [by_default.fix, of_sharding])
        return Cause([*by_default.links, *arrays], fix=". To keep them Explicit, ".join(fixes), is_sure_of_fix=True)
    if "Explicit" in message:
        arrays += [link_at(maker, hosts, "a mesh is made here") for maker in placements.mesh_makers(trail)[-2:]]
    if "flax/core/spmd.py" in message:
        arrays += _stackers(trail, hosts)
    if says(message, "indivisible"):
        arrays += _mesh_shape(trail, message, hosts)
    if of_sharding:
        return Cause(arrays, fix=of_sharding, is_sure_of_fix=True)
    arrays += _names(trail, failing, message, hosts) or quoted.links_for(trail, failing, message, hosts)
    message = re.sub(r"ids \[[^\]]*\]", "", message)  # those of devices are no sizes
    numbers = counts.of_numbers(trail, failing, message, hosts, pod)
    if length := lengths.of_lengths(trail, failing, message, hosts, pod.hosts):
        if length.is_sure_of_fix:
            return length
        lines = {link.line for link in length.links}
        counted = numbers.links if numbers.fix or not length.fix else []
        others = [link for link in (*arrays[:1], *counted, *arrays[1:]) if link.line not in lines]
        return Cause([*others, *length.links], fix=numbers.fix or length.fix, size=length.size)
    if numbers.fix or not any("P(" in link.note for link in arrays):
        return Cause([*arrays, *numbers.links], fix=numbers.fix)
    return Cause(arrays)


def _handled(visit: Visit) -> str:
    """The exception in whose handler a visit is, if it is in one."""
    for earlier in reversed(visit.call[: visit.index + 1]):
        if isinstance(earlier.statement.node, ast.ExceptHandler) and earlier.statement.encloses(visit.statement):
            return earlier.caught
    return ""


def _fallback(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    """A number that the job has taken in place of one that it failed to get."""
    for name, value, visit in operands.behind(trail, failing):
        error = _handled(visit) if value.text.isdecimal() else ""
        if error and not error.startswith(("ImportError", "ModuleNotFoundError")):
            note = f"`{name}` falls back to {value.text} here, after {error.partition(':')[0]}"
            fix = (
                f"mend the error that the handler at line {visit.statement.line} hides, so that it is not taken. A "
                "count of devices or hosts is known only after jax.distributed.initialize()"
            )
            return Cause([link_at(visit.statement, hosts, note)], fix=fix, is_sure_of_fix=True)
    return None


def _captured(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    """The variable by which an array has come into a `shard_map` that does not take it as an argument."""
    for visit in failing.outwards() if says(message, "captured-by-shard-map") else ():
        for name, value, source in operands.inputs_of(trail, visit, math.inf):
            is_from_outside = source and visit.caller and source.number < visit.caller.number
            if is_from_outside and operands.is_named_in(value, message):
                fix = (
                    f"make `{name}` a parameter of {visit.statement.function}, and pass it through the shard_map with "
                    "an entry in in_specs: P() gives each shard all of it"
                )
                link = link_at(visit.statement, hosts, f"`{name}` is captured from outside here")
                return Cause([link], fix=fix, is_sure_of_fix=True)
    return None


def _names(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> list[Link]:
    """Where the job has written a name that the message quotes, such as an axis's or a key."""
    if not _ABOUT_A_NAME.search(message):
        return []
    mentions = Counter(re.findall(r"""['"]([\w./-]+)['"]""", message))
    # A name that is also among those which the message offers is not the unknown one.
    offered = {name for name, count in mentions.items() if count > 1} if "not found in" in message else set()
    names = mentions.keys() - offered
    for _, _, visit in operands.behind(trail, failing):
        nodes = (node for part in visit.statement.parts for node in ast.walk(part))
        written = [node.value for node in nodes if isinstance(node, ast.Constant) and node.value in names]
        if written and not placements.makes_a_mesh(visit):
            return [link_at(visit.statement, hosts, f"{written[0]!r} is written here")]
    return []


def _replicated_twice(trail: Trail, message: str, hosts: list[int]) -> Cause | None:
    """A shape that is another with an axis more in front, in a job that gives its state such an axis for `pmap`."""
    shapes = [tuple(re.findall(r"\d+", shape)) for shape in re.findall(r"[(\[]([\d, ]+)[)\]]", message)]
    calls = {each.statement: None for each in trail.visits if any(map(_REPLICATES.search, operands.calls_of(each)))}
    outermost = [statement for statement in calls if not _REPLICATES.search(statement.function)]
    if not outermost or not any(len(shape) > 1 and shape[1:] in shapes for shape in shapes):
        return None
    fix = (
        "an array has one axis of devices too many. Replicate the state exactly once on every path to the step, and "
        "unreplicate it before it is saved, used outside pmap or replicated again"
    )
    links = [link_at(statement, hosts, "this adds an axis of devices") for statement in outermost[:3]]
    return Cause(links, fix=fix, is_sure_of_fix=True)


def _stackers(trail: Trail, hosts: list[int]) -> list[Link]:
    """Where NNX gives variables a dimension more, and their sharding no name for it."""
    statements = dict.fromkeys(visit.statement for visit in trail.visits)
    stacking = (each for each in statements if re.search(r"nnx\.(vmap|scan)\b", each.text))
    return [link_at(each, hosts, "this stacks variables") for each in stacking if "metadata" not in each.text][:2]


def _mesh_shape(trail: Trail, message: str, hosts: list[int]) -> list[Link]:
    """Where the sizes of the mesh in a message are chosen. Its axes' names tell it from others."""
    axes, makers = re.findall(r"'(\w+)': \d", message), placements.mesh_makers(trail)

    def names_them(visit: Visit) -> bool:
        texts = [*map(ast.unparse, visit.statement.parts), *(value.text for value in visit.values.values())]
        return all(any(repr(axis) in text for text in texts) for axis in axes)

    fitting = {visit.statement: visit for visit in trail.visits if visit.statement in makers and names_them(visit)}
    if len(fitting) != 1:
        return []
    (made,) = fitting.values()
    shapes = (each for each in operands.behind(trail, made) if _SIZES.fullmatch(each[1].text))
    for name, value, visit in list(shapes)[-1:]:
        return [link_at(visit.statement, hosts, f"`{name}`, which is {value.text}, shapes the mesh")]
    return [link_at(made.statement, hosts, "the mesh gets its shape here")]


def _refused_result(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> Cause | None:
    """JAX has called a function of the user's, as for a loop's body or a gradient's rule, and refuses what it gives."""
    last = next(iter(failing.results(math.inf)[::-1]), None)
    called = {call.rpartition(".")[2] for call in operands.calls_of(failing)}
    is_refused = _ABOUT_RESULTS.search(message) and _COMPARES.search(message)
    if last is None or last.result is None or last.statement.function in called or not is_refused:
        return None
    note = f"JAX refuses what this returns: {last.result.text[:_LONGEST_TEXT]}"
    fix = _fix_for_types(message, last.statement.line)
    links = [link_at(last.statement, hosts, note)]
    # The message names the part at fault, as in data['factor'].
    keys = re.findall(r"\['(\w+)'\]|\w\.(\w+) has type", message)
    for path in (path for pair in keys[:1] for path in pair if path in last.values):
        if (setter := trail.setter(last, path)) and setter is not last.caller:
            maker = next(reversed(setter.results(math.inf)), setter)
            links.append(link_at(maker.statement, hosts, f"`{path}` becomes {last.values[path].text[:_LONGEST_TEXT]}"))
    return Cause(links, fix=fix, is_sure_of_fix=bool(fix))


def _fix_for_types(message: str, line: int) -> str:
    """JAX names two types that should be equal."""
    for one, other in itertools.pairwise(_TYPE.finditer(message)):
        shapes = [re.sub(r"@(\([^)]*\)|\w+)", "", each[2]) for each in (one, other)]
        if one[0] == other[0]:
            continue
        if shapes[0] != shapes[1]:
            how = "shape. Inside shard_map a shape is one shard's, and outside it the whole array's"
        elif one[1] != other[1]:
            how = "dtype: cast it with astype"
        elif one[2] != other[2]:
            how = "sharding: jax.reshard one to jax.typeof(other).sharding"
            how += ", or begin with jnp.zeros_like of the other" if "carry" in message else ""
        else:
            how = "the axes along which they vary: mark the one that does not with jax.lax.pcast(x, axis, to='varying')"
            how += "" if "carry" in message else ", or reduce the other with jax.lax.psum"
        subject = "the loop's first carry" if "carry" in message else "what JAX expects"
        return f"give {subject} and the result at line {line} one type. {one[0]} and {other[0]} differ in {how}"
    return ""
