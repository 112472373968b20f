"""What the Tensor Memory Accelerator (TMA) is told of a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeVar

Rows = TypeVar("Rows")

MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class TmaDescriptor:
    """A tensor seen as a dense `[rows, *middle, columns]`, from which TMA moves whole blocks."""

    #: None if it depends on a symbol: the tensor that is bound then says.
    rows: int | None
    columns: int
    block: tuple[int, ...]
    #: Whether it may describe more rows than the tensor has: what lies there reaches no result.
    may_overrun: bool = False
    middle: tuple[int, ...] = ()
    #: The order in which the kernel and `block` list the dimensions, if not that of memory.
    order: tuple[int, ...] = ()

    @property
    def pitch(self) -> int:
        """The elements in a row."""
        return math.prod(self.middle) * self.columns

    @property
    def permutation(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.middle) + 2))

    def shape(self, rows: Rows) -> list[Rows | int]:
        """The extents, in the kernel's order."""
        dense: list[Rows | int] = [rows, *self.middle, self.columns]
        return [dense[dim] for dim in self.permutation]

    @property
    def strides(self) -> list[int]:
        return [math.prod((*self.middle, self.columns)[dim:]) for dim in self.permutation]
