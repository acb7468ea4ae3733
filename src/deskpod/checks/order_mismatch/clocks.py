"""A test on each host's own clock decides whether the hosts meet. A short run seldom comes to where they disagree."""

from collections.abc import Iterable

from deskpod.analysis import Check, Finding, causes, origins, places
from deskpod.checks.order_mismatch.steps import KIND


class ClockCheck(Check):
    needs_launches = False

    def warnings(self) -> Iterable[Finding]:
        run, hosts = self.run, sorted(self.run.hosts)
        if len(hosts) < 2 or run.manifest.ending == "fault":
            return
        tried: set[tuple[str, int]] = set()
        for stack in run.meeting_stacks:
            for frame in stack.user_frames:
                source = run.source(frame.file)
                guard = source.guard_of(frame) if source else None
                if not guard or guard.origin != origins.CLOCK.name or (frame.file, guard.line) in tried:
                    continue
                tried.add((frame.file, guard.line))
                if cause := causes.of_clock_test(run, frame.file, guard.line):
                    yield KIND.finding(
                        run,
                        dict.fromkeys(hosts, stack),
                        "each host goes by its own clock to decide whether it comes to a collective",
                        causes.locations(run, cause) + places.at(run, stack, hosts, "the hosts must meet here"),
                        explanation="They have agreed in this run. When the limit falls between two hosts' readings, "
                        "one goes on alone, and the pod hangs.",
                        fix="decide on host 0, and give the others the outcome of the test with "
                        "multihost_utils.broadcast_one_to_all; or go by the number of the step",
                        severity="warning",
                    )
