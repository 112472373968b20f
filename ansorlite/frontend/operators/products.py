"""Matrix products, einsum and attention."""

from __future__ import annotations

import math
import string

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.operators.shapes import concat, static
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, exp, tanh, where
from ansorlite.ir.expr import Expr, apply, const, less
from ansorlite.ir.index import Ix
from ansorlite.ir.structure import multiply
from ansorlite.ir.tensor import Tensor, broadcast_shape, compute, elementwise, sum_over


@lowers("Einsum", since=12)
def einsum(*xs: Tensor, equation: str) -> Tensor:
    given, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = given.split(",")
    widths = [x.rank - len(s) + 3 if "..." in s else 0 for x, s in zip(xs, subscripts, strict=True)]
    dots = [f".{number}" for number in range(max(widths))]

    def letters(subscript: str, width: int) -> list[str]:
        head, ellipsis, tail = subscript.partition("...")
        return [*head, *dots[len(dots) - width :] * bool(ellipsis), *tail]

    terms = [letters(s, width) for s, width in zip(subscripts, widths, strict=True)]
    extents: dict[str, Ix] = {}
    for x, term in zip(xs, terms, strict=True):
        for letter, extent in zip(term, x.shape, strict=True):
            (extents[letter],) = broadcast_shape([extents.get(letter, 1)], [extent])
    once = sorted(letter for letter in string.ascii_letters if given.count(letter) == 1)
    kept = letters(result, len(dots)) if arrow else dots + once
    summed = [letter for letter in extents if letter not in kept]

    def term_at(*indices: Ix) -> Expr:
        at = dict(zip(kept + summed, indices, strict=True))
        parts = [x[[at[letter] for letter in term]] for x, term in zip(xs, terms, strict=True)]
        return multiply(parts, xs[0].dtype)

    return compute(
        [extents[letter] for letter in kept],
        lambda *i: sum_over([extents[letter] for letter in summed], lambda *k: term_at(*i, *k)),
    )


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Error(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    m, n = "m" * (a.rank > 1), "n" * (b.rank > 1)
    return einsum(a, b, equation=f"...{m}k,...k{n}->...{m}{n}")


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    y = matmul(a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b)
    scales = [int(scale) if scale == int(scale) else scale for scale in (alpha, beta)]
    if c is None or beta == 0:
        return (y if alpha == 1 else y * scales[0]).astype(a.dtype)
    return elementwise(lambda p, q: p * scales[0] + q * scales[1], y, c).astype(a.dtype)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    if x.rank == 4:
        return x
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose(0, 2, 1, 3)


def _share_heads(x: Tensor, heads: Ix) -> Tensor:
    """Repeat each key or value head for the query heads of its group."""
    group = heads // x.shape[1]
    return compute([x.shape[0], heads, *x.shape[2:]], lambda b, h, s, d: x[b, h // group, s, d])


@lowers("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, ...]:
    queries = _split_heads(q, q_num_heads)
    keys, values = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    past = 0
    if past_key is not None and past_value is not None:
        keys, values = concat(past_key, keys, axis=2), concat(past_value, values, axis=2)
        past = static(past_key)[2]
    if lengths is not None or (mask is not None and mask.shape[-1] != keys.shape[2]):
        raise Unsupported("key lengths, and masks shorter than the keys, are not supported")
    batch, heads, length, depth = static(queries)
    products = matmul(queries, _share_heads(keys, heads).transpose(0, 1, 3, 2))

    def score(*i: Ix) -> Expr:
        value = products[i] * (depth**-0.5 if scale is None else scale)
        if softcap > 0:
            value = softcap * tanh(value / softcap)
        if mask is not None:
            bias = mask.broadcast_at(i)
            if mask.dtype == "bool":
                bias = where(bias, const(0, q.dtype), -math.inf)
            value = value + bias
        return apply("where", less(i[2] + past, i[3]), -math.inf, value) if is_causal else value

    scores = compute(products.shape, score)
    peak = scores.max(-1, keepdims=True)
    weights = exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True)
    if mask is not None:  # A row that is wholly masked gives zeros.
        weights = elementwise(lambda top, p: where(equal(top, -math.inf), 0, p), peak, weights)
    y = matmul(weights, _share_heads(values, heads))
    if q.rank == 3:
        y = y.transpose(0, 2, 1, 3).reshape([batch, length, heads * y.shape[3]])
    return y.astype(q.dtype), keys, values
