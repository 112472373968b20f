"""The chain rule: two products in a row, as in an MLP, whose hidden layer stays in registers.

A program takes some rows through both. It loads them once, and holds all their results.
"""

from __future__ import annotations

from dataclasses import replace

from ansorlite.ir.expr import Reduce
from ansorlite.ir.structure import contraction, operands, span, weights_of
from ansorlite.sketches.choices import Choices, round_up
from ansorlite.sketches.nest import Nest, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.contract import SMALLEST, Contract, main_product, operand_bytes, sides
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.pieces import InPieces, pieces_of

_WIDEST = 256
_LARGEST_AREA = 1 << 15


def first_product(nest: Nest) -> Reduce | None:
    """The product inside the nest's only one, if both have weights and their ends are narrow."""
    found = main_product(nest.outermost, nest.axes)
    if found is None or len(nest.outermost) > 1 or operand_bytes(nest, found[0]) != 2:
        return None
    total, rows, columns = found
    match reductions_in((total.body,)), operands(total, rows, columns):
        case [inner], (_, right, _) if weights_of(inner) and right in weights_of(total):
            is_narrow = max(span(columns), span(inner.axes)) <= _WIDEST
            if is_narrow and contraction(inner) and operands(inner, rows, total.axes):
                return inner
    return None


def contract_chain(nest: Nest, choose: Choices) -> Nest:
    found, inner = main_product(nest.outermost, nest.axes), first_product(nest)
    assert found is not None and inner is not None
    total, rows, columns = found
    n = Tile("n", columns, max(round_up(span(columns)), SMALLEST), COLUMNS)
    scale = 8 if nest.target.interpreted else 1  # There a step costs the same whatever its tile.
    has_norm = bool(reductions_in((inner.body,)))  # It is slower with more than four warps.
    heights = sides(span(rows), scale * min(_LARGEST_AREA // n.block, 64 if has_norm else 256))
    m = Tile(
        "m",
        rows,
        choose.among("block_m", [x for x in heights if x >= 64] or heights, scale * 128),
        ROWS,
    )
    if pieces := pieces_of(nest, n, 2 * SMALLEST):
        n = replace(n, block=sum(pieces), pieces=pieces)
    block_k = choose.among("block_k", sides(span(total.axes), scale * 64)[-2:], scale * 64)
    hidden = Tile("k", memory_order(total), block_k, (ROWS + COLUMNS) / 2)
    whole = max(round_up(span(inner.axes)), SMALLEST)
    depth = Tile("k2", memory_order(inner), whole, (ROWS + hidden.rank) / 2)
    kind = Contract
    pieces = pieces_of(nest, depth) if has_norm else ()
    if pieces and choose.whether("cut_k2", default=True):  # `cut_depths` leaves out a norm's.
        kind, depth = InPieces, replace(depth, block=sum(pieces), pieces=pieces)
    nest = nest.but(tiles=(Tile("b", tuple(a for a in nest.axes if a not in rows + columns)), m, n))
    for sweep, own, tile, width in (Contract, total, hidden, n), (kind, inner, depth, hidden):
        parts = operands(own, rows, width.axes)
        assert parts is not None
        nest = nest.sweeping(own, sweep(tile, m, width, *parts))
    return nest
