"""What a tuning run tells its caller."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ansorlite.errors import quantity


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
    #: Of a stage that has a known number of steps.
    done: int = 0
    total: int = 0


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
    #: Vendor baselines: each library that was tried, and its time alone or None if it failed.
    rivals: tuple[tuple[str, float | None], ...] = ()


@dataclass(frozen=True)
class Report:
    target: str
    #: If false, every time here is the cost model's prediction.
    measured: bool
    tasks: tuple[TaskReport, ...]
    history: tuple[Trial, ...]
    seconds: float
    #: The whole network; when predicted, the sum over its tasks.
    before_us: float | None = None
    after_us: float | None = None
    #: The largest relative L2 error of an output against the `reference`, or None and why not.
    error: float | None = None
    error_note: str = ""
    before_spread_us: float | None = None
    after_spread_us: float | None = None
    #: With ranges, the sizes that weights and the network's times are for: the highest.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: Whether onnxruntime runs a part of the network, which the times and the error leave out.
    is_partial: bool = False
    reference: str = "onnxruntime"
    #: The nodes that stay in fp32 although they were not named in `keep_fp32`, each with the cause.
    kept_fp32: Mapping[str, str] = field(default_factory=dict)
    #: For a network in full fp32: an estimate of how many times as fast each precision would be.
    precision_gains: Mapping[str, float] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "measured" if self.measured else "predicted"

    @property
    def where(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        place = f"{self.target} at {sizes}" if sizes else self.target
        return place + ", without onnxruntime's parts" * self.is_partial

    @property
    def shares(self) -> list[tuple[TaskReport, float | None]]:
        """Each task with its part of the tasks' summed times, the largest first."""
        spent = {task: task.weight * (task.after_us or 0.0) for task in self.tasks}
        total = sum(spent.values()) or 1.0
        ordered = sorted(self.tasks, key=lambda task: -spent[task])
        return [(task, spent[task] / total if task.after_us else None) for task in ordered]


def join_reports(reports: Sequence[Report]) -> Report:
    """One report for the parts of a partitioned network. Times are sums, without spread."""

    def total(values: Iterable[float | None]) -> float | None:
        known = list(values)
        return None if None in known else sum(filter(None, known))

    tasks: dict[str, TaskReport] = {}
    for task in (task for report in reports for task in report.tasks):
        earlier = tasks[task.key].weight if task.key in tasks else 0
        tasks[task.key] = replace(task, weight=task.weight + earlier)
    worst = max(reports, key=lambda report: (report.error is None, report.error or 0.0))
    return replace(
        worst,
        tasks=tuple(tasks.values()),
        before_us=total(report.before_us for report in reports),
        after_us=total(report.after_us for report in reports),
        before_spread_us=None,
        after_spread_us=None,
        seconds=reports[-1].seconds,
        is_partial=True,
        kept_fp32={node: why for report in reports for node, why in report.kept_fp32.items()},
    )


def time_text(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" + ("" if spread is None else f" +-{spread:.2f}")


def before_and_after(report: Report | TaskReport) -> tuple[str, str]:
    before = time_text(report.before_us, report.before_spread_us)
    return before, time_text(report.after_us, report.after_spread_us)


def tally(history: Sequence[Trial], seconds: float) -> str:
    outcomes = Counter(trial.outcome for trial in history)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    return f"{quantity(len(history), 'trial')} in {seconds:.0f} s" + f" ({counts})" * bool(counts)
