"""Common workloads, written with the definitions that ONNX operators get."""

from __future__ import annotations

from numbers import Integral

from ansorlite.errors import Error
from ansorlite.frontend.operators import products, reductions, windows
from ansorlite.ir.index import Index
from ansorlite.ir.tensor import placeholder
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
