# expect: repeated-work
# says: each of 8 devices along `model` computes all of a shard_map in `step`
# fix: name `model` in in_specs
from pod import P, jax, jnp, make, mesh_of

mesh = mesh_of(data=2, model=8)


def attend(q):
    return jnp.einsum("bhst,bthd->bshd", jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, q)), q)


def attend_by_head(q):
    return jnp.tanh(jnp.einsum("bshd,bthd->bhst", q, q)).sum(-1)


@jax.jit
def step(q):
    sums = jax.shard_map(attend_by_head, mesh=mesh, in_specs=P("data", None, "model"), out_specs=P("data", "model"))(q)
    return jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(q), sums  # <- first


step(make((8, 4096, 16, 64), "data", None, "model"))
