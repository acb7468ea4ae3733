"""Tells whether a test has gone by this host's own clock, or by a time that the hosts have agreed on."""

import itertools
import math
import re
from collections.abc import Callable

from deskpod.analysis import origins
from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Cause

_SHARES_A_VALUE = re.compile(r"bcast|broadcast|gather|all_?reduce|key_value", re.IGNORECASE)  # as MPI does, unseen
_MOST_VISITS = 50


def of_test(trail: Trail, test: Visit, is_step: Callable[[Visit], bool], hosts: list[int]) -> Cause | None:
    """What comes out of a statement at which the hosts meet may be the same on all."""
    pending = [(test, math.inf)]
    for visit, end in itertools.islice(pending, _MOST_VISITS):
        is_finished = not (visit in test.outwards() and visit is not test)
        if is_finished and (is_step(visit) or any(map(_SHARES_A_VALUE.search, operands.calls_of(visit)))):
            continue
        if origins.origin_in(visit.statement.parts, [origins.CLOCK]):
            links = [link_at(test.statement, hosts, "each host decides this by its own clock")]
            links += [link_at(visit.statement, hosts, "which it reads here")] if visit is not test else []
            return Cause(links, "branch", origin=origins.CLOCK.name)
        for _, _, source in operands.inputs_of(trail, visit, end):
            if source:
                pending.append((source, math.inf if source.caller is visit else visit.number))
    return None
