"""Operators that carry a cache from call to call."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.errors import Error
from ansorlite.frontend.demands import demand_at_most, demand_shape, with_shape
from ansorlite.frontend.operators.slicing import concat
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import as_extent
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import exp
from ansorlite.ir.expr import Expr, all_of, apply, as_index, const, less, position
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import Tensor, compute, sum_over
from ansorlite.ir.updates import overwrite

_MOST_ROWS_AS_ONE = 16


def start_if(fits: Expr, start: Expr, room: Ix) -> Ix:
    """Where a write starts. Unless it `fits` the run fails, and nothing is written."""
    return as_index(apply("where", bounds_check(fits), start, position(room)), room + 1)


@lowers("TensorScatter", since=24)
def write_into_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    dim, wraps = cache.dim(axis), {"linear": False, "circular": True}[mode]
    room, length, batch = cache.shape[dim], update.shape[dim], cache.shape[0]
    beside = [*cache.shape[:dim], length, *cache.shape[dim + 1 :]]
    if dim == 0 or not demand_at_most(length, room) or not demand_shape(update.shape, beside):
        raise Error(f"{update!r} does not fit {cache!r} along axis {axis}")

    def start(i: Sequence[Ix]) -> Ix:
        if starts is None:
            return 0
        if wraps:
            return as_index(apply("rem", apply("rem", starts[i[0]], room) + room, room), room)
        # If one row of a small batch is full, none is written.
        rows = range(highest(batch)) if highest(batch) <= _MOST_ROWS_AS_ONE else i[:1]
        fit = (
            less(batch - 1, row) | ((starts[row] >= 0) & (starts[row] <= position(room - length)))
            for row in rows
        )
        return start_if(all_of(list(fit)), starts[i[0]], room)

    piece = with_shape(update, beside)
    return overwrite(cache, piece, dim, start, wraps=wraps) if update.size != 0 else cache


@lowers("CausalConvWithState", since=27)
def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """A depthwise window that goes on from the last call's samples, and those for the next."""
    (batch, channels, length), taps = x.shape, weight.shape[-1]
    if dilation < 1 or not demand_at_most(1, taps):
        raise Error("the kernel's size and its dilation must be at least 1")
    state = [batch, channels, as_extent((taps - 1) * dilation)]
    past = compute(state, lambda *_: const(0, x.dtype)) if past is None else past
    for given, shape in (weight, [channels, 1, taps]), (bias, [channels]), (past, state):
        if given is not None and not demand_shape(given.shape, shape):
            raise Error(f"{given!r} must have the shape {shape_text(shape)}")
    joined = concat(past, x, axis=2)

    def element(b: Ix, c: Ix, t: Ix) -> Expr:
        total = sum_over(taps, lambda k: weight[c, 0, k] * joined[b, c, t + k * dilation])
        return total if bias is None else total + bias[c]

    y, present = compute(x.shape, element), compute(state, lambda b, c, t: joined[b, c, t + length])
    is_gated = {"none": False, "silu": True, "swish": True}[activation]
    return y / (1 + exp(-y)) if is_gated else y, present
