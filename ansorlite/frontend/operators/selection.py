"""Operators whose results have a size that depends on data. The host reads it in the run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import demand_shape
from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.late_values import planning, repeat, size_from
from ansorlite.frontend.operators.shapes import (
    at_or,
    move_dim,
    scalar,
    strided_slice,
    with_index,
)
from ansorlite.frontend.passes import count_up_to, cumulative, sorting_order, stack
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, maximum, minimum, where
from ansorlite.ir.expr import TRUE, Expr, apply, const, less, position
from ansorlite.ir.index import Axis, Ix, highest, larger_of, product, strides
from ansorlite.ir.size_text import size_text
from ansorlite.ir.tensor import Tensor, compute, elementwise, materialize, reduce_over

_WIDEST_SLICE = 64  # Unique sorts once for each element of a slice.
_ROUNDS = 8  # Of suppression, between two looks at whether it has converged.


def places_where(flags: Tensor, keep: Sequence[Tensor] = (), most: Ix | None = None) -> Tensor:
    """The places of a vector's true elements, which may be known to number `most` at most."""
    if flags.size == 0:
        return compute([0], lambda _: 0)
    # Exporters select by one mask again and again, and each count would cost a wait.
    known = assumed.selections if (assumed := planning()) else {}
    key = flags[Axis("n", flags.size).index], flags.size
    if key not in known:
        known[key] = _find_places(flags, keep, most)
    return known[key]


def _find_places(flags: Tensor, keep: Sequence[Tensor], most: Ix | None) -> Tensor:
    totals = cumulative("sum", flags.astype("int64"))
    last = compute([1], lambda _: at_or(totals, [flags.size - 1], 0))
    limit = flags.size if most is None else min(highest(flags.size), highest(most))
    return count_up_to(totals, size_from(last, limit, "the size of the result", [totals, *keep]))


def _take(x: Tensor, places: Tensor, dim: int = 0) -> Tensor:
    shape = [*x.shape[:dim], places.shape[0], *x.shape[dim + 1 :]]
    return compute(shape, lambda *i: x[with_index(i, dim, places[i[dim]])])


def _coordinates(places: Tensor, shape: Sequence[Ix]) -> list[Tensor]:
    def digit(extent: Ix, stride: Ix) -> Tensor:
        return elementwise(
            lambda p: apply("rem", apply("idiv", p, larger_of(stride, 1)), larger_of(extent, 1)),
            places,
        )

    return list(map(digit, shape, strides(shape)))


@lowers("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    if x.rank == 0:
        raise Unsupported("the result for a scalar has no agreed shape")
    return stack(_coordinates(places_where(x.astype("bool").reshape([x.size])), x.shape))


@lowers("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, dim = (x.reshape([x.size]), 0) if axis is None else (x, x.dim(axis))
    return _take(x, places_where(strided_slice(condition, [0], [x.shape[dim]])), dim)


@lowers("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, dim = (x.reshape([x.size]), 0) if axis is None else (x, x.dim(axis))
    length, *rest = move_dim(x, dim, 0).shape
    if highest(width := product(rest)) > _WIDEST_SLICE:
        raise Unsupported(
            f"slices of up to {_WIDEST_SLICE} elements can be compared, not {size_text(width)}"
        )
    slices, order = (
        materialize(move_dim(x, dim, 0).reshape([length, width])),
        compute([length], position),
    )
    for column in reversed(range(highest(width))):
        keys = compute(
            [length],
            lambda n, c=column, order=order: where(
                less(c, width), slices[order[n], c], const(0, x.dtype)
            ),
        )
        order = materialize(_take(order, sorting_order(keys)))

    def is_new(n: Ix) -> Expr:
        same = reduce_over(
            "min", width, lambda c: equal(slices[order[n], c], slices[order[n - 1], c])
        )
        return less(n, 1) | ~same

    heads = materialize(compute([length], is_new))
    starts = places_where(heads, [order, heads])
    count, groups = starts.shape[0], cumulative("sum", heads.astype("int64")) - 1
    counts = compute(
        [count], lambda g: where(less(g + 1, count), starts[g + 1], length) - starts[g]
    )
    firsts, inverse = _take(order, starts), _take(groups, sorting_order(order))
    if not sorted:
        by_first = sorting_order(firsts)
        firsts, counts = _take(firsts, by_first), _take(counts, by_first)
        inverse = _take(sorting_order(by_first), inverse)
    return _take(x, firsts, dim), firsts, inverse, counts


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Intersection over union, of boxes given as their two lowest and two highest coordinates."""
    sides = [minimum(a[d + 2], b[d + 2]) - maximum(a[d], b[d]) for d in range(2)]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    shared = sides[0] * sides[1]
    return apply(
        "where", (sides[0] > 0) & (sides[1] > 0), shared / (areas[0] + areas[1] - shared), 0
    )


def _survivors(valid: Tensor, clash: Callable[..., Expr], keep: Sequence[Tensor]) -> Tensor:
    """The greedy choice is the one fixed point of "no earlier survivor clashes with it"."""

    def suppress_once(alive: Tensor) -> Tensor:
        def element(b: Ix, c: Ix, n: Ix) -> Expr:
            beaten = reduce_over(
                "max", valid.shape[2], lambda k: less(k, n) & alive[b, c, k] & clash(b, c, k, n)
            )
            return valid[b, c, n] & ~beaten

        return materialize(compute(valid.shape, element))

    def rounds(carried: Sequence[Tensor]) -> list[Tensor]:
        alive = carried[1]
        for _ in range(_ROUNDS):
            before, alive = alive, suppress_once(alive)
        return [(before ^ alive).max(), alive]

    start = [compute([], lambda: TRUE), valid]
    return repeat(start, rounds, [valid, *keep], is_constant=all(map(is_known, [valid, *keep])))[1]


@lowers("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    batch, classes, length = scores.shape
    if not demand_shape(boxes.shape, (batch, length, 4)):
        raise Error(f"{boxes!r} does not fit the scores {scores!r}")
    if most is None or most.size == 0 or scores.size == 0:
        return compute([0, 3], lambda *_: 0)
    limit = 0.0 if iou_threshold is None or iou_threshold.size == 0 else scalar(iou_threshold)
    ranked = scores = materialize(scores)
    passing = compute(scores.shape, lambda *_: TRUE)
    if score_threshold is not None and score_threshold.size:
        passing = materialize(scores > score_threshold.reshape([]))
        ranked = materialize(where(passing, scores, -math.inf))
        longest = maximum(passing.sum(-1).max(), 0)
        length = size_from(longest, length, "the selection", [passing, ranked], is_named=False)
        if isinstance(length, int) and isinstance(whole := scores.shape[2], int):
            length = min(whole, 1 << max(length - 1, 0).bit_length())  # Few sizes need kernels.
    ranking = sorting_order(ranked, descending=True)
    order = compute([batch, classes, length], lambda *i: at_or(ranking, i, 0))

    def corner(b: Ix, c: Ix, n: Ix, side: Ix) -> Expr:
        first, second = (boxes[b, order[b, c, n], side % 2 + k] for k in (0, 2))
        if center_point_box:
            return apply("where", less(side, 2), first - second / 2, first + second / 2)
        return apply("where", less(side, 2), minimum(first, second), maximum(first, second))

    def clash(b: Ix, c: Ix, *pair: Ix) -> Expr:
        return _overlap(*([corners[b, c, n, side] for side in range(4)] for n in pair)) > limit

    corners = materialize(compute([*order.shape, 4], corner))
    valid = materialize(compute(order.shape, lambda b, c, n: passing[b, c, order[b, c, n]]))
    alive = _survivors(valid, clash, [order, corners])
    chosen = alive & (cumulative("sum", alive.astype("int64")) <= most.reshape([]))
    each = max(int(value_of(most).item()), 0) if is_known(most) else length
    places = places_where(chosen.reshape([chosen.size]), [order], batch * classes * each)
    images, kinds, _ = _coordinates(places, [batch, classes, length])
    return stack([images, kinds, _take(order.reshape([order.size]), places)]).transpose(1, 0)
