"""What a job does about a kill or a notice, and what its restart makes of that."""

import textwrap

import pytest
from harness import needs

START = """
import glob, os, signal, sys, time
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

told = []
def on_notice(*_):
    told.append(True)

{early}
from prelude import jax, np, rank, spread, x

@jax.jit
def train_step(w, batch):
    return w * 0.5 + batch.mean()

def batch(step):
    return spread(np.arange(8.0) + step)

def save(w, step, name="saved.npy"):
    if rank == 0:
        np.save("part.npy", [w, step])
        os.replace("part.npy", name)

def load(name="saved.npy"):
    w, step = np.load(name) if os.path.exists(name) else (0, 0)
    return np.float32(w), int(step)
"""
SAVES_AT_THE_NOTICE = """
    {late}
    w, start = load()
    for step in range(start, {steps}):
        w = np.float32(train_step(w, batch({position})))
        if process_allgather(np.array(bool(told))).any():
            save(w, step + 1)
            break
"""
HANDLES = "signal.signal(signal.SIGTERM, on_notice)"


def job(text, early="", **parts):
    return START.format(early=early) + textwrap.dedent(text).format(**parts)


@pytest.mark.parametrize(("early", "late", "kinds"), [(HANDLES, "", ["unfinished-save"]), ("", HANDLES, [])])
def test_handler_that_jax_has_replaced(workspace, early, late, kinds):
    workspace.job(job(SAVES_AT_THE_NOTICE, early, late=late, steps=8, position="step"))
    outcome = workspace.run("--preempt=1@train_step:3", "job.py")
    assert (outcome.status, outcome.kinds) == (0, kinds), outcome.stderr
    assert all("def on_notice" in each["locations"][0]["source"] for each in outcome.report["findings"])


@pytest.mark.parametrize(("position", "kinds"), [("step", []), ("step - start", ["resume-differs"])])
def test_data_that_starts_over_after_a_save_at_the_notice(warm, position, kinds):
    warm.job(job(SAVES_AT_THE_NOTICE, late=HANDLES, steps=20, position=position))
    outcome = warm.run("--numbers", "--preempt=1@train_step:4", "--restart", "job.py")
    assert (outcome.status, outcome.kinds) == (0, kinds), outcome.stderr
    assert kinds or any("never came that far" in what for what in outcome.report["not_checked"])


def test_restart_with_nothing_to_do_has_no_verdict(warm):
    warm.job(
        job(SAVES_AT_THE_NOTICE, late=f"{HANDLES}; os.path.exists('saved.npy') and sys.exit()", steps=20, position=0)
    )
    outcome = warm.run("--preempt=1@train_step:3", "--restart", "job.py")
    assert outcome.status == 2 and "never launched" in outcome.report["problems"][0], outcome.stderr


def test_notice_spares_a_hosts_workers(warm):
    late = f"{HANDLES}; import subprocess; worker = subprocess.Popen(['sleep', '60'])"
    text = SAVES_AT_THE_NOTICE + "    print(worker.poll(), worker.kill())"
    warm.job(job(text, late=late, steps=20, position="step"))
    assert warm.run("--preempt=1@train_step:3", "job.py").printed == ["None None"]


@needs("proc")
def test_survivor_finishes_its_last_save(warm):
    text = """
        w, start = load()
        try:
            for step in range(start, 6):
                w = np.float32(train_step(w, batch(step)))
        except Exception:
            with open("saved.npy", "wb") as file:
                time.sleep(2)
                np.save(file, [w, step])
            raise
    """
    warm.job(job(text))
    outcome = warm.run("--kill=1@train_step:4", "--restart", "job.py")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr
    if (warm.path / "saved.npy").exists():  # Gloo may also leave the survivor waiting
        assert any("saved after launch 3 of `train_step`, and so lost 0" in line for line in outcome.report["drills"])


@needs("proc")
@pytest.mark.parametrize("write", ["store.write('step', str(step)).result()", "store['step'] = str(step)"])
def test_nothing_is_written_through_tensorstore_after_the_kill(workspace, write):
    text = """
        import tensorstore

        store, w = tensorstore.KvStore.open(f"file://{{os.getcwd()}}/store/").result(), np.float32(0)
        print(f"host {{rank}} finds {{store.read('step').result().value}}")
        sync_global_devices("read")
        for step in range(9):
            w = np.float32(train_step(w, batch(step)))
            if rank == 1 and step % 2:
                {write}
    """
    workspace.job(job(text, write=write))
    outcome = workspace.run("--numbers", "--kill=1@train_step:4", "--restart", "job.py")
    assert "host 1 finds b'1'" in outcome.stdout, outcome.stdout + outcome.stderr


def test_folder_that_is_taken_for_a_checkpoint(warm):
    text = """
        def can_resume():
            return os.path.exists("steps")

        w = np.float32(0)
        if can_resume():
            w, _ = load(sorted(glob.glob("steps/*.npy"))[-1])
        sync_global_devices("asked")
        os.makedirs("steps", exist_ok=True)
        for step in range(6):
            w = np.float32(train_step(w, batch(step)))
    """
    warm.job(job(text))
    (finding,) = warm.run("--kill=1@train_step:4", "--restart", "job.py").report["findings"]
    assert "not for its folder" in finding["fix"] and "os.path.exists" in finding["locations"][1]["source"]


def test_state_that_a_launch_makes_anew_after_the_restore(warm):
    text = """
        @jax.jit
        def both_steps(w, speed, batch):
            return w + speed, speed * 0.5 + batch.mean()

        @jax.jit
        def first_speed(w, x):
            return w * 0.25 + x.sum()

        def restore():
            return np.load("saved.npy").astype(np.float32) if os.path.exists("saved.npy") else np.ones(3, np.float32)

        w, speed, start = restore()
        speed = first_speed(w, x)
        sync_global_devices("read")
        for step in range(int(start), 9):
            w, speed = both_steps(w, speed, batch(step))
            if step == 3 and rank == 0:
                np.save("saved.npy", [float(w), float(speed), step + 1])
            sync_global_devices("step")
    """
    warm.job(job(text))
    (finding,) = warm.run("--numbers", "--kill=1@both_steps:6", "--restart", "job.py").report["findings"]
    assert "call `first_speed` only where nothing was restored" in finding["fix"]


@pytest.mark.parametrize(("asked", "kinds"), [("step % 3 == 1", ["unfinished-save"]), ("step % 2", []), ("True", [])])
def test_saves_that_a_managers_interval_declines(warm, asked, kinds):
    text = """
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(save_interval_steps=3)
        with ocp.CheckpointManager(os.path.abspath("steps"), options=options) as manager:
            for step in range(8):
                if {asked}:
                    manager.save(step, args=ocp.args.StandardSave({{"x": x}}))
    """
    warm.job(job(text, asked=asked))
    outcome = warm.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, kinds), outcome.stderr


@pytest.mark.parametrize(("first", "kinds"), [("start", []), ("0", ["resume-differs"])])
def test_loop_that_counts_from_the_first_step_after_a_restore(warm, first, kinds):
    text = """
        w, start = load(max(glob.glob("saved-*.npy"), default=""))
        sync_global_devices("read")
        for done, step in enumerate(range({first}, 9), start):
            w = np.float32(train_step(w, batch(done)))
            if step % 3 == 2:
                save(w, done + 1, f"saved-{{step + 1}}.npy")
                sync_global_devices("saved")
    """
    warm.job(job(text, first=first))
    outcome = warm.run("--numbers", "--kill=1@train_step:8", "--restart", "job.py")
    assert (outcome.status, outcome.kinds) == (0, kinds), outcome.stderr
