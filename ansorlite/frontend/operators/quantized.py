"""Quantization, and products of 8-bit integers, each as ONNX defines it.

`frontend/narrow/products.py` later brings the products into the form that tensor cores take.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_shape
from ansorlite.frontend.folding import fold_constant, is_known, loaded_constant, value_of
from ansorlite.frontend.operators.products import matmul
from ansorlite.frontend.operators.shapes import reshaped, with_index
from ansorlite.frontend.operators.windows import conv
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.source import dtype_of
from ansorlite.ir import dtypes, quantization
from ansorlite.ir.define import equal, isnan, maximum, minimum, where
from ansorlite.ir.expr import Expr, Load, apply, cast, const, less
from ansorlite.ir.index import Ix, ceil_div
from ansorlite.ir.quantization import UNSIGNED_OFFSET, as_quantized, signed, unsigned
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor, compute, elementwise, materialize, reduce_over

#: Zero points so common that they are written into kernels. Others are loaded, as all scales are,
#: so that layers of one shape share a task.
_USUAL_ZEROS = 0, -UNSIGNED_OFFSET
_SMALLEST_SCALE = 2.0**-126  # Whose reciprocal is finite.


def element_type(number: int) -> str:
    """The name of an ONNX element type, which may be of less than a byte."""
    if number in onnx.helper.get_all_tensor_dtypes():
        name: str = onnx.helper.tensor_dtype_to_np_dtype(number).name
        if name in dtypes.SUB_BYTE:
            return name
    return dtype_of(number)


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, ready to broadcast: for the tensor, along an axis, or by blocks."""
    if parameter.size == 1:
        return parameter.reshape([])
    dim = x.dim(axis)
    if not block_size:
        return reshaped(parameter, [x.shape[dim], *[1] * (x.rank - 1 - dim)])
    if not demand_shape(
        parameter.shape, [*x.shape[:dim], ceil_div(x.shape[dim], block_size), *x.shape[dim + 1 :]]
    ):
        raise Error(f"{parameter!r} does not fit {x!r} in blocks of {block_size}")
    return compute(x.shape, lambda *i: parameter[with_index(i, dim, i[dim] // block_size)])


def loaded_scale(scale: Tensor) -> Tensor:
    return loaded_constant(value_of(scale)) if is_known(scale) else scale


def signed_zero_point(zero: Tensor | None, dtype: str) -> Tensor:
    """The zero point for values of this type, once those that are uint8 have been made int8."""
    offset = UNSIGNED_OFFSET * (dtype == "uint8")
    if zero is None:
        return compute([], lambda: const(-offset, "int8"))
    if not is_known(zero):
        return elementwise(signed, zero) if offset else zero
    values = value_of(zero).astype(dtypes.to_numpy(dtypes.SUB_BYTE.get(zero.dtype, zero.dtype)))
    if offset:
        values = (values.astype(np.int16) - offset).astype(np.int8)
    for usual in _USUAL_ZEROS:
        if (values.astype(np.float32) == usual).all():
            return compute([], lambda usual=usual: const(usual, "int8"))
    return loaded_constant(values)


def _signed_if_needed(steps: Expr) -> Expr:
    return signed(steps) if steps.dtype == "uint8" else steps


def _in_type(x: Tensor, dtype: str) -> Tensor:
    """A stage whose values already fit a type of less than a byte, as a tensor of that type."""
    return replace(x, dtype=dtype) if dtype in dtypes.SUB_BYTE else x


def _nearest_float(value: Expr, dtype: str, saturate: bool) -> Expr:
    if dtype in dtypes.FLOAT8:
        return quantization.saturate_to_float8(value, dtype) if saturate else cast(value, dtype)
    wide = cast(value, "float32")
    size = minimum(abs(wide), dtypes.limits(dtype)[1])
    gap = where(size < 2, 0.5, where(size < 4, 1.0, 2.0))  # Between the values of float4_e2m1fn.
    nearest = apply("round", size / gap) * where(wide < 0, -gap, gap)
    return cast(where(isnan(wide), 0, nearest), dtypes.SUB_BYTE[dtype])


def _saturate(value: Expr, zero: Expr, dtype: str) -> Expr:
    """NaN gives the lowest value."""
    (low, high), held = dtypes.limits(dtype), dtypes.SUB_BYTE.get(dtype, dtype)
    if dtypes.ITEMSIZE[held] < 4 and value.dtype != "float64":
        return cast(quantization.saturate(value, zero, low, high), held)
    shifted = apply("round", value) + cast(zero, "float32")
    return cast(where(shifted > low, minimum(shifted, high), low), held)


def convert(x: Tensor, dtype: str, saturate: bool = True) -> Tensor:
    """A cast, to any type that a file can name."""
    if dtype == x.dtype or not (dtype in dtypes.FLOAT8 or dtype in dtypes.SUB_BYTE):
        return x.astype(dtype)
    if "float" in dtype:
        return _in_type(elementwise(lambda v: _nearest_float(v, dtype, saturate), x), dtype)
    low, high = map(int, dtypes.limits(dtype))

    def wrap_around(value: Expr) -> Expr:
        """A float beyond the range is undefined, and gives 0 as in ONNX's own evaluator."""
        if value.dtype in dtypes.FLOATS:
            value = where((value > low - 1) & (value < high + 1), value, 0)
        wrapped = apply("bitwise_and", cast(value, "int32") - low, high - low) + low
        return cast(wrapped, dtypes.SUB_BYTE[dtype])

    return _in_type(elementwise(wrap_around, x), dtype)


def _is_exact(x: Tensor) -> bool:
    """Whether it is an input, a weight or just dequantized, and so may well lie on a tie.

    Those are divided by their scale. Any other value carries rounding errors already, and is
    multiplied by the reciprocal, which costs a tenth as much and may differ in the last bit.
    """
    source = x.sources[0] if x.is_view and x.sources else x
    return source.body is None or is_known(x) or as_quantized(source.body) is not None


def _reciprocal(scale: Tensor, x: Tensor) -> Tensor | None:
    if _is_exact(x) or not is_known(scale):
        return None
    values = value_of(scale).astype(np.float64)
    is_tame = ((np.abs(values) > 1e-30) & (np.abs(values) < 1e30)).all()
    return loaded_constant((1 / values).astype(np.float32)) if is_tame else None


@lowers("QuantizeLinear", since=23)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """A uint8 result is a stage over an int8 one, which is what products and dequantizing read."""
    dtype = element_type(output_dtype) if output_dtype else "uint8" if zero is None else zero.dtype
    real = dtype_of(precision) if precision else scale.dtype
    real = real if real in dtypes.FLOATS else "float64"
    inverse = _reciprocal(scale, x) if real in (scale.dtype, "float32") else None

    def element(value: Expr, step: Expr, origin: Expr) -> Expr:
        a, b = (cast(cast(each, real), dtypes.in_registers(real)) for each in (value, step))
        ratio = cast(a / b if inverse is None else a * step, real)
        if "float" in dtype:
            return _nearest_float(ratio + cast(origin, "float32"), dtype, bool(saturate))
        return _saturate(ratio, origin, "int8" if dtype == "uint8" else dtype)

    parameters = loaded_scale(scale) if inverse is None else inverse, signed_zero_point(zero, dtype)
    steps = elementwise(element, x, *(spread(p, x, axis, block_size) for p in parameters))
    if dtype == "uint8":
        return elementwise(unsigned, fold_constant(steps))
    return _in_type(steps, dtype)


@lowers("QuantizeLinear", since=10, passing_to=quantize)
@lowers("com.microsoft.QuantizeLinear", passing_to=quantize)
def early_quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, **options: Any) -> Tensor:
    """Before opset 23 nothing gives the division's type, and onnxruntime divides in fp32."""
    return quantize(x, scale.astype(dtypes.in_registers(scale.dtype)), zero, **options)


def _as_when_quantized(zero: Tensor, x: Tensor) -> Tensor:
    """The very zero point that quantized `x`, if it is equal. A kernel that does both drops it."""
    steps = _signed_if_needed(x[[0] * x.rank])
    body = steps.tensor.body if isinstance(steps, Load) else None
    found = None if body is None else quantization.as_saturated(body)
    if found is None or zero.value is None:
        return zero
    for load in loads_in(found[1]):
        if load.tensor.value is not None and np.array_equal(load.tensor.value, zero.value):
            return load.tensor
    return zero


@lowers("DequantizeLinear", since=10)
@lowers("com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    parameters = _as_when_quantized(signed_zero_point(zero, x.dtype), x), loaded_scale(scale)
    return elementwise(
        lambda steps, origin, step: cast(
            quantization.dequantize(_signed_if_needed(steps), origin, step), dtype
        ),
        x,
        *(spread(p, x, axis, block_size) for p in parameters),
    )


@lowers("DynamicQuantizeLinear", since=11)
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One kernel finds both ends of the range. Their readers work out the scale and zero point."""

    def reach(side: Ix) -> Expr:
        """How far the values go below zero, and then how far above."""
        farthest = reduce_over("max", x.shape, lambda *i: where(less(side, 1), -x[i], x[i]))
        result: Expr = maximum(farthest, 0)
        return result

    ends = materialize(compute([2], reach))
    scale = compute([], lambda: where(equal(width := ends[0] + ends[1], 0), 1, width / 255))
    lowest = const(-UNSIGNED_OFFSET, "int8")
    origin = compute([], lambda: _saturate(ends[0] / scale[()], lowest, "int8"))
    is_exact = _is_exact(x)

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        if is_exact:
            return _saturate(value / step, zero, "int8")
        return _saturate(value * (1 / maximum(step, _SMALLEST_SCALE)), zero, "int8")

    steps = elementwise(element, x, scale, origin)
    return elementwise(unsigned, steps), scale, elementwise(unsigned, origin)


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """Bytes less their zero point, as int32. The zero point comes from `signed_zero_point`."""
    if x.dtype not in dtypes.BYTES:
        raise Error(f"the operands must be 8-bit integers, not {x.dtype}")
    return elementwise(
        lambda v, origin: cast(_signed_if_needed(v), "int32") - cast(origin, "int32"), x, zero
    )


def by_row(parameter: Tensor, a: Tensor) -> Tensor:
    return spread(parameter, a, -2) if parameter.rank < 2 else parameter


def by_column(parameter: Tensor, b: Tensor) -> Tensor:
    return spread(parameter, b, -1) if parameter.rank < 2 else parameter


@lowers("MatMulInteger", since=10)
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left = _centred(a, by_row(signed_zero_point(a_zero, a.dtype), a))
    return matmul(left, _centred(b, by_column(signed_zero_point(b_zero, b.dtype), b)))


@lowers("ConvInteger", since=10, passing_to=conv)
def integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    image = _centred(x, spread(signed_zero_point(x_zero, x.dtype), x, 1))
    return conv(image, _centred(w, spread(signed_zero_point(w_zero, w.dtype), w, 0)), **window)


def scaled(sums: Tensor, scales: Sequence[Tensor], divisor: Tensor | None = None) -> Tensor:
    """Integer sums times the product of some scales, over another. All broadcast together."""

    def multiplier(first: Expr, *others: Expr) -> Expr:
        result = cast(first, "float32")
        for other in others[: len(scales) - 1]:
            result *= other
        return result if divisor is None else result / others[-1]

    factor = elementwise(multiplier, *scales, *([] if divisor is None else [divisor]))
    return elementwise(lambda total, by: cast(total, "float32") * by, sums, loaded_scale(factor))


def requantize(sums: Tensor, scales: Sequence[Tensor], scale: Tensor, zero: Tensor) -> Tensor:
    """Integer sums, whose unit is the product of `scales`, in units of `scale`."""
    ratios, dtype = scaled(sums, scales, scale.reshape([])), zero.dtype
    origin = signed_zero_point(zero, dtype).reshape([])
    if dtype in dtypes.FLOAT8:
        return convert(ratios, dtype)
    steps = elementwise(lambda ratio, start: _saturate(ratio, start, "int8"), ratios, origin)
    return elementwise(unsigned, steps) if dtype == "uint8" else steps


@lowers("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor,
) -> Tensor:  # fmt: skip
    scales = a_scale, b_scale, y_scale
    if not is_known(b) and all(
        is_known(x) and (x.size, x.dtype) == (1, "float32") for x in scales
    ):  # As in attention.
        real = matmul(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return early_quantize(real, y_scale, y_zero)
    sums = integer_matmul(a, b, a_zero, b_zero)
    return requantize(sums, [by_row(a_scale, a), by_column(b_scale, b)], y_scale, y_zero)


@lowers("QLinearConv", since=10, passing_to=conv)
def quantized_conv(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None, **window: Any,
) -> Tensor:  # fmt: skip
    sums = integer_conv(x, w, x_zero, w_zero, **window)
    scales = x_scale.reshape([]), spread(w_scale, sums, 1)
    return requantize(
        sums if bias is None else sums + spread(bias, sums, 1), scales, y_scale, y_zero
    )
