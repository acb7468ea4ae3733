# expect: clean
import collections

from pod import jax, jnp, make

Restart = collections.namedtuple("Restart", "step field")


class Best:
    def offer(self, field):
        self.field = field


advance, relax, smooth = (jax.jit(each) for each in (lambda a: jnp.sin(a), lambda b: jnp.cos(b), lambda c: c * 2))
first, second, third = (make((1 << 16, 1 << 14), "data") for _ in range(3))
best = Best()
for n in range(1, 6):
    first = advance(first)
    second = relax(second)
    third = smooth(third)
    if n % 100 == 0:
        latest = {"step": n, "field": first}
        good = Restart(n, second)
        best.offer(third)
