# expect: clean
from pod import jax, jnp, make

step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), donate_argnums=0)
w, x = make((16384, 16384)), make((64, 16384), "data")
best, least = jnp.copy(w), float("inf")
for _ in range(2):
    for _ in range(3):
        w = step(w, x)
    if (loss := float(jnp.sum(w))) < least:
        best, least = jnp.copy(w), loss
jnp.sum(best)
