"""Reads from the source whether a job may yet use an array, in a part that a dry run did not come to."""

import ast

from deskpod.analysis.call_stack import Stack
from deskpod.analysis.history import History
from deskpod.analysis.keeping import held_by
from deskpod.analysis.rank_flow import variables_in

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.Module)
_LIBRARIES = {"jax", "jnp", "np"}


def is_a_fallback(run: History, made: Stack) -> bool:
    """Whether it was made for a variable that only some runs replace, as the best weights so far are."""
    for frame in made.user_frames:
        if (source := run.source(frame.file)) and (node := source.node_at(frame)):
            around = [node, *source.outwards(node)]
            maker = next(each for each in around if isinstance(each, ast.stmt))
            scope = next(each for each in around if isinstance(each, _SCOPES))
            loops = (each for each in ast.walk(scope) if isinstance(each, ast.For | ast.While))
            tests = (each for loop in loops for each in ast.walk(loop) if isinstance(each, ast.If))
            if any(variables_in(test, ast.Store) & variables_in(maker, ast.Store) for test in tests):
                return True
    return False


def may_be_used_later(run: History, made: Stack, launched: Stack) -> bool:
    """It is not only if it was made for a variable before the step's loop, and nothing reads that from then on.

    What was made of that variable may hold it too, unless the step's line replaces it.
    """
    pairs = zip(reversed(made.user_frames), reversed(launched.user_frames), strict=False)
    making, launching = next(((first, second) for first, second in pairs if first[:2] != second[:2]), (None, None))
    if not making or not launching or not (source := run.source(making.file)):
        return True
    nodes = [node for frame in (making, launching) if (node := source.node_at(frame))]
    if len(nodes) < 2 or (making.file, making.function) != (launching.file, launching.function):
        return True
    maker, step = (next(n for n in (node, *source.outwards(node)) if isinstance(n, ast.stmt)) for node in nodes)
    loops = [node for node in source.outwards(step) if isinstance(node, ast.For | ast.While)]
    if not loops or not isinstance(maker, ast.Assign):
        return True
    scope = next(node for node in source.outwards(step) if isinstance(node, _SCOPES))
    replaced, holders = variables_in(step, ast.Store), variables_in(maker, ast.Store)
    if not holders or holders <= replaced:
        return True
    holders -= replaced
    for statement in sorted((n for n in ast.walk(scope) if isinstance(n, ast.stmt)), key=lambda node: node.lineno):
        if statement is scope or statement is maker or not holders & variables_in(statement, ast.Load):
            continue
        if statement.lineno >= loops[-1].lineno or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return True
        if isinstance(statement, ast.Assign) and statement.lineno > maker.lineno:
            holders |= {
                name for target in statement.targets for name in variables_in(target, ast.expr_context)
            } - replaced
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            is_given = any(holders & held_by(each) for each in (*call.args, *(each.value for each in call.keywords)))
            if is_given and isinstance(call.func, ast.Attribute):  # as in `callbacks.append(Evaluator(data))`
                holders |= variables_in(call.func, ast.Load) - _LIBRARIES
    return False
