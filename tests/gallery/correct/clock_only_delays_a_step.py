import time

from prelude import jax, x

step, done, due = jax.jit(lambda x: x.sum()), 0, time.monotonic()
while done < 3:
    if time.monotonic() < due:
        time.sleep(0.01)
        continue
    float(step(x))
    done, due = done + 1, time.monotonic() + 0.05
