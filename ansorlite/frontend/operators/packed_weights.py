"""onnxruntime's operators on weights of 2, 4 or 8 bits, with a scale for each block of them."""

from __future__ import annotations

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import fold_constant, is_known, loaded_constant, value_of
from ansorlite.frontend.operators.indexing import gather
from ansorlite.frontend.operators.products import matmul
from ansorlite.frontend.operators.quantized import dequantize, loaded_scale
from ansorlite.frontend.operators.shapes import reshaped, with_index
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes, quantization
from ansorlite.ir.expr import Expr, as_index, cast, const
from ansorlite.ir.index import Ix, ceil_div
from ansorlite.ir.quantization import Field
from ansorlite.ir.tensor import Tensor, compute, constant

#: By `quant_type`, the levels of bitsandbytes' FP4 and NF4.
_LEVELS = {
    0: [sign * x / 12 for sign in (1, -1) for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    1: [
        -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ],
}  # fmt: skip


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"weights of {bits} bits cannot be read; those of 2, 4 and 8 can")


def _fields(packed: Tensor, length: Ix, bits: int) -> Tensor:
    """The first `length` integers in each row of bytes, low bits first.

    Known rows are read as 32-bit words, which is how kernels unpack them fastest.
    """
    if packed.dtype != "uint8":
        raise Error(f"packed weights must be uint8, not {packed.dtype}")
    if is_known(packed) and packed.shape[-1] % 4 == 0:
        packed = loaded_constant(np.ascontiguousarray(value_of(packed)).view("<i4"))
    count = 8 * dtypes.ITEMSIZE[packed.dtype] // bits
    return compute(
        [*packed.shape[:-1], length],
        lambda *i: Field(packed[(*i[:-1], i[-1] // count)], i[-1] % count, bits).value,
    )


def _zero_points(given: Tensor | None, scales: Tensor, bits: int) -> Tensor:
    """One for each scale. Packed ones get a byte each."""
    if given is None:
        return compute(scales.shape, lambda *_: const(1 << (bits - 1), "uint8"))
    if given.dtype in dtypes.FLOATS:
        return reshaped(given, scales.shape)
    *rows, length = scales.shape
    zeros = _fields(reshaped(given, [*rows, ceil_div(length * bits, 8)]), length, bits)
    if not is_known(zeros):
        return zeros
    return loaded_constant(value_of(zeros).astype(np.uint8))


def _dequantized(steps: Tensor, scales: Tensor, zeros: Tensor, dim: int, block: int) -> Tensor:
    expected = with_index(steps.shape, dim, ceil_div(steps.shape[dim], block))
    if scales.shape != tuple(expected):
        raise Error(f"{scales!r} does not fit {steps!r} in blocks of {block}")

    def element(*i: Ix) -> Expr:
        at = with_index(i, dim, i[dim] // block)
        return cast(quantization.dequantize(steps.at(i), zeros[at], scales[at]), scales.dtype)

    return compute(steps.shape, element)


@lowers("com.microsoft.MatMulNBits")
def packed_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` only allows a less exact product, so it changes nothing here."""
    _check_bits(bits)
    if weight_prepacked:
        raise Unsupported(
            "weight_prepacked holds the layout of a CUDA library; quantize the file without it"
        )
    if groups is not None and not (
        is_known(groups) and np.array_equal(value_of(groups)[:K], np.arange(K) // block_size)
    ):
        raise Unsupported("g_idx reorders the blocks (GPTQ's act_order); quantize without it")
    blocks = ceil_div(K, block_size)
    if packed.size != N * blocks * block_size * bits // 8:
        raise Error(f"{packed!r} does not hold {N} by {K} weights in blocks of {block_size}")
    if scales.rank > 1 and scales.shape[0] not in (N, scales.size):
        raise Error(f"{scales!r} is not {N} rows of {blocks} scales")
    rows = packed.reshape([N, blocks * block_size * bits // 8])
    scales = loaded_scale(reshaped(scales, [N, blocks]))
    zeros = _zero_points(zeros, scales, bits)
    weights = _dequantized(_fields(rows, K, bits), scales, zeros, 1, block_size)
    y = matmul(a, weights.transpose(1, 0))
    return (y if bias is None else y + bias).astype(a.dtype)


@lowers("com.microsoft.MatMulBnb4")
def codebook_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,  # noqa: N803
) -> Tensor:
    """Each 4 bits, the high ones first, pick a level. Blocks run on from one row to the next."""
    if quant_type not in _LEVELS:
        raise Unsupported(f"quant_type {quant_type} is neither FP4 (0) nor NF4 (1)")
    if packed.size != ceil_div(N * K, 2) or scales.size != ceil_div(N * K, block_size):
        raise Error(f"{packed!r} does not hold {N} by {K} weights in blocks of {block_size}")
    given = value_of(packed, "the packed weights").reshape(-1)
    low_first = constant(given << 4 | given >> 4)
    levels = loaded_constant(np.array(_LEVELS[quant_type], np.float32))
    by_rows = K % block_size == 0  # Then kernels see which terms share a word and a scale.
    rows, length = (N, K) if by_rows else (1, N * K)
    codes = _fields(low_first.reshape([rows, packed.size // rows]), length, 4)
    scales = loaded_scale(scales.reshape([rows, scales.size // rows]))

    def element(n: Ix, k: Ix) -> Expr:
        row, at = (n, k) if by_rows else (0, n * K + k)
        level, scale = levels[as_index(codes.at([row, at]), 16)], scales[row, at // block_size]
        return cast(quantization.dequantize(level, const(0, "float32"), scale), scales.dtype)

    weights = compute([N, K], element)
    return matmul(a, weights.transpose(1, 0) if transB else weights).astype(a.dtype)


@lowers("com.microsoft.GatherBlockQuantized")
def packed_gather(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    dim = data.dim(quantize_axis)
    if data.dtype == "uint8":
        _check_bits(bits)
        steps, scales = _fields(data, data.shape[-1] * (8 // bits), bits), loaded_scale(scales)
        table = _dequantized(steps, scales, _zero_points(zeros, scales, bits), dim, block_size)
    else:
        shape = [*data.shape[:dim], scales.shape[dim], *data.shape[dim + 1 :]]
        if scales.size != 1 and scales.shape != tuple(shape):
            if any(n not in (1, own) for n, own in zip(scales.shape, shape, strict=True)):
                raise Error(f"{scales!r} does not fit {data!r} in blocks of {block_size}")
            scales = fold_constant(compute(shape, lambda *i, given=scales: given[i]))
        length = block_size or data.shape[dim]
        assert isinstance(length, int)
        table = dequantize(data, scales, zeros, axis=dim, block_size=length)
    return gather(table, indices, axis=gather_axis)
