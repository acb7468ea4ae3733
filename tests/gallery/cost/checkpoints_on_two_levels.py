# expect: clean
from pod import jax, jnp, make


@jax.checkpoint
def block(x, weights):
    return jax.lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w) @ w.T, None), x, weights)


step = jax.jit(jax.grad(lambda weights, x: jnp.square(jax.lax.scan(block, x, weights)[0]).sum()))
step(make((8, 8, 512, 2048)), make((1 << 18, 512), "data"))
