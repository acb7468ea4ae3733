# expect: clean
import collections

from pod import jax, jnp, make

step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w))
w, x = make((4096, 4096)), make((32768, 4096), "data")
window = collections.deque(maxlen=64)
for _ in range(10):
    w = step(w, x)
    window.append(w)
