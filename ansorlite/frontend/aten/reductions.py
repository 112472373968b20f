"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ansorlite.frontend.aten.rules import (
    DECOMPOSITIONS,
    as_type,
    aten,
    decomposes,
    is_empty,
    is_ordinary,
    prims,
    real_type,
)


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def _dimensions(x: Tensor, dim: Any) -> list[int]:
    """None, or an empty list, stands for all."""
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _sum_or_mean(
    op: Any, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """The exporter converts the result to `dtype`, where PyTorch converts the elements."""
    wanted = _accumulator(x, dtype)
    if x.dim() == 0:
        return as_type(x, wanted).clone()
    if wanted == torch.bool:
        return as_type(x, wanted).any(_dimensions(x, dim), keepdim)
    if dim and dtype is None and wanted == x.dtype:
        return NotImplemented
    y = as_type(x, wanted)
    return as_type(op(as_type(y, _accumulator(y, None)), _dimensions(x, dim), keepdim), wanted)


decomposes(aten.sum.default, aten.sum.dim_IntList)(partial(_sum_or_mean, aten.sum.dim_IntList))


@decomposes(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The mean of nothing is NaN, where ReduceMean gives 0."""
    count = math.prod(x.shape[n] for n in _dimensions(x, dim)) if x.dim() else 1
    if statically_known_true(count > 0):
        return _sum_or_mean(aten.mean.dim, x, dim, keepdim, dtype=dtype)
    wanted = _accumulator(x, dtype)
    total = x.sum(_dimensions(x, dim), keepdim, dtype=torch.promote_types(wanted, torch.float32))
    return as_type(total / count, wanted)


@decomposes(aten.prod.default, aten.prod.dim_int)
def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if x.dim() and dim is not None and dtype is None and x.dtype == _accumulator(x, None):
        return NotImplemented
    y = as_type(x, _accumulator(x, dtype))
    wide = as_type(y, _accumulator(y, None))
    is_whole = dim is None or x.dim() == 0
    return as_type(wide.reshape(-1).prod(0) if is_whole else wide.prod(dim or 0, keepdim), y.dtype)


def _extreme(op: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x.clone()
    if x.dtype == torch.bool:
        return as_type(op(as_type(x, torch.int32), dim or [], keepdim), torch.bool)
    return NotImplemented if dim else op(x, _dimensions(x, dim), keepdim)


decomposes(aten.max.default, aten.amax.default)(partial(_extreme, aten.amax.default))
decomposes(aten.min.default, aten.amin.default)(partial(_extreme, aten.amin.default))


def _place_of_extreme(op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is not None and x.dim():
        return NotImplemented
    return op(x.reshape(-1), 0).reshape([1] * x.dim() * keepdim)


for _op in aten.argmax.default, aten.argmin.default:
    DECOMPOSITIONS[_op] = partial(_place_of_extreme, _op)


def _test(is_all: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`all` or `any`. Here an empty list of dimensions stands for none."""
    if x.dtype == torch.bool and x.dim() and not is_empty(x) and isinstance(dim, int):
        return NotImplemented
    found = x == 0 if is_all else x != 0
    if dim is None or isinstance(dim, int) or len(dim):
        found = found.sum(_dimensions(x, dim), keepdim) > 0
    return as_type(~found if is_all else found, x.dtype if x.dtype == torch.uint8 else torch.bool)


decomposes(aten.all.default, aten.all.dim, aten.all.dims)(partial(_test, True))
decomposes(aten.any.default, aten.any.dim, aten.any.dims)(partial(_test, False))


@decomposes(aten.cumsum.default)
def _running_sum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    if dtype is None and x.dtype == _accumulator(x, None):
        return NotImplemented
    y = as_type(x, _accumulator(x, dtype))
    return as_type(as_type(y, _accumulator(y, None)).cumsum(dim), y.dtype)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """In log₂ n steps, each of which combines an element with one twice as far back."""
    length, step = x.shape[dim] if x.dim() else 1, 1
    while step < length:
        rest = combine(x.narrow(dim, 0, length - step), x.narrow(dim, step, length - step))
        x, step = torch.cat([x.narrow(dim, 0, step), rest], dim), 2 * step
    return x.clone()


@decomposes(aten.cumprod.default)
def _running_product(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _scan(torch.mul, as_type(x, _accumulator(x, dtype)), dim)


@decomposes(aten.logcumsumexp.default)
def _running_log_sum_exp(x: Tensor, dim: int) -> Any:
    """The exporter shifts by the whole row's maximum, so early terms can underflow."""
    wide = as_type(x, torch.promote_types(x.dtype, torch.float32))
    return as_type(_scan(torch.logaddexp, wide, dim), x.dtype)


@decomposes(aten.logsumexp.default)
def _log_sum_exp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    if is_ordinary(x) or is_empty(x):
        return NotImplemented
    x = as_type(x, real_type(x.dtype))
    peak = x.amax(dim, keepdim=True)
    peak = torch.where(peak.isinf(), 0.0, peak)
    total = (x - peak).exp().sum(dim, keepdim)
    return total.log() + peak.reshape(total.shape)


@decomposes(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK is stable."""
    return aten.sort.default(x, dim, descending)


@decomposes(aten.topk.default)
def _top_of_a_scalar(x: Tensor, *_: Any) -> Any:
    return NotImplemented if x.dim() else aten.sort.default(x)


def _primitive(op: Any, x: Tensor, dims: Any, *, output_dtype: Any = None) -> Any:
    """Here an empty list of dimensions stands for none."""
    return as_type(op(x, dims), output_dtype or x.dtype) if dims else x.clone()


def _product_over(x: Tensor, dims: Any) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim)
    return x


decomposes(prims.sum.default)(partial(_primitive, torch.sum))
decomposes(prims.amax.default)(partial(_primitive, torch.amax))
decomposes(prims.amin.default)(partial(_primitive, torch.amin))
decomposes(prims.prod.default)(partial(_primitive, _product_over))


@decomposes(prims.var.default)
def _variance(x: Tensor, dims: Any, correction: Any = 1, *, output_dtype: Any = None) -> Any:
    freedom = math.prod(x.shape[dim] for dim in dims) - (1 if correction is None else correction)
    centred = x - x.mean(dims, keepdim=True)
    squares = centred.abs() ** 2 if x.is_complex() else centred * centred
    return squares.sum(dims) / max(freedom, 0)
