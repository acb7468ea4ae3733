"""Follows the job into the process that joins the cluster, and says what a host's other processes do with JAX.

`attach` makes one `Family` in each Python process of a run, and a forked child inherits it. A child that calls
`jax.distributed.initialize()` while the rank is free becomes the host. Any other runs JAX alone, on the CPU.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

from deskpod.hooking import patching
from deskpod.host.lost_hooks import record_loss
from deskpod.libraries import ray
from deskpod.probe.exits import ExitProbe, steps_of
from deskpod.record import frames
from deskpod.record.events import ChildUsedJax, Refused
from deskpod.record.recorder import Recorder
from deskpod.record.writer import EventWriter
from deskpod.standin.host_spec import HostSpec, own_spec
from deskpod.standin.rank_lock import rank_lock
from deskpod.support.import_isolation import after_import


class Host(Protocol):
    """What a family needs of deskpod's part in a process that is the host."""

    recorder: Recorder
    exit_probe: ExitProbe

    def is_sole_writer(self) -> None: ...

    def end_forked_child(self) -> None: ...


class Family:
    """This process's place among those of one host. `host` gives deskpod's part of it, and `promote` makes one."""

    def __init__(self, spec: HostSpec, host: Callable[[], Host | None], promote: Callable[[], Host]) -> None:
        self._spec, self._any_host, self._promote = spec, host, promote
        self._is_gated = self._has_own_cluster = False
        patching.prepare(self._lose, {})
        ray.avoid_metadata_server()
        after_import("multiprocessing.process", self._watch_processes)
        after_import("multiprocessing.pool", lambda module: self._watch_sending(module.ExceptionWithTraceback))
        after_import("concurrent.futures.process", lambda module: self._watch_sending(module._ExceptionWithTraceback))

    def watch_for_ray(self, is_first_process: bool) -> None:
        def raised(error: BaseException, is_last: bool) -> None:
            if host := self._host():
                host.exit_probe.ended_by(error) if is_last else host.exit_probe.raised(error, "sent")

        if ray.is_worker():
            ray.watch_worker(self._spec, lambda: host.recorder if (host := self._host()) else None, raised)
        elif is_first_process and self._spec.may_drive_ray:
            ray.watch_for_driver(self._spec, lambda: rank_lock.is_held_here, lambda: self._tell("ray-driver"))

    def _lose(self, loss: patching.Loss) -> None:
        """Until this process is a host with its hooks in place. Only then does one of JAX's concern the record."""
        if not loss.hook.library:
            patching.raise_loss(loss)
        with self._own_recorder() as recorder:
            record_loss(recorder, loss)

    def _host(self) -> Host | None:
        host = self._any_host()
        return host if host and host.recorder.active else None

    @contextlib.contextmanager
    def _own_recorder(self) -> Iterator[Recorder]:
        """For the odd event of a process that is no host. The run may be over, and its record gone."""
        with (
            contextlib.suppress(OSError),
            contextlib.closing(EventWriter(self._spec.folder, own_spec().rank)) as writer,
        ):
            recorder = Recorder(writer)
            recorder.speak_for_child()
            yield recorder

    def _tell(self, what: Any) -> None:
        with self._own_recorder() as recorder:
            recorder.write(ChildUsedJax(what, recorder.stack()))

    def runs_alone(self) -> None:
        if not self._has_own_cluster:
            self._tell("alone")

    def equip_child(self) -> None:
        """Makes JAX run alone and on the CPU, unless this process joins the run."""
        with contextlib.suppress(Exception):  # another JAX than the host's is then left as it is
            from deskpod.standin import joining

            joining.stay_alone(self._spec, lambda: not self._host(), self.runs_alone)
            self.watch_joining()

    def watch_joining(self) -> None:
        from deskpod.jaxapi.intercept import cluster

        if not self._is_gated:
            self._is_gated = True
            cluster.before_joining(self._may_join)

    def _may_join(self, address: Any, count: Any, rank: Any) -> bool:
        from deskpod.jaxapi.cluster import is_joined

        host = self._host()
        if is_joined():  # JAX raises
            if not host:
                self._tell("inherits")
            return True
        rank_lock.address = address if isinstance(address, str) else None
        pod, is_rays = self._spec.pod, ray.is_worker()
        if not is_rays:
            ray.is_no_driver(self._spec)
        elif not host and count in (None, pod.hosts):
            ray.take_place(rank)
        elif not host:
            self._refuse_workers(count)
        fits = count in (None, pod.hosts) and rank in (None, pod.rank_of(own_spec().rank))
        if (host or fits) and rank_lock.take():
            if not host:
                host = self._promote()
                host.recorder.write(ChildUsedJax("ray-worker" if is_rays else "joins", host.recorder.stack()))
            host.is_sole_writer()
            return True
        holder = rank_lock.holder()
        self._has_own_cluster = not fits or bool(address and holder.address and address != holder.address)
        self._tell("own-cluster" if self._has_own_cluster else "too-late" if holder.is_mended else "joins-again")
        return False

    def _refuse_workers(self, count: Any) -> None:
        pod = self._spec.pod
        advice = f"Give --hosts {count}" if not pod.name else "Give the pod, or --processes-per-host, that has as many"
        with self._own_recorder() as recorder:
            recorder.write(
                Refused(f"the job starts {count} Ray workers, and this run has {pod.hosts} hosts. {advice}.")
            )

    def _watch_processes(self, module: ModuleType) -> None:
        """`multiprocessing` prints a child's exception itself, and ends a forked child without its exit handlers."""
        bootstrap = module.BaseProcess._bootstrap

        @functools.wraps(bootstrap)
        def with_our_run(process: Any, *args: Any, **kwargs: Any) -> Any:
            process.run = functools.partial(self._run, process, process.run)
            try:
                return bootstrap(process, *args, **kwargs)
            finally:
                if (host := self._host()) and not _is_spawned():
                    host.end_forked_child()

        module.BaseProcess._bootstrap = with_our_run

    def _run(self, process: Any, run: Callable[[], object]) -> None:
        del process.run  # or the process could no longer be pickled
        try:
            run()
        except BaseException as error:
            if host := self._host():
                host.exit_probe.ended_by(error)
            elif _is_users_failure(error):
                with self._own_recorder() as recorder:
                    ExitProbe(recorder).raised(error, "process")
            raise

    def _watch_sending(self, wrapper: Any) -> None:
        """A pool's worker sends an exception to its parent, which can tell neither its line nor its array."""
        original = wrapper.__init__

        def sending(own: Any, error: BaseException, *args: Any) -> None:
            if host := self._host():
                host.exit_probe.raised(error, "sent")
            original(own, error, *args)

        wrapper.__init__ = sending


def _is_spawned() -> bool:
    """Only a spawned child ends as Python does. One that a fork or a fork server has made does not."""
    callers = (frame.f_code.co_name for frame in frames.walk(sys._getframe()))
    return next((name for name in callers if name in ("spawn_main", "_launch", "_serve_one")), "") == "spawn_main"


def _is_users_failure(error: BaseException) -> bool:
    """A worker whose parent has gone, or has closed its pipe, has not failed."""
    is_users = any(frames.origin_of(step.tb_frame.f_code.co_filename) == "user" for step in steps_of(error))
    return is_users and isinstance(error, Exception) and not isinstance(error, EOFError | BrokenPipeError)


def early_importers() -> list[dict[str, Any]]:
    """The variables of all modules outside JAX. A spawned child's main module is found only on the stack."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    found = [*map(vars, modules), *(frame.f_globals for frame in frames.walk(sys._getframe()))]
    outside = (names for names in found if frames.origin_of(str(names.get("__file__"))) in ("user", "library"))
    standard = sys.stdlib_module_names
    return [
        names
        for names in outside
        if "__file__" in names and str(names.get("__name__")).partition(".")[0] not in standard
    ]
