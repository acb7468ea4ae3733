# expect: needless-work
# says: `outside` computes a whole loop again
# fix: on the scan's body
from pod import jax, jnp, make


def layer(x, w):
    return x + jax.nn.gelu(x @ w) @ w.T, None


def gradient(body, weights, x):
    stack = jax.checkpoint(lambda weights: jax.lax.scan(body, x, weights)[0])  # <- first
    return jax.grad(lambda weights: jnp.square(stack(weights)).sum())(weights)


@jax.jit
def outside(weights, x):
    return gradient(layer, weights, x)


@jax.jit
def inside_too(weights, x):
    return gradient(jax.checkpoint(layer), weights, x)


for step in (outside, inside_too):
    step(make((16, 512, 2048)), make((1 << 18, 512), "data"))
