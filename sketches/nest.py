"""The loop nest: what a kernel stores, and how its axes are cut into programs, loops and lanes.

Rules turn one nest into another. A nest is cheap to make, so the search can score thousands;
only those worth compiling are lowered and printed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Expr, Load, Reduce
from ansorlite.ir.index import Axis, Ix, Shape, ceil_div, highest, product
from ansorlite.ir.node import Visit, walk
from ansorlite.ir.structure import loads_in, outermost_reductions, stride, weights_of
from ansorlite.ir.summaries import MOST_RUNS
from ansorlite.plan.target import Target
from ansorlite.sketches.rounding import Rounding

if TYPE_CHECKING:
    from ansorlite.sketches.lowering import Lowering


@dataclass(frozen=True)
class Tile:
    """Axes fused into one range, outermost first, and taken `block` positions at a time.

    Tiles of the same name and size have the same lane, so their loads are shared.
    """

    name: str
    axes: tuple[Axis, ...]
    block: int = 1
    #: Orders the dimensions of a block that spans several tiles.
    rank: float = 0.0
    #: Round the innermost axis up to whole blocks, so that no block straddles an outer axis.
    padded: bool = False
    #: How many programs share the steps.
    parts: int = 1
    #: A tile of the result whose steps one program takes in turn.
    serial: bool = False
    #: Each lane computes this many neighbours along the innermost axis, which share their loads.
    copies: int = 1
    #: Whether the parts take the steps in turn, or else each a run of them.
    interleaved: bool = False
    #: If set, a block is a box with these sides along the axes, and not a run of the fused range.
    box: tuple[int, ...] = ()
    #: If set, a block is made of these powers of two, so that it need not be one itself.
    pieces: tuple[int, ...] = ()
    #: Which of them this tile stands for, if only one. `block` is then that piece's size.
    piece: int | None = None

    @cached_property
    def pitch(self) -> int:
        """The positions from one step to the next."""
        return sum(self.pieces) or self.block

    @cached_property
    def start(self) -> int:
        """Its first position within a step."""
        return sum(self.pieces[: self.piece or 0])

    @cached_property
    def cuts(self) -> list[Tile]:
        """A tile for each piece, or else this one."""
        return [replace(self, block=size, piece=n) for n, size in enumerate(self.pieces)] or [self]

    @cached_property
    def extents(self) -> Shape:
        """The digits of a position. With a box: which box along each axis, then where in it."""
        extents = [axis.extent for axis in self.axes]
        if self.box:
            return (*map(ceil_div, extents, self.box), *self.box)
        if self.copies > 1:
            extents[-1] = ceil_div(extents[-1], self.copies)
        if self.padded:
            extents[-1] = ceil_div(extents[-1], self.block) * self.block
        return tuple(extents)

    @property
    def is_ragged(self) -> bool:
        """Whether some lanes may lie past the end of the innermost axis."""
        return self.padded or (self.copies > 1 and self.axes[-1].extent % self.copies != 0)

    @cached_property
    def trips(self) -> Ix:
        """The steps that each part takes."""
        return ceil_div(ceil_div(product(self.extents), self.pitch), self.parts)

    @cached_property
    def steps(self) -> int:
        return highest(self.trips)


@dataclass(frozen=True)
class Sweep:
    """How one reduction is carried out. Each rule brings its own kind."""

    tile: Tile

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        """The reduction as loops and operations on blocks."""
        raise NotImplementedError

    def inner(self, total: Reduce) -> tuple[Expr, ...]:
        """The expressions that are computed at each step."""
        return (total.body,)

    @property
    def staged(self) -> tuple[tuple[Expr, int], ...]:
        """The operands that go to the tensor cores, with the elements in a block of each."""
        return ()

    @property
    def product_block(self) -> tuple[int, int] | None:
        """The rows and columns of the accumulator, if tensor cores fill it."""
        return None

    @property
    def can_split(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class RunSum(Expr):
    """The sum of a value over the run of that many columns in which it lies."""

    value: Expr
    length: int

    @property
    def dtype(self) -> str:
        return self.value.dtype

    def rebuild(self, visit: Visit) -> Expr:
        return RunSum(visit(self.value), self.length)


@dataclass(frozen=True)
class Store:
    #: Where the value goes, written as the load that would read it back.
    place: Load
    value: Expr
    when: Expr

    @property
    def run(self) -> int:
        """It is stored once for this many columns."""
        return _run_of(self.value)


@dataclass(frozen=True)
class Nest:
    definition: Definition
    target: Target
    #: Whether the kernel will run in a chain of kernels, and so may overlap its neighbours.
    chained: bool
    #: The axes of the result, in the order of its storage.
    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    #: They cover `axes`. The last two are the rows and the columns.
    tiles: tuple[Tile, ...] = ()
    sweeps: Mapping[Reduce, Sweep] = field(default_factory=dict)
    #: How many row tiles are launched together before the next column tile.
    group: int = 1
    #: Whether row tiles are launched from the last to the first, across the whole batch.
    last_rows_first: bool = False
    #: Whether programs take the tiles from the last to the first.
    backwards: bool = False
    #: If not 0, only this many programs are launched, and each takes tiles in turn.
    persistent: int = 0
    #: Whether fp32 products run on tensor cores, with each operand split into two of tf32.
    tf32x3: bool = False
    #: Whether packed weights are contiguous along the reduction, or else along the result.
    reduction_last: bool = True
    #: What goes through TMA descriptors where it can: "none", "weights", "loads" or "all".
    windows: str = "none"
    #: Epilogue subtiling: whether it takes the columns in two halves, and stages half as much.
    halved: bool = False
    #: Whether what the epilogue reads is loaded ahead of the loops.
    early_loads: bool = False
    #: When the next kernel may start (PDL): "off", "first", "early" or "late".
    overlap: str = "off"
    prefetch: bool = False
    #: How the epilogue reads whole blocks, such as a residual: "load" or "descriptor".
    residual: str = "load"
    warps: int = 4
    stages: int = 1
    rounding: Rounding = field(default_factory=Rounding)
    #: The names of the tensors whose addresses the kernel loads, since they move between calls.
    indirect: frozenset[str] = frozenset()
    #: The nests of the other outputs that share the launch. No rule has been applied to them.
    siblings: tuple[Nest, ...] = ()

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def sweeping(self, total: Reduce, sweep: Sweep) -> Self:
        return self.but(sweeps={**self.sweeps, total: sweep})

    def in_pieces(self) -> list[Nest]:
        """A nest for each piece of the result's tile, or else this one."""
        whole = next((tile for tile in self.tiles if tile.pieces), None)

        def with_piece(piece: Tile) -> Nest:
            sweeps = {
                total: replace(x, **{name: piece for name, y in vars(x).items() if y is whole})
                for total, x in self.sweeps.items()
            }
            return self.but(
                tiles=tuple(piece if x is whole else x for x in self.tiles), sweeps=sweeps
            )

        return [self] if whole is None else list(map(with_piece, whole.cuts))

    @property
    def values(self) -> tuple[Expr, ...]:
        return tuple(store.value for store in self.stores)

    @property
    def run(self) -> int:
        """A tile's columns must be a multiple of this."""
        return max(store.run for store in self.stores)

    @property
    def outermost(self) -> tuple[Reduce, ...]:
        """The reductions that shape its loops: all those in no other, but for `row_sums`."""
        return _shaping(self.values)

    @property
    def row_sums(self) -> tuple[Reduce, ...]:
        """Sums of a few stored moments of each row, by which a product's result is scaled."""
        return _row_sums(self.values)

    @property
    def programs(self) -> int:
        """Tiles of the result, not counting the parts of a split reduction."""
        return highest(product(tile.steps for tile in self.tiles if not tile.serial))

    @property
    def parts(self) -> int:
        return max((sweep.tile.parts for sweep in self.sweeps.values()), default=1)

    def reductions(self) -> Iterator[tuple[Reduce, tuple[Tile, ...]]]:
        """Each reduction once, outer ones first, with the tiles that it varies over.

        What lies inside a reduction that has no sweep yet is not listed.
        """
        waiting = [(total, self.tiles) for total in self.outermost + self.row_sums]
        seen = set()
        for total, around in waiting:
            if total not in seen:
                seen.add(total)
                live = tuple(tile for tile in around if not total.free.isdisjoint(tile.axes))
                yield total, live
                if sweep := self.sweeps.get(total):
                    inner = reductions_in(sweep.inner(total))
                    waiting += [(nested, (*live, sweep.tile)) for nested in inner]


@lru_cache(maxsize=4096)
def reductions_in(values: tuple[Expr, ...]) -> tuple[Reduce, ...]:
    return tuple(outermost_reductions(*values))


@lru_cache(maxsize=4096)
def _run_of(value: Expr) -> int:
    return max((node.length for node in walk(value) if isinstance(node, RunSum)), default=1)


@lru_cache(maxsize=4096)
def _row_sums(values: tuple[Expr, ...]) -> tuple[Reduce, ...]:
    totals = reductions_in(values)
    weights = [x for total in totals for x in weights_of(total) if x.dtype in dtypes.HALVES]
    return tuple(
        total
        for total in (totals if weights else ())
        if highest(total.extent) <= MOST_RUNS
        and all(total.free.isdisjoint(x.free) for x in weights)
        and all(x.dtype == "float32" and not x.tensor.constant for x in loads_in(total))
    )


@lru_cache(maxsize=4096)
def _shaping(values: tuple[Expr, ...]) -> tuple[Reduce, ...]:
    return tuple(total for total in reductions_in(values) if total not in _row_sums(values))


@lru_cache(maxsize=4096)
def memory_order(total: Reduce) -> tuple[Axis, ...]:
    """A reduction's axes, ordered as the data that they run over is stored."""
    loads = loads_in(total)
    given = [load for load in loads if not load.tensor.constant] or loads
    steps = {
        axis: min(filter(None, (stride(load, axis) for load in given)), default=0)
        for axis in total.axes
    }
    return tuple(sorted(total.axes, key=lambda axis: -steps[axis]))
