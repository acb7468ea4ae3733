"""Finds paths that two hosts use with nothing to order them, whichever of the two came first in this run.

Two uses are ordered if a step or a barrier lies between them, or if the later host had heard from another since the
earlier use. `History` feeds this, and `file-race` puts its races into words, in the launcher.
"""

import fnmatch
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from deskpod.analysis.call_stack import Stack
from deskpod.record.events import POLLED, FileUsed

Moment = tuple[int, int]  # the shared steps and the barriers that a host has passed

_CHANGES = ("write", "publish", "make", "remove")
_MOST_RACES = 256
_MOST_USES = 64  # of one path, in one moment


@dataclass(eq=False)
class Use:
    """One host's use of one path."""

    host: int
    event: FileUsed
    stack: Stack
    moment: Moment
    after_own_step: bool
    """Whether the host has taken a step with only some of the others in this moment, which may order it."""

    look: "Use | None" = None
    """Its latest look at this path in this moment."""

    has_written: bool = False
    """Whether it has written this path itself in this moment."""

    filled: "Use | None" = None
    """For a folder that it makes, its first write into that in this moment."""


@dataclass(eq=False)
class Race:
    """`use` needs `change` to be over, or not yet begun, and nothing makes sure of that."""

    change: Use
    use: Use

    @property
    def excuse(self) -> str:
        """Why the two might be in order after all, though nothing shows it."""
        first, second = sorted((self.change.event, self.use.event), key=lambda event: event.time)
        if second.connected_at >= first.time:
            return "a network connection was made between the two"
        is_half_written = self.use.event.excuse == POLLED and self.change.event.how != "publish"
        return "" if is_half_written else self.use.event.excuse


@dataclass
class _Uses:
    """All hosts' uses in one moment."""

    at: defaultdict[str, list[Use]] = field(default_factory=lambda: defaultdict(list))
    below: defaultdict[str, list[Use]] = field(default_factory=lambda: defaultdict(list))
    globs: list[Use] = field(default_factory=list)

    def own(self, host: int, path: str, *how: str) -> Use | None:
        return next((u for u in reversed(self.at.get(path, ())) if u.host == host and u.event.how in how), None)

    def has_made_inside(self, use: Use, folder: str) -> bool:
        """Whether the host has made another folder in this one before, and so has this one too."""
        earlier = (each for each in self.below.get(folder, ()) if each.event.time <= use.event.time and each is not use)
        return any(each.host == use.host and each.event.how == "make" for each in earlier)


def _folders_of(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) != path:
        yield (path := folder)


def _are_ordered(one: Use, other: Use) -> bool:
    first, second = sorted((one, other), key=lambda use: use.event.time)
    return second.event.heard_at >= first.event.time or second.after_own_step


def _collide(uses: _Uses, change: Use, use: Use) -> bool:
    """Whether the outcome of `use` depends on whether `change` came before it."""
    path, how, used = change.event.path, change.event.how, use.event
    if how not in _CHANGES or change.host == use.host or used.is_careful:
        return False
    if how == "make" and change.event.is_there and (used.path != path or used.how not in ("make", "look")):
        return False
    if how == "make" and used.how == "glob":  # which takes a missing folder for an empty one
        return False
    if used.how in ("glob", "list") and not f"{used.path}/".startswith(f"{path}/"):
        return how in ("write", "publish") and _lists(uses, change, use)
    if used.path != path:  # it lies in the folder that is changed
        knows = used.is_folder_known or uses.own(use.host, path, "make", "look") or (used.how == "read" and use.look)
        is_made = how in ("make", "publish") and not knows and not uses.has_made_inside(use, path)
        return used.how != "look" and (how == "remove" or is_made)
    if used.how in ("glob", "list"):
        return how == "remove" or not (use.look or uses.own(use.host, path, "make"))
    if used.how == "read":
        return how in ("write", "remove") or (how == "publish" and not use.look and not use.has_written)
    if used.how == "look":  # both ask, and then do what only one of them can
        is_same_line = change.look is not None and change.look.stack.site == use.stack.site
        return how in ("make", "remove") and is_same_line and not change.event.is_careful
    return (how == "remove" and used.how != "publish") or (how == used.how and how in ("make", "publish"))


def _lists(uses: _Uses, change: Use, use: Use) -> bool:
    path, pattern = change.event.path, use.event.path
    if use.event.how == "glob":
        return path.count(os.sep) == pattern.count(os.sep) and fnmatch.fnmatchcase(path, pattern)
    # A plain listing is known to be for the others' files only if each host writes its part at one line.
    parts = (each for each in uses.below[pattern] if each.host == use.host and each.event.how == change.event.how)
    return os.path.dirname(path) == pattern and any(each.stack.site == change.stack.site for each in parts)


class FileOrder:
    """The uses of the moments that some host is still in, and the races found so far."""

    def __init__(self) -> None:
        self._moments: dict[Moment, _Uses] = {}
        self.races: dict[object, Race] = {}
        """The latest for each pair of lines and each host."""

        self.last: dict[int, Use] = {}
        """Each host's latest use that could fail."""

    def add(self, use: Use, reached_by_all: Moment) -> None:
        self._moments = {m: u for m, u in self._moments.items() if all(map(int.__ge__, m, reached_by_all))}
        uses, path = self._moments.setdefault(use.moment, _Uses()), use.event.path
        use.look = uses.own(use.host, path, "look")
        use.has_written = uses.own(use.host, path, "write", "publish") is not None
        if use.event.how != "look":
            self.last[use.host] = use
        folders = list(_folders_of(path))
        for other in [*uses.at[path], *(each for folder in folders for each in uses.at.get(folder, ()))]:
            self._compare(uses, other, use)
        for other in [*uses.at[path], *uses.below.get(path, ()), *uses.at.get(os.path.dirname(path), ()), *uses.globs]:
            self._compare(uses, use, other)
        if use.event.how in ("glob", "list"):
            root = next(folder for folder in (path, *folders) if not any(sign in folder for sign in "*?["))
            for other in uses.below[root]:
                self._compare(uses, other, use)
        if use.event.how == "write" and (made := uses.own(use.host, os.path.dirname(path), "make")):
            made.filled = made.filled or use
        globs = [uses.globs] if use.event.how == "glob" else []
        for kept in (uses.at[path], *globs, *(uses.below[folder] for folder in folders)):
            kept.append(use)
            del kept[:-_MOST_USES]

    def _compare(self, uses: _Uses, change: Use, use: Use) -> None:
        key = change.stack.site, use.stack.site, use.host
        is_below = use.event.path == change.event.path or use.event.path.startswith(change.event.path + os.sep)
        is_related = is_below or use.event.how in ("glob", "list")
        has_room = key in self.races or len(self.races) < _MOST_RACES
        if is_related and has_room and _collide(uses, change, use) and not _are_ordered(change, use):
            self.races[key] = Race(change, use)
