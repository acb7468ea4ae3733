"""`idle-devices`: under Slurm or Open MPI, JAX has left each process with one GPU, and the rest of its node unused.

A job that chooses its GPUs itself gets no warning.
"""

import re
from collections.abc import Iterable

from deskpod.analysis import Check, Finding, History, Kind, failures, places
from deskpod.messages.table import says

KIND = Kind("idle-devices", "warning")


class IdleDevicesCheck(Check):
    def start(self, run: History) -> None:
        self._is_the_cause = False

    def _driven(self) -> int:
        """A dry run's absent hosts are taken to be like the others."""
        counts = [host.devices_taken.count for host in self.run.hosts.values() if host.devices_taken]
        return sum(counts) * self.run.manifest.pod.hosts // max(1, len(counts))

    def recast(self, cause: Finding) -> Finding | None:
        """A mesh for all of the pod's GPUs cannot be made of the few that the job has got."""
        failure = self.run.hosts[cause.hosts[0]].failure if cause.kind == "host-exception" else None
        text = failures.text_of(failure) if failure else ""
        if says(text, "too-few-devices") and re.search(rf"(devices|size) {self._driven()} ", text):
            for idle in self.warnings():
                cause.locations = places.distinct([*cause.locations[:1], *idle.locations[:1], *cause.locations[1:-1]])
                cause.explanation, cause.fix = f"The cause: {idle.summary}. {idle.explanation}", idle.fix
                self._is_the_cause = True
        return None

    def warnings(self) -> Iterable[Finding]:
        run, pod = self.run, self.run.manifest.pod
        taken = {number: host.devices_taken for number, host in run.hosts.items() if host.devices_taken}
        by_rank = {host: event for host, event in taken.items() if event.chosen_by}
        if not by_rank or len(taken) < len(run.hosts) or not all(event.count for event in taken.values()):
            return
        first, per_node = by_rank[min(by_rank)], pod.devices_per_machine
        driven, owned = self._driven(), per_node * pod.machines
        if driven < owned and not self._is_the_cause:
            per_task = "srun --ntasks-per-node" if first.chosen_by.startswith("SLURM") else "mpirun -N"
            own = (
                f"pass local_device_ids=list(range({per_node})) to initialize(), or "
                if pod.hosts_per_machine == 1
                else ""
            )
            yield KIND.finding(
                run,
                {host: run.hosts[host].stack(event.stack) for host, event in by_rank.items()},
                f"the job drives {driven} of its {owned} GPUs",
                explanation=f"Without local_device_ids, initialize() gives a process only the GPU that "
                f"{first.chosen_by} names.",
                fix=f"{own}start one process for each GPU: {per_task} {per_node}, "
                f"and here --processes-per-host {per_node}",
            )
