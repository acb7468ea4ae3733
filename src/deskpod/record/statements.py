"""The statements of one of the user's files, with the variables that each reads and sets.

A host's trail notes the values of the first, and `analysis.causes` follows the second back. Both read the source
through this, so that they agree on what a statement is.
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCKS = (ast.stmt, ast.ExceptHandler)


def is_path(node: ast.AST) -> bool:
    """Whether an expression only names something, like `a`, `a.b` or `a["b"][i]`."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant | ast.Name) and is_path(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_path(node.value))


def is_length(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("len"), [argument]):
            return is_path(argument)
    return False


def paths_in(node: ast.AST, hidden: frozenset[str] = frozenset()) -> Iterator[ast.expr]:
    """The longest paths that an expression reads, and the lengths of such. `hidden` are its own variables."""
    if isinstance(node, ast.Lambda):
        hidden |= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    for loop in getattr(node, "generators", ()):
        hidden |= {each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    is_own = any(isinstance(each, ast.Name) and each.id in hidden for each in ast.walk(node)) if hidden else False
    if isinstance(node, ast.expr) and is_read and not is_own and (is_path(node) or is_length(node)):
        yield node
        indices = (each.slice for each in ast.walk(node) if isinstance(each, ast.Subscript))
        yield from (index for index in indices if isinstance(index, ast.Name))
        return
    for child in ast.iter_child_nodes(node):
        yield from paths_in(child, hidden)


@dataclass(eq=False)
class Statement:
    """What runs at a line. Of an `if`, a loop or the like, that is the head alone."""

    file: str
    node: ast.stmt | ast.ExceptHandler
    source: str
    """The text of its first line."""
    scopes: tuple[Function | ast.ClassDef, ...]
    """The functions and classes around it, outermost first."""
    on_its_line: list[ast.stmt] = field(default_factory=list)
    """Further statements that cannot be told from it, as in `if done: break`."""

    @property
    def line(self) -> int:
        return self.node.lineno

    @property
    def function(self) -> str:
        return self.scopes[-1].name if self.scopes else ""

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, ast.For | ast.AsyncFor | ast.While)

    def has_line(self, line: int) -> bool:
        """Whether a line is a part of its head."""
        ends = (getattr(node, "end_lineno", 0) for part in self.parts for node in ast.walk(part))
        starts = (part.lineno for part in self.parts if isinstance(part, ast.expr))
        return min([self.line, *starts]) <= line <= max([self.line, *ends])

    def encloses(self, other: "Statement") -> bool:
        return other.file == self.file and self.line <= other.line <= (self.node.end_lineno or 0)

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        """The expressions that it evaluates itself."""
        if isinstance(self.node, Function):
            return [*self.node.decorator_list, *self.node.args.defaults]
        own = (child for node in (self.node, *self.on_its_line) for child in ast.iter_child_nodes(node))
        return [child for child in own if isinstance(child, ast.expr | ast.withitem)]

    @functools.cached_property
    def text(self) -> str:
        """Of those expressions."""
        return " ".join(map(ast.unparse, self.parts))

    @functools.cached_property
    def paths(self) -> list[ast.expr]:
        found = [path for part in self.parts for path in paths_in(part)]
        if isinstance(self.node, ast.AugAssign) and is_path(self.node.target):
            found.append(self.node.target)
        return list({ast.unparse(path): path for path in found}.values())

    @functools.cached_property
    def targets(self) -> list[ast.expr]:
        """The variables, attributes and items that it assigns."""
        if isinstance(self.node, Function):
            return [ast.Name(self.node.name)]
        if isinstance(self.node, ast.AnnAssign) and self.node.value is None:
            return []
        stored = (node for node in _outside_comprehensions(self.parts) if isinstance(node, ast.expr))
        assigned = (node for node in stored if isinstance(getattr(node, "ctx", None), ast.Store))
        return [node for node in assigned if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]


def _outside_comprehensions(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, ast.comprehension):
            yield node
            yield from _outside_comprehensions(ast.iter_child_nodes(node))


def statements_by_line(file: str, text: str) -> dict[int, Statement]:
    """Gives each line's statement. A file that Python cannot parse has none."""
    lines, found = text.split("\n"), dict[int, Statement]()

    def add(parent: ast.AST, scopes: tuple[Function | ast.ClassDef, ...]) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, _BLOCKS):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                owner = found.get(first)
                if owner and isinstance(node, ast.stmt) and lines[first - 1].encode()[: node.col_offset].strip():
                    owner.on_its_line.append(node)
                else:
                    statement = Statement(file, node, lines[node.lineno - 1], scopes)
                    found.update(dict.fromkeys(range(first, (node.end_lineno or first) + 1), statement))
            if isinstance(node, (*_BLOCKS, ast.match_case)):
                add(node, (*scopes, node) if isinstance(node, Function | ast.ClassDef) else scopes)

    try:
        add(ast.parse(text), ())
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return found
