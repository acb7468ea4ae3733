"""Installs the observers in one host of a real cluster, and follows its sidecar's orders.

`start` makes one `Watcher`, inside the job. Whatever fails here turns watching off, and leaves the job alone.
"""

import atexit
import contextlib
import functools
import os
import platform
import select
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, NoReturn

from deskpod import probe
from deskpod.host import lost_hooks, selftest
from deskpod.host.watching import protocol
from deskpod.host.watching.sidecar_process import Relay, SidecarProcess
from deskpod.jaxapi import hooks
from deskpod.probe import host_setup
from deskpod.probe.dropped_exceptions import watch_threads
from deskpod.probe.exits import ExitProbe
from deskpod.probe.stack_sampler import start_sampling
from deskpod.probe.wait_timing import WaitTimer
from deskpod.record import events
from deskpod.record.own_faults import own_fault, traceback_of
from deskpod.record.recorder import Recorder, Sink
from deskpod.support.import_isolation import after_import
from deskpod.support.supported_jax import why_too_old
from deskpod.support.unnoticed import start_thread

if TYPE_CHECKING:
    from deskpod.hooking.patching import Loss

_LOOK_SECONDS = 0.2
_LEAVING_SECONDS = 3.0
_CLOSING_SECONDS = 5.0


class _HarmlessRecorder(Recorder):
    def __init__(self, writer: Sink, turn_off: Callable[[str], None]) -> None:
        super().__init__(writer)
        self._turn_off = turn_off

    def cannot_write(self, error: OSError) -> None:
        self._turn_off(error.strerror or repr(error))

    def failed(self, checks: str, error: Exception, blind: bool, was_asked_for: bool = False) -> None:
        self.not_checked(own_fault(f"it raised {error!r:.200}"), blind=True, traceback=traceback_of(error))

    def not_checked(self, what: str, blind: bool = False, was_asked_for: bool = False, traceback: str = "") -> None:
        super().not_checked(what, was_asked_for=was_asked_for or blind, traceback=traceback)
        if blind:
            self._turn_off(what)


class Watcher:
    """deskpod's part of one watched host."""

    def __init__(self, config: protocol.SidecarConfig, command: list[str]) -> None:
        self._command, self._pid, self._directory = command, os.getpid(), os.getcwd()
        self._sidecar = SidecarProcess()
        self._relay = Relay(self._sidecar.store)
        self._recorder = _HarmlessRecorder(self._sidecar.writer, self._turn_off)
        self.exit_probe = ExitProbe(self._recorder)
        self._waits = WaitTimer(self._recorder)
        self._identity: tuple[int, int] | None = None
        self._is_connected = self._is_exiting = self._is_closing = False
        self._unhook: Callable[[], None] = lambda: None
        self._turning_off = threading.Lock()
        self._is_heard, self._has_ended = threading.Event(), threading.Event()
        self._compares_results = config.numbers
        self._sidecar.start(config)

    def guard(self, call: Callable[..., object]) -> Callable[..., object]:
        return self._recorder.guarded(call, "")

    def begin(self) -> None:
        self._sidecar.offer_stacks()
        watch_threads(self.exit_probe)
        self._hear_sudden_exits()
        start_thread(self._relay.serve)
        start_thread(self._follow_sidecar)
        start_sampling(self._recorder, self.exit_probe)
        atexit.register(self._exiting)
        after_import("jax", self._equip)

    def hear_how_it_ends(self) -> None:
        """Hears uncaught exceptions and exits of a job that Python itself runs, and not `host.runner`."""
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            if not hasattr(sys, "ps1"):  # at a prompt, an exception ends nothing
                self.exit_probe.ended_by(error)
            previous(kind, error, traceback)

        def at_exit() -> None:  # for a job that has replaced the hook
            error = getattr(sys, "last_value", None)
            step = error.__traceback__ if error else None
            if error and step and step.tb_frame.f_back is None and not hasattr(sys, "ps1"):
                self.exit_probe.ended_by(error)

        sys.excepthook = hook
        self.exit_probe.watch_sys_exit()
        after_import("jax", lambda jax: atexit.register(self.guard(at_exit)))

    def _hear_sudden_exits(self) -> None:
        original = os._exit

        @functools.wraps(original)
        def exit_now(status: int) -> NoReturn:
            if isinstance(status, int):
                self._recorder.write(events.Exited(status & 0xFF, []))
            original(status)

        self._exit, os._exit = original, exit_now

    def _equip(self, jax: ModuleType) -> None:
        """A host that is off by now must still tell the others so, once it is connected."""
        version = str(getattr(jax, "__version__", "?"))
        if why := why_too_old(version):
            self._turn_off(why)
            return
        try:
            self._install_hooks(lost_hooks.folder_of(jax), version)
        except Exception as error:
            self._recorder.failed("", error, blind=True)

    def _install_hooks(self, jax_folder: Path, version: str) -> None:
        # A cluster's hosts may share the cache folder, on a file system whose locks hang.
        broken = selftest.broken_hooks(jax_folder, is_dry=False, takes_turns=False)
        broken = {name: why for name, why in broken.items() if hooks.TABLE[name].sort == "observer"}
        summary = "" if selftest.is_tested(jax_folder) else selftest.summary(version, broken)
        self._recorder.write(events.JaxLoaded(version, summary))
        from deskpod.hooking import patching
        from deskpod.jaxapi.observe import coordination

        patching.prepare(self._lose, broken)
        # The connection's end must be heard even when watching is off, or a thread of ours could outlive it.
        self._unhook = functools.partial(patching.remove, set(hooks.TABLE.values()) - {hooks.CONNECTION})
        guard = self.guard
        observer = coordination.Observer(
            guard(self._introduce), self._connected, guard(self._started), guard(self._leaving), self._left
        )
        if coordination.observe_connection(observer) and coordination.has_backend():
            self._recorder.not_checked("programs compiled before deskpod.watch() was called")
        if self._recorder.active:
            probe.watch_jax(
                self._recorder, self.exit_probe, None, waits=self._waits, compares_results=self._compares_results
            )

    def _lose(self, loss: "Loss") -> None:
        if loss.hook is hooks.CONNECTION:
            self._relay.close()
        lost_hooks.record_loss(self._recorder, loss)

    def _introduce(self, rank: int, hosts: int) -> None:
        from deskpod.jaxapi import cluster

        if self._identity is None:
            self._identity = rank, hosts
            script = getattr(sys.modules.get("__main__"), "__file__", None)
            roots = [self._directory, os.path.dirname(os.path.join(self._directory, script or "")), sys.prefix]
            roots = [os.path.normpath(root) for root in roots]
            self._recorder.write(
                events.Introduced(rank, hosts, platform.node(), self._command, roots, cluster.is_recoverable())
            )
            self._recorder.write(host_setup.software())
        elif self._identity != (rank, hosts):
            self._turn_off("the host has joined another job")

    def _connected(self, just_now: bool) -> None:
        self._recorder.write(events.Connected(just_now))
        self._is_connected = True
        self._relay.open()
        self._tell("connected")

    def _started(self, index: int, hosts: int, devices: int, device_kind: str) -> None:
        from deskpod.jaxapi.cluster import settings

        if self._identity is None:
            self._introduce(index, hosts)
            if hosts > 1 and index == 0:
                protocol.say(
                    "deskpod: without jax.distributed.initialize(), hosts are compared only by `deskpod report`"
                )
        self._recorder.write(events.BackendStarted(index, hosts, devices, device_kind, self._recorder.stack()))
        self._recorder.write(host_setup.flags(settings()))

    def _leaving(self) -> None:
        """Waits until this host's last events are heard. Once all are in the shutdown barrier, nothing can be sent."""
        self._is_heard.clear()
        self._sidecar.writer.drain(_LEAVING_SECONDS)
        self._tell("leaving")
        self._is_heard.wait(_LEAVING_SECONDS)

    def _left(self) -> None:
        self._is_connected = False
        self._relay.close()
        self._tell("left")
        if self._is_exiting:
            self._close()

    def _exiting(self) -> None:
        """Where JAX was imported first, its own exit handler is still to come, and may wait long for the others."""
        self._is_exiting = True
        if not self._is_connected:
            self._close()

    def _tell(self, word: str) -> None:
        with contextlib.suppress(OSError):  # `_follow_sidecar` notices that the sidecar is gone
            protocol.send(self._sidecar.control, word)

    def _close(self) -> None:
        """A container ends with its first process, so the record must be whole before that."""
        if self._recorder.active:
            self._is_closing = True
            self._recorder.write(events.Closed("ended"))
            self._recorder.active = False
            with contextlib.suppress(OSError):
                self._sidecar.writer.drain(_CLOSING_SECONDS)
            self._has_ended.wait(_CLOSING_SECONDS)

    def _follow_sidecar(self) -> None:
        """Runs in a background thread: flushes events, samples the main thread, and obeys the sidecar."""
        flush, look = self.guard(self._sidecar.writer.flush), self.guard(self._waits.look)
        control = select.poll()
        control.register(self._sidecar.control, select.POLLIN)
        word = ""
        with contextlib.suppress(EOFError, OSError):
            while word != "off":
                if not control.poll(1000 * _LOOK_SECONDS):
                    flush()
                    look()
                elif (word := protocol.receive(self._sidecar.control)) == "heard":
                    self._is_heard.set()
                elif word in ("flush", "abort"):
                    self._flush_output()
                    if word == "abort":
                        self._exit(protocol.ABORT_STATUS)
        self._is_heard.set()
        self._has_ended.set()
        if not self._is_closing:
            self._turn_off("" if word == "off" else "its helper process has ended")

    def _flush_output(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    def _turn_off(self, why: str) -> None:
        """`why` is empty where the sidecar has given the warning."""
        if os.getpid() != self._pid or not self._turning_off.acquire(blocking=False):
            return
        self._recorder.active = False
        with contextlib.suppress(Exception):
            self._unhook()
            if why:
                protocol.warn_off(why, self._identity[0] if self._identity else None)
            self._relay.withdraw()
            self._sidecar.writer.write(events.Closed("off", why))
