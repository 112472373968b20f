"""A call on sizes that have a range becomes a few calls, each for a bucket of those sizes."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import lru_cache

from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import Bucket, rebuild_definition
from ansorlite.ir.index import Ix, Symbol, bounds, evaluate, product, symbols_in
from ansorlite.ir.node import rewriter
from ansorlite.ir.tensor import Tensor

_MOST_BUCKETS = 12
#: A bucket's largest tensor grows by at most this factor, if that takes few enough buckets.
_SPREAD = 2
#: Elements. Below the first a launch takes all the time, and above the second the GPU is full.
_TINY, _HUGE = 1 << 14, 1 << 23

Box = tuple[Symbol, ...]


@lru_cache(maxsize=1024)
def buckets_of(definition: Definition) -> list[tuple[Definition, Bucket]]:
    """Definitions that together do its work. At any sizes, one has all its symbols in range."""
    general, values = _rename_symbols(definition)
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
            rebuild_definition(
                general, {old: new.index for old, new in zip(values, box, strict=True)}
            ),
            tuple(zip(box, values.values(), strict=True)),
        )
        for box in boxes
    ]


def _largest(tensors: Sequence[Tensor], box: Box, raised: Container[Symbol]) -> int:
    """The largest tensor's size, with the `raised` symbols at their highest and the rest lowest."""
    sizes = {symbol.name: symbol.high if symbol in raised else symbol.low for symbol in box}
    return max([1, *(evaluate(x.size, sizes) for x in tensors if not x.constant)])


def _spread(definition: Definition, box: Box) -> float:
    """A large input may be reduced to too few results to fill the GPU, so those count as well."""

    def ratio(tensors: Sequence[Tensor]) -> float:
        least, most = (min(max(_largest(tensors, box, each), _TINY), _HUGE) for each in ((), box))
        return most / least

    return max(ratio(definition.inputs + definition.stages), ratio(definition.outputs))


@lru_cache(maxsize=1024)
def _cut(definition: Definition, box: Box) -> list[Box]:
    """Halve the range that matters most at a power of two, which is what most callers ask for."""
    tensors = definition.inputs + definition.stages
    symbol = max(box, key=lambda symbol: _largest(tensors, box, [symbol]))
    name, low, high = symbol.fields
    if high <= _SPREAD * max(low - 1, 0.5) or low == high:
        return []
    middle = 2 ** round(math.log2(max(low - 1, 0.5) * high) / 2 - 1e-9)
    cut = min(max(int(middle), low), high - 1)
    halves = Symbol(name, low, cut), Symbol(name, cut + 1, high)
    return [tuple(half if other is symbol else other for other in box) for half in halves]


def _rename_symbols(definition: Definition) -> tuple[Definition, dict[Symbol, Ix]]:
    """A task's key is free of the names that a file gives to its dimensions."""
    shapes = [tensor.shape for tensor in definition.inputs + definition.stages]
    seen = [symbol for shape in shapes for extent in shape for symbol in symbols_in(extent)]
    own = {
        old: Symbol(f"n{number + 1}" if number else "n", old.low, old.high)
        for number, old in enumerate(dict.fromkeys([*seen, *definition.symbols]))
    }
    general = rebuild_definition(definition, {old: new.index for old, new in own.items()})
    return general, {new: old.index for old, new in own.items()}


def _in_rows(definition: Definition) -> tuple[Definition, Ix] | None:
    """The definition with one symbol for a product such as `batch * sequence`, or None."""
    runs = {}
    for tensor in definition.inputs + definition.stages:
        if dims := [dim for dim, extent in enumerate(tensor.shape) if not isinstance(extent, int)]:
            runs[tensor] = slice(dims[0], dims[-1] + 1)
    counts = {product(tensor.shape[run]) for tensor, run in runs.items()}
    if len(counts) != 1 or definition.part is not None:
        return None
    (count,) = counts
    rows = Symbol("rows", *bounds(count))
    merged = rebuild_definition(definition, {}, runs, rows.index)
    return (merged, count) if merged.symbols == (rows,) else None
