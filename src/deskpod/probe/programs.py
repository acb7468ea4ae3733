"""Records each compile, and each launch of a program that spans hosts.

The compile and launch hooks call this, in a host. A launch is recorded before it is dispatched, since it may never
return.
"""

import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from deskpod.jaxapi import executables
from deskpod.jaxapi.compilation import Compilation
from deskpod.jaxapi.observe import cluster, compiles, launches
from deskpod.jaxapi.observe.launches import Program
from deskpod.probe.exits import ExitProbe
from deskpod.probe.thread_order import ThreadOrder
from deskpod.probe.trail import Trail
from deskpod.probe.wait_timing import WaitTimer
from deskpod.record.digests import digest
from deskpod.record.events import CompileBegan, CompileEnded, Launched, Operand, ProgramDefined
from deskpod.record.layout import RecordFolder, write_whole
from deskpod.record.recorder import Recorder, in_background
from deskpod.support import hostsets
from deskpod.support.unnoticed import time

FROM_COMPILER = "_deskpod_from_compiler"  # an attribute of exceptions
_MOST_LISTED_BYTES = 256 << 20
_CHECKS = "programs and their order"


class _Thread(threading.local):
    barrier: str | None = None


class ProgramProbe(launches.Listener):
    """Writes `CompileBegan`, `CompileEnded`, `ProgramDefined` and `Launched`."""

    def __init__(
        self, recorder: Recorder, exit_probe: ExitProbe, folder: RecordFolder | None, waits: WaitTimer | None
    ) -> None:
        self._recorder = recorder
        self._folder, self._waits = folder, waits
        self._exit_probe = exit_probe
        self._thread = _Thread()
        self._numbers = itertools.count(1)
        self._compiles = itertools.count(1)
        self._compiled: dict[executables.Key, CompileBegan] = {}
        self._defined: weakref.WeakKeyDictionary[Program, ProgramDefined] = weakref.WeakKeyDictionary()
        self._transfers: dict[str, ProgramDefined] = {}
        self._listings: set[str] = set()
        self._listed_bytes = 0
        self.launch_counts: Counter[str] = Counter()  # by digest, for programs with a collective
        self.thread_order: ThreadOrder | None = None
        self.trail: Trail | None = None
        self.steps = 0  # those launches, in all

    def install(self, compiling: Callable[[Compilation], object]) -> None:
        """`compiling` also hears each compile."""

        def began(compilation: Compilation) -> compiles.Ended | None:
            if not self._recorder.active:
                return None
            compiling(compilation)
            return self._compiling(compilation)

        compiles.observe_compiles(began)
        launches.subscribe(self, lambda hear: self._recorder.guarded(hear, _CHECKS, blind=True))
        cluster.observe_sync_names(lambda name: setattr(self._thread, "barrier", name))

    def definition_of(self, program: Program) -> ProgramDefined:
        if (event := self._defined.get(program)) is None:
            name = program.signature
            event = ProgramDefined(
                next(self._numbers),
                name.function,
                name.defined_at,
                hostsets.pack(program.hosts),
                program.collectives,
                "",
                name.operands,
            )
            if compiled := self._compiled.get(program.key):
                event.digest, event.listing, event.devices = compiled.digest, compiled.listing, compiled.devices
                event.operands = compiled.operands
            else:
                self._recorder.not_checked(f"the content of `{name.function}`, which was loaded ready compiled")
            self._recorder.write(event)
            self._defined[program] = event
        return event

    def before_launch(self, program: Program, inputs: Sequence[Any] | None) -> None:
        stack = self._launch(self.definition_of(program))
        if self._waits:
            self._waits.launching(stack)

    def after_launch(self, program: Program, outputs: Any) -> None:
        if self._waits:
            self._waits.launched()

    def transferred(self, description: str, route: str, hosts: list[int]) -> None:
        """A transfer between hosts is ordered like a collective."""
        content = digest(f"{description} {route}".encode())
        if content not in self._transfers:
            array_type, _, layout = description.partition(" ")
            operands = [Operand("x", array_type, layout)]
            event = ProgramDefined(
                next(self._numbers), "device_put", "", hostsets.pack(hosts), ["transfer"], content, operands
            )
            self._recorder.write(event)
            self._transfers[content] = event
        self._launch(self._transfers[content])

    def _launch(self, program: ProgramDefined) -> int:
        if program.collectives:
            self._exit_probe.before_waiting()
            self.launch_counts[program.digest] += 1
            self.steps += 1
            if self.trail:
                self.trail.wake()
        stack = self._recorder.stack()
        if program.collectives and self.thread_order:
            self.thread_order.launching(program, stack)
        self._recorder.write(Launched(program.id, stack, in_background(), self._thread.barrier))
        return stack

    def _compiling(self, compilation: Compilation) -> compiles.Ended:
        began, start = self._describe_compile(compilation), time.perf_counter()

        def ended(error: BaseException | None) -> None:
            self._recorder.write(CompileEnded(time.perf_counter() - start, executables.peak_of(compilation.executable)))
            if error is not None:
                vars(error)[FROM_COMPILER] = isinstance(error, Exception)
                return
            if self._folder:
                self._folder.program(began.program).unlink(missing_ok=True)
            if compilation.spans_hosts:
                self._compiled[executables.key_of(compilation.executable)] = began

        return ended

    def _save_listing(self, content: bytes) -> str:
        """Saves a listing while there is room.

        Without it a mismatch is still found, but not the operation that differs.
        """
        name = digest(content)
        if name not in self._listings:
            if self._listed_bytes + len(content) > _MOST_LISTED_BYTES:
                return ""
            self._listed_bytes += len(content)
            self._listings.add(self._recorder.writer.save_blob(content))
        return name

    def _describe_compile(self, compilation: Compilation) -> CompileBegan:
        signature = compilation.signature()
        event = CompileBegan(signature.function, signature.defined_at, self._recorder.stack(), signature.operands)
        if compilation.spans_hosts:
            listing, files = compilation.text.listing()
            for file in files:
                self._recorder.save_source(file)
            event.devices = compilation.device_order()
            event.digest = compilation.text.digest(event.devices)
            if not in_background() and compilation.shares_autotuning(listing):
                event.tuned_with = hostsets.pack({device.process_index for device in compilation.devices})
            event.listing = self._save_listing(listing.encode())
        if self._folder:  # a compiler that crashes leaves no time for this afterwards
            event.program = f"{os.getpid()}-{next(self._compiles)}"
            content = compilation.settings().header() + compilation.text.whole
            write_whole(self._folder.program(event.program), content.encode())
        self._recorder.write(event)
        return event
