"""Launching cubins through the CUDA driver, alone or as CUDA graphs."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from ansorlite.errors import Error
from ansorlite.plan.kernel import ENTRY, Binary, KernelSpec, Window
from ansorlite.plan.target import TARGETS, Target
from ansorlite.runtime.device import Run, Scratch, arguments_of, grid_of

_ELEMENT_TYPES = {
    torch.float16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.bfloat16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float32: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    torch.float64: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
}
_TENSOR_MAP_BYTES = 128
_TRITON_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters.


class CudaError(Error):
    """The driver refused a call."""


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@cache
def gpu(number: int) -> Gpu:
    return Gpu(number)


class Gpu:
    def __init__(self, number: int) -> None:
        self.where = torch.device("cuda", number)
        self.target = _target(number)
        self._recording = torch.cuda.Stream(self.where)
        self._recording_lock = threading.Lock()
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, number))
        self._functions: weakref.WeakKeyDictionary[Binary, _Function] = weakref.WeakKeyDictionary()

    @contextmanager
    def current(self) -> Iterator[None]:
        """The driver works on the calling thread's context, which may be another GPU's or none."""
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @property
    def stream(self) -> int:
        return int(torch._C._cuda_getCurrentRawStream(self.where.index))

    def function(self, binary: Binary) -> _Function:
        """The loaded code, which stays for as long as the binary or a launch of it lives."""
        function = self._functions.get(binary)
        if function is None:
            with self.current():
                function = self._functions[binary] = _Function(binary)
        return function

    def bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        tensors: Sequence[torch.Tensor],
        sizes: Mapping[str, int],
        scratch: Scratch,
    ) -> Run:
        assert binary is not None
        values = arguments_of(spec, tensors, sizes, scratch)
        return _Launch(self, spec, binary, values, grid_of(spec, sizes))

    def record(self, runs: Sequence[Run]) -> Run:
        stream, mode = self._recording.cuda_stream, driver.CUstreamCaptureMode
        with self._recording_lock, self.current(), torch.cuda.stream(self._recording):
            _call(driver.cuStreamBeginCapture, stream, mode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for run in runs:
                    run()
            finally:
                graph = _call(driver.cuStreamEndCapture, stream)
            executable = _call(driver.cuGraphInstantiate, graph, 0)
            _call(driver.cuGraphDestroy, graph)
        return _Graph(self, executable, runs)


def _target(number: int) -> Target:
    """Peaks cannot be queried; an unknown card borrows those of its nearest relative."""
    card = torch.cuda.get_device_properties(number)
    arch, count = card.major * 10 + card.minor, card.multi_processor_count
    opt_in = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    relative = min(TARGETS.values(), key=lambda t: (t.name != card.name, abs(t.arch - arch)))
    return replace(
        relative,
        name=card.name,
        arch=arch,
        multiprocessors=count,
        shared_memory=_call(driver.cuDeviceGetAttribute, opt_in, _call(driver.cuDeviceGet, number)),
        l2_bytes=card.L2_cache_size,
        tensor_tflops=relative.tensor_tflops * count / relative.multiprocessors,
    )


class _Function:
    def __init__(self, binary: Binary) -> None:
        module = _call(driver.cuModuleLoadData, binary.cubin)
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
        self.handle = _call(driver.cuModuleGetFunction, module, ENTRY.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, self.handle, limit, binary.shared_memory)


@cache
def _encoder() -> Any:
    """Called directly: cuda-bindings does not give the result the alignment that it must have."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


def _tensor_map(tensor: torch.Tensor, window: Window, box: tuple[int, int, int]) -> Any:
    swizzle, rows, columns = box
    memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    padding = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
    tensor_map = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(memory, padding)
    status = _encoder()(
        tensor_map,
        int(_ELEMENT_TYPES[tensor.dtype]),
        2,
        ctypes.c_void_p(tensor.data_ptr()),
        (ctypes.c_uint64 * 2)(window.columns, window.rows),
        (ctypes.c_uint64 * 1)(window.columns * tensor.element_size()),
        (ctypes.c_uint32 * 2)(columns, rows),
        (ctypes.c_uint32 * 2)(1, 1),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        swizzle,
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise CudaError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
    return tensor_map


class _Launch:
    """Holds on to its code and its tensors, whose addresses it has handed to the driver."""

    def __init__(
        self, gpu: Gpu, spec: KernelSpec, binary: Binary, values: list[Any], grid: tuple[int, int]
    ) -> None:
        self._gpu, self._values, self._function = gpu, values, gpu.function(binary)
        self._parameters: list[Any] = []
        boxes = iter(binary.boxes)
        for argument, value in zip(spec.arguments, values, strict=True):
            if window := argument.window:
                with gpu.current():
                    self._parameters.append(_tensor_map(value, window, next(boxes)))
                numbers = [window.rows, window.columns, window.columns, 1]
            else:
                numbers = [value if argument.role == "size" else value.data_ptr()]
            # The driver reads as many low bytes as each parameter has.
            self._parameters += map(ctypes.c_uint64, numbers)
        self._parameters += [ctypes.c_uint64(0) for _ in range(_TRITON_SCRATCH_POINTERS)]
        addresses = list(map(ctypes.addressof, self._parameters))
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes = binary.shared_memory
        if spec.overlapped:
            overlap, kinds = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def __call__(self) -> None:
        if self._config.gridDimX:
            self._config.hStream = self._gpu.stream
            parameters = ctypes.addressof(self._addresses)
            with self._gpu.current():
                _call(driver.cuLaunchKernelEx, self._config, self._function.handle, parameters, 0)


class _Graph:
    def __init__(self, gpu: Gpu, executable: Any, runs: Sequence[Run]) -> None:
        self._gpu, self._executable, self._runs = gpu, executable, runs
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False

    def __call__(self) -> None:
        if torch.cuda.is_current_stream_capturing():  # A graph cannot be launched into another.
            for run in self._runs:
                run()
        else:
            with self._gpu.current():
                _call(driver.cuGraphLaunch, self._executable, self._gpu.stream)
