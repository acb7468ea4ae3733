"""Says what to run: makes a `Job` of the options and the project's settings, and checks it before anything starts.

The command line, `deskpod.run` and the pytest mark all come through here, so they refuse the same mistakes. A missing
script or a syntax error is refused once, and not by every host.
"""

import contextlib
import importlib.machinery
import itertools
import math
import os
import re
import shlex
import shutil
import sys
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from deskpod.launcher.separate_dirs import own_directory
from deskpod.options import DECLARED, Options, flag_of
from deskpod.options.reading import Given, over, read_settings, same_nodes
from deskpod.pods import TPUS, Pod, find_pod, in_machines_of_four
from deskpod.pods.gpu_names import read_gpu_name
from deskpod.record.causes import FirstRun
from deskpod.record.drills import Drill
from deskpod.support import hostsets
from deskpod.support.credentials import secrets_in
from deskpod.support.errors import DeskpodError, did_you_mean
from deskpod.support.supported_jax import why_too_old

BOOT_FOLDER = Path(__file__).parent.parent / "host" / "boot"
_LONGEST_FIRST_LINE = 256
_OF_THE_RUNTIME = ("XLA_", "JAX_", "LIBTPU_", "NCCL_", "NVTE_")

Form = Literal["script", "module", "command"]


@dataclass
class Job:
    """One run, with every option decided."""

    form: Form
    words: list[str]  # the script, module or program, and then its arguments
    pod: Pod
    options: Options = field(default_factory=Options)
    dry_hosts: list[int] = field(default_factory=list)  # those that are played; empty for a real run
    drills: list[Drill] = field(default_factory=list)
    restart_on: Pod | None = None
    is_restart: bool = False
    first_run: FirstRun = field(default_factory=dict)
    directories: Path | None = None  # where the hosts' own are, once they are made
    shown_hosts: list[int] | None = None  # whose output is shown, if not all
    is_latest: bool = True  # for `deskpod report`
    given_variables: list[str] = field(default_factory=list)  # those that do not come from the project's settings
    is_for_a_plan: bool = False  # which needs only the step's figures: no fix is tried, and the run stops early

    @property
    def hosts(self) -> list[int]:
        """The hosts that get a process."""
        return self.dry_hosts or list(range(self.pod.hosts))

    @property
    def rank_names(self) -> list[str]:
        """The user's own variables and options that are given `{rank}`."""
        given = [name for name, value in self.options.env.items() if value == "{rank}"]
        for before, word in itertools.pairwise(self.words):
            if match := re.search(r"(?:^-+| -*)([\w.-]+)[ =]\{rank\}$", f"{before} {word}"):
                given.append(match[1].replace("-", "_"))
        return given

    @property
    def is_given_rank(self) -> bool:
        return bool(self.options.scheduler) or any(
            "{rank}" in text for text in (*self.words, *self.options.env.values())
        )

    @property
    def secrets(self) -> list[str]:
        return secrets_in([*self.words, *(f"{name}={value}" for name, value in self.options.env.items())])

    def fill_in(self, text: str, host: int) -> str:
        """`str.format` would not do, since arguments have braces of their own."""
        job, _ = self.pod.job_and_worker(self.pod.machine_of(host))
        for name, number in {"{rank}": self.pod.rank_of(host), "{hosts}": self.pod.hosts, "{slice}": job}.items():
            text = text.replace(name, str(number))
        return text

    def as_typed(self) -> list[str]:
        return {"script": [], "module": ["-m"], "command": ["--"]}[self.form] + self.words

    def flags(self, public: Collection[str] = ()) -> list[str]:
        """Those that describe the pod, and what the job needs in a dry run.

        Any variable may be a secret, so only those of the runtime and the `public` ones have their values.
        """
        options, words = self.options, ["--pod", self.pod.full_name] if self.pod.name else []
        if self.pod.hosts_per_machine != _usual_processes(self.pod, options):
            words += ["--processes-per-host", str(self.pod.hosts_per_machine)]
        for name in ("scheduler", "until"):
            words += [flag_of(name), value] if (value := getattr(options, name)) else []
        words += [flag_of(name) for name in ("allow_network", "no_sandbox") if getattr(options, name)]
        for rule in options.ignore:
            words += ["--ignore", rule]
        for name in self.given_variables:
            is_public = name in public or name.startswith(_OF_THE_RUNTIME)
            words += ["--env", f"{name}={options.env[name] if is_public else '...'}"]
        return words

    def directory(self, rank: int) -> Path:
        return own_directory(self.directories, rank) if self.directories else Path.cwd()

    def command_line(self, rank: int) -> list[str]:
        words = [self.fill_in(word, rank) for word in self.words]
        if self.directories and self.form != "module" and os.path.normpath(words[0]).startswith((os.sep, os.pardir)):
            # A job may write beside its script, so a host runs its own copy if it has one.
            folder = Path(words[0]).parent.resolve()
            if folder.is_relative_to(Path.cwd()):
                folder = self.directory(rank) / folder.relative_to(Path.cwd())
            words[0] = str(folder / Path(words[0]).name)
        if self.form == "command":
            return words
        python = [sys.executable, str(BOOT_FOLDER / "_deskpod_start.py")]
        return [*python, "-m", *words] if self.form == "module" else [*python, *words]

    def check(self) -> None:
        for target in dict.fromkeys(self.fill_in(self.words[0], rank) for rank in self.hosts):
            if self.form == "command":
                if (file := shutil.which(target, path=self.options.env.get("PATH"))) is None:
                    raise DeskpodError(_why_no_command(target, self.options.env.get("PATH")))
                _check_interpreter(file)
            elif self.form == "module":
                _check_module(target, self.options.env.get("PYTHONPATH", ""))
            else:
                _check_script(Path(target))
        if self.form != "command":
            self._check_jax()

    def _check_jax(self) -> None:
        folder = self.jax_folder()
        # By its folder's name, since importlib.metadata is slow to import. A checkout has none: the hosts look again.
        for installed in folder.parent.glob("jax-*.dist-info") if folder else ():
            if why := why_too_old(
                installed.stem.removeprefix("jax-"), self.options.compile, self.options.dry, self.options.numbers
            ):
                raise DeskpodError(why)

    def jax_folder(self) -> Path | None:
        """Where the hosts will most likely find JAX. None for a command, which may start any Python."""
        extra = self.options.env.get("PYTHONPATH", "").split(os.pathsep)
        spec = importlib.machinery.PathFinder.find_spec("jax", [*filter(None, extra), *sys.path])
        is_package = spec and spec.origin and spec.submodule_search_locations and self.form != "command"
        return Path(os.path.abspath(str(spec.origin))).parent if spec and is_package else None


def hosts_to_play(pod: Pod, chosen: list[int]) -> list[int]:
    """Chooses a dry run's hosts. Jobs single out the first and the last, and the second stands for all the others."""
    if beyond := [host for host in chosen if host >= pod.hosts]:
        raise DeskpodError(f"--dry-hosts names host {beyond[0]}, and the last host of {pod} is {pod.hosts - 1}")
    special = (1, pod.hosts_per_slice, pod.hosts_per_machine, pod.host_of(0))
    return sorted({0, pod.hosts - 1, *chosen, *(host for host in special if host < pod.hosts)})


def _why_no_command(name: str, path: str | None) -> str:
    if os.sep in name and os.path.isdir(name):
        return f"{name} is a folder, not a command"
    if file := shutil.which(name, os.F_OK, path):
        return f"{file} is not executable. Run chmod +x on it, or put its interpreter first, as in: -- bash {name}"
    advice = f". For the file in this folder, give ./{name}" if os.path.isfile(name) else ""
    return f"no such command: {name}{advice}"


def _check_interpreter(command: str) -> None:
    """The system would say only that there is no such file, of a script that is there."""
    with contextlib.suppress(OSError), open(command, "rb") as file:
        line = file.readline(_LONGEST_FIRST_LINE)
        if line.startswith(b"#!") and line.endswith(b"\r\n"):
            raise DeskpodError(
                f"{command} has Windows line ends (CRLF), with which Linux cannot run it, on the pod either. "
                f"Convert it: sed -i 's/\\r$//' {shlex.quote(command)}"
            )
        if (named := re.match(rb"#! *(/\S+)", line)) and not os.path.exists(named[1]):
            raise DeskpodError(f"{command} asks for the interpreter {os.fsdecode(named[1])}, which is not here")


def _check_module(name: str, extra_path: str) -> None:
    """Looks only for the top package, since finding a submodule would run the user's code in this process."""
    top = name.partition(".")[0]
    folders = [os.getcwd(), *filter(None, extra_path.split(os.pathsep)), *sys.path]
    if not top or not any(finder.find_spec(top, path) for finder in sys.meta_path for path in (None, folders)):
        raise DeskpodError(f"no module named {top or name!r}")


def _check_script(script: Path) -> None:
    if not os.path.exists(script):
        if shutil.which(script):
            raise DeskpodError(f"no such script: {script}. To run a command, put -- before it.")
        neighbours = (str(path) for path in script.parent.glob("*.py")) if os.path.isdir(script.parent) else ()
        raise DeskpodError(f"no such script: {script}.{did_you_mean(str(script), neighbours)}")
    if script.is_dir():
        if not (script / "__main__.py").exists():
            raise DeskpodError(f"{script} is a folder, with no __main__.py")
        return
    if not script.is_file():
        raise DeskpodError(f"{script} is not a regular file, and every host must read it")
    if script.suffix == ".ipynb":
        raise DeskpodError(f"{script} is a notebook. Export it first: jupyter nbconvert --to script")
    try:
        if not zipfile.is_zipfile(script):
            compile(script.read_bytes(), str(script), "exec", dont_inherit=True)
    except OSError as error:
        raise DeskpodError(f"cannot read {script}: {error.strerror}") from None
    except SyntaxError as error:
        advice = "" if script.suffix == ".py" else "\nIf this is not Python, put -- before it to run it as a command."
        place = f"{script}:{error.lineno}" if error.lineno else str(script)
        line = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise DeskpodError(f"{place}: {type(error).__name__}: {error.msg}{line}{advice}") from None
    except ValueError as error:
        raise DeskpodError(f"{script} is not Python source: {error}") from None


def make_job(form: Form, words: list[str], given: Given) -> Job:
    """A setting that does not suit this run is left out. An option that does not is refused."""
    is_dry = given.get("dry", False)
    for name in (name for name, value in given.items() if value):
        if DECLARED[name].runs == "dry" and not is_dry:
            raise DeskpodError(f"{flag_of(name)} is an option of --dry")
        if DECLARED[name].runs == "real" and is_dry:
            raise DeskpodError(f"{flag_of(name)} needs a job that really runs, and --dry runs nothing")
    settings = {
        name: value for name, value in read_settings(Path.cwd()).items() if not is_dry or DECLARED[name].runs != "real"
    }
    chosen = over(given, settings)
    options = Options(**chosen)
    options.env = settings.get("env", {}) | given.get("env", {})
    options.ignore = settings.get("ignore", []) + given.get("ignore", [])

    if not read_gpu_name(options.pod):  # the project's setting is for its GPUs
        options.network = given.get("network")
    if options.pod is not None:
        pod = find_pod(options.pod, chosen.get("devices"), options.network)
    elif options.network is not None:
        raise DeskpodError("--network is that of a pod's GPUs: give --pod, as in --pod h100-16 --network 200")
    else:
        pod = Pod(options.hosts, options.devices)
    if given.get("compile") and not pod.platform:
        raise DeskpodError("--compile needs to know the pod's compiler: give --pod, as in --pod v4-32 or --pod h100-16")
    options.compile = options.compile and bool(pod.platform)
    if pod.platform == "tpu":  # the project's setting is for its GPUs
        options.processes_per_host = given.get("processes_per_host", _usual_processes(pod, options))
    pod = _as_run(pod, options.processes_per_host, options)
    return Job(
        form,
        words,
        pod,
        options,
        dry_hosts=hosts_to_play(pod, options.dry_hosts) if options.dry else [],
        drills=_drills(options, pod),
        restart_on=_restart_pod(options, pod, chosen),
        shown_hosts=_shown_hosts(options.output, pod),
        given_variables=list(given.get("env", {})),
    )


def _shown_hosts(output: str | int, pod: Pod) -> list[int] | None:
    if output in ("all", "none"):
        return [] if output == "none" else None
    hosts = sorted(hostsets.unpack(str(output)))
    if not hosts or hosts[-1] >= pod.hosts:
        raise DeskpodError(f"--output names hosts {output}, and this run has hosts 0 to {pod.hosts - 1}")
    return hosts


def _usual_processes(pod: Pod, options: Options) -> int:
    """On one machine of a TPU. XPK starts a container on each half of some."""
    is_xpks = pod.platform == "tpu" and options.scheduler == "kubernetes" and math.prod(pod.chips) > 1
    return TPUS[pod.family].most_containers if is_xpks else 1


def _as_run(pod: Pod, processes: int, options: Options) -> Pod:
    if pod.platform == "tpu" and processes > min(TPUS[pod.family].most_containers, math.prod(pod.chips)):
        raise DeskpodError(f"--processes-per-host is {processes}, and a machine of a {pod.name} does not run so many")
    if pod.platform == "tpu" and options.scheduler == "kubernetes":
        pod = in_machines_of_four(pod)
    if processes > pod.devices_per_host:
        raise DeskpodError(f"--processes-per-host is {processes}, and a host has only {pod.devices_per_host} devices")
    share, spare = divmod(pod.devices_per_host, processes)
    return replace(
        pod,
        hosts=pod.hosts * processes,
        devices_per_host=share,
        hosts_per_machine=processes,
        spare_devices=spare,
        is_posed=bool(pod.platform) and options.platform != "cpu",
    )


def _drills(options: Options, pod: Pod) -> list[Drill]:
    if options.kill is not None and options.preempt is not None:
        raise DeskpodError("give either --kill or --preempt: each of them ends the job")
    drills = [Drill.parse("delay", text) for text in options.delay]
    drills += [Drill.parse("kill", options.kill)] if options.kill is not None else []
    drills += [Drill.parse("preempt", options.preempt)] if options.preempt is not None else []
    for drill in drills:
        if drill.host >= pod.hosts:
            raise DeskpodError(f"--{drill.action} names host {drill.host}, and the last host is {pod.hosts - 1}")
    return drills


def _restart_pod(options: Options, pod: Pod, chosen: Given) -> Pod | None:
    if options.restart_on is None:
        return pod if options.restart else None
    wanted = str(options.restart_on)
    if not re.fullmatch(r"-?\d{1,9}", wanted):
        other = find_pod(wanted, **same_nodes(wanted, chosen))
        processes = _usual_processes(other, options) if other.platform == "tpu" else pod.hosts_per_machine
        return _as_run(other, processes, options)
    if int(wanted) < 1:
        raise DeskpodError(f"--restart-on takes a pod's name, or a number of hosts of at least 1, not {wanted}")
    if pod.name and int(wanted) != pod.machines:
        raise DeskpodError(f"after --pod {pod.name}, give --restart-on a pod's name, and not a number of hosts")
    return pod if pod.name else replace(pod, hosts=int(wanted) * pod.hosts_per_machine)
