"""The runner without a GPU: search by the cost model, then compile and interpret the leaders."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ansorlite.compiler.database import Choice
from ansorlite.compiler.substitutes import first_working, warn_of_last_resort
from ansorlite.cost_model.examples import describe
from ansorlite.errors import Error
from ansorlite.inspection.report import TaskReport, Trial
from ansorlite.ir.definition import Definition
from ansorlite.ir.index import highest
from ansorlite.measure.bench import Bench
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import Failure
from ansorlite.measure.workers import Workers
from ansorlite.plan.kernel import Binary
from ansorlite.plan.plan import Launch
from ansorlite.plan.schedule import Schedule
from ansorlite.runtime.device import Device
from ansorlite.search.budget import Budget
from ansorlite.search.jobs import NetworkJob, TaskJob
from ansorlite.search.leaders import find_leaders
from ansorlite.search.run import Run
from ansorlite.search.runner import Runner
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.task import Task

_ROUNDS = 4
_LEADERS = 3  # Compiled at a time for each task.
_MOST_TRIED = 24
_SAMPLED_TILES = 4
#: Of a core, for a kernel's right answers: in a second, and the least time with the interpreter's.
_CHECKED_FLOPS, _CHECKED_ELEMENTS, _LEAST_CHECK_SECONDS = 5e9, 5e6, 0.3


def _seconds_to_check(task: Task) -> float:
    elements = sum(highest(x.size) for x in task.definition.inputs + task.definition.stages)
    return _LEAST_CHECK_SECONDS + task.flops / _CHECKED_FLOPS + elements / _CHECKED_ELEMENTS


@dataclass(frozen=True)
class Prediction:
    candidate: Candidate
    default_us: float
    predicted_us: float


class PredictingRunner(Runner):
    measures = False

    def __init__(self, run: Run, jobs: Sequence[TaskJob | NetworkJob], interpreter: Device) -> None:
        super().__init__(run, jobs)
        self._interpreter, self._model = interpreter, run.new_cost_model()
        self._built: dict[str, Binary | Failure] = {}
        self._found: dict[Definition, Prediction] = {}

    def search(self, workers: Workers, budget: Budget) -> None:
        """The tasks that take longest come first, since later ones may get less care."""
        run, self._workers, self._budget = self.run, workers, budget
        if run.database.vendor:
            warnings.warn("cuBLAS and cuDNN cannot compete without a GPU", stacklevel=2)
        self._learn_from_log()
        default_us = {
            task: self._predict(run.space(task.definition).candidate()) for task in self.tasks
        }
        tasks = sorted(self.tasks, key=lambda task: -task.weight * default_us[task])
        spare = budget.search_ends(len(tasks))
        climbed = find_leaders(run, workers, [task.definition for task in tasks], spare)
        self._early = (run.elapsed + spare) / 2
        share = int(max(min(run.settings.trial_limit / max(len(tasks), 1), _LEADERS), 1))
        queues, self._began_building = [], run.elapsed
        for task in tasks:
            queues.append(self._leaders(run.space(task.definition), climbed.get(task.definition)))
            self._build(queues[-1][: share if self._is_early() else 1])
            run.tell("searching by the cost model", len(queues), len(tasks))
        for task, queue in zip(tasks, queues, strict=True):
            best = self._first_sound(task, run.space(task.definition), queue)
            self._found[task.definition] = Prediction(best, default_us[task], self._predict(best))
        self.stop_early()

    def stop_early(self) -> None:
        for job in self.networks:
            best = {
                d: self._found[d].candidate if d in self._found else self.run.space(d).candidate()
                for d in job.program.weights
            }
            job.choose(self.run, Choice.of(job.program, best))
        for single in self.singles:
            if found := self._found.get(single.task.definition):
                single.best, single.predicted_us = found.candidate, found.predicted_us
            else:
                single.take_logged(self.run, with_times=False)

    def describe(self, task: Task, launch: Launch) -> TaskReport:
        found = self._found.get(task.definition)
        before, after = (found.default_us, found.predicted_us) if found else (None, None)
        tried = sum(trial.task == task.name for trial in self.run.history)
        schedule = str(launch.schedule)
        return TaskReport(task.name, task.weight, tried, before, after, schedule, key=task.key)

    def _learn_from_log(self) -> None:
        database = self.run.database
        for task in self.tasks:
            space = self.run.space(task.definition)
            for record in database.trials(task.definition):
                is_printed = not (record.schedule.is_library or space.lacks_rule(record.schedule))
                if is_printed and record.gpu == database.target.name:
                    nest = space.candidate(record.schedule).nest
                    self._model.observe(task.key, describe(nest), record.latency_us)
        self._model.retrain()

    def _is_early(self) -> bool:
        """Past this, each task gets only what it cannot do without."""
        return self.run.settings.trials != 0 and self.run.elapsed < self._early

    def _has_time_for(self, seconds: float) -> bool:
        """Beside the kernels that are still to compile, at the pace of those so far."""
        now = self.run.elapsed
        pace = (now - self._began_building) / len(self._built) if self._built else 0.0
        return now + seconds + pace * self._workers.unfinished < self._budget.search_ends()

    def _leaders(self, space: Space, climbed: Sequence[Schedule] | None) -> list[Candidate]:
        """What the log measured as fastest, then what the model expects to be, then the default."""
        search = self.run.new_search(space.definition, self._model)
        search.adopt(
            [*self.run.database.transfers(space), *(c.schedule for c in space.defaults()[1:])]
        )
        if climbed:
            search.start_from(climbed)
        for number in range(_ROUNDS):
            if self._is_early() or (number == 0 and (climbed or self.run.settings.trials == 0)):
                search.evolve()
        known = self.run.database.verdicts(space.definition)
        fastest = (
            candidate
            for candidate, _ in itertools.islice(self.run.database.valid_records(space), 1)
        )
        default = space.candidate()
        bar = self._predict(default)
        hopeful = (
            candidate for candidate, time in search.ranking()[: _MOST_TRIED // 2] if time < bar
        )
        rest = (candidate for candidate, _ in search.ranking()[_MOST_TRIED // 2 :])
        ordered = itertools.islice(itertools.chain(fastest, hopeful, [default], rest), _MOST_TRIED)
        fit = self.run.within_limits  # It prints the kernel, so it is put off if it can be.
        return [c for c in ordered if not known or known.get(fit(c).spec.digest, "ok") == "ok"]

    def _predict(self, candidate: Candidate) -> float:
        return float(self._model.predict_us([describe(candidate.nest)])[0])

    def _build(self, candidates: Sequence[Candidate], limits: Limits | None = None) -> None:
        for candidate in map(self.run.within_limits, candidates):
            keep = partial(self._built.__setitem__, candidate.spec.digest)
            self._workers.build(candidate.spec, keep, 4.0, limits=limits)
        self._workers.advance(0.0)

    def _first_sound(self, task: Task, space: Space, queue: Sequence[Candidate]) -> Candidate:
        run, bench = self.run, None
        if self.singles or self._has_time_for(_seconds_to_check(task)):
            bench = Bench(task.definition, self._interpreter)
        spilling, last = list[Candidate](), ""

        def works(drawn: Candidate) -> bool:
            nonlocal last
            candidate, is_leader = run.within_limits(drawn), drawn in queue
            if not is_leader:
                self._built.pop(candidate.spec.digest, None)
            limits = None if is_leader else run.settings.limits.relax()
            outcome, last = self._try(candidate, bench, limits)
            if is_leader:
                run.add_trial(
                    Trial(task.name, str(candidate.schedule), outcome, None, run.elapsed, last)
                )
            run.tell("compiling and interpreting", len(self._found), len(self.tasks))
            spilling.extend([candidate] * (outcome == "spills"))
            return outcome == "ok"

        if leader := next(filter(works, queue), None):
            return run.within_limits(leader)
        for candidate in spilling:  # Slow is better than nothing.
            if bench is None or not bench.check_sample(candidate.spec, _SAMPLED_TILES):
                return candidate
        problem, queue = f"all {len(queue)} trials of {task.name} failed", ()
        if (found := first_working(space, (), works)) is None:
            raise Error(f"no schedule works for {task.name}; the last that was tried: {last}")
        warn_of_last_resort(problem, space, found.schedule)
        return run.within_limits(found)

    def _try(
        self, candidate: Candidate, bench: Bench | None, limits: Limits | None = None
    ) -> tuple[str, str]:
        digest = candidate.spec.digest
        while digest not in self._built:
            if not self._workers.unfinished:
                self._build([candidate], limits)
            self._workers.advance()
        binary = self._built[digest]
        if isinstance(binary, Failure):
            return binary.outcome, binary.message
        if binary.spilled_bytes:
            return "spills", f"spills {binary.spilled_bytes} bytes for each thread"
        if bench is None:
            return "ok", "it compiles; there was no time to interpret it"
        complaint = bench.check_sample(candidate.spec, _SAMPLED_TILES)
        return ("wrong", complaint) if complaint else ("ok", "")
