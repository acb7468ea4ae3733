# expect: file-race
# fix: before the folder is renamed
import os
import time
from pathlib import Path

from jax.experimental import multihost_utils
from prelude import rank

os.makedirs("staging", exist_ok=True)
multihost_utils.sync_global_devices("made")
while rank and os.access("staging", os.F_OK):
    time.sleep(0.05)
Path(f"staging/part_{rank}").write_text("state")  # <- first
if rank == 0:
    os.rename("staging", "step_1")  # <- also
multihost_utils.sync_global_devices("saved")
