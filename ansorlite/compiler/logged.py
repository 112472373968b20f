"""The tasks that a log has trials of."""

from __future__ import annotations

import json
import warnings

from ansorlite.errors import Error
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.records import Record
from ansorlite.tasks.task import Task
from ansorlite.tasks.workloads import WORKLOADS, workload


def logged_tasks(log: PathLike) -> list[Task]:
    """Each is made anew if its workload is registered, and else from its logged definition."""
    trials = Log(log, must_exist=True).trials.values()
    named = (next((r for r in reversed(each) if r.workload), each[-1]) for each in trials)
    return list({task.key: task for task in map(_rebuilt, named)}.values())


def _rebuilt(record: Record) -> Task:
    stored = Task(record.definition, record.title, workload=record.workload)
    if not record.workload or (call := json.loads(record.workload))["name"] not in WORKLOADS:
        return stored
    try:
        task = workload(call["name"], call["arguments"])
    except (Error, TypeError, ValueError) as error:
        warnings.warn(f"{record.title} keeps its logged definition: {error}", stacklevel=2)
        return stored
    if task.key != stored.key:
        warnings.warn(f"{record.title} has changed, so its logged times do not count", stacklevel=2)
    return task
