"""Quantization, and products of 8-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_equal, demand_shape
from ansorlite.frontend.folding import fold_constant
from ansorlite.frontend.operators.products import matmul
from ansorlite.frontend.operators.shapes import move_dim, reshaped, with_index
from ansorlite.frontend.operators.windows import conv
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.source import dtype_of
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, maximum, minimum, where
from ansorlite.ir.expr import Expr, apply, cast, const
from ansorlite.ir.index import Ix, ceil_div, product
from ansorlite.ir.tensor import Tensor, compute, elementwise, materialize

#: Differences of 8-bit integers are exact in fp16, and this many of their products in an fp32 sum.
_EXACT_TERMS = 2**24 // 255**2
#: With fewer to a run, storing the partial sums costs more than tensor cores save.
_FEWEST_TERMS = 32


def _spread(parameter: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, ready to broadcast: for the tensor, along an axis, or by blocks."""
    if parameter is None:
        return compute([], lambda: const(0, "int32"))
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


def _saturate(value: Expr, zero: Expr, dtype: str) -> Expr:
    """NaN gives the lowest value."""
    low, high = dtypes.limits(dtype)
    shifted = apply("round", value) + cast(zero, "float32")
    return cast(where(shifted > low, minimum(shifted, high), low), dtype)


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
    dtype = dtype_of(output_dtype) if output_dtype else "uint8" if zero is None else zero.dtype
    real = dtype_of(precision) if precision else scale.dtype
    real = real if real in dtypes.FLOATS else "float64"

    def element(value: Expr, step: Expr, origin: Expr) -> Expr:
        a, b = (cast(cast(each, real), dtypes.in_registers(real)) for each in (value, step))
        return _saturate(cast(a / b, real), origin, dtype)

    return elementwise(element, x, *(_spread(p, x, axis, block_size) for p in (scale, zero)))


@lowers("QuantizeLinear", since=10, passing_to=quantize)
def early_quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, **options: Any) -> Tensor:
    """Before opset 23 nothing gives the division's type, and onnxruntime divides in fp32."""
    return quantize(x, scale.astype(dtypes.in_registers(scale.dtype)), zero, **options)


@lowers("DequantizeLinear", since=10)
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
    return elementwise(
        lambda value, step, origin: cast(
            cast(cast(value, "int32") - origin, "float32") * step, dtype
        ),
        x,
        *(_spread(p, x, axis, block_size) for p in (scale, zero)),
    )


@lowers("DynamicQuantizeLinear", since=11)
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = materialize(x)
    low, high = materialize(minimum(x.reduce("min"), 0)), materialize(maximum(x.max(), 0))
    scale = materialize(elementwise(lambda a, b: where(equal(a, b), 1, (b - a) / 255), low, high))
    zero = materialize(
        elementwise(lambda a, step: _saturate(-a / step, const(0, "uint8"), "uint8"), low, scale)
    )
    return quantize(x, scale, zero), scale, zero


def _run_length(depth: Ix, taps: Ix = 1) -> int | None:
    """Into runs of how many channels a product is cut for tensor cores, if it can be."""
    if not isinstance(depth, int) or not isinstance(taps, int):
        return None
    length = max((n for n in range(1, _EXACT_TERMS // taps + 1) if depth % n == 0), default=0)
    return length if depth and (length == depth or length * taps >= _FEWEST_TERMS) else None


def _subtract_zero_point(x: Tensor, zero: Tensor, dtype: str) -> Tensor:
    if x.dtype not in ("int8", "uint8"):
        raise Error(f"the operands must be 8-bit integers, not {x.dtype}")
    return fold_constant(
        elementwise(lambda v, origin: cast(cast(v, "int32") - origin, dtype), x, zero)
    )


def _by_row(parameter: Tensor | None, a: Tensor) -> Tensor:
    return _spread(parameter, a, -2) if parameter is None or parameter.rank < 2 else parameter


def _by_column(parameter: Tensor | None, b: Tensor) -> Tensor:
    return _spread(parameter, b, -1) if parameter is None or parameter.rank < 2 else parameter


@lowers("MatMulInteger", since=10)
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    depth = a.shape[-1]
    demand_equal(depth, b.shape[-min(b.rank, 2)])
    run = _run_length(depth) if min(a.rank, b.rank) > 1 else None
    dtype = "int32" if run is None else "float16"
    a, b = (
        _subtract_zero_point(a, _by_row(a_zero, a), dtype),
        _subtract_zero_point(b, _by_column(b_zero, b), dtype),
    )
    if run is None:
        return matmul(a, b)
    left = move_dim(a.reshape([*a.shape[:-1], depth // run, run]), -2, -3)
    right = b.reshape([*b.shape[:-2], depth // run, run, b.shape[-1]])
    return _whole(matmul(left, right), depth != run).sum(-3)


def _whole(sums: Tensor, are_partial: bool) -> Tensor:
    """Exact sums as integers. The cast is in their own stage, so no float is ever stored."""
    assert sums.body is not None
    whole = Tensor("t", sums.shape, "int32", sums.axes, cast(sums.body, "int32"))
    return materialize(whole) if are_partial else whole


@lowers("ConvInteger", since=10, passing_to=conv)
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Tensor:
    filters, depth, *kernel = w.shape
    run = _run_length(depth, product(kernel))
    dtype = "int32" if run is None else "float16"
    x, w = (
        _subtract_zero_point(x, _spread(x_zero, x, 1), dtype),
        _subtract_zero_point(w, _spread(w_zero, w, 0), dtype),
    )
    if run is None or not isinstance(depth, int):
        return conv(x, w, group=group, **window)
    runs, share = depth // run, filters // group  # Each run of channels becomes a group.
    cut = move_dim(reshaped(w, [group, share, runs, run, *kernel]), 2, 1).reshape(
        [filters * runs, run, *kernel]
    )
    sums = _whole(conv(x, cut, group=group * runs, **window), runs != 1)
    batch, _, *image = sums.shape
    return (
        sums.reshape([batch, group, runs, share, *image]).sum(2).reshape([batch, filters, *image])
    )


def _requantize(sums: Tensor, scales: Sequence[Tensor], zero: Tensor) -> Tensor:
    def element(total: Expr, a: Expr, b: Expr, step: Expr, origin: Expr) -> Expr:
        return _saturate(cast(total, "float32") * (a * b / step), origin, zero.dtype)

    return elementwise(element, sums, *scales, _spread(zero, sums, -2))


@lowers("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor,
) -> Tensor:  # fmt: skip
    scales = _by_row(a_scale, a), _by_column(b_scale, b), y_scale.reshape([])
    return _requantize(integer_matmul(a, b, a_zero, b_zero), scales, y_zero.reshape([]))


@lowers("QLinearConv", since=10, passing_to=conv)
def quantized_conv(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None, **window: Any,
) -> Tensor:  # fmt: skip
    sums = integer_conv(x, w, x_zero, w_zero, **window)
    scales = x_scale.reshape([]), _spread(w_scale, sums, 1), y_scale.reshape([])
    return _requantize(sums + _spread(bias, sums, 1), scales, y_zero.reshape([]))
