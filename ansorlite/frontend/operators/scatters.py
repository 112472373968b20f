"""Scatters, turned round into gathers: the updates are sorted, and each place looks for its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_at_most, demand_shape
from ansorlite.frontend.folding import extents, is_known, value_of
from ansorlite.frontend.operators.indexing import check_known, is_inside, see_through
from ansorlite.frontend.operators.shapes import at_or, move_dim, reshaped, shape_from
from ansorlite.frontend.passes import count_up_to, scan_by_doubling, sorting_order
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import one_size
from ansorlite.ir import dtypes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import equal, where
from ansorlite.ir.expr import Const, Expr, Position, all_of, apply, cast, const, inside, less
from ansorlite.ir.index import Ix, highest, product, strides, terms
from ansorlite.ir.node import free
from ansorlite.ir.tensor import Tensor, compute, constant, fresh_axes, materialize

_JOINS = {"add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def _sort_updates(targets: Tensor, places: Ix) -> tuple[Tensor, Tensor, Tensor, int | None]:
    """The updates' order, their targets in it, where each place's run ends, and the longest run."""
    if isinstance(places, int) and is_known(targets):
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
    (rows, count, width), places = updates.shape, x.shape[1]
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
    indices: Sequence[Expr], extents: Sequence[Ix], domain: Iterable[tuple[Ix, Ix]] = ()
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
    return apply("where", bounds_check(all_of(conditions), domain), place, product(extents))


def _assign_to_slice(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """`x[a:b, ::2] = y` as exporters write it, if sizes vary: even steps need no sorting."""
    if not (x.has_symbols or indices.has_symbols) or updates.dtype != x.dtype:
        return None
    axes, lines = fresh_axes(indices.shape[:-1]), []
    for dim, extent in enumerate(x.shape[: highest(indices.shape[-1])]):
        value = see_through(indices[(*(axis.index for axis in axes), dim)])
        if not isinstance(value, Position | Const):
            return None
        index = value.index if isinstance(value, Position) else int(value.value)
        moving = {axis: step for axis in axes if (step := terms(index).get(axis, 0)) > 0}
        first = index - sum(axis.index * step for axis, step in moving.items())
        if len(moving) > 1 or free(first):
            return None
        lines.append((first, moving, index, extent))
    used = [axis for _, moving, _, _ in lines for axis in moving]
    if sorted(map(str, used)) != sorted(str(axis) for axis in axes if axis.index != 0):
        return None
    if any(axis.index == 0 and axis.extent != 1 for axis in axes):
        return None
    if not all(is_inside(index, extent) for _, _, index, extent in lines):
        return None

    def element(*i: Ix) -> Expr:
        at, hits = dict.fromkeys(axes, 0 * i[0]), []
        for place, (first, moving, _, _) in zip(i, lines, strict=False):
            if not moving:
                hits.append(inside([place - first], [1]))
            for axis, step in moving.items():
                at[axis] = (place - first) // step
                hits += [inside([at[axis]], [axis.extent]), less((place - first) % step, 1)]
        return apply("where", all_of(hits), updates[(*at.values(), *i[len(lines) :])], x[i])

    return compute(x.shape, element)


@lowers("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, batch = one_size(indices.shape[-1], x.rank), indices.shape[:-1]
    named, rest, count = x.shape[:depth], x.shape[depth:], product(batch)
    if depth > x.rank or not demand_shape(updates.shape, batch + rest):
        raise Error(f"{updates!r} does not fit {indices!r} and {x!r}")
    check_known(indices, named)
    if reduction == "none" and (assigned := _assign_to_slice(x, indices, updates)) is not None:
        return assigned
    listed = reshaped(indices, [count, depth])
    targets = compute([1, count], lambda _, u: _target([listed[u, k] for k in range(depth)], named))
    slices = x.reshape([1, product(named), product(rest)])
    return scatter_rows(
        slices, targets, reshaped(updates, [1, count, product(rest)]), reduction
    ).reshape(x.shape)


@lowers("Scatter", "ScatterElements", since=9)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    data, picks, values = (move_dim(each, axis, -1) for each in (x, indices, updates))
    (*outer, places), (*given, count) = data.shape, picks.shape
    if (
        not demand_shape(picks.shape, values.shape)
        or not all(map(demand_at_most, given, outer))
        or len(given) != len(outer)
    ):
        raise Error(f"{updates!r} does not fit {indices!r} and {x!r}")
    check_known(indices, [places])
    rows, shape = product(outer), [*outer, count]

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
    spans = zip(x.shape[2:], steps, kernel_shape, amounts[:count], amounts[count:], strict=True)
    natural = [*x.shape[:2], *((n - 1) * step + taps - a - b for n, step, taps, a, b in spans)]
    shape = shape_from(extents(output_shape, "the output's shape") or natural)
    zeros = compute([product(shape)], lambda _: const(0, x.dtype))
    return scatter_nd(zeros, reshaped(indices, [x.size, 1]), x.reshape([x.size])).reshape(shape)
