"""Definitions whose extents are symbols: giving those other values, and choosing sizes to try."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Load, Loaded, Reduce, reduction
from ansorlite.ir.index import Axis, Div, Ix, Mod, Shape, Symbol, evaluate, flatten, unflatten
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.tensor import Tensor, fresh_axes

#: Each symbol of a kernel, and its value in terms of the network's own symbols.
Bucket = tuple[tuple[Symbol, Ix], ...]
Sizes = Mapping[str, int]

_MOST_PROBES = 128


def own_sizes(bucket: Bucket, sizes: Sizes) -> Sizes | None:
    """A kernel's sizes at these of its network, or None if they are another bucket's."""
    return _own_sizes(bucket, tuple(sizes.items())) if bucket else sizes


@lru_cache(maxsize=4096)
def _own_sizes(bucket: Bucket, sizes: tuple[tuple[str, int], ...]) -> Sizes | None:
    own = {symbol.name: evaluate(value, dict(sizes)) for symbol, value in bucket}
    return own if all(s.low <= own[s.name] <= s.high for s, _ in bucket) else None


def bucket_at(bucket: Bucket, sizes: Sizes) -> Bucket:
    return tuple((symbol, evaluate(value, sizes)) for symbol, value in bucket)


def highest_sizes(symbols: Sequence[Symbol]) -> dict[str, int]:
    return {symbol.name: symbol.high for symbol in symbols}


def modest_size(low: int, high: int) -> int:
    """A size that is quick to run and, if it can be, odd and not 1: those would hide faults."""
    return min(max(math.isqrt(high) | 1, low, 3), high)


def sizes_to_check(definition: Definition) -> list[dict[str, int]]:
    """The highest sizes, odd ones in the middle, and the lowest.

    Those that make an index divide by zero are left out, since the network's guards refuse them.
    """
    symbols, nodes = definition.symbols, walk(*(stage.body for stage in definition.stages))
    divisors = [node.divisor for node in nodes if isinstance(node, Div | Mod)]
    divisors = [x for x in divisors if not any(isinstance(part, Loaded) for part in walk(x))]
    middle = {s.name: min((s.low + s.high) // 2 | 1, s.high) for s in symbols}
    every = highest_sizes(symbols), middle, {symbol.name: symbol.low for symbol in symbols}
    return [
        sizes
        for number, sizes in enumerate(every)
        if sizes not in every[:number]
        if number == 0 or all(evaluate(divisor, sizes) for divisor in divisors)
    ]


def probes(symbols: Sequence[Symbol]) -> list[dict[str, int]]:
    """A grid of sizes over the ranges, evenly spread in their logarithms, from the highest down."""
    ladders = [
        sorted({s.high, max(s.low, 1), *(2**n for n in range(41) if s.low <= 2**n <= s.high)})[::-1]
        for s in symbols
    ]
    while math.prod(map(len, ladders)) > _MOST_PROBES:
        longest = max(ladders, key=len)
        longest[:] = [*longest[:-1:2], longest[-1]] if len(longest) > 2 else longest[:1]
    names = [symbol.name for symbol in symbols]
    return [dict(zip(names, sizes, strict=True)) for sizes in itertools.product(*ladders)]


@lru_cache(maxsize=1024)
def specialize(definition: Definition, bucket: Bucket) -> Definition:
    """A definition with its symbols replaced by the numbers that a bucket gives them."""
    return rebuild_definition(definition, dict(bucket)) if bucket else definition


def rebuild_definition(
    definition: Definition,
    values: Mapping[Symbol, Ix],
    runs: Mapping[Tensor, Sequence[int]] = {},
    rows: Ix = 1,
) -> Definition:
    """A definition with `values` for its symbols.

    `runs` has some dimensions of each tensor, which become one of `rows` in the first one's place.
    """
    copies: dict[Tensor, Tensor] = {}
    axes: dict[Axis, Ix] = {}
    shapes: dict[Tensor, Shape] = {}

    def join_run(tensor: Tensor, each: Shape, whole: Ix) -> Shape:
        first, *rest = runs[tensor]
        return tuple(whole if d == first else x for d, x in enumerate(each) if d not in rest)

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(tensor, indices):
                at = tuple(map(visit, indices))
                if run := runs.get(tensor):
                    row = flatten([at[d] for d in run], [shapes[tensor][d] for d in run])
                    at = join_run(tensor, at, row)
                return Load(copies[tensor], at)
            case Reduce(op, over, body):
                return reduction(op, [Axis(a.name, visit(a.extent)) for a in over], visit(body))
            case Axis(name, extent):
                return axes[node] if node in axes else Axis(name, visit(extent)).index
        return values.get(node)

    for tensor in definition.inputs + definition.earlier + definition.stages:
        shape = shapes[tensor] = tuple(map(rewriter(rule), tensor.shape))
        own = fresh_axes(join_run(tensor, shape, rows) if tensor in runs else shape)
        at = [axis.index for axis in own]
        if run := runs.get(tensor):
            digits = unflatten(at.pop(run[0]), [shape[d] for d in run])
            for dim, digit in zip(run, digits, strict=True):
                at.insert(dim, digit)
        axes.update(zip(tensor.axes, at, strict=False))
        copies[tensor] = replace(
            tensor,
            shape=tuple(axis.extent for axis in own),
            axes=own if tensor.body is not None else (),
            body=rewriter(rule)(tensor.body),
        )
    return definition.of_copies([copies[x] for x in definition.inputs], copies)
