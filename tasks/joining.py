"""Concatenations that need no kernel: each piece is written straight into its place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ansorlite.ir.definition import inliner
from ansorlite.ir.expr import Apply, Const, Expr, Load, NotNegative
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest
from ansorlite.ir.node import substituter
from ansorlite.ir.tensor import Tensor, fresh_axes

_LARGE = 1 << 17  # Elements. A smaller copy takes no longer than its launch.


@dataclass(frozen=True)
class Place:
    """A stage's elements are those of `whole` from `start` on, along one dimension."""

    whole: Tensor
    dim: int
    start: int


def joins(
    groups: Mapping[Tensor, Sequence[Tensor]], may_share: Callable[[Tensor, Tensor], bool]
) -> tuple[dict[Tensor, Place], set[Tensor]]:
    """The stored stages that lie inside others, and those that are then left nothing to compute.

    `groups` has each stored stage with all that is fused into it. `may_share(piece, whole)` says
    whether a piece can be stored in the way that the whole is.
    """
    places: dict[Tensor, Place] = {}
    joined: set[Tensor] = set()
    for root in sorted(groups, key=lambda root: highest(root.size))[::-1]:
        if any(stage.reductions for stage in groups[root]):
            continue
        if (found := _pieces(root, inliner(groups[root])(root.body))) is None:
            continue
        dim, starts = found
        own = places.get(root, Place(root, dim, 0))
        if own.dim == dim and all(
            piece in groups and piece not in places and may_share(piece, own.whole)
            for piece in starts
        ):
            places |= {piece: Place(own.whole, dim, own.start + n) for piece, n in starts.items()}
            joined.add(root)
        elif (
            root not in places
            and (run := _run_in(places, dim, starts))
            and may_share(root, run.whole)
        ):
            places[root] = run
            joined.add(root)
    return places, joined


def _run_in(places: Mapping[Tensor, Place], dim: int, starts: Mapping[Tensor, int]) -> Place | None:
    """Where these pieces begin, if they already lie end to end in a larger tensor."""
    first = places.get(next(iter(starts)))
    if first is None or first.dim != dim:
        return None
    moved = {piece: Place(first.whole, dim, first.start + n) for piece, n in starts.items()}
    return first if moved.items() <= places.items() else None


def shared_concatenations(graph: Graph) -> set[Tensor]:
    """Concatenations that are runs of a longer one's pieces, with that one and its pieces.

    If all these are stored, they share one buffer, and none needs a kernel. Fused into its reader,
    each would be a tree of selections.
    """
    outputs = set(graph.outputs.values())
    stages = (x for x in reversed(graph.tensors) if x.body is not None and x not in outputs)
    found = {x: own for x in stages if x.body is not None and (own := _pieces(x, x.body))}
    places: dict[Tensor, Place] = {}
    shared: set[Tensor] = set()
    for stage in sorted(found, key=lambda stage: -highest(stage.size)):
        dim, starts = found[stage]
        if run := _run_in(places, dim, starts):
            shared |= {stage, run.whole, *found[run.whole][1]}
        elif all(x.body is not None and x not in outputs and x not in places for x in starts):
            places |= {piece: Place(stage, dim, start) for piece, start in starts.items()}
    return shared


def computed_pieces(groups: Mapping[Tensor, Sequence[Tensor]], graph: Graph) -> set[Tensor]:
    """Each piece that a concatenation's kernel computes, where it only copies all the others.

    If that piece is stored too, its kernel takes the concatenation's place, and nothing is copied.
    """
    outputs = set(graph.outputs.values())
    found = {x: own[1] for x in groups if x.body is not None and (own := _pieces(x, x.body))}
    uses = Counter(piece for pieces in found.values() for piece in pieces)
    chosen = set()
    for root, pieces in found.items():
        fused = [piece for piece in pieces if piece not in groups]
        is_free = all(x.body is not None and x not in outputs and uses[x] == 1 for x in pieces)
        is_large = highest(root.size) >= _LARGE
        if is_free and is_large and root not in outputs and len(fused) == 1:
            chosen |= {piece for piece in fused if graph.readers[piece] == [root]}
    return chosen


def _pieces(stage: Tensor, formula: Expr) -> tuple[int, dict[Tensor, int]] | None:
    """If the formula only lays whole tensors end to end: along which dimension, and from where."""
    leaves = list(dict.fromkeys(_leaves(formula)))  # The slices of a split join up again.
    pieces = [leaf.tensor for leaf in leaves if isinstance(leaf, Load)]
    if not 1 < len(set(pieces)) == len(leaves) or any(x.rank != stage.rank for x in pieces):
        return None
    dims = {d for x in pieces for d in range(x.rank) if x.shape[d] != stage.shape[d]}
    if len(dims) != 1 or any(0 in x.shape for x in pieces):
        return None
    if not all(isinstance(x.shape[dim], int) for x in pieces for dim in dims):
        return None
    dim, starts, end = dims.pop(), {}, 0
    for piece in pieces:
        indices = [axis.index for axis in fresh_axes(piece.shape)]
        moved = [index + end * (d == dim) for d, index in enumerate(indices)]
        at, chosen = substituter(dict(zip(stage.axes, moved, strict=True))), formula
        while isinstance(chosen, Apply) and isinstance(taken := at(chosen.operands[0]), Const):
            chosen = chosen.operands[1 if taken.value else 2]
        if set(_leaves(at(chosen))) != {Load(piece, tuple(indices))}:
            return None
        starts[piece], end = end, end + highest(piece.shape[dim])
    return (dim, starts) if end == stage.shape[dim] else None


def _leaves(formula: Expr) -> list[Expr]:
    match formula:
        case Apply("where", (NotNegative(), first, second)):
            return _leaves(first) + _leaves(second)
    return [formula]
