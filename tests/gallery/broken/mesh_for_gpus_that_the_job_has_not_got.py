# options: --pod h100-16 --scheduler slurm
# expect: host-exception
# fix: pass local_device_ids
import jax
import numpy as np

jax.distributed.initialize()  # <- also
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 8)), ("replica", "fsdp"))  # <- first
