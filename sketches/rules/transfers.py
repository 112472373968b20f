"""The transfer rule: how a product's operands and results move."""

from __future__ import annotations

from functools import lru_cache

from ansorlite.ir.expr import Expr, Reduce
from ansorlite.ir.structure import is_narrow_weight, loads_in, weights_of
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.rules.contract import Contract, on_tensor_cores, operand_bytes


def choose_transfers(nest: Nest, choose: Choices) -> Nest:
    """Choose weight packing, TMA descriptors and epilogue subtiling (`halve_epilogue`)."""
    products = [(t, sweep) for t, sweep in nest.sweeps.items() if sweep.product_block]
    if not products:
        return nest
    has_weights = any(_has_weights(operand) for _, sweep in products for operand, _ in sweep.staged)
    all_fast = all(on_tensor_cores(nest, total) for total, _ in products)
    if has_weights:  # Without tensor cores, each thread reads a run of columns.
        is_fixed = bool(nest.definition.symbols)  # All buckets share one packing.
        # Tensor cores take bytes in no other order, and packed words run along the sum already.
        is_fixed |= nest.tf32x3 or any(_is_narrow(nest, total) for total, _ in products)
        along = all_fast if is_fixed else choose.whether("weights_along_k", default=all_fast)
        nest = nest.but(reduction_last=along)
    if nest.target.has_descriptors and all_fast:
        is_patch = any(tile.box for tile in nest.tiles)
        options = (
            ["all", "loads"] if is_patch else ["none", *["weights"] * has_weights, "loads", "all"]
        )
        nest = nest.but(windows=choose.among("descriptors", options))
    rows, columns = nest.tiles[1:]
    all_dots = all(isinstance(nest.sweeps[total], Contract) for total in nest.outermost)
    is_wide = columns.block >= 128 and rows.rank < columns.rank
    is_wide &= all(piece.block >= 2 * nest.run for piece in columns.cuts)
    if nest.windows == "all" and all_dots and is_wide:
        nest = nest.but(halved=choose.whether("halve_epilogue"))
    return nest


def _is_narrow(nest: Nest, total: Reduce) -> bool:
    return operand_bytes(nest, total) == 1 or any(map(is_narrow_weight, weights_of(total)))


@lru_cache(maxsize=4096)
def _has_weights(operand: Expr) -> bool:
    return any(load.tensor.constant for load in loads_in(operand))
