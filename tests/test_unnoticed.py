"""What deskpod replaces, starts or keeps in a host does not change what the job's own Python does."""

import gc
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
from harness import needs_jax

from deskpod.support import other_threads
from deskpod.support.supported_jax import OLDEST_FOR_NUMBERS

JOBS = {
    "mocked clock": """
        step = jax.jit(lambda x: x.sum())
        step(x)
        with mock.patch("time.time", side_effect=[10, 12]):
            began = time.time()
            step(x).block_until_ready()
            assert time.time() - began == 2
    """,
    "mocked files": """
        with mock.patch("builtins.open", mock.mock_open()) as opened, mock.patch("os.replace") as replaced:
            jax.jit(lambda x: x.max())(x)
        assert not opened.called and not replaced.called
    """,
    "own process group": """
        os.setpgrp()
        assert os.getpgid(0) == os.getpid()
    """,
    "clock in a config": """
        import yaml
        name = f"run-{time.time()}"
        assert yaml.unsafe_load(yaml.dump(time.time))() > 0
    """,
}


@pytest.mark.parametrize("job", JOBS)
def test_job_runs_as_without_deskpod(warm, job):
    warm.job("import os, time\nfrom unittest import mock\nfrom prelude import jax, x\n" + textwrap.dedent(JOBS[job]))
    outcome = warm.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr


@pytest.mark.parametrize("command", ["run", "watch"])
def test_blocked_signal_waits_for_the_job(workspace, command):
    workspace.job(
        """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
        os.kill(os.getpid(), signal.SIGALRM)
        time.sleep(0.2)
        print(signal.SIGALRM in signal.sigpending())
        """
    )
    assert "True" in workspace.deskpod(command, "job.py").stdout


def test_process_starts_another_with_its_own_method(workspace):
    workspace.job(
        """
        import multiprocessing

        class Loader(multiprocessing.get_context("spawn").Process):
            def work(self):
                print("worked")

            def run(self):
                multiprocessing.get_context("spawn").Process(target=self.work).start()

        if __name__ == "__main__":
            import prelude
            Loader().start()
        """
    )
    assert "worked" in workspace.run("--hosts=1", "job.py").stdout


def test_what_a_function_has_captured_is_finalised_under_numbers(workspace):
    needs_jax(OLDEST_FOR_NUMBERS)
    workspace.job(
        """
        from prelude import jax, rank, x

        class Trainer:
            rate = 2

            def fit(self):
                jax.jit(lambda x: x * self.rate)(x)

            def __del__(self):
                open(f"metrics-{rank}", "w").close()

        Trainer().fit()
        """
    )
    assert workspace.run("--numbers", "job.py").status == 0
    assert (workspace.path / "metrics-0").exists()


SAMPLED = """
import os, threading, time
from deskpod.record import frames
from deskpod.support import other_threads

main, has_slept = threading.get_ident(), []

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if threading.get_ident() != main and not has_slept:
            has_slept.append(True)
            time.sleep(0.002)

def descend(depth):
    Garbage()
    return descend(depth - 1) if depth else time.sleep(1e-4)

def sample():
    for _ in range(1500):
        has_slept.clear()
        list(frames.walk(other_threads.innermost_frame(main)))
        time.sleep(0)
    os._exit(0)

threading.Thread(target=sample).start()
while True:
    descend(400)
    time.sleep(1e-4)
"""


def test_looking_at_a_busy_thread_does_not_crash_it():
    assert subprocess.run([sys.executable, "-c", SAMPLED], timeout=120).returncode == 0


@pytest.mark.parametrize("look", [other_threads.innermost_frame, lambda _: other_threads.innermost_frames()])
def test_looking_at_a_thread_keeps_none_of_its_values(look):
    def work():
        value = threading.Event()
        looking = threading.Thread(target=look, args=[threading.get_ident()])
        looking.start()
        looking.join()
        return weakref.ref(value)

    gc.collect()  # so that none is due meanwhile
    assert work()() is None
