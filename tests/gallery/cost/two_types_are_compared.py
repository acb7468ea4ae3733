# expect: clean
from pod import jax, jnp, make

score = jax.jit(lambda w, x: jnp.tanh(x @ w.astype(x.dtype)).sum())
x = make((262144, 4096), "data")
for dtype in (jnp.float32, jnp.bfloat16):
    w = make((4096, 4096), dtype=dtype)
    scores = [score(w, x) for _ in range(4)]
