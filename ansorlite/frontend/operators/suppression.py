"""Non-maximum suppression, for all images and classes at once.

The greedy choice is the one fixed point of "no survivor of a higher score overlaps it". So boxes
need no sorting: rounds compare all pairs until nothing changes. A survivor's rank is the number of
survivors ahead of it, and that of any other box is -1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_shape
from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.late_values import repeat, size_from
from ansorlite.frontend.operators.shapes import at_or, scalar
from ansorlite.frontend.passes import count_up_to, cumulative
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, isnan, maximum, minimum, where
from ansorlite.ir.expr import Expr, apply, cast, const, less, position
from ansorlite.ir.index import Ix, bounds, ceil_div, highest, larger_of
from ansorlite.ir.tensor import Tensor, compute, materialize, reduce_over, sum_over

_ROUNDS = 8  # Between two looks at whether it has converged.
_BITS = 32
_BLOCK = 64  # Scores over the threshold are counted within blocks, and then across them.
#: Which pairs clash is found once and kept as bits, if there are sure to be this many candidates
#: and the bits fit in this many words. Otherwise each round finds it again.
_FEWEST_PACKED, _MOST_WORDS = 512, 1 << 24
#: A candidate's fields are its two lowest and two highest coordinates, and then its score. That is
#: NaN where a row has fewer candidates than the longest.
_SCORE = 4

#: Whether, in a row, one candidate overlaps another by more than the limit.
Overlaps = Callable[[Ix, Ix, Ix], Expr]


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Intersection over union, of boxes given as their two lowest and two highest coordinates."""
    sides = [minimum(a[d + 2], b[d + 2]) - maximum(a[d], b[d]) for d in range(2)]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    shared = sides[0] * sides[1]
    return apply(
        "where", (sides[0] > 0) & (sides[1] > 0), shared / (areas[0] + areas[1] - shared), 0
    )


def _word(flag: Callable[[Ix], Expr], number: Ix, length: Ix) -> Expr:
    """The flags from `32 * number` on, as bits."""

    def bit(k: Ix) -> Expr:
        is_set = less(number * _BITS + k, length) & flag(number * _BITS + k)
        return apply("bitwise_left_shift", cast(is_set, "int32"), cast(position(k), "int32"))

    return sum_over(_BITS, bit)


def _is_ahead(fields: Tensor, r: Ix, k: Ix, n: Ix) -> Expr:
    first, second = fields[r, _SCORE, k], fields[r, _SCORE, n]
    return apply("or", first > second, equal(first, second) & less(k, n))


def _fixed_point(
    start: Tensor,
    one_round: Callable[[Tensor], Tensor],
    is_alive: Callable[[Tensor], Tensor],
    keep: Sequence[Tensor],
) -> Tensor:
    """The last round goes unjudged, since a value with a second reader is copied to be carried."""

    def stored(x: Tensor) -> Tensor:
        """As a loop stores what it carries, so that every round is the same task."""
        return materialize(compute(x.shape, lambda *i: x[i]))

    def rounds(carried: Sequence[Tensor]) -> list[Tensor]:
        state = materialize(carried[-1])
        for _ in range(_ROUNDS - 1):
            before, state = state, stored(one_round(state))
        return [(is_alive(before) ^ is_alive(state)).max(), one_round(state)]

    is_constant = all(map(is_known, keep))
    return materialize(repeat(rounds([start]), rounds, keep, is_constant=is_constant)[1])


def _ranks_by_pairs(places: Tensor, fields: Tensor, overlaps: Overlaps) -> Tensor:
    """One sum counts the survivors ahead, and is made negative by any of them that overlaps."""
    length = places.shape[1]
    dtype = "int32" if highest(length) <= 1 << 15 else "int64"
    one, veto, zero = (const(x, dtype) for x in (1, -highest(length), 0))

    def one_round(ranks: Tensor) -> Tensor:
        def rank(r: Ix, n: Ix) -> Expr:
            def term(k: Ix) -> Expr:
                counts = (ranks[r, k] >= 0) & _is_ahead(fields, r, k, n)
                return apply("where", counts, where(overlaps(r, k, n), veto, one), zero)

            ahead = cast(maximum(sum_over(length, term), -1), "int32")
            return apply("where", isnan(fields[r, _SCORE, n]), -1, ahead)

        return compute(places.shape, rank)

    return _fixed_point(places, one_round, lambda ranks: ranks >= 0, [places, fields])


def _ranks_by_bits(places: Tensor, fields: Tensor, overlaps: Overlaps) -> Tensor:
    rows, length = shape = places.shape
    words = ceil_div(length, _BITS)

    def clashes(r: Ix, n: Ix, w: Ix) -> Expr:
        return _word(lambda k: _is_ahead(fields, r, k, n) & overlaps(r, k, n), w, length)

    def one_round(alive: Tensor) -> Tensor:
        bits = materialize(
            compute([rows, words], lambda r, w: _word(lambda k: alive[r, k], w, length))
        )

        def survives(r: Ix, n: Ix) -> Expr:
            def hits(w: Ix) -> Expr:
                return apply("not", equal(apply("bitwise_and", masks[r, n, w], bits[r, w]), 0))

            return apply("not", isnan(fields[r, _SCORE, n]) | reduce_over("max", words, hits))

        return compute(shape, survives)

    def rank(r: Ix, n: Ix) -> Expr:
        ahead = sum_over(length, lambda k: cast(alive[r, k] & _is_ahead(fields, r, k, n), "int32"))
        return apply("where", alive[r, n], ahead, -1)

    masks = materialize(compute([rows, length, words], clashes))
    alive = _fixed_point(places >= 0, one_round, lambda alive: alive, [places, fields])
    return materialize(compute(shape, rank))


def _candidates(scores: Tensor, threshold: Tensor | None) -> Tensor:
    """For each row, the places of the scores over the threshold, and then -1."""
    rows, length = scores.shape
    if threshold is None or threshold.size == 0:
        return compute(scores.shape, lambda _, n: cast(position(n), "int32"))
    floor, blocks = scalar(threshold), ceil_div(length, _BLOCK)

    def up_to(r: Ix, block: Ix, last: Ix) -> Expr:
        def counts(k: Ix) -> Expr:
            is_over = at_or(scores, [r, block * _BLOCK + k], -math.inf) > floor
            return cast(less(k, last + 1) & is_over, "int32")

        return sum_over(_BLOCK, counts)

    inner = materialize(compute([rows, blocks, _BLOCK], up_to))
    ends = cumulative("sum", compute([rows, blocks], lambda r, b: inner[r, b, _BLOCK - 1]))
    counts = compute([rows], lambda r: at_or(ends, [r, blocks - 1], const(0, "int32")))
    keep = [inner, ends]
    most = size_from(maximum(counts.max(), 0), length, "the selection", keep, is_named=False)
    if isinstance(most, int) and isinstance(length, int):
        most = min(length, 1 << max(most - 1, 0).bit_length())  # Few sizes need kernels.
    owners = count_up_to(ends, most)

    def place(r: Ix, n: Ix) -> Expr:
        block = owners[r, n]
        wanted = position(n) - where(block > 0, ends[r, block - 1], 0)
        offset = sum_over(_BLOCK, lambda k: cast(inner[r, block, k] <= wanted, "int32"))
        return apply("where", block < blocks, cast(block, "int32") * _BLOCK + offset, -1)

    return materialize(compute([rows, most], place))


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
    batch, classes, count = scores.shape
    if not demand_shape(boxes.shape, (batch, count, 4)):
        raise Error(f"{boxes!r} does not fit the scores {scores!r}")
    if most is None or most.size == 0 or scores.size == 0:
        return compute([0, 3], lambda *_: 0)
    limit = 0.0 if iou_threshold is None or iou_threshold.size == 0 else scalar(iou_threshold)
    by_row = materialize(scores).reshape([rows := batch * classes, count])
    places, kinds = _candidates(by_row, score_threshold), larger_of(classes, 1)
    length = places.shape[1]

    def field(r: Ix, number: Ix, n: Ix) -> Expr:
        first, second = (boxes[r // kinds, places[r, n], number % 2 + k] for k in (0, 2))
        low, high = minimum(first, second), maximum(first, second)
        if center_point_box:
            low, high = first - second / 2, first + second / 2
        score = by_row[r, places[r, n]]
        score = where(places[r, n] < 0, math.nan, where(isnan(score), math.inf, score))
        return apply("where", less(number, _SCORE), where(less(number, 2), low, high), score)

    def overlaps(r: Ix, *pair: Ix) -> Expr:
        corners = ([fields[r, side, n] for side in range(_SCORE)] for n in pair)
        result: Expr = _overlap(*corners) > limit
        return result

    fields = materialize(compute([rows, _SCORE + 1, length], field))
    words = highest(rows * length * ceil_div(length, _BITS))
    is_packed = bounds(length)[0] >= _FEWEST_PACKED and words <= _MOST_WORDS
    ranks = (_ranks_by_bits if is_packed else _ranks_by_pairs)(places, fields, overlaps)
    each = min(max(int(value_of(most).item()), 0), highest(length)) if is_known(most) else length
    taken = minimum((ranks >= 0).astype("int64").sum(1), maximum(most.reshape([]), 0))
    return _listed(ranks, places, taken, rows * each, kinds)


def _listed(ranks: Tensor, places: Tensor, taken: Tensor, most: Ix, classes: Ix) -> Tensor:
    """The image, class and box of the first `taken` survivors of each row, in their order."""
    rows, length = ranks.shape
    ends = taken if rows == 1 else cumulative("sum", materialize(taken))
    last = compute([], lambda: at_or(ends, [rows - 1], 0))
    total = size_from(last, most, "the size of the result", [ranks, places, ends])
    owners = None if rows == 1 else count_up_to(ends, total)

    def box(j: Ix) -> Expr:
        row: Ix | Expr = 0 if owners is None else owners[j]
        wanted = position(j) - (0 if owners is None else where(row > 0, ends[row - 1], 0))
        return sum_over(length, lambda n: where(equal(ranks[row, n], wanted), places[row, n], 0))

    def element(j: Ix, column: Ix) -> Expr:
        row = const(0, "int64") if owners is None else owners[j]
        image, kind = (apply(op, row, classes) for op in ("idiv", "rem"))
        return apply("where", less(column, 2), where(less(column, 1), image, kind), found[j])

    found = compute([total], box).astype("int64")
    return compute([total, 3], element)
