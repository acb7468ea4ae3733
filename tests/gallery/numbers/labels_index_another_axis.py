# expect: layout-dependent
import numpy as np
from pod import P, draw, jax, jnp, put, sharded


@sharded((P("data"), P("data")), P())
def loss(scores, labels):
    centred = scores - scores.mean(axis=0)  # <- first
    return jax.lax.pmean(jax.nn.log_softmax(centred)[jnp.arange(len(labels)), labels].mean(), "data")


loss(put(draw(12, 5), "data"), put(np.arange(12) % 5, "data"))
