"""Notes the files that this host looks for in its own directory, and that only other hosts have.

`host.attach` installs this under `--separate-dirs`, for `unshared-disk`. `os.stat` raises no audit event, so it is
wrapped.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from deskpod.record.events import NO_STACK, FileMissed
from deskpod.record.recorder import Recorder
from deskpod.support import hostsets
from deskpod.support.stdlib_patching import hear_until_shutdown, replace_in_os
from deskpod.support.unnoticed import time

_SECONDS_BETWEEN_NOTES = 0.5


class MissedFiles:
    """Looks in the other hosts' directories whenever this host fails to find a file in its own."""

    def __init__(self, recorder: Recorder, own: str) -> None:
        """`own` is this host's directory, beside the others'."""
        self._recorder = recorder
        self._own = own + os.sep
        self._noted: dict[str, float] = {}
        self._look = recorder.guarded(self._look_for, "files that only another host has")

    def install(self) -> None:
        def stat(original: Any, path: Any, **options: Any) -> Any:
            try:
                return original(path, **options)
            except FileNotFoundError:
                if options.get("dir_fd") is None:
                    self._look(path)
                raise

        def hear(event: str, args: tuple[Any, ...]) -> None:
            if event in ("os.listdir", "os.scandir") or (event == "open" and not args[2] & os.O_CREAT):
                self._look(args[0])

        replace_in_os({"stat": stat})
        hear_until_shutdown(hear)

    def read_errors(self, errors: Iterable[BaseException]) -> None:
        """Native code, such as TensorStore, tells of a missing file in its error only."""
        for path in re.findall(rf"{re.escape(self._own)}[^\s'\"]+", "\n".join(map(str, errors))):
            self._look(path.rstrip(".,:;)]"), NO_STACK)

    def _look_for(self, path: Any, stack: int | None = None) -> None:
        if path is None or isinstance(path, int):
            return
        name, now = os.path.abspath(os.fsdecode(path)), time.monotonic()
        if not name.startswith(self._own) or "__pycache__" in name or os.access(name, os.F_OK):
            return
        inside, directories = name.removeprefix(self._own), os.path.dirname(self._own[:-1])
        if now - self._noted.get(inside, -_SECONDS_BETWEEN_NOTES) < _SECONDS_BETWEEN_NOTES:
            return
        others = (other for other in os.listdir(directories) if os.access(f"{directories}/{other}/{inside}", os.F_OK))
        if holders := [int(match[1]) for other in others if (match := re.fullmatch(r"host-(\d+)", other))]:
            self._noted[inside] = now
            place = self._recorder.stack() if stack is None else stack
            self._recorder.write(FileMissed(inside, hostsets.pack(holders), place))
