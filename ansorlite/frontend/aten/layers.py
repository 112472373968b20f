"""Convolutions, pooling, resizing and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ansorlite.errors import Unsupported
from ansorlite.frontend.aten import trusted
from ansorlite.frontend.aten.rules import DECOMPOSITIONS, as_type, aten, decomposes, is_ordinary


def _for_each(count: int, sizes: Sequence[int]) -> list[int]:
    """PyTorch repeats a lone size for every dimension, and the exporter does not."""
    return list(sizes) * (count if len(sizes) == 1 else 1)


def _with_full_lists(op: Any, count: int, *arguments: Any) -> Any:
    full = [_for_each(count, x) if isinstance(x, Sequence) else x for x in arguments]
    is_short = count > 1 and any(isinstance(x, Sequence) and len(x) == 1 for x in arguments)
    return op(*full) if is_short else NotImplemented


@decomposes(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return _with_full_lists(aten.convolution.default, weight.dim() - 2, x, weight, *rest)


def _average_pool(
    op: Any, count: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,),
    ceil_mode: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> Any:  # fmt: skip
    """The exporter ignores the divisor."""
    if not x.is_floating_point():
        raise Unsupported(f"the operator {op} is not supported on integers")
    if divisor is None:
        lists = [kernel, stride, padding if any(padding) else [0] * count]
        return _with_full_lists(op, count, x, *lists, ceil_mode, counts_padding)
    kernel, stride, padding = (_for_each(count, s) for s in (kernel, stride or kernel, padding))
    pads: list[int] = []
    for size, width, step, pad in zip(x.shape[-count:], kernel, stride, padding, strict=True):
        last = (size + 2 * pad - width + (step - 1) * ceil_mode) // step * step
        last -= step * (ceil_mode and last >= size + pad)  # No window starts in the padding.
        pads = [pad, max(last + width - size - pad, 0), *pads]
    return op(aten.constant_pad_nd.default(x, pads), kernel, stride) * (math.prod(kernel) / divisor)


@decomposes(aten.adaptive_max_pool2d.default)
def _adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    sides = list(zip(x.shape[-2:], size, strict=True))
    if not all(new and old % new == 0 for old, new in sides):
        return NotImplemented
    return aten.max_pool2d_with_indices.default(x, [old // new for old, new in sides])


def _nearest(x: Tensor, size: Sequence[int], *scales: float | None, shift: float) -> Tensor:
    """Which pixel is nearest follows PyTorch's own arithmetic, which is in fp32."""
    is_small = len(size) == 2 and sum(size) <= 128  # On the CPU, another kernel takes those.
    ignores_scales = tuple(size) == x.shape[2:] and len(size) > 1 if x.is_cuda else is_small
    for dim, new in enumerate(size, 2):
        old, scale = x.shape[dim], scales[dim - 2] if scales[dim - 2 :] else None
        step = float(np.float32(1 / scale) if scale else np.float32(old) / np.float32(new))
        if not shift and ignores_scales and new in (old, 2 * old):
            step = old / new
        places = torch.arange(new, dtype=torch.float32, device=x.device)
        x = x.index_select(dim, as_type((places + shift) * step, torch.int64).clamp(max=old - 1))
    return x


def _nearest_by_factors(op: Any, shift: float, x: Tensor, size: Any, factors: Any) -> Any:
    if op in trusted.CONDITIONS and trusted.CONDITIONS[op](x, size, factors):
        return NotImplemented
    return _nearest(x, size or _scaled_sizes(x, factors), *factors or (), shift=shift)


def _scaled_sizes(x: Tensor, factors: Sequence[float]) -> list[int]:
    return [int(old * factor) for old, factor in zip(x.shape[2:], factors, strict=True)]


def _linear_by_factors(op: Any, x: Tensor, size: Any, corners: bool, factors: Any) -> Any:
    """PyTorch copies a dimension whose size a factor leaves alone; on a GPU, only if all are so."""
    if not factors:
        return NotImplemented
    same = [new == old for new, old in zip(_scaled_sizes(x, factors), x.shape[2:], strict=True)]
    used = [1.0 if is_same else factor for is_same, factor in zip(same, factors, strict=True)]
    if used == list(factors) or (x.is_cuda and not all(same)):
        return NotImplemented
    return op(x, size, corners, used)


for _op in aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec:
    DECOMPOSITIONS[_op] = partial(_linear_by_factors, _op)
for _rank in 2, 3:
    _op = getattr(aten, f"avg_pool{_rank}d").default
    DECOMPOSITIONS[_op] = partial(_average_pool, _op, _rank)
    _op = getattr(aten, f"max_pool{_rank}d_with_indices").default
    DECOMPOSITIONS[_op] = partial(_with_full_lists, _op, _rank)
for _rank in 1, 2, 3:
    for _name, _shift in ("upsample_nearest", 0.0), ("_upsample_nearest_exact", 0.5):
        _packet = getattr(aten, f"{_name}{_rank}d")
        DECOMPOSITIONS[_packet.default] = partial(_nearest, shift=_shift)
        DECOMPOSITIONS[_packet.vec] = partial(_nearest_by_factors, _packet.vec, _shift)


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """In the one form that is folded into a convolution, whichever library PyTorch would call."""
    is_training, *numbers = rest
    if is_training or mean is None or not is_ordinary(x, weight, bias, mean, variance):
        return NotImplemented
    op = aten._native_batch_norm_legit_no_training.default
    return op(x, weight, bias, mean, variance, *numbers)


@decomposes(aten.addbmm.default)
def _add_summed_products(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)
