"""The runner for a GPU: trials of each task alone, and then contests inside each network."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from ansorlite.compiler.database import Choice
from ansorlite.inspection.report import TaskReport
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.pool import UNPREPARED
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.workers import Workers
from ansorlite.plan.plan import Launch
from ansorlite.plan.records import spread_of
from ansorlite.runtime.sizes import sizes_for
from ansorlite.search.baselines import try_libraries
from ansorlite.search.budget import Budget
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.jobs import NetworkJob, TaskJob, merge_tasks
from ansorlite.search.probe_shapes import mixes_of, probe_shapes
from ansorlite.search.run import Run
from ansorlite.search.runner import Runner
from ansorlite.search.tuner import CONTEST_DEPTH, PATIENCE, Tuner
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.scheduler import Offer
from ansorlite.tasks.task import Task, optional_tasks

#: Of the trials and of the time, before the contests inside the networks. A network with ranges has
#: many sizes to visit. Where only time is limited, the search goes on beside the contests.
_SEARCH_SHARE, _RANGED_SEARCH_SHARE, _OVERLAPPED_SHARE = 0.72, 0.5, 0.45
_FINALISTS = 8


class MeasuringRunner(Runner):
    measures = True

    def __init__(self, run: Run, jobs: Sequence[TaskJob | NetworkJob], *, is_remote: bool) -> None:
        """If it `is_remote`, this process has no GPU to run the result on."""
        super().__init__(run, jobs)
        self._is_remote, self._needed = is_remote, list(self.tasks)
        keys = {task.key for task in self.tasks}
        others = (task for job in self.networks for task in optional_tasks(job.program))
        self.tasks += merge_tasks([task for task in others if task.key not in keys])
        offers = {Offer.of(j.program, x) for j in self.networks for x in j.program.alternatives}
        #: By the key of each task that only alternatives have, those alternatives.
        self._optional = {
            task.key: [offer for offer in offers if task.key in offer.new]
            for task in self.tasks[len(keys) :]
        }
        #: The network inside which choices are being made.
        self._inside: tuple[NetworkJob, NetworkTuner] | None = None

    def search(self, workers: Workers, budget: Budget) -> None:
        run, programs = self.run, [job.program for job in self.networks]
        weights = (sum(w.nbytes for w in program.constants.values()) for program in programs)
        cold = any(2 * size > workers.target.l2_bytes for size in weights)
        mixes = [mix for program in programs for mix in mixes_of(program)]
        share = _RANGED_SEARCH_SHARE if mixes else _SEARCH_SHARE
        share = 1.0 if not programs else _OVERLAPPED_SHARE if self._overlaps else share
        # Before new trials make another GPU's choice give way to kernels that were timed alone.
        earlier = [
            run.database.network_choice(job.program, self._spaces(job)) for job in self.networks
        ]
        with closing(
            Tuner(self.tasks, workers, run, cold=cold, optional=self._optional, mixes=mixes)
        ) as tuner:
            try_libraries(tuner)
            tuner.prepare(budget)
            self._search_alone(tuner, budget, share)
            for task in self._needed:
                tuner.rescue(task)
            for single in self.singles:
                self._time_finalists(tuner, single)
            tuner.stage, workers.gpu_workers.depth = "choosing inside the network", CONTEST_DEPTH
            tuner.last_call = budget.last_call
            for number, (job, choice) in enumerate(zip(self.networks, earlier, strict=True)):
                job.choose(run, choice or self._best_alone(tuner, job))
                left, now, until = len(self.networks) - number, run.elapsed, budget.search_ends()
                trials = tuner.started + (run.settings.trial_limit - tuner.started) / left
                inside = self._tune_inside(tuner, job, trials, now + (until - now) / left)
                if left == 1:
                    tuner.abandon()
                # Kernels that only other sizes call, or that load an address, are still to build.
                tuner.binaries_of(launch.spec for launch in job.plan(run).launches)
                self._time_whole(tuner, job, inside, is_late=now > until)

    @property
    def _overlaps(self) -> bool:
        return self.run.settings.trials is None

    def _search_alone(self, tuner: Tuner, budget: Budget, share: float) -> None:
        """Its time goes beyond its share, if need be, until every task has had a trial."""
        settings, spent = self.run.settings, min(self.run.elapsed, budget.search_ends())
        usual = spent + (budget.search_ends() - spent) * share

        def until() -> float:
            untried = tuner.untried if self.networks else 0
            return budget.search_ends(untried) if untried else usual

        trials = settings.trial_limit * share
        tuner.search(math.ceil(trials) if settings.trials else trials, until)

    def _best_alone(self, tuner: Tuner, job: NetworkJob) -> Choice:
        """The guesses for tasks without a result are compiled together, to see if they spill."""
        choose = partial(self.run.database.choose, job.program, self._spaces(job))
        tuner.binaries_of((c.spec for c in choose(tuner.first_choice).candidates), PATIENCE)
        return choose(tuner.guess)

    def _spaces(self, job: NetworkJob) -> dict[Definition, Space]:
        return {definition: self.run.space(definition) for definition in job.program.weights}

    def _time_finalists(self, tuner: Tuner, job: TaskJob) -> None:
        """The best of many noisy times is too low, so the finalists get a longer, fresh timing."""
        tuner.abandon()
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
            if self._overlaps:
                tuner.meanwhile = {key for shape in shapes[number:] for key in shape.keys}
            inside.improve(keys, tuner.started + more, now + seconds, with_tracks=not number)
            tuner.meanwhile = ()
            job.chosen = inside.chosen
        return inside

    def _time_whole(
        self, tuner: Tuner, job: NetworkJob, inside: NetworkTuner, *, is_late: bool
    ) -> None:
        if self._is_remote and not job.program.size_rules.has_phases:  # It runs at fixed sizes.
            at = partial(NetworkTuner, tuner, job.program, inside.chosen, weights=inside.weights)
            every = (comparison.samples for comparison in job.comparisons)
            job.outputs = [at(sizes_for(job.program, x), x).outputs() for x in every]
        job.after_us, job.before_us = inside.against_defaults(is_late=is_late)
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
