import multiprocessing
import threading
from multiprocessing.pool import ThreadPool

from prelude import jax, x

train, evaluate = jax.jit(lambda x: x.sum()), jax.jit(lambda x: x.max())
with ThreadPool(1) as pool:
    for _ in range(2):
        float(train(x))
        pool.apply(lambda: float(evaluate(x)))


def serve():
    while there.recv():
        there.send(float(evaluate(x)))


here, there = multiprocessing.Pipe()
threading.Thread(target=serve).start()
for _ in range(2):
    float(train(x))
    here.send(True)
    here.recv()
here.send(False)
