"""Makes the CPU act like the pod, inside each host of `deskpod run`.

It uses the interceptors of `jaxapi.intercept`, and is never loaded under `watch`. Each change is recorded, and
`--verbose` lists them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import HostSpec

if TYPE_CHECKING:
    from deskpod.standin.dry.early_stop import EarlyStop
    from deskpod.standin.flag_check import FlagCheck


def act_as_host(
    spec: HostSpec,
    recorder: Recorder,
    early_stop: "EarlyStop | None",
    runs_alone: Callable[[], object],
    flags: "FlagCheck | None",
) -> None:
    """Installs the interceptors. Call it once JAX is imported, and before the probe. `early_stop` is a dry run's."""
    # These import JAX, which the job must be the first to do.
    from deskpod.jaxapi.intercept.devices import pose_devices, pose_memory
    from deskpod.jaxapi.intercept.transfers import transfer_as_on_the_pod
    from deskpod.standin import cpu_compiler, joining, posing

    if spec.pod.platform:
        pose_devices(spec.pod.device_attributes, spec.pod.platform)
        recorder.intervened(f"CPU devices answer as {spec.pod.device_kind}")
    joining.Joining(spec, recorder, runs_alone, flags).install()
    transfer_as_on_the_pod(moves_data=not spec.dry_hosts)
    cpu_compiler.mend_compiles(recorder)
    cpu_compiler.mend_kernels(recorder, dry=bool(spec.dry_hosts))
    pose_memory(
        lambda: posing.memory_limit(spec.pod) if spec.pod.is_posed else spec.pod.memory,
        lambda: recorder.intervened("memory_stats() counts only live arrays"),
    )
    # The pod's compiler would count the memory of XLA's attention, which is far more than cuDNN's.
    if spec.pod.posed_platform == "gpu" and not spec.compile:
        from deskpod.jaxapi.intercept.equivalents import attend_without_cudnn

        attend_without_cudnn(lambda: recorder.intervened('attention with implementation="cudnn" runs as "xla"'))
    if not spec.dry_hosts:
        from deskpod.standin import debugger_clock, gloo_limits, shared_compiles

        if spec.has_user:
            debugger_clock.stop_time_in_debugger(recorder)
        gloo_limits.pace_launches(spec, recorder)
        if spec.share_compiles and (spec.pod.hosts > 1 or spec.cache):
            shared_compiles.share_compiles(spec, recorder)
    if spec.compile or early_stop:
        from deskpod.standin.compile_routing import plan_programs

        plan_programs(spec, recorder, early_stop)


def wrap_the_probe(spec: HostSpec, recorder: Recorder) -> None:
    """Installs what must act on a call before the probe hears it. Call it after the probe is in place."""
    if spec.pod.is_renumbered:
        from deskpod.jaxapi.intercept.platform import translate_barrier_ranks

        translate_barrier_ranks(spec.pod.host_of)
    if spec.drills:
        from deskpod.standin.fault_injection import count_for_drills

        count_for_drills(recorder)
