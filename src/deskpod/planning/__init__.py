"""`deskpod plan`: compiles a job for several pods and settings, and ranks those that fit.

`request` checks what is asked for. Each candidate is a dry run in a process of its own (`candidate`), which `figures`
turns into a row. `search` chooses the values of a range.
"""

import concurrent.futures
import os
import threading
from collections.abc import Callable

from deskpod.findings.plans import CLOSE, Candidate, Plan
from deskpod.launcher import capacity
from deskpod.launcher.interruptions import Interruptions
from deskpod.planning import figures
from deskpod.planning.candidate import DryRuns
from deskpod.planning.request import Request, Setting
from deskpod.planning.search import RangeSearch

Progress = Callable[[Candidate | None, int], None]
"""Hears of each new row, with the number of settings that are done."""

_BYTES_FOR_A_RUN = 4 << 30  # a large trainer and its compile
_POLL_SECONDS = 0.1
_ORDER = ("fits", "out-of-memory", "failed", "skipped")


def _runs_at_once() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, capacity.this_machine().free_bytes // _BYTES_FOR_A_RUN))


class _Planner:
    def __init__(self, request: Request, runs: DryRuns, progress: Progress) -> None:
        self._request, self._runs, self._progress = request, runs, progress
        self._lock, self._done = threading.Lock(), 0

    def _tell(self, row: Candidate | None) -> None:
        with self._lock:
            self._done += row is None
            self._progress(row, self._done)

    def _try(self, setting: Setting) -> Candidate:
        try:
            outcome = self._runs.run(self._request.job(setting))
        except OSError as error:  # the other candidates' figures stand
            outcome = f"deskpod cannot start its run: {error}"
        if outcome is None:
            return self._request.row(setting, "skipped", "the plan was interrupted")
        self._tell(row := figures.row_of(self._request, setting, outcome))
        return row

    def rows_of(self, setting: Setting) -> list[Candidate]:
        """One row, or one for each value of the range."""
        if self._request.range is None:
            rows = [self._try(setting)]
        else:
            name, values = self._request.range
            search = RangeSearch(values, self._request.devices(setting))
            while (value := search.next_value()) is not None:
                search.rows[value] = self._try(setting.with_value(name, value))
            rows = [
                search.rows.get(value)
                or self._request.row(setting.with_value(name, value), "skipped", search.why_skipped(value))
                for value in values
            ]
        self._tell(None)
        return rows


def make_plan(request: Request, progress: Progress) -> Plan:
    """After Ctrl-C, it gives what is known."""
    with (
        Interruptions() as interruptions,
        concurrent.futures.ThreadPoolExecutor(request.jobs or _runs_at_once()) as pool,
        DryRuns() as runs,
    ):
        planner = _Planner(request, runs, progress)
        futures = [pool.submit(planner.rows_of, setting) for setting in request.settings]
        while concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
            if interruptions.happened:
                runs.stop()
        rows = [row for future in futures for row in future.result()]
    _refuse_copies(rows)
    rows.sort(key=lambda row: (_ORDER.index(row.status), -row.speed))
    fitting = [row for row in rows if row.status == "fits"]
    return Plan(rows, 0 if fitting else None, _notes(fitting), interruptions.happened)


def _work(row: Candidate) -> object:
    assert row.program
    return row.pod, row.bytes, row.seconds, [port.type for port in row.program.arguments]


def _refuse_copies(rows: list[Candidate]) -> None:
    """The same programs cannot work through more items, whatever `--items` says."""
    counted = sorted((row for row in rows if row.status == "fits" and row.items), key=lambda row: row.items or 0)
    firsts: dict[str, Candidate] = {}
    for row in counted:
        if (first := firsts.setdefault(repr(_work(row)), row)).items != row.items:
            row.status, row.is_unchecked = "failed", True
            row.items_per_second = row.dollars_per_million_items = None
            row.why = (
                f"its programs are those of {first.setting}: the job ignores this value, or uses it only as it runs"
            )


def _notes(fitting: list[Candidate]) -> list[str]:
    if not fitting:
        return []
    best, notes = fitting[0], []
    if close := [row.name for row in fitting[1:] if row.speed >= (1 - CLOSE) * best.speed]:
        others = f"{close[0]} and {len(close) - 1} more are" if close[1:] else f"{close[0]} is"
        notes.append(f"{others} closer to the best than the prediction can tell")
    if best.why and (sure := next((row for row in fitting if not row.why), None)):
        notes.append(f"the best may not fit. The fastest with room to spare is {sure.name}")
    priced = [row for row in fitting if row.dollars_per_million_items]
    if (cheapest := min(priced, key=lambda row: row.dollars_per_million_items or 0, default=best)) is not best:
        notes.append(f"the cheapest for each item is {cheapest.name}")
    if len(fitting) > 1 and len({repr(_work(row)) for row in fitting}) == 1:
        notes.append("all that fit have the same programs. See that the job reads the values that are tried")
    if any(row.program and row.program.has_unknown_trips for row in fitting):
        notes.append("a loop of unknown length counts once, so the times are lower bounds, and may be out of order")
    names = [f"`{each.function}`" for each in (best.program, *best.updates) if each]
    step = f"the step is {' with '.join(names)}"
    if len({(row.batch, row.items is None) for row in fitting}) > 1:
        notes.append(f"{step}. Its batch is not the same argument in all rows, which may be out of order: give --items")
    elif best.batch:
        notes.append(f"{step}, and its items are the elements of `{best.batch}`. --until and --items say otherwise")
    elif best.items is None:
        notes.append(f"{step}. Its batch is not known, so this ranks by its time: give --items")
    else:
        notes.append(f"{step}, and --items counts for one launch of it, even where the job accumulates over several")
    notes.append("a plan compares no hosts, and sees nothing that follows the first steps. The best one's command does")
    return notes
