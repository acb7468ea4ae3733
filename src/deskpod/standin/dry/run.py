"""The stand-in of a dry run. No other part of a host asks whether the run is dry."""

import os
from collections.abc import Callable, Iterable
from typing import NoReturn

from deskpod.record.events import PlaceholderRead, Raised
from deskpod.record.recorder import Recorder
from deskpod.standin.dry import file_functions, network
from deskpod.standin.dry.early_stop import NEEDS_NETWORK, WROTE, EarlyStop
from deskpod.standin.dry.overlay import Overlay
from deskpod.standin.host_spec import HostSpec, own_spec
from deskpod.standin.interface import StandIn
from deskpod.standin.process_group import allow_own_group
from deskpod.support import system


class DryRun(StandIn):
    is_real = False

    def __init__(self, spec: HostSpec) -> None:
        """Diverts the writes of this process, host or not."""
        self._overlay = Overlay(spec.scratch_path, [os.path.realpath(spec.record)])
        file_functions.divert_files(self._overlay)
        file_functions.divert_shared_memory()
        if not spec.options.allow_network:
            network.close_network()
        super().__init__(spec)

    def start_host(self, recorder: Recorder, refuse: Callable[[str], object]) -> None:
        self._recorder, self._early_stop = recorder, EarlyStop(self.spec, recorder, self._overlay)
        allow_own_group()

    def before_failing(self, errors: Iterable[BaseException], event: Raised) -> None:
        self._early_stop.end_if_ours(errors, event)

    def act_as_host(self, recorder: Recorder, runs_alone: Callable[[], object]) -> None:
        from deskpod.jaxapi.intercept import absent_hosts, backend

        absent_hosts.pose_as(lambda: own_spec().rank, self.spec.dry_hosts, self.spec.pod.hosts)
        super().act_as_host(recorder, runs_alone)
        backend.skip_profiling()  # which writes from native code

    def _starting_backend(self, devices: int) -> None:
        from deskpod.jaxapi.intercept import absent_hosts

        # With few cores, the compiler then starts on host 0's program while the others still trace theirs.
        if self.spec.options.compile and own_spec().rank:
            system.lower_priority()
        absent_hosts.register_absent(own_spec().rank, self.spec.dry_hosts, self.spec.pod.hosts, devices)

    def _handle_programs(self, recorder: Recorder) -> None:
        from deskpod.standin.dry.launches import DryPlanner

        DryPlanner(self.spec, recorder, self._early_stop).install()

    # For the libraries that write from native code, which the overlay cannot divert.

    def skip_save(self, directory: str) -> None:
        skipped = self._early_stop.blame.skipped
        if not skipped:  # what the library now says of its checkpoints is not real
            self._recorder.write(PlaceholderRead(self._recorder.stack(), is_a_save=True))
        skipped.add(os.path.abspath(directory))

    def stop_at_write(self) -> NoReturn:
        self._early_stop.end(WROTE)

    def needs_network(self) -> None:
        if not self.spec.options.allow_network:
            self._early_stop.end(NEEDS_NETWORK)
