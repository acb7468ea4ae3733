import contextlib
from concurrent.futures import ThreadPoolExecutor

import prelude  # noqa: F401

items, parts = iter(range(2)), [1, 2]
with ThreadPoolExecutor(4) as pool:
    ahead = [pool.submit(next, items) for _ in range(4)]
    first = ahead[0].result()
    reads = [pool.submit(lambda number: parts[number], number) for number in range(5)]
with contextlib.suppress(IndexError):
    whole = [read.result() for read in reads]
