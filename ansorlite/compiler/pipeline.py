"""Compiling without tuning: import, fuse, choose, build, and compare with the reference."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from ansorlite.compiler.assembly import plan_of
from ansorlite.compiler.comparison import Comparison, suits_interpreter
from ansorlite.compiler.database import Choice, Database
from ansorlite.compiler.importing import Fused, Segments, Unranged, import_network
from ansorlite.compiler.network import Network
from ansorlite.compiler.parallel import Ahead, Tell
from ansorlite.compiler.sampling import NoSamples, other_branches, with_working_samples
from ansorlite.compiler.specializing import Specializer
from ansorlite.compiler.untuned import first_choice, unless_it_spills
from ansorlite.compiler.widening import widen, widen_for_samples
from ansorlite.cost_model.model import CostModel
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.segments import MOST_QUESTIONS, QUESTION
from ansorlite.frontend.source import has_range, open_dimensions
from ansorlite.ir.graph import Program
from ansorlite.ir.index import highest, product
from ansorlite.measure.isolation import warm_up
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.plan import Plan
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build_all
from ansorlite.runtime.executables import Executable, Planned, Segmented, Shapes, Specializing
from ansorlite.runtime.machine import Machine, machine_for
from ansorlite.runtime.tensors import Array
from ansorlite.runtime.weights import WeightPool
from ansorlite.sketches.space import Candidate, Space

_SEGMENTS_KEPT = MOST_QUESTIONS + 28
#: Elements of one tensor. With a larger one, the reference would not fit in most hosts' memory.
_MOST_GENERATED = 1 << 29


@dataclass(frozen=True)
class Pipeline:
    machine: Machine
    database: Database
    #: False leaves the comparison with the reference to the caller.
    compares: bool = True
    tell: Tell = lambda *_: None
    _weights: WeightPool = field(default_factory=WeightPool)

    def compile(self, network: Network, *, is_one_of_many: bool = False) -> Executable:
        """Compile one plan if that can serve every input, or else a model that compiles lazily."""
        if network.is_open:
            return self.specializing(network)
        warm_up(self.machine.device)
        self.tell("importing", 0, 0)
        try:
            imported = import_network(network)
        except Unranged as cause:
            warnings.warn(
                f"each new size will be compiled when it is run, since {cause}", stacklevel=4
            )
            return self.specializing(network)
        if isinstance(imported, Segments):
            return self._build_segments(imported)
        with self._ahead() as ahead:
            self.database.log.read(imported.program.task_keys)
            ahead.start_guessing(imported.program.weights)
            ahead.start_checkers(len(imported.program.weights))
            fused, comparisons = self._prepare(imported)
            choice = self.choose(fused.program, ahead)
            planned = self.build(fused.program, choice, ahead, shares_weights=is_one_of_many)
        for done, comparison in enumerate(comparisons):
            self.tell("checking the network", done, len(comparisons))
            if self.machine.has_gpu or suits_interpreter(
                fused.program, choice.candidates, comparison.samples
            ):
                comparison.check_model(planned)
            else:
                comparison.check_formulas()
        return planned

    @property
    def _where(self) -> torch.device:
        return self.machine.device.where

    def _ahead(self) -> Ahead:
        return Ahead(self.machine, self.database, self.tell)

    def _prepare(self, imported: Fused) -> tuple[Fused, list[Comparison]]:
        """The network in its final precision, and the comparisons that it must pass."""
        if (sampled := self._with_samples(imported)) is None:
            return self.with_precision(imported), []
        self.tell("simulating", 0, 0)
        if self.compares:
            return self.with_comparisons(sampled)
        return self.with_precision(sampled, on_samples=True), []

    def _with_samples(self, fused: Fused) -> Fused | None:
        """The network with samples to check on, if any. A CPU is slow, so takes only the user's."""
        if fused.network.has_own_samples or (self.machine.has_gpu and _is_modest(fused.program)):
            try:
                return with_working_samples(fused, self._where)
            except NoSamples as cause:
                warnings.warn(f"only its kernels are checked, since {cause}", stacklevel=6)
        return None

    def with_comparisons(self, fused: Fused) -> tuple[Fused, list[Comparison]]:
        """The network in the precision that its samples need, and a comparison for each branch.

        Their references are computed from now on.
        """

        def start(own: Fused) -> list[Comparison]:
            return [Comparison(x, self._where) for x in (own, *other_branches(own, self._where))]

        comparisons, wide = start(fused), self.with_precision(fused, on_samples=True)
        return wide, comparisons if wide is fused else start(wide)

    def with_precision(self, fused: Fused, *, on_samples: bool = False) -> Fused:
        """Keep in fp32 the nodes that the log names, and those that the samples need.

        It also reads the log for the resulting tasks. `on_samples` takes made-up ones too.
        """
        self.database.log.read(fused.program.task_keys)
        known = fused.network.known_wide
        known |= self.database.wide_nodes(fused.program)
        fused = widen(fused, known)
        if on_samples or fused.network.has_own_samples:
            fused = widen_for_samples(fused, self._where)
            for other in other_branches(fused, self._where):
                fused = widen(fused, widen_for_samples(other, self._where).network.widened)
        if fused.network.has_own_samples:
            known |= fused.network.widened
        self.database.log.read(fused.program.task_keys)
        return fused

    def choose(self, program: Program, ahead: Ahead | None = None) -> Choice:
        """The log's best for each call, or else the cost model's first choice."""
        database, target = self.database, self.machine.target
        if database.log.path and not any(map(database.trials, program.weights)):
            warnings.warn(
                f"{database.log.path} has no record of this network at these shapes and this "
                "precision; it gets untuned schedules",
                stacklevel=5,
            )
        spaces = {d: Space(d, target, chained=True) for d in program.weights}
        model = CostModel.on(target)
        with nullcontext(ahead) if ahead else self._ahead() as ahead:
            ahead.start_guessing(program.weights)
            guessed = ahead.guesses()

            @cache
            def guess(space: Space) -> Candidate:
                if schedule := guessed.get(space.definition):
                    return space.candidate(schedule)
                return first_choice(model, space, database.transfers(space))

            choice = database.choose(program, spaces, guess)
            if not self.machine.has_gpu:
                return choice
            ahead.compile(specs := [candidate.spec for candidate in choice.candidates])
        build_all(specs, target.arch)
        return database.choose(program, spaces, lambda s: unless_it_spills(guess(s), s))

    def build(
        self,
        program: Program,
        choice: Choice,
        ahead: Ahead | None = None,
        *,
        shares_weights: bool = False,
    ) -> Planned:
        """The interpreter runs source, so without a GPU machine code is made only on demand."""
        if shares_weights:
            program = replace(program, constants=self._weights.intern(program.constants))
        plan = plan_of(program, self.machine.target, choice)
        if not self.machine.has_gpu:
            return Planned(Package(plan, {}), self.machine, partial(self._package, plan))
        return Planned(ahead.package(plan) if ahead else self._package(plan), self.machine)

    def _package(self, plan: Plan) -> Package:
        with self._ahead() as ahead:
            return ahead.package(plan)

    def specializing(
        self, network: Network, first: tuple[Shapes, Executable] | None = None
    ) -> Specializing:
        """A model that compiles as it meets new shapes. `first` is already there for some."""
        self.database.log.read(None)
        specialize = Specializer(network, partial(self.compile, is_one_of_many=True))
        names = wanted_outputs(network.model, network.outputs)
        executable = Specializing(
            network.types, names, self.machine, specialize, first, _how_to_save(network)
        )
        if network.has_own_samples:
            executable.at(network.sample_shapes)
        return executable

    def _build_segments(self, segments: Segments) -> Segmented:
        self.database.log.read(None)
        network = segments.network
        segments = widen(segments, network.known_wide)
        if network.given is not None:
            segments = widen_for_samples(segments, self._where)
            network.known_wide.update(segments.network.widened)

        def segment_after(answers: tuple[Array, ...]) -> Planned:
            program = segments.program_after(answers)
            return self.build(program, self.choose(program), shares_weights=True)

        ends = network.types, wanted_outputs(network.model, network.outputs)
        executable = Segmented(*ends, self.machine, segment_after, QUESTION, _SEGMENTS_KEPT)
        if network.given is not None and self.compares:
            Comparison(segments, self._where).check_model(executable)
        return executable


def pipeline_for(
    device: str | None, target: str | None, log: PathLike | None, vendor: bool = False
) -> Pipeline:
    machine = machine_for(device, target, untuned=log is None)
    records = Log(log, must_exist=True, tasks=())
    return Pipeline(machine, Database(machine.target, records, vendor=vendor))


def _is_modest(program: Program) -> bool:
    """Whether inputs can be made up for it. With ranges, they are of modest sizes anyway."""
    shapes = (b.shape for name, b in program.buffers.items() if name not in program.constants)
    return bool(program.symbols) or all(highest(product(s)) <= _MOST_GENERATED for s in shapes)


def _how_to_save(network: Network) -> str:
    """The shapes to give, so that a model which compiles each new size could be saved."""
    names = open_dimensions(network.ports)
    if missing := [name for name in names if not has_range(name, network.ranges)]:
        return f"give a size or a range for {', '.join(missing)}"
    return f"one set of kernels cannot serve its ranges, so give one size for {', '.join(names)}"
