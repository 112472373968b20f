"""The fused operators that onnxruntime's optimizers write into a file."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.operators.arithmetic import gelu, swish
from ansorlite.frontend.operators.indexing import gather, look_up, without_wrapping
from ansorlite.frontend.operators.products import (
    attend,
    check_broadcasts,
    matmul,
    merged_heads,
    split_heads,
    transpose_matrices,
)
from ansorlite.frontend.operators.reductions import group_norm, layer_norm, rms_norm
from ansorlite.frontend.operators.shapes import move_dim, scalar, static
from ansorlite.frontend.operators.slicing import concat, split
from ansorlite.frontend.operators.windows import conv
from ansorlite.frontend.passes import stack
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import static_sizes
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, where
from ansorlite.ir.expr import Expr, apply, const, less, position
from ansorlite.ir.index import Ix
from ansorlite.ir.size_text import shape_text, size_text
from ansorlite.ir.tensor import Tensor, compute, elementwise

Maybe = Tensor | None

_LOWEST = dtypes.limits("float32")[0]


def _plus(x: Tensor, *others: Maybe) -> Tensor:
    return sum((other for other in others if other is not None), x)


@lowers("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Maybe = None) -> Tensor:
    return gelu(_plus(x, bias))


@lowers("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Maybe = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


@lowers("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@lowers("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = split(x + bias, outputs=2, axis=-1)
    return value * gelu(gate)


@lowers("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@lowers("com.microsoft.GemmFastGelu")
def matmul_fast_gelu(x: Tensor, w: Tensor, bias: Maybe = None) -> Tensor:
    return fast_gelu(matmul(x, w), bias)


@lowers("com.microsoft.FusedMatMul")
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Tensor:
    a, b = move_dim(a, 0, -2) if transBatchA else a, move_dim(b, 0, -2) if transBatchB else b
    return (
        matmul(transpose_matrices(a) if transA else a, transpose_matrices(b) if transB else b)
        * alpha
    )


@lowers("com.microsoft.NhwcConv", passing_to=conv)
def channels_last_conv(x: Tensor, w: Tensor, bias: Maybe = None, **window: Any) -> Tensor:
    return move_dim(conv(move_dim(x, -1, 1), move_dim(w, -1, 1), bias, **window), 1, -1)


@lowers("com.microsoft.GroupNorm")
def activated_group_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = group_norm(move_dim(x, channels, 1), gain, bias, num_groups=groups, epsilon=epsilon)
    return move_dim(swish(y) if activation else y, 1, channels).astype(x.dtype)


lowers("SimplifiedLayerNormalization")(rms_norm)


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Maybe = None,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Maybe, ...]:
    total = _plus(x, skip, bias)
    return layer_norm(total, gain, shift, epsilon=epsilon)[0].astype(x.dtype), None, None, total


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Maybe = None, *, epsilon: float = 1e-12
) -> tuple[Maybe, ...]:
    total = _plus(x, skip, bias)
    return rms_norm(total, gain, epsilon=epsilon).astype(x.dtype), None, None, total


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Maybe,
    words: Tensor,
    positions: Tensor,
    segments: Maybe,
    gain: Tensor,
    shift: Tensor,
    mask: Maybe = None,
    position_ids: Maybe = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    def embed(table: Tensor, rows: Tensor) -> Tensor:
        return gather(table, elementwise(lambda row: without_wrapping(row, table.shape[0]), rows))

    if position_ids is None:
        position_ids = compute(ids.shape[1:], position)
    total = embed(words, ids) + embed(positions, position_ids)
    if segments is not None and segment_ids is not None:
        total += embed(segments, segment_ids)
    lengths = compute(ids.shape[:1], lambda _: const(0, "int32"))
    if mask is not None:
        lengths = equal(mask, 1).astype("int32").sum(1)
    return layer_norm(total, gain, shift, epsilon=epsilon)[0], lengths, total


def _rows_of(table: Tensor, width: int) -> Tensor:
    """onnxruntime steps through a rotary table by the width that it uses, whatever the table's."""
    rows, columns = static(table)
    if columns < width:
        raise Error(f"the table {table!r} needs {size_text(width)} columns")
    flat = table.reshape([rows * columns])
    return table if columns == width else compute([rows, width], lambda r, c: flat[r * width + c])


def rotate_heads(
    heads: Tensor, time: Callable[[Ix, Ix], Expr], cosines: Tensor, sines: Tensor, interleaved: int
) -> Tensor:
    """The rotary embedding of [batch, head, token, depth], by the tables' row `time(batch, token)`.

    Each column of the tables turns one pair of elements. The rest of a head stays as it is.
    """
    (half,), (depth,) = static_sizes(cosines.shape[1:]), static_sizes(heads.shape[3:])
    if sines.shape[1] != half or 2 * half > depth:
        raise Error(f"the tables {cosines!r} and {sines!r} do not fit heads of {depth}")

    def element(b: Ix, h: Ix, s: Ix, d: Ix) -> Expr:
        pair, side = (d // 2, d % 2) if interleaved else (d % half, d // half % 2)
        other = heads[b, h, s, pair * 2 + 1 - side if interleaved else pair + (1 - side) * half]
        cosine, sine = (look_up(table, [time(b, s), pair]) for table in (cosines, sines))
        turned = heads[b, h, s, d] * cosine + where(less(side, 1), -other, other) * sine
        return apply("where", less(d, 2 * half), turned, heads[b, h, s, d])

    return compute(heads.shape, element)


@lowers("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise Unsupported("packed batches and scales are not supported")
    half = rotary_embedding_dim // 2 or static(cosines)[1]
    heads = split_heads(x, num_heads or static_sizes(x.shape[-1:])[0] // (2 * half))
    if not rotary_embedding_dim and heads.shape[3] != 2 * half:
        raise Error(f"the tables {cosines!r} do not fit heads of {size_text(heads.shape[3])}")
    cosines, sines = (_rows_of(table, half) for table in (cosines, sines))

    def time(b: Ix, s: Ix) -> Expr:
        row = scalar(position_ids) + position(s) if position_ids.rank < 2 else position_ids[b, s]
        return without_wrapping(row, cosines.shape[0])

    y = rotate_heads(heads, time, cosines, sines, interleaved)
    return merged_heads(y) if x.rank == 3 else y


def _visible(mask: Tensor, batch: Ix, queries: Ix, keys: Ix) -> Tensor:
    """Which keys each query sees, from lengths, from ends and then starts, or from flags."""
    shape = [batch, queries, keys]
    if list(mask.shape) == [batch]:
        return compute(shape, lambda b, _, k: position(k) < mask[b])
    if list(mask.shape) == [2 * batch]:
        return compute(
            shape, lambda b, _, k: (position(k) < mask[b]) & (position(k) >= mask[b + batch])
        )
    if list(mask.shape) == [batch, keys]:
        return compute(shape, lambda b, _, k: mask[b, k] > 0)
    if list(mask.shape) == shape:
        return mask > 0
    raise Unsupported(f"a mask of the shape {shape_text(mask.shape)} is not supported")


def _masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Maybe,
    bias: Maybe,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    (batch, heads, length), (depth,), keys = q.shape[:3], static_sizes(q.shape[3:]), k.shape[2]
    visible = None if mask is None else _visible(mask, batch, length, keys)
    if bias is not None:
        check_broadcasts(bias, (batch, heads, length, keys))
    # onnxruntime hides later keys by the lowest float. That differs from -inf, which lets a kernel
    # skip them, only in a row whose earlier keys all score as low.
    can_tie = bias is not None or (mask is not None and mask_filter_value <= _LOWEST)

    def score(product: Expr, *i: Ix) -> Expr:
        value, hidden = product * (scale or depth**-0.5), less(i[2] + keys - length, i[3])
        if bias is not None:
            value += bias.broadcast_at(i)
        padding = 0 if visible is None else where(visible[i[0], i[2], i[3]], 0.0, mask_filter_value)
        if unidirectional and can_tie:
            return value + apply("where", hidden, const(_LOWEST, "float32"), padding)
        value += padding
        return apply("where", hidden, -math.inf, value) if unidirectional else value

    return merged_heads(attend(q, k, v, score, guarded=False)[0]).astype(q.dtype)


def attend_to_projections(
    projected: Tensor,
    mask: Maybe = None,
    past: Maybe = None,
    score_bias: Maybe = None,
    past_length: Maybe = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Maybe, ...]:
    """Queries, keys and values lie side by side."""
    if do_rotary or past_present_share_buffer or past_length is not None:
        raise Unsupported("rotary embeddings and a shared cache are not supported")
    parts = split(projected, qkv_hidden_sizes, outputs=3, axis=-1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        keys, values = (half.reshape(past.shape[1:]) for half in split(past, outputs=2))
        k, v = concat(keys, k, axis=2), concat(values, v, axis=2)
    present = stack([k, v]) if k.shape == v.shape else None
    scoring: dict[str, Any] = {"mask_filter_value": mask_filter_value, "scale": scale}
    y = _masked_attention(q, k, v, mask, score_bias, unidirectional=unidirectional, **scoring)
    return y, present


@lowers("com.microsoft.Attention", passing_to=attend_to_projections)
def projected_attention(
    x: Tensor, w: Tensor, bias: Maybe = None, *others: Maybe, **options: Any
) -> tuple[Maybe, ...]:
    return attend_to_projections(_plus(matmul(x, w), bias), *others, **options)


@lowers("com.microsoft.MultiHeadAttention", passing_to=_masked_attention)
def multi_head_attention(
    q: Tensor,
    k: Maybe = None,
    v: Maybe = None,
    bias: Maybe = None,
    mask: Maybe = None,
    score_bias: Maybe = None,
    past_key: Maybe = None,
    past_value: Maybe = None,
    *shared_cache: Maybe,
    num_heads: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    if k is None or v is None or q.rank != 3 or any(x is not None for x in shared_cache):
        raise Unsupported("packed inputs and a shared cache are not supported")
    if bias is not None:
        width = q.shape[2]
        biases = split(bias, [width, width, static(bias)[0] - 2 * width], outputs=3)
        # Keys and values that come in heads are a cache, which has its bias already.
        q, k, v = (x + b if x.rank == 3 else x for x, b in zip((q, k, v), biases, strict=True))
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    if past_key is not None and past_value is not None:
        k, v = concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    if (
        options.get("unidirectional")
        and k.shape[2] - (0 if past_key is None else past_key.shape[2]) != q.shape[2]
    ):
        raise Unsupported("a causal mask needs as many new keys as queries")
    return _masked_attention(q, k, v, mask, score_bias, **options), k, v
