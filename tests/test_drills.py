import json
import re

import pytest
from harness import needs

from deskpod.record.drills import Drill
from deskpod.support.errors import DeskpodError

TRAINING = """
    import os, sys
    import orbax.checkpoint as ocp
    from prelude import jax, np, rank, spread

    @jax.jit
    def train_step(w):
        return w * 0.9 + w.mean()

    w, start = spread(np.arange(8.0)), 0
    options = ocp.CheckpointManagerOptions(save_interval_steps=3, enable_async_checkpointing=sys.argv[1] == "async")
    manager = ocp.CheckpointManager(os.path.abspath("checkpoints"), options=options)
    if (saved := manager.latest_step()) is not None:
        w, start = manager.restore(saved, args=ocp.args.StandardRestore({"w": w}))["w"], saved + 1
    for step in range(start, 7):
        w = train_step(w)
        manager.save(step, args=ocp.args.StandardSave({"w": w}))
    manager.close()
    print(f"from step {start}: {float(w.mean()):.3f}")
"""

LOOP = """
    import signal, sys, time
    from jax.experimental import multihost_utils
    from prelude import jax, rank, x

    @jax.jit
    def train_step(x):
        return x.sum()

    told = []
    if sys.argv[1] == "alone":
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    for step in range(int(sys.argv[2])):
        float(train_step(x))
        time.sleep(0.02)
        if told:
            multihost_utils.sync_global_devices("save")
        if sys.argv[1] == "together" and multihost_utils.reached_preemption_sync_point(step):
            print("saved")
            if sys.argv[3:]:
                raise RuntimeError("preempted")
            sys.exit(143)
"""


def test_killed_and_restarted_on_more_hosts(workspace):
    workspace.job(TRAINING)
    outcome = workspace.run("--devices=1", "--kill=1@train_step:6", "--restart-on=4", "job.py", "sync")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert outcome.printed == [f"from step 4: {3.5 * 1.9**7:.3f}"]
    assert outcome.report["run"]["hosts"] == 4
    assert outcome.report["drills"][0] == "host 1 was killed at launch 6 of `train_step` (job.py:15)"
    workspace.deskpod("report", "--json", "again.json")
    assert json.loads((workspace.path / "again.json").read_text()) == outcome.report


def test_orbax_without_a_shared_disk(workspace):
    workspace.job(TRAINING)
    outcome = workspace.run("--separate-dirs", "--timeout=90", "job.py", "async")
    assert (outcome.status, outcome.kinds) == (1, ["unshared-disk"]), outcome.stderr
    (finding,) = outcome.report["findings"]
    assert (finding["hosts"], finding["locations"][0]["file"]) == ([1], "job.py")
    assert "checkpoints/" in finding["evidence"] and "Orbax" in finding["explanation"]
    assert not (workspace.path / "checkpoints").exists()


def test_a_job_that_needs_no_shared_disk_passes(workspace):
    workspace.write("data/words.txt", "kept")
    workspace.job(
        """
        import os, pathlib
        from jax.experimental.multihost_utils import sync_global_devices
        from prelude import rank

        assert open("data/words.txt").read() == "kept"
        for turn in range(2):
            if rank == turn and not os.path.exists("cache"):
                pathlib.Path("cache").write_text(str(rank))
            sync_global_devices(str(turn))
        pathlib.Path("data/words.txt").write_text("changed")
        assert open("cache").read() == str(rank)
        """
    )
    outcome = workspace.run("--separate-dirs", "job.py")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert (workspace.path / "data/words.txt").read_text() == "kept"


def test_findings_name_the_users_file_and_not_a_hosts_copy(warm):
    warm.job("from prelude import jax, rank, x\n\njax.jit(lambda x: (x + rank).sum())(x)")
    (finding,) = warm.run("--separate-dirs", "job.py").report["findings"]
    assert finding["kind"] == "program-mismatch"
    assert (finding["locations"][0]["file"], finding["locations"][0]["line"]) == ("job.py", 3)
    assert "rank" in finding["locations"][0]["source"]


@pytest.mark.gallery
def test_preempted_job_that_saves_together(workspace):
    workspace.job(LOOP)
    outcome = workspace.run("--preempt=1@train_step:3", "job.py", "together", "5000")
    assert (outcome.status, outcome.kinds, outcome.printed) == (0, [], ["saved"]), outcome.stderr
    assert outcome.report["run"]["ending"] == "drilled"
    assert outcome.report["drills"][0].endswith("the job ended within its notice")


def test_preempted_job_that_leaves_by_its_own_exception(warm):
    warm.job(LOOP)
    outcome = warm.run("--preempt=1@train_step:3", "job.py", "together", "5000", "raises")
    assert any("`RuntimeError: preempted`" in what for what in outcome.report["not_checked"]), outcome.stderr
    assert (outcome.status, outcome.kinds, outcome.printed) == (0, [], ["saved"]), outcome.stderr


def test_preempted_job_that_saves_on_one_host(warm):
    warm.job(LOOP)
    assert warm.run("--preempt=1@train_step:3", "job.py", "alone", "5000").kinds == ["order-mismatch"]


def test_preempted_job_that_takes_no_notice(warm):
    warm.job(LOOP)
    outcome = warm.run("--preempt=0@train_step:3=1", "job.py", "deaf", "5000")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    assert outcome.report["drills"][0].endswith("was killed 1 s later")
    assert any("--restart" in what for what in outcome.report["not_checked"])


def test_delay_is_no_stall_and_a_drill_that_never_happens_is_no_pass(warm):
    warm.job(LOOP)
    outcome = warm.run("--delay=1@train_step:2=6", "--kill=0@train_step:9", "job.py", "deaf", "3")
    assert (outcome.status, outcome.kinds) == (2, []), outcome.stderr
    assert outcome.report["run"]["seconds"] > 6
    assert re.search(r"--kill never happened.*3 of `train_step`", outcome.report["problems"][0])


def test_a_second_kill_is_not_dropped_in_silence(warm):
    outcome = warm.run("--kill=0@1", "--kill=1@1", "job.py")
    assert (outcome.status, "give --kill once" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    ("restore", "said"),
    [
        (
            "np.load('w.npy')",
            "it resumed from w.npy, saved after launch 3 of `train_step`, and so lost 2 of 5 launches",
        ),
        ("np.load('w.npy')[9]", "it did not resume: the restart failed before it had launched `train_step`"),
    ],
)
def test_summary_counts_the_step_and_not_a_helper(warm, restore, said):
    warm.job(
        f"""
        import os
        from jax.experimental.multihost_utils import sync_global_devices
        from prelude import everywhere, jax, np, rank

        @jax.jit
        def train_step(w):
            return w * 0.9

        norm = jax.jit(lambda w: w @ w)
        start, w = (3, {restore}) if os.path.exists("w.npy") else (0, np.ones(4, np.float32))
        w = jax.device_put(w, everywhere)
        for step in range(start, 8):
            w = train_step(w)
            [float(norm(w)) for _ in range(4)]
            if step == 2:
                rank or np.save("w.npy", np.asarray(w))
            sync_global_devices("in step")  # or host 0 may lag when host 1 is killed
        """
    )
    assert said in warm.run("--kill=1@train_step:6", "--restart", "job.py").report["drills"]


@pytest.mark.parametrize(
    ("action", "text", "drill"),
    [
        ("kill", "1@20", Drill("kill", 1, 20)),
        ("preempt", "0@<lambda>:2", Drill("preempt", 0, 2, "<lambda>", 30)),
        ("delay", "3@step:1=0.5", Drill("delay", 3, 1, "step", 0.5)),
        *(("kill", text, None) for text in ("", "1", "1@0", "1@step", "1@2=3", "-1@2")),
        ("delay", "1@2", None),
    ],
)
def test_when(action, text, drill):
    if drill:
        assert Drill.parse(action, text) == drill
    else:
        with pytest.raises(DeskpodError, match=f"--{action}"):
            Drill.parse(action, text)


PARTS = """
    import os, pickle
    from jax.experimental.multihost_utils import sync_global_devices
    from prelude import jax, np, rank, spread

    @jax.jit
    def train_step(w):
        return w * 0.9 + w.mean()

    w, start = spread(np.arange(8.0)), 0
    if os.path.exists("saved"):
        with open(f"saved/part-{rank}.pkl", "rb") as file:
            start = pickle.load(file)
    for step in range(start, 7):
        w = train_step(w)
        if step == 2:
            os.makedirs("saved", exist_ok=True)
            with open(f"saved/part-{rank}.pkl", "wb") as file:
                pickle.dump(step + 1, file)
            sync_global_devices("saved")
"""


def test_failed_restart_says_what_the_first_run_wrote(warm):
    warm.job(PARTS)
    outcome = warm.run("--devices=1", "--kill=1@train_step:5", "--restart-on=4", "job.py")
    assert outcome.kinds == ["host-exception"], outcome.stderr
    (finding,) = outcome.report["findings"]
    assert "one part-#.pkl for each of its 2 hosts, and the restart has 4" in finding["explanation"], outcome.stderr
    assert [place["line"] for place in finding["locations"][:2]] == [11, 17] and "whole arrays" in finding["fix"]


@needs("proc")
def test_failed_restart_names_the_mark_that_came_before_its_data(warm):
    warm.job("""
        from pathlib import Path
        from prelude import jax, rank, x

        train_step = jax.jit(lambda x: x.sum())
        if Path(f"saved-{rank}/mark").exists():
            Path(f"saved-{rank}/data").read_text()
        Path(f"saved-{rank}").mkdir(exist_ok=True)
        Path(f"saved-{rank}/mark").write_text("whole")
        for _ in range(5):
            float(train_step(x))
        Path(f"saved-{rank}/data").write_text("state")
    """)
    outcome = warm.run("--kill", "1@4", "--restart", "job.py")
    (finding,) = outcome.report["findings"]
    assert "mark, but never data beside it" in finding["explanation"], outcome.stderr
    assert "before the one that marks" in finding["fix"]


def test_unbroken_run_goes_past_the_kill_and_leaves_no_trace(workspace):
    workspace.job(
        """
        import os
        from prelude import jax, np, rank, spread

        @jax.jit
        def train_step(w, batch):
            return w + batch.mean()

        w, start, first = np.float32(0), 0, not os.path.exists("state.npy")
        if not first:
            start, w = 2, np.load("state.npy")
        log = open(f"log-{rank}", "a", buffering=1)
        for step in range(start, 12):
            epoch = (step - start) // 8  # the fault: a restart begins the second epoch late
            w = train_step(w, spread(np.arange(8.0) + step + 100 * epoch))
            print(first, step, file=log)
            if rank == 0 and step in (1, 10) and first:
                np.save("state.npy" if step == 1 else "too-late.npy", w)
        """
    )
    outcome = workspace.run("--numbers", "--kill=1@train_step:4", "--restart", "job.py")
    assert outcome.kinds == ["resume-differs"] and "`batch`" in outcome.stderr, outcome.stderr
    assert not (workspace.path / "too-late.npy").exists()
    for rank in range(2):
        assert "True 4" not in (workspace.path / f"log-{rank}").read_text()


@needs("proc")
@pytest.mark.parametrize("writer", ["itself", "child"])
def test_nothing_is_written_after_the_kill(workspace, writer):
    workspace.job(
        """
        import subprocess, sys
        from prelude import jax, np, rank, x

        @jax.jit
        def train_step(w, x):
            return w + x.mean()

        w, child = np.float32(0), None
        print(f"host {rank} finds", open(f"out/seen-{rank}", "a+").tell() // 2)
        if sys.argv[1] == "child":
            child = subprocess.Popen(["sh", "-c", f"cat >> out/seen-{rank}"], stdin=subprocess.PIPE, bufsize=0)
        for step in range(9):
            w = train_step(w, x)
            float(w)
            with open(child.stdin.fileno() if child else f"out/seen-{rank}", "a", closefd=not child) as file:
                print(step, file=file)
        """
    )
    outcome = workspace.run("--out=out", "--numbers", "--kill=1@train_step:4", "--restart", "job.py", writer)
    steps = dict(re.findall(r"host (\d) finds (\d)", outcome.stdout))  # the restart's lines come last
    assert steps["1"] == "3", outcome.stdout + outcome.stderr
    assert steps["0"] in ("2", "3"), outcome.stdout  # the kill may come before host 0 has written its third


def test_hosts_that_all_restore_the_first_ones_sampler(warm):
    warm.job(
        """
        import os
        from jax.experimental.multihost_utils import sync_global_devices
        from prelude import jax, np, rank, rows

        @jax.jit
        def train_step(batch):
            return batch.sum()

        start, seed = np.load("saved.npy") if os.path.exists("saved.npy") else (0, rank)
        for step in range(start, 7):
            batch = np.random.default_rng([seed, step]).normal(size=(4, 2))
            float(train_step(jax.make_array_from_process_local_data(rows, batch)))
            if step == 1:
                if rank == 0:
                    np.save("saved.npy", [2, seed])
                sync_global_devices("saved")
        """
    )
    outcome = warm.run("--kill=1@train_step:5", "--restart", "job.py")
    (finding,) = outcome.report["findings"]
    assert "after the restart" in finding["summary"] and "each host's own state" in finding["fix"], outcome.stderr


def test_drill_names_a_pmap_as_the_job_calls_it(warm):
    warm.job(
        """
        from prelude import jax, np

        train_step = jax.pmap(lambda rows: jax.lax.psum(rows, "i"), "i")
        for step in range(4):
            float(train_step(np.ones(2))[0])
        """
    )
    outcome = warm.run("--kill=1@train_step:3", "--restart", "job.py")
    assert outcome.status == 0 and "killed at launch 3 of `train_step`" in outcome.report["drills"][0], outcome.stderr
    assert "2 launches of `train_step` may be lost" in outcome.report["drills"][2], outcome.stderr


def test_restart_that_reads_half_a_file_is_led_to_the_marker(warm):
    source = """
        import json, os
        from prelude import jax, rank, x

        train_step = jax.jit(lambda x: x.sum())
        if os.path.exists("done"):
            with open("done"), open(f"position-{rank}.json") as file:
                json.load(file)
        for step in range(6):
            float(train_step(x))
            if step == 1:
                upload = open(f"position-{rank}.json", "w")
                upload.write("1")
                if rank == 0:
                    upload.close()
                    open("done", "w").close()
        """
    warm.job(source)
    outcome = warm.run("--kill=1@train_step:4", "--restart", "job.py")
    (finding,) = outcome.report["findings"]
    assert "in the middle of that" in finding["explanation"], outcome.stderr
    assert 'open("done", "w")' in finding["locations"][1]["source"] and "only once" in finding["fix"], outcome.stderr


CHOOSING = """
    import glob, os, pathlib
    from jax.experimental.multihost_utils import sync_global_devices
    from prelude import jax, np, rank, spread

    @jax.jit
    def train_step(w):
        return w * 0.9 + w.mean()

    def number(name):
        return int(str(name).rpartition("-")[2])

    w, start = spread(np.arange(8.0)), 0
    os.makedirs("saved", exist_ok=True)
    if found := {found}:
        start = number(found[-1])
        w = w + np.load(f"saved/step-{{start}}/part-{{rank}}.npy")
    sync_global_devices("restored")
    for step in range(start + 1, 14):
        w = train_step(w)
        if step % 5 == 0:
            os.makedirs(f"saved/step-{{step}}", exist_ok=True)
            np.save(f"saved/step-{{step}}/part-{{rank}}.npy", 0.0)
            sync_global_devices("saved")
            if rank == 0 and step <= {marked_until}:
                pathlib.Path(f"saved/step-{{step}}/done").touch()
"""


@pytest.mark.parametrize(
    ("found", "marked_until", "is_stale"),
    [
        ("sorted(os.listdir('saved'))", 10, True),
        ("[os.path.dirname(each) for each in sorted(glob.glob('saved/*/part-0.npy'))]", 10, True),
        ("[os.path.dirname(each) for each in sorted(glob.glob('saved/*/part-1.npy'))]", 10, True),
        ("sorted(os.listdir('saved'), key=number, reverse=True)", 10, True),
        ("sorted(os.listdir('saved'), key=number)", 10, False),
        ("sorted((each.parent for each in pathlib.Path('saved').glob('*/done')), key=number)", 5, False),
        ("[each for each in os.listdir('saved') if os.path.exists(f'saved/{each}/done')]", 5, False),
    ],
    ids=[
        "as text",
        "paths as text",
        "host 1's paths",
        "oldest",
        "by number",
        "marks are listed",
        "marks are asked for",
    ],
)
def test_restart_that_passes_over_the_latest_checkpoint(warm, found, marked_until, is_stale):
    warm.job(CHOOSING.format(found=found, marked_until=marked_until))
    outcome = warm.run("--kill=1@train_step:12", "--restart", "job.py")
    assert (outcome.status, outcome.kinds) == (0, ["resume-differs"] if is_stale else []), outcome.stderr
    for finding in outcome.report["findings"]:
        assert "from step-5, though the first run had saved step-10" in finding["summary"]
        assert found in finding["locations"][0]["source"]
