"""Writing new tokens into a cache of a fixed size."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.errors import Error
from ansorlite.frontend.operators.shapes import with_index
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import static_sizes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.expr import Expr, all_of, apply, as_index, less, position
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.tensor import Tensor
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
    (room,), length, batch = static_sizes([cache.shape[dim]]), update.shape[dim], cache.shape[0]
    if (
        dim == 0
        or highest(length) > room
        or with_index(cache.shape, dim, 0) != with_index(update.shape, dim, 0)
    ):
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

    return overwrite(cache, update, dim, start, wraps=wraps) if update.size != 0 else cache
