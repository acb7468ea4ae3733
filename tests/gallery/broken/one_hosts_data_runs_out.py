# expect: duplicate-data warning
# since: 0.8
from prelude import jax, np, rank, rows

train = jax.jit(jax.grad(lambda w, batch: (w * batch).sum()))
records = iter(np.random.default_rng(rank).normal(size=(16 - 12 * rank, 4, 3)).astype("float32"))
for _ in range(16):
    batch = jax.make_array_from_process_local_data(rows, next(records, np.zeros((4, 3), "float32")))  # <- first
    float(train(1.0, batch))
