"""Launching cubins through the CUDA driver, alone or as CUDA graphs."""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from operator import itemgetter
from typing import Any, cast

import torch
from cuda.bindings import driver

from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import ENTRY, Binary, KernelSpec, TmaDescriptor
from ansorlite.plan.launching import PLAIN, LaunchFlags
from ansorlite.plan.occupancy_cap import crowding_out, padded_bytes
from ansorlite.plan.target import Target, peaks_of
from ansorlite.runtime.device import (
    Allocator,
    Indirect,
    Scratch,
    Work,
    allocator_on,
    arguments_of,
    in_turn,
    launched_tiles,
)
from ansorlite.runtime.driver import TensorMap, call, capture_after, captured_last
from ansorlite.runtime.frame import (
    Frame,
    Number,
    Operand,
    Variable,
    Varying,
    address_of,
    current_value,
)
from ansorlite.runtime.library import bind_library

_TRITON_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.
#: A loop that keeps its last result, or fills two input buffers in turn, alternates between a few
#: sets of addresses. Each gets its own copy of the graph, which then needs no updating.
_GRAPH_COPIES = 4
_ALLOCATE_HERE: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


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
            self.recording = int(call(driver.cuStreamCreate, int(flags)))
        self.recording_lock = threading.Lock()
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

    @property
    def allocator(self) -> Allocator:
        """Inductor's skips torch's dispatcher and is quicker, but serves only the current GPU."""
        if torch._C._cuda_getDevice() == self._number:
            return _ALLOCATE_HERE
        return allocator_on(self.where)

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
        sizes: Mapping[str, Number],
        scratch: Scratch,
        flags: LaunchFlags = PLAIN,
    ) -> Work:
        if spec.library:
            return bind_library(self, spec, binary, tensors, sizes, scratch)
        assert binary is not None
        values = arguments_of(spec, tensors, sizes, scratch)
        return _Launch(self, spec, binary, values, launched_tiles(spec, sizes), flags)

    def record(
        self, runs: Sequence[Work], slots: Sequence[Slot] = (), frame: Frame | None = None
    ) -> Work:
        writer = _TableWriter(self, frame) if frame and frame.loaded else None
        if not runs or not all(map(_is_kernel, runs)):  # Libraries are called between graphs.
            parts: list[Work] = [writer] if writer else []
            for is_kernel, group in itertools.groupby(runs, _is_kernel):
                alike = list(group)
                parts += [self.record(alike)] if is_kernel else alike
            return in_turn(parts)
        return _Graph(self, cast(Sequence[_Launch], runs), slots, writer)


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
        tiles: Number,
        flags: LaunchFlags,
    ) -> None:
        self._gpu, self._values, self._function = gpu, values, gpu.function(binary)
        self._binary, self._tiles, self._parts = binary, tiles, spec.grid[1]
        self._overlapped, self._is_capped = spec.overlapped, flags.spaced and spec.overlapped
        self.is_empty = tiles == 0
        self._parameters: list[Any] = []
        #: Each number that it takes by value and that can change, and what puts it in its place.
        self._variables: list[tuple[Callable[..., None], tuple[Number, ...]]] = []
        boxes = iter(binary.boxes)
        for argument, value in zip(spec.arguments, values, strict=True):
            if window := argument.window:
                tensor_map = TensorMap(argument.dtype, window, next(boxes))
                rows, columns = _rows(window, value), window.columns
                self._parameters.append(tensor_map.parameter)
                self._set(tensor_map.point_at, address_of(value), rows)
                numbers = [rows, columns, columns, 1]
            elif argument.is_number:
                numbers = [value]
            else:
                numbers = [address_of(value.cell if isinstance(value, Indirect) else value)]
            for number in numbers:  # The driver reads as many low bytes as each parameter has.
                self._parameters.append(parameter := ctypes.c_uint64())
                self._set(partial(setattr, parameter, "value"), number)
        self._parameters += [ctypes.c_uint64(0) for _ in range(_TRITON_SCRATCH_POINTERS)]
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


def _rows(window: TmaDescriptor, operand: Operand) -> Number:
    if window.rows:
        return window.rows
    if isinstance(operand, Varying):
        return operand.frame.number(operand.size // window.columns)
    return operand.numel() // window.columns


class _TableWriter:
    """Writes a frame's numbers to its table in stream order, unless they are already there."""

    def __init__(self, gpu: Gpu, frame: Frame) -> None:
        assert frame.table is not None
        self._gpu, self._frame, self._table, self._span = gpu, frame, frame.table, frame.span
        cells = frame.table.cells[frame.span]
        self._pack, self._host = (
            struct.Struct(f"{len(cells)}q").pack_into,
            (ctypes.c_uint32 * (2 * len(cells)))(),
        )
        self._copy = cells.data_ptr(), ctypes.addressof(self._host), cells.nbytes

    def __call__(self) -> None:
        with self._gpu.current():
            (self.enqueue if self._gpu.capture is None else self.capture)(self._gpu.stream)

    def enqueue(self, stream: int) -> None:
        """The driver has read pageable memory by the time that the call returns."""
        table, numbers = self._table, self._frame.numbers[self._span]
        if (wanted := (self._span.start, numbers)) != table.written or table.is_shared:
            self._pack(self._host, 0, *numbers)
            call(driver.cuMemcpyHtoDAsync, *self._copy, stream)
            table.written = wanted

    def capture(self, stream: int) -> None:
        """A captured copy would read the host's memory at each replay, so the values go inline."""
        self._table.is_shared = True
        self._pack(self._host, 0, *self._frame.numbers[self._span])
        for number, word in enumerate(self._host):
            call(driver.cuMemsetD32Async, self._copy[0] + 4 * number, word, 1, stream)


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
    """Recorded launches. What they take by value is the key to a few instances of the graph."""

    def __init__(
        self,
        gpu: Gpu,
        launches: Sequence[_Launch],
        slots: Sequence[Slot],
        writer: _TableWriter | None,
    ) -> None:
        self._gpu, self._launches, self._slots, self._writer = gpu, launches, slots, writer
        variables = [x for launch in launches if not launch.is_empty for x in launch.variables]
        self._frame = variables[0].frame if variables else Frame()
        self._positions = sorted({variable.position for variable in variables})
        self._key_of: Callable[[Any], Any]
        self._key_of = itemgetter(*self._positions) if variables else itemgetter(slice(0))
        self._graph: Any = None
        self._context = int(gpu.context)
        #: Each with the frame's numbers as its nodes have them, oldest first.
        self._copies: dict[Any, tuple[Any, tuple[int, ...]]] = {}
        if not variables:
            with gpu.current():
                self._record()

    def __call__(self) -> None:
        stream = self._gpu.stream
        if is_elsewhere := int(driver.cuCtxGetCurrent()[1] or 0) != self._context:
            call(driver.cuCtxPushCurrent, self._gpu.context)  # `current` costs two microseconds.
        try:
            if torch.cuda.is_current_stream_capturing():  # A graph cannot be launched into another.
                if self._writer is not None:
                    self._writer.capture(stream)
                _capture(self._launches, self._slots, stream)
            else:
                key = self._key_of(self._frame.numbers)
                executable, _ = self._copies.get(key) or self._copy_for(key)
                if self._writer is not None:
                    self._writer.enqueue(stream)
                call(driver.cuGraphLaunch, executable, stream)
        finally:
            if is_elsewhere:
                driver.cuCtxPopCurrent()

    def _record(self) -> None:
        """With variables, this is left to the first run, when the frame holds real numbers."""
        stream, mode = self._gpu.recording, driver.CUstreamCaptureMode
        with self._gpu.recording_lock:
            call(driver.cuStreamBeginCapture, stream, mode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                nodes = _capture(self._launches, self._slots, stream)
            finally:
                graph = call(driver.cuStreamEndCapture, stream)
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        self._users = [
            (launch, own[0], positions)
            for launch, own in zip(self._launches, nodes, strict=True)
            if not launch.is_empty and (positions := [x.position for x in launch.variables])
        ]
        self._graph, self._recorded = graph, self._frame.numbers

    def _copy_for(self, key: Any) -> tuple[Any, tuple[int, ...]]:
        if self._graph is None:
            self._record()
        if len(self._copies) < _GRAPH_COPIES:
            executable, old = call(driver.cuGraphInstantiate, self._graph, 0), self._recorded
            weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False
        else:
            executable, old = self._copies.pop(next(iter(self._copies)))
        numbers = self._frame.numbers
        changed = {n for n in self._positions if numbers[n] != old[n]}
        for launch, node, positions in self._users:
            if not changed.isdisjoint(positions):
                launch.update(executable, node)
        return self._copies.setdefault(key, (executable, numbers))
