"""The models that `serving.py` deploys, each with calls that make one round of its use."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from torch import nn

import ansorlite as al
from ansorlite.tasks import networks
from benchmarks import examples

Calls = list[Mapping[str, torch.Tensor]]

_ADDRESSES = 16  # More sets of tensors than a model keeps graphs for.
_PROMPT, _STEPS = 128, 127
_BOXES = 300


class Served(NamedTuple):
    model: al.Model
    calls: Calls


def fixed(example: networks.Example, **options: Any) -> Served:
    model = al.compile(example.to_onnx(), inputs=example.inputs, precision="fp16", **options)
    return Served(model, [example.inputs] * _ADDRESSES)


def ranged_bert(**options: Any) -> Served:
    """BERT-base, at another batch and length in each call."""
    ranges, seeded = {"batch": (1, 16), "sequence": (8, 512)}, torch.Generator().manual_seed(0)
    model = al.compile("bert", shapes=ranges, precision="fp16", **options)
    shapes = ((1 + 5 * n % 16, 40 + 29 * n) for n in range(_ADDRESSES))
    tokens = (torch.randint(30_000, shape, generator=seeded) for shape in shapes)
    return Served(model, [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in tokens])


def decoder(**options: Any) -> Served:
    """SmolLM2-135M with its cache as state: a prompt, and then single tokens."""
    from benchmarks import decoders, decoding

    with tempfile.TemporaryDirectory() as folder:
        decoders.export(decoders.seeded_model("smollm2", "cuda").float(), path := Path(folder, "m"))
        shapes = decoding.RANGES | {"batch": 1}
        model = al.compile(path, shapes=shapes, precision="fp16", state="auto", **options)
    places = torch.arange(_PROMPT + _STEPS)[None].split([_PROMPT] + [1] * _STEPS, 1)
    masks = (torch.ones(1, int(x.max()) + 1, dtype=torch.int64) for x in places)
    calls: Calls = [
        {"input_ids": 97 * x, "attention_mask": mask, "position_ids": x}
        for x, mask in zip(places, masks, strict=True)
    ]
    return Served(model, calls)


class _Suppressing(nn.Module):
    """Of a detector's best boxes, those that non-maximum suppression keeps, with their scores."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        centres, sides, chances = self.detector(image)[0].T.split([2, 2, 80], 1)
        scores, best = chances.amax(1).topk(_BOXES)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)[best]
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        return torch.cat([boxes, scores[:, None]], 1)[kept]


def detector(**options: Any) -> Served:
    example = examples.example("yolov8s-1")
    return fixed(networks.Example(_Suppressing(example.module).eval(), example.inputs), **options)


KINDS: dict[str, Callable[..., Served]] = {
    "bert-ranged": ranged_bert,
    "smollm2": decoder,
    "yolov8s-nms": detector,
}


def served(workload: str, log: Path | None) -> Served:
    """One of `KINDS`, or a network of fixed size such as `resnet50-1`."""
    make = KINDS.get(workload) or partial(fixed, examples.example(workload))
    return make(log=log)
