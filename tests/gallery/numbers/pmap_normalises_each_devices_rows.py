# expect: layout-dependent
# fix: axis_name
import numpy as np
from pod import jax, jnp


def loss(w, x):
    centred = x - x.mean(axis=0)  # <- first
    return jnp.square(centred @ w).mean()


step = jax.pmap(lambda w, x: w - jax.lax.pmean(jax.grad(loss)(w, x), "batch"), "batch")
step(np.ones((2, 3), "float32"), np.random.default_rng(jax.process_index()).normal(size=(2, 5, 3)).astype("float32"))
