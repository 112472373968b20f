"""Definitions of awkward shapes, each with a PyTorch function that computes the same."""

import math
from functools import cache

import torch
import torch.nn.functional as F  # noqa: N812

import ansorlite as al
from ansorlite.frontend.operators import (
    arithmetic,
    indexing,
    products,
    reductions,
    slicing,
    windows,
)

d = al.define
_BUILDERS = {}


def _entry(builder):
    _BUILDERS[builder.__name__] = builder
    return builder


@cache
def build(name):
    """The task, and its oracle."""
    inputs, outputs, oracle, *precision = _BUILDERS[name]()
    return al.tasks.define(
        inputs, outputs, name=name, precision=next(iter(precision), None)
    ), oracle


def half(*shape, weight=False):
    return d.placeholder(shape, "float16", constant=weight)


def single(*shape, weight=False):
    return d.placeholder(shape, "float32", constant=weight)


@_entry
def broadcast_map():
    a, b = single(3, 1, 37), half(5, 1)
    return [a, b], d.tanh(a * b) + 2, lambda a, b: torch.tanh(a * b) + 2


@_entry
def transposed_concat():
    a, b = half(19, 6), half(6, 11)
    y = slicing.concat(a.transpose(1, 0), b * 2, axis=1)
    return [a, b], y, lambda a, b: torch.cat([a.T, b * 2], 1)


@_entry
def embedding_norm():
    ids, table, gain = (
        d.placeholder((2, 5), "int64"),
        half(13, 48, weight=True),
        half(48, weight=True),
    )
    y = reductions.layer_norm(indexing.gather(table, ids), gain)[0]
    return [ids, table, gain], y, lambda i, t, g: F.layer_norm(t[i], (48,), g)


@_entry
def long_softmax():
    x = single(3, 1500)
    return [x], d.softmax(x), lambda x: x.softmax(-1)


@_entry
def column_softmax():
    x = half(2, 21, 40)
    return [x], d.softmax(x, 1), lambda x: x.softmax(1)


@_entry
def group_norm():
    x, gain, bias = single(2, 6, 5, 3), single(6, weight=True), single(6, weight=True)
    y = reductions.group_norm(x, gain, bias, num_groups=2)
    return [x, gain, bias], y, lambda x, g, b: F.group_norm(x, 2, g, b)


@_entry
def total_of_everything():
    x = single(70, 131)
    return [x], (x * x).sum(), lambda x: (x * x).sum()


@_entry
def column_maximum():
    x = half(300, 24)
    return [x], x.max(0), lambda x: x.amax(0)


@_entry
def integer_sums():
    x = d.placeholder((9, 70), "int32")
    return [x], (x * 3 - 1).sum(1), lambda x: (x * 3 - 1).sum(1)


@_entry
def integer_quotients():
    a, b = d.placeholder((5, 30), "int64"), d.placeholder((30,), "int64")
    y = arithmetic.divide(a - 5, b)
    return [a, b], y, lambda a, b: torch.div(a - 5, b.clamp(min=1), rounding_mode="trunc")


@_entry
def norm_with_its_mean():
    x = single(7, 50)
    mean = x.mean(1, keepdims=True)
    return [x], [x - mean, mean], lambda x: (x - x.mean(1, True), x.mean(1, True))


@_entry
def unrelated_outputs():
    a, b = single(5, 7), single(3, 4)
    return [a, b], [a + 1, b.sum(0)], lambda a, b: (a + 1, b.sum(0))


@_entry
def odd_matmul():
    a, b = half(37, 75), half(75, 53)
    return [a, b], products.matmul(a, b), torch.matmul


@_entry
def aligned_matmul():
    a, w, bias = half(100, 264), half(264, 136, weight=True), half(136, weight=True)
    y = d.maximum(products.matmul(a, w) + bias, 0)
    return [a, w, bias], y, lambda a, w, bias: (a @ w + bias).relu()


@_entry
def batched_bf16_matmul():
    a, b = d.placeholder((3, 32, 64), "bfloat16"), d.placeholder((3, 48, 64), "bfloat16")
    return [a, b], products.matmul(a, b.transpose(0, 2, 1)), lambda a, b: a @ b.mT


@_entry
def fp32_matmul():
    a, b = single(20, 70), single(70, 33)
    return [a, b], products.matmul(a, b), torch.matmul


@_entry
def tf32_matmul():
    a, b = single(70, 96), single(96, 40, weight=True)
    return [a, b], products.matmul(a, b), torch.matmul, "tf32"


@_entry
def skinny_matmul():
    a, w = half(3, 520), half(72, 520, weight=True)
    return [a, w], products.gemm(a, w, transB=1), lambda a, w: a @ w.T


@_entry
def matrix_by_vector():
    a, w = half(1, 700), half(700, 45, weight=True)
    return [a, w], products.matmul(a, w), torch.matmul


def _channels_last_conv(x, w, **attributes):
    y = windows.conv(x.transpose(0, 3, 1, 2), w, **attributes).transpose(0, 2, 3, 1)
    options = {
        "stride": attributes.get("strides", 1),
        "padding": attributes["pads"][:2],
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
    }
    return [x, w], y, lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, **options).permute(0, 2, 3, 1)


@_entry
def padded_conv():
    return _channels_last_conv(half(2, 7, 9, 24), half(40, 24, 3, 3, weight=True), pads=[1] * 4)


@_entry
def deep_strided_conv():
    x, w = half(1, 9, 9, 64), half(32, 64, 3, 3, weight=True)
    return _channels_last_conv(x, w, pads=[1] * 4, strides=[2, 2])


@_entry
def grouped_dilated_conv():
    x, w = half(1, 8, 7, 48), half(54, 16, 3, 2, weight=True)
    return _channels_last_conv(x, w, pads=[2, 1, 2, 1], dilations=[2, 1], group=3)


@_entry
def depthwise_conv():
    x, w = half(2, 7, 8, 24), half(24, 1, 3, 3, weight=True)
    return _channels_last_conv(x, w, pads=[1] * 4, group=24)


@_entry
def stem_conv():
    x, w = single(1, 3, 17, 15), half(20, 3, 7, 7, weight=True)
    y = windows.conv(x, w, pads=[3] * 4, strides=[2, 2])
    return [x, w], y, lambda x, w: F.conv2d(x, w, stride=2, padding=3), "fp16"


@_entry
def conv3d():
    x, w = half(1, 5, 4, 5, 6), half(18, 5, 2, 3, 3, weight=True)
    y = windows.conv(x, w, pads=[0, 1, 1, 0, 1, 1])
    return [x, w], y, lambda x, w: F.conv3d(x, w, padding=(0, 1, 1))


@_entry
def transposed_conv():
    x, w = half(1, 24, 9, 8), half(24, 20, 4, 3, weight=True)
    y = windows.conv_transpose(x, w, strides=[2, 2], pads=[1] * 4, output_padding=[0, 1])
    return [x, w], y, lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (0, 1))


@_entry
def conv_of_an_activation():
    """The padding is zero after the prologue, not before it."""
    x, w = half(1, 16, 6, 6), half(16, 16, 3, 3, weight=True)
    y = windows.conv(d.sigmoid(x), w, pads=[1] * 4)
    return [x, w], y, lambda x, w: F.conv2d(x.sigmoid(), w, padding=1)


@_entry
def max_pool():
    x = half(2, 5, 11, 9)
    y = windows.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return [x], y, lambda x: F.max_pool2d(x, 3, 2, 1)


@_entry
def three_operand_einsum():
    a, b, c = half(70, 40), half(40, 24), half(24, 50)
    return [a, b, c], products.einsum(a, b, c, equation="ik,kl,lj->ij"), lambda a, b, c: a @ b @ c


@_entry
def gated_matmuls():
    x, up, gate = half(70, 136), half(136, 72, weight=True), half(136, 72, weight=True)

    def element(i, j):
        a = d.sum_over(136, lambda k: x[i, k] * up[k, j])
        b = d.sum_over(136, lambda k: x[i, k] * gate[k, j])
        return a * b * d.sigmoid(b)

    return [x, up, gate], d.compute((70, 72), element), lambda x, u, g: (x @ u) * F.silu(x @ g)


@_entry
def norm_into_matmul():
    x, w = half(20, 72), half(72, 30, weight=True)
    y = products.matmul(reductions.standardise(x, [1], 1e-5)[0], w)
    return [x, w], y, lambda x, w: F.layer_norm(x, (72,)) @ w


@_entry
def biased_attention():
    q, k, v, bias = half(2, 70, 24), half(2, 150, 24), half(2, 150, 40), half(70, 150)
    scores = products.einsum(q, k, equation="hid,hjd->hij") / math.sqrt(24) + bias
    y = products.matmul(d.softmax(scores), v)
    return [q, k, v, bias], y, lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, b)


@_entry
def causal_grouped_attention():
    q, k, v = half(1, 4, 96, 32), half(1, 2, 96, 32), half(1, 2, 96, 32)
    y = products.attention(q, k, v, is_causal=1)[0]

    def oracle(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return [q, k, v], y, oracle


@_entry
def one_query_attention():
    q, k, v = half(1, 2, 1, 16), half(1, 2, 45, 16), half(1, 2, 45, 16)
    return [q, k, v], products.attention(q, k, v)[0], F.scaled_dot_product_attention


@_entry
def symbolic_matmul():
    rows, depth = d.symbol("rows", 0, 45), d.symbol("depth", 1, 70)
    a, b = half(2, rows, depth), half(depth, 24)
    return [a, b], products.matmul(a, b), torch.matmul


@_entry
def symbolic_softmax():
    x = single(d.symbol("rows", 1, 5), d.symbol("length", 1, 600))
    return [x], d.softmax(x), lambda x: x.softmax(-1)


NAMES = list(_BUILDERS)
