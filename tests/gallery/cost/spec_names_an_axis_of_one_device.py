# expect: out-of-memory
# says: weights['up']
from pod import jax, make, mesh_of

FSDP = "data"  # <- first
mesh_of(data=1, expert=16)
weights = {"up": make((1 << 17, 3 << 15), FSDP)}
jax.jit(lambda weights: jax.tree.map(lambda w: w / 2, weights))(weights)
