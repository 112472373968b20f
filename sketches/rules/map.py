"""The map rule: cut the result into blocks of rows and columns, one program for each."""

from __future__ import annotations

from functools import lru_cache

from ansorlite.ir.expr import Load, NotNegative, Reduce
from ansorlite.ir.index import Axis, Index, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.structure import loads_in, span, stride, weights_of
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.nest import Nest, Store, Tile, memory_order, reductions_in

#: Ranks of the result's lanes. The lanes of reductions lie between them.
ROWS, COLUMNS = 0.0, 1.0
#: Rows of a tile that transposes. With fewer, most of each sector that it reads is wasted.
_LEAST_RUN = 8


def block_limit(nest: Nest) -> int:
    """The most elements in one block."""
    return 1 << 19 if nest.target.interpreted else 1 << 14


def map_elements(nest: Nest, choose: Choices) -> Nest:
    shared = shared_row(nest.stores, nest.axes)
    columns = shared or _contiguous_run(nest.stores, nest.axes)
    rows = tuple(axis for axis in nest.axes if axis not in columns)
    width, height, limit = round_up(span(columns)), round_up(span(rows)), block_limit(nest)
    length = max((span(total.axes) for total in nest.outermost), default=1)
    along = reduces_along_memory(nest.stores)

    # By default a program gets about this many results, and the GPU at least two waves.
    share = max(min(1024, width * height // round_up(2 * nest.target.multiprocessors)), 128)
    if nest.target.interpreted:
        fills_lanes = bool(shared) and length <= 4 * width
        share = limit // (
            1 if fills_lanes or (length <= 49 and not shared) else min(round_up(length), 512)
        )
    elif not shared and any(
        s.free.isdisjoint(columns) for t in nest.outermost for s in scores_in(t)
    ):
        # Each tile of columns computes the scores again, so there are only enough to fill the GPU.
        filling = 2 * width * height // round_up(nest.target.multiprocessors)
        share = min(max(filling, 8), width, 64)
    elif not shared and streamed_length(
        nest.stores
    ):  # Some 8,192 weights, in 256 programs or more.
        products = sum(bool(weights_of(total)) for total in nest.outermost)
        filling = span(nest.axes) // (2 * nest.target.multiprocessors)
        share = max(min(8192 // (products * round_up(length)), round_up(filling + 1) // 2), 1)
    elif shared and length > 4 * width:  # A few statistics of each long row.
        share = width * min(max(height // nest.target.multiprocessors, 1), 64)
    elif length > 49 and not shared:
        share = max(2048 // round_up(length), 1) if along else 32
    widest = min(width, limit if shared else limit // 4)
    narrowest = min(widest, 256 if shared and along else 1 if length > 1 else 8)
    wanted = min(width, 4096) if shared else min(share, max(_divisor(span(columns)), 64))
    lowest = 1
    if nest.target.interpreted:
        wanted = share
    elif rows and not nest.outermost and _transposes(nest, rows[-1], columns[-1]):
        lowest = min(round_up(span(rows[-1:])), _LEAST_RUN)
        widest, wanted = min(widest, limit // 4 // lowest), min(wanted, max(share // height, 64))
    block_n = choose.among("block_n", powers_of_two(narrowest, widest), wanted)
    tallest = min(height, limit // block_n // (1 if shared or nest.target.interpreted else 4))
    block_m = choose.among("block_m", powers_of_two(lowest, tallest), max(share // block_n, 1))
    tiles = (
        Tile("m", rows, block_m, ROWS),
        Tile("n", columns, block_n, COLUMNS, serial=bool(shared)),
    )
    return nest.but(tiles=tiles, reduction_last=along)


def _divisor(number: int) -> int:
    """The largest power of two that divides it."""
    return number & -number


def _transposes(nest: Nest, row: Axis, column: Axis) -> bool:
    """Whether it reads about as much along the rows as it writes along the columns."""
    return any(
        stride(x, row) == 1 < stride(x, column) and 2 * highest(x.tensor.size) >= span(nest.axes)
        for x in loads_in(*nest.values)
        if not x.tensor.constant
    )


@lru_cache(maxsize=1024)
def shared_row(stores: tuple[Store, ...], axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The axes along which results share a reduction, as in a softmax or a norm."""
    totals = reductions_in(tuple(store.value for store in stores))
    return tuple(axis for axis in axes if totals and all(axis not in t.free for t in totals))


@lru_cache(maxsize=1024)
def reduces_along_memory(stores: tuple[Store, ...]) -> bool:
    """Whether neighbouring terms of a reduction are neighbours in memory."""
    return any(map(_is_along_memory, reductions_in(tuple(store.value for store in stores))))


@lru_cache(maxsize=1024)
def streamed_length(stores: tuple[Store, ...]) -> int:
    """The length of its products with weights, if they are long and run along memory; else 0."""
    totals = reductions_in(tuple(store.value for store in stores))
    length = max((span(x.axes) for x in totals if weights_of(x) and _is_along_memory(x)), default=0)
    return length if length > 49 else 0


def _is_along_memory(total: Reduce) -> bool:
    return any(
        stride(load, memory_order(total)[-1]) == 1
        for load in loads_in(total)
        if not load.tensor.constant and len(total.axes) * 8 <= span(total.axes)
    )


@lru_cache(maxsize=1024)
def scores_in(total: Reduce) -> tuple[Reduce, ...]:
    """Reductions along memory of which each term has its own, as in attention with one query."""
    own = (inner for inner in reductions_in((total.body,)) if not inner.free.isdisjoint(total.axes))
    return tuple(filter(_is_along_memory, own))


@lru_cache(maxsize=1024)
def _contiguous_run(stores: tuple[Store, ...], axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The innermost axes, as far out as every access treats them as one."""
    nodes = walk(*((store.place, store.value, store.when) for store in stores))
    loads = [node for node in nodes if isinstance(node, Load)]
    offsets = [load.offset for load in loads if isinstance(load.offset, Index)]
    offsets += [node.index for node in nodes if isinstance(node, NotNegative)]

    def adjacent(outer: Axis, inner: Axis, offset: Index) -> bool:
        steps = terms(offset)
        hidden = any(not isinstance(a, Axis) and {outer, inner} & a.free for a in steps)
        return not hidden and steps.get(outer, 0) == steps.get(inner, 0) * inner.extent

    first = max(len(axes) - 1, 0)
    while first and all(adjacent(axes[first - 1], axes[first], offset) for offset in offsets):
        first -= 1
    return axes[first:]
