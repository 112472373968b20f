"""How a run over some networks stands. At any moment it can give its best plans, and a report."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ansorlite.compiler.assembly import plan_of
from ansorlite.compiler.choosing import Choice, choose, counts, rivals
from ansorlite.compiler.network import Network
from ansorlite.compiler.report import Report, TaskReport, Trial
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import highest_sizes, probes
from ansorlite.ir.graph import Program
from ansorlite.plan.kernel import Binary
from ansorlite.plan.log import Log
from ansorlite.plan.plan import Launch
from ansorlite.plan.records import spread_of
from ansorlite.runtime.tensors import Array
from ansorlite.search.drafts import Draft
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.options import Options
from ansorlite.search.predicted import Prediction
from ansorlite.search.site import Site
from ansorlite.sketches.space import Space
from ansorlite.tasks.task import Task, optional_tasks, tasks_of


@dataclass
class Entry:
    """One of the run's networks."""

    network: Network
    #: While choices are being made inside it.
    inside: NetworkTuner | None = None
    chosen: Choice | None = None
    #: Its timings with default schedules, and with the chosen ones.
    before_us: Sequence[float] = ()
    after_us: Sequence[float] = ()
    #: What it gave on a cluster's GPU, if there is none here to run it.
    outputs: Mapping[str, Array] | None = None


class Run:
    def __init__(self, networks: Sequence[Network], site: Site, log: Log, options: Options) -> None:
        self.site, self.log, self.options = site, log, options
        self.entries = [Entry(network) for network in networks]
        programs = [network.program for network in networks]
        self.tasks = _merged([task for program in programs for task in _weighted(program)])
        #: For networks with ranges: how often each task is called, at each of many sizes.
        self.mixes = [
            program.mix_at(sizes)
            for program in programs
            if program.symbols
            for sizes in probes(program.symbols)
        ]
        needed = {task.key for task in self.tasks}
        offers = [pair for p in programs if site.measures for pair in optional_tasks(p).items()]
        parts = {task.key: keys for task, keys in offers}
        #: The fusions that may be taken, each with the keys of the two tasks in it.
        self.optional = {
            task: parts[task.key]
            for task in _merged([task for task, _ in offers if task.key not in needed])
        }
        self.spaces = {
            task.definition: options.space_for(task.definition, site.machine.target, chained=True)
            for task in (*self.tasks, *self.optional)
        }
        self.history: Sequence[Trial] = ()
        self.binaries: Mapping[str, Binary] = {}
        self.predictions: Mapping[Definition, Prediction] = {}

    def spaces_of(self, program: Program) -> dict[Definition, Space]:
        return {definition: self.spaces[definition] for definition in program.weights}

    def within_limits(self, choice: Choice) -> Choice:
        """A log may hold kernels from a run that was allowed more workspace."""
        fitted = {
            c: self.options.within_limits(self.spaces[c.nest.definition], c)
            for c in set(choice.candidates)
        }
        return choice._replace(candidates=tuple(fitted[c] for c in choice.candidates))

    def choice(self, entry: Entry) -> Choice:
        if entry.chosen is None:
            program, found = entry.network.program, self.predictions
            if self.site.measures:
                spaces, target = self.spaces_of(program), self.site.machine.target
                choice = choose(self.log, program, spaces, target, Space.candidate)
            else:
                best = {
                    d: found[d].candidate if d in found else self.spaces[d].candidate()
                    for d in program.weights
                }
                choice = Choice.of(program, best)
            entry.chosen = self.within_limits(choice)
        return entry.chosen

    def draft(self, entry: Entry) -> Draft:
        machine = self.site.machine
        plan = plan_of(entry.network.program, machine.target, *self.choice(entry))
        return Draft(plan, machine, self.log, self.binaries)

    def report(self, entry: Entry) -> Report:
        """All but the comparison with onnxruntime. Its history is that of the whole run."""
        plan = self.draft(entry).plan
        used = {launch.definition: launch for launch in plan.launches}
        weights = Counter(launch.definition for launch in plan.at().launches)
        describe = self._measured if self.site.measures else self._predicted
        tasks = tuple(
            describe(replace(task, weight=weights[task.definition]), used[task.definition])
            for task in (*self.tasks, *self.optional)
            if task.definition in used
        )
        before, after = _median(entry.before_us), _median(entry.after_us)
        if not self.site.measures and all(task.after_us for task in tasks):
            before = sum(task.weight * (task.before_us or 0.0) for task in tasks)
            after = sum(task.weight * (task.after_us or 0.0) for task in tasks)
        return Report(
            self.site.machine.target.name,
            self.site.measures,
            tasks,
            tuple(self.history),
            self.options.elapsed,
            before_us=before,
            after_us=after,
            before_spread_us=spread_of(entry.before_us),
            after_spread_us=spread_of(entry.after_us),
            sizes=highest_sizes(plan.symbols),
        )

    def _measured(self, task: Task, launch: Launch) -> TaskReport:
        space, log = self.spaces[task.definition], self.log
        alone = {r.kernel: r.times_us for r in log.trials[task.key] if counts(r, log, space.target)}
        before, after = (alone.get(x.spec.digest, ()) for x in (space.candidate(), launch))
        return TaskReport(
            task.name,
            task.weight,
            len(alone),
            _median(before),
            _median(after),
            str(launch.schedule),
            spread_of(before),
            spread_of(after),
            task.key,
            tuple((r.schedule.sketch, r.latency_us) for _, r in rivals(log, space)),
        )

    def _predicted(self, task: Task, launch: Launch) -> TaskReport:
        found = self.predictions.get(task.definition)
        before, after = (found.default_us, found.predicted_us) if found else (None, None)
        tried = sum(trial.task == task.name for trial in self.history)
        schedule = str(launch.schedule)
        return TaskReport(task.name, task.weight, tried, before, after, schedule, key=task.key)


def _weighted(program: Program) -> list[Task]:
    """By their calls at the highest sizes, which are those that a run's figures are for."""
    calls = program.at(highest_sizes(program.symbols)).weights
    return [replace(task, weight=calls[task.definition]) for task in tasks_of(program)]


def _merged(tasks: Sequence[Task]) -> list[Task]:
    """Each definition once, with the calls of all networks."""
    merged: dict[str, Task] = {}
    for task in tasks:
        known = merged.get(task.key)
        merged[task.key] = replace(known, weight=known.weight + task.weight) if known else task
    return list(merged.values())


def _median(times: Sequence[float]) -> float | None:
    return statistics.median(times) if times else None
