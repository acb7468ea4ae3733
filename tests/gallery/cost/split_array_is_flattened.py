# expect: needless-gather
# says: `count` gathers all of
# fix: leave out the reshape
from pod import jax, jnp, make, mesh_of

mesh_of(x=4, y=4)


@jax.jit
def count(cells, weights):
    return jnp.bincount(cells.flatten(), weights.flatten(), length=1024)  # <- first


count(make((512, 512, 512), "x", "y", dtype=jnp.int32), make((512, 512, 512), "x", "y"))
