"""Orbax: hears the folder and the end of each save. A dry run skips its saves, and its deletions in object stores.

It writes from native code, which a dry run's overlay cannot divert.
"""

import contextlib
import importlib
import numbers
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

from deskpod.hooking import Hook, Target
from deskpod.hooking.intercepting import intercept
from deskpod.hooking.patching import Around, Function, observe
from deskpod.libraries.epath import SKIPS_OBJECT_STORES
from deskpod.libraries.open_saves import OpenSaves
from deskpod.libraries.table import Dry, Host, Witness, in_hosts, proves
from deskpod.record.events import NotChecked, SaveBegun, SaveDeclined, SaveEnded, SaveLeft
from deskpod.record.own_faults import as_the_job

_ORBAX = "orbax.checkpoint"
_CHECKPOINTER = f"{_ORBAX}._src.checkpointers.checkpointer"

_DECLINED = "_deskpod_declined"  # an attribute of managers: the latest step, unless that was saved
_POLICIES = ("save_decision_policy", "should_save_fn", "save_on_steps", "read_only")  # beside the interval

_ASYNC = f"{_ORBAX}._src.checkpointers.async_checkpointer"
_V1_SAVE = f"{_ORBAX}.experimental.v1._src.saving.execution:save_checkpointables_impl"


def _in_dry_runs(name: str, proof: str, lost: str = "the job beyond its first save", **targets: Target) -> Hook:
    """Each way to save has a row of its own, so that the others are still skipped if one is lost."""
    return Hook(f"orbax-{name}", "interceptor", "detail", lost, proof, targets, is_dry=True, library=_ORBAX)


FOLDERS = Hook(
    "orbax-folders",
    "observer",
    "detail",
    lost="whether all hosts give Orbax the same folder",
    proof="save a checkpoint, and hear its folder",
    targets={"begin": Target(f"{_CHECKPOINTER}:Checkpointer.get_temporary_path", "self directory")},
    library=_ORBAX,
)
COMMITS = Hook(
    "orbax-commits",
    "observer",
    "detail",
    lost="whether Orbax's saves in the background are committed",
    proof="save in the background, and hear that end",
    targets={
        "begin": Target(f"{_ASYNC}:_AsyncManager.start_async_commit", "directory"),
        "commit": Target(f"{_ASYNC}:_background_wait_for_commit_futures", "directory", may_lack="name"),
        "v1": Target(_V1_SAVE, "path", may_lack="module"),
    },
    library=_ORBAX,
)
DECLINES = Hook(
    "orbax-declines",
    "observer",
    "detail",
    lost="whether a manager's interval lets the job's saves through",
    proof="ask a manager for saves between its own steps, and hear that",
    targets={"save": Target(f"{_ORBAX}.checkpoint_manager:CheckpointManager.save", "self step")},
    library=_ORBAX,
)
MANAGER = _in_dry_runs(
    "manager",
    "save through a manager, which then has no step",
    save=Target(f"{_ORBAX}.checkpoint_manager:CheckpointManager.save", "self step force"),
)
CHECKPOINTERS = _in_dry_runs(
    "checkpointers",
    "save at once and in the background, into folders that stay empty",
    sync=Target(f"{_CHECKPOINTER}:Checkpointer.save", "directory"),
    background=Target(f"{_ASYNC}:AsyncCheckpointer.save", "directory"),
)
V1 = _in_dry_runs(
    "v1", "save through the v1 API, into a folder that stays empty", save=Target(_V1_SAVE, "path", may_lack="module")
)
DELETIONS = _in_dry_runs(
    "deletions",
    "delete a step in an object store, and have that skipped",
    lost="that Orbax deletes nothing in an object store",
    step=Target(f"{_ORBAX}._src.path.deleter:StandardCheckpointDeleter.delete", "self"),
)
TREES = _in_dry_runs(
    "trees",
    "delete a folder of an object store, and have that skipped",
    lost="that Orbax deletes nothing in an object store",
    tree=Target(f"{_ORBAX}._src.path.gcs_utils:rmtree", may_lack="name"),  # older releases go through epath alone
)


@in_hosts(FOLDERS)
def hear_folders(host: Host) -> None:
    @observe(FOLDERS, "begin")
    def begun(checkpointer: Any, directory: Any) -> None:
        primary = checkpointer._primary_host
        if primary is None or checkpointer._active_processes is not None:  # hosts save apart on purpose
            return
        path = str(directory)
        if "://" not in path:
            path = os.path.realpath(path)
            if host.directory:
                path = path.removeprefix(os.path.realpath(host.directory) + os.sep)
        is_primary = sys.modules[_CHECKPOINTER].multihost.is_primary_host(primary)
        host.recorder.write(SaveBegun(path, is_primary, host.recorder.stack()))


@in_hosts(COMMITS)
def hear_commits(host: Host) -> None:
    saves = OpenSaves(host.recorder, "orbax")

    @observe(COMMITS, "begin")
    def begin(directory: Any) -> None:
        if hasattr(sys.modules[_ASYNC], "_background_wait_for_commit_futures"):
            saves.begun(str(directory))
        else:
            host.recorder.not_checked(f"{COMMITS.lost}: this release of Orbax is too old")

    @observe(COMMITS, "commit")
    def commit(directory: Any) -> Around:
        _, error = yield
        saves.ended(str(directory), error)

    @observe(COMMITS, "v1")
    def begin_in_v1(path: Any) -> Around:
        response, _ = yield
        if future := getattr(getattr(response, "_thread_runner", None), "_future", None):
            saves.begun(str(path))
            # Asking with `exception()` would count as the job's having heard of it.
            future.add_done_callback(lambda done: saves.ended(str(path), done._exception))


@in_hosts(DECLINES)
def hear_declines(host: Host) -> None:
    """Two steps in a row that are declined, and whole intervals apart, show a job that is out of step with it."""

    @observe(DECLINES, "save")
    def asked(manager: Any, step: Any) -> Around:
        is_saved, error = yield
        options = manager._options
        if error or not isinstance(step, numbers.Integral) or any(getattr(options, name, None) for name in _POLICIES):
            return
        step, interval, earlier = int(step), options.save_interval_steps, vars(manager).get(_DECLINED)
        vars(manager)[_DECLINED] = None if is_saved else step
        if is_saved or earlier is None or step <= earlier or interval < 2:
            return
        if (step - earlier) % interval == 0 and step % interval != 0:
            host.recorder.write(SaveDeclined([earlier, step], interval, host.recorder.stack()))


def _skip(host: Host, dry: Dry, directory: Any) -> None:
    with as_the_job():  # which may have given no path
        dry.skip_save(directory)
    host.recorder.not_checked("saving checkpoints: a dry run skips Orbax's saves")


def _leave_empty(host: Host, dry: Dry, directory: Any) -> None:
    _skip(host, dry, directory)
    with contextlib.suppress(OSError):  # in the overlay, for files that the job puts beside the checkpoint
        os.makedirs(directory, exist_ok=True)


@in_hosts(MANAGER)
def skip_in_manager(host: Host, dry: Dry) -> None:
    @intercept(MANAGER, "save")
    def save(original: Function, manager: Any, step: int, force: bool) -> bool:
        """The manager then neither counts a new checkpoint nor prunes an old one."""
        with as_the_job():  # which may have a policy of its own
            is_due = bool(force or manager.should_save(step))
        if is_due:
            _skip(host, dry, manager.directory)
        return is_due


@in_hosts(CHECKPOINTERS)
def skip_in_checkpointers(host: Host, dry: Dry) -> None:
    for key in CHECKPOINTERS.targets:
        intercept(CHECKPOINTERS, key)(lambda original, directory: _leave_empty(host, dry, directory))


@in_hosts(V1)
def skip_in_v1(host: Host, dry: Dry) -> None:
    @intercept(V1, "save")
    def save(original: Function, path: Any) -> Future[None]:
        _leave_empty(host, dry, path)
        response: Future[None] = Future()
        response.set_result(None)
        return response


@in_hosts(TREES)
def skip_trees(host: Host, dry: Dry) -> None:
    intercept(TREES, "tree")(lambda original: host.recorder.not_checked(SKIPS_OBJECT_STORES))


@in_hosts(DELETIONS)
def skip_deletions(host: Host, dry: Dry) -> None:
    @intercept(DELETIONS, "step")
    def delete(original: Function, deleter: Any) -> Any:
        return host.recorder.not_checked(SKIPS_OBJECT_STORES) if "://" in str(deleter._directory) else original()


def _save_with(checkpointer: str, folder: str) -> None:
    orbax = importlib.import_module(_ORBAX)
    with getattr(orbax, checkpointer)(orbax.JsonCheckpointHandler()) as saver:
        saver.save(os.path.abspath(folder), args=orbax.args.JsonSave({"step": 1}))


@proves(FOLDERS)
def prove_folders(witness: Witness) -> None:
    _save_with("Checkpointer", "saved")
    heard = [event for event in witness.events if isinstance(event, SaveBegun)]
    witness.expect([os.path.basename(event.path) for event in heard], ["saved"])


@proves(COMMITS)
def prove_commits(witness: Witness) -> None:
    """Only after the script has ended is the end of a save recorded."""
    _save_with("AsyncCheckpointer", "first")
    if not any(isinstance(event, NotChecked) for event in witness.events):
        for call in threading._threading_atexits:  # type: ignore[attr-defined]
            if "OpenSaves" in repr(getattr(call, "func", None) or [cell.cell_contents for cell in call.__closure__]):
                call()
        _save_with("AsyncCheckpointer", "second")
        witness.expect_one(SaveLeft)
        witness.expect_one(SaveEnded)


@proves(DECLINES)
def prove_declines(witness: Witness) -> None:
    orbax = importlib.import_module(_ORBAX)
    options = orbax.CheckpointManagerOptions(save_interval_steps=2)
    with orbax.CheckpointManager(os.path.abspath("steps"), options=options) as manager:
        for step in (1, 3, 5):
            manager.save(step, args=orbax.args.JsonSave({"step": step}))
    witness.expect_one(SaveDeclined)


@proves(MANAGER)
def prove_manager(witness: Witness) -> None:
    orbax = importlib.import_module(_ORBAX)
    with orbax.CheckpointManager(os.path.abspath("steps")) as manager:
        witness.expect(manager.save(0, args=orbax.args.JsonSave({"step": 0})), True)
    witness.expect((os.listdir("steps"), len(witness.skipped)), ([], 1))


@proves(CHECKPOINTERS)
def prove_checkpointers(witness: Witness) -> None:
    for checkpointer in ("Checkpointer", "AsyncCheckpointer"):
        _save_with(checkpointer, checkpointer)
        witness.expect(os.listdir(checkpointer), [])


@proves(V1)
def prove_v1(witness: Witness) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(f"{_ORBAX}.experimental.v1").save_checkpointables(
            os.path.abspath("saved"), {"facts": {"step": 1}}
        )
        witness.expect(os.listdir("saved"), [])


@proves(TREES)
def prove_trees(witness: Witness) -> None:
    if remove := getattr(sys.modules.get(f"{_ORBAX}._src.path.gcs_utils"), "rmtree", None):
        remove("nowhere://steps")
        witness.expect_one(NotChecked)


@proves(DELETIONS)
def prove_deletions(witness: Witness) -> None:
    deleter = object.__new__(importlib.import_module(f"{_ORBAX}._src.path.deleter").StandardCheckpointDeleter)
    witness.expect("_directory" in type(deleter).__init__.__code__.co_names, True)
    deleter._directory = "nowhere://steps"
    deleter.delete(1)
    witness.expect_one(NotChecked)
