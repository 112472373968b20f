"""Running a kernel's very source on the CPU, in Triton's interpreter, with every access checked.

The interpreter is completed through Triton's private names (3.6 to 3.8): it has no bounds checks,
no libdevice and no launch hints, and its narrow floats are wrong.
"""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from ansorlite.errors import WrongAnswer
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.index import highest
from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags
from ansorlite.runtime.build import TRITON_LOCK, jit_function
from ansorlite.runtime.device import (
    Indirect,
    Scratch,
    Work,
    allocator_on,
    arguments_of,
    grid_of,
    in_turn,
)
from ansorlite.runtime.frame import Frame, Number, Operand, current_tensor, current_value
from ansorlite.runtime.library import bind_library

#: The floats that the interpreter holds as their bits.
_AS_BITS = {
    tl.bfloat16: dtypes.to_numpy("bfloat16"),
    tl.float8e4nv: dtypes.to_numpy("float8_e4m3fn"),
    tl.float8e5: dtypes.to_numpy("float8_e5m2"),
}
_LIBDEVICE = {
    **{name: scalars.REAL[name] for name in ("pow", "expm1", "log1p", "tanh")},
    **{name: scalars.REAL[name] for name in scalars.TRIGONOMETRY},
    "rint": np.rint,
    "fmod": np.fmod,
}
_COMBINERS = {"maximum": np.maximum, "minimum": np.minimum, "multiply": np.multiply}

#: Told the tensor and the elements of every store.
Watcher = Callable[[torch.Tensor, np.ndarray[Any, Any]], None]


class Interpreter:
    where = torch.device("cpu")
    stream = 0
    capture = None
    allocator = staticmethod(allocator_on(where))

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
        values = arguments_of(spec, tensors, sizes, scratch)

        def run() -> None:
            """Of the programs that would exit early, only the first is run."""
            needed, _ = grid_of(spec, {name: current_value(x) for name, x in sizes.items()})
            interpret(spec, values, range(min(needed + spec.exits_early, highest(spec.grid[0]))))

        return run

    def record(
        self, runs: Sequence[Work], slots: Sequence[Slot] = (), frame: Frame | None = None
    ) -> Work:
        return in_turn([partial(_write_table, frame), *runs] if frame and frame.loaded else runs)


def _write_table(frame: Frame) -> None:
    assert frame.table is not None
    frame.table.cells[frame.span] = torch.tensor(frame.numbers[frame.span])


def interpret(
    spec: KernelSpec, values: Sequence[Any], tiles: Iterable[int], watcher: Watcher | None = None
) -> None:
    """Run every part of the given tiles."""
    tensors = [current_tensor(x.operand) for x in values if isinstance(x, Indirect)]
    values = [x.cell if isinstance(x, Indirect) else current_tensor(x) for x in values]
    tensors += [value for value in values if isinstance(value, torch.Tensor)]
    with TRITON_LOCK:
        kernel = _kernel(spec.source, spec.digest)
        with _patch_interpreter(kernel, _Memory(tensors, watcher)), np.errstate(all="ignore"):
            arguments = list(map(_argument, spec.arguments, values))
            builder = interpreter.interpreter_builder
            builder.set_grid_dim(2**31 - 1, spec.grid[1], 1)
            for tile in tiles:
                for part in range(spec.grid[1]):
                    builder.set_grid_idx(tile, part, 0)
                    kernel(*arguments)


_kernel = lru_cache(maxsize=256)(jit_function)


@lru_cache(maxsize=1024)
def _plain(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _argument(argument: Any, value: Any) -> Any:
    if argument.dtype in ("bool", "uint8") and argument.role == "tensor":
        value = value.view(torch.uint8)
    if window := argument.window:
        rows = window.rows or value.numel() // window.pitch
        dense = value.view(-1)[: rows * window.pitch].view(rows, *window.middle, window.columns)
        seen = dense.permute(window.permutation)
        value = TensorDescriptor.from_tensor(seen, list(window.block))
    elif argument.role == "size":
        value = current_value(value)
    return interpreter._implicit_cvt(value)


class _Memory:
    """The tensors that a kernel was given; each access must stay inside one of them."""

    def __init__(self, tensors: Sequence[torch.Tensor], watcher: Watcher | None) -> None:
        self._spans = [(t.data_ptr(), t.data_ptr() + t.nbytes, t) for t in tensors]
        self._watcher = watcher

    def _find(self, addresses: Any, action: str) -> tuple[torch.Tensor, Any]:
        """The tensor that holds them all, and how many bytes into it each lies."""
        low, high = int(addresses.min()), int(addresses.max())
        for start, end, tensor in self._spans:
            if start <= low and high < end:
                return tensor, (addresses - np.uint64(start)).view(np.int64)
        raise WrongAnswer(f"the kernel {action} outside its tensors")

    def load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        """Triton's own copies one element at a time, which takes several times as long."""
        kind, inside = pointers.get_element_ty(), _lanes(pointers, mask)
        values = np.empty(inside.shape, interpreter._get_np_dtype(kind))
        values[...] = 0 if other is None else other.data
        if (addresses := pointers.data[inside]).size:
            tensor, offsets = self._find(addresses, "reads")
            memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            elements = np.frombuffer(memory, values.dtype, tensor.nbytes // values.itemsize)
            values[inside] = elements.take(offsets // values.itemsize)
        return interpreter.TensorHandle(values, kind)

    def check_store(self, pointers: Any, mask: Any) -> None:
        if (addresses := pointers.data[_lanes(pointers, mask)]).size:
            tensor, offsets = self._find(addresses, "writes")
            if self._watcher is not None:
                self._watcher(tensor, offsets // tensor.element_size())


def _lanes(pointers: Any, mask: Any) -> Any:
    return np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)


def _numbers(handle: Any) -> Any:
    kind = _AS_BITS.get(handle.dtype.scalar)
    return handle.data if kind is None else handle.data.view(kind).astype(np.float32)


@cache
def _via_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        result = function(*(operand.handle.data for operand in operands))
        dtype = operands[0].dtype.scalar
        shape = np.broadcast_shapes(*([int(size) for size in x.shape] for x in operands))
        kind = tl.block_type(dtype, list(shape)) if shape else dtype
        return tl.tensor(interpreter.TensorHandle(result, dtype), kind)

    return call


@contextmanager
def _patch_interpreter(kernel: Any, memory: _Memory) -> Iterator[None]:
    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    binary_op, store = builder.binary_op, builder.create_masked_store
    cast, reduce, patch_tensor = (
        builder.cast_impl,
        interpreter.ReduceOps.apply_impl,
        interpreter._patch_lang_tensor,
    )

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        memory.check_store(pointers, mask)
        return store(pointers, value, mask, *rest)

    def exact_cast(source: Any, kind: Any, *_: Any) -> Any:
        if (narrow := _AS_BITS.get(kind.scalar)) is not None:
            values = _numbers(source)
            if narrow.itemsize == 1:  # The GPU saturates these.
                values = np.clip(values, *dtypes.limits(narrow.name))
            return handle(values.astype(narrow).view(f"u{narrow.itemsize}"), kind.scalar)
        if source.dtype.scalar in _AS_BITS:
            source = handle(_numbers(source), tl.float32)
        return cast(source, kind)

    def typed_op(left: Any, right: Any, op: Any) -> Any:
        result = binary_op(left, right, op)  # A comparison gets the type of its operands.
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(a: Any, b: Any, plus: Any, *_: Any) -> Any:
        real = np.float64 if plus.dtype.scalar == tl.int32 else np.float32
        left, right = (_numbers(operand).astype(real) for operand in (a, b))
        return handle((left @ right).astype(plus.data.dtype) + plus.data, plus.dtype.scalar)

    def quick_reduce(self: Any, operands: Any) -> Any:
        if (ufunc := _COMBINERS.get(self.combine_fn.fn.__name__)) is None:
            return reduce(self, operands)
        data = operands[0].handle.data
        return self.to_tensor(ufunc.reduce(data, self.axis, data.dtype), operands[0].dtype)

    def indexable(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda number: int(number.handle.data.item()))

    replacements = [
        (JITFunction, "__call__", lambda jitted, *a, **k: _plain(jitted.fn)(*a, **k)),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (builder, "create_masked_load", memory.load),
        (builder, "create_masked_store", checked_store),
        (builder, "cast_impl", exact_cast),
        (builder, "create_fp_to_fp", exact_cast),
        (builder, "create_maxnumf", lambda a, b: binary_op(a, b, np.fmax)),
        (builder, "binary_op", typed_op),
        (builder, "create_dot", dot),
        (interpreter.ReduceOps, "apply_impl", quick_reduce),
        (tl.extra.cuda, "gdc_wait", lambda: None),
        (tl.extra.cuda, "gdc_launch_dependents", lambda: None),
        (tl, "inline_asm_elementwise", lambda _, __, operands, *___: operands[0]),  # Only hints.
        *((libdevice, name, _via_numpy(function)) for name, function in _LIBDEVICE.items()),
    ]
    interpreter._patch_lang_tensor = indexable
    scopes = [interpreter._patch_lang(function) for function in (tl.sum.fn, kernel.fn)]
    interpreter._patch_lang_tensor = patch_tensor
    try:
        for owner, name, replacement in replacements:
            scopes[-1].set_attr(owner, name, replacement)
        yield
    finally:
        for scope in reversed(scopes):
            scope.restore()
