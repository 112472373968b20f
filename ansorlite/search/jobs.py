"""What a run tunes: single tasks, or networks. A runner fills in what it has found for each."""

from __future__ import annotations

import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ansorlite.compiler.assembly import build_package, plan_of
from ansorlite.compiler.comparison import Agreement, Comparison, suits_interpreter
from ansorlite.compiler.database import Choice
from ansorlite.compiler.importing import Fused
from ansorlite.compiler.parallel import Ahead
from ansorlite.cost_model.precision_gains import precision_gains
from ansorlite.inspection.report import Report, TaskReport
from ansorlite.ir.graph import Program
from ansorlite.measure.checking import NoRoomToCheck
from ansorlite.model.kernel import Kernel
from ansorlite.plan.launching import PLAIN
from ansorlite.plan.plan import Launch, Plan
from ansorlite.plan.records import spread_of
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import cached_binary
from ansorlite.runtime.executables import Planned
from ansorlite.runtime.machine import Machine, open_device
from ansorlite.runtime.tensors import Array
from ansorlite.search.run import Run
from ansorlite.sketches.space import Candidate
from ansorlite.tasks.task import Task, tasks_of

#: A task's row in a report, given the launch that runs it.
Describer = Callable[[Task, Launch], TaskReport]


@dataclass
class TaskJob:
    """A task whose kernel is called on its own."""

    task: Task
    best: Candidate | None = None
    times_us: Sequence[float] = ()
    predicted_us: float | None = None

    @property
    def tasks(self) -> list[Task]:
        return [self.task]

    def kernel(self, run: Run, machine: Machine, seconds: float) -> Kernel:
        """The best so far, built and checked. Its repeated runs take at most `seconds`."""
        best = self.best
        assert best is not None
        program = Program.of(self.task.definition)
        plan = plan_of(program, machine.target, Choice((best,), (PLAIN,)))
        package = build_package(
            plan, machine, run.database, run.binaries, chained=False, seconds=seconds
        )
        # The last check may have put another kernel in its place.
        is_same = package.plan.launches[0].spec.digest == best.spec.digest
        times, predicted = (self.times_us, self.predicted_us) if is_same else ((), None)
        own = [trial for trial in run.history if trial.task == self.task.name]
        return Kernel(package, machine, own, _median(times), predicted, spread_of(times))

    def take_logged(
        self, run: Run, guess: Callable[..., Candidate] | None = None, *, with_times: bool = True
    ) -> None:
        """Take the best that the log knows, without timing anything."""
        space = run.space(self.task.definition)
        for candidate, record in run.database.valid_records(space):
            if not run.settings.limits.excess(candidate.spec):
                self.best, self.times_us = candidate, record.times_us if with_times else ()
                return
        self.best = run.within_limits(next(run.database.preferences(space, guess)))


@dataclass
class NetworkJob:
    """A network of one program, or one part of a partitioned one."""

    fused: Fused
    #: One for each branch.
    comparisons: Sequence[Comparison]
    #: What the comparisons of its formulas have found so far.
    agreements: list[Agreement] = field(default_factory=list)
    chosen: Choice | None = None
    #: Its timings with default schedules, and with the chosen ones.
    before_us: Sequence[float] = ()
    after_us: Sequence[float] = ()
    #: For each comparison, what it gave on a cluster's GPU, if there is none here to run it.
    outputs: Sequence[Mapping[str, Array]] = ()

    @property
    def program(self) -> Program:
        return self.fused.program

    @property
    def tasks(self) -> list[Task]:
        """Weighted by their calls at the highest sizes, which a run's figures are for."""
        calls = self.program.at(self.program.highest_sizes).weights
        return [replace(task, weight=calls[task.definition]) for task in tasks_of(self.program)]

    def check_formulas(self, seconds: float | None) -> None:
        """Compare them once, unless a reference takes longer than `seconds` more."""
        for comparison in self.comparisons[len(self.agreements) :]:
            if seconds is not None and not comparison.has_reference(seconds):
                return
            self.agreements.append(comparison.check_formulas())

    def choose(self, run: Run, choice: Choice) -> None:
        """A log may hold kernels from a run that was allowed more workspace."""
        fitted = {candidate: run.within_limits(candidate) for candidate in set(choice.candidates)}
        self.chosen = choice._replace(candidates=tuple(fitted[c] for c in choice.candidates))

    def plan(self, run: Run) -> Plan:
        assert self.chosen is not None
        return plan_of(self.program, run.database.target, self.chosen)

    def build(self, run: Run, machine: Machine, ahead: Ahead, seconds: float) -> Planned:
        """Build the chosen plan, with every kernel compiled and, on a GPU, checked."""
        plan = self.plan(run)
        try:
            return Planned(ahead.package(plan, run.binaries, seconds), machine)
        except NoRoomToCheck as error:  # The network is still compared as a whole.
            warnings.warn(str(error), stacklevel=2)
        elsewhere = replace(machine, device=open_device("cpu"))
        return Planned(build_package(plan, elsewhere, run.database, run.binaries), machine)

    def draft(self, run: Run, machine: Machine) -> Planned:
        """A model to save at once. Loading it builds any missing kernels, and checks them all."""
        plan = self.plan(run)
        found = {
            x.spec.digest: run.binaries.get(x.spec.digest)
            or cached_binary(x.spec, plan.target.arch)
            for x in plan.launches
        }
        return Planned(Package(plan, {digest: b for digest, b in found.items() if b}), machine)

    def compare(self, planned: Planned, seconds: float, *, is_late: bool) -> Agreement:
        """Compare the model with the reference, on a GPU or, if it is small, in the interpreter.

        The interpreter is left out if the run `is_late`. This gives the branch that agrees least.
        """

        def on_branch(number: int, comparison: Comparison) -> Agreement:
            assert self.chosen is not None
            if self.outputs:
                return comparison.check_remote(self.outputs[number], self.program.weights)
            candidates, samples = self.chosen.candidates, comparison.samples
            is_small = partial(suits_interpreter, self.program, candidates, samples)
            if planned.machine.has_gpu or (not is_late and is_small()):
                return comparison.check_model(planned, seconds / len(self.comparisons))
            return self.agreements[number]

        found = [on_branch(*each) for each in enumerate(self.comparisons)]
        return max(found, key=lambda each: -1 if each.error is None else each.error)

    def report(
        self, run: Run, tasks: Sequence[Task], describe: Describer, measured: bool
    ) -> Report:
        """The report, less the comparison with the reference. `tasks` are the whole run's."""
        plan = self.plan(run)
        used = {launch.definition: launch for launch in plan.launches}
        weights = Counter(launch.definition for launch in plan.at().launches)
        rows = tuple(
            describe(replace(task, weight=weights[task.definition]), used[task.definition])
            for task in tasks
            if task.definition in used
        )
        before, after = _median(self.before_us), _median(self.after_us)
        if not measured and all(row.after_us for row in rows):
            before = sum(row.weight * (row.before_us or 0.0) for row in rows)
            after = sum(row.weight * (row.after_us or 0.0) for row in rows)
        by_key = {definition.key: definition for definition in weights}
        times = {by_key[row.key]: row.after_us for row in rows if row.weight and row.after_us}
        is_timed = times.keys() == weights.keys()
        return Report(
            plan.target.name,
            measured,
            rows,
            tuple(run.history),
            run.elapsed,
            before_us=before,
            after_us=after,
            before_spread_us=spread_of(self.before_us),
            after_spread_us=spread_of(self.after_us),
            sizes=self.program.highest_sizes,
            kept_fp32=dict(self.program.widened),
            precision_gains=precision_gains(times, weights, plan.target) if is_timed else {},
        )


def merge_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Each definition once, with the calls of all networks."""
    merged: dict[str, Task] = {}
    for task in tasks:
        known = merged.get(task.key)
        merged[task.key] = replace(known, weight=known.weight + task.weight) if known else task
    return list(merged.values())


def _median(times: Sequence[float]) -> float | None:
    return statistics.median(times) if times else None
