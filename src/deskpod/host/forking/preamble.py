"""Finds where the imports and settings of a user's file end, and marks that place in its code.

A template forks at the mark. `fork_triggers` compiles each of the user's files through this; the files themselves are
not changed.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import CodeType

# An audit event, since raising one leaves no name in the user's module. Where the job only joins its cluster and then
# goes on importing, the event carries those imports.
END_EVENT = "deskpod.end_of_preamble"
# Raised before each statement of the preamble, with whether it is more than an import. A name that is listed below may
# be one of the user's own functions, and any call may lead to one, so `fork_triggers` follows those statements' calls.
STATEMENT_EVENT = "deskpod.statement"

# Calls whose result follows from their arguments, the environment or the command line. The last two have fork_triggers.
_SETTINGS = re.compile(
    r"(os\.)?(environ\.\w+|getenv|getcwd|cpu_count|path\.\w+)|sys\.path\.\w+|(pathlib\.)?Path"
    r"|(\w+\.)?config\.(update|parse_flags_with_absl)|(warnings\.)?(filterwarnings|simplefilter)"
    r"|(logging\.)?(getLogger|basicConfig)|(\w+\.)?(ArgumentParser|DEFINE_\w+)"
    r"|(\w+\.)?(dataclass|field|TypeVar|ParamSpec|NewType|namedtuple|partial|cache|lru_cache)|re\.compile"
    r"|bool|int|float|str|list|tuple|dict|set|frozenset|len|range|min|max|sorted|isinstance|hasattr"
    r"|property|staticmethod|classmethod"
    r"|.*\.(add_argument|parse_args|parse_known_args|setLevel|resolve|absolute)"
    r"|.*\.(format|join|split|strip|lower|upper|startswith|endswith|items)"
)


def compile_marked(source: bytes, path: str) -> CodeType:
    """The file's code, which raises `END_EVENT` before it first does more than import, define and set."""
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    _mark(tree.body)
    _announce(tree.body)
    return compile(tree, path, "exec", dont_inherit=True)


def _mark(block: list[ast.stmt], afterwards: Sequence[ast.stmt] = ()) -> None:
    for index, statement in enumerate(block):
        following = [*block[index + 1 :], *afterwards]
        if isinstance(statement, ast.If) and _is_plain(statement.test):
            branches = [statement.body, statement.orelse]
        elif isinstance(statement, ast.Try):
            branches = [statement.body, *(h.body for h in statement.handlers), statement.orelse, statement.finalbody]
        elif _is_plain(statement):
            continue
        else:
            imports = tuple(map(ast.unparse, takewhile(_is_import, following))) if _only_joins(statement) else ()
            block.insert(index, _event(END_EVENT, imports, statement))
            return
        for branch in branches:
            _mark(branch, following if isinstance(statement, ast.If) else ())


def _announce(block: list[ast.stmt]) -> None:
    """Puts `STATEMENT_EVENT` before each statement. A docstring and `from __future__` must stay first."""
    statements, block[:] = list(block), []
    for statement in statements:
        match statement:
            case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__"):
                pass
            case _:
                block.append(_event(STATEMENT_EVENT, not isinstance(statement, ast.Import | ast.ImportFrom), statement))
        block.append(statement)
        if isinstance(statement, ast.If | ast.Try):
            handlers = [handler.body for handler in getattr(statement, "handlers", ())]
            for branch in (statement.body, statement.orelse, *handlers):
                _announce(branch)


def _event(name: str, argument: object, place: ast.stmt) -> ast.stmt:
    raising = ast.parse(f"__import__('sys').audit({name!r}, {argument!r})").body[0]
    for node in ast.walk(raising):
        ast.copy_location(node, place)
    return raising


def _only_joins(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(function, arguments, keywords)):
            return _dotted(function).endswith("distributed.initialize") and all(map(_is_plain, arguments + keywords))
    return False


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import) or (isinstance(statement, ast.ImportFrom) and not statement.level)


def _is_plain(root: ast.AST) -> bool:
    for node in _run_at_once(root):
        called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        names = (_dotted(function) for function in called if not isinstance(function, ast.Call))
        is_unknown = isinstance(node, ast.Call) and isinstance(node.func, ast.Call)
        if isinstance(node, ast.While | ast.With) or is_unknown or not all(map(_SETTINGS.fullmatch, names)):
            return False
    return True


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _run_at_once(root: ast.AST) -> Iterator[ast.AST]:
    """All but the bodies of functions."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
        pending += [child for child in ast.iter_child_nodes(node) if child not in body]
