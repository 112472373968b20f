"""Calls of the CUDA driver that need more than their arguments passed on."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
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
def _encoder() -> Any:
    """Called directly: cuda-bindings does not give the result the alignment that it must have."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


class TensorMap:
    """A TMA descriptor as the driver encodes it (`CUtensorMap`), to pass as a kernel parameter."""

    def __init__(self, dtype: str, window: TmaDescriptor, box: tuple[int, int, int]) -> None:
        swizzle, rows, columns = box
        memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
        self.parameter = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(memory, padding)
        kind = f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}"
        self._type = int(getattr(driver.CUtensorMapDataType, kind))
        self._shape = (ctypes.c_uint64 * 2)(window.columns, 0)
        self._layout = (
            self._shape,
            (ctypes.c_uint64 * 1)(window.columns * dtypes.ITEMSIZE[dtype]),
            (ctypes.c_uint32 * 2)(columns, rows),
            (ctypes.c_uint32 * 2)(1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            swizzle,
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def point_at(self, address: int, rows: int) -> None:
        self._shape[1] = rows
        status = _encoder()(self.parameter, self._type, 2, ctypes.c_void_p(address), *self._layout)
        if status:
            raise CudaError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
