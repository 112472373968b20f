"""Train the shipped cost model again, with more logs and without the networks that are held out.

It rewrites `shipped.ubj`, `measurements.jsonl.xz` and `held_out.json` in `cost_model/`.
"""

from __future__ import annotations

import argparse
import json
import lzma
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.cost_model.examples import Example, examples_of
from ansorlite.cost_model.trained import Trained
from ansorlite.plan import log
from ansorlite.plan.pruning import distinct
from ansorlite.plan.records import Record
from benchmarks import examples
from benchmarks.cost_model import MEASUREMENTS, scores

RESULTS = Path(__file__).with_name("results")
_LEAST_TRIALS = 16


def task_keys(workload: str) -> set[str]:
    """As the benchmark tunes it, with its alternatives."""
    example = examples.example(workload)
    opened = open_network(example.to_onnx(), example.inputs, precision="fp16")
    return import_whole(opened).program.task_keys


def trials_in(paths: Iterable[Path]) -> list[Record]:
    records = distinct(record for path in paths for record in log.read(path))
    return [record for record in records if isinstance(record, Record)]


def show_scores(models: Mapping[str, Trained], unseen: Sequence[Record]) -> None:
    by_task = defaultdict[str, list[Example]](list)
    for example in examples_of(unseen)[0]:
        by_task[example.task] += [example] * bool(example.latency_us)
    tasks = [own for own in by_task.values() if len(own) >= _LEAST_TRIALS]
    for name, model in models.items() if tasks else ():
        predicted = (model.predict_logs(np.stack([x.row for x in own])) for own in tasks)
        times = (np.array([x.latency_us for x in own]) for own in tasks)
        correlation, _, first, few = np.array(list(map(scores, predicted, times))).T
        print(
            f"{name}, on {len(tasks)} held-out tasks: rank correlation {correlation.mean():.2f}, "
            f"first pick {np.exp(np.log(first).mean()):.3f} x the best, "
            f"best of 8 picks {np.exp(np.log(few).mean()):.3f} x"
        )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", help="beside those in benchmarks/results")
    parser.add_argument("--hold-out", nargs="*", default=[], help="networks, such as yolov8s-1")
    parser.add_argument("--folder", type=Path, default=MEASUREMENTS.parent, help="of the model")
    options = parser.parse_args(arguments)
    model, data, names = (
        options.folder / x for x in ("shipped.ubj", MEASUREMENTS.name, "held_out.json")
    )
    held = json.loads(names.read_text())
    for name in options.hold_out:  # Its keys of earlier days stay out too.
        held[name] = sorted(task_keys(name).union(held.get(name, ())))
    banned = {key for keys in held.values() for key in keys}
    trials = trials_in([data, *sorted(RESULTS.glob("*.jsonl*")), *options.logs])
    kept = [trial for trial in trials if trial.definition.key not in banned]
    trained = Trained.on(*examples_of(kept))
    print(f"{len(kept)} trials of {len({x.definition.key for x in kept})} tasks")
    unseen = [x for x in trials if x.definition.key in banned]
    for others in unseen, trials_in(RESULTS.glob("searches/r*.jsonl.xz")):
        if others:
            show_scores({"before": Trained.load(model), "after": trained}, others)
    data.write_bytes(lzma.compress("".join(map(log.line_of, kept)).encode()))
    model.write_bytes(trained.to_bytes())
    lines = (f" {json.dumps(name)}: {json.dumps(keys)}" for name, keys in held.items())
    names.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
