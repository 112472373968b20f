"""Where kernels run. A device binds a kernel to tensors; the result can be launched many times."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ansorlite.ir.index import evaluate
from ansorlite.plan.dispatch import tiles_of
from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import Argument, Binary, KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags
from ansorlite.runtime.frame import Frame, Number, Operand, Variable, Varying, address_of
from ansorlite.runtime.tensors import torch_type, wait_until_written

Work = Callable[[], None]
#: Makes a tensor from its shape, strides and type.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

_CELLS_KEPT = 256


class Indirect(NamedTuple):
    """A tensor, and the cell from which a kernel loads its address."""

    cell: torch.Tensor
    operand: Operand


def allocator_on(where: torch.device) -> Allocator:
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=where)


def in_turn(runs: Sequence[Work]) -> Work:
    def run_all() -> None:
        for run in runs:
            run()

    return runs[0] if len(runs) == 1 else run_all


class Scratch:
    """Working memory for split reductions. Kernels use it one after another."""

    def __init__(self, where: torch.device) -> None:
        self.partials = torch.empty(0, dtype=torch.float32, device=where)
        self.arrivals = torch.zeros(0, dtype=torch.int32, device=where)
        #: Takes the reports of bounds checks that nobody listens to.
        self.faults = torch.zeros(0, dtype=torch.int32, device=where)
        self._cells: dict[int, torch.Tensor] = {}

    def cell(self, number: Number, spec: KernelSpec) -> torch.Tensor:
        """Where a kernel finds a size or an address. One that never changes needs no table."""
        if isinstance(number, Variable):
            return number.frame.cell(number.position)
        if number not in self._cells:
            if len(self._cells) == _CELLS_KEPT:
                self._cells.clear()
            self._cells[number] = self.partials.new_full((1,), number, dtype=torch.int64)
        return wait_until_written(self._cells[number]) if spec.overlapped else self._cells[number]

    def reporting_to(self, flags: torch.Tensor | None) -> Scratch:
        """A view of this scratch memory whose kernels report index faults to `flags`."""
        if flags is None:
            return self
        other = copy.copy(self)
        other.faults = flags
        return other

    def make_room(self, spec: KernelSpec) -> None:
        """Grow if need be. Launches that were bound before keep the memory that they have."""
        tiles = spec.counters
        if self.partials.nbytes < tiles * spec.partial_bytes:
            self.partials = self.partials.new_empty(tiles * spec.partial_bytes // 4)
        if len(self.arrivals) < tiles:
            self.arrivals = self.arrivals.new_zeros(tiles)
        if len(self.faults) < spec.fault_flags:
            self.faults = self.faults.new_zeros(spec.fault_flags)


class Device(Protocol):
    @property
    def where(self) -> torch.device: ...

    @property
    def stream(self) -> int:
        """The caller's stream."""

    @property
    def capture(self) -> int | None:
        """Which graph that stream is being captured into, if any."""

    @property
    def allocator(self) -> Allocator:
        """The quickest way for the calling thread to make results."""

    def bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        tensors: Sequence[Operand],
        sizes: Mapping[str, Number],
        scratch: Scratch,
        flags: LaunchFlags = PLAIN,
    ) -> Work:
        """`tensors` are the definition's inputs, already packed, and then its outputs."""

    def record(
        self, runs: Sequence[Work], slots: Sequence[Slot] = (), frame: Frame | None = None
    ) -> Work:
        """Bound launches as one. Without slots, they run one after another.

        `frame` is the one that they were bound to, if any. Each run first writes its table.
        """


def arguments_of(
    spec: KernelSpec, tensors: Sequence[Operand], sizes: Mapping[str, Number], scratch: Scratch
) -> list[Any]:
    """The operand, the number or the `Indirect` for each of a kernel's parameters."""

    def value(argument: Argument) -> Any:
        match argument.role:
            case "tensor":
                operand = tensors[argument.slot]
                overruns = argument.window is not None and argument.window.may_overrun
                is_ours = isinstance(operand, Varying) and torch.is_tensor(operand.home)
                return operand.home if overruns and is_ours else operand  # type: ignore[union-attr]
            case "address":
                operand = tensors[argument.slot]
                return Indirect(scratch.cell(address_of(operand), spec), operand)
            case "size":
                return sizes[argument.symbol]
            case "stored_size":  # The low half comes first.
                return scratch.cell(sizes[argument.symbol], spec).view(torch_type(argument.dtype))
        return getattr(scratch, argument.role)

    scratch.make_room(spec)
    return list(map(value, spec.arguments))


def grid_of(spec: KernelSpec, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The tiles that there is work for, and the parts of each."""
    tiles, parts = spec.grid
    return evaluate(tiles, sizes), parts


def launched_tiles(spec: KernelSpec, sizes: Mapping[str, Number]) -> Number:
    """The first dimension of the grid that a kernel is launched on."""
    formulas = {name: x if isinstance(x, int) else x.formula for name, x in sizes.items()}
    if isinstance(tiles := tiles_of(spec, formulas), int):
        return tiles
    return next(x for x in sizes.values() if isinstance(x, Variable)).frame.number(tiles)
