"""What one compiled program costs on a device, in one launch.

`programs.cost` fills this in, and a record keeps it as a blob of JSON. A field `at` is an index into the program's
`stacks`, of which the first is empty. The report has the same rows, with the user's line for their `at`. So add fields
only with a default, and never rename or remove one. `docs/cost.md` describes those of the report.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from deskpod.record.events import Frame

PRIVATE = {"is_private": True}
"""Marks a field that the JSON report leaves out."""

Role = Literal["argument", "result", "saved", "temporary", "constant", "padding", "held"]
"""A saved value waits for the backward pass. A held one is the job's, and no part of the program."""

Activity = Literal["compute", "memory", "communication", "offload"]
"""What bounds a kernel, or what the device waits for. To offload is to copy to or from the machine's memory."""

Site = Literal["argument", "constraint", "operation"]

FIRST_OF_FILTER_JIT, REST_OF_FILTER_JIT = "dynamic_nodonate['first']", "dynamic_nodonate['rest']"
"""Equinox hands `jit` its first argument and all the others as these two."""

_PARAMETER = re.compile(r"dynamic_(?:no)?donate\['\w+'\]|(?:kw)?args(?:\[[^\]]*\])?(?!\w)|\w*")


def parameter_of(leaf: str) -> str:
    """`state` for `state.params['w']`."""
    return match[0] if (match := _PARAMETER.match(leaf)) else ""


def common_holder(paths: Iterable[str]) -> str:
    """`state.opt[0]` for `state.opt[0].mu` and `state.opt[0].nu`. Those that most of them begin like decide."""
    steps = [re.findall(r"\[[^\]]*\]|\.?[^.\[]+", path) for path in paths if path]
    root = max((each[0] for each in steps), key=[each[0] for each in steps].count, default="")
    columns = zip(*(each for each in steps if each[0] == root), strict=False)
    return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


@dataclass(kw_only=True)
class AtLine:
    """The user's line behind a figure. It has no file where the compiler has kept none."""

    at: int = field(default=0, repr=False, metadata=PRIVATE)
    file: str | None = None
    line: int | None = None
    source: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@dataclass
class MemoryUse(AtLine):
    """Equal arrays that are live at the peak."""

    bytes: int  # of them all
    role: Role
    type: str  # of the whole array, unless its sharding is "per device"
    sharding: str = ""
    name: str = ""
    count: int = 1
    caller: str = ""  # the place that calls its line, if several do
    is_tile_padding: bool = field(default=False, repr=False, metadata=PRIVATE)
    kept_by: Literal["", "checkpoint", "policy"] = field(default="", repr=False, metadata=PRIVATE)
    """A saved value may be an input of a `jax.checkpoint`, or one that its policy saves."""

    is_stacked_again: bool = field(default=False, repr=False, metadata=PRIVATE)
    """Whether a loop that a `jax.checkpoint` runs again keeps it for each round, having none in its own body."""

    recomputed: Literal["", "product", "other"] = field(default="", repr=False, metadata=PRIVATE)
    """What made it, if a `jax.checkpoint` has computed it again."""


@dataclass
class TimeUse(AtLine):
    """One line's part of a launch. Of communication, only what is not hidden behind other work counts."""

    seconds: float
    activity: Activity
    way: str = ""  # of a collective
    caller: str = ""


@dataclass
class Port:
    """An argument or a result."""

    name: str
    type: str  # of the whole array
    sharding: str
    bytes: int  # on one device
    shards: int
    at: int  # that first uses an argument, or makes a result
    is_donated: bool = False
    """For a result, whether it takes a donated argument's memory."""

    is_free: bool = False
    """Whether the compiler has chosen its sharding."""

    is_multiplied: bool = False
    """Whether an argument is a factor of a product or a table of a look-up, as a model's weights are."""

    is_only_sliced: bool = False
    """Whether each device reads only a part of its copy."""

    is_computed: bool = True
    """Whether a result is more than a copy of an argument."""

    constrained_at: int = 0
    restacks: str = ""
    """The argument that a result is put together of again, round by round of a loop, with nothing changed."""


@dataclass
class Collective(AtLine):
    """One array's part in a collective."""

    kind: str
    bytes: int
    """The whole array's, which is the result of an all-gather and the input of a reduce-scatter."""
    sent_bytes: int  # in a ring
    runs: int
    devices: int
    axes: list[str]
    link: str
    written: bool  # by the job, and not inserted by the partitioner
    type: str
    name: str = ""
    seconds: float = field(default=0.0, repr=False, metadata=PRIVATE)

    @property
    def way(self) -> str:
        return f"{self.kind} over {', '.join(self.axes) or f'{self.devices} devices'}"


@dataclass
class Gather:
    """An all-gather of the partitioner's whose result is not needed whole."""

    type: str
    axes: list[str]
    size: int
    runs: int
    wasted_share: float
    seconds: float
    use: str  # "slice", "look-up", or the operation that every device then repeats
    at: int
    made_at: int
    also_at: list[int]  # the gather's own line, and that of the first real use
    name: str = ""


@dataclass
class Upcast:
    """A promotion that nobody wrote, and what is wider from there on."""

    narrow: str
    wide: str
    other: str  # the type of the operand that caused it
    at: int
    saved_bytes: int  # at the peak
    saved_seconds: float
    is_by_library: bool = False


@dataclass
class Discard:
    """A product of which the program uses only a small part."""

    type: str
    kept_type: str
    at: int
    kept_at: int
    saved_seconds: float


@dataclass
class Copy:
    """Kernels at one line that only rearrange an argument, in a program that takes no gradient."""

    name: str
    type: str  # of the copy, on one device
    is_state: bool  # whether a result replaces the argument
    is_repeated: bool  # whether the copy has its elements several times
    at: int
    seconds: float


@dataclass
class IdleShardMap:
    """A `shard_map` whose specs leave out some axes, along which all shards then compute the same."""

    axes: list[str]
    repeats: int
    at: int
    saved_seconds: float


@dataclass
class EarlySum:
    """All-reduces whose results are only added to a running total."""

    name: str  # of the largest total, if that is an argument
    axes: list[str]
    size: int  # in bytes, of one round
    rounds: int  # of its loop, or 0 if each launch is one
    at: int  # of the addition
    made_at: int
    saved_seconds: float
    is_in_shard_map: bool = False


@dataclass
class BetterMesh:
    """An order of the mesh's axes that keeps more of the layers' traffic off the slow link."""

    axes: list[str]
    slow_axes: list[str]
    slow_bytes: int
    saved_bytes: int
    saved_seconds: float
    at: int


@dataclass
class Resharding:
    """One array that an edit gives another sharding."""

    site: Site
    type: str
    before: str
    after: str
    at: int
    name: str = ""  # of an argument
    came_as: str = ""  # the operand's sharding, where this is the place at which an axis is lost
    lone_axes: list[str] = field(default_factory=list)  # that an argument's spec names, and that have one device


@dataclass
class Trial:
    """An edit that may save memory or time, and what the program took when it was compiled with it."""

    edit: Literal["split", "shard", "move", "free", "donate", "resize", "fold"]
    """Split a dimension throughout; shard whole arguments; move an argument's axes to another of its dimensions; let
    the compiler choose arguments' shardings; donate; give the mesh other sizes; take zero times an array for zero."""

    axes: list[str] = field(default_factory=list)
    arrays: list[Resharding] = field(default_factory=list)  # the one that decides comes first
    parameters: list[str] = field(default_factory=list)  # to be donated
    mesh: dict[str, int] = field(default_factory=dict)  # the new one
    repeats: int = 1  # the devices that do the same work
    at: int = 0  # where the most is wasted
    bytes: int = 0
    seconds: float = 0.0
    why_untried: str = ""
    added_bytes: int = 0  # to the arguments, by freeing them
    is_of_a_batch: bool = False  # whether what is split is known to be a training step's batch
    is_explicit: bool = False  # whether the mesh's axes are, so that each operation's type has its sharding
    products_are_split: bool = False
    """Whether the axes of a split already share the products' work, as in tensor parallelism."""

    @property
    def names(self) -> list[str]:
        return [array.name for array in self.arrays if array.site == "argument"]


@dataclass
class ProgramCost:
    stacks: list[list[Frame]]  # innermost first
    devices: int
    mesh: dict[str, int]
    live: list[MemoryUse]
    arguments: list[Port]
    results: list[Port]
    course: list[tuple[int, int]]
    """The bytes in use and the `at` that is running, from the program's start to its end. A loop is there once."""

    collectives: list[Collective]
    flops: float
    compute_seconds: float
    memory_seconds: float
    has_unknown_trips: bool
    gathers: list[Gather] = field(default_factory=list)
    upcasts: list[Upcast] = field(default_factory=list)
    better_mesh: BetterMesh | None = None
    time: list[TimeUse] = field(default_factory=list)  # the longest first; a record from before 0.3 has none
    untimed_kernels: list[str] = field(default_factory=list)  # whose arithmetic is not known
    trials: list[Trial] = field(default_factory=list)
    discards: list[Discard] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    idle_shard_maps: list[IdleShardMap] = field(default_factory=list)
    early_sums: list[EarlySum] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(live.bytes for live in self.live)

    @property
    def communication_seconds(self) -> float:
        return sum(collective.seconds for collective in self.collectives)

    @property
    def floor_seconds(self) -> float:
        """For this, all three would have to overlap, and run at their peaks."""
        return max(self.compute_seconds, self.memory_seconds, self.communication_seconds)

    @property
    def seconds(self) -> float:
        """The prediction."""
        return sum(use.seconds for use in self.time) or self.floor_seconds
