"""Common workloads, written with the definitions that ONNX operators get."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral

from ansorlite.errors import Error
from ansorlite.frontend.operators import products, reductions, windows
from ansorlite.ir import dtypes
from ansorlite.ir.define import dequantize, quantize, unpack
from ansorlite.ir.expr import Apply, Expr, Reduce, cast, reduction
from ansorlite.ir.index import Index, Ix
from ansorlite.ir.tensor import Tensor, compute, placeholder, sum_over
from ansorlite.tasks.task import Task, define
from ansorlite.tasks.workloads import register


def _check(least: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not (isinstance(size, Index) or (isinstance(size, Integral) and int(size) >= least)):
            raise Error(f"{name} must be one whole number from {least} up, not {size!r}")


@register
def matmul(m: int, n: int, k: int, *, dtype: str = "float16", batch: int | None = None) -> Task:
    """`a[m, k] @ b[k, n]`, each with a leading dimension if `batch` is given."""
    _check(m=m, n=n, k=k, batch=1 if batch is None else batch)
    lead = () if batch is None else (batch,)
    a, b = placeholder((*lead, m, k), dtype), placeholder((*lead, k, n), dtype)
    return define([a, b], products.matmul(a, b), name=f"matmul {m}x{n}x{k}")


@register
def conv2d(
    batch: int,
    height: int,
    width: int,
    channels: int,
    filters: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    dtype: str = "float16",
) -> Task:
    """Channels-last images by weights of `[filters, channels / groups, kernel, kernel]`."""
    _check(batch=batch, height=height, width=width, channels=channels, filters=filters)
    _check(kernel=kernel, stride=stride, dilation=dilation, groups=groups)
    _check(0, padding=padding)
    if channels % groups or filters % groups:
        raise Error(f"{channels} channels and {filters} filters do not fall into {groups} groups")
    x = placeholder((batch, height, width, channels), dtype)
    w = placeholder((filters, channels // groups, kernel, kernel), dtype, constant=True)
    y = windows.conv(
        x.transpose(0, 3, 1, 2),
        w,
        strides=[stride] * 2,
        pads=[padding] * 4,
        dilations=[dilation] * 2,
        group=groups,
    )
    name = f"conv2d {kernel}x{kernel} {batch}x{height}x{width}x{channels} to {filters}"
    return define([x, w], y.transpose(0, 2, 3, 1), name=name)


@register
def attention(
    batch: int, heads: int, length: int, depth: int, *, causal: bool = False, dtype: str = "float16"
) -> Task:
    """Scaled dot-product attention on q, k and v of `[batch, heads, length, depth]`."""
    _check(batch=batch, heads=heads, length=length, depth=depth)
    q, k, v = (placeholder((batch, heads, length, depth), dtype) for _ in range(3))
    y = products.attention(q, k, v, is_causal=causal)[0]
    return define([q, k, v], y, name=f"attention {batch}x{heads}x{length}x{depth}")


@register
def softmax(rows: int, columns: int, *, dtype: str = "float16") -> Task:
    _check(rows=rows, columns=columns)
    x = placeholder((rows, columns), dtype)
    return define([x], reductions.softmax_along(x), name=f"softmax {rows}x{columns}")


@register
def layer_norm(rows: int, columns: int, *, dtype: str = "float16") -> Task:
    """Takes x, the gain and the bias."""
    _check(rows=rows, columns=columns)
    x = placeholder((rows, columns), dtype)
    gain, bias = (placeholder((columns,), dtype, constant=True) for _ in range(2))
    y = reductions.layer_norm(x, gain, bias)[0]
    return define([x, gain, bias], y, name=f"layer_norm {rows}x{columns}")


@register
def group_norm(
    batch: int, height: int, width: int, channels: int, groups: int, *, dtype: str = "float16"
) -> Task:
    """Takes channels-last images, and a gain and a bias for each channel."""
    _check(batch=batch, height=height, width=width, channels=channels, groups=groups)
    if channels % groups:
        raise Error(f"{channels} channels do not fall into {groups} groups")
    x = placeholder((batch, height, width, channels), dtype)
    gain, bias = (placeholder((channels,), dtype, constant=True) for _ in range(2))
    grouped = x.reshape([batch, height, width, groups, channels // groups])
    unit = reductions.standardise(grouped, [1, 2, 4], 1e-5)[0]
    y = (unit.reshape(x.shape) * gain + bias).astype(dtype)
    name = f"group_norm {batch}x{height}x{width}x{channels} in {groups}"
    return define([x, gain, bias], y, name=name)


def _check_byte_type(dtype: str) -> None:
    if dtype not in ("int8", *dtypes.FLOAT8):
        raise Error(f"dtype must be one of int8, {', '.join(dtypes.FLOAT8)}, not {dtype!r}")


@register
def quantized_matmul(m: int, n: int, k: int, *, dtype: str = "int8") -> Task:
    """`a[m, k] @ b[n, k].T`. Integers give their exact sums in int32.

    8-bit floats give fp16, and take a scale for each operand as two more inputs.
    """
    _check(m=m, n=n, k=k)
    _check_byte_type(dtype)
    a, b = placeholder((m, k), dtype), placeholder((n, k), dtype)
    name = f"{dtype} matmul {m}x{n}x{k}"
    sums = products.matmul(a, b.transpose(1, 0))
    if dtype == "int8":
        return define([a, b], _summed_in_int32(sums), name=name)
    scales = [placeholder(()), placeholder(())]
    return define([a, b, *scales], (sums * (scales[0] * scales[1])).astype("float16"), name=name)


def _summed_in_int32(product: Tensor) -> Tensor:
    """A stage that multiplies int8 tensors, with each factor widened first."""
    axes, term = (
        (product.body.axes, product.body.body)
        if isinstance(product.body, Reduce)
        else ((), product.body)
    )
    assert isinstance(term, Apply)
    a, b = (cast(factor, "int32") for factor in term.operands)
    return replace(product, dtype="int32", body=reduction("sum", axes, a * b))


@register
def quantized_conv2d(
    batch: int,
    height: int,
    width: int,
    channels: int,
    filters: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int = 0,
    dtype: str = "int8",
) -> Task:
    """As `conv2d`, with a scale for each filter as a third input. The result is quantized again."""
    _check(batch=batch, height=height, width=width, channels=channels, filters=filters)
    _check(kernel=kernel, stride=stride)
    _check(0, padding=padding)
    _check_byte_type(dtype)
    x = placeholder((batch, height, width, channels), dtype)
    w = placeholder((filters, channels, kernel, kernel), dtype, constant=True)
    scales = placeholder((filters,), constant=True)
    sums = windows.conv(x.transpose(0, 3, 1, 2), w, strides=[stride] * 2, pads=[padding] * 4)
    sums = _summed_in_int32(sums) if dtype == "int8" else sums
    y = quantize(sums.transpose(0, 2, 3, 1).astype("float32") * scales, dtype)
    name = f"{dtype} conv2d {kernel}x{kernel} {batch}x{height}x{width}x{channels} to {filters}"
    return define([x, w, scales], y, name=name)


@register
def packed_matmul(
    m: int, n: int, k: int, *, bits: int = 4, block: int = 32, dtype: str = "float16"
) -> Task:
    """`x[m, k]` times symmetric weights of a few bits, with a scale for each block of them.

    It takes x, the weights as int32 words of `[n, k * bits / 32]`, and scales of `[n, k / block]`.
    """
    _check(m=m, n=n, k=k, bits=bits, block=block)
    if k % block or k * bits % 32:
        raise Error(f"{k} weights of {bits} bits are not whole words and whole blocks of {block}")
    x = placeholder((m, k), dtype)
    words = placeholder((n, k * bits // 32), "int32", constant=True)
    scales = placeholder((n, k // block), dtype, constant=True)

    def term(i: Ix, j: Ix, r: Ix) -> Expr:
        weight = dequantize(unpack(words, [j, r], bits), scales[j, r // block], 1 << (bits - 1))
        result: Expr = x[i, r] * weight
        return result

    y = compute((m, n), lambda i, j: sum_over(k, lambda r: term(i, j, r)))
    return define([x, words, scales], y, name=f"{bits}-bit matmul {m}x{n}x{k}")
