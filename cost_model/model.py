"""XGBoost learns by what factor the analytical estimate is off, across all tasks of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost

from ansorlite.cost_model.features import features
from ansorlite.cost_model.prior import estimate_us
from ansorlite.sketches.nest import Nest

Array = np.ndarray[Any, np.dtype[np.float32]]

_FAILURE = 4.0  # A failed kernel is learnt as this many times slower than its task's best.
_SETTINGS = {"max_depth": 6, "eta": 0.12, "subsample": 0.8, "colsample_bytree": 0.7, "lambda": 2.0}
_TREES = 100
_MOST_EXAMPLES = 8000


def describe(nest: Nest) -> Array:
    """The model's input. Its first entry is the logarithm of the analytical estimate."""
    found = features(nest)
    return np.array([math.log(estimate_us(found, nest.target)), *found.vector()], np.float32)


@dataclass(frozen=True)
class _Example:
    task: str
    row: Array
    latency_us: float | None


class CostModel:
    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._examples: list[_Example] = []
        self._booster: xgboost.Booster | None = None
        #: How many measurements the trees have seen.
        self.trained_on = 0

    def observe(self, task: str, row: Array, latency_us: float | None) -> None:
        self._examples.append(_Example(task, row, latency_us))

    @property
    def is_stale(self) -> bool:
        return len(self._examples) - self.trained_on >= max(16, min(self.trained_on // 8, 96))

    def retrain(self) -> None:
        """Fit anew, caring most for fast kernels. Safe to call while another thread predicts."""
        everything = self._examples[:]
        best: dict[str, float] = {}
        for example in everything:
            if example.latency_us is not None:
                best[example.task] = min(best.get(example.task, math.inf), example.latency_us)
        examples = [example for example in everything[-_MOST_EXAMPLES:] if example.task in best]
        if examples:
            rows = np.stack([example.row for example in examples])
            fastest = np.array([best[example.task] for example in examples])
            times = np.array([e.latency_us or _FAILURE * best[e.task] for e in examples])
            data = xgboost.DMatrix(
                rows, np.log(times), weight=fastest / times, base_margin=rows[:, 0], nthread=1
            )
            settings = {**_SETTINGS, "seed": self._seed, "nthread": 1, "max_bin": 64}
            self._booster = xgboost.train(settings, data, _TREES)
        self.trained_on = len(everything)

    def predict_us(self, rows: Sequence[Array]) -> Array:
        matrix, booster = np.stack(rows), self._booster
        margin = np.ascontiguousarray(matrix[:, 0])
        logs = margin if booster is None else booster.inplace_predict(matrix, base_margin=margin)
        return np.asarray(np.exp(logs), np.float32)
