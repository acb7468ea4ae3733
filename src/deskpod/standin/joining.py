"""Makes the job join this run on CPU devices, however it starts and whatever it asks for.

Every connection then stays on loopback, and JAX's cluster detection, which may ask a cloud's metadata server, never
runs.
"""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Callable, Iterator
from typing import Literal

from deskpod.jaxapi.cluster import is_joined
from deskpod.jaxapi.intercept import backend, cluster, platform
from deskpod.jaxapi.intercept.cluster import Request
from deskpod.jaxapi.observe.cluster import observe_shutdown
from deskpod.record.events import ClusterUndetected, CoordinatorNamed, JoinMended
from deskpod.record.recorder import Recorder
from deskpod.standin.flag_check import FlagCheck
from deskpod.standin.host_spec import LOOPBACK, HostSpec, own_spec
from deskpod.standin.posing import Posing
from deskpod.standin.rank_lock import rank_lock
from deskpod.standin.xla_flags import hidden_flags, only_cpu_flags
from deskpod.support import system
from deskpod.support.supported_jax import is_reached
from deskpod.support.unnoticed import time

_SECONDS_FOR_COORDINATOR = 5.0
_DETECTS_OPEN_MPI_5 = "0.12.1"


class Joining:
    """One host's way into the run. `runs_alone` hears of a process that starts a backend of its own."""

    def __init__(
        self,
        spec: HostSpec,
        recorder: Recorder,
        runs_alone: Callable[[], object],
        flags: FlagCheck | None,
        starting_backend: Callable[[int], object],
    ) -> None:
        self._spec, self._recorder, self._runs_alone, self._flags = spec, recorder, runs_alone, flags
        self._posing = Posing(spec.pod, recorder) if spec.pod.is_posed else None
        self._platforms = {spec.pod.platform}
        self._starting_backend, self._has_joined = starting_backend, False

    def install(self) -> None:
        spec, recorder, posing = self._spec, self._recorder, self._posing
        address, local_rank = f"{LOOPBACK}:{spec.coordinator_port}", posing.local_rank if posing else lambda: None
        cluster.redirect_joining(
            address, spec.pod.hosts, lambda: own_spec().rank, local_rank, self._asked, bool(spec.host_to_outlive)
        )
        cluster.do_without_certificates(lambda: recorder.intervened("the hosts join on loopback, without mutual TLS"))
        backend.keep_gloo_on(LOOPBACK)
        backend.around_start(self._starting)
        backend.answer_for(self._platforms.__contains__)
        cluster.never_join(when=lambda: not recorder.active and not is_joined())
        observe_shutdown(rank_lock.release)
        if posing:
            posing.install()

    def _asked(self, request: Request) -> None:
        pod, recorder, host = self._spec.pod, self._recorder, own_spec().rank
        if self._posing:
            self._posing.joining(request.chooses_gpus, request.method != "deactivate")
        self._has_joined = True
        if not rank_lock.is_held_here:
            rank_lock.take()
        if request.count not in (None, pod.hosts) or request.rank not in (None, pod.rank_of(host)):
            given = {"num_processes": request.count, "process_id": request.rank}
            arguments = ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)
            rank = request.rank if request.count == pod.hosts else None
            recorder.write(JoinMended(recorder.stack(), arguments, rank))
        if self._spec.options.scheduler == "openmpi" and (needed := _lacks_for_open_mpi_5(request)):
            recorder.write(ClusterUndetected(recorder.stack(), needed))
        # Under Ray all machines have one address, which says nothing of the job.
        lacks_port = request.address and not str(request.address).rpartition(":")[2].isdecimal()
        if lacks_port or (request.address and pod.is_posed and not rank_lock.has_driver):
            is_everyones = not system.offers("loopback-range") and str(request.address).startswith(LOOPBACK)
            recorder.write(CoordinatorNamed(str(request.address), recorder.stack(), is_everyones))
        if host:
            _wait_for_coordinator(self._spec.coordinator_port)

    def _join_if_host(self) -> bool:
        """A forked child is no host, nor is Ray's driver, nor a process whose child has joined in its place."""
        recorder = self._recorder
        is_host = recorder.active and (
            self._has_joined or (not rank_lock.has_driver and rank_lock.take(is_mended=True))
        )
        if not is_host:
            self._runs_alone()
        elif not self._has_joined:
            recorder.write(JoinMended(recorder.stack()))
            cluster.join()
        return is_host

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        spec, recorder, transfer_port = self._spec, self._recorder, own_spec().transfer_port
        is_host = self._join_if_host()
        if requested := backend.requested_platforms():
            self._platforms.update(requested)
            recorder.intervened(f"the job asks for {' and '.join(sorted(requested))}; CPU devices stand in")
        if is_joined() and os.environ.get("JAX_CROSS_HOST_TRANSFER_SOCKET_ADDRESS") != "":
            backend.serve_transfers(f"{LOOPBACK}:{transfer_port}", f"{LOOPBACK}:0")
        if hidden := hidden_flags():
            recorder.intervened(f"XLA_FLAGS not applied: {' '.join(hidden)}")
        if self._flags and is_host and os.environ.get("XLA_FLAGS"):
            self._flags.check(recorder)
        platform.assume(None)
        posed = self._posing.devices_to_start() if self._posing and is_host else None
        devices = posed or spec.pod.devices_per_host
        if is_host:
            self._starting_backend(devices)
        with only_cpu_flags(), backend.using_cpu(devices if is_host else None):
            yield
        if self._posing and posed:
            self._posing.started()


def _lacks_for_open_mpi_5(request: Request) -> Literal["", "mpi4py", "method"]:
    """What JAX would miss to work out the arguments that the job leaves to it."""
    is_older = os.environ.get("OMPI_VERSION", "").partition(".")[0] in ("3", "4")
    is_complete = bool(request.address) and None not in (request.count, request.rank)
    if is_older or request.method == "deactivate" or (is_complete and request.chooses_gpus):
        return ""
    if request.method != "mpi4py" and not is_reached(_DETECTS_OPEN_MPI_5):
        return "" if is_complete else "method"
    return "" if importlib.util.find_spec("mpi4py") else "mpi4py"


def _wait_for_coordinator(port: int) -> None:
    """gRPC waits a second or more after a refused connection."""
    deadline = time.monotonic() + _SECONDS_FOR_COORDINATOR
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.01)


def stay_alone(spec: HostSpec, is_alone: Callable[[], bool], runs_alone: Callable[[], object]) -> None:
    platforms = {spec.pod.platform}

    @contextlib.contextmanager
    def starting() -> Iterator[None]:
        platforms.update(backend.requested_platforms())
        runs_alone()
        with only_cpu_flags(), backend.using_cpu():
            yield

    cluster.never_join(when=is_alone)
    backend.around_start(lambda: starting() if is_alone() else contextlib.nullcontext())
    backend.answer_for(platforms.__contains__)
