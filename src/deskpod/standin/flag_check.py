"""Asks XLA whether it accepts the job's `XLA_FLAGS`, and knows which line has set each of them.

The pod's jaxlib parses them just as this one does, and aborts on what it does not know. So a process of its own tries.
`interface` makes the `FlagCheck`, and `joining` calls it as the backend starts.
"""

import fcntl
import os
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from deskpod.jaxapi import flag_parsing
from deskpod.record import frames
from deskpod.record.digests import digest
from deskpod.record.events import FlagsRefused
from deskpod.record.layout import ScratchFolder, open_private
from deskpod.record.programs import FLAG
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import SPEC_VARIABLE
from deskpod.support.import_isolation import helper_command
from deskpod.support.stdlib_patching import replace_in_os
from deskpod.support.unnoticed import open_file

_ACCEPTED = "accepted"
_SURELY_ACCEPTED = re.compile(r"\s*--xla_force_host_platform_device_count=\d{1,6}\s*")  # many tests set it
_LOG_PREFIX = re.compile(r"^.*\.cc:\d+\] ")
_LONGEST_MESSAGE = 400


class FlagCheck:
    """Make it before the job starts."""

    def __init__(self, scratch: ScratchFolder) -> None:
        self._scratch = scratch
        self._set_by: dict[str, list[tuple[CodeType, int]]] = {
            flag: [] for flag in FLAG.findall(os.environ.get("XLA_FLAGS", ""))
        }
        replace_in_os({"putenv": self._putenv})

    def _putenv(self, original: Callable[[Any, Any], None], name: Any, value: Any) -> None:
        original(name, value)
        if os.fsdecode(name) == "XLA_FLAGS":
            calls = [(frame.f_code, frame.f_lasti) for frame in frames.walk(sys._getframe())]
            outside = [call for call in calls if call[0].co_filename not in (os.__file__, "<frozen os>")]
            for flag in FLAG.findall(os.fsdecode(value)):
                self._set_by.setdefault(flag, outside[::-1])

    def check(self, recorder: Recorder) -> None:
        flags = os.environ.get("XLA_FLAGS", "")
        if _SURELY_ACCEPTED.fullmatch(flags) or (message := self._shared_verdict(flags)) == _ACCEPTED:
            return
        if not message:
            recorder.not_checked("whether XLA accepts XLA_FLAGS: a process could not try them")
            return
        words = FLAG.findall(flags)
        named = [flag for flag in words if re.search(rf"(?<!\w){re.escape(_name(flag))}(?!\w)", message)]
        stack = recorder.stack_of(self._set_by.get((named or words)[0], []))
        recorder.write(FlagsRefused([flag.partition("=")[0] for flag in named], message, stack))

    def _shared_verdict(self, flags: str) -> str:
        """The first host tries, and the others read what it found."""
        with open_file(self._scratch.flags_verdict(digest(os.fsencode(flags))), "a+", opener=open_private) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                file.write(_try_flags())
            file.seek(0)
            return file.read()


def _name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-")


def _try_flags() -> str:
    """XLA's complaint, or `_ACCEPTED`. It is empty if XLA was never asked."""
    import subprocess  # late, since every process of a run imports this file

    variables = {name: value for name, value in os.environ.items() if name != SPEC_VARIABLE}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = helper_command(sys.executable, flag_parsing.__name__)
    result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if flag_parsing.PARSING not in result.stdout or flag_parsing.CANNOT_PARSE in result.stdout:
        return ""
    said = [_LOG_PREFIX.sub("", line) for line in result.stderr.splitlines() if _LOG_PREFIX.match(line)]
    complaint = (said or result.stderr.splitlines() or ["XLA stops without a word"])[0]
    return complaint[:_LONGEST_MESSAGE] if result.returncode else _ACCEPTED
