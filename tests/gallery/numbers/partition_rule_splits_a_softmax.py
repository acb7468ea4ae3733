# expect: wrong-result
# fix: put None for dimension 1
from jax.experimental.custom_partitioning import custom_partitioning
from pod import draw, jax, put


def kernel(scores):
    return scores / scores.sum(axis=1, keepdims=True)  # <- first


def partition(mesh, arguments, result):
    return mesh, kernel, arguments[0].sharding, (arguments[0].sharding,)


normalise = custom_partitioning(kernel)
normalise.def_partition(partition=partition, sharding_rule="q k -> q k")
jax.jit(lambda scores: 2 * normalise(scores))(put(draw(3, 16) ** 2, None, "data"))
