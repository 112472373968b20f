"""Measure schedules of the training tasks, as data for the cost model. Resumes from its log."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from ansorlite.compiler.database import Database
from ansorlite.measure.workers import Workers, worker_pool
from ansorlite.plan.log import Log
from ansorlite.runtime.machine import machine_for
from ansorlite.search.run import Run
from ansorlite.search.settings import Settings
from ansorlite.search.tuner import Tuner
from ansorlite.tasks.task import Task
from benchmarks import corpus, pooled

_BATCH = 48  # Tasks that are tuned together.


def searches(
    tasks: Sequence[Task], trials: int, workers: Workers, log: Log
) -> Iterator[tuple[Tuner, int]]:
    """Tuners and their trials.

    A quarter of the trials turn one knob of the default schedule, and an eighth are random.
    Batches alternate: lone kernels, then kernels as in a network with large weights.
    """
    for first in range(0, len(tasks), _BATCH):
        if not (batch := [t for t in tasks[first:][:_BATCH] if len(log.trials[t.key]) < trials]):
            continue
        chained = first // _BATCH % 2 == 1
        run = Run(
            Settings(task_scheduler="round-robin"), Database(workers.target, log), chained=chained
        )
        tuner = Tuner(batch, workers, run, cold=chained)
        for key, search in tuner.searches.items():
            random = Random(key)
            near = search.space.candidate().neighbours()
            search.suggest(random.sample(near, min(trials // 4, len(near))))
            search.suggest(search.space.sample(random).schedule for _ in range(trials // 8))
        print(f"from task {first} of {len(tasks)}", flush=True)
        yield tuner, sum(trials - len(log.trials[task.key]) for task in batch)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--tasks", type=int, default=336)
    parser.add_argument("--trials", type=int, default=32, help="for each task")
    parser.add_argument("--precisions", nargs="+", help="only the products of these, such as tf32")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args(arguments)
    machine, log = machine_for(given.device, None), Log(given.log)
    if not machine.has_gpu:
        raise SystemExit("collecting needs a CUDA GPU")
    log.check_writable()
    deadline, tasks = time.monotonic() + given.seconds, corpus.training_tasks(given.tasks)
    if given.precisions:
        tasks = [task for task in tasks if corpus.is_product_in(given.precisions, task)]
    with worker_pool(machine.target, machine.gpus(given.device)) as workers:
        pooled.search_all(workers, searches(tasks, given.trials, workers, log), deadline)


if __name__ == "__main__":
    main()
