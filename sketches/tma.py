"""Which reads and writes can go through a TMA (Tensor Memory Accelerator) descriptor."""

from __future__ import annotations

from dataclasses import dataclass

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr, Loaded, conjuncts, inside
from ansorlite.ir.index import Ix, bounds, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.descriptor import TmaDescriptor
from ansorlite.sketches.blocks import Lane, Read, lanes_of

_ALIGNMENT = 16  # Bytes, for rows, blocks and corners alike.
_LONGEST_SIDE = 256


@dataclass(frozen=True, eq=False)
class TmaCopy(Expr):
    """A block moved through a TMA descriptor; `lanes` run down and across its matrix."""

    tensor: Tensor
    window: TmaDescriptor
    corner: tuple[Ix, Ix]
    lanes: tuple[Lane, Lane]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


def as_tma_copy(read: Expr) -> TmaCopy | None:
    """A read as a TMA block of a matrix, if its mask is exactly that matrix's edges."""
    if not isinstance(read, Read) or read.fill.value != 0 or len(lanes_of(read)) != 2:
        return None
    steps, size = terms(read.offset), read.tensor.size
    along, down = sorted(lanes_of(read), key=lambda lane: steps.get(lane, 0))
    pitch, unit = steps.get(down, 0), _ALIGNMENT // dtypes.ITEMSIZE[read.dtype]
    corner = read.offset - down.index * pitch - along.index
    if (
        read.dtype not in dtypes.FLOATS
        or not 0 < pitch <= bounds(size)[0] <= highest(size) < 2**31
        or size % pitch != 0
        or lanes_of(corner)
        or any(isinstance(node, Loaded) for node in walk(corner))
        or any(number % unit != 0 for number in (pitch, along.extent, corner))
        or max(highest(along.extent), highest(down.extent)) > _LONGEST_SIDE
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
