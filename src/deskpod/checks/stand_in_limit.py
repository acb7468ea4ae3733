"""`stand-in-limit`: the job failed because the CPU, or a dry run, stands in for the pod.

It is an error with exit status 2, since it says nothing about the job. XLA and JAX give these failures no type of
their own, so they are known by their messages. Those count only if the job has not raised the error itself.
"""

import re

from deskpod.analysis import Failure, Finding, History, Kind, explains_failure, places
from deskpod.analysis.failures import LOST_CONTACT, first_line
from deskpod.pods.pod import JOB_NAME

KIND = Kind("stand-in-limit", "error", "This is a limit of running on a CPU. It says nothing about the job on a pod.")

_ABOUT_VALUES = ("AssertionError", "ZeroDivisionError", "FloatingPointError", "OverflowError", "StatisticsError")
_NEVER_ABOUT_VALUES = re.compile(r"(Name|UnboundLocal|Attribute|Import|ModuleNotFound|Type|Syntax|NotImplemented)Error")
_LESS_MEMORY = (
    "all hosts share this machine's memory: run a smaller model or batch, or use --dry for large arrays on devices"
)
_LIMITS = [  # what the error says, what it means, and what to do
    (
        r"Only interpret mode is supported on CPU|Pallas cannot interpret this kernel",
        "a Pallas kernel cannot be interpreted on the CPU",
        "check it without running it: --dry --compile. With --platform cpu the job takes its CPU branch",
    ),
    (
        r"not found for platform '?cpu|No (?:FFI handler )?registered .*(?:Host|cpu)"
        r"|UNIMPLEMENTED.*(?:CPU|Cpu|Gloo|Host)"
        r"|(?:not supported|[Uu]nsupported|not implemented) (?:on|by) (?:the |XLA:)?CPU"
        r"|is not supported by \w+ on CPU|was exported for platforms .* used on .*cpu"
        r"|Unknown datatype in|Unsupported reduction kind|Unsupported TPU device kind"
        r"|A host-local transfer was requested",
        "the job uses an operation that the CPU lacks",
        "check it without running it: --dry --compile. Or give the job a CPU branch, and add --platform cpu",
    ),
    (
        r"cuDNN (?:is not detected|not found)|SystemError: nanobind::detail::nb_func_error_except",
        "the job needs one of NVIDIA's libraries, such as cuDNN, which work only with a GPU",
        'choose a portable implementation for this check, such as implementation="xla", or add --platform cpu',
    ),
    (
        r"Too many open files|can't start new thread|pthread_create.*failed",
        "this machine ran out of files or threads",
        "run fewer hosts or devices, or raise ulimit -n and ulimit -u",
    ),
    (
        r"RESOURCE_EXHAUSTED: Out of memory|std::bad_alloc|^_?(?:Array)?MemoryError",
        "this machine ran out of memory",
        _LESS_MEMORY,
    ),
    (
        LOST_CONTACT,
        "the CPU's collectives lost contact, with no fault of the job's to explain it",
        "run it again, on a less busy machine or with fewer hosts",
    ),
]
_WITHOUT_A_POD = (
    r"Unknown backend:? '?(?:tpu|gpu|cuda|rocm)"
    r"|(?:[.']Device' object has no|Unknown) attribute '?(?:coords|core_on_chip|num_cores|compute_capability)",
    "the job asks for an accelerator that this run does not stand in for",
    "name the pod that the job is for, as in --pod v4-32 or --pod h100-16",
)
# The whole names of packages, programs, files and libraries that only a machine with such devices has.
_ACCELERATORS_OWN = {
    "gpu": r"(transformer_engine(_jax)?|triton|jax_triton|cupy|pynvml|nvidia|cuda|cudnn|flash_attn(_jax)?|cutlass"
    r"|jax_cuda\d+_plugin|jax_plugins)|(.*/)?(nvidia-smi|nvcc|ptxas)|/(dev|proc/driver)/nvidia.*"
    r"|lib(cuda|cudart|cudnn|cublas|cufft|cusolver|cusparse|nccl|nvidia-ml|nvrtc)\.so[\d.]*",
    "tpu": r"(libtpu|tpu_info|cloud_tpu_diagnostics)|libtpu\.so|(.*/)?tpu-info|/dev/(accel|vfio).*",
}
_NOT_HERE = "check that branch on the pod. With --platform cpu the job takes its CPU branch"


def _limits(run: History) -> list[tuple[str, str, str]]:
    platform = run.manifest.pod.posed_platform
    if not platform:
        return [*_LIMITS, _WITHOUT_A_POD]
    unresolved = rf"(?i:resol|getaddrinfo|not known|dns).*{JOB_NAME}-worker|{JOB_NAME}-worker.*(?i:resol|not known)"
    return [
        # What a TPU lacks too is no limit of ours.
        *(limit for limit in _LIMITS if platform == "gpu" or "cuDNN" not in limit[0]),
        *[(r"has no attribute '(?:coords|core_on_chip)'", "a GPU's place is not imitated", _NOT_HERE)]
        * (platform == "gpu"),
        (unresolved, "native code cannot find the pod's machines by name", "pass it socket.gethostbyname(name)"),
    ]


def _needs_the_accelerators_software(run: History, failure: Failure) -> bool:
    raised, platform = failure.raised, run.manifest.pod.posed_platform
    if not raised or not platform:
        return False
    return bool(re.fullmatch(_ACCELERATORS_OWN[platform], raised.lacks)) or raised.type.startswith("NVMLError")


@explains_failure(order=50)
def explain_cpu_limit(run: History, failure: Failure) -> Finding | None:
    if run.manifest.watched or (failure.raised and failure.raised.is_jobs_own):
        return None
    if _needs_the_accelerators_software(run, failure):
        summary = f"the job's branch for a {run.manifest.pod.platform.upper()} needs software that this machine lacks"
        return failure.finding(KIND, summary, evidence=first_line(failure.text), fix=_NOT_HERE)
    if failure.state.exit and failure.state.exit.for_memory:
        return failure.finding(KIND, "this machine ran out of memory, and killed a host", evidence="", fix=_LESS_MEMORY)
    for pattern, meaning, fix in _limits(run):
        if match := re.search(f"^.*(?:{pattern}).*$", failure.text, re.MULTILINE):
            return failure.finding(KIND, meaning, evidence=match[0].strip()[:300], fix=fix)
    return None


@explains_failure(order=80)
def explain_placeholder(run: History, failure: Failure) -> Finding | None:
    """In a dry run, the job may have failed because it read zeros in place of its results."""
    raised, read = failure.raised, failure.state.placeholder_read
    in_jax = any(f.origin == "jax" and not re.search(r"tree(_util)?\.py$", f.file) for f in failure.stack.frames)
    if (
        raised is None
        or read is None
        or in_jax
        or raised.is_unrelated_to_values
        or _NEVER_ABOUT_VALUES.fullmatch(raised.type)
    ):
        return None
    # Placeholders are the same everywhere, and a job that looks at values on one host does so on host 0.
    if raised.type not in _ABOUT_VALUES and 0 not in failure.hosts:
        return None
    first_read = places.at(run, failure.state.stack(read.stack), failure.hosts, "the first comes from here")
    return failure.finding(
        KIND,
        "the job failed after it had read values that are not real",
        locations=[*failure.locations[:1], *first_read, *failure.locations[1:]],
        evidence=f"{failure.summary}\n{failure.evidence}".rstrip("\n"),
        explanation="A dry run gives zeros for what it does not compute. That may be the cause, or the job may have a "
        "fault.",
        fix="run a small form of the job without --dry, to see which",
    )


@explains_failure(order=81)
def explain_sandbox(run: History, failure: Failure) -> Finding | None:
    """In a dry run, a shell script or a child program may have failed because the sandbox refused its writes."""
    is_refused = not failure.raised and re.search(r"Permission denied|Operation not permitted", failure.text)
    if not run.manifest.dry_hosts or not (
        is_refused or (failure.raised and failure.raised.type == "CalledProcessError")
    ):
        return None
    return failure.finding(
        KIND,
        "a program that the job runs failed, perhaps because a dry run lets it write nothing",
        evidence=f"{failure.summary}\n{failure.evidence}".rstrip("\n"),
        explanation="Only the writes of Python, without -I or -S, can be diverted. The system refuses others, and the "
        "network.",
        fix="leave out the redirection or the step that writes; the record keeps each host's output",
    )
