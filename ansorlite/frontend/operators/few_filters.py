"""A convolution with very few filters, as the last layer of a decoder is, in two steps.

Tensor cores would load the image once for each tap, for a product that is mostly padding. So one
product gives every tap's term at every pixel, and a window then adds those up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ansorlite.frontend.operators.shapes import at_or
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr
from ansorlite.ir.index import Ix, flatten, highest
from ansorlite.ir.tensor import Tensor, compute, constant, sum_over

_VECTOR = 8  # Elements of 16 bits in the widest store.
_MOST_COLUMNS, _FEWEST_TAPS = 64, 5
_MANY_TERMS = 1 << 24  # Loaded elements, with which it pays for the second launch.


def conv_by_taps(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    tap_at: Callable[..., Sequence[Ix]],
    shape: Sequence[Ix],
) -> Tensor | None:
    """A convolution of unit strides in one group, if it is of that kind. Its result has `shape`.

    `tap_at(place, tap)` is the pixel that a result meets at one tap.
    """
    if w.value is None or w.dtype not in dtypes.FLOATS or not isinstance(x.shape[1], int):
        return None
    filters, channels, *window = w.value.shape
    taps = math.prod(window)
    columns = -(-taps * filters // _VECTOR) * _VECTOR
    is_narrow = 0 < columns <= min(_MOST_COLUMNS, channels // 2)
    if not is_narrow or taps < _FEWEST_TAPS or highest(x.size) * taps < _MANY_TERMS:
        return None
    values = np.zeros((columns, channels), w.value.dtype)
    values[: taps * filters] = (
        w.value.reshape(filters, channels, taps).transpose(2, 0, 1).reshape(-1, channels)
    )
    weights = constant(values)
    terms = compute(
        [x.shape[0], columns, *x.shape[2:]],
        lambda n, k, *i: sum_over(channels, lambda c: x[(n, c, *i)] * weights[k, c]),
    )

    def element(n: Ix, f: Ix, *place: Ix) -> Expr:
        def term(*tap: Ix) -> Expr:
            return at_or(terms, [n, flatten(tap, window) * filters + f, *tap_at(place, tap)], 0)

        total = sum_over(window, term)
        return total if bias is None else total + bias[f]

    return compute(shape, element)
