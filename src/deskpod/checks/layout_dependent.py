"""`layout-dependent`: a `shard_map` or a `pmap` gives another result on one device, from the same inputs."""

import re

from deskpod.analysis import Check, Finding, Kind, causes, places, shard_maps
from deskpod.analysis.numbers import NumbersCheck
from deskpod.findings import MOST_LOCATIONS, Location
from deskpod.record.events import NumbersFound

KIND = Kind("layout-dependent", "warning", "The job then trains another model on each size of pod. That may be meant.")

_SUMMED_BEFORE_THE_MEAN = (
    "what this pmean gets has been summed over the shards already, so it changes nothing. JAX does that to the "
    "gradient of a replicated value: move the pmean onto the loss, inside the function that is differentiated"
)
_FIXES = {
    "too large": "sum over the shards only once. The gradient of a replicated value is summed already, so take pmean "
    "of the loss and not of the gradient; and use pmean, not psum, for a mean",
    "too small": "divide by the number of shards only once: a sum over the batch needs psum, and not pmean",
    "is added": "add it after the psum",
    "the rest agree": "see what the shards exchange: send the real edge cells, before any padding, each to the "
    "neighbour on its own side, and make the halo as wide as the farthest read",
    "indices into them": "in in_specs, split the rows along the same axes as their indices. Or subtract each shard's "
    "first row, from jax.lax.axis_index, mask what is not its own, and psum",
    "": "reduce over all shards before you divide, normalise, clip or take a maximum",
}
_FIXES_AT_THE_FIRST_DIFFERENCE = {
    "added": "each shard along {split} adds this to its partial sum, so the psum counts it once for each. Add it after "
    "the psum",
    "split-twice": "{split} splits both the dimension that is summed here and one that stays, so the psum adds up the "
    "results of different rows. Take {split} out of the spec of those rows, in in_specs and out_specs",
    "partial": "what this gets is only a shard's partial sum. Take psum or pmean along {split} before it. A "
    "library's layer, such as BatchNorm, does that if it is given axis_name",
    "averaged": "each shard along {split} has a partial sum here, so their mean is too small: take psum, not pmean",
    "summed": "each shard along {split} has a mean here, or a mean's gradient, so their sum is too large: take pmean, "
    "not psum",
    "counted": "each shard counts from 0 here. Add jax.lax.axis_index of the axis that splits this dimension, times a "
    "shard's length; or make the numbers outside, and pass them in split",
    "whole-length": "this pads a shard's part along {split} to the length of the whole array. Work the padding out "
    "from the shapes inside the shard_map, and not from those outside it",
}


class LayoutCheck(NumbersCheck, Check):
    kind = KIND

    def explain(self, event: NumbersFound) -> Finding:
        pattern = event.facts.get("pattern", "")
        summary = f"{self.name(event)} gives another `{event.leaf}` {_alone(event)}"
        if pattern:
            summary += f": {pattern}"
        fix = next(fix for words, fix in _FIXES.items() if words in pattern)
        if "operation" in event.facts:
            return self._explain_partial_result(event, summary)
        if "split" in event.facts:
            fix = (
                f"the mapped function gives each shard's result from that shard's part alone. What needs more than "
                f"that along {event.facts['split']}, such as attention, routing to experts, a mean or a shift, must "
                "get it inside, with all_gather, all_to_all, psum or ppermute. See that no branch skips that "
                "for this mesh"
            )
        if words := _FIXES_AT_THE_FIRST_DIFFERENCE.get(event.facts.get("how", "")):
            fix = words.format(split=event.facts["split"])
        stacks = [self.run.hosts[0].stack(stack) for stack, _ in event.places[:2]]
        is_of_a_factor = bool(pattern) and "indices" not in pattern
        specs = [] if is_of_a_factor else shard_maps.specs_around(self.run, stacks, self.run.hosts)
        finding = self.finding(event, summary, self.compared(event, "sharded", _alone(event)), specs, fix=fix)
        if "forward" in event.facts and any(places.calls_to(self.run, "defvjp")):
            self._blame_the_gradient(finding)
        elif "how" in event.facts:  # the line may be a helper's, which serves the whole model
            caller = places.callers(self.run, stacks[0], self.run.hosts, most=1)
            finding.locations = places.distinct([*finding.locations[:1], *caller, *finding.locations[1:]])
        means = [place for place in finding.locations if place.note == "`psum`" and _is_pmean(place)]
        for place in means:
            place.note = "`pmean`"  # which JAX traces as a psum and a division
        if means and "too large" in pattern:
            finding.fix = _SUMMED_BEFORE_THE_MEAN
        if "too small" in pattern and {note for _, note in event.places} == {"`all_gather`"}:
            finding.fix = "only one shard's part of what is gathered comes through: sum over the gathered axis"
        return finding

    def _blame_the_gradient(self, finding: Finding) -> None:
        note = "the job has a gradient of its own here"
        rules = [
            places.line_of(self.run, file, call.lineno, self.run.hosts, note)
            for file, call in places.calls_to(self.run, "defvjp")
        ]
        locations = [*finding.locations[:2], *rules[:2], *finding.locations[2:]]
        finding.locations = places.distinct(locations)[:MOST_LOCATIONS]
        finding.explanation = "The forward pass is the same on one device, so this gradient is not that of the loss."
        finding.fix = (
            "the backward pass must undo each exchange between the shards, in reverse order, and use the values from "
            "the same side of it as the forward pass did: see what a custom_vjp keeps for it. Compare with JAX's own "
            "gradient, without the custom_vjp and with check_vma on"
        )

    def _explain_partial_result(self, event: NumbersFound, summary: str) -> Finding:
        run, facts = self.run, event.facts
        stacks = [run.hosts[0].stack(stack) for stack, _ in event.places]
        launched = causes.Moment(0, run.hosts[0].stack(event.stack), event.time)
        axes = re.findall(r"`([^`]+)`", facts["split"])
        name = facts["input"]
        written = causes.of_input_sharding(run, launched, name, axes, list(run.hosts)) if name else None
        specs = [*shard_maps.specs_around(run, stacks, run.hosts)[:2], *causes.locations(run, written, most=1)]
        array = f"`{name}`" if name else "an array"
        explanation = (
            f"This `{facts['operation']}` runs along a dimension of {array}, of length {facts['length']}, that is "
            f"split along {facts['split']}. No collective puts the shards' results together. {KIND.explanation}"
        )
        fix = (
            f"leave that dimension whole: take {facts['split']} out of its place in the array's spec. Or all_gather "
            "the array along it inside the shard_map first, and keep this shard's rows of the result; for a plain sum, "
            "a psum afterwards does"
        )
        evidence = self.compared(event, "sharded", "on one device")
        return self.finding(event, summary, evidence, specs, explanation=explanation, fix=fix)


def _alone(event: NumbersFound) -> str:
    return f"with one device along `{event.facts['along']}`" if "along" in event.facts else "on one device"


def _is_pmean(place: Location) -> bool:
    start, _ = place.columns or (0, 0)
    first = re.search(r"\bp(?:mean|sum)\(", place.source[start:])
    return first is not None and first[0] == "pmean("
