"""Sequences: lists of tensors, or the rows of one tensor where sizes decide how many there are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_at_most, demand_equal
from ansorlite.frontend.folding import Undecided, extents, fold_constant, integers, is_known
from ansorlite.frontend.late_values import UNBOUNDED, needs_bound, planning, size_from
from ansorlite.frontend.limits import count_lowered
from ansorlite.frontend.operators.indexing import gather
from ansorlite.frontend.operators.shapes import at_or, move_dim, squeeze, unsqueeze, with_index
from ansorlite.frontend.operators.slicing import concat, split, strided_slice
from ansorlite.frontend.passes import stack
from ansorlite.frontend.ragged import end_to_end
from ansorlite.frontend.registry import Body, TensorList, lowers
from ansorlite.frontend.sizes import is_less, one_size, sizes_in, static_sizes, tensor_of_sizes
from ansorlite.frontend.source import dtype_of
from ansorlite.frontend.vectorizing import Rows, steps_at_once
from ansorlite.ir.expr import Const, apply, as_index, const, position
from ansorlite.ir.index import Ix, ceil_div, highest
from ansorlite.ir.tensor import Tensor, compute, constant


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stacked(TensorList):
    """A sequence that is held as rows, and has no `items`."""

    rows: Rows


@dataclass(frozen=True, eq=False, repr=False)
class Growing(TensorList):
    """A sequence as a loop's step sees it. Its `items` are only those that the step has added."""

    #: Whether the step adds them, if a branch decides that.
    when: Tensor | None = None

    def adds(self) -> Tensor:
        return constant(np.array(bool(self.items))) if self.when is None else self.when

    @staticmethod
    def like(sequence: TensorList) -> Growing:
        return Growing("sequence", (0,), sequence.dtype)

    @staticmethod
    def after_step(sequence: Tensor) -> Growing:
        if not isinstance(sequence, Growing) or len(sequence.items) != 1:
            raise Undecided("a loop in a plan can only add one item to a sequence in each step")
        return sequence


def grown_by(sequence: TensorList, rows: Rows) -> Stacked:
    """The sequence with one more item for each row."""
    if items := _items(sequence):
        if rows.lengths is not None or any(x.shape != rows.tensor.shape[1:] for x in items):
            raise Undecided("a loop in a plan can only add to items of the same shape")
        rows = Rows(concat(stack(items), rows.tensor, axis=0))
    return Stacked("sequence", (0,), sequence.dtype, rows=rows)


def _list_of(items: Sequence[Tensor], dtype: str) -> TensorList:
    if any(isinstance(item, TensorList) or item.dtype != dtype for item in items):
        raise Error(f"a sequence holds tensors of one type, here {dtype}")
    return TensorList("sequence", (0,), dtype, items=tuple(map(fold_constant, items)))


def _count(sequence: TensorList) -> Ix:
    return sequence.rows.tensor.shape[0] if isinstance(sequence, Stacked) else len(_items(sequence))


def _items(sequence: TensorList) -> Sequence[Tensor]:
    if isinstance(sequence, Growing):
        raise Undecided("a loop in a plan cannot read a sequence that it adds to")
    if not isinstance(sequence, Stacked):
        return sequence.items
    (count,) = static_sizes([_count(sequence)])
    count_lowered(count)
    return [_row(sequence.rows, constant(np.array(n))) for n in range(count)]


def _row(rows: Rows, place: Tensor) -> Tensor:
    x, place = rows.tensor, place.reshape([])
    if rows.lengths is None:
        return gather(x, place)
    length = size_from(gather(rows.lengths, place), x.shape[rows.dim + 1], "an item's size")
    number = gather(compute(x.shape[:1], position), place)
    shape = [length if dim == rows.dim else n for dim, n in enumerate(x.shape[1:])]
    return compute(shape, lambda *i: x.at([as_index(number[()], x.shape[0]), *i]))


def _stacked(x: Tensor) -> Stacked:
    return Stacked("sequence", (0,), x.dtype, rows=Rows(x))


def _even_rows(sequence: TensorList) -> Tensor | None:
    """The items as one tensor, if they have one shape and sizes decide how many there are."""
    if not isinstance(sequence, Stacked) or isinstance(_count(sequence), int):
        return None
    return sequence.rows.tensor if sequence.rows.lengths is None else None


def _cut(rows: Tensor, position: Tensor | None, beyond: int = 0) -> list[Tensor]:
    """The rows before a place, and the others. The place is as for `_place`."""
    count = rows.shape[0]
    (place,) = extents(position, "the position") or [count - 1 + beyond]
    place += count * (position is not None and is_less(place, 0))
    if not (demand_at_most(0, place) and demand_at_most(place + 1, count + beyond)):
        raise Error("the sequence has no such position")
    return split(rows, [place, count - place], outputs=2)


def _place(count: int, position: Tensor | None, beyond: int = 0) -> int:
    """The last place by default. `beyond` is 1 if the one after the last item counts."""
    (place,) = integers(position, "the position") or [count - 1 + beyond]
    if not -count <= place < count + beyond:
        raise Error(f"a sequence of {count} has no position {place}")
    return place + count if place < 0 else place


@lowers("SequenceEmpty", since=11)
def empty(*, dtype: int = 1) -> TensorList:
    return _list_of([], dtype_of(dtype))


@lowers("SequenceConstruct", since=11)
def construct(*items: Tensor) -> TensorList:
    return _list_of(items, items[0].dtype)


@lowers("SequenceLength", since=11)
def length(sequence: TensorList) -> Tensor:
    return tensor_of_sizes([_count(sequence)], [])


@lowers("SequenceAt", since=11)
def item_at(sequence: TensorList, position: Tensor) -> Tensor:
    if isinstance(sequence, Stacked):
        return _row(sequence.rows, position)
    items = _items(sequence)
    if not is_known(position) and len({x.shape for x in items}) == 1:
        return _row(Rows(stack(items)), position)
    if not is_known(position) and (found := sizes_in(position)):
        shifted = one_size(found[0] + len(items) + 1, 2 * len(items))
        position = constant(np.array(shifted - len(items) - 1))
    return items[_place(len(items), position)]


@lowers("SequenceInsert", since=11)
def insert(sequence: TensorList, item: Tensor, position: Tensor | None = None) -> TensorList:
    if isinstance(sequence, Growing) and position is None:
        items = _list_of([*sequence.items, item], sequence.dtype).items
        return Growing("sequence", (0,), sequence.dtype, items=items)
    if (rows := _even_rows(sequence)) is not None and item.shape == rows.shape[1:]:
        before, after = _cut(rows, position, beyond=1)
        return _stacked(concat(before, unsqueeze(item, [0]), after, axis=0))
    place = _place(len(items := tuple(_items(sequence))), position, beyond=1)
    return _list_of([*items[:place], item, *items[place:]], sequence.dtype)


@lowers("SequenceErase", since=11)
def erase(sequence: TensorList, position: Tensor | None = None) -> TensorList:
    if (rows := _even_rows(sequence)) is not None:
        before, after = _cut(rows, position)
        return _stacked(concat(before, strided_slice(after, [1], [2**62]), axis=0))
    place = _place(len(items := _items(sequence)), position)
    return _list_of([*items[:place], *items[place + 1 :]], sequence.dtype)


@lowers("SplitToSequence", since=11)
def split_to_sequence(
    x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    """PyTorch's `unbind` gives a length of 1, and needs the axis dropped, as onnxruntime does."""
    dim, is_dropped = x.dim(axis), False
    whole = x.shape[dim]
    if lengths is not None and lengths.rank:
        each = int(lengths.body.value) if isinstance(lengths.body, Const) else 0
        if each > 0 and lengths.has_symbols and demand_equal(lengths.size * each, whole):
            return Stacked("sequence", (0,), x.dtype, rows=_even_parts(x, dim, each))
        sizes = extents(lengths, "the lengths")
    else:
        (each,) = integers(lengths, "the length") or [1]
        if not demand_at_most(1, each):
            raise Error(f"the length must be positive, not {each}")
        is_dropped = each == 1 and not keepdims
        if not isinstance(whole, int):
            rows = Rows(move_dim(x, dim, 0)) if is_dropped else _even_parts(x, dim, each)
            return Stacked("sequence", (0,), x.dtype, rows=rows)
        count_lowered(whole // each)
        sizes = [b - a for a, b in itertools.pairwise([*range(0, whole, each), whole])]
    parts = split(x, sizes, outputs=len(sizes), axis=axis) if sizes else []
    return _list_of([squeeze(part, [axis]) if is_dropped else part for part in parts], x.dtype)


def _even_parts(x: Tensor, dim: int, each: int) -> Rows:
    """The last may be shorter."""
    whole = x.shape[dim]
    shape = [ceil_div(whole, each), *x.shape[:dim], each, *x.shape[dim + 1 :]]
    read = x.__getitem__ if whole % each == 0 else partial(at_or, x, fill=const(0, x.dtype))
    parts = compute(shape, lambda n, *i: read(with_index(i, dim, n * each + i[dim])))
    lengths = compute(shape[:1], lambda n: apply("min", position(whole - n * each), each))
    return Rows(parts) if whole % each == 0 else Rows(parts, dim, lengths)


@lowers("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    if not isinstance(sequence, Stacked):
        return concat(
            *(unsqueeze(x, [axis]) if new_axis else x for x in _items(sequence)), axis=axis
        )
    x, lengths = sequence.rows.tensor, sequence.rows.lengths
    dim = range(x.rank - 1 + new_axis)[axis]
    if lengths is not None:
        if new_axis or dim != sequence.rows.dim:
            raise Undecided("the items may differ in a dimension along which they are not joined")
        _check_bound(x.shape[dim + 1])
        return end_to_end(x, dim, lengths)
    shape = (x := move_dim(x, 0, dim)).shape
    return (
        x if new_axis else x.reshape([*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :]])
    )


def _check_bound(extent: Ix) -> None:
    if (
        (assumed := planning())
        and highest(extent) >= UNBOUNDED
        and assumed.node[0] not in assumed.ranges
    ):
        raise needs_bound(assumed, "data decide its result's length", assumed.node[0], is_size=True)


@lowers("SequenceMap", since=17)
def map_over(first: TensorList, *others: Tensor, body: Body) -> list[TensorList]:
    if (assumed := planning()) and not isinstance(count := _count(first), int):
        if not all(demand_equal(_count(x), count) for x in others if isinstance(x, TensorList)):
            raise Error("the sequences are not of one length")

        def step(number: Tensor) -> list[Tensor]:
            given = first, *others
            return body(*(item_at(x, number) if isinstance(x, TensorList) else x for x in given))

        _, results = steps_at_once(assumed, count, [], step, if_ragged=False)
        return [Stacked("sequence", (0,), y.tensor.dtype, rows=y) for y in results]
    items = _items(first)
    columns = (_items(x) if isinstance(x, TensorList) else [x] * len(items) for x in others)
    rows = [body(*row) for row in zip(items, *columns, strict=True)]
    return [_list_of(column, column[0].dtype) for column in zip(*rows, strict=True)]
