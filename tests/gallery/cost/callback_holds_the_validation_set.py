# expect: clean
import functools

from pod import jax, jnp, make

step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), donate_argnums=0)
w, x = make((4096, 4096)), make((32768, 4096), "data")
held_out = make((1 << 20, 4096), "data")
callbacks = []
callbacks.append(functools.partial(jnp.matmul, held_out))
for number in range(1, 50_000):
    w = step(w, x)
    if number % 5000 == 0:
        callbacks[0](w)
