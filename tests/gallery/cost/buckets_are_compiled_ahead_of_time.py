# expect: clean
from pod import jax, jnp, on

score = jax.jit(lambda x: jnp.tanh(x))
programs = {n: score.lower(jax.ShapeDtypeStruct((16, n), "f", sharding=on("data"))).compile() for n in range(1, 12)}
