"""A detector with the layers of YOLOv8s, which decodes its boxes, and their suppression."""

from __future__ import annotations

from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn.functional import interpolate, max_pool2d

OVERLAP, MOST_KEPT = 0.45, 300
_APART = 4096.0  # Pixels by which each class's boxes are moved, so that no two classes overlap.
_CLASSES, _BINS = 80, 16
_STRIDES, _WIDTHS = (8, 16, 32), (128, 256, 512)


def _conv(given: int, width: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(given, width, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width, 1e-3), nn.SiLU())


class _CrossStage(nn.Module):
    """Half the channels pass through a chain of bottlenecks, and every stage of it is joined."""

    def __init__(self, given: int, width: int, count: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = width // 2, residual
        self.enter, self.leave = _conv(given, width), _conv((2 + count) * half, width)
        pairs = ([_conv(half, half, 3) for _ in range(2)] for _ in range(count))
        self.chain = nn.ModuleList(nn.Sequential(*pair) for pair in pairs)

    def forward(self, x: torch.Tensor) -> Any:
        parts = list(self.enter(x).chunk(2, 1))
        for link in self.chain:
            parts.append(parts[-1] + link(parts[-1]) if self.residual else link(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class _Pyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x: torch.Tensor) -> Any:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


def _stage(width: int, count: int) -> nn.Module:
    return nn.Sequential(_conv(width // 2, width, 3, 2), _CrossStage(width, width, count, True))


def _head(given: int, width: int, outputs: int) -> nn.Module:
    layers = _conv(given, width, 3), _conv(width, width, 3), nn.Conv2d(width, outputs, 1)
    return nn.Sequential(*layers)


class _Body(nn.Module):
    """For each place at three scales: a distribution for each side's distance, and class scores."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_conv(3, 32, 3, 2), _stage(64, 1), _stage(128, 2))
        self.middle, self.coarse = _stage(256, 2), nn.Sequential(_stage(512, 1), _Pyramid(512))
        widths = (768, 256), (384, 128), (384, 256), (768, 512)
        self.neck = nn.ModuleList(_CrossStage(*pair) for pair in widths)
        self.shrink = nn.ModuleList(_conv(width, width, 3, 2) for width in _WIDTHS[:2])
        self.boxes = nn.ModuleList(_head(width, 64, 4 * _BINS) for width in _WIDTHS)
        self.classes = nn.ModuleList(_head(width, 128, _CLASSES) for width in _WIDTHS)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        coarse = self.coarse(middle := self.middle(fine := self.fine(image)))
        middle = self.neck[0](torch.cat([interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.neck[1](torch.cat([interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.neck[2](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.shrink[1](middle), coarse], 1))
        scales = zip((fine, middle, coarse), self.boxes, self.classes, strict=True)
        return torch.cat([torch.cat([a(x), b(x)], 1).flatten(2) for x, a, b in scales], 2)


def _anchors(height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each place's centre in units of its stride, and that stride."""
    centres, strides = [], []
    for stride in _STRIDES:
        lines = (torch.arange(n // stride, dtype=torch.float32) + 0.5 for n in (height, width))
        centres.append(torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1]).flatten(1))
        strides.append(torch.full_like(centres[-1][0], stride))
    return torch.cat(centres, 1), torch.cat(strides)


class Detector(nn.Module):
    """Gives `[batch, 84, places]`: a box's centre and size in pixels, and each class's chance."""

    centres: torch.Tensor
    strides: torch.Tensor
    bins: torch.Tensor

    def __init__(self, side: int | None) -> None:
        """Without a side, the anchors follow from each image's size."""
        super().__init__()
        self.body, self.side = _Body(), side
        for name, x in zip(("centres", "strides"), _anchors(side or 32, side or 32), strict=True):
            self.register_buffer(name, x)
        self.register_buffer("bins", torch.arange(float(_BINS)).view(1, _BINS, 1, 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        sides, scores = self.body(image).split([4 * _BINS, _CLASSES], 1)
        chances = sides.view(len(image), 4, _BINS, -1).transpose(1, 2).softmax(1)
        before, after = nn.functional.conv2d(chances, self.bins)[:, 0].chunk(2, 1)
        centres, strides = (self.centres, self.strides) if self.side else _anchors(*image.shape[2:])
        low, high = centres - before, centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return torch.cat([boxes, scores.sigmoid()], 1)


class _Kept(torch.autograd.Function):
    """Exports as one NonMaxSuppression with its own threshold, as end-to-end detectors have it."""

    @staticmethod
    def forward(_: Any, boxes: torch.Tensor, scores: torch.Tensor, floor: float) -> torch.Tensor:
        (likely,) = torch.where(scores[0, 0] > floor)
        kept = likely[torchvision.ops.nms(boxes[0, likely], scores[0, 0, likely], OVERLAP)]
        return nn.functional.pad(kept[:MOST_KEPT, None], (2, 0))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, floor: float) -> Any:
        limits = (
            graph.op("Constant", value_t=torch.tensor([x])) for x in (MOST_KEPT, OVERLAP, floor)
        )
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def candidates(found: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """From a detector's result for one image: each place's corners, best score and its class."""
    centres, sizes, (scores, labels) = found[0, :2].T, found[0, 2:4].T, found[0, 4:].max(0)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores, labels


class EndToEnd(nn.Module):
    """A detector and its suppression within each class. Gives boxes, scores and classes."""

    def __init__(self, detector: Detector, floor: float) -> None:
        super().__init__()
        self.detector, self.floor = detector, floor

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        boxes, scores, labels = candidates(self.detector(image))
        apart = boxes + labels[:, None] * _APART
        kept = _Kept.apply(apart[None], scores[None, None], self.floor)[:, 2]  # type: ignore[no-untyped-call]
        return boxes[kept], scores[kept], labels[kept]
