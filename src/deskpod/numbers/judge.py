"""Runs every test of `--numbers` on the spooled launches, within a budget of time, and records what they find.

A miscompiled program is kept in the record for `reduce`, and searched for its first operation that is wrong.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from deskpod.jaxapi.intercept.tracing import Traced
from deskpod.jaxapi.jaxprs import outline_of
from deskpod.numbers import state
from deskpod.numbers.interpreter import without_the_jobs_settings
from deskpod.numbers.layouts import layout_differences
from deskpod.numbers.replays import HELD_BACK, Found, Replay
from deskpod.numbers.spool import Launch, Site, read_launches
from deskpod.record import frames
from deskpod.record.digests import digest
from deskpod.record.events import NO_STACK, NumbersFound, NumbersJudged
from deskpod.record.layout import write_whole
from deskpod.record.programs import is_helper
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import SPEC_VARIABLE, own_spec
from deskpod.standin.xla_flags import cpu_flags
from deskpod.support.import_isolation import helper_command
from deskpod.support.unnoticed import time

_SECONDS_FOR_A_SEARCH = 30
_PLACE = re.compile(r'"([^"]+)":(\d+):\d+')

_SECONDS = 120.0
_SECONDS_FOR_A_LAUNCH = 40.0
_QUICK_SECONDS = 1.0  # a program whose replay is as quick gets more of them


def save_program(traced: Traced) -> str:
    """Gives its name in the record."""
    if not traced.compiled:
        return ""
    settings, text = traced.compiled
    settings.checks_result = True
    content = (settings.header() + text.whole).encode()
    write_whole(own_spec().folder.program(name := f"wrong-{digest(content)}"), content)
    return name


def first_wrong_line(program: str, traced: Traced) -> tuple[str, int] | None:
    """It is None if the program is right on random inputs, or the search takes too long."""
    assert traced.compiled
    count, own = len(traced.compiled[0].devices), cpu_flags(os.environ.get("XLA_FLAGS", ""))
    flags = f"{own} --xla_force_host_platform_device_count={count}"
    variables = {
        name: value for name, value in os.environ.items() if name != SPEC_VARIABLE and not name.startswith("JAX_")
    }
    command = [*helper_command(sys.executable, "deskpod.jaxapi.first_wrong"), str(own_spec().folder.program(program))]
    with contextlib.suppress(subprocess.SubprocessError, OSError, ValueError):
        done = subprocess.run(
            command,
            env=variables | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            timeout=_SECONDS_FOR_A_SEARCH,
        )
        places = _PLACE.findall(json.loads(done.stdout))
        return next(((file, int(line)) for file, line in places if frames.origin_of(file) == "user"), None)
    return None


class _Unchecked(NamedTuple):
    launch: Launch
    test: str
    why: str
    traceback: str = ""  # of a test that broke, and was not merely refused


class _Judge:
    def __init__(self, traces: list[Traced]) -> None:
        self._traces, self._deadline = traces, time.monotonic() + _SECONDS
        self._latest: Replay | None = None
        self.unchecked: list[_Unchecked] = []
        self.replayed: list[Launch] = []

    def _attempt(self, test: str, launch: Launch, run: Callable[[], Iterable[Found]]) -> list[Found]:
        failure = ""
        try:
            with self._traces[launch.trace].with_its_settings():
                return list(run())
        except NotImplementedError as error:
            why = str(error).partition("\n")[0][:120]
        except TimeoutError:
            why = "that would take too long"
        except Exception as error:  # JAX may refuse an operation on its own
            why = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
            failure = traceback.format_exc()
        self.unchecked.append(_Unchecked(launch, test, why, failure))
        return []

    def replay(self, launch: Launch) -> Replay | None:
        def run() -> Iterable[Found]:
            if not launch.has_arrays:
                raise NotImplementedError("its arrays are too large to keep")
            seconds = min(_SECONDS_FOR_A_LAUNCH, self._deadline - time.monotonic())
            self._latest = Replay(launch, self._traces[launch.trace], seconds)
            self.replayed.append(launch)
            return ()

        if not self._latest or self._latest.launch is not launch:
            self._latest = None
            self._attempt("a replay", launch, run)
        return self._latest

    def findings(self, launches: list[Launch]) -> Iterator[Found]:
        by_site: dict[Site, list[Launch]] = {}
        for launch in launches:
            by_site.setdefault(launch.site, []).append(launch)
        sites = sorted(by_site.values(), key=len, reverse=True)  # the step before the set-up, if time runs out
        kept = {launch.trace for launch in launches if launch.has_arrays}
        yield from state.first_nan(launches, sites, self._traces, self.replay)
        for own in sites:
            traced = self._traces[own[0].trace]
            yield from state.repeated_rows(own, traced)
            if traced.is_pmap:
                parted = list(state.parted_pmap_state(own, launches, traced, self.replay))
            else:
                parted = list(state.parted_copies(own, traced, self.replay))
            yield from parted
            if all(each.kind == HELD_BACK for each in parted):
                # A large program's arrays are kept at the first line that launches it, and it is replayed there.
                yield from self._replays([each for each in own if each.has_arrays or each.trace not in kept])

    def leave_out(self, launches: list[Launch]) -> None:
        """Notes the launches that the first host has no whole view of, unless it has replayed its own of that line."""
        own_lines = {launch.site[:3] for launch in self.replayed}
        for launch in launches:
            if len(launch.site[3]) > 1 or launch.site[:3] not in own_lines:
                why = "hosts launch it from different lines" if 0 in launch.site[3] else "host 0 never launches it"
                self.unchecked.append(_Unchecked(launch, "a replay", why))

    def is_needed(self, unchecked: _Unchecked) -> bool:
        """Whether the run cannot pass without this test, as for the job's step."""
        launch = unchecked.launch
        if not unchecked.traceback and any(each.site == launch.site for each in self.replayed):
            return False
        is_step = 0 in launch.site[3] and outline_of(self._traces[launch.trace].closed.jaxpr).has_gradient
        return not is_helper(launch.data_bytes, is_step, max((each.data_bytes for each in self.replayed), default=0))

    def _replays(self, launches: list[Launch]) -> Iterator[Found]:
        """Each program's second launch, since the first often has zeros; if that was quick, its first and last too."""
        by_trace: dict[int, list[Launch]] = {}
        for launch in launches:
            if not any(leaf and leaf.differing_copies() for leaf in (*launch.inputs, *launch.outputs)):
                by_trace.setdefault(launch.trace, []).append(launch)
        for own in by_trace.values():
            kept, began = [launch for launch in own if launch.has_arrays] or own[:1], time.monotonic()
            second, said = kept[:2][-1], len(self.unchecked)
            for launch in {id(each): each for each in (second, kept[0], kept[-1])}.values():
                if not (replay := self.replay(launch)):
                    break
                replay.carried = state.carried(own[:4])
                found = [*replay.shared_draws(), *self._attempt("a replay", launch, replay.wrong_results)]
                yield from found or self._attempt("one device", launch, functools.partial(layout_differences, replay))
                if launch is second:
                    said = len(self.unchecked)
                else:  # only time to spare brought it in, so the report must not depend on its refusal
                    self.unchecked[said:] = [each for each in self.unchecked[said:] if each.traceback]
                if time.monotonic() - began > _QUICK_SECONDS:
                    break


def judge(traces: dict[Traced, int], recorder: Recorder) -> None:
    spec, own = own_spec(), _Judge(list(traces))

    def run() -> list[Found]:
        with recorder.off_the_record(), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole, partial = read_launches([spec.scratch.spool(host) for host in range(spec.pod.hosts)])
            found = list(own.findings(whole))
            own.leave_out(partial)
            return found

    with without_the_jobs_settings():
        found = run()
    is_searched = False
    named = {each.launch.site for each in found if "along" in each.facts}
    for each in sorted(found, key=lambda each: each.launch.number):
        if each.kind == HELD_BACK and each.launch.site in named:
            continue
        if each.kind == HELD_BACK:
            recorder.not_checked(f"whether `{each.leaf}` of `{each.launch.site[0]}` {each.facts['what']}")
            continue
        places = [(recorder.stack_of(operation.calls), note) for operation, note in each.operations]
        if each.kind == "wrong-result" and (program := save_program(traced := list(traces)[each.launch.trace])):
            each.facts["program"] = program
            if not is_searched and (line := first_wrong_line(program, traced)):
                places = [(recorder.extend(NO_STACK, *line), "the program is first wrong here"), *places]
            is_searched = True
        function, defined_at = each.launch.site[0], list(traces)[each.launch.trace].defined_at
        recorder.write(
            NumbersFound(
                each.kind,
                function,
                defined_at,
                each.launch.stack,
                each.launch.number + 1,
                each.leaf,
                places,
                each.facts,
            )
        )
    alike: dict[tuple[str, str, bool], list[_Unchecked]] = {}
    for left in own.unchecked:
        alike.setdefault((left.test, left.why, own.is_needed(left)), []).append(left)
    for (test, why, is_needed), group in alike.items():
        names = ", ".join(dict.fromkeys(f"`{each.launch.site[0]}`" for each in group))
        failure = group[0].traceback if is_needed else ""
        recorder.not_checked(f"{names} against {test} ({why})", was_asked_for=is_needed, traceback=failure)
    recorder.write(NumbersJudged(len(own.replayed)))
