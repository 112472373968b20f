"""Joining rows whose lengths data decide. The result's size is one symbol, however many rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ansorlite.frontend.assumptions import Assumptions
from ansorlite.frontend.late_values import counted, size_from
from ansorlite.frontend.passes import count_up_to, cumulative, stack
from ansorlite.frontend.sizes import tensor_of_sizes
from ansorlite.ir.expr import Expr, apply, as_index, const, inside, less, position
from ansorlite.ir.index import Ix, highest, symbols_in
from ansorlite.ir.tensor import Tensor, compute, materialize

#: A sum of more such sizes would burden every later index.
_MOST_SUMMED = 8


def _places(lengths: Tensor, size_of: Callable[[Tensor], Ix]) -> tuple[Tensor, Tensor]:
    """For each place of the joined rows: the row that it is in, and how far into it."""
    (count,), ends = lengths.shape, cumulative("sum", lengths)
    total = compute([], lambda: apply("where", less(0, count), ends[count - 1], 0))
    owners = count_up_to(ends, size_of(total))
    return owners, compute(
        owners.shape, lambda n: position(n) - ends[owners[n]] + lengths[owners[n]]
    )


def _picked(rows: Tensor, dim: int, owners: Tensor, offsets: Tensor) -> Tensor:
    count, *shape = rows.shape

    def element(*i: Ix) -> Expr:
        row, place = as_index(owners[i[dim]], count), as_index(offsets[i[dim]], shape[dim])
        at = [row, *i[:dim], place, *i[dim + 1 :]]
        return rows[at] if rows.kept else rows.at(at)

    return compute([*shape[:dim], owners.size, *shape[dim + 1 :]], element)


def end_to_end(rows: Tensor, dim: int, lengths: Tensor) -> Tensor:
    """The rows, each cut to its length along its dimension `dim`, and joined along that."""
    size_of = partial(size_from, most=rows.shape[0] * rows.shape[dim + 1], what="the joined size")
    return _picked(rows, dim, *_places(lengths, size_of))


def join_counted(assumed: Assumptions, parts: Sequence[Tensor], dim: int) -> Tensor | None:
    """A concatenation, if data decide many of its parts' sizes, as for a selection by class."""
    extents = tuple(x.shape[dim] for x in parts)
    counts = symbols_in(*(assumed.case.values.get(x, 0) for x in assumed.counts.values()))
    if len(set(counts).intersection(symbols_in(*extents))) <= _MOST_SUMMED:
        return None
    if extents not in assumed.joins:  # Boxes, scores and labels are joined alike.
        lengths = materialize(stack([tensor_of_sizes([n], []) for n in extents]))
        size_of = partial(
            counted, assumed, ends=(0, sum(map(highest, extents))), names=assumed.node
        )
        assumed.joins[extents] = _places(lengths, size_of)
    shape = [*parts[0].shape[:dim], max(map(highest, extents)), *parts[0].shape[dim + 1 :]]

    def padded(x: Tensor) -> Tensor:
        zero = const(0, x.dtype)
        return materialize(
            compute(shape, lambda *i: apply("where", inside(i, x.shape), x[i], zero))
        )

    return _picked(materialize(stack(list(map(padded, parts)))), dim, *assumed.joins[extents])
