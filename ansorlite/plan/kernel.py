"""A kernel: its source and how to launch it, and what compiling makes of it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, fields
from functools import cache, cached_property
from importlib import metadata
from typing import Any

from ansorlite.ir.index import Ix, highest
from ansorlite.plan.descriptor import TmaDescriptor
from ansorlite.plan.library import LibraryCall, View
from ansorlite.plan.target import Target

#: The name of the function in every kernel's source.
ENTRY = "kernel"
TRITON_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.
_TENSOR_MEMORY_COLUMNS = 512


@cache
def toolchain() -> str:
    """What turns source into machine code. Triton ships its own ptxas, so its version says all."""
    return f"triton-{metadata.version('triton')}"


@dataclass(frozen=True)
class Packing:
    """A strided view of a weight, which is copied out contiguously when the model is built."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    #: Whether its elements are rounded to the nearest tf32, which tensor cores would not do.
    tf32: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Argument:
    """A parameter of the kernel.

    Its `role` is "tensor" (number `slot` among the definition's inputs and outputs), "address" (a
    pointer to such a tensor's address), "stored_size" (a pointer to a symbol's value), "size" (that
    value itself), "partials" (scratch), "arrivals" (counters that are zero before and after a
    launch) or "faults" (`slot` flags, each of which is set if an index is outside its table).
    """

    name: str
    role: str
    dtype: str
    slot: int = 0
    #: Set if the tensor is passed as a TMA descriptor. The name is a key of saved models.
    window: TmaDescriptor | None = None

    @property
    def symbol(self) -> str:
        """The name of the symbol that a size stands for."""
        name = self.name.removeprefix("size_")
        return name.removesuffix("_ptr") if self.role == "stored_size" else name


@dataclass(frozen=True)
class KernelSpec:
    source: str
    arguments: tuple[Argument, ...]
    #: Tiles, and the parts into which each tile's reduction is split.
    grid: tuple[Ix, int]
    warps: int
    stages: int
    #: For each input of the definition; None leaves it as it is.
    packings: tuple[Packing | None, ...]
    #: Bytes of scratch for each tile.
    partial_bytes: int = 0
    #: Programmatic dependent launch (PDL): it may start before the kernel ahead has ended.
    overlapped: bool = False
    #: It goes first, and its result is one more input. Without `arguments`, it writes the output.
    library: LibraryCall | None = None

    @property
    def fault_flags(self) -> int:
        return sum(argument.slot for argument in self.arguments if argument.role == "faults")

    @property
    def counters(self) -> int:
        """How many arrival counters it needs: one for each tile, or none."""
        has_any = self.partial_bytes or any(x.role == "arrivals" for x in self.arguments)
        return highest(self.grid[0]) if has_any else 0

    @cached_property
    def exits_early(self) -> bool:
        """Whether it loads its sizes, and so can be launched on a larger grid than they need."""
        return any(argument.role == "stored_size" for argument in self.arguments)

    @cached_property
    def digest(self) -> str:
        """Covers everything that decides what runs. Logs are keyed on it, so its text is frozen."""
        launch = str(self.grid[0]), self.grid[1], self.warps, self.stages, self.overlapped
        parts = self.source, self.arguments, launch, self.packings, self.partial_bytes
        text = frozen_text(parts) + (frozen_text(self.library) if self.library else "")
        return hashlib.sha256(text.encode()).hexdigest()[:20]


#: How a digest spells each record: a tag, and a label for each field in order. These are part of
#: the log's format, and stay whatever the classes and their fields are called. A field whose label
#: ends in "?" is left out unless it is set.
_SPELLINGS: dict[type, tuple[str, str]] = {
    Packing: ("Packing", "shape strides offset tf32?"),
    TmaDescriptor: ("Window", "rows columns block may_overrun? middle? order?"),
    Argument: ("Argument", "name role dtype slot window"),
    View: ("View", "slot extents strides offset shape"),
    LibraryCall: (
        "LibraryCall",
        "name version operands operand_type shape dtype strides padding dilations groups",
    ),
}


def frozen_text(value: Any) -> str:
    """Python's `repr`, but with the frozen spelling of each record."""
    if isinstance(value, tuple):
        return f"({', '.join(map(frozen_text, value))}{',' * (len(value) == 1)})"
    if type(value) not in _SPELLINGS:
        return repr(value)
    tag, labels = _SPELLINGS[type(value)]
    pairs = zip(labels.split(), (getattr(value, x.name) for x in fields(value)), strict=True)
    kept = (f"{label}={frozen_text(x)}" for label, x in pairs if x or not label.endswith("?"))
    return f"{tag}({', '.join(kept)})"


@dataclass(frozen=True)
class Binary:
    """Machine code for one architecture, with what the driver needs to launch it."""

    cubin: bytes
    arch: int
    toolchain: str
    threads: int
    shared_memory: int
    registers: int
    spilled_bytes: int
    #: For each TMA descriptor: its swizzle mode and the box that one copy moves.
    boxes: tuple[tuple[int, ...], ...] = ()
    #: Columns of Blackwell's tensor memory, which holds the accumulators there.
    tensor_memory: int = 0

    def misfit(self, target: Target) -> str | None:
        """Why the GPU cannot launch it, if it cannot."""
        if self.shared_memory > target.shared_memory:
            return f"needs {self.shared_memory} bytes of shared memory, of {target.shared_memory}"
        if self.tensor_memory > _TENSOR_MEMORY_COLUMNS:  # Triton compiles such a kernel to a trap.
            return (
                f"needs {self.tensor_memory} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
            )
        return None
