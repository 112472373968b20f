"""The last stage: choosing among each task's finalists by timing the whole network.

A kernel that wins alone may lose between its neighbours, with which it shares the cache and, by
dependent launch, the multiprocessors.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ansorlite.compiler.assembly import plan_of
from ansorlite.compiler.choosing import verdicts
from ansorlite.cost_model.model import describe
from ansorlite.ir.graph import Program
from ansorlite.measure.pool import Failure, Job, SetUp
from ansorlite.runtime.tensors import Array
from ansorlite.search.evolution import alternatives
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate
from ansorlite.tasks.task import Task

_FINALISTS = 12
_NEIGHBOURS = 8
_LEAST_GAIN = 0.0005
_MOST_PASSES = 12
#: These act on the kernels before and after, so timing a kernel alone says least about them.
_NEIGHBOURLY = ("overlap", "prefetch", "early_loads")

Version = list[Candidate]


class NetworkTuner:
    def __init__(
        self, tuner: Tuner, program: Program, chosen: Version, inputs: Mapping[str, Array]
    ) -> None:
        self.chosen, self._tuner, self._program = chosen, tuner, program
        plan = tuner.workers.ray.put(plan_of(program, tuner.workers.target, chosen))
        self._loaded = SetUp(program.key, "load_network", (plan, dict(inputs)))
        self._contested: set[str] = set()
        self._waiting: dict[str, int] = dict.fromkeys(tuner.searches, 0)

    def improve(self, trials: float, until: float) -> None:
        """Pass over the tasks, largest first. While one is timed, others' neighbours compile."""
        tuner = self._tuner
        progress = tuner.scheduler.progress
        tasks = sorted(tuner.tasks, key=lambda task: -task.weight * progress[task.key].best)
        challengers = {task.key: tuner.finalists(task, _FINALISTS) for task in tasks}
        for _ in range(_MOST_PASSES):
            for task in tasks:
                if not self._is_ready(task, until):
                    return
                self._contest(task, challengers[task.key])
                challengers[task.key] = self._neighbours(task, trials)

    def _is_ready(self, task: Task, until: float) -> bool:
        """Wait for the task's trials to end, unless time runs out first."""
        options = self._tuner.options
        self._tuner.wait(lambda: not self._waiting[task.key] or options.elapsed > until)
        return options.elapsed <= until

    def times(self, versions: Sequence[Version], rounds: int) -> list[list[float]] | None:
        """Each version's times, or None if one of them cannot run."""
        workers, results = self._tuner.workers, list[Any]()
        candidates = {c.spec.digest: c for version in versions for c in version}
        if not self._have_binaries(candidates.values()):
            return None
        kernels = {digest: (c.spec, workers.binaries[digest]) for digest, c in candidates.items()}
        digests = [[candidate.spec.digest for candidate in version] for version in versions]
        seconds = 6 * workers.limits.run_seconds
        job = Job(
            "time_networks", (digests, kernels, rounds), seconds, results.append, self._loaded
        )
        workers.runners.submit(job)
        self._tuner.wait(lambda: results)
        return None if isinstance(results[0], Failure) else results[0]

    def _have_binaries(self, candidates: Iterable[Candidate]) -> bool:
        workers, built = self._tuner.workers, list[Any]()
        missing = [c.spec for c in candidates if c.spec.digest not in workers.binaries]
        for spec in missing:
            workers.build(spec, built.append, urgent=True)
        self._tuner.wait(lambda: len(built) == len(missing))
        return not any(isinstance(result, Failure) for result in built)

    def _calls(self, task: Task) -> list[int]:
        return [
            n for n, call in enumerate(self._program.calls) if call.definition == task.definition
        ]

    def _contest(self, task: Task, challengers: Sequence[Candidate]) -> None:
        """A quick heat for all, and then a long one for the best few against the holder."""
        known = verdicts(self._tuner.log, task.definition, self._tuner.workers.target)
        calls = set(self._calls(task))
        versions = [
            [candidate if number in calls else held for number, held in enumerate(self.chosen)]
            for candidate in challengers
            if known.get(candidate.spec.digest) == "ok"
        ]
        self._contested.update(candidate.spec.digest for candidate in challengers)
        if len(versions) > 3:
            heat = map(statistics.median, self.times(versions, rounds=3) or ())
            versions = [
                v for _, v in sorted(zip(heat, versions, strict=False), key=lambda p: p[0])[:3]
            ]
        if versions and (final := self.times([self.chosen, *versions], rounds=11)):
            held, *others = map(statistics.median, final)
            if min(others) < held * (1 - _LEAST_GAIN):
                self.chosen = versions[others.index(min(others))]

    def _neighbours(self, task: Task, trials: float) -> list[Candidate]:
        """Schedules one knob away from the holder. Those never tried get their trial now."""
        tuner = self._tuner
        search, holder = tuner.searches[task.key], self.chosen[self._calls(task)[0]]
        changes = [(knob, value) for knob in holder.options for value in alternatives(holder, knob)]
        if not changes:
            return []
        near = [search.space.candidate(holder.schedule.changed(**{k: v})) for k, v in changes]
        predicted = tuner.model.predict_us([describe(candidate.nest) for candidate in near])
        order = sorted(
            range(len(near)), key=lambda n: (changes[n][0] not in _NEIGHBOURLY, predicted[n])
        )
        taken: list[Candidate] = []
        for candidate in (near[number] for number in order):
            if len(taken) == _NEIGHBOURS:
                break
            if candidate.spec.digest not in self._contested:
                taken.append(candidate)
                if tuner.started < trials and search.claim(candidate):
                    self._waiting[task.key] += 1
                    tuner.attempt(task, candidate, lambda: self._arrived(task))
        return taken

    def _arrived(self, task: Task) -> None:
        self._waiting[task.key] -= 1
