"""Searches of the held-out tasks: a long one as the reference, and short ones of several kinds.

Each run has a log in the folder, and resumes from it. A kernel is measured once, and any later
run that proposes it is given that result.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ansorlite.compiler.database import Database
from ansorlite.compiler.untuned import first_choice, unless_it_spills
from ansorlite.cost_model.model import CostModel
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.workers import Workers, worker_pool
from ansorlite.plan.kernel import KernelSpec, toolchain
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.runtime.machine import machine_for
from ansorlite.search.run import Run
from ansorlite.search.settings import Settings
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.task import Task
from benchmarks import corpus, pooled

SHORT = 32
_FINALISTS, _RETIMINGS = 8, 3


@dataclass(frozen=True)
class Arm:
    trials: int
    seeds: int = 5
    tasks: int = 20


ARMS = {
    "reference": Arm(1000, seeds=1),
    "trained": Arm(SHORT),
    "cold": Arm(48),
    "random": Arm(96, tasks=12),  # The first twelve held-out tasks have every kind.
}


class _Cold(Run):
    def new_cost_model(self) -> CostModel:
        return CostModel(self.settings.seed)


def logs_in(folder: Path) -> dict[str, Log]:
    """A folder's logs, by run. A compressed log can be read, but must be unpacked to resume it."""
    return {path.name.split(".")[0]: Log(path) for path in sorted(folder.glob("*.jsonl*"))}


class Remembering:
    """Workers that measure no kernel twice."""

    def __init__(self, workers: Workers, logs: Mapping[str, Log]) -> None:
        self._workers, self._waiting = workers, defaultdict[object, list[Any]](list)
        self._known = {
            (key, r.kernel): Measurement(r.outcome, r.times_us, r.message)
            for log in logs.values()
            for key, records in log.trials.items()
            for r in records
            if (r.gpu, r.toolchain) == (workers.target.name, toolchain())
        }
        self.measured = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._workers, name)

    def trial(
        self, definition: Definition, spec: KernelSpec, then: Callable[..., None], **how: Any
    ) -> None:
        def on_result(result: Measurement) -> None:
            self._known[key], self.measured = result, self.measured + 1
            for waiter in self._waiting.pop(key):
                waiter(result)

        if (key := (definition.key, spec.digest)) in self._known:
            return then(self._known[key])
        self._waiting[key].append(then)
        if len(self._waiting[key]) == 1:
            self._workers.trial(definition, spec, on_result, **how)


def draws(space: Space, seed: int, count: int) -> Iterator[Candidate]:
    """The default, and then distinct random schedules."""
    random, seen = Random(f"random {seed} {space.definition.key}"), set()
    for number in range(20 * count):
        candidate = space.sample(random) if number else space.candidate()
        if candidate.schedule not in seen:
            seen.add(candidate.schedule)
            yield candidate
        if len(seen) == count:
            return


def searches(
    name: str, tasks: Sequence[Task], workers: Any, folder: Path
) -> Iterator[tuple[Tuner, int]]:
    """Each task is searched on its own, as `auto_schedule` would with an empty log."""
    arm = ARMS[name]
    for task in tasks[: arm.tasks]:
        space = Space(task.definition, workers.target)
        for seed in range(arm.seeds):
            log = Log(folder / f"{name}-{seed}.jsonl", tasks={task.key})
            log.fastest.clear()
            if (lacking := arm.trials - len(log.trials[task.key])) <= 0:
                continue
            kind = Run if name in ("reference", "trained") else _Cold
            settings = Settings(
                trials={"cold": SHORT, "random": None}.get(name, arm.trials), seed=seed
            )
            tuner = Tuner([task], workers, kind(settings, Database(workers.target, log)))
            if name == "random":
                tuner.searches[task.key].suggest(
                    c.schedule for c in draws(space, seed, 3 * arm.trials)
                )
            yield tuner, lacking


def _fastest(records: Sequence[Record]) -> list[Record]:
    working = {record.kernel: record for record in records if record.latency_us}
    return sorted(working.values(), key=lambda record: record.latency_us)


def timed_afresh(task: Task, workers: Workers, logs: Mapping[str, Log]) -> dict[str, Any]:
    """The best that any run found, against what no trials and what each short run would pick."""
    space = Space(task.definition, workers.target)
    everything = [record for log in logs.values() for record in log.trials[task.key]]
    short = [log.trials[task.key] for name, log in logs.items() if name.startswith("trained")]
    guess = first_choice(CostModel.on(workers.target), space)
    groups = {
        "best": [space.candidate(r.schedule) for r in _fastest(everything)[:_FINALISTS]],
        "short": [space.candidate(_fastest(run[:SHORT])[0].schedule) for run in short if run],
        "no trials": [unless_it_spills(guess, space)],
        "default": [space.candidate()],
    }
    specs = {c.spec.digest: c.spec for group in groups.values() for c in group}
    results: dict[str, list[Measurement]] = {digest: [] for digest in specs}
    for digest in list(specs) * _RETIMINGS:
        workers.trial(task.definition, specs[digest], results[digest].append, thorough=True)
    while workers.unfinished:
        workers.advance()
    times = {d: [t for result in each for t in result.times_us] for d, each in results.items()}
    us = {digest: round(statistics.median(each), 3) for digest, each in times.items() if each}
    found = {name: [us.get(c.spec.digest) for c in group] for name, group in groups.items()}
    return found | {"best": min(us.values()), "card": workers.target.name}


def losses(tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """The geometric mean of each kind of pick's fresh times over the best."""
    ratios = {
        pick: [(us or math.inf) / row["best"] for row in tasks.values() for us in row[pick]]
        for pick in ("default", "no trials", "short")
    }
    return {pick: round(statistics.geometric_mean(x), 3) for pick, x in ratios.items() if x}


def _busy_seconds(workers: Workers) -> float:
    return sum(workers.ray.get([w.actor.busy_seconds.remote() for w in workers.builders.workers]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"any of {', '.join(ARMS)}; all by default")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=7200, help="of searching")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args(arguments)
    machine, tasks, folder = machine_for(given.device, None), corpus.held_out_tasks(), given.folder
    if unknown := set(given.arms) - set(ARMS):
        raise SystemExit(f"unknown arms {sorted(unknown)}; choose from {', '.join(ARMS)}")
    if not machine.has_gpu:
        raise SystemExit("the benchmarks need a CUDA GPU")
    if packed := sorted(folder.glob("*.jsonl.*")):
        raise SystemExit(f"unpack {packed[0]} and its like, to resume them")
    folder.mkdir(parents=True, exist_ok=True)
    path, deadline = folder / "results.json", time.monotonic() + given.seconds
    results = json.loads(path.read_text()) if path.exists() else {"rates": [], "tasks": {}}
    with worker_pool(machine.target, machine.gpus(given.device)) as workers:
        remembering = Remembering(workers, logs_in(folder))
        for name in given.arms or ARMS:
            busy, count, began = _busy_seconds(workers), remembering.measured, time.monotonic()
            pooled.search_all(workers, searches(name, tasks, remembering, folder), deadline)
            seconds, cores = time.monotonic() - began, len(workers.builders.workers)
            if count := remembering.measured - count:
                share = round((_busy_seconds(workers) - busy) / seconds / cores, 3)
                rate = {"trials": count, "seconds": round(seconds, 1), "cores": cores}
                results["rates"].append({"arm": name, **rate, "compilers_busy": share})
                print(results["rates"][-1], flush=True)
                path.write_text(json.dumps(results, indent=1) + "\n")
        workers.abandon()
        while workers.unfinished:
            workers.advance()
        logs = logs_in(folder)
        results["tasks"] = {task.name: timed_afresh(task, workers, logs) for task in tasks}
    path.write_text(json.dumps(results, indent=1) + "\n")
    print("times over the best:", losses(results["tasks"]))


if __name__ == "__main__":
    main()
