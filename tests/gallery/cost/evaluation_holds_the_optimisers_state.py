# expect: held-array
# says: in `state['moments']`
from pod import jax, jnp, make


def create():
    first, second = (make((16384, 16384)) for _ in range(2))  # <- first
    return {"weights": make((4096, 4096)), "moments": {"first": first, "second": second}}


score = jax.jit(lambda w, x: jnp.tanh(x @ w).sum())
state, x = create(), make((1 << 18, 4096), "data")
for _ in range(4):
    score(state["weights"], x)
