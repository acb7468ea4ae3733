"""Where a job's source takes its launcher's rank for `jax.process_index()`, and where it keeps them apart."""

import pytest

from deskpod.analysis.rank_flow import RankFlow
from deskpod.analysis.user_source import Source

pytestmark = pytest.mark.quick

RANKS = [
    "rank = int(os.environ['TPU_WORKER_ID'])",
    "rank = int(os.getenv('TPU_WORKER_ID', '0'))",
    "def worker():\n    return int(os.environ.get('TPU_WORKER_ID'))\nrank = worker()",
    "jax.distributed.initialize(address, 4, process_id=args.node)\nrank = args.node",
]
USES = {
    "broadcast_one_to_all(seed if rank == 0 else 0)": ["broadcast"],
    "seed = 0\nif rank == 0:\n    seed = draw()\nbroadcast_one_to_all(seed)": ["broadcast"],
    "jax.local_devices(process_index=rank)": ["index"],
    "jax.devices()[rank * 4 : (rank + 1) * 4]": ["index"],
    "process_allgather(count)[rank]": ["index"],
    "[d for d in jax.devices() if d.process_index == rank]": ["index"],
    "assert rank == jax.process_index()": ["compare"],
    "broadcast_one_to_all(seed if rank == 0 else 0, is_source=rank == 0)": [],
    "files[rank::4]": [],
    "def read(tells):\n    if tells:\n        print(1)\n    return 5\nbroadcast_one_to_all(read(rank == 0))": [],
    "def read(leads):\n    return draw() if leads else 0\nbroadcast_one_to_all(read(rank == 0))": ["broadcast"],
    "for step in tqdm(range(9), disable=rank != 0):\n    broadcast_one_to_all(step > 5)": [],
    "process_allgather(rank)[jax.process_index()]": [],
    "if rank == 0:\n    print(broadcast)": [],
}


def mixes(text):
    return [mix.how for mix in RankFlow(Source(text), ["TPU_WORKER_ID"]).mixes]


@pytest.mark.parametrize("use", USES)
def test_use_of_a_rank(use):
    assert [mixes(f"{rank}\n{use}\n") for rank in RANKS] == [USES[use]] * len(RANKS)
    assert mixes(f"worker = os.environ['TPU_WORKER_ID']\nrank = jax.process_index()\n{use}\n") == []
