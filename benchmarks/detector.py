"""A detector with the layers of YOLOv8s. It decodes its boxes, and leaves out their suppression."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d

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


class Detector(nn.Module):
    """Gives `[batch, 84, places]`: a box's centre and size in pixels, and each class's chance."""

    centres: torch.Tensor
    strides: torch.Tensor
    bins: torch.Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.body = _Body()
        lines = [torch.arange(side // stride) + 0.5 for stride in _STRIDES]
        grids = [torch.cartesian_prod(line, line).flip(1).T for line in lines]
        strides = [torch.full_like(x[0], stride) for x, stride in zip(grids, _STRIDES, strict=True)]
        self.register_buffer("centres", torch.cat(grids, 1))
        self.register_buffer("strides", torch.cat(strides))
        self.register_buffer("bins", torch.arange(float(_BINS)).view(1, _BINS, 1, 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        sides, scores = self.body(image).split([4 * _BINS, _CLASSES], 1)
        chances = sides.view(len(image), 4, _BINS, -1).transpose(1, 2).softmax(1)
        before, after = nn.functional.conv2d(chances, self.bins)[:, 0].chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, scores.sigmoid()], 1)
