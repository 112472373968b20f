"""Sequences whose length is known when the model is built. They are lists of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ansorlite.errors import Error
from ansorlite.frontend.folding import extents, fold_constant, integers
from ansorlite.frontend.limits import count_lowered
from ansorlite.frontend.operators.shapes import concat, split, squeeze, unsqueeze
from ansorlite.frontend.registry import Body, TensorList, lowers
from ansorlite.frontend.sizes import static_sizes
from ansorlite.frontend.source import dtype_of
from ansorlite.ir.tensor import Tensor, constant


def _list_of(items: Sequence[Tensor], dtype: str) -> TensorList:
    if any(isinstance(item, TensorList) or item.dtype != dtype for item in items):
        raise Error(f"a sequence holds tensors of one type, here {dtype}")
    return TensorList("sequence", (0,), dtype, items=tuple(map(fold_constant, items)))


def _place(sequence: TensorList, position: Tensor | None, beyond: int = 0) -> int:
    """The last place by default. `beyond` is 1 if the one after the last item counts."""
    count = len(sequence.items)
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
    return constant(np.array(len(sequence.items), np.int64))


@lowers("SequenceAt", since=11)
def item_at(sequence: TensorList, position: Tensor) -> Tensor:
    return sequence.items[_place(sequence, position)]


@lowers("SequenceInsert", since=11)
def insert(sequence: TensorList, item: Tensor, position: Tensor | None = None) -> TensorList:
    place, items = _place(sequence, position, beyond=1), sequence.items
    return _list_of([*items[:place], item, *items[place:]], sequence.dtype)


@lowers("SequenceErase", since=11)
def erase(sequence: TensorList, position: Tensor | None = None) -> TensorList:
    place, items = _place(sequence, position), sequence.items
    return _list_of(items[:place] + items[place + 1 :], sequence.dtype)


@lowers("SplitToSequence", since=11)
def split_to_sequence(
    x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    if lengths is not None and lengths.rank:
        sizes = extents(lengths, "the lengths")
    else:
        (each,), (whole,) = integers(lengths, "the length") or [1], static_sizes([x.shape[axis]])
        count_lowered(whole // each)
        sizes = [b - a for a, b in itertools.pairwise([*range(0, whole, each), whole])]
    parts = split(x, sizes, outputs=len(sizes), axis=axis) if sizes else []
    is_dropped = lengths is None and not keepdims
    return _list_of([squeeze(part, [axis]) if is_dropped else part for part in parts], x.dtype)


@lowers("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    return concat(*(unsqueeze(x, [axis]) if new_axis else x for x in sequence.items), axis=axis)


@lowers("SequenceMap", since=17)
def map_over(first: TensorList, *others: Tensor, body: Body) -> list[TensorList]:
    columns = (x.items if isinstance(x, TensorList) else [x] * len(first.items) for x in others)
    rows = [body(*row) for row in zip(first.items, *columns, strict=True)]
    return [_list_of(column, column[0].dtype) for column in zip(*rows, strict=True)]
