"""The contract rule: a sum of products whose factors fall into rows and columns is a `tl.dot`.

That covers matrix products, convolutions of any rank and einsums. Products that share their rows
and columns fill accumulators side by side, and a product inside an operand becomes a dot too.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr, Reduce, apply, const
from ansorlite.ir.index import Axis, highest, strides
from ansorlite.ir.node import substituter
from ansorlite.ir.quantization import fields_in
from ansorlite.ir.structure import (
    contraction,
    loads_in,
    operands,
    softmax_average,
    span,
    stride,
    weights_of,
)
from ansorlite.sketches.blocks import Carried, Lane, Read, dot, lanes_of, looped, masked
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering, lane_of, step_of
from ansorlite.sketches.nest import Nest, Sweep, Tile, memory_order, reductions_in
from ansorlite.sketches.packing import split_weights
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.tf32x3 import Parts, parts_of, split_products
from ansorlite.sketches.unpacking import lower_operand

_GROUPS = 2, 4, 7, 8, 16
SMALLEST = 16  # The tensor cores take this many rows, columns and terms at a time.
ZERO = const(0, "float32")

Axes = tuple[Axis, ...]
_operands = lru_cache(maxsize=4096)(operands)


@dataclass(frozen=True)
class Contract(Sweep):
    """`scale * sum(left * right)`, where `left` varies over `rows` and `right` over `columns`."""

    rows: Tile
    columns: Tile
    left: Expr
    right: Expr
    scale: Expr
    #: The operand, 0 or 1, that an earlier product in the same loop loads for it.
    borrowed: int | None = field(default=None, kw_only=True)
    #: With `tf32x3`: whether its weights are stored split, which doubles them.
    splits_weights: bool = field(default=False, kw_only=True)

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        inside = lowering.enter(self.tile)
        left, right = (self.operand(x, inside) for x in (self.left, self.right))
        block = self.accumulate(total, inside, left, right, lane_of(self.columns))
        return self.finish(block, lowering)

    def operand(self, value: Expr, inside: Lowering) -> Expr:
        zero = const(0, value.dtype) if dtypes.ITEMSIZE[value.dtype] == 1 else ZERO
        return masked(inside.guard, lower_operand(value, inside, self.tile), zero)

    def finish(self, block: Expr, lowering: Lowering) -> Expr:
        """The scaled total over all parts. Integers pass through scratch memory bit for bit."""
        if block.dtype != "int32" or self.tile.parts == 1:
            return lowering.combined("sum", block, self.tile) * lowering(self.scale)
        slot = lowering.shared_out(apply("bits", block), self.tile)
        return reduce(operator.add, (apply("bits", slot(part)) for part in range(self.tile.parts)))

    def accumulate(
        self, total: Reduce, inside: Lowering, left: Expr, right: Expr, columns: Lane
    ) -> Expr:
        nest, lanes = inside.nest, (lane_of(self.rows), lane_of(self.tile), columns)
        dtype = operand_type(nest, total)
        if dtype == "float32" and nest.tf32x3 and self.tile.steps > 1:
            held = lanes[0].extent * columns.extent * len(nest.outermost) // (32 * nest.warps)
            a, b = (_parts(x, inside) for x in (left, right))
            return split_products(a, b, lanes, step_of(self.tile), is_roomy=held <= 32)
        left, right = inside.operand(left), inside.operand(right)
        if self.tile.steps == 1:
            return dot(left, right, None, lanes, dtype)
        start = const(0, "int32") if dtype == "int8" else ZERO
        running = Carried("acc", step_of(self.tile), lanes_of(lanes[0], lanes[2]), start)
        return looped([running], lambda acc: [dot(left, right, acc, lanes, dtype)])[0]

    def inner(self, total: Reduce) -> tuple[Expr, ...]:
        return self.left, self.right, self.scale

    @property
    def staged(self) -> tuple[tuple[Expr, int], ...]:
        depth = self.tile.block
        both = (self.left, self.rows.block * depth), (self.right, self.columns.block * depth)
        return tuple(operand for side, operand in enumerate(both) if side != self.borrowed)

    @property
    def presplit(self) -> tuple[Expr, ...]:
        """The operands that may be split into tf32 parts when they are packed."""
        return (self.left, self.right) if self.splits_weights else ()

    @property
    def product_block(self) -> tuple[int, int]:
        first, second = sorted((self.rows, self.columns), key=lambda tile: tile.rank)
        return first.block, second.block


def _parts(operand: Expr, inside: Lowering) -> Parts:
    """A weight that was split when it was packed has its low parts after its high ones."""
    if not isinstance(operand, Read) or operand.tensor.name not in split_weights(inside.nest):
        return parts_of(inside.operand(operand))
    low = Read(
        operand.tensor, operand.offset + operand.tensor.size // 2, operand.mask, operand.fill
    )
    return Parts(inside.operand(operand), inside.operand(low))


@lru_cache(maxsize=1024)
def main_product(totals: tuple[Reduce, ...], axes: Axes) -> tuple[Reduce, Axes, Axes] | None:
    """The longest matrix product, its rows and its columns; the columns are stored innermost."""
    found = [(total, roles) for total in totals if (roles := contraction(total))]
    if not found:
        return None
    total, roles = max(found, key=lambda pair: span(pair[0].axes))
    sides = [tuple(axis for axis in axes if axis in side) for side in (roles.rows, roles.columns)]
    rows, columns = sorted(sides, key=lambda side: axes.index(side[-1]))
    return total, rows, columns


def operand_type(nest: Nest, total: Reduce) -> str:
    return nest.target.tensor_core_type(nest.definition.operand_type(total.dtype))


def operand_bytes(nest: Nest, total: Reduce) -> int:
    return min(dtypes.ITEMSIZE.get(operand_type(nest, total), 4), 4)


def on_tensor_cores(nest: Nest, total: Reduce) -> bool:
    """Products in plain fp32 run on the ordinary units, and want small blocks."""
    return nest.tf32x3 or nest.definition.operand_type(total.dtype) != "float32"


def passes_on_tensor_cores(nest: Nest, total: Reduce) -> float:
    """Its work there, in ordinary products: three for split fp32, and half of one for bytes."""
    if operand_bytes(nest, total) == 1:
        return 0.5
    return 3.0 if operand_type(nest, total) == "float32" else 1.0


def sides(length: int, longest: int) -> list[int]:
    return powers_of_two(SMALLEST, min(round_up(length), longest))


def tile_product(
    nest: Nest, choose: Choices, wanted: tuple[int, int] | None = None, may_swap: bool = True
) -> Nest:
    """Cut the result into the accumulators of its main product. Other axes are a batch."""
    found = main_product(nest.outermost, nest.axes)
    assert found is not None
    total, rows, columns = found
    batch = tuple(axis for axis in nest.axes if axis not in rows + columns)
    if operand_type(nest, total) == "float32" and not nest.target.interpreted:
        nest = _choose_tf32x3(nest, choose, min(span(rows), span(columns), span(total.axes)))
    longest, area = (256, 1 << 15) if on_tensor_cores(nest, total) else (128, 1 << 13)
    area //= 1 + nest.tf32x3  # Each step has sums of its own.
    area //= len(nest.outermost) if len(nest.outermost) < 3 else 4
    area = min(area, 1 << 13) if nest.tf32x3 else area  # Then it fits beside another program.
    wanted_m, wanted_n = wanted or _default_block(nest, span(batch), span(rows), span(columns))
    if wanted is None and span(rows) <= SMALLEST and weights_of(total):  # It streams weights.
        wanted_n = 64 if span(columns) >= 48 * nest.target.multiprocessors else 32
    elif wanted is None and _own_sums(total):  # Each tile of columns computes them again.
        wanted_m, wanted_n = SMALLEST, 128
    elif wanted is None and span(batch + rows) <= 1024 and _has_prologue(total, columns):
        wanted_m, wanted_n = SMALLEST, 64 if span(rows) > 512 else 32  # More programs share it.
    if wanted is None and nest.tf32x3:
        wanted_n = min(wanted_n, 64)
    if nest.target.interpreted:
        longest, area, wanted_m, wanted_n = 1024, 1 << 19, 1024, 512
    widths = [width for width in sides(span(columns), longest) if width >= nest.run]
    block_n = choose.among("block_n", widths, wanted_n)
    heights = sides(span(rows), min(longest, area // block_n))
    if (height := round_up(span(rows))) < SMALLEST and on_tensor_cores(nest, total):
        heights, wanted_m = powers_of_two(max(height, 2), SMALLEST), height  # Triton pads them.
    block_m = choose.among("block_m", heights, wanted_m)
    # Tensor cores want 64 rows or more, which a skinny product has only as its columns.
    swap = (
        may_swap
        and block_m < 64 <= block_n
        and choose.whether("swap", default=not nest.target.interpreted)
    )
    m = Tile("m", rows, block_m, COLUMNS if swap else ROWS)
    n = Tile("n", columns, block_n, ROWS if swap else COLUMNS)
    groups = [1]
    if n.steps > 1 and m.steps * n.steps > nest.target.multiprocessors // 2:
        if isinstance(m.trips, int):
            groups += [size for size in _GROUPS if m.steps % size == 0]
        elif m.steps <= max(_GROUPS):  # However many there are, they make one group.
            groups.append(m.steps)
    return nest.but(tiles=(Tile("b", batch), m, n), group=choose.among("group", groups))


def _choose_tf32x3(nest: Nest, choose: Choices, shortest: int) -> Nest:
    """Split fp32 operands in two, and get all their digits from three products in tf32.

    A schedule that has no answer for this knob was measured without it.
    """
    if shortest < SMALLEST:
        return nest
    pays = nest.target.has_fast_tf32 and shortest >= 2 * SMALLEST and not choose.has_answers
    return nest.but(tf32x3=choose.whether("tf32x3", default=pays))


@lru_cache(maxsize=1024)
def _has_prologue(total: Reduce, columns: Axes) -> bool:
    """Whether the operand that it multiplies by weights is computed from several tensors."""
    loads = (load for load in loads_in(total) if load.free.isdisjoint(columns))
    return bool(weights_of(total)) and sum(not x.free.isdisjoint(total.axes) for x in loads) > 1


@lru_cache(maxsize=1024)
def _own_sums(total: Reduce) -> tuple[Reduce, ...]:
    """The reductions inside a product's operands that tensor cores cannot do."""
    return tuple(inner for inner in reductions_in((total.body,)) if not contraction(inner))


@lru_cache(maxsize=1024)
def _has_packed_weights(total: Reduce) -> bool:
    """Whether it unpacks weights, and reads its other operand in the order of the terms."""
    axes = memory_order(total)
    if not fields_in(*weights_of(total)):
        return False
    steps = strides([axis.extent for axis in axes])
    given = (load for load in loads_in(total) if not load.tensor.constant)
    return any([stride(load, axis) for axis in axes] == list(steps) for load in given)


def _default_block(nest: Nest, batch: int, rows: int, columns: int) -> tuple[int, int]:
    """The largest block that still gives most multiprocessors a program."""
    for m, n in (128, 128), (128, 64), (64, 64):
        if batch * -(-rows // m) * -(-columns // n) >= 0.7 * nest.target.multiprocessors:
            return m, n
    return 64, 32


def contract_all(
    nest: Nest, choose: Choices, values: tuple[Expr, ...], rows: Tile, columns: Tile
) -> Nest:
    """Make a dot of each product in `values` that varies over these two tiles."""
    for total in reductions_in(values):
        if total in nest.sweeps or not (found := _operands(total, rows.axes, columns.axes)):
            continue
        shared = _shared_depth(nest, total, rows, columns, found[:2])
        depth, borrowed = shared or (depth_tile(nest, choose, total, rows, columns), None)
        splits = (
            nest.tf32x3
            and operand_type(nest, total) == "float32"
            and depth.steps > 1
            and bool(weights_of(total))
            and choose.whether("split_weights", default=_has_many_rows(total))
        )
        sweep = Contract(depth, rows, columns, *found, borrowed=borrowed, splits_weights=splits)
        nest = nest.sweeping(total, sweep)
        nest = contract_all(nest, choose, found[:1], rows, depth)
        nest = contract_all(nest, choose, found[1:2], depth, columns)
    return nest


def _has_many_rows(total: Reduce) -> bool:
    """Whether each weight is used so often that reading twice its bytes costs little."""
    return span(total.free - weights_of(total)[0].free) >= 512


def _shared_depth(
    nest: Nest, total: Reduce, rows: Tile, columns: Tile, sides: tuple[Expr, ...]
) -> tuple[Tile, int] | None:
    """The tile of an earlier product with one of these operands, and which. They share a loop."""
    axes = memory_order(total)
    for other in nest.sweeps.values():
        if isinstance(other, Contract) and (other.rows, other.columns) == (rows, columns):
            if [axis.extent for axis in axes] != [axis.extent for axis in other.tile.axes]:
                continue
            rename = substituter({a: b.index for a, b in zip(axes, other.tile.axes, strict=True)})
            for side, operand in enumerate((other.left, other.right)):
                if rename(sides[side]) is operand:
                    return replace(other.tile, axes=axes), side
    return None


def depth_tile(nest: Nest, choose: Choices, total: Reduce, rows: Tile, columns: Tile) -> Tile:
    """The tile of a product's own axes, whose lane lies between its rows and its columns."""
    name = f"k{len(nest.sweeps) + 1}" if nest.sweeps else "k"
    axes, size = memory_order(total), operand_bytes(nest, total)
    length, innermost = span(axes), highest(axes[-1].extent)
    is_one_run = len(axes) == 1
    if _has_packed_weights(total):  # Its blocks and words have cut one run of memory into axes.
        innermost, is_one_run = length, True
    longest = min(
        512 // size, nest.target.shared_memory // 2 // size // (rows.block + columns.block)
    )
    wanted = 128 // size
    if reductions_in((total.body,)):  # An operand is itself an accumulator.
        longest = min(longest, (1 << 14) // max(rows.block, columns.block))
    if not on_tensor_cores(nest, total):
        longest, wanted = 64, 16
    elif nest.tf32x3:  # Tensor cores truncate a step's sum, so a long step loses digits.
        # Splitting hides only behind another program's products, which a long step leaves no room.
        longest = min(longest, 64 if nest.programs <= nest.target.multiprocessors else 32)
    elif span(rows.axes) <= SMALLEST and weights_of(total):  # Keep many weights in flight.
        wanted *= 4 if nest.programs <= nest.target.multiprocessors else 2
    elif length <= 128 or nest.programs <= nest.target.multiprocessors:
        wanted *= 2
    is_unaligned = innermost % 8 and isinstance(axes[-1].extent, int) and not softmax_average(total)
    if not is_one_run or is_unaligned:
        # Keep a block within one run of memory; scattered elements take a register each.
        wanted = min(wanted, max(innermost & -innermost, 32 if innermost % 8 == 0 else 16))
    if any(not inner.free.isdisjoint(axes) for inner in _own_sums(total)):
        # Every tap of a window holds a block of its own in registers.
        longest, wanted = min(longest, 4096 // rows.block), min(wanted, 1024 // rows.block)
    if nest.target.interpreted:
        longest = wanted = 512
    fewest = SMALLEST * (2 if size == 1 else 1)
    block = choose.among(
        f"block_{name}", [x for x in sides(length, longest) if x >= fewest] or [fewest], wanted
    )
    ragged = not is_one_run and axes[-1].extent % block != 0 and 2 * innermost > block
    padded = ragged and choose.whether(f"pad_{name}", default=not nest.target.interpreted)
    return Tile(name, axes, block, (rows.rank + columns.rank) / 2, padded)
