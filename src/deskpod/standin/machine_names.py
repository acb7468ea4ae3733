"""Gives each machine of the pod a name and an address of its own, as far as Python can tell.

`host.attach` installs this in every Python process of a run. All the addresses lead to loopback. Native code that
resolves a name by itself does not know these.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from deskpod import system
from deskpod.import_isolation import after_import
from deskpod.pods import Pod
from deskpod.standin.host_spec import LOOPBACK
from deskpod.stdlib_patching import Replaced, replace_in_os, wrap


class _LateUname:
    """What `uname` gives in a template. JAX asks for the system and the processor as it loads, which must not fork."""

    def __init__(self, early: Any, late: Callable[[], Any]) -> None:
        self._early, self._late = early, late

    def __getattr__(self, name: str) -> Any:
        is_alike = name in ("sysname", "system", "release", "version", "machine", "processor")
        return getattr(self._early if is_alike else self._late(), name)

    def __getitem__(self, index: Any) -> Any:
        return (self._early if index in (0, 2, 3, 4, -1) else self._late())[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(tuple(self._early if _drops_second_item(sys._getframe(1)) else self._late()))

    def __len__(self) -> int:
        return len(self._early)

    def __eq__(self, other: object) -> bool:
        return bool(self._late() == other)

    def __hash__(self) -> int:
        return hash(self._late())

    def __repr__(self) -> str:
        return repr(self._late())

    def __reduce__(self) -> Any:
        return self._late().__reduce__()


def _drops_second_item(frame: FrameType) -> bool:
    """Whether a function is unpacking a sequence, and never reads the variable for its second item, as NumPy does."""
    import dis

    def variables(instruction: dis.Instruction) -> tuple[object, ...]:
        return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)

    instructions = list(dis.get_instructions(frame.f_code))
    current, *following = (each for each in instructions if each.offset >= frame.f_lasti)
    stores = itertools.takewhile(lambda each: each.opname.startswith("STORE_FAST"), following)
    stored = [name for each in stores for name in variables(each)]
    if current.opname != "UNPACK_SEQUENCE" or len(stored) < 2:
        return False
    return not any("LOAD" in each.opname and stored[1] in variables(each) for each in instructions)


class MachineNames:
    """A template has no name. It forks when any code asks for one."""

    def __init__(self, pod: Pod, host: int) -> None:
        self._pod = pod
        self._fork: Callable[[], object] | None = None
        self.become(host)

    def become(self, host: int) -> None:
        self._name, self._fork = self._pod.machine_name(self._pod.machine_of(host)), None
        if platform := sys.modules.get("platform"):
            vars(platform)["_uname_cache"] = None

    def fork_when_asked(self, fork: Callable[[], object]) -> None:
        self._fork = fork
        after_import("platform", lambda platform: wrap(platform, "uname", self._platform_uname))

    def _own_name(self) -> str:
        if self._fork:
            self._fork()
        return self._name

    def _named(self, ask: Callable[[], Any]) -> Any:
        self._own_name()
        return ask()

    def _platform_uname(self, original: Callable[[], Any]) -> Any:
        if not (fork := self._fork):
            return original()
        self._fork = None
        try:
            early = original()
        finally:
            self._fork = fork
        return _LateUname(early, functools.partial(self._named, original))

    def install(self) -> None:
        replace_in_os({"uname": self._uname})
        after_import("socket", self._patch_socket)

    def _uname(self, original: Callable[[], os.uname_result]) -> Any:
        if self._fork:
            return _LateUname(original(), functools.partial(self._named, lambda: self._uname(original)))
        system_name, _, *rest = original()
        return os.uname_result((system_name, self._name, *rest))

    def _machine(self, name: object) -> int | None:
        return self._pod.machine_called(os.fsdecode(name)) if isinstance(name, str | bytes) else None

    def _address(self, name: Any) -> Any:
        if (machine := self._machine(name)) is None:
            return name
        return self._pod.machine_address(machine) if system.offers("loopback-range") else LOOPBACK

    def _patch_socket(self, socket: ModuleType) -> None:
        def resolve(original: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
            return original(self._address(host), *args, **kwargs)

        def describe(original: Callable[[Any], Any], host: Any) -> Any:
            machine = self._machine(host)
            return original(host) if machine is None else (self._pod.machine_name(machine), [], [self._address(host)])

        replacements: dict[str, Callable[..., Any]] = {
            "gethostname": lambda original: self._own_name(),
            "getaddrinfo": resolve,
            "gethostbyname": resolve,
            "gethostbyaddr": describe,
            "gethostbyname_ex": describe,
        }
        for name, replacement in replacements.items():
            setattr(socket, name, replaced := Replaced(getattr(socket, name), replacement))
            replaced.__module__ = socket.__name__
        for name in ("bind", "connect", "connect_ex", "sendto"):
            setattr(socket.socket, name, self._with_address(getattr(socket.socket, name)))

    def _with_address(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any) -> Any:
            if isinstance(args[-1], tuple) and args[-1]:
                args = (*args[:-1], (self._address(args[-1][0]), *args[-1][1:]))
            return method(*args)

        return call
