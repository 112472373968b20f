"""Which reads and writes can go through a TMA (Tensor Memory Accelerator) descriptor."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Expr, Loaded, NotNegative, conjuncts, inside, within
from ansorlite.ir.index import Ix, Shape, affine, bounds, flatten, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.descriptor import MOST_DIMENSIONS, TmaDescriptor
from ansorlite.sketches.blocks import Lane, Read, lanes_of

ALIGNMENT = 16  # Bytes, for rows, blocks and corners alike.
LONGEST_SIDE = 256


@dataclass(frozen=True, eq=False)
class TmaCopy(Expr):
    """A block moved through a TMA descriptor. The second of `lanes` runs along memory."""

    tensor: Tensor
    window: TmaDescriptor
    corner: Shape
    lanes: tuple[Lane, Lane]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


def can_move(dtype: str) -> bool:
    return dtype in dtypes.FLOATS or (dtypes.ITEMSIZE[dtype] == 1 and dtype != "bool")


def _is_movable(read: Read) -> bool:
    return (
        can_move(read.dtype)
        and read.fill.value == 0
        and len(lanes_of(read)) == 2
        and 0 < bounds(read.tensor.size)[0] <= highest(read.tensor.size) < 2**31
        and not any(isinstance(node, Loaded) for node in walk(read.offset))
    )


def as_matrix_copy(read: Read) -> TmaCopy | None:
    """A read as a TMA block of a matrix, if its mask is exactly that matrix's edges."""
    if not _is_movable(read):
        return None
    steps, size = terms(read.offset), read.tensor.size
    along, down = sorted(lanes_of(read), key=lambda lane: steps.get(lane, 0))
    pitch, unit = steps.get(down, 0), ALIGNMENT // dtypes.ITEMSIZE[read.dtype]
    corner = read.offset - down.index * pitch - along.index
    if (
        not 0 < pitch <= bounds(size)[0]
        or size % pitch != 0
        or lanes_of(corner)
        or any(number % unit != 0 for number in (pitch, along.extent, corner))
        or max(along.extent, down.extent) > LONGEST_SIDE
    ):
        return None
    row, column, rows = corner // pitch, corner % pitch, size // pitch
    edges = inside([row + down.index, column + along.index], [rows, pitch])
    if set(conjuncts(edges)) != set(conjuncts(read.mask)):
        return None
    window = TmaDescriptor(
        rows if isinstance(rows, int) else None, pitch, (down.extent, along.extent)
    )
    return TmaCopy(read.tensor, window, (row, column), (down, along))


@dataclass(frozen=True)
class _Dimension:
    """One dimension of a dense view of a tensor, and where a block is read along it."""

    index: Ix
    extent: Ix

    @property
    def digit(self) -> Ix:
        """The part of the index that differs between lanes."""
        return affine({atom: c for atom, c in terms(self.index).items() if lanes_of(atom)})

    @property
    def is_run(self) -> bool:
        """Whether the block takes neighbouring positions, or only one."""
        digit = self.digit
        return list(terms(digit).values()) in ([], [1]) and (
            isinstance(digit, int) or len(digit.free) == 1
        )

    @property
    def edges(self) -> list[Expr]:
        return conjuncts(within(self.index, self.extent))


def as_box_copy(read: Read, indices: Shape, conditions: list[Expr]) -> TmaCopy | None:
    """A read of these indices as a TMA box, if its `conditions` are edges of some dense view.

    What lies outside reads as zero, so a convolution's padding and the lanes beyond a narrow head
    cost nothing.
    """
    if not _is_movable(read):
        return None
    given = list(map(_Dimension, indices, read.tensor.shape))
    split = [part for each in given if each.extent != 1 for part in _split(each, conditions)]
    dimensions = _merged(split)
    edges = {edge for each in (*given, *split, *dimensions) for edge in each.edges}
    if not edges.issuperset(conditions) or not 1 < len(dimensions) <= MOST_DIMENSIONS:
        return None
    rows, *inner = (each.extent for each in dimensions)
    fixed = [extent for extent in inner if isinstance(extent, int)]
    if len(fixed) < len(inner) or not all(each.is_run for each in dimensions):
        return None
    if not all(isinstance(each.extent, int) for each in split[1:]):
        return None
    # Triton drops leading sides of 1 as it loads. Any other reshape can take it through registers.
    order = sorted(range(len(dimensions)), key=lambda dim: dimensions[dim].digit != 0)
    digits = [dimensions[dim].digit for dim in order]
    sides = tuple(highest(digit) + 1 for digit in digits)
    corner = tuple(dimensions[dim].index - dimensions[dim].digit for dim in order)
    down, along = sorted(lanes_of(read), key=lambda lane: lane.index == dimensions[-1].digit)
    unit = ALIGNMENT // dtypes.ITEMSIZE[read.dtype]
    if (
        dimensions[-1].digit != along.index
        or math.prod(sides[:-1]) != down.extent
        or flatten(digits[:-1], sides[:-1]) != down.index
        or any(number % unit != 0 for number in (fixed[-1], sides[-1], corner[-1]))
        or max(sides) > LONGEST_SIDE
    ):
        return None
    window = TmaDescriptor(
        rows if isinstance(rows, int) else None,
        fixed[-1],
        sides,
        may_overrun=not isinstance(rows, int),
        middle=tuple(fixed[:-1]),
        order=tuple(order) if order != sorted(order) else (),
    )
    return TmaCopy(read.tensor, window, corner, (down, along))


def _split(whole: _Dimension, conditions: list[Expr]) -> list[_Dimension]:
    """A dimension as two, if a block strides over it or the mask cuts it into runs, as heads."""
    steps = list(terms(whole.digit).values())
    if len(steps) == 1 and (stride := steps[0]) > 1 and whole.extent % stride == 0:
        outer = _Dimension(whole.index // stride, whole.extent // stride)
        return [outer, _Dimension(whole.index % stride, stride)]
    for limit in conditions:
        if isinstance(limit, NotNegative) and limit not in whole.edges and whole.digit != 0:
            length = limit.index.offset + 1
            inner = _Dimension(length - 1 - limit.index, length)
            start = whole.index - inner.index
            if length > 1 and not lanes_of(start) and start % length == whole.extent % length == 0:
                return [_Dimension(start // length, whole.extent // length), inner]
    return [whole]


def _merged(dimensions: list[_Dimension]) -> list[_Dimension]:
    """Neighbours as one, where the inner has no edge to guard and the block stays a run."""
    merged = dimensions[-1:]
    for outer in reversed(dimensions[:-1]):
        inner = merged[0]
        both = _Dimension(outer.index * inner.extent + inner.index, outer.extent * inner.extent)
        if within(inner.index, inner.extent) is TRUE and (both.is_run or not inner.is_run):
            merged[0] = both
        else:
            merged.insert(0, outer)
    return merged
