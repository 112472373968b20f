"""The settings of a tuning run, and its clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ansorlite.compiler.report import Status
from ansorlite.cost_model.model import CostModel
from ansorlite.cost_model.trained import Trained
from ansorlite.errors import Error
from ansorlite.plan.target import Target
from ansorlite.tasks.scheduler import check_strategy

DEFAULT_SECONDS = 120.0


@dataclass(frozen=True)
class Options:
    trials: int | None = None
    seconds: float | None = None
    seed: int = 0
    scheduler: str = "gradient"
    early_stopping: int | None = None
    progress: Callable[[Status], None] | None = None
    #: A model of the user's own, in place of the one that is shipped.
    cost_model: Trained | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        check_strategy(self.scheduler)
        for name, least in ("trials", 0), ("early_stopping", 1):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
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
        return CostModel.on(target, self.seed, self.cost_model)

    def tell(
        self,
        stage: str,
        trials: int = 0,
        latency_us: float | None = None,
        *,
        measured: bool = False,
    ) -> None:
        if self.progress is not None:
            self.progress(Status(stage, trials, self.elapsed, latency_us, measured))
