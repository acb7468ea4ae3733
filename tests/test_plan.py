"""`deskpod plan`: its search on made-up memory, its refusals, and whole plans through the GPU's compiler."""

import random
import shlex
import signal

import pytest
from harness import needs_jax

import deskpod
from deskpod.findings import CompiledProgram
from deskpod.findings.plans import Candidate
from deskpod.planning import _refuse_copies
from deskpod.planning.request import Request
from deskpod.planning.search import RangeSearch
from deskpod.record.costs import MemoryUse

quick, gpu = pytest.mark.quick, pytest.mark.gpu
LIMIT = 80_000


def searched(values, memory, growing=lambda value: 0, takes=lambda value: True):
    search = RangeSearch(values, 24)
    while (value := search.next_value()) is not None:
        assert value in values and value not in search.rows
        size = memory(value)
        program = CompiledProgram("step", None, None, "ok", size, LIMIT, 0, {})
        program.memory = [MemoryUse(growing(value), "saved", "float32[8]")]
        status = "failed" if not takes(value) else "fits" if size <= LIMIT else "out-of-memory"
        search.rows[value] = Candidate("h100-8", {}, status, bytes=size, program=program)
    return {value: row.status for value, row in search.rows.items()}


@quick
@pytest.mark.parametrize("seed", range(40))
def test_search_compiles_both_sides_of_the_edge_in_few_tries(seed):
    choose = random.Random(seed)
    fixed, each, error = choose.randrange(60_000), choose.randrange(400, 15_000), choose.uniform(0.5, 1.5)
    tried = searched(range(1, 257), lambda n: fixed + each * n, lambda n: int(error * each * n))
    edge = (LIMIT - fixed) // each
    assert (tried[edge], tried[edge + 1]) == ("fits", "out-of-memory") and len(tried) <= 4


@quick
@pytest.mark.parametrize("seed", range(40))
def test_search_ends_where_memory_is_uneven_or_held_at_the_limit(seed):
    choose = random.Random(seed)
    held = choose.randrange(20, 150)
    sizes = {
        n: min(4000 * n, LIMIT - 500) + max(0, n - held) * 900 + choose.randrange(-400, 400) for n in range(1, 257)
    }
    tried = searched(range(1, 257), sizes.__getitem__, lambda n: 4000 * n)
    edge = max(value for value, status in tried.items() if status == "fits")
    assert tried[edge + 1] == "out-of-memory" and len(tried) <= 20


@quick
def test_search_keeps_to_its_range_and_to_what_the_job_takes():
    assert searched(range(1, 9), lambda n: 100 * n, lambda n: 100 * n) == {1: "fits", 8: "fits"}
    assert searched(range(4, 9), lambda n: LIMIT + n) == {4: "out-of-memory", 8: "out-of-memory"}
    assert searched(range(1, 9), lambda n: 4 * LIMIT // n) == {1: "out-of-memory", 8: "fits"}
    assert searched(range(300, 330), lambda n: n, takes=lambda n: n % 24 == 0)[312] == "fits"
    assert len(searched(range(1, 999), lambda n: n, takes=lambda n: False)) == 8


@quick
@pytest.mark.parametrize(("stride", "largest"), [(8, 12), (32, 40), (8, 56), (24, 100), (16, 80), (2, 7)])
def test_search_finds_the_largest_value_that_the_job_takes(stride, largest):
    each = LIMIT // largest
    tried = searched(range(1, 257), lambda n: each * n, lambda n: each * n, takes=lambda n: n % stride == 0)
    edge = largest // stride * stride
    assert (tried[edge], tried[edge + stride]) == ("fits", "out-of-memory")


@quick
def test_command_keeps_secrets_and_braces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("deskpod.programs.targets.why_missing", lambda *_: "")
    monkeypatch.setattr("deskpod.launcher.job.Job.check", lambda job: None)
    variables = {"PLACE": "hunter2222", "XLA_FLAGS": "--a", "SIZE": "{n}"}
    words = ["job.py", "--format", "{{step}}", "--api-key", "{key}"]
    request = Request("script", words, ["h100-8"], {"n": "4", "key": "opensesame1"}, {"env": variables}, {})
    job, row = request.job(request.settings[0]), request.row(request.settings[0], "fits")
    assert (job.words[2::2], job.options.env["PLACE"]) == (["{step}", "opensesame1"], "hunter2222")
    assert "XLA_FLAGS=--a" in row.command and "SIZE=4" in row.command and "PLACE=..." in row.command
    assert not any(secret in f"{row} {job.flags()}" for secret in ("hunter2222", "opensesame1"))


@quick
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--pod h100-8 job.py {batch}", "{batch} has no values"),
        ("--pod h100-8 --try batch=1,2 job.py", "--try batch changes nothing"),
        ("--pod h100-8 --try batch=8..1 job.py {batch}", "has no values"),
        ("--pod h100-8 --try batch= job.py {batch}", "has no values"),
        ("--pod h100-8 --try batch=1..x job.py {batch}", "whole numbers"),
        ("--pod h100-8 --try batch job.py {batch}", "a name and its value"),
        ("--pod h100-8 --try a=1..4 --try b=1..4 job.py {a} {b}", "only one --try can be a range"),
        ("--pod h100-8 --try a=1..999999999 job.py {a}", "a range may have 4096"),
        ("--pod h100-8 --try devices=1,2 job.py {devices}", "deskpod fills that in"),
        (f"--pod h100-8 --try a={','.join(map(str, range(513)))} job.py {{a}}", "at most 512"),
        ("--pod h100-8,h900-8 job.py", "h900-8"),
        ("job.py", "name the pods"),
        ("--pod h100-8 --price h200=3 job.py", "the chips here are h100"),
        ("--pod h100-8 --price h100=nan job.py", "above 0"),
        ("--pod h100-8 --items many job.py", "a product of numbers"),
        ("--pod h100-8 jbo.py", "no such script"),
        ("--pod h100-8 --json job.py job.py", "will not write"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_refused_before_anything_runs(warm, words, said):
    warm.write("job.py", "open('ran', 'w')")
    outcome = warm.deskpod("plan", *words.split())
    assert outcome.status == 2 and said in outcome.stderr and "internal" not in outcome.stderr, outcome.stderr
    assert [file.name for file in warm.path.iterdir()] == ["job.py"]


JOB = """
    import argparse, os, time, jax, jax.numpy as jnp, numpy as np
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int)
    parser.add_argument("--ways", type=int, default=1)
    args = parser.parse_args()
    time.sleep(int(os.environ.get("PAUSE", 0)))
    jax.distributed.initialize()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, args.ways)), ("data", "<model>"))
    def make(shape, *spec):
        return jax.jit(lambda: jnp.ones(shape), out_shardings=jax.NamedSharding(mesh, jax.P(*spec)))()
    def step(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    w, step = make((128, 1 << 18)), jax.jit(step, donate_argnums=0)
    x = make((args.batch * 8192 * jax.device_count(), 128), "data")
    while True:
        w = step(w, x)
        open("checkpoint", "w").close()
"""
CUBLAS = "XLA_FLAGS=--xla_gpu_enable_triton_gemm=false"


@gpu
def test_out_of_memory_leads_to_a_plan_that_finds_the_largest_batch(workspace):
    needs_jax("0.10")
    workspace.write("job.py", JOB)
    failed = workspace.run("--pod", "h100-16", "--dry", "--compile", "--env", CUBLAS, "job.py", "--batch", "12")
    _, command, *words = shlex.split(failed.report["findings"][0]["fix"].splitlines()[-1])
    more = "--price", "h100=2", "--steps", "3600", "--json", "report.json", "--html", "plan.html"
    outcome = workspace.deskpod(command, *more, *words)
    assert outcome.status == 0, outcome.stderr
    rows = {int(row["values"]["batch"]): row for row in outcome.report["candidates"]}
    edge = max(batch for batch, row in rows.items() if row["status"] == "fits")
    assert sorted(rows) == list(range(1, 13)) and rows[edge + 1]["status"] == "out-of-memory"
    assert "job.py:12" in rows[edge + 1]["why"] and rows[edge + 1]["findings"][0]["kind"] == "out-of-memory"
    compiled = [row for row in rows.values() if row["status"] != "skipped"]
    assert len(compiled) <= 4 and sum(row["bytes"] is not None for row in rows.values()) == len(compiled)
    best = outcome.report["candidates"][outcome.report["best"]]
    assert best["items"] == int(best["values"]["batch"]) * 8192 * 16 * 128
    assert best["dollars"] == pytest.approx(2 * best["chip_hours"]) == pytest.approx(2 * 16 * best["seconds"])
    assert best["command"] in outcome.stdout
    page = (workspace.path / "plan.html").read_text()
    assert page.count('<a href="#candidate-0"') == 3 and 'id="candidate-0"' in page and "<model>" not in page
    assert not (workspace.path / "checkpoint").exists()
    again = workspace.run(*shlex.split(rows[edge]["command"])[2:])
    assert again.status == 0 and again.report["programs"][-1]["estimate"]["seconds"] == rows[edge]["seconds"]


@gpu
@pytest.mark.slow
def test_refusal_does_not_stop_the_rest_in_python(workspace, monkeypatch):
    needs_jax("0.10")
    monkeypatch.chdir(workspace.path)
    job, arguments = workspace.write("job.py", JOB), ["--batch", 1, "--ways", "{ways}"]
    plan = deskpod.plan(job, pod=["a100-8", "b200-8"], tries={"ways": [3, 1]}, args=arguments, items="{devices}*2")
    assert [(row.name, row.status) for row in plan.candidates] == [
        ("b200-8 ways=1", "fits"),
        ("a100-8 ways=1", "fits"),
        ("a100-8 ways=3", "failed"),
        ("b200-8 ways=3", "failed"),
    ]
    assert (plan.best, plan.ok, plan.candidates[0].items) == (0, True, 16)
    assert "cannot reshape" in plan.candidates[2].why and "best: b200-8 ways=1" in repr(plan)
    assert any("--items counts for one launch" in note for note in plan.notes)


@gpu
def test_interrupted_plan_gives_what_is_known(workspace):
    needs_jax("0.10")
    workspace.write("job.py", JOB)
    tried = "--try", "pause=0,999", "--env", "PAUSE={pause}"
    process = workspace.start("plan", "--pod", "h100-8", *tried, "--json", "report.json", "job.py", "--batch", 64)
    assert "pause=0: out of memory" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    outcome = workspace.finish(process)
    assert (outcome.status, outcome.report["best"]) == (130, None)
    assert [row["status"] for row in outcome.report["candidates"]] == ["out-of-memory", "skipped"]


SPLIT_JOB = """
    import sys, jax, jax.numpy as jnp
    jax.distributed.initialize()
    make = jax.jit(lambda: jnp.ones((1024, 1024)))
    @jax.jit
    def gradient(w, x, keys):
        return jax.grad(lambda w: jnp.tanh(x @ w).sum() * jax.random.uniform(keys[0]))(w)
    @jax.jit
    def update(w, g):
        return w - g @ g.T @ g
    w, x, keys = make(), jnp.ones((64, 1024)), jax.random.split(jax.random.PRNGKey(0), 8)
    for _ in range(int(sys.argv[1])):
        w = update(w, gradient(w, x, keys))
"""


@gpu
def test_only_a_step_that_has_run_is_ranked_and_its_update_counts(workspace, monkeypatch):
    needs_jax("0.10")
    monkeypatch.chdir(workspace.path)
    plan = deskpod.plan(workspace.write("job.py", SPLIT_JOB), pod="h100-1", tries={"n": [0, 9]}, args=["{n}"])
    ran, idle = plan.candidates
    assert (ran.name, ran.items, idle.status) == ("h100-1 n=9", 64 * 1024, "failed"), plan
    assert ran.seconds > ran.program.estimate.seconds and "`gradient` with `update`" in repr(plan.notes)


@quick
def test_same_programs_are_not_ranked_by_the_items_that_were_asked_for():
    program = CompiledProgram("step", None, None, "ok", 1, LIMIT, 0, {})
    rows = [Candidate("h100-8", {"n": str(n)}, "fits", seconds=1, items=n, program=program) for n in (64, 8, 8)]
    _refuse_copies(rows)
    assert [row.status for row in rows] == ["failed", "fits", "fits"] and "those of n=8" in rows[0].why
