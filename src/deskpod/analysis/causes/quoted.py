"""Follows a value that an error's message quotes, such as a shape, a key or None, to the line that has given it."""

import math

from deskpod.analysis.causes import operands
from deskpod.analysis.causes.differences import link_at
from deskpod.analysis.trails import Trail, Visit
from deskpod.record.causes import Link
from deskpod.record.trail_file import Value

_LONGEST_TEXT = 60


def _is_quoted(value: Value, message: str) -> bool:
    """A plain number may be in any message, and `lengths` follows those."""
    if value.text == "None":
        return "NoneType" in message
    is_telling = value.is_whole and value.text.startswith(("(", "[", "'")) and len(value.text) > 3
    return is_telling and value.text[1:-1].replace(" ", "") in message.replace(" ", "")


def links_for(trail: Trail, failing: Visit, message: str, hosts: list[int]) -> list[Link]:
    links = []
    for name, value, source in operands.inputs_of(trail, failing, math.inf):
        if source and _is_quoted(value, message):
            maker = operands.maker_behind(trail, value, source, source.end_for(failing))
            links.append(link_at(maker.statement, hosts, f"`{name}` becomes {value.text[:_LONGEST_TEXT]} here"))
    return links[:2]
