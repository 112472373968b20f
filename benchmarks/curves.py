"""How near each kind of search comes to the best, trial by trial, from recorded measurements."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

import numpy as np

import ansorlite as al
from ansorlite.cost_model.examples import Array
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.search.options import ROUND
from ansorlite.tasks.scheduler import STRATEGIES, TaskScheduler
from benchmarks import networks, search
from benchmarks.cost_model import MEASUREMENTS

DOCS = Path(__file__).parent.parent / "docs"
_SEEDS, _TRIALS_A_TASK = 5, 48
#: For each kind of search, a row for each run: its time over the best after each trial.
Curves = Mapping[str, Array]


def replayed(
    tasks: Sequence[al.Task], log: Log, strategy: str, seed: int, trials: int
) -> list[float]:
    """A task's trials are its recorded ones, in an order that depends only on the seed."""
    waiting = {task.key: [record.latency_us for record in log.trials[task.key]] for task in tasks}
    for key, times in waiting.items():
        Random(f"{seed} {key}").shuffle(times)
    least = sum(task.weight * min(filter(None, waiting[task.key])) for task in tasks)
    scheduler, curve = TaskScheduler(tasks, strategy), list[float]()
    while len(curve) < trials and (task := scheduler.pick()):
        times, waiting[task.key] = waiting[task.key][:ROUND], waiting[task.key][ROUND:]
        scheduler.grant(task.key, len(times))
        for time in times:
            scheduler.observe(task.key, time)
            curve.append(scheduler.latency / least)
    return (curve + curve[-1:] * trials)[:trials]


def of_schedulers(tasks: Sequence[al.Task], log: Log) -> Curves:
    trials = _TRIALS_A_TASK * len(tasks)
    return {
        strategy: np.array([replayed(tasks, log, strategy, seed, trials) for seed in range(_SEEDS)])
        for strategy in STRATEGIES
    }


def of_searches(logs: Mapping[str, Log]) -> Curves:
    """Of the runs of `benchmarks.search`, on the tasks that they all have: a row for each seed."""
    keys = set.intersection(*({*log.trials} for log in logs.values()))

    def falling(records: Sequence[Record]) -> Array:
        return np.minimum.accumulate([record.latency_us or math.inf for record in records])

    best = {key: min(falling(log.trials[key])[-1] for log in logs.values()) for key in keys}

    def row(log: Log) -> Array:
        length = min(len(log.trials[key]) for key in keys)
        return _mean([falling(log.trials[key])[:length] / best[key] for key in keys])

    found = {}
    for arm in (name for name in search.ARMS if name != "reference"):
        rows = [row(log) for name, log in logs.items() if name.startswith(f"{arm}-")]
        found[arm] = np.array([each[: min(map(len, rows))] for each in rows])
    return found


def _mean(ratios: Sequence[Array] | Array) -> Array:
    return np.asarray(np.exp(np.log(ratios).mean(0)))


def trials_to_come_within(runs: Array, share: float) -> int | None:
    """For the geometric mean of the runs. None if it never does."""
    near = np.flatnonzero(_mean(runs) <= 1 + share)
    return int(near[0]) + 1 if len(near) else None


def chart(panels: Mapping[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(2.8 * columns, 6), 2.4 * rows + 0.6), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharey=True)
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=False):
        for name, runs in curves.items():
            trials = np.arange(1, runs.shape[1] + 1)
            axes.plot(trials, _mean(runs), label=name)
            axes.fill_between(trials, runs.min(0), runs.max(0), alpha=0.2)
        axes.axhline(1.05, color="black", linewidth=0.6, linestyle=":")
        axes.set(ylim=(1, 1.25), xlim=(0, None))
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("trials", fontsize=10)
    figure.supylabel("time over the best recorded", fontsize=10)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="of benchmarks.search; else replay schedulers")
    if folder := parser.parse_args(arguments).folder:
        name, panels = "searches", {"held-out tasks": of_searches(search.logs_in(folder))}
    else:
        name, panels, log = "schedulers", {}, Log(MEASUREMENTS)
        for workload in networks.WORKLOADS:
            file, inputs = networks.exported(workload)
            tasks = al.extract_tasks(file, inputs=inputs, precision="fp16")
            panels[f"{workload}, replayed"] = of_schedulers(tasks, log)
    chart(panels, DOCS / f"{name}.png")
    for title, curves in panels.items():
        for share in 0.05, 0.03:
            counts = {kind: trials_to_come_within(runs, share) for kind, runs in curves.items()}
            print(f"{title}: trials to come within {share:.0%}: {counts}")


if __name__ == "__main__":
    main()
