"""Runs in a compile worker, and answers its requests, which are a line of JSON each.

The first process only imports JAX. A child of it does the work, so that a crash costs a fork and not an import. That
Python may have any JAX from 0.4.35, and need not have deskpod.
"""

import dataclasses
import json
import mmap
import os
import queue
import resource
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn, TextIO

from deskpod.jaxapi import executables, offline_compile, program_formats, self_check
from deskpod.jaxapi.opaque_calls import OpaqueCalls, custom_calls
from deskpod.jaxapi.partitioners import WorkerSide
from deskpod.programs import collectives
from deskpod.programs.workers import Outcome
from deskpod.record.programs import ASKS_THE_HOST, Settings, split_header
from deskpod.support.fork_server import ForkServer
from deskpod.support.supported_jax import release_of

_STARTING, _IDLE, _BUSY = range(3)
_DUMPING = {"xla_dump_hlo_as_proto": True, "xla_dump_hlo_pass_re": "spmd-partitioning"}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # native code prints too
    target = json.loads(sys.stdin.readline())
    state = mmap.mmap(-1, 1)
    server, is_first = ForkServer(), True
    while True:
        state[0] = _STARTING
        if server.fork():
            _work(target, is_first, state, answers)
        status = server.wait()
        if status and state[0] != _IDLE:
            print(json.dumps({"died": status, "starting": state[0] == _STARTING}), file=answers)
        if not status or state[0] == _STARTING:
            return
        is_first = False


def _listen(requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)  # deskpod is gone, and a compile may take for ever


def _work(target: dict[str, Any], is_first: bool, state: mmap.mmap, answers: TextIO) -> NoReturn:
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    def ask_the_host(question: str) -> str:
        print(json.dumps({"question": question}), file=answers)
        return str(requests.get()["answer"])

    try:
        partitioners = WorkerSide(ask_the_host)
        devices = offline_compile.devices_of(target["platform"], target["topology"], target["options"])
        if is_first:
            executables.warm_up(devices)
            print(json.dumps({"jax": program_formats.version()}), file=answers)
        quick = executables.quick_options(devices)
        while True:
            state[0] = _IDLE
            request = requests.get()
            state[0] = _BUSY
            answer = _convert(**request) if "form" in request else _compile(devices, partitioners, quick, **request)
            print(answer.to_json(), file=answers)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _convert(form: str, source: str, result: str) -> Outcome:
    content = Path(source).read_bytes()
    try:
        if form in ("stablehlo", "hlo"):
            text = program_formats.to_generic(content, is_hlo=form == "hlo")
        else:
            text = (
                program_formats.kernel_to_generic(content) if form == "kernel" else program_formats.to_readable(content)
            )
    except Exception as error:
        return Outcome("error", str(error))
    Path(result).write_text(text, encoding="utf-8")
    return Outcome("ok")


def _with_stand_ins(
    text: str, devices: list[Any], settings: Settings, partitioners: WorkerSide, kernels: OpaqueCalls, dump: str | None
) -> Any:
    """Compiles a program, whatever it calls that only the job's process or a GPU has."""

    def rewrite(module: Any) -> None:
        if devices[0].platform == "gpu":
            kernels.rewrite(module)
        for target, call in custom_calls(module):
            if target == f"{ASKS_THE_HOST}Inspecting":
                partitioners.listen_at(call)

    no_kernel: Exception | None = None
    while True:
        partitioners.begin(rewrite)
        try:
            return offline_compile.compile_program(
                text, devices, dataclasses.asdict(settings), rewrite if "custom_call" in text else None
            )
        except Exception as error:
            if partitioners.own_fault:
                raise partitioners.own_fault from None
            if untuned := executables.untuned_options(str(error), settings.options):
                settings.options |= untuned
                no_kernel = error
            elif no_kernel and "cublas" in str(error).lower():  # which the job has not asked for
                raise no_kernel from None
            elif not kernels.learn_from(str(error)):
                raise
            if dump:
                shutil.rmtree(dump, ignore_errors=True)


def _compile(
    devices: list[Any],
    partitioners: WorkerSide,
    quick: dict[str, Any],
    program: str,
    compiled_text: str | None,
    dump: str | None,
) -> Outcome:
    settings, text = split_header(Path(program).read_text(encoding="utf-8"))
    settings = settings or Settings()
    # The folder that the job dumps to is none of ours to write in.
    settings.options = {name: value for name, value in settings.options.items() if not name.startswith("xla_dump_")}
    settings.options = quick | settings.options
    if dump:
        settings.options |= {"xla_dump_to": dump, **_DUMPING}
    began, kernels = time.perf_counter(), OpaqueCalls()
    try:
        if settings.checks_result:
            self_check.check_program(text, devices, dataclasses.asdict(settings))
            return Outcome("ok", seconds=time.perf_counter() - began)
        executable = _with_stand_ins(text, devices, settings, partitioners, kernels, dump)
        if (
            dump
            and _shows_text(devices[0].platform)
            and (tuned := executables.tuned_options(executable, settings.options))
        ):
            settings.options |= tuned
            shutil.rmtree(dump, ignore_errors=True)
            executable = _with_stand_ins(text, devices, settings, partitioners, kernels, dump)
    except Exception as error:
        if settings.checks_result:  # a candidate may be one that cannot be run
            return Outcome("error", str(error), time.perf_counter() - began)
        if dump and (dump in str(error) or "xla_dump_" in str(error)):  # that is no fault of the program's
            return _compile(devices, partitioners, quick, program, compiled_text, None)
        is_compilers = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError", "MLIRError")
        if not is_compilers:
            return Outcome("unavailable", f"deskpod cannot drive this JAX: {error!r}")
        return Outcome("error", str(error), time.perf_counter() - began)
    outcome = Outcome("ok", seconds=time.perf_counter() - began, inspected=partitioners.inspected)
    outcome.opaque_calls = sorted(kernels.names.values())
    if compiled_text:
        try:
            _describe(executable, devices[0].platform, outcome, Path(compiled_text), kernels.names)
        except Exception as error:  # the compile went well, so this must not pass for a crash
            return Outcome("unavailable", f"deskpod cannot read what this JAX compiled: {error!r}")
    return outcome


def _shows_text(platform: str) -> bool:
    return platform != "gpu" or release_of(program_formats.version()) >= (0, 8)


def _describe(executable: Any, platform: str, outcome: Outcome, compiled_text: Path, kernels: dict[str, str]) -> None:
    outcome.memory, outcome.costs = executables.memory_of(executable), executables.costs_of(executable)
    if platform == "gpu":
        outcome.memory["peak_memory_in_bytes"] = executables.gpu_peak(outcome.memory)
    outcome.input_shardings, outcome.output_shardings = executables.shardings_of(executable)
    if _shows_text(platform):
        hlo = executables.text_of(executable)
        compiled_text.write_text(hlo, encoding="utf-8")
        outcome.collectives = collectives.count_collectives(hlo, platform == "tpu")
        # XLA has rewritten those that it knows.
        kernels = {name: own for name, own in kernels.items() if f'custom_call_target="{name}"' in hlo}
    outcome.opaque_calls = sorted(kernels.values())
