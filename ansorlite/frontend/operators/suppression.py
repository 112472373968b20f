"""Non-maximum suppression, for all images and classes at once.

The greedy choice is the one fixed point of "no survivor of a higher score overlaps it". So boxes
need no sorting: rounds compare all pairs until nothing changes, and survivors are then counted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_shape
from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.late_values import repeat, size_from
from ansorlite.frontend.operators.shapes import at_or, scalar
from ansorlite.frontend.passes import count_up_to, cumulative, precedes
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, maximum, minimum, where
from ansorlite.ir.expr import Expr, apply, cast, const, less, position
from ansorlite.ir.index import Ix, bounds, ceil_div, highest, larger_of
from ansorlite.ir.tensor import Tensor, compute, materialize, reduce_over, sum_over

_ROUNDS = 8  # Between two looks at whether it has converged.
_BITS = 32
#: Which pairs clash is found once and kept as bits, if there are sure to be this many candidates
#: and the bits fit in this many words. Otherwise each round finds it again.
_FEWEST_PACKED, _MOST_WORDS = 512, 1 << 24

#: Whether, in a row, one candidate suppresses another if it survives.
Clash = Callable[[Ix, Ix, Ix], Expr]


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


def _is_beaten(valid: Tensor, clash: Clash) -> Callable[[Tensor], Tensor]:
    """From the candidates that are alive to those that one of them suppresses."""
    rows, length = valid.shape
    words = ceil_div(length, _BITS)

    def by_pairs(alive: Tensor) -> Tensor:
        return compute(
            valid.shape,
            lambda r, n: reduce_over("max", length, lambda k: alive[r, k] & clash(r, k, n)),
        )

    if bounds(length)[0] < _FEWEST_PACKED or highest(rows * length * words) > _MOST_WORDS:
        return by_pairs
    masks = materialize(
        compute([rows, length, words], lambda r, n, w: _word(lambda k: clash(r, k, n), w, length))
    )

    def by_words(alive: Tensor) -> Tensor:
        bits = materialize(
            compute([rows, words], lambda r, w: _word(lambda k: alive[r, k], w, length))
        )

        def hits(r: Ix, n: Ix, w: Ix) -> Expr:
            return apply("not", equal(apply("bitwise_and", masks[r, n, w], bits[r, w]), 0))

        return compute(valid.shape, lambda r, n: reduce_over("max", words, lambda w: hits(r, n, w)))

    return by_words


def _survivors(valid: Tensor, clash: Clash, keep: Sequence[Tensor]) -> Tensor:
    is_beaten = _is_beaten(valid, clash)

    def rounds(carried: Sequence[Tensor]) -> list[Tensor]:
        alive = carried[-1]
        for _ in range(_ROUNDS):
            before, alive = alive, materialize(valid & ~is_beaten(alive))
        return [(before ^ alive).max(), alive]

    is_constant = all(map(is_known, [valid, *keep]))
    return repeat(rounds([valid]), rounds, [valid, *keep], is_constant=is_constant)[1]


def _candidates(scores: Tensor, threshold: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row, the places of the scores over the threshold, and which places are real."""
    rows, length = scores.shape
    if threshold is None or threshold.size == 0:
        places = compute(scores.shape, lambda _, n: position(n))
        return places, compute(scores.shape, lambda *_: less(0, 1))
    totals = cumulative("sum", (scores > threshold.reshape([])).astype("int32"))
    counts = compute([rows], lambda r: at_or(totals, [r, length - 1], const(0, "int32")))
    most = size_from(maximum(counts.max(), 0), length, "the selection", [totals], is_named=False)
    if isinstance(most, int) and isinstance(length, int):
        most = min(length, 1 << max(most - 1, 0).bit_length())  # Few sizes need kernels.
    return count_up_to(totals, most), compute([rows, most], lambda r, n: position(n) < counts[r])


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
    places, valid = _candidates(by_row, score_threshold)
    length, kinds = places.shape[1], larger_of(classes, 1)

    def field(r: Ix, number: Ix, n: Ix) -> Expr:
        """A candidate's lowest and highest coordinates."""
        first, second = (boxes[r // kinds, places[r, n], number % 2 + k] for k in (0, 2))
        if center_point_box:
            return apply("where", less(number, 2), first - second / 2, first + second / 2)
        return apply("where", less(number, 2), minimum(first, second), maximum(first, second))

    corners = materialize(compute([rows, 4, length], field))
    own = materialize(compute(places.shape, lambda r, n: by_row[r, places[r, n]]))

    def is_ahead(r: Ix, k: Ix, n: Ix) -> Expr:
        return precedes(own[r, k], own[r, n], less(k, n), descending=True)

    def clash(r: Ix, *pair: Ix) -> Expr:
        overlap = _overlap(*([corners[r, side, n] for side in range(4)] for n in pair))
        return apply("and", is_ahead(r, *pair), overlap > limit)

    alive = _survivors(valid, clash, [places, corners, own])

    def rank(r: Ix, n: Ix) -> Expr:
        ahead = sum_over(length, lambda k: cast(alive[r, k] & is_ahead(r, k, n), "int32"))
        return apply("where", alive[r, n], ahead, -1)

    each = min(max(int(value_of(most).item()), 0), highest(length)) if is_known(most) else length
    taken = minimum(alive.astype("int64").sum(1), maximum(most.reshape([]), 0))
    return _listed(materialize(compute(places.shape, rank)), places, taken, rows * each, kinds)


def _listed(ranks: Tensor, places: Tensor, taken: Tensor, most: Ix, classes: Ix) -> Tensor:
    """The image, class and box of the first `taken` survivors of each row, in their order."""
    (rows, length), ends = ranks.shape, cumulative("sum", materialize(taken))
    last = compute([], lambda: at_or(ends, [rows - 1], 0))
    total = size_from(last, most, "the size of the result", [ranks, places, ends])
    owners = count_up_to(ends, total)

    def box(j: Ix) -> Expr:
        row = owners[j]
        wanted = position(j) - where(row > 0, ends[row - 1], 0)
        return sum_over(length, lambda n: where(equal(ranks[row, n], wanted), places[row, n], 0))

    def element(j: Ix, column: Ix) -> Expr:
        image, kind = (apply(op, owners[j], classes) for op in ("idiv", "rem"))
        return apply("where", less(column, 2), where(less(column, 1), image, kind), found[j])

    found = materialize(compute([total], box))
    return compute([total, 3], element)
