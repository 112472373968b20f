"""Sizes that data decide in a padded step of a loop. The importer cannot split cases over them."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.frontend.assumptions import ASSUMED
from ansorlite.frontend.sizes import is_always_equal, is_nonzero, known_sign, tensor_of_sizes
from ansorlite.ir.expr import Expr, apply, position
from ansorlite.ir.index import Ix, Symbol, highest, symbols_in, with_bounds
from ansorlite.ir.node import walk
from ansorlite.ir.tensor import Tensor, compute, materialize

_MOST_NODES = 16  # In the formula of one size.


def is_padded(*sizes: Ix) -> bool:
    """Whether data decide one in a padded step. A run checks what is demanded of those."""
    if (assumed := ASSUMED.get()) is None or not assumed.pads_steps:
        return False
    return any(symbol in (assumed.step_sizes or ()) for symbol in symbols_in(*sizes))


def demand_of_step(*facts: Ix) -> None:
    """Assume that each is 0 or more. No other pass of the importer could make use of that."""
    assumed = ASSUMED.get()
    assert assumed is not None
    assumed.case = assumed.case.given(*(fact for fact in facts if not known_sign(fact)))


def shortened(size: Ix) -> Ix:
    """A long formula becomes a size of its own. Each clamp would otherwise repeat it many times."""
    if not is_padded(size) or len(walk(size)) <= _MOST_NODES:
        return size
    assumed, value = ASSUMED.get(), materialize(tensor_of_sizes([size], []))
    assert assumed is not None and assumed.step_sizes is not None
    same = (symbol for symbol, x in assumed.step_sizes.items() if x.body is value.body)
    symbol = next(same, None) or Symbol(f"_size{next(assumed.serial)}", 0, highest(size))
    assumed.step_sizes.setdefault(symbol, value)
    return symbol.index


def _broadcast_in_step(extents: Sequence[Ix]) -> Ix:
    """The first that is not 1. Each of the others is demanded to be that, or 1."""
    whole = extents[-1]
    for extent in reversed(extents[:-1]):
        whole += (extent - whole) * is_nonzero(extent - 1)
    whole = shortened(with_bounds(whole, 0, max(map(highest, extents))))
    demand_of_step(*(1 - is_nonzero(n - 1) - is_nonzero(n - whole) for n in extents))
    return whole


def _stretched(x: Tensor, shape: Sequence[Ix]) -> Tensor:
    def element(*i: Ix) -> Expr:
        places = zip(i, x.shape, shape, strict=True)
        return x[[k if own == n else apply("min", position(k), own - 1) for k, own, n in places]]

    return x if x.shape == tuple(shape) else compute(shape, element)


def stretched_in_step(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They are broadcast along each dimension where only a padded step can tell which has a 1."""
    shapes = [list(x.shape) for x in tensors]
    for dim in range(-max(map(len, shapes), default=0), 0):
        long = [shape for shape in shapes if len(shape) >= -dim and shape[dim] != 1]
        extents = sorted(dict.fromkeys(shape[dim] for shape in long), key=lambda n: len(walk(n)))
        if is_padded(*extents) and not all(is_always_equal(n, extents[0]) for n in extents):
            whole = _broadcast_in_step(extents)
            for shape in long:
                shape[dim] = whole
    return list(map(_stretched, tensors, shapes))
