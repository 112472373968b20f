"""Tuning one task."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from ansorlite.compiler.assembly import assemble, plan_of
from ansorlite.compiler.choosing import preferences
from ansorlite.compiler.kernel import Kernel
from ansorlite.compiler.report import Status
from ansorlite.cost_model.trained import Trained
from ansorlite.errors import expect
from ansorlite.ir.graph import Program
from ansorlite.measure.bench import Measurement
from ansorlite.measure.workers import hired
from ansorlite.plan.log import Log, PathLike
from ansorlite.search.options import Options
from ansorlite.search.predicted import Predictor
from ansorlite.search.site import Site, site_for
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.task import Task

_FINALISTS = 8


def auto_schedule(
    task: Task,
    trials: int | None = 1000,
    *,
    seconds: float | None = None,
    log: PathLike | None = None,
    seed: int = 0,
    early_stopping: int | None = None,
    flush_cache: bool = False,
    cost_model: PathLike | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Callable[[Status], None] | None = None,
) -> Kernel:
    """Search for the task's fastest kernel. `trials` counts new trials, on top of the log's."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    trained = None if cost_model is None else Trained.load(cost_model)
    options = Options(trials, seconds, seed, "gradient", early_stopping, progress, trained)
    records = Log(log, flushed=bool(flush_cache), tasks={task.key})
    with site_for(device, target, address) as site:
        return schedule_all([task], site, records, options)[0]


def schedule_all(tasks: Sequence[Task], site: Site, log: Log, options: Options) -> list[Kernel]:
    """Tune distinct tasks for use on their own, with shared workers and one budget."""
    machine = site.machine
    spaces = {task.definition: Space(task.definition, machine.target) for task in tasks}
    found: list[tuple[Candidate, float | None, float | None]] = []
    with hired(machine.target, site.gpus) as workers:
        if site.measures:
            log.check_writable()
            with closing(Tuner(tasks, spaces, workers, log, options)) as tuner:
                tuner.search(options.trial_limit, options.time_limit)
                for task in tasks:
                    times = _timed_again(tuner, task)
                    fallback = next(preferences(log, spaces[task.definition], tuner.guess))
                    best = min(times, key=times.__getitem__, default=fallback)
                    found.append((best, times.get(best), None))
            history = tuner.history
        else:
            predictor = Predictor(machine, workers, log, options)
            found = [(p.candidate, None, p.predicted_us) for p in predictor.choose(tasks, spaces)]
            history = predictor.history
    kernels = []
    for task, (best, *latencies) in zip(tasks, found, strict=True):
        plan = plan_of(Program.of(task.definition), machine.target, [best])
        package = assemble(plan, machine, log, workers.binaries, chained=False)
        own = [trial for trial in history if trial.task == task.name]
        kernels.append(Kernel(package, machine, own, *latencies))
    return kernels


def _timed_again(tuner: Tuner, task: Task) -> dict[Candidate, float]:
    """The best of many noisy times is too low, so the finalists get a longer, fresh timing."""
    tuner.workers.abandon()
    finalists = tuner.finalists(task, _FINALISTS)
    results: dict[Candidate, Measurement] = {}
    for finalist in finalists:
        keep = partial(results.__setitem__, finalist)
        tuner.workers.trial(task.definition, finalist.spec, keep, cold=tuner.cold, thorough=True)
    tuner.wait(lambda: len(results) == len(finalists))
    for finalist, result in results.items():
        if result.outcome != "ok":
            tuner.record(task, finalist, result)
    return {c: statistics.median(r.times_us) for c, r in results.items() if r.outcome == "ok"}
