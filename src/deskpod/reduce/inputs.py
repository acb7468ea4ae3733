"""Finds the programs in the record, file or folder that the user names, and reads them.

`reduction` and `bisection` call this.
"""

import base64
import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deskpod.pods import Pod
from deskpod.programs import stablehlo
from deskpod.programs.targets import without_side_effects
from deskpod.record.events import CompileBegan, Exited, NumbersFound, PodCompiled, Raised
from deskpod.record.layout import RecordFolder
from deskpod.record.manifest import read_manifest
from deskpod.record.programs import COMPILER_VARIABLES, KERNEL_BODY, KERNEL_LOCATIONS, Settings, split_header
from deskpod.record.reader import RecordReader
from deskpod.reduce.case import Case
from deskpod.reduce.oracle import Oracle
from deskpod.standin.xla_flags import cpu_flags, is_for_accelerator
from deskpod.support import user_files
from deskpod.support.errors import DeskpodError

_BYTECODE = b"ML\xefR"
_DUMPED = re.compile(r"jax_ir_?\d+.*\.mlir(bc)?|module_\d+\..*before_optimizations\.(txt|hlo)")
_TILES = re.compile(r"devices=\[([\d,]+)\]")
_WHAT_IT_READS = "deskpod reads a run's record, StableHLO as text or bytecode, HLO text, or a folder of dumps"


@dataclass
class Source:
    """A program's file, read but not yet parsed."""

    path: Path
    content: bytes
    is_hlo: bool
    settings: Settings | None  # if deskpod saved it


def program_files(path: Path) -> list[Path]:
    """The likeliest to fail first."""
    if not path.exists():
        raise DeskpodError(f"no such file or folder: {path}")
    if not path.is_dir():
        return [path]
    if RecordFolder(path).manifest.exists():
        return _in_record(RecordFolder(path))
    dumps = [file for file in path.rglob("*") if _DUMPED.fullmatch(file.name) and file.is_file()]
    if not dumps:
        raise DeskpodError(f"{path} is neither a run's record nor a folder from JAX_DUMP_IR_TO or --xla_dump_to")

    def likelihood(file: Path) -> tuple[bool, list[int]]:
        # XLA dumps a module again once it is compiled. A failure ends the job, so it comes late.
        has_compiled = any(file.parent.glob(f"{file.name.partition('.')[0]}.*after_optimizations*"))
        return not has_compiled, list(map(int, re.findall(r"\d+", file.name)[:1]))

    return sorted(dumps, key=likelihood, reverse=True)


def _in_record(folder: RecordFolder) -> list[Path]:
    failed, unfinished, compiling = [], [], {}
    for host, event in RecordReader(folder, read_manifest(folder).hosts).new_events():
        match event:
            case PodCompiled(status="error" | "crash") if event.program:
                failed.append(event.program)
            case NumbersFound() if "program" in event.facts:
                failed.insert(0, event.facts["program"])
            case CompileBegan():
                compiling[host] = event.program
                unfinished.append(event.program)
            case Exited() | Raised(fate="uncaught") if host in compiling:
                failed.append(compiling[host])
    pending = [file.stem for file in sorted(folder.programs.glob("*.mlir")) if file.stem not in unfinished]
    names = [
        name for name in dict.fromkeys([*failed, *pending, *reversed(unfinished)]) if re.fullmatch(r"[\w-]+", name)
    ]
    files = [file for file in map(folder.program, names) if file.is_file()]
    if not files:
        raise DeskpodError(f"{folder.path} holds no program that a compiler failed on")
    return files


def read_source(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            content = user_files.uncompressed(file).read()
    except Exception as error:  # each decompressor has its own
        raise DeskpodError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if content.startswith(_BYTECODE):
        return Source(path, content, False, None)
    text = user_files.decode(content).replace("\r\n", "\n").lstrip()
    if not text:
        raise DeskpodError(f"{path} is empty")
    is_hlo = bool(re.search(r"^\s*(HloModule|ENTRY) ", text, re.MULTILINE))
    if not is_hlo and not re.search(r'^\s*(module\b[^\n]*\{|func\.func |"builtin\.module")', text, re.MULTILINE):
        raise DeskpodError(f"{path} is not a program. {_WHAT_IT_READS}.")
    if is_hlo and re.search(r"^\s*HloModule .*is_scheduled=true", text, re.MULTILINE):
        raise DeskpodError(
            f"{path} is a compiler's result. Give its input: `before_optimizations`, or lower().as_text()"
        )
    try:
        settings, text = split_header(text)
        settings = settings and msgspec.convert(vars(settings), Settings)
    except (ValueError, msgspec.ValidationError) as error:
        raise DeskpodError(f"the settings in the first line of {path} are damaged: {error}") from None
    return Source(path, text.encode(), is_hlo, settings)


def settings_for(source: Source, pod: Pod | None) -> Settings:
    """Gives the settings that were saved with a program, or else this shell's flags. `pod` overrides the saved one."""
    settings = Settings(**vars(source.settings)) if source.settings else Settings()
    variables = settings.variables if source.settings else {n: os.environ.get(n, "") for n in COMPILER_VARIABLES}
    variables = variables | {"XLA_FLAGS": without_side_effects(variables.get("XLA_FLAGS", ""))}
    if pod and settings.checks_result:
        raise DeskpodError("a wrong result shows only where the program can run, which is on the CPU: leave --pod out")
    if pod and pod.full_name != settings.pod:
        settings.pod, settings.devices = pod.full_name, list(range(len(settings.devices)))
    if not settings.pod:
        variables = {"XLA_FLAGS": cpu_flags(variables["XLA_FLAGS"])}
        settings.options = {name: value for name, value in settings.options.items() if not is_for_accelerator(name)}
        settings.devices = list(range(len(settings.devices)))
    settings.variables = {name: value for name, value in variables.items() if value and name in COMPILER_VARIABLES}
    return settings


def read_case(source: Source, settings: Settings, oracle: Oracle) -> Case:
    try:
        text = oracle.convert("hlo" if source.is_hlo else "stablehlo", source.content, settings)
        case = Case(stablehlo.parse(KERNEL_LOCATIONS.sub("", text)), settings)
    except ValueError as error:
        complaint = " ".join(str(error).removeprefix("Unable to parse module assembly:").split())[:300]
        advice = "If it is whole and unedited, try the release that wrote it, with --jax."
        raise DeskpodError(f"JAX {oracle.jax} cannot read {source.path}: {complaint}\n{advice}") from None
    if not case.module.blocks or "@main" not in case.functions:
        raise DeskpodError(f"{source.path} has no function called main")
    if "jax.uses_shape_polymorphism = true" in text:
        raise DeskpodError(f"{source.path} has symbolic shapes. Lower a call of it for the shapes that fail")
    for operation in list(case.module.walk()):
        if body := KERNEL_BODY.search(config := operation.attributes.get("backend_config", "")):
            with contextlib.suppress(ValueError):  # it then stays as text, which is listed for review
                operation.kernel = stablehlo.parse(oracle.convert("kernel", base64.b64decode(body[2]), settings))
                operation.attributes["backend_config"] = config.replace(body[2], stablehlo.KERNEL)
    if source.settings is None:
        settings.devices = list(range(_count_devices(source, text)))
        settings.shardy = "sdy." in text or ("mhlo.sharding" not in text and not re.match(r"0\.[456]\.", oracle.jax))
        case.module.attributes["mhlo.num_partitions"] = f"{len(settings.devices)} : i32"
    return case


def _count_devices(source: Source, text: str) -> int:
    """An old HLO module says it only through its shardings."""
    stated = re.findall(r"num_partitions ?= ?(\d+)", text + source.content[:100_000].decode(errors="replace"))
    tiled = (math.prod(map(int, tiles.split(","))) for tiles in _TILES.findall(text))
    return max([1, *map(int, stated), *tiled])
