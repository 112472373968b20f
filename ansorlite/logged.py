"""What a log holds, for a user: its tasks, and its trials as a table."""

from __future__ import annotations

import json
import warnings
from typing import Any

import numpy as np

from ansorlite.cost_model.examples import COLUMNS, examples_of
from ansorlite.cost_model.trained import Trained, shipped_model
from ansorlite.errors import Error
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.records import Record
from ansorlite.tasks.task import Task
from ansorlite.tasks.workloads import WORKLOADS, workload


def logged_tasks(log: PathLike) -> list[Task]:
    """Each is made anew if its workload is registered, and else from its logged definition."""
    trials = Log(log, must_exist=True).trials.values()
    named = (next((r for r in reversed(each) if r.workload), each[-1]) for each in trials)
    return list({task.key: task for task in map(_rebuild_task, named)}.values())


def _rebuild_task(record: Record) -> Task:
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


def logged_trials(
    log: PathLike, cost_model: PathLike | None = None
) -> dict[str, np.ndarray[Any, Any]]:
    """Each feature by name, then `task`, `measured_us` (NaN for a failure) and `predicted_us`."""
    model = shipped_model() if cost_model is None else Trained.load(cost_model)
    examples, _ = examples_of(r for each in Log(log, must_exist=True).trials.values() for r in each)
    rows = np.stack([example.row for example in examples])
    return {
        **dict(zip(COLUMNS, rows.T, strict=True)),
        "task": np.array([example.task for example in examples]),
        "measured_us": np.array([example.latency_us or np.nan for example in examples]),
        "predicted_us": np.exp(model.predict_logs(rows)),
    }
