"""The state of a tuning run: its clock, its records, its trials, and its tasks' spaces."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from ansorlite.compiler.database import Database
from ansorlite.cost_model.model import Adapted, CostModel
from ansorlite.cost_model.trained import Trained
from ansorlite.inspection.progress import Listener
from ansorlite.inspection.report import Status, Trial
from ansorlite.ir.definition import Definition
from ansorlite.plan.kernel import Binary
from ansorlite.search import signals
from ansorlite.search.custom_policy import CustomSearch
from ansorlite.search.evolution import Evolution
from ansorlite.search.settings import Settings
from ansorlite.sketches.space import Candidate, Space


class Run:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        *,
        chained: bool = False,
        listener: Listener | None = None,
        began: float | None = None,
    ) -> None:
        """`chained` says that its kernels will run inside networks."""
        self.settings, self.database, self.chained = settings, database, chained
        self._listener, self._began = listener, began or time.monotonic()
        self._spaces: dict[Definition, Space] = {}
        #: A space keeps a candidate only while it is held, and these are asked for to the end.
        self._defaults: list[Candidate] = []
        #: Every trial, in the order in which they ended.
        self.history: list[Trial] = []
        #: All that its workers have built, by digest.
        self.binaries: Mapping[str, Binary] = {}
        #: Called at each report of progress. One that raises ends the run.
        self.checks: list[Callable[[], None]] = []
        self._told: Status | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def space(self, definition: Definition) -> Space:
        if definition not in self._spaces:
            target, rules = self.database.target, self.settings.rules
            self._spaces[definition] = Space(definition, target, chained=self.chained, rules=rules)
            self._defaults.append(self._spaces[definition].candidate())
        return self._spaces[definition]

    def new_cost_model(self) -> CostModel:
        given = self.settings.first_model
        if isinstance(given, Trained | None):
            return CostModel.on(self.database.target, self.settings.seed, given)
        return Adapted(given)

    def new_search(self, definition: Definition, model: CostModel) -> Evolution:
        space, seed, policy = self.space(definition), self.settings.seed, self.settings.policy
        return (
            Evolution(space, model, seed)
            if policy is None
            else CustomSearch(space, model, seed, policy)
        )

    def within_limits(self, candidate: Candidate) -> Candidate:
        """The candidate, or else the same without the split-K that needs too much workspace."""
        if self.settings.limits.excess(candidate.spec):
            schedule, space = candidate.schedule, self.space(candidate.nest.definition)
            return space.candidate(None if schedule.is_library else schedule.changed(split=1))
        return candidate

    def add_trial(self, trial: Trial) -> None:
        self.history.append(trial)
        if self.settings.on_trial is not None:
            self.settings.on_trial(trial)

    def tell(
        self,
        stage: str,
        done: int = 0,
        total: int = 0,
        *,
        latency_us: float | None = None,
        measured: bool = False,
    ) -> None:
        """Report progress. A pending Ctrl-C or SIGTERM is raised here.

        A stage keeps its last latency until it gives another.
        """
        signals.check()
        for check in self.checks:
            check()
        if self._listener is not None:
            if latency_us is None and self._told and self._told.stage == stage:
                latency_us, measured = self._told.latency_us, self._told.measured
            so_far = len(self.history), self.elapsed, latency_us, measured
            self._told = Status(stage, *so_far, done, total)
            self._listener(self._told)
