"""What a shortcut costs a network: little or no tuning, or one model for a range of sizes.

Each run has a log of its own, named after `--log`. A row's models are timed side by side.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ansorlite as al
from ansorlite.inspection.report import Status
from ansorlite.ir.extents import Sizes
from ansorlite.measure.tolerances import TOLERANCES, relative_error
from ansorlite.tasks import networks
from benchmarks import corpus, harness


@dataclass(frozen=True)
class Arm:
    #: Of each sitting. Later ones resume from the earlier ones' log.
    seconds: Sequence[float]
    shapes: Mapping[str, Any] = field(default_factory=dict)
    #: An earlier run that it goes on from, with a copy of its log.
    after: str | None = None

    def serves(self, sizes: Sizes) -> bool:
        return all(isinstance(n, tuple) or n == sizes[name] for name, n in self.shapes.items())


@dataclass(frozen=True)
class Study:
    example: Callable[[], networks.Example]
    runs: Mapping[str, Arm]
    #: Where it is timed.
    sizes: Sequence[Sizes] = ({},)


def _held_out(name: str) -> Study:
    """A long sitting ends early, when its passes inside the network are over. Another follows."""
    runs = {"no trials": Arm([]), "60 s": Arm([60]), "600 s": Arm([540, 90], after="60 s")}
    return Study(lambda: corpus.held_out_networks()[name], runs)


def _ranged_study(
    name: str, ranges: Mapping[str, tuple[int, int]], *points: Sequence[int]
) -> Study:
    sizes = [dict(zip(ranges, point, strict=True)) for point in points]
    exact = {_label(each): Arm([60], each) for each in sizes}
    return Study(partial(networks.example, name, 2), {"ranged": Arm([120], ranges), **exact}, sizes)


def _label(sizes: Sizes) -> str:
    return "x".join(map(str, sizes.values())) or "fixed"


STUDIES = {
    "resnext50": _held_out("resnext50_32x4d, batch 8"),
    "bert-medium": _held_out("bert-medium, 4 x 192"),
    "bert-ranged": _ranged_study(
        "bert", {"batch": (1, 64), "sequence": (1, 512)}, (3, 77), (12, 300)
    ),
    "resnet50-ranged": _ranged_study("resnet50", {"batch": (1, 64)}, (3,), (24,)),
}


def relative_errors(
    models: Mapping[str, al.Model], example: networks.Example, inputs: Sequence[Any]
) -> dict[str, float]:
    """Each model's relative L2 error against the PyTorch module, in fp32 on the CPU."""
    with torch.no_grad():
        expected = {"y": example.module(*map(torch.from_numpy, inputs)).numpy()}
    errors = {name: relative_error({"y": m(*inputs)}, expected) for name, m in models.items()}
    if not all(error <= TOLERANCES["float16"] for error in errors.values()):
        raise SystemExit(f"a model is beyond its tolerance: {errors}")
    return {name: float(f"{error:.2g}") for name, error in errors.items()}


def time_models(models: Mapping[str, al.Model], inputs: Sequence[Any]) -> harness.Row:
    tensors = [torch.from_numpy(x).cuda() for x in inputs]
    graphs = {
        name: harness.capture_graph(partial(model, *tensors)) for name, model in models.items()
    }
    return harness.side_by_side(graphs, 10)


def sitting(file: bytes, seconds: float, **settings: Any) -> tuple[al.Model, harness.Row]:
    """The tuned model, and at how many seconds and trials each stage of its run began."""
    stages: dict[str, tuple[float, int]] = {}

    def note(status: Status) -> None:
        stages.setdefault(status.stage, (round(status.seconds, 1), status.trials))

    model = al.tune_network(file, seconds=seconds, progress=note, **settings)
    report = model.report
    assert report is not None
    done = {"seconds": round(report.seconds, 1), "trials": len(report.history)}
    return model, done | {"error": report.error, "stages": stages}


def carry_out(row: str, study: Study, results: harness.Results, stem: Path, end: float) -> bool:
    """Whether it finished. No sitting starts that would last beyond `end`."""

    @cache
    def export() -> tuple[bytes, networks.Example]:
        example = study.example()
        return example.to_onnx(dimensions=list(study.sizes[0])), example

    def settings(name: str) -> dict[str, Any]:
        run, log = study.runs[name], stem.with_stem(f"{stem.stem}-{row}-{name}".replace(" ", "-"))
        return {"precision": "fp16", "shapes": run.shapes, "log": log if run.seconds else None}

    tuned: dict[str, al.Model] = {}
    for name, run in study.runs.items():
        for number, seconds in enumerate(run.seconds, 1):
            if row not in results.lacking(label := f"{name} #{number}"):
                continue
            if time.monotonic() + seconds > end:
                return False
            if run.after and not settings(name)["log"].exists():
                shutil.copy(settings(run.after)["log"], settings(name)["log"])
            tuned[name], facts = sitting(export()[0], seconds, **settings(name))
            results.add(row, {label: facts})
    if row in results.lacking("times"):
        (file, example), found = export(), {}
        models = {
            name: tuned.get(name) or al.compile(file, **settings(name)) for name in study.runs
        }
        for sizes in study.sizes:
            inputs = [
                np.resize(x.numpy(), (*sizes.values(), *x.shape[len(sizes) :]))
                for x in example.inputs.values()
            ]
            serving = {n: m for n, m in models.items() if study.runs[n].serves(sizes)}
            errors, times = relative_errors(serving, example, inputs), time_models(serving, inputs)
            best = min(each["us"] for each in times.values())
            found[_label(sizes)] = {
                name: each | {"of_best": round(each["us"] / best, 3), "error": errors[name]}
                for name, each in times.items()
            }
        results.add(row, {"times": found})
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, STUDIES)
    parser.add_argument("--seconds", type=float, default=7200, help="after which no tuning runs")
    options = parser.parse_args(arguments)
    results, end = harness.Results(options, STUDIES, STUDIES), time.monotonic() + options.seconds
    options.log.parent.mkdir(parents=True, exist_ok=True)
    for row in options.rows or STUDIES:
        if not carry_out(row, STUDIES[row], results, options.log, end):
            print(f"{row} needs more time; the same command resumes it")


if __name__ == "__main__":
    main()
