"""A model trained ahead of any run, and its file: XGBoost's own, with a few attributes."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import xgboost

from ansorlite.cost_model.examples import COLUMNS, Array, Example, estimates, fit
from ansorlite.errors import Error, expect

FORMAT = 1
_SETTINGS = {
    "max_depth": 7,
    "eta": 0.06,
    "subsample": 0.8,
    "colsample_bytree": 0.5,
    "min_child_weight": 8,
    "seed": 0,
}
_TREES = 300


class Trained:
    def __init__(self, booster: xgboost.Booster) -> None:
        facts = json.loads(booster.attr("ansorlite") or "")
        if facts["format"] > FORMAT:
            raise Error(f"the cost model has format {facts['format']}: upgrade ansorlite")
        #: Of the GPUs that it was trained on.
        self.architectures: list[int] = facts["architectures"]
        # Columns go by name, so that features can be added. One that is gone counts as missing.
        self._columns = [COLUMNS.index(c) if c in COLUMNS else -1 for c in facts["columns"]]
        if len(self._columns) != booster.num_features():
            raise ValueError("its trees and its columns do not match")
        self._booster = booster
        booster.set_param({"nthread": 1})

    @staticmethod
    def on(examples: Sequence[Example], architectures: Collection[int]) -> Trained:
        booster = fit(examples, estimates, _SETTINGS, _TREES)
        assert booster is not None
        facts = {"format": FORMAT, "architectures": sorted(architectures), "columns": COLUMNS}
        booster.set_attr(ansorlite=json.dumps(facts))
        return Trained(booster)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Trained:
        expect("cost_model", path, str | os.PathLike, "a path")
        try:
            content = Path(path).read_bytes()
            if b"ansorlite" not in content:
                raise ValueError("`ansorlite log train` did not write it")
            return Trained(xgboost.Booster(model_file=bytearray(content)))
        except OSError as error:
            raise Error(f"cannot read the cost model {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise Error(f"{path} is not a cost model, or is damaged: {cause}") from error

    def to_bytes(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))

    def predict_logs(self, rows: Array) -> Array:
        """The logarithm of each row's time in microseconds."""
        own = np.pad(rows, [(0, 0), (0, 1)], constant_values=np.nan).take(self._columns, axis=1)
        return np.asarray(self._booster.inplace_predict(own, base_margin=estimates(rows)))


@cache
def shipped() -> Trained:
    return Trained.load(Path(__file__).with_name("shipped.ubj"))
