"""What `deskpod plan` has found. These are the fields of its JSON, so add to them and never rename or remove one."""

from dataclasses import dataclass, field
from typing import Literal

from deskpod.findings import CompiledProgram, Finding
from deskpod.record.costs import PRIVATE

Status = Literal["fits", "out-of-memory", "failed", "skipped"]

LONGEST_RANGE = 4096
CLOSE = 0.1
"""Two speeds within this share of each other are closer than the prediction can tell."""


@dataclass
class Candidate:
    """One pod with one value for each name. Its figures are the compiler's, and None where it was not compiled."""

    pod: str
    values: dict[str, str]
    status: Status
    why: str = ""  # it does not fit, has failed or was skipped; or how it may not fit
    bytes: int | None = None  # on a device, at the job's highest peak
    limit_bytes: int | None = None
    seconds: float | None = None  # of a step
    range_seconds: tuple[float, float] | None = None
    items: float | None = None  # in a step
    items_per_second: float | None = None
    share_of_peak: float | None = None
    chip_hours: float | None = None  # of all the steps, like the next
    dollars: float | None = None
    dollars_per_million_items: float | None = None
    command: str = ""
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    is_unchecked: bool = field(default=False, metadata=PRIVATE)  # deskpod, and not the job, has failed
    batch: str = field(default="", metadata=PRIVATE)  # the argument whose elements are the items
    program: CompiledProgram | None = field(
        default=None, repr=False, metadata=PRIVATE
    )  # the step, or what is too large
    updates: list[CompiledProgram] = field(default_factory=list, repr=False, metadata=PRIVATE)  # timed with the step
    sources: dict[str, list[str]] = field(default_factory=dict, repr=False, metadata=PRIVATE)

    @property
    def setting(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def name(self) -> str:
        return f"{self.pod} {self.setting}".rstrip()

    @property
    def speed(self) -> float:
        """Items a second, or steps where the items are not known."""
        return self.items_per_second or (1 / self.seconds if self.seconds else 0)


@dataclass
class Plan:
    candidates: list[Candidate]  # those that fit come first, the fastest first
    best: int | None  # an index
    notes: list[str] = field(default_factory=list)
    is_interrupted: bool = False

    @property
    def exit_status(self) -> int:
        if self.is_interrupted:
            return 130
        if self.best is not None:
            return 0
        return 2 if any(each.is_unchecked for each in self.candidates) else 1

    @property
    def ok(self) -> bool:
        return self.exit_status == 0
