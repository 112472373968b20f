"""The addresses and sizes that change from one run of bound launches to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ansorlite.ir.index import Ix, evaluate
from ansorlite.plan.dispatch import Tiles


class Table:
    """Cells of 64 bits on the device, from which kernels load sizes and addresses."""

    def __init__(self, cells: int, where: torch.device) -> None:
        self.cells = torch.empty(cells, dtype=torch.int64, device=where)
        #: Which cells the work that is already queued will have filled, and with what.
        self.written: tuple[int, tuple[int, ...]] | None = None
        #: Copies that never change, by what they hold. A user's CUDA graph reads one of these.
        self.snapshots: dict[tuple[int, tuple[int, ...]], torch.Tensor] = {}
        #: Where a launch that is enqueued now finds the cells: here, or in a snapshot.
        self.start = self.cells.data_ptr()

    def offset_of(self, address: int) -> int | None:
        """How many bytes into the table an address lies, if it does."""
        offset = address - self.cells.data_ptr()
        return offset if 0 <= offset < self.cells.nbytes else None


class Frame:
    """A tuple of numbers: the address of each of the caller's tensors, and then `formulas`.

    Launches are bound to positions in it, and whoever runs them fills it in first. Those that
    kernels load lie at the same positions in the table. The others are passed by value.
    """

    def __init__(
        self, buffers: Sequence[str] = (), stored: Iterable[Ix] = (), table: Table | None = None
    ) -> None:
        """`stored` are the sizes that kernels may load."""
        self.buffers = {name: position for position, name in enumerate(buffers)}
        self.table, self._count = table, len(buffers)
        self.formulas: dict[Ix | Tiles, Variable] = {}
        #: The positions that some kernel loads.
        self.loaded: set[int] = set()
        self.numbers: tuple[int, ...] = ()
        #: Only for the interpreter and the libraries: the tensors, and the symbols' values.
        self.tensors: Sequence[torch.Tensor] = ()
        self.sizes: Mapping[str, int] = {}
        for size in stored:
            self.number(size)

    def number(self, formula: Ix | Tiles) -> Number:
        """What stands for a formula in the network's symbols."""
        if isinstance(formula, int):
            return formula
        variable = Variable(self, self._count + len(self.formulas), formula)
        return self.formulas.setdefault(formula, variable)

    def cell(self, position: int) -> torch.Tensor:
        assert self.table is not None and position < len(self.table.cells)
        self.loaded.add(position)
        return self.table.cells[position : position + 1]

    @property
    def span(self) -> slice:
        """The positions that go to the table."""
        return slice(min(self.loaded, default=0), max(self.loaded, default=-1) + 1)


@dataclass(frozen=True, eq=False)
class Variable:
    frame: Frame
    position: int
    #: None for an address.
    formula: Any = None


Number = int | Variable


def current_value(number: Number) -> int:
    return number if isinstance(number, int) else number.frame.numbers[number.position]


@dataclass(frozen=True, eq=False)
class Varying:
    """A tensor whose address or count of elements, `size`, depends on the run."""

    frame: Frame
    size: Ix
    #: The position of a caller's tensor, or else flat memory of ours that holds it at any size.
    home: int | torch.Tensor

    @property
    def tensor(self) -> torch.Tensor:
        if isinstance(self.home, int):
            return self.frame.tensors[self.home]
        return self.home[: evaluate(self.size, self.frame.sizes)]


Operand = torch.Tensor | Varying


def current_tensor(value: Any) -> Any:
    return value.tensor if isinstance(value, Varying) else value


def address_of(operand: Operand) -> Number:
    home = operand.home if isinstance(operand, Varying) else operand
    if isinstance(home, torch.Tensor):
        return home.data_ptr()
    assert isinstance(operand, Varying)
    return Variable(operand.frame, home)
