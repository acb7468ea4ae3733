# expect: held-array
from pod import jax, jnp, make

step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), donate_argnums=0)
kept = jax.jit(lambda w: w * 0.02)(make((16384, 16384)))  # <- first
x = make((64, 16384), "data")
for _ in range(2):
    w = jnp.copy(kept)
    for _ in range(3):
        w = step(w, x)
    kept = w
