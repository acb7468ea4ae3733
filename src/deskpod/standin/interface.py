"""The stand-in as a host sees it. This one runs the job's programs, and `dry.DryRun` replaces what a dry run must."""

from collections.abc import Callable, Iterable

from deskpod.record.events import Raised
from deskpod.record.recorder import Recorder
from deskpod.standin.flag_check import FlagCheck
from deskpod.standin.host_spec import HostSpec
from deskpod.standin.machine_names import MachineNames
from deskpod.standin.process_group import allow_own_group
from deskpod.standin.record_guard import guard_record


class StandIn:
    """Every Python process of a run makes one before the job starts, since any of them may become a host.

    Its methods import what needs JAX, which the job must be the first to load.
    """

    is_real = True
    """Whether the job's values and writes are, so that it means something to compare them."""

    def __init__(self, spec: HostSpec) -> None:
        self.spec = spec
        self._flags = FlagCheck(spec.scratch) if spec.pod.is_posed or not spec.pod.platform else None
        self.names = MachineNames(spec.pod, spec.rank) if spec.names_machines else None
        if self.names:
            self.names.install()

    def start_host(self, recorder: Recorder, refuse: Callable[[str], object]) -> None:
        """Call it once this process is known to be a host. `refuse` ends the run with status 2."""
        guard_record(self.spec.record, refuse)
        allow_own_group()

    def before_failing(self, errors: Iterable[BaseException], event: Raised) -> None:
        """Hears an exception, with those that led to it, before it is recorded as the job's."""

    def act_as_host(self, recorder: Recorder, runs_alone: Callable[[], object]) -> None:
        """Installs the interceptors. Call it once JAX is imported, and before the probe."""
        from deskpod.jaxapi.intercept import platform, transfers
        from deskpod.standin import cpu_compiler, joining, posing

        spec = self.spec
        joining.Joining(spec, recorder, runs_alone, self._flags, self._starting_backend).install()
        transfers.transfer_as_on_the_pod(moves_data=self.is_real)
        cpu_compiler.mend_compiles(recorder)
        cpu_compiler.mend_kernels(recorder, as_zeros=not self.is_real)
        platform.pose_memory(
            lambda: posing.memory_limit(spec.pod) if spec.pod.is_posed else spec.pod.memory,
            lambda: recorder.intervened("memory_stats() counts only live arrays"),
        )
        if spec.pod.posed_platform == "gpu":
            from deskpod.jaxapi.intercept.cudnn import stand_in_for_cudnn
            from deskpod.jaxapi.intercept.kernels import tell_triton

            tell_triton(spec.pod.capability)
            stand_in_for_cudnn(spec.pod.capability, lambda: recorder.intervened("cuDNN's attention runs on the CPU"))
        self._handle_programs(recorder)

    def _starting_backend(self, devices: int) -> None:
        """Hears how many CPU devices each host is about to start."""

    def _handle_programs(self, recorder: Recorder) -> None:
        from deskpod.standin import cpu_compiler, debugger_clock, gloo_limits

        spec = self.spec
        if spec.has_user:
            debugger_clock.stop_time_in_debugger(recorder)
        gloo_limits.pace_launches(spec, recorder)
        if spec.options.shared_compiles and (spec.pod.hosts > 1 or spec.cache):
            cpu_compiler.share_compiles(spec, recorder)
        if spec.options.compile:
            from deskpod.standin.compile_routing import Planner

            Planner(spec, recorder).install()

    def wrap_the_probe(self, recorder: Recorder) -> None:
        """Installs what must act on a call before the probe hears it. Call it after the probe is in place."""
        if self.spec.pod.is_renumbered:
            from deskpod.jaxapi.intercept.platform import translate_barrier_ranks

            translate_barrier_ranks(self.spec.pod.host_of)
        if self.spec.drills:
            from deskpod.standin.fault_injection import count_for_drills

            count_for_drills(self.spec, recorder)
