"""A model trained ahead of any run, and its file: XGBoost's own, with a few attributes."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import xgboost

from ansorlite.cost_model.examples import COLUMNS, Array, Example, estimates, fit
from ansorlite.errors import Error, expect

FORMAT = 1
_SETTINGS = {
    "max_depth": 9,
    "eta": 0.1,
    "subsample": 0.8,
    "colsample_bytree": 0.5,
    "min_child_weight": 4,
    "seed": 0,
}
_TREES = 340
_FAILURE_SETTINGS = {"objective": "binary:logistic", "max_depth": 4, "eta": 0.2, "seed": 0}
_FAILURE_TREES = 40
_DIGEST, _UNSIGNED = re.compile(rb"sha256:.{64}", re.DOTALL), b"sha256:" + b"0" * 64


class Trained:
    def __init__(self, booster: xgboost.Booster) -> None:
        facts = json.loads(booster.attr("ansorlite") or "")
        if facts["format"] > FORMAT:
            raise Error(f"the cost model has format {facts['format']}: upgrade ansorlite")
        #: Of the GPUs that it was trained on.
        self.architectures: list[int] = facts["architectures"]
        # Columns go by name, so that features can be added. One that is gone counts as missing.
        places = [COLUMNS.index(c) if c in COLUMNS else -1 for c in facts["columns"]]
        self._columns = np.array(places, np.intp)
        if len(self._columns) != booster.num_features():
            raise ValueError("its trees and its columns do not match")
        self._booster = booster
        booster.set_param({"nthread": 1})
        failures = booster.attr("failures")
        self._failures = failures and xgboost.Booster(
            {"nthread": 1}, [], bytearray(failures, "utf-8")
        )

    @staticmethod
    def on(examples: Sequence[Example], architectures: Collection[int]) -> Trained:
        booster = fit(examples, estimates, _SETTINGS, _TREES, for_ranking=True)
        assert booster is not None
        facts = {"format": FORMAT, "architectures": sorted(architectures), "columns": COLUMNS}
        booster.set_attr(ansorlite=json.dumps(facts))
        if any(failed := [example.latency_us is None for example in examples]):
            data = xgboost.DMatrix(np.stack([example.row for example in examples]), failed)
            classifier = xgboost.train(_FAILURE_SETTINGS, data, _FAILURE_TREES)
            booster.set_attr(failures=classifier.save_raw("json").decode())
        return Trained(booster)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Trained:
        expect("cost_model", path, str | os.PathLike, "a path")
        try:
            content = Path(path).read_bytes()
            if b"ansorlite" not in content:
                raise ValueError("`ansorlite log train` did not write it")
            # XGBoost believes the lengths and links in a file, and damaged ones can crash it.
            if _sign(content) != content:
                raise ValueError("its content does not match its digest")
            return Trained(xgboost.Booster(model_file=bytearray(content)))
        except OSError as error:
            raise Error(f"cannot read the cost model {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise Error(f"{path} is not a cost model, or is damaged: {cause}") from error

    def to_bytes(self) -> bytes:
        self._booster.set_attr(_digest=_UNSIGNED.decode())  # By this name it comes first.
        return _sign(bytes(self._booster.save_raw("ubj")))

    def predict_logs(self, rows: Array) -> Array:
        """The logarithm of each row's time in microseconds."""
        return np.asarray(
            self._booster.inplace_predict(self._own(rows), base_margin=estimates(rows))
        )

    def risks(self, rows: Array) -> Array:
        if not self._failures:
            return np.zeros(len(rows), np.float32)
        return np.asarray(self._failures.inplace_predict(self._own(rows)))

    def _own(self, rows: Array) -> Array:
        return np.where(self._columns < 0, np.float32(np.nan), rows[:, self._columns])


def _sign(content: bytes) -> bytes:
    """Write the right digest into a model file's bytes, if they have a place for one."""
    digest = hashlib.sha256(_DIGEST.sub(_UNSIGNED, content, count=1)).hexdigest()
    return _DIGEST.sub(f"sha256:{digest}".encode(), content, count=1)


@cache
def shipped_model() -> Trained:
    return Trained.load(Path(__file__).with_name("shipped.ubj"))
