"""Prints a lowered program as text: with the user's lines for people, and without any name for comparing.

Hosts may reach one program from different lines, so names, locations and addresses must not count in its digest.
`Compilation` calls this, in a host.
"""

import base64
import contextlib
import functools
import re
import struct
from typing import Any

from jax._src.lib.mlir import ir

from deskpod.jaxapi.program_formats import kernel_to_generic
from deskpod.record.digests import digest
from deskpod.record.programs import KERNEL_BODY, KERNEL_LOCATIONS

_PRIVATE_FUNCTION = re.compile(r'func\.func private (@(?:[\w$.]+|"[^"]*"))')
_SYMBOL = re.compile(r'@(?:[\w$.]+|"[^"]*")')
_MODULE_NAME = re.compile(r'^module @(?:[\w$.]+|"[^"]*")', re.MULTILINE)
_LABEL = re.compile(r'(jax\.(?:result|arg)_info = |sdy\.named_computation<)"(?:[^"\\]|\\.)*"')
_PARTITIONER_ADDRESS = re.compile(
    r'(@(?:CustomSPMDPartitioning|InspectSharding)\(.*?backend_config = )"(?:[^"\\]|\\.)*"'
)
_CALLBACK_ADDRESS = re.compile(r'@xla_python_[cg]pu_callback\(.*?backend_config = "(\d{8,})"')
_LARGE_CONSTANT = re.compile(r'dense<"0x([0-9A-F]+)">( : tensor<[^>]*?(\w?\d*)>)')
_FILE = re.compile(r'loc\("([^"\\]+)":\d')
_PREVIEW_FORMATS = {"f32": "f", "f64": "d", "i32": "i", "i64": "q"}


def name_of_module(module: Any) -> str:
    return str(ir.StringAttr(module.operation.attributes["sym_name"]).value)


class ModuleText:
    """The texts of one StableHLO module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @functools.cached_property
    def anonymous(self) -> str:
        """A valid module that is the same for the same computation, whatever it is called and wherever it stands."""
        text = self._module.operation.get_asm(enable_debug_info=False)
        names = {name: f"@function_{index}" for index, name in enumerate(_PRIVATE_FUNCTION.findall(text))}
        if names:
            text = _SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), text)
        return _LABEL.sub(r'\1""', _MODULE_NAME.sub("module @program", text, count=1))

    def anonymous_module(self) -> Any:
        return ir.Module.parse(self.anonymous, context=self._module.context)

    def digest(self, devices: str) -> str:
        return digest((devices + self._comparable).encode())

    @functools.cached_property
    def _comparable(self) -> str:
        return _same_on_all_hosts(self.anonymous)

    @functools.cached_property
    def whole(self) -> str:
        return str(self._module.operation.get_asm(enable_debug_info=True))

    def listing(self) -> tuple[str, set[str]]:
        """The text with locations and with large constants abridged, and the files that it names."""
        text = _LARGE_CONSTANT.sub(_abridge, _same_on_all_hosts(self.whole))
        return text, set(_FILE.findall(text))


def _same_on_all_hosts(text: str) -> str:
    # custom_partitioning and inspect_array_sharding embed the address of a Python object, which is each process's own.
    text = _PARTITIONER_ADDRESS.sub(r'\1""', text)
    for address in set(_CALLBACK_ADDRESS.findall(text)):  # so does a callback before JAX 0.6, also as a constant
        text = re.sub(rf"\b{address}\b", "0", text)
    return KERNEL_BODY.sub(_without_locations, KERNEL_LOCATIONS.sub("", text))


def _without_locations(kernel: re.Match[str]) -> str:
    """A TPU kernel is a module of its own, in bytecode. This gives its digest."""
    with contextlib.suppress(ir.MLIRError):
        return kernel[1] + digest(kernel_to_generic(base64.b64decode(kernel[2])).encode())
    return kernel[0]


def _abridge(constant: re.Match[str]) -> str:
    hexadecimal, tensor_type, element = constant.groups()
    start = ""
    if code := _PREVIEW_FORMATS.get(element):
        head = bytes.fromhex(hexadecimal[: 6 * struct.calcsize(code)])
        start = "".join(f"{value:.4g}, " for (value,) in struct.iter_unpack(code, head))
    return f"dense<[{start}...] #{digest(hexadecimal.encode())[:8]}>{tensor_type}"
