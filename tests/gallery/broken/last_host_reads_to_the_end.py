# expect: order-mismatch
import numpy as np
from prelude import hosts, jax, rank, x

evaluate, train = jax.jit(lambda x: x.sum()), jax.jit(lambda x: x.max())
start = 2 * rank
end = start + 2
if rank == hosts - 1:  # <- behind
    end = None
rows = np.arange(3 * hosts)[start:end]
for _ in rows:  # <- parts
    evaluate(x)  # <- first
train(x)
