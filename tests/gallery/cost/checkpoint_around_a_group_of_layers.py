# expect: needless-work
# says: layers or parts again at once
# fix: with the checkpoint on its body
from pod import jax, jnp, make


def layer(x, w):
    return x + jax.nn.gelu(x @ w) @ w.T


def group(x, stack):
    for w in stack:
        x = layer(x, w)
    return x, None


@jax.jit
def step(weights, x):
    body = jax.checkpoint(group)  # <- first
    return jax.grad(lambda weights: jnp.square(jax.lax.scan(body, x, weights)[0]).sum())(weights)


step(make((2, 4, 512, 8192)), make((1 << 18, 512), "data"))
