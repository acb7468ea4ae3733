# expect: needless-work
# says: only to multiply them by zero
# says: compiled with the fix
from pod import jax, jnp, make


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.sum()


def step(weights, x):
    rates = [0.0] * (len(weights) - 1) + [0.1]
    gradients = jax.grad(loss)(weights, x)
    return [w - rate * g for w, rate, g in zip(weights, rates, gradients, strict=True)]  # <- first


jax.jit(step, donate_argnums=0)([make((2048, 2048)) for _ in range(5)], make((1 << 18, 2048), "data"))
