# expect: needless-gather
# says: `project` gathers all of float32[65536,1024]
# fix: keep the batch split along `data`
from pod import P, jax, make, mesh, on


@jax.shard_map(mesh=mesh, in_specs=(P(), P(None, "data")), out_specs=P(None, "data"))
def product(x, w):
    return x @ w  # <- first


@jax.jit
def project(x, w):
    return jax.lax.with_sharding_constraint(product(jax.nn.gelu(x), w), on("data"))


project(make((1 << 16, 1024), "data"), make((1024, 1024), None, "data"))
