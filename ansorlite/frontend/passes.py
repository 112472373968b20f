"""Algorithms of several passes: prefix scans, sorting, searching, and stacking many steps.

Each pass is an ordinary stage that is kept. What differs from pass to pass is a `parameter`, so one
kernel serves them all. The dimension worked on is the last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.define import equal, isnan, where
from ansorlite.ir.expr import Expr, apply, cast, const, less, position
from ansorlite.ir.index import Ix, ceil_div, highest
from ansorlite.ir.tensor import Tensor, compute, materialize, parameter, reduce_over, sum_over

#: Up to this length, comparing or adding all pairs of a row beats a pass for each power of two.
SHORT = 256
#: So does comparing this many pairs in all, beside the dozens of passes of a sorting network.
MOST_PAIRS = 1 << 24
#: A longer row is summed in blocks of the first, and searched with the second as many probes.
_BLOCK, _WAYS = 64, 32
_STACKED_AT_ONCE = 16
#: A selection of the best keeps at most one in this many at each pass.
_SHRINKING = 4
#: To select more, its pairs within blocks would cost as much as the passes of a full sort.
_MOST_SELECTED = 1024

#: Joins an earlier element with a later one; it is also told the row and both of their places.
Join = Callable[[Expr, Expr, Sequence[Ix], Expr, Expr], Expr]


def _length(x: Tensor) -> int:
    return highest(x.shape[-1])


def scan_by_doubling(x: Tensor, join: Join, longest: int | None = None) -> Tensor:
    """An inclusive scan: each pass joins every element with one twice as far back as before."""

    def after(x: Tensor, distance: Expr) -> Tensor:
        def element(*i: Ix) -> Expr:
            here = position(i[-1])
            joined = join(x[(*i[:-1], here - distance)], x[i], i[:-1], here - distance, here)
            return apply("where", here < distance, x[i], joined)

        return materialize(compute(x.shape, element))

    x = materialize(x)
    for power in range((max(longest or _length(x), 1) - 1).bit_length()):
        x = after(x, parameter(1 << power))
    return x


def cumulative(op: str, x: Tensor) -> Tensor:
    """The sum or the product of each prefix, in the type of arithmetic."""
    x, length = x.astype(dtypes.in_registers(x.dtype)), x.shape[-1]
    nothing = const(scalars.identity(op, x.dtype), x.dtype)

    def over_run(row: Sequence[Ix], first: Ix, count: Ix, last: Ix) -> Expr:
        return reduce_over(
            op, count, lambda k: where(less(last, first + k), nothing, x[(*row, first + k)])
        )

    if _length(x) <= SHORT:
        return materialize(compute(x.shape, lambda *i: over_run(i[:-1], 0, length, i[-1])))
    x, blocks = materialize(x), [*x.shape[:-1], ceil_div(length, _BLOCK)]
    totals = compute(blocks, lambda *i: over_run(i[:-1], i[-1] * _BLOCK, _BLOCK, length - 1))
    before = cumulative(op, materialize(totals))

    def element(*i: Ix) -> Expr:
        """The blocks before its own, and then the part of that one."""
        row, block = i[:-1], i[-1] // _BLOCK
        start = where(less(0, block), before[(*row, block - 1)], nothing)
        return apply(scalars.COMBINERS[op], start, over_run(row, block * _BLOCK, _BLOCK, i[-1]))

    return materialize(compute(x.shape, element))


def precedes(a: Expr, b: Expr, when_equal: Expr, descending: bool = False) -> Expr:
    """A total order, in which NaN is the largest value."""
    low, high = (b, a) if descending else (a, b)
    if a.dtype in dtypes.FLOATS:
        return apply(
            "where",
            isnan(high),
            ~isnan(low) | when_equal,
            (low < high) | (equal(a, b) & when_equal),
        )
    result: Expr = (low < high) | (equal(a, b) & when_equal)
    return result


def _has_few_pairs(x: Tensor) -> bool:
    return _length(x) <= SHORT or highest(x.size) * _length(x) <= MOST_PAIRS


def sorting_order(x: Tensor, descending: bool = False) -> Tensor:
    """The places of each row's elements, in their order. Equal ones stay as they were."""
    x, length = materialize(x), x.shape[-1]

    def before(row: Sequence[Ix], a: Expr, b: Expr) -> Expr:
        return precedes(x[(*row, a)], x[(*row, b)], a < b, descending)

    def rank(*i: Ix) -> Expr:
        return sum_over(
            length, lambda k: cast(before(i[:-1], position(k), position(i[-1])), "int32")
        )

    def search_result(*i: Ix) -> Expr:
        return sum_over(length, lambda k: where(equal(ranks[(*i[:-1], k)], i[-1]), position(k), 0))

    if _has_few_pairs(x):
        ranks = materialize(compute(x.shape, rank))
        return materialize(compute(x.shape, search_result))

    def compare_exchange(order: Tensor, pattern: Expr) -> Tensor:
        """One layer of a bitonic network. Partners past the end count as the largest."""

        def element(*i: Ix) -> Expr:
            row, here = i[:-1], position(i[-1])
            there = apply("bitwise_xor", here, pattern)
            own, other = order[i], order[(*row, there)]
            swaps = (there < length) & (before(row, other, own) ^ (there < here))
            return apply("where", swaps, other, own)

        return materialize(compute(x.shape, element))

    order = materialize(compute(x.shape, lambda *i: position(i[-1])))
    for level in range((_length(x) - 1).bit_length()):
        for pattern in (2 << level) - 1, *(1 << bit for bit in reversed(range(level))):
            order = compare_exchange(order, parameter(pattern))
    return order


def leading_order(x: Tensor, count: int, descending: bool = False) -> Tensor:
    """At least the first `count` places of `sorting_order`.

    In a long row, each block keeps its best until one block is left: a few passes, not hundreds.
    """
    x, block = materialize(x), max(SHORT, _SHRINKING * count)
    if not 0 < count <= _MOST_SELECTED or _length(x) <= block or _has_few_pairs(x):
        return sorting_order(x, descending)
    places, values = compute(x.shape, lambda *i: position(i[-1])), x
    while _length(places) > block:
        places = _best_of_blocks(values, places, block, count, descending)
        values = materialize(compute(places.shape, lambda *i, at=places: x[(*i[:-1], at[i])]))
    return _best_of_blocks(values, places, _length(places), count, descending)


def _best_of_blocks(
    values: Tensor, places: Tensor, block: int, count: int, descending: bool
) -> Tensor:
    """The places of each block's first `count` values, in order. -1 stands for none."""
    *rows, length = places.shape
    blocks = ceil_div(length, block)

    def entry(row: Sequence[Ix], n: Ix) -> tuple[Expr, Expr]:
        exists, zero = less(n, length), const(0, values.dtype)
        return where(exists, values[(*row, n)], zero), where(exists, places[(*row, n)], -1)

    def rank(*i: Ix) -> Expr:
        value, place = entry(i[:-2], i[-2] * block + i[-1])

        def is_ahead(k: Ix) -> Expr:
            other, at = entry(i[:-2], i[-2] * block + k)
            return cast((at >= 0) & precedes(other, value, at < place, descending), "int32")

        return sum_over(block, is_ahead)

    def find(*i: Ix) -> Expr:
        def term(k: Ix) -> Expr:
            _, place = entry(i[:-2], i[-2] * block + k)
            return apply("where", equal(ranks[(*i[:-1], k)], i[-1]), place + 1, 0)

        return apply("sub", sum_over(block, term), 1)

    ranks = materialize(compute([*rows, blocks, block], rank))
    return materialize(compute([*rows, blocks, count], find)).reshape([*rows, blocks * count])


def count_up_to(x: Tensor, limits: Ix) -> Tensor:
    """Count, for each number below `limits`, the integers of an ascending row up to it."""
    x, shape, length = materialize(x), [*x.shape[:-1], limits], x.shape[-1]

    def count_at_most(*i: Ix) -> Expr:
        return sum_over(length, lambda k: cast(x[(*i[:-1], k)] <= position(i[-1]), "int64"))

    def refine(counts: Tensor, step: Expr) -> Tensor:
        def element(*i: Ix) -> Expr:
            def holds(k: Ix) -> Expr:
                more = counts[i] + step * position(k + 1)
                return cast((more <= length) & (x[(*i[:-1], more - 1)] <= position(i[-1])), "int64")

            total: Expr = counts[i] + step * sum_over(_WAYS, holds)
            return total

        return materialize(compute(shape, element))

    if _length(x) <= SHORT:
        return materialize(compute(shape, count_at_most))
    counts = compute(shape, lambda *_: 0)
    for power in reversed(range(0, (_length(x) - 1).bit_length(), _WAYS.bit_length() - 1)):
        counts = refine(counts, parameter(1 << power))
    return counts


def stack(steps: Sequence[Tensor]) -> Tensor:
    """Tensors along a new first dimension. A kernel takes only a few, as each is an argument."""
    count, shape = len(steps), steps[0].shape
    if count <= _STACKED_AT_ONCE:

        def pick(parts: Sequence[Tensor], n: Ix, i: Sequence[Ix]) -> Expr:
            if (half := len(parts) // 2) == 0:
                return parts[0][i]
            return apply(
                "where", less(n, half), pick(parts[:half], n, i), pick(parts[half:], n - half, i)
            )

        return compute([count, *shape], lambda n, *i: pick(steps, n, i))
    filled = [*steps, *[steps[-1]] * (-count % _STACKED_AT_ONCE)]
    starts = range(0, count, _STACKED_AT_ONCE)
    groups = stack([materialize(stack(filled[n : n + _STACKED_AT_ONCE])) for n in starts])
    return compute(
        [count, *shape], lambda n, *i: groups[(n // _STACKED_AT_ONCE, n % _STACKED_AT_ONCE, *i)]
    )
