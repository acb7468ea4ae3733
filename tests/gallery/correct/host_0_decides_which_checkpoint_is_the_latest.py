import glob
import os

import numpy as np
from jax.experimental import multihost_utils
from prelude import rank

if rank == 0:
    os.makedirs("saves")
    np.save("saves/0.npy", np.zeros(2))
found = glob.glob("saves/*.npy")
count = multihost_utils.broadcast_one_to_all(np.int32(len(found)))
