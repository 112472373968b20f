"""A call on sizes that have a range becomes a few calls, each for a bucket of those sizes."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.expr import Load, Reduce, reduction
from ansorlite.ir.index import (
    Axis,
    Ix,
    Shape,
    Symbol,
    bounds,
    evaluate,
    flatten,
    product,
    symbols_in,
    unflatten,
)
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor, fresh_axes

_MOST_BUCKETS = 12
#: A bucket's largest tensor grows by at most this factor, if that takes few enough buckets.
_SPREAD = 2
#: Elements. Below the first a launch takes all the time, and above the second the GPU is full.
_TINY, _HUGE = 1 << 14, 1 << 23

Box = tuple[Symbol, ...]
#: Each symbol of a kernel, and its value in terms of the network's own.
Sizes = tuple[tuple[Symbol, Ix], ...]


@lru_cache(maxsize=1024)
def buckets_of(definition: Definition) -> list[tuple[Definition, Sizes]]:
    """Definitions that together do its work. At any sizes, one has all its symbols in range."""
    general, values = _renamed(definition)
    if (found := _in_rows(general)) is not None:
        general, count = found
        values = {general.symbols[0]: rewriter(lambda node, _: values.get(node))(count)}
    boxes = [tuple(values)]
    while len(boxes) < _MOST_BUCKETS:
        spreads = {box: _spread(general, box) for box in boxes if _cut(general, box)}
        if max(spreads.values(), default=1) <= _SPREAD:
            break
        place = boxes.index(max(spreads, key=spreads.__getitem__))
        boxes[place : place + 1] = _cut(general, boxes[place])
    return [
        (
            _rebuilt(general, {old: new.index for old, new in zip(values, box, strict=True)}),
            tuple(zip(box, values.values(), strict=True)),
        )
        for box in boxes
    ]


def _work(definition: Definition, box: Box, raised: Container[Symbol]) -> int:
    """The size of the largest tensor, with some symbols at their highest and the rest lowest."""
    sizes = {symbol.name: symbol.high if symbol in raised else symbol.low for symbol in box}
    tensors = (x for x in definition.inputs + definition.stages if not x.constant)
    return max(1, *(evaluate(x.size, sizes) for x in tensors))


def _spread(definition: Definition, box: Box) -> float:
    least, most = (min(max(_work(definition, box, each), _TINY), _HUGE) for each in ((), box))
    return most / least


@lru_cache(maxsize=1024)
def _cut(definition: Definition, box: Box) -> list[Box]:
    """Halve the range that matters most at a power of two, which is what most callers ask for."""
    symbol = max(box, key=lambda symbol: _work(definition, box, [symbol]))
    name, low, high = symbol.fields
    if high <= _SPREAD * max(low - 1, 0.5) or low == high:
        return []
    middle = 2 ** round(math.log2(max(low - 1, 0.5) * high) / 2 - 1e-9)
    cut = min(max(int(middle), low), high - 1)
    halves = Symbol(name, low, cut), Symbol(name, cut + 1, high)
    return [tuple(half if other is symbol else other for other in box) for half in halves]


def _renamed(definition: Definition) -> tuple[Definition, dict[Symbol, Ix]]:
    """A task's key is free of the names that a file gives to its dimensions."""
    shapes = [tensor.shape for tensor in definition.inputs + definition.stages]
    seen = [symbol for shape in shapes for extent in shape for symbol in symbols_in(extent)]
    own = {
        old: Symbol(f"n{number + 1}" if number else "n", old.low, old.high)
        for number, old in enumerate(dict.fromkeys([*seen, *definition.symbols]))
    }
    general = _rebuilt(definition, {old: new.index for old, new in own.items()})
    return general, {new: old.index for old, new in own.items()}


def _in_rows(definition: Definition) -> tuple[Definition, Ix] | None:
    """With one symbol for a product such as `batch * sequence`, if that is all it needs."""
    runs = {}
    for tensor in definition.inputs + definition.stages:
        if dims := [dim for dim, extent in enumerate(tensor.shape) if not isinstance(extent, int)]:
            runs[tensor] = slice(dims[0], dims[-1] + 1)
    counts = {product(tensor.shape[run]) for tensor, run in runs.items()}
    if len(counts) != 1 or definition.part is not None:
        return None
    (count,) = counts
    rows = Symbol("rows", *bounds(count))
    merged = _rebuilt(definition, {}, runs, rows.index)
    return (merged, count) if merged.symbols == (rows,) else None


def _rebuilt(
    definition: Definition,
    values: Mapping[Symbol, Ix],
    runs: Mapping[Tensor, slice] = {},
    rows: Ix = 1,
) -> Definition:
    """With other values for its symbols, and each run of dimensions as one of `rows`."""
    copies: dict[Tensor, Tensor] = {}
    axes: dict[Axis, Ix] = {}

    def joined(tensor: Tensor, each: Shape, whole: Ix) -> Shape:
        run = runs[tensor]
        return (*each[: run.start], whole, *each[run.stop :])

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(tensor, indices):
                at = tuple(map(visit, indices))
                if run := runs.get(tensor):
                    at = joined(tensor, at, flatten(at[run], tensor.shape[run]))
                return Load(copies[tensor], at)
            case Reduce(op, over, body):
                return reduction(op, [Axis(a.name, visit(a.extent)) for a in over], visit(body))
            case Axis(name, extent):
                return axes[node] if node in axes else Axis(name, visit(extent)).index
        return values.get(node)

    for tensor in definition.inputs + definition.stages:
        shape = tuple(map(rewriter(rule), tensor.shape))
        own = fresh_axes(joined(tensor, shape, rows) if tensor in runs else shape)
        at = [axis.index for axis in own]
        if run := runs.get(tensor):
            at[run.start : run.start + 1] = unflatten(at[run.start], shape[run])
        axes.update(zip(tensor.axes, at, strict=False))
        copies[tensor] = replace(
            tensor,
            shape=tuple(axis.extent for axis in own),
            axes=own if tensor.body is not None else (),
            body=rewriter(rule)(tensor.body),
        )
    inputs, outputs = ([copies[t] for t in ts] for ts in (definition.inputs, definition.outputs))
    return canonical(inputs, outputs, definition.precision, definition.part)
