"""What the host works out from a call's sizes: whether they fit, what runs, and on which grids."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from ansorlite.ir.extents import Bucket
from ansorlite.ir.index import Ix, Symbol, bounds, highest, product
from ansorlite.ir.node import rewriter
from ansorlite.plan.kernel import KernelSpec
from ansorlite.plan.plan import Launch, Plan

#: This many programs start and exit in about the time that a launch takes anyway.
_FEW_PROGRAMS = 1024
#: A larger grid shrinks by this factor for as long as it would still hold every tile.
GRID_STEP = 4


class Condition(NamedTuple):
    """It holds if `value`, in the network's symbols, is from `low` to `high`."""

    value: Ix
    low: int
    high: int


class Tiles(NamedTuple):
    """The first dimension of the grid of a kernel whose spare programs exit early.

    It is that of the top of the kernel's bucket, unless most of a large grid would be idle.
    """

    needed: Ix
    top: int
    #: A grid of this size is never made smaller.
    floor: int

    def launched(self, needed: int) -> int:
        return shrunk_grid(needed, self.top, self.floor)


def shrunk_grid(needed: int, tiles: int, floor: int) -> int:
    while tiles > floor and tiles // GRID_STEP > needed:
        tiles //= GRID_STEP
    return tiles


def own_values(launch: Launch) -> Bucket:
    """Each symbol of a launch's kernel, and its value in the network's symbols."""
    values = {symbol.name: value for symbol, value in launch.bucket}
    return tuple((x, values.get(x.name, x.index)) for x in launch.definition.symbols)


@lru_cache(maxsize=4096)
def substitute(index: Ix, values: tuple[tuple[str, Ix], ...]) -> Ix:
    """The index with a value for each of its symbols, by name."""
    known = dict(values)
    result: Ix = rewriter(lambda x, _: known[x.name] if isinstance(x, Symbol) else None)(index)
    return result


def tiles_of(spec: KernelSpec, sizes: Mapping[str, Ix]) -> Ix | Tiles:
    """The first dimension of a kernel's grid, given the value of each of its symbols."""
    tiles, parts = spec.grid
    if isinstance(tiles, int):
        return tiles
    needed = substitute(tiles, tuple(sizes.items()))
    if not spec.exits_early:
        return needed
    grid = Tiles(needed, highest(tiles), max(_FEW_PROGRAMS // parts, GRID_STEP))
    is_fixed = isinstance(needed, int) or grid.launched(bounds(tiles)[0]) == grid.top
    return grid.launched(max(bounds(needed)[0], bounds(tiles)[0])) if is_fixed else grid


def conditions_of(launch: Launch) -> tuple[Condition, ...]:
    """It runs if all hold. A kernel that takes its sizes by value also needs a tile to work on."""
    conditions = [Condition(value, symbol.low, symbol.high) for symbol, value in launch.bucket]
    tiles = launch.spec.grid[0]
    if not isinstance(tiles, int) and not launch.spec.exits_early and bounds(tiles)[0] < 1:
        values = tuple((symbol.name, value) for symbol, value in own_values(launch))
        conditions.append(Condition(substitute(tiles, values), 1, highest(tiles)))
    return tuple(conditions)


def cuts_of(plan: Plan) -> dict[Ix, list[int]]:
    """For each value that a condition tests, the numbers at which some answer changes."""
    cuts: dict[Ix, set[int]] = defaultdict(set)
    for value, low, high in dict.fromkeys(c for x in plan.launches for c in conditions_of(x)):
        least, most = bounds(value)
        cuts[value].update(cut for cut in (low, high + 1) if least < cut <= most)
    return {value: sorted(own) for value, own in cuts.items() if own}


def room_guards(plan: Plan) -> Iterator[tuple[str, Ix]]:
    """Each cache's input, with an index that is negative if the cache would outgrow its buffer."""
    for holder, cache in plan.caches.items():
        for shape in (plan.buffers[name].shape for name in (cache.input, cache.output)):
            for extent, room in zip(shape, plan.buffers[holder].shape, strict=True):
                if highest(extent) > highest(room):
                    yield cache.input, (room - extent) * product(shape)
