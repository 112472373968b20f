"""Calling cuBLAS and cuDNN through torch. On the CPU, torch's own code takes their place."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from ansorlite.errors import Error
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.library import CUBLAS, LibraryCall, View
from ansorlite.runtime.device import Device, Scratch, Work
from ansorlite.runtime.frame import Frame, Number, Operand, Varying, current_tensor
from ansorlite.runtime.tensors import torch_type

#: By the operands' type. torch keeps these for the whole process, where anyone may change them.
_MATMUL_SETTINGS: dict[str, dict[str, object]] = {
    "float16": {"allow_fp16_reduced_precision_reduction": False, "allow_fp16_accumulation": False},
    "bfloat16": {"allow_bf16_reduced_precision_reduction": False},
    "tf32": {"fp32_precision": "tf32"},
    "float32": {"fp32_precision": "ieee"},
    "float64": {},
}
_SETTINGS_LOCK = threading.Lock()


class LibraryError(Error):
    """The library refused a call."""


def bind_library(
    device: Device,
    spec: KernelSpec,
    binary: Binary | None,
    tensors: Sequence[Operand],
    sizes: Mapping[str, Number],
    scratch: Scratch,
) -> Work:
    """The call, and then the kernel that does the rest, if there is one.

    It is made anew at each run and not from a graph, since torch owns the libraries' workspaces.
    """
    call, count, frame = spec.library, len(spec.packings), Frame()
    assert call is not None
    dtype = torch_type(call.dtype)

    def alone() -> None:
        compute(call, tensors, current_tensor(tensors[count]).view(call.shape))

    if not spec.arguments:
        return alone
    with_product = [*tensors[:count], Varying(frame, math.prod(call.shape), 0), *tensors[count:]]
    rest = device.bind(replace(spec, library=None), binary, with_product, sizes, scratch)

    def both() -> None:
        result = torch.empty(call.shape, dtype=dtype, device=device.where)
        compute(call, tensors, result)
        frame.tensors, frame.numbers = [result], (result.data_ptr(),)
        rest()
        frame.tensors = ()

    return both


def compute(call: LibraryCall, inputs: Sequence[Operand], out: torch.Tensor) -> None:
    dtype = torch_type("float32" if call.operand_type == "tf32" else call.operand_type)
    operands = [
        _strided_view(current_tensor(inputs[view.slot]), view).to(dtype) for view in call.operands
    ]
    try:
        (_multiply if call.name == CUBLAS else _convolve)(call, out, *operands)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LibraryError(f"{call.name} failed: {error}") from error


def _strided_view(tensor: torch.Tensor, view: View) -> torch.Tensor:
    start = int(tensor.storage_offset()) + view.offset
    return tensor.as_strided(view.extents, view.strides, start).reshape(view.shape)


def _multiply(
    call: LibraryCall, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor
) -> None:
    if not out.is_cuda:
        out.copy_(sum(bias, start=a.double() @ b.double().mT))
        return
    with _settings(_MATMUL_SETTINGS[call.operand_type]):
        if bias:
            torch.addmm(bias[0], a[0], b[0].T, out=out[0])
        elif out.dtype == a.dtype:
            torch.bmm(a, b.mT, out=out)
        else:
            torch.bmm(a, b.mT, out_dtype=out.dtype, out=out)


def _convolve(call: LibraryCall, out: torch.Tensor, *operands: torch.Tensor) -> None:
    out, x, w = (tensor.contiguous().movedim(-1, 1) for tensor in (out, *operands))
    if not out.is_cuda:
        plain = torch.conv2d if len(call.strides) == 2 else torch.conv3d
        how = call.strides, call.padding, call.dilations, call.groups
        out.copy_(plain(x.double(), w.double(), None, *how))
        return
    how = call.padding, call.strides, call.dilations, call.groups
    # Timing its algorithms would let cuDNN give other bits in another process.
    choice = {"benchmark": False, "deterministic": True, "allow_tf32": call.operand_type == "tf32"}
    torch.ops.aten.cudnn_convolution.out(x, w, *how, **choice, out=out)


def ieee_products() -> AbstractContextManager[None]:
    """Inside it, torch multiplies fp32 matrices in fp32, whatever the program has asked for."""
    return _settings(_MATMUL_SETTINGS["float32"])


@contextmanager
def _settings(wanted: Mapping[str, object]) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with _SETTINGS_LOCK:
        others = {name: was for name in wanted if (was := getattr(matmul, name)) != wanted[name]}
        try:
            for name in others:
                setattr(matmul, name, wanted[name])
            yield
        finally:
            for name, was in others.items():
                setattr(matmul, name, was)
