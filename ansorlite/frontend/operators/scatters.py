"""Scatters, turned round into gathers: the updates are sorted, and each place looks for its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.folding import integers, is_known, value_of
from ansorlite.frontend.operators.indexing import check_known
from ansorlite.frontend.operators.shapes import at_or, move_dim, static
from ansorlite.frontend.passes import count_up_to, scan_by_doubling, sorting_order
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import equal, where
from ansorlite.ir.expr import Expr, all_of, apply, cast, const, inside
from ansorlite.ir.index import Ix, strides
from ansorlite.ir.tensor import Tensor, compute, constant, materialize

_JOINS = {"add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def _sort_updates(targets: Tensor, places: int) -> tuple[Tensor, Tensor, Tensor, int | None]:
    """The updates' order, their targets in it, where each place's run ends, and the longest run."""
    if is_known(targets):
        values = value_of(targets)
        order = np.argsort(values, stable=True)
        counts = np.array([np.bincount(row, minlength=places + 1)[:places] for row in values])
        arrays = order, np.take_along_axis(values, order, 1), counts.cumsum(1)
        first, second, third = map(constant, arrays)
        return first, second, third, max(int(counts.max()), 1)
    targets = materialize(targets)
    sorter = sorting_order(targets)
    ascending = materialize(compute(targets.shape, lambda r, u: targets[r, sorter[r, u]]))
    return sorter, ascending, count_up_to(ascending, places), None


def scatter_rows(x: Tensor, targets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x[row, targets[row, u], :]` takes `updates[row, u, :]`, in the order of `u`.

    A target just past the last place is dropped.
    """
    if updates.dtype != x.dtype or reduction not in ("none", *_JOINS):
        raise Error(f"{x.dtype} cannot take updates of {updates.dtype} by {reduction!r}")
    if updates.size == 0 or x.size == 0:
        return x
    (rows, count, width), places = updates.shape, static(x)[1]
    order, ascending, ends, longest = _sort_updates(targets, places)
    wide = dtypes.in_registers(x.dtype)
    wide = "int64" if reduction == "mean" and wide in dtypes.INTEGERS[:-1] else wide

    def join(a: Expr, b: Expr, row: Sequence[Ix], there: Expr, here: Expr) -> Expr:
        same = equal(ascending[row[0], there], ascending[row[0], here])
        return apply("where", same, cast(apply(_JOINS[reduction], a, b), wide), b)

    if reduction != "none":
        runs = compute([rows, width, count], lambda r, w, u: cast(updates[r, order[r, u], w], wide))
        totals = scan_by_doubling(runs, join, longest)

    def element(r: Ix, p: Ix, w: Ix) -> Expr:
        own, last = x[r, p, w], ends[r, p] - 1
        taken = ends[r, p] - where(inside([p - 1], [places]), ends[r, p - 1], 0)
        if reduction == "none":
            return apply("where", taken > 0, updates[r, order[r, last], w], own)
        total = apply(_JOINS[reduction], own, totals[r, w, last])
        if reduction == "mean":
            total = _mean(total, cast(taken + 1, wide))
        return apply("where", taken > 0, cast(total, x.dtype), own)

    return compute(x.shape, element)


def _mean(total: Expr, count: Expr) -> Expr:
    """The total over the count, rounded down for integers."""
    if total.dtype in dtypes.FLOATS:
        return total / count
    return apply("idiv", total, count) - cast(apply("rem", total, count) < 0, total.dtype)


def _target(
    indices: Sequence[Expr], extents: Sequence[int], domain: Iterable[tuple[Ix, Ix]] = ()
) -> Expr:
    """The flat place that they name, counting negative ones from the end.

    If they name none, it is the size, and inside `domain` the run fails.
    """
    place: Expr = const(0, "int64")
    conditions = []
    for index, extent, stride in zip(indices, extents, strides(extents), strict=True):
        wide = cast(index, "int64")
        place += where(wide < 0, wide + extent, wide) * stride
        conditions += [wide >= -extent, wide < extent]
    return apply("where", bounds_check(all_of(conditions), domain), place, math.prod(extents))


@lowers("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *batch, depth = static(indices)
    named, rest, count = static(x)[:depth], static(x)[depth:], math.prod(batch)
    if depth > x.rank or static(updates) != batch + rest:
        raise Error(f"{updates!r} does not fit {indices!r} and {x!r}")
    check_known(indices, named)
    listed = indices.reshape([count, depth])
    targets = compute([1, count], lambda _, u: _target([listed[u, k] for k in range(depth)], named))
    slices = x.reshape([1, math.prod(named), math.prod(rest)])
    return scatter_rows(
        slices, targets, updates.reshape([1, count, math.prod(rest)]), reduction
    ).reshape(x.shape)


@lowers("Scatter", "ScatterElements", since=9)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    data, picks, values = (move_dim(each, axis, -1) for each in (x, indices, updates))
    (*outer, places), (*given, count) = static(data), static(picks)
    if picks.shape != values.shape or any(a > b for a, b in zip(given, outer, strict=True)):
        raise Error(f"{updates!r} does not fit {indices!r} and {x!r}")
    check_known(indices, [places])
    rows, shape = math.prod(outer), [*outer, count]

    def target(*i: Ix) -> Expr:
        named = _target([picks[i]], [places], zip(i, picks.shape, strict=True))
        return apply("where", inside(i, picks.shape), named, places)

    targets = compute(shape, target)
    spread = compute(shape, lambda *i: at_or(values, i, const(0, values.dtype))).reshape(
        [rows, count, 1]
    )
    y = scatter_rows(
        data.reshape([rows, places, 1]), targets.reshape([rows, count]), spread, reduction
    )
    return move_dim(y.reshape(data.shape), -1, axis)


@lowers("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    count = len(kernel_shape)
    steps, amounts = strides or [1] * count, pads or [0] * 2 * count
    spans = zip(static(x)[2:], steps, kernel_shape, amounts[:count], amounts[count:], strict=True)
    natural = static(x)[:2] + [(n - 1) * step + taps - a - b for n, step, taps, a, b in spans]
    shape = integers(output_shape, "the output's shape") or natural
    zeros = compute([math.prod(shape)], lambda _: const(0, x.dtype))
    return scatter_nd(zeros, indices.reshape([x.size, 1]), x.reshape([x.size])).reshape(shape)
