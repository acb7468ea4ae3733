"""Reads the user's code for the Python value, or the `if`, that makes hosts differ.

`causes` calls this where there is no trail, and `rank_flow` to follow a value. Both read the copy of the source that
the record holds.
"""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from deskpod.analysis.origins import RANK, origin_in
from deskpod.record.events import Frame

# A variable that is set in another file, or by a caller, can be known only by its name.
_NAMES_THE_HOST = re.compile(
    r"(^|[._])(rank|(process|host|worker)_(id|idx|index)|is_(main|master|primary|leader|chief))$"
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_DEEPEST = 6
_LONGEST_NAME = 40
_ELSEWHERE = ast.AST()


@dataclass(frozen=True)
class Suspect:
    """A variable that may differ between hosts."""

    name: str
    lines: list[tuple[str, int]]  # the variables that lead from it to its origin, and where this file sets each
    origin: str  # why it may differ; empty when that is not known


@dataclass(frozen=True)
class Guard:
    """A branch or a loop that decides whether some line runs."""

    line: int
    is_loop: bool
    origin: str = ""


class Source:
    """One of the user's files, parsed when it is first asked about."""

    def __init__(self, text: str) -> None:
        self._callees: dict[Frame, str] = {}
        self.text = text
        self.lines = text.split("\n")

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    @functools.cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        try:
            tree = ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):
            return {}
        return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def outwards(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def nodes(self) -> Iterable[ast.AST]:
        return self._parents

    def evaluated_at(self, line: int) -> list[ast.AST]:
        """The expressions of the statement on a line, without those of its body."""
        statements = [n for n in self._parents if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
        parts = ast.iter_child_nodes(statements[-1]) if statements else ()
        return [part for part in parts if isinstance(part, ast.expr | ast.withitem)]

    def values_of(self, node: ast.AST) -> list[ast.AST]:
        """What this file may put in a variable or a parameter, or return from a call of its own function."""
        if isinstance(node, ast.Call):
            functions = (value for value in self.values_of(node.func) if isinstance(value, ast.FunctionDef))
            return [result for function in functions for result in _results(function)]
        if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
            return []
        name = ast.unparse(node)
        return [value for _, value in self._bindings(name, node)] + self._arguments_for(name, node)

    def results_of(self, name: str) -> list[ast.AST]:
        """What this file's functions and methods of that name return."""
        functions = (value for _, value in self._assignments.get(name, []) if isinstance(value, ast.FunctionDef))
        return [result for function in functions for result in _results(function)]

    def _arguments_for(self, name: str, use: ast.AST) -> list[ast.AST]:
        for function in (parent for parent in self.outwards(use) if isinstance(parent, ast.FunctionDef)):
            if name in (names := [parameter.arg for parameter in function.args.args]):
                calls = self._calls.get(function.name, [])
                names = names[1:] if names[0] == "self" else names
                given = (
                    dict(zip(names, c.args, strict=False)) | {k.arg or "": k.value for k in c.keywords} for c in calls
                )
                return [arguments[name] for arguments in given if name in arguments]
        return []

    @functools.cached_property
    def _calls(self) -> dict[str, list[ast.Call]]:
        found: dict[str, list[ast.Call]] = {}
        for node in self._parents:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                found.setdefault(node.func.id, []).append(node)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("self."):
                found.setdefault(ast.unparse(node.func).removeprefix("self."), []).append(node)
        return found

    def node_at(self, frame: Frame) -> ast.AST | None:
        """The expression that a frame was running, or else the statement on its line."""
        span = (frame.line, frame.column, frame.end_line, frame.end_column)
        statement = None
        for node in self._parents:
            if isinstance(node, ast.expr):
                # A method call in a chain of several lines starts, for Python, at the method's name.
                start = (node.lineno, node.col_offset)
                if (node.end_lineno, node.end_col_offset) == span[2:] and (
                    start == span[:2] or (isinstance(node, ast.Call) and start < span[:2] and node.lineno < frame.line)
                ):
                    return node
            elif isinstance(node, ast.stmt) and node.lineno <= frame.line <= (node.end_lineno or 0):
                statement = node  # the walk goes outside in
        if statement is None or hasattr(statement, "body"):
            return None
        if not frame.end_line:  # Python 3.10 gives no columns
            lambdas = [node for node in ast.walk(statement) if isinstance(node, ast.Lambda)]
            return lambdas[0].body if len(lambdas) == 1 and "<lambda>" in frame.function else statement
        return statement

    def expression_at(self, frame: Frame) -> str:
        node = self.node_at(frame)
        return ast.unparse(node) if isinstance(node, ast.expr) else ""

    def callee_at(self, frame: Frame) -> str:
        """Gives the name of what a frame calls: `step`, for `step(state, batch)`."""
        if frame not in self._callees:  # the status line asks each second, and a file may be long
            node = self.node_at(frame)
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            self._callees[frame] = name if re.fullmatch(r"[\w.]+", name) else ""
        return self._callees[frame]

    def operand_at(self, frame: Frame) -> str:
        """Gives what a frame converts: `a.b[0] * 2`, for `np.asarray(a.b[0] * 2)` or `(a.b[0] * 2).tolist()`."""
        node = self.node_at(frame)
        if not isinstance(node, ast.Call):
            return ""
        callee = ast.unparse(node.func).rpartition(".")[2]
        if isinstance(node.func, ast.Attribute) and callee in ("tolist", "item"):
            operand = ast.unparse(node.func.value)
        else:
            is_conversion = callee in ("asarray", "array", "device_get", "float", "int", "list", "print")
            operand = ast.unparse(node.args[0]) if is_conversion and len(node.args) == 1 else ""
        return operand if len(operand) <= _LONGEST_NAME and not operand.startswith(("f'", "[", "{")) else ""

    def suspect_at(self, frame: Frame, guess: bool = False) -> Suspect | None:
        """A variable of this expression that depends on the host. With `guess`, else its only captured one."""
        node = self.node_at(frame)
        if node is None:
            return None
        if found := self._trace(node, set(), 0):
            chain, origin = found
            scope = self._scope_of(node)
            outside = [(name, place) for name, place in chain if self._scope_of(place) not in (scope, None)]
            if chain:
                first = chain.index((outside or chain)[0])
                lines = [(name, _line_of(place)) for name, place in chain[first:] if _line_of(place)]
                return Suspect(chain[first][0], lines, origin)
            direct = origin_in([node])
            return Suspect(direct[0], [], origin) if direct and len(direct[0]) <= _LONGEST_NAME else None
        captured = {
            name: bindings[-1][0]
            for name, use in _variables(node)
            if (bindings := self._bindings(name, use))
            and self._scope_of(bindings[-1][0]) is not self._scope_of(node)
            and not isinstance(bindings[-1][0], ast.FunctionDef)
        }
        if guess and len(captured) == 1:
            ((name, place),) = captured.items()
            return Suspect(name, [(name, _line_of(place))], "")
        return None

    def _guards(self, frame: Frame) -> Iterator[tuple[ast.AST, ast.expr]]:
        """The branches and loops that decide whether a frame's line runs, each with its test, the nearest first."""
        node = self.node_at(frame)
        for parent in self.outwards(node) if node else ():
            body = getattr(parent, "body", None)
            for earlier in reversed(body) if isinstance(body, list) else ():
                if earlier.end_lineno < frame.line and isinstance(earlier, ast.If) and _leaves(earlier):
                    yield earlier, earlier.test
            if isinstance(parent, ast.If | ast.IfExp | ast.While):
                yield parent, parent.test
            elif isinstance(parent, ast.For):
                yield parent, parent.iter
            elif isinstance(parent, _SCOPES):
                break

    def guard_of(self, frame: Frame) -> Guard | None:
        """The nearest that depends on the host."""
        for node, test in self._guards(frame):
            if found := self._trace(test, set(), 0):
                return Guard(_line_of(node), isinstance(node, ast.For | ast.While), found[1])
        return None

    def guard_apart(self, frame: Frame, others: Iterable[Frame]) -> Guard | None:
        """The nearest that does not also decide on one of the other frames' lines."""
        shared = {node for other in others for node, _ in self._guards(other)}
        for node, test in self._guards(frame):
            if node not in shared and "__name__" not in ast.unparse(test) and not isinstance(test, ast.Constant):
                return Guard(_line_of(node), isinstance(node, ast.For | ast.While))
        return None

    def is_decided_by(self, frame: Frame) -> bool:
        """Whether a frame's value may choose what the job does. It does not if it is only printed or logged."""
        node = self.node_at(frame)
        if node is None or isinstance(node, ast.stmt):  # without columns, the whole statement is all that is known
            return node is None or not isinstance(node, ast.Expr)
        return self._may_decide(node, depth=0)

    def _may_decide(self, node: ast.AST, depth: int) -> bool:
        for parent in self.outwards(node):
            if isinstance(parent, ast.Compare | ast.Match | ast.If | ast.IfExp | ast.Return | ast.Subscript):
                return True
            if isinstance(parent, ast.Assign) and depth < _DEEPEST:
                names = {ast.unparse(target) for target in parent.targets}
                uses = (use for name, use in _variables(list(self.outwards(node))[-1]) if name in names)
                return any(self._may_decide(use, depth + 1) for use in uses)
            if isinstance(parent, ast.stmt | ast.JoinedStr):
                break
        return False

    def changes_state(self, frame: Frame) -> bool:
        """Whether a frame's statement changes what it works on, as `metrics.reset()` and `x = f(x)` do."""
        node = self.node_at(frame)
        statement = (
            next((each for each in (node, *self.outwards(node)) if isinstance(each, ast.stmt)), None) if node else None
        )
        if isinstance(statement, ast.Assign):
            used = {name for name, _ in _variables(statement.value)}
            return any(ast.unparse(part) in used for target in statement.targets for part in ast.walk(target))
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and node in (call, statement):
            imports = (each for each in self.nodes() if isinstance(each, ast.Import))
            modules = {alias.asname or alias.name for each in imports for alias in each.names}
            return ast.unparse(call.func).partition(".")[0] not in modules  # `np.save(...)` is no method
        return isinstance(statement, ast.AugAssign)

    def mesh_context_of(self, frame: Frame) -> int | None:
        """The line of the `with` around a frame that sets a mesh."""
        node = self.node_at(frame)
        for parent in self.outwards(node) if node else ():
            if isinstance(parent, ast.With) and any("mesh" in ast.unparse(item).lower() for item in parent.items):
                return parent.lineno
        return None

    def is_in_loop(self, frame: Frame) -> bool:
        node = self.node_at(frame)
        loops = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
        return node is not None and any(isinstance(parent, loops) for parent in self.outwards(node))

    def appends_in_loop(self, frame: Frame) -> list[ast.Call]:
        """The calls that append to something, in the innermost loop around a frame."""
        node = self.node_at(frame)
        around = self.outwards(node) if node else ()
        loop = next((each for each in around if isinstance(each, ast.For | ast.While)), None)
        calls = (each for each in ast.walk(loop) if isinstance(each, ast.Call)) if loop else ()
        return [call for call in calls if getattr(call.func, "attr", "") in ("append", "extend", "add")]

    def is_cleaning_up(self, frame: Frame, thrown_at: int) -> bool:
        """Whether a frame is in code that runs while an exception from that line goes on outwards."""

        def within(line: int, block: list[ast.stmt]) -> bool:
            return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)

        for node in self._parents:
            if isinstance(node, ast.With) and within(thrown_at, node.body):
                if node.lineno <= frame.line < node.body[0].lineno:
                    return True
            elif isinstance(node, ast.Try) and node.lineno < thrown_at < frame.line:
                passing_on = [h.body for h in node.handlers if re.search(r"\braise\b|exit\(", ast.unparse(h))]
                if any(within(frame.line, block) for block in (node.finalbody, *passing_on)):
                    return True
        return False

    def _scope_of(self, node: ast.AST) -> ast.AST | None:
        return next((parent for parent in self.outwards(node) if isinstance(parent, _SCOPES)), None)

    def _trace(self, node: ast.AST, seen: set[ast.AST], depth: int) -> tuple[list[tuple[str, ast.AST]], str] | None:
        """The variables that lead from `node` to something that varies by host, and what that is."""
        if node in seen:
            return None
        seen.add(node)
        if direct := origin_in([node]):
            return [], direct[1].name
        for name, use in _variables(node) if depth < _DEEPEST else ():
            bindings = self._bindings(name, use)
            if not bindings and _NAMES_THE_HOST.search(name.lower()):
                return [(name, _ELSEWHERE)], RANK.name
            for place, value in [*bindings, *((given, given) for given in self._arguments_for(name, use))]:
                # A function's whole body counts where it is traced, and otherwise only what it returns.
                is_called = depth > 0 and isinstance(value, ast.FunctionDef)
                for each in _results(value) if is_called else [value]:
                    if found := self._trace(each, seen, depth + 1):
                        link = [] if isinstance(place, ast.FunctionDef) or place is value else [(name, place)]
                        return link + found[0], found[1]
        return None

    @functools.cached_property
    def _assignments(self) -> dict[str, list[tuple[ast.AST, ast.AST]]]:
        """For each variable or attribute: where it is set, and from what."""
        found: dict[str, list[tuple[ast.AST, ast.AST]]] = {}
        for node in self._parents:
            pairs: list[tuple[ast.AST, ast.AST | None]] = []
            if isinstance(node, ast.Assign):
                pairs = [pair for target in node.targets for pair in _unpacked(target, node.value)]
            elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
                pairs = [(node.target, node.value)]
            elif isinstance(node, ast.For | ast.comprehension):
                pairs = list(_unpacked(node.target, node.iter))
            elif isinstance(node, ast.withitem) and node.optional_vars:
                pairs = [(node.optional_vars, node.context_expr)]
            elif isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, []).append((node, node))
            for target, value in pairs:
                if value is not None and isinstance(target, ast.Name | ast.Attribute):
                    found.setdefault(ast.unparse(target), []).append((target, value))
        return found

    def _bindings(self, name: str, use: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
        everywhere = self._assignments.get(name, [])
        if "." in name:
            return everywhere
        for scope in (parent for parent in self.outwards(use) if isinstance(parent, _SCOPES)):
            own = [binding for binding in everywhere if self._scope_of(binding[0]) is scope]
            parameters = [] if isinstance(scope, ast.Module) else ast.walk(scope.args)
            if own or any(isinstance(parameter, ast.arg) and parameter.arg == name for parameter in parameters):
                return own
        return []


def _results(function: ast.AST) -> list[ast.AST]:
    return [node.value for node in ast.walk(function) if isinstance(node, ast.Return | ast.Yield) and node.value]


def _line_of(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def _unpacked(target: ast.AST, value: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    is_pairwise = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for index, part in enumerate(target.elts):
        yield from _unpacked(part, value.elts[index] if is_pairwise and isinstance(value, ast.Tuple) else value)


def _variables(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load):
            yield ast.unparse(part), part


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(branch))
