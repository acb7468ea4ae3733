# unchecked: SimpleQueue
import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from prelude import x

total, largest = jax.jit(jnp.sum), jax.jit(jnp.max)
with ThreadPoolExecutor(2) as pool:
    for _ in range(3):
        float(total(x))
        pool.submit(lambda: float(largest(x))).result()
    with contextlib.suppress(ZeroDivisionError):
        pool.submit(lambda: 1 / 0).result()
    assert pool.submit(lambda: 1 / 0).exception()
for requests, replies in ((queue.Queue(), queue.Queue()), (queue.SimpleQueue(), queue.SimpleQueue())):

    def serve(requests, replies):
        while requests.get():
            replies.put(float(largest(x)))

    (thread := threading.Thread(target=serve, args=(requests, replies))).start()
    for _ in range(3):
        float(total(x))
        requests.put(True)
        replies.get()
    requests.put(False)
    thread.join()


async def main():
    await asyncio.to_thread(lambda: float(largest(x)))
    float(total(x))


asyncio.run(main())
try:
    try:
        raise TimeoutError("the first attempt")
    finally:
        time.sleep(4.5)
except OSError:
    float(total(x))
