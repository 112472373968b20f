"""Tuning one task."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial

from ansorlite.compiler.assembly import assemble, plan_of, spaces_of
from ansorlite.compiler.choosing import preferences
from ansorlite.compiler.kernel import Kernel
from ansorlite.compiler.machine import machine_for
from ansorlite.compiler.report import Status
from ansorlite.errors import expect
from ansorlite.ir.graph import Program
from ansorlite.measure.bench import Measurement
from ansorlite.measure.workers import hired
from ansorlite.plan.records import Log, PathLike
from ansorlite.search.options import Options
from ansorlite.search.predicted import Predictor
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate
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
    device: str | None = None,
    target: str | None = None,
    progress: Callable[[Status], None] | None = None,
) -> Kernel:
    """Search for the task's fastest kernel. `trials` counts new trials, on top of the log's."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    options = Options(trials, seconds, seed, early_stopping=early_stopping, progress=progress)
    machine, records, program = machine_for(device, target), Log(log), Program.of(task.definition)
    spaces = spaces_of(program, machine.target, chained=False)
    predicted_us = None
    times: dict[Candidate, float] = {}
    with hired(machine.target, machine.gpus(device)) as workers:
        if machine.has_gpu:
            records.check_writable()
            with closing(Tuner([task], spaces, workers, records, options)) as tuner:
                tuner.search(options.trial_limit, options.time_limit)
                times, history = _timed_again(tuner, task), tuner.history
            fallback = next(preferences(records, spaces[task.definition]))
            best = min(times, key=times.__getitem__, default=fallback)
        else:
            predictor = Predictor(machine, workers, records, options)
            (prediction,) = predictor.choose([task], spaces)
            best, predicted_us, history = (
                prediction.candidate,
                prediction.predicted_us,
                predictor.history,
            )
    plan = plan_of(program, machine.target, [best])
    package = assemble(plan, machine, records, workers.binaries, chained=False)
    return Kernel(package, machine, history, times.get(best), predicted_us)


def _timed_again(tuner: Tuner, task: Task) -> dict[Candidate, float]:
    """The best of many noisy times is too low, so the finalists get a longer, fresh timing."""
    tuner.workers.abandon()
    finalists = tuner.finalists(task, _FINALISTS)
    results: dict[Candidate, Measurement] = {}
    for finalist in finalists:
        keep = partial(results.__setitem__, finalist)
        tuner.workers.trial(task.definition, finalist.spec, keep, thorough=True)
    tuner.wait(lambda: len(results) == len(finalists))
    for finalist, result in results.items():
        if result.outcome != "ok":
            tuner.record(task, finalist, result)
    return {c: statistics.median(r.times_us) for c, r in results.items() if r.outcome == "ok"}
