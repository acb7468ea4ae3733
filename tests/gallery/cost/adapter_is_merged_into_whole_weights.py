# expect: clean
from pod import jax, jnp, make, on

weights, change = make((1 << 14, 1 << 14), "data"), make((1 << 14, 16))
merge = jax.jit(lambda w, change: w + change @ change.T, out_shardings=on())
decode = jax.jit(lambda w, x: jax.lax.fori_loop(0, 256, lambda _, x: jnp.tanh(x @ w), x))
decode(merge(weights, change), make((1 << 14, 1 << 14), "data"))
