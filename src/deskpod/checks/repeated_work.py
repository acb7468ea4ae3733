"""`repeated-work`: the devices along an axis all compute the same."""

from collections.abc import Iterable

from deskpod.analysis import Finding, Kind, sharding_lines, tried_fixes
from deskpod.analysis.costs import CostedProgram, JobCost, WasteCheck
from deskpod.checks.lost_sharding import is_lost
from deskpod.findings import time_text

KIND = Kind("repeated-work", "warning")


def _in_shard_maps(job: JobCost, program: CostedProgram) -> Iterable[Finding]:
    if job.worthwhile(program, *tried_fixes.RESHARDINGS):  # that has been tried
        return
    for idle in program.cost.idle_shard_maps:
        if job.scale_of(program).is_much_time(idle.saved_seconds):
            axes, call = ", ".join(f"`{axis}`" for axis in idle.axes), program.at(idle.at, "its specs leave that out")
            yield program.finding(
                KIND,
                f"each of {idle.repeats} devices along {axes} computes all of a shard_map in `{program.name}`",
                call + sharding_lines.behind(program, call, idle.axes)[:2] + program.callers(idle.at)[:2],
                f"by estimate, mending it saves {time_text(idle.saved_seconds)} of a launch's "
                f"{time_text(program.cost.seconds)}",
                explanation="Along an axis that no spec names, every shard gets the same arrays.",
                fix=f"name {axes} in in_specs and out_specs, on a dimension whose parts are worked on apart, such as "
                "the heads or the batch. If axis rules give the specs, see that they have a rule for it",
            )


class RepeatedWorkCheck(WasteCheck):
    def wastes(self, job: JobCost) -> Iterable[Finding]:
        for program, trial in tried_fixes.warned_of(job, "split"):
            if not is_lost(job, program, trial):
                yield tried_fixes.advice(job, program, trial).finding(program, KIND)
        for program in job.programs:
            yield from _in_shard_maps(job, program)

    def unchecked(self) -> Iterable[str]:
        job = JobCost(self.run)
        for program in job.programs:
            is_large = job.scale.is_much_memory(program.cost.bytes) or job.scale.is_much_time(program.cost.seconds)
            untried = [
                trial for trial in program.cost.trials if trial.why_untried and trial.edit not in ("donate", "fold")
            ]
            if is_large and untried and not job.worthwhile(program, *tried_fixes.RESHARDINGS):
                place = "".join(f" at {each.file}:{each.line}" for each in program.at(untried[0].at))
                yield f"whether another sharding{place} would suit `{program.name}` better: {untried[0].why_untried}"
