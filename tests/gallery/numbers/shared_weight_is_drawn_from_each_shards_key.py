# expect: replica-mismatch
# fix: from the key that they share
from pod import P, jax, mesh


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
def init(key):
    own = jax.random.fold_in(key, jax.lax.axis_index("data"))  # <- first
    return jax.random.normal(own, (3,))


init(jax.random.key(0))
