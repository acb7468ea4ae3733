# expect: layout-dependent
# says: 4 times too small
# fix: only one shard's part
from pod import P, draw, jax, jnp, put, sharded


@sharded(P("data"), P(), check_vma=False)
def count(x):
    counts = jax.lax.all_gather(jnp.sum(x < 99, dtype=jnp.float32), "data")  # <- first
    return jax.lax.scan(lambda _, latest: (latest, None), counts[0], counts[1:])[0]


count(put(draw(8, 4), "data"))
