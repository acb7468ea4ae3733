"""Keeps what every check needs to know about the hosts, event by event.

`reporting.checker` gives it each event before any check sees that event. Checks get it as `run`, and only read it.
"""

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field

from deskpod.analysis.call_stack import EMPTY, Stack
from deskpod.analysis.file_order import FileOrder, Moment, Use
from deskpod.analysis.step_matching import Barriers, Matcher, Step
from deskpod.analysis.trails import Trails
from deskpod.analysis.user_source import Source
from deskpod.record import events
from deskpod.record.causes import FirstRun
from deskpod.record.costs import ProgramCost
from deskpod.record.events import Event, Frame
from deskpod.record.manifest import Manifest
from deskpod.record.reader import cost_in
from deskpod.support import hostsets

_BACKWARD = b"transpose(jvp("  # in the names that JAX gives a backward pass's operations


@dataclass
class Host:
    """What is known of one host so far."""

    stacks: dict[int, Stack] = field(default_factory=dict)
    programs: dict[int, events.ProgramDefined] = field(default_factory=dict)
    jax: str | None = None
    epoch: int = 0
    """How many steps it has taken that all hosts share. Hosts in the same epoch have come equally far."""

    seen_at: Stack = EMPTY
    """The latest known place of its main thread."""

    sample: events.Sampled | None = None
    """The latest sample of its main thread, if it has not been seen to move on since."""

    longest_pause: tuple[float, Stack | None] = (0.0, None)
    """Its longest silence since its last step, and where it was then."""

    compiling: events.CompileBegan | None = None
    open_compiles: int = 0  # threads may compile at once
    last_compile: events.CompileBegan | None = None
    preparing_seconds: float = 0.0
    """The time that it has spent compiling and importing since its last step, which is no stall."""

    last_step_time: float = 0.0
    joined_at: Stack = EMPTY
    started_at: Stack | None = None
    """Where it used JAX without having joined, if it did."""

    is_joined: bool = False
    last_work: Stack | None = None
    """Where it was last seen before it came to the end of its script or called `shutdown()`, once it has."""

    join_mended: events.JoinMended | None = None
    restart: events.BackendRestarted | None = None
    in_flight: events.Raised | None = None
    """An exception that it was handling as it came to its next step."""

    failure: events.Raised | events.Exited | None = None
    exit: events.Exited | None = None
    has_left: bool = False  # by the job's own `os._exit(0)`
    refusal: events.PodCompiled | None = None
    """The latest program that the pod's compiler did not pass."""

    placeholder_read: events.PlaceholderRead | None = None
    size_read: events.PlaceholderRead | None = None
    dry_end: events.DryRunEnded | None = None
    last_miss: events.FileMissed | None = None
    barriers_passed: int = 0
    has_own_step: bool = False
    """Whether it has taken a step with only some of the hosts in this epoch."""

    has_ever_joined: bool = False
    children: dict[str, events.ChildUsedJax] = field(default_factory=dict)
    """The first of each thing that its child processes have done with JAX."""

    sent: events.Raised | None = None
    """The latest exception that it has sent to its parent, if it is a pool's worker."""

    unwinding: events.Raised | None = None
    """An exception after which it is cleaning up, as far as is known."""

    idle: events.Idled | None = None
    devices_taken: events.DevicesTaken | None = None
    blocked: events.Blocked | None = None
    silent_for: float = 0.0
    """On a real cluster, the seconds for which nothing has come from it, once that is too long."""

    def stack(self, number: int) -> Stack:
        return self.stacks.get(number, EMPTY)

    @property
    def moment(self) -> Moment:
        return self.epoch, self.barriers_passed

    def move_on(self, now: float) -> None:
        """Ends the pause that the latest sample shows."""
        if self.sample and not self.compiling:
            seconds = now - self.sample.time
            if self.sample.importing:
                self.preparing_seconds += seconds
            elif seconds > self.longest_pause[0]:
                self.longest_pause = seconds, self.stack(self.sample.stack)
        self.sample = None


class History:
    """The run so far: its options in `manifest`, each host's state in `hosts`, and their steps in `matcher`."""

    def __init__(self, manifest: Manifest, read_blob: Callable[[str], bytes | None], record: str) -> None:
        self.manifest = manifest
        self.record = record  # its folder, as the user would name it
        self.read_blob = read_blob
        self.hosts = {number: Host() for number in manifest.hosts}
        self.everyone = frozenset(self.hosts)
        self.matcher = Matcher(self.everyone)
        self.barriers = Barriers(self.members)
        self.files = FileOrder()
        self.failed_search = ""  # deskpod's own error, if it met one while it followed the trails
        self.trails: Trails | None = None
        """The launcher sets this while the run's scratch folder lasts."""
        self.first_run: FirstRun = {}
        """And this, for a restart."""
        self.lost: int | None = None
        """The host that a drill has killed, if the others were left to go on."""

        self.step_stacks: set[Stack] = set()
        self.meeting_stacks: dict[Stack, None] = {}
        """Those of the steps at which host 0 waits for others, in its order."""

        self.pod_compiles: dict[object, dict[int, events.PodCompiled]] = {}
        """For each distinct program under `--compile`, what each host was told of it."""

        self.pod_launches: dict[str, dict[int, events.PodLaunched]] = {}
        """For each of those, the launch at which each host held the most."""

        self.first_pod_launches: dict[str, tuple[int, events.PodLaunched]] = {}  # with its host
        self.launched_again: set[str] = set()  # of those programs, in a dry run
        self.functions_compiled: dict[str, None] = {}  # the user's
        self.numbers: list[events.NumbersFound] = []
        self.numbers_judged: events.NumbersJudged | None = None
        self._costs: dict[str, ProgramCost | None] = {}
        self._gradients: dict[str, bool] = {}
        self._members: dict[str, frozenset[int]] = {}
        self._stacks: dict[tuple[Frame, ...], Stack] = {}
        self._source_blobs: dict[str, str] = {}
        self._sources: dict[str, Source] = {}

    def members(self, hosts: str) -> frozenset[int]:
        """The hosts of an event; all of them when it names none."""
        if hosts not in self._members:
            members = hostsets.unpack(hosts)
            self._members[hosts] = members & self.everyone if members and self.everyone - members else self.everyone
        return self._members[hosts]

    @property
    def is_rays(self) -> bool:
        """Whether host 0 ran a Ray driver, whose workers are the hosts."""
        return any("ray-driver" in host.children for host in self.hosts.values())

    def cost(self, blob: str) -> ProgramCost | None:
        if blob not in self._costs:
            self._costs[blob] = cost_in((blob and self.read_blob(blob)) or b"")
        return self._costs[blob]

    def has_gradient(self, program: events.ProgramDefined) -> bool:
        if program.listing not in self._gradients:
            self._gradients[program.listing] = _BACKWARD in (
                (program.listing and self.read_blob(program.listing)) or b""
            )
        return self._gradients[program.listing]

    def sources(self) -> dict[str, Source]:
        return {file: source for file in self._source_blobs if (source := self.source(file))}

    def lines_run(self) -> set[tuple[str, int]]:
        """The lines that are in some stack. Most lines that ran are in none."""
        return {(frame.file, frame.line) for frames in self._stacks for frame in frames}

    def reached_by_all(self) -> Moment:
        """No host will use a file in a moment that is earlier than this in either count."""
        hosts = self.hosts.values()
        return min(host.epoch for host in hosts), min(host.barriers_passed for host in hosts)

    def died_of(self, message: str) -> bool:
        """Whether some host failed with this text in its exception, or in one that led to it."""
        raised = [host.failure for host in self.hosts.values() if isinstance(host.failure, events.Raised)]
        return any(message in text for event in raised for text in (event.message, *event.causes))

    def source(self, file: str) -> Source | None:
        """A file of the user's, as it was during the run."""
        if file not in self._sources and file in self._source_blobs:
            if (content := self.read_blob(self._source_blobs[file])) is None:
                return Source("")  # on a real cluster it may be on its way
            with contextlib.suppress(SyntaxError, ValueError, LookupError):  # an unknown or wrong encoding
                self._sources[file] = Source(importlib.util.decode_source(content))
        return self._sources.get(file)

    def observe(self, number: int, event: Event) -> None:
        host = self.hosts[number]
        match event:
            case events.Launched():
                program = host.programs.get(event.program)
                if not event.background:
                    host.seen_at = host.stack(event.stack)
                if program and program.collectives:
                    self._step(number, event, "launch", host.stack(event.stack), program, event.barrier)
            case events.StackDefined():
                frames = tuple(event.frames)
                host.stacks[event.id] = self._stacks.get(frames) or self._stacks.setdefault(frames, Stack(frames))
            case events.ProgramDefined():
                host.programs[event.id] = event
            case events.Met():
                host.last_work = host.seen_at if event.what in ("finish", "shutdown") else None
                host.seen_at = host.stack(event.stack)
                host.is_joined = event.what in ("join", "backend")
                if event.what == "join":
                    host.joined_at, host.has_ever_joined = host.seen_at, True
                self._step(number, event, event.what, host.seen_at)
            case events.JoinMended():
                host.join_mended = event
                host.started_at = None if event.asked else host.stack(event.stack)
            case events.BackendStarted() if not host.is_joined:
                host.started_at = host.stack(event.stack)
            case events.BackendRestarted():
                host.restart = event
            case events.Sampled(is_exiting=True):
                host.has_left = True
                host.seen_at = host.stack(event.stack)
            case events.Sampled():
                host.move_on(event.time)
                host.sample, host.seen_at = event, host.stack(event.stack)
            case events.CompileBegan():
                host.move_on(event.time)
                host.compiling = host.last_compile = event
                if event.defined_at:
                    self.functions_compiled[event.function] = None
                host.open_compiles += 1
                host.seen_at = host.stack(event.stack)
            case events.CompileEnded():
                host.move_on(event.time)
                host.compiling, host.open_compiles = None, max(0, host.open_compiles - 1)
                host.preparing_seconds += event.seconds
            case events.Raised(fate="in-flight"):
                host.in_flight = event
                host.unwinding = event if event.unwinding else host.unwinding
            case events.Raised(fate="sent"):
                host.sent = event
            case events.ChildUsedJax():
                host.children.setdefault(event.what, event)
            case events.FileUsed():
                use = Use(number, event, host.stack(event.stack), host.moment, host.has_own_step)
                self.files.add(use, self.reached_by_all())
            case events.BarrierEntered():
                self.barriers.enter(number, event, host.stack(event.stack))
            case events.BarrierLeft():
                self.barriers.leave(number, event.name)
                host.barriers_passed += 1
            case events.Raised(fate="uncaught"):
                self.barriers.host_died(number, event)
                is_resent = host.sent and (host.sent.type, host.sent.message) == (event.type, event.message)
                host.failure = host.failure or (host.sent if is_resent else event)
            case events.Exited() if number == self.lost:
                host.exit = event
            case events.Exited():
                host.exit = event
                if event.status:
                    host.failure = host.failure or event
                self._step(number, event, "exit", host.seen_at)
            case events.PodCompiled():
                key = event.program or (event.function, event.defined_at, event.message)
                told = self.pod_compiles.setdefault(key, {})
                if number not in told or event.status == "too-large":  # a launch may find that later
                    told[number] = event
                if event.status in ("too-large", "error", "crash"):
                    host.refusal = event
            case events.NumbersFound():
                self.numbers.append(event)
            case events.NumbersJudged():
                self.numbers_judged = event
            case events.PodLaunched():
                self.first_pod_launches.setdefault(event.program, (number, event))
                if event.launch > 1:
                    self.launched_again.add(event.program)
                earlier = self.pod_launches.setdefault(event.program, {}).get(number)
                if not earlier or event.held_bytes > earlier.held_bytes:
                    self.pod_launches[event.program][number] = event
            case events.PlaceholderRead():
                host.placeholder_read = host.placeholder_read or event
                host.size_read = event if event.may_be_a_size else host.size_read
            case events.DryRunEnded():
                host.dry_end = host.dry_end or event
            case events.Idled():
                host.idle = event if event.is_idle else None
            case events.DevicesTaken():
                host.devices_taken = event
            case events.FileMissed():
                host.last_miss = event
            case events.Drilled(then="survive"):
                self.lost = number
                self.matcher.lose(number)
            case events.Drilled():
                # A delay that was asked for is no stall.
                delays = self.manifest.drills[event.index : event.index + 1]
                host.preparing_seconds += sum(drill.seconds for drill in delays if drill.action == "delay")
            case events.SourceSaved():
                self._source_blobs.setdefault(event.file, event.blob)
            case events.JaxLoaded():
                host.move_on(event.time)
                host.jax = event.version
            case events.Blocked():
                host.blocked, host.seen_at = event, host.stack(event.stack)
            case events.Unblocked():
                host.blocked = None
            case events.Resumed():
                host.blocked = host.compiling = host.sample = None
                host.open_compiles = 0
                self.barriers.leave_all(number)

    def _step(
        self,
        number: int,
        event: Event,
        what: str,
        stack: Stack,
        program: events.ProgramDefined | None = None,
        barrier: str | None = None,
    ) -> None:
        """Hands a step to the matcher, with what the host has done since its last one."""
        host = self.hosts[number]
        if host.failure:
            return  # what a dying host does or omits is no second fault
        group = self.members(program.hosts) if program else self.everyone
        if self.lost in group:
            group = frozenset() if program else group - {self.lost}
        if number not in group:
            return
        step = Step(what, group, event.time, stack, program, barrier)
        self.step_stacks.add(stack)
        if number == 0 and (barrier or (program and program.collectives)):
            self.meeting_stacks[stack] = None
        host.move_on(event.time)
        step.since, step.preparing_seconds = host.last_step_time, host.preparing_seconds
        step.paused_at, step.raising = host.longest_pause[1], host.in_flight
        host.last_step_time, host.preparing_seconds = event.time, 0.0
        host.longest_pause, host.in_flight = (0.0, None), None
        host.epoch += group is self.everyone
        host.has_own_step = group is not self.everyone
        self.matcher.add(number, step)
