"""Operators that move elements: shapes, joins, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ansorlite.errors import Unsupported
from ansorlite.frontend.aten.rules import as_type, aten, decomposes, is_empty, prims

Indices = Sequence[Tensor | None]


@decomposes(aten.squeeze.dim)
def _squeeze(x: Tensor, dim: int) -> Any:
    return NotImplemented if x.dim() and statically_known_true(x.shape[dim] == 1) else aten.alias(x)


@decomposes(aten.squeeze.dims, prims.squeeze.default)
def _squeeze_each(x: Tensor, dims: Sequence[int]) -> Any:
    for dim in sorted({dim % max(x.dim(), 1) for dim in dims}, reverse=True):
        x = x.squeeze(dim)
    return aten.alias(x)


@decomposes(aten.cat.default)
def _concatenate(xs: Sequence[Tensor], dim: int = 0) -> Any:
    dtype = reduce(torch.promote_types, (x.dtype for x in xs))
    filled = [x for x in xs if not is_empty(x)]
    if len(filled) == len(xs) and all(x.dtype == dtype for x in xs):
        return NotImplemented
    if filled:
        return torch.cat([as_type(x, dtype) for x in filled], dim)
    shapes = [list(x.shape) for x in xs if x.shape != (0,)]
    if shapes:
        shapes[0][dim] = sum(shape[dim] for shape in shapes)
    return xs[0].new_zeros(shapes[0] if shapes else [0], dtype=dtype)


@decomposes(aten.flip.default, aten.roll.default)
def _reorder_a_scalar(x: Tensor, *_: Any) -> Any:
    return NotImplemented if x.dim() else x.clone()


@decomposes(aten.slice_scatter.default)
def _write_no_slice(x: Tensor, source: Tensor, *where: Any) -> Any:
    if source.dtype != x.dtype:
        return aten.slice_scatter.default(x, as_type(source, x.dtype), *where)
    return x.clone() if is_empty(source) else NotImplemented


@decomposes(aten.select_scatter.default)
def _write_a_selection(x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    places = torch.arange(x.shape[dim], device=x.device).view(
        [-1] + [1] * (x.dim() - 1 - dim % x.dim())
    )
    return torch.where(places == index % x.shape[dim], as_type(source, x.dtype).unsqueeze(dim), x)


def _are_plain(indices: Indices) -> bool:
    return all(index is None or index.dtype in (torch.int64, torch.bool) for index in indices)


def _plain(indices: Indices) -> list[Tensor | None]:
    types = {torch.uint8: torch.bool, torch.bool: torch.bool}
    return [x if x is None else as_type(x, types.get(x.dtype, torch.int64)) for x in indices]


def _masks_among(indices: Indices) -> list[Tensor]:
    return [index for index in indices if index is not None and index.dtype == torch.bool]


@decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Indices) -> Any:
    if not _are_plain(indices):
        return aten.index.Tensor(x, _plain(indices))
    given, masks = [index for index in indices if index is not None], _masks_among(indices)
    are_vectors = len(masks) == len(given) and all(mask.dim() == 1 for mask in masks)
    if masks and not are_vectors and len(indices) > 1:
        raise Unsupported("the operator aten.index is not supported with a mask beside an index")
    return NotImplemented


@decomposes(aten.index_put.default)
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    if not _are_plain(indices):
        return aten.index_put.default(x, _plain(indices), values, accumulate)
    given, masks = [index for index in indices if index is not None], _masks_among(indices)
    if any(map(is_empty, given)):
        return x.clone()
    if masks and len(given) == 1 and statically_known_true(values.numel() == 1):
        # One value for a mask needs no list of places, whose length only a run could give.
        before = [index is None for index in indices].index(False)
        mask = masks[0].reshape([*masks[0].shape] + [1] * (x.dim() - before - masks[0].dim()))
        value = values.reshape([])
        return torch.where(mask, x + value if accumulate else value, x)
    if values.dim() and statically_known_true(values.shape[0] == 1):  # It may be one too many.
        return aten.index_put.default(x, indices, values.squeeze(0), accumulate)
    return NotImplemented


decomposes(aten._unsafe_index.Tensor)(aten.index.Tensor)
decomposes(aten._unsafe_index_put.default)(aten.index_put.default)


def _scatter(op: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any) -> Any:
    """PyTorch takes scalars, and a source that is larger than the index."""
    if is_empty(index):
        return x.clone()
    if not (x.dim() and index.dim() and source.dim()):
        wide = [y if y.dim() else y.unsqueeze(0) for y in (x, index, source)]
        return op(wide[0], dim, *wide[1:], *how).reshape(x.shape)
    if source.shape == index.shape:
        return NotImplemented
    return op(x, dim, index, source[tuple(slice(size) for size in index.shape)], *how)


decomposes(aten.scatter.src)(partial(_scatter, aten.scatter.src))
decomposes(aten.scatter_add.default)(partial(_scatter, aten.scatter_add.default))


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Any:
    """The exporter has no mean, and starts a maximum from the lowest finite number."""
    if not include_self:
        x = x.scatter(dim, index, _identity(how, x.dtype))
    if how != "mean":
        if include_self:
            return _scatter(aten.scatter_reduce.two, x, dim, index, source, how)
        return x.scatter_reduce(dim, index, source, how)
    ones = torch.ones_like(index, dtype=torch.int64)
    counts = torch.full_like(x, include_self, dtype=torch.int64).scatter_add(dim, index, ones)
    total, counts = x.scatter_add(dim, index, source), counts.clamp(min=1)
    return as_type(total / counts if x.is_floating_point() else total // counts, x.dtype)


def _identity(how: str, dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return how in ("prod", "amin")
    is_real = dtype.is_floating_point
    low = -math.inf if is_real else torch.iinfo(dtype).min
    high = math.inf if is_real else torch.iinfo(dtype).max
    return {"sum": 0, "mean": 0, "prod": 1, "amax": low, "amin": high}[how]


@decomposes(aten.scatter.value, aten.scatter.value_reduce, aten.scatter.reduce)
def _scatter_by_name(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    if reduce is None:
        return x.scatter(dim, index, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor, indices: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False,
    mode: int = 0, sparse: bool = False, per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False, padding_idx: int = -1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each row is scattered into its bag, and padding into a spare one.

    The other three results serve only the gradient.
    """
    offsets, bags = offsets.long(), offsets.shape[0] - include_last_offset
    starts = offsets.new_zeros(indices.shape[0] + 1).scatter_add(
        0, offsets, torch.ones_like(offsets)
    )
    owners = starts.cumsum(0)[:-1] - 1
    owners = owners if padding_idx < 0 else torch.where(indices == padding_idx, bags, owners)
    rows = as_type(aten.embedding(table, indices), torch.promote_types(table.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    zeros, places = rows.new_zeros(bags + 1, table.shape[1]), owners.unsqueeze(1).expand_as(rows)
    counts = (
        offsets.new_zeros(bags + 1).scatter_add(0, owners, torch.ones_like(owners)).unsqueeze(1)
    )
    if mode == 2:
        highest = (zeros - math.inf).scatter_reduce(0, places, rows, "amax")
        result = torch.where(counts > 0, highest, 0)
    else:
        result = zeros.scatter_add(0, places, rows)
        result = result / counts.clamp(min=1) if mode == 1 else result
    return as_type(result[:-1], table.dtype), owners, counts[:-1, 0], counts[:-1, 0]


# The primitives in which PyTorch's decompositions end, as the operators of the same meaning

decomposes(prims.view_of.default, aten.detach.default)(aten.alias.default)
decomposes(prims.clone.default)(lambda x, **_: x.clone())
decomposes(prims.reshape.default)(torch.reshape)
decomposes(prims.transpose.default)(torch.permute)
decomposes(prims.cat.default)(torch.cat)
decomposes(prims.rev.default)(torch.flip)
decomposes(prims.collapse_view.default, prims.collapse.default)(torch.flatten)
decomposes(prims.split_dim.default)(
    lambda x, dim, outer: x.unflatten(dim, [outer, x.shape[dim] // outer])
)


@decomposes(prims.broadcast_in_dim.default)
def _broadcast(x: Tensor, shape: Sequence[int], places: Sequence[int]) -> Tensor:
    sizes = dict(zip(places, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)
