"""What a model learns from: rows of features with their times, and one way to fit trees to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import xgboost

from ansorlite.cost_model.features import NAMES, features
from ansorlite.cost_model.prior import estimate_us
from ansorlite.errors import Error
from ansorlite.plan.records import AnyRecord, Record
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.space import Space, is_own

Array = np.ndarray[Any, np.dtype[np.float32]]

COLUMNS = ("log_estimate", *NAMES)
_FAILURE = 4.0  # A failed kernel is learnt as this many times slower than its task's best.
_FORGIVEN = 0.9  # Of the error that a task's trials share. The rest keeps predicted times near.


def describe(nest: Nest) -> Array:
    """A row of `COLUMNS`."""
    found = features(nest)
    return np.array([math.log(estimate_us(found, nest.target)), *found.vector()], np.float32)


def estimates(rows: Array) -> Array:
    """The logarithm of each row's analytical estimate."""
    return np.ascontiguousarray(rows[:, 0])


@dataclass(frozen=True)
class Example:
    #: Times are compared within a task.
    task: str
    row: Array
    latency_us: float | None


def examples_of(records: Iterable[AnyRecord]) -> tuple[list[Example], set[int]]:
    """The trials on GPUs whose description is known, and those GPUs' architectures.

    Features come from today's generator, so a log outlives changes to it.
    """
    targets, space_of = {target.name: target for target in TARGETS.values()}, lru_cache(512)(Space)
    examples, architectures = [], set()
    for record in records:
        # Only a user's rule or a library itself could say what its kernels looked like.
        if not isinstance(record, Record) or is_own(record.schedule) or record.schedule.is_library:
            continue
        if target := targets.get(record.gpu):
            space = space_of(record.definition, target, chained="overlap" in record.schedule.knobs)
            row = describe(logged_nest(space, record.schedule))
            task = f"{record.definition.key} {record.gpu} {record.timed}"
            examples.append(Example(task, row, record.latency_us))
            architectures.add(target.arch)
    if not any(example.latency_us for example in examples):
        raise Error(f"there is no measured trial on any of these GPUs: {', '.join(targets)}")
    return examples, architectures


def logged_nest(space: Space, schedule: Schedule) -> Nest:
    """A switch that came after the trial was off in it, whatever its default is now."""
    found = space.candidate(schedule)
    later = {k: False for k, x in found.schedule.answers if x is True and k not in schedule.knobs}
    return space.candidate(schedule.changed(**later)).nest if later else found.nest


def fit(
    examples: Sequence[Example],
    start: Callable[[Array], Array],
    settings: Mapping[str, Any],
    trees: int,
    *,
    for_ranking: bool = False,
) -> xgboost.Booster | None:
    """Trees for what `start` misses of the logarithm of the time, caring most for fast kernels.

    `for_ranking` is for many tasks. It counts little of an error that all of a task's trials share,
    which changes no choice, and keeps a task with many trials from drowning the others.
    """
    best: dict[str, float] = {}
    for example in examples:
        if example.latency_us is not None:
            best[example.task] = min(best.get(example.task, math.inf), example.latency_us)
    if not (usable := [example for example in examples if example.task in best]):
        return None
    rows = np.stack([example.row for example in usable])
    fastest = np.array([best[example.task] for example in usable])
    times = np.array([example.latency_us or _FAILURE * best[example.task] for example in usable])
    labels, weights = np.log(times), fastest / times
    data = xgboost.DMatrix(rows, labels, weight=weights, base_margin=start(rows), nthread=1)
    if not for_ranking:
        return xgboost.train(dict(settings), data, trees)
    _, tasks, counts = np.unique([x.task for x in usable], return_inverse=True, return_counts=True)
    weights *= np.sqrt(counts.mean() / counts)[tasks]

    def gradients(predicted: Array, _: object) -> tuple[Any, Any]:
        errors = predicted - labels
        shared = (np.bincount(tasks, weights * errors) / np.bincount(tasks, weights))[tasks]
        return weights * (errors - _FORGIVEN * shared), weights

    return xgboost.train(dict(settings), data, trees, obj=gradients)
