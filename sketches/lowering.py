"""From a finished nest to writes of block expressions, ready for the printer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    all_of,
    apply,
    conjuncts,
    const,
    inside,
    less,
    within,
)
from ansorlite.ir.index import Axis, Ix, flatten, highest, product, unflatten
from ansorlite.ir.node import Node, Visit, free, rewriter, substituter, walk
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import Packing
from ansorlite.sketches.blocks import (
    Across,
    Dot,
    Half,
    Lane,
    Read,
    Reported,
    Result,
    RunSums,
    lanes_of,
)
from ansorlite.sketches.nest import Nest, RunSum, Store, Tile
from ansorlite.sketches.packing import packed_loads
from ansorlite.sketches.tma import TmaCopy, as_box_copy, as_matrix_copy


def lane_of(tile: Tile) -> Lane:
    return Lane(tile.name, tile.block, tile.rank)


def step_of(tile: Tile) -> Axis:
    return Axis(f"{tile.name}_step", tile.trips)


@dataclass(frozen=True)
class Write:
    #: Where the value goes, as the read or transfer that would fetch it back.
    place: Read | TmaCopy
    value: Expr


@dataclass(frozen=True)
class Lowered:
    nest: Nest
    program: Axis
    part: Axis
    #: Each tile of the grid: its number, and how that follows from the program's.
    grid: Mapping[Tile, tuple[Axis, Ix]]
    #: What each part of a split reduction leaves for the last one to arrive.
    partials: tuple[Write, ...]
    writes: tuple[Write, ...]
    packings: Mapping[str, Packing | None]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(*((write.place, write.value) for write in self.partials + self.writes))

    @property
    def programs(self) -> Ix:
        """How many are launched for each part."""
        return (self.nest.persistent or self.program.extent) if self.writes else 0

    @property
    def partial_bytes(self) -> int:
        """Of scratch memory, for each program."""
        return sum(4 * highest(product(write.place.tensor.shape[1:])) for write in self.partials)

    @property
    def rounded(self) -> set[str]:
        """The names of the operands that have been rounded to tf32 before the kernel reads them."""
        packed = (name for name, packing in self.packings.items() if packing and packing.tf32)
        return {*packed, *self.nest.rounding.operands}


@dataclass
class _Shared:
    nest: Nest
    program: Axis
    part: Axis
    packed: Mapping[Load, tuple[Load, Packing | None]]
    partials: list[Write] = field(default_factory=list)
    totals: dict[Any, Expr] = field(default_factory=dict)
    #: The load that each flat offset into a tensor was made from.
    loads: dict[tuple[Tensor, Ix], Load] = field(default_factory=dict)


class Lowering:
    """Lowers expressions inside a set of tiles; a sweep enters its own tile to lower its body."""

    def __init__(
        self,
        shared: _Shared,
        digits: Mapping[Axis, Ix],
        places: Mapping[Axis, Ix],
        guard: Expr = TRUE,
        lane: Lane | None = None,
    ) -> None:
        """`lane` is that of the innermost tile."""
        self._shared, self._digits, self._places, self._lane = shared, digits, places, lane
        # Two stages: the digits of a fused range must first add up again where they are adjacent.
        self._fuse = self._indexer(digits)
        self._place = self._indexer(places)
        self._visit = rewriter(self._lower)
        self._total: Callable[[Reduce], Expr] = self._swept
        self._run_sum: Callable[[Expr], Expr] | None = None
        #: False on lanes that hang over the end of the innermost tile.
        self.guard = guard

    @property
    def nest(self) -> Nest:
        return self._shared.nest

    @property
    def part(self) -> Ix:
        """Which part of a split reduction this program takes."""
        return self._shared.part.index

    def __call__(self, value: Expr) -> Expr:
        result: Expr = self._visit(value)
        return result

    def enter(self, tile: Tile, step: Ix | None = None, copy: int = 0) -> Lowering:
        """Go inside a tile, at a given step or else at its loop's variable."""
        at = step_of(tile).index if step is None else step
        if tile.parts > 1:
            at = at * tile.parts + self.part if tile.interleaved else at + self.part * tile.trips
        place = Axis(f"{tile.name}_{len(self._places)}", tile.trips * tile.parts * tile.pitch)
        numbers = unflatten(place.index, tile.extents)
        if tile.box:
            boxes = zip(numbers, tile.box, numbers[len(tile.box) :], strict=False)
            numbers = tuple(box * side + offset for box, side, offset in boxes)
        digits = dict(zip(tile.axes, numbers, strict=True))
        if tile.copies > 1:
            digits[tile.axes[-1]] = digits[tile.axes[-1]] * tile.copies + copy
        places = {**self._places, place: at * tile.pitch + tile.start + lane_of(tile).index}
        guards = [within(place.index, product(tile.extents))]
        for axis in tile.axes if tile.box else tile.axes[-1:] * tile.is_ragged:
            guards.append(less(digits[axis], axis.extent))
        guard = self._indexer(places)(all_of(guards))
        return Lowering(self._shared, {**self._digits, **digits}, places, guard, lane_of(tile))

    def half(self, tile: Tile, number: int) -> Lowering:
        """This lowering on half of a tile's lanes (epilogue subtiling).

        Reductions are done whole.
        """
        whole, lane = lane_of(tile), Lane(f"{tile.name}_half", tile.block // 2, tile.rank)
        halved = self._with_lane(whole, lane.index + number * lane.extent, lane)

        def half_of(total: Reduce) -> Expr:
            block = self(total)
            return Half(block, whole, lane, number) if whole in block.free else block

        halved._total = half_of
        return halved

    def runs(self, length: int) -> Lowering:
        """This lowering on the first of each run of the innermost tile's lanes."""
        if length == 1:
            return self
        whole = self._lane
        assert whole is not None and whole.extent % length == 0
        lane = Lane(f"{whole.name}_runs", whole.extent // length, whole.rank)

        def summed(value: Expr) -> Expr:
            block = self._in_epilogue(value)
            return RunSums(block, whole, lane) if lane.extent > 1 else Across("sum", whole, block)

        firsts = self._with_lane(whole, lane.index * length, lane)
        firsts._run_sum = summed
        return firsts

    def _with_lane(self, whole: Lane, position: Ix, lane: Lane) -> Lowering:
        narrow = substituter({whole: position})
        places = {place: narrow(at) for place, at in self._places.items()}
        return Lowering(self._shared, self._digits, places, narrow(self.guard), lane)

    def combined(self, op: str, partial: Expr, tile: Tile) -> Expr:
        """The total over all parts of a split tile, always added up in the same order."""
        if tile.parts == 1:
            return partial
        slots = map(self.shared_out(partial, tile), range(tile.parts))
        return reduce(lambda a, b: apply(scalars.COMBINERS[op], a, b), slots)

    def shared_out(self, partial: Expr, tile: Tile) -> Callable[[Ix], Expr]:
        """Have each part leave a value for the last to arrive. The result reads any part's."""
        shared, lanes = self._shared, lanes_of(partial)
        shape = [shared.program.extent, tile.parts, *(lane.extent for lane in lanes)]
        scratch = Tensor(f"partials{len(shared.partials) or ''}", tuple(shape), "float32")

        def slot(part: Ix) -> Read:
            offset = flatten([shared.program.index, part, *(lane.index for lane in lanes)], shape)
            return Read(scratch, offset, TRUE, const(0, "float32"))

        shared.partials.append(Write(slot(self.part), partial))
        return slot

    def operand(self, value: Expr) -> Expr:
        """A lowered operand of a product, moved by TMA if the nest asks for that."""
        if not isinstance(value, Read) or self.nest.windows == "none":
            return value
        is_wanted = self.nest.windows != "weights" or value.tensor.constant
        return self._by_tma(value) if is_wanted else value

    def _by_tma(self, read: Read) -> Read | TmaCopy:
        if (found := as_matrix_copy(read)) is not None:
            return found
        if (load := self._shared.loads.get((read.tensor, read.offset))) is None:
            return read
        # A descriptor serves every size only if rows past the tensor's end reach no result.
        row, rows = next(
            (x for x in zip(load.indices, load.tensor.shape, strict=True) if x[1] != 1), (0, 1)
        )
        is_result_row = within(row, rows) is TRUE and free(row).issubset(self.nest.axes)
        if not (isinstance(load.tensor.size, int) or is_result_row):
            return read
        indices = [self._fuse(index) for index in load.indices]
        edges = conjuncts(self._place(inside(indices, load.tensor.shape)))
        rest = [condition for condition in conjuncts(read.mask) if condition not in edges]
        found = as_box_copy(read, tuple(map(self._place, indices)), rest)
        if found is None:
            return read
        # A box of several lines stays in shared memory only as the right operand, where a patch is.
        is_flat = sum(side > 1 for side in found.window.block) <= 2
        return found if is_flat or any(tile.box for tile in self.nest.tiles) else read

    def _in_epilogue(self, value: Expr) -> Expr:
        moves = self.nest.residual == "descriptor"
        result: Expr = rewriter(self._move_in_epilogue)(self(value)) if moves else self(value)
        return result

    def _move_in_epilogue(self, node: Any, _: Visit) -> Any:
        if isinstance(node, Read):
            return self._by_tma(node)
        return node if isinstance(node, Result | Dot | Across) else None

    def write(self, store: Store, guard: Expr) -> Write:
        output, mask = store.place.tensor, all_of([guard, self(store.when)])
        place = Read(output, self.index(store.place.offset), mask, const(0, output.dtype))
        self._shared.loads[output, place.offset] = store.place
        value = self._in_epilogue(store.value)
        return Write(self._by_tma(place) if self.nest.windows == "all" else place, value)

    def index(self, index: Ix) -> Ix:
        result: Ix = self._place(self._fuse(index))
        return result

    def _indexer(self, values: Mapping[Axis, Ix]) -> Visit:
        def rule(node: Any, _: Visit) -> Any:
            if isinstance(node, Expr) and node.dtype != "bool":  # The value of a loaded index.
                return self(node) if values is self._digits else node
            return values.get(node)

        return rewriter(rule)

    def _lower(self, node: Any, visit: Visit) -> Any:
        match node:
            case Load():
                return self._read(node, TRUE, const(0, node.dtype))
            case Apply("where", (condition, Load() as load, Const() as fill)) if _fits(fill, load):
                mask, read = visit(condition), visit(load)
                if set(lanes_of(mask)) <= set(lanes_of(read.offset)):
                    return self._read(load, mask, const(fill.value, load.dtype))
            case BoundsCheck(condition, domain, number):
                live = all_of([within(self._fuse(index), extent) for index, extent in domain])
                return Reported(visit(condition), self._place(live), number)
            case Reduce():
                return self._total(node)
            case RunSum(value) if self._run_sum:
                return self._run_sum(value)
        return None if isinstance(node, Expr) else self.index(node)

    def _swept(self, total: Reduce) -> Expr:
        key = total, *(self.index(axis.index) for axis in sorted(total.free, key=str))
        if key not in self._shared.totals:
            self._shared.totals[key] = self.nest.sweeps[total].lower(total, self)
        return self._shared.totals[key]

    def _read(self, load: Load, condition: Expr, fill: Const) -> Read:
        """Every read is masked by its tensor's bounds, unless they provably hold."""
        if load in self._shared.packed:
            load = self._shared.packed[load][0]
        # The offset comes from the very indices that are checked. The load's own was simplified
        # for axes in range, which overhanging lanes are not.
        indices, shape = [self._fuse(index) for index in load.indices], load.tensor.shape
        mask = all_of([condition, self._place(inside(indices, shape))])
        offset = self._place(flatten(indices, shape))
        self._shared.loads[load.tensor, offset] = load
        return Read(load.tensor, offset, mask, fill)


def _fits(fill: Const, load: Load) -> bool:
    """Whether the number survives as a bare literal, and then in the tensor's own type.

    -inf does not: ptxas can lose its sign in a load that is always masked.
    """
    if fill.value == -math.inf or (load.dtype in dtypes.FLOAT8 and fill.value != 0):
        return False
    if load.dtype in dtypes.FLOATS and (fill.value == 0 or not math.isfinite(fill.value)):
        return dtypes.in_registers(fill.dtype) == dtypes.in_registers(load.dtype)
    return fill.dtype == load.dtype and load.dtype not in (*dtypes.HALVES, "float64")


def lower(nest: Nest) -> Lowered:
    steps = [Tile("step", nest.definition.outputs[0].axes[:1])] * bool(nest.definition.earlier)
    tiles = [tile for tile in (*steps, *nest.tiles) if not tile.serial]
    program, part = Axis("program", product(t.trips for t in tiles)), Axis("part", nest.parts)
    turn = program.extent - 1 - program.index if nest.backwards else program.index
    numbers = list(unflatten(turn, [tile.trips for tile in tiles]))
    if nest.group > 1:
        *batch, rows, columns = (tile.trips for tile in tiles)
        bands, group = (rows // nest.group, nest.group) if isinstance(rows, int) else (1, rows)
        *numbers, band, column, row = unflatten(turn, [*batch, bands, columns, group])
        numbers += [band * group + row, column]
    elif nest.last_rows_first:
        *batch, rows, columns = (tile.trips for tile in tiles)
        row, *numbers, column = unflatten(turn, [rows, *batch, columns])
        numbers += [rows - 1 - row, column]
    grid = {t: (Axis(f"{t.name}_tile", t.trips), n) for t, n in zip(tiles, numbers, strict=True)}
    shared = _Shared(nest, program, part, packed_loads(nest))
    writes = []
    for own, copy in itertools.product(nest.in_pieces(), range(nest.tiles[-2].copies)):
        lowering, guards = Lowering(replace(shared, nest=own), {}, {}), []
        for tile, whole in zip((*steps, *own.tiles), (*steps, *nest.tiles), strict=True):
            lowering = lowering.enter(tile, None if tile.serial else grid[whole][0].index, copy)
            guards.append(lowering.guard)
        halves = (lowering.half(own.tiles[-1], number) for number in range(2))
        writes += [
            runs.write(store, all_of([*guards[:-1], runs.guard]))
            for piece in (halves if nest.halved else [lowering])
            for store in nest.stores
            if highest(store.place.tensor.size)
            for runs in [piece.runs(store.run)]
        ]
    packings = {load.tensor.name: packing for load, (_, packing) in shared.packed.items()}
    return Lowered(nest, program, part, grid, tuple(shared.partials), tuple(writes), packings)
