"""Operators whose result depends on where elements lie in memory, which ONNX does not know."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ansorlite.errors import Unsupported
from ansorlite.frontend.aten.rules import as_type, aten, decomposes, prims

#: A tensor's sizes, its strides and its offset in its storage.
Layout = tuple[Sequence[int], Sequence[int], int]

_READS = aten.as_strided.default, aten.as_strided_copy.default
BY_ADDRESS = (*_READS, aten.as_strided_scatter.default)
_RESHAPES = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def remove_dependence_on_strides(module: fx.GraphModule) -> None:
    """Make a graph without writes mean what it means at its traced strides, at any others too."""
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        source: Any = node.args[0] if node.args else None
        if node.target in _RESHAPES:
            node.target = _RESHAPES[node.target]
        elif node.target is aten.view_as_complex.default:
            node.target = _pairs_as_complex
        elif node.target in _READS:
            wanted, base = _layout(source.meta["val"], *node.args[1:]), _base(source)
            node.target, node.args = _read, (base, _layout(base.meta["val"]), wanted)
        elif node.target is aten.as_strided_scatter.default:
            layouts = _layout(source.meta["val"]), _layout(source.meta["val"], *node.args[2:])
            node.target, node.args = _write, (*node.args[:2], *layouts)
    module.recompile()


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose result this one's is a view of, if it is a view."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return viewed(source) and source
    return source if getattr(node.target, "is_view", False) else None


def _base(node: fx.Node) -> fx.Node:
    """The furthest tensor of the same type of which a node is a view."""
    base, source = node, viewed(node)
    while source is not None:
        if getattr(source.meta["val"], "dtype", None) == node.meta["val"].dtype:
            base = source
        source = viewed(source)
    return base


def _pairs_as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def _layout(x: Tensor, size: Any = None, stride: Any = None, offset: Any = None) -> Layout:
    """The tensor's own, or that of the view which `as_strided` makes with these arguments."""
    size, stride = (x.shape, x.stride()) if size is None else (size, stride)
    offset = x.storage_offset() if offset is None else offset
    if not all(isinstance(number, int) for number in (*size, *stride, offset)):
        raise Unsupported(
            "the operator aten.as_strided is not supported on sizes that values decide"
        )
    return tuple(size), tuple(stride), offset


def _addresses(layout: Layout, arange: Callable[[int], Any]) -> Any:
    sizes, strides, offset = layout
    addresses = arange(1).reshape([]) + offset
    for size, stride in zip(sizes, strides, strict=True):
        addresses = addresses[..., None] + arange(size) * stride
    return addresses


def _locate(addresses: Any, layout: Layout) -> tuple[Any, Any]:
    """The row-major number of a layout's element at each address, and whether it has one there."""
    sizes, strides, offset = layout
    rest, number = addresses - offset, addresses * 0
    for dim in sorted(range(len(sizes)), key=lambda dim: -strides[dim]):
        if strides[dim] and sizes[dim] > 1:
            index = (rest // strides[dim]).clip(0, sizes[dim] - 1)
            rest = rest - index * strides[dim]
            number = number + index * math.prod(sizes[dim + 1 :])
    return number, rest == 0


def _read(x: Tensor, own: Layout, wanted: Layout) -> Tensor:
    if 0 in wanted[0]:
        return x.new_zeros(wanted[0])
    if 0 in own[0] or not np.all(_locate(_addresses(wanted, np.arange), own)[1]):
        raise Unsupported("the operator aten.as_strided reads memory outside the tensor")
    numbers, _ = _locate(_addresses(wanted, partial(torch.arange, device=x.device)), own)
    return x.reshape(-1).index_select(0, numbers.reshape(-1)).reshape(wanted[0])


def _write(x: Tensor, source: Tensor, own: Layout, target: Layout) -> Tensor:
    if 0 in target[0]:
        return x.clone()
    found = np.asarray(_locate(_addresses(own, np.arange), target)[1])
    if found.sum() != source.numel():
        raise Unsupported("the operator aten.as_strided writes outside the tensor, or twice")
    addresses = _addresses(own, partial(torch.arange, device=x.device))
    numbers, is_written = _locate(addresses, target)
    values = source.reshape(-1).index_select(0, numbers.reshape(-1)).reshape(x.shape)
    return torch.where(is_written, as_type(values, x.dtype), x)


@decomposes(*_READS, prims.as_strided.default)
def _as_strided(x: Tensor, *view: Any) -> Tensor:
    """Those that remain come from decompositions, which compute them from the strides they see."""
    return _read(x, _layout(x), _layout(x, *view))


@decomposes(aten.as_strided_scatter.default, prims.as_strided_scatter.default)
def _as_strided_scatter(x: Tensor, source: Tensor, *view: Any) -> Tensor:
    return _write(x, source, _layout(x), _layout(x, *view))


@decomposes(aten.diagonal_scatter.default)
def _write_a_diagonal(
    x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    """PyTorch's own decomposition writes in place."""
    steps = [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())]
    rest = [
        step for dim, step in enumerate(steps) if dim not in (first % x.dim(), second % x.dim())
    ]
    start = offset * steps[second] if offset >= 0 else -offset * steps[first]
    diagonal = source.shape, [*rest, steps[first] + steps[second]], start
    return _write(x, source, (x.shape, steps, 0), diagonal)
