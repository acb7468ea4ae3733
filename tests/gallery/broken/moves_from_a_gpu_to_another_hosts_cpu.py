# options: --pod h100-16
# since: 0.7.2
# expect: host-exception non-local-device
import jax
import numpy as np

jax.distributed.initialize()
learner, actor = (
    jax.NamedSharding(jax.sharding.Mesh(devices[:1], "x"), jax.sharding.PartitionSpec())
    for devices in (jax.local_devices(0), jax.local_devices(1, backend="cpu"))
)
jax.device_put(jax.device_put(np.arange(8.0), learner), actor)  # <- first
