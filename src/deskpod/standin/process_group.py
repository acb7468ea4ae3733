"""Lets a job ask for a process group or a session of its own, as it may in order to end its workers later.

A host leads both already, so that the launcher can end it with its children. The system refuses to do it again.
"""

import os
from typing import Any

from deskpod.support.stdlib_patching import replace_in_os


def _lead(original: Any, *ids: int) -> None:
    own = os.getpid()
    if os.getsid(0) != own or not set(ids) <= {0, own}:
        original(*ids)


def allow_own_group() -> None:
    replace_in_os(dict.fromkeys(["setpgrp", "setpgid", "setsid"], _lead))
