"""onnxruntime's GroupQueryAttention: a decoder's rotary embedding, KV cache and attention in one.

Each row of the batch has its own length, which is data. It masks scores and says where the new
keys go in the cache, but decides no shape, so one plan serves all lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.assumptions import ASSUMED
from ansorlite.frontend.operators.caches import start_if
from ansorlite.frontend.operators.fused import rotate_heads
from ansorlite.frontend.operators.indexing import without_wrapping
from ansorlite.frontend.operators.products import attend, merged_heads, split_heads
from ansorlite.frontend.operators.reductions import rms_norm
from ansorlite.frontend.operators.shapes import scalar, static
from ansorlite.frontend.operators.slicing import split
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import sizes_in, static_sizes
from ansorlite.ir.define import equal, tanh
from ansorlite.ir.expr import (
    FALSE,
    Expr,
    all_of,
    apply,
    as_index,
    cast,
    const,
    less,
    not_negative,
    position,
)
from ansorlite.ir.index import Ix, bounds, larger_of, symbols_in
from ansorlite.ir.tensor import Tensor, compute
from ansorlite.ir.updates import overwrite

Maybe = Tensor | None


@dataclass(frozen=True)
class _Lengths:
    """How many tokens there are, in each row of the batch and in all."""

    #: Each row's length with the new tokens, less one.
    last: Tensor
    #: The node's `total_sequence_length`, which no row exceeds.
    total: Expr
    new: Ix
    #: The extents of the cache that comes in, of the one that goes out, and of its part in use.
    past: Ix
    present: Ix
    attended: Ix

    @property
    def is_prompt(self) -> Expr:
        """Whether nothing is cached yet. Only then may rows be padded, on the right."""
        result: Expr = equal(self.total, position(self.new))
        return result

    def end(self, row: Ix) -> Expr:
        """The row's length. As an index, it gets realistic samples when kernels are checked."""
        return position(as_index(self.last[row], self.attended) + 1)

    def start(self, row: Ix) -> Expr:
        """The place of the row's first new token."""
        return position(as_index(self.end(row) - self.new, self.past + 1))

    def fit(self, row: Ix) -> Expr:
        """Whether the row's tokens are all in the past or new, and have room in the present."""
        end, new = cast(self.last[row], "int64") + 1, position(self.new)
        has_room = [end <= self.total, self.total <= self.attended, new <= self.total]
        return all_of([end > 0, end - new <= self.past, self.is_prompt | (new <= end), *has_room])


def _lengths(last: Tensor, total: Tensor, q: Tensor, past: Ix, bias: Maybe) -> _Lengths:
    """The cache grows to the total length, unless it is a longer buffer that is filled in place.

    A total that depends on data can give no shape, so then the past must be such a buffer.
    """
    batch, _, new, _ = q.shape
    if last.size != batch:
        raise Error(f"seqlens_k needs a length for each of {batch} rows, but is {last!r}")
    value, known = cast(scalar(total), "int64"), sizes_in(total)
    if known is not None:
        size, value = known[0], position(known[0])
    else:
        size = larger_of(past, new) if bias is None else bias.shape[3]
    is_gap = bounds(size - past)[0] > 0 and bounds(past + new - size)[0] > 0 and past != 0
    if known is not None and (is_gap or bounds(size - past - new)[0] > 0):
        raise Error(f"a past of {past} and {new} new tokens do not make a total length of {size}")
    if known is not None and symbols_in(size - past - new) and (assumed := ASSUMED.get()):
        assumed.hidden.totals.append((size, past, new))
    return _Lengths(last.reshape([batch]), value, new, past, larger_of(past, size), size)


def _heads(q: Tensor, k: Maybe, v: Maybe, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    """Queries, keys and values as [batch, head, token, depth]. `q` may hold all three."""
    if q.rank != 3 or (k is None) != (v is None):
        raise Error("it takes a query of three dimensions, with both a key and a value or neither")
    if k is None or v is None:
        depth = static_sizes(q.shape[2:])[0] // (heads + 2 * kv_heads)
        q, k, v = split(q, [n * depth for n in (heads, kv_heads, kv_heads)], outputs=3, axis=-1)
    if k.shape[:2] != q.shape[:2]:
        raise Unsupported(f"it needs a new key for each query, but has {k!r} for {q!r}")
    return split_heads(q, heads), split_heads(k, kv_heads), split_heads(v, kv_heads)


def _rotary_positions(given: Maybe, lengths: _Lengths, rows: int) -> Callable[[Ix, Ix], Expr]:
    """A prompt counts on from the first position given. A negative one is outside the table."""
    shape = lengths.last.shape[0], lengths.new
    if given is None:
        return lambda b, s: lengths.start(b) + s
    if given.shape != shape:
        raise Error(f"position_ids must have the shape {list(shape)}, not {list(given.shape)}")

    def element(b: Ix, s: Ix) -> Expr:
        time = apply("where", lengths.is_prompt, given[0, 0] + s, given[b, s])
        return without_wrapping(time, rows)

    return element


def _updated_cache(past: Maybe, new: Tensor, lengths: _Lengths, bias: Maybe) -> Tensor:
    """Each row's past, then its new tokens, then zeros. Lengths that do not fit fail the run."""
    batch, heads, _, depth = new.shape
    if past is not None and past.shape != (wanted := (batch, heads, lengths.past, depth)):
        raise Error(f"the past must have the shape {list(wanted)}, not {list(past.shape)}")

    def start(i: Sequence[Ix]) -> Ix:
        fits = lengths.fit(i[0])
        if bias is not None:
            fits &= equal(lengths.total, position(bias.shape[3]))
        if fits is FALSE:
            raise Error("seqlens_k and total_sequence_length do not fit the other inputs")
        return start_if(fits, lengths.start(i[0]), lengths.present)

    if past is None:
        past = compute([batch, heads, 0, depth], lambda *_: const(0, new.dtype))
    return overwrite(past, new, 2, start, cleared_up_to=lengths.present)


def _attended(cache: Tensor, length: Ix, sinks: int) -> Tensor:
    """The first tokens of a cache, after a row of zeros for each sink."""
    batch, heads, _, depth = cache.shape

    def element(b: Ix, h: Ix, t: Ix, d: Ix) -> Expr:
        return apply("where", not_negative(t - sinks), cache[b, h, t - sinks, d], 0)

    return compute([batch, heads, length + sinks, depth], element)


@lowers("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Maybe,
    value: Maybe,
    past_key: Maybe,
    past_value: Maybe,
    seqlens_k: Tensor,
    total_length: Tensor,
    cosines: Maybe = None,
    sines: Maybe = None,
    position_ids: Maybe = None,
    bias: Maybe = None,
    head_sink: Maybe = None,
    k_scale: Maybe = None,
    v_scale: Maybe = None,
    q_gain: Maybe = None,
    k_gain: Maybe = None,
    query_seqlens: Maybe = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    causal: int = 1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Tensor, ...]:
    refused = {
        "a quantized cache": {k_scale, v_scale} != {None}
        or {k_quant_type, v_quant_type} != {"NONE"},
        "query_seqlens": query_seqlens is not None,
        "causal=0": not causal,
        "qk_output": qk_output,
        "sliding_window_cache": sliding_window_cache,
    }
    if used := [name for name, is_used in refused.items() if is_used]:
        raise Unsupported(f"it is not supported with {' or '.join(used)}")
    if (past_key is None) != (past_value is None) or (q_gain is None) != (k_gain is None):
        raise Error("past keys and values come together, and so do the weights of the two norms")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    lengths = _lengths(
        seqlens_k, total_length, q, 0 if past_key is None else past_key.shape[2], bias
    )
    if q_gain is not None and k_gain is not None:
        q, k = (rms_norm(x, g, epsilon=qk_norm_epsilon) for x, g in ((q, q_gain), (k, k_gain)))
    if do_rotary:
        if cosines is None or sines is None:
            raise Error("do_rotary needs cos_cache and sin_cache")
        times = _rotary_positions(position_ids, lengths, static(cosines)[0])
        q, k = (rotate_heads(x, times, cosines, sines, rotary_interleaved) for x in (q, k))
    if head_sink is None and smooth_softmax == 1:
        head_sink = compute([num_heads], lambda _: const(0, query.dtype))
    keys, values = (
        _updated_cache(past, new, lengths, bias).astype(query.dtype)
        for past, new in ((past_key, k), (past_value, v))
    )
    y = _attention(q, keys, values, lengths, bias, head_sink, scale, softcap, local_window_size)
    return merged_heads(y).astype(query.dtype), keys, values


def _attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: _Lengths,
    bias: Maybe,
    sink: Maybe,
    scale: float,
    softcap: float,
    window: int,
) -> Tensor:
    """A sink is one more key, before all others, with a given score and a value of zero."""
    (batch, heads, new), (depth,), sinks = (
        q.shape[:3],
        static_sizes(q.shape[3:]),
        int(sink is not None),
    )
    if sink is not None and sink.shape != (heads,):
        raise Error(f"head_sink needs a number for each of {heads} heads, but is {sink!r}")
    if bias is not None and not (
        bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads) and bias.shape[2] == new
    ):
        raise Error(f"the attention bias {bias!r} does not fit the queries {q!r}")

    def score(product: Expr, b: Ix, h: Ix, s: Ix, column: Ix) -> Expr:
        t, own = column - sinks, lengths.start(b) + s
        value = product * (scale or depth**-0.5)
        if softcap > 0:
            value = softcap * tanh(value / softcap)
        if bias is not None:
            value += apply("where", less(t, bias.shape[3]), bias[b, h, s, t], 0)
        is_seen = (position(t) <= own) & (position(t) < lengths.end(b))
        if window >= 0:
            is_seen &= own - window < position(t)
        value = apply("where", is_seen, value, -math.inf)
        if sink is not None:
            value = apply("where", less(t, 0), sink[h], value)
        # The longest row's causal mask needs no data, so a kernel can skip the blocks it hides.
        return apply("where", less(s + lengths.attended - new, t), -math.inf, value)

    keys, values = (_attended(cache, lengths.attended, sinks) for cache in (keys, values))
    may_be_empty = sink is None and (bias is not None or window >= 0)
    return attend(q, keys, values, score, guarded=may_be_empty)[0]
