from prelude import jax, np, rank, rows

train, evaluate = jax.jit(jax.grad(lambda w, batch: (w * batch).sum())), jax.jit(lambda w, batch: (w * batch).sum())
records = iter(np.random.default_rng(rank).normal(size=(16 - 12 * rank, 4, 3)).astype("float32"))
float(train(1.0, jax.device_put(np.ones((8, 3), "float32"), rows)))
for _ in range(16):
    float(evaluate(1.0, jax.make_array_from_process_local_data(rows, next(records, np.zeros((4, 3), "float32")))))
