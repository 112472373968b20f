"""Whole networks in fp16 against PyTorch, on the same weights and under CUDA graphs."""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import ansorlite as al
from ansorlite.cli.display import live_progress, show_report
from ansorlite.compiler import verify
from ansorlite.compiler.network import open_network
from ansorlite.tasks import networks
from benchmarks import harness

WORKLOADS = {
    f"{name}-{batch}": (name, batch)
    for name, batches in {
        "resnet50": (1, 32),
        "mobilenet_v2": (1, 32),
        "bert": (1, 16),
        "vit_b_16": (1,),
        "gpt2": (1,),
    }.items()
    for batch in batches
}


def at_its_best(example: networks.Example) -> tuple[nn.Module, list[torch.Tensor]]:
    """The module in fp16 and channels-last, with its batch norms folded."""
    module = copy.deepcopy(example.module)
    for parent in list(module.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    inputs = [
        x.cuda().half().contiguous(**layout) if x.ndim == 4 else x.cuda()
        for x in example.inputs.values()
    ]
    return module.cuda().half().to(**layout), inputs


def replay_of(model: al.Model, inputs: dict[str, torch.Tensor]) -> Callable[[], None]:
    """The model's own graph, without the copies in and out: the peers' graphs have none either."""
    model.run(inputs)
    return model._engine.instance({name: x.shape for name, x in inputs.items()}).run


def host_us(model: al.Model, inputs: dict[str, torch.Tensor], calls: int = 50) -> float:
    """The median time that a call keeps the host busy."""
    times = []
    for _ in range(calls):
        torch.cuda.synchronize()
        began = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1e6, 1)


def measure(options: argparse.Namespace, workload: str) -> harness.Row:
    example = networks.example(*WORKLOADS[workload])
    file, inputs = example.to_onnx(), {name: x.cuda() for name, x in example.inputs.items()}
    settings: dict[str, Any] = {"inputs": example.inputs, "precision": "fp16", "log": options.log}
    row: harness.Row = {}
    if options.seconds:
        with live_progress() as progress:
            model = al.tune_network(file, seconds=options.seconds, progress=progress, **settings)
        report = model.report
        assert report is not None
        show_report(report)
        row = {"tuning_s": round(report.seconds, 1), "trials": len(report.history)}
        row["untuned_us"] = report.before_us and round(report.before_us, 1)
    else:
        model = al.compile(file, **settings)

    network = open_network(file, example.inputs)
    expected = verify.reference_outputs(network)
    models = {"fp16": model} | {
        precision: al.compile(file, inputs=example.inputs, precision=precision)
        for precision in options.also
    }
    row["error"] = {
        precision: float(f"{verify.relative_error(each.run(network.samples), expected):.2g}")
        for precision, each in models.items()
    }

    torch.backends.cudnn.benchmark = True
    module, arguments = at_its_best(example)
    peers: dict[str, Any] = {"eager": module}
    if options.compile:
        torch._inductor.config.freezing = True
        peers["max-autotune"] = torch.compile(
            copy.deepcopy(module), mode="max-autotune-no-cudagraphs"
        )
    runs = {"ansorlite": replay_of(model, inputs)}
    runs |= {f"ansorlite {p}, untuned": replay_of(models[p], inputs) for p in options.also}
    for name, peer in peers.items():
        runs[name] = harness.graphed(partial(peer, *arguments))
        with torch.no_grad():
            got = {"output": peer(*arguments).float().cpu().numpy()}
        row["error"][name] = float(f"{verify.relative_error(got, expected):.2g}")
    row["times"] = times = harness.side_by_side(runs, repeats=10)
    row["speedup"] = round(min(times[name]["us"] for name in peers) / times["ansorlite"]["us"], 2)
    return row | {"kernels": len(model.sources), "host_us": host_us(model, inputs)}


def main() -> None:
    parser = harness.parser(__doc__, WORKLOADS)
    parser.add_argument("--seconds", type=float, default=120, help="of tuning; 0 applies the log")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too (minutes)")
    parser.add_argument("--also", action="append", default=[], help="another precision, untuned")
    options = parser.parse_args()
    harness.fill(options, WORKLOADS, partial(measure, options))


if __name__ == "__main__":
    main()
