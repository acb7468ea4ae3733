"""`explain` on whole logs: runs, clean-up, and who is blamed. The logs and answers are a model's."""

import json
import random

import pytest
from test_explain import ECHO, EXAMPLES, TRACEBACK, of_text

from deskpod.logs import decoding
from deskpod.logs.explanation import explain
from deskpod.messages.table import rules

pytestmark = pytest.mark.quick

STACK = TRACEBACK.rpartition("\n")[0]
CAUGHT = 'Traceback (most recent call last):\n  File "/a.py", line 1, in f'
STEPS = "step 1 loss 2.0\nstep 2 loss 1.0\nstep 3 loss 0.5\n"
OPENING = "reading the settings from base.yaml\nthe model has 120M parameters\n"
CLEANUPS = [
    EXAMPLES["pathways-leaves"][0],
    EXAMPLES["ray-stops"][0],
    "wandb: Run summary:\n" + "wandb:   some figure 1.0\n" * 600,
    f"wandb: Synced 3 files\nException in thread Net:\n{CAUGHT}\nBrokenPipeError: [Errno 32] Broken pipe",
    "Training complete",
    "Peak buffers:\n" + "\tBuffer 1:\n\t\tSize: 8B\n" * 400,
    OPENING,  # as from a slow host, or an epilogue
    EXAMPLES["registered-twice"][0],
    STEPS * 200,  # flushed at the exit
    "2026-01-05 08:00:00 step 1 loss 2.0\n2026-01-05 09:00:00 step 2 loss 1.0",
    "INFO 01-05 08:00:00 prefetched batch 11 in 0.2 s\nINFO 01-05 08:00:01 prefetched batch 12 in 0.2 s",
]


def dies_of(error, script="train.py"):
    return f"{STACK.replace('train.py', script)}\n{error}\n"


def exited(tasks, code):
    return f"srun: error: a: tasks {tasks}: Exited with exit code {code}\n"


def timed(day, text):
    return "".join(f"INFO 03-{day:02} 10:00:0{n} {line}\n" for n, line in enumerate(text.splitlines()))


def diagnosis_of(tmp_path, text):
    (tmp_path / "job.log").write_text(text)
    return explain([str(tmp_path / "job.log")])[0]


@pytest.mark.parametrize("seed", range(30))
def test_nothing_in_the_cleanup_outranks_or_undoes_a_failure(tmp_path, seed):
    rng = random.Random(seed)
    cleanup = rng.sample(CLEANUPS, rng.randint(1, 4))
    if OPENING in cleanup or CLEANUPS[7] in cleanup:  # with steps or an ending after it, that is another run
        cleanup.sort(key=lambda text: text in (OPENING, CLEANUPS[7]))
    # The frames of `python -m` show that nothing has caught it.
    death = dies_of("KeyError: 'labels'").replace(
        "\n", '\n  File "<frozen runpy>", line 1, in _run_module_as_main\n', 1
    )
    finding = of_text(tmp_path, OPENING + STEPS + death + "\n".join(cleanup) + "\n")
    assert finding.evidence == "KeyError: 'labels'", cleanup


@pytest.mark.parametrize("chunk", [decoding.CHUNK, 256])
@pytest.mark.parametrize(
    ("runs", "last"),
    [
        ([OPENING + dies_of("KeyError: 1"), OPENING + dies_of("NameError: b")], "NameError"),
        ([dies_of("KeyError: 1"), dies_of("NameError: b")], "NameError"),
        ([OPENING + dies_of("KeyError: 1"), OPENING + STEPS], None),
        ([timed(1, OPENING) + dies_of("KeyError: 1"), timed(2, OPENING)], None),
        ([timed(1, OPENING) + dies_of("KeyError: 1"), timed(2, OPENING) + "a\n", timed(3, OPENING) + ECHO], "Termin"),
        ([OPENING + EXAMPLES["requeued"][0] + "\n", OPENING + STEPS + EXAMPLES["time-limit"][0]], "TIME LIMIT"),
        ([OPENING + dies_of("KeyError: 1"), OPENING + "Done\n"], None),
        ([EXAMPLES["requeued"][0] + "\n", dies_of("KeyError: 1")], "KeyError"),
        ([dies_of("KeyError: 1"), EXAMPLES["starting"][0] + "\n" + STEPS], None),
    ],
)
def test_the_last_run_is_the_one_asked_about(tmp_path, monkeypatch, chunk, runs, last):
    monkeypatch.setattr(decoding, "CHUNK", chunk)
    monkeypatch.setattr("deskpod.logs.pastes.LARGEST", chunk)
    diagnosis = diagnosis_of(tmp_path, "".join(runs))
    assert len(diagnosis.earlier_runs) == len(runs) - 1
    assert runs[0].splitlines()[-1] in diagnosis.earlier_runs[0]
    assert last in diagnosis.findings[0].evidence if last else not diagnosis.findings


@pytest.mark.parametrize(
    "later",
    [
        OPENING + STEPS + ECHO,  # another host's log, put after it
        "srun: error: a: task 1: Exited with exit code 1\n" + OPENING + STEPS,
        dies_of("ValueError: empty") + "srun: error: a: tasks 0-1: Exited with exit code 1\n",
        OPENING + dies_of("FileNotFoundError: no checkpoint", "evaluate.py"),
        dies_of("jax.errors.JaxRuntimeError: UNKNOWN: a peer is gone"),
        dies_of(EXAMPLES["relayed"][0]),
    ],
)
def test_what_follows_from_a_failure_is_no_other_run(tmp_path, later):
    diagnosis = diagnosis_of(tmp_path, OPENING + dies_of("KeyError: 1") + later)
    assert diagnosis.findings[0].evidence.startswith("KeyError: 1") and not diagnosis.earlier_runs


@pytest.mark.parametrize(
    "earlier",
    [
        f"skipped: {EXAMPLES['fetch'][0]}",
        'WARNING: no fast tokenizer\nTraceback (most recent call last):\n  File "/a.py", line 1, in f\nOSError: none',
    ],
)
def test_error_that_was_caught_is_not_the_cause_of_another(tmp_path, earlier):
    assert of_text(tmp_path, f"{earlier}\nloading\n" + dies_of("IndexError: 3")).evidence == "IndexError: 3"


def test_import_that_a_module_can_do_without_is_no_death(tmp_path):
    optional = "ERROR:root:no wandb\n" + dies_of("ModuleNotFoundError: No module named 'wandb'", "logs.py")
    diagnosis = diagnosis_of(tmp_path, f"{optional}{EXAMPLES['absent-backend'][0]}\n{dies_of('KeyError: 1')}")
    assert (diagnosis.findings[0].evidence, diagnosis.earlier_runs) == ("KeyError: 1", [])


def test_long_chain_of_handled_errors_ends_in_the_failure(tmp_path):
    handled = [f"{CAUGHT}\nFileNotFoundError: '{'/a' * depth}'\n" for depth in range(1, 7)]
    chain = "\nDuring handling of the above exception\n\n".join([*handled, dies_of("OSError: [Errno 5] /a")])
    assert of_text(tmp_path, chain).evidence.startswith("OSError")


@pytest.mark.parametrize("failure", ["job 3 exited with status 1", f"ERROR:root:failed\n{CAUGHT}\nOSError: gone"])
def test_script_that_says_it_has_finished_undoes_nothing(tmp_path, failure):
    assert of_text(tmp_path, f"{STEPS}{failure}\nJob finished\n")


def test_requeued_job_that_only_its_output_shows_to_have_finished(tmp_path):
    (tmp_path / "job.out").write_text(f"{OPENING}{STEPS}{OPENING}{STEPS}Training complete\n")
    (tmp_path / "job.err").write_text(EXAMPLES["requeued"][0])
    assert explain([str(tmp_path)])[0].ok


def test_credentials_are_masked_before_a_line_is_cut(tmp_path):
    for length in range(110, 200, 5):
        error = f"OSError: {'x' * length} postgres://me:hunter2hunter2@db/a ['--token', 'hunter2hunter2']"
        assert "hunter" not in repr(diagnosis_of(tmp_path, dies_of(error) + dies_of(f"Key{error}")))


def test_caught_error_gets_the_frames_above_its_handler_and_the_librarys_line(tmp_path):
    inner = 'Traceback (most recent call last):\n  File "/v/site-packages/a/b.py", line 7, in get\nKeyError: 1\n'
    finding = of_text(tmp_path, f"{inner}\nThe above exception was the direct cause\n\n{dies_of('KeyError: one')}")
    assert [place.line for place in finding.locations] == [4, 9, 7] and "above" not in finding.fix


def test_last_of_two_caught_errors_is_the_cause_if_work_went_on_between(tmp_path):
    def logged(error):
        return f"2026-01-05 08:00:00,100 - ERROR - {CAUGHT}\n{error}\n"

    work = "".join(f"2026-01-05 08:00:00,100 - INFO - reading {name}\n" for name in "abcdefghijklmnopqrst")
    first, last = logged("KeyError: 'rate'"), logged("TypeError: make() got an unexpected keyword argument 'fast'")
    assert "make does not take fast" in of_text(tmp_path, first + work + last).summary
    finding = of_text(tmp_path, first + last)
    assert "'rate'" in finding.summary and "fast" not in finding.summary + finding.fix


def test_kill_long_after_a_caught_error_is_the_cause(tmp_path):
    caught = "E0105 08:00:00.1 7 client.cc:7] RESOURCE_EXHAUSTED: Out of memory while trying to allocate 99 bytes.\n"
    work = "".join(f"case {name} passes\n" for name in "abcdefghijklmnopqrst")
    killed = "job.sh: line 2: 7 Killed  python a.py\nslurmstepd: error: Detected 1 oom-kill event(s).\n"
    assert of_text(tmp_path, caught + work + killed).kind == "host-out-of-memory"


def test_failed_set_up_tool_is_the_cause_only_of_a_missing_package(tmp_path):
    conda = 'Traceback (most recent call last):\n  File "/c/bin/conda", line 2, in <module>\nKeyError: 1\n'
    assert "rate" in of_text(tmp_path, conda + dies_of("KeyError: 'rate'")).summary
    assert "KeyError: 1" in of_text(tmp_path, conda + dies_of("ModuleNotFoundError: No module named 'jax'")).evidence


def test_many_threads_error_leaves_room_for_a_later_one(tmp_path):
    def failed(call):
        line = "E0105 08:00:00.1 {} client.cc:7] Execution of replica 0 failed: INTERNAL: {} failed: status={}\n"
        return "".join(line.format(thread, call, len(call)) for thread in range(4))

    work = "".join(f"case {name} passes\n" for name in "abcdefghijklmnopqrst")
    text = failed("cusolverPotrf") + work + failed("cublasMatmul") + exited("0-3", 1)
    assert "a call of cublasMatmul" in of_text(tmp_path, text).summary


@pytest.mark.parametrize("seed", range(3))
def test_fatal_line_is_a_failure_whatever_harmless_words_it_has(tmp_path, seed):
    quiet = [
        name for name, rule in rules().items() if rule.role in ("harmless", "cleanup") and name != "filtered-frames"
    ]
    for name in random.Random(seed).sample(quiet, 8):
        words = EXAMPLES[name][0].splitlines()[0]
        assert of_text(tmp_path, f"F0105 08:00:00.1 7 env.cc:93] Check failed: {words}\n").severity == "error", name


def test_no_line_is_lost_to_a_table(tmp_path):
    for row in ("{:<30}{:>20}{:>20}", "{:_<30}:{:_>20}:{:_>18}x"):
        rows = "".join(row.format(name, "1", "2") + "\n" for name in ("load", "pack", "sort", "write", "check"))
        assert "optax" in of_text(tmp_path, rows + "ModuleNotFoundError: No module named 'optax'\n").summary


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        (dies_of("KeyError: 1") + f"{exited('3', 1)}srun: error: a: tasks 0-2: Terminated", [3]),
        (dies_of("KeyError: 1") + f"{exited('3', 1)}{exited('0-2', 1)}", []),
        (dies_of("KeyError: 1") * 2 + f"{exited('1', 1)}{exited('0', 1)}", [0, 1]),
        ("process 0 of 8\n" + dies_of("KeyError: 1"), []),
        (dies_of("KeyError: 1") + f"{exited('0', 1)}", []),
        (f"{exited('2', 3)}{EXAMPLES['cancelled'][0]}\nsrun: error: a: task 0: Terminated", [2]),
    ],
)
def test_host_is_blamed_only_on_evidence(tmp_path, text, hosts):
    finding = of_text(tmp_path, text)
    assert (finding.kind, finding.hosts) == ("unknown", hosts)


PASS = "#1  0x20 in xla::Folding::Run(xla::HloModule*) ()\n#2  0x30 in xla::HloPassPipeline::Run(xla::HloModule*) ()"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (dies_of("ModuleNotFoundError: No module named 'job'"), ["your own", "python -m"]),
        (dies_of("ModuleNotFoundError: No module named 'optax'"), ["pip", "PYTHONPATH"]),
        (dies_of(EXAMPLES["older-runtime"][0]), ["libtpu", "Pathways", "up to version 7"]),
        (EXAMPLES["pathways-client"][0] + "\n" + dies_of(EXAMPLES["older-runtime"][0]), ["Pathways server is older"]),
        (dies_of(f"XlaRuntimeError: Out of memory while trying to allocate {1 << 41} bytes."), ["no device has"]),
        (dies_of("TypeError: save() got multiple values for keyword argument 'x'"), ["x twice", "**"]),
        (dies_of("SolverError: Too many steps. Try raising `limit`.\n\n-----\nmore"), ["says: Try raising `limit`"]),
        (dies_of("ImportError: libc.so.6: version `GLIBC_2.38' not found (required by a.so)"), ["a.so", "build it"]),
        (dies_of("ValueError: array must not contain infs or NaNs"), ["mask", "JAX_DEBUG_NANS"]),
        (dies_of("TypeError: '>' not supported between instances of 'NoneType' and 'float'"), ["is None"]),
        (dies_of("RuntimeError: TPU initialization failed: No TPU devices found after filtering"), ["VISIBLE_CHIPS"]),
        (dies_of("XlaRuntimeError: ptxas does not support CC 6.1"), ["6.1", "CUDA 12"]),
        (EXAMPLES["failed-cd"][0] + "\n" + dies_of("FileNotFoundError: 'a.yaml'"), ["cd has failed", "set -e"]),
        (dies_of("XlaRuntimeError: INTERNAL: CpuCallback error: KeyError: 1"), ["calls back"]),
        (dies_of(EXAMPLES["array-too-large"][0]), ["too large", "sharded"]),
        (dies_of("NcclError: ncclCommInitRank: ncclRemoteError"), ["sets up", "NCCL_DEBUG"]),
        (
            dies_of("OSError: Forbidden: b/data/o\nme@a.example does not have storage.objects.get access"),
            ["storage.objects.get"],
        ),
        (EXAMPLES["native-assertion"][0] + "\n" + ECHO, ["blocks.cc:88", "rows % 4"]),
        (f"{EXAMPLES['backtrace'][0]}\n{PASS}", ["in the pass Folding", "deskpod reduce"]),
        ("#0  0x10 in pthread_cond_wait () from /lib/libc.so.6", ["waits", "py-spy"]),
        (dies_of(EXAMPLES["runtime-check"][0]), ["different numbers of devices"]),
        (dies_of("NameError: name 'rate' is not defined"), ["define or import rate"]),
        (f"CMake Error at CMakeLists.txt:2 (message):\n  too old\n{dies_of(EXAMPLES['relayed'][0])}", ["too old"]),
        (f"{STEPS}{EXAMPLES['time-limit'][0]}", ["progress: `step 3"]),
    ],
)
def test_advice_is_as_sure_as_the_evidence(tmp_path, text, words):
    finding = of_text(tmp_path, text)
    said = f"{finding.summary} {finding.explanation} {finding.fix}"
    assert [word for word in words if word not in said] == [], said


@pytest.mark.parametrize(
    "noise",
    [
        "*** Begin stack trace ***\n\tPy_Exit\n\tPyErr_GivenException\n*** End stack trace ***",
        EXAMPLES["orbax-remarks"][0],
        "2026-01-05 08:00:00,100 - WARNING - [absl] No steps found in /runs/1, so the job starts afresh",
        '--- Logging error ---\nTraceback (most recent call last):\n  File "/a.py", line 1, in emit\nTypeError: a',
        *CLEANUPS[:4],
    ],
)
def test_healthy_log_gets_no_finding(tmp_path, noise):
    assert not diagnosis_of(tmp_path, f"{OPENING}{STEPS}{noise}\n").findings


def test_profile_that_lists_an_error_class_is_no_failure(tmp_path):
    names = ["BrokenProcessPool", "UnexpectedTracerError", "ShardingTypeError", "DatasetNotFoundError"]
    rows = "".join(f"      3/1    0.000    0.000    0.000    0.000 errors.py:59({name})\n" for name in names)
    assert not diagnosis_of(tmp_path, STEPS + rows).findings


@pytest.mark.parametrize(("reader", "says"), [("report", "kept from the tracing of step"), ("step", "NumPy is given")])
def test_tracer_that_is_read_after_its_trace_has_leaked(tmp_path, reader, says):
    log = (
        'Traceback (most recent call last):\n  File "/a.py", line 9, in <module>\n'
        f'  File "/a.py", line 5, in {reader}\n'
        "jax.errors.TracerArrayConversionError: The numpy.ndarray conversion method was called on traced array\n"
        "The error occurred while tracing the function step at /a.py:2 for jit.\n"
    )
    assert says in of_text(tmp_path, log).summary


@pytest.mark.parametrize(
    ("line", "has_ended"),
    [
        (':::MLLOG {"key": "run_stop", "metadata": {"status": "success"}}', True),
        (':::MLLOG {"key": "run_stop", "metadata": {"status": "aborted"}}', False),
        ("[rank 0] Done Training", True),
        ("Done loading", False),
        ("[run] exit=0", True),
    ],
)
def test_ending_is_known(tmp_path, line, has_ended):
    (tmp_path / "job.log").write_text(f"{STEPS}{line}\n")
    assert explain([str(tmp_path / "job.log")])[1] == has_ended


def test_frame_that_hosts_have_printed_at_once_is_shown_once_and_without_a_wrong_source(tmp_path):
    frames = "".join(f'  File "/a.py", line 5, in load\n    {source}\n' for source in ("x = a.b", "raise Odd(e)"))
    (place,) = of_text(tmp_path, f"Traceback (most recent call last):\n{frames}KeyError: 1\n").locations
    assert (place.line, place.source) == (5, "")


@pytest.mark.parametrize(
    "text",
    [
        dies_of("KeyError: 1") + STEPS + "Training complete\n",
        f"{STEPS}WARNING:root:no plot; ignoring\n{dies_of('KeyError: 1')}done\n",
        f"{STEPS}INFO:root:the probe said: Segmentation fault (core dumped)\ndone\n",
    ],
)
def test_death_that_the_job_may_have_got_past_is_an_error_only_with_another_sign(tmp_path, text):
    (finding,) = diagnosis_of(tmp_path, text).findings
    assert finding.severity == "warning" and "exit status" in finding.explanation
    for sign in (exited("0", 1), ECHO):
        assert not diagnosis_of(tmp_path, text + sign).ok


def test_work_between_two_deaths_is_told(tmp_path):
    finding = of_text(tmp_path, STEPS + dies_of("KeyError: 1") + STEPS + "Fatal Python error: Segmentation fault\n")
    assert finding.severity == "error" and "ends with `Fatal Python error" in finding.explanation


@pytest.mark.parametrize("line", ["episode 7 Killed 3 enemies", "MeanSquaredError: 0.02"])
def test_jobs_own_figures_are_no_failure(tmp_path, line):
    assert not diagnosis_of(tmp_path, f"{STEPS}{line}\n").findings


ENDED_BY_JAX = f"{EXAMPLES['told-to-end'][0]}\n"
MANY_STEPS = "".join(f"step {step} loss 0.5\n" for step in range(30))


def diagnosis_of_files(tmp_path, texts):
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return explain([str(tmp_path)])[0]


@pytest.mark.parametrize(("second", "hosts"), [("Training complete\n", None), (dies_of("NameError: b"), [0])])
def test_runs_that_each_host_has_appended_to_its_own_file(tmp_path, second, hosts):
    first = {0: ENDED_BY_JAX, 1: dies_of("KeyError: 1") + ENDED_BY_JAX}
    last = {0: second, 1: ENDED_BY_JAX if hosts else second}
    texts = {f"worker{host}.log": OPENING + STEPS + first[host] + OPENING + STEPS + last[host] for host in (0, 1)}
    diagnosis = diagnosis_of_files(tmp_path, texts)
    assert [finding.hosts for finding in diagnosis.findings] == ([hosts] if hosts else [])
    assert "KeyError" in diagnosis.earlier_runs[1]


@pytest.mark.parametrize(("opening", "errors"), [(OPENING * 2, 0), (OPENING, 1)])
def test_start_after_a_failure_in_a_shared_file_is_a_new_run_if_all_hosts_had_started(tmp_path, opening, errors):
    text = opening + STEPS + dies_of("KeyError: 1") + ENDED_BY_JAX + opening + STEPS + "Training complete\n"
    assert len(diagnosis_of(tmp_path, text).findings) == errors


@pytest.mark.parametrize(
    "text",
    [
        "##### Command execution on worker 1 failed with exit status 255.\n" + MANY_STEPS * 11 + "Training complete",
        f"{EXAMPLES['time-limit'][0]}\n{MANY_STEPS}Training complete",
        f"{EXAMPLES['requeued'][0]}\n" + "".join(f"0: {line}\n" for line in [*MANY_STEPS.split("\n"), "Done"]),
        f"ERROR upload failed\n{CAUGHT}\nOSError: reset\n" + '{"step": 1, "train_loss": 2}\n' * 3,
    ],
)
def test_what_the_job_has_worked_on_after_is_a_warning(tmp_path, text):
    assert [finding.severity for finding in diagnosis_of(tmp_path, text).findings] == ["warning"]


@pytest.mark.parametrize(
    "line",
    [
        "config: {'kill_signal': 'SIGKILL'}",
        "Registered faulthandler for SIGSEGV",
        "ConnectTimeout: 30",
        "srun: error: WARNING: Multiple leaf switches contain nodes",
    ],
)
def test_words_of_failure_in_a_setting_are_no_failure(tmp_path, line):
    assert diagnosis_of_files(tmp_path, {"job.log": f"{line}\n{STEPS}Done", "run.sh": "Killed\n"}).findings == []


BY_RUNPY = STACK.replace("\n", '\n  File "<frozen runpy>", line 1, in _run_module_as_main\n', 1)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (dies_of("zlib.error: invalid block"), "zlib.error"),
        (dies_of("__main__.main.<locals>.Diverged: nan"), "Diverged"),
        ('{\n  "log": "wandb"\n}\n' + dies_of("KeyError: 1"), "KeyError"),
        ('{"cells": 64}\n' + dies_of("KeyError: 1"), "KeyError"),
        (json.dumps({"message": "Uncaught", "exc_info": dies_of("KeyError: 1")}), "KeyError"),
        (f"{BY_RUNPY}\nModuleNotFoundError: No module named 'a'\n{STEPS}", "ModuleNotFound"),
        (f"WARNING could not find it\n{BY_RUNPY}\nKeyError: 1\n{STEPS}", "KeyError"),
        (f"ERROR failed\n{CAUGHT}\nKeyError: 1\nsaving step 20 to /20\nsaved step 20 in 4 s\n", "KeyError"),
        (json.dumps({"msg": "failed", "error": "RESOURCE_EXHAUSTED: Out of memory"}), "RESOURCE"),
        (exited(2, 1) + MANY_STEPS * 12 + "Job finished", "srun"),
        (STEPS + "worker 2 crashed with SIGSEGV", "SIGSEGV"),
        (STEPS + "run.sh: line 2: 42 Floating point exception(core dumped) python a.py", "Floating"),
    ],
)
def test_failure_is_not_lost(tmp_path, text, says):
    finding = diagnosis_of(tmp_path, text).findings[0]
    assert finding.severity == "error" and says in finding.evidence.partition("\n")[0]


@pytest.mark.parametrize(
    ("names", "hosts"),
    [
        (["rank0_node7.log", "rank1_node7.log"], [1]),
        (["multinode_4711_0.log", "multinode_4711_1.log"], [1]),
        (["slurm-100.out", "slurm-207.out"], []),
        (["slice0/worker0.log", "slice0/worker1.log", "slice1/worker0.log"], [2]),
    ],
)
def test_only_a_hosts_number_in_a_files_name_is_taken_for_one(tmp_path, names, hosts):
    texts = dict.fromkeys(names, STEPS) | {names[-1]: dies_of("KeyError: 1")}
    assert diagnosis_of_files(tmp_path, texts).findings[0].hosts == hosts


@pytest.mark.parametrize("text", ["LoRA rank 8/64\n", "".join(f"{step}: loss 0.5\n" for step in range(30))])
def test_other_numbers_are_no_hosts(tmp_path, text):
    assert "host" not in diagnosis_of(tmp_path, text + dies_of("KeyError: 1")).subject
