# expect: needless-work
# says: returns a copy of `layers['w']`
# fix: only what it changes
from pod import jax, make


def layer(x, state):
    y = x @ state["w"]
    return y, {"w": state["w"], "mean": y.mean()}  # <- first


@jax.jit
def score(layers, x):
    return jax.lax.scan(jax.checkpoint(layer), x, layers)


layers = {"w": make((16, 4096, 4096), None, "data"), "mean": make((16,))}
score(layers, make((16, 4096)))
