# unchecked: one row of an array
# expect: clean
from pod import P, draw, jax, jnp, put, sharded


@sharded((P(), P("data")), P())
def predict(x, members):
    return jax.lax.pmean(jnp.einsum("bd,edf->ebf", x, members)[0], "data")


predict(put(draw(6, 3)), put(draw(4, 3, 5), "data"))
