"""`missed-donation`: a step's result replaces its argument, and both are live since the argument is not donated.

To donate an array that the job may still need would break the job. So the job must have dropped it without another use,
at an assignment that no test could have skipped, or as the function that ends with the call returns.
"""

import ast
from collections import Counter
from collections.abc import Iterable

from deskpod.analysis import Finding, History, Kind, Stack, places, tried_fixes
from deskpod.analysis.costs import CostedProgram, JobCost, WasteCheck
from deskpod.analysis.keeping import kept_by
from deskpod.analysis.user_source import Source
from deskpod.findings import memory_text
from deskpod.programs.savings import donatable
from deskpod.record.costs import FIRST_OF_FILTER_JIT, REST_OF_FILTER_JIT, Trial
from deskpod.record.events import ArgumentFollowed, Event

KIND = Kind("missed-donation", "warning", "The old arrays stay in memory while the new ones are written beside them.")

_OF_FILTER_JIT = {FIRST_OF_FILTER_JIT: "its first argument", REST_OF_FILTER_JIT: "a later argument"}

_CHOICES = (ast.IfExp, ast.BoolOp)
_PLAIN = (ast.Assign, ast.Return)
_JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Raise)


def _statement(source: Source, line: int) -> ast.stmt | None:
    around = [n for n in source.nodes() if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
    return around[-1] if around else None


def _names(nodes: Iterable[ast.AST], context: type[ast.AST] = ast.expr_context) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {ast.unparse(p) for p in parts if isinstance(p, ast.Name | ast.Attribute) and isinstance(p.ctx, context)}


def _is_kept(source: Source, call: ast.stmt, drop: ast.stmt, names: set[str]) -> bool:
    """Whether the loop round a step puts its state aside, as the best so far or for a history, however seldom."""
    loops = [node for node in source.outwards(call) if isinstance(node, ast.For | ast.While)]
    nodes = ast.walk(loops[-1]) if loops else ()
    kept = {name for node in nodes if node is not drop for name in kept_by(source, node)}
    return any(f"{each}.".startswith(f"{name}.") for each in kept for name in names)


def _is_dropped_on_return(run: History, launched: Stack, dropped: Stack) -> bool:
    """The call is the last thing that its function does, and that function's variables were the last to hold it."""
    place = launched.place
    if not place or not (source := run.source(place.file)) or not (call := _statement(source, place.line)):
        return False
    function = next(source.outwards(call))
    is_last = isinstance(function, ast.FunctionDef) and function.body[-1] is call and isinstance(call, _PLAIN)
    lines = [[frame[:2] for frame in stack.user_frames] for stack in (launched, dropped)]
    has_a_choice = any(isinstance(node, _CHOICES) for node in ast.walk(call))
    return is_last and not has_a_choice and lines[0][1:] == lines[1]


def _is_always_dropped(run: History, launched: Stack, dropped: Stack, is_replaced: bool) -> bool:
    if _is_dropped_on_return(run, launched, dropped):
        return True
    place = dropped.place
    if not place or not (source := run.source(place.file)):
        return False
    caller = next((f for f in launched.user_frames if (f.file, f.function) == (place.file, place.function)), None)
    call, drop = caller and _statement(source, caller.line), _statement(source, place.line)
    if not call or not drop or any(isinstance(node, _CHOICES) for node in ast.walk(drop)):
        return False
    assigned = _names([drop], ast.Store) & _names([call], ast.Load)
    if _is_kept(source, call, drop, assigned):
        return False
    if call is drop:
        return is_replaced or bool(assigned)
    block = next(
        (body for _, body in ast.iter_fields(next(source.outwards(call))) if isinstance(body, list) and call in body),
        [],
    )
    if not assigned or not isinstance(drop, ast.Assign) or drop not in block[block.index(call) :]:
        return False
    between = [*block[block.index(call) + 1 : block.index(drop)], drop.value]
    return not assigned & _names(between) and not any(isinstance(n, _JUMPS) for each in between for n in ast.walk(each))


def _is_set_up(run: History, program: CostedProgram, launched: Stack) -> bool:
    """A call in no loop that gives far more than it takes builds the state, and is no step."""
    for frame in launched.user_frames:
        source = run.source(frame.file)
        call = source and _statement(source, frame.line)
        if source and call and any(isinstance(node, ast.For | ast.While) for node in source.outwards(call)):
            return False
    taken, given = (sum(port.bytes for port in ports) for ports in (program.cost.arguments, program.cost.results))
    return given > 1.5 * taken


class DonationCheck(WasteCheck):
    reads = (ArgumentFollowed,)

    def start(self, run: History) -> None:
        self._fates: dict[tuple[str, str], dict[str, tuple[Stack, Stack]]] = {}

    def observe(self, host: int, event: Event) -> None:
        assert isinstance(event, ArgumentFollowed)
        stacks = self.run.hosts[host].stack(event.launched_at), self.run.hosts[host].stack(event.stack)
        self._fates.setdefault((event.program, event.argument), {}).setdefault(event.fate, stacks)

    def wastes(self, job: JobCost) -> Iterable[Finding]:
        for program in job.programs:
            if job.worthwhile(program, *tried_fixes.RESHARDINGS):  # its arrays should be smaller in the first place
                continue
            spare = {
                name: fates["dropped"][0]
                for (number, name), fates in self._fates.items()
                if number == program.event.program and "dropped" in fates and "used" not in fates
                if _is_always_dropped(self.run, *fates["dropped"], "replaced" in fates)
                if not _is_set_up(self.run, program, fates["dropped"][0])
            }
            if REST_OF_FILTER_JIT not in spare and (program.event.program, REST_OF_FILTER_JIT) in self._fates:
                continue  # Equinox cannot donate the first alone
            saved = donatable(program.cost, spare)
            trials = (each for each in program.cost.trials if each.edit == "donate" and not each.why_untried)
            trial = next((each for each in trials if saved.keys() >= set(each.parameters)), None)
            if job.scale.is_much_memory(program.cost.bytes - trial.bytes if trial else saved.total()):
                yield self._explain(program, saved, spare[next(iter(saved))], trial)

    def _explain(self, program: CostedProgram, saved: Counter[str], launched: Stack, trial: Trial | None) -> Finding:
        names = ", ".join(_OF_FILTER_JIT.get(name, f"`{name}`") for name in saved)
        is_named = all(name.isidentifier() for name in saved)
        option = f"donate_argnames={list(saved)}" if is_named else "its position in donate_argnums"
        fix = f"give jit {option}"
        if saved.keys() & _OF_FILTER_JIT.keys():
            which = "all" if FIRST_OF_FILTER_JIT in saved else "all-except-first"
            fix = f'give filter_jit donate="{which}", which gives up the small arrays among those arguments too'
        most = f"mending it saves up to {memory_text(saved.total())} of {memory_text(program.cost.bytes)}"
        return program.finding(
            KIND,
            f"`{program.name}` replaces {names} without donating it",
            places.at(self.run, launched, program.hosts)
            + tried_fixes.jitted_at(program)
            + places.definition(self.run, program.event.defined_at, program.hosts),
            tried_fixes.saving(program, trial) if trial else most,
            fix=fix,
        )
