"""A run is clean only if the job was checked and went well, and a job that is over ends."""

import subprocess
import sys

import pytest

from deskpod.cli.watch_command import interpreter_flags
from deskpod.findings import Progress
from deskpod.launcher.output import HeldLines, LineSplitter
from deskpod.reporting import drill_log

IN_A_CHILD = """
    import multiprocessing, os, signal
    import jax, jax.numpy as jnp
    def work():
        {child}
    if __name__ == "__main__":
        {parent}
        child = multiprocessing.get_context("spawn").Process(target=work)
        child.start()
        child.join()
    """


@pytest.mark.parametrize(
    ("parent", "child", "says"),
    [
        ("pass", "pass", "never calls jax.distributed.initialize() or uses a device"),
        ("pass", "jnp.ones(2).sum()", "in a child process that never calls"),
        ("jax.distributed.initialize()", "jnp.ones(2).sum()", "in a child process that never calls"),
        ("jax.devices()", "jax.distributed.initialize()", "its parent had used JAX first"),
        ("pass", "jax.distributed.initialize('localhost:1', 7, 5)", "a count or a rank that is not this run's"),
        ("pass", "jax.distributed.initialize(); os.kill(os.getpid(), signal.SIGKILL)", "vanished"),
    ],
)
def test_run_that_has_checked_nothing_does_not_pass(warm, parent, child, says):
    warm.job(IN_A_CHILD.format(parent=parent, child=child))
    outcome = warm.run("--hosts", "1" if "kill" in child else "2", "job.py")
    assert outcome.status == 2 and says in " ".join(outcome.report["problems"]), outcome.stderr
    assert "no fault found" not in outcome.stderr


@pytest.mark.parametrize("ending", ["ctypes.PyDLL(None).pause", "ctypes.PyDLL(None).abort"])
def test_status_stands_when_the_interpreter_cannot_shut_down(workspace, ending):
    workspace.job(
        f"""
        import ctypes
        from prelude import rank
        class Client:
            __del__ = staticmethod({ending})
        client = Client()
        left_open = open(f"result-{{rank}}", "w")
        left_open.write("kept")
        """
    )
    outcome = workspace.run("job.py")
    assert (outcome.status, outcome.kinds, outcome.report["run"]["ending"]) == (0, [], "finished"), outcome.stderr
    assert "interpreter" in " ".join(outcome.report["stand_in"] + outcome.report["not_checked"])
    assert (workspace.path / "result-1").read_text() == "kept"


@pytest.mark.parametrize("options", [(), ("--hosts", "4"), ("--separate-dirs",)])
def test_last_finalisers_can_still_write_files(workspace, options):
    workspace.job(
        f"""
        import os, sys
        from prelude import rank
        class Saver:
            def __del__(self, open=open, stat=os.stat, name=f"{workspace.path}/result-{{rank}}"):
                with open(name, "wb") as file:
                    file.write(b"kept")
                stat(name)
        sys.saver = Saver()  # so that it goes after every module
        """
    )
    outcome = workspace.run(*options, "job.py")
    assert outcome.status == 0
    assert "Traceback" not in outcome.stderr
    assert (workspace.path / "result-1").read_text() == "kept"


def test_branch_on_the_platform_is_said_and_printing_it_is_not(warm):
    warm.job(
        """
        from prelude import jax
        print(jax.default_backend())
        platform = jax.devices()[0].platform
        if platform == "tpu":
            raise NotImplementedError
        """
    )
    outcome = warm.run("job.py")
    assert outcome.status == 0 and 'at job.py:3 the job was told "cpu"' in outcome.report["not_checked"][-1]


@pytest.mark.parametrize(("output", "shown"), [("none", ""), ("1", "[1] host 1\n"), ("0", "[0] host 0\n")])
def test_output_of_chosen_hosts(warm, output, shown):
    warm.job("from prelude import rank\nprint('host', rank)")
    outcome = warm.run("--output", output, "--out", "record", "job.py")
    assert (outcome.status, outcome.stdout) == (0, shown)
    assert "host 1" in (warm.path / "record/host-1.log").read_text()


@pytest.mark.quick
@pytest.mark.parametrize("output", ["2", "some", "1-"])
def test_output_of_no_such_host_is_refused(warm, output):
    warm.job("")
    outcome = warm.run("--output", output, "job.py")
    assert outcome.status == 2 and "output" in outcome.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("one", "other", "lines"),
    [
        ("I0102 10:00:00.1 14 a.py:3] [process=0] 0.5 s", "I0102 10:00:01.7 15 a.py:3] [process=1] 0.7 s", 1),
        ("[2026-01-02 10:00:00,252][main] loss 0.5", "[2026-01-02 10:00:00,301][main] loss 0.5", 1),
        ("4/4 - 3s - 711ms/step - loss: 0.8", "4/4 - 2s - 714ms/step - loss: 0.8", 1),
        ("I0102 10:00:00.1 14 a.py:3] loss 0.5", "I0102 10:00:00.1 14 a.py:3] loss 0.7", 2),
        ("I0102 10:00:00.1 14 a.py:3] full", "E0102 10:00:00.1 14 a.py:3] full", 2),
    ],
)
def test_log_lines_merge_unless_their_message_differs(one, other, lines):
    held = HeldLines()
    held.add(0, True, one, 0)
    held.add(1, True, other, 0)
    assert len(held) == lines and held.first().text == one


@pytest.mark.quick
def test_long_line_stays_whole():
    line, splitter = "x" + "\u00e9" * 100_000, LineSplitter()
    content = f"{line}\n".encode()
    assert [text for at in range(0, len(content), 4096) for text in splitter.feed(content[at : at + 4096], 0)] == [line]


@pytest.mark.quick
def test_file_that_is_not_executable_is_called_that(warm):
    warm.write("train.sh", "true")
    outcome = warm.run("--", "./train.sh")
    assert outcome.status == 2 and "is not executable" in outcome.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("-um deskpod watch -m x", "-u"),
        ("-BOOmdeskpod watch", "-B -O -O"),
        ("-X dev -Werror -uW ignore -m deskpod", "-X dev -W error -u -W ignore"),
        ("--check-hash-based-pycs never /bin/deskpod -u", "--check-hash-based-pycs never"),
    ],
)
def test_interpreter_flags(words, flags):
    assert interpreter_flags(words.split()) == flags.split()


def test_watch_starts_with_flags_run_together(workspace):
    workspace.write("job.py", "import sys; print(sys.flags.optimize)")
    command = [sys.executable, "-uOm", "deskpod", "watch", "job.py"]
    assert subprocess.run(command, cwd=workspace.path, capture_output=True, text=True, timeout=60).stdout == "1\n"


def test_restart_says_where_it_resumed(workspace):
    workspace.job(
        """
        import os
        from jax.experimental.multihost_utils import sync_global_devices
        from prelude import jax, np, rank, x
        @jax.jit
        def train(x):
            return x.sum()
        first = int(np.load("step.npy")) if os.path.exists("step.npy") else 0
        for step in range(first, 8):
            float(train(x))
            if step % 3 == 2:
                if rank == 0:
                    np.save("step.npy", step + 1)
                sync_global_devices("saved")
        """
    )
    outcome = workspace.run("--kill", "0@train:6", "--restart", "job.py")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    resumed, whole = outcome.report["drills"][-2:]
    assert resumed == "it resumed from step.npy, saved after launch 3 of `train`, and so lost 2 of 5 launches"
    assert float(whole.split()[-2]) > outcome.report["run"]["seconds"]


def test_restart_that_reads_files_of_two_ages_is_not_said_to_resume_from_the_newer():
    saved = {"settings.json": 0, "ckpt_2": 2, "ckpt_4": 4, "ckpt_8": 8, "index.json": 8}
    before = Progress(0.0, {"train": 10}, saved={f"/job/{name}": {"train": launch} for name, launch in saved.items()})

    def said(*read):
        after = Progress(0.0, {"train": 1}, read=[f"/job/{name}" for name in read])
        return "".join(drill_log._resumption(before, after, False, "/job", {}))

    assert said("settings.json", "ckpt_2", "ckpt_4", "ckpt_8", "index.json") == (
        "it resumed from ckpt_8, saved after launch 8 of `train`, and so lost 2 of 10 launches"
    )
    assert said("settings.json", "index.json", "ckpt_4") == (
        "it resumed from index.json, saved after launch 8 of `train`, or from ckpt_4, saved after launch 4. "
        "It read both, and so lost 2 to 6 of 10 launches"
    )


@pytest.mark.parametrize(("end", "status"), [("os.kill(os.getpid(), 9)", 2), ("os._exit(0)", 0), ("pass", 0)])
def test_death_behind_a_pipe(workspace, end, status):
    workspace.job(f"import os, prelude\n{end}")
    outcome = workspace.run("--hosts=1", "--", "sh", "-c", f"{sys.executable} job.py | cat")
    assert (outcome.status, any("vanished" in what for what in outcome.report["problems"])) == (status, bool(status))


@pytest.mark.parametrize(
    ("job", "severity"),
    [
        ("try:\n    {}['rate']\nfinally:\n    os._exit(0)", "error"),
        ("try:\n    {}['rate']\nfinally:\n    sys.exit(0)", "error"),
        ("threading.excepthook = print\nthreading.Thread(target=lambda: x.reshape(3)).start()", "error"),
        ("threading.Thread(target=lambda: sys.exit(1)).start()", "warning"),
        ("atexit.register(lambda: sys.exit('the last save has failed'))", "error"),
    ],
)
def test_failure_that_leaves_the_status_at_0(warm, job, severity):
    warm.job(f"import atexit, os, sys, threading\nfrom prelude import x\n{job}")
    findings = warm.run("job.py").report["findings"]
    assert [(each["kind"], each["severity"]) for each in findings] == [("host-exception", severity)]


@pytest.mark.parametrize(
    "job",
    [
        "try:\n    {}['rate']\nexcept KeyError:\n    sys.exit(0)",
        "try:\n    {}['rate']\nexcept KeyError:\n    pass\nfinally:\n    sys.exit(0)",
        "try:\n    raise TimeoutError('preempted')\nfinally:\n    sys.exit(0)",
        "try:\n    {}['rate']\nexcept KeyError:\n    try:\n        pass\n    finally:\n        sys.exit(0)",
        "try:\n    next(iter([]))\nfinally:\n    sys.exit(0)",
    ],
)
def test_exit_with_0_after_an_exception_that_is_meant(warm, job):
    warm.job(f"import sys, prelude\n{job}")
    assert warm.run("job.py").status == 0
