"""Finds a restart that passes over its latest checkpoint as by sorting names as text, or that writes over old ones."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from deskpod.findings import Location, Progress


class Choice(NamedTuple):
    taken: str
    later: str
    lost_launches: int
    listing: Location
    is_by_text: bool


def _parted(path: str, other: str) -> tuple[str, str, str] | None:
    """For two that differ in their step alone: the folder that holds both checkpoints, and the steps."""
    pieces, others = re.split(r"(\d+)", path), re.split(r"(\d+)", other)
    if len(pieces) != len(others):
        return None
    changed = [n for n, piece in enumerate(pieces) if piece != others[n]]
    if len({(pieces[n], others[n]) for n in changed}) != 1 or not pieces[changed[0]].isdigit():
        return None
    return "".join(pieces[: changed[0]]).rpartition("/")[0], pieces[changed[0]], others[changed[0]]


def _may_have_a_reason(before: Progress, after: Progress, folder: str, step: str, later_step: str) -> bool:
    """Whether the later checkpoint lacks a file of the earlier one, or the restart has asked for a mark of it."""

    def inside(paths: list[str]) -> set[str]:
        return {path.removeprefix(folder) for path in paths if path.startswith(f"{folder}/")}

    saved = inside(list(before.saved))
    if not {re.sub(rf"(?<!\d){step}(?!\d)", later_step, name, count=1) for name in saved} <= saved:
        return True
    marks = (name for name in inside(after.looked_for) if not any(f"{each}/".startswith(f"{name}/") for each in saved))
    return any(later_step in re.findall(r"\d+", name) for name in marks)


def _choices(before: Progress, after: Progress, function: str) -> Iterator[Choice]:
    launch = {path: counts.get(function, 0) for path, counts in before.saved.items()}
    read = [path for path in after.read if launch.get(path)]
    if not read:
        return
    latest = max(launch[path] for path in read)  # which is an index's, if the restart goes by one
    files = sorted({path for path in read if launch[path] == latest})  # hosts read theirs in any order
    for taken, later in itertools.product(files, [path for path in launch if launch[path] > latest]):
        if not (parted := _parted(taken, later)):
            continue
        folder, step, later_step = parted
        if int(step) > int(later_step) or _may_have_a_reason(before, after, *parted):
            continue
        names = [PurePath(path).relative_to(folder).parts[0] for path in (taken, later)]
        for pattern, line in after.listings.items():
            if PurePath(later).match(pattern) or PurePath(folder, names[1]).match(pattern):
                yield Choice(names[0], names[1], launch[later] - launch[taken], line, step > later_step)


def passed_over(before: Progress, after: Progress, function: str) -> Choice | None:
    return max(_choices(before, after, function), key=lambda choice: choice.lost_launches, default=None)


def saved_again(before: Progress, after: Progress, function: str, resumed_after: int) -> tuple[str, int] | None:
    """A checkpoint from before that launch, which the restart saves after as many launches of its own."""
    read = {re.sub(r"\d+", "#", path) + "/" for path in after.read}
    for path, counts in after.saved.items():
        if not any(each.startswith(re.sub(r"\d+", "#", path) + "/") for each in read):
            continue  # it is of no series that the restart has resumed from
        launch = counts.get(function, 0)
        steps = map(int, re.findall(r"\d+", PurePath(path).name)[-1:])
        is_named_after_it = any(step in (launch - 1, launch) for step in steps)
        if is_named_after_it and 1 < launch <= resumed_after and before.saved.get(path, {}).get(function) == launch:
            return path, launch
    return None
