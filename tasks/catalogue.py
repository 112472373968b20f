"""Common workloads, written with the definitions that ONNX operators get."""

from __future__ import annotations

from ansorlite.frontend.operators import products, reductions, windows
from ansorlite.ir.tensor import placeholder
from ansorlite.tasks.task import Task, define
from ansorlite.tasks.workloads import register


@register
def matmul(m: int, n: int, k: int, *, dtype: str = "float16", batch: int | None = None) -> Task:
    """`a[m, k] @ b[k, n]`, each with a leading dimension if `batch` is given."""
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
    q, k, v = (placeholder((batch, heads, length, depth), dtype) for _ in range(3))
    y = products.attention(q, k, v, is_causal=causal)[0]
    return define([q, k, v], y, name=f"attention {batch}x{heads}x{length}x{depth}")


@register
def softmax(rows: int, columns: int, *, dtype: str = "float16") -> Task:
    x = placeholder((rows, columns), dtype)
    return define([x], reductions.softmax_along(x), name=f"softmax {rows}x{columns}")


@register
def layer_norm(rows: int, columns: int, *, dtype: str = "float16") -> Task:
    """Takes x, the gain and the bias."""
    x = placeholder((rows, columns), dtype)
    gain, bias = (placeholder((columns,), dtype, constant=True) for _ in range(2))
    y = reductions.layer_norm(x, gain, bias)[0]
    return define([x, gain, bias], y, name=f"layer_norm {rows}x{columns}")
