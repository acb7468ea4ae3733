# expect: needless-gather
# says: `step` gathers all of
# fix: stack the matrices
from pod import jax, jnp, make


def orthogonalise(matrix):
    return jax.lax.fori_loop(0, 5, lambda _, m: 1.5 * m - 0.5 * (m @ m.T) @ m, matrix)  # <- first


@jax.jit(donate_argnums=0)
def step(w, x):
    return w - orthogonalise(jax.grad(lambda w: jnp.tanh(x @ w).sum())(w))


step(make((4096, 8192), "data"), make((1 << 16, 4096), "data"))
