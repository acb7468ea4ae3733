"""A dry run keeps the job's files as they are, shows the job its own, and takes only its own blame."""

import os
from pathlib import Path

import pytest
from harness import needs, needs_jax

START = "import glob, io, os, subprocess, sqlite3, pathlib, jax\njax.distributed.initialize()\n"


@pytest.fixture
def dry(workspace):
    needs_jax("0.6.2")

    def run(code):
        workspace.write("job.py", START + code)
        return workspace.run("--dry", "--hosts", "1", "job.py")

    return run


@pytest.mark.parametrize(
    "code",
    [
        "raise PermissionError(13, 'Permission denied', 'quota.txt')",
        "open('tool', 'w').close(); subprocess.run(['./job.py'])",
        "open('made.txt', 'w').close(); open('maed.txt')",
        "sqlite3.connect('no/such/folder.db')",
    ],
)
def test_jobs_own_error_is_the_jobs(dry, code):
    outcome = dry(code)
    assert (outcome.status, outcome.kinds) == (1, ["host-exception"]), outcome.stderr


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("io.FileIO('raw.bin', 'w')", "PermissionError"),
        ("sqlite3.connect('runs.db').execute('create table t (x)')", "OperationalError"),
        ("subprocess.run(['mkdir', 'logs'], check=True)", "CalledProcessError"),
        ("os.system('echo 1 > count.txt'); open('count.txt')", "FileNotFoundError"),
    ],
)
def test_refused_write_stops_the_run_and_shows_the_exception(dry, code, shown):
    outcome = dry(code)
    assert (outcome.status, outcome.kinds, outcome.report["run"]["ending"]) == (0, [], "stopped"), outcome.stderr
    assert shown in outcome.report["not_checked"][0]


@pytest.mark.gallery
def test_every_way_of_reading_a_folder_agrees(dry, workspace):
    workspace.write("data/old.txt", "")
    workspace.write("data/gone.txt", "")
    outcome = dry(
        """
pathlib.Path("data/new.txt").write_text("1")
pathlib.Path("data/gone.txt").unlink()
data, descriptor = pathlib.Path("data"), os.open("data", os.O_RDONLY)
for names in (
    os.listdir("data"), os.listdir(b"data"), os.listdir(descriptor), os.scandir("data"), os.scandir(b"data"),
    os.scandir(descriptor), data.iterdir(), data.glob("*.txt"), pathlib.Path().rglob("*.txt"), glob.glob("data/*"),
    pathlib.Path().glob("data/*"), glob.glob("*.txt", dir_fd=descriptor), next(os.walk("data"))[2],
    [name for top, _, files, _ in os.fwalk(".") if top == "./data" for name in files],
):
    assert sorted(os.path.basename(os.fsdecode(name)) for name in names) == ["new.txt", "old.txt"], names
assert list(data.glob("new.txt")) and data.joinpath("new.txt").is_file()
"""
    )
    assert (outcome.status, outcome.report["run"]["ending"]) == (0, "finished"), outcome.stderr
    assert sorted(os.listdir(workspace.path / "data")) == ["gone.txt", "old.txt"]


@pytest.mark.gallery
@needs("dev-shm")
def test_shared_memory_folder_is_guarded_and_multiprocessing_still_works(workspace):
    needs_jax("0.6.2")
    kept = Path(f"/dev/shm/deskpod-test-{os.getpid()}")
    kept.write_text("mine")
    workspace.write(
        "job.py",
        f"""
        import multiprocessing, os
        from multiprocessing import shared_memory
        def fill(name, count):
            with count.get_lock():
                count.value += 1
            segment = shared_memory.SharedMemory(name)
            segment.buf[0] = 7
        if __name__ == "__main__":
            os.system("echo > {kept}; rm -f {kept}; echo > {kept}.new")
            for context in map(multiprocessing.get_context, ("fork", "spawn")):
                segment, count = shared_memory.SharedMemory(create=True, size=8), context.Value("i")
                (child := context.Process(target=fill, args=(segment.name, count))).start()
                child.join()
                assert (segment.buf[0], count.value) == (7, 1)
                segment.unlink()
                with context.Pool(2) as pool:
                    assert pool.map(abs, [-1, -2]) == [1, 2]
            import jax
            jax.distributed.initialize()
        """,
    )
    try:
        outcome = workspace.run("--dry", "--hosts", "1", "job.py")
        assert (outcome.status, outcome.report["run"]["ending"]) == (0, "finished"), outcome.stderr
        assert kept.read_text() == "mine" and not kept.with_suffix(".new").exists()
    finally:
        kept.unlink(missing_ok=True)


def test_links_times_and_a_lost_working_folder_are_as_on_the_disk(dry, workspace):
    (workspace.path / "data").mkdir()
    os.utime(workspace.write("data/old.npy", ""), (5, 5))
    outcome = dry(
        "os.mkdir('run'); os.symlink('../data', 'run/latest')\n"
        "assert glob.glob('run/*/*.npy') == ['run/latest/old.npy']\n"
        "os.rename('data/old.npy', 'data/moved.npy'); moved = os.path.abspath('data/moved.npy')\n"
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir(os.getcwd())\n"
        "print(os.path.getmtime(moved))\n"
    )
    assert (outcome.kinds, outcome.printed) == ([], ["5.0"]), outcome.stderr
