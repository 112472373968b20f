"""Where kernels run. A device binds a kernel to tensors; the result can be launched many times."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from ansorlite.ir.index import evaluate, highest
from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags

Work = Callable[[], None]


class CallerTensor:
    """Stands for a caller's tensor, which may be another one at each run."""

    def __init__(self) -> None:
        self.tensor: torch.Tensor | None = None
        self.address = 0

    def attach(self, tensor: torch.Tensor) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()


Operand = torch.Tensor | CallerTensor


def current_tensor(value: Any) -> Any:
    return value.tensor if isinstance(value, CallerTensor) else value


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

    def reporting_to(self, flags: torch.Tensor | None) -> Scratch:
        """A view of this scratch memory whose kernels report index faults to `flags`."""
        if flags is None:
            return self
        other = copy.copy(self)
        other.faults = flags
        return other

    def make_room(self, spec: KernelSpec) -> None:
        """Grow if need be. Launches that were bound before keep the memory that they have."""
        tiles = highest(spec.grid[0]) if spec.partial_bytes else 0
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

    def bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        tensors: Sequence[Operand],
        sizes: Mapping[str, int],
        scratch: Scratch,
        flags: LaunchFlags = PLAIN,
    ) -> Work:
        """`tensors` are the definition's inputs, already packed, and then its outputs."""

    def record(self, runs: Sequence[Work], slots: Sequence[Slot] = ()) -> Work:
        """Bound launches as one. Without slots, they run one after another."""


def arguments_of(
    spec: KernelSpec, tensors: Sequence[Operand], sizes: Mapping[str, int], scratch: Scratch
) -> list[Any]:
    """The tensor or the number for each of a kernel's parameters."""
    scratch.make_room(spec)
    return [
        tensors[argument.slot] if argument.role == "tensor"
        else sizes[argument.name.removeprefix("size_")] if argument.role == "size"
        else getattr(scratch, argument.role)
        for argument in spec.arguments
    ]  # fmt: skip


def grid_of(spec: KernelSpec, sizes: Mapping[str, int]) -> tuple[int, int]:
    tiles, parts = spec.grid
    return evaluate(tiles, sizes), parts
