"""A log's trials as a table, for looking into a cost model or training one of your own."""

from __future__ import annotations

from typing import Any

import numpy as np

from ansorlite.cost_model.examples import COLUMNS, examples_of
from ansorlite.cost_model.trained import Trained, shipped
from ansorlite.plan.log import Log, PathLike


def logged_trials(
    log: PathLike, cost_model: PathLike | None = None
) -> dict[str, np.ndarray[Any, Any]]:
    """Each feature by name, then `task`, `measured_us` (NaN for a failure) and `predicted_us`."""
    model = shipped() if cost_model is None else Trained.load(cost_model)
    examples, _ = examples_of(r for each in Log(log, must_exist=True).trials.values() for r in each)
    rows = np.stack([example.row for example in examples])
    return {
        **dict(zip(COLUMNS, rows.T, strict=True)),
        "task": np.array([example.task for example in examples]),
        "measured_us": np.array([example.latency_us or np.nan for example in examples]),
        "predicted_us": np.exp(model.predict_logs(rows)),
    }
