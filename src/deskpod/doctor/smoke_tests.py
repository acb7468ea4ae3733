"""Tries what is installed, each in a child with a time-out: JAX, its libraries, Gloo, compilers and our hooks.

None of it runs on an accelerator. The hooks' self-test is always run afresh.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from deskpod.doctor.environment_variables import FRACTIONS
from deskpod.doctor.installation import Installation, shown
from deskpod.findings import Finding, Severity
from deskpod.host import selftest
from deskpod.jaxapi.hooks import TABLE
from deskpod.libraries import installing
from deskpod.pods import find_pod
from deskpod.programs import targets
from deskpod.programs.workers import Outcome, Worker, clean_environment
from deskpod.record.programs import FLAG, TPU_FLAG, TRIVIAL
from deskpod.reduce.environments import OLDEST
from deskpod.reduce.oracle import headline, outcome_of_script, run_script
from deskpod.support.import_isolation import helper_command
from deskpod.support.supported_jax import why_too_old

_SMOKE_TEST = Path(__file__).parent.parent / "jaxapi" / "smoke_test.py"
_SECONDS = 90.0
_CHOOSES_A_BACKEND = re.compile("PLATFORM|TPU_INIT|COLLECTIVES|GLOO")
_SET_BY_THE_TRIAL = re.compile("--xla_(dump_to|force_host_platform_device_count)=")
_QUIET = {"JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1", "no_grpc_proxy": "127.0.0.1"}

# These use JAX's private names, and set no upper limit on its version. Importing one writes and asks for nothing.
_BUILT_ON_JAX = {
    "flax": ("flax.linen", "flax.nnx"),
    "optax": ("optax",),
    "orbax-checkpoint": ("orbax.checkpoint",),
    "equinox": ("equinox",),
    "chex": ("chex",),
    "dm-haiku": ("haiku",),
}

_SECONDS_FOR_LIBRARIES = 300
_FIX_FOR_HOOKS = """\
use releases that this deskpod was tested with, or a newer deskpod.
If this is the newest, please report this finding."""


@dataclass
class Trials:
    """What the trials have shown."""

    findings: list[Finding] = field(default_factory=list)
    works: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    jax_starts: bool = False
    tpu_failure: Finding | None = None

    def note(self, what: str, outcome: Outcome, severity: Severity, fix: str, kind: str = "broken-install") -> bool:
        if outcome.status == "ok":
            self.works.append(what)
            return True
        lines = [line for line in outcome.message.split("\n") if re.search(r"Error\b|Unknown|Illegal", line)]
        said = lines[-1] if lines and outcome.status in ("unavailable", "crash") else headline(outcome)
        # A flag's value may be anything.
        evidence = re.sub(r"(--\w+=)\S+", r"\1...", shown(said.strip()))[:400]
        self.findings.append(Finding(kind, severity, [], f"{what} does not work", [], evidence, fix=fix))
        return False


def _smoke_test(installed: Installation, variables: dict[str, str], *arguments: str) -> Outcome:
    everything = clean_environment() | _QUIET | variables
    return outcome_of_script(*run_script(installed.python, _SMOKE_TEST, everything, _SECONDS, arguments))


def lacking_names(installed: Installation, names: list[str]) -> dict[str, str] | None:
    """Each name that this JAX lacks, with its part that is at fault. None if JAX does not answer."""
    try:
        done = subprocess.run(
            [installed.python, _SMOKE_TEST.with_name("lacking_names.py")],
            input=json.dumps(names).encode(),
            env=clean_environment() | _QUIET | {"TPU_SKIP_MDS_QUERY": "1"},
            capture_output=True,
            timeout=_SECONDS,
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        return None


def _try_options(installed: Installation, trials: Trials) -> None:
    """JAX itself knows which values its variables may have. It compiles nothing here, and so writes no cache."""
    options = {name: value for name, value in os.environ.items() if name.startswith("JAX_")}
    options = {name: value for name, value in options.items() if not _CHOOSES_A_BACKEND.search(name)}
    if not options or _smoke_test(installed, options, "start").status == "ok":
        return
    for name, value in options.items():
        outcome = _smoke_test(installed, {name: value}, "start")
        if outcome.status != "ok":
            said = re.sub(rf"(?i)(?<!\w){re.escape(value)}(?!\w)", "...", outcome.message) if value else outcome.message
            fix = "give it a value that this JAX takes, or unset it"
            trials.note(name, Outcome("error", said), "error", fix, "bad-variable")


def _try_flags(installed: Installation, trials: Trials) -> None:
    text = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(text):  # XLA then reads its flags from there
        with contextlib.suppress(OSError):
            text = Path(text).read_text(errors="replace")
    flags = [flag for flag in FLAG.findall(text) if not TPU_FLAG.match(flag) and not _SET_BY_THE_TRIAL.match(flag)]
    if flags:
        with tempfile.TemporaryDirectory(prefix="deskpod-") as dumps:
            outcome = _smoke_test(installed, {"XLA_FLAGS": " ".join([*flags, f"--xla_dump_to='{dumps}'"])})
        trials.note("XLA_FLAGS", outcome, "error", "remove the flag that this release does not know", "bad-flag")


def _gloo(installed: Installation) -> Outcome:
    try:
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = str(holder.getsockname()[1])
    except OSError as error:
        return Outcome("error", f"the loopback address cannot be used: {error.strerror}")
    with ThreadPoolExecutor(2) as threads:
        outcomes = list(threads.map(lambda rank: _smoke_test(installed, {}, port, rank), "01"))
    return min(outcomes, key=lambda outcome: ["error", "crash", "hang", "ok"].index(outcome.status))


def _compiler(installed: Installation, pod: str, variables: dict[str, str]) -> Outcome:
    worker = Worker(installed.python, targets.target_for(find_pod(pod), 1, _QUIET | variables), _SECONDS)
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".mlir") as program:
            program.write(TRIVIAL)
            program.flush()
            return worker.compile(Path(program.name), timeout=_SECONDS)
    finally:
        worker.close()


def _import_libraries(installed: Installation, trials: Trials) -> None:
    names = [name for name in _BUILT_ON_JAX if name in installed.packages]
    with ThreadPoolExecutor(2) as threads:
        outcomes = threads.map(lambda name: _smoke_test(installed, {}, "import", *_BUILT_ON_JAX[name]), names)
    for name, outcome in zip(names, outcomes, strict=True):
        upgrade = installed.pip("install", "--upgrade", name)
        fix = f"upgrade it, or go back to an older JAX if it is the newest already:\n{upgrade}"
        trials.note(f"importing {name} {installed.version(name)}", outcome, "warning", fix)


def run_trials(installed: Installation) -> Trials:
    trials, jax = Trials(), installed.version("jax")
    pins = [f"{name}=={installed.version(name)}" for name in ("jax", "jaxlib") if installed.version(name)]
    command = installed.pip("install", "--force-reinstall", *pins or ["jax"])
    reinstall = f"mend what the error names, or install afresh:\n{command}"
    if not trials.note("JAX on the CPU", _smoke_test(installed, {}), "error", reinstall):
        trials.not_checked.append("Gloo and the compilers, which need a JAX that starts")
        return trials
    trials.jax_starts = True
    _import_libraries(installed, trials)
    _try_options(installed, trials)
    _try_flags(installed, trials)
    if (jax and jax < OLDEST) or Version(re.sub(r"[^\d.].*", "", installed.python_version)) < Version("3.10"):
        trials.not_checked.append(f"Gloo and the compilers, which deskpod tries from JAX {OLDEST} and Python 3.10 on")
        return trials
    tpu_flags = {name: os.environ[name] for name in ("LIBTPU_INIT_ARGS",) if os.environ.get(name)}
    fractions = dict.fromkeys(FRACTIONS & os.environ.keys(), "0.75")  # a wrong one is no fault of the install's
    has_tpu = "libtpu" in installed.packages or os.environ.get("TPU_LIBRARY_PATH")
    has_gpu = installed.packages.keys() & {"jax-cuda12-plugin", "jax-cuda13-plugin"}
    with ThreadPoolExecutor(2) as threads:
        gloo = threads.submit(_gloo, installed)
        tpu = threads.submit(_compiler, installed, "v5e-4", tpu_flags) if has_tpu else None
        gpu = threads.submit(_compiler, installed, "h100-1", fractions) if has_gpu else None
    trials.note("Gloo on loopback", gloo.result(), "warning", reinstall)
    fix = "install the libtpu that goes with this JAX"
    if tpu_flags:
        fix += ", and see that it knows LIBTPU_INIT_ARGS' flags"
    if tpu and not trials.note("the TPU compiler", tpu.result(), "error", fix):
        trials.tpu_failure = trials.findings[-1]
    if gpu:
        fix = "`--compile` needs it, with no GPU: install the extra deskpod[gpu], or a newer JAX"
        trials.note("the GPU compiler", gpu.result(), "warning", fix)
    absent = (name for name, trial in (("TPU", tpu), ("GPU", gpu)) if not trial)
    trials.not_checked += [f"the {name} compiler, which is not installed" for name in absent]
    return trials


def prove_libraries(python: str) -> dict[str, str]:
    """Why each hook on a library that this Python has is off. That is empty for one that holds."""
    command = helper_command(python, installing.__name__)
    with tempfile.TemporaryDirectory(prefix="deskpod-") as folder:
        variables = selftest.environment() | {"TMPDIR": folder}
        try:
            done = subprocess.run(
                command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_LIBRARIES
            )
            return dict(json.loads(done.stdout.splitlines()[-1]))
        except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
            return dict.fromkeys(installing.TABLE, f"its proof did not run: {type(error).__name__}")


def check_hooks(installed: Installation) -> tuple[list[Finding], list[str], list[str]]:
    """A finding if hooks are off, what works, and what could not be tried."""
    version = str(installed.version("jax") or "from a checkout")
    is_known = installed.version("jax") is not None
    if is_known and (why := why_too_old(version)):
        return [], [], [f"deskpod's hooks: {why}"]
    if Version(".".join(installed.python_version.split(".")[:2])) < Version("3.10"):
        return [], [], ["deskpod's hooks, which need Python 3.10 or later"]
    no_dry = why_too_old(version, compile=True, dry=True) if is_known else ""
    with ThreadPoolExecutor(1) as thread:
        libraries = thread.submit(prove_libraries, installed.python)
        broken = selftest.run(installed.python, is_dry=not no_dry)
    tried = [hook for hook in TABLE.values() if not (hook.is_dry and no_dry)]
    for name, why in libraries.result().items():
        tried.append(installing.TABLE[name])
        if why:
            broken[name] = why
    holding, off = ([hook for hook in tried if (hook.name in broken) == is_off] for is_off in (False, True))
    works = [f"deskpod's hooks: {', '.join(hook.name for hook in holding)}"] if holding else []
    untried = [no_dry] if no_dry else []
    if not off:
        return [], works, untried
    finding = Finding(
        "hooks-off",
        "warning",
        [],
        f"{len(off)} of deskpod's {len(tried)} hooks {'does' if len(off) == 1 else 'do'} not hold on JAX {version}",
        [],
        "\n".join(f"{hook.name}: {shown(broken[hook.name])}" for hook in off),
        "This is deskpod's fault, and your JAX may be sound. What deskpod loses is under `not checked`.",
        _FIX_FOR_HOOKS,
    )
    return [finding], works, [*dict.fromkeys(hook.lost for hook in off), *untried]
