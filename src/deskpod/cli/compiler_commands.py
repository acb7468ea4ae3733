"""The commands `reduce` and `bisect`. `main` calls the function of each name."""

import contextlib
import dataclasses
import os
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from deskpod.pods import find_pod
from deskpod.reduce import bisection, reduction
from deskpod.views import json_report
from deskpod.views.live import TerminalView
from deskpod.views.reduction import render_bisection, render_reduction
from deskpod.views.terminal import show

_MOST_WORKERS = 8


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    began = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with TerminalView() as view:
        yield lambda status: view.progress(time.monotonic() - began, status, None, is_slow=True)


def reduce(options: Namespace) -> int:
    pod = None if options.pod is None else find_pod(options.pod)
    parallel = options.jobs or min(os.cpu_count() or 1, _MOST_WORKERS)
    request = reduction.Request(
        options.source, options.out, pod, options.jax, options.budget, options.hang_after, parallel
    )
    json_report.check_writable(options.json)
    with _progress() as say:
        result = reduction.reduce(request, say)
    show(render_reduction(result, options.out))
    if options.json:
        found = result.reproducer
        fields = {name: value for name, value in vars(result).items() if name != "reproducer"}
        fields |= {"source": str(result.source), "fails": found is not None, "error": found and found.error}
        fields |= {
            "pass": found and (found.in_pass or None),
            "workaround": found.flag if found and found.workaround else None,
        }
        json_report.write_fields(fields, options.json)
    return 130 if result.ending == "interrupted" else 2 if result.unproved else 0


def bisect(options: Namespace) -> int:
    pod = None if options.pod is None else find_pod(options.pod)
    request = bisection.Request(
        options.source, options.first, options.last, pod, options.packages, options.hang_after, options.all
    )
    json_report.check_writable(options.json)
    with _progress() as say:
        result = bisection.bisect(request, say)
    show(render_bisection(result))
    if options.json:
        json_report.write_fields(dataclasses.asdict(result), options.json)
    return 0
