# expect: resume-differs
# says: launch 4 of `step` the `x` of launch 1
# fix: the loader still holds 1 from before
# options: --kill 1@step:6 --restart
import os

from pod import draw, jax, jnp, np, put, rank


@jax.jit
def step(w, x):
    return w - 0.1 * jnp.tanh(x @ w) @ x


batches, start, w = draw(9, 8, 4), 0, draw(4)
ahead, position = [batches[0]], 1
if os.path.exists("saved.npy"):
    start, position, w = 3, 3, np.load("saved.npy")
w = put(w)
for n in range(start, 8):
    if not ahead:
        ahead, position = [batches[position]], position + 1
    w = step(w, put(ahead.pop(), "data"))  # <- first
    if rank == 0 and n == 2:
        np.save("saved.npy", w)
