"""`large-constant`: a traced function captures a large array, which then is whole on every device."""

from collections.abc import Iterable

from deskpod.analysis import Finding, Kind
from deskpod.analysis.costs import JobCost, WasteCheck
from deskpod.findings import memory_text

KIND = Kind(
    "large-constant",
    "warning",
    "A captured array is never sharded. It also slows the compile, and each program that captures it may have a copy.",
    "pass it as an argument, and shard it unless each device needs all of it",
)


class ConstantCheck(WasteCheck):
    def wastes(self, job: JobCost) -> Iterable[Finding]:
        for program in (program for program in job.programs if program.cost.devices > 1):
            # JAX may pass a captured array as an argument, and one that is sharded stays so.
            whole = [row for row in program.cost.live if row.role == "constant" and row.sharding in ("", "replicated")]
            total = sum(row.bytes for row in whole)
            if job.scale.is_much_memory(total):
                large = [row for row in whole if row.bytes > total / 100][:3]
                rows = [f"{row.type}, {memory_text(row.bytes)}" for row in large]
                saved = memory_text(total * (1 - 1 / program.cost.devices))
                yield program.finding(
                    KIND,
                    f"`{program.name}` has {memory_text(total)} of constants on each device",
                    [place for row in large for place in program.at(row.at)],
                    "\n".join([*rows, f"sharding it saves up to {saved} on each device"]),
                )
