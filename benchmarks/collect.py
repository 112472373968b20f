"""Measure schedules of the training tasks, as data for the cost model. Resumes from its log."""

from __future__ import annotations

import argparse
from contextlib import closing
from pathlib import Path
from random import Random

from ansorlite.cli.display import live_progress
from ansorlite.compiler.machine import machine_for
from ansorlite.measure.workers import hired
from ansorlite.plan.log import Log
from ansorlite.search.options import Options
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Space
from benchmarks import corpus

_BATCH = 48  # Tasks that are tuned together.


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--tasks", type=int, default=336)
    parser.add_argument("--trials", type=int, default=48, help="for each task; a third are random")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args(arguments)
    machine, log = machine_for(given.device, None), Log(given.log)
    if not machine.has_gpu:
        raise SystemExit("collecting needs a CUDA GPU")
    log.check_writable()
    tasks = corpus.training_tasks(given.tasks)
    with hired(machine.target, machine.gpus(given.device)) as workers, live_progress() as progress:
        options = Options(seconds=given.seconds, scheduler="round-robin", progress=progress)
        for first in range(0, len(tasks), _BATCH):
            batch = [t for t in tasks[first:][:_BATCH] if len(log.trials[t.key]) < given.trials]
            if not batch or options.elapsed > given.seconds:
                continue
            spaces = {
                t.definition: Space(t.definition, machine.target, chained=True) for t in batch
            }
            wanted = sum(given.trials - len(log.trials[task.key]) for task in batch)
            cold = first // _BATCH % 2 == 0  # Networks have weights inside the cache, or outside.
            with closing(Tuner(batch, spaces, workers, log, options, cold=cold)) as tuner:
                for key, search in tuner.searches.items():
                    random = Random(key)
                    draws = (search.space.sample(random) for _ in range(given.trials // 3))
                    search.suggest(candidate.schedule for candidate in draws)
                tuner.search(wanted, given.seconds)


if __name__ == "__main__":
    main()
