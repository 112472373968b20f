"""onnxruntime's own operators on 8-bit tensors, which its quantizers and its optimizer write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.operators import arithmetic, fused, recurrent, reductions, windows
from ansorlite.frontend.operators.products import transpose_matrices
from ansorlite.frontend.operators.quantized import (
    by_column,
    by_row,
    dequantize,
    early_quantize,
    integer_matmul,
    quantize_by_range,
    quantized_conv,
    requantize,
    scaled,
)
from ansorlite.frontend.operators.shapes import move_dim
from ansorlite.frontend.operators.slicing import concat
from ansorlite.frontend.registry import lowers
from ansorlite.ir import quantization
from ansorlite.ir.define import sigmoid, where
from ansorlite.ir.expr import apply, const
from ansorlite.ir.tensor import Tensor, compute, elementwise

Maybe = Tensor | None


def _like(x: Tensor, y: Tensor, scale: Tensor, zero: Maybe) -> Tensor:
    """`y` quantized to the type of `x`."""
    origin = compute([], lambda: const(0, x.dtype)) if zero is None else zero
    return early_quantize(y, scale, origin)


def _on_images(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return move_dim(function(move_dim(x, -1, 1)), 1, -1) if channels_last else function(x)


@lowers("com.microsoft.QLinearAdd")
def quantized_add(
    a: Tensor, a_scale: Tensor, a_zero: Maybe, b: Tensor, b_scale: Tensor, b_zero: Maybe,
    scale: Tensor, zero: Maybe = None,
) -> Tensor:  # fmt: skip
    return _like(a, dequantize(a, a_scale, a_zero) + dequantize(b, b_scale, b_zero), scale, zero)


@lowers("com.microsoft.QLinearMul")
def quantized_multiply(
    a: Tensor, a_scale: Tensor, a_zero: Maybe, b: Tensor, b_scale: Tensor, b_zero: Maybe,
    scale: Tensor, zero: Maybe = None,
) -> Tensor:  # fmt: skip
    return _like(a, dequantize(a, a_scale, a_zero) * dequantize(b, b_scale, b_zero), scale, zero)


@lowers("com.microsoft.QLinearWhere")
def quantized_where(
    condition: Tensor, a: Tensor, a_scale: Tensor, a_zero: Tensor,
    b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor,
) -> Tensor:  # fmt: skip
    chosen = where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _like(a, chosen, scale, zero)


@lowers("com.microsoft.QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise Error("each piece must come with a scale and a zero point")
    pieces = (dequantize(*triples[first : first + 3]) for first in range(0, len(triples), 3))
    return early_quantize(concat(*pieces, axis=axis), scale, zero)


@lowers("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Maybe, scale: Tensor, zero: Maybe = None
) -> Tensor:
    return _like(x, sigmoid(dequantize(x, x_scale, x_zero)), scale, zero)


@lowers("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Maybe, scale: Tensor, zero: Maybe = None,
    *, alpha: float = 0.01,
) -> Tensor:  # fmt: skip
    return _like(x, arithmetic.leaky_relu(dequantize(x, x_scale, x_zero), alpha=alpha), scale, zero)


@lowers("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    x: Tensor, x_scale: Tensor, x_zero: Maybe, scale: Tensor, zero: Tensor,
    *, opset: int, axis: int = -1,
) -> Tensor:  # fmt: skip
    """onnxruntime multiplies by the whole part of the scale's reciprocal."""
    softmax = reductions.softmax_along if opset >= 13 else reductions.softmax_from
    step = elementwise(lambda given: 1 / apply("floor", 1 / given), scale)
    return _like(x, softmax(dequantize(x, x_scale, x_zero), axis=axis), step, zero)


@lowers("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor,
    *, channels_last: int = 0,
) -> Tensor:  # fmt: skip
    real = dequantize(x, x_scale, x_zero)
    return _like(x, _on_images(reductions.global_average_pool, real, channels_last), scale, zero)


@lowers("com.microsoft.QLinearAveragePool", passing_to=windows.average_pool)
def quantized_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Maybe, scale: Tensor, zero: Maybe = None,
    *, channels_last: int = 0, **window: Any,
) -> Tensor:  # fmt: skip
    real = dequantize(x, x_scale, x_zero)
    overhang_counts = window.get("ceil_mode") and window.get("count_include_pad")
    pool = windows.whole_window_means if overhang_counts else windows.average_pool
    means = _on_images(lambda image: pool(image, **window), real, channels_last)
    return _like(x, means, scale, zero)


@lowers("com.microsoft.QLinearConv", passing_to=windows.conv)
def quantized_conv_in_any_layout(
    x: Tensor, *others: Any, channels_last: int = 0, **window: Any
) -> Tensor:
    return _on_images(lambda image: quantized_conv(image, *others, **window), x, channels_last)


@lowers("com.microsoft.QGemm")
def quantized_gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    bias: Maybe = None, scale: Maybe = None, zero: Maybe = None,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0,  # noqa: N803
) -> Tensor:  # fmt: skip
    a, b = transpose_matrices(a) if transA else a, transpose_matrices(b) if transB else b
    sums = integer_matmul(a, b, a_zero, b_zero)
    sums = sums if bias is None else sums + bias
    scales = a_scale.reshape([]) * alpha, by_column(b_scale, b)
    if scale is None or zero is None:
        return scaled(sums, scales)
    return requantize(sums, scales, scale, zero)


@lowers("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Maybe = None, b_zero: Maybe = None, bias: Maybe = None,
) -> Tensor:  # fmt: skip
    y = scaled(integer_matmul(a, b, a_zero, b_zero), [by_row(a_scale, a), by_column(b_scale, b)])
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Maybe = None, bias: Maybe = None
) -> Tensor:
    steps, scale, zero = quantize_by_range(a)
    return integer_matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@lowers("com.microsoft.QAttention", passing_to=fused.attend_to_projections)
def quantized_attention(
    x: Tensor, w: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor, mask: Maybe = None,
    x_zero: Maybe = None, w_zero: Maybe = None, past: Maybe = None, **options: Any,
) -> tuple[Maybe, ...]:  # fmt: skip
    """Only the projections are quantized."""
    projected = integer_matmul_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return fused.attend_to_projections(projected, mask, past, **options)


@lowers("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Maybe, *others: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """`others` are five quantized tables, the mask, and the tables' scales and zero points."""
    given: list[Any] = [*others, None]  # A last zero point may be left out.
    tables: list[Any] = [
        None if table is None else dequantize(table, scale, zero)
        for table, scale, zero in zip(given[:5], given[6:11], given[11:16], strict=True)
    ]
    arguments: list[Any] = [ids, segment_ids, *tables, given[5]]
    return fused.embed_layer_norm(*arguments, epsilon=epsilon)[:2]


@lowers("com.microsoft.DynamicQuantizeLSTM", passing_to=recurrent.recurrent_layer)
def quantized_long_short_term_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Maybe, lengths: Maybe, hidden: Maybe, memory: Maybe,
    peepholes: Maybe, w_scale: Tensor, w_zero: Tensor, r_scale: Tensor, r_zero: Tensor,
    *, input_forget: int = 0, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    """Only the weights are quantized. onnxruntime rounds states too, by its threads' ranges."""

    def real(steps: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        ways = steps.shape[0]
        by, origin = (p.reshape([ways, 1, p.size // ways]) for p in (scale, zero))
        return transpose_matrices(elementwise(quantization.dequantize, steps, origin, by))

    given = x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), bias, lengths, hidden, memory
    return recurrent.long_short_term_layer(*given, peepholes, input_forget=input_forget, **shared)
