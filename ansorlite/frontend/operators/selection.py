"""Operators whose results have a size that depends on data. The host reads it in the run."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.errors import Unsupported
from ansorlite.frontend.assumptions import ASSUMED
from ansorlite.frontend.late_values import can_count, planning, size_from
from ansorlite.frontend.operators.shapes import at_or, move_dim, with_index
from ansorlite.frontend.operators.slicing import strided_slice
from ansorlite.frontend.passes import count_up_to, cumulative, sorting_order, stack
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, where
from ansorlite.ir.expr import Expr, apply, const, less, position
from ansorlite.ir.index import Axis, Ix, highest, larger_of, product, strides
from ansorlite.ir.size_text import size_text
from ansorlite.ir.tensor import Tensor, compute, elementwise, materialize, reduce_over

_WIDEST_SLICE = 64  # Unique sorts once for each element of a slice.


def places_where(flags: Tensor, keep: Sequence[Tensor] = ()) -> Tensor:
    """The places of a vector's true elements."""
    if flags.size == 0:
        return compute([0], lambda _: 0)
    # Exporters select by one mask again and again, and each count would cost a wait.
    known = assumed.selections if (assumed := ASSUMED.get()) and can_count() else {}
    key = flags[Axis("n", flags.size).index], flags.size
    if key not in known:
        known[key] = _find_places(flags, keep)
    return known[key]


def _find_places(flags: Tensor, keep: Sequence[Tensor]) -> Tensor:
    totals = cumulative("sum", flags.astype("int64"))
    last = compute([1], lambda _: at_or(totals, [flags.size - 1], 0))
    count = size_from(last, flags.size, "the size of the result", [totals, *keep])
    if planning() or isinstance(count, int):
        return count_up_to(totals, count)
    every = count_up_to(totals, flags.size)  # In a loop's step, what is stored has one size.
    return compute([count], lambda n: every[position(n)])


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
