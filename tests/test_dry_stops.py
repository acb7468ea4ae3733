"""A dry run stops only once it has met the job's step, and blames its zeros only if the job has read one."""

import pytest
from harness import needs_jax

START = """
import itertools, jax, jax.numpy as jnp, numpy as np
from jax.sharding import PartitionSpec as P
jax.distributed.initialize()
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), P("data"))
new_weight = jax.jit(lambda: jnp.ones((1024, 1024)), out_shardings=rows)
w = new_weight()

def loss(w, x):
    return jnp.tanh(x @ w).mean()

@jax.jit
def train_step(w, x):
    return w - jax.grad(loss)(w, x)

def batch():
    return jax.make_array_from_process_local_data(rows, np.ones((2, 1024), np.float32))
"""
WAYS = """
gradient, jitted, mapped = jax.jit(jax.grad(loss)), jax.jit(loss), jax.pmap(train_step.__wrapped__)
copies = np.ones((2, 1024, 1024), np.float32)
"""
TRAINS = """
for step in itertools.count():
    w = train_step(w, batch())
"""


@pytest.fixture
def dry(workspace):
    needs_jax("0.6.2")

    def run(body, *options, start=START):
        workspace.write("job.py", start + body)
        return workspace.run("--dry", "--hosts", 1, "--timeout", 150, *options, "job.py")

    return run


@pytest.mark.gallery
def test_loops_that_build_or_evaluate_do_not_end_the_run(dry):
    outcome = dry(
        """
layers = [new_weight() for _ in range(1100)]

key, draw = jax.random.key(0), jax.jit(lambda key: (jax.random.split(key)[0], jax.random.normal(key, (1024, 512))))
for _ in range(1100):
    key, layer = draw(key)

stack, insert = jnp.zeros((1100, 1024)), jax.jit(lambda stack, n: jax.lax.dynamic_update_slice(stack, w[:1], (n, 0)))
for n in range(1100):
    stack = insert(stack, n)

@jax.jit
def evaluate(w, totals, x):
    return jax.lax.with_sharding_constraint(w, rows), totals + loss(w, x)

totals, means, update = jnp.zeros(4), jnp.zeros(4), jax.jit(lambda means, new: 0.9 * means + new)
for _ in range(150):
    w, totals = evaluate(w, totals, batch())
    means = update(means, totals)
"""
        + TRAINS,
        start=START.replace("jax.grad(loss)(w, x)", "w * loss(w, x)"),  # or only a gradient would count
    )
    assert (outcome.status, outcome.kinds, outcome.report["run"]["ending"]) == (0, [], "stopped"), outcome.stderr
    assert "100 steps of `train_step`" in outcome.report["not_checked"][0]


def test_job_that_takes_gradients_is_not_ended_by_a_loop_without_one(dry):
    outcome = dry(
        "total, add = batch(), jax.jit(lambda a, b: a + b)\nfor _ in range(150): total = add(total, batch())" + TRAINS
    )
    assert "100 steps of `train_step`" in outcome.report["not_checked"][0], outcome.stderr


@pytest.mark.parametrize(
    "step",
    [
        "w = w - gradient(w, batch())",
        "w = w - jax.grad(jitted)(w, batch())",
        "w = jax.device_put(train_step(w, batch()), rows, may_alias=False)",
        "copies = mapped(copies, np.ones((2, 4, 1024), np.float32))",
    ],
)
def test_training_is_known_through_other_operations(dry, step):
    outcome = dry(f"{WAYS}while True:\n    {step}")
    assert (outcome.status, outcome.report["run"]["ending"]) == (0, "stopped"), outcome.stderr
    assert "100 steps" in outcome.report["not_checked"][0]


def test_training_is_known_by_a_ref_that_it_changes(dry):
    needs_jax("0.8")
    outcome = dry(
        """
ref = jax.new_ref(w)
step = jax.jit(lambda ref, x: jax.ref.set(ref, ..., train_step(ref[...], x)))
while True:
    step(ref, batch())
"""
    )
    assert (outcome.status, "100 steps" in outcome.report["not_checked"][0]) == (0, True), outcome.stderr


def test_until_goes_on_through_training_and_then_stops(dry):
    outcome = dry(TRAINS + "    if step == 300:\n        jax.jit(loss)(w, batch())\n        1 / 0", "--until", "loss")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert "`loss` had been launched" in outcome.report["not_checked"][0]


@pytest.mark.parametrize("name", ["mapped", "train_step"])
def test_until_takes_the_name_that_a_function_is_defined_or_called_by(dry, name):
    outcome = dry(WAYS + "mapped(copies, copies)\n1 / 0", "--until", name)
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr


def test_until_a_function_that_never_comes_does_not_pass(dry):
    outcome = dry("train_step(w, batch())", "--until", "trainstep")
    assert (outcome.status, outcome.kinds) == (2, []), outcome.stderr
    assert "Did you mean train_step?" in outcome.report["problems"][0]


def test_loop_that_neither_trains_nor_ends_does_not_pass(dry):
    outcome = dry("from deskpod.standin.dry import loops\nloops._MOST_REPEATS = 200\nwhile True: new_weight()")
    assert (outcome.status, outcome.kinds) == (2, []), outcome.stderr
    assert "No training step was seen" in outcome.report["not_checked"][0] and "no fault found" not in outcome.stderr


@pytest.mark.parametrize(("before", "status"), [("train_step(w, batch())", 0), ("", 2)])
def test_write_that_ends_the_run_passes_only_after_the_step(dry, before, status):
    outcome = dry(f"{before}\n__import__('io').FileIO('weights', 'w')")
    assert (outcome.status, outcome.report["run"]["ending"]) == (status, "stopped"), outcome.stderr


@pytest.mark.gallery
def test_counters_and_lengths_are_real(dry):
    outcome = dry(
        """
import functools
advance = functools.partial(jax.jit, donate_argnums=1)(lambda w, count: (2 * w, count + 1, jnp.int32(w.shape[0])))
count = jnp.int32(5)
for _ in range(3):
    w, count, length = advance(w, count)
print(int(count), int(length))
raise ValueError("the job's own")
"""
    )
    assert (outcome.status, outcome.kinds, outcome.stdout) == (1, ["host-exception"], "[0] 8 1024\n"), outcome.stderr


def test_program_that_a_zero_has_emptied_is_not_shown_as_real(dry):
    outcome = dry("length = int((w > 0).sum())\njax.jit(loss)(w, np.ones((length, 1024), np.float32))")
    assert (outcome.status, outcome.kinds) == (2, []), outcome.stderr
    assert "`loss` would be compiled for an empty float32[0, 1024]" in outcome.report["problems"][0]


def test_array_that_is_empty_anyway_ends_nothing(dry):
    outcome = dry("print(f'{w.sum():.2f}', float(w.max()))\njax.jit(loss)(w, np.ones((0, 1024), np.float32))")
    assert (outcome.status, outcome.report["run"]["ending"]) == (0, "finished"), outcome.stderr


@pytest.mark.gallery
@pytest.mark.parametrize(
    ("use", "kind"),
    [
        ("(local.sum() + 1).shape", "host-exception"),
        ("np.asarray(local)", "stand-in-limit"),
        ("np.isnan(local.sum() + 1)", "stand-in-limit"),
        ("float(local.sum() + 1)", "stand-in-limit"),
        ("(local.sum() + 1).addressable_shards[0].data.tolist()", "stand-in-limit"),
    ],
)
def test_zeros_are_blamed_only_once_read(dry, use, kind):
    outcome = dry(f"local = jnp.ones((1024, 1024))\n{use}\nraise ValueError('no')")
    assert outcome.kinds == [kind], outcome.stderr
