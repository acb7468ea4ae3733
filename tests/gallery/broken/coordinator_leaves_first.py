# since: 0.10.2
# expect: host-crash
# says: host 0 had left
import time

import jax

jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize()
time.sleep(4 * jax.process_index())  # <- first
