"""Stages that are a tensor with a few positions along one dimension replaced, as a cache is.

Such a stage can be computed in place, by writing those positions alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ansorlite.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    NotNegative,
    apply,
    const,
    inside,
    less,
)
from ansorlite.ir.index import Axis, Ix, Mod, terms
from ansorlite.ir.node import free, rewriter, substitute
from ansorlite.ir.tensor import Tensor, compute


def overwrite(
    base: Tensor,
    piece: Tensor,
    dim: int,
    start: Callable[[Sequence[Ix]], Ix],
    *,
    wraps: bool = False,
    cleared_up_to: Ix | None = None,
) -> Tensor:
    """`base`, with `piece` from `start(indices)` on. A start at the very end writes nothing.

    If it `wraps`, the piece goes on at the front. With `cleared_up_to` the result has that extent,
    and zeros after the piece.
    """
    shape, zero = list(base.shape), const(0, base.dtype)
    shape[dim] = shape[dim] if cleared_up_to is None else cleared_up_to

    def element(*i: Ix) -> Expr:
        first, old = start(i), apply("where", inside(i, base.shape), base[i], zero)
        step = (i[dim] - first + shape[dim]) % shape[dim] if wraps else i[dim] - first
        new = piece[(*i[:dim], step, *i[dim + 1 :])]
        rest = old if cleared_up_to is None else zero
        onward = apply("where", less(step, piece.shape[dim]), new, rest)
        return onward if wraps else apply("where", less(i[dim], first), old, onward)

    return compute(shape, element)


@dataclass(frozen=True)
class Update:
    """A stage seen as `base`, with `piece` written over it."""

    base: Tensor
    piece: Tensor
    dim: int
    #: For each element of the piece, its position along `dim`. One past the end is not written.
    position: Ix
    #: Where this fails the stage is zero or has ended, so its memory need not be read.
    is_live: Expr = TRUE


def update_in(stage: Tensor) -> Update | None:
    """The update that a stage is, if `overwrite` made it or it joins two tensors."""
    match stage.body:
        case Apply("where", (NotNegative(limit), first, second)):
            for dim, axis in enumerate(stage.axes):
                if terms(limit).get(axis) == -1 and (base := _whole(first, stage)) is not None:
                    return _from_start(stage, base, dim, limit + axis.index + 1, second)
                for step in terms(limit):
                    is_ring = isinstance(step, Mod) and terms(step.operand).get(axis) == 1
                    if is_ring and (base := _whole(second, stage)) is not None:
                        assert isinstance(step, Mod)
                        return _around(stage, base, dim, step, limit + step.index + 1, first)
    return None


def _whole(value: Expr, stage: Tensor) -> Tensor | None:
    """The tensor that `value` reads at the stage's own indices, padded with zeros or not."""
    match value:
        case Apply("where", (condition, Load(tensor, indices) as load, Const(0))):
            return _whole(load, stage) if condition is inside(indices, tensor.shape) else None
        case Load(tensor, indices) if indices == stage.indices:
            return tensor
    return None


def _from_start(stage: Tensor, base: Tensor, dim: int, start: Ix, onward: Expr) -> Update | None:
    axis = stage.axes[dim]
    count, is_live = axis.extent - start, less(axis.index, axis.extent)
    match onward:
        case Apply("where", (NotNegative(limit) as condition, new, rest)):
            is_cleared = isinstance(rest, Const) and rest.value == 0
            if terms(limit).get(axis) == -1 and (is_cleared or _whole(rest, stage) is base):
                count, onward = limit + axis.index + 1 - start, new
                is_live = condition if is_cleared else is_live
    if axis in free(start) or free(count):
        return None
    axes = _piece_axes(stage, dim, count)
    position = start + axes[dim].index
    piece = _stage(axes, substitute(onward, {axis: position}), stage)
    return Update(base, piece, dim, position, is_live)


def _around(
    stage: Tensor, base: Tensor, dim: int, step: Mod, count: Ix, new: Expr
) -> Update | None:
    axis, axes = stage.axes[dim], _piece_axes(stage, dim, count)
    body = rewriter(lambda node, _: axes[dim].index if node is step else None)(new)
    if step.divisor != axis.extent or free(count) or axis in body.free:
        return None
    position = (axes[dim].index + axis.index - step.operand) % axis.extent
    return Update(base, _stage(axes, body, stage), dim, position)


def _piece_axes(stage: Tensor, dim: int, count: Ix) -> tuple[Axis, ...]:
    return (*stage.axes[:dim], Axis(f"{stage.axes[dim].name}n", count), *stage.axes[dim + 1 :])


def _stage(axes: tuple[Axis, ...], body: Expr, like: Tensor) -> Tensor:
    return Tensor("t", tuple(axis.extent for axis in axes), like.dtype, axes, body, kept=True)
