"""Keeps the user's text from acting on a terminal.

File names, messages and a job's output may hold escape sequences. Every view passes such text through `harmless`.
"""

import os
import re
import sys
from typing import TextIO

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Removes escape sequences, and replaces control characters and overrides of the writing direction."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", _ESCAPE_SEQUENCE.sub("", text))


def write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:  # as after `| head`, or on a full disk: the run and its status are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            write(sys.stderr, f"deskpod: cannot write to standard output: {error.strerror}\n")
