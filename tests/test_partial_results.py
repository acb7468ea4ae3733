"""A figure that covers a part of the data gets a warning, and one that covers all of it, or says whose it is, none."""

import textwrap

import pytest
from test_gallery import HAS_TRAILS, marked

pytestmark = [pytest.mark.gallery, pytest.mark.skipif(not HAS_TRAILS, reason="needs Python 3.12 or later")]

START = """\
import time
from jax.experimental import multihost_utils
from prelude import P, NamedSharding, everywhere, jax, jnp, mesh, np, rank, rows, spread, x
evaluate = jax.jit(lambda w, batch: (batch * w).sum())
@jax.jit
def train(w, batch):
    return w - 0.001 * jax.grad(lambda w: (batch * w).sum())(w)
def put(batch):
    return jax.make_array_from_process_local_data(rows, np.split(batch, 2)[rank])
def own_rows(array):
    return np.concatenate([shard.data for shard in array.addressable_shards])
w, training = np.float32(1), np.arange(57.0, dtype="float32").reshape(19, 3)
for n in range(len(training) // 8):
    w = train(w, put(training[8 * n : 8 * n + 8]))
held_out = np.arange(100.0, 163.0, dtype="float32").reshape(21, 3)
"""


def findings_of(workspace, body):
    source = START + textwrap.dedent(body)
    workspace.job(source)
    outcome = workspace.run("--numbers", "job.py")
    assert outcome.status == 0, outcome.stderr
    lines = {place["line"] for finding in outcome.report["findings"] for place in finding["locations"]}
    assert marked(source, "here") <= lines, outcome.stderr
    return [(finding["kind"], finding["summary"]) for finding in outcome.report["findings"]]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            """
            def batches(data):
                for start in range(0, len(data) - 7, 8):  # <- here
                    yield put(data[start : start + 8])
            print(sum(float(evaluate(w, batch)) for batch in batches(held_out)))
            """,
            "5 of the 21 rows",
        ),
        (
            """
            def batches(data):
                for start in range(0, len(data), 8):
                    batch = data[start : start + 8]
                    if len(batch) < 8:  # <- here
                        break
                    yield put(batch)
            for batch in batches(held_out):
                float(evaluate(w, batch))
            """,
            "5 of the 21 rows",
        ),
        (
            """
            mine = np.arange(33.0, dtype="float32").reshape(11, 3) + 100 * rank
            count = len(mine) // 4  # <- here
            for n in range(count):
                float(evaluate(w, jax.make_array_from_process_local_data(rows, mine[4 * n : 4 * n + 4])))
            """,
            "3 of host 0's 11 rows",
        ),
        (
            """
            score = jax.pmap(lambda batch: jax.lax.psum(batch.sum(), "i"), "i")
            mine = np.arange(33.0, dtype="float32").reshape(11, 3) + 100 * rank
            for batch in mine[: len(mine) // 4 * 4].reshape(-1, 2, 2, 3):  # <- here
                float(score(batch)[0])
            """,
            "3 of host 0's 11 rows",
        ),
        (
            """
            scores = own_rows(jax.jit(lambda batch: batch * 2)(put(held_out[:8])))
            mean = float(scores.mean())  # <- here
            if rank == 0:
                print("score", mean)
            """,
            "host 0 reports `mean`",
        ),
    ],
    ids=["generator", "short-batch", "each-hosts-own-data", "pmap", "one-hosts-mean"],
)
def test_figure_that_covers_a_part(warm, body, words):
    ((kind, summary),) = findings_of(warm, body)
    assert kind == "partial-result" and words in summary


def test_figures_that_cover_all_or_say_whose_they_are(warm):
    body = """
        def as_many_as_asked_for():
            for n in range(2):
                float(evaluate(w, put(held_out[8 * n : 8 * n + 8])))

        def remainder_apart(data):
            score = jax.jit(lambda batch: batch.max())
            for n in range(len(data) // 8):
                float(score(put(data[8 * n : 8 * n + 8])))
            rest = data[16:]
            return rest.max()

        def whole_batches(data):
            lowest = jax.jit(lambda batch: batch.min())
            return [float(lowest(put(data[8 * n : 8 * n + 8]))) for n in range(len(data) // 8)]

        def last_rows(data):
            return float(np.min(data[16:]))

        remainder_apart(held_out)
        min(*whole_batches(held_out), last_rows(held_out))
        as_many_as_asked_for()

        began = time.time()
        scores = own_rows(jax.jit(lambda batch: batch * 2)(put(held_out[:8])))
        part, rate = float(scores.mean()), float(scores.sum()) / (time.time() - began)
        own, first = float(scores.max()), float(scores[0, 0])
        highest = float(multihost_utils.process_allgather(own).max())
        if rank == 0:
            print("on this host", part)
            print("rate", rate)
            print("the first prediction", first)
            print("highest", highest)
        """
    assert findings_of(warm, body) == []
