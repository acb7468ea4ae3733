"""Asks the pod's compiler about one program under `--compile`, and raises in the host what the pod would raise.

The launcher does the compiling, so that it is done once for all hosts and a crash kills none.
"""

import functools
import os
import re
import sys
import traceback
from collections import Counter
from typing import Any, NoReturn

from deskpod.jaxapi import fills, tracebacks
from deskpod.jaxapi.compilation import Compilation, ModuleText
from deskpod.jaxapi.executables import Described, host_bytes
from deskpod.jaxapi.intercept import compiles
from deskpod.jaxapi.intercept.lowering import Lowered, Lowering
from deskpod.jaxapi.partitioners import HostSide
from deskpod.jaxapi.signatures import type_text
from deskpod.pods import one_host_of
from deskpod.programs import targets
from deskpod.programs.workers import Outcome
from deskpod.record import frames
from deskpod.record.digests import digest
from deskpod.record.events import PodCompileAsked, PodCompiled
from deskpod.record.layout import write_whole
from deskpod.record.own_faults import for_the_job
from deskpod.record.programs import POLL_SECONDS, SUSPECTED_PLACES
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import HostSpec
from deskpod.standin.pod_launches import exhausted
from deskpod.standin.posing import memory_limit
from deskpod.support.unnoticed import time

_LONGEST_MESSAGE = 20_000
_MOST_KERNELS = 4
_LONGEST_PAUSE = 0.1
_GPU_ERROR, _ERROR_WITH_KERNELS = 0.05, 0.1  # of the temporary buffer, by the published runs in docs/cost.md
# Where JAX asks a device, its libraries or a missing backend as it lowers a program.
_NEEDS_HARDWARE = re.compile(
    r"/(jaxlib/gpu_\w+\.py|jax_plugins/|jax/experimental/sparse/|jax/_src/(cudnn/|export/|xla_bridge\.py))"
)

_SLOW_TO_COMPILE = 100  # operations
_SURELY_FITS = 0.8  # of the limit


class CompilerCrashed(BaseException):
    """On the pod the process would be gone, so no `except Exception` may catch this."""


class PodCompiler:
    """Lowers programs for the pod's platform, and asks the launcher to compile them."""

    def __init__(self, spec: HostSpec, recorder: Recorder) -> None:
        self._spec, self._recorder = spec, recorder
        self._name = targets.compiler_name(spec.pod.platform)
        self._look_alikes = Counter[str]()

    def _event(self, program: Lowering, status: Any, message: str = "") -> PodCompiled:
        is_bare_kernel = program.outline.kernels and not program.defined_at  # JAX calls it "wrapped"
        function = "pallas_call" if is_bare_kernel else program.function
        event = PodCompiled(function, program.defined_at, self._recorder.stack(), status)
        event.message = message[:_LONGEST_MESSAGE]
        event.data_bytes, event.has_gradient = program.outline.data, program.outline.has_gradient
        event.operations = program.outline.operations
        if status in ("error", "crash"):
            event.blamed = [self._recorder.stack_of(calls) for calls in program.outline.kernels[:_MOST_KERNELS]]
        return event

    def leave_out(self, program: Lowering, why: str) -> None:
        self._recorder.write(self._event(program, "unchecked", why))

    def lower(self, program: Lowering) -> Lowered | None:
        """Lowers a program for the pod, or gives None if that cannot be done on this machine."""
        if program.outline.interpreted_kernels:
            self._recorder.not_checked(f"Pallas kernels called with interpret=, which {self._name} never sees")
        try:
            return program.for_pod(targets.lowering_platform(self._spec.pod))
        except Exception as error:
            if _lowering_needs_hardware(error):
                self.leave_out(program, str(error))
                return None
            if not _fails_alike_on_cpu(program, error):
                event = self._event(program, "error", str(error) or type(error).__name__)
                if culprit := tracebacks.operation_behind(error):
                    event.blamed = [self._recorder.stack_of(culprit)]
                self._recorder.write(event)
            for_the_job(error)
            raise

    def compile(
        self, program: Lowering, lowered: Lowered, compilation: Compilation
    ) -> tuple[Described | None, PodCompiled | None]:
        """The program as compiled, unless it could not be checked, and what was recorded of it if it compiled."""
        module = lowered.module
        text = compilation.text if module is compilation.module else ModuleText(module)
        if self._spec.options.dry and (passed := self._pass_set_up(program, text, compilation)):
            return passed
        partitioners = HostSide(text.whole, lowered.kept_alive)
        name, outcome = self._ask(text, partitioners, compilation)
        if outcome.status == "error" and partitioners.error:
            self._fail_in_partitioner(program, partitioners.error, outcome.message)
        if outcome.is_cached:
            self._recorder.intervened(f"results of {self._name} are taken from an earlier run")
        if outcome.refused_flags:
            self._recorder.not_checked(f"the job's flags, which {self._name} refused: {outcome.refused_flags}")
        if outcome.status == "unavailable":
            self._recorder.not_checked(f"{self._name}: it did not start ({outcome.message})", was_asked_for=True)
            return None, None
        if outcome.status == "killed":
            why = "it was killed, most likely for lack of memory on this machine"
            self._recorder.not_checked(f"`{program.function}` with {self._name}: {why}", was_asked_for=True)
            return None, None
        peak, limit = outcome.memory.get("peak_memory_in_bytes"), memory_limit(self._spec.pod)
        captured = program.embedded_placeholders() if self._spec.options.dry else []
        folded = [(type_text(value), value.nbytes, self._recorder.stack_of(calls)) for value, calls in captured]
        peak = peak and peak + sum(size for _, size, _ in folded)
        status: str = outcome.status
        temporary, is_gpu = outcome.memory.get("temp_size_in_bytes"), self._spec.pod.platform == "gpu"
        share = _ERROR_WITH_KERNELS if outcome.opaque_calls else _GPU_ERROR
        margin = int(share * temporary) if is_gpu and temporary else 0
        if status == "ok" and peak and peak - margin > limit and is_gpu:
            status = "too-large"  # XLA:GPU leaves that to the allocator, at the launch
            outcome.message = exhausted(program.function, peak, limit)
        event = self._event(program, status, outcome.message)
        event.program, event.seconds, event.peak_bytes = name, outcome.seconds, peak
        event.collectives, event.limit_bytes = outcome.collectives, limit
        event.cost, event.why_no_cost = outcome.cost, outcome.why_no_cost
        event.temporary_bytes, event.margin_bytes = temporary, margin
        event.host_bytes, event.opaque_calls = host_bytes(outcome.memory), outcome.opaque_calls
        event.has_partitioners, event.folded = bool(partitioners), folded
        event.largest = compilation.largest_buffers() if status in ("error", "too-large") else []
        self._recorder.write(event)
        if status == "crash":
            raise CompilerCrashed(event.message)
        if status == "error":
            raise compiles.runtime_error(outcome.message)
        if status == "unchecked":
            return None, None
        if not self._spec.scratch.compiled_text(name).exists():
            self._recorder.not_checked(f"which collectives {self._name} makes: before JAX 0.8 it does not show them")
            return None, event
        if len(compilation.devices) > 1 and not outcome.output_shardings:  # XLA:GPU gives none before JAX 0.10
            return None, event
        described = Described(
            name.encode(),
            compilation.devices,
            compilation.output_memory_kinds(),
            outcome.input_shardings,
            outcome.output_shardings,
            outcome.memory,
            outcome.costs,
            lambda: self._spec.scratch.compiled_text(name).read_text(encoding="utf-8"),
            functools.partial(partitioners.inspect, outcome.inspected),
        )
        return described, event

    def _pass_set_up(
        self, program: Lowering, text: ModuleText, compilation: Compilation
    ) -> tuple[Described, PodCompiled] | None:
        """Leaves out a long program that only makes arrays, if its results' shardings are given and it surely fits."""
        outline, limit = program.outline, memory_limit(self._spec.pod)
        is_set_up = program.function != self._spec.options.until and not compilation.options.env_option_overrides
        if self._spec.pod.platform != "gpu" or not is_set_up or outline.operations < _SLOW_TO_COMPILE:
            return None  # a TPU pads its arrays, by rules that only its compiler knows
        bound = program.bound(compilation.computation)
        if bound is None or sum(bound) > _SURELY_FITS * limit:
            return None
        event = self._event(program, "ok")
        event.program, event.is_bounded = text.digest(""), True
        event.peak_bytes, event.limit_bytes = bound.arguments + bound.results, limit
        self._recorder.write(event)
        sizes = {"argument": bound.arguments, "output": bound.results, "temp": 0, "alias": 0, "generated_code": 0}
        memory = {f"{place}{part}_size_in_bytes": 0 for place in ("", "host_") for part in sizes}
        memory |= {f"{part}_size_in_bytes": size for part, size in sizes.items()}
        memory["peak_memory_in_bytes"] = event.peak_bytes
        kinds, inputs = compilation.output_memory_kinds(), fills.argument_shardings(compilation.computation)
        name, costs = event.program.encode(), {"flops": 0.0}
        described = Described(name, compilation.devices, kinds, inputs, [], memory, costs, str, tuple)
        return described, event

    def _fail_in_partitioner(self, program: Lowering, error: Exception, said: str) -> NoReturn:
        """The job's own code has refused a sharding. On the pod, that comes to the job as the compiler's error."""
        places = "".join(said.partition(SUSPECTED_PLACES)[1:])
        event = self._event(program, "error", f"custom_partitioner: {type(error).__name__}: {error}{places}")
        calls = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_tb(error.__traceback__)]
        event.blamed = [self._recorder.stack_of(calls)]
        self._recorder.write(event)
        raise compiles.runtime_error(f"INTERNAL: {event.message}") from error

    def _ask(self, text: ModuleText, partitioners: HostSide, compilation: Compilation) -> tuple[str, Outcome]:
        is_within_host = len(compilation.devices) > 1 and not compilation.spans_hosts
        settings = compilation.settings(one_host_of(self._spec.pod) if is_within_host else self._spec.pod.full_name)
        settings.pool_bytes = memory_limit(self._spec.pod) if self._spec.pod.platform == "gpu" else 0
        flags = targets.without_side_effects(settings.variables.pop("XLA_FLAGS", ""))
        settings.variables |= {"XLA_FLAGS": flags} if flags else {}
        name = digest((settings.header() + text.digest("")).encode())
        if partitioners:  # the text does not show what they do, and their description may not either
            name = digest(f"{name} {partitioners.description()}".encode())
            self._look_alikes[name] += 1
            name = digest(f"{name} {self._look_alikes[name]}".encode())
        answer = self._spec.scratch.answer(name)
        if not answer.exists():
            for file in text.listing()[1]:
                self._recorder.save_source(file)
            write_whole(self._spec.folder.program(name), (settings.header() + partitioners.text).encode())
            names = compilation.signature().input_names, compilation.result_names()
            python, constants = os.path.abspath(sys.executable), text.anonymous.count("jax.const = true")
            mesh, compiler = compilation.mesh(text), targets.installed_compiler()
            self._recorder.write(PodCompileAsked(name, python, mesh, *names, constants, compiler))
            pause = POLL_SECONDS
            while not answer.exists():
                time.sleep(pause)
                was_asked = partitioners and self._answer_for(partitioners, name)
                pause = POLL_SECONDS if was_asked else min(1.2 * pause, _LONGEST_PAUSE)  # questions come in bursts
        outcome = Outcome.from_json(answer.read_bytes())
        if outcome.status == "error" and (failed := self._spec.scratch.failed_question(name)).exists():
            partitioners.answer(failed.read_text(encoding="utf-8"))  # so that each host has its own exception
        return name, outcome

    def _answer_for(self, partitioners: HostSide, name: str) -> bool:
        """Of the hosts that wait, the one that takes the compiler's question answers it."""
        scratch = self._spec.scratch
        try:
            taken = scratch.question(name).rename(scratch.question(f"{name}-{os.getpid()}"))
        except FileNotFoundError:
            return False
        partitioners.error = None
        reply = partitioners.answer(taken.read_text(encoding="utf-8"))
        if partitioners.error:
            taken.rename(scratch.failed_question(name))
        write_whole(scratch.reply(name), reply.encode())
        return True


def _lowering_needs_hardware(error: Exception) -> bool:
    """Decides by where the error arose, since a real one may mention cuDNN too."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not files or frames.origin_of(files[-1]) == "user":
        return False
    lacks_pallas_backend = files[-1].endswith("pallas_call.py") and "Cannot lower pallas_call on platform" in str(error)
    return isinstance(error, ImportError) or lacks_pallas_backend or bool(_NEEDS_HARDWARE.search(files[-1]))


def _fails_alike_on_cpu(program: Lowering, error: Exception) -> bool:
    """Whether the error is no matter of the pod's compiler, as for a closed-over array."""
    try:
        program.for_cpu()
    except Exception as other:
        return (type(other), str(other)) == (type(error), str(error))
    return False
