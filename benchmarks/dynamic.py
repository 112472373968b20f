"""Networks whose sizes vary or depend on data, against their peers on a GPU."""

from __future__ import annotations

import argparse
import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
import torchvision
from torch import nn

import ansorlite as al
from ansorlite.tasks import networks
from benchmarks import detector, harness, peers

_BOXES, _CLASSES, _OBJECTS = 8400, 80, 200
_CANDIDATES = 300  # Places that pass the whole detector's threshold.
_SIDES = 320, 480, 640, 960, 1280


def _exported(module: nn.Module, sample: torch.Tensor, /, **axes: Mapping[int, str]) -> bytes:
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), (sample,), file, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    return bytes(file.getvalue())


def _built(options: argparse.Namespace, file: Any, **how: Any) -> al.Model:
    if options.seconds:
        return al.tune_network(file, seconds=options.seconds, log=options.log, **how)
    return al.compile(file, log=options.log if options.log.exists() else None, **how)


def _check(got: torch.Tensor, wanted: torch.Tensor) -> float:
    error = float((got.cpu().float() - wanted).norm() / wanted.norm())
    if not error <= 1e-2:
        raise SystemExit(f"the result is off by {error:.2g}")
    return float(f"{error:.2g}")


def wall_us(runs: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The median time from a call to its results, over 200 rounds in which they take turns."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(220):
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return {name: round(statistics.median(own[20:]) * 1e6, 1) for name, own in times.items()}


def free_lstm(options: argparse.Namespace) -> harness.Row:
    """Two layers of 512 at batch 16, built once for 1 to 1,024 steps. Both run as graphs."""
    module = nn.LSTM(512, 512, 2)
    file = _exported(module, torch.randn(8, 16, 512), x={0: "length"})
    model = _built(options, file, shapes={"length": (1, 1024)}, precision="fp16")
    inputs = [torch.randn(length, 16, 512) for length in (20, 128, 1000)]
    with torch.no_grad():
        errors = [_check(model(x.cuda())[0], module(x)[0]) for x in inputs[:2]]
    module.half().cuda().flatten_parameters()
    row: harness.Row = {"error": max(errors)}
    for x in inputs:
        runs = {"ansorlite": partial(model, x.cuda()), "cudnn": partial(module, x.half().cuda())}
        graphs = {name: harness.capture_graph(run) for name, run in runs.items()}
        row[f"{len(x)} steps"] = harness.side_by_side(graphs, 2)
    return row


def crowded_boxes() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Corners, scores and classes of boxes that crowd around objects, as a detector's do."""
    centres, sizes = 640 * torch.rand(_OBJECTS, 2), 20 + 150 * torch.rand(_OBJECTS, 2)
    owners = torch.randint(_OBJECTS, (_BOXES,))
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)[owners]
    boxes += 0.1 * sizes.repeat(1, 2)[owners] * torch.randn(_BOXES, 4).clamp(-3, 3)
    return boxes, (torch.randperm(_BOXES) + 1) / _BOXES, owners % _CLASSES


def suppression_file(by_class: bool) -> onnx.ModelProto:
    """From boxes, scores and classes to the boxes kept, in one of the two ways that files have.

    Each class has a row of scores, or else its boxes are moved away from the others'.
    """
    rows = "own = Equal(kinds, labels) s = Where(own, scores, floor) b = Identity(x)"
    moved = "k = Cast<to=1>(labels) d = Mul(k, apart) c = Unsqueeze(d, last) b = Add(x, c)"
    body = rows if by_class else f"{moved} s = Unsqueeze(scores, first)"
    file = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17]> nms (float[{_BOXES}, 4] x,
        float[{_BOXES}] scores, int64[{_BOXES}] labels) => (int64[?] kept) {{ {body}
            boxes = Unsqueeze(b, first) each = Unsqueeze(s, first)
            found = NonMaxSuppression(boxes, each, most, overlap{", floor" * by_class})
            kept = Gather<axis=1>(found, two) }}"""
    )
    weights = {"kinds": np.arange(_CLASSES)[:, None], "first": [0], "last": [1], "two": 2}
    reals = {"floor": [0], "apart": 1024, "overlap": [detector.OVERLAP]}
    weights |= {"most": [_BOXES]} | {name: np.float32(x) for name, x in reals.items()}  # type: ignore[arg-type]
    used = {name for node in file.graph.node for name in node.input}
    file.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in weights.items()
        if name in used
    )
    return file


def suppression(by_class: bool, options: argparse.Namespace) -> harness.Row:
    """8,400 boxes of 80 classes, of which none falls to a threshold."""
    model, inputs = _built(options, suppression_file(by_class)), [x.cuda() for x in crowded_boxes()]
    runs = {
        "ansorlite": partial(model, *inputs),
        "torchvision": partial(torchvision.ops.batched_nms, *inputs, detector.OVERLAP),
    }
    ours, theirs = (set(run().tolist()) for run in runs.values())
    if len(ours ^ theirs) > 2:  # Moving a box rounds its corners.
        raise SystemExit(f"{len(ours ^ theirs)} of {len(theirs)} boxes differ")
    return {"kept": len(ours), "differing": len(ours ^ theirs), "wall_us": wall_us(runs)}


def _detector(side: int | None) -> detector.Detector:
    torch.manual_seed(0)
    module = detector.Detector(side)
    networks.image_classifier(module.body, 1, 256)  # For its batch norms.
    return module.eval()


def whole_detector(options: argparse.Namespace) -> harness.Row:
    """YOLOv8s at 640 pixels and its suppression. The peer's network is one CUDA graph."""
    module, x = _detector(640), torch.randn(1, 3, 640, 640)
    with torch.no_grad():
        floor = float(detector.candidates(module(x))[1].topk(_CANDIDATES).values[-1])
    model = _built(options, _exported(detector.EndToEnd(module, floor), x), precision="fp16")
    with torch.no_grad():
        eager = peers.eager(networks.Example(module, {"x": x}))
        plain = partial(lambda image: detector.candidates(eager.func(image).float()), *eager.args)
        compiled = peers.compiled(plain, options.mode, nullcontext)
        held: list[torch.Tensor] = []
        replay = harness.capture_graph(lambda: held.__setitem__(slice(None), compiled()))

    def peer() -> tuple[torch.Tensor, ...]:
        replay()
        (likely,) = torch.where(held[1] > floor)
        found = [y[likely] for y in held]
        kept = torchvision.ops.batched_nms(*found, detector.OVERLAP)[: detector.MOST_KEPT]
        return tuple(y[kept] for y in found)

    runs: dict[str, Callable[[], Any]] = {
        "ansorlite": partial(model, x.cuda()),
        "torch.compile": peer,
    }
    kept = {name: len(run()[0]) for name, run in runs.items()}
    return {"mode": options.mode, "kept": kept, "wall_us": wall_us(runs)}


def ranged_detector(options: argparse.Namespace) -> harness.Row:
    """YOLOv8s for 320 to 1,280 pixels, against a model for each very size."""
    module, ends = _detector(None), (_SIDES[0], _SIDES[-1])
    file = _exported(module, torch.randn(1, 3, 64, 64), x={2: "height", 3: "width"})
    ranged = _built(options, file, shapes={"height": ends, "width": ends}, precision="fp16")
    row: harness.Row = {}
    for side in options.sides:
        x = torch.randn(1, 3, side, side)
        fixed = _built(options, _exported(_detector(side), x), precision="fp16")
        runs = {"ranged": partial(ranged, x.cuda()), "fixed": partial(fixed, x.cuda())}
        _check(runs["ranged"](), runs["fixed"]().cpu())
        graphs = {name: harness.capture_graph(run) for name, run in runs.items()}
        row[f"{side} pixels"] = harness.side_by_side(graphs, 5)
    return row


ROWS: dict[str, Callable[[argparse.Namespace], harness.Row]] = {
    "lstm-free": free_lstm,
    "nms-by-class": partial(suppression, True),
    "nms-by-offset": partial(suppression, False),
    "detector-nms": whole_detector,
    "detector-ranged": ranged_detector,
}


def main() -> None:
    parser = harness.parser(__doc__, ROWS)
    parser.add_argument("--seconds", type=float, default=120, help="of tuning; 0 applies the log")
    parser.add_argument("--sides", type=int, nargs="+", default=_SIDES[1:-1], help="in pixels")
    parser.add_argument(
        "--mode", choices=peers.MODES, default="max-autotune", help="torch.compile's"
    )
    options = parser.parse_args()
    results = harness.Results(options, ROWS, default=ROWS)
    for name in results.lacking("tuning_s"):
        torch.manual_seed(0)
        results.add(name, ROWS[name](options) | {"tuning_s": options.seconds})


if __name__ == "__main__":
    main()
