# expect: clean
from pod import jax, jnp, make


def add(w, total, x):
    return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def apply(w, total):
    return w - total, total * 0.9


add, apply = jax.jit(add, donate_argnums=1), jax.jit(apply, donate_argnums=(0, 1))
w, total, x = make((8192, 8192)), make((8192, 8192)), make((4096, 8192), "data")
for _ in range(3):
    w, total = apply(w, add(w, total, x))
