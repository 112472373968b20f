"""How well the cost model ranks recorded trials of tasks that it was not trained on."""

from __future__ import annotations

import argparse
import statistics
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ansorlite.cost_model.examples import Array, Example, estimates, examples_of
from ansorlite.cost_model.trained import Trained
from ansorlite.plan.log import read

MEASUREMENTS = Path(__file__).parent.parent / "cost_model" / "measurements.jsonl.xz"
_FOLDS, _LEAST_TRIALS, _TOP = 5, 32, 8


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]


def scores(predicted: Array, times: Array) -> tuple[float, float, float, float]:
    """Rank correlation, recall of the fastest few, and the first and the first few picks' loss."""
    shuffled = np.random.default_rng(0).permutation(len(times))  # A log's order breaks no tie.
    picks = shuffled[np.argsort(predicted[shuffled], kind="stable")[:_TOP]]
    recall = len(np.intersect1d(picks, np.argsort(times)[:_TOP])) / _TOP
    correlation = np.corrcoef(_ranks(predicted), _ranks(times))[0, 1] if np.ptp(predicted) else 0
    return correlation, recall, times[picks[0]] / times.min(), times[picks].min() / times.min()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, nargs="?", default=MEASUREMENTS)
    examples, architectures = examples_of(read(parser.parse_args().log))
    folds: list[dict[str, list[Example]]] = [defaultdict(list) for _ in range(_FOLDS)]
    for example in examples:
        key = example.task.split()[0]
        folds[zlib.crc32(key.encode()) % _FOLDS][example.task].append(example)
    found: dict[str, list[Sequence[float]]] = defaultdict(list)
    for fold in folds:
        model = Trained.on([e for e in examples if e.task not in fold], architectures)
        for trials in fold.values():
            if len(working := [e for e in trials if e.latency_us]) >= _LEAST_TRIALS:
                rows, times = np.stack([e.row for e in working]), [e.latency_us for e in working]
                found["analytical"].append(scores(estimates(rows), np.array(times)))
                found["trained"].append(scores(model.predict_logs(rows), np.array(times)))
    tasks, failed = sum(map(len, folds)), sum(e.latency_us is None for e in examples)
    print(
        f"{len(examples)} trials ({failed} failed), {tasks} tasks, {len(found['trained'])} scored"
    )
    for name, rows in found.items():
        correlation, recall, first, few = zip(*rows, strict=True)
        print(
            f"{name}: rank correlation {statistics.mean(correlation):.2f}, "
            f"top-{_TOP} recall {statistics.mean(recall):.2f}, "
            f"first pick {statistics.geometric_mean(first):.3f} x the best, "
            f"best of {_TOP} picks {statistics.geometric_mean(few):.3f} x"
        )


if __name__ == "__main__":
    main()
