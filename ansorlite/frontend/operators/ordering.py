"""Operators that depend on the order along an axis: cumulative ones, extremes and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_at_most, guarded_read
from ansorlite.frontend.folding import integers
from ansorlite.frontend.late_values import is_ragged, size_from
from ansorlite.frontend.operators.shapes import at_or, flatten, move_dim
from ansorlite.frontend.operators.slicing import strided_slice
from ansorlite.frontend.passes import cumulative, leading_order, scan_by_doubling
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import as_extent, is_equal
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import equal, exp, isnan, maximum
from ansorlite.ir.expr import Expr, apply, cast, const, less, position
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.size_text import size_text
from ansorlite.ir.tensor import Tensor, compute, materialize


def _cumulative(op: str) -> Callable[..., Tensor]:
    def lowering(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        (dim,) = integers(axis, "the axis")

        def flip_if_reverse(rows: Tensor) -> Tensor:
            return strided_slice(rows, [-1], [-(2**63)], [-1], [-1]) if reverse else rows

        totals = cumulative(op, flip_if_reverse(move_dim(x, dim, -1)))
        nothing = const(scalars.identity(op, totals.dtype), totals.dtype)
        shifted = compute(
            totals.shape, lambda *i: at_or(totals, [*i[:-1], i[-1] - bool(exclusive)], nothing)
        )
        return move_dim(flip_if_reverse(shifted), -1, dim).astype(x.dtype)

    return lowering


lowers("CumSum", since=11)(_cumulative("sum"))
lowers("CumProd", since=26)(_cumulative("prod"))


@lowers("LogCumSumExp", since=29)
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    def join(a: Expr, b: Expr, *_: object) -> Expr:
        peak = maximum(a, b)
        return apply("where", abs(peak) < math.inf, peak + apply("log1p", exp(-abs(a - b))), peak)

    rows = move_dim(x, axis, -1).astype(dtypes.in_registers(x.dtype))
    return move_dim(scan_by_doubling(rows, join), -1, axis).astype(x.dtype)


def _place_in_one_pass(x: Tensor, dim: int, keepdims: bool, last: bool) -> Tensor:
    """For what cannot be stored: each value's bits and its place are one integer, in order."""

    def key(*i: Ix) -> Expr:
        value = cast(x[i], "float32")
        size = cast(apply("bits", abs(value)), "int64")
        rank = apply("where", isnan(value), 2**31 - 1, apply("where", value < 0, -size, size))
        packed: Expr = rank * 2**32 + position(i[dim] if last else 2**32 - 1 - i[dim])
        return packed

    def place(best: Expr, count: Ix) -> Expr:
        low = apply("bitwise_and", best, 2**32 - 1)
        return apply("where", bounds_check(less(0, count)), low if last else 2**32 - 1 - low, 0)

    return compute(x.shape, key).reduce("max", dim, keepdims, place)


def place_of(op: str, x: Tensor, axis: int, keepdims: bool, last: bool = False) -> Tensor:
    """Where the maximum or the minimum first, or last, occurs. As in NumPy, a NaN wins."""
    dim = x.dim(axis)
    if any(map(is_ragged, x.shape)) and dtypes.in_registers(x.dtype) == "float32":
        return _place_in_one_pass(x if op == "max" else -x, dim, keepdims, last)
    x = materialize(x)  # Both passes must see the very same numbers, never narrowed.
    if not demand_at_most(1, x.shape[dim]):
        raise Error("an empty axis has no extreme")
    extremes = materialize(x.reduce(op, dim, keepdims=True))

    def candidate(*i: Ix) -> Expr:
        hit = equal(x[i], extremes.broadcast_at(i))
        hit = hit | isnan(x[i]) if x.dtype in dtypes.FLOATS else hit
        return apply("where", hit, position(i[dim]), 0 if last else x.shape[dim] - 1)

    return compute(x.shape, candidate).reduce("max" if last else "min", dim, keepdims)


def _extreme(op: str) -> Callable[..., Tensor]:
    def lowering(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        return place_of(op, x, axis, bool(keepdims), bool(select_last_index))

    return lowering


lowers("ArgMax")(_extreme("max"))
lowers("ArgMin")(_extreme("min"))


@lowers("Hardmax", since=13)
def hardmax_along(x: Tensor, *, axis: int = -1) -> Tensor:
    if is_equal(x.shape[axis], 0):
        return x
    first = place_of("max", x, axis, keepdims=True)
    return compute(
        x.shape, lambda *i: cast(equal(first.broadcast_at(i), position(i[axis])), x.dtype)
    )


@lowers("Hardmax")
def hardmax_from(x: Tensor, *, axis: int = 1) -> Tensor:
    return hardmax_along(flatten(x, axis=axis)).reshape(x.shape)


@lowers("TopK")
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    dim = x.dim(axis)
    count = k if isinstance(k, int) else size_from(k, x.shape[dim], "k")
    if not demand_at_most(0, count) or not demand_at_most(count, x.shape[dim]):
        raise Error(f"there are no top {size_text(count)} of {size_text(x.shape[dim])} elements")
    rows = materialize(move_dim(x, dim, -1))
    if count == 1 and largest:
        order = materialize(place_of("max", rows, -1, keepdims=True))
    else:
        whole = leading_order(rows, highest(count), bool(largest))
        order = compute([*rows.shape[:-1], as_extent(count)], lambda *i: guarded_read(whole, i))
    values = compute(order.shape, lambda *i: rows[(*i[:-1], order[i])])
    return move_dim(values, -1, dim), move_dim(order, -1, dim)
