# expect: needless-work
# says: `add_now` sums 256.00 MiB over `data` in each launch, and only adds that to `total`
# fix: leading axis that is sharded along `data`
from pod import jax, jnp, make


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def add_now(w, total, x):
    return total + gradient(w, x) / 4  # <- first


def add_by_shard(w, totals, x):
    return totals + jax.vmap(gradient, (None, 0))(w, x.reshape(16, -1, 8192)) / 4


def descend(w, x):
    return w + gradient(w, x) * -0.1


now, by_shard, update = (jax.jit(f, donate_argnums=n) for f, n in ((add_now, 1), (add_by_shard, 1), (descend, 0)))
w, x = make((8192, 8192)), make((4096, 8192), "data")
total, totals = make((8192, 8192)), make((16, 8192, 8192), "data")
for _ in range(2):
    for _ in range(2):
        total, totals = now(w, total, x), by_shard(w, totals, x)
    w = update(w, x)
