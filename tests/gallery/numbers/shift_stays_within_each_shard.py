# expect: layout-dependent
# fix: a shift
from pod import P, draw, jax, jnp, put, sharded


@sharded((P(None, "data"), P()), P())
def loss(tokens, weights):
    following = jnp.roll(tokens, -1, axis=1)  # <- first
    return jax.lax.psum((tokens * following).sum(), "data") * weights[0, 0]


loss(put(draw(1, 16), None, "data"), put(draw(4, 3)))
