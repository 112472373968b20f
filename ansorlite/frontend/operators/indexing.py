"""Operators whose indices come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import ASSUMED
from ansorlite.frontend.demands import demand_at_most, demand_shape
from ansorlite.frontend.folding import extents as extents_in
from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.operators.shapes import reshaped, shape_from, with_index
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import known_sign, one_size
from ansorlite.ir import dtypes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import equal
from ansorlite.ir.expr import Const, Expr, Load, Position, all_of, apply, cast, const, position
from ansorlite.ir.index import Axis, Ix, Product, bounds, ceiling, terms
from ansorlite.ir.node import free, substitute
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import Tensor, compute


def check_known(indices: Tensor, extents: Sequence[Ix]) -> None:
    """Demand that indices which are known fit these extents."""
    if indices.size != 0 and is_known(indices):
        values = value_of(indices).astype(np.int64).reshape(-1, len(extents) or 1)
        needed = np.maximum(values.max(0), -1 - values.min(0)).tolist()
        if not all(demand_at_most(n + 1, size) for n, size in zip(needed, extents, strict=False)):
            raise Error(f"an index is out of range for a size of {shape_text(extents)}")


def look_up(x: Tensor, indices: Sequence[Ix | Expr]) -> Expr:
    """Negative indices count from the end. One out of range reads nothing, and fails the run."""
    resolved, conditions, is_safe = list(indices), list[Expr](), True
    for dim, (index, extent) in enumerate(zip(indices, x.shape, strict=True)):
        if not isinstance(index, Expr):
            continue
        wide = cast(see_through(index), "int64")
        if isinstance(wide, Position) and is_inside(wide.index, extent):
            resolved[dim] = wide.index
            if bounds(extent - ceiling(wide.index))[0] <= 0:  # Only a guard keeps it inside.
                conditions.append(wide < extent)
        else:
            resolved[dim], is_safe = apply("where", wide < 0, wide + extent, wide), False
            conditions += [wide >= -extent, wide < extent]
    missing = const(math.nan if x.dtype in dtypes.FLOATS and not is_safe else 0, x.dtype)
    found = all_of(conditions)
    return apply("where", found if is_safe else bounds_check(found), x[resolved], missing)


def without_wrapping(index: Expr, extent: Ix) -> Expr:
    """For operators that do not count from the end: a negative index is outside the table."""
    wide = cast(index, "int64")
    return apply("where", wide < 0, position(extent), wide)


def see_through(index: Expr) -> Expr:
    """The position that an index is, if it comes from ranges of sizes that were only stacked."""
    inner = index
    while isinstance(inner, Load) and inner.tensor.has_symbols and inner.tensor.body is not None:
        inner = inner.tensor.at(inner.indices)
    return inner if isinstance(inner, Position | Const) else index


def is_inside(index: Ix, extent: Ix) -> bool:
    """Whether positions are in range at all sizes. Of a plain run of them, that is demanded."""
    if bounds(index)[0] < 0:
        return False
    if bounds(extent - ceiling(index))[0] > 0:
        return True
    if (assumed := ASSUMED.get()) and assumed.step_sizes is not None:  # A step demands nothing.
        return bool(known_sign(extent - 1 - ceiling(index)))
    moving = {atom: c for atom, c in terms(index).items() if atom.free}
    factors = [f for a in moving for f in (a.factors if isinstance(a, Product) else [a]) if f.free]
    is_reached = min(moving.values(), default=1) > 0 and all(
        isinstance(factor, Axis) and known_sign(factor.extent - 1) for factor in factors
    )
    last = {axis: axis.extent - 1 for axis in free(index)}
    return is_reached and demand_at_most(substitute(index, last) + 1, extent)


@lowers("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = x.dim(axis)
    check_known(indices, [x.shape[dim]])
    end = dim + indices.rank
    shape = x.shape[:dim] + indices.shape + x.shape[dim + 1 :]
    return compute(shape, lambda *i: look_up(x, [*i[:dim], indices[i[dim:end]], *i[end:]]))


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = x.dim(axis)
    check_known(indices, [x.shape[dim]])
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    if not all(demand_at_most(*pair) for other, pair in sizes if other != dim):
        raise Error(
            f"indices of the shape {shape_text(indices.shape)} do not fit in {shape_text(x.shape)}"
        )
    return compute(indices.shape, lambda *i: look_up(x, with_index(i, dim, indices[i])))


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, end = one_size(indices.shape[-1], x.rank), indices.rank - 1
    if depth + batch_dims > x.rank or not demand_shape(
        indices.shape[:batch_dims], x.shape[:batch_dims]
    ):
        raise Error(f"{indices!r} does not fit {x!r}")
    check_known(indices, x.shape[batch_dims:][:depth])

    def element(*i: Ix) -> Expr:
        picked = [indices[(*i[:end], k)] for k in range(depth)]
        return look_up(x, [*i[:batch_dims], *picked, *i[end:]])

    return compute(indices.shape[:-1] + x.shape[batch_dims + depth :], element)


@lowers("OneHot", since=11)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, wraps=True)


@lowers("OneHot", since=9)
def one_hot_from_zero(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, wraps=False)


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int, wraps: bool) -> Tensor:
    (classes,), dim = (
        shape_from(extents_in(depth.astype("int64"), "the depth")),
        range(indices.rank + 1)[axis],
    )
    pair = reshaped(values, [2])

    def element(*i: Ix) -> Expr:
        index = cast(indices[i[:dim] + i[dim + 1 :]], "int64")
        index = apply("where", index < 0, index + classes, index) if wraps else index
        return apply("where", equal(index, position(i[dim])), pair[1], pair[0])

    return compute([*indices.shape[:dim], classes, *indices.shape[dim:]], element)


@lowers("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or not demand_shape(lengths.shape, [x.shape[batch_axis]]):
        raise Error(f"the lengths {lengths!r} do not fit the batch of {x!r}")

    def element(*i: Ix) -> Expr:
        length, time = lengths[i[batch_axis]], position(i[time_axis])
        source = apply("where", time < length, length - 1 - time, time)
        return look_up(x, with_index(i, time_axis, source))

    return compute(x.shape, element)
