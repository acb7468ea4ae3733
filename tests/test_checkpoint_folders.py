"""Hosts that give Orbax different folders, by mistake and on purpose."""

import tempfile

import pytest
from simulation import Simulation

from deskpod.analysis.user_source import Source
from deskpod.record import events

START = """
    import os
    import orbax.checkpoint as ocp
    from prelude import np, rank, spread

    state = {"w": spread(np.arange(8.0))}
    folder = os.path.abspath(f"run-{rank}")
"""


@pytest.mark.parametrize(
    "save",
    [
        "ocp.PyTreeCheckpointer().save(folder, state)",
        "with ocp.CheckpointManager(folder) as manager: manager.save(0, args=ocp.args.StandardSave(state))",
    ],
    ids=["blocking", "manager"],
)
def test_a_save_that_hangs_is_an_error(workspace, save):
    workspace.job(f"{START}    {save}\n")
    outcome = workspace.run("job.py")
    assert (outcome.status, outcome.kinds) == (1, ["unshared-disk"]), outcome.stderr
    (finding,) = outcome.report["findings"]
    assert finding["locations"][0]["source"].strip() == save
    assert "run-0" in finding["evidence"] and "run-1" in finding["evidence"]


def test_a_save_that_ends_is_a_warning(workspace):
    workspace.job(f"{START}    ocp.PyTreeCheckpointer().save(folder, {{'w': np.ones(3)}})\n")
    outcome = workspace.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, ["unshared-disk"]), outcome.stderr


def test_own_folders_on_purpose_and_links_to_one_folder_pass(workspace):
    workspace.job(
        START
        + """
    alone = ocp.options.MultiprocessingOptions(rank, {rank}, f"host-{rank}")
    handler = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    ocp.Checkpointer(handler, multiprocessing_options=alone).save(folder, {"row": rank})

    os.makedirs("shared", exist_ok=True)
    os.symlink("shared", f"link-{rank}")
    ocp.PyTreeCheckpointer().save(os.path.abspath(f"link-{rank}/1"), state)
    """
    )
    outcome = workspace.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, []), outcome.stderr


@pytest.mark.parametrize(("test", "kinds"), [("True", ["unshared-disk"]), ("file.exists()", [])])
def test_file_that_machines_pass_through_tmp(warm, test, kinds):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        warm.job(f"""
            from pathlib import Path
            from jax.experimental.multihost_utils import sync_global_devices
            from prelude import rank

            file = Path({folder!r}) / "weights"
            file.parent.mkdir(exist_ok=True)
            if rank == 0:
                file.write_text("weights")
            sync_global_devices("written")
            if {test}:
                file.read_text()
        """)
        outcome = warm.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, kinds), outcome.stderr


@pytest.mark.quick
@pytest.mark.parametrize(("deed", "kinds"), [("break", ["unshared-disk"]), ("print('more')", [])])
def test_file_is_awaited_only_if_it_can_end_the_loop(deed, kinds):
    source = Source(f"for _ in range(99):\n    if os.path.exists('verbose'):\n        {deed}\n")
    run = Simulation(2)
    for _ in range(10):
        run.clock += 1
        run.add(1, events.FileMissed("verbose", "0", run.at(1, 2)))
    analysis = run.analysis()
    analysis.run.source = lambda file: source
    assert [finding.kind for finding in analysis.report().findings] == kinds
