# expect: replica-mismatch
from pod import P, draw, jax, mesh, put


def backward(change, x, w):
    for_w = (change * x).sum(axis=0)  # <- first
    return change * w, for_w


@jax.custom_vjp
def scale(x, w):
    return x * w


specs = {"in_specs": (P("data"), P("data"), P()), "out_specs": (P("data"), P()), "check_vma": False}
each_shard = jax.shard_map(backward, mesh=mesh, **specs)
scale.defvjp(lambda x, w: (x * w, (x, w)), lambda kept, change: each_shard(change, *kept))
jax.jit(jax.grad(lambda w, x: scale(x, w).sum(), (0, 1)))(put(draw(3)), put(draw(8, 3), "data"))
