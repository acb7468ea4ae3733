# expect: layout-dependent
# says: 4 times too large
from pod import P, draw, jax, jnp, put, sharded

LAYERS = 4


def loss(w, x):
    for _ in range(LAYERS):
        x = jnp.tanh(x @ w)
    return jnp.mean((x - 1) ** 2)


@sharded((P(), P("data")), P())
def step(w, x):
    return w - 0.1 * jax.lax.pmean(jax.grad(loss)(w, x), "data")  # <- first


w = put(draw(8, 8) / 3)
for _ in range(3):
    w = step(w, put(draw(16, 8), "data"))
