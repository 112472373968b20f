"""Concatenations of reshaped results, as a detector makes of its levels, written in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ansorlite.ir.definition import inliner
from ansorlite.ir.expr import Apply, Expr, Load, NotNegative
from ansorlite.ir.index import (
    Axis,
    Ix,
    Shape,
    bounds,
    flatten,
    highest,
    larger_of,
    product,
    smaller_of,
    terms,
)
from ansorlite.ir.node import free, substitute
from ansorlite.ir.tensor import Tensor, fresh_axes

#: Elements. Each bucket of each piece is checked inside a whole of the highest size.
_LARGEST_RANGED = 1 << 24

#: Where it starts along each axis, and where it stops.
Box = dict[Axis, tuple[Ix, Ix]]


@dataclass(frozen=True)
class Embedding:
    """A stage's elements fill a box in `whole`."""

    whole: Tensor
    axes: tuple[Axis, ...]
    #: Where the element at `axes` lies in `whole`.
    indices: Shape

    def locate(self, at: Sequence[Ix]) -> list[Ix]:
        values = dict(zip(self.axes, at, strict=True))
        return [substitute(index, values) for index in self.indices]

    def order_with_last(self, dim: int) -> tuple[int, ...]:
        """An order of the whole's dimensions in which that one of the piece is innermost."""
        steps = [terms(index).get(self.axes[dim]) == 1 for index in self.indices]
        return tuple(sorted(range(self.whole.rank), key=steps.__getitem__))


def embeddings(
    groups: Mapping[Tensor, Sequence[Tensor]], is_free: Callable[[Tensor, Tensor], bool]
) -> dict[Tensor, Embedding]:
    """The pieces of each stored stage that only lays several out, in other shapes than their own.

    `is_free(piece, whole)` says whether a piece may be stored there.
    """
    found: dict[Tensor, Embedding] = {}
    for root, group in groups.items():
        if root.kept or any(stage.reductions for stage in group):
            continue
        if root.has_symbols and highest(root.size) > _LARGEST_RANGED:
            continue
        box: Box = {axis: (0, axis.extent) for axis in root.axes}
        own: dict[Tensor, Embedding] = {}
        for leaf, part in _leaves(inliner(group)(root.body), box):
            if not isinstance(leaf, Load) or (piece := leaf.tensor) not in groups or piece in own:
                break
            is_whole = any(each.whole is piece for each in found.values())
            if is_whole or not is_free(piece, root) or not (at := _embedding(root, leaf, part)):
                break
            own[piece] = at
        else:
            found |= own if len(own) > 1 else {}
    return found


def _leaves(formula: Expr, box: Box) -> Iterator[tuple[Expr, Box]]:
    """The alternatives of a tree of selections, each with the box in which it is taken."""
    match formula:
        case Apply("where", (NotNegative(index), first, second)) if len(index.free) == 1:
            (axis,) = index.free
            if axis in box and not free(edge := index + axis.index + 1):
                start, stop = box[axis]
                edge = smaller_of(larger_of(edge, start), stop)
                for side, own in (first, (start, edge)), (second, (edge, stop)):
                    yield from _leaves(side, box | {axis: own}) if own[0] != own[1] else ()
                return
    yield formula, box


def _embedding(whole: Tensor, load: Load, box: Box) -> Embedding | None:
    """If the box holds just the loaded tensor, reshaped as it is or with its channels last."""
    piece, lengths = load.tensor, [stop - start for start, stop in box.values()]
    if product(lengths) != piece.size or bounds(piece.size)[0] < 1:
        return None
    steps, axes = fresh_axes(lengths), fresh_axes(piece.shape)
    moved = {axis: box[axis][0] + step.index for axis, step in zip(box, steps, strict=True)}
    read, dims = substitute(load, moved), list(range(piece.rank))
    for order in dims, [*dims[:1], *dims[2:], *dims[1:2]]:
        shape = [piece.shape[dim] for dim in order]
        strides = _strides(flatten([read.indices[dim] for dim in order], shape), steps)
        place = flatten([axes[dim].index for dim in order], shape)
        indices = tuple(
            start + (place // strides[step] % step.extent if bounds(strides[step])[0] > 0 else 0)
            for (start, _), step in zip(box.values(), steps, strict=True)
        )
        there = substitute(load, dict(zip(box, indices, strict=True)))
        is_same = there is Load(piece, tuple(axis.index for axis in axes))
        if piece.has_symbols:  # Divisions by sizes cancel only when their digits are joined.
            is_same |= flatten([there.indices[dim] for dim in order], shape) == place
        if is_same:
            return Embedding(whole, axes, indices)
    return None


def _strides(offset: Ix, axes: Sequence[Axis]) -> dict[Axis, Ix]:
    """How far the first step along each axis moves the offset."""
    origin: dict[Axis, Ix] = dict.fromkeys(axes, 0)
    return {x: substitute(offset, origin | {x: 1}) - substitute(offset, origin) for x in axes}
