"""`watch` on real JAX processes, started as Slurm would start them, each with a log of its own."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from harness import DESKPOD, HARD_LIMIT, needs_jax, wait_until
from test_docs import EXAMPLES, PREAMBLE, WATCHED, code

import deskpod

slow = pytest.mark.cluster
WATCH = [*DESKPOD, "watch"]
CORRECT = """
    import numpy as np
    from jax.experimental import multihost_utils, pallas
    from prelude import everywhere, jax, jnp, rank, rows, spread, x

    table = np.arange(2048.0)
    step = jax.jit(lambda v, rate, n: (v * rate).sum() + (table * v[0]).sum() + n, static_argnums=2)
    ahead = jax.jit(jnp.max).lower(x).compile()
    weights = jax.device_put(np.ones(8), everywhere)
    batch = jax.make_array_from_process_local_data(rows, np.arange(4.0) + rank)
    results = [float(step(x + spread(np.ones(8)), np.float32(rate), 1)) + float(ahead(x)) for rate in range(3)]
    results.append(float(jnp.sum(batch * weights)))
    results.append(jax.pmap(lambda v: jax.lax.psum(v, "i"), "i")(np.ones(jax.local_device_count())).shape)
    multihost_utils.sync_global_devices("done")
    print("results", results, multihost_utils.process_allgather(rank).shape, x.sharding.spec)
    """
UNTIL_TOLD = """
    import os, time
    from jax.experimental.multihost_utils import broadcast_one_to_all
    from prelude import rank

    while not broadcast_one_to_all(os.path.exists("stop")):
        open(f"began-{rank}", "w").close()
        time.sleep(0.05)
    print("the job ended well")
    """


class Cluster:
    def __init__(self, workspace):
        self.workspace, self.hosts = workspace, []

    def start(self, *command, hosts=2, env=lambda rank: {}):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        shared = os.environ | {
            **dict.fromkeys(["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"], address),
            "SLURM_JOB_ID": "1",
            "SLURM_STEP_NODELIST": "127.0.0.1",
            "SLURM_NTASKS": str(hosts),
            "SLURM_LOCALID": "0",
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
            "TPU_SKIP_MDS_QUERY": "1",
            "PYTHONPATH": str(self.workspace.write("site/sitecustomize.py", LOOPBACK_GLOO).parent),
        }
        self.hosts = []
        for rank in range(hosts):
            with open(self.workspace.path / f"{rank}.log", "w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                variables = shared | {"SLURM_PROCID": str(rank)} | env(rank)
                self.hosts.append(psutil.Popen(command, cwd=self.workspace.path, env=variables, **streams))
        return self

    def log(self, rank):
        return (self.workspace.path / f"{rank}.log").read_text()

    def results(self):
        logs = map(self.log, range(len(self.hosts)))
        return [[line for line in log.splitlines() if line.startswith("results")] for log in logs]

    def said(self, rank):
        return [line for line in self.log(rank).splitlines() if line.startswith("deskpod: ")]

    def wait(self, *ranks):
        return [subprocess.Popen.wait(self.hosts[rank], HARD_LIMIT) for rank in ranks or range(len(self.hosts))]

    def has_begun(self):
        return wait_until(lambda: len(list(self.workspace.path.glob("began-*"))) == len(self.hosts))

    def stop(self):
        self.workspace.write("stop", "")
        assert self.wait() == [0] * len(self.hosts), self.log(0)
        assert all("the job ended well" in self.log(rank) for rank in range(len(self.hosts)))

    def sidecars(self, rank=None):
        marks = [f'"pid": {host.pid},' for number, host in enumerate(self.hosts) if rank in (None, number)]
        everyone = psutil.process_iter(["cmdline"])
        return [p for p in everyone if any(mark in " ".join(p.info["cmdline"] or ()) for mark in marks)]

    def report(self, *words):
        wait_until(lambda: not self.sidecars())
        return self.workspace.deskpod("report", *words, "--json", "report.json")


# Gloo otherwise listens wherever this machine's name resolves.
LOOPBACK_GLOO = """
    import functools
    from deskpod.support.import_isolation import after_import

    def keep_gloo_on_loopback(jax):
        native = getattr(jax._src.lib, "_jax", None) or jax._src.lib.xla_extension
        native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")
        jax.config.update("jax_cpu_collectives_implementation", "gloo")

    after_import("jax", keep_gloo_on_loopback)
    """


@pytest.fixture
def cluster(workspace):
    cluster = Cluster(workspace)
    yield cluster
    for host in cluster.hosts:
        with contextlib.suppress(psutil.NoSuchProcess):
            host.kill()
    wait_until(lambda: not cluster.sidecars())


def first_place(outcome):
    place = outcome.report["findings"][0]["locations"][0]
    return outcome.kinds, place["file"], place["line"]


@pytest.mark.gallery
def test_correct_job_is_left_alone(cluster, workspace):
    workspace.job(CORRECT)
    assert cluster.start(sys.executable, "job.py").wait() == [0, 0], cluster.log(0)
    plain = cluster.results()
    checked = {"PYTHONMALLOC": "debug"}  # aborts if a thread of ours allocates without the GIL
    assert cluster.start(*WATCH, "job.py", env=lambda rank: checked).wait() == [0, 0], cluster.log(0)
    assert all(plain) and cluster.results() == plain
    outcome = cluster.report()
    assert (outcome.status, outcome.kinds, len(outcome.report["not_checked"])) == (0, [], 2), outcome.stdout


@pytest.mark.parametrize("is_averaged", [True, False])
def test_numbers_compares_the_copies_of_results(cluster, workspace, is_averaged):
    needs_jax("0.8")
    workspace.job(
        f"""
        from prelude import everywhere, jax, np, rows, x

        def update(w, x):
            return w - (jax.lax.pmean(x.sum(), rows.spec[0]) if {is_averaged} else x.sum())
        specs = {{"in_specs": (jax.P(), rows.spec), "out_specs": jax.P()}}
        step = jax.jit(jax.shard_map(update, mesh=rows.mesh, check_vma=False, **specs))
        w = jax.device_put(np.ones(3), everywhere)
        for _ in range(4):
            w = step(w, x)
        """
    )
    assert cluster.start(*WATCH, "--numbers", "job.py").wait() == [0, 0], cluster.log(0)
    outcome = cluster.report()
    if is_averaged:
        assert (outcome.status, outcome.kinds) == (0, []), outcome.stdout
    else:
        assert first_place(outcome) == (["replica-mismatch"], "job.py", 9), outcome.stdout
        assert "error[replica-mismatch]" in cluster.log(0)


@pytest.mark.gallery
def test_one_call_names_a_fault_that_does_not_hang(cluster, workspace):
    workspace.job(
        """
        import multiprocessing, os, threading
        import jax
        import deskpod

        deskpod.watch(out="records")
        deskpod.watch()
        from prelude import np, rank, x

        jax.jit(lambda x, rate: x * rate)(x, np.float32(rank)).block_until_ready()
        assert threading.active_count() == 1 and not multiprocessing.active_children()
        try:
            print(os.wait())
        except ChildProcessError:
            print("no children")
        """
    )
    assert cluster.start(sys.executable, "job.py").wait() == [0, 0], cluster.log(0)
    outcome = cluster.report("records")
    assert "error[replica-mismatch]: `rate`" in cluster.log(0) and "no children" in cluster.log(0)
    assert cluster.said(1) == []
    assert (outcome.status, first_place(outcome)) == (1, (["replica-mismatch"], "job.py", 9))
    assert len(outcome.report["not_checked"]) == 2, "a hook is missing"


@slow
def test_differing_programs_are_compared_with_no_disk(cluster, workspace):
    workspace.job(
        """
        import time
        from prelude import jax, np, rank, spread

        jax.jit(lambda x: x + 8 * rank)(spread(np.arange(24)))
        time.sleep(600)
        """
    )
    workspace.write("taken", "")
    statuses = cluster.start(*WATCH, "--out", "taken/records", "--abort-after", "5", "job.py", hosts=4).wait()
    assert statuses == [1] * 4
    assert sum(f"host {rank}   add {8 * rank}" in cluster.log(0) for rank in range(4)) >= 2, cluster.log(0)
    assert [line.split()[1] for line in cluster.said(1)] == ["warning:", "aborting"]


@slow
def test_host_0_that_holds_the_gil_is_named_by_another(cluster, workspace):
    workspace.job(
        """
        import ctypes, time
        from prelude import jax, jnp, rank, x

        for step in range(3):
            float(jax.jit(jnp.sum)(x))
            time.sleep(1)
            while rank == 0 and step == 1:
                open("stuck", "w").close() or ctypes.PyDLL(None).pause()
        """
    )
    cluster.start(*WATCH, "--abort-after", "12", "job.py")
    wait_until((workspace.path / "stuck").exists)
    cluster.hosts[0].send_signal(signal.SIGUSR1)
    assert cluster.wait(1) == [1]
    assert "error[stall]: host 1 has waited" in cluster.log(1) and "Nothing has come from host 0" in cluster.log(1)
    assert "host 0 is at job.py:8" in cluster.log(0)


@slow
def test_frozen_coordinator_is_named(cluster, workspace):
    workspace.job(UNTIL_TOLD)
    cluster.start(*WATCH, "--abort-after", "5", "job.py").has_begun()
    cluster.hosts[0].suspend()
    assert cluster.wait(1) == [1]
    assert "host 0 does not answer" in " ".join(cluster.log(1).split()) and "job.py:5" in cluster.log(1)


@slow
def test_host_that_never_joins_is_a_stall(cluster, workspace):
    workspace.job("import os, time\ntime.sleep(600 * int(os.environ['SLURM_PROCID']))\nimport prelude")
    cluster.start(*WATCH, "--abort-after", "5", "job.py")
    wait_until(lambda: "for the other hosts to join" in cluster.log(0))
    assert "warning[stall]" in cluster.log(0) and cluster.hosts[0].poll() is None, "hosts may start minutes apart"


@slow
def test_suspended_job_is_no_stall(cluster, workspace):
    workspace.job(UNTIL_TOLD)
    cluster.start(*WATCH, "--abort-after", "5", "job.py").has_begun()
    everything = [*cluster.hosts, *cluster.sidecars()]
    for process in everything:
        process.suspend()
    psutil.wait_procs(cluster.hosts, timeout=7)
    for process in everything:
        process.resume()
    cluster.stop()
    assert cluster.said(0) + cluster.said(1) == []


@slow
def test_signal_shows_the_state_and_a_lost_sidecar_harms_nothing(cluster, workspace):
    workspace.job(UNTIL_TOLD)
    cluster.start(*WATCH, "--abort-after", "5", "job.py").has_begun()
    cluster.hosts[1].send_signal(signal.SIGUSR1)
    wait_until(lambda: "where the hosts are" in cluster.log(0))
    assert "host 1 is at job.py:" in cluster.log(1)
    cluster.sidecars(1)[0].kill()
    assert psutil.wait_procs(cluster.hosts, timeout=12)[0] == []
    cluster.stop()
    assert len(cluster.said(0)) == 1
    assert cluster.said(1)[1:] == [
        "deskpod: warning: watching is off on host 1: its helper process has ended. The job goes on."
    ]


@slow
def test_failure_in_a_hook_gives_one_warning(cluster, workspace):
    sabotage = "from deskpod.record.recorder import Recorder; Recorder.stack = Recorder.stack if rank else None"
    workspace.job(UNTIL_TOLD.replace("    while", f"    {sabotage}\n    while"))
    cluster.start(*WATCH, "--abort-after", "5", "job.py").has_begun()
    assert psutil.wait_procs(cluster.hosts, timeout=7)[0] == []
    cluster.stop()
    (warning,) = cluster.said(0) + cluster.said(1)
    assert all(words in warning for words in ("watching is off on host 0", "deskpod's fault", "TypeError"))
    outcome = cluster.report()
    assert (outcome.status, outcome.kinds) == (2, []) and "host 0 breaks off" in outcome.report["problems"][0]


@slow
def test_full_disk_gives_one_warning(cluster, workspace):
    workspace.job(UNTIL_TOLD.replace("time.sleep(0.05)", "pass"))
    (workspace.path / "small").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=96k none small && exec "$@"']
    cluster.start(*mount, "sh", *WATCH, "--out", "small", "job.py")
    wait_until(lambda: cluster.said(0) and cluster.said(1))
    cluster.stop()
    assert cluster.said(1) == [
        "deskpod: warning: recording is off on host 1: small/host-1: No space left on device. The job goes on."
    ]


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_death_is_in_the_record(cluster, workspace, number):
    workspace.job(UNTIL_TOLD)
    cluster.start(*WATCH, "job.py").has_begun()
    cluster.hosts[0].send_signal(number)
    assert cluster.wait()[0] == -number
    outcome = cluster.report()
    assert (outcome.kinds, outcome.report["findings"][0]["hosts"]) == (["host-crash"], [0]), outcome.stdout
    assert ("crashed with SIGSEGV at job.py:" in cluster.log(0)) == (number == signal.SIGSEGV)


@slow
def test_crash_outranks_the_stall_that_it_leads_to(cluster, workspace):
    workspace.job(UNTIL_TOLD)
    cluster.start(*WATCH, "--abort-after=2", "job.py").has_begun()
    cluster.hosts[1].send_signal(signal.SIGSEGV)
    cluster.wait()
    outcome = cluster.report()
    assert (outcome.kinds, outcome.report["findings"][0]["hosts"]) == (["host-crash"], [1]), outcome.stdout


@slow
@pytest.mark.parametrize("kind", WATCHED)
def test_examples_of_the_manual(cluster, workspace, kind):
    for example, kinds in zip(EXAMPLES[kind], ([kind], []), strict=True):
        workspace.write("job.py", code(PREAMBLE)[0] + example)
        odd = dict(re.findall(r"host 1 alone was started with (\w+)=(\w+)", example))
        cluster.start(*WATCH, "--out", "records", "job.py", env=lambda rank, odd=odd: odd if rank else {})
        assert cluster.wait() == [0, 0], cluster.log(0)
        assert [line.split()[1] for line in cluster.said(0)] == [f"warning[{kind}]:" for kind in kinds]
        assert cluster.report("records").kinds == kinds
    assert cluster.report("records/earlier").kinds == [kind]


@pytest.mark.parametrize(
    "job",
    [
        "import sys; print(sys.argv, __name__, sys.path[0], sys.stdin.read(), sys.flags.optimize); sys.exit(7)",
        "def f():\n    raise KeyError(1)\nf()",
        "raise KeyboardInterrupt",
        "import os; os._exit(3)",
        "if",
    ],
)
@pytest.mark.parametrize("form", [["job.py"], ["-m", "job"]])
def test_job_ends_as_it_would_alone(workspace, job, form):
    workspace.write("job.py", job)
    alone, watched = (
        subprocess.run(
            [sys.executable, "-O", *words, *form, "-x"], cwd=workspace.path, input=b"in", capture_output=True
        )
        for words in ([], ["-m", "deskpod", "watch"])
    )
    assert (watched.returncode, watched.stdout, watched.stderr) == (alone.returncode, alone.stdout, alone.stderr)


def test_call_does_nothing_in_a_rehearsal(warm):
    warm.job("import deskpod\ndeskpod.watch(out='records', abort_after=1)\nimport prelude")
    assert (warm.run("job.py").status, (warm.path / "records").exists()) == (0, False)


@pytest.mark.parametrize(
    "arguments", [{"abort_after": 0}, {"abort_after": "5"}, {"out": 3}, {"ignore": ["stal"]}, {"ignore": None}]
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(deskpod.DeskpodError):
        deskpod.watch(**arguments)


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name what to watch"), (["--", "sh"], "call deskpod.watch()"), (["sh", "job.py"], "Give the script alone")],
)
def test_wrong_usage_is_refused(workspace, words, message):
    outcome = workspace.deskpod("watch", *words)
    assert outcome.status == 2 and message in outcome.stderr
