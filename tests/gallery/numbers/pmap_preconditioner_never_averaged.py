# expect: replica-mismatch
# fix: the gradient is equal on all devices
# since: 0.10.0
import functools

from pod import draw, jax, jnp, np, rank


@functools.partial(jax.pmap, axis_name="i")
def step(w, x):
    grad = jax.lax.pmean(jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w), "i")
    inverse = jnp.linalg.inv(x.T @ x + jnp.eye(3))
    return w - inverse @ grad  # <- first


w = np.stack([draw(3, 2)] * 2)
for _ in range(3):
    w = step(w, draw(2, 2, 5, 3)[rank])
