"""Tuning without a GPU: search by the cost model, then compile and interpret the leaders."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ansorlite.compiler.choosing import measured, verdicts
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.relatives import borrowed
from ansorlite.compiler.report import Trial
from ansorlite.cost_model.examples import describe
from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Bench
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import Failure
from ansorlite.measure.workers import Workers
from ansorlite.plan.kernel import Binary
from ansorlite.plan.log import Log
from ansorlite.search.options import Options
from ansorlite.sketches.space import Candidate, Space
from ansorlite.tasks.task import Task

_ROUNDS = 4
_LEADERS = 3  # Compiled at a time for each task.
_MOST_TRIED = 24
_SAMPLED_TILES = 4


@dataclass(frozen=True)
class Prediction:
    candidate: Candidate
    default_us: float
    predicted_us: float


class Predictor:
    """Nothing here is measured, so nothing here is written to the log."""

    def __init__(self, machine: Machine, workers: Workers, log: Log, options: Options) -> None:
        self._machine, self._workers, self._log, self._options = machine, workers, log, options
        self._model = options.model_for(machine.target)
        self._built: dict[str, Binary | Failure] = {}
        self.history: list[Trial] = []
        self.found: dict[Definition, Prediction] = {}

    def choose(self, tasks: Sequence[Task], spaces: Mapping[Definition, Space]) -> None:
        """Fill `found`."""
        if self._log.vendor:
            warnings.warn("cuBLAS and cuDNN cannot compete without a GPU", stacklevel=2)
        for task in tasks:
            space = spaces[task.definition]
            for record in self._log.trials.get(task.key, ()):
                is_printed = not (record.schedule.is_library or space.lacks_rule(record.schedule))
                if is_printed and record.gpu == self._machine.target.name:
                    nest = space.candidate(record.schedule).nest
                    self._model.observe(task.key, describe(nest), record.latency_us)
        self._model.retrain()
        share = int(max(min(self._options.trial_limit / max(len(tasks), 1), _LEADERS), 1))
        queues = []
        for task in tasks:
            queues.append(self._leaders(spaces[task.definition]))
            self._build(queues[-1][: share if self._is_early() else 1])
            self._options.tell("searching by the cost model")
        for task, queue in zip(tasks, queues, strict=True):
            space = spaces[task.definition]
            best = self._first_sound(task, space, queue)
            times = self._predict(space.candidate()), self._predict(best)
            self.found[task.definition] = Prediction(best, *times)

    def _is_early(self) -> bool:
        """Past this, each task gets only what it cannot do without."""
        return self._options.trials != 0 and self._options.elapsed < self._options.time_limit / 2

    def _leaders(self, space: Space) -> list[Candidate]:
        """What the log measured as fastest, then what the model expects to be, then the default."""
        search = self._options.search_in(space, self._model)
        search.adopt([*borrowed(self._log, space), *(c.schedule for c in space.defaults()[1:])])
        for number in range(_ROUNDS):
            if self._is_early() or number == self._options.trials == 0:
                search.evolve()
        known = verdicts(self._log, space.definition, space.target)
        fastest = (candidate for candidate, _ in itertools.islice(measured(self._log, space), 1))
        default = space.candidate()
        bar = self._predict(default)
        hopeful = (
            candidate for candidate, time in search.ranked()[: _MOST_TRIED // 2] if time < bar
        )
        rest = (candidate for candidate, _ in search.ranked()[_MOST_TRIED // 2 :])
        ordered = itertools.islice(itertools.chain(fastest, hopeful, [default], rest), _MOST_TRIED)
        fitted = (self._options.within_limits(space, candidate) for candidate in ordered)
        return [c for c in fitted if not known or known.get(c.spec.digest, "ok") == "ok"]

    def _predict(self, candidate: Candidate) -> float:
        return float(self._model.predict_us([describe(candidate.nest)])[0])

    def _build(self, candidates: Sequence[Candidate], limits: Limits | None = None) -> None:
        for candidate in candidates:
            keep = partial(self._built.__setitem__, candidate.spec.digest)
            self._workers.build(candidate.spec, keep, 4.0, limits=limits)
        self._workers.advance(0.0)

    def _first_sound(self, task: Task, space: Space, queue: Sequence[Candidate]) -> Candidate:
        bench, spilling = Bench(task.definition, self._machine.device), []
        for candidate in queue:
            outcome, message = self._try(candidate, bench)
            facts = outcome, None, self._options.elapsed, message
            self._options.note(Trial(task.name, str(candidate.schedule), *facts), self.history)
            self._options.tell("compiling and interpreting", len(self.history))
            if outcome == "ok":
                return candidate
            spilling += [candidate] * (outcome == "spills")
        for candidate in spilling:  # Slow is better than nothing.
            if not bench.check_sample(candidate.spec, _SAMPLED_TILES):
                return candidate
        default = self._options.within_limits(space, space.candidate())
        self._built.pop(default.spec.digest, None)
        outcome, message = self._try(default, bench, self._options.limits.relaxed())
        if outcome != "ok":
            raise Error(f"no schedule works for {task.name}; its default: {message}")
        warnings.warn(
            f"all {len(queue)} trials of {task.name} failed; "
            "it keeps its default schedule, which was checked",
            stacklevel=2,
        )
        return default

    def _try(
        self, candidate: Candidate, bench: Bench, limits: Limits | None = None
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
        complaint = bench.check_sample(candidate.spec, _SAMPLED_TILES)
        return ("wrong", complaint) if complaint else ("ok", "")
