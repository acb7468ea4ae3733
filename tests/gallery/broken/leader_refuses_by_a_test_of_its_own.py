# expect: host-exception
from prelude import rank

names = ["step-1", "step-tmp"]


def save(name):
    if rank == 0:
        newest = max([*names, name])
        if newest != name:  # <- behind
            raise ValueError("a later checkpoint exists")  # <- first


save("step-2")
