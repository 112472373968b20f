"""What the driver asks of a runner, which finds each job's kernels by measuring or predicting."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ansorlite.inspection.report import TaskReport
from ansorlite.measure.workers import Workers
from ansorlite.plan.plan import Launch
from ansorlite.search.budget import Budget
from ansorlite.search.jobs import NetworkJob, TaskJob, merge_tasks
from ansorlite.search.run import Run
from ansorlite.tasks.task import Task


class Runner(ABC):
    #: If false, its times are the cost model's, and it writes none to the log.
    measures: ClassVar[bool]

    def __init__(self, run: Run, jobs: Sequence[TaskJob | NetworkJob]) -> None:
        self.run = run
        self.networks = [job for job in jobs if isinstance(job, NetworkJob)]
        self.singles = [job for job in jobs if isinstance(job, TaskJob)]
        #: A task that several jobs have is tuned once.
        self.tasks = merge_tasks([task for job in jobs for task in job.tasks])

    @abstractmethod
    def search(self, workers: Workers, budget: Budget) -> None:
        """Spend the budget, and leave its choice in each job."""

    @abstractmethod
    def stop_early(self) -> None:
        """Leave the best so far in each job, without compiling or timing anything more."""

    @abstractmethod
    def describe(self, task: Task, launch: Launch) -> TaskReport:
        """The task's row in a report."""
