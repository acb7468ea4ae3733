"""Starts a watched host's sidecar, and holds the host's ends of the pipes and sockets to it.

The host's `Recorder` writes to a pipe that never blocks, so neither a disk nor the sidecar can hold the job up. A
background thread lends the sidecar JAX's own connection to the coordination service, so `watch` needs no port and no
address of its own. `watching.host_pipes` holds the other ends.
"""

import contextlib
import dataclasses
import errno
import faulthandler
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque

from deskpod.host.watching import protocol
from deskpod.record.digests import digest
from deskpod.record.events import Event
from deskpod.record.writer import line_of
from deskpod.support import system
from deskpod.support.import_isolation import helper_command
from deskpod.support.unnoticed import start_thread, time

_PIPE_BYTES = 1 << 20
_MOST_HELD = 64 << 20

_WAIT_SECONDS = 2.0

_START_SECONDS = 60.0


class PipeWriter:
    """Holds what the pipe cannot take yet, up to a limit at which watching turns off."""

    def __init__(self) -> None:
        # We keep the reading end too: a write to a pipe without one raises SIGPIPE.
        self.far_end, self._descriptor = os.pipe()
        os.set_blocking(self._descriptor, False)
        if system.offers("pipe-size"):
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.clock_offset = time.time() - time.monotonic()
        self.last_write = self.clock()
        self._held: deque[bytes | memoryview] = deque()
        self._held_bytes = 0
        self._flushing = threading.Lock()
        self._is_torn = False

    def clock(self) -> float:
        """Setting the machine's clock does not move this one."""
        return round(time.monotonic() + self.clock_offset, 6)

    def write(self, event: Event) -> None:
        event.time = self.last_write = self.clock()
        self._send(line_of(event))

    def save_blob(self, content: bytes) -> str:
        name = digest(content)
        self._send(protocol.blob_line(name, content))
        return name

    def _send(self, line: bytes) -> None:
        if self._held_bytes > _MOST_HELD:
            raise OSError(errno.ENOBUFS, "its helper process does not keep up")
        self._held.append(line)
        self._held_bytes += len(line)
        self.flush()

    def flush(self) -> bool:
        """Whether nothing is left. Whoever is flushing already, a signal's handler included, takes ours along."""
        if self._is_torn:
            raise OSError(errno.EINTR, "a signal's handler raised in the middle of an event")
        try:
            self._write_held()
        except BaseException:  # a line may have gone out and still be held, and must not go twice
            self._is_torn = True
            raise
        return not self._held

    def _write_held(self) -> None:
        while self._held and self._flushing.acquire(blocking=False):
            try:
                while self._held and self._descriptor >= 0:
                    line = self._held[0]
                    written = os.write(self._descriptor, line)
                    self._held_bytes -= written
                    if written < len(line):
                        self._held[0] = memoryview(line)[written:]
                    else:
                        self._held.popleft()
                if self._descriptor < 0:
                    self._held.clear()
            except BlockingIOError:
                break
            finally:
                self._flushing.release()

    def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.flush() and time.monotonic() < deadline:
            time.sleep(0.01)

    def abandon(self) -> None:
        """Closes the pipe in a forked child, which would otherwise hide the host's death from the sidecar."""
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)
        os.close(self.far_end)


class Relay:
    """Answers the sidecar's requests, while the host is connected."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._is_open = self._has_withdrawn = False
        self._calling = threading.Lock()

    def open(self) -> None:
        self._is_open = True
        if self._has_withdrawn:
            self.withdraw()

    def close(self) -> None:
        """A thread that comes back from a call while Python ends would abort the process."""
        self._is_open = False
        if self._calling.acquire(timeout=_WAIT_SECONDS):
            self._calling.release()

    def serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                protocol.send(self._channel, self._call(*protocol.receive(self._channel)))

    def withdraw(self) -> None:
        """Tells the other hosts, now or once there is a connection."""
        self._has_withdrawn = True
        start_thread(self._call, protocol.OFF_KEY, b"")

    def _call(self, key: str, value: bytes | None) -> list[tuple[str, bytes]] | None:
        """Sets a key, or with no value reads all under it. None if the service cannot be reached."""
        with self._calling, contextlib.suppress(Exception):
            if self._is_open:
                from deskpod.jaxapi.observe import coordination

                if value is None:
                    return coordination.get_all(key)
                coordination.put(key, value)
                return []
        return None


class SidecarProcess:
    """The channels to the sidecar: events, faulthandler's stacks, the key-value store, and single words of control."""

    def __init__(self) -> None:
        self.writer = PipeWriter()
        self._far_stacks, self._stacks = os.pipe()
        os.set_blocking(self._stacks, False)
        self.store, self._far_store = socket.socketpair()
        self.control, self._far_control = socket.socketpair()
        for channel in (self.store, self.control, self._far_store, self._far_control):
            channel.settimeout(None)
        self._is_abandoned = False

    def start(self, config: protocol.SidecarConfig) -> None:
        far = self.writer.far_end, self._far_stacks, self._far_store.fileno(), self._far_control.fileno()
        config = dataclasses.replace(config, pid=os.getpid(), clock_offset=self.writer.clock_offset)
        config.events, config.stacks, config.store, config.control = far
        try:
            # It forks and returns at once, so that the job finds no child of ours among its own.
            subprocess.run(
                [*helper_command(sys.executable, "deskpod.watching.daemon"), config.to_json()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=far,
                start_new_session=True,
                timeout=_START_SECONDS,
                check=True,
            )
        finally:
            self._far_store.close()
            self._far_control.close()
        os.register_at_fork(after_in_child=self._abandon)

    def offer_stacks(self) -> None:
        """faulthandler needs no GIL, so it answers on a host that hangs in native code. The job's handlers win."""
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                faulthandler.register(number, self._stacks, all_threads=False)
        if not faulthandler.is_enabled():
            faulthandler.enable(self._stacks, all_threads=False)

    def _abandon(self) -> None:
        if self._is_abandoned:
            return
        self._is_abandoned = True
        with contextlib.suppress(OSError):
            self.writer.abandon()
            # faulthandler still has this number, and a child's crash is not the host's.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stacks, inheritable=False)
            for descriptor in (nowhere, self._far_stacks, self.store.detach(), self.control.detach()):
                os.close(descriptor)
