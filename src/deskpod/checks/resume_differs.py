"""`resume-differs`: after `--restart`, the job does not go on from a state and a batch that it had before.

The run before the drill, with its overtime, stands for an unbroken one. `reporting.drill_log` calls this with both
runs' checksums.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deskpod.analysis import Finding, Kind, checkpoint_choice, places, resumption
from deskpod.analysis.resumed_state import parameter_of
from deskpod.analysis.resumption import Launches
from deskpod.findings import MOST_LOCATIONS, Location, Progress, States

KIND = Kind("resume-differs", "error", "Every restart then trains another model than an unbroken run would.")

_NOTHING_COMPARED = "whether the job resumed with the right values: no function's state is one that the first run had"

_NAMED = 3
_OF_A_START = 3  # launches
_IS_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp|te?mp[^/]*$")
_IS_A_KEY = re.compile(r"(?i)(key|rng)s?\W*$")
_PREFETCHED = ". A loader that reads ahead must save the position of the last batch that was used, and not its own"


class Outcome(NamedTuple):
    findings: list[Finding]
    unchecked: list[str]
    unmet: list[str]
    """Those of the unchecked without which the run cannot pass."""

    steps: dict[str, int]
    """For each function that could be compared, the launch after which the restart went on."""


def _finding(after: States, summary: str, evidence: str, fix: str, behind: Sequence[Location] = ()) -> Finding:
    locations = places.distinct([*after.locations, *behind])[:MOST_LOCATIONS]
    return Finding(KIND.name, "error", list(range(after.hosts)), summary, locations, evidence, KIND.explanation, fix)


def _behind(run: Progress, after: States, position: int) -> list[Location]:
    """The lines at which an input's state may have been lost."""
    parameter = parameter_of(after.names[position]) if position < len(after.names) else ""
    seen = after.afresh.get(parameter, [])
    return [*run.unrestored[:2], *seen] or after.starts.get(parameter, [])[:2]


def _where_lost(
    run: Progress, leaf: str, is_garbled: bool, remaker: tuple[str, Location] | None
) -> tuple[list[Location], str]:
    """The lines that should have brought a leaf back, and the fix. A garbled one is neither as saved nor as new."""
    parameter, *fields = re.findall(r"[A-Za-z_]\w*", leaf) or [leaf]
    for word in (*reversed(fields), parameter):
        mentions = [each for each in run.restoring if word in each.words]
        if dropped := [each for each in mentions if not each.is_kept]:
            place = dataclasses.replace(dropped[0].location, note=f"what this gives for `{word}` is not kept")
            fix = f"assign the result of line {place.line} to the state that the job goes on with"
            return [place], f"{fix}: JAX's state is not changed in place"
        if mentions and (word != parameter or not fields):
            place = dataclasses.replace(mentions[-1].location, note=f"`{word}` is restored here")
            fix = f"see that line {place.line} gets what was saved, at the same step and in its own dtype, and that "
            return [place, *run.saving[:1]], f"{fix}nothing makes `{word}` anew after it"
    word = fields[-1] if fields else parameter
    if remaker:
        name, call = remaker
        place = dataclasses.replace(call, note=f"after the restore, `{name}` makes `{word}` anew here")
        return [
            place,
            *run.saving[:1],
        ], f"call `{name}` only where nothing was restored, and see that `{word}` is saved"
    if is_garbled:
        lines = [dataclasses.replace(each.location, note="the job restores here") for each in run.restoring[:2]]
        return [*run.saving[:1], *lines], (
            f"`{word}` is neither as it was nor as it began. See that it is saved, that all hosts agree on which "
            "part lies where in the checkpoint, that it keeps its dtype, and that nothing changes it after the restore"
        )
    lines = [
        dataclasses.replace(each.location, note=f"the job restores here, with no mention of `{word}`")
        for each in run.restoring[:2]
    ]
    return [*run.saving[:1], *lines], f"save and restore `{word}` with the rest of the state, in its own dtype"


def _names(after: States, positions: list[int]) -> str:
    names = [f"`{after.names[n]}`" if n < len(after.names) else f"input {n}" for n in positions[:_NAMED]]
    more = f" and {len(positions) - _NAMED} more" if len(positions) > _NAMED else ""
    return ", ".join(names) + more


def _lost_part(after: States, lost: list[int], state: list[int]) -> str:
    """The largest part of an argument that is lost as a whole, such as `state['momentum']`."""
    if lost[0] >= len(after.names):
        return _names(after, lost[:1])
    leaf, kept = after.names[lost[0]], [after.names[n] for n in state if n not in lost]
    parts = (leaf[: edge.start()] for edge in re.finditer(r"[.\[]", leaf))
    return next((part for part in parts if not any(name.startswith((f"{part}.", f"{part}[")) for name in kept)), leaf)


def _exchanged(before: Progress, after: Progress) -> list[str]:
    """Where each host has saved a file of its own, those that have read another's."""
    writers = {path: place.hosts[0] for path, place in before.written.items() if len(place.hosts) == 1}
    readers = {path: hosts[0] for path, hosts in after.readers.items() if len(hosts) == 1 and path in writers}
    if len({writers[path] for path in readers}) < 2:
        return []
    return [
        f"host {reader} reads {path}, which host {writers[path]} wrote"
        for path, reader in sorted(readers.items())
        if reader != writers[path]
    ]


class _Comparison:
    """Of one function's launches in the two runs."""

    def __init__(
        self, function: str, first: Launches, others: list[Launches], earlier: Progress, run: Progress
    ) -> None:
        """`others` are the other functions that train, unless this one is the step."""
        assert earlier.states and run.states
        self._others = others
        self._function, self._first, self._earlier, self._run = function, first, earlier, run
        self._before, self._after = earlier.states[function], run.states[function]
        self.step: int | None = None
        """None if the restart's state is none that the first run had."""

        self.has_lost_state = False
        self.unchecked: list[str] = []
        self._again = Launches.of(self._after)
        self._resumed, self._warm_ups = self._again.inputs, 0

    def difference(self) -> Finding | None:
        first = self._first
        if not (first.inputs and self._resumed) or len({len(each) for each in (*first.inputs, *self._resumed)}) != 1:
            return None
        self._warm_ups, step, restored = resumption.place(first, self._again)
        self._resumed = self._resumed[self._warm_ups :]
        given, states = self._resumed[0], first.states()
        if not first.state and not all(given[n] in first.column(n) for n in first.positions):
            return None
        start = min(self._warm_ups, len(first.inputs) - 1)
        lost = [n for n, value in states[step or start].items() if given[n] != value]
        if lost and not step:
            return self._unknown_state(start)
        lost = [n for n in lost if n in first.carried]  # the function that owns the rest is compared too
        if not step and (batch := self._place_of_batch(start)) > start:
            lost = [n for n, value in states[batch].items() if given[n] != value and n in first.carried]
            step = batch if lost or self._is_a_new_trial(batch) else 0
        self.step = restored or step
        fresh = [n for n in lost if given[n] == states[start][n]]
        totals = [n for n in fresh if n in self._after.totals]
        if lost and (self._is_aside(lost) or (totals == lost and len(lost) < len(first.state))):
            self.unchecked.append(
                f"whether {_names(self._after, lost)} of `{self._function}` may start anew: no weight comes of it, "
                "so it is taken for a figure in a log"
            )
        elif lost:
            self.has_lost_state = True
            return self._lost_state([n for n in lost if n not in totals] or lost, step, is_fresh=fresh == lost)
        return self._other_input(step or start, has_resumed=bool(step))

    def _is_aside(self, lost: list[int]) -> bool:
        """Whether this state neither goes into training nor keeps something of the weights, as their average does."""
        if not self._others or self._after.has_gradient or any(map(self._first.feeds, self._others)):
            return False
        return not self._first.borrowed or all(_IS_A_KEY.search(_names(self._after, [n])) for n in lost)

    def _place_of_batch(self, start: int) -> int:
        """For a restart with its very first state, the launch after which its batches or keys go on."""
        fed = (n for n in self._first.positions if n not in self._first.state)
        return next((other - 1 for n in fed if (other := self._launch_that_had(n, start, start))), 0)

    def _is_a_new_trial(self, number: int) -> bool:
        """A sweep begins each of its trials from the same state, and a restart skips those that are done."""
        first = self._first
        return number < len(first.inputs) and all(
            first.inputs[number][n] == self._resumed[0][n] for n in first.positions
        )

    def _unknown_state(self, start: int) -> Finding | None:
        """The restart has read what the first run saved, and goes on with its batches, but with none of its state."""
        first, after, run = self._first, self._after, self._run
        function, states = self._function, first.states()
        saved = max((self._earlier.saved.get(path, {}).get(function, 0) for path in run.read), default=0)
        step = self._place_of_batch(start)
        if run.is_unseeded or self._before.hosts != after.hosts or not 0 < step <= saved < len(states):
            return None
        if not first.carried or any(given[n] == value for given in self._resumed for n, value in states[step].items()):
            return None
        self.step, self.has_lost_state = step, True
        lost = list(first.carried)
        finding = self._lost_state(lost, step, is_fresh=False)
        finding.evidence = "its batches go on from there, but no part of its state is one that the first run had"
        if exchanged := _exchanged(self._earlier, run):
            finding.evidence += "".join(f"\n{line}" for line in exchanged[:_NAMED])
            finding.fix = (
                "name each host's file by the same number when it is saved and when it is read: jax.process_index() "
                "need not be the launcher's rank"
            )
        return finding

    def _lost_state(self, lost: list[int], step: int, is_fresh: bool) -> Finding:
        after, run = self._after, self._run
        part = _lost_part(after, lost, self._first.state)
        parameter = parameter_of(part)
        leaf = after.variables.get(parameter, parameter) + part.removeprefix(parameter)
        given = self._resumed[0]
        is_a_copy = given.count(given[lost[0]]) > 1  # as an average that starts from the restored weights
        is_garbled = not (is_fresh or is_a_copy or run.is_unseeded)
        lines, fix = _where_lost(run, leaf, is_garbled, self._remaker(lost[0], step))
        return _finding(
            after,
            f"the restart resumes `{self._function}` after its launch {step}, but with another {_names(after, lost)}",
            "that state is as it was at the very start" if is_fresh else "the rest of the state is as it was",
            fix,
            [*lines, *(run.unrestored[:2] if lines else _behind(run, after, lost[0]))],
        )

    def _remaker(self, position: int, step: int) -> tuple[str, Location] | None:
        """The function that is given some of the restored state, and makes this part of it anew."""
        states, wrong = self._first.states(), self._resumed[0][position]
        restored = set(states[step].values()) - {None, *states[0].values()}
        for name, seen in (self._run.states or {}).items():
            other = Launches.of(seen)
            if name == self._function or not (len(other.inputs) == len(other.outputs) == 1 and seen.locations):
                continue
            if restored & set(other.inputs[0]) and wrong in set(other.outputs[0]) - set(other.inputs[0]):
                return name, seen.locations[0]
        return None

    def _other_input(self, step: int, has_resumed: bool) -> Finding | None:
        """The first batch or key that is not the unbroken run's."""
        first, drawn_anew = self._first, list[int]()
        may_be_random = self._run.is_unseeded or not has_resumed or self._before.hosts != self._after.hosts
        for number, given in enumerate(self._resumed[: len(first.inputs) + 1 - step], step):
            if number < len(first.inputs) and any(given[n] != first.inputs[number][n] for n in first.borrowed):
                break
            for position in (n for n in first.positions if n not in first.state and n not in drawn_anew):
                if other := self._launch_that_had(position, number, step):
                    return self._with_skipping(self._moved(position, number, other, step), number, step)
                if number >= len(first.inputs) or first.inputs[number][position] == given[position]:
                    continue
                if number > step or not may_be_random:
                    return self._with_skipping(self._another(position, number, step), number, step)
                drawn_anew.append(position)  # nothing shows that two unbroken runs would agree
        if has_resumed and step >= len(first.inputs):
            return self._started_over(step)
        if drawn_anew and has_resumed:
            names = _names(self._after, drawn_anew)
            self.unchecked.append(
                f"{names} of `{self._function}` after the restart: it differs, and may in any two runs"
            )
        return None

    def _started_over(self, step: int) -> Finding | None:
        """The first run has ended at its checkpoint, as after a notice. So only a return to its start can show."""
        first = self._first
        for position in (n for n in first.positions if n not in first.state):
            earlier, now = first.column(position), [each[position] for each in self._resumed[:_OF_A_START]]
            if len(set(earlier)) == len(earlier) >= _OF_A_START and now == earlier[:_OF_A_START]:
                finding = self._moved(position, step, 1, step)
                finding.severity = "warning"
                finding.explanation += " That is no fault if an epoch has just ended, and all have one order."
                return finding
        self.unchecked.append(
            f"the batches and keys of `{self._function}` after the restart: the first run never came that far"
        )
        return None

    def _with_skipping(self, finding: Finding, number: int, step: int) -> Finding:
        """A job that skips its data, and whose very first batch is another, has most likely skipped wrongly."""
        if (skipping := self._run.skipping) and number == step:
            finding.locations = places.distinct([*finding.locations[:1], *skipping, *finding.locations[1:]])
            del finding.locations[MOST_LOCATIONS:]
            finding.fix = (
                f"let line {skipping[0].line} skip as many items as the first {step} launches of `{self._function}` "
                "have taken. If it does, start the data from the same seed and in the same order as the first run"
            )
        return finding

    def _launch_that_had(self, position: int, number: int, step: int) -> int | None:
        """The other launch, counted from 1, whose batch or key the restart gives to this one."""
        before, after = self._before, self._after
        earlier, now = self._first.column(position), self._resumed[number - step][position]
        if now not in earlier or len(set(earlier)) == 1:
            return None
        following = [each[position] for each in self._resumed[number - step + 1 :][:1]]
        if self._run.is_unseeded and following != earlier[earlier.index(now) + 1 :][:1]:  # it was drawn by chance
            return None
        if number < len(earlier):
            return None if earlier[number] == now else earlier.index(now) + 1
        # The first run has not come this far, but the stopped host may have. Otherwise an epoch may have begun.
        shares = before.inputs[number] if number < len(before.inputs) and before.hosts == after.hosts else {}
        own = after.inputs[self._warm_ups + number - step]
        differs = any(sums[position] != own[host][position] for host, sums in shares.items())
        always_changes = all(first != second for first, second in itertools.pairwise(earlier))
        is_repeated = always_changes and earlier[-1] == now and earlier.count(now) == 1
        return earlier.index(now) + 1 if differs or is_repeated else None

    def _lines_behind(self, position: int) -> list[Location]:
        restored = [dataclasses.replace(each.location, note="the job restores here") for each in self._run.restoring]
        return [*_behind(self._run, self._after, position), *restored[:1]]

    def _stale_items(self, position: int, step: int) -> int:
        """How many of the first run's first items a restart gives, before it goes on from where it should."""
        earlier, now = self._first.column(position), [each[position] for each in self._resumed]
        count = next((n for n, pair in enumerate(zip(earlier, now, strict=False)) if pair[0] != pair[1]), 0)
        return count if count < step and now[count] in earlier[step:] else 0

    def _moved(self, position: int, number: int, other: int, step: int) -> Finding:
        after, name, behind = self._after, _names(self._after, [position]), self._lines_behind(position)
        summary = f"the restart gives launch {number + 1} of `{self._function}` the {name} of launch {other}"
        if other == 1 and (stale := self._stale_items(position, step)):
            fix = (
                f"the position is restored, but the loader still holds {stale} from before that, as after a peek or "
                "a prefetch. Drop what it holds where its state is set, or restore before anything is read"
            )
            return _finding(after, summary, "", fix, [*behind, *after.loop])
        prefetched = _PREFETCHED if other > number + 1 else ""
        if other != 1 and abs(other - number - 1) == 1:
            fix = f"the saved count is off by one: save how many steps are done, and go on with the next{prefetched}"
            return _finding(after, summary, "", fix, [*after.loop, *self._run.saving[-1:], *behind])
        fix = (
            f"save the position of what gives {name} and restore it, or skip the {step} that were used; or compute it "
            f"from the seed and the step alone{prefetched}"
        )
        return _finding(after, summary, "", fix, [*behind, *after.loop])

    def _another(self, position: int, number: int, step: int) -> Finding:
        name = _names(self._after, [position])
        finding = _finding(
            self._after,
            f"the restart gives launch {number + 1} of `{self._function}` another {name} than the unbroken run",
            f"it resumed after launch {step}" + (f", and agrees up to launch {number}" if number > step else ""),
            f"save and restore all that decides {name}, or compute it from the seed and the step alone",
            self._lines_behind(position),
        )
        if not self._first.state:
            finding.severity = "warning"
            finding.fix = f"save and restore all that decides {name} outside jit, such as the optimiser's state"
            finding.explanation += " Only checksums are compared, so a change in rounding would look the same."
        elif number == step:
            finding.severity = "warning"
            finding.explanation += " That is no fault if the job means to draw anew at each start."
        return finding


def _passed_over(before: Progress, function: str) -> str:
    """The latest file that the first run had finished once it was training."""
    saved = {path: counts.get(function, 0) for path, counts in before.saved.items()}
    finished = [path for path in saved if saved[path] and not _IS_TEMPORARY.search(path)]
    if not finished:
        return ""
    latest = max(finished, key=lambda path: (saved[path], -len(path)))
    return f"{Path(latest).name} after launch {saved[latest]}"


def _swallowed(after: Progress, written: str) -> list[Finding]:
    if not after.swallowed:
        return []
    raising = after.swallowed[0]
    return [
        Finding(
            KIND.name,
            "warning",
            raising.hosts,
            "the restart catches an error, and begins from the first step",
            [*after.swallowed, *after.saving[-1:]],
            f"the first run had written {written}",
            "If that is a checkpoint, each restart throws all training away in silence.",
            f"make line {raising.line} ask for just what is saved: the same path, keys and types. Start afresh only "
            "where there is no checkpoint, and let any other error end the job",
        )
    ]


def older_checkpoint(before: Progress, after: Progress, function: str) -> list[Finding]:
    """This needs no checksums."""
    if not (choice := checkpoint_choice.passed_over(before, after, function)):
        return []
    why, fix = "That is no fault if it means to go back to its best.", "take the one with the greatest step"
    if choice.is_by_text:
        why = "As text, the older name sorts last."
        fix = "order the checkpoints by their step as a number, both to resume and to remove old ones"
    return [
        Finding(
            KIND.name,
            "warning",
            choice.listing.hosts,
            f"the restart resumes from {choice.taken}, though the first run had saved {choice.later}",
            [dataclasses.replace(choice.listing, note="the checkpoints are listed here")],
            f"that is {choice.lost_launches} launches of `{function}` later",
            f"Each restart does saved work again. {why}",
            fix,
        )
    ]


def counted_anew(before: Progress, after: Progress, function: str, resumed_after: int) -> list[Finding]:
    if not (again := checkpoint_choice.saved_again(before, after, function, resumed_after)) or not after.states:
        return []
    states, name = after.states[function], Path(again[0]).name
    saves = [line for path, line in after.written.items() if line.file and again[0].endswith(path)]
    finding = _finding(
        states,
        f"the restart resumes after launch {resumed_after} of `{function}`, but counts its steps from the first",
        f"both runs saved {name} after their own launch {again[1]}",
        "begin the loop at the restored step",
        [*states.loop, *(dataclasses.replace(line, note=f"this replaces {name}") for line in saves[:1])],
    )
    finding.severity = "warning"
    finding.explanation = "The job then runs for too long, and replaces old checkpoints with later state."
    return [finding]


def compare(before: Progress, after: Progress, step_function: str) -> Outcome:
    """The first difference, and what could not be compared."""
    earlier, later = before.states or {}, after.states or {}
    functions = resumption.training(earlier, step_function)
    if not functions and step_function in earlier.keys() & later.keys():
        # The state is updated outside jit. On other hosts it would differ by rounding.
        is_alike = earlier[step_function].hosts == later[step_function].hosts and not after.is_unseeded
        functions = {step_function: Launches.of(earlier[step_function])} if is_alike else {}

    def others_than(name: str) -> list[Launches]:
        is_the_step = name == step_function or step_function not in functions
        return [] if is_the_step else [each for other, each in functions.items() if other != name]

    compared = {
        name: _Comparison(name, functions[name], others_than(name), before, after)
        for name in later
        if name in functions
    }
    findings = {name: finding for name, each in compared.items() if (finding := each.difference())}
    steps = {name: each.step for name, each in compared.items() if each.step is not None}
    if findings:
        # State that is lost explains the other inputs that come of it.
        cause = min(findings, key=lambda name: (findings[name].severity != "error", not compared[name].has_lost_state))
        return Outcome([findings[cause]], [], [], steps)
    if not steps:
        return Outcome([], [_NOTHING_COMPARED], [_NOTHING_COMPARED], steps)
    if not any(steps.values()):
        function = step_function if step_function in steps else next(iter(steps))
        what = f"resuming `{function}`: the restart began from the first step"
        if written := _passed_over(before, step_function):
            what += f", though the first run had written {written}. If that is a checkpoint, the job does not use it"
            return Outcome(_swallowed(after, written), [what], [what], steps)
        return Outcome([], [f"{what}. Stop it after a save has been committed"], [], steps)
    unchecked = [what for each in compared.values() for what in each.unchecked]
    unmet = []
    for name in (name for name in compared if name not in steps):
        unchecked.append(f"whether `{name}` resumed with the right values: the first run never had its state")
        if name == step_function and functions[name].lasting_values():
            unmet.append(unchecked[-1])
    return Outcome([], unchecked, unmet, steps)
