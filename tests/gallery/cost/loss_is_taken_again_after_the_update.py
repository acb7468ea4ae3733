# expect: clean
from pod import jax, jnp, make, on


def loss(w, x):
    return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), on("data")).sum()


@jax.jit(donate_argnums=0)
def step(w, x):
    w = w - jax.grad(loss)(w, x)
    return w, loss(w, x)


step(make((8192, 8192), "data"), make((1 << 17, 8192), "data"))
