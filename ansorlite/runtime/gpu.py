"""Launching cubins through the CUDA driver, alone or as CUDA graphs."""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, cast

import torch
from cuda.bindings import driver

from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import ENTRY, Binary, KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags
from ansorlite.plan.occupancy_cap import crowding_out, padded_bytes
from ansorlite.plan.target import Target, peaks_of
from ansorlite.runtime.device import (
    CallerTensor,
    Operand,
    Scratch,
    Work,
    arguments_of,
    current_tensor,
    grid_of,
    in_turn,
)
from ansorlite.runtime.driver import TensorMap, call, capture_after, captured_last
from ansorlite.runtime.library import bind_library

_TRITON_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.
#: A loop that keeps its last result, or fills two input buffers in turn, alternates between a few
#: sets of addresses. Each gets its own copy of the graph, which then needs no updating.
_GRAPH_COPIES = 4


@cache
def gpu(number: int) -> Gpu:
    return Gpu(number)


class Gpu:
    def __init__(self, number: int) -> None:
        self.where, self._number = torch.device("cuda", number), number
        self.target = _target(number)
        self.context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, number))
        with self.current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._recording = int(call(driver.cuStreamCreate, int(flags)))
        self._recording_lock = threading.Lock()
        self._functions: weakref.WeakKeyDictionary[Binary, _Function] = weakref.WeakKeyDictionary()

    @contextmanager
    def current(self) -> Iterator[None]:
        """The driver works on the calling thread's context, which may be another GPU's or none."""
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @property
    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._number)

    @property
    def capture(self) -> int | None:
        if not torch.cuda.is_current_stream_capturing():
            return None
        return int(call(driver.cuStreamGetCaptureInfo, self.stream)[1])

    def function(self, binary: Binary) -> _Function:
        """The loaded code, which stays for as long as the binary or a launch of it lives."""
        function = self._functions.get(binary)
        if function is None:
            with self.current():
                function = self._functions[binary] = _Function(binary, self.target)
        return function

    def bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        tensors: Sequence[Operand],
        sizes: Mapping[str, int],
        scratch: Scratch,
        flags: LaunchFlags = PLAIN,
    ) -> Work:
        if spec.library:
            return bind_library(self, spec, binary, tensors, sizes, scratch)
        assert binary is not None
        values = arguments_of(spec, tensors, sizes, scratch)
        return _Launch(self, spec, binary, values, grid_of(spec, sizes), flags)

    def record(self, runs: Sequence[Work], slots: Sequence[Slot] = ()) -> Work:
        if not all(map(_is_kernel, runs)):  # Libraries are called between graphs.
            parts: list[Work] = []
            for is_kernel, group in itertools.groupby(runs, _is_kernel):
                alike = list(group)
                parts += [self.record(alike)] if is_kernel else alike
            return in_turn(parts)
        stream, mode = self._recording, driver.CUstreamCaptureMode
        launches = cast(Sequence[_Launch], runs)
        with self._recording_lock, self.current():
            call(driver.cuStreamBeginCapture, stream, mode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                nodes = _capture(launches, slots, stream)
            finally:
                graph = call(driver.cuStreamEndCapture, stream)
        return _Graph(self, graph, launches, slots, nodes)


def _is_kernel(run: Work) -> bool:
    return isinstance(run, _Launch)


def _target(number: int) -> Target:
    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, which, call(driver.cuDeviceGet, number)))

    card = torch.cuda.get_device_properties(number)
    identity = card.name, card.major * 10 + card.minor, card.multi_processor_count
    memories = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), card.L2_cache_size
    rates = map(attribute, ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    return Target(*identity, *memories, *peaks_of(*identity, *rates))


class _Function:
    def __init__(self, binary: Binary, target: Target) -> None:
        module = call(driver.cuModuleLoadData, binary.cubin)
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
        self.handle = call(driver.cuModuleGetFunction, module, ENTRY.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = max(binary.shared_memory, crowding_out(1, target))
        call(driver.cuFuncSetAttribute, self.handle, limit, most)
        fitting = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        self.occupancy = call(fitting, self.handle, binary.threads, binary.shared_memory)


class _Launch:
    """Holds on to its code and its tensors, whose addresses it has handed to the driver."""

    def __init__(
        self,
        gpu: Gpu,
        spec: KernelSpec,
        binary: Binary,
        values: list[Any],
        grid: tuple[int, int],
        flags: LaunchFlags,
    ) -> None:
        self._gpu, self._values, self._function = gpu, values, gpu.function(binary)
        self._parameters: list[Any] = []
        #: The caller's tensors that it uses, each with what puts an address in its parameter.
        self.caller_tensors: list[tuple[CallerTensor, Callable[[int], None]]] = []
        boxes = iter(binary.boxes)
        for argument, value in zip(spec.arguments, values, strict=True):
            put: Callable[[int], None]
            if window := argument.window:
                rows = window.rows or current_tensor(value).numel() // window.columns
                tensor_map = TensorMap(argument.dtype, window, rows, next(boxes))
                numbers, put = [rows, window.columns, window.columns, 1], tensor_map.point_at
                self._parameters += [tensor_map.parameter, *map(ctypes.c_uint64, numbers)]
            else:  # The driver reads as many low bytes as each parameter has.
                self._parameters.append(ctypes.c_uint64())
                put = partial(setattr, self._parameters[-1], "value")
            if isinstance(value, CallerTensor):
                self.caller_tensors.append((value, put))
            else:
                with gpu.current():
                    put(value if argument.role == "size" else value.data_ptr())
        self._parameters += [ctypes.c_uint64(0) for _ in range(_TRITON_SCRATCH_POINTERS)]
        addresses = list(map(ctypes.addressof, self._parameters))
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)
        self._grid, self._binary, self._overlapped = grid, binary, spec.overlapped
        self.is_empty, self._shared_bytes = not grid[0], binary.shared_memory
        if flags.spaced and spec.overlapped:
            padded = padded_bytes(math.prod(grid), self._function.occupancy, gpu.target)
            self._shared_bytes = max(binary.shared_memory, padded)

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
        self._follow_ports()
        parameters = ctypes.addressof(self._addresses)
        call(driver.cuLaunchKernelEx, config, self._function.handle, parameters, 0)

    def update(self, executable: Any, node: Any) -> None:
        """Point its graph node at the caller's current tensors. Earlier launches are not hit."""
        self._follow_ports()
        call(driver.cuGraphExecKernelNodeSetParams, executable, node, self._as_node)

    @cached_property
    def _as_node(self) -> Any:
        node = self._set_dimensions(driver.CUDA_KERNEL_NODE_PARAMS())
        node.func, node.kernelParams = self._function.handle, ctypes.addressof(self._addresses)
        return node

    def _set_dimensions(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = *self._grid, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self._binary.threads, 1, 1
        launch.sharedMemBytes = self._shared_bytes
        return launch

    def _follow_ports(self) -> None:
        for caller, put in self.caller_tensors:
            put(caller.address)


def _capture(launches: Sequence[_Launch], slots: Sequence[Slot], stream: int) -> list[list[Any]]:
    """Launch into a capturing stream. For each launch, the nodes whose end is its end."""
    start, branches = captured_last(stream), any(slot.track for slot in slots)
    tails: dict[int, list[Any]] = {}
    ends: list[list[Any]] = []
    for launch, slot in zip(launches, slots or [Slot(0, (), 0)] * len(launches), strict=True):
        waits = tails.get(slot.track, []) + [node for n in slot.after for node in ends[n]]
        waits = list({int(node): node for node in waits}.values()) or start
        if not launch.is_empty:
            if branches:
                capture_after(stream, waits)
            launch.enqueue(stream, may_overlap=slot.track in tails and len(waits) == 1)
            waits = captured_last(stream)
        tails[slot.track] = waits
        ends.append(waits)
    if branches:
        capture_after(stream, list({int(n): n for tail in tails.values() for n in tail}.values()))
    return ends


class _Graph:
    def __init__(
        self,
        gpu: Gpu,
        graph: Any,
        launches: Sequence[_Launch],
        slots: Sequence[Slot],
        nodes: Sequence[Sequence[Any]],
    ) -> None:
        self._gpu, self._graph, self._launches, self._slots = gpu, graph, launches, slots
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        users = [(x, own[0]) for x, own in zip(launches, nodes, strict=True) if not x.is_empty]
        self._caller_tensors = list(
            dict.fromkeys(caller for x, _ in users for caller, _ in x.caller_tensors)
        )
        self._users = [
            (x, node, [self._caller_tensors.index(caller) for caller, _ in x.caller_tensors])
            for x, node in users
            if x.caller_tensors
        ]
        self._captured = tuple(caller.address for caller in self._caller_tensors)
        #: By the addresses that they point at, oldest first.
        self._copies: dict[tuple[int, ...], Any] = {}

    def __call__(self) -> None:
        stream = self._gpu.stream
        call(driver.cuCtxPushCurrent, self._gpu.context)  # A context manager costs a microsecond.
        try:
            if torch.cuda.is_current_stream_capturing():  # A graph cannot be launched into another.
                _capture(self._launches, self._slots, stream)
            else:
                addresses = tuple([caller.address for caller in self._caller_tensors])
                executable = self._copies.get(addresses)
                if executable is None:
                    executable = self._pointing_at(addresses)
                call(driver.cuGraphLaunch, executable, stream)
        finally:
            driver.cuCtxPopCurrent()

    def _pointing_at(self, addresses: tuple[int, ...]) -> Any:
        if len(self._copies) < _GRAPH_COPIES:
            old, executable = self._captured, call(driver.cuGraphInstantiate, self._graph, 0)
            weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False
        else:
            old = next(iter(self._copies))
            executable = self._copies.pop(old)
        moved = {n for n, address in enumerate(addresses) if address != old[n]}
        for launch, node, positions in self._users:
            if not moved.isdisjoint(positions):
                launch.update(executable, node)
        self._copies[addresses] = executable
        return executable
