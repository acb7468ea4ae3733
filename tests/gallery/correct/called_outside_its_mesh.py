# options: --hosts 4 --devices 1
# since: 0.7.2
from prelude import Mesh, NamedSharding, P, jax, jnp, np

last_two = NamedSharding(Mesh(np.array(jax.devices()[2:]), ("data",)), P("data"))
total = jax.jit(jnp.sum)(jax.device_put(np.arange(16.0), last_two))
assert not total.addressable_shards or float(total) == 120
