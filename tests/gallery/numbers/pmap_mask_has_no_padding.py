# expect: layout-dependent
# says: 4 times too small
# since: 0.10.0
import functools

from pod import draw, jax, jnp, np, rank


@functools.partial(jax.pmap, axis_name="i")
def step(w, x, mask):
    grad = jax.grad(lambda w: jnp.sum(mask * jnp.tanh(x @ w) ** 2))(w)
    return w - 0.1 * jax.lax.pmean(grad, "i")  # <- first


w = np.stack([draw(3)] * 2)
for _ in range(3):
    w = step(w, draw(2, 2, 5, 3)[rank], np.ones((2, 5), np.float32))
