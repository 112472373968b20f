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
from ansorlite.search.settings import ROUND
from ansorlite.tasks.scheduler import STRATEGIES, TaskScheduler
from benchmarks import examples, networks, search
from benchmarks.cost_model import MEASUREMENTS

DOCS = Path(__file__).parent.parent / "docs"
_SEEDS, _TRIALS_A_TASK = 5, 48
#: For each kind of search, a row for each run: its time over the best after each trial.
Curves = Mapping[str, Array]


def replay(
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
        strategy: np.array([replay(tasks, log, strategy, seed, trials) for seed in range(_SEEDS)])
        for strategy in STRATEGIES
    }


def of_searches(logs: Mapping[str, Log], baseline: str) -> tuple[int, Curves]:
    """The trained runs of `benchmarks.search` and a baseline's, with a row for each seed.

    They are compared on the tasks that both have finished, whose number comes first.
    """
    arms = {arm: search.ARMS[arm] for arm in ("trained", baseline)}
    runs = {
        name: [logs.get(f"{name}-{seed}", Log()) for seed in range(arm.seeds)]
        for name, arm in arms.items()
    }
    keys = [
        key
        for key in runs[baseline][0].trials
        if all(len(log.trials[key]) >= arms[arm].trials for arm in arms for log in runs[arm])
    ]

    def falling(records: Sequence[Record]) -> Array:
        return np.minimum.accumulate([record.latency_us or math.inf for record in records])

    best = {
        key: min(r.latency_us or math.inf for log in logs.values() for r in log.trials[key])
        for key in keys
    }

    def row(log: Log, trials: int) -> Array:
        return _mean([falling(log.trials[key][:trials]) / best[key] for key in keys])

    found = {a: np.array([row(log, arms[a].trials) for log in runs[a]]) for a in arms if keys}
    return len(keys), found


def _mean(ratios: Sequence[Array] | Array) -> Array:
    return np.asarray(np.exp(np.log(ratios).mean(0)))


def trials_to_come_within(runs: Array, share: float) -> int | None:
    """The trials until the runs' geometric mean is within `share`; None if never."""
    near = np.flatnonzero(_mean(runs) <= 1 + share)
    return int(near[0]) + 1 if len(near) else None


def chart(panels: Mapping[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(2.8 * columns, 6), 2.4 * rows + 0.6), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharey=True)
    colours: dict[str, str] = {}
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=False):
        is_new = not curves.keys() <= colours.keys()
        for name, runs in curves.items():
            trials = np.arange(1, runs.shape[1] + 1)
            colour = colours.setdefault(name, f"C{len(colours)}")
            axes.plot(trials, _mean(runs), color=colour, label=name)
            axes.fill_between(trials, runs.min(0), runs.max(0), color=colour, alpha=0.2, lw=0)
        axes.axhline(1.05, color="black", linewidth=0.6, linestyle=":")
        axes.set(ylim=(1, 1.25), xlim=(0, None))
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if is_new:
            axes.legend(frameon=False)
    figure.supxlabel("trials", fontsize=10)
    figure.supylabel("time over the best recorded", fontsize=10)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="of benchmarks.search; else replay schedulers")
    if folder := parser.parse_args(arguments).folder:
        name, logs = "searches", search.logs_in(folder)
        pairs = {baseline: of_searches(logs, baseline) for baseline in ("random", "cold")}
        panels = {f"against {x}, {n} tasks": both for x, (n, both) in pairs.items() if n > 1}
        if not panels:
            raise SystemExit(f"{folder} has too few tasks that two kinds of search have finished")
    else:
        name, panels, log = "schedulers", {}, Log(MEASUREMENTS)
        for workload in networks.BUILT_IN:
            example = examples.example(workload)
            tasks = al.extract_tasks(example.to_onnx(), inputs=example.inputs, precision="fp16")
            panels[f"{workload}, replayed"] = of_schedulers(tasks, log)
    chart(panels, DOCS / f"{name}.png")
    for title, curves in panels.items():
        for share in 0.05, 0.03:
            counts = {kind: trials_to_come_within(runs, share) for kind, runs in curves.items()}
            print(f"{title}: trials to come within {share:.0%}: {counts}")


if __name__ == "__main__":
    main()
