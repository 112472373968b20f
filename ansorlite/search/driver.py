"""The one driver of tuning: for a task, a network, or several that share workers and a budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ansorlite.compiler.collector import sparing_older_objects
from ansorlite.compiler.comparison import Agreement
from ansorlite.compiler.database import Database
from ansorlite.compiler.headers import header_of
from ansorlite.compiler.importing import Fused, import_whole
from ansorlite.compiler.network import Network
from ansorlite.compiler.parallel import Ahead, checkers_for
from ansorlite.compiler.partitioning import Parts, partition_network
from ansorlite.compiler.pipeline import Pipeline
from ansorlite.compiler.sampling import with_working_samples
from ansorlite.compiler.untuned import warm_up_compiler
from ansorlite.errors import Interrupted
from ansorlite.inspection.progress import listening
from ansorlite.inspection.report import Report, join_reports
from ansorlite.measure.repeats import MOST_SECONDS
from ansorlite.measure.workers import Workers, worker_pool
from ansorlite.model.kernel import Kernel
from ansorlite.model.model import Model
from ansorlite.plan.log import Log
from ansorlite.runtime.executables import Planned
from ansorlite.runtime.machine import Machine
from ansorlite.runtime.shortage import memory_for
from ansorlite.runtime.sizes import sizes_for
from ansorlite.search import signals
from ansorlite.search.budget import REPEATS_SHARE, Budget
from ansorlite.search.environment import environment_for
from ansorlite.search.head_start import head_start
from ansorlite.search.jobs import NetworkJob, TaskJob
from ansorlite.search.run import Run
from ansorlite.search.runner import Runner
from ansorlite.search.settings import Settings
from ansorlite.tasks.task import Task

CHECKING = "checking the network"
#: The search waits this long for a network's reference, and then begins without it.
_REFERENCE_SECONDS = 0.5

#: A task, a network, or a network that is partitioned with onnxruntime.
Subject = Task | Fused | Parts


def subject_of(network: Network) -> Fused | Parts:
    return partition_network(network) or import_whole(network)


@dataclass(frozen=True)
class Outcome:
    run: Run
    machine: Machine
    measured: bool
    #: A kernel for each task and a model for each network. After a signal, they are built now.
    results: Callable[[], list[Kernel | Model]]
    #: The same for saving at once: after a signal, a model's kernels are checked when it is loaded.
    drafts: Callable[[], list[Kernel | Model]]
    #: The signal that cut the run short, if one did.
    signal: int | None = None


def tune(read_subjects: Callable[[], Sequence[Subject]], settings: Settings) -> Outcome:
    """Reading counts against the budget. A signal before the first trial raises `Interrupted`."""
    began, log = time.monotonic(), Log(settings.log, tasks=(), earlier=settings.load_log)
    with (
        signals.stoppable(),
        memory_for("tune"),
        sparing_older_objects(),
        log.rescuing(),
        environment_for(settings) as environment,
        listening(settings.progress) as listener,
        head_start(
            worker_pool(environment.machine.target, environment.gpus, settings.limits),
            _warm_up,
        ) as pool,
        ExitStack() as stack,
    ):
        machine = environment.machine
        database = Database(machine.target, log, bool(settings.flush_cache), settings.vendor)
        pipeline, run = (
            Pipeline(machine, database),
            Run(settings, database, listener=listener, began=began),
        )

        run.tell("reading the network")
        subjects = read_subjects()
        tunable = [each for subject in subjects for each in _tunable_in(subject)]
        run.chained = not any(isinstance(each, Task) for each in tunable)
        log.read({key for each in tunable for key in _task_keys(each)})
        environment.prepare(log)
        budget = _budget(run, tunable, machine, environment.cores)
        ahead = stack.enter_context(Ahead(machine, database, lambda *_: run.tell(CHECKING)))
        jobs = [TaskJob(x) if isinstance(x, Task) else _network_job(x, pipeline) for x in tunable]

        runner = environment.runner(run, jobs)
        closing = _Closing(subjects, jobs, runner, pipeline, ahead)
        try:
            if jobs:
                _search(runner, budget, ahead, pool)
            results = closing.results(compares=True)
            return Outcome(run, machine, runner.measures, lambda: results, lambda: results)
        except KeyboardInterrupt:
            if not run.history:
                raise Interrupted() from None
            runner.stop_early()
            return Outcome(
                run,
                machine,
                runner.measures,
                closing.results,
                closing.drafts,
                signals.received_signal(),
            )


def _tunable_in(subject: Subject) -> list[Task | Fused]:
    if isinstance(subject, Parts):
        return [part.sampled for part in subject.ours if isinstance(part.sampled, Fused)]
    return [subject]


def _task_keys(tunable: Task | Fused) -> set[str]:
    return {tunable.key} if isinstance(tunable, Task) else tunable.program.task_keys


def _network_job(fused: Fused, pipeline: Pipeline) -> NetworkJob:
    """A network's job, in the precision that its samples need."""
    fused = with_working_samples(fused, pipeline.machine.device.where)
    wide, comparisons = pipeline.with_comparisons(fused)
    pipeline.database.add_widened(fused.program, wide.network.widened)
    return NetworkJob(wide, comparisons)


def _warm_up(workers: Workers) -> None:
    for _ in workers.builders.workers:
        workers.call(warm_up_compiler, (workers.target,), lambda _: None)


def _budget(run: Run, tunable: Sequence[Task | Fused], machine: Machine, cores: int) -> Budget:
    """It warns if the time is too short."""
    networks = [each for each in tunable if isinstance(each, Fused)]
    definitions = {d for each in networks for d in each.program.weights}
    tasks = len(definitions) + len(tunable) - len(networks)
    checkers = checkers_for(machine, tasks) if machine.has_gpu else 0
    budget = Budget(run, [each.program for each in networks], tasks, cores, checkers)
    budget.warn_if_short([x.program.at(sizes_for(x.program, x.samples)) for x in networks])
    return budget


def _search(
    runner: Runner, budget: Budget, ahead: Ahead, pool: AbstractContextManager[Workers]
) -> None:
    """A network that is wrong by its formulas is refused as soon as its reference is there."""
    run = runner.run

    def start_checkers() -> None:
        """After the first trial, so as not to slow the workers' own start, if there will be one."""
        if run.history or budget.expected_trials < budget.tasks:
            run.checks = [check for check in run.checks if check is not start_checkers]
            ahead.start_checkers(budget.tasks)

    for job in runner.networks:
        job.check_formulas(_REFERENCE_SECONDS)
        run.checks.append(partial(job.check_formulas, 0.0))
    run.tell("starting workers")
    with pool as workers:
        run.binaries = workers.binaries
        run.checks.append(start_checkers)
        runner.search(workers, budget)


@dataclass(frozen=True)
class _Closing:
    """Turns the jobs' choices into what the user gets."""

    subjects: Sequence[Subject]
    jobs: Sequence[TaskJob | NetworkJob]
    runner: Runner
    pipeline: Pipeline
    ahead: Ahead

    def results(self, *, compares: bool = False) -> list[Kernel | Model]:
        run, machine = self.runner.run, self.pipeline.machine

        def model(job: NetworkJob) -> Model:
            if not compares:
                with Ahead(machine, run.database, lambda *_: None) as ahead:
                    return self._model(job, job.build(run, machine, ahead, self._seconds / 2))
            run.tell(CHECKING, latency_us=self._report(job).after_us, measured=self.runner.measures)
            planned = job.build(run, machine, self.ahead, self._seconds * 0.8)
            seconds = min(self._seconds * 0.2, MOST_SECONDS)
            is_late = run.elapsed > run.settings.time_limit
            return self._model(job, planned, job.compare(planned, seconds, is_late=is_late))

        return self._for_each_subject(model)

    def drafts(self) -> list[Kernel | Model]:
        run, machine = self.runner.run, self.pipeline.machine
        return self._for_each_subject(lambda job: self._model(job, job.draft(run, machine)))

    @property
    def _seconds(self) -> float:
        return self.runner.run.settings.time_limit * REPEATS_SHARE / len(self.jobs)

    def _report(self, job: NetworkJob) -> Report:
        runner = self.runner
        return job.report(runner.run, runner.tasks, runner.describe, runner.measures)

    def _model(
        self, job: NetworkJob, planned: Planned, agreement: Agreement | None = None
    ) -> Model:
        found = agreement or Agreement(None, Report.reference, "the run was interrupted")
        facts = {"error": found.error, "error_note": found.note, "reference": found.reference}
        report = replace(self._report(job), **facts)  # type: ignore[arg-type]
        return Model(planned, report, job.fused.network.state, header_of(job.fused.network))

    def _for_each_subject(self, model: Callable[[NetworkJob], Model]) -> list[Kernel | Model]:
        run, machine = self.runner.run, self.pipeline.machine
        for job in self.runner.networks:
            job.check_formulas(None)
        made = (
            model(j) if isinstance(j, NetworkJob) else j.kernel(run, machine, self._seconds)
            for j in self.jobs
        )
        return [
            self._join_parts(x, made) if isinstance(x, Parts) else next(made) for x in self.subjects
        ]

    def _join_parts(self, parts: Parts, made: Iterator[Any]) -> Model:
        numbers = (n for n, part in enumerate(parts.ours) if isinstance(part.sampled, Fused))
        tuned: dict[int, Model] = {number: next(made) for number in numbers}
        whole = parts.join(self.pipeline, {n: model.executable for n, model in tuned.items()})
        reports = [model.report for model in tuned.values() if model.report]
        return Model(
            whole,
            join_reports(reports) if reports else None,
            parts.network.state,
            header_of(parts.network),
        )
