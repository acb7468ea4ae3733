# expect: clean
from pod import jax, jnp, make


def loss(weights, head, x):
    def layer(h, w):
        return h + jnp.tanh(h.astype(jnp.bfloat16) @ w), None

    return jnp.sum((jax.lax.scan(jax.checkpoint(layer), x.astype(jnp.float32), weights)[0] @ head) ** 2)


weights, x = make((8, 1024, 1024), dtype=jnp.bfloat16), make((1 << 20, 1024), "data", dtype=jnp.bfloat16)
jax.jit(jax.grad(loss))(weights, make((1024, 64)), x)
