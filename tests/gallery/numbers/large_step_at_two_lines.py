# expect: clean
from pod import draw, jax, jnp, put


@jax.jit
def step(rows):
    return jnp.tanh(rows) + rows.mean()


rows = put(draw(1024, 256), "data")
for _ in range(2):
    rows = step(rows)
for _ in range(2):
    rows = step(rows)
