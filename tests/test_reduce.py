"""`reduce` and `bisect`, with real compilers."""

import base64
import codecs
import gzip
import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_jax, wait_until
from packaging.version import Version

from deskpod.cli import main

JAX = importlib.metadata.version("jax")
has_abort = pytest.mark.skipif(not Version("0.10.1") <= Version(JAX) <= Version("0.12.1"), reason="lacks this bug")

ABORT = """
    import jax, jax.numpy as jnp, numpy as np
    {start}
    grid = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("orchid_rows", "orchid_columns"))
    total = jax.shard_map(
        lambda v: jax.lax.psum(v, "orchid_rows"),
        mesh=grid, in_specs=jax.P("orchid_rows"), out_specs=jax.P(), axis_names={{"orchid_rows"}},
    )
    def orchid_step(orchid_input):
        h = jax.lax.fori_loop(0, 7, lambda i, h: jnp.tanh(h * 0.7315926), orchid_input)
        return {{"orchid_sum": total(h.astype(jnp.bfloat16)) * 3, "orchid_rest": jax.nn.softmax(h)}}
    sharding = jax.NamedSharding(grid, jax.P("orchid_rows", "orchid_columns"))
    jax.jit(orchid_step)(jax.make_array_from_callback((64, 64), sharding, lambda _: np.ones((32, 32), np.float32)))
    """
FINE = "module {\n  func.func @main(%x: tensor<f32>) -> tensor<f32> {\n    return %x : tensor<f32>\n  }\n}\n"
OLD_HLO = """HloModule old
ENTRY main {
  x = f32[8]{0} parameter(0), sharding={devices=[4]0,1,2,3}
  ROOT y = f32[8]{0} negate(x), sharding={devices=[4]0,1,2,3}
}
"""
CUSTOM_CALL = "%y = stablehlo.custom_call @mine(%x) {api_version = 4 : i32, backend_config = {}} "
CUSTOM_CALL += ": (tensor<f32>) -> tensor<f32>\n return %y"
SHARED_CHANNEL = """module {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.tanh %x : tensor<f32>
    call @orchid(%x) : (tensor<f32>) -> ()
    call @orchid(%y) : (tensor<f32>) -> ()
    return %y : tensor<f32>
  }
  func.func private @orchid(%x: tensor<f32>) {
    %t = stablehlo.create_token : !stablehlo.token
    %s = "stablehlo.send"(%x, %t) {channel_handle = #stablehlo.channel_handle<handle = 2, type = 2>,
      is_host_transfer = true} : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
    return
  }
}
"""


def reduce(workspace, *words):
    return workspace.deskpod("reduce", *words, "--out", "out", "--json", "report.json")


def everything_in(folder):
    text = "".join(file.read_text() for file in folder.iterdir())
    return text + "".join(base64.b64decode(body).decode() for body in re.findall(r"body\\22: ?\\22([^\\]+)", text))


@pytest.mark.skipif(not Version("0.10.2") <= Version(JAX) <= Version("0.12.1"), reason="lacks this bug")
@pytest.mark.slow
def test_wrong_result_in_a_run_becomes_a_script_that_checks_itself(workspace):
    source = """
        import jax, jax.numpy as jnp, numpy as np
        jax.distributed.initialize()
        def orchid_lag(orchid_table):
            table = jnp.cumsum(orchid_table, 1) * 7351
            late = table.at[1:].set(table[:-1])[None]
            return late, jnp.tanh(orchid_table / 99).sum()
        jax.jit(orchid_lag)(np.arange(96).reshape(6, 16))
        """
    workspace.write("job.py", source)
    found = workspace.run("--numbers", "--out", "record", "job.py")
    assert found.kinds == ["wrong-result"], found.stderr
    assert found.report["findings"][0]["locations"][0]["line"] == 5
    outcome = reduce(workspace, "record")
    assert outcome.status == 0 and outcome.report["operations"] <= 6, outcome.stderr
    assert "orchid" not in everything_in(workspace.path / "out")
    proof = subprocess.run([sys.executable, "out/repro.py"], cwd=workspace.path, capture_output=True, timeout=120)
    assert proof.returncode == 1 and b"wrong result" in proof.stderr.lower(), proof.stderr


@has_abort
def test_crash_in_a_run_becomes_an_anonymous_report(workspace):
    workspace.write("orchid.py", ABORT.format(start="jax.distributed.initialize()"))
    (finding,) = workspace.run("orchid.py").report["findings"]
    command = finding["fix"].split("\n")[-1].split()
    outcome = workspace.deskpod(*command[1:], "--json", "report.json")
    assert outcome.status == 0, outcome.stderr
    report, out = outcome.report, workspace.path / "reproducer"
    assert report["operations"] <= 5 < report["operations_before"] and report["kept"] == []
    assert (report["pass"], report["workaround"]) == (
        "all-reduce-promotion",
        "XLA_FLAGS=--xla_disable_hlo_passes=all-reduce-promotion",
    )
    assert not re.search(f"orchid|7315926|7\\.315|{re.escape(str(workspace.path))}|deskpod-", everything_in(out))
    assert f"jax=={JAX}" in (out / "ISSUE.md").read_text()
    alone = subprocess.run([sys.executable, out / "repro.py"], cwd="/", capture_output=True, text=True, timeout=120)
    assert alone.returncode == -signal.SIGABRT and "opcode copy" in alone.stderr

    again = workspace.deskpod("bisect", "reproducer/program.mlir", "--from", JAX, "--to", JAX, "--json", "report.json")
    assert again.report["versions"] == {JAX: "fails"}, again.stderr


@has_abort
@pytest.mark.parametrize("variable", ["JAX_DUMP_IR_TO=dump", "XLA_FLAGS=--xla_dump_to=dump"])
@pytest.mark.slow
def test_failing_module_is_found_in_a_dump_and_a_budget_keeps_the_best(workspace, variable):
    job = workspace.write("job.py", ABORT.format(start="jnp.ones(3) + 1"))
    variables = os.environ | dict([variable.split("=", 1)]) | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, job], cwd=workspace.path, env=variables, capture_output=True, timeout=120)
    outcome = reduce(workspace, "dump", "--budget", 0.1)
    assert (outcome.status, outcome.report["ending"]) == (0, "budget"), outcome.stderr
    assert "orchid_step" in outcome.report["source"] and outcome.report["pass"] == "all-reduce-promotion"
    assert "orchid" not in everything_in(workspace.path / "out")


@has_abort
@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far(workspace):
    workspace.write("job.py", ABORT.format(start="jax.distributed.initialize()"))
    workspace.run("--out", "record", "job.py")
    scratch = workspace.path / "scratch"
    scratch.mkdir()
    process = workspace.start("reduce", "record", "--out", "out", env={"TMPDIR": str(scratch)})
    # A second candidate shows that shrinking has begun.
    seen = set()
    wait_until(lambda: seen.update(filter(None, map(Path.read_text, scratch.glob("*/*/program")))) or len(seen) > 1)
    process.send_signal(signal.SIGINT)
    outcome = workspace.finish(process)
    assert outcome.status == 130 and "fails the same" in " ".join(outcome.stdout.split()), outcome.stderr
    assert not list(scratch.iterdir())


def test_what_must_stay_is_listed_and_an_edited_report_is_not_overwritten(workspace):
    workspace.write(
        "program.mlir", '// deskpod: {"options": {"orchid": 1, "xla_embed_ir_in_executable": true}}\n' + FINE
    )
    outcome = reduce(workspace, "program.mlir")
    assert (outcome.status, outcome.report["kept"]) == (0, ["the compiler option orchid=1"]), outcome.stderr
    assert "review before you share" in outcome.stdout
    workspace.write("out/ISSUE.md", "my own words")
    outcome = reduce(workspace, "program.mlir")
    assert outcome.status == 2 and "has changed since" in outcome.stderr
    assert (workspace.path / "out/ISSUE.md").read_text() == "my own words"


def bytecode():
    code = "import sys; from jax._src.interpreters import mlir\nwith mlir.make_ir_context():\n"
    code += " sys.stdout.buffer.write(mlir.module_to_bytecode(mlir.ir.Module.parse(sys.argv[1])))"
    return subprocess.run([sys.executable, "-c", code, FINE], capture_output=True, check=True).stdout


@pytest.mark.gallery
@pytest.mark.parametrize(
    "content",
    [bytecode, lambda: gzip.compress(codecs.BOM_UTF8 + OLD_HLO.replace("\n", "\r\n").encode())],
    ids=["bytecode", "hlo"],
)
def test_program_that_compiles_writes_nothing(workspace, content):
    (workspace.path / "program").write_bytes(content())
    outcome = reduce(workspace, "program")
    assert (outcome.status, outcome.report["fails"]) == (0, False), outcome.stderr
    assert "compiles" in outcome.stdout and not (workspace.path / "out").exists()


def test_old_hlo_keeps_its_shardings(tmp_path):
    from deskpod.reduce import inputs, reduction
    from deskpod.reduce.oracle import Oracle

    (tmp_path / "old.hlo").write_text(OLD_HLO)
    with Oracle(sys.executable, 1) as oracle:
        case = reduction.load(inputs.read_source(tmp_path / "old.hlo"), None, oracle)
    assert (case.settings.shardy, len(case.settings.devices)) == (False, 4)
    assert "devices=[4]" in case.main.blocks[0].arguments[0].attributes["mhlo.sharding"]


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        ("reduce p --out o", "", "p is empty"),
        ("reduce p --out o", "Dear diary", "p is not a program"),
        ("reduce p --out o", FINE[:-20], "cannot read p"),
        ("reduce p --out o", OLD_HLO[:-20], "cannot read p"),
        ("reduce p --out o", "ML\xefR\x0b", "cannot read p"),
        ("reduce p --out o", FINE.replace("main", "other"), "no function called main"),
        ("reduce p --out o", '// deskpod: {"devices": "all"}\n' + FINE, "are damaged"),
        ("reduce p --out o", FINE.replace("return %x", CUSTOM_CALL), "only its own job registers"),
        ("reduce p --out o", "HloModule m, is_scheduled=true\n", "is a compiler's result"),
        ("reduce q --out o", FINE, "no such file"),
        ("reduce . --out o", FINE, "neither a run's record nor"),
        ("reduce p --out .", FINE, "holds files that deskpod did not write"),
        ("reduce p --out p/o", FINE, "not a folder"),
        ("reduce p", FINE, "--out"),
        ("reduce p --out o --jax 0.4.20", FINE, "goes back to JAX 0.4.35"),
        ("reduce p --out o --jax latest", FINE, "such as 0.10.2"),
        ("bisect p --from 0.9.0 --to 0.8.0", FINE, "is later than"),
        ("bisect q.py", FINE, "cannot read q.py"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, words, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p").write_bytes(content.encode("latin-1"))
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["p"]


@pytest.mark.quick
@pytest.mark.parametrize(("named", "platform"), [("cpu", ""), ("cuda", "gpu"), ("tpu", "tpu")])
def test_bisect_installs_only_the_compiler_that_a_reproducer_names(tmp_path, monkeypatch, named, platform):
    from deskpod.reduce import environments

    asked = []
    monkeypatch.setattr(environments, "python_for", lambda _, platform, __: asked.append(platform) or sys.executable)
    (tmp_path / "repro.py").write_text(f"devices_of = print  # get_topology_desc\ndevices = devices_of({named!r}, '')")
    assert main(["bisect", str(tmp_path / "repro.py"), "--from", "0.7.1", "--to", "0.7.2"]) == 0
    assert set(asked) == {platform}


def test_bisect_labels_by_signature_and_skips_what_cannot_be_installed(tmp_path, monkeypatch, capsys):
    from deskpod.reduce import environments

    def python_for(version, platform, packages):
        if version == "0.6.1":
            raise environments.CannotInstall("no wheel")
        monkeypatch.setenv("RELEASE", version)
        return sys.executable

    monkeypatch.setattr(environments, "python_for", python_for)
    (tmp_path / "s.py").write_text(
        "import os\nv = os.environ['RELEASE']\nif v <= '0.5.3': import jax_of_the_future\n"
        "assert v not in ('0.6.2', '0.7.0'), f'wrong by {v}'\nif v == '0.7.1': os.abort()"
    )
    words = ["bisect", tmp_path / "s.py", "--from", "0.5.1", "--to", "0.7.2", "--all", "--json", tmp_path / "b.json"]
    assert main(list(map(str, words))) == 0
    result = json.loads((tmp_path / "b.json").read_text())
    assert " ".join(result["versions"].values()) == "other other other passes fails fails other passes"
    assert result["skipped"] == {"0.6.1": "no wheel"}
    assert "begins to fail: in 0.6.2, after 0.6.0" in capsys.readouterr().out

    assert main(["bisect", str(tmp_path / "s.py"), "--from", "0.5.2", "--to", "0.6.0"]) == 0
    assert "mended: in 0.6.0, after 0.5.3" in capsys.readouterr().out


@pytest.mark.tpu
def test_kernel_is_shrunk_and_anonymised_too(workspace):
    workspace.job(
        """
        from jax.experimental import pallas as pl
        from prelude import jax, jnp

        def orchid_kernel(x, out):
            out[...] = jnp.tanh(x[...] * 0.7315926) + x[:, pl.ds(pl.program_id(0) + 3, 1)]

        pl.pallas_call(orchid_kernel, jax.ShapeDtypeStruct((8, 128), "float32"), grid=(1,))(jnp.ones((8, 128)))
        """
    )
    workspace.run("--pod", "v4-16", "--dry", "--compile", "--out", "record", "job.py")
    outcome = reduce(workspace, "record")
    assert (outcome.status, outcome.report["kept"]) == (0, []), outcome.stderr
    text = everything_in(workspace.path / "out")
    assert "vector.load" in text and not re.search("orchid|7315|7\\.315|tanh|job\\.py", text)


@pytest.mark.installs
def test_another_release_is_installed_and_reduces_its_own_bug(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.path / "cache"))
    workspace.write("program.mlir", SHARED_CHANNEL)
    outcome = reduce(workspace, "program.mlir", "--jax", "0.6.2")
    assert (outcome.status, outcome.report["jax"]) == (0, "0.6.2"), outcome.stderr
    assert "jax==0.6.2" in (workspace.path / "out/ISSUE.md").read_text()


@pytest.mark.tpu
def test_old_release_with_its_own_libtpu(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.path / "cache"))
    # As any process that has imported JAX leaves it. That libtpu fails in other words.
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(Path(importlib.util.find_spec("libtpu").origin).with_name("libtpu.so")))
    workspace.write("program.mlir", SHARED_CHANNEL)
    outcome = reduce(workspace, "program.mlir", "--pod", "v4-32", "--jax", "0.4.35")
    assert (outcome.status, outcome.report["jax"]) == (0, "0.4.35"), outcome.stderr
    assert "multiple host send/recv" in outcome.report["error"]
    assert "it fails the same way" in " ".join((outcome.stdout + outcome.stderr).split())
    assert "libtpu==0.0.2" in (workspace.path / "out/ISSUE.md").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "status"), [(FINE, 0), (FINE.replace("return %x", CUSTOM_CALL), 2)], ids=["plain", "kernel"]
)
def test_kernel_that_was_not_compiled_is_no_pass(workspace, program, status):
    needs_jax("0.10")
    workspace.write("program.mlir", program)
    outcome = workspace.deskpod("reduce", "program.mlir", "--pod", "h100-1", "--out", "out")
    assert (outcome.status, "mine" in outcome.stderr) == (status, bool(status)), outcome.stderr
