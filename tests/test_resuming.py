"""`resume-differs`, on the checksums of simulated jobs. `gallery/numbers/` has real ones."""

import zlib
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deskpod.checks.resume_differs import compare
from deskpod.findings import Progress, States

pytestmark = pytest.mark.quick


def mix(*values):
    return zlib.crc32(repr(values).encode())


@dataclass
class Job:
    accumulates: bool = False
    has_average: bool = False
    evaluates: bool = False
    has_histogram: bool = False
    warms_up: str = ""
    updates_outside_jit: bool = False

    def run(self, start, end, restored):
        """It gives the run's progress, and the state after each step."""
        progress, saves = Progress(0, states={}), {}

        def launch(function, results, **inputs):
            states = progress.states.setdefault(function, States(list(inputs), [], 1, []))
            states.totals = [n for n, name in enumerate(inputs) if name == "histogram"]
            outputs = [mix(function, name, *(inputs[each] for each in uses.split())) for name, uses in results.items()]
            states.inputs.append({0: list(inputs.values())})
            states.outputs.append({0: outputs})
            return outputs

        def step(w, speed, histogram, x):
            if self.updates_outside_jit:
                (gradient,) = launch("step", {"gradient": "w x"}, w=w, x=x)
                return mix(w, speed, gradient), mix(speed, gradient), histogram
            if self.accumulates:
                total = 0
                for part in range(2):
                    (total,) = launch("step", {"total": "w total x"}, w=w, total=total, x=mix(x, part))
                results = {"w": "w speed total", "speed": "speed total"}
                return *launch("apply", results, w=w, speed=speed, total=total), histogram
            results = {"w": "w speed x", "speed": "speed w x"}
            if self.has_histogram:
                return launch(
                    "step", results | {"histogram": "histogram x"}, w=w, speed=speed, histogram=histogram, x=x
                )
            return *launch("step", results, w=w, speed=speed, x=x), histogram

        state = {"w": 1, "speed": 2, "average": 3, "position": 0}
        if self.warms_up == "before":
            step(state["w"], state["speed"], 0, mix("dummy"))
        state |= restored
        if self.warms_up == "after":
            step(state["w"], state["speed"], 0, mix("dummy"))
        histogram, prompts = 0, iter(range(1000))
        for number in range(start, end):
            state["w"], state["speed"], histogram = step(state["w"], state["speed"], histogram, mix(state["position"]))
            state["position"] += 1
            if self.has_average:
                (state["average"],) = launch("blend", {"average": "average w"}, average=state["average"], w=state["w"])
            text = 0
            for _ in range(3 * (self.evaluates and number % 2)):
                (text,) = launch("sample", {"text": "w text x"}, w=state["w"], text=text, x=mix("x", next(prompts)))
            saves[number + 1] = dict(state)
        return progress, saves

    def drill(self, saved, more, without=()):
        before, saves = self.run(0, saved + more, {})
        restored = {name: value for name, value in saves[saved].items() if name not in without}
        return compare(before, self.run(saved, saved + 6, restored)[0], "step")


jobs = st.builds(
    Job, st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["", "before", "after"])
)
saved_steps = st.integers(3, 9)


@given(jobs, saved_steps, st.integers(0, 4))
def test_job_that_restores_everything_is_not_blamed(job, saved, more):
    outcome = job.drill(saved, more)
    assert (outcome.findings, outcome.unmet) == ([], [])
    assert job.accumulates or outcome.steps["step"] == saved + bool(job.warms_up)


@given(jobs, saved_steps, st.integers(2, 4), st.sampled_from(["speed", "average", "position"]))
def test_what_is_left_out_is_named(job, saved, more, lost):
    job.has_average |= lost == "average"
    (finding,) = job.drill(saved, more, [lost]).findings
    assert ("`x` of launch" if lost == "position" else f"with another `{lost}`") in finding.summary


def test_restart_that_keeps_only_its_count_blames_the_weights():
    (finding,) = Job().drill(4, 2, ["w", "speed"]).findings
    assert finding.summary == "the restart resumes `step` after its launch 4, but with another `w`, `speed`"


def test_total_that_starts_anew_is_said():
    assert "`histogram` of `step` may start anew" in Job(has_histogram=True).drill(4, 2).unchecked[0]


@pytest.mark.parametrize(("without", "severities"), [([], []), (["speed"], ["warning"])])
def test_state_that_is_updated_outside_jit(without, severities):
    outcome = Job(updates_outside_jit=True).drill(4, 3, without)
    assert ([each.severity for each in outcome.findings], outcome.steps) == (severities, {"step": 4})


@pytest.mark.parametrize(("path", "passes"), [("run/4.npz", False), ("run/4.orbax-checkpoint-tmp/state", True)])
def test_restart_that_passes_over_a_save_has_no_verdict(path, passes):
    before, after = Job().run(0, 6, {})[0], Job().run(0, 6, {})[0]
    before.saved = {"log.txt": {}, path: {"step": 4}}
    outcome = compare(before, after, "step")
    assert (outcome.findings, not outcome.unmet) == ([], passes)
    assert "began from the first step" in outcome.unchecked[0]


@given(st.integers(1, 12), st.booleans())
def test_kill_before_the_first_save_passes(launches, warms_up):
    job = Job(warms_up="before" * warms_up)
    outcome = compare(job.run(0, launches + 1, {})[0], job.run(0, 20, {})[0], "step")
    assert (outcome.findings, outcome.unmet, outcome.steps) == ([], [], {"step": 0})


def test_sampler_that_ran_once_is_not_taken_for_training():
    assert Job(evaluates=True).drill(3, 0).findings == []


def test_step_with_an_unknown_state_has_no_verdict_though_another_function_resumes():
    before, after = Job().run(0, 6, {})[0], Job().run(4, 8, {"w": 7, "speed": 8, "position": 4})[0]
    for run, keys in ((before, range(100, 106)), (after, range(104, 108))):
        run.states["next_key"] = States(["key"], [], 1, [], inputs=[{0: [key]} for key in keys])
        run.states["next_key"].outputs = [{0: [key + 1]} for key in keys]
    assert "`step`" in compare(before, after, "step").unmet[0]


def test_rate_that_dropped_at_the_last_launch_may_stay():
    def run(steps):
        states = States(["w", "rate"], [], 1, [], inputs=[{0: [100 + n, n >= 4]} for n in steps])
        states.outputs = [{0: [101 + n]} for n in steps]
        return Progress(0, states={"step": states})

    outcome = compare(run(range(5)), run(range(5, 9)), "step")
    assert (outcome.findings, outcome.unmet, outcome.steps) == ([], [], {"step": 5})
