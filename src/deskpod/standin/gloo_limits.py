"""Keeps launches within what Gloo, the CPU's collectives, can take. A pod has neither limit.

Gloo gives a group of devices 30 s to connect, at its first collective. So a program's first launch waits until
each peer has come as far. It waits for the peer's nth launch and not at a barrier, since a host may recompile alone.

With more than about 33 launches in flight, JAX 0.10 deadlocks. So every few launches the host waits for a result.
Before 0.6.2 two are enough, since a collective blocks its threads. There each launch waits for the one before it.

When a host dies, Gloo tells only its neighbours, and the others wait for ever. A GPU cancels the collective on all. So
where survivors may go on, each launch waits for the host that the drill will kill, and fails if that is gone.
"""

import contextlib
import functools
import mmap
import os
from collections.abc import Sequence
from typing import Any

from deskpod.hooking.patching import installs
from deskpod.jaxapi import hooks, host_values
from deskpod.jaxapi.cluster import is_recoverable, lost_host_error
from deskpod.jaxapi.observe import cluster, launches
from deskpod.jaxapi.observe.launches import Program
from deskpod.record.layout import open_private
from deskpod.record.own_faults import as_the_job, for_the_job
from deskpod.record.recorder import Recorder, in_background
from deskpod.standin.host_spec import HostSpec, own_spec
from deskpod.support.supported_jax import is_reached
from deskpod.support.unnoticed import time

_IN_FLIGHT = 8 if is_reached("0.6.2") else 1
_COUNT_BYTES = 8
_SECONDS_FOR_WAITING_PEER = 2.0


class _Pacer(launches.Listener):
    def __init__(self, spec: HostSpec) -> None:
        self._file, self._hosts = spec.scratch.progress, spec.pod.hosts
        self._victim, self._notice = spec.host_to_outlive, spec.scratch.notice_given
        self._unawaited = 0
        self._previous: Any = None

    @functools.cached_property
    def _rank(self) -> int:
        return own_spec().rank

    @functools.cached_property
    def _launch_counts(self) -> memoryview:
        """Row i, column j: how many collective launches host i has made with host j.

        The diagonal instead says whether the host's main thread waits in the coordination service.
        """
        size = self._hosts**2 * _COUNT_BYTES
        descriptor = open_private(self._file, os.O_RDWR)
        os.ftruncate(descriptor, size)
        board = memoryview(mmap.mmap(descriptor, size)).cast("q")
        os.close(descriptor)
        return board

    def before_launch(self, program: Program, inputs: Sequence[Any] | None) -> None:
        self._wait_for_previous()
        if not program.collectives or self._rank not in program.hosts:  # a host may call what it has no part in
            return
        peers = [host for host in program.hosts if host != self._rank]
        for peer in peers:
            self._launch_counts[self._rank * self._hosts + peer] += 1
        if self._victim and self._victim in peers and is_recoverable():
            self._wait_for(self._victim)
        if not program.launches:
            for peer in peers:
                self._wait_for(peer)

    def _wait_for_previous(self) -> None:
        if self._previous is not None:
            previous, self._previous = self._previous, None
            with as_the_job():
                host_values.wait_for_any(previous)

    def before_shutdown(self) -> None:
        """The job may have read one device's result while another still connects, through the service that now ends."""
        with contextlib.suppress(RuntimeError):  # a failure is for the job to read, or not
            self._wait_for_previous()

    def _has_come(self, peer: int) -> bool:
        counts = self._launch_counts
        return counts[peer * self._hosts + self._rank] >= counts[self._rank * self._hosts + peer]

    def _wait_for(self, peer: int) -> None:
        began = peer_was_free = time.monotonic()
        while not self._has_come(peer):
            now = time.monotonic()
            if peer == self._victim and self._notice.exists() and not self._has_come(peer):
                raise for_the_job(lost_host_error(peer))
            if not self._launch_counts[peer * self._hosts + peer]:
                peer_was_free = now
            elif now - peer_was_free > _SECONDS_FOR_WAITING_PEER:
                return  # it may be waiting for this host, whose launch would not block on a pod
            time.sleep(min(0.02, 0.0005 + (now - began) / 10))

    def after_launch(self, program: Program, outputs: Any) -> None:
        if program.collectives and _IN_FLIGHT == 1:
            # To wait now would hang a job that goes on to a barrier at which its peers already are.
            self._previous = outputs
        elif program.collectives:
            self._unawaited += 1
            if self._unawaited >= _IN_FLIGHT:
                self._unawaited = 0
                with as_the_job():  # a program that has failed raises here
                    host_values.wait_for_any(outputs)

    def waits_in_service(self, is_waiting: bool) -> None:
        if not in_background():
            self._launch_counts[self._rank * self._hosts + self._rank] = is_waiting


@installs(hooks.PACING)
def pace_launches(spec: HostSpec, recorder: Recorder) -> None:
    pacer = _Pacer(spec)
    launches.subscribe(pacer)
    cluster.observe_shutdown(pacer.before_shutdown)
    cluster.observe_service_waits(pacer.waits_in_service)
    recorder.intervened(f"a collective's first launch waits for its peers, with at most {_IN_FLIGHT} in flight")
