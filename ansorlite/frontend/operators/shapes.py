"""Operators that make constants, or show the same elements in another shape."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.demands import (
    broadcastable,
    demand_at_most,
    demand_equal,
    guarded_read,
    with_shape,
)
from ansorlite.frontend.folding import extents, integers, is_known, value_of
from ansorlite.frontend.late_values import (
    computed_size,
    is_few_integers,
    planning,
    shape_in,
)
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import (
    as_extent,
    is_equal,
    is_less,
    is_nonzero,
    larger,
    sizes_in,
    static_sizes,
    tensor_of_sizes,
)
from ansorlite.frontend.source import dtype_of
from ansorlite.frontend.step_sizes import is_padded, shortened, stretched_in_step
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Expr, Load, Operand, apply, cast, inside, position
from ansorlite.ir.index import (
    Ix,
    bounds,
    highest,
    larger_of,
    product,
    unflatten,
    with_bounds,
)
from ansorlite.ir.index import flatten as flat_position
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import (
    Tensor,
    broadcast_shape,
    compute,
    constant,
    elementwise,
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


def at_or(x: Tensor, indices: Sequence[Ix], fill: Operand) -> Expr:
    """An element, or `fill` where the indices lie outside the tensor."""
    return apply("where", inside(indices, x.shape), x[indices], fill)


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


def count_between(first: Ix, end: Ix, step: Ix) -> Ix:
    span, stride = (first - end, -step) if highest(step) < 0 else (end - first, step)
    return as_extent((larger(span, 0) + stride - 1) // stride)


def with_one_sign(step: Ix) -> Ix:
    if is_less(step, 0):
        return -larger_of(-step, 1)
    if not demand_at_most(1, step):
        raise Error("a step cannot be 0")
    return larger_of(step, 1)


def _follows_from_integers(x: Tensor) -> bool:
    return any(is_few_integers(y) and not is_known(y) for y in (x, *x.sources))


def offset_between(start: Tensor, limit: Tensor) -> Ix | None:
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
            shape = [count_between(origin, end, stride := with_one_sign(stride))]
            return compute(shape, lambda i: cast(position(origin + i * stride), start.dtype))
        case None, None, [int(stride)] if (offset := offset_between(start, limit)) is not None:
            shape, first = [count_between(0, offset, stride)], cast(scalar(start), "int64")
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
        if (own := x.shape[dim : dim + 1]) == (size,):
            continue
        if is_padded(size):  # No case can be split off for a 0, which copies the input's size.
            copied = sum(own) * (1 - is_nonzero(size))
            most = max(map(highest, (size, *own)))
            sizes[dim] = shortened(with_bounds(size + copied, min(bounds(size)[0], 0), most))
        elif is_equal(size, 0):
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
    like = compute(shape_from(shape_in(shape, "the shape")), lambda *_: 0)
    x, like = stretched_in_step([x, like])
    own, wanted = broadcastable(x.shape, like.shape)
    x, full = with_shape(x, own), broadcast_shape(own, wanted)
    return compute(full, lambda *i: x.broadcast_at(i))


@lowers("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    shape = [e * n for e, n in zip(x.shape, shape_from(shape_in(repeats, "repeats")), strict=True)]
    return compute(shape, lambda *i: x[[k % (e or 1) for k, e in zip(i, x.shape, strict=True)]])
