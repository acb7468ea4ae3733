# expect: needless-gather
# says: keeps what each round of a loop has gathered
from pod import P, jax, jnp, make, mesh, on


def product(x, w):
    return jnp.tanh(x @ w)  # <- first


def loss(weights, x):
    layer = jax.shard_map(product, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    return jax.lax.scan(lambda x, w: (layer(x, w.astype(x.dtype)), None), x, weights)[0].sum()


step = jax.jit(jax.grad(loss), out_shardings=on(None, "data"))
step(make((24, 8192, 8192), None, "data"), make((1 << 15, 8192), "data", dtype=jnp.bfloat16))
