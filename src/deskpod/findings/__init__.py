"""Findings and reports, as plain data.

The checks, `explain` and `doctor` make these, and `views` shows them. Their fields are those of the JSON report and of
the public API, so add to them and never rename or remove one.
"""

from dataclasses import dataclass, field
from typing import Literal

from deskpod.findings.costs import Change, Estimate, Point, TimeChange
from deskpod.findings.costs import memory_text as memory_text
from deskpod.findings.costs import time_text as time_text
from deskpod.findings.page_data import Overview, Picture
from deskpod.record.causes import FirstRun
from deskpod.record.costs import PRIVATE, Collective, MemoryUse, Port, TimeUse

Severity = Literal["error", "warning"]

MOST_LOCATIONS = 6
PARTING_NOTE = "hosts part here"  # begins the note of the branch that went two ways


@dataclass
class Location:
    """A line of the user's code, and the hosts that it concerns."""

    file: str
    line: int
    hosts: list[int]
    note: str = ""
    function: str = ""
    source: str = ""
    columns: tuple[int, int] | None = None  # characters of `source`, from 0, the end excluded


@dataclass
class HostStack:
    """A whole stack, and the hosts that share it."""

    hosts: list[int]
    frames: list[str]  # outermost first


@dataclass
class Finding:
    """One fault: what is wrong, on which hosts, at which lines, and how to mend it."""

    kind: str
    severity: Severity
    hosts: list[int]
    summary: str
    locations: list[Location]
    evidence: str = ""
    explanation: str = ""
    fix: str = ""
    followed: list[str] = field(default_factory=list)
    stacks: list[HostStack] = field(default_factory=list)
    program: str | None = None  # the file of a program that a compiler failed on
    picture: Picture | None = field(default=None, repr=False, compare=False, metadata=PRIVATE)

    def __post_init__(self) -> None:
        self.hosts = sorted(set(self.hosts))
        self.locations = self.locations[:MOST_LOCATIONS]


@dataclass
class RunFacts:
    """What was run and how it ended: the JSON report's `run`."""

    hosts: int
    devices_per_host: int
    pod: str  # in words
    seconds: float
    ending: str  # finished, fault, timeout, interrupted, stopped, drilled, aborted or unknown
    jax: str | None
    record: str
    dry_hosts: list[int] = field(default_factory=list)
    self_test: str = ""  # its result, where deskpod was not tested with this JAX
    seed: int | None = None  # of the differences between the hosts


@dataclass
class CompiledProgram:
    """What the pod's compiler made of one program."""

    function: str
    file: str | None
    line: int | None
    status: str  # ok, out-of-memory, compiler-failure or not-checked
    peak_bytes: int | None
    limit_bytes: int
    compile_seconds: float
    collectives: dict[str, int]
    held_bytes: int = 0  # by the job's other arrays, at a launch
    memory: list[MemoryUse] = field(default_factory=list)
    course: list[Point] = field(default_factory=list)
    traffic: list[Collective] = field(default_factory=list)
    estimate: Estimate | None = None
    temporary_bytes: int | None = None  # the compiler's one buffer for intermediate values
    host_bytes: int = 0  # offloaded from a device to its machine
    opaque_calls: list[str] = field(default_factory=list)
    time: list[TimeUse] = field(default_factory=list)
    has_gradient: bool = field(default=False, metadata=PRIVATE)
    is_repeated: bool = field(default=False, metadata=PRIVATE)  # as far as a dry run has seen
    has_unknown_trips: bool = field(default=False, metadata=PRIVATE)
    is_bounded: bool = field(default=False, metadata=PRIVATE)  # it only makes arrays, and was not compiled
    margin_bytes: int = field(default=0, metadata=PRIVATE)  # by which its figure may be off
    arguments: list[Port] = field(default_factory=list, repr=False, metadata=PRIVATE)
    results: list[Port] = field(default_factory=list, repr=False, metadata=PRIVATE)


@dataclass
class Progress:
    """How far a drilled run came and what it saved, by which its restart is told where it resumed."""

    began: float
    launches: dict[str, int] = field(default_factory=dict)  # of each function, on host 0
    operands: dict[str, int] = field(default_factory=dict)  # how many each function takes
    named: str = ""  # the function at which the run was to be killed or preempted
    killed_at: int = 0  # which of its launches, for a kill
    saved: dict[str, dict[str, int]] = field(default_factory=dict)
    """Those counts as each path was written."""

    read: list[str] = field(default_factory=list)
    looked_for: list[str] = field(default_factory=list)
    guards: dict[str, "Guard"] = field(default_factory=dict)
    """For the first paths that were missing when an `if` asked for them."""

    listings: dict[str, Location] = field(default_factory=dict)
    """For the pattern of each listing, its line."""

    states: dict[str, "States"] | None = None
    """With `--numbers`, what each function was given and gave back."""

    written: dict[str, Location] = field(default_factory=dict)
    """For each path, the line and the hosts that have written it."""

    readers: dict[str, list[int]] = field(default_factory=dict)
    """For the first paths that were read, the hosts that did."""

    swallowed: list[Location] = field(default_factory=list)
    """For a restart, a line of its own that has raised, and the handler."""

    skipping: list[Location] = field(default_factory=list)
    """For a restart, the loop in which it skips its data, and the line that gives the count."""

    last_used: dict[int, str] = field(default_factory=dict)
    """The path that each host has read or looked for last."""

    readings: FirstRun = field(default_factory=dict)
    unrestored: list[Location] = field(default_factory=list)
    """The methods that restore an object and leave some of its state out."""

    restoring: list["Restoring"] = field(default_factory=list)
    saving: list[Location] = field(default_factory=list)

    is_unseeded: bool = False
    """Whether the job's source draws from an unseeded generator, so that no two runs of it are alike."""


@dataclass
class Guard:
    """A look for a path, and the lines whose running it decides."""

    look: Location
    file: str
    lines: tuple[int, int]


@dataclass
class Restoring:
    """A statement that reads a checkpoint, or uses what was read."""

    location: Location
    words: list[str]
    """The names and keys that it mentions."""
    is_kept: bool
    """False for a bare call, or a variable that nothing reads."""


@dataclass
class States:
    """The checksums of one function's launches: for each launch, each host's share of every leaf's."""

    names: list[str]
    locations: list[Location]
    hosts: int
    counters: list[int]
    starts: dict[str, list[Location]] = field(default_factory=dict)
    """For each parameter, the lines that start the generators and iterators behind it."""

    loop: list[Location] = field(default_factory=list)
    inputs: list[dict[int, list[int | None]]] = field(default_factory=list)
    outputs: list[dict[int, list[int | None]]] = field(default_factory=list)
    totals: list[int] = field(default_factory=list)
    has_gradient: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    """For each parameter, the caller's variable that it is given, if it is given a plain one."""

    afresh: dict[str, list[Location]] = field(default_factory=dict)
    """For each parameter, the lines at which a restart was seen to give a variable behind it its very first value."""


@dataclass
class Report:
    """All that a run has found, and all that it has not checked. `docs/run.md` describes each field."""

    run: RunFacts
    findings: list[Finding]
    not_checked: list[str]
    stand_in: list[str]
    silenced: list[Finding]
    problems: list[str]  # why deskpod itself cannot vouch for this run
    strict: bool = False
    programs: list[CompiledProgram] = field(default_factory=list)
    drills: list[str] = field(default_factory=list)  # what each one did
    overview: Overview = field(default_factory=Overview, repr=False, compare=False, metadata=PRIVATE)
    tracebacks: list[str] = field(default_factory=list)  # of deskpod's own failures, for a bug report
    progress: Progress | None = field(default=None, repr=False, compare=False, metadata=PRIVATE)
    changes: list[Change] | None = None  # with `--against`, like the next
    time_changes: list[TimeChange] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # the functions that were launched across hosts, and how often

    @property
    def exit_status(self) -> int:
        failures = [f for f in self.findings if f.severity == "error" or self.strict]
        if self.run.ending == "interrupted":
            return 130
        if failures and failures[0].kind != "stand-in-limit":
            return 1
        return 2 if failures or self.problems else 0

    @property
    def ok(self) -> bool:
        return self.exit_status == 0


@dataclass
class Diagnosis:
    """What `explain` has found in logs, or `doctor` in an installation."""

    subject: str  # what was looked at, in words
    findings: list[Finding]
    not_checked: list[str]
    checked: list[str] = field(default_factory=list)  # what was seen to work
    earlier_runs: list[str] = field(default_factory=list)  # how each ended, where a log holds several

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)
