"""Hosts differ as real machines do, and only so."""

import ast
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_gallery import HAS_TRAILS

from deskpod.standin.differences.clock import clock_uses
from deskpod.standin.differences.listings import shuffled

START = """\
import datetime, glob, os, pathlib, time
from jax.experimental import multihost_utils
from prelude import everywhere, jax, jnp, np, rank, x
"""
USES_IT = "jax.jit(lambda v, x: v.sum() + x)(np.asarray(value), x)"


def run(workspace, body, *options):
    for name in "abcde":
        workspace.write(f"data/{name}.txt", "")
    workspace.job(START + body)
    return workspace.run(*options, "job.py")


@pytest.mark.gallery
@pytest.mark.parametrize(
    ("line", "origin", "fix"),
    [
        ("value = [ord(name[0]) for name in os.listdir('data')]", "order of a folder", "sorted"),
        ("value = [ord(name[5]) for name in glob.glob('data/*')]", "order of a folder", "sorted"),
        ("value = [ord(file.stem) for file in pathlib.Path('data').iterdir()]", "order of a folder", "sorted"),
        ("value = np.empty(4)", "unset memory", "np.zeros"),
        ("value = int(time.time()) % 1000", "the clock", "host 0"),
        ("value = int(datetime.datetime.now().strftime('%S'))", "the clock", "host 0"),
    ],
)
def test_fault_that_hides_on_one_machine(warm, line, origin, fix):
    outcome = run(warm, f"{line}\n{USES_IT}", "--seed=7")
    assert outcome.kinds == ["replica-mismatch"], outcome.stderr
    (finding,) = outcome.report["findings"]
    assert any(place["line"] == 4 and origin in place["note"] for place in finding["locations"]), outcome.stderr
    assert fix in finding["fix"] and "--seed 7 repeats" in finding["explanation"], outcome.stderr


@pytest.mark.gallery
def test_job_that_takes_care_passes(warm):
    body = """
started = datetime.datetime.now()
assert type(started) is datetime.datetime and abs(started.timestamp() - time.time()) < 5
with os.scandir("data") as entries:
    names = sorted(entry.name for entry in entries)
assert names == sorted(os.listdir("data")) == sorted(next(os.walk("data"))[2]) and len(names) == 5
value = np.empty(3)
value[:] = multihost_utils.broadcast_one_to_all(np.int32(time.time() % 1000))
"""
    outcome = run(warm, body + USES_IT)
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr


def test_stopping_by_each_hosts_own_stopwatch(warm):
    body = """
began = time.monotonic()
while time.monotonic() - began < 0.02 or not "x" in dir():
    float(jnp.sum(x))
multihost_utils.sync_global_devices("end")
"""
    outcome = run(warm, "float(jnp.sum(x))" + body)
    assert outcome.kinds == ["order-mismatch"], outcome.stderr
    (finding,) = outcome.report["findings"]
    assert any(place["line"] == 6 for place in finding["locations"]), outcome.stderr
    assert "the clock" in " ".join(outcome.stderr.split()) or not HAS_TRAILS


def test_seed_repeats_a_run(workspace):
    def differences(*options):
        outcome = run(workspace, "print(rank, hash('a'), os.listdir('data'), np.empty(1))", *options)
        return outcome.report["run"]["seed"], sorted(re.findall(r"\] \d (.*)", outcome.stdout))

    seed, lines = differences()
    assert len({line.split()[0] for line in lines}) == 2
    assert differences(f"--seed={seed}") == (seed, lines)
    assert differences(f"--seed={seed + 1}")[1] != lines


@pytest.mark.quick
@given(st.lists(st.text("abc", min_size=1), min_size=2, unique=True), st.integers(0, 99), st.integers(1, 9))
def test_a_listing_keeps_its_entries_in_another_order(names, seed, host):
    result = shuffled(names, seed, host)
    assert result != names and sorted(result) == sorted(names) and result == shuffled(names, seed, host)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("code", "uses"),
    [
        ("folder = f'run-{time.time()}'", {"name"}),
        ("began = time.time()\nif time.time() - began > 60:\n    save()", {"branch"}),
        ("began = time.time()\nprint(time.time() - began)", set()),
        ("began = time.perf_counter()\nrate = tokens / (time.perf_counter() - began)", set()),
        ("logging.info('%s', datetime.now())", set()),
    ],
)
def test_only_a_read_of_the_clock_that_matters_costs_time(code, uses):
    assert set(clock_uses(ast.parse(code)).values()) == uses


@pytest.mark.parametrize("early", ["", "names = os.listdir('data')"])
def test_forked_hosts_keep_their_ranks_where_the_job_lists_folders(workspace, early):
    for name in "abc":
        workspace.write(f"data/{name}", "")
    workspace.job(
        f"""
        import os, sys
        import jax
        {early}
        jax.distributed.initialize()
        assert int(sys.argv[1]) == jax.process_index() and len(os.listdir("data")) == 3
        from jax.experimental.multihost_utils import sync_global_devices
        sync_global_devices("all are here")
        """
    )
    outcome = workspace.run("--hosts=4", "--devices=1", "job.py", "{rank}")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert any("forked" in what for what in outcome.report["stand_in"])


def test_function_from_before_its_replacement_still_pickles(warm):
    warm.write("meter.py", "from time import time as clock")
    warm.write("late.py", "import time\nif time.time() > 0:\n    pass")
    outcome = run(warm, "import pickle, meter, late\nassert pickle.loads(pickle.dumps(meter.clock))() > 0")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr


def test_replaced_clock_of_a_class_still_pickles(warm):
    job = """
        import cloudpickle, datetime, os, pickle
        open(f"{datetime.datetime.now():%H%M%S}-{os.getpid()}", "w").close()
        for library in (pickle, cloudpickle):
            assert pickle.loads(library.dumps(datetime.datetime.now))().year > 2000
    """
    outcome = run(warm, textwrap.dedent(job))
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert "hosts read the clock in different seconds" in outcome.report["stand_in"]
