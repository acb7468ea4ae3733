"""Whose fault an error is follows from where it arose, and a guess that holds a finding back is said."""

import signal
import time

import pytest
from harness import wait_until
from simulation import Simulation

from deskpod.programs.workers import Outcome
from deskpod.record import events
from deskpod.reduce.oracle import signature_of


@pytest.mark.parametrize(
    ("deed", "kind"),
    [
        ("import cuda_utils", "host-exception"),
        ("open('nvidia_config.yaml')", "host-exception"),
        ("raise RuntimeError('cuDNN not found in the settings')", "host-exception"),
        ("raise RuntimeError('Gloo all-reduce failed')", "host-exception"),
        ("import cupy", "stand-in-limit"),
        ("subprocess.run(['/no/bin/nvidia-smi'])", "stand-in-limit"),
        ("ctypes.CDLL('libnccl.so.99')", "stand-in-limit"),
    ],
)
def test_only_the_accelerators_own_software_is_excused(warm, deed, kind):
    warm.write("job.py", f"import ctypes, subprocess, jax\njax.distributed.initialize()\n{deed}")
    assert warm.run("--pod", "h100-8", "job.py").kinds == [kind]


@pytest.mark.quick
@pytest.mark.parametrize(("for_memory", "kind"), [(False, "host-crash"), (True, "stand-in-limit")])
def test_host_that_this_machine_killed_for_memory_is_not_the_jobs_fault(for_memory, kind):
    run = Simulation(2)
    run.add(1, events.Exited(-signal.SIGKILL, [], for_memory))
    assert run.findings(ending="fault") == [(kind, "error")]


@pytest.mark.quick
def test_compiler_that_was_killed_has_not_crashed():
    assert signature_of(Outcome.of_death(-signal.SIGSEGV, "")) is not None
    assert signature_of(Outcome.of_death(-signal.SIGKILL, "")) is None


def test_reader_that_pauses_makes_no_stall(workspace):
    workspace.job(
        """
        from prelude import rank, x
        float(x.sum())
        open(f"ready-{rank}", "w").close()
        for number in range(0 if rank else 30_000):
            print(number, "." * 100)
        float(x.sum())
        """
    )
    process = workspace.start("run", "--json", "report.json", "job.py")
    wait_until((workspace.path / "ready-0").exists)
    time.sleep(8)  # longer than a stall
    outcome = workspace.finish(process)
    assert (outcome.status, outcome.kinds, outcome.stdout.count("\n")) == (0, [], 30_000), outcome.stderr


RACE = """
    import pathlib, socket, sys, time, types
    from prelude import rank, x
    file = pathlib.Path("{path}")
    file.parent.mkdir(exist_ok=True)
    server = socket.create_server(("127.0.0.1", 0))
    float(x.sum())

    def main():
        if rank == 0:
            file.write_text("words")
        else:
            time.sleep(0.5)
            {guess}
            file.read_text()
    try:
        main()
    except {caught}:
        pass
"""


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"path": ".cache/words"}, None),
        ({"guess": "sys.modules['mpi4py.MPI'] = types.ModuleType('MPI')"}, "mpi4py is loaded"),
        ({"guess": "socket.create_connection(server.getsockname())"}, "a network connection"),
        ({"caught": "Exception"}, "catches every exception"),
    ],
)
def test_file_race_is_found_or_said_to_be_held_back(warm, changes, said):
    warm.job(RACE.format(**{"path": "data/words", "guess": "pass", "caught": "KeyError", **changes}))
    outcome = warm.run("job.py")
    held_back = [what for what in outcome.report["not_checked"] if "file-race" in what]
    if said:
        assert (outcome.kinds, [said in what for what in held_back]) == ([], [True]), outcome.stderr
    else:
        assert (outcome.kinds, held_back) == (["file-race"], []), outcome.stderr


@pytest.mark.quick
def test_two_equal_batches_are_too_few_to_tell():
    run = Simulation(2)
    for digest in ("first", "second"):
        for host in run.hosts:
            run.feed(host, digest, part=f"[{host}]", holders=[host], varied=True)
    report = run.report()
    assert report.findings == [] and any("duplicate-data at job.py:2" in what for what in report.not_checked)


def test_exception_that_is_dropped_at_every_step_hides_no_other(warm):
    warm.job(
        """
        import concurrent.futures, logging
        import prelude
        for step in range(100):
            logging.error("%d", "not a number")
        concurrent.futures.ThreadPoolExecutor().submit(lambda: open("no/folder/weights", "w"))
        """
    )
    assert any("FileNotFoundError" in finding["summary"] for finding in warm.run("job.py").report["findings"])


def test_recompile_under_a_tree_map_is_said_to_be_held_back(warm):
    warm.job(
        """
        from prelude import jax, np, x
        double = jax.jit(lambda leaf: 2 * leaf)
        for length in range(1, 13):
            jax.tree.map(double, [np.ones(length)])
            float(x.sum())
        """
    )
    outcome = warm.run("job.py")
    assert outcome.kinds == [] and any("recompile at job.py:4" in what for what in outcome.report["not_checked"])


def test_finding_stands_if_its_cause_cannot_be_followed():
    run = Simulation(2)
    run.launch(0, "train")
    run.launch(1, "evaluate", line=2)
    analysis = run.analysis()
    analysis.run.trails = "not what any search expects"
    run.manifest.ending = "fault"
    report = analysis.report()
    assert [finding.kind for finding in report.findings] == ["order-mismatch"]
    assert any("deskpod's fault" in what for what in report.not_checked)
