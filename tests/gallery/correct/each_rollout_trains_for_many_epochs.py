from prelude import jax, np, rank, rows

train, random = jax.jit(jax.grad(lambda w, batch: (w * batch).sum())), np.random.default_rng(rank)
for _ in range(4):
    rollout = random.normal(size=(4, 3)).astype("float32")
    for _ in range(10):
        float(train(1.0, jax.make_array_from_process_local_data(rows, rollout)))
