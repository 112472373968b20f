"""The tuning loop: searching, compiling, measuring and learning all go on at once."""

from __future__ import annotations

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ansorlite.compiler.substitutes import first_working, warn_of_last_resort
from ansorlite.compiler.untuned import first_choice, unless_it_spills
from ansorlite.cost_model.examples import describe
from ansorlite.errors import Error, WrongAnswer
from ansorlite.inspection.report import Trial
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import UNPREPARED
from ansorlite.measure.workers import Workers
from ansorlite.plan.kernel import Binary, KernelSpec, toolchain
from ansorlite.plan.records import Record
from ansorlite.plan.schedule import Schedule
from ansorlite.search.budget import Budget
from ansorlite.search.leaders import find_leaders
from ansorlite.search.run import Run
from ansorlite.search.settings import ROUND
from ansorlite.sketches.space import Candidate, Space, is_own
from ansorlite.tasks.scheduler import WARM_UP, Offer, TaskScheduler
from ansorlite.tasks.task import Task

_FIRST_QUEUE, _QUEUE = 320, 96
#: The trials that a GPU's actor holds: more than it gets through while the driver proposes a round.
#: Beside contests inside a network it holds fewer, for a contest waits behind them.
GPU_DEPTH, CONTEST_DEPTH = 16, 5
_HINTS = 4
#: A task's default and the first choice; and the most of a run's trials that first rounds take.
_LEAST_WARM_UP, _WARM_UP_SHARE = 2, 0.25
_LESSONS = 128  # Of a log's trials for a task, the model sees the fastest and as many others.
PATIENCE = 4.0  # Every task needs one kernel, however slow the machine is to build it.


class Tuner:
    def __init__(
        self,
        tasks: Sequence[Task],
        workers: Workers,
        run: Run,
        *,
        cold: bool = False,
        optional: Mapping[str, Sequence[Offer]] | None = None,
        mixes: Sequence[Mapping[str, int]] = (),
    ) -> None:
        """`cold` says that kernels will find their weights in memory and not in the cache."""
        self.tasks, self.workers, self.run, self.database = tasks, workers, run, run.database
        self.model, settings = run.new_cost_model(), run.settings
        self.cold = "inputs" if run.database.flushed else "weights" if cold else "nothing"
        self.searches = {task.key: run.new_search(task.definition, self.model) for task in tasks}
        strategy = settings.task_scheduler, settings.early_stopping
        self.scheduler = TaskScheduler(tasks, *strategy, optional, mixes)
        #: The keys of the tasks whose right answers could not be computed.
        self.unprepared: set[str] = set()
        self.started = 0
        self._running = Counter[str]()
        self.stage = "searching"
        #: The keys of the tasks that are searched further whenever the driver waits for anything.
        self.meanwhile: Collection[str] = ()
        #: The run's age after which a new trial would end too late to be of use.
        self.last_call = math.inf
        self._guesses: dict[Definition, Schedule] = {}
        self._building: set[str] = set()
        workers.gpu_workers.depth = GPU_DEPTH
        self._trainer = ThreadPoolExecutor(1, "cost model")
        self._training: Future[None] | None = None
        for task in tasks:
            self._resume(task)
        self.model.retrain()

    def _resume(self, task: Task) -> None:
        """Records of this generator, GPU and toolchain are results; any others are only hints."""
        search = self.searches[task.key]
        records = [
            record
            for record in self.database.trials(task.definition)
            if self.database.counts(record) and not search.space.lacks_rule(record.schedule)
            if not (record.schedule.is_library or self.workers.limits.have_risen(record.message))
        ]
        fastest = self.database.by_speed(search.space)
        sample = fastest[:_HINTS] + records[-_HINTS:]
        spread = records[:: len(records) // _LESSONS + 1]
        lessons = {record.kernel for record in fastest[:_LESSONS] + spread}
        current = all(
            search.space.candidate(record.schedule).spec.digest == record.kernel
            for record in sample
            if self.database.counts(record)
        )
        for record in records:
            is_known = current and not is_own(record.schedule)
            if is_known or search.space.candidate(record.schedule).spec.digest == record.kernel:
                search.exclude(record.schedule, record.kernel)
                self.scheduler.observe(task.key, record.latency_us)
                if record.kernel in lessons:
                    search.observe(search.space.candidate(record.schedule), record.latency_us)
        search.suggest(record.schedule for record in fastest[:_HINTS])

    def prepare(self, budget: Budget) -> None:
        """With many tasks: predict which of them matter, and find each one's first schedules."""
        if len(self.tasks) < 2:
            return
        scheduler, defaults = self.scheduler, [s.space.candidate() for s in self.searches.values()]
        predicted = self.model.predict_us([describe(candidate.nest) for candidate in defaults])
        for key, time in zip(self.searches, predicted.tolist(), strict=True):
            scheduler.progress[key].predicted = time
        each = _WARM_UP_SHARE * budget.expected_trials / (len(self.tasks) - len(scheduler.optional))
        scheduler.warm_up = int(min(max(each, _LEAST_WARM_UP), WARM_UP))
        definitions = [task.definition for task in scheduler.by_share()]
        found = find_leaders(self.run, self.workers, definitions, math.inf)
        for definition, leaders in found.items():
            self.searches[definition.key].start_from(leaders)
            self._guesses[definition] = leaders[0]

    @property
    def untried(self) -> int:
        """How many of the tasks that are needed have had no trial yet."""
        states, optional = self.scheduler.progress, self.scheduler.optional
        needed = (state for key, state in states.items() if key not in optional)
        return sum(not (state.granted or state.exhausted) for state in needed)

    def search(
        self, trials: float, until: Callable[[], float], among: Collection[str] | None = None
    ) -> None:
        """Go on until that many trials have ended, or the run is `until()` seconds old."""
        while self.run.elapsed < until():
            has_offered = self.is_hungry and self.offer(trials, among)
            if not has_offered and not self.workers.unfinished:
                return
            self.advance(0.0 if has_offered else 0.05)

    @property
    def is_hungry(self) -> bool:
        """One round beyond the workers' own queues covers the time that the next search takes.

        At first the GPU's queue may grow long: its actor starts later than the compilers.
        """
        queue = _FIRST_QUEUE if self.started < _FIRST_QUEUE else _QUEUE
        return self.workers.builders.room > -ROUND and self.workers.gpu_workers.unfinished < queue

    def offer(self, trials: float, among: Collection[str] | None = None) -> bool:
        """Start a round, if a task wants one. A small budget is not spent before results come."""
        few, sweep = self.run.settings.trial_limit / 8, ROUND * len(self.tasks)
        if self.started >= trials or self.started - len(self.run.history) >= max(few, sweep / 2):
            return False
        if (task := self.scheduler.pick(among)) is None:
            return False
        if few <= ROUND and self._training is not None:
            self._training.result()
        search = self.searches[task.key]
        near = self.database.transfers(search.space)
        search.suggest(near[:1])
        search.adopt(near)
        count = min(self.run.settings.trials_per_round, trials - self.started)
        if self.scheduler.warm_up < WARM_UP:  # With so many tasks, each one's rounds start small.
            granted = self.scheduler.progress[task.key].granted
            count = min(count, max(granted, self.scheduler.warm_up))
        candidates = search.propose(int(count))
        self.scheduler.grant(task.key, len(candidates))
        for candidate in candidates:
            self.attempt(task, candidate)
        return True

    def attempt(
        self,
        task: Task,
        candidate: Candidate,
        then: Callable[[], None] = lambda: None,
        limits: Limits | None = None,
    ) -> None:
        """Start a trial of a candidate that the task's search has let go of."""
        is_first = limits is not None or not self.scheduler.progress[task.key].curve
        self.started += 1
        self._running[task.key] += 1

        def on_result(result: Measurement) -> None:
            self._running[task.key] -= 1
            if result.outcome == UNPREPARED:
                self.started -= 1
                self.give_up(task, result.message)
                then()
                return
            record = self.record(task, candidate, result)
            self.searches[task.key].observe(candidate, record.latency_us)
            self.scheduler.observe(task.key, record.latency_us)
            facts = result.outcome, record.latency_us, self.run.elapsed, result.message
            self.run.add_trial(Trial(task.name, str(candidate.schedule), *facts))
            then()

        patience = PATIENCE if is_first else 1.0
        self.workers.trial(
            task.definition,
            candidate.spec,
            on_result,
            cold=self.cold,
            patience=patience,
            limits=limits,
        )

    def give_up(self, task: Task, cause: str) -> None:
        """Stop tuning a task whose set-up failed. No kernel is to blame, so nothing is logged."""
        if task.key not in self.unprepared:
            warnings.warn(f"{task.name} cannot be tuned: its set-up failed: {cause}", stacklevel=2)
        self.unprepared.add(task.key)
        self.scheduler.grant(task.key, 0)

    def rescue(self, task: Task) -> None:
        """If all of a task's trials have failed, find a kernel that works, beyond the budget.

        That is done on the workers: such a kernel may well take its process down.
        """
        if not self._failures(task):
            return
        self.wait(lambda: not self._running[task.key] or not self._failures(task))
        if not (failures := self._failures(task)):
            return
        space = self.searches[task.key].space
        limits, last = self.workers.limits.relax(), [*failures.values()][-1]
        causes = Counter(record.outcome for record in failures.values()).most_common()
        problem = (
            f"all {len(failures)} trials of {task.name} failed "
            f"({', '.join(f'{count} {outcome}' for outcome, count in causes)}; "
            f"the last: {last.message})"
        )

        def works(drawn: Candidate) -> bool:
            """Whether the candidate passes its trial, or nothing can be tried any more."""
            candidate = self.run.within_limits(drawn)
            known = self._failures(task).get(candidate.spec.digest)
            if known is None or limits.have_risen(known.message):
                self.searches[task.key].exclude(candidate.schedule, candidate.spec.digest)
                self.attempt(task, candidate, limits=limits)
                self.wait(lambda: not self._running[task.key])
            return not self._failures(task)

        if found := first_working(space, (), works):
            if task.key not in self.unprepared:
                warn_of_last_resort(problem, space, self.run.within_limits(found).schedule)
            return
        kind = WrongAnswer if causes[0][0] == "wrong" else Error
        raise kind(f"{problem}, and so did its default schedule and others with looser limits")

    def _failures(self, task: Task) -> dict[str, Record]:
        """The latest record of each kernel, unless one of those works."""
        records = (r for r in self.database.trials(task.definition) if not r.schedule.is_library)
        latest = {r.kernel: r for r in records if self.database.is_local(r)}
        works = any(record.outcome == "ok" for record in latest.values())
        return {} if works or task.key in self.unprepared else latest

    def record(self, task: Task, candidate: Candidate, result: Measurement) -> Record:
        record = Record(
            task.definition,
            candidate.schedule,
            self.workers.target.name,
            toolchain(),
            candidate.spec.digest,
            result.outcome,
            result.times_us,
            result.message,
            self.database.flushed,
            task.workload,
        )
        self.database.log.append(record)
        return record

    def advance(self, seconds: float = 0.05) -> None:
        self.workers.advance(seconds)
        self.learn()
        total = self.scheduler.latency
        latency = total if math.isfinite(total) else None
        self.run.tell(self.stage, latency_us=latency, measured=True)

    def learn(self) -> None:
        if self._training is not None and self._training.done():
            self._training.result()
            self._training = None
        if self._training is None and self.model.is_stale:
            self._training = self._trainer.submit(self.model.retrain)

    def wait(self, done: Callable[[], object]) -> None:
        while not done():
            goes_on = self.meanwhile and self.run.elapsed < self.last_call
            has_offered = goes_on and self.is_hungry and self.offer(math.inf, self.meanwhile)
            self.advance(0.0 if has_offered else 0.05)

    def build_ahead(self, specs: Iterable[KernelSpec], patience: float = 1.0) -> None:
        """Start on those that are missing, ahead of the trials."""
        for spec in specs:
            if spec.digest not in self.workers.binaries and spec.digest not in self._building:
                self._building.add(spec.digest)
                self.workers.build(spec, partial(self._note_built, spec), patience, urgent=True)

    def _note_built(self, spec: KernelSpec, _: object) -> None:
        self._building.discard(spec.digest)

    def binaries_of(
        self, specs: Iterable[KernelSpec], patience: float = 1.0, until: float = math.inf
    ) -> dict[str, Binary]:
        """The binaries that can be built before the run is `until` seconds old, by digest."""
        wanted, built = {spec.digest: spec for spec in specs}, self.workers.binaries
        self.build_ahead(wanted.values(), patience)
        self.wait(lambda: self._building.isdisjoint(wanted) or self.run.elapsed > until)
        return {digest: built[digest] for digest in wanted if digest in built}

    def abandon(self) -> None:
        """Drop the trials and builds that no worker has begun."""
        self.workers.abandon()
        self._building.clear()

    def guess(self, space: Space) -> Candidate:
        build = partial(self.binaries_of, patience=PATIENCE)
        return unless_it_spills(self.first_choice(space), space, build)

    def first_choice(self, space: Space) -> Candidate:
        if (known := self._guesses.get(space.definition)) is None:
            known = first_choice(self.model, space, self.database.transfers(space)).schedule
        return space.candidate(self._guesses.setdefault(space.definition, known))

    def finalists(self, task: Task, count: int) -> list[Candidate]:
        """The fastest generated kernels, and the libraries that work."""
        space = self.searches[task.key].space
        fastest = filter(self.allows, (c for c, _ in self.database.valid_records(space)))
        libraries = (c for c, record in self.database.baselines(space) if record.outcome == "ok")
        return [*itertools.islice(fastest, count), *filter(self.allows, libraries)]

    def allows(self, candidate: Candidate) -> bool:
        return self.workers.limits.excess(candidate.spec) is None

    def close(self) -> None:
        self._trainer.shutdown(wait=False)
