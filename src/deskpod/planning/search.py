"""Finds the largest value of a range that fits, with few compiles.

It aims at the edge by the memory of what it has compiled, and ends only once it has compiled both sides of it. Memory
need not grow steadily: a compiler that is short of it computes values again, and so the figure stays near the limit.
"""

import math

from deskpod.findings.plans import Candidate
from deskpod.planning.figures import most_that_fits

_MOST_REFUSALS = 8
_AT_THE_LIMIT = 0.9  # of it, from where the compiler may be holding the figure down


def _growing_bytes(row: Candidate) -> int:
    """Those of the peak that grow with a batch. Weights, gathered or not, and their gradients do not."""
    assert row.program
    state = {port.type for port in row.program.results}
    uses = (use for use in row.program.memory if use.role in ("saved", "temporary", "padding"))
    return sum(use.bytes for use in uses if use.sharding != "gathered" and use.type not in state)


class RangeSearch:
    def __init__(self, values: range, devices: int) -> None:
        self._values, self._devices = values, devices
        self.rows: dict[int, Candidate] = {}

    def _with(self, status: str) -> list[int]:
        return sorted(value for value, row in self.rows.items() if row.status == status)

    def _edge(self) -> tuple[int | None, int | None]:
        """The largest value that fits, and the next one that is known not to."""
        low = max(self._with("fits"), default=None)
        return low, min((value for value in self._with("out-of-memory") if value > (low or 0)), default=None)

    def next_value(self) -> int | None:
        low, high = self._edge()
        between = (value for value in self._values if value > (low or 0) and (high is None or value < high))
        unknown = [value for value in between if value not in self.rows]
        refused, taken = self._with("failed"), self._with("fits") + self._with("out-of-memory")
        if self._why_stopped():
            return None
        if taken == [self._values[0]] and not low:  # memory may fall as the value grows, as with microbatches
            largest = max(value for value in self._values if value % (taken[0] or 1) == 0)
            return largest if len(self.rows) == 1 and largest not in self.rows else None
        if not unknown:
            return None
        if not taken:
            multiples = (-(-self._values[0] // each) * each for each in (self._devices, 4 * self._devices))
            likely = (self._values[0], *multiples, *(2**power for power in range(2, 30)))
            return next((value for value in likely if value in unknown), None)
        # A job most often refuses what its mesh does not divide. This is the finest stride that it may still take.
        common = math.gcd(*taken)
        divisors = (each for each in range(1, common + 1) if common % each == 0)
        stride = next((each for each in divisors if all(value % each for value in refused)), common)
        aim = self._aim(low, high) if low else 0
        return min(
            (value for value in unknown if value % stride == 0), key=lambda value: abs(value - aim), default=None
        )

    def _why_stopped(self) -> str:
        if self._with("skipped"):
            return "the plan was interrupted"
        if any(row.is_unchecked for row in self.rows.values()):
            return "not tried, since another value could not be checked"
        return f"not tried, after {_MOST_REFUSALS} refusals" if len(self._with("failed")) >= _MOST_REFUSALS else ""

    def _aim(self, low: int, high: int | None) -> float:
        row = self.rows[low]
        assert row.program and row.bytes
        room = most_that_fits(row.program) - row.bytes
        earlier = [value for value in self._with("fits") if value < low]
        if high and (too_much := self.rows[high].bytes):
            slope = (too_much - row.bytes) / (high - low)
        elif earlier:
            slope = (row.bytes - (self.rows[earlier[-1]].bytes or 0)) / (low - earlier[-1])
        else:
            slope = _growing_bytes(row) / low
        is_held_down = row.bytes > _AT_THE_LIMIT * row.program.limit_bytes and len(self.rows) > 4
        if slope <= 0 or is_held_down:
            return (low + high) / 2 if high else 1.25 * low + 1
        return low + int(room / slope)

    def why_skipped(self, value: int) -> str:
        low, high = self._edge()
        if low and value < low and any(each < low for each in self._with("out-of-memory")):
            return "not tried, since memory falls as this grows. List the values with commas"
        if low and value < low:
            return f"{low} fits too, and is larger"
        if high and value > high:
            return f"{high} does not fit"
        return self._why_stopped() or "not tried, since the job has refused values like it"
