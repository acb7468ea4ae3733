from prelude import jax, np, spread

score = jax.jit(lambda x: x.sum())
for length in range(1, 11):
    score(spread(np.ones((8, length))))
batch = spread(np.ones((8, 3)))
for _ in range(40):
    score(batch)
