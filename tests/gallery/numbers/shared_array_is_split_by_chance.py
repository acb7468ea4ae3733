# expect: layout-dependent
# fix: take `data` out
from pod import P, draw, put, sharded


@sharded((P("data"), P("data"), P("data")), P("data"))
def lift(gains, speeds, masses):
    thrust = (gains * speeds).sum(axis=1)  # <- first
    return thrust / masses


lift(put(draw(4), "data"), put(draw(4, 4), "data"), put(draw(4) + 5, "data"))
