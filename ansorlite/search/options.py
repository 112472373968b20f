"""The settings of a tuning run, and its clock."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral

from ansorlite.compiler.report import Status, Trial
from ansorlite.cost_model.model import Adapted, CostModel, OwnModel
from ansorlite.cost_model.trained import Trained
from ansorlite.errors import Error, expect
from ansorlite.ir.definition import Definition
from ansorlite.measure.limits import Limits
from ansorlite.plan.log import PathLike
from ansorlite.plan.target import Target
from ansorlite.search import signals
from ansorlite.search.evolution import Evolution
from ansorlite.search.steered import PolicyMaker, Steered
from ansorlite.sketches.space import Candidate, OwnRule, Space, by_sketch
from ansorlite.tasks.scheduler import check_strategy

DEFAULT_SECONDS = 120.0
ROUND = 8


def opened_model(given: PathLike | OwnModel | None) -> Trained | OwnModel | None:
    expect("cost_model", given, str | os.PathLike | OwnModel | None, "a path, or have `predict`")
    return Trained.load(given) if isinstance(given, str | os.PathLike) else given


@dataclass(frozen=True)
class Options:
    trials: int | None = None
    seconds: float | None = None
    seed: int = 0
    _: KW_ONLY
    scheduler: str = "gradient"
    early_stopping: int | None = None
    progress: Callable[[Status], None] | None = None
    #: A model of the user's own, in place of the one that is shipped.
    cost_model: Trained | OwnModel | None = None
    limits: Limits = field(default_factory=Limits)
    trials_per_round: int = ROUND
    rules: Sequence[OwnRule] = ()
    policy: PolicyMaker | None = None
    on_trial: Callable[[Trial], object] | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        check_strategy(self.scheduler)
        by_sketch(self.rules)
        expect("trials_per_round", self.trials_per_round, Integral, "a whole number")
        if not (isinstance(self.seed, Integral) and abs(self.seed) < 2**63):
            raise Error(f"seed must be a whole number of at most 63 bits, not {self.seed!r}")
        for name in "progress", "policy", "on_trial":
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise Error(f"{name} must be a function or a class, not {getattr(self, name)!r}")
        for name, least in ("trials", 0), ("early_stopping", 1), ("trials_per_round", 1):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise Error(f"{name} must be a whole number from {least} up, not {value!r}")
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and self.seconds > 0
        ):
            raise Error(f"seconds must be a positive number, not {self.seconds!r}")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def trial_limit(self) -> float:
        return math.inf if self.trials is None else self.trials

    @property
    def time_limit(self) -> float:
        return self.seconds or (DEFAULT_SECONDS if self.trials is None else math.inf)

    def model_for(self, target: Target) -> CostModel:
        if isinstance(self.cost_model, Trained | None):
            return CostModel.on(target, self.seed, self.cost_model)
        return Adapted(self.cost_model)

    def space_for(self, definition: Definition, target: Target, *, chained: bool) -> Space:
        return Space(definition, target, chained=chained, rules=self.rules)

    def within_limits(self, space: Space, candidate: Candidate) -> Candidate:
        """The candidate, or else the same without the split that needs too much workspace."""
        if self.limits.excess(candidate.spec):
            schedule = candidate.schedule
            return space.candidate(None if schedule.is_library else schedule.changed(split=1))
        return candidate

    def search_in(self, space: Space, model: CostModel) -> Evolution:
        if self.policy is None:
            return Evolution(space, model, self.seed)
        return Steered(space, model, self.seed, self.policy)

    def note(self, trial: Trial, history: list[Trial]) -> None:
        history.append(trial)
        if self.on_trial is not None:
            self.on_trial(trial)

    def tell(
        self,
        stage: str,
        trials: int = 0,
        latency_us: float | None = None,
        *,
        measured: bool = False,
    ) -> None:
        signals.check()
        if self.progress is not None:
            self.progress(Status(stage, trials, self.elapsed, latency_us, measured))
