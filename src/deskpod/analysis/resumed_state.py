"""Reads the user's code for state that a restart begins afresh. `resume-differs` points at it, once runs differ."""

import ast
import itertools
import re
from collections.abc import Iterator

from deskpod.analysis import origins, places
from deskpod.analysis.call_stack import Stack
from deskpod.analysis.history import History
from deskpod.analysis.user_source import Source
from deskpod.findings import Guard, Location, Restoring

_RESTORES = re.compile(r"restore|resume|load_state|set_?state|from_(state|dict|checkpoint)|^load$|^seek$")
_STARTS_A_STREAM = re.compile(r"(^|\.)(default_rng|RandomState|Random|PRNGKey|key|Rngs|seed|iter|cycle|count)$")
_LOADS = re.compile(
    r"(^|\.)(restore\w*|load|loads|load_(checkpoint|pytree|state)\w*|from_bytes|tree_deserialise_leaves)$"
)
_SAVES = re.compile(r"(^|\.)(save\w*|dump|to_bytes|tree_serialise_leaves)$")
_MAKES_A_COPY = re.compile(r"(^|\.)(_?replace|merge|(tree_)?map|tree_at|device_put|replicate|from_state_dict)$")
_IS_A_STEP = re.compile(r"step|^(i|n|t|it|index)$")
_MOST_NODES = 200


def _attributes(function: ast.AST, context: type[ast.expr_context]) -> set[str]:
    nodes = (node for node in ast.walk(function) if isinstance(node, ast.Attribute) and isinstance(node.ctx, context))
    return {node.attr for node in nodes if isinstance(node.value, ast.Name)}


def _starts_a_stream(node: ast.AST) -> bool:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(_STARTS_A_STREAM.search(ast.unparse(call.func)) for call in calls)


def _left_out(methods: list[ast.FunctionDef], restore: ast.FunctionDef) -> list[str]:
    """The attributes that change as an object is used, and that a method does not touch."""
    changing = set[str]()
    for method in methods:
        if method.name not in ("__init__", "__post_init__"):
            changing |= _attributes(method, ast.Store)
            continue
        for node in ast.walk(method):
            is_a_key = "key" in ast.unparse(node).lower()  # which changes only by being assigned
            if isinstance(node, ast.Assign) and _starts_a_stream(node.value) and not is_a_key:
                changing |= _attributes(node, ast.Store)
    touched = _attributes(restore, ast.Store) | _attributes(restore, ast.Load)
    for helper in (method for method in methods if method.name in touched):
        touched |= _attributes(helper, ast.Store)
    return [] if "__dict__" in touched or "setattr(" in ast.unparse(restore) else sorted(changing - touched)


def unrestored(run: History) -> Iterator[Location]:
    for file, source in run.sources().items():
        for kind in (node for node in source.nodes() if isinstance(node, ast.ClassDef)):
            methods = [node for node in kind.body if isinstance(node, ast.FunctionDef)]
            for restore in (method for method in methods if _RESTORES.search(method.name)):
                setting = [node for node in restore.body if _attributes(node, ast.Store)]
                if setting and (names := _left_out(methods, restore)):
                    listed = ", ".join(f"`{name}`" for name in names[:3])
                    note = f"this does not restore {listed}, which `{kind.name}` changes as it runs"
                    yield places.line_of(run, file, setting[0].lineno, run.hosts, note)


def _statements_calling(source: Source, functions: re.Pattern[str]) -> Iterator[ast.stmt]:
    """Those that call such a function of a library's."""
    own = {node.name for node in source.nodes() if isinstance(node, ast.FunctionDef)}
    for node in source.nodes():
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if functions.search(name) and name.removeprefix("self.") not in own:
            yield next(parent for parent in source.outwards(node) if isinstance(parent, ast.stmt))


def _variables(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _is_never_read(node: ast.AST, scope: ast.AST) -> bool:
    """Whether a statement assigns one of a function's own variables, which nothing there reads."""
    match node, scope:
        case ast.Assign([ast.Name(name)]), ast.FunctionDef():
            inside = list(ast.walk(scope))
            is_shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in inside)
            uses = (each for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load))
            return not is_shared and all(each.id != name for each in uses)
    return False


def _drops_a_copy(node: ast.AST, is_load: bool) -> bool:
    """Any other bare call, such as `update`, may well change its object in place."""
    match node:
        case ast.Expr(ast.Call(function)):
            return bool((_LOADS if is_load else _MAKES_A_COPY).search(ast.unparse(function)))
    return False


def restoring(run: History) -> Iterator[Restoring]:
    for file, source in run.sources().items():
        for load in _statements_calling(source, _LOADS):
            scope = next(parent for parent in source.outwards(load) if isinstance(parent, ast.FunctionDef | ast.Module))
            loaded = _variables(load, ast.Store)
            later = [
                node
                for node in ast.walk(scope)
                if isinstance(node, ast.Assign | ast.Expr | ast.Return)
                and node.lineno > load.lineno
                and loaded & _variables(node, ast.Load)
                and not any(isinstance(parent, ast.For | ast.While) for parent in source.outwards(node))
            ]
            for node in (load, *later):
                words = re.findall(r"\w+", ast.unparse(node))
                is_kept = not _drops_a_copy(node, is_load=node is load) and not _is_never_read(node, scope)
                yield Restoring(places.line_of(run, file, node.lineno, run.hosts, ""), words, is_kept)


def saving(run: History) -> Iterator[Location]:
    for file, source in run.sources().items():
        for node in _statements_calling(source, _SAVES):
            chosen = (value for part in ast.walk(node) for value in source.values_of(part))
            for each in (value for value in chosen if isinstance(value, ast.Dict)):
                yield places.line_of(run, file, each.lineno, run.hosts, "what is saved is chosen here")
            yield places.line_of(run, file, node.lineno, run.hosts, "the job saves here")


def _is_generator(source: Source, node: ast.AST) -> bool:
    functions = source.values_of(node.func) if isinstance(node, ast.Call) else ()
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for function in functions for each in ast.walk(function))


def _starts_once(source: Source, node: ast.AST) -> bool:
    """A stream that a function seeds from the step is made anew each time, and loses nothing."""
    seeds = re.findall(r"\w+", ast.unparse(node))
    return _starts_a_stream(node) and not any(_IS_A_STEP.search(name) for name in seeds)


def _without_ranges(node: ast.AST) -> Iterator[ast.AST]:
    """The count of steps leads to the restored state, and so to the key that only began that."""
    if not (isinstance(node, ast.Call) and places.last_name(node.func) == "range"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _without_ranges(child)


def _is_iterated(source: Source, node: ast.AST) -> bool:
    parent = next(source.outwards(node), None) if isinstance(node, ast.Name) else None
    return isinstance(parent, ast.Call) and node in parent.args and places.last_name(parent.func) in ("next", "zip")


def _streams_behind(source: Source, argument: ast.AST) -> Iterator[ast.AST]:
    """The expressions outside any loop that make a key, a generator or an iterator for an argument."""
    pending, iterators = [argument], list[ast.AST]()
    for node in itertools.islice(pending, _MOST_NODES):
        is_in_loop = any(isinstance(parent, ast.For | ast.While) for parent in source.outwards(node))
        is_a_stream = _is_generator(source, node) or _starts_once(source, node) or node in iterators
        if node is not argument and not is_in_loop and is_a_stream:
            yield node
        if isinstance(node, ast.Call) and _RESTORES.search(places.last_name(node.func)):
            continue  # its arguments only give the form
        parts = list(_without_ranges(node))
        iterators += [value for part in parts if _is_iterated(source, part) for value in source.values_of(part)]
        found = (value for part in parts for value in source.values_of(part))
        pending += [value for value in found if isinstance(value, ast.expr) and value not in pending]


def arguments(run: History, stack: Stack, names: list[str]) -> dict[str, ast.expr]:
    """What each parameter of the function that a stack launches is given."""
    source = run.source(stack.place.file) if stack.place else None
    call = source.node_at(stack.place) if source and stack.place else None
    if not isinstance(call, ast.Call):
        return {}
    parameters = dict.fromkeys(map(parameter_of, names))
    return dict(zip(parameters, call.args, strict=False)) | {each.arg or "": each.value for each in call.keywords}


def starts(run: History, stack: Stack, names: list[str]) -> dict[str, list[Location]]:
    """For each of those parameters, the lines that start the streams behind it, whose state no trail shows."""
    if not stack.place or not (source := run.source(stack.place.file)):
        return {}
    found = {}
    for name, argument in arguments(run, stack, names).items():
        streams = [(node, "a restart begins this afresh") for node in _streams_behind(source, argument)]
        values = [(node, f"`{ast.unparse(argument)}` is set here") for node in source.values_of(argument)]
        found[name] = [
            places.line_of(run, stack.place.file, getattr(node, "lineno", 0), run.hosts, note)
            for node, note in streams or (values if isinstance(argument, ast.Name) else [])
        ]
    return found


def loop_around(run: History, stack: Stack) -> list[Location]:
    for frame in stack.user_frames:
        source = run.source(frame.file)
        node = source.node_at(frame) if source else None
        for loop in source.outwards(node) if source and node else ():
            if isinstance(loop, ast.For | ast.While):
                return [places.line_of(run, frame.file, loop.lineno, run.hosts, "the restart counts on from here")]
    return []


def guard(run: History, look: Stack) -> Guard | None:
    """The `if` whose test has come to a look for a path. One that returns decides the rest of its function too."""
    for frame in look.user_frames:
        source = run.source(frame.file)
        if not source or not (node := source.node_at(frame)):
            continue
        around = [each for each in (node, *source.outwards(node)) if isinstance(each, ast.stmt)]
        if isinstance(test := around[0], ast.If):
            function = next((each for each in around if isinstance(each, ast.FunctionDef)), test)
            decided = function if isinstance(test.body[-1], ast.Return) else test
            file = places.line_of(run, frame.file, test.lineno, run.hosts, "").file
            return Guard(places.at(run, look, run.hosts)[0], file, (test.lineno, decided.end_lineno or test.lineno))
    return None


def parameter_of(leaf: str) -> str:
    return re.split(r"[.\[]", leaf)[0]


def is_unseeded(run: History) -> bool:
    for source in run.sources().values():
        calls = [node for node in source.nodes() if isinstance(node, ast.Call)]
        among = [origins.UNSEEDED] if "random.seed(" in source.text else [origins.UNSEEDED, origins.GLOBAL_GENERATOR]
        seeds = [call for call in calls if _STARTS_A_STREAM.search(ast.unparse(call.func))]
        if origins.origin_in(calls, among) or origins.origin_in(seeds, [origins.CLOCK]):
            return True
    return False
