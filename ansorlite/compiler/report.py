"""What a tuning run tells its caller."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Trial:
    task: str
    schedule: str
    outcome: str
    #: Measured on the GPU; None for a failure, and for every trial made without a GPU.
    latency_us: float | None
    #: Since the run began.
    seconds: float
    message: str = ""


@dataclass(frozen=True)
class Status:
    """How far a run has come."""

    stage: str
    trials: int
    seconds: float
    #: The sum of the tasks' best times by weight, once every task has one.
    latency_us: float | None
    measured: bool


@dataclass(frozen=True)
class TaskReport:
    """Times are of the kernel alone: with its default schedule, and with the one chosen."""

    name: str
    weight: int
    trials: int
    before_us: float | None
    after_us: float | None
    schedule: str
    #: Half the distance between the quartiles of the timings; None unless they were measured.
    before_spread_us: float | None = None
    after_spread_us: float | None = None
    key: str = ""


@dataclass(frozen=True)
class Report:
    target: str
    #: If false, every time here is the cost model's prediction.
    measured: bool
    tasks: tuple[TaskReport, ...]
    history: tuple[Trial, ...]
    #: The whole network; when predicted, the sum over its tasks.
    before_us: float | None
    after_us: float | None
    #: The largest relative L2 error of an output against onnxruntime, or None and why not.
    error: float | None
    error_note: str
    seconds: float
    before_spread_us: float | None = None
    after_spread_us: float | None = None
    #: With ranges, the sizes that weights and the network's times are for: the highest.
    sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "measured" if self.measured else "predicted"

    @property
    def where(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{self.target} at {sizes}" if sizes else self.target

    @property
    def shares(self) -> list[tuple[TaskReport, float | None]]:
        """Each task with its part of the tasks' summed times, the largest first."""
        spent = {task: task.weight * (task.after_us or 0.0) for task in self.tasks}
        total = sum(spent.values()) or 1.0
        ordered = sorted(self.tasks, key=lambda task: -spent[task])
        return [(task, spent[task] / total if task.after_us else None) for task in ordered]
