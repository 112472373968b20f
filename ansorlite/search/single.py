"""Tuning one task."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from ansorlite.compiler.assembly import plan_of
from ansorlite.compiler.choosing import Guess, measured, preferences
from ansorlite.compiler.kernel import Kernel
from ansorlite.compiler.report import Trial
from ansorlite.cost_model.model import OwnModel
from ansorlite.errors import Interrupted, expect
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.measure.bench import Measurement
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import UNPREPARED
from ansorlite.measure.workers import hired
from ansorlite.plan.kernel import Binary
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.records import spread_of
from ansorlite.search.drafts import Draft
from ansorlite.search.options import ROUND, Options, opened_model
from ansorlite.search.predicted import Prediction, Predictor
from ansorlite.search.progress import Listener, listening
from ansorlite.search.rivals import try_libraries
from ansorlite.search.signals import stoppable
from ansorlite.search.site import Site, site_for
from ansorlite.search.steered import PolicyMaker
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate, OwnRule, Space
from ansorlite.tasks.task import Task

_FINALISTS = 8


@dataclass(frozen=True)
class _Found:
    candidate: Candidate
    times_us: Sequence[float] = ()
    predicted_us: float | None = None


def auto_schedule(
    task: Task,
    trials: int | None = 1000,
    *,
    seconds: float | None = None,
    log: PathLike | None = None,
    load_log: PathLike | None = None,
    seed: int = 0,
    early_stopping: int | None = None,
    trials_per_round: int = ROUND,
    flush_cache: bool = False,
    vendor: bool = False,
    build_timeout: float = Limits.build_timeout,
    run_timeout: float = Limits.run_timeout,
    compiler_mb: float = Limits.compiler_mb,
    workspace_mb: float = Limits.workspace_mb,
    cost_model: PathLike | OwnModel | None = None,
    rules: Sequence[OwnRule] = (),
    policy: PolicyMaker | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Listener | bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Kernel:
    """Search for the task's fastest kernel. `trials` counts new trials, on top of the log's."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    limits = Limits(build_timeout, run_timeout, compiler_mb, workspace_mb)
    options = Options(
        trials,
        seconds,
        seed,
        early_stopping=early_stopping,
        cost_model=opened_model(cost_model),
        limits=limits,
        trials_per_round=trials_per_round,
        rules=rules,
        policy=policy,
        on_trial=on_trial,
    )
    records = Log(log, flushed=bool(flush_cache), vendor=vendor, tasks={task.key}, earlier=load_log)
    with stoppable(), site_for(device, target, address) as site, listening(progress) as heard:
        options = replace(options, progress=heard)
        return schedule_all([task], site, records, options)[0]


def schedule_all(tasks: Sequence[Task], site: Site, log: Log, options: Options) -> list[Kernel]:
    """Tune distinct tasks for use on their own, with shared workers and one budget."""
    machine, target = site.machine, site.machine.target
    spaces = {t.definition: options.space_for(t.definition, target, chained=False) for t in tasks}
    found: dict[Task, _Found] = {}
    history: Sequence[Trial] = ()
    binaries: Mapping[str, Binary] = {}
    predictions: Mapping[Definition, Prediction] = {}

    def kernel_for(task: Task) -> Kernel:
        if guess := predictions.get(task.definition):
            found[task] = _Found(guess.candidate, (), guess.predicted_us)
        best = found.get(task) or _logged(log, spaces[task.definition], options, site.measures)
        plan = plan_of(Program.of(task.definition), target, [best.candidate])
        package = Draft(plan, machine, log, binaries, chained=False).built()
        # The last check may have put another kernel in its place.
        is_same = package.plan.launches[0].spec.digest == best.candidate.spec.digest
        times, predicted = (best.times_us, best.predicted_us) if is_same else ((), None)
        own = [trial for trial in history if trial.task == task.name]
        latency = statistics.median(times) if times else None
        return Kernel(package, machine, own, latency, predicted, spread_of(times))

    site.prepare(log)
    try:
        with hired(target, site.gpus, options.limits) as workers:
            binaries = workers.binaries
            if site.measures:
                with closing(Tuner(tasks, spaces, workers, log, options)) as tuner:
                    history = tuner.history
                    try_libraries(tuner)
                    tuner.search(options.trial_limit, options.time_limit)
                    for task in tasks:
                        tuner.rescue(task)
                    for task in tasks:
                        found[task] = _timed_again(tuner, task) or _logged(
                            log, spaces[task.definition], options, True, tuner.guess
                        )
            else:
                predictor = Predictor(machine, workers, log, options)
                history, predictions = predictor.history, predictor.found
                predictor.choose(tasks, spaces)
        return list(map(kernel_for, tasks))
    except KeyboardInterrupt:
        raise Interrupted(lambda: kernel_for(tasks[0]) if history else None) from None


def _logged(
    log: Log, space: Space, options: Options, measures: bool, guess: Guess | None = None
) -> _Found:
    """The best that the log knows, without timing anything."""
    for candidate, record in measured(log, space):
        if not options.limits.excess(candidate.spec):
            return _Found(candidate, record.times_us if measures else ())
    return _Found(options.within_limits(space, next(preferences(log, space, guess))))


def _timed_again(tuner: Tuner, task: Task) -> _Found | None:
    """The best of many noisy times is too low, so the finalists get a longer, fresh timing."""
    tuner.workers.abandon()
    finalists = tuner.finalists(task, _FINALISTS)
    results: dict[Candidate, Measurement] = {}
    for finalist in finalists:
        keep = partial(results.__setitem__, finalist)
        tuner.workers.trial(task.definition, finalist.spec, keep, cold=tuner.cold, thorough=True)
    tuner.wait(lambda: len(results) == len(finalists))
    for finalist, result in results.items():
        if result.outcome == UNPREPARED:
            tuner.give_up(task, result.message)
        elif result.outcome != "ok":
            tuner.record(task, finalist, result)
    working = (_Found(c, r.times_us) for c, r in results.items() if r.outcome == "ok")
    return min(working, key=lambda found: statistics.median(found.times_us), default=None)
