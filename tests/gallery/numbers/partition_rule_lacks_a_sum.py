# expect: replica-mismatch
# unchecked: replay
# fix: in the custom_partitioning rule
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from pod import P, draw, jax, put


@custom_partitioning
def column_sums(x):
    return x.sum(axis=0)


def partition(mesh, arguments, result):
    return mesh, lambda x: x.sum(axis=0), NamedSharding(mesh, P()), (arguments[0].sharding,)  # <- also


column_sums.def_partition(partition=partition, sharding_rule="i j -> j")
step = jax.jit(lambda bias, x: bias - column_sums(x))
bias = put(draw(3))
for _ in range(3):
    bias = step(bias, put(draw(8, 3), "data"))  # <- first
