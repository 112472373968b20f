"""Concatenations of reshaped results, as a detector makes of its levels, written in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ansorlite.ir.definition import inliner
from ansorlite.ir.expr import Apply, Expr, Load, NotNegative
from ansorlite.ir.index import Axis, Index, Ix, Shape, flatten, highest, terms
from ansorlite.ir.node import substitute
from ansorlite.ir.tensor import Tensor, fresh_axes

Box = dict[Axis, range]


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
        if root.kept or any(stage.reductions or stage.has_symbols for stage in group):
            continue
        box = {axis: range(highest(axis.extent)) for axis in root.axes}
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
        case Apply("where", (NotNegative(Index(((Axis() as axis, -1),), last)), first, second)):
            start, stop = box[axis].start, box[axis].stop
            sides = range(start, min(last + 1, stop)), range(max(last + 1, start), stop)
            for side, own in zip((first, second), sides, strict=True):
                yield from _leaves(side, box | {axis: own}) if own else ()
        case _:
            yield formula, box


def _embedding(whole: Tensor, load: Load, box: Box) -> Embedding | None:
    """If the box holds just the loaded tensor, reshaped as it is or with its channels last."""
    piece, lengths = load.tensor, [len(own) for own in box.values()]
    if math.prod(lengths) != piece.size or not piece.size or piece.has_symbols:
        return None
    steps, axes = fresh_axes(lengths), fresh_axes(piece.shape)
    moved = {axis: box[axis].start + step.index for axis, step in zip(box, steps, strict=True)}
    read, dims = substitute(load, moved), list(range(piece.rank))
    for order in dims, [*dims[:1], *dims[2:], *dims[1:2]]:
        shape = [piece.shape[dim] for dim in order]
        strides = terms(flatten([read.indices[dim] for dim in order], shape))
        place = flatten([axes[dim].index for dim in order], shape)
        indices = tuple(
            own.start + (place // strides[step] % len(own) if strides.get(step, 0) > 0 else 0)
            for own, step in zip(box.values(), steps, strict=True)
        )
        there = substitute(load, dict(zip(box, indices, strict=True)))
        if there is Load(piece, tuple(axis.index for axis in axes)):
            return Embedding(whole, axes, indices)
    return None
