"""Finds what a script or a notebook's cell uses of JAX, less what it uses only where JAX has it.

`removed_apis` calls `uses_in`. The code is parsed and never run.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_MAGIC = re.compile(r"^(\s*)(?:[!%?].*|\w+ ?= ?[!%].*|[\w.]+\?+)$", re.MULTILINE)
_ALLOWS_FOR_IT = re.compile(
    r"(has|get)attr\((?!(self\.)?(args|cfg|opts?)\b)|find_spec|signature|\bdir\(|TYPE_CHECKING"
    r"|(?<![a-z]_)version|(jax|lib|flax|parse|get)_version",
    re.IGNORECASE,
)
_CATCHES_IT = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|TypeError|Exception")


@dataclass
class Use:
    """A name such as `jax.a.b`, `jax.f(key=)` or `config:jax_a`, and where it stands."""

    name: str
    line: int
    columns: tuple[int, int] | None = None  # in bytes


def _gives_up(handler: ast.ExceptHandler) -> bool:
    return bool(re.fullmatch(r"raise|((sys|os)\.)?_?exit\(.*|raise SystemExit.*", ast.unparse(handler.body[-1])))


def _identifiers(nodes: Iterable[ast.AST]) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    names = {getattr(part, "id", None) or getattr(part, "attr", "") for part in parts}
    return names - {"", "self", "cls", "jax"}


def _imports_only_others(block: list[ast.stmt]) -> bool:
    return all(isinstance(line, ast.Import) and "jax" not in ast.unparse(line) for line in block)


def flags_in(tree: ast.AST) -> set[str]:
    """The variables, attributes and functions that may tell which JAX this is."""
    flags = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value) if _ALLOWS_FOR_IT.search(ast.unparse(value)):
                flags |= _identifiers(targets)
            case ast.AnnAssign(target, _, ast.expr() as value) if _ALLOWS_FOR_IT.search(ast.unparse(value)):
                flags |= _identifiers([target])
            case ast.FunctionDef(name, _, body) if _ALLOWS_FOR_IT.search(ast.unparse(body[-1])):
                flags.add(name)
            case ast.Try(body, handlers) if not _imports_only_others(body):
                stores = (part for each in handlers for part in ast.walk(each) if isinstance(part, ast.Assign))
                flags |= _identifiers(target for store in stores for target in store.targets)
    return flags


class Uses(ast.NodeVisitor):
    """`aliases` gives each name of the code's its meaning, and carries over from one cell to the next."""

    def __init__(self, aliases: dict[str, str], flags: set[str], has_lazy_annotations: bool) -> None:
        self._aliases, self._flags, self._has_lazy_annotations = aliases, flags, has_lazy_annotations
        self._in_function = self._in_branch = False
        self.restored: set[str] = set()  # names of JAX's that it puts back, and attributes of its own
        self.found: list[Use] = []
        self.variables: list[Use] = []  # of the environment, that it sets
        self._is_guarded = False

    def _add(self, name: str, node: ast.expr | ast.stmt | ast.alias | ast.keyword) -> None:
        columns = (node.col_offset, node.end_col_offset or 0) if node.end_lineno == node.lineno else None
        if not self._is_guarded:
            self.found.append(Use(name, node.lineno, columns))

    def _visit_guarded(self, nodes: Sequence[ast.AST], is_guarded: bool) -> None:
        """Code that allows for several releases is right as it is."""
        outer, self._is_guarded = self._is_guarded, self._is_guarded or is_guarded
        for node in nodes:
            self.visit(node)
        self._is_guarded = outer

    def _visit_branches(self, nodes: Sequence[ast.AST], is_guarded: bool) -> None:
        outer, self._in_branch = self._in_branch, True
        self._visit_guarded(nodes, is_guarded)
        self._in_branch = outer

    def _asks_which_jax(self, test: ast.expr) -> bool:
        return bool(_identifiers([test]) & self._flags or _ALLOWS_FOR_IT.search(ast.unparse(test)))

    def visit_Try(self, node: ast.Try) -> None:
        catching = [each for each in node.handlers if each.type is None or _CATCHES_IT.search(ast.unparse(each.type))]
        is_guard = any(not _gives_up(each) for each in catching)
        self._visit_branches([*node.body, *node.handlers], is_guard)
        self._visit_branches([*node.orelse, *node.finalbody], False)
        if is_guard and self._in_function and isinstance(node.body[-1], ast.Return):
            self._is_guarded = True  # the rest of the function is its fallback

    def visit_With(self, node: ast.With) -> None:
        managers = " ".join(ast.unparse(item.context_expr) for item in node.items)
        catches = re.search(r"suppress|[rR]aises", managers) and _CATCHES_IT.search(managers)
        self._visit_guarded([*node.items, *node.body], bool(catches))

    def visit_If(self, node: ast.If) -> None:
        is_guard = self._asks_which_jax(node.test)
        self._visit_branches(list(ast.iter_child_nodes(node)), is_guard)
        if is_guard and self._in_function and isinstance(node.body[-1], ast.Return):
            self._is_guarded = True  # the rest of the function is its `else`

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self._visit_guarded(list(ast.iter_child_nodes(node)), self._asks_which_jax(node.test))

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self._visit_guarded(node.values, any(map(self._asks_which_jax, node.values[:-1])))

    def visit_Assign(self, node: ast.Assign) -> None:
        if self._asks_which_jax(node.value):
            self._flags = self._flags | _identifiers(node.targets)
        for child in (node.value, *node.targets):
            self.visit(child)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._visit_guarded([node.annotation], self._has_lazy_annotations or self._in_function)
        for child in filter(None, (node.value, node.target)):
            self.visit(child)

    def visit_arg(self, node: ast.arg) -> None:
        self._visit_guarded([node.annotation] if node.annotation else [], self._has_lazy_annotations)

    def _bind(self, name: str, meaning: str) -> None:
        is_one_of_two = self._in_branch and self._aliases.get(name, meaning) != meaning
        self._aliases[name] = "" if is_one_of_two else meaning

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._bind(alias.asname or top, alias.name if alias.asname else top)
            self._add(alias.name, alias)
            self._add(f"import:{alias.name}", alias)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        self._add(f"from:{module}", node)
        for alias in node.names:
            if (module, alias.name) == ("__future__", "annotations"):
                self._has_lazy_annotations = True
            self._bind(alias.asname or alias.name, f"{module}.{alias.name}")
            self._add(f"{module}.{alias.name}", alias)

    def _dotted(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{base}.{node.attr}" if (base := self._dotted(node.value)) else ""
        return self._aliases.get(node.id, "") if isinstance(node, ast.Name) else ""

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        self.visit(node.args)
        if not isinstance(node, ast.Lambda):
            self._visit_guarded(node.decorator_list, False)
            self._visit_guarded([node.returns] if node.returns else [], self._has_lazy_annotations)
            self._aliases.pop(node.name, None)
        outer = self._aliases, self._in_function
        parameters = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        self._aliases = {name: meaning for name, meaning in self._aliases.items() if name not in parameters}
        self._in_function = True
        self._visit_guarded(node.body if isinstance(node.body, list) else [node.body], False)
        self._aliases, self._in_function = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        outer, self._aliases = self._aliases, dict(self._aliases)
        self._visit_guarded([*node.generators, *ast.iter_child_nodes(node)], False)  # its variables come first
        self._aliases = outer

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        fields = (each.target for each in node.body if isinstance(each, ast.AnnAssign))
        self.restored |= {f".{name}" for name in _identifiers(fields)}
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store) and not self._is_guarded:
            self._aliases.pop(node.id, None)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if name := self._dotted(node):
            if isinstance(node.ctx, ast.Store):
                self.restored.add(name)
            else:
                self._add(name, node)
            return
        if isinstance(node.ctx, ast.Store) or ast.unparse(node.value) == "self":
            self.restored.add(f".{node.attr}")
        elif any(name.startswith("jax") for name in self._aliases.values()):
            self._add(f".{node.attr}", node)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if self._dotted(node.value) == "os.environ" and isinstance(node.ctx, ast.Store):
            self.variables += [Use(str(node.slice.value), node.lineno)] if isinstance(node.slice, ast.Constant) else []
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        called = self._dotted(node.func)
        first = node.args[0].value if node.args and isinstance(node.args[0], ast.Constant) else None
        if called in ("os.environ.setdefault", "os.putenv"):
            self.variables.append(Use(str(first), node.lineno))
        is_setattr = isinstance(node.func, ast.Name) and node.func.id == "setattr" and len(node.args) == 3
        if is_setattr and (module := self._dotted(node.args[0])):
            name = node.args[1]
            self.restored.add(f"{module}.{name.value!s}" if isinstance(name, ast.Constant) else f"{module}.*")
        if called.startswith("jax") and called.endswith("config.update"):
            self._add(f"config:{first!s}", node)
        if called.startswith("jax") or any(self._dotted(argument).startswith("jax") for argument in node.args[:1]):
            for keyword in node.keywords:
                self._add(f"{keyword.arg}=", keyword)
                if keyword.arg and called.startswith("jax"):
                    self._add(f"{called}({keyword.arg}=)", keyword)
        self.generic_visit(node)


def parse(code: str) -> ast.AST:
    """Raises SyntaxError or ValueError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(code)
        except SyntaxError:  # a notebook's own commands
            is_other_language = re.match(r"\s*%%(?!time|capture)", code)
            return ast.parse(
                "" if is_other_language else _MAGIC.sub(r"\1pass", re.sub(r"(?m)^([!%].*)\\\n.*", r"\1\n", code))
            )


def uses_in(code: str, aliases: dict[str, str], flags: set[str], has_lazy_annotations: bool) -> Uses:
    """Finds what this code uses of JAX. Raises SyntaxError or ValueError."""
    uses = Uses(aliases, flags, has_lazy_annotations)
    uses.visit(parse(code))
    for number, line in enumerate(code.split("\n"), 1):
        if re.match(r"\s*[!%].*pip .*jax\[cuda12_pip\]", line):
            uses.found.append(Use("jax[cuda12_pip]", number))
        uses.variables += [Use(name, number) for name in re.findall(r"^\s*%(?:set_)?env (\w+)", line)]
    return uses
