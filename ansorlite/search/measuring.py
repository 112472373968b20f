"""The runner for a GPU: trials of each task alone, and then contests inside each network."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from ansorlite.inspection.report import TaskReport
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.measure.bench import Measurement
from ansorlite.measure.pool import UNPREPARED
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.workers import Workers
from ansorlite.plan.plan import Launch
from ansorlite.plan.records import spread_of
from ansorlite.runtime.sizes import sizes_for
from ansorlite.search.baselines import try_libraries
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.jobs import NetworkJob, TaskJob, merge_tasks
from ansorlite.search.probe_shapes import mixes_of, probe_shapes
from ansorlite.search.run import Run
from ansorlite.search.runner import Runner
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.task import Task, optional_tasks

#: Of the budget; the rest is spent inside the networks. One with ranges has many sizes to visit.
_SEARCH_SHARE, _RANGED_SEARCH_SHARE = 0.72, 0.5
#: Kept for building and checking a model: for any, for each of its tasks, and for a GB of weights.
_CLOSING_SECONDS, _FOR_A_TASK, _FOR_A_GB = 2.0, 0.2, 2.0
_FINALISTS = 8


def _closing_seconds(program: Program) -> float:
    gigabytes = sum(weight.nbytes for weight in program.constants.values()) / 1e9
    return _CLOSING_SECONDS + _FOR_A_TASK * len(program.weights) + _FOR_A_GB * gigabytes


class MeasuringRunner(Runner):
    measures = True

    def __init__(self, run: Run, jobs: Sequence[TaskJob | NetworkJob], *, is_remote: bool) -> None:
        """If it `is_remote`, this process has no GPU to run the result on."""
        super().__init__(run, jobs)
        self._is_remote, self._needed = is_remote, list(self.tasks)
        keys = {task.key for task in self.tasks}
        offers = [pair for job in self.networks for pair in optional_tasks(job.program).items()]
        #: By the key of each optional fusion, the keys of the two tasks in it.
        self._fusions = {task.key: parts for task, parts in offers if task.key not in keys}
        self.tasks += merge_tasks([task for task, _ in offers if task.key not in keys])
        #: The network inside which choices are being made.
        self._inside: tuple[NetworkJob, NetworkTuner] | None = None

    def search(self, workers: Workers) -> None:
        run, settings, programs = self.run, self.run.settings, [j.program for j in self.networks]
        weights = (sum(w.nbytes for w in program.constants.values()) for program in programs)
        cold = any(2 * size > workers.target.l2_bytes for size in weights)
        mixes = [mix for program in programs for mix in mixes_of(program)]
        closing_seconds = min(sum(map(_closing_seconds, programs)), settings.time_limit / 5)
        until = settings.time_limit - closing_seconds
        share = 1.0 if not programs else _RANGED_SEARCH_SHARE if mixes else _SEARCH_SHARE
        # Before new trials make another GPU's choice give way to kernels that were timed alone.
        earlier = [
            run.database.network_choice(job.program, self._spaces(job)) for job in self.networks
        ]
        with closing(
            Tuner(self.tasks, workers, run, cold=cold, fusions=self._fusions, mixes=mixes)
        ) as tuner:
            try_libraries(tuner)
            spent, trials = min(run.elapsed, until), settings.trial_limit * share
            tuner.search(
                math.ceil(trials) if settings.trials else trials, spent + (until - spent) * share
            )
            for task in self._needed:
                tuner.rescue(task)
            for single in self.singles:
                self._time_finalists(tuner, single)
            tuner.stage = "choosing inside the network"
            for number, (job, choice) in enumerate(zip(self.networks, earlier, strict=True)):
                job.choose(
                    run, choice or run.database.choose(job.program, self._spaces(job), tuner.guess)
                )
                left, now = len(self.networks) - number, run.elapsed
                trials = tuner.started + (settings.trial_limit - tuner.started) / left
                inside = self._tune_inside(tuner, job, trials, now + (until - now) / left)
                if left == 1:
                    workers.abandon()
                self._time_whole(tuner, job, inside)

    def _spaces(self, job: NetworkJob) -> dict[Definition, Space]:
        return {definition: self.run.space(definition) for definition in job.program.weights}

    def _time_finalists(self, tuner: Tuner, job: TaskJob) -> None:
        """The best of many noisy times is too low, so the finalists get a longer, fresh timing."""
        tuner.workers.abandon()
        task, results = job.task, dict[Candidate, Measurement]()
        finalists = tuner.finalists(task, _FINALISTS)
        for finalist in finalists:
            keep = partial(results.__setitem__, finalist)
            tuner.workers.trial(
                task.definition, finalist.spec, keep, cold=tuner.cold, thorough=True
            )
        tuner.wait(lambda: len(results) == len(finalists))
        for finalist, result in results.items():
            if result.outcome == UNPREPARED:
                tuner.give_up(task, result.message)
            elif result.outcome != "ok":
                tuner.record(task, finalist, result)
        if times := {c: r.times_us for c, r in results.items() if r.outcome == "ok"}:
            job.best, job.times_us = min(times.items(), key=lambda pair: statistics.median(pair[1]))
        else:
            job.take_logged(self.run, tuner.guess)

    def _tune_inside(
        self, tuner: Tuner, job: NetworkJob, trials: float, until: float
    ) -> NetworkTuner:
        """A network with ranges is timed at several sizes in turn, the highest last."""
        program = job.program
        shapes = probe_shapes(program, {key: x.best for key, x in tuner.scheduler.progress.items()})
        weights = tuner.workers.ray.put(program.constants)
        for number, (sizes, keys, weight) in enumerate(shapes):
            if number < len(shapes) - 1 and self.run.elapsed > until:
                continue
            left = sum(shape.weight for shape in shapes[number:]) / weight
            assert job.chosen is not None
            inputs = job.fused.samples
            if sizes:
                made_up = network_inputs(program.at(sizes), with_caches=False)
                inputs = program.size_rules.with_readings(made_up, sizes)
            inside = NetworkTuner(tuner, program, job.chosen, sizes, inputs, weights)
            self._inside, now = (job, inside), self.run.elapsed
            more, seconds = (trials - tuner.started) / left, (until - now) / left
            inside.improve(keys, tuner.started + more, now + seconds)
            job.chosen = inside.chosen
        return inside

    def _time_whole(self, tuner: Tuner, job: NetworkJob, inside: NetworkTuner) -> None:
        if self._is_remote and not job.program.size_rules.has_phases:  # It runs at fixed sizes.
            at = partial(NetworkTuner, tuner, job.program, inside.chosen, weights=inside.weights)
            every = (comparison.samples for comparison in job.comparisons)
            job.outputs = [at(sizes_for(job.program, x), x).outputs() for x in every]
        job.after_us, job.before_us = inside.against_defaults()
        if job.after_us:
            self.run.database.add_choice(job.program, inside.chosen, job.after_us)
        self._inside = None

    def stop_early(self) -> None:
        run = self.run
        if self._inside is not None:
            job, inside = self._inside
            job.chosen = inside.chosen
            if inside.times_us and inside.sizes == job.program.highest_sizes:
                job.after_us = inside.times_us
                run.database.add_choice(job.program, inside.chosen, job.after_us)
        for job in self.networks:
            if job.chosen is None:
                job.choose(
                    run, run.database.choose(job.program, self._spaces(job), Space.candidate)
                )
        for single in self.singles:
            if single.best is None:
                single.take_logged(run)

    def describe(self, task: Task, launch: Launch) -> TaskReport:
        space, database = self.run.space(task.definition), self.run.database
        alone = {
            r.kernel: r.times_us for r in database.trials(task.definition) if database.counts(r)
        }
        before, after = (
            alone.get(x.spec.digest, ()) for x in map(space.candidate, (None, launch.schedule))
        )
        return TaskReport(
            task.name,
            task.weight,
            len(alone),
            statistics.median(before) if before else None,
            statistics.median(after) if after else None,
            str(launch.schedule),
            spread_of(before),
            spread_of(after),
            task.key,
            tuple((r.schedule.sketch, r.latency_us) for _, r in database.baselines(space)),
        )
