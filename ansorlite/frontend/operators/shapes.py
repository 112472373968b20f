"""Operators that make constants, or show the same elements in another shape."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.demands import (
    broadcastable,
    demand_at_most,
    demand_equal,
    demand_shape,
    guarded_read,
    plainest_of,
    with_shape,
)
from ansorlite.frontend.folding import extents, integers, is_known, value_of
from ansorlite.frontend.late_values import (
    can_count,
    computed_size,
    is_few_integers,
    planning,
    shape_in,
    size_from,
)
from ansorlite.frontend.ragged import join_counted
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import (
    as_extent,
    is_equal,
    is_less,
    known_sign,
    larger,
    simplest,
    sizes_in,
    smaller,
    static_sizes,
    tensor_of_sizes,
)
from ansorlite.frontend.source import dtype_of
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Expr, Load, Operand, apply, cast, const, inside, less, position
from ansorlite.ir.index import (
    Ix,
    bounds,
    ceil_div,
    highest,
    indicator,
    larger_of,
    product,
    unflatten,
)
from ansorlite.ir.index import flatten as flat_position
from ansorlite.ir.size_text import shape_text, size_text
from ansorlite.ir.tensor import (
    Tensor,
    broadcast_shape,
    compute,
    constant,
    elementwise,
    few,
    materialize,
)

Ints = Tensor | list[int] | None
Extents = Tensor | Sequence[Ix] | None


def static(x: Tensor) -> list[int]:
    return static_sizes(x.shape)


def with_index(indices: Sequence[Ix], dim: int, index: Ix | Expr) -> list[Ix | Expr]:
    return [*indices[:dim], index, *indices[dim + 1 :]]


def scalar(x: Tensor) -> Expr:
    if x.size != 1:
        raise Error(f"one number is needed, not a tensor of the shape {shape_text(x.shape)}")
    return x[[0] * x.rank]


def move_dim(x: Tensor, source: int, destination: int) -> Tensor:
    """The tensor with one dimension in another place."""
    order = [dim for dim in range(x.rank) if dim != x.dim(source)]
    order.insert(x.dim(destination), x.dim(source))
    return x.transpose(*order)


def shape_from(sizes: Sequence[Ix]) -> list[Ix]:
    """Sizes as a shape, which demands that none is negative."""
    return [as_extent(size) if demand_at_most(0, size) else size for size in sizes]


@lowers("Constant")
def literal(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if sparse_value is not None:
        return sparse_value
    if value_float is not None or value_floats is not None:
        return constant(np.array(value_floats if value_float is None else value_float, np.float32))
    return constant(np.array(value_ints if value_int is None else value_int, np.int64))


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = 0.0 if value is None else value[[0] * value.rank]
    return compute(shape_from(shape_in(shape, "the shape")), lambda *_: fill)


def _count(first: Ix, end: Ix, step: Ix) -> Ix:
    span, stride = (first - end, -step) if highest(step) < 0 else (end - first, step)
    return as_extent((larger(span, 0) + stride - 1) // stride)


def _follows_from_integers(x: Tensor) -> bool:
    return any(is_few_integers(y) and not is_known(y) for y in (x, *x.sources))


def _offset_between(start: Tensor, limit: Tensor) -> Ix | None:
    """`n`, if the limit was computed as the start plus a size `n`."""

    def formula(value: Expr) -> Expr:
        while isinstance(value, Load) and value.tensor.body is not None:
            value = value.tensor.at(value.indices)
        return value

    match formula(scalar(limit)):
        case Apply("add", (a, b)) if (first := formula(scalar(start))) in (formula(a), formula(b)):
            found = sizes_in(compute([], lambda: b if formula(a) is first else a))
            return found[0] if found else None
    return None


def _length_of_range(*ends: Tensor) -> Ix:
    def length(*numbers: Expr) -> Expr:
        first, last, step = (cast(number, "float64") for number in numbers)
        return cast(apply("ceil", (last - first) / step), "int64")

    if not all(map(is_known, ends)) and (found := sizes_in(elementwise(length, *ends))):
        return as_extent(larger(found[0], 0))
    unknown = [x for x in ends if not is_known(x) and sizes_in(x) is None]
    # A limit alone is bounded at its source, which other nodes may need as a size too.
    has_source = unknown == [ends[1]] and _follows_from_integers(ends[1])
    if planning() and not has_source and not all(map(is_known, ends)):
        return computed_size(elementwise(length, *ends), "its length")
    values = {x: value_of(x, "each bound").item() for x in (*unknown, *ends)}
    first, last, step = map(values.__getitem__, ends)
    return max(math.ceil((last - first) / step), 0)


@lowers("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    match [sizes_in(x) for x in (start, limit, delta)]:
        case [origin], [end], [stride] if not all(map(is_known, (start, limit, delta))):
            shape = [_count(origin, end, stride := _with_one_sign(stride))]
            return compute(shape, lambda i: cast(position(origin + i * stride), start.dtype))
        case None, None, [int(stride)] if (offset := _offset_between(start, limit)) is not None:
            shape, first = [_count(0, offset, stride)], cast(scalar(start), "int64")
            return compute(shape, lambda i: cast(first + i * stride, start.dtype))
    held = dtypes.in_registers(start.dtype) if start.dtype in dtypes.FLOATS else "int64"
    first, step = (cast(scalar(x), held) for x in (start, delta))
    count = _length_of_range(start, limit, delta)
    return compute([count], lambda i: cast(cast(position(i), held) * step + first, start.dtype))


@lowers("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    kind = x.dtype if dtype is None else dtype_of(dtype)
    return compute(x.shape, lambda i, j: cast(inside([j - i - k], [1]), kind))


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tensor_of_sizes(x.shape[start:end], [len(x.shape[start:end])])


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return tensor_of_sizes([x.size], [])


@lowers("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = extents(shape, "the shape")
    for dim, size in enumerate(() if allowzero else sizes):
        if x.shape[dim : dim + 1] != (size,) and is_equal(size, 0):
            sizes[dim] = x.shape[dim]
    return reshaped(x, sizes)


def _without_common(a: Sequence[Ix], b: Sequence[Ix]) -> tuple[Ix, Ix]:
    """The products of two lists of extents, less the formulas that are in both."""
    common = Counter[Ix](e for e in a if not isinstance(e, int)) & Counter(b)
    return product((Counter(a) - common).elements()), product((Counter(b) - common).elements())


def reshaped(x: Tensor, sizes: Sequence[Ix]) -> Tensor:
    """A size of -1 takes what is left. The number of elements is demanded to stay."""
    shape = shape_from(sizes)
    if -1 in shape:
        whole, rest = _without_common(x.shape, [size for size in shape if size != -1])
        shape = [
            as_extent(whole // (larger_of(rest, 1) if rest else 0)) if size == -1 else size
            for size in shape
        ]
    if product(shape) == x.size or not demand_equal(*_without_common(shape, x.shape)):
        return x.reshape(shape)
    return compute(shape, lambda *i: guarded_read(x, unflatten(flat_position(i, shape), x.shape)))


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    dim = axis if axis == x.rank else x.dim(axis)
    return x.reshape([product(x.shape[:dim]), product(x.shape[dim:])])


@lowers("Squeeze")
def squeeze(x: Tensor, axes: Ints = None) -> Tensor:
    ones = (dim for dim, extent in enumerate(x.shape) if is_equal(extent, 1))
    dropped = [x.dim(axis) for axis in integers(axes, "axes")] or list(ones)
    return reshaped(x, [extent for dim, extent in enumerate(x.shape) if dim not in dropped])


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added, shape = integers(axes, "axes"), list(x.shape)
    for dim in sorted(range(x.rank + len(added))[axis] for axis in added):
        shape.insert(dim, 1)
    return x.reshape(shape)


@lowers("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    side, depth = blocksize, c // blocksize**2
    layouts = {
        "DCR": ([side, side, depth], (3, 4, 1, 5, 2)),
        "CRD": ([depth, side, side], (1, 4, 2, 5, 3)),
    }
    parts, order = layouts[mode]
    return (
        reshaped(x, [n, *parts, h, w]).transpose(0, *order).reshape([n, depth, h * side, w * side])
    )


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    blocks = reshaped(x, [n, c, h // blocksize, blocksize, w // blocksize, blocksize])
    depth = {"DCR": (3, 5, 1), "CRD": (1, 3, 5)}[mode]
    shape = [n, c * blocksize**2, h // blocksize, w // blocksize]
    return blocks.transpose(0, *depth, 2, 4).reshape(shape)


@lowers("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    own, wanted = broadcastable(x.shape, shape_from(shape_in(shape, "the shape")))
    x, full = with_shape(x, own), broadcast_shape(own, wanted)
    return compute(full, lambda *i: x.broadcast_at(i))


@lowers("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    shape = [e * n for e, n in zip(x.shape, shape_from(shape_in(repeats, "repeats")), strict=True)]
    return compute(shape, lambda *i: x[[k % (e or 1) for k, e in zip(i, x.shape, strict=True)]])


@lowers("Slice")
def strided_slice(
    x: Tensor, starts: Extents, ends: Extents, axes: Ints = None, steps: Extents = None
) -> Tensor:
    count = highest(starts.size) if isinstance(starts, Tensor) else len(starts or ())
    dims = integers(axes, "axes") or range(count)
    strides = list(map(_with_one_sign, extents(steps, "steps"))) or [1] * count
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
    for axis, first, last, step in zip(dims, firsts, lasts, strides, strict=True):
        extent, backwards = x.shape[x.dim(axis)], highest(step) < 0
        first, last = (_from_the_front(end, extent) for end in (first, last))
        if not backwards and isinstance(extent, int):
            is_less(extent, last)  # A table that is too short is seldom meant: keep that apart.
        first = smaller(larger(first, 0), extent - backwards)
        last = smaller(larger(last, -backwards), extent - backwards)
        shape[axis], lines[axis] = _count(first, last, step), (first, step)
    is_plain = all(
        highest(step) > 0
        and bounds(first)[0] >= 0 <= bounds(whole - first - (count - 1) * step - 1)[0]
        for (first, step), count, whole in zip(lines, shape, x.shape, strict=True)
    )

    def element(*i: Ix) -> Expr:
        at = [k * step + first for k, (first, step) in zip(i, lines, strict=True)]
        return x[at] if is_plain else guarded_read(x, at)

    return compute(shape, element)


def _with_one_sign(step: Ix) -> Ix:
    if is_less(step, 0):
        return -larger_of(-step, 1)
    if not demand_at_most(1, step):
        raise Error("a step cannot be 0")
    return larger_of(step, 1)


def _is_data(x: Tensor) -> bool:
    return not is_known(x) and sizes_in(x) is None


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
        shape[dim] = size_from(compute([], lambda: count), x.shape[dim], "the length")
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
    if not (isinstance(count, int) and tail.is_view and head.is_view and tail.sources):
        return None

    def moved(each: Sequence[Ix], value: Ix) -> list[Ix]:
        return [*each[:dim], value, *each[dim + 1 :]]

    if head.at(moved(tail.indices, tail.indices[dim] + shift)) is not tail.body:
        return None
    return compute(moved(tail.shape, count), lambda *i: head.at(moved(i, (i[dim] + shift) % count)))


def at_or(x: Tensor, indices: Sequence[Ix], fill: Operand) -> Expr:
    """An element, or `fill` where the indices lie outside the tensor."""
    return apply("where", inside(indices, x.shape), x[indices], fill)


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
