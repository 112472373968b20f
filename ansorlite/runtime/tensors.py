"""Moving data between NumPy and torch, which holds the memory that kernels work on."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.utils.dlpack import from_dlpack

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.graph import Buffer
from ansorlite.ir.index import Shape, evaluate
from ansorlite.plan.kernel import Packing
from ansorlite.plan.split_weights import LOW_SCALE, is_split

Array = np.ndarray[Any, Any]

_ALIGNMENT = 16  # Kernels are compiled for addresses that are multiples of this.
#: A kernel in flight may still write to the host's memory of a model that is gone, so it lingers.
_retired: deque[torch.Tensor] = deque(maxlen=256)


@cache
def torch_type(dtype: str) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype)
    return result


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def from_numpy(array: Array) -> torch.Tensor:
    """Shares memory where it can; the result is only ever read."""
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if min(array.strides, default=0) < 0:  # NumPy ignores the stride of a dimension of one.
        array = as_strided(array, strides=[abs(stride) for stride in array.strides])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype.name in dtypes.FLOAT8:
            return torch.from_numpy(array.view(np.uint8)).view(torch_type(array.dtype.name))
        return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.to_numpy("bfloat16"))
    if type_name(tensor) in dtypes.FLOAT8:
        return tensor.view(torch.uint8).numpy().view(dtypes.to_numpy(type_name(tensor)))
    return tensor.numpy()


def is_plain(value: Any, dtype: torch.dtype) -> TypeGuard[torch.Tensor]:
    return (
        type(value) is torch.Tensor
        and value.dtype is dtype
        and value.layout is torch.strided
        and not value.requires_grad
    )


def as_tensor(value: Any, name: str, dtype: str | None = None) -> torch.Tensor:
    """A caller's array as a tensor, of this type if one is given. It is never converted."""
    if is_plain(value, torch_type(dtype) if dtype else getattr(value, "dtype", torch.bool)):
        return value
    if isinstance(value, np.ndarray | np.generic):
        given = value.dtype.name
        tensor = from_numpy(np.asarray(value)) if given in dtypes.ALL else None
    elif hasattr(value, "__dlpack__"):
        tensor = value.detach() if isinstance(value, torch.Tensor) else from_dlpack(value)
        given = type_name(tensor)
        if tensor.layout != torch.strided:
            raise Error(f"{name!r} must be a dense tensor")
    else:
        raise Error(f"{name!r} must be a NumPy array or a tensor, not {type(value).__name__}")
    if tensor is None or given != (dtype or given):
        raise Error(f"{name!r} must have the type {dtype or 'of the output'}, not {given}")
    return tensor


def is_ready(tensor: torch.Tensor, where: torch.device) -> bool:
    """Whether a kernel can use the tensor as it lies in memory."""
    return (
        tensor.device == where
        and tensor.is_contiguous()
        and tensor.data_ptr() % _ALIGNMENT == 0
        and not tensor.is_neg()
    )


def ready(tensor: torch.Tensor, where: torch.device) -> torch.Tensor:
    """The tensor, or else a copy that a kernel can use."""
    if is_ready(tensor, where):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=where).copy_(tensor)


def host_zeros(owner: object, count: int, dtype: torch.dtype, where: torch.device) -> torch.Tensor:
    """Memory of the host, to which kernels on that device can write while its owner lives."""
    is_pinned = where.type == "cuda" and count > 0
    zeros = torch.zeros(count, dtype=dtype, device="cpu", pin_memory=is_pinned)
    if is_pinned:
        weakref.finalize(owner, _retired.append, zeros)
    return zeros


def pack_weight(weight: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    """A copy of a contiguous weight, in the order in which a kernel reads it."""
    if packing is not None:
        start = int(weight.storage_offset()) + packing.offset
        weight = weight.as_strided(packing.shape, packing.strides, start)
    copy = weight.clone(memory_format=torch.contiguous_format)
    if packing is None or not packing.tf32:
        return copy
    rounded = nearest_tf32(copy)
    if is_split(packing):
        rounded[1] = (copy[1] - rounded[1]) * LOW_SCALE
    return rounded


def nearest_tf32(x: torch.Tensor) -> torch.Tensor:
    """fp32 values, rounded to ten bits of mantissa. Those that would overflow stay as they are."""
    nearest = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.abs() < 3.4e38, nearest, x)


def wait_until_written(weight: torch.Tensor) -> torch.Tensor:
    """Synchronise on a weight, since a kernel under PDL reads it before its own wait."""
    if weight.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()
    return weight


def corner(whole: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The leading part of that shape, as a view. One of no elements may be of any shape."""
    return whole[tuple(map(slice, shape))] if all(shape) else whole.new_empty(shape)


def filled(buffer: Buffer, value: int) -> Array:
    """An array for a buffer of a fixed shape."""
    return np.full(concrete(buffer.shape, {}), value, dtypes.to_numpy(buffer.dtype))


def concrete(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(extent, sizes) for extent in shape)
