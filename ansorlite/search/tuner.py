"""The tuning loop: searching, compiling, measuring and learning all go on at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ansorlite.compiler.choosing import by_speed, counts, measured
from ansorlite.compiler.relatives import borrowed
from ansorlite.compiler.report import Trial
from ansorlite.compiler.untuned import first_choice
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.workers import Workers
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.search.evolution import Evolution
from ansorlite.search.options import Options
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.scheduler import TaskScheduler
from ansorlite.tasks.task import Task

ROUND = 8
_FIRST_QUEUE, _QUEUE = 320, 96
_HINTS = 4
_LESSONS = 128  # Of a log's trials for a task, the model sees the fastest and as many others.
_DEFAULT_PATIENCE = 4.0  # Every task needs one kernel, however slow the machine is to build it.


class Tuner:
    def __init__(
        self,
        tasks: Sequence[Task],
        spaces: Mapping[Definition, Space],
        workers: Workers,
        log: Log,
        options: Options,
        *,
        cold: bool = False,
        fusions: Mapping[str, tuple[str, str]] | None = None,
    ) -> None:
        """`cold` says that kernels will find their weights in memory and not in the cache."""
        self.tasks, self.workers, self.log, self.options = tasks, workers, log, options
        self.model = options.model_for(workers.target)
        self.cold = "inputs" if log.flushed else "weights" if cold else "nothing"
        self.searches = {
            t.key: Evolution(spaces[t.definition], self.model, options.seed) for t in tasks
        }
        self.scheduler = TaskScheduler(tasks, options.scheduler, options.early_stopping, fusions)
        self.history: list[Trial] = []
        self.started = 0
        self.stage = "searching"
        self._trainer = ThreadPoolExecutor(1, "cost model")
        self._training: Future[None] | None = None
        for task in tasks:
            self._resume(task)
        self.model.retrain()

    def _resume(self, task: Task) -> None:
        """Records of this generator, GPU and toolchain are results; any others are only hints."""
        search = self.searches[task.key]
        target = self.workers.target
        records = [r for r in self.log.trials.get(task.key, ()) if counts(r, self.log, target)]
        fastest = by_speed(self.log, search.space)
        sample = fastest[:_HINTS] + records[-_HINTS:]
        spread = records[:: len(records) // _LESSONS + 1]
        lessons = {record.kernel for record in fastest[:_LESSONS] + spread}
        current = all(
            search.space.candidate(record.schedule).spec.digest == record.kernel
            for record in sample
            if counts(record, self.log, target)
        )
        for record in records:
            if current or search.space.candidate(record.schedule).spec.digest == record.kernel:
                search.exclude(record.schedule, record.kernel)
                self.scheduler.observe(task.key, record.latency_us)
                if record.kernel in lessons:
                    search.observe(search.space.candidate(record.schedule), record.latency_us)
        search.suggest(record.schedule for record in fastest[:_HINTS])

    def search(self, trials: float, until: float) -> None:
        """Go on until that many trials have ended, or the run is `until` seconds old."""
        while self.options.elapsed < until:
            has_offered = self.is_hungry and self.offer(trials)
            if not has_offered and not self.workers.unfinished:
                return
            self.advance(0.0 if has_offered else 0.05)

    @property
    def is_hungry(self) -> bool:
        """One round beyond the workers' own queues covers the time that the next search takes.

        At first the GPU's queue may grow long: its actor starts later than the compilers.
        """
        queue = _FIRST_QUEUE if self.started < _FIRST_QUEUE else _QUEUE
        return self.workers.builders.room > -ROUND and self.workers.runners.unfinished < queue

    def offer(self, trials: float) -> bool:
        """Start a round, if a task wants one. A small budget is not spent before results come."""
        few, sweep = self.options.trial_limit / 8, ROUND * len(self.tasks)
        if self.started >= trials or self.started - len(self.history) >= max(few, sweep / 2):
            return False
        if (task := self.scheduler.pick()) is None:
            return False
        if few <= ROUND and self._training is not None:
            self._training.result()
        search = self.searches[task.key]
        near = borrowed(self.log, search.space)
        search.suggest(near[:1])
        search.adopt(near)
        candidates = search.propose(int(min(ROUND, trials - self.started)))
        self.scheduler.grant(task.key, len(candidates))
        for candidate in candidates:
            self.attempt(task, candidate)
        return True

    def attempt(
        self, task: Task, candidate: Candidate, then: Callable[[], None] = lambda: None
    ) -> None:
        """Start a trial of a candidate that the task's search has let go of."""
        is_first = not self.scheduler.progress[task.key].curve
        self.started += 1

        def ended(result: Measurement) -> None:
            record = self.record(task, candidate, result)
            self.searches[task.key].observe(candidate, record.latency_us)
            self.scheduler.observe(task.key, record.latency_us)
            facts = result.outcome, record.latency_us, self.options.elapsed, result.message
            self.history.append(Trial(task.name, str(candidate.schedule), *facts))
            then()

        patience = _DEFAULT_PATIENCE if is_first else 1.0
        self.workers.trial(
            task.definition, candidate.spec, ended, cold=self.cold, patience=patience
        )

    def record(self, task: Task, candidate: Candidate, result: Measurement) -> Record:
        where = self.workers.target.name, toolchain(), candidate.spec.digest
        facts = result.outcome, result.times_us, result.message
        record = Record(task.definition, candidate.schedule, *(*where, *facts, self.log.flushed))
        self.log.append(record)
        return record

    def advance(self, seconds: float = 0.05) -> None:
        self.workers.advance(seconds)
        self.learn()
        total = self.scheduler.latency
        latency = total if math.isfinite(total) else None
        self.options.tell(self.stage, len(self.history), latency, measured=True)

    def learn(self) -> None:
        if self._training is not None and self._training.done():
            self._training.result()
            self._training = None
        if self._training is None and self.model.is_stale:
            self._training = self._trainer.submit(self.model.retrain)

    def wait(self, done: Callable[[], object]) -> None:
        while not done():
            self.advance()

    def guess(self, space: Space) -> Candidate:
        return first_choice(self.model, self.log, space)

    def finalists(self, task: Task, count: int) -> list[Candidate]:
        fastest = measured(self.log, self.searches[task.key].space)
        return [candidate for _, (candidate, _) in zip(range(count), fastest, strict=False)]

    def close(self) -> None:
        self._trainer.shutdown()
