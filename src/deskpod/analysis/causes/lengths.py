"""Follows each length that an error is about back to the statement in which it first appears.

A job that has worked on one machine meets nothing new on a pod but its counts of devices and hosts. So where two
lengths clash, it matters which of them follows such a count, and which is fixed.
"""

import ast
import itertools
import math
import re
from typing import NamedTuple

from deskpod.analysis.causes import counts, operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause, Link
from deskpod.record.trail_file import Value

_SHAPE = re.compile(r"[(\[]((?:\d{1,12}(?:@\w+)?, ?)*\d{1,12}(?:@\w+)?),?[)\]]")
_NAMES_AN_AXIS = ("axis", "axes", "in_axes", "out_axes", "donate_argnums", "static_argnums")
_MOST_VISITS = 100


class Origin(NamedTuple):
    length: int
    visit: Visit
    name: str  # of the variable that has the length, if it is a plain number there
    count_of_pod: tuple[str, Visit] | None  # that it follows, and where that is asked for

    @property
    def line(self) -> int:
        return self.visit.statement.line


def _is_an_object(value: Value) -> bool:
    """One that the trail cannot look into, such as a library's loader."""
    return not value.digest and not value.layout and not operands.shape_of(value)


def _has(value: Value, length: int) -> bool:
    if re.fullmatch(r"\['.*'\]", value.text):  # such as a batch of prompts
        return value.text.count("', '") + 1 == length
    is_numbers = re.fullmatch(r"[(\[]?[\d, ]+[)\]]?", value.text)
    texts = [value.text] if is_numbers else re.findall(r"[\w>]\[([\d,]+)\]", value.text)
    return any(str(length) in re.findall(r"\d+", text) for text in texts)


def _is_written(visit: Visit, length: int) -> bool:
    nodes = [node for part in visit.statement.parts for node in ast.walk(part)]
    indices = [part for node in nodes if isinstance(node, ast.Subscript) for part in ast.walk(node.slice)]
    if length == 1 and any(ast.unparse(part).endswith(("None", "newaxis")) for part in indices):
        return True
    others = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg in _NAMES_AN_AXIS]
    others += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    others += [node.operand for node in nodes if isinstance(node, ast.UnaryOp)]
    skipped = {inner for node in others for inner in ast.walk(node)}
    return any(isinstance(node, ast.Constant) and repr(node.value) == str(length) for node in set(nodes) - skipped)


def _carrier(trail: Trail, visit: Visit, end: float, length: int) -> tuple[str, Value, Visit, float] | None:
    """The nearest input that has the length, also behind an object. Last comes the end of what its source saw."""
    pending = [(visit, end)]
    for user, before in itertools.islice(pending, _MOST_VISITS):
        for name, value, source in operands.inputs_of(trail, user, before):
            if source is None:
                continue
            seen_until = source.end_for(user)
            if _has(value, length) and not (source.statement.is_loop and value.text.isdecimal()):  # not a step's number
                return name, value, source, seen_until
            if _is_an_object(value) and (source, seen_until) not in pending:
                pending.append((source, seen_until))
        # A lambda's body is no statement, so what it has captured is read where it is made.
        makers = (trail.setter(user, path) for path, value in user.values.items() if not value.text)
        pending += [(each, user.number) for each in makers if each and "lambda" in each.statement.text]
        if user is visit and (_is_written(user, length) or counts.count_in(user)):
            break
        if _is_written(user, length):
            return "", Value(""), user, before
    return None


def origin_of(trail: Trail, failing: Visit, length: int, path: str = "") -> Origin | None:
    """`path` is the variable that has it at the failing statement, if that is known."""
    visit, end, name = failing, math.inf, ""
    if path and (setter := trail.setter(failing, path)):
        visit, end, name = setter, failing.number, path if failing.values[path].text.isdecimal() else ""
    for _ in range(_MOST_VISITS):
        if (name and _is_written(visit, length)) or not (carrier := _carrier(trail, visit, end, length)):
            break
        path, value, visit, end = carrier
        name = path if value.text.isdecimal() else ""
    if _is_written(visit, length):
        return Origin(length, visit, name, None)
    count = counts.count_behind(trail, visit, end)
    return Origin(length, visit, name, count) if count or visit is not failing else None


def _disputed(message: str) -> list[list[int]]:
    """The lengths that a message may be about, the likeliest first: its sizes, and where two of its shapes differ."""
    message = re.sub(r"device ids \[[^\]]*\]", "", message)
    sizes = list(dict.fromkeys(map(int, re.findall(r"size (?:is |of )?(\d{1,12})\b", message))))
    shapes = [[int(each) for each in re.findall(r"(?<![@\w])\d+", shape)] for shape in _SHAPE.findall(message)]
    alike = (pair for pair in itertools.combinations(shapes, 2) if len(pair[0]) == len(pair[1]))
    differing = ([one, other] for pair in alike for one, other in zip(*pair, strict=True) if one != other)
    return [sizes[:2], next(differing, [])]


def link_to(origin: Origin, hosts: list[int]) -> Link:
    if origin.name and not origin.name.endswith("(...)"):
        return link_at(origin.visit.statement, hosts, f"`{origin.name}` becomes {origin.length} here")
    return link_at(origin.visit.statement, hosts, f"the length {origin.length} first appears here")


def _escaped(trail: Trail, failing: Visit, origins: list[Origin], hosts: list[int]) -> Cause | None:
    """A shard's part of a length has come out of a `shard_map` as if it were the whole."""
    if len(origins) != 2:
        return None
    part, whole = sorted(origins, key=lambda origin: origin.length)
    call = part.visit
    if call in failing.outwards() or not call.inner or not part.length or whole.length % part.length:
        return None
    setters = (trail.setter(call, function) for function in operands.calls_of(call) if function in call.values)
    makers = [call, *(each for setter in setters if setter for each in (setter, *setter.inner))]
    maker = next((each for each in makers if any(c.endswith("shard_map") for c in operands.calls_of(each))), None)
    if maker is None:
        return None
    keywords = (node for each in maker.statement.parts for node in ast.walk(each) if isinstance(node, ast.keyword))
    specs = next((ast.unparse(node.value) for node in keywords if node.arg == "out_specs"), "")
    writer = (trail.setter(maker, specs) if specs in maker.values else None) or maker
    links = [
        link_at(call.statement, hosts, f"a result keeps a shard's length of {part.length} here"),
        link_at(writer.statement, hosts, "its out_specs are written here"),
    ]
    fix = (
        f"{part.length} is one shard's part of {whole.length}, so out_specs at line {writer.statement.line} lacks the "
        "mesh axis that splits that dimension. Give it one spec for each result, in the order in which "
        f"{call.inner[0].statement.function} returns them"
    )
    return Cause(links, fix=fix)


def _is_a_multiple(whole: Origin, *both: Origin) -> bool:
    part = min(each.length for each in both)
    return whole.length > part > 0 and whole.length % part == 0


def _joined(trail: Trail, failing: Visit, origins: list[Origin], hosts: list[int], count: int) -> Cause | None:
    """The longer length has come out of a line, or of a helper of that, which joins the hosts' arrays."""
    part, whole = min(origins, key=lambda each: each.length), max(origins, key=lambda each: each.length)
    if count == 1 or whole.length != part.length * count or whole.visit in failing.outwards():
        return None
    found = (counts.joined_at(trail, failing, visit, hosts, count) for visit in (whole.visit, *whole.visit.inner))
    cause = next(filter(None, found), None)
    return cause and Cause([*cause.links, link_to(whole, hosts)], fix=cause.fix, is_sure_of_fix=True)


def of_lengths(trail: Trail, failing: Visit, message: str, hosts: list[int], host_count: int) -> Cause | None:
    found = ([origin_of(trail, failing, length) for length in lengths] for lengths in _disputed(message))
    origins = next(filter(None, ([each for each in group if each] for group in found)), [])
    if not origins:
        return None
    if moved := _escaped(trail, failing, origins, hosts) or _joined(trail, failing, origins, hosts, host_count):
        return moved
    origins.sort(key=lambda origin: origin.count_of_pod is not None)
    links = [link_to(origin, hosts) for origin in origins if origin.visit is not failing]
    for count, asker in (origin.count_of_pod for origin in origins if origin.count_of_pod):
        if asker is not failing and all(asker is not origin.visit for origin in origins):
            links.append(link_at(asker.statement, hosts, f"this depends on {count}"))
    own = [each for each in origins if "addressable_" in each.visit.statement.text]
    gathered = [each for each in origins if any("gather" in call for call in operands.calls_of(each.visit))]
    match origins:
        case [first, second] if len(own) == 1 and own[0].length == min(first.length, second.length):
            fix = (
                f"the length {own[0].length} from line {own[0].line} is only this host's part. Gather all with "
                "multihost_utils.process_allgather(x, tiled=True), or cut the other array by each shard's .index"
            )
            return Cause(links, fix=fix)
        case [first, second] if len(gathered) == 1 and _is_a_multiple(gathered[0], first, second):
            fix = (
                f"line {gathered[0].line} gathers all devices' parts, which gives the length {gathered[0].length}, and "
                f"at line {failing.statement.line} that meets one part. Use this device's own part there, without "
                "the gather; or gather the other array too"
            )
            return Cause([link_to(gathered[0], hosts)], fix=fix)
        case [Origin(count_of_pod=None) as fixed, Origin(count_of_pod=(count, asker)) as following]:
            fix = (
                f"the length {following.length} follows {count} at line {asker.statement.line}, and the "
                f"{fixed.length} from line {fixed.line} does not, so they agree on one size of cluster only. Let line "
                f"{fixed.line} go by that count too, or keep the count out of the other length"
            )
            return Cause(links, fix=fix)
        case [only] if only.visit is not failing:
            subject = f"`{only.name}`" if only.name else "that length"
            return Cause(links, size=f"see whether {subject} is meant to be {only.length} at line {only.line}")
    return Cause(links) if links else None


def of_own_test(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    """Where the numbers come from that an `assert`, or the `if` before a `raise`, has refused."""
    test = failing if isinstance(failing.statement.node, ast.Assert) else operands.guard_of(failing)
    if test is None or not all(value.text.isdecimal() for value in test.values.values()):
        return None
    origins = [(path, origin_of(trail, test, int(value.text), path)) for path, value in list(test.values.items())[:2]]
    found = [(path, origin) for path, origin in origins if origin and origin.visit is not test]
    found = [(path, origin) for path, origin in found if not origin.visit.statement.is_loop]  # a step is not set
    if not found:
        return None
    links = [link_at(each.visit.statement, hosts, f"`{path}` gets its {each.length} here") for path, each in found]
    refused = " beside ".join(f"`{path}` = {origin.length} (from line {origin.line})" for path, origin in found)
    fix = f"the job's own test at line {test.statement.line} refuses {refused}. Set there a value that it allows"
    return Cause(links, fix=fix)
