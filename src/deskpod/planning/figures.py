"""Turns the report of a candidate's dry run into its row: whether it fits, how fast it is, and what it costs."""

import math
import re

from deskpod.findings import CompiledProgram, Report, memory_text
from deskpod.findings.costs import describe_memory
from deskpod.findings.plans import Candidate
from deskpod.planning.request import Request, Setting
from deskpod.programs.savings import sides_of
from deskpod.record.costs import Port, parameter_of

_LIKELY_ERROR = 0.05  # of the temporary buffer. Further over the limit, a run may still only warn
_LARGEST_KEY = 4  # elements
_KEYS = re.compile(r"uint32\[[\d,]+,2\]|key<.*")


def needed(program: CompiledProgram) -> int:
    return (program.peak_bytes or 0) + program.held_bytes


def most_that_fits(program: CompiledProgram) -> int:
    return program.limit_bytes + min(program.margin_bytes, int(_LIKELY_ERROR * (program.temporary_bytes or 0)))


def _is_too_large(program: CompiledProgram) -> bool:
    return program.status == "out-of-memory" or needed(program) > most_that_fits(program)


def _doubt(report: Report) -> str:
    """Why it may not fit after all, whatever the user has silenced."""
    for program in report.programs:
        if program.margin_bytes and needed(program) + program.margin_bytes > program.limit_bytes:
            return f"may not fit: the figure is good to about {memory_text(program.margin_bytes)}"
    return next((each.summary for each in (*report.findings, *report.silenced) if each.kind == "out-of-memory"), "")


def _step(report: Report, until: str | None) -> CompiledProgram | None:
    """The longest of the programs that `--until` names, or else of those with a gradient, or else of all."""
    timed = [each for each in report.programs if each.estimate]
    named = [each for each in timed if until and each.function.rpartition(".")[2] == until.rpartition(".")[2]]
    chosen = named or [each for each in timed if each.has_gradient] or timed
    return max(chosen, key=lambda each: each.estimate.seconds if each.estimate else 0, default=None)


def _only_makes_arrays(program: CompiledProgram) -> bool:
    """As a model's initialisation does, which is all that is left of a job whose loop never runs."""
    given, made = (sum(port.bytes for port in ports) for ports in (program.arguments, program.results))
    computes = program.has_gradient or bool(program.estimate and program.estimate.flops)
    return not (computes or program.is_repeated) and given < made / 100


def _updates(report: Report, step: CompiledProgram) -> list[CompiledProgram]:
    """The programs that are launched with the step, and replace its weights: an optimiser's, or an average's."""
    if not step.has_gradient or not step.results:
        return []
    weight = max(step.results, key=_elements).type
    others = (each for each in report.programs if each.is_repeated and each.estimate and not each.has_gradient)
    by_name = {each.function: each for each in others}
    return [
        each
        for each in by_name.values()
        if all(any(port.type == weight for port in ports) for ports in (each.arguments, each.results))
    ]


def _elements(port: Port) -> int:
    return math.prod(sides_of(port.type))


def _batch(step: CompiledProgram) -> Port | None:
    """The largest array of the last parameter that is no state, and whose arrays all have one length."""
    parameters: dict[str, list[Port]] = {}
    for port in step.arguments:
        if port.name and _elements(port) > _LARGEST_KEY and not _KEYS.fullmatch(port.type):
            parameters.setdefault(parameter_of(port.name), []).append(port)
    returned = {port.type for port in step.results}
    alike = [ports for ports in parameters.values() if len({sides_of(port.type)[0] for port in ports}) == 1]
    fed = [ports for ports in alike if not all(port.type in returned for port in ports)]
    return max((fed or alike)[-1], key=_elements) if alike else None


def _what_fills(program: CompiledProgram) -> str:
    rows = describe_memory(program.memory)
    if not rows:
        return f"`{program.function}` does not fit"
    size, place, what = rows[0]
    return f"{size} in `{program.function}`{f' at {place}' if place else ''}, {what}"


def row_of(request: Request, setting: Setting, report: Report | str) -> Candidate:
    row = request.row(setting, "failed")
    if isinstance(report, str):
        row.why, row.is_unchecked = report, True
        return row
    row.findings, row.not_checked, row.sources = report.findings, report.not_checked, report.overview.sources
    for finding in (each for each in report.findings if each.program):  # that is in a record which is not kept
        finding.program, finding.fix = None, f"run it by itself, to keep the program:\n{row.command}"
    error = next((finding for finding in report.findings if finding.severity == "error"), None)
    fullest = max(report.programs, key=lambda each: (_is_too_large(each), needed(each)), default=None)
    until = request.job(setting).options.until
    step = _step(report, until)
    if fullest and _is_too_large(fullest):
        row.status, row.why, row.program = "out-of-memory", _what_fills(fullest), fullest
    elif error:
        row.status = "out-of-memory" if error.kind == "out-of-memory" else "failed"
        row.why, row.is_unchecked = error.summary, report.exit_status == 2 or report.run.ending == "timeout"
        return row
    elif report.problems or not step or not fullest:
        row.why, row.is_unchecked = next(iter(report.problems), "the job compiles no step"), True
        return row
    elif _only_makes_arrays(step) and not until:
        row.why, row.is_unchecked = (
            f"the job launches no step, and ends after `{step.function}`. If that is one, give --until",
            True,
        )
        return row
    else:
        row.status, row.why, row.program = "fits", _doubt(report), step
        row.updates = _updates(report, step)
        _add_speed(row, request, setting, step)
    row.bytes, row.limit_bytes = needed(fullest) or None, fullest.limit_bytes
    return row


def _add_speed(row: Candidate, request: Request, setting: Setting, step: CompiledProgram) -> None:
    estimates, pod = [each.estimate for each in (step, *row.updates) if each.estimate], request.job(setting).pod
    row.seconds = seconds = sum(each.seconds for each in estimates)
    if estimates[0].range_seconds:
        least, most = zip(*(each.range_seconds or (each.seconds, each.seconds) for each in estimates), strict=True)
        row.range_seconds = sum(least), sum(most)
        row.share_of_peak = sum((each.share_of_peak or 0) * each.seconds for each in estimates) / seconds
    row.items = request.items_of(setting)
    if row.items is None and (batch := _batch(step)):
        row.items, row.batch = _elements(batch), batch.name
    chip_hours = seconds / 3600 * pod.machines * pod.devices_per_machine / pod.devices_per_chip
    price = request.prices.get(pod.family)
    if row.items and seconds:
        row.items_per_second = row.items / seconds
        row.dollars_per_million_items = price * chip_hours / row.items * 1e6 if price else None
    if request.steps:
        row.chip_hours = chip_hours * request.steps
        row.dollars = price * row.chip_hours if price else None
