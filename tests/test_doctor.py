"""`doctor`, on this environment and on made-up ones."""

import fcntl
import functools
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import textwrap
import venv

import pytest
from packaging.version import Version

from deskpod.cli import main
from deskpod.doctor import (
    all_checks,
    environment_variables,
    installation,
    removed_apis,
    smoke_tests,
    tpu_lock,
    versions,
)

JAX_METADATA = 'Requires-Dist: jaxlib<=0.10.2,>=0.10.1\nRequires-Dist: libtpu==0.0.42.*; extra == "tpu"\n'


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder)


@pytest.fixture
def installed(bare_python, tmp_path, monkeypatch):
    def make(pins, metadata=""):
        for name, version in (pin.split("==") for pin in f"pip==24 {pins}".split()):
            (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n" + metadata * (name == "jax"))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return installation.inspect(bare_python)

    return make


@pytest.mark.parametrize(
    ("pins", "metadata", "says", "remedy"),
    [
        ("jax==0.10.2 jaxlib==0.10.1 libtpu==0.0.42.1", JAX_METADATA, None, None),
        ("jax==0.4.35 jaxlib==0.4.34 libtpu==0.0.2 libtpu-nightly==0.1.dev20241010+nightly.cleanup", "", None, None),
        ("jax==0.9.2 jaxlib==0.9.2+rocm7 jax-rocm7-plugin==0.9.0", "", None, None),
        ("jax==0.10.2 jaxlib==0.9.2", JAX_METADATA, "too old", "jax==0.10.2 jaxlib==0.10.1"),
        ("jax==0.5.2 jaxlib==0.6.0", "", "too new", "jax==0.5.2 jaxlib==0.5.1"),
        ("jax==0.9.2", "", "without jaxlib", "jax==0.9.2 jaxlib==0.9.2"),
        (
            "jax==0.10.2 jaxlib==0.10.2 libtpu==0.0.5",
            JAX_METADATA,
            "libtpu 0.0.5",
            "jax==0.10.2 jaxlib==0.10.2 libtpu==0.0.42.*",
        ),
        (
            "jax==0.8.3 jaxlib==0.8.3 libtpu-nightly==0.1.dev20240205",
            "",
            "libtpu-nightly",
            "jax==0.8.3 jaxlib==0.8.3 libtpu==0.0.32.*",
        ),
        (
            "jax==0.10.2 jaxlib==0.10.1 jax-cuda12-plugin==0.10.2 jax-cuda12-pjrt==0.10.2",
            JAX_METADATA,
            "does not go with jaxlib",
            "jax==0.10.2 jaxlib==0.10.2 jax-cuda12-plugin==0.10.2 jax-cuda12-pjrt==0.10.2",
        ),
        (
            "jax==0.9.2 jaxlib==0.9.2 numpy==1.24.0",
            "Requires-Dist: numpy>=2\n",
            "needs numpy>=2",
            "jax==0.9.2 jaxlib==0.9.2 numpy>=2",
        ),
        ("jax==0.4.32 jaxlib==0.4.32", "", "withdrawn", "jax==0.4.33 jaxlib==0.4.33"),
        ("jax==0.10.2 jaxlib==0.10.2", "Requires-Python: >=3.99\n", "needs Python", None),
        ("", "", "not installed", "jax"),
    ],
)
def test_versions(installed, pins, metadata, says, remedy):
    findings = versions.check_versions(installed(pins, metadata))
    assert bool(findings) == bool(says) and all(says in finding.summary for finding in findings)
    if remedy:
        assert {" ".join(shlex.split(f.fix.split("\n")[-1])[4:]) for f in findings} == {remedy}


STEP = "SLURM_JOB_ID=1 SLURM_STEP_NODELIST=n SLURM_NTASKS=2 SLURM_PROCID=1 SLURM_LOCALID=1"
SLICES = "MEGASCALE_NUM_SLICES=2 MEGASCALE_COORDINATOR_ADDRESS=a TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=1"


@pytest.mark.parametrize(
    ("environment", "says"),
    [
        (f"{STEP} CUDA_VISIBLE_DEVICES=0,1 XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_ENABLE_X64=True NO_PROXY=a", None),
        (f"{SLICES} MEGASCALE_SLICE_ID=1 LIBTPU_INIT_ARGS=--xla_tpu_x=1 TPU_SKIP_MDS_QUERY=1", None),
        ("http_proxy=p no_proxy=.cluster JAX_COORDINATOR_ADDRESS=a.cluster:1", None),
        ("https_proxy=http://me:hunter2@p NO_PROXY=*", "NO_PROXY, in capitals"),
        (f"{SLICES} MEGASCALE_SLICE_ID=2", "MEGASCALE_SLICE_ID is 2"),
        ("MEGASCALE_NUM_SLICES=3", "left from another job"),
        ("TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=2", "lists only 2"),
        ("TPU_WORKER_HOSTNAMES=a,b", "TPU_WORKER_ID is no number"),
        ("JAX_COORDINATOR_ADDRESS=hunter2", "no port"),
        ("JAX_COORDINATOR_ADDRESS=localhost:1 SLURM_NNODES=2", "loopback"),
        ("JAX_COORDINATOR_ADDRESS=a:1 JAX_COORDINATOR_PORT=2", "is ignored"),
        ("JAX_LOCAL_DEVICE_IDS=all", "not a list"),
        ("SLURM_JOB_ID=1", "srun"),
        (f"{STEP} CUDA_VISIBLE_DEVICES=3", "GPU number 1"),
        (f"{STEP} OMPI_MCA_orte_hnp_uri=hunter2 OMPI_COMM_WORLD_SIZE=8", "disagree"),
        ("OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=4", "not below"),
        ("XLA_FLAGS=--xla_tpu_x=hunter2", "LIBTPU_INIT_ARGS"),
        ("JAX_PLATFORMS=cuda,cpu", None),
        ("JAX_PLATFORMS=cpu,", "an empty one"),
        ("JAX_PLATFORM_NAME=hunter2", "does not come with JAX"),
        ("XLA_CLIENT_MEM_FRACTION=.9 XLA_PYTHON_CLIENT_MEM_FRACTION=.9", "both set"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION=90%", "not a number"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE=FALSE", "leaves preallocation on"),
        ("XLA_PYTHON_CLIENT_ALLOCATOR=hunter2", "no allocator"),
        ("MASTER_ADDR=hunter2 WORLD_SIZE=2", "does not read MASTER_ADDR, WORLD_SIZE"),
    ],
)
def test_variables(environment, says):
    findings = environment_variables.check_variables(
        dict(pair.split("=", 1) for pair in environment.split()), (0, 10, 2)
    )
    assert len(findings) == bool(says) and (not says or says in repr(findings))
    assert "hunter2" not in repr(findings)


@pytest.mark.parametrize("take", [fcntl.lockf, fcntl.flock])
def test_lock_holder_is_named(tmp_path, take):
    lock = tmp_path / "libtpu_lockfile"
    with open(lock, "w") as file:
        assert tpu_lock.check_lock(lock) == []
        take(file, fcntl.LOCK_EX)
        (finding,) = tpu_lock.check_lock(lock)
    assert f"process {os.getpid()} " in finding.summary


@pytest.mark.parametrize(
    ("code", "jax", "names"),
    [
        ("from jax.tools import colab_tpu as c\nc.setup_tpu()", "0.10.2", ["jax.tools.colab_tpu.setup_tpu"]),
        (
            "import jax as j, jax.numpy as n\nj.tree_map(f, n.DeviceArray)",
            "0.10.2",
            ["jax.tree_map", "jax.numpy.DeviceArray"],
        ),
        ("import jax\njax.tree_map(f, x); jax.shard_map(f)", "0.5.3", ["jax.shard_map"]),
        ("from jax.config import config", "0.10.2", ["from jax.config"]),
        ("from jax.experimental.maps import xmap", "0.10.2", ["jax.experimental.maps"]),
        ("from jax.experimental.pjit import pjit\npjit(f, in_axis_resources=a)", "0.10.2", ["in_axis_resources"]),
        ("import jax\njax.config.update('jax_array', True)", "0.10.2", ["the option jax_array"]),
        ("import os\nos.environ['XLA_USE_BF16'] = '1'", "0.10.2", ["XLA_USE_BF16"]),
        (
            "from jax import config, pmap, tree_util\nconfig.update('a', 1); tree_util.tree_map(f)  # jax.tree_map",
            "0.12.1",
            [],
        ),
        ("import jax\ntry:\n    from jax import linear_util\nexcept ImportError:\n    pass", "0.12.1", []),
        ("import jax\nf = jax.tree.map if hasattr(jax, 'tree') else jax.tree_map", "0.12.1", []),
        ("import jax\njax.tree_map = jax.tree.map\njax.tree_map(f)", "0.12.1", []),
        ("import jax\nsetattr(jax, 'tree_map', jax.tree.map)\njax.tree_map(f)", "0.12.1", []),
        ("import jax\nf = getattr(jax, 'tree', None) or jax.tree_map", "0.12.1", []),
        ("import jax\nwith suppress(AttributeError):\n    jax.clear_backends()", "0.12.1", []),
        ("import jax\nOLD = not find_spec('jax.tree')\nif OLD:\n    jax.tree_map(f)", "0.12.1", []),
        ("def f():\n    if hasattr(jax, 'tree'):\n        return 1\n    return jax.tree_map", "0.12.1", []),
        ("from __future__ import annotations\ndef f(a: jax.random.KeyArray) -> jax.ShapedArray: ...", "0.12.1", []),
        ("def f(a: jax.random.KeyArray):\n    b: jax.ShapedArray = a", "0.12.1", ["jax.random.KeyArray"]),
        ("try:\n    jax.tree_map(f)\nexcept Exception:\n    log()\n    raise", "0.12.1", ["jax.tree_map"]),
        ("try:\n    jax.tree_map(f)\nexcept Exception:\n    sys.exit(1)", "0.12.1", ["jax.tree_map"]),
        ("if getattr(args, 'a') and cfg.data_version:\n    jax.tree_map(f)", "0.12.1", ["jax.tree_map"]),
        ("try:\n    import a\nexcept ImportError:\n    a = None\nif a:\n    jax.tree_map", "0.12.1", ["jax.tree_map"]),
        ("a, b = jax.__version__.split('.')[:2]\nf = jax.tree_map if (a, b) < OLD else None", "0.12.1", []),
        ("def is_old():\n    return 'tree' not in dir(jax)\nif is_old():\n    jax.tree_map(f)", "0.12.1", []),
        ("c.is_old: bool = not hasattr(jax, 'tree')\nif c.is_old:\n    jax.tree_map(f)", "0.12.1", []),
        ("def f():\n  try:\n    return jax.tree.map\n  except AttributeError:\n    pass\n  jax.tree_map", "0.12.1", []),
        ("class Replay:\n    device_buffer: int\nprint(replay.device_buffer)", "0.12.1", []),
        ("if verbose:\n    print(array.device_buffer)", "0.12.1", [".device_buffer"]),
        ("from mine import jax\njax.tree_map(f); x = 'jax.tree_map'", "0.12.1", []),
    ],
)
def test_scripts(tmp_path, code, jax, names):
    (tmp_path / "job.py").write_text(code, encoding="utf-8-sig", newline="\r\n")
    findings, unread, count = removed_apis.check_scripts([str(tmp_path)], Version(jax))
    assert (unread, count, len(findings)) == ([], 1, len(names))
    assert all(name in finding.summary and finding.fix for name, finding in zip(names, findings, strict=True))


def test_installed_jax_is_asked_for_every_name(tmp_path):
    code = """
        import jax, random, jax.numpy as jnp
        from jax.experimental import mesh_utils, no_such_module
        jnp.trapz(x); jnp.linspace(0, 1, nmu=3); jnp.mended(x); jax.config.update("jax_spmd_mode", "allow_all")
        jnp.sum(x, axis=0); jnp.float32.dtype; jax.jit(f, donate_argnums=0); jax.config.update("of_a_library", 1)
        jax.experimental.multihost_utils.process_allgather(x, tiled=True)
        def draw():
            from jax import random
        random.randrange(3)
        from jax import tree
        sizes = [tree.size for tree in trees], lambda tree: tree.size
        if on_cpu:
            import numpy as xp
        else:
            import jax.numpy as xp
        xp.savetxt(x)
        """
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    (tmp_path / "shim.py").write_text("import jax.numpy\njax.numpy.mended = print")
    ask = functools.partial(smoke_tests.lacking_names, installation.inspect(sys.executable))
    findings, _, _ = removed_apis.check_scripts([str(tmp_path)], Version(importlib.metadata.version("jax")), ask)
    assert [finding.summary.split("`")[1] for finding in findings] == [
        "jax.experimental.no_such_module",
        "jax.numpy.trapz",
        "jax.numpy.linspace(nmu=)",
        "the option jax_spmd_mode",
    ]


def test_script_brings_its_own_imports(workspace, monkeypatch):
    monkeypatch.chdir(workspace.path)
    workspace.write("train.py", "import numpy\nfrom model.layers import dense")
    workspace.write("model/layers.py", "from . import trees")
    workspace.write("model/trees.py", "import jax, train\njax.tree_map(abs, [])")
    workspace.write("unused.py", "import jax\njax.tree_leaves([])")
    (finding,), unread, count = removed_apis.check_scripts(["train.py"], Version("0.10.2"))
    assert (finding.locations[0].file, unread, count) == ("model/trees.py", [], 3)


def test_notebook(tmp_path):
    cells = [
        "!pip install 'jax[cuda12_pip]'\n%env XLA_USE_BF16=1\nimport jax as j",
        "%%bash\nls -l",
        "if x:\n    !ls\nj.tree_map(f)",
        "def (",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}
    (tmp_path / "job.ipynb").write_text(json.dumps(notebook))
    findings, unread, _ = removed_apis.check_scripts([str(tmp_path / "job.ipynb")], Version("0.10.2"))
    places = [(finding.locations[0].note, finding.locations[0].line) for finding in findings]
    assert places == [("cell 1", 1), ("cell 1", 2), ("cell 3", 3)] and "cell 4" in unread[0]


def test_every_removed_name_is_gone_from_this_jax():
    jax = Version(importlib.metadata.version("jax"))
    names = [
        name for name, (gone, _) in removed_apis.removed().items() if name.startswith("jax.") and Version(gone) <= jax
    ]
    code = """
        import pkgutil, sys
        for name in sys.argv[1:]:
            try:
                pkgutil.resolve_name(name)
                print(name)
            except (ImportError, AttributeError):
                pass
        """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *names], capture_output=True, text=True, check=True
    )
    assert [name for name in done.stdout.split() if "colab_tpu" not in name] == []  # which stayed a while, to raise


def own_kinds(outcome):
    """Less a library that has yet to catch up with the newest JAX."""
    return [each["kind"] for each in outcome.report["findings"] if not each["summary"].startswith("importing ")]


def test_healthy_environment_and_what_a_real_jax_refuses(workspace, monkeypatch):
    for name in [*environment_variables.NOT_READ, "http_proxy", "https_proxy", "grpc_proxy"]:
        monkeypatch.delenv(name, raising=False)
    outcome = workspace.deskpod("doctor", "--json", "report.json")
    assert (outcome.status, own_kinds(outcome)) == (0, []), outcome.stdout
    assert "Gloo on loopback" in outcome.report["checked"]
    assert [path.name for path in workspace.path.iterdir()] == ["report.json"]

    workspace.write("old.py", "import jax.tools.colab_tpu\njax.tools.colab_tpu.setup_tpu(key='hunter2')")
    settings = {"XLA_USE_BF16": "1", "XLA_FLAGS": "--xla_no_such_flag=hunter2"}
    settings |= {"JAX_DEFAULT_PRNG_IMPL": "hunter2", "JAX_ENABLE_X64": "1"}
    outcome = workspace.deskpod("doctor", "old.py", "--json", "report.json", env=settings)
    assert (outcome.status, own_kinds(outcome)) == (
        1,
        ["bad-variable", "bad-flag", "removed-api", "unread-variable"],
    ), outcome.stdout
    assert "hunter2" not in outcome.stdout + json.dumps(outcome.report)


def test_library_that_does_not_import_with_this_jax(tmp_path, monkeypatch):
    (tmp_path / "flax/nnx").mkdir(parents=True)
    (tmp_path / "flax/__init__.py").touch()
    (tmp_path / "flax/nnx/__init__.py").write_text("from jax._src.tree_util import gone")
    (tmp_path / "optax.py").write_text("import jax")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    packages = {name: installation.Package(Version("1.0"), [], "") for name in ("flax", "optax")}
    trials = smoke_tests.Trials()
    smoke_tests._import_libraries(installation.Installation(sys.executable, "3.12.0", None, packages), trials)
    (finding,) = trials.findings
    assert finding.summary == "importing flax 1.0 does not work" and "'gone'" in finding.evidence
    assert trials.works == ["importing optax 1.0"]


@pytest.mark.parametrize(("jax", "count"), [((0, 12, 0), 0), ((0, 12, 1), 1)])
def test_old_partitioner_is_asked_for(jax, count):
    assert len(environment_variables.check_variables({"JAX_USE_SHARDY_PARTITIONER": "false"}, jax)) == count


def test_jax_that_does_not_import(installed, bare_python, tmp_path, capsys):
    installed("jax==0.10.2 jaxlib==0.10.2")
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").write_text("raise ImportError('libfoo.so is missing')")
    assert main(["doctor", "--python", bare_python]) == 1
    assert "libfoo.so is missing" in capsys.readouterr().out
    assert not (tmp_path / "jax/__pycache__").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--python nowhere", "no Python at"),
        ("--python true", "does not answer"),
        ("none.py", "no such script"),
        ("bad.py", "not valid Python"),
        ("bad.ipynb", "not a notebook"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    for name in ("bad.py", "bad.ipynb"):
        (tmp_path / name).write_text("def (")
    assert main(["doctor", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "kinds"), [("--xla_dump_hlo_as_text", []), ("--xla_dump_hlo_as_txt", ["bad-flag"])])
def test_flags_in_a_file_are_tried_and_dump_nothing(tmp_path, monkeypatch, flag, kinds):
    (tmp_path / "flags").write_text(f"--xla_dump_to={tmp_path}/dumps\n{flag}\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    trials = smoke_tests.Trials()
    smoke_tests._try_flags(installation.Installation(sys.executable, "3.12.0", None, {}), trials)
    assert [finding.kind for finding in trials.findings] == kinds and not (tmp_path / "dumps").exists()


@pytest.mark.parametrize(("names", "count"), [(["jax.py"], 1), (["jax.py", "__init__.py"], 0), ([], 0)])
def test_file_beside_the_script_that_hides_jax(tmp_path, names, count):
    for name in ("train.py", *names):
        (tmp_path / name).touch()
    assert len(all_checks._hiding_files([str(tmp_path / "train.py")])) == count
