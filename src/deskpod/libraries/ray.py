"""Ray: follows a job whose driver starts its JAX processes through it, on a cluster like the pod.

Such a script must run once, and not on every host. So when the user's code imports Ray, all hosts but the first wait.
If the first then joins by itself, it was no driver, and they go on. Otherwise the Ray workers that call `initialize()`
take their places. The cluster is on loopback, whichever one the driver asks for. Each machine is a node, with its
accelerators and its variables. `host.children` calls this, in every Python process of a run.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from deskpod.hooking import Hook, Target
from deskpod.hooking.intercepting import intercept
from deskpod.hooking.patching import Function, installs, observe, patch
from deskpod.libraries.table import Witness, proves
from deskpod.pods import Pod, find_pod
from deskpod.record import frames
from deskpod.record.events import Idled
from deskpod.record.layout import ScratchFolder, write_whole
from deskpod.record.own_faults import for_the_job
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import OWNER_VARIABLE, SPEC_VARIABLE, HostSpec, own_spec
from deskpod.standin.rank_lock import rank_lock
from deskpod.support import other_threads
from deskpod.support.import_isolation import after_import
from deskpod.support.unnoticed import start_thread, time

_VARIABLE = "DESKPOD_RAY"  # in the processes of a cluster that a host has started
_TPU_MODULE = "ray._private.accelerators.tpu"
_GPU_MODULE = "ray._private.accelerators.nvidia_gpu"

# Files in the scratch folder.
_VERDICT = "ray-verdict"  # once it is known whether the hosts that wait for the driver are needed, it says which
_STARTED = "ray-started"
_BUSY = "ray-busy"  # its time is when one of Ray's processes that is no host last ran the user's code

_INTERVAL = 0.5
_IDLE_SECONDS = 10.0  # longer than Ray takes to start a worker on a busy machine
_WAITS = ("get_objects", "wait")  # functions of Ray's worker.py
_CPUS = 16  # of each node, unless the job says
_OBJECT_STORE_BYTES = 1 << 30
_LONGEST_ROOT = 24  # Ray's sockets lie deep in its folder, and their paths must fit in about 100 bytes
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then uses loopback alone
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# The arguments of `ray.init` that are about the driver, and not about a cluster to start.
_OF_THE_DRIVER = (
    *("ignore_reinit_error", "job_config", "configure_logging", "logging_level", "logging_format", "logging_config"),
    *("log_to_driver", "namespace", "runtime_env"),
)

INIT = Hook(
    "ray-init",
    "interceptor",
    "run",
    lost="jobs on Ray",
    proof="call ray.init(), and be asked for the cluster",
    targets={"init": Target("ray:init")},
    library="ray",
)
METADATA = Hook(
    "ray-metadata",
    "interceptor",
    "detail",
    lost="that Ray asks no cloud metadata server",
    proof="ask for a TPU's metadata, and get none",
    targets={"ask": Target(f"{_TPU_MODULE}:_get_tpu_metadata")},
    library="ray",
)
ACCELERATORS = Hook(
    "ray-accelerators",
    "interceptor",
    "detail",
    lost="the chips and GPU model from which Ray works out its resources and labels",
    proof="ask Ray for a node's chips and its GPU, and get the pod's",
    targets={
        "chips": Target(f"{_TPU_MODULE}:TPUAcceleratorManager.get_current_node_num_accelerators"),
        "model": Target(f"{_GPU_MODULE}:NvidiaGPUAcceleratorManager.get_current_node_accelerator_type"),
    },
    library="ray",
)
ERRORS = Hook(
    "ray-errors",
    "observer",
    "detail",
    lost="the line and the host of an exception in a Ray task",
    proof="wrap an exception as a worker does, and hear it",
    targets={
        "task": Target("ray.exceptions:RayTaskError.__init__", "cause"),
        "train": Target(
            "ray.train.v2._internal.exceptions:UserExceptionWithTraceback.__init__", "exc", may_lack="name"
        ),
    },
    library="ray",
)


def is_worker() -> bool:
    return _VARIABLE in os.environ


def _file(spec: HostSpec, name: str) -> Path:
    return spec.scratch.path / name


def watch_for_driver(spec: HostSpec, is_joined: Callable[[], bool], drives: Callable[[], object]) -> None:
    """For a host's first process. `drives` hears that it starts a Ray cluster."""

    def may_be_driver() -> bool:
        if is_joined() or _file(spec, _VERDICT).exists():
            return False
        if own_spec().rank:
            _wait_for_verdict(spec)
        rank_lock.has_driver = not own_spec().rank
        return rank_lock.has_driver

    def importing() -> None:
        origins = (frames.origin_of(frame.f_code.co_filename) for frame in frames.walk(sys._getframe()))
        if next(filter(None, origins), None) == "user":
            may_be_driver()
        _keep_local(spec)

    def starting() -> bool:
        if not may_be_driver():
            return False
        _file(spec, _STARTED).touch()
        show_accelerators(spec.pod)
        drives()
        start_thread(_follow, spec, lambda: None)
        return True

    after_import("ray", lambda ray: None, before=importing)
    _redirect_init(starting, functools.partial(_start_nodes, spec))


def _wait_for_verdict(spec: HostSpec) -> None:
    while not _file(spec, _VERDICT).exists():
        time.sleep(0.05)
    if _file(spec, _VERDICT).read_bytes() == b"leave":
        os._exit(0)


def is_no_driver(spec: HostSpec) -> None:
    """Call it as a process that is not Ray's joins, which shows that every host runs the script."""
    rank_lock.has_driver = False
    if spec.may_drive_ray and not own_spec().rank:
        write_whole(_file(spec, _VERDICT), b"go on")


def first_host_has_left(scratch: ScratchFolder) -> None:
    """For the launcher. The other hosts may still be waiting to hear whether that one was the driver."""
    if not (scratch.path / _VERDICT).exists():
        write_whole(scratch.path / _VERDICT, b"leave" if (scratch.path / _STARTED).exists() else b"go on")


def _keep_local(spec: HostSpec) -> None:
    """Call it before Ray is imported, which reads its settings once."""
    os.environ.update(_SETTINGS)
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    # A folder of its own also keeps this cluster from the user's own `ray.init("auto")`.
    os.environ["RAY_TMPDIR"] = root = spec.scratch_path
    if len(root) > _LONGEST_ROOT:
        os.environ["RAY_TMPDIR"] = link = str(spec.scratch.short_link)
        with contextlib.suppress(FileExistsError):
            os.symlink(root, link)


@installs(METADATA)
def avoid_metadata_server() -> None:
    """Ray asks the cloud's metadata server for whatever a TPU's variables do not tell."""
    intercept(METADATA, "ask")(lambda original: None)


@installs(ACCELERATORS)
def show_accelerators(pod: Pod) -> None:
    """Ray looks for them in /dev and through NVML. The rest follows from these answers and from the variables."""
    if pod.platform == "tpu":
        intercept(ACCELERATORS, "chips")(lambda original: pod.devices_per_machine // pod.devices_per_chip)
    elif pod.platform == "gpu":

        @intercept(ACCELERATORS, "model")
        def model(original: Function) -> Any:
            return sys.modules[_GPU_MODULE].NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(pod.device_kind)


@installs(INIT)
def _redirect_init(starting: Callable[[], bool], start_nodes: Callable[[Mapping[str, Any]], str]) -> None:
    """`starting` is called before each start, and says whether this process is the driver."""
    address = ""

    def init(original: Function, *args: Any, **options: Any) -> Any:
        nonlocal address
        if sys.modules["ray"].is_initialized() or not starting():
            return original(*args, **options)
        address = address or start_nodes(options)
        try:
            return original(address, **{name: options[name] for name in _OF_THE_DRIVER if name in options})
        except Exception as error:
            raise for_the_job(error) from None

    patch(INIT, "init", lambda original, parameters: lambda *args, **options: init(original, *args, **options))


def _variables_of(spec: HostSpec, host: int) -> dict[str, str]:
    variables: dict[str, str] = json.loads(spec.scratch.host_variables.read_bytes())[host]
    return variables


def _start_nodes(spec: HostSpec, options: Mapping[str, Any]) -> str:
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())  # or Ray saves one in the user's home
    # The launcher ends the nodes. Ray's exit handlers would do so before the driver has left, and that kills it.
    pod, cluster = spec.pod, importlib.import_module("ray.cluster_utils").Cluster(shutdown_at_exit=False)
    chips = {} if pod.platform else {"TPU": pod.devices_per_machine}  # with no pod's name, a job may ask for either
    for machine in range(pod.machines):
        variables = _variables_of(spec, pod.host_of(machine * pod.hosts_per_machine))
        with _environment(variables | {_VARIABLE: "1", OWNER_VARIABLE: str(os.getpid())}):
            cluster.add_node(
                num_cpus=options.get("num_cpus") or _CPUS,
                num_gpus=pod.devices_per_machine if pod.platform != "tpu" else 0,
                resources=chips | (options.get("resources") or {}),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
            )
    return str(cluster.address)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def watch_worker(
    spec: HostSpec, recorder: Callable[[], Recorder | None], raised: Callable[[BaseException, bool], object]
) -> None:
    """For any process of Ray's. `raised` gets each exception of a task, and whether it ends this worker's part."""
    rank_lock.has_driver = True
    show_accelerators(spec.pod)
    _hear_errors(raised)
    after_import("ray._private.worker", lambda module: start_thread(_follow, spec, recorder))


@installs(ERRORS)
def _hear_errors(raised: Callable[[BaseException, bool], object]) -> None:
    def wrapped(is_last: bool, error: Any) -> None:
        if isinstance(error, Exception) and error.__traceback__:  # one that was received has none
            raised(error, is_last)

    observe(ERRORS, "task")(functools.partial(wrapped, False))
    observe(ERRORS, "train")(functools.partial(wrapped, True))


def take_place(rank: Any) -> None:
    """Makes a worker the host that has this rank. With none, it stays that of its node."""
    spec = own_spec()
    if isinstance(rank, int) and 0 <= rank < spec.pod.hosts:
        os.environ[SPEC_VARIABLE] = _variables_of(spec, spec.pod.host_of(rank))[SPEC_VARIABLE]
        own_spec.cache_clear()


def _is_at_work(innermost: FrameType) -> bool:
    """Whether a thread runs the user's code, other than to wait for Ray."""
    code = innermost.f_code
    if code.co_name in _WAITS and code.co_filename.endswith("ray/_private/worker.py"):
        return False
    return any(frames.origin_of(frame.f_code.co_filename) == "user" for frame in frames.walk(innermost))


def _follow(spec: HostSpec, recorder: Callable[[], Recorder | None]) -> None:
    """A host with no task may yet get one. It will not while no process that could send it is at work."""
    mark, worked_at, was_idle = _file(spec, _BUSY), time.time(), False
    with contextlib.suppress(OSError):  # the run is over
        while True:
            time.sleep(_INTERVAL)
            if any(map(_is_at_work, other_threads.innermost_frames().values())):
                worked_at = time.time()
                if not recorder():
                    mark.touch()
            if own := recorder():
                latest = max(worked_at, mark.stat().st_mtime if mark.exists() else 0)
                if was_idle != (is_idle := time.time() - latest > _IDLE_SECONDS):
                    own.write(Idled(was_idle := is_idle))


@proves(INIT)
def prove_init(witness: Witness) -> None:
    ray = importlib.import_module("ray")
    _redirect_init(lambda: True, lambda options: witness.stop_at_write())
    witness.expect(ray.init.__code__.co_filename, __file__)  # or the call would start a cluster
    with witness.expect_a_stop():
        ray.init()


@proves(METADATA)
def prove_metadata(witness: Witness) -> None:
    module = importlib.import_module(_TPU_MODULE)
    original = module._get_tpu_metadata
    avoid_metadata_server()
    witness.expect(module._get_tpu_metadata is original, False)  # or the call would ask the server
    witness.expect(module._get_tpu_metadata("accelerator-type"), None)


@proves(ACCELERATORS)
def prove_accelerators(witness: Witness) -> None:
    show_accelerators(find_pod("v4-16"))
    show_accelerators(find_pod("h100-8"))
    chips, gpus = map(importlib.import_module, (_TPU_MODULE, _GPU_MODULE))
    witness.expect(chips.TPUAcceleratorManager.get_current_node_num_accelerators(), 4)
    witness.expect(gpus.NvidiaGPUAcceleratorManager.get_current_node_accelerator_type(), "H100")


@proves(ERRORS)
def prove_errors(witness: Witness) -> None:
    heard: list[BaseException] = []
    _hear_errors(lambda error, is_last: heard.append(error))
    try:
        raise ValueError
    except ValueError as error:
        importlib.import_module("ray.exceptions").RayTaskError("task", "", error, "worker", 1, "127.0.0.1")
        witness.expect(heard, [error])
