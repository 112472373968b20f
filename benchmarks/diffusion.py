"""Stable Diffusion 1.5's VAE decoder, and the two finest levels of its U-Net."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

_GROUPS = 32
_HEADS, _TIME_WIDTH = 8, 1280
#: The shape of the text encoder's result for one prompt.
TEXT = 77, 768


def _conv(given: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(given, width, 3, stride, padding=1)


def _norm_conv(given: int, width: int, epsilon: float) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(_GROUPS, given, epsilon), nn.SiLU(), _conv(given, width))


def _upsample(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2.0), _conv(width, width))


class _Residual(nn.Module):
    def __init__(self, given: int, width: int, is_timed: bool = False) -> None:
        super().__init__()
        epsilon = 1e-5 if is_timed else 1e-6
        self.first, self.second = (_norm_conv(x, width, epsilon) for x in (given, width))
        self.shortcut = nn.Identity() if given == width else nn.Conv2d(given, width, 1)
        self.time = nn.Linear(_TIME_WIDTH, width) if is_timed else None

    def forward(self, x: torch.Tensor, time: Any = None) -> Any:
        y = self.first(x)
        if self.time is not None:
            y = y + self.time(silu(time))[:, :, None, None]
        return self.shortcut(x) + self.second(y)


class _Attention(nn.Module):
    def __init__(self, width: int, source: int, heads: int, bias: bool = False) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(x, width, bias) for x in (width, source, source))
        self.output, self.heads = nn.Linear(width, width), heads

    def forward(self, x: torch.Tensor, source: torch.Tensor) -> Any:
        parts = self.q(x), self.k(source), self.v(source)
        q, k, v = (y.view(*y.shape[:2], self.heads, -1).transpose(1, 2) for y in parts)
        return self.output(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, width, 1e-6)
        self.attention = _Attention(width, width, heads=1, bias=True)

    def forward(self, x: torch.Tensor) -> Any:
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        return x + self.attention(pixels, pixels).transpose(1, 2).reshape(x.shape)


def vae_decoder() -> nn.Module:
    """From 4 channels of latents to an image with eight times their side."""
    layers = [nn.Conv2d(4, 4, 1), _conv(4, 512)]
    layers += _Residual(512, 512), _PixelAttention(512), _Residual(512, 512)
    for given, width in (512, 512), (512, 512), (512, 256), (256, 128):
        layers += (_Residual(x, width) for x in (given, width, width))
        layers += [_upsample(width)] if width > 128 else []
    return nn.Sequential(*layers, _norm_conv(128, 3, 1e-6))


class _Transformer(nn.Module):
    """Self-attention, attention to the text, and a GEGLU, over the pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(_GROUPS, width, 1e-6), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = (_Attention(width, source, _HEADS) for source in (width, TEXT[1]))
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: torch.Tensor, text: torch.Tensor) -> Any:
        x = self.enter(image).flatten(2).transpose(1, 2)
        x = x + self.own(normed := self.norms[0](x), normed)
        x = x + self.cross(self.norms[1](x), text)
        value, gate = self.widen(self.norms[2](x)).chunk(2, 2)
        x = x + self.narrow(value * gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape))


class _Layer(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.residual, self.transformer = _Residual(given, width, True), _Transformer(width)

    def forward(self, x: torch.Tensor, time: torch.Tensor, text: torch.Tensor) -> Any:
        return self.transformer(self.residual(x, time), text)


class UNet(nn.Module):
    """Levels of 320 and 640 channels, with one layer each on the way down and so two back up."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(
            nn.Linear(320, _TIME_WIDTH), nn.SiLU(), nn.Linear(_TIME_WIDTH, _TIME_WIDTH)
        )
        self.enter, self.leave = _conv(4, 320), _norm_conv(320, 4, 1e-5)
        self.fine, self.coarse, self.middle = _Layer(320, 320), _Layer(320, 640), _Layer(640, 640)
        self.shrink, self.grow = _conv(320, 320, stride=2), _upsample(640)
        self.turn = _Residual(640, 640, is_timed=True)
        widths = (1280, 640), (960, 640), (960, 320), (640, 320)
        self.up = nn.ModuleList(_Layer(*pair) for pair in widths)

    def forward(self, latents: torch.Tensor, step: torch.Tensor, text: torch.Tensor) -> Any:
        rates = torch.exp(torch.arange(160, device=step.device) * (-math.log(10000) / 160))
        angles = step[:, None].float() * rates
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(latents.dtype))
        skips = [self.enter(latents)]
        skips.append(self.fine(skips[-1], time, text))
        skips.append(self.shrink(skips[-1]))
        skips.append(self.coarse(skips[-1], time, text))
        x = self.turn(self.middle(skips[-1], time, text), time)
        for number, layer in enumerate(self.up):
            x = layer(torch.cat([self.grow(x) if number == 2 else x, skips.pop()], 1), time, text)
        return self.leave(x)
