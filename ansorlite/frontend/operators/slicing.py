"""Operators that cut a tensor, join several, or put a border around one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce

from ansorlite.errors import Error
from ansorlite.frontend.demands import (
    demand_at_most,
    demand_equal,
    demand_shape,
    guarded_read,
    plainest_of,
    with_shape,
)
from ansorlite.frontend.folding import extents, integers, is_known
from ansorlite.frontend.late_values import (
    can_count,
    planning,
    size_from,
)
from ansorlite.frontend.operators.shapes import (
    Extents,
    Ints,
    at_or,
    count_between,
    offset_between,
    shape_from,
    with_index,
    with_one_sign,
)
from ansorlite.frontend.ragged import join_counted
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import (
    is_less,
    known_sign,
    larger,
    simplest,
    sizes_in,
    smaller,
)
from ansorlite.frontend.step_sizes import is_padded, shortened
from ansorlite.ir.expr import Expr, apply, cast, const, less, position
from ansorlite.ir.index import (
    Ix,
    bounds,
    ceil_div,
    highest,
    indicator,
    larger_of,
    smaller_of,
)
from ansorlite.ir.size_text import shape_text, size_text
from ansorlite.ir.tensor import (
    Tensor,
    compute,
    few,
    materialize,
)


@lowers("Slice")
def strided_slice(
    x: Tensor, starts: Extents, ends: Extents, axes: Ints = None, steps: Extents = None
) -> Tensor:
    count = highest(starts.size) if isinstance(starts, Tensor) else len(starts or ())
    dims = integers(axes, "axes") or range(count)
    strides = list(map(with_one_sign, extents(steps, "steps"))) or [1] * count
    if len(set(map(x.dim, dims))) < len(dims):
        raise Error(f"the axes {list(dims)} name one twice")
    is_forwards = all(highest(step) > 0 for step in strides)
    if isinstance(starts, Tensor) and isinstance(ends, Tensor) and planning():
        bounds_fit = starts.shape == ends.shape == (len(dims),)
        if bounds_fit and (_is_data(starts) or (_is_data(ends) and not is_forwards)):
            return _slice_from_data(x, starts, ends, list(map(x.dim, dims)), strides)
    limits = [x.shape[x.dim(axis)] for axis in dims] if is_forwards else []
    firsts, lasts = _places(starts, limits, "starts"), _places(ends, limits, "ends")
    shape, lines = list(x.shape), list[tuple[Ix, Ix]]([(0, 1)] * x.rank)
    for n, (axis, first, last, step) in enumerate(zip(dims, firsts, lasts, strides, strict=True)):
        extent, backwards = x.shape[x.dim(axis)], highest(step) < 0
        longest = _longest_slice(starts, ends, n, step)
        if is_padded(extent) and highest(first) < 0 < highest(step):  # A window on what grows.
            longest.append(-first)
        first, last = (_from_the_front(end, extent) for end in (first, last))
        if not backwards and isinstance(extent, int) and not is_padded(last):
            is_less(extent, last)  # A table that is too short is seldom meant: keep that apart.
        first = smaller(larger(first, 0), extent - backwards)
        last = smaller(larger(last, -backwards), extent - backwards)
        length = reduce(smaller_of, longest, count_between(first, last, step))
        shape[axis], lines[axis] = shortened(length), (first, step)
    is_plain = all(
        highest(step) > 0
        and bounds(first)[0] >= 0 <= bounds(whole - first - (count - 1) * step - 1)[0]
        for (first, step), count, whole in zip(lines, shape, x.shape, strict=True)
    )

    def element(*i: Ix) -> Expr:
        at = [k * step + first for k, (first, step) in zip(i, lines, strict=True)]
        return x[at] if is_plain else guarded_read(x, at)

    return compute(shape, element)


def _is_data(x: Tensor) -> bool:
    return not is_known(x) and sizes_in(x) is None


def _longest_slice(starts: Extents, ends: Extents, number: int, step: Ix) -> list[Ix]:
    """`n`, if that axis is cut as `x[p : p + n]` with a `p` from data."""
    if not (isinstance(starts, Tensor) and isinstance(ends, Tensor) and _is_data(starts)):
        return []
    offset = offset_between(*(compute([], lambda x=x: x[number]) for x in (starts, ends)))
    return [offset] if offset is not None and bounds(offset)[0] >= 0 < highest(step) else []


def _slice_from_data(
    x: Tensor, starts: Tensor, ends: Tensor, dims: Sequence[int], strides: Sequence[Ix]
) -> Tensor:
    """Kernels load where it starts, so only its lengths are sizes."""
    shape, firsts = list(x.shape), dict[int, Tensor]()

    def clamp(given: Tensor, number: int, least: int) -> Expr:
        value, extent = cast(given[number], "int64"), x.shape[dims[number]]
        forwards = apply("where", value < 0, value + extent, value)
        return apply("min", apply("max", forwards, least), extent - (highest(strides[number]) < 0))

    def cut(number: int, dim: int, step: Ix) -> None:
        sign = 1 if highest(step) > 0 else -1
        first = compute([], lambda: clamp(starts, number, 0))
        span = (clamp(ends, number, min(sign, 0)) - first[()]) * sign
        count = apply("idiv", apply("max", span, 0) + (step * sign - 1), step * sign)
        most = min([x.shape[dim], *_longest_slice(starts, ends, number, step)], key=highest)
        shape[dim] = size_from(compute([], lambda: count), most, "the length")
        firsts[dim] = first if sizes_in(first) else materialize(first)

    for number, (dim, step) in enumerate(zip(dims, strides, strict=True)):
        cut(number, dim, step)
    steps = dict(zip(dims, strides, strict=True))

    def place(dim: int, k: Ix) -> Ix | Expr:
        if dim not in firsts:
            return k
        found = sizes_in(firsts[dim])
        return (position(found[0]) if found else firsts[dim][()]) + k * steps[dim]

    return compute(shape, lambda *i: x[list(itertools.starmap(place, enumerate(i)))])


def _places(given: Extents, limits: Sequence[Ix], what: str) -> list[Ix]:
    """The starts or ends of a slice. Those that data decide are sizes, bounded by `limits`."""
    if not isinstance(given, Tensor) or given.shape != (len(limits),) or not can_count():
        return extents(given, what)
    if is_known(given) or sizes_in(given) is not None:
        return extents(given, what)

    def place(number: int, limit: Ix) -> Ix:
        value = cast(given[number], "int64")
        forwards = apply("where", value < 0, value + limit, value)
        clamped = compute([], lambda: apply("min", apply("max", forwards, 0), limit))
        return size_from(clamped, limit, what)

    return list(itertools.starmap(place, enumerate(limits)))


def _from_the_front(place: Ix, extent: Ix) -> Ix:
    if (is_from_front := known_sign(place)) is None:
        return simplest(place + extent * indicator(-place - 1))
    return place if is_from_front else place + extent


@lowers("Split")
def split(
    x: Tensor, split: Extents = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    extent = x.shape[x.dim(axis)]
    share = ceil_div(extent, num_outputs or outputs)
    sizes = extents(split, "split") or [
        larger(smaller(share, extent - n * share), 0) for n in range(outputs)
    ]
    if not demand_equal(sum(sizes), extent) or not all(demand_at_most(0, n) for n in sizes):
        raise Error(f"parts of {shape_text(sizes)} do not add up to {size_text(extent)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [strided_slice(x, [first], [last], [axis]) for first, last in edges]


@lowers("Concat")
def concat(*given: Tensor, axis: int) -> Tensor:
    dim = given[0].dim(axis)
    parts: Sequence[Tensor] = [part for part in given if part.size != 0] or list(given)
    beside = [[*part.shape[:dim], 0, *part.shape[dim + 1 :]] for part in parts]
    if len({x.dtype for x in parts}) > 1 or not all(demand_shape(s, beside[0]) for s in beside):
        raise Error(f"{list(given)} cannot be joined along axis {axis}")
    common = list(map(plainest_of, *beside))
    parts = [with_shape(x, [*common[:dim], x.shape[dim], *common[dim + 1 :]]) for x in parts]
    if len(parts) == 2 and (rolled := _as_roll(parts[0], parts[1], dim)) is not None:
        return rolled
    if (assumed := planning()) and (joined := join_counted(assumed, parts, dim)) is not None:
        return joined
    parts = few(parts, partial(concat, axis=axis))
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def pick(i: Sequence[Ix], low: int, high: int) -> Expr:
        if high - low == 1:
            return parts[low][with_index(i, dim, i[dim] - starts[low])]
        middle = (low + high) // 2  # Halving keeps the formula shallow however many parts it has.
        return apply(
            "where", less(i[dim], starts[middle]), pick(i, low, middle), pick(i, middle, high)
        )

    shape = [starts[-1] if d == dim else extent for d, extent in enumerate(parts[0].shape)]
    return compute(shape, lambda *i: pick(i, 0, len(parts)))


def _as_roll(tail: Tensor, head: Tensor, dim: int) -> Tensor | None:
    """A view, if they are the two ends of one tensor, exchanged. `torch.roll` is exported so."""
    count, shift = tail.shape[dim] + head.shape[dim], head.shape[dim]
    if not (isinstance(count, int) and count and tail.is_view and head.is_view and tail.sources):
        return None

    def moved(each: Sequence[Ix], value: Ix) -> list[Ix]:
        return [*each[:dim], value, *each[dim + 1 :]]

    if head.at(moved(tail.indices, tail.indices[dim] + shift)) is not tail.body:
        return None
    return compute(moved(tail.shape, count), lambda *i: head.at(moved(i, (i[dim] + shift) % count)))


@lowers("Pad", since=11)
def pad(
    x: Tensor,
    pads: Extents,
    value: Tensor | None = None,
    axes: Ints = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = extents(pads, "pads")
    dims = [x.dim(axis) for axis in integers(axes, "axes")] or list(range(x.rank))
    before, after = (list[Ix]([0] * x.rank) for _ in range(2))
    for dim, a, b in zip(dims, amounts[: len(dims)], amounts[len(dims) :], strict=True):
        before[dim], after[dim] = a, b
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"{mode!r} is not a kind of padding")
    if mode != "constant" and any(is_less(n, 0) for n in amounts):  # What is cut is not repeated.
        ends = [extent + smaller(b, 0) for extent, b in zip(x.shape, after, strict=True)]
        x = strided_slice(x, [larger(-a, 0) for a in before], [larger(end, 0) for end in ends])
        before, after = ([larger(amount, 0) for amount in side] for side in (before, after))

    def folded_back(index: Ix, extent: Ix) -> Ix | Expr:
        if mode == "wrap" or extent == 1:
            return index % extent
        if mode == "edge":
            return position(index)  # Indices that are values are clamped.
        return extent - 1 - abs(position(index % larger_of(2 * extent - 2, 1) - (extent - 1)))

    def element(*i: Ix) -> Expr:
        shifted = [k - a for k, a in zip(i, before, strict=True)]
        if mode == "constant":
            return at_or(
                x, shifted, const(0, x.dtype) if value is None else value[[0] * value.rank]
            )
        padded = zip(shifted, x.shape, before, after, strict=True)
        return x[[folded_back(k, extent) if a or b else k for k, extent, a, b in padded]]

    shape = [e + a + b for e, a, b in zip(x.shape, before, after, strict=True)]
    return compute(shape_from(shape), element)


@lowers("Pad")
def pad_by_attributes(
    x: Tensor, *, pads: list[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(x, pads, compute([], lambda: const(value, x.dtype)), mode=mode)


@lowers("Trilu", since=14)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(*i: Ix) -> Expr:
        distance, limit = position(i[-1] - i[-2]), 0 if k is None else k[[0] * k.rank]
        kept = distance >= limit if upper else distance <= limit
        return apply("where", kept, x[i], const(0, x.dtype))

    return compute(x.shape, element)
