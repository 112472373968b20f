"""The model of a run: a trained one to start from, corrected by what the run itself measures."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xgboost

from ansorlite.cost_model.examples import COLUMNS, Array, Example, estimates, fit
from ansorlite.cost_model.trained import Trained, shipped_model
from ansorlite.errors import Error
from ansorlite.plan.target import Target

_SETTINGS = {"max_depth": 6, "eta": 0.12, "subsample": 0.8, "colsample_bytree": 0.7, "lambda": 2.0}
_FEWEST_TREES, _MOST_TREES = 40, 100
_MOST_EXAMPLES = 8000


class CostModel:
    def __init__(self, seed: int = 0, trained: Trained | None = None) -> None:
        """If `trained` is None, predictions start from the analytical estimate."""
        self._seed, self._trained = seed, trained
        self._examples: list[Example] = []
        self._booster: xgboost.Booster | None = None
        #: How many measurements the trees have seen.
        self.trained_on = 0

    @staticmethod
    def on(target: Target, seed: int = 0, own: Trained | None = None) -> CostModel:
        """A target's cost model: the user's, or the shipped one if it knows the architecture."""
        if own is None and not target.interpreted and target.arch in shipped_model().architectures:
            own = shipped_model()
        return CostModel(seed, own)

    @property
    def is_trained(self) -> bool:
        return self._trained is not None

    def observe(self, task: str, row: Array, latency_us: float | None) -> None:
        self._examples.append(Example(task, row, latency_us))

    @property
    def is_stale(self) -> bool:
        return len(self._examples) - self.trained_on >= max(6, min(self.trained_on // 8, 96))

    def retrain(self) -> None:
        """Safe to call while another thread predicts."""
        everything = self._examples[:]
        settings = {**_SETTINGS, "seed": self._seed, "nthread": 1, "max_bin": 64}
        trees = min(max(len(everything) // 2, _FEWEST_TREES), _MOST_TREES)
        self._booster = fit(everything[-_MOST_EXAMPLES:], self._start, settings, trees)
        self.trained_on = len(everything)

    def predict_us(self, rows: Sequence[Array]) -> Array:
        matrix, booster = np.stack(rows), self._booster
        margin = self._start(matrix)
        logs = margin if booster is None else booster.inplace_predict(matrix, base_margin=margin)
        return np.asarray(np.exp(logs), np.float32)

    def risks(self, rows: Sequence[Array]) -> Array:
        """Each candidate's chance of failing to compile, fit, run or answer right."""
        if self._trained is None:
            return np.zeros(len(rows), np.float32)
        return self._trained.risks(np.stack(rows))

    def costs(self, rows: Sequence[Array]) -> Array:
        """What to rank by: the predicted time, made longer by the chance of failure."""
        return np.asarray(self.predict_us(rows) / np.maximum(1 - self.risks(rows), 0.01))

    def _start(self, rows: Array) -> Array:
        return estimates(rows) if self._trained is None else self._trained.predict_logs(rows)


@runtime_checkable
class OwnModel(Protocol):
    """A user's model. If it has `fit(features, latencies_us)` too, it learns from the run."""

    def predict(self, features: Mapping[str, Array]) -> Any:
        """Each candidate's time in microseconds."""


class Adapted(CostModel):
    """A user's model in place of the trees. It is never called by two threads at once."""

    def __init__(self, own: OwnModel) -> None:
        super().__init__()
        self._own, self._lock = own, threading.Lock()

    @property
    def is_trained(self) -> bool:
        return True

    def retrain(self) -> None:
        if (examples := self._examples[:]) and hasattr(self._own, "fit"):
            times = np.array([example.latency_us or np.nan for example in examples], np.float32)
            with self._lock:
                self._own.fit(_by_name([example.row for example in examples]), times)
        self.trained_on = len(examples)

    def predict_us(self, rows: Sequence[Array]) -> Array:
        with self._lock:
            times = np.asarray(self._own.predict(_by_name(rows)), np.float32)
        if times.shape != (len(rows),) or not np.all(np.isfinite(times) & (times > 0)):
            raise Error(
                f"the cost model must predict one positive time for each of {len(rows)} "
                f"candidates, not {np.array2string(times, threshold=6)}"
            )
        return times


def _by_name(rows: Sequence[Array]) -> dict[str, Array]:
    return dict(zip(COLUMNS, np.stack(rows).T, strict=True))
