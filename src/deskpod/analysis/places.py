"""Turns stacks into the locations, names and tables that a finding shows, and describes the array that one is about.

`at` gives the user's innermost line, `callers` the lines that led there, and `table` a row for each group of hosts that
agree.
"""

import ast
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from deskpod.analysis.call_stack import Stack
from deskpod.analysis.history import History
from deskpod.findings import HostStack, Location
from deskpod.findings.page_data import Picture, Sharded
from deskpod.record.events import NAMELESS, ArrayFacts, Frame, ProgramDefined
from deskpod.support import hostsets

_ROWS_SHOWN = 4


def short_path(run: History, file: str) -> str:
    inside = file.removeprefix(run.manifest.directory.rstrip(os.sep) + os.sep)
    return inside.rpartition("site-packages/")[2]


def position(run: History, stack: Stack) -> str:
    """Gives the user's innermost line as text, such as `train.py:20`."""
    return f"{short_path(run, stack.place.file)}:{stack.place.line}" if stack.place else ""


def locate(run: History, frame: Frame, hosts: Iterable[int], note: str = "") -> Location:
    """Makes a location of a frame, with its source line and the columns to underline."""
    source = run.source(frame.file)
    text = source.line(frame.line) if source else ""
    location = Location(short_path(run, frame.file), frame.line, sorted(hosts), note, frame.function, text)
    if text and frame.end_line:
        encoded = text.encode()
        end = frame.end_column if frame.end_line == frame.line else len(encoded)
        location.columns = (
            len(encoded[: frame.column].decode(errors="ignore")),
            len(encoded[:end].decode(errors="ignore")),
        )
    return location


def line_of(run: History, file: str, line: int, hosts: Iterable[int], note: str) -> Location:
    return locate(run, Frame(file, line, "", "user"), hosts, note)


def at(run: History, stack: Stack, hosts: Iterable[int], note: str = "") -> list[Location]:
    """The user's innermost line, if there is one."""
    return [locate(run, stack.place, hosts, note)] if stack.place else []


def callers(run: History, stack: Stack, hosts: Iterable[int], most: int = 2) -> list[Location]:
    """The lines that led to the user's innermost one."""
    lines = {(frame.file, frame.line): frame for frame in reversed(stack.user_frames)}
    outer = [frame for frame in reversed(lines.values()) if frame != stack.place]
    return [locate(run, frame, hosts, "called from here") for frame in outer[:most]]


def with_callers(run: History, stack: Stack, hosts: Iterable[int], note: str = "", most: int = 2) -> list[Location]:
    return at(run, stack, hosts, note) + callers(run, stack, hosts, most)


def definition(run: History, defined_at: str, hosts: Iterable[int]) -> list[Location]:
    """The line that defines a jitted function, if it is the user's. `defined_at` is as in the events."""
    file, _, line = defined_at.rpartition(":")
    return [line_of(run, file, int(line), hosts, "defined here")] if run.source(file) else []


def narrow_to(location: Location, name: str) -> None:
    """Underlines one variable of the underlined expression."""
    start, end = location.columns or (0, 0)
    if match := re.compile(rf"(?<![\w.]){re.escape(name)}(?!\w)").search(location.source, start, end):
        location.columns = match.span()


def distinct(locations: Iterable[Location]) -> list[Location]:
    """Keeps each line once, with its first note."""
    kept: dict[tuple[str, int], Location] = {}
    for location in locations:
        first = kept.setdefault((location.file, location.line), location)
        if first.note == location.note:
            first.hosts = sorted({*first.hosts, *location.hosts})
    return list(kept.values())


def function_name(run: History, function: str, defined_at: str, stack: Stack) -> str:
    """What the user would call a program: its own name, or else what their line calls."""
    called = stack.called.function if stack.called and stack.called.origin == "jax" else ""
    source = run.source(stack.place.file) if stack.place else None
    line = source.line(stack.place.line) if source and stack.place else ""
    if function.startswith("<") and (jitted := re.search(r"([\w.]+)\.(lower|trace)\(", line)):
        return jitted[1]
    if defined_at and (called in ("lower", "compile") or not (called or function.startswith("<"))):
        return function
    if source and stack.place:
        if callee := source.callee_at(stack.place):
            return callee
        if not defined_at and 0 < len(expression := source.expression_at(stack.place)) <= 40:
            return expression
    if stack.called and stack.called.origin == "jax":
        return stack.called.function
    # What a library calls its own wrappers means nothing to the user.
    return (
        stack.place.function if stack.called and stack.place and not stack.place.function.startswith("<") else function
    )


def program_name(run: History, program: ProgramDefined, stack: Stack) -> str:
    name = function_name(run, program.function, program.defined_at, stack)
    return f"the function at {position(run, stack)}" if name.startswith(NAMELESS) else f"`{name}`"


def merged_stacks(run: History, stacks: Mapping[int, Stack]) -> list[HostStack]:
    """Gives each distinct stack once, with the hosts that share it."""
    groups = hostsets.group_hosts((host for host, stack in stacks.items() if stack.frames), stacks.__getitem__)
    return [
        HostStack(hosts, [f"{short_path(run, f.file)}:{f.line} in {f.function}" for f in stack.frames])
        for stack, hosts in groups.items()
    ]


def table(rows: Mapping[int, str]) -> str:
    """A line for each group of hosts that agree."""
    groups = list(hostsets.group_hosts(rows, rows.__getitem__).items())
    if len(groups) > _ROWS_SHOWN + 1:
        rest = [host for _, hosts in groups[_ROWS_SHOWN:] for host in hosts]
        groups[_ROWS_SHOWN:] = [(f"({len(groups) - _ROWS_SHOWN} other variants)", rest)]
    return columns((hostsets.name_hosts(hosts), text) for text, hosts in groups)


def columns(rows: Iterable[tuple[str, str]]) -> str:
    pairs = list(rows)
    width = max((len(label) for label, _ in pairs), default=0)
    return "\n".join(f"{label:<{width}}   {text}" for label, text in pairs)


def minority(groups: Iterable[list[int]]) -> list[int]:
    """The hosts outside the largest group, if that holds most of them."""
    ranked = sorted(groups, key=len, reverse=True)
    others = [host for group in ranked[1:] for host in group]
    return sorted(others) if ranked and len(ranked[0]) > len(others) else []


def array_name(array: ArrayFacts) -> str:
    return f"`{array.name}`" if array.name else f"an array of {array.type}"


def array_layout(array: ArrayFacts) -> str:
    rows = [(hostsets.name_hosts(hostsets.unpack(hosts)), parts) for hosts, parts in array.holdings]
    return f"{array.type}, {array.sharding}\n{columns(rows)}"


def array_made(run: History, hosts: list[int], array: ArrayFacts) -> list[Location]:
    return with_callers(run, run.hosts[hosts[0]].stack(array.made_at), hosts, "made here", most=1)


def array_picture(array: ArrayFacts) -> Picture | None:
    tiles = [(tile.hosts, tile.bounds) for tile in array.tiles]
    return Picture(array=Sharded(array_name(array), f"{array.type}, {array.sharding}", tiles)) if tiles else None


def last_name(node: ast.AST) -> str:
    """`jit` for `jax.jit`."""
    return ast.unparse(node).rpartition(".")[2]


def calls_to(run: History, *names: str) -> Iterator[tuple[str, ast.Call]]:
    """Those in the job's source, each with its file."""
    for file, source in run.sources().items():
        yield from ((file, n) for n in source.nodes() if isinstance(n, ast.Call) and last_name(n.func) in names)


def meshes(run: History, hosts: list[int]) -> list[Location]:
    """The first two lines of the job's source that make one."""
    calls = itertools.islice(calls_to(run, "Mesh", "make_mesh"), 2)
    return [line_of(run, file, call.lineno, hosts, "a mesh is made here") for file, call in calls]
