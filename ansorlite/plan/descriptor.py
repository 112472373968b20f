"""What the Tensor Memory Accelerator (TMA) is told of a tensor."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TmaDescriptor:
    """A tensor seen as a matrix, from which the Tensor Memory Accelerator moves whole blocks."""

    #: None if it depends on a symbol: the tensor that is bound then says.
    rows: int | None
    columns: int
    block: tuple[int, int]
    #: Whether it may describe more rows than the tensor has: what lies there reaches no result.
    may_overrun: bool = False
