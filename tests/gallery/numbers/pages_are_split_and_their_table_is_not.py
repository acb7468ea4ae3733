# expect: layout-dependent
# fix: as their indices
import numpy as np
from pod import P, draw, jax, put, sharded


@sharded((P("data"), P(), P()), P())
def read(cache, pages, slots):
    return jax.lax.pmean(cache[pages, slots].sum(), "data")  # <- first


read(put(draw(8, 3), "data"), put(np.array([1, 6])), put(np.array([0, 2])))
