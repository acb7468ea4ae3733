"""Makes the report's `programs`: what the pod's compiler made of each, with its memory and its traffic by line."""

from collections.abc import Iterator
from dataclasses import replace

from deskpod.analysis import History, places, pod_compiles
from deskpod.analysis.costs import CostedProgram, costed_programs
from deskpod.findings import CompiledProgram, Finding, memory_text
from deskpod.findings.costs import Estimate, Point
from deskpod.messages.compilers import on_chip_memory

_LEAST, _MOST = 0.85, 1.7  # of the prediction, between which each published run took. See docs/cost.md
_AGREEMENT = 0.02
_SMALL = 1 << 20  # the compilers' peaks leave out some small buffers


def rows(run: History) -> Iterator[CompiledProgram]:
    for hosts, event in pod_compiles.each_program(run):
        status = {"ok": "ok", "unchecked": "not-checked"}.get(event.status, "compiler-failure")
        peak, place = event.peak_bytes, run.hosts[hosts[0]].stack(event.stack).place
        if pod_compiles.is_out_of_memory(event):
            sizes = None if on_chip_memory(event.message) else pod_compiles.shortage(run, event)
            status, peak = "out-of-memory", peak or (int(sizes[0]) if sizes else None)
        file, line = (places.short_path(run, place.file), place.line) if place else (None, None)
        name, limit = pod_compiles.name_of(run, hosts[0], event), pod_compiles.limit_of(run, event)
        row = CompiledProgram(name, file, line, status, peak, limit, round(event.seconds, 3), event.collectives)
        row.temporary_bytes, row.host_bytes = event.temporary_bytes, event.host_bytes
        row.opaque_calls, row.has_gradient = event.opaque_calls, event.has_gradient
        row.margin_bytes, row.is_bounded = event.margin_bytes, event.is_bounded
        row.is_repeated = event.program in run.launched_again
        if launch := pod_compiles.fullest_launch(run, event):
            row.held_bytes = launch[1].held_bytes
        if program := CostedProgram.of(run, hosts, event):
            _add_cost(row, program)
        yield row


def _add_cost(row: CompiledProgram, program: CostedProgram) -> None:
    cost = program.cost
    row.memory, row.arguments, row.results = program.memory(), cost.arguments, cost.results
    row.has_unknown_trips = cost.has_unknown_trips
    row.course = [Point(size, **program.line(program.frame(at) if at else None)) for size, at in cost.course]
    for each in sorted(cost.collectives, key=lambda each: -each.bytes):
        row.traffic.append(replace(each, **program.line(program.frame(each.at))))
    times = {
        "compute": cost.compute_seconds,
        "memory": cost.memory_seconds,
        "communication": cost.communication_seconds,
    }
    bound_by = max(times, key=times.__getitem__)
    row.estimate = estimate = Estimate(
        cost.seconds, bound_by, times["compute"], times["memory"], times["communication"], cost.flops
    )
    estimate.floor_seconds = cost.floor_seconds
    if cost.time:
        row.time = program.time()
        estimate.range_seconds = max(cost.floor_seconds, _LEAST * cost.seconds), _MOST * cost.seconds
        estimate.share_of_peak = cost.flops / cost.seconds / program.run.manifest.pod.speeds.flops


def unchecked(run: History) -> Iterator[str]:
    kernels = {name: None for _, event in pod_compiles.each_program(run) for name in event.opaque_calls}
    if kernels:
        yield f"inside the kernels {', '.join(kernels)}: the compiler saw only their results and scratch memory"
    for hosts, event in pod_compiles.each_program(run):
        if event.is_bounded:
            name = pod_compiles.name_of(run, hosts[0], event)
            yield f"`{name}` with the compiler: it only makes arrays, which fit with room to spare"
    unread: dict[str, dict[str, None]] = {}
    for hosts, event in pod_compiles.each_program(run):
        if event.status in ("ok", "too-large") and (event.cost or event.why_no_cost) and not run.cost(event.cost):
            name = pod_compiles.name_of(run, hosts[0], event)
            unread.setdefault(event.why_no_cost or "the record has lost them", {})[f"`{name}`"] = None
    for why, names in unread.items():
        yield f"memory and traffic by line of {', '.join(names)}: deskpod cannot read the compiler's dump ({why})"
    programs = costed_programs(run)
    loops = (each for each in programs if each.cost.has_unknown_trips)
    if names := {f"`{each.name}`": None for each in loops if each.cost.collectives or each.event.defined_at}:
        yield f"the length of a loop in {', '.join(names)}: its traffic and its time are counted once"
    if untimed := {name: None for each in programs for name in each.cost.untimed_kernels}:
        yield f"the arithmetic of {', '.join(untimed)}: the predicted time counts only their bytes"
    if programs and run.manifest.pod.platform == "tpu":
        yield "how near the predicted times come: they have met no measurement on a TPU"
    for each in programs:
        if (peak := each.event.peak_bytes) and abs(peak - each.cost.bytes) > max(_SMALL, _AGREEMENT * peak):
            found, said = memory_text(each.cost.bytes), memory_text(peak)
            yield f"why the lines of `{each.name}` add up to {found}, where the compiler says {said}"


def sources(run: History, findings: list[Finding]) -> dict[str, list[str]]:
    files = {frame.file for each in costed_programs(run) for stack in each.cost.stacks for frame in stack}
    files |= {frame.file for each in costed_programs(run) for frame in each.stack.frames}
    named = {place.file for finding in findings for place in finding.locations}
    files |= {file for file in run.sources() if places.short_path(run, file) in named} if named else set()
    return {places.short_path(run, file): source.lines for file in sorted(files) if (source := run.source(file))}
