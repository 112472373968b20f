"""What a tuning run tells its caller."""

from __future__ import annotations

from dataclasses import dataclass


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

    @property
    def kind(self) -> str:
        return "measured" if self.measured else "predicted"

    @property
    def shares(self) -> list[tuple[TaskReport, float | None]]:
        """Each task with its part of the tasks' summed times, the largest first."""
        spent = {task: task.weight * (task.after_us or 0.0) for task in self.tasks}
        total = sum(spent.values())
        ordered = sorted(self.tasks, key=lambda task: -spent[task])
        return [(task, spent[task] / total if task.after_us else None) for task in ordered]
