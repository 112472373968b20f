"""The settings of a tuning run, under the names that `tune_network` gives them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral
from typing import Any

from ansorlite.cost_model.model import OwnModel
from ansorlite.cost_model.trained import Trained
from ansorlite.errors import Error, expect
from ansorlite.inspection.progress import Listener
from ansorlite.inspection.report import Trial
from ansorlite.measure.limits import Limits
from ansorlite.plan.log import PathLike
from ansorlite.search.custom_policy import PolicyMaker
from ansorlite.sketches.space import OwnRule, by_sketch
from ansorlite.tasks.scheduler import check_strategy

DEFAULT_SECONDS = 120.0
ROUND = 8


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`docs/api.md` describes each. They are checked here, before any work starts."""

    # The budget.
    trials: int | None = None
    seconds: float | None = None
    # The search.
    seed: int = 0
    task_scheduler: str = "gradient"
    early_stopping: int | None = None
    trials_per_round: int = ROUND
    cost_model: PathLike | OwnModel | None = None
    rules: Sequence[OwnRule] = ()
    policy: PolicyMaker | None = None
    vendor: bool = False
    # Measuring.
    flush_cache: bool = False
    build_timeout: float = Limits.build_timeout
    run_timeout: float = Limits.run_timeout
    compiler_mb: float = Limits.compiler_mb
    workspace_mb: float = Limits.workspace_mb
    device: str | None = None
    target: str | None = None
    address: str | None = None
    # Records and reports.
    log: PathLike | None = None
    load_log: PathLike | None = None
    progress: Listener | bool | None = None
    on_trial: Callable[[Trial], object] | None = None

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Settings:
        """Build settings from those of a function's arguments that name a setting."""
        return Settings(
            **{x.name: arguments[x.name] for x in fields(Settings) if x.name in arguments}
        )

    def __post_init__(self) -> None:
        _ = self.limits, self.first_model
        check_strategy(self.task_scheduler)
        by_sketch(self.rules)
        expect("trials_per_round", self.trials_per_round, Integral, "a whole number")
        if not (isinstance(self.seed, Integral) and abs(self.seed) < 2**63):
            raise Error(f"seed must be a whole number of at most 63 bits, not {self.seed!r}")
        listener = None if isinstance(self.progress, bool) else self.progress
        for name, given in (
            ("progress", listener),
            ("policy", self.policy),
            ("on_trial", self.on_trial),
        ):
            if not (given is None or callable(given)):
                raise Error(f"{name} must be a function or a class, not {given!r}")
        for name, least in ("trials", 0), ("early_stopping", 1), ("trials_per_round", 1):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise Error(f"{name} must be a whole number from {least} up, not {value!r}")
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and self.seconds > 0
        ):
            raise Error(f"seconds must be a positive number, not {self.seconds!r}")

    @cached_property
    def limits(self) -> Limits:
        return Limits(self.build_timeout, self.run_timeout, self.compiler_mb, self.workspace_mb)

    @cached_property
    def first_model(self) -> Trained | OwnModel | None:
        """The cost model to start from, in place of the one that is shipped."""
        given = self.cost_model
        expect(
            "cost_model", given, str | os.PathLike | OwnModel | None, "a path, or have `predict`"
        )
        return Trained.load(given) if isinstance(given, str | os.PathLike) else given

    @property
    def trial_limit(self) -> float:
        return math.inf if self.trials is None else self.trials

    @property
    def time_limit(self) -> float:
        return self.seconds or (DEFAULT_SECONDS if self.trials is None else math.inf)
