"""A cubin on a GPU, and a launch of it that is bound to its parameters."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver

from ansorlite.plan.descriptor import TmaDescriptor
from ansorlite.plan.kernel import ENTRY, TRITON_SCRATCH_POINTERS, Binary, KernelSpec
from ansorlite.plan.launching import LaunchFlags
from ansorlite.plan.occupancy_cap import crowding_out, padded_bytes
from ansorlite.plan.target import Target
from ansorlite.runtime.device import Indirect
from ansorlite.runtime.driver import TensorMap, call
from ansorlite.runtime.frame import (
    Number,
    Operand,
    Table,
    Variable,
    Varying,
    address_of,
    current_value,
)

if TYPE_CHECKING:
    from ansorlite.runtime.gpu import Gpu


class Function:
    def __init__(self, binary: Binary, target: Target) -> None:
        module = call(driver.cuModuleLoadData, binary.cubin)
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
        self.handle = call(driver.cuModuleGetFunction, module, ENTRY.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = max(binary.shared_memory, crowding_out(1, target))
        call(driver.cuFuncSetAttribute, self.handle, limit, most)
        fitting = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        self.occupancy = call(fitting, self.handle, binary.threads, binary.shared_memory)


class BoundLaunch:
    """Holds on to its code and its tensors, whose addresses it has handed to the driver."""

    def __init__(
        self,
        gpu: Gpu,
        spec: KernelSpec,
        binary: Binary,
        values: list[Any],
        tiles: Number,
        flags: LaunchFlags,
        table: Table | None,
    ) -> None:
        self._gpu, self._values, self._function = gpu, values, gpu.function(binary)
        self._binary, self._tiles, self._parts = binary, tiles, spec.grid[1]
        self._overlapped, self._is_capped = spec.overlapped, flags.spaced and spec.overlapped
        self.is_empty = tiles == 0
        self._parameters: list[Any] = []
        #: Each number that it takes by value and that can change, and what puts it in its place.
        self._variables: list[tuple[Callable[..., None], tuple[Number, ...]]] = []
        #: The parameters that point into the table, each with its offset there.
        self._cells: list[tuple[Any, Table, int]] = []
        boxes = iter(binary.boxes)
        for argument, value in zip(spec.arguments, values, strict=True):
            if window := argument.window:
                tensor_map = TensorMap(argument.dtype, window, next(boxes))
                rows = _rows(window, value)
                self._parameters.append(tensor_map.parameter)
                self._set(tensor_map.point_at, address_of(value), rows)
                numbers = [*window.shape(rows), *window.strides]
            elif argument.role == "size":
                numbers = [value]
            else:
                numbers = [address_of(value.cell if isinstance(value, Indirect) else value)]
            for number in numbers:  # The driver reads as many low bytes as each parameter has.
                self._parameters.append(parameter := ctypes.c_uint64())
                self._set(partial(setattr, parameter, "value"), number)
            is_cell = argument.role in ("address", "stored_size")
            if is_cell and table and (offset := table.offset_of(parameter.value)) is not None:
                self._cells.append((parameter, table, offset))
        self._parameters += [ctypes.c_uint64(0) for _ in range(TRITON_SCRATCH_POINTERS)]
        addresses = list(map(ctypes.addressof, self._parameters))
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)

    def _set(self, put: Callable[..., None], *numbers: Number) -> None:
        if any(isinstance(number, Variable) for number in numbers):
            self._variables.append((put, numbers))
        else:
            with self._gpu.current() if len(numbers) > 1 else nullcontext():
                put(*numbers)

    @property
    def variables(self) -> list[Variable]:
        """Its node in a graph must be updated when one of these changes."""
        numbers = [self._tiles, *(x for _, numbers in self._variables for x in numbers)]
        return [number for number in numbers if isinstance(number, Variable)]

    def __call__(self) -> None:
        if not self.is_empty:
            with self._gpu.current():
                self.enqueue(self._gpu.stream)

    def enqueue(self, stream: int, may_overlap: bool = True) -> None:
        config = self._set_dimensions(driver.CUlaunchConfig())
        config.hStream = stream
        if self._overlapped and may_overlap:
            overlap, kinds = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        self._follow_frame()
        parameters = ctypes.addressof(self._addresses)
        call(driver.cuLaunchKernelEx, config, self._function.handle, parameters, 0)

    def update(self, executable: Any, node: Any) -> None:
        """Give its graph node the frame's current numbers. Earlier launches are not hit."""
        self._follow_frame()
        if not isinstance(self._tiles, int):
            self._set_dimensions(self._as_node)
        call(driver.cuGraphExecKernelNodeSetParams, executable, node, self._as_node)

    @cached_property
    def _as_node(self) -> Any:
        node = self._set_dimensions(driver.CUDA_KERNEL_NODE_PARAMS())
        node.func, node.kernelParams = self._function.handle, ctypes.addressof(self._addresses)
        return node

    def _set_dimensions(self, launch: Any) -> Any:
        tiles, shared_bytes = current_value(self._tiles), self._binary.shared_memory
        if self._is_capped:
            padded = padded_bytes(tiles * self._parts, self._function.occupancy, self._gpu.target)
            shared_bytes = max(shared_bytes, padded)
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = tiles, self._parts, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self._binary.threads, 1, 1
        launch.sharedMemBytes = shared_bytes
        return launch

    def _follow_frame(self) -> None:
        for put, numbers in self._variables:
            put(*map(current_value, numbers))
        for parameter, table, offset in self._cells:
            parameter.value = table.start + offset


def _rows(window: TmaDescriptor, operand: Operand) -> Number:
    if window.rows:
        return window.rows
    if isinstance(operand, Varying):
        return operand.frame.number(operand.size // window.pitch)
    return operand.numel() // window.pitch
