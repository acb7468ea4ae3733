"""Finds environment variables that break a start, or that do nothing.

`all_checks` calls this. People paste the result into issues, so a finding shows names and never a free-form value.
"""

import re
from collections.abc import Iterator, Mapping

from deskpod.findings import Finding, Severity
from deskpod.record.programs import FLAG, TPU_FLAG

_AS_ARGUMENTS = "pass it to jax.distributed.initialize()"
_NOT_READ = {  # whose they are, and what to do
    "XLA_USE_BF16 XLA_DOWNCAST_BF16": ("PyTorch/XLA's", "use bfloat16 dtypes, or JAX_DEFAULT_MATMUL_PRECISION"),
    "PJRT_DEVICE XRT_TPU_CONFIG XLA_USE_SPMD TPU_NUM_DEVICES": ("PyTorch/XLA's", "choose a backend with JAX_PLATFORMS"),
    "USE_FLAX": ("Transformers'", "keep it only if Transformers needs it"),
    "MASTER_ADDR MASTER_PORT WORLD_SIZE RANK LOCAL_RANK": ("torchrun's", _AS_ARGUMENTS),
    "JAX_NUM_PROCESSES JAX_PROCESS_COUNT JAX_PROCESS_ID JAX_PROCESS_INDEX JAX_COORDINATOR_IP": (
        "a launch script's",
        _AS_ARGUMENTS,
    ),
    "JAX_DISTRIBUTED_TIMEOUT JAX_COORDINATOR_TIMEOUT JAX_INITIALIZATION_TIMEOUT NCCL_TIMEOUT": (
        "",
        "give jax.distributed.initialize() initialization_timeout or heartbeat_timeout_seconds",
    ),
    "JAX_CHECK_PROXY_ENVS JAX_CUDA_VISIBLE_DEVICES JAX_CPU_ENABLE_ASYNC_DISPATCH": (
        "",
        "set the option of that name, in lower case, with jax.config.update()",
    ),
    "JAX_USE_PJRT_C_API_ON_TPU": ("old JAX's", "remove it"),
    "COLAB_TPU_ADDR": ("the old Colab TPU runtime's", "choose a TPU VM runtime"),
    "TF_CONFIG TF_XLA_FLAGS": ("TensorFlow's", "use jax.distributed.initialize() and XLA_FLAGS"),
    "GLOO_SOCKET_IFNAME": ("PyTorch's", "make this machine's name resolve to the interface that you want"),
    "PYTORCH_CUDA_ALLOC_CONF": ("PyTorch's", "use XLA_PYTHON_CLIENT_MEM_FRACTION and XLA_PYTHON_CLIENT_PREALLOCATE"),
    "JAX_PLATFORM": ("", "the name is JAX_PLATFORMS"),
    "XLA_FLAG JAX_XLA_FLAGS": ("", "the name is XLA_FLAGS"),
}
NOT_READ = {name: advice for names, advice in _NOT_READ.items() for name in names.split()}

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
FRACTIONS = frozenset(["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
_PLATFORMS = {"cpu", "cuda", "rocm", "gpu", "tpu", "proxy"}
_UNTRUE = ("n", "no", "f", "false", "off", "0")
_ONLY_SHARDY_FROM = (0, 12, 1)
_ALLOCATORS = ("default", "platform", "bfc", "cuda_async", "vmm", "address")

Variables = Mapping[str, str]


def _finding(kind: str, severity: Severity, summary: str, explanation: str, fix: str) -> Finding:
    return Finding(kind, severity, [], summary, [], "", explanation, fix)


def unread(name: str, owner: str, advice: str, many: bool = False) -> Finding:
    whose = f"{'They are' if many else 'It is'} {owner}. " if owner else ""
    return _finding("unread-variable", "warning", f"JAX does not read {name}", f"{whose}Your own code may.", advice)


def _unread(variables: Variables, jax: tuple[int, ...]) -> Iterator[Finding]:
    if jax >= _ONLY_SHARDY_FROM and variables.get("JAX_USE_SHARDY_PARTITIONER", "").lower() in _UNTRUE:
        advice = "remove it. A job that needs GSPMD, the old partitioner, needs JAX 0.12.0 or older"
        yield _finding("unread-variable", "warning", "this JAX ignores JAX_USE_SHARDY_PARTITIONER", "", advice)
    for names, (owner, advice) in _NOT_READ.items():
        if present := [name for name in names.split() if name in variables]:
            yield unread(", ".join(present), owner, advice, len(present) > 1)


def _proxies(variables: Variables) -> Iterator[Finding]:
    """gRPC obeys only these, and only in lower case."""
    proxies = [name for name in ("grpc_proxy", "https_proxy", "http_proxy") if variables.get(name)]
    exempt = [entry.strip() for entry in (variables.get("no_grpc_proxy") or variables.get("no_proxy", "")).split(",")]
    coordinator = variables.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")[0]
    if proxies and "*" not in exempt and not any(entry and coordinator.endswith(entry) for entry in exempt):
        upper = " NO_PROXY, in capitals, does not count." if "NO_PROXY" in variables else ""
        yield _finding(
            "proxy",
            "warning",
            f"{' and '.join(proxies)} may send the connection to JAX's coordinator through a proxy",
            f"jax.distributed.initialize() then hangs until its time-out.{upper}",
            f"list the coordinator's host in no_proxy, or: unset {' '.join(proxies)}",
        )


def _number(variables: Variables, name: str) -> int | None:
    return int(variables[name]) if re.fullmatch(r"\d{1,9}", variables.get(name, "")) else None


def _cluster(variables: Variables, jax: tuple[int, ...]) -> Iterator[Finding]:
    def fault(severity: Severity, summary: str, explanation: str, fix: str) -> Finding:
        return _finding("cluster-variables", severity, summary, explanation, fix)

    hangs = "jax.distributed.initialize() fails, or waits for hosts that never come."
    workers = [
        name
        for name in (variables.get("TPU_PROCESS_ADDRESSES") or variables.get("TPU_WORKER_HOSTNAMES", "")).split(",")
        if name
    ]
    worker, slices, slice_id = (
        _number(variables, n) for n in ("TPU_WORKER_ID", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")
    )
    hosts = max(len(workers), _number(variables, "SLURM_NNODES") or 0, slices or 0)
    if address := variables.get("JAX_COORDINATOR_ADDRESS"):
        if not re.fullmatch(r".+:\d+", address):
            yield fault(
                "error",
                "JAX_COORDINATOR_ADDRESS has no port",
                "initialize() raises IndexError.",
                "write it as host:port",
            )
        elif re.match(r"localhost:|127\.|\[::1\]|0\.0\.0\.0", address) and hosts > 1:
            yield fault(
                "error",
                f"JAX_COORDINATOR_ADDRESS is this machine's loopback, in a job of {hosts} hosts",
                hangs,
                "give host 0's address",
            )
        if "JAX_COORDINATOR_PORT" in variables and not address.endswith(f":{variables['JAX_COORDINATOR_PORT']}"):
            yield fault(
                "warning",
                "JAX_COORDINATOR_PORT is ignored, since JAX_COORDINATOR_ADDRESS is set",
                "",
                "put the port in the address",
            )
    if not re.fullmatch(r"(\d+(,\s*\d+)*)?", variables.get("JAX_LOCAL_DEVICE_IDS", "")):
        yield fault(
            "error", "JAX_LOCAL_DEVICE_IDS is not a list of numbers", "initialize() raises.", "write it as 0,1,2,3"
        )
    if len(workers) > 1 and worker is None:
        yield fault(
            "error",
            "TPU_WORKER_HOSTNAMES lists several hosts, and TPU_WORKER_ID is no number",
            hangs,
            "set both, or neither",
        )
    elif workers and worker is not None and worker >= len(workers):
        yield fault(
            "error",
            f"TPU_WORKER_ID is {worker}, and TPU_WORKER_HOSTNAMES lists only {len(workers)}",
            hangs,
            "set both from the live slice",
        )
    megascale = sorted(
        name for name in variables if re.fullmatch("MEGASCALE_(NUM_SLICES|SLICE_ID|COORDINATOR_ADDRESS)", name)
    )
    stale = f"set all three from the live slices. For one slice: unset {' '.join(megascale)}"
    if slices is not None and slice_id is not None and slice_id >= slices:
        yield fault("error", f"MEGASCALE_SLICE_ID is {slice_id}, and MEGASCALE_NUM_SLICES only {slices}", hangs, stale)
    elif 0 < len(megascale) < 3 and slices != 1:
        yield fault(
            "warning",
            f"of the three MEGASCALE variables, only {' and '.join(megascale)} is set: it may be left from another job",
            hangs,
            stale,
        )
    elif slices and slices > 1 and not workers:
        yield fault(
            "warning",
            f"MEGASCALE_NUM_SLICES makes JAX wait for {slices} slices",
            "If it is left from another job, the start hangs.",
            stale,
        )
    missing = [name for name in _SLURM if name not in variables]
    if "SLURM_JOB_ID" in variables and missing and not address:
        effect = "initialize() raises KeyError." if jax < (0, 8, 1) else "JAX then detects no cluster."
        yield fault(
            "warning",
            f"this is a Slurm job, but not a step of one: {missing[0]} is not set",
            effect,
            "start Python with srun",
        )
    for rank, count in (("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")):
        if (_number(variables, rank) or 0) >= (_number(variables, count) or float("inf")):
            yield fault("error", f"{rank} is not below {count}", hangs, "unset those left from another job")
    sizes = {_number(variables, name) for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")}
    if not missing and "OMPI_MCA_orte_hnp_uri" in variables and len(sizes) > 1:
        summary = "OMPI_COMM_WORLD_SIZE and SLURM_NTASKS disagree, and JAX takes Open MPI's"
        yield fault("warning", summary, hangs, "unset the OMPI variables if this is not under mpirun")
    local, visible = _number(variables, "SLURM_LOCALID"), variables.get("CUDA_VISIBLE_DEVICES")
    if (
        not missing
        and local
        and visible
        and local >= len(visible.split(","))
        and "JAX_LOCAL_DEVICE_IDS" not in variables
    ):
        summary = f"JAX takes GPU number {local}, from SLURM_LOCALID, and CUDA_VISIBLE_DEVICES shows fewer"
        yield fault("error", summary, "It finds no GPU.", "drop --gpus-per-task, or set JAX_LOCAL_DEVICE_IDS=0")


def _values(variables: Variables) -> Iterator[Finding]:
    def fault(severity: Severity, summary: str, explanation: str, fix: str) -> Finding:
        return _finding("bad-variable", severity, summary, explanation, fix)

    if flags := [flag[0] for word in FLAG.findall(variables.get("XLA_FLAGS", "")) if (flag := TPU_FLAG.match(word))]:
        summary = f"XLA_FLAGS holds TPU flags: {' '.join(flags[:6])}"
        yield _finding(
            "bad-flag", "error", summary, "XLA aborts on a flag that it does not know.", "move them to LIBTPU_INIT_ARGS"
        )
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if variables.get(name) and not _PLATFORMS.issuperset(variables[name].split(",")):
            yield fault(
                "warning",
                f"{name} names a platform that does not come with JAX, or an empty one",
                "Unless a plug-in brings it, JAX raises at its first computation.",
                "use cpu, cuda, rocm or tpu, in lower case and with no spaces",
            )
    for name in sorted(FRACTIONS):
        if variables.get(name) and not re.fullmatch(r"\s*[\d.eE-]+\+?\s*", variables[name]):
            yield fault("error", f"{name} is not a number", "The GPU backend raises.", "give a share, such as 0.9")
    if variables.keys() >= FRACTIONS:
        summary = "XLA_CLIENT_MEM_FRACTION and XLA_PYTHON_CLIENT_MEM_FRACTION are both set"
        yield fault("error", summary, "The GPU backend raises.", "keep the first")
    preallocate = variables.get("XLA_PYTHON_CLIENT_PREALLOCATE", "")
    if preallocate.lower() in ("false", "no", "off", "n", "f") and preallocate not in ("false", "False"):
        yield fault(
            "warning", f"XLA_PYTHON_CLIENT_PREALLOCATE={preallocate} leaves preallocation on", "", "set it to false"
        )
    if variables.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower() not in _ALLOCATORS:
        yield fault(
            "error",
            "XLA_PYTHON_CLIENT_ALLOCATOR names no allocator",
            "The GPU backend raises.",
            f"use one of {', '.join(_ALLOCATORS)}",
        )
    if variables.get("JAX_FORCE_TPU_INIT", "").lower() in ("0", "false"):
        yield fault("warning", "JAX_FORCE_TPU_INIT is on with any value, 0 too", "", "unset it")


def check_variables(variables: Variables, jax: tuple[int, ...]) -> list[Finding]:
    return [*_values(variables), *_cluster(variables, jax), *_proxies(variables), *_unread(variables, jax)]
