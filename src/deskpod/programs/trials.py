"""Tries a fix before anyone is told of it: edits the program, compiles it again, and notes what it then takes.

A compile is spent only on a suspect, which is a large share of the program's memory or time that one edit may save.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from deskpod.programs import dataflow, savings
from deskpod.programs.constraints import restore_constraints
from deskpod.programs.dimensions import union
from deskpod.programs.edits import CannotEdit, Editor
from deskpod.programs.hlo import Sharding, Value
from deskpod.programs.ideal import Ideal, Split, axes_in
from deskpod.programs.memory import for_each, peak_bytes
from deskpod.programs.needless import zeroed_gradients
from deskpod.programs.program import Program, Spec, spec_text
from deskpod.programs.savings import Scale
from deskpod.programs.schedule import Schedule
from deskpod.programs.traffic import Exchange, Traffic
from deskpod.record.costs import ProgramCost, Resharding, Site, Trial, parameter_of
from deskpod.record.programs import LoweredProgram

Recompile = Callable[[LoweredProgram], Program | str]
"""Gives the compiled program, or why there is none."""

Edit = Callable[[Editor, Trial], None]
"""Makes a fix, and notes in the trial what it has changed."""

_MOST_COMPILES = 4
_OF_A_LAYER = ("all-reduce", "all-gather", "reduce-scatter")  # experts do span nodes, with an all-to-all


class Trials:
    def __init__(self, program: Program, cost: ProgramCost, schedule: Schedule, recompile: Recompile) -> None:
        self._program, self._cost, self._schedule, self._recompile = program, cost, schedule, recompile
        self._mesh, self._scale = program.mesh, Scale(cost.bytes, cost.seconds)
        self._limit = program.lowered.settings.pool_bytes or program.pod.memory
        self._texts: set[int] = set()
        module = program.module
        self._arguments = self._specs(module.parameters(), module.argument_shardings)
        self._results = self._specs(
            [(module.entry.root, i) for i, _ in module.entry.root.arrays()], module.result_shardings
        )

    def _specs(self, values: list[Value], shardings: list[Sharding]) -> list[Spec]:
        ranks = [len(op.array(index).shape) for op, index in values]
        pairs = zip(ranks, for_each(shardings, len(values), None), strict=True)
        return [
            self._mesh.spec(each.splits(rank)) if each and self._mesh.axes else ((),) * rank for rank, each in pairs
        ]

    def run(self) -> list[Trial]:
        if not (self._scale.is_much_memory(self._cost.bytes) or self._scale.is_much_time(self._cost.seconds)):
            return []
        made = self._zeros()
        if self._mesh.devices > 1 and self._mesh.axes:
            # Causes come before what they lead to: whole weights repeat work, and a lost split gathers.
            kinds = self._idle_axis, self._splits, self._whole_arguments, self._gathered_argument, self._wide_axis
            for suspects in (*kinds, self._moved_arguments):
                for trial, edit in suspects():
                    made += self._try(trial, edit)
                    if made and made[-1].edit != "fold" and self._scale.is_worth(made[-1], self._cost, self._limit):
                        return made + self._donations()
        return made + self._donations()

    def _try(self, trial: Trial, edit: Edit) -> list[Trial]:
        """No trial if the edit changes nothing, or has been tried."""
        try:
            editor = Editor(self._program.lowered)
            untouched = editor.edited().text
            trial.is_explicit = editor.has_explicit_axes
            edit(editor, trial)
            edited = editor.edited()
        except CannotEdit as error:
            return [dataclasses.replace(trial, why_untried=str(error))]
        if edited.text == untouched or hash(edited.text) in self._texts:
            return []
        if len(self._texts) == _MOST_COMPILES:
            return [dataclasses.replace(trial, why_untried=f"{_MOST_COMPILES} other fixes had been tried")]
        self._texts.add(hash(edited.text))
        compiled = self._recompile(edited)
        if isinstance(compiled, str):
            return [dataclasses.replace(trial, why_untried=compiled)]
        trial.bytes, trial.seconds = peak_bytes(compiled), Schedule(compiled, Traffic(compiled)).seconds
        if trial.edit == "free":
            self._note_chosen(compiled, trial)
        return [trial] if trial.arrays or trial.edit not in ("free", "split") else []

    def _note_chosen(self, compiled: Program, trial: Trial) -> None:
        chosen = self._specs(compiled.module.parameters(), compiled.module.argument_shardings)
        for port, before, after in zip(self._cost.arguments, self._arguments, chosen, strict=True):
            if after != before:
                texts = spec_text(before), spec_text(after)
                trial.arrays.append(Resharding("argument", port.type, *texts, port.at, port.name))
                trial.added_bytes += port.bytes * port.shards // self._mesh.size(axes_in(after)) - port.bytes
        sizes = {port.name: port.bytes for port in self._cost.arguments}
        trial.arrays.sort(key=lambda array: -sizes[array.name])

    def _activations_traffic(self) -> list[tuple[Exchange, float]]:
        """What the partitioner has put in for anything but weights, and the seconds that are lost to each."""
        exchanges = (each for each in self._schedule.exchanges if not each.row.written and not each.is_of_weights)
        return [(each, self._schedule.exposed(each)) for each in exchanges]

    @functools.cached_property
    def _ideal(self) -> Ideal | None:
        sharded = self._program.sharded
        if not sharded or len(sharded.parameters()) != len(self._arguments):
            return None
        if written := self._program.written:
            restore_constraints(written, sharded)
        return Ideal(self._program, sharded, self._cost, self._arguments)

    def _splits(self) -> Iterator[tuple[Trial, Edit]]:
        if not (ideal := self._ideal):
            return
        split = ideal.repeated()
        if split is None:
            lost = dict.fromkeys(self._mesh.axes, 0.0)
            for exchange, seconds in self._activations_traffic():
                for axis in exchange.row.axes:
                    lost[axis] += seconds
            busy = {axis for axis, seconds in lost.items() if self._scale.is_much_time(seconds)}
            split = ideal.whole_batch(busy) or ideal.moved(busy)
        if split is None:
            return
        for is_thorough in (False, True):
            trial = Trial("split", list(split.axes), repeats=split.repeats, at=self._program.at(split.costliest.frames))
            trial.is_of_a_batch = ideal.is_batch(split.bits)
            trial.products_are_split = split.is_from_the_start and ideal.splits_products(split)
            yield trial, functools.partial(self._split, ideal, split, is_thorough)

    def _split(self, ideal: Ideal, split: Split, is_thorough: bool, editor: Editor, trial: Trial) -> None:
        sharded = self._program.sharded
        assert sharded
        for number, (op, index) in enumerate(sharded.parameters() if split.is_from_the_start else ()):
            before, bits = self._arguments[number], ideal.dimensions.of(op, index)
            may_change = ideal.is_batch(union(bits)) or not axes_in(before) & set(split.axes)
            spec = ideal.split_spec(split, op.array(index).shape, before, bits)
            if may_change and spec and spec != before:
                self._shard_argument(number, spec, editor, trial)
        trial.arrays.sort(key=lambda array: -next(p.bytes for p in self._cost.arguments if p.name == array.name))
        for op in self._program.written.ops.values() if self._program.written else ():
            if op.primitive == "sharding_constraint":  # so that a helper's callers can be told apart
                self._program.at(op.frames)
        for (shape, before), after in ideal.changes(split).items() if trial.is_explicit else ():
            editor.replace_constraints(list(shape), before, after)
        pins = list(ideal.decisions(split, is_thorough))
        for op, spec, keeper in sorted(
            pins, key=lambda pin: (pin[0].is_backward, pin[0].primitive != "sharding_constraint")
        ):
            if editor.pin(op, spec):
                site: Site = "constraint" if op.primitive == "sharding_constraint" else "operation"
                texts = spec_text(ideal.spec_of(op)), spec_text(spec)
                array = Resharding(site, str(op.array()), *texts, self._program.at(op.frames))
                array.came_as = spec_text(ideal.spec_of(keeper)) if keeper else ""
                trial.arrays.append(array)

    def _shard_argument(self, number: int, spec: Spec, editor: Editor, trial: Trial) -> None:
        """The results that may take its place are sharded alike."""
        port, before = self._cost.arguments[number], self._arguments[number]
        lone_axes = [axis for axis in editor.axes_named(number) if self._mesh.axes.get(axis) == 1]
        editor.shard_argument(number, spec)
        if trial.edit == "shard":
            editor.replace_constraints(savings.sides_of(port.type), before, spec)
        for position, result in enumerate(self._cost.results):
            if (result.type, self._results[position]) == (port.type, before):
                editor.shard_result(position, spec)
        trial.arrays.append(Resharding("argument", port.type, spec_text(before), spec_text(spec), port.at, port.name))
        trial.arrays[-1].lone_axes = lone_axes

    def _spread(self, number: int, spec: Spec, axes: tuple[str, ...], skipped: int = -1) -> Spec | None:
        """An argument's sharding with these axes: each where the program has it already, or else where most fits.

        The first of three or more dimensions comes last, since it is most often a stack of layers.
        """
        sides, spread = savings.sides_of(self._cost.arguments[number].type), list(spec)
        for axis in axes:
            used = self._ideal.dimension_for(number, axis) if self._ideal else None
            fitting = (n for n, side in enumerate(sides) if side % self._mesh.size((*spread[n], axis)) == 0)
            ranks = [(n != used, n == 0 and len(sides) > 2, -sides[n], n) for n in fitting if n != skipped]
            if ranks:
                spread[min(ranks)[-1]] += (axis,)
        return tuple(spread) if tuple(spread) != spec else None

    def _idle_axis(self) -> Iterator[tuple[Trial, Edit]]:
        """The mesh has an axis for the model, and nothing is split along it."""
        idle, ports = self._ideal.idle_axes() if self._ideal else (), self._cost.arguments
        whole = (n for n, port in enumerate(ports) if port.shards == 1 and port.bytes > self._cost.bytes / 1000)
        specs = {n: spec for n in whole if idle and (spec := self._spread(n, self._arguments[n], idle))}
        yield from self._to_shard(specs, list(idle))

    def _to_shard(self, specs: dict[int, Spec], axes: list[str]) -> Iterator[tuple[Trial, Edit]]:
        ports = self._cost.arguments
        numbers = sorted(specs, key=lambda number: (-ports[number].bytes, number))

        def edit(editor: Editor, trial: Trial) -> None:
            for number in numbers:
                self._shard_argument(number, specs[number], editor, trial)

        if self._scale.is_much_memory(sum(ports[number].bytes for number in numbers)):
            yield Trial("shard", axes, at=ports[numbers[0]].at), edit

    def _whole_arguments(self) -> Iterator[tuple[Trial, Edit]]:
        ports = self._cost.arguments
        weights, specs = savings.replicated_weights(ports), dict[int, Spec]()
        does_not_fit = self._cost.bytes > self._limit  # then even data parallelism is a suspect
        for number, port in enumerate(ports):
            if savings.why_needless(port, ports, weights):
                twin = savings.twin_of(port, ports)
            elif does_not_fit and port.name and port.bytes > self._cost.bytes / 1000:
                twin = None
            else:
                continue
            before = self._arguments[number]
            idle = tuple(axis for axis, size in self._mesh.axes.items() if size > 1 and axis not in axes_in(before))
            if idle and (spec := self._arguments[ports.index(twin)] if twin else self._spread(number, before, idle)):
                specs[number] = spec
        by_shape = {(savings.shape_of(ports[number]), self._arguments[number]): spec for number, spec in specs.items()}
        for number, port in enumerate(ports):  # an optimiser's state goes with its weight
            if spec := by_shape.get((savings.shape_of(port), self._arguments[number])):
                specs[number] = spec
        yield from self._to_shard(specs, [])

    def _gathered_argument(self) -> Iterator[tuple[Trial, Edit]]:
        """Those that are sharded along the very dimension that is scanned or indexed."""
        gathers = [each for each in self._cost.gathers if each.name and each.use in ("slice", "look-up")]
        share = savings.LOOK_UP_SHARE if all(each.use == "look-up" for each in gathers) else savings.SHARE
        size, seconds = sum(each.size for each in gathers), sum(each.seconds for each in gathers)
        if not (self._scale.is_much_memory(size, share) or self._scale.is_much_time(seconds, share)):
            return
        axes_by_name = {each.name: tuple(each.axes) for each in gathers}

        def edit(editor: Editor, trial: Trial) -> None:
            for number, port in enumerate(self._cost.arguments):
                before, axes = self._arguments[number], axes_by_name.get(port.name, ())
                position = next((n for n, own in enumerate(before) if set(own) & set(axes)), None)
                rest = tuple(tuple(axis for axis in own if axis not in axes) for own in before)
                if position is not None and (spec := self._spread(number, rest, axes, position)):
                    self._shard_argument(number, spec, editor, trial)

        yield Trial("move", at=gathers[0].at), edit

    @functools.cached_property
    def _constrained_arguments(self) -> set[str]:
        """Those that the job itself moves, as it does tokens to their experts."""
        if not (written := self._program.written):
            return set()
        constraints = (op for op in written.ops.values() if op.primitive == "sharding_constraint" and op.operands)
        sources = {dataflow.lineage((op.operands[0], ()))[-1] for op in constraints}
        pairs = zip(written.parameters(), self._cost.arguments, strict=False)
        return {port.name for parameter, port in pairs if parameter in sources}

    def _moved_arguments(self) -> Iterator[tuple[Trial, Edit]]:
        """Those that each launch moves before it uses them. To gather its weights is how FSDP trains."""
        trains = any(op.is_backward for op, _ in self._program.runs)
        kinds = ("all-to-all", "collective-permute", *(() if trains else ("all-gather",)))
        inserted = (each for each in self._schedule.exchanges if not each.row.written)
        moves = [each for each in inserted if each.row.name and each.row.kind in kinds]
        moves = [each for each in moves if each.row.name not in self._constrained_arguments]
        names = {each.row.name for each in moves}

        def edit(editor: Editor, trial: Trial) -> None:
            for number, port in enumerate(self._cost.arguments):
                if port.name in names:
                    editor.free_argument(number)

        if self._scale.is_some_time(sum(map(self._schedule.exposed, moves))):
            yield Trial("free", at=max(moves, key=self._schedule.exposed).row.at), edit

    def _wide_axis(self) -> Iterator[tuple[Trial, Edit]]:
        """Tensor parallelism over more devices than the fast link joins. No order of the mesh mends that."""
        axes, domain = self._mesh.axes, self._program.pod.devices_per_domain
        wide = next((name for name in reversed(axes) if axes[name] > 1), "")
        slow = [
            (each, seconds)
            for each, seconds in self._activations_traffic()
            if each.row.axes == [wide] and each.row.kind in _OF_A_LAYER and each.is_forward
        ]
        used = set().union(*map(axes_in, self._arguments))
        other = next((name for name in axes if name != wide and (name in used or len(axes) == 2)), "")
        if axes[wide] <= domain or axes[wide] % domain or not other:
            return
        if self._scale.is_much_time(sum(seconds for _, seconds in slow), savings.SHARE / 2):  # as much again backwards
            mesh = axes | {wide: domain, other: axes[other] * axes[wide] // domain}
            at = max(slow, key=lambda pair: pair[1])[0].row.at
            yield Trial("resize", [wide], mesh=mesh, at=at), lambda editor, trial: editor.resize_mesh(trial.mesh)

    def _zeros(self) -> list[Trial]:
        zeroed, state = zeroed_gradients(self._program), sum(port.bytes * port.shards for port in self._cost.results)
        if not zeroed or sum(op.array().bytes for op in zeroed) < state / 10:
            return []
        return self._try(Trial("fold", at=self._program.at(zeroed[0].frames)), lambda editor, _: editor.fold_zeros())

    def _donations(self) -> list[Trial]:
        """Only the run shows whether the job could spare an argument, so `missed-donation` has the last word."""
        saved = savings.donatable(self._cost, {parameter_of(port.name) for port in self._cost.arguments if port.name})
        names = [name for name, size in saved.items() if size >= saved.total() / 20]
        if not self._scale.is_much_memory(saved.total()):
            return []

        def edit(editor: Editor, trial: Trial) -> None:
            for number, port in enumerate(self._cost.arguments):
                if parameter_of(port.name) in names and not port.is_donated:
                    editor.donate(number)

        return self._try(Trial("donate", parameters=names), edit)
