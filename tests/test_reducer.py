"""The reducer's parts, on made-up programs and a made-up compiler."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deskpod.programs import stablehlo
from deskpod.programs.stablehlo import Block, Operation, Value
from deskpod.programs.workers import Outcome
from deskpod.record.programs import Settings
from deskpod.reduce import anonymising
from deskpod.reduce.bisection import MOST_SKIPPED, search
from deskpod.reduce.case import Case
from deskpod.reduce.edit_search import Scheduler, size_of
from deskpod.reduce.oracle import outcome_of_script, signature_of

pytestmark = pytest.mark.quick

TYPE = "tensor<64x16xf32>"
PLAIN = ["add", "multiply", "maximum", "atan2"]


@st.composite
def programs(draw):
    """With calls, loops, branches, constants and names. `atan2` and `maximum` are for the bug."""

    def body(arguments, outer, callees, depth, end):
        block = Block([Value(TYPE) for _ in range(arguments)])
        values = [*outer, *block.arguments]
        for _ in range(draw(st.integers(1, 7))):
            kind = draw(st.sampled_from([*PLAIN, "constant", *["while", "case"] * depth, *callees]))
            operands = [draw(st.sampled_from(values)) for _ in range(2)]
            operation = Operation(f"stablehlo.{kind}", operands, [Value(TYPE)])
            if kind == "constant":
                operation.operands, operation.attributes = [], {"value": f"dense<0.7315926> : {TYPE}"}
            elif kind in callees:
                operation.name, operation.attributes = "func.call", {"callee": kind}
            elif kind == "while":
                operation.operands = operands[:1]
                operation.regions = [body(1, values, callees, 0, "stablehlo.return") for _ in range(2)]
            elif kind == "case":
                operation.operands = operands[:1]
                operation.regions = [body(0, values, callees, 0, "stablehlo.return") for _ in range(2)]
            else:
                operation.attributes = {
                    "mhlo.frontend_attributes": '{orchid_key = "orchid, \\22}", a = [{orchid_in = true}]}'
                }
            block.operations.append(operation)
            values += operation.results
        block.operations.append(Operation(end, [values[-1]]))
        return block

    def function(name, callees):
        block = body(2, [], callees, 1, "func.return")
        attributes = {"sym_name": f'"{name}"'}
        return Operation("func.func", attributes=attributes, regions=[block], result_attributes=[{"jax.a": '"orchid"'}])

    functions = [function("orchid <1>", []), function("main", ['@"orchid <1>"'])]
    module = Operation("builtin.module", attributes={"sym_name": '"jit_orchid"'}, regions=[Block([], functions)])
    return Case(module, Settings(variables={"XLA_FLAGS": "--orchid=/home/orchid --b"}, options={"orchid": 1}))


def is_valid(text):
    """As a compiler's parser would find."""
    case = Case(stablehlo.parse(text), Settings())
    for operation in case.module.walk():
        if operation.name == "func.call":
            body = case.functions[operation.attributes["callee"]].blocks[0]
            assert len(body.arguments) == len(operation.operands)
            assert len(body.operations[-1].operands) == len(operation.results)
    return True


@given(programs())
def test_text_round_trip(case):
    text = stablehlo.write(case.module)
    assert stablehlo.write(stablehlo.parse(text)) == text == stablehlo.write(case.copy().module)


@settings(max_examples=60)
@given(
    programs(),
    st.sampled_from(["atan2", "atan2 maximum", "while", "orchid_key", "0.7315926", "--b"]),
    st.integers(1, 3),
    st.integers(0, 200),
)
def test_result_still_fails_and_never_grows(case, bug, parallel, patience):
    def fails(candidate):
        text = candidate.text()
        return "%undefined" not in text and all(word in text for word in bug.split())

    sizes = []

    def still_fail(candidates):
        sizes.append(size_of(scheduler.best, scheduler.best.text()))
        assert fails(scheduler.best)
        if len(sizes) == patience:
            raise KeyboardInterrupt
        return [fails(candidate) for candidate in candidates]

    if not fails(case):
        return
    scheduler = Scheduler(case, still_fail, parallel)
    try:
        scheduler.run()
    except KeyboardInterrupt:
        pass
    else:
        text = scheduler.best.text()
        assert is_valid(stablehlo.write(scheduler.best.module))
        assert scheduler.best.operations <= 4, text
        left = {word for word in ("orchid", "0.7315926", "--b") if word in text}
        assert all(word in bug for word in left), text
        assert all(word in " ".join(anonymising.find(scheduler.best)) for word in left)
    assert fails(scheduler.best)
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    ("attribute", "secret"),
    [
        ('backend_config = "orchid"', "orchid"),
        ("backend_config = {x = 31337 : i64}", "31337"),
        ('call_target_name = "orchid_attention"', "orchid_attention"),
        ("epsilon = 7.315926e-01 : f32", "7.315926e-01"),
        ("composite_attributes = {orchid = 1 : i32}", "orchid"),
        ('sharding = #sdy.sharding<@mesh, [{"orchid"}]>', "orchid"),
        ("mhlo.sharding = \"{mesh['orchid'=2], replicated}\"", "orchid"),
        ("value = dense<[1, 2, 4711]> : tensor<3xi32>", "4711"),
        ('value = dense<"0x4711BEEF4711BEEF"> : tensor<2xf32>', "4711BEEF"),
        ("value = dense<(7.5,1.0)> : tensor<complex<f32>>", "7.5"),
        ('mhlo.sharding = "{devices=[2,4]<=[8] last_tile_dim_replicate}", call_target_name = "Sharding"', None),
        ("value = dense<0xFF800000> : tensor<f32>", None),
    ],
)
def test_each_kind_of_secret_is_found_and_taken_out(attribute, secret):
    case = Case(
        stablehlo.parse(f'"builtin.module"() ({{\n%0 = "a.constant"() {{{attribute}}} : () -> i1\n}}) : () -> ()'),
        Settings(),
    )
    assert [secret in found for found in anonymising.find(case)] == [True] * bool(secret)
    for make_edits in anonymising.PASSES:
        for edit in list(make_edits(case)):
            edit()
    assert not anonymising.find(case) and (secret is None or secret not in stablehlo.write(case.module))


def test_signatures():
    def error(message, last_pass="a"):
        return signature_of(Outcome("error", message, passes=[last_pass]), ["orchid"])

    def abort(line):
        return signature_of(Outcome.of_death(-6, f"I0101 00:00:00.1 1 a.cc:1] hello\n{line}\n*** stack"))

    shapes = "INTERNAL: Expected shape {}, actual {} in orchid:\n%{} = f32[4] add(%a, %b)"
    assert error(shapes.format("f32[2]", "f32[4]{0}", "add.1")) == error(
        shapes.format("bf16[1,8]", "s8[]", "pad.3").replace("orchid", "f0")
    )
    assert error("INTERNAL: one thing") != error("INTERNAL: another thing")
    assert error("INTERNAL: one thing") != error("INTERNAL: one thing", "b")
    assert error("RET_CHECK failure (x/v.cc:10) a == b") != error("RET_CHECK failure (x/v.cc:11) a == b")
    new = abort("F1225 09:52:46.36 6446 hlo.cc:1691] Invalid opcode copy")
    old = abort("2024-10-22 09:52:46.36: F external/xla/hlo.cc:1615] Invalid opcode copy")
    assert new != old and new.across_releases() == old.across_releases() != abort("").across_releases()

    def script(last_line):
        log = f'Traceback (most recent call last):\n  File "a.py", line 1\n    raise ValueError\n{last_line}\n'
        return signature_of(outcome_of_script(1, log))

    assert script("jaxlib.xla_extension.XlaRuntimeError: INTERNAL: x y") == script(
        "jax.errors.JaxRuntimeError: INTERNAL: x y"
    )
    assert script("AssertionError: error 20.7") == script("AssertionError: error 3.1") != script("KeyError: error")
    assert signature_of(outcome_of_script(0, "")) is None and signature_of(outcome_of_script(None, "")).kind == "hang"


@given(
    st.lists(st.tuples(st.sampled_from(["pass", "fail", "other", None]), st.integers(1, 12)), min_size=1, max_size=5)
)
def test_search_finds_the_boundaries(stretches):
    truth = dict(enumerate(result for result, length in stretches for _ in range(length)))
    asked = []
    found = search(
        list(truth), lambda version: asked.append(version) or truth[version], lambda result: result == "fail"
    )
    usable = [version for version in truth if truth[version]]
    assert len(asked) == len(set(asked)) and all(found[version] == truth[version] for version in found)
    assert set(usable[:1] + usable[-1:]) <= set(found)
    assert ("fail" in found.values()) == ("fail" in truth.values())
    tried = "".join(found[version][0] if version in found else "?" for version in usable)
    assert not re.search(r"(\w)\?+(?!\1)\w", tried), "a change lies between neighbours"
    assert "?" * (MOST_SKIPPED + 1) not in tried
