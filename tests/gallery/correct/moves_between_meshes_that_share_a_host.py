# options: --hosts 3 --devices 2
# since: 0.7.2
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize()
devices, values = np.array(jax.devices()), np.arange(8.0)
array = jax.device_put(values, NamedSharding(Mesh(devices[:4], "x"), P("x")))
for order in ([1, 2, 3, 4], [2, 3, 4, 5], [0, 1, 4, 5]):
    array = jax.device_put(array, NamedSharding(Mesh(devices[order], "x"), P("x")))
    assert all(np.array_equal(shard.data, values[shard.index]) for shard in array.addressable_shards)
