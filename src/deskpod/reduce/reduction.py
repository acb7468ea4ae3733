"""`deskpod reduce`, from the input to the proved reproducer.

`cli` calls `reduce`. It finds the failing program, shrinks it, looks for a pass whose removal avoids the failure, and
runs the written script once.
"""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deskpod.messages.compilers import is_from_a_partitioner, lacks_a_handler
from deskpod.pods import Pod, find_pod
from deskpod.programs import stablehlo, targets
from deskpod.programs.workers import LOG_PASSES, Outcome, clean_environment
from deskpod.record.programs import Settings
from deskpod.reduce import anonymising, environments, inputs
from deskpod.reduce.case import Case
from deskpod.reduce.edit_search import Scheduler
from deskpod.reduce.oracle import Oracle, headline, outcome_of_script, run_script, signature_of
from deskpod.reduce.reproducer import Reproducer, check_folder
from deskpod.support.errors import DeskpodError

# Without one of these a program may compile, and be wrong.
_INDISPENSABLE = re.compile(r"verif|partition|shardy|sharding|layout.assignment|copy.insertion|schedul", re.IGNORECASE)
_PASSES_TRIED = 8
_START_SECONDS = 30.0


@dataclass
class Request:
    """The options of `deskpod reduce`."""

    source: Path
    out: Path
    pod: Pod | None = None
    jax: str | None = None
    budget: float | None = None
    hang_after: float = 300.0
    parallel: int = 2


@dataclass
class Reduction:
    """The result, with the fields of its JSON."""

    source: Path
    compiler: str
    jax: str
    operations_before: int
    operations: int
    programs_tried: int = 1
    reproducer: Reproducer | None = None  # None if it compiles
    kept: list[str] = field(default_factory=list)  # what may be the user's
    ending: str = "finished"  # or budget, or interrupted
    unproved: str = ""  # what repro.py did, if it did not fail the same way
    calls: int = 0
    seconds: float = 0.0


class _OutOfTime(Exception):
    pass


def platform_of(settings: Settings) -> str:
    return find_pod(settings.pod).platform if settings.pod else ""


def load(source: inputs.Source, pod: Pod | None, oracle: Oracle) -> Case:
    case = inputs.read_case(source, inputs.settings_for(source, pod), oracle)
    pod = find_pod(case.settings.pod) if case.settings.pod else None
    if pod and max(case.settings.devices) >= pod.hosts * pod.devices_per_host:
        raise DeskpodError(f"{source.path} is for {len(case.settings.devices)} devices, and {pod} has fewer")
    return case


def first_failure(
    files: list[Path], pod: Pod | None, oracle: Oracle, hang_after: float, say: Callable[[str], None]
) -> tuple[Path, Case, Outcome]:
    """Finds the first of these programs that fails, or gives the last, with the kernels of all, if all compile."""
    beyond_us, kernels = "", list[str]()
    for number, file in enumerate(files, 1):
        say(f"compiling {file.name}" + f", {number} of {len(files)}" * (len(files) > 1))
        case = load(inputs.read_source(file), pod, oracle)
        (outcome,) = oracle.compile([case], hang_after)
        if outcome.status == "unavailable":
            raise DeskpodError(f"the compiler did not start: {outcome.message.strip()[-600:]}")
        if outcome.status == "killed":
            raise DeskpodError(f"the compiler was killed on {file}, most likely for lack of memory on this machine")
        if lacks_a_handler(outcome.message):
            beyond_us = f"{file} has a custom call that only its own job registers: {headline(outcome)[:300]}"
        elif is_from_a_partitioner(outcome.message):
            beyond_us = f"{file} has a custom_partitioning, whose Python code only its own job can run"
        elif outcome.status != "ok":
            return file, case, outcome
        kernels += outcome.opaque_calls
    if beyond_us:
        raise DeskpodError(beyond_us)
    return file, case, dataclasses.replace(outcome, opaque_calls=list(dict.fromkeys(kernels)))


def reduce(request: Request, say: Callable[[str], None]) -> Reduction:
    """`say` gets a line about what is going on."""
    began = time.monotonic()
    check_folder(request.out)
    files = inputs.program_files(request.source)
    platform = platform_of(inputs.settings_for(inputs.read_source(files[0]), request.pod))
    python = _python_for(request.jax, platform, say)
    with Oracle(python, request.parallel) as oracle:
        file, case, outcome = first_failure(files, request.pod, oracle, request.hang_after, say)
        platform = platform_of(case.settings)
        result = Reduction(
            file, targets.compiler_name(platform), oracle.jax, case.operations, case.operations, len(files)
        )
        if case.settings.checks_result and not outcome.is_wrong_result:
            why = headline(outcome)[:300] or "it is right on random inputs, so its fault needs the job's own data"
            raise DeskpodError(f"the wrong result of {file} does not show with JAX {oracle.jax}: {why}")
        if outcome.status == "ok" and outcome.opaque_calls:
            kernels = ", ".join(outcome.opaque_calls)
            raise DeskpodError(f"no failure was found, but these kernels need a GPU and were not compiled: {kernels}")
        if outcome.status != "ok":
            work = _Work(request, oracle, case, outcome, say, began)
            result.ending = work.shrink()
            work.conclude(result, python, environments.versions_in(python, platform))
        result.calls, result.seconds = oracle.calls, time.monotonic() - began
    return result


def _python_for(jax: str | None, platform: str, say: Callable[[str], None]) -> str:
    if jax:
        say(f"preparing JAX {jax}")
        try:
            return environments.python_for(jax, platform)
        except environments.CannotInstall as why:
            raise DeskpodError(f"cannot install JAX {jax}: {why}") from None
    if platform and (missing := targets.why_missing(platform, environments.versions_in(sys.executable, "")["jax"])):
        raise DeskpodError(f"cannot use {targets.compiler_name(platform)}: {missing}")
    return sys.executable


class _Work:
    def __init__(
        self, request: Request, oracle: Oracle, case: Case, outcome: Outcome, say: Callable[[str], None], began: float
    ) -> None:
        self._request, self._oracle, self._original, self._say = request, oracle, case, say
        self._deadline = began + (request.budget or float("inf"))
        self._names = anonymising.names(case)
        self._signature = signature_of(outcome, self._names)
        # A candidate that has outlasted the failure by far has got past it.
        self._patience = request.hang_after if outcome.status == "hang" else 10 + 4 * outcome.seconds
        self._scheduler = Scheduler(case.copy(), self._still_fail, oracle.parallel)
        self._outcomes = {self._scheduler.best: outcome}

    def _is_same(self, outcome: Outcome) -> bool:
        return signature_of(outcome, self._names) == self._signature

    def _still_fail(self, cases: Sequence[Case]) -> list[bool]:
        scheduler = self._scheduler
        if time.monotonic() > self._deadline and scheduler.has_renamed:
            raise _OutOfTime
        self._say(
            f"{scheduler.best.operations} of {self._original.operations} operations left, "
            f"after {self._oracle.calls} compiles; trying: {scheduler.doing}"
        )
        outcomes = self._oracle.compile(cases, self._patience)
        failing = {case: outcome for case, outcome in zip(cases, outcomes, strict=True) if self._is_same(outcome)}
        self._outcomes = {scheduler.best: self._outcomes[scheduler.best], **failing}
        return [case in failing for case in cases]

    def shrink(self) -> str:
        try:
            self._scheduler.run()
        except _OutOfTime:
            return "budget"
        except KeyboardInterrupt:
            return "interrupted"
        return "finished"

    def conclude(self, result: Reduction, python: str, versions: dict[str, str]) -> None:
        best, out = self._scheduler.best, self._request.out
        settings = best.complete_settings()
        settings.jax = self._oracle.jax
        program = self._oracle.convert("generic", stablehlo.write(best.module).encode(), best.settings)
        result.operations, result.kept = best.operations, anonymising.find(best)
        result.reproducer = Reproducer(program, settings, self._outcomes[best], versions, not result.kept)
        result.reproducer.write(out)
        result.unproved = "it was not run"
        with contextlib.suppress(KeyboardInterrupt):
            self._say("running repro.py")
            variables = clean_environment() | LOG_PASSES
            proof = outcome_of_script(
                *run_script(python, out / "repro.py", variables, self._patience + _START_SECONDS), True
            )
            result.unproved = "" if self._is_same(proof) else headline(proof) or "it compiled"
            if result.ending != "interrupted" and not settings.checks_result:
                self._find_workaround(best, result.reproducer)
            return
        result.ending = "interrupted"

    def _find_workaround(self, best: Case, reproducer: Reproducer) -> None:
        """A pass without which the user's own program compiles."""

        def compiles_without(name: str, case: Case, limit: float) -> bool:
            case = case.copy()
            case.settings.disabled_passes = ",".join(filter(None, [case.settings.disabled_passes, name]))
            return self._oracle.compile([case], limit)[0].status == "ok"

        passes = [name for name in reproducer.outcome.passes[::-1] if re.fullmatch(r"[\w.-]+", name)]
        most = 1 if reproducer.outcome.status == "hang" else _PASSES_TRIED
        for name in [name for name in passes if not _INDISPENSABLE.search(name)][:most]:
            self._say(f"trying without the pass {name}")
            # The small program is the quicker test, though it may have lost what later passes need.
            is_likely = name == reproducer.in_pass or compiles_without(name, best, self._patience)
            if is_likely and compiles_without(name, self._original, self._request.hang_after):
                reproducer.workaround = name
                reproducer.write(self._request.out)
                return
