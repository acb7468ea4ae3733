# options: --pod h100-16
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

jax.distributed.initialize()
whole = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.sharding.PartitionSpec())
padding = [bytearray(1 << 20) for _ in range(jax.process_index())]  # so that addresses differ


@jax.jit
def inspected(x):
    jax.debug.inspect_array_sharding(x, callback=lambda sharding: None)
    return 2 * x


video = inspected(jax.jit(lambda: jnp.ones((4, 8)), out_shardings=whole)())
with tempfile.NamedTemporaryFile(dir=".") as file:
    if jax.process_index() == 0:
        np.save(file, np.asarray(video.astype(np.uint8)))
