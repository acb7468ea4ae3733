"""Follows what a failing statement was given back through one host's trail, to the lines that made it so."""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator

from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit, names_in, names_of
from deskpod.analysis.user_source import Source
from deskpod.messages.table import says
from deskpod.record.causes import Cause, Link
from deskpod.record.events import Frame
from deskpod.record.statements import is_path
from deskpod.record.trail_file import Value

_GIVES_A_SHARDING = re.compile(r"reshard|device_put|shard(ing|_map)|make_array|global_array|\bP\(|PartitionSpec")
_ALL_DEVICES = re.compile(r"\.devices\b(?!\(\))|jax\.devices\(")
_CHOOSES_ROWS = re.compile(r"seed|default_rng|RandomState|shuffle|permutation|shard(?!ing)|Sampler|\w::\w", re.I)
_IS_AN_ARRAY = re.compile(r"[(\[]*\w+(<\w+>)?\[")
_HOLDS_NUMBERS = re.compile(r"[(\[]*(b?float|u?int|bool|complex)\d*\[")
_HAS_SHARDINGS = re.compile(r"([{\[(].*\b)?P\(")
_OF_PLACES = re.compile(r"shard|mesh|device|partition|P\(|@|address|varying", re.IGNORECASE)
_MOST_OPERANDS = 3
_MOST_VISITS = 100
_LONGEST_TEXT = 90
_LONGEST_NAME = 40


def inputs_of(trail: Trail, visit: Visit, end: float) -> Iterator[tuple[str, Value, Visit | None]]:
    """What a visit was given: each with its name, and the visit that it comes from."""
    for path, value in visit.values.items():
        if value.text:
            yield path, value, trail.setter(visit, path)
    for result in visit.results(end):
        node = result.statement.node  # which is the `def` itself, if its body is on the same line
        function = node.name if isinstance(node, ast.FunctionDef) else result.statement.function
        if result.result and result.result.text and function not in ("", "__init__"):
            yield f"{function}(...)", result.result, result


def calls_of(visit: Visit) -> list[str]:
    nodes = (node for part in visit.statement.parts for node in ast.walk(part))
    return [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]


def _type_of(value: Value) -> str:
    """A tracer's text has no mesh."""
    return value.text.partition(" on mesh")[0]


def _builds_a_tree(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Name()], ast.Tuple() | ast.List() | ast.Dict()):
            return True
    return False


def maker_behind(trail: Trail, value: Value, visit: Visit, end: float, by_shape: bool = False) -> Visit:
    """The last visit that has not merely passed a value's sharding on, or without one or `by_shape` its shape."""
    return way_to_maker(trail, value, visit, end, by_shape)[-1]


def way_to_maker(trail: Trail, value: Value, visit: Visit, end: float, by_shape: bool = False) -> list[Visit]:
    way = [visit]
    is_passing = end < math.inf and any(each.number == end for each in visit.inner)  # it has only given an argument
    for _ in range(_MOST_VISITS):
        is_own_doing = _gives_a_sharding(visit)
        inputs = [(each, source) for _, each, source in inputs_of(trail, visit, end) if source]
        same = [source for each, source in inputs if each == value and (not is_own_doing or source.caller is visit)]
        is_own_doing |= _builds_a_tree(visit.statement.node) or by_shape
        alike = [source for each, source in inputs if value.layout and each.layout == value.layout and not is_own_doing]
        held = [source for each, source in inputs if value.layout and _type_of(value) in each.text]
        held = [source for source in held if is_passing or source.caller is visit]  # or a function has returned it
        if not (source := next(iter(same[::-1] + held + alike), None)):
            break
        is_passing = source is visit.caller
        # Outside the traced function, the array's text has its mesh too.
        given = [each for each, by in inputs if by is source]
        same_type = [each for each in given if _type_of(each) == _type_of(value)]
        value = next(iter(same_type + [each for each in given if value.layout and each.layout == value.layout]), value)
        visit, end = source, source.end_for(visit)
        way.append(visit)
    return way


def guard_of(visit: Visit) -> Visit | None:
    """For a `raise`, the `if` that says why."""
    if not (isinstance(visit.statement.node, ast.Raise) and visit.index):
        return None
    test = visit.call[visit.index - 1]
    return test if isinstance(test.statement.node, ast.If) and test.statement.encloses(visit.statement) else None


def behind(
    trail: Trail, failing: Visit, through_objects: bool = False, stops: Callable[[Visit], bool] = lambda visit: False
) -> list[tuple[str, Value, Visit]]:
    """The visits whose values have gone into the failing one, the nearest first, short of any that `stops`."""
    pending: list[tuple[Visit, float, str | None]] = [(failing, math.inf, None)]
    found, seen = list[tuple[str, Value, Visit]](), set[tuple[Visit, str | None]]([(failing, None)])
    if test := guard_of(failing):
        found.append(("", Value(""), test))
        pending.append((test, math.inf, None))
    listed = {failing}
    for visit, end, argument in itertools.islice(pending, _MOST_VISITS):
        for name, value, source in inputs_of(trail, visit, end):
            if argument is not None and names_of(name.removesuffix("(...)"))[-1] not in re.findall(r"\w+", argument):
                continue
            if not source or not (value.digest or through_objects) or stops(source):
                continue
            passed = _argument_for(visit, name) if source is visit.caller else None
            if source not in listed:
                listed.add(source)
                found.append((name, value, source))
            if (source, passed) not in seen:
                seen.add((source, passed))
                pending.append((source, source.end_for(visit), passed))
    return found


def _argument_for(visit: Visit, path: str) -> str | None:
    """The text that a visit's caller has passed for a parameter, if it calls the function plainly, and only once."""
    function = visit.statement.scopes[-1] if visit.statement.scopes else None
    if not isinstance(function, ast.FunctionDef) or function.decorator_list or not visit.caller:
        return None
    nodes = (node for part in visit.caller.statement.parts for node in ast.walk(part))
    calls = [node for node in nodes if isinstance(node, ast.Call) and names_in(node.func)[-1:] == [function.name]]
    names = [each.arg for each in function.args.args]
    if len(calls) != 1 or names[:1] in (["self"], ["cls"]) or any(isinstance(a, ast.Starred) for a in calls[0].args):
        return None
    given = dict(zip(names, calls[0].args, strict=False)) | {each.arg or "": each.value for each in calls[0].keywords}
    argument = given.get(names_of(path)[0])
    # What a generator or a method gives has another name than the expression that asks for it.
    return ast.unparse(argument) if argument and is_path(argument) else None


def choosers_of_rows(trail: Trail, visit: Visit, hosts: list[int]) -> Cause:
    """The lines behind a batch that seed, shuffle or share out its data."""
    sources = [source for _, _, source in behind(trail, visit, through_objects=True)]
    choosing = [
        source
        for source in sources
        if not source.statement.is_loop and any(_CHOOSES_ROWS.search(ast.unparse(p)) for p in source.statement.parts)
    ]
    slicing = (
        each for each in sources if any(isinstance(n, ast.Slice) for p in each.statement.parts for n in ast.walk(p))
    )
    statements = list(dict.fromkeys(source.statement for source in (*itertools.islice(slicing, 2), *choosing)))
    return Cause([link_at(statement, hosts, "all hosts choose their rows alike here") for statement in statements[:4]])


def makers_of_data(trail: Trail, visit: Visit, hosts: list[int]) -> Cause:
    links, pending = list[Link](), [(visit, math.inf)]
    for user, end in itertools.islice(pending, _MOST_VISITS):
        for name, value, source in inputs_of(trail, user, end):
            if source and _HOLDS_NUMBERS.match(value.text):
                pending.append((source, source.end_for(user)))
                link = link_at(source.statement, hosts, f"`{name}` is made here")
                links += [link] if source.statement.targets and link not in links else []
    return Cause(links[:_MOST_OPERANDS])


def _decides(test: Visit, visit: Visit) -> bool:
    """Whether a visit is inside an `if`, or comes after one that would have returned."""
    node = test.statement.node
    return isinstance(node, ast.If) and (
        test.statement.encloses(visit.statement) or isinstance(node.body[-1], ast.Return)
    )


def decider(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    test = next((each for each in reversed(failing.call[: failing.index]) if _decides(each, failing)), None)
    if test is None or not failing.statement.scopes:  # a script's `if __name__ == "__main__"` decides nothing
        return None
    read = [f"`{path}` is {value.text[:_LONGEST_TEXT]}" for path, value in test.values.items() if value.digest]
    return Cause([link_at(test.statement, hosts, ", and ".join(["this test leads there", *read[:1]]))])


def lister_of_devices(trail: Trail, failing: Visit, hosts: list[int]) -> Cause | None:
    for visit in (failing, *(visit for _, _, visit in behind(trail, failing))):
        if any(_ALL_DEVICES.search(ast.unparse(part)) for part in visit.statement.parts):
            return Cause([link_at(visit.statement, hosts, "this lists the devices of all hosts")])
    return None


def maker_of(trail: Trail, visit: Visit, is_wanted: Callable[[str, Value], bool], hosts: list[int]) -> Cause | None:
    """The line that has made, or chosen, one of the things that a statement works on."""
    for name, value, source in inputs_of(trail, visit, math.inf):
        if source and is_wanted(name, value):
            maker = maker_behind(trail, value, source, source.end_for(visit))
            return Cause([link_at(maker.statement, hosts, f"`{name}` comes from here")])
    return None


def is_called_on(visit: Visit) -> Callable[[str, Value], bool]:
    """Tells the object whose method a statement calls. A library's object has its settings from where it was made."""
    return lambda name, value: not value.digest and any(call.rpartition(".")[0] == name for call in calls_of(visit))


def only_passed_on(visit: Visit) -> set[str]:
    """The arguments of the user's functions that have returned, and so are not what the statement has failed on."""
    returned = {result.statement.function for result in visit.results(math.inf)}
    nodes = [node for part in visit.statement.parts for node in ast.walk(part)]
    calls = (node for node in nodes if isinstance(node, ast.Call))
    given = {each for call in calls if ast.unparse(call.func).rpartition(".")[2] in returned for each in call.args}
    return set(map(ast.unparse, given)) - {ast.unparse(node) for node in nodes if node not in given}


def by_source(source: Source, frame: Frame, hosts: list[int]) -> Cause:
    """Without a trail: for each operand, the nearest line behind it that gives a sharding."""
    links: list[Link] = []
    failing = source.node_at(frame)
    for operand in ast.iter_child_nodes(failing) if failing else ():
        pending = [operand] if isinstance(operand, ast.expr) and operand is not getattr(failing, "func", None) else []
        for node in itertools.islice(pending, _MOST_VISITS):
            calls = [f"{ast.unparse(each.func)}(" for each in ast.walk(node) if isinstance(each, ast.Call)]
            if node is not operand and any(map(_GIVES_A_SHARDING.search, calls)):
                note = f"`{ast.unparse(operand)[:_LONGEST_NAME]}` may get its sharding here"
                links.append(Link(frame.file, node.lineno, hosts, note))
                break
            found = (value for part in ast.walk(node) for value in source.values_of(part))
            pending += [value for value in found if isinstance(value, ast.expr) and value not in pending]
    return Cause(links[:_MOST_OPERANDS])


def shape_of(value: Value) -> list[str]:
    found = re.match(r"\w+(?:<\w+>)?\[([\d,]+)\]", value.text)
    return found[1].split(",") if found else []


def is_named_in(value: Value, message: str) -> bool:
    """Whether a message has an array's shape."""
    shape = ", ?".join(rf"{length}(?:@\w+|@\([^)]*\))?" for length in shape_of(value))
    return bool(shape and re.search(rf"\w\[{shape}\]|shape\W+{shape},?\)", message))


def _is_an_operand(name: str, value: Value) -> bool:
    """An array, its shape or its sharding, or a tree of such."""
    is_by_its_text = _IS_AN_ARRAY.match(value.text) or _HAS_SHARDINGS.match(value.text)
    return bool(value.layout or name.endswith(".shape") or is_by_its_text)


def operands_of(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> list[Link]:
    """Says which arrays a statement has failed on, and where each has got its sharding or its shape."""
    links: list[Link] = []
    passed_on = only_passed_on(failing)
    inputs = [
        (name, value, source)
        for name, value, source in inputs_of(trail, failing, math.inf)
        if _is_an_operand(name, value) and name not in passed_on
    ]
    inputs.sort(key=lambda each: (not is_named_in(each[1], message), not each[1].layout and "P(" in each[1].text))
    if says(message, "indivisible"):  # that is about one array
        inputs = [each for each in inputs if is_named_in(each[1], message)] or inputs
    for name, value, source in inputs[:_MOST_OPERANDS]:
        if source:
            maker = maker_behind(trail, value, source, source.end_for(failing), not _OF_PLACES.search(message))
            text = value.text.partition(" [")[0] if not value.layout else value.text
            text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
            links.append(link_at(maker.statement, hosts, f"`{name}` becomes {text} here"))
            if len(links) == 1:
                links += _placer(trail, maker, value, message, hosts)
    return links


def _gives_a_sharding(visit: Visit) -> bool:
    return any(_GIVES_A_SHARDING.search(f"{call}(") for call in calls_of(visit))


def _placer(trail: Trail, maker: Visit, value: Value, message: str, hosts: list[int]) -> list[Link]:
    """An operation that has only carried a refused sharding along has got it from an earlier line."""
    if "'" not in value.layout or "shard" not in message.lower() or _gives_a_sharding(maker):
        return []
    earlier = (visit for _, each, visit in behind(trail, maker) if "'" in each.layout and _gives_a_sharding(visit))
    return [link_at(visit.statement, hosts, "from the sharding that it gets here") for visit in list(earlier)[:1]]
