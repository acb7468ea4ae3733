"""Every event that a record can hold.

Records outlive releases: add fields only with a default, and never change a tag's meaning.
Stacks and programs are numbered within a process, and defined before their first use.

The probe and the stand-in write these inside a host, and the checks read them in the launcher or a sidecar.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options):
        """Only type checkers need it, and Python 3.10 lacks it."""
        return lambda kind: kind


Origin = Literal["user", "library", "jax"]
NO_STACK = 0
POLLED = "it is in a while loop that sleeps, as a poll does"  # an excuse, if the file is put there whole
NAMELESS = ("<", "_fun", "reraise_")  # how a lambda's program or a pmap's is called
UNKNOWN_SIGNAL = -255  # as an exit status


class Frame(NamedTuple):
    """One call of a stack. `origin` says whose code it is."""

    file: str
    line: int
    function: str
    origin: Origin
    column: int = 0  # columns are UTF-8 offsets, as Python gives them
    end_line: int = 0  # 0 when only the line is known
    end_column: int = 0


class Operand(NamedTuple):
    """One input of a program, as the user would name it."""

    name: str
    type: str  # "float32[8,4]", or "static"
    layout: str  # its sharding, or a static argument's value


class Buffer(NamedTuple):
    """One of a program's arguments or results, with its size on one device."""

    role: Literal["argument", "result", "free result"]
    """A free result is one that the compiler may shard as it likes, so `bytes` is its whole size."""

    name: str
    type: str
    sharding: str
    bytes: int


class Shard(NamedTuple):
    """One part of some data that a host has put on its devices.

    Hosts that hold the same part must agree on its digest.
    """

    part: str  # "[0:4, :]"; empty for a whole value
    holders: str  # the hosts that have this part
    digest: str  # several, with spaces between, where the copies on this host's own devices differ
    preview: str

    @property
    def has_differing_copies(self) -> bool:
        return " " in self.digest


class Tile(NamedTuple):
    """One shard of a global array, for the page's picture."""

    hosts: str
    bounds: list[tuple[int, int]]  # along each dimension


@dataclass
class ArrayFacts:
    """What a host knows of a global array that a finding is about. Fields that end in `_at` are stacks."""

    name: str
    type: str
    sharding: str
    holdings: list[tuple[str, str]]  # hosts, and the parts that they hold
    held_here: bool
    made_at: int
    placed_at: int = NO_STACK  # where data was put on this array's device, if that is another host's
    captured_at: int = NO_STACK
    hoist_above: int | None = None  # bytes above which this JAX passes a captured array as an argument
    tiles: list[Tile] = field(default_factory=list)  # every shard, unless there are too many
    others: list[str] = field(default_factory=list)  # the further global arrays that the failing expression names


EVENT_TYPES: dict[str, type["Event"]] = {}


@dataclass_transform(field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Event:
    """Something that happened on a host.

    A subclass is a dataclass, and registers itself under its `tag`, which is its name in the record.
    """

    tag: ClassVar[str]
    time: float = field(default=0.0, kw_only=True)

    def __init_subclass__(cls, tag: str) -> None:
        # `Event` has both methods. Generating them for each class would delay every process of a run.
        dataclass(cls, eq=False, repr=False)
        cls.tag = tag
        EVENT_TYPES[tag] = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class JaxLoaded(Event, tag="jax"):
    """The job has imported JAX."""

    version: str
    self_test: str = ""
    """The self-test's result in words, on a JAX that deskpod was not tested with."""


class SourceSaved(Event, tag="source"):
    """A file of the user's has been copied into the record's blobs, as it was when the job ran it."""

    file: str
    blob: str


class StackDefined(Event, tag="stack"):
    """Gives a stack its number. The field `stack` of any later event is such a number."""

    id: int
    frames: list[Frame]  # outermost first


class Intervened(Event, tag="stand-in"):
    """The stand-in has changed something to make the CPU act like the pod."""

    what: str


class NotChecked(Event, tag="not-checked"):
    """The host could not observe something, which the report must say."""

    what: str
    blind: bool = False
    """Whether launches are missing from the record, so that hosts cannot be compared."""

    was_asked_for: bool = False
    """Whether an option or a default promised this check. The run then cannot pass without it."""

    traceback: str = ""
    """The traceback, if the cause was a failure of deskpod's own."""


class Refused(Event, tag="refused"):
    """deskpod cannot work in this process at all."""

    why: str
    traceback: str = ""


class Met(Event, tag="meet"):
    """The host has come to a rendezvous: a point that every host must reach, other than a program."""

    what: Literal["join", "backend", "shutdown", "finish"]
    stack: int


class ChildUsedJax(Event, tag="child"):
    """A process that the host has started has used JAX. Its stacks have numbers of their own."""

    what: Literal["joins", "alone", "own-cluster", "joins-again", "inherits", "too-late", "ray-driver", "ray-worker"]
    """It joins the run and is the host from now on, or it runs alone: without `initialize()`, or with one for another
    cluster. The rest call `initialize()` when the rank is taken. It inherits its parent's connection if it was forked,
    and JAX then raises. It is too late if the parent has used JAX without joining. Ray's driver
    has started a cluster, and its worker joins the run."""

    stack: int


class BackendRestarted(Event, tag="backend-restart"):
    """JAX has started its backend a second time, after the job had cleared it."""

    stack: int
    cleared_at: int


class JoinMended(Event, tag="join-mended"):
    """The stand-in has joined the run for a job that would not have, or not rightly."""

    stack: int
    asked: str = ""
    """The job's arguments that do not fit this run. It is empty if the job never called `initialize()`."""

    rank: int | None = None
    """The `process_id` that it gave, if it knows how many hosts there are."""


class CoordinatorNamed(Event, tag="coordinator"):
    """The address that the job has given `initialize()`, which the stand-in does not use."""

    address: str
    stack: int
    is_everyones: bool = False
    """Whether all machines have that address here, so that the job may have looked it up."""


class ClusterUndetected(Event, tag="undetected"):
    """The job leaves arguments of `initialize()` to JAX, which could not find them under Open MPI 5."""

    stack: int
    lacks: str  # the package "mpi4py", or the "method" that names it


class DevicesTaken(Event, tag="taken"):
    """How many of its node's GPUs this process would drive."""

    count: int
    chosen_by: str
    """The scheduler's variable from which JAX has chosen. It is empty if the job has chosen, or no one."""

    stack: int


class FlagsRefused(Event, tag="flags-refused"):
    """XLA has aborted on the job's `XLA_FLAGS`, in a process that only tried them."""

    flags: list[str]  # those that its message names
    message: str
    stack: int  # that set the first of them; none if the process was started with it


class Idled(Event, tag="idle"):
    """A Ray worker has had nothing to do for a while, and no other process is about to give it work. Or it has now."""

    is_idle: bool


class CompileBegan(Event, tag="compile"):
    """The host is about to compile a program. It is written first, so that a compiler's crash has a culprit."""

    function: str
    defined_at: str  # "file:line"; empty for JAX's own operations
    stack: int
    operands: list[Operand]
    digest: str = ""
    """The hash of the program's content. Only a program that spans hosts has this, a `listing` and `devices`."""

    listing: str = ""
    devices: str = ""
    program: str = ""
    """The program's name in the record's `programs/`, where it stays if the compiler fails."""

    tuned_with: str = ""
    """The hosts with which a GPU's compiler would share this program's autotuning, if the main thread would wait."""


class CompileEnded(Event, tag="compiled"):
    """The host's latest compile has returned or raised."""

    seconds: float
    peak_bytes: int | None = None  # on one device


class CompileSaved(Event, tag="compile-saved"):
    """The host's compile under way is answered from the cache. `seconds` is what it took in an earlier run."""

    seconds: float


class PodCompileAsked(Event, tag="pod-compile"):
    """The host waits for the launcher to put a program through the pod's compiler."""

    program: str
    python: str
    mesh: dict[str, int] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)  # their names
    results: list[str] = field(default_factory=list)
    constants: int = 0
    """How many of the arguments are captured arrays, which have no name."""

    compiler: str = ""
    """A digest that changes when the compiler is installed anew."""


class PodCompiled(Event, tag="pod-compiled"):
    """What the pod's compiler made of one program, under `--compile`."""

    function: str
    defined_at: str
    stack: int
    status: Literal["ok", "too-large", "error", "crash", "unchecked"]
    """A program is too large if it compiled, but needs more memory than a device has."""

    program: str = ""
    """The program's name in the record. It is empty if the program could not be lowered."""

    message: str = ""
    seconds: float = 0.0
    peak_bytes: int | None = None
    """The compiler's figure for one device, like the sizes in `largest`."""

    collectives: dict[str, int] = field(default_factory=dict)
    largest: list[Buffer] = field(default_factory=list)
    blamed: list[int] = field(default_factory=list)
    """The stacks of the operation at fault, or else of the program's kernels."""

    limit_bytes: int | None = None
    """What the runtime would grant the job of a device's memory."""

    cost: str = ""
    """The blob of its `ProgramCost`. Without one, `why_no_cost` says why."""

    why_no_cost: str = ""
    data_bytes: int = 0
    """The size of its arguments and results. With the next two, that tells a job's step from a helper."""

    operations: int = 0
    has_gradient: bool = False
    temporary_bytes: int | None = None
    """The compiler's one buffer for intermediate values, which is part of the peak."""

    margin_bytes: int = 0
    """How far the real peak may be from this one."""

    host_bytes: int = 0
    """What it offloads from one device to the machine's memory."""

    opaque_calls: list[str] = field(default_factory=list)
    """The kernels of which the compiler saw only the results."""

    is_bounded: bool = False
    """Whether a dry run has left it uncompiled, since it surely fits. Its peak is then its arguments and results."""

    has_partitioners: bool = False
    """Whether the compiler calls the job's Python for it, so that it cannot be compiled without the job."""

    folded: list[tuple[str, int, int]] = field(default_factory=list)
    """The type, bytes and stack of each captured array that a dry run has only zeros for, which the compiler drops.

    `peak_bytes` has them, and its `cost` does not.
    """


class Held(NamedTuple):
    """Arrays of one type that the job holds, made at one place."""

    bytes: int  # of them all, on one device
    number: int
    type: str
    sharding: str
    made_at: int
    holder: str = ""  # the variable, or the part of one, that has them all


class PodLaunched(Event, tag="pod-launch"):
    """The host launches a program of the pod's compiler: first, while it holds more than before, and once after."""

    program: str
    stack: int
    held_bytes: int
    """What its other arrays take of the device, which are no arguments of this launch."""

    held: list[Held]  # the largest
    made_at: list[int] = field(default_factory=list)
    """For each input, the stack that made it."""

    launch: int = 0  # which of this program's, from 1


class HeldRead(Event, tag="held-read"):
    """In a dry run, the job has used one of the arrays that it held at a `PodLaunched`."""

    made_at: int
    type: str
    is_by_own_function: bool  # or by an operation that joins several; and not by a fetch


class HostWork(NamedTuple):
    """What the main thread has done at one stack."""

    what: Literal["launch", "eager", "fetch", "put", "python"]
    """It launches the job's own functions, and runs JAX's eagerly."""

    stack: int
    times: int
    amount: float
    """In all: the arrays that go in and out of a launch, the bytes of a copy, or Python's seconds of CPU."""

    program: str = ""  # if the pod's compiler has seen it


class LoopSeen(Event, tag="loop"):
    """What host 0 of a dry run has done in a loop in which nothing compiles. It replaces any of the same `number`."""

    number: int
    work: list[HostWork]


class ArgumentFollowed(Event, tag="argument"):
    """What has become of a large argument that a launch did not donate."""

    program: str
    argument: str  # the parameter's name
    fate: Literal["dropped", "used", "replaced"]
    """It is used if the job reads or keeps it afterwards, and replaced if a result has taken its place."""

    stack: int
    launched_at: int


class NumbersFound(Event, tag="numbers"):
    """What a replay, or a look at the state of all hosts, has shown under `--numbers`. The first host writes it."""

    kind: str  # of the finding
    function: str
    defined_at: str
    stack: int
    step: int  # which launch at this line, from 1
    leaf: str
    places: list[tuple[int, str]]  # the stacks of operations, each with a note
    facts: dict[str, str]


class NumbersJudged(Event, tag="numbers-judged"):
    """All that `--numbers` has found is recorded."""

    replays: int


class StateSeen(Event, tag="state"):
    """This host's share of the checksums of a launch's inputs or results, in a drill that restarts the job."""

    function: str
    stack: int
    side: Literal["inputs", "outputs"]
    sums: list[int | None]  # None for one that is not used
    names: list[str]  # of the inputs, at a line's first launch
    counters: list[int] = field(default_factory=list)  # likewise: scalars that no array depends on
    totals: list[int] = field(default_factory=list)  # likewise: zeros that are only added to


class PlaceholderRead(Event, tag="placeholder-read"):
    """In a dry run, the job has read its first value that is not real."""

    stack: int
    may_be_a_size: bool = False
    """Whether it is the first that was not read as a float or as text."""

    is_a_save: bool = False
    """Whether it stands for a checkpoint that was skipped, and whose arrays were so never read."""


class DryRunEnded(Event, tag="dry-end"):
    """This host of a dry run has stopped by itself, through no fault of the job's."""

    why: str
    stack: int
    is_too_early: bool = False
    """Whether it had not come to its training step, or to the function that `--until` names."""

    is_for_a_zero: bool = False
    """Whether a placeholder that the job has read may have given a program the wrong shapes."""


class ProgramDefined(Event, tag="program"):
    """Gives a number to a program that spans hosts, before its first launch. Hosts compare it by `digest`."""

    id: int
    function: str
    defined_at: str
    hosts: str
    collectives: list[str]  # only those that cross hosts
    digest: str  # empty when the program's text was never seen
    operands: list[Operand]
    listing: str = ""
    devices: str = ""


class Launched(Event, tag="launch"):
    """The host is about to dispatch a program that spans hosts."""

    program: int
    stack: int
    background: bool = False
    """Whether a thread other than the main one launches it."""

    barrier: str | None = None
    """The name given to `sync_global_devices`, if this is its program."""


class LaunchUnordered(Event, tag="unordered"):
    """A thread is about to launch a collective, and has not waited for the thread that launched the one before."""

    stack: int
    earlier: int  # that launch's stack
    submitted: int = NO_STACK
    """Where the thread was given its task, if it is a pool's."""


class BarrierEntered(Event, tag="barrier"):
    """The host begins to wait at a barrier of the coordination service."""

    name: str
    hosts: str  # empty for all
    timeout: float  # in seconds
    stack: int
    background: bool
    alone: bool  # no other thread of this host could come to a barrier


class BarrierLeft(Event, tag="barrier-left"):
    """That wait has ended, in success or not."""

    name: str


class DataEntered(Event, tag="data"):
    """A host's own data has entered a global array, or a program that spans hosts."""

    route: Literal["argument", "constant", "device_put", "constructor", "pmap", "result"]
    name: str
    type: str
    stack: int
    shards: list[Shard]
    function: str = ""
    slot: str = ""
    """For an input of a program, that program's digest and the input's position."""

    launch: int | None = None
    """Which launch of that program it is, if the program has a collective. Hosts are then in step."""

    varied: bool = False
    """Whether the rows differ from one another, as a batch's do and a mask's do not."""

    background: bool = False
    captured_at: int = NO_STACK
    eager: bool = False
    """Whether the program is one of JAX's own operations, and not a function of the user's."""


class ArrayPrinted(Event, tag="print"):
    """The user's code has printed a global array, which shows only its shape."""

    array: ArrayFacts
    stack: int


class FileWritten(Event, tag="write"):
    """The host has overwritten a file, or renamed one onto this path."""

    path: str
    stack: int
    content: str = ""
    """A digest of what decides the content, where that is known. Equal writes lose nothing."""


class FileUsed(Event, tag="file"):
    """The host is about to use a path, which another host may be using too."""

    path: str
    how: Literal["write", "publish", "make", "remove", "read", "look", "list", "glob"]
    """To publish is to rename onto the path, to make is `mkdir`, and to look is to ask whether it exists."""

    stack: int
    is_careful: bool = False
    """Whether the code expects the other hosts' doings: it polls, catches the error, or holds a lock."""

    heard_at: float = 0.0
    """The latest time of which it has news from another host, by a key or a file, other than at a step or a barrier."""

    is_folder_known: bool = False
    """Whether it has seen that the path's folder exists."""

    background: bool = False
    source: str = ""  # of a rename
    is_there: bool = False
    """Whether the path exists already, so that making it changes nothing."""

    excuse: str = ""
    """Why the code might be ready for the other hosts' doings, though nothing shows it."""

    connected_at: float = 0.0
    """When the host last made a network connection, over which it might have had news."""


class BackendAsked(Event, tag="backend-asked"):
    """The user's code has asked which platform it runs on, and was told "cpu"."""

    stack: int


class FileMissed(Event, tag="miss"):
    """The host looked in its own directory for a file that only other hosts have."""

    path: str  # within that directory
    holders: str
    stack: int


class SaveBegun(Event, tag="orbax-save"):
    """The host takes its part in an Orbax save of all hosts."""

    path: str
    is_primary: bool  # whether this host makes the folder, and commits it
    stack: int


class SaveLeft(Event, tag="save-left"):
    """The script has ended with a save that is not committed, and of whose failure the job has not heard."""

    path: str  # empty for a thread of the user's, whose folder is not known
    stack: int  # that began it
    error: str = ""  # if it had failed by then
    thread: int = NO_STACK
    """Where a daemon thread was, which Python then stopped."""


class SaveDeclined(Event, tag="save-declined"):
    """A checkpoint manager has declined the job's latest two steps, which are whole intervals apart."""

    steps: list[int]
    interval: int
    stack: int


class SaveEnded(Event, tag="save-ended"):
    """A save that was left has ended after all, in success unless there is an `error`."""

    path: str
    error: str


class Unreached(Event, tag="unreached"):
    """Functions of the user's that use JAX or save, and that this host has never run."""

    functions: list[tuple[str, int, str]]  # file, line and name


class Drilled(Event, tag="drill"):
    """The host has come to the launch that a drill names."""

    index: int  # among the manifest's drills
    stack: int
    then: Literal["", "survive", "overtime"] = ""
    """After a kill, the other hosts of a recoverable job go on. In overtime all do, and write nothing."""

    pid: int = 0
    lost_handler: int = NO_STACK
    """Where the job's own handler for SIGTERM is defined, if JAX has put its own in that one's place."""


class KernelRaced(Event, tag="kernel-race"):
    """Pallas's interpreter has found two accesses to one buffer that nothing orders, one of them a write."""

    access: Literal["read", "write"]
    stack: int
    others: list[int]
    """The other lines that use the buffer."""


class Sampled(Event, tag="sample"):
    """Where the main thread is, on a host that has been silent for a while or is about to call `os._exit`."""

    stack: int
    importing: str = ""
    waits_for: Literal["", "result", "thread", "peer"] = ""
    is_starved: bool | None = None
    """Whether only a thread that has died could have ended this wait. Older records do not say."""

    is_unwinding: bool = False
    """Whether it is cleaning up after an exception."""

    is_exiting: bool = False


Fate = Literal["uncaught", "in-flight", "sent", "thread", "exit-handler", "finaliser", "future", "process", "logging"]
"""What became of an exception. A pool's worker has sent it to its parent; from "thread" on, Python has dropped it."""


class Raised(Event, tag="raise"):
    """An exception has ended the host, is being handled while the host waits, or has been dropped."""

    type: str
    message: str
    stack: int
    fate: Fate
    causes: list[str] = field(default_factory=list)
    misuse: Literal["", "fetch", "closure", "put", "compile", "local", "copy", "device"] = ""
    """What the probe saw refused, if the exception came of that.

    "local" is an array that does not span hosts. "copy" is one that all hold, which was put on one host's devices.
    "device" is another host's device that the job has asked about, with its name and owner in `array`.
    """

    array: ArrayFacts | None = None
    loses_work: bool = False
    """Whether a dropped exception has kept the job from computing or saving something."""

    unwinding: Literal["", "perhaps-fatal", "fatal"] = ""
    """For one in flight, whether the host is only cleaning up after it, and whether anything could still catch it."""

    is_unrelated_to_values: bool = False
    """Whether it is known not to come of a dry run's placeholders."""

    is_jobs_own: bool = False
    """Whether the user's own `raise` statements made it and its causes, so that its words prove nothing."""

    lacks: str = ""
    """The module or the file that was not found, if that is the error."""


class HandlersDone(Event, tag="done"):
    """The job's code and exit handlers are over in this process, and only the interpreter's shutdown is left."""

    pid: int
    status: int


class Exited(Event, tag="exit"):
    """Written by the launcher or a sidecar, for a host that it did not stop itself."""

    status: int  # negative for a signal
    last_output: list[str]
    for_memory: bool = False
    """Whether this machine has killed a process for lack of memory during the run."""


# The rest are written only under `watch`.


class Introduced(Event, tag="host"):
    """Says which host this is, as it joins."""

    rank: int
    """The `process_id` that it joins with."""

    hosts: int
    machine: str
    command: list[str]
    roots: list[str]
    """Its working directory, its script's folder and its Python's folder, all of which may differ by host."""

    is_recoverable: bool = False
    """Whether the job may go on when a host is lost."""


class Connected(Event, tag="connected"):
    """All hosts are let into the job at one instant, which sets their clocks."""

    just_now: bool = True


class BackendStarted(Event, tag="devices"):
    """The host's devices are up."""

    index: int
    """Its `jax.process_index()`, which on a TPU need not be its rank."""

    hosts: int
    devices: int
    device_kind: str
    stack: int = NO_STACK


class Described(Event, tag="setup"):
    """Facts about the host's set-up, which should be the same on every host."""

    topic: Literal["software", "flags"]
    facts: dict[str, str]


class Paced(Event, tag="pace"):
    """How the main thread spent the time since the last such event."""

    launches: int
    seconds: float
    own_seconds: float  # not waiting for devices or for other hosts
    stack: int  # where it was seen most often then


class Blocked(Event, tag="blocked"):
    """The main thread has been in one wait for a while."""

    stack: int


class Unblocked(Event, tag="unblocked"):
    """That wait has ended."""


class Mark(Event, tag="mark"):
    """Ends a stretch of launches. Where all hosts' digests agree, no check needs to read the stretch."""

    stretch: int
    digest: str
    launches: list[tuple[int, int, int]]  # program, stack, and how often


class Resumed(Event, tag="resumed"):
    """Begins each later file. What a file's events refer to is defined again in it."""

    stretch: int


class Announced(Event, tag="finding"):
    """A finding that was printed while the job ran. It outlasts the events behind it."""

    finding: dict[str, Any]


class Alive(Event, tag="alive"):
    """So that the record shows how long a hang lasted."""


class Closed(Event, tag="closed"):
    """The record's last event: the job ended, `--abort-after` ended it, or watching was turned off."""

    how: Literal["ended", "aborted", "off"]
    why: str = ""
