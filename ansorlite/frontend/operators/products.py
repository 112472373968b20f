"""Matrix products, einsum and attention."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Mapping, Sequence

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import (
    broadcastable,
    demand_at_most,
    demand_equal,
    demand_shape,
    with_shape,
)
from ansorlite.frontend.operators.indexing import look_up
from ansorlite.frontend.operators.shapes import at_or, move_dim, reshaped
from ansorlite.frontend.operators.slicing import concat
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import is_nonzero
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, exp, tanh, where
from ansorlite.ir.expr import Apply, Const, Expr, Load, apply, const, position
from ansorlite.ir.index import Ix, indicator
from ansorlite.ir.node import substitute
from ansorlite.ir.size_text import shape_text, size_text
from ansorlite.ir.structure import multiply
from ansorlite.ir.tensor import (
    Tensor,
    broadcast_shape,
    compute,
    elementwise,
    materialize,
    sum_over,
    topological,
)

_MOST_FACTORS = 32  # In one stage of an einsum.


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
            (extents[letter],) = broadcast_shape(*broadcastable([extents.get(letter, 1)], [extent]))
    once = sorted(letter for letter in string.ascii_letters if given.count(letter) == 1)
    output = letters(result, len(dots)) if arrow else dots + once
    factors = list(zip(xs, terms, strict=True))
    if len(factors) <= _MOST_FACTORS:
        return _contract(factors, output, extents)
    while len(factors) > _MOST_FACTORS:  # Partial products are stored wide, as they may overflow.
        first, rest = factors[:_MOST_FACTORS], factors[_MOST_FACTORS:]
        later = set(output).union(*(term for _, term in rest))
        shared = sorted(later & {letter for _, term in first for letter in term})
        partial = _contract(first, shared, extents).astype(dtypes.in_registers(xs[0].dtype))
        factors = [*rest, (materialize(partial), shared)]
    return _contract(factors, output, extents).astype(xs[0].dtype)


def _contract(
    factors: Sequence[tuple[Tensor, list[str]]], output: list[str], extents: Mapping[str, Ix]
) -> Tensor:
    """The product of tensors with these letters, summed over those that the output lacks."""
    read = {letter for _, term in factors for letter in term}
    summed = [letter for letter in extents if letter in read and letter not in output]

    def term_at(*indices: Ix) -> Expr:
        at = dict(zip(output + summed, indices, strict=True))
        parts = [x[[at[letter] for letter in term]] for x, term in factors]
        return multiply(parts, parts[0].dtype)

    return compute(
        [extents[letter] for letter in output],
        lambda *i: sum_over([extents[letter] for letter in summed], lambda *k: term_at(*i, *k)),
    )


def _scores_of(weights: Tensor) -> Tensor | None:
    """What a tensor is the softmax of, if it is one."""
    x, ops = weights, ["sub", "exp", "div"]
    while ops:
        match x.body:
            case Apply(op, (Load(source), *_)) if op in ("cast", ops[-1]):
                x, ops = source, ops if op == "cast" else ops[:-1]
            case _:
                return None
    return x


@lowers("MatMul")
def matmul_after_guard(a: Tensor, b: Tensor) -> Tensor:
    """Rows of a softmax that a mask zeroes are zeroed in the result, leaving flash attention."""
    match a.body:
        case Apply("where", (Load(flags) as flag, Const(0), Load(weights, at))) if (
            min(a.rank, b.rank) > 1 and at == a.indices and a.axes[-1] not in flag.free
        ):
            scores = _scores_of(weights) if weights.shape == a.shape else None
            if scores is not None and scores not in topological(
                [flags], lambda x: x.age < scores.age
            ):
                rows = compute(
                    [*a.shape[:-1], 1],
                    lambda *i: substitute(flag, dict(zip(a.axes, i, strict=True))),
                )
                y = matmul(weights, b)
                rows, y = map(with_shape, (rows, y), broadcastable(rows.shape, y.shape))
                return elementwise(lambda is_zero, value: where(is_zero, 0, value), rows, y)
    return matmul(a, b)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not demand_equal(a.shape[-1], b.shape[-min(b.rank, 2)]):
        raise Error(f"cannot multiply {shape_text(a.shape)} by {shape_text(b.shape)}")
    m, n = "m" * (a.rank > 1), "n" * (b.rank > 1)
    return einsum(a, b, equation=f"...{m}k,...k{n}->...{m}{n}")


def transpose_matrices(x: Tensor) -> Tensor:
    """Each matrix transposed. A vector stays as it is."""
    return move_dim(x, -1, -2) if x.rank > 1 else x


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
    y = matmul(transpose_matrices(a) if transA else a, b.transpose(1, 0) if transB else b)
    scales = [int(scale) if scale == int(scale) else scale for scale in (alpha, beta)]
    if c is None or beta == 0:
        return (y if alpha == 1 else y * scales[0]).astype(a.dtype)
    y, c = map(with_shape, (y, c), broadcastable(y.shape, c.shape))
    return elementwise(lambda p, q: p * scales[0] + q * scales[1], y, c).astype(a.dtype)


@lowers("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int = 0,  # noqa: N803
) -> Tensor:
    """Each row reads its own matrix in place; ONNX's definition would first copy them all."""
    w = transpose_matrices(weights) if transB else weights
    if x.shape != (groups.shape[0], w.shape[1]) or (
        bias is not None and bias.shape != w.shape[::2]
    ):
        raise Error(f"{weights!r}, its bias and {groups!r} do not fit {x!r}")

    def element(m: Ix, s: Ix, n: Ix) -> Expr:
        total = sum_over(x.shape[1], lambda k: x[m, k] * look_up(w, [groups[m, s], k, n]))
        return total if bias is None else total + bias[groups[m, s], n]

    return compute([*groups.shape, w.shape[2]], element)


def split_heads(x: Tensor, heads: int) -> Tensor:
    if x.rank == 4:
        return x
    return reshaped(x, [*x.shape[:2], heads, x.shape[2] // heads]).transpose(0, 2, 1, 3)


def _share_heads(x: Tensor, heads: Ix) -> Tensor:
    """Repeat each key or value head for the query heads of its group."""
    group = heads // x.shape[1]
    return compute([x.shape[0], heads, *x.shape[2:]], lambda b, h, s, d: x[b, h // group, s, d])


def merged_heads(y: Tensor) -> Tensor:
    batch, heads, length, depth = y.shape
    return y.transpose(0, 2, 1, 3).reshape([batch, length, heads * depth])


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, score: Callable[..., Expr], guarded: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, and on the way to it the products, the scores and the weights.

    `score(product, batch, head, query, key)` scales and masks. If `guarded`, a row that is wholly
    masked gives zeros.
    """
    heads = queries.shape[1]
    if not demand_equal(heads % keys.shape[1], 0) or not demand_shape(
        keys.shape[:3], values.shape[:3]
    ):
        raise Error(f"{keys!r} and {values!r} do not fit {queries!r}")
    products = matmul(queries, _share_heads(keys, heads).transpose(0, 1, 3, 2))
    scores = compute(products.shape, lambda *i: score(products[i], *i))
    peak = scores.max(-1, keepdims=True)
    weights = exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True)
    if guarded:
        weights = elementwise(lambda top, p: where(equal(top, -math.inf), 0, p), peak, weights)
    return matmul(weights, _share_heads(values, heads)), products, scores, weights


def check_broadcasts(x: Tensor, shape: tuple[Ix, ...]) -> None:
    if not demand_shape(broadcast_shape(*broadcastable(x.shape, shape)), shape):
        raise Error(f"{x!r} does not broadcast to {shape_text(shape)}")


def _pad_mask(mask: Tensor, length: Ix) -> Tensor:
    """A mask that is shorter than the keys hides the rest."""
    if mask.shape[-1] == length:
        return mask
    hidden = const(0 if mask.dtype == "bool" else -math.inf, mask.dtype)
    if not demand_at_most(mask.shape[-1], length):
        raise Error(f"{mask!r} is longer than the {size_text(length)} keys")
    if not demand_at_most(indicator(length - 2), is_nonzero(mask.shape[-1] - 1)):
        raise Unsupported("a mask of one key could be meant to broadcast, or to hide the others")
    return compute([*mask.shape[:-1], length], lambda *i: at_or(mask, i, hidden))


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
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    queries = split_heads(q, q_num_heads)
    keys, values = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past: Ix = 0
    if past_key is not None and past_value is not None and lengths is None:
        keys, values = concat(past_key, keys, axis=2), concat(past_value, values, axis=2)
        past = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise Error("past keys and values come together, and without key lengths")
    if mask is not None:
        mask = _pad_mask(mask, keys.shape[2])
        check_broadcasts(mask, (*queries.shape[:3], keys.shape[2]))
    length, depth = queries.shape[2:]
    usual = depth**-0.5 if isinstance(depth, int) else 1 / apply("sqrt", depth)
    factor, ahead = usual if scale is None else scale, 0 if is_causal else right_window_size

    def soft_cap(product: Expr) -> Expr:
        value = product * factor
        return softcap * tanh(value / softcap) if softcap > 0 else value

    def score(product: Expr, *i: Ix) -> Expr:
        value, key = soft_cap(product), position(i[3])
        query = position(i[2]) + (past if lengths is None else lengths[i[0]] - length)
        if mask is not None:
            bias = mask.broadcast_at(i)
            if mask.dtype == "bool":
                bias = where(bias, const(0, q.dtype), -math.inf)
            value = value + bias
        if lengths is not None:
            value = apply("where", key < lengths[i[0]], value, -math.inf)
        if left_window_size >= 0:
            value = apply("where", key < query - left_window_size, -math.inf, value)
        return apply("where", query + ahead < key, -math.inf, value) if ahead >= 0 else value

    guarded = mask is not None or lengths is not None or left_window_size >= 0
    y, products, scores, weights = attend(queries, keys, values, score, guarded)
    shown = {0: products * factor, 1: elementwise(soft_cap, products), 2: scores, 3: weights}
    y = merged_heads(y) if q.rank == 3 else y
    return y.astype(q.dtype), keys, values, shown[qk_matmul_output_mode].astype(q.dtype)
