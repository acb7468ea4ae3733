"""A finding leads back to the line at which the fault began, with the values that the hosts had there."""

import textwrap

import pytest
from harness import needs_jax
from test_gallery import HAS_TRAILS, marked

pytestmark = [pytest.mark.gallery, pytest.mark.skipif(not HAS_TRAILS, reason="needs Python 3.12 or later")]

START = """\
import os, random, time
from jax.experimental import multihost_utils
from prelude import P, NamedSharding, everywhere, jax, jnp, mesh, np, rank, rows, spread, x
step = jax.jit(jnp.sum)
"""


def found(workspace, body, *options):
    """The job's one finding, after checking that it begins at `parts` and leads to each line `behind`."""
    source = START + workspace.write("job.py", body).read_text()
    workspace.job(source)
    outcome = workspace.run(*options, "job.py")
    assert (outcome.status, len(outcome.kinds)) == (1, 1), outcome.stderr
    (finding,) = outcome.report["findings"]
    lines = [place["line"] for place in finding["locations"] if place["file"] == "job.py"]
    assert marked(source, "parts") <= {lines[0]} and marked(source, "behind") <= set(lines), outcome.stderr
    assert not marked(source, "innocent") & set(lines), outcome.stderr
    finding["text"] = " ".join(outcome.stderr.split())
    return finding


def test_branch_on_a_value_from_a_helper(warm):
    finding = found(
        warm,
        """
        class Stopper:
            def __init__(self):
                self.worst = 0.0
            def hear(self, loss):
                self.worst = max(self.worst, loss)
            def is_done(self):
                return self.worst > 5

        def own_loss():
            return float(x.addressable_data(1).max())  # <- behind

        stopper = Stopper()
        for n in range(4):
            if rank == 0:  # <- innocent
                print(n)
            float(step(x))
            stopper.hear(own_loss())
            if stopper.is_done():  # <- parts
                break
        """,
    )
    assert finding["kind"] == "order-mismatch" and "broadcast_one_to_all" in finding["fix"]
    assert "3.0 on host 0, 7.0 on host 1" in finding["text"]


def test_loop_with_another_count(warm):
    finding = found(
        warm,
        """
        def my_files():
            return ["a", "b", "c"][jax.process_index() :: 2]  # <- behind

        for file in my_files():  # <- parts
            float(step(x))
        multihost_utils.sync_global_devices("epoch")
        """,
    )
    assert "ends the loop after 1 round" in finding["evidence"] and "pad or cut" in finding["fix"]


def test_item_that_a_generator_skips_on_one_host(warm):
    finding = found(
        warm,
        """
        def batches():
            for number in range(4):
                if number == rank:  # <- behind
                    continue
                yield number

        for number in batches():
            float(jax.jit(jnp.add)(x, number).sum())
        """,
    )
    assert finding["kind"] == "replica-mismatch" and "skips an item on some hosts" in finding["fix"]


def test_exception_that_one_host_goes_on_from(warm):
    finding = found(
        warm,
        """
        for record in [["1", "2", "3"], ["1", "two", "3"]][rank]:
            try:
                size = int(record)  # <- parts
            except ValueError:
                continue
            float(step(x))
        """,
    )
    assert "raises ValueError" in finding["evidence"] and "go on alone" in finding["fix"]


def test_parting_late_in_a_long_run(warm):
    found(
        warm,
        """
        for n in range(3000):
            step(x).block_until_ready()
            if n == 2900 + rank:  # <- behind
                multihost_utils.sync_global_devices("evaluation")
        """,
    )


def test_data_is_shown_at_its_first_differing_element_and_followed_back(warm):
    finding = found(
        warm,
        """
        def table():
            values = np.arange(100.0)
            values[70] += random.random()  # <- behind
            return values

        def scaled(values):
            return values * 2

        jax.jit(lambda t, x: t.sum() + x)(scaled(table()), x)
        """,
    )
    assert finding["kind"] == "replica-mismatch" and "[70]" in finding["text"] and "seed" in finding["fix"]


def test_both_operands_of_a_sharding_error(warm):
    needs_jax("0.8")
    finding = found(
        warm,
        """
        grid = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)

        def left():
            return jax.device_put(np.ones((4, 4)), NamedSharding(grid, P("a")))  # <- behind

        def right():
            return jax.device_put(np.ones((4, 4)), NamedSharding(grid, P("b")))  # <- behind

        one, other = left(), right()
        doubled = 2 * one
        with jax.set_mesh(grid):
            doubled + other
        """,
    )
    assert "jax.reshard(doubled, P('b'))" in finding["fix"] or "jax.reshard(other, P('a'))" in finding["fix"]


def test_share_that_one_host_cannot_take(warm):
    finding = found(
        warm,
        """
        def share(files):
            return files[jax.process_index() :: jax.process_count()]  # <- behind

        mine = share(["only.npy"])
        first = mine[0]
        float(step(x))
        """,
    )
    assert finding["hosts"] == [1] and "valid share" in finding["fix"]


def test_count_that_has_fallen_back_after_an_error(warm):
    finding = found(
        warm,
        """
        def host_count():
            try:
                return int(os.environ["NO_SUCH_VARIABLE"])
            except KeyError:
                return 1  # <- behind

        local = np.ones(8 // host_count())
        local.reshape(jax.local_device_count(), 2)
        """,
    )
    assert "falls back to 1" in finding["text"]


@pytest.mark.parametrize("place", ["api_token", "config['password']", "secret()"])
def test_a_secret_is_not_shown_as_a_value(warm, place):
    finding = found(
        warm,
        f"""
        def secret():
            return "-".join(["swordfish", str(rank), "swordfish"])

        api_token, config = secret(), {{"password": secret()}}
        plain = {place}
        if plain.endswith("0-swordfish"):  # <- parts
            float(step(x))
        """,
    )
    assert "fish-1" not in finding["text"]
    assert not [file for file in warm.path.glob(".deskpod/**/*") if file.is_file() and b"fish-1" in file.read_bytes()]


def test_result_that_jax_refuses(warm):
    finding = found(
        warm,
        """
        @jax.custom_vjp
        def double(v):
            return 2 * v

        def backward(saved, g):
            return (jnp.zeros(3, g.dtype),)  # <- behind

        double.defvjp(lambda v: (2 * v, None), backward)
        jax.grad(lambda v: double(v).sum())(x)
        """,
    )
    assert "at line 10" in finding["fix"] and "differ in shape" in finding["fix"], finding["text"]


def test_two_meshes(warm):
    finding = found(
        warm,
        """
        def load():
            own = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("all",))  # <- behind
            return spread(np.ones(8), NamedSharding(own, P("all")))

        jax.jit(lambda w, x: w * x)(load(), x)
        """,
    )
    assert "use the mesh of line" in finding["fix"] and "Possible causes" not in finding["explanation"]


def test_array_that_was_donated_under_another_name(warm):
    finding = found(
        warm,
        """
        update = jax.jit(lambda state: state + 1, donate_argnums=0)
        state = x + 1
        best = state  # <- behind
        state = update(state)  # <- behind
        step(best)
        """,
    )
    assert "copy it at line 7" in finding["fix"]


def test_size_of_the_pod_in_place_of_one_hosts(warm):
    finding = found(
        warm,
        """
        def load(rows_each):
            size = rows_each * jax.device_count()  # <- behind
            return np.ones(size)

        batch, wanted = load(3), 3 * len(mesh.local_devices)
        if len(batch) != wanted:
            raise ValueError("bad batch")
        """,
    )
    assert "12 is 6 times the number of hosts" in finding["fix"] and "jax.device_count() at line 6" in finding["fix"]


def test_name_that_the_error_quotes(warm):
    found(
        warm,
        """
        RULES = {"batch": "dp"}  # <- behind

        def spec_for(name):
            return P(RULES[name])

        NamedSharding(mesh, spec_for("batch"))
        """,
    )


def test_launch_more_that_is_paired_with_the_next_one(warm):
    finding = found(
        warm,
        """
        def total():
            return float(step(x))

        if rank == 0:  # <- parts
            print(total())  # <- behind
        for _ in range(3):
            total()
        """,
    )
    assert "outside the branch at line 8" in finding["fix"]


def test_count_that_only_one_host_knows(warm):
    finding = found(
        warm,
        """
        logged = 5 if rank == 0 else 0

        def log(n):
            if n < logged:  # <- parts
                return
            float(jnp.max(x))

        for n in range(3):
            log(n)
            float(step(x))
        """,
    )
    assert finding["fix"].startswith("give `logged` one value on every host, where it is set at line 5")


def test_length_that_a_mesh_does_not_divide(warm):
    finding = found(
        warm,
        """
        def offsets(count):
            return np.arange(count)

        shards = mesh.shape.get("context", 1)  # <- behind
        jax.device_put(offsets(shards), rows)
        """,
    )
    assert "`shards` is meant to be 1" in finding["fix"], finding["text"]


def test_length_that_is_fixed_beside_one_that_follows_the_pod(warm):
    finding = found(
        warm,
        """
        def per_device(values):
            return values.reshape(jax.local_device_count(), -1)  # <- behind

        def squares(values):
            flat = values.reshape(1, -1)  # <- behind
            return {"squares": flat**2}

        weights = per_device(np.ones(12))
        for name, values in squares(weights).items():
            np.einsum("ds,ds->", values, weights)
        """,
    )
    assert "follows jax.local_device_count() at line 6, and the 1 from line 9 does not" in finding["fix"]


def test_length_is_followed_through_a_librarys_object(warm):
    finding = found(
        warm,
        """
        import functools

        def loader(batch_size):
            make = functools.partial(np.ones, batch_size)
            return map(lambda _: make(), range(5))

        batches = loader(batch_size=3)  # <- behind
        jax.device_put(next(batches), rows)
        """,
    )
    assert "is meant to be 3 at line 11" in finding["fix"]


def test_whole_array_given_as_each_hosts_part(warm):
    finding = found(
        warm,
        """
        weights = jax.make_array_from_process_local_data(rows, np.ones(8))  # <- behind
        jax.jit(lambda w, x: w * x)(weights, x)
        """,
    )
    assert "2 times as long" in finding["fix"]


def test_whole_weights_are_joined_in_a_helper(warm):
    finding = found(
        warm,
        """
        def shard(tree):
            return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(rows, leaf), tree)  # <- behind

        class Layer:
            def __init__(self, weights):
                self.apply = lambda: np.ones(12) * weights["table"]

        weights = shard({"table": np.ones(12)})
        Layer(weights).apply()
        """,
    )
    assert "2 times as long" in finding["fix"]


def test_sharding_is_followed_out_of_a_jitted_function(warm):
    needs_jax("0.9")
    found(
        warm,
        """
        def init():
            return {"table": jax.device_put(np.ones((8, 4), np.float32), P("a"))}  # <- behind

        @jax.jit
        def look_up(weights, tokens):
            return weights["table"][tokens]

        with jax.set_mesh(jax.make_mesh((4,), ("a",))):
            look_up(init(), jax.device_put(np.arange(8), P("a")))
        """,
    )


def test_cause_is_followed_past_a_function_on_one_line(warm):
    finding = found(
        warm,
        """
        def width(): return 3
        def score(state, width):
            return state.reshape(width)
        score(x, width())
        """,
    )
    assert "deskpod's fault" not in finding["text"]


def test_truth_of_a_figure_that_has_a_row_for_each_device(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        walkers = jax.pmap(jnp.sin, "i")(np.ones((jax.local_device_count(), 3)))  # <- innocent
        energy = jax.pmap(jnp.sum, "i")(walkers)  # <- behind
        if jnp.isnan(energy):
            pass
        """,
    )
    assert "has a row for each of this host's devices" in finding["fix"], finding["text"]


def test_state_that_is_replicated_twice(warm):
    finding = found(
        warm,
        """
        def replicate(tree):
            return jax.tree.map(lambda leaf: np.stack([leaf] * jax.local_device_count()), tree)

        state = replicate(np.ones((3, 4)))  # <- behind
        state = replicate(state)  # <- behind
        jax.pmap(lambda w: jnp.concatenate([w, jnp.ones((3, 4))]))(state)
        """,
    )
    assert "exactly once" in finding["fix"], finding["text"]


def test_argument_that_does_not_match_in_specs(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        with jax.set_mesh(jax.make_mesh((4,), ("a",))):
            head = jax.device_put(np.ones((8, 4)), P("a"))  # <- behind
            rows = jax.device_put(np.ones((8, 4)), P(None, "a"))
            jax.shard_map(lambda _, v: v, in_specs=(P(None, "a"), P(None, None)), out_specs=P())(rows, head)
        """,
    )
    assert "jax.reshard(head, P(None, None))" in finding["fix"], finding["text"]


def test_operand_that_is_a_functions_result_is_resharded(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        def mask():
            return jax.device_put(np.ones((4, 4)), P(None, "a"))  # <- behind

        with jax.set_mesh(jax.make_mesh((4,), ("a",))):
            scores = jax.device_put(np.ones((4, 4)), P("a"))  # <- behind
            scores * mask()
        """,
    )
    assert "jax.reshard(mask(...), P('a'))" in finding["fix"], finding["text"]


def test_constraint_on_explicit_axes_becomes_a_reshard(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        with jax.set_mesh(jax.make_mesh((4,), ("a",))):
            hidden = jax.device_put(np.ones((4, 4)), P("a"))  # <- behind
            jax.lax.with_sharding_constraint(hidden, P(None, "a"))
        """,
    )
    assert "jax.reshard(..., P(None, 'a')) in its place" in finding["fix"], finding["text"]


def test_array_that_a_shard_map_captures_is_whole(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        grid = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))

        @jax.jit
        def scale(values, weights):
            def body(part):
                return part * weights

            return jax.shard_map(body, mesh=grid, in_specs=P("a"), out_specs=P("a"))(values)  # <- behind

        scale(np.ones((8, 3)), np.ones((8, 3)))
        """,
    )
    assert "pass `weights` to the function as an argument" in finding["fix"], finding["text"]


def test_variable_that_a_shard_map_captures_is_named(warm):
    needs_jax("0.12")
    finding = found(
        warm,
        """
        def scale(part, factor):
            return part * factor

        def apply(values, settings):
            def body(part):
                return scale(part, settings)  # <- behind

            return jax.shard_map(body, in_specs=P("a"), out_specs=P("a"))(values)

        with jax.set_mesh(jax.make_mesh((4,), ("a",))):
            jax.jit(apply)(jax.device_put(np.ones((16, 4)), P("a")), jax.device_put(np.ones((4, 4)), P("a")))
        """,
    )
    assert "make `settings` a parameter of body" in finding["fix"], finding["text"]


def test_size_that_is_rounded_down_to_nothing(warm):
    finding = found(
        warm,
        """
        def fitting(size):
            size -= size % 4  # <- behind
            return size

        def batches(count, size):
            return count // size

        batches(100, fitting(3))
        """,
    )
    assert "3 does not divide by 4" in finding["fix"], finding["text"]


def test_batch_is_cut_by_the_wrong_axis(warm):
    finding = found(
        warm,
        """
        batch = np.ones((16, 3))
        replicas = len(jax.local_devices())  # <- behind
        parts = np.split(batch, replicas)  # <- behind
        arrays = [jax.device_put(part, device) for part, device in zip(parts, jax.local_devices())]
        jax.make_array_from_single_device_arrays(batch.shape, rows, arrays)
        """,
    )
    assert "cuts 16 into 2 parts of 8, and the sharding wants 4 of 4" in finding["fix"], finding["text"]


def test_multihost_call_while_a_function_is_traced(warm):
    finding = found(warm, "jax.jit(lambda v: v * multihost_utils.process_allgather(np.ones(1)).sum())(x)")
    assert "before the jitted function is first called" in finding["fix"], finding["text"]


def test_refused_out_sharding_leads_to_its_spec_and_the_meshs_shape(warm):
    finding = found(
        warm,
        """
        dims = (1, 4)  # <- behind
        by_batch = P("fsdp", None)  # <- behind
        grid = jax.sharding.Mesh(np.reshape(jax.devices(), dims), ("dp", "fsdp"))
        jax.jit(lambda v: v, out_shardings=NamedSharding(grid, by_batch))(np.ones((1, 3)))
        """,
    )
    assert "shapes the mesh" in finding["text"]


def test_tangent_that_does_not_vary(warm):
    needs_jax("0.12")
    finding = found(
        warm,
        """
        def slope(part):
            _, linear = jax.linearize(jnp.sin, part)
            direction = jnp.ones(2)  # <- behind
            return linear(direction)

        jax.jit(jax.shard_map(slope, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(x)
        """,
    )
    assert "jax.lax.pcast(direction, ('data',), to='varying')" in finding["fix"], finding["text"]


def test_donated_array_that_was_handed_on(warm):
    finding = found(
        warm,
        """
        update = jax.jit(lambda v: v + 1, donate_argnums=0)

        def report(best):
            return float(best.sum())

        state = update(x)
        old = state
        state = update(state)  # <- behind
        report(old)
        """,
    )
    assert "`old` is the same array as `state`" in finding["fix"], finding["text"]


def test_part_beside_a_whole_is_no_matter_of_specs_without_a_shard_map(warm):
    finding = found(
        warm,
        """
        def weighted(values, weights):
            return values * weights

        weights = np.ones((2, 64))
        weighted(weights[:, :32], weights)
        """,
    )
    assert "in_specs" not in finding["fix"], finding["text"]


def test_shape_is_followed_to_where_it_is_decided(warm):
    finding = found(
        warm,
        """
        def pack(ids):
            return np.zeros((4, ids.max() + 1))  # <- behind

        ids = np.arange(3) + rank
        step(jax.make_array_from_process_local_data(rows, pack(ids)))
        """,
    )
    assert finding["fix"].startswith("pad axis 1"), finding["text"]


def test_sizes_that_differ_by_the_number_of_hosts_by_chance(warm):
    finding = found(warm, "ways = min(1, jax.device_count())\nnp.ones(16 * ways + 1)[1:] + np.ones(32)")
    assert "number of hosts" not in finding["fix"]


def test_error_that_only_names_a_tracers_shape_gets_no_advice_on_shards(warm):
    needs_jax("0.8")
    warm.job("""
        from prelude import jax, x
        split = jax.shard_map(lambda v: v.sharding, mesh=x.sharding.mesh, in_specs=x.sharding.spec, out_specs=jax.P())
        jax.jit(split)(x)
    """)
    (finding,) = warm.run("job.py").report["findings"]
    assert "AttributeError" in finding["summary"] and "shards" not in finding["fix"]


def test_division_that_leaves_nothing(warm):
    finding = found(
        warm,
        """
        heads = 2
        own = heads // jax.device_count()  # <- behind
        np.ones((3, 8)).reshape(3, own, -1)
        """,
    )
    assert "the remainder is lost" in finding["fix"], finding["text"]


def test_whole_argument_meets_a_shards_part(warm):
    needs_jax("0.8")
    finding = found(
        warm,
        """
        def weigh(values, weights):
            return values * weights

        weights = jnp.ones(8)
        jax.shard_map(weigh, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))(x, weights)  # <- behind
        """,
    )
    assert "all of `weights`, and only a part of `values`" in finding["text"], finding["text"]


def test_spec_is_followed_to_its_entry_in_a_table(warm):
    found(
        warm,
        """
        RULES = {
            "embed": P("data"),  # <- innocent
            "heads": P(None, "data"),  # <- behind
        }
        def place(name, value):
            return jax.device_put(value, NamedSharding(mesh, RULES[name]))

        place("embed", np.ones((4, 1)))
        place("heads", np.ones((4, 1)))
        """,
    )


def test_state_that_starts_apart_is_followed_past_the_batch(warm):
    finding = found(
        warm,
        """
        from typing import Any
        import dataclasses

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class State:
            head: Any

        def update(state, batch):
            grads = jax.grad(lambda head: ((batch * head) ** 2).sum())(state.head)
            return State(state.head - 0.01 * jax.lax.pmean(grads, "i"))

        head = np.random.normal(size=3).astype(np.float32)  # <- behind
        state, train = State(np.stack([head] * 2)), jax.pmap(update, "i")
        for n in range(4):
            batch = np.full((2, 3), n + rank + 1, np.float32)  # <- innocent
            state = train(state, batch)
        """,
        "--numbers",
    )
    assert finding["fix"].startswith("seed the generator")


@pytest.mark.parametrize("name", ["data", "holder.data"])
def test_variable_that_one_host_has_never_set(warm, name):
    finding = found(
        warm,
        f"""
        class Holder:
            pass

        holder = Holder()
        if rank == 0:  # <- behind
            {name} = iter([1, 2])  # <- behind
        float(step(x))
        for _ in {name}:
            float(step(x))
        """,
    )
    assert f"keeps some hosts from line 10, which sets `{name}`" in finding["fix"]


def test_object_that_only_host_0_has_made(warm):
    finding = found(
        warm,
        """
        class Logger:
            def __init__(self):
                self.lines = None
                if rank == 0:  # <- behind
                    self.lines = []

        logger = Logger()
        logger.lines.append(float(step(x)))
        float(step(x))
        """,
    )
    assert finding["fix"].startswith("the hosts part at line 8")


def test_line_that_has_worked_with_another_shape(warm):
    finding = found(
        warm,
        """
        def batches(size):
            data = np.ones((10, 3))
            for start in range(0, 10, size):
                yield data[start : start + size]  # <- behind

        for batch in batches(4):
            total = batch.reshape(4, 3).sum()
        """,
    )
    assert "has worked while `batch` was float64[4,3]" in finding["fix"]


def test_call_that_fails_when_it_is_repeated(warm):
    finding = found(
        warm,
        """
        folder = f"last-{rank}"

        def finish(step):
            if step == 2:
                os.mkdir(folder)

        for n in range(3):
            finish(n)  # <- behind
        finish(2)  # <- behind
        """,
    )
    assert "skip it when line 13 comes to it again" in finding["fix"]


def test_field_of_a_dataclass_is_followed_to_its_keyword(warm):
    finding = found(
        warm,
        """
        import dataclasses

        @dataclasses.dataclass
        class Model:
            block: int = 1

            def loss(self, values):
                return values[: self.block].sum()

        block = 2 + rank * 2  # <- behind
        model = Model(block=block)
        jax.jit(model.loss)(x)
        """,
    )
    assert finding["kind"] == "program-mismatch"


def test_array_that_a_shortcut_leaves_on_one_device(warm):
    finding = found(
        warm,
        """
        def assemble(pieces):
            if len(pieces) == 1:  # <- behind
                return pieces[0]
            return jnp.concatenate(pieces)

        piece = jax.device_put(np.ones(8), jax.local_devices()[0])  # <- behind
        batch = assemble([piece])
        jax.jit(jnp.add)(x, batch)
        """,
    )
    assert "make_array_from_process_local_data" in finding["fix"] and "length" not in finding["text"]


def test_piece_that_is_worked_on_under_the_whole_mesh(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        piece = jax.device_put(np.ones(2), jax.local_devices()[0])
        with jax.set_mesh(mesh):  # <- behind
            with jax.set_mesh(None):
                jnp.expand_dims(piece, 0)
            jnp.expand_dims(piece, 0)
        """,
    )
    assert "line 9 works on an array of one device" in finding["fix"]


def test_shards_length_that_out_specs_lets_out(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        def kernel(values):
            return values * 2, values.sum(keepdims=True)

        def sharded():
            out_specs = (P(), P("data"))  # <- behind
            return jax.shard_map(kernel, mesh=mesh, in_specs=P("data"), out_specs=out_specs, check_vma=False)

        double = sharded()
        doubled, sums = double(x)
        doubled * np.ones(8)
        """,
    )
    assert "2 is one shard's part of 8" in finding["fix"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_collective_behind_each_hosts_own_clock(warm, is_shared):
    share = "is_late = bool(multihost_utils.broadcast_one_to_all(is_late))" if is_shared else "pass"
    loop = f"""
began = time.time()
for n in range(3):
    is_late = time.time() - began > 3600
    {share}
    if is_late:
        break
    float(step(x))
    if time.time() - began < 3600:
        print(n)

def others(limit):
    if began is not None:
        float(step(x))
    if limit and time.time() - began > limit:
        return
    float(step(x))

metrics = {{"loss": 1.0, "time": time.time()}}
others(None)
if metrics["loss"] > 0:
    float(step(x))
"""
    warm.job(START + loop)
    outcome = warm.run("job.py")
    assert (outcome.status, outcome.kinds) == (0, [] if is_shared else ["order-mismatch"]), outcome.stderr
    for finding in outcome.report["findings"]:
        assert [place["line"] for place in finding["locations"]] == [10, 8, 12]
    assert warm.deskpod("report", "--json", "report.json").report == outcome.report


def test_axis_that_is_put_before_that_of_the_devices(warm):
    finding = found(
        warm,
        """
        total = jax.pmap(lambda rows: jax.lax.psum(rows.sum(), "d"), "d", devices=jax.local_devices())

        def summed(rows):
            return total(rows)

        parts = np.ones((2, 3))
        summed(parts[None])  # <- behind
        """,
    )
    assert "at line 11, make it jax.local_device_count()" in finding["fix"] and "replicate it" in finding["fix"]


def test_batch_that_a_hosts_devices_cannot_share(warm):
    finding = found(
        warm,
        """
        BATCH = 3  # <- behind

        def tokens(prompts):
            return np.zeros((len(prompts), 7))

        prompts = ["a dog"] * BATCH
        ids = tokens(prompts)
        ids.reshape(jax.local_device_count(), -1, 7)
        """,
    )
    assert "At line 5, make it a multiple of jax.local_device_count()" in finding["fix"]


def test_numbers_that_the_jobs_own_test_refuses(warm):
    finding = found(
        warm,
        """
        class Rest:
            def __init__(self, offset):
                self.offset = offset

            def __getitem__(self, index):
                if index < self.offset:
                    raise IndexError("too early")

        rest = Rest(80)  # <- behind
        example = rest[0]  # <- behind
        """,
    )
    assert "`index` = 0 (from line 14) beside `self.offset` = 80 (from line 13)" in finding["fix"]


def test_spec_that_is_written_as_a_plain_tuple(warm):
    found(
        warm,
        """
        layouts = {"embedding": ("data", None)}
        layouts["key"] = (None, "data")  # <- behind
        jax.jit(lambda: jnp.ones((4, 2)), out_shardings=NamedSharding(mesh, P(*layouts["key"])))()
        """,
    )


def test_values_that_the_message_quotes(warm):
    found(
        warm,
        """
        import dataclasses

        @dataclasses.dataclass
        class Config:
            shape: tuple = (1, 2)  # <- behind

        config = Config()
        np.array(jax.devices()).reshape(config.shape)
        """,
    )


def test_axis_that_a_gather_has_added(warm):
    finding = found(
        warm,
        """
        losses = multihost_utils.process_allgather(np.ones(3))  # <- behind
        float(losses @ np.ones(3))
        """,
    )
    assert "puts an axis of the 2 hosts in front" in finding["fix"]


def test_global_array_beside_a_hosts_own_rows(warm):
    finding = found(
        warm,
        """
        own = np.split(np.ones(8), jax.process_count())[rank]
        batch = jax.make_array_from_process_local_data(rows, own)  # <- behind
        jax.jit(lambda batch, mask: batch * mask)(batch, np.ones(len(own)))
        """,
    )
    assert "Make the other array global" in finding["fix"]


def test_id_of_a_device_as_its_place_on_the_host(warm):
    finding = found(
        warm,
        """
        slots = [None, None]
        for device in jax.local_devices():  # <- behind
            slots[device.id] = 1
        float(step(x))
        """,
    )
    assert "enumerate(jax.local_devices())" in finding["fix"]


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (
            """
            devices, batch = jax.local_devices(), np.ones((8, 3))
            parts = np.split(batch, len(devices))
            arrays = list(map(jax.device_put, parts, devices))
            jax.make_array_from_single_device_arrays(batch.shape, rows, arrays)
            """,
            "give the global shape at line 8, with 16",
        ),
        (
            """
            own = np.concatenate([shard.data for shard in x.addressable_shards])  # <- behind
            labels = np.arange(8)
            own - labels
            """,
            "is only this host's part",
        ),
        (
            """
            count = jax.pmap(lambda count: count + 1)(np.zeros(2))  # <- behind
            int(count)
            """,
            "has a row for each of this host's devices",
        ),
        (
            """
            AXIS = "tensor"  # <- behind
            spec = P("data", AXIS)
            NamedSharding(mesh, spec)
            """,
            "spell it as the mesh does",
        ),
    ],
    ids=["local-shape", "own-shards", "pmap-result", "unknown-axis"],
)
def test_fix_for_what_one_machine_hides(warm, body, fix):
    needs_jax("0.10")
    assert fix in found(warm, body)["fix"]


def test_indivisible_argument_is_not_taken_for_a_shards_part(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        def attend(q, bias):
            return jax.shard_map(lambda q, bias: q + bias, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(q, bias)

        def layer(q):
            return attend(q, np.ones((1, 3)))

        layer(np.ones((4, 3)))
        """,
    )
    assert "do not split that axis" in finding["fix"] and "does not evenly divide 1" in finding["evidence"]


@pytest.mark.parametrize(
    "body",
    [
        """
        train, losses, batch = jax.pmap(lambda rows: rows.sum()), np.zeros(3), np.ones((2, 4))
        for n in range(1, 4):
            losses[n] = train(batch)[0]
        """,
        """
        images = np.ones((3, 4, 5))
        images.reshape(2, -1, 7)
        """,
        """
        gathered = multihost_utils.process_allgather(np.ones((3, 6)))
        features = gathered.reshape(-1, 6)
        features @ np.ones((5, 2))
        """,
    ],
    ids=["index", "other-axis", "axis-is-gone"],
)
def test_axis_of_devices_or_hosts_is_not_blamed_for_another_error(warm, body):
    fix = found(warm, body)["fix"]
    assert "local_device_count" not in fix and "in front" not in fix


def test_spec_that_the_message_names_by_its_position(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        def shift(values, offset):
            return values + offset

        by_rows = P("data")
        for_offset = by_rows  # <- behind
        shifted = jax.shard_map(shift, mesh=mesh, in_specs=(by_rows, for_offset), out_specs=by_rows)
        shifted(x, np.ones(1))
        """,
    )
    assert "in_specs[1] is chosen here" in finding["text"] and "do not split that axis" in finding["fix"]


def test_second_mesh_on_a_path_that_one_host_takes(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        own = jax.sharding.Mesh(np.array(jax.local_devices()), ("own",))  # <- behind
        with jax.set_mesh(mesh):  # <- behind
            if rank == 1:
                jax.jit(lambda: jnp.zeros(4), out_shardings=NamedSharding(own, P()))()
            float(step(x))
        """,
    )
    assert "for that other mesh" in finding["fix"]


def test_list_of_devices_that_the_failing_line_was_given(warm):
    found(
        warm,
        """
        def report(mesh):
            devices = jax.devices()  # <- behind
            return [device.memory_stats() for device in devices]

        report(jax.sharding.Mesh(np.array(jax.devices()), ("all",)))
        """,
    )


def test_part_of_a_carry_is_followed_to_its_maker(warm):
    finding = found(
        warm,
        """
        def rounded(values):
            return values.astype("int32")  # <- behind

        def advance(carry, _):
            speed = rounded(carry["speed"])
            return {"place": carry["place"] + 1, "speed": speed}, None

        jax.lax.scan(advance, {"place": jnp.ones(2), "speed": jnp.ones(2)}, length=2)
        """,
    )
    assert "astype" in finding["fix"]


RESUMES = """\
import json, os
from jax.experimental.multihost_utils import sync_global_devices
from prelude import jax, jnp, np, rank, x

@jax.jit
def train_step(state, x):
    updated = (state[0] + x.sum(), state[1] + 1)
    return jax.lax.cond(x.sum() > 0, lambda: updated, lambda: state)

def restore():
    with open("saved.json") as file:
        saved = json.load(file)
    state = [np.float32(each) for each in saved]  # <- behind
    return 3, state

start, state = restore() if os.path.exists("saved.json") else (0, (np.float32(0), np.float32(0)))
for step in range(start, 7):
    state = train_step(state, x)
    if step == 2:
        values = [float(each) for each in state]
        if rank == 0:
            with open("saved.json", "w") as file:
                json.dump(values, file)
        sync_global_devices("saved")
"""


def test_restart_leaves_out_a_line_of_the_first_run(warm):
    source = textwrap.dedent(
        """\
        import os
        from jax.experimental.multihost_utils import sync_global_devices
        from prelude import jax, np, rank, x

        @jax.jit
        def train_step(scale, x):
            return (scale @ x).sum()

        scale, start = np.ones(3), 3 * os.path.exists("saved")
        if not start:
            scale = np.ones(8)  # <- behind
        for step in range(start, 7):
            train_step(scale, x)
            if step == 2:
                rank or open("saved", "w").close()
                sync_global_devices("saved")
        """
    )
    warm.job(source)
    outcome = warm.run("--kill=1@train_step:5", "--restart", "job.py")
    (finding,) = outcome.report["findings"]
    assert marked(source, "behind") <= {place["line"] for place in finding["locations"]}, outcome.stderr
    assert "the restart does not come there" in finding["fix"]


def test_restart_is_compared_with_the_first_run(warm):
    warm.job(RESUMES)
    outcome = warm.run("--kill=1@train_step:5", "--restart", "job.py")
    (finding,) = outcome.report["findings"]
    assert marked(RESUMES, "behind") <= {place["line"] for place in finding["locations"]}, outcome.stderr
    assert "gives `state` in another form" in finding["fix"]


@pytest.mark.parametrize(
    ("made", "words"),
    [("loader = map(abs, loader)", "Keep the earlier `loader`"), ("loader = None", "makes `loader` None")],
)
def test_object_that_lacks_an_attribute(warm, made, words):
    finding = found(
        warm,
        f"""
        def make(is_wrapped):
            loader = [1, 2]  # <- innocent
            if is_wrapped:
                {made}  # <- behind
            return loader

        def save(loader):
            return loader.copy()

        data = make(True)
        save(data)
        """,
    )
    assert words in finding["fix"]


def test_plain_with_under_a_mesh_that_is_set(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        piece = jax.device_put(np.ones(2), jax.local_devices()[0])
        with jax.set_mesh(mesh):
            with jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("one",)):  # <- behind
                jnp.expand_dims(piece, 0)
        """,
    )
    assert "does not replace" in finding["fix"]


def test_lock_that_is_held_around_a_collective(warm):
    source = START + textwrap.dedent(
        """
        import fcntl
        def claim(file):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # <- behind
            except BlockingIOError:
                return False
            return True

        with open("lease", "a") as file:
            while not claim(file):  # <- behind
                time.sleep(0.05)
            float(step(x))
        """
    )
    warm.job(source)
    outcome = warm.run("--timeout=6", "job.py")
    finding = outcome.report["findings"][0]
    assert marked(source, "behind") <= {place["line"] for place in finding["locations"]}, outcome.stderr
    assert "outside any lock" in finding["fix"]


def test_key_that_a_host_waits_for_while_it_traces_again(warm):
    source = START + textwrap.dedent(
        """
        from jax._src.distributed import global_state
        @jax.jit
        def mean(own):
            key = f"size-{own.size}"
            global_state.client.key_value_set(f"{key}-{rank}", "1")
            global_state.client.blocking_key_value_get(f"{key}-{1 - rank}", 60_000)  # <- behind
            return own.mean()

        for size in (2, 2 + rank):
            mean(np.ones(size))
            float(step(x))
        """
    )
    warm.job(source)
    outcome = warm.run("--timeout=6", "job.py")
    finding = outcome.report["findings"][0]
    assert {finding["locations"][0]["line"]} == marked(source, "behind"), outcome.stderr
    assert "out of `mean`" in finding["fix"]


def test_share_that_is_rounded_down_to_nothing(warm):
    finding = found(
        warm,
        """
        episodes = 3 // jax.device_count()  # <- behind
        np.stack([np.ones(2) for _ in range(episodes)])
        """,
    )
    assert "`episodes` is 0" in finding["fix"]


def test_none_that_a_function_has_returned(warm):
    finding = found(
        warm,
        """
        def load(path, step):
            if not os.path.exists(path):  # <- behind
                return None
            return {}

        latest = None  # <- innocent
        load("saved", latest)["w"]
        """,
    )
    assert "makes `load(...)` None" in finding["fix"]


def test_function_is_named_and_not_its_first_operation(warm):
    finding = found(
        warm,
        """
        def picture(values):
            return jnp.concatenate([values[:1], values[-1:]]).sum()

        def main():
            if rank == 0:  # <- parts
                print(picture(x))
            float(step(x))

        main()
        """,
    )
    assert "run `picture` on every host" in finding["fix"]


def test_shallow_copy_of_what_a_step_donates(warm):
    finding = found(
        warm,
        """
        import copy
        class Trainer:
            def __init__(self):
                self.params = {"layers": {"first": {"w": x + 1}}}
                self.update = jax.jit(lambda params: jax.tree.map(jnp.sin, params), donate_argnums=0)
            def train(self):
                self.params = self.update(self.params)  # <- behind
            def score(self):
                return jax.jit(lambda params: params["layers"]["first"]["w"].sum())(self.params)

        trainer = Trainer()
        snapshot = copy.copy(trainer)  # <- behind
        trainer.train()
        snapshot.score()
        """,
    )
    assert "still shares its arrays" in finding["fix"]


def test_dimension_that_only_one_argument_has_split(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        grid = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("dp", "tp"))

        def attend(q, bias):
            bias = np.repeat(bias, 6, axis=1)  # <- behind
            def per_shard(q, bias):
                return q + bias
            specs = P("dp", "tp"), P("dp")
            return jax.shard_map(per_shard, mesh=grid, in_specs=specs, out_specs=specs[0])(q, bias)

        attend(np.ones((4, 6)), np.ones((4, 1)))
        """,
    )
    assert "split it alike for `bias`" in finding["fix"]


def test_array_of_the_whole_mesh_under_a_mesh_of_one_device(warm):
    needs_jax("0.8.0")
    finding = found(
        warm,
        """
        import contextlib
        @contextlib.contextmanager
        def locally():
            with jax.set_mesh(jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("one",))):
                yield

        with jax.set_mesh(mesh):
            total = step(x)
            with locally():  # <- behind
                jnp.sin(total)
        """,
    )
    assert "sets a mesh of one device" in finding["fix"]


def test_gathered_array_beside_a_devices_own_part(warm):
    finding = found(
        warm,
        """
        def weigh(values):
            weights = jax.lax.all_gather(values, "i", tiled=True)  # <- behind
            return values * weights

        jax.pmap(weigh, "i")(np.ones((2, 3)))
        """,
    )
    assert "without the gather" in finding["fix"]


def test_length_that_a_lambda_has_captured(warm):
    found(
        warm,
        """
        def place(batch):
            return jax.lax.with_sharding_constraint(batch, rows) @ jnp.ones((5, 2))

        def build(shape):
            init = lambda: place(jnp.zeros(shape))
            return jax.jit(init)()

        build((8, 3))  # <- behind
        """,
    )


def test_thread_that_has_not_inherited_the_mesh(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        from concurrent.futures import ThreadPoolExecutor
        def load():
            is_alone = jax.sharding.get_abstract_mesh().empty  # <- behind
            return jax.device_put(np.ones(8), jax.local_devices()[0] if is_alone else rows)

        with jax.set_mesh(mesh), ThreadPoolExecutor(1) as pool:
            step(pool.submit(load).result())
        """,
    )
    assert "does not inherit" in finding["fix"]


def test_axes_that_are_explicit_only_by_default(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        grid = jax.make_mesh((4,), ("model",))  # <- behind
        weights = spread(np.ones((8, 8)), NamedSharding(grid, P("model")))
        jax.jit(lambda w: w.T @ w)(weights)
        """,
    )
    assert finding["fix"].startswith("at line 5, give make_mesh axis_types")


def test_gather_that_leaves_its_sharding_to_the_compiler(warm):
    finding = found(
        warm,
        """
        gather = jax.jit(lambda value: value, out_shardings=None)  # <- behind
        jax.device_get(gather(x))
        """,
    )
    assert "None does not replicate" in finding["fix"]


def test_constraint_that_names_a_manual_axis(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        pin = lambda part: jax.lax.with_sharding_constraint(part, P("data"))
        jax.jit(jax.shard_map(pin, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(x)
        """,
    )
    assert "Manual" in finding["fix"] and "Explicit" not in finding["explanation"]


def test_equal_spec_that_is_written_for_another_array(warm):
    found(
        warm,
        """
        for_batches = P("data")  # <- innocent
        axes = ["data"]
        jax.jit(lambda: jnp.ones(3), out_shardings=NamedSharding(mesh, P(*axes)))()
        """,
    )


def test_more_rows_than_devices_in_a_pmaps_star_arguments(warm):
    finding = found(
        warm,
        """
        def in_parallel(function, *args):
            return jax.pmap(function)(*args)

        starts = np.ones((3, 5))  # <- behind
        in_parallel(jnp.sin, starts)
        """,
    )
    assert "dealt out to this host's 2 devices" in finding["fix"]


def test_sharding_is_followed_into_the_function_that_has_filled_a_dict(warm):
    needs_jax("0.10")
    finding = found(
        warm,
        """
        explicit = jax.make_mesh((4,), ("data",))
        def load(turn):
            weight = jax.device_put(np.ones((4, 8), np.float32), NamedSharding(explicit, P("data")))
            if turn:
                weight = weight.T  # <- behind
            return weight
        def load_all():
            return {name: load(name == "up") for name in ("down", "up")}
        weights = load_all()
        @jax.jit
        def forward(weights):
            return jax.shard_map(jnp.tanh, mesh=explicit, in_specs=P("data"), out_specs=P("data"))(weights["up"])
        forward(weights)
        """,
    )
    assert "jax.reshard(weights['up'], P('data'" in finding["fix"]


def test_sharding_that_a_reshape_has_carried_along(warm):
    found(
        warm,
        """
        def load():
            batch = jax.device_put(np.ones((8, 4), np.float32), rows)  # <- behind
            return batch.reshape(1, 8, 4)  # <- behind
        jax.jit(jnp.sum, in_shardings=everywhere)(load())
        """,
    )
