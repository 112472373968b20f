"""Writing new tokens into a cache of a fixed size."""

from __future__ import annotations

from ansorlite.errors import Error
from ansorlite.frontend.operators.shapes import static, with_index
from ansorlite.frontend.registry import lowers
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.expr import Expr, apply, position
from ansorlite.ir.index import Ix
from ansorlite.ir.tensor import Tensor, compute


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
    room, length = static(cache)[dim], static(update)[dim]
    if (
        dim == 0
        or length > room
        or with_index(cache.shape, dim, 0) != with_index(update.shape, dim, 0)
    ):
        raise Error(f"{update!r} does not fit {cache!r} along axis {axis}")

    def element(*i: Ix) -> Expr:
        step = position(i[dim]) - (0 if starts is None else starts[i[0]])
        step = apply("rem", apply("rem", step, room) + room, room) if wraps else step
        is_new = (step >= 0) & (step < length)
        if starts is not None and not wraps:
            is_new &= bounds_check((starts[i[0]] >= 0) & (starts[i[0]] <= room - length))
        return apply("where", is_new, update[with_index(i, dim, step)], cache[i])

    return compute(cache.shape, element) if update.size else cache
