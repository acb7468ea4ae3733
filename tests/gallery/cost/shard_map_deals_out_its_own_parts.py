# expect: clean
from pod import P, jax, jnp, make, mesh_of


def layers(w, x):
    part = jax.lax.psum_scatter(x, "model", tiled=True)
    return jax.lax.all_gather(jnp.tanh(jnp.tanh(part @ w) @ w), "model", tiled=True)


specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
step = jax.jit(jax.shard_map(layers, mesh=mesh_of(data=2, model=8), check_vma=False, **specs))
step(make((8192, 8192)), make((65536, 8192), ("data", "model")))
