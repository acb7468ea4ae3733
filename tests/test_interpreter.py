"""The replay's interpreter, in this process: against JAX itself, and for `shard_map` against NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import needs_jax
from jax import lax

from deskpod.numbers.interpreter import Interpreter
from deskpod.numbers.provenance import Provenance, note_of
from deskpod.support.supported_jax import OLDEST_FOR_NUMBERS

pytestmark = pytest.mark.quick

X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
ROWS = X.reshape(4, 2, 8)  # the four shards along "a"


@pytest.fixture(autouse=True)
def recent_jax():
    needs_jax(OLDEST_FOR_NUMBERS)


def replay(function, interpreter=None):
    return (interpreter or Interpreter(math.inf))(jax.make_jaxpr(function)(X), [X])


def sharded(body, into=("a",), given=("a",)):
    """Over a mesh that has no devices, since the interpreter needs none."""
    mesh = jax.sharding.AbstractMesh((4, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    return jax.shard_map(body, mesh=mesh, in_specs=jax.P(*given), out_specs=jax.P(*into), check_vma=False)


PLAIN = {
    "gradient": jax.grad(lambda x: jax.nn.relu(jax.checkpoint(jnp.sin)(x) @ X).sum()),
    "scan": lambda x: lax.scan(lambda total, row: (total * 2 + row, total), x[0], x)[1],
    "empty scan": lambda x: jnp.append(*lax.scan(lambda total, row: (total + row, total), x[0], x[:0])),
    "scan in reverse": lambda x: lax.scan(lambda total, row: (total * 2 + row, total), x[0], x, reverse=True)[1],
    "while": lambda x: lax.while_loop(lambda y: abs(y).sum() < 1000, lambda y: y * 2 + x, x),
    "switch": lambda x: lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.tanh], x),
    "random": lambda x: x + jax.random.normal(jax.random.split(jax.random.key(1))[1], x.shape),
}


@pytest.mark.parametrize("name", PLAIN)
def test_it_agrees_with_jax(name):
    (result,) = replay(PLAIN[name])
    np.testing.assert_allclose(result.parts[0], jax.jit(PLAIN[name])(X), rtol=1e-5, atol=1e-5)


def repeat_by_shard(x):
    return lax.while_loop(lambda s: s[0] < lax.axis_index("a"), lambda s: (s[0] + 1, s[1] * 2), (0, x))[1]


ACROSS = {  # the body, the axes of its result, and that result
    "psum": (lambda x: lax.psum(x, "a"), (), ROWS.sum(0)),
    "psum of copies": (lambda x: lax.psum(x, "b"), ("a",), 2 * X),
    "psum in groups": (
        lambda x: lax.psum(x, "a", axis_index_groups=[[0, 2], [1, 3]]),
        ("a",),
        np.concatenate([ROWS[:2] + ROWS[2:]] * 2).reshape(8, 8),
    ),
    "pmax": (lambda x: lax.pmax(x, "a"), (), ROWS.max(0)),
    "all_gather": (lambda x: lax.all_gather(x, "a"), (), ROWS),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True), (None, "a"), ROWS.sum(0)),
    "all_to_all": (lambda x: lax.all_to_all(x, "a", 1, 0, tiled=True), (None, "a"), X),
    "ppermute": (lambda x: lax.ppermute(x, "a", [(0, 1), (1, 2), (2, 3)]), ("a",), np.pad(X[:6], ((2, 0), (0, 0)))),
    "axis_index": (lambda x: lax.axis_index(("a", "b"))[None], (("a", "b"),), np.arange(8)),
    "a loop of its own": (repeat_by_shard, ("a",), X * np.repeat([1, 2, 4, 8], 2)[:, None]),
    "a branch of its own": (
        lambda x: lax.cond(lax.axis_index("a") == 3, jnp.negative, jnp.positive, x),
        ("a",),
        np.concatenate([X[:6], -X[6:]]),
    ),
}


@pytest.mark.parametrize("name", ACROSS)
def test_shards_exchange_what_numpy_says(name):
    body, axes, expected = ACROSS[name]
    (result,) = replay(sharded(body, axes))
    np.testing.assert_allclose(result.parts[0], expected, rtol=1e-5, atol=1e-6)


def sum_on_one_shard(x):
    return lax.cond(lax.axis_index("a") == 0, lambda: lax.psum(x, "a"), lambda: x)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "callback"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "rbg"),
        (lambda x: sharded(sum_on_one_shard)(x), "some shards"),
    ],
)
def test_what_it_cannot_repeat_is_refused(function, why):
    with pytest.raises(NotImplementedError, match=why):
        replay(function)


def test_endless_loop_ends_at_the_deadline():
    with pytest.raises(TimeoutError):
        replay(lambda x: lax.while_loop(lambda y: True, jnp.sin, x), Interpreter(0))


def test_nan_is_traced_to_the_operation_and_the_shard_that_made_it():
    function = sharded(lambda x: lax.psum(x / (lax.axis_index("a") - 2) * 3, "a"), ())
    (result,) = replay(function, Provenance(math.inf))
    origin = note_of(result).non_finite
    assert origin.name == "div" and "a=2" in origin.shard.replace(" ", "")
