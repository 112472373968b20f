"""Calls of the CUDA driver that need more than their arguments passed on."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.plan.descriptor import TmaDescriptor

_TENSOR_MAP_BYTES = 128
_SUCCESS = driver.CUresult.CUDA_SUCCESS


class CudaError(Error):
    """The driver refused a call."""


def refusal(function: Any, status: Any) -> CudaError:
    return CudaError(f"{function.__name__} failed with {status.name}")


def call(function: Any, *arguments: Any) -> Any:
    answer = function(*arguments)
    if answer[0] != _SUCCESS:
        raise refusal(function, answer[0])
    return answer[1] if len(answer) == 2 else answer[1:]


def captured_last(stream: int) -> list[Any]:
    """The nodes that the next launch into a capturing stream would wait for."""
    nodes = call(driver.cuStreamGetCaptureInfo, stream)[3]
    return [driver.CUgraphNode(int(node)) for node in nodes or ()]


def capture_after(stream: int, nodes: Sequence[Any]) -> None:
    """Have the next launch into a capturing stream wait for these nodes and no others."""
    name = "cuStreamUpdateCaptureDependencies"
    update = getattr(driver, f"{name}_v2", None) or getattr(driver, name)  # CUDA 12, or 13.
    replacing = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    edges = [driver.CUgraphEdgeData() for _ in nodes]
    call(update, stream, list(nodes), edges, len(nodes), int(replacing))


@cache
def _library() -> Any:
    """For the calls that cuda-bindings cannot make: it misaligns a tensor map, and its older
    releases take no capture mode.
    """
    return ctypes.CDLL("libcuda.so.1")


@contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread allocate, and wait for another stream, while a capture is under way."""
    mode = ctypes.c_int(int(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def tensor_map_type(dtype: str) -> int:
    """TMA only moves bytes, and has one type for all that are a byte long."""
    name = "UINT8" if dtypes.ITEMSIZE[dtype] == 1 else dtype.upper()
    return int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"))


class TensorMap:
    """A TMA descriptor as the driver encodes it (`CUtensorMap`), to pass as a kernel parameter.

    The driver lists dimensions from the innermost.
    """

    def __init__(self, dtype: str, window: TmaDescriptor, box: tuple[int, ...]) -> None:
        (swizzle, *sides), rank = box, len(window.block)
        memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
        self.parameter = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(memory, padding)
        self._window, self._kind = window, (tensor_map_type(dtype), rank)
        self._shape: Any = (ctypes.c_uint64 * rank)()
        steps = (step * dtypes.ITEMSIZE[dtype] for step in window.strides[-2::-1])
        self._layout = (
            self._shape,
            (ctypes.c_uint64 * (rank - 1))(*steps),
            (ctypes.c_uint32 * rank)(*sides[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            swizzle,
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def point_at(self, address: int, rows: int) -> None:
        self._shape[:] = self._window.shape(rows)[::-1]
        encode = _library().cuTensorMapEncodeTiled
        if status := encode(self.parameter, *self._kind, ctypes.c_void_p(address), *self._layout):
            raise CudaError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
