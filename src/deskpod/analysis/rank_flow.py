"""Finds the places in one of the user's files where the launcher's rank is taken for `jax.process_index()`.

It follows values through assignments, arithmetic and the file's own functions, with no regard to order.
`rank-confusion` calls this, on the copy of the source that the record holds.
"""

import ast
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from deskpod.analysis.user_source import Source

_CONVERSIONS = ("int", "str", "bool", "int32", "int64", "array", "asarray", "list", "tuple", "reshape", "tolist")
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Slice, ast.Tuple)
_ONLY_FOR_A_LOG = ("disable", "verbose", "quiet", "silent")
_IN_WORKER_ORDER = ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES")

Test = Callable[[ast.AST], bool]


@dataclass(frozen=True)
class Mix:
    """An expression that is right only if the two numbers are equal."""

    node: ast.expr
    how: Literal["broadcast", "index", "compare"]
    rank: ast.AST  # where the rank comes from


def callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def variables_in(node: ast.AST, context: type[ast.AST]) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    named = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[position] if position < len(call.args) else next(named, None)


def _reads(node: ast.AST, variables: Collection[str]) -> bool:
    """Whether this is `os.environ[name]`, `os.getenv(name)` or the like."""
    if isinstance(node, ast.Subscript):
        key: ast.AST | None = node.slice
    else:
        key = node.args[0] if isinstance(node, ast.Call) and node.args and callee(node) in ("get", "getenv") else None
    return isinstance(key, ast.Constant) and key.value in variables


def _is_index(node: ast.AST) -> bool:
    return callee(node) in ("process_index", "host_id") or getattr(node, "attr", "") == "process_index"


def _is_in_index_order(node: ast.AST) -> bool:
    is_all_devices = callee(node) == "devices" and "jax" in ast.unparse(node).partition("(")[0]
    is_mesh = isinstance(node, ast.Attribute) and node.attr == "devices" and "mesh" in ast.unparse(node.value).lower()
    return is_all_devices or is_mesh or callee(node) == "process_allgather"


def _names_its_source(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call) and callee(node) == "broadcast_one_to_all" and bool(argument(node, 1, "is_source"))
    )


class RankFlow:
    """`names` are the variables and the options that give this job its rank."""

    def __init__(self, source: Source, names: Collection[str]) -> None:
        self._source, self._names = source, names
        joins = (node for node in source.nodes() if isinstance(node, ast.Call) and callee(node) == "initialize")
        given = (argument(call, 2, "process_id") for call in joins if "distributed" in ast.unparse(call.func))
        self._passed = {ast.unparse(node) for node in given if isinstance(node, ast.Attribute)}

    def _is_rank(self, node: ast.AST) -> bool:
        is_option = isinstance(node, ast.Attribute) and (node.attr in self._names or ast.unparse(node) in self._passed)
        return is_option or _reads(node, self._names)

    def _operands(self, node: ast.AST) -> list[ast.AST]:
        """What a value is computed from, by steps that keep what it counts."""
        if isinstance(node, _OPERATORS):
            return list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and callee(node) in (*_CONVERSIONS, "split"):
            return [*node.args[:1], *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
        return self._source.values_of(node)

    def _origin(self, node: ast.AST, is_wanted: Test) -> ast.AST | None:
        return next(filter(is_wanted, _reached([node], self._operands)), None)

    def rank_in(self, node: ast.AST) -> ast.AST | None:
        """Where a value gets the launcher's rank from, if it is a number or a test made of that alone."""
        return None if self._origin(node, _is_index) else self._origin(node, self._is_rank)

    def is_of_index(self, node: ast.AST) -> bool:
        return self._origin(node, _is_index) is not None and self._origin(node, self._is_rank) is None

    def tests_around(self, node: ast.AST) -> list[ast.AST]:
        return [parent.test for parent in self._source.outwards(node) if isinstance(parent, ast.If | ast.While)]

    def behind(self, nodes: list[ast.AST]) -> list[ast.AST]:
        """All that may have gone into these values, or decided that they were computed."""

        def inputs(node: ast.AST) -> list[ast.AST]:
            if _names_its_source(node):  # all hosts have the same from there on
                return []
            values = self._source.values_of(node)
            if any(map(_names_its_source, values)):
                return []
            tests = [test for value in values for test in self.tests_around(value)]
            if isinstance(node, ast.Call) and values:  # the results lead to those arguments that matter
                return [*values, *tests]
            parts = (part for part in ast.iter_child_nodes(node) if getattr(part, "arg", "") not in _ONLY_FOR_A_LOG)
            return [*parts, *values, *tests]

        return list(_reached(nodes, inputs))

    def rank_behind(self, nodes: list[ast.AST]) -> ast.AST | None:
        return next(filter(self._is_rank, self.behind(nodes)), None)

    def _leader_behind(self, value: ast.AST) -> ast.AST | None:
        """A test for rank 0 that has chosen this value."""
        for node in self.behind([value]):
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            is_zero = (isinstance(side, ast.Constant) and side.value in (0, "0") for side in sides)
            if any(is_zero) and (rank := self.rank_in(node)):
                return rank
        return None

    @functools.cached_property
    def mixes(self) -> list[Mix]:
        if not any(map(self._is_rank, self._source.nodes())):
            return []
        return [mix for node in self._source.nodes() if (mix := self._mix_at(node))]

    def _mix_at(self, node: ast.AST) -> Mix | None:
        rank = None
        if isinstance(node, ast.Call) and callee(node) == "broadcast_one_to_all" and not _names_its_source(node):
            rank = self._leader_behind(value) if (value := argument(node, 0, "in_tree")) else None
            return Mix(node, "broadcast", rank) if rank else None
        if isinstance(node, ast.Call) and callee(node) == "local_devices":
            rank = self.rank_in(index) if (index := argument(node, 0, "process_index")) else None
        elif isinstance(node, ast.Subscript) and self._origin(node.value, _is_in_index_order):
            rank = self.rank_in(node.slice)
        elif isinstance(node, ast.Subscript) and self.is_of_index(node.slice):
            rank = self._origin(node.value, lambda each: _reads(each, _IN_WORKER_ORDER))
        elif isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            rank = next(filter(None, map(self.rank_in, sides)), None) if any(map(self.is_of_index, sides)) else None
            is_filter = isinstance(next(self._source.outwards(node)), ast.comprehension)
            return Mix(node, "index" if is_filter else "compare", rank) if rank else None
        return Mix(node, "index", rank) if rank and isinstance(node, ast.expr) else None

    def is_unconditional(self, node: ast.AST, lines_run: Collection[int]) -> bool:
        """Whether nothing but the rank decides that a statement runs, in the script or in a function that has run."""
        around = list(self._source.outwards(node))
        functions = [each for each in around if isinstance(each, ast.FunctionDef) and each.name != "main"]
        has_run = all(any(each.lineno < line <= (each.end_lineno or 0) for line in lines_run) for each in functions)
        tests = [each.test for each in around if isinstance(each, ast.If | ast.IfExp | ast.While)]
        return has_run and all(self.rank_in(test) or "__name__" in ast.unparse(test) for test in tests)


def _reached(starts: list[ast.AST], following: Callable[[ast.AST], list[ast.AST]]) -> Iterator[ast.AST]:
    seen, pending = set(starts), list(starts)
    for node in pending:
        yield node
        fresh = [each for each in following(node) if each not in seen]
        seen.update(fresh)
        pending += fresh
