"""A wide window over a large image of few channels, as the first layer of a ResNet is.

Gathering its operand costs a load for each element of each window. So the image is first stored
padded and channels-last. One line of a window is then a run of memory, which starts on 16 bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.operators.shapes import at_or
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr, Load, apply, const, less
from ansorlite.ir.index import Ix, flatten, highest, symbols_in, unflatten
from ansorlite.ir.quantization import as_quantized
from ansorlite.ir.tensor import Tensor, compute, constant, sum_over

_VECTOR = 8  # Elements of 16 bits in the widest load.
#: It pays for its launch with this many gathered elements, if each pixel is in this many windows.
_MANY_TERMS, _MANY_WINDOWS = 1 << 22, 6
_MOST_PADDING = 1.6  # The factor by which zeros may lengthen the sum.


def stem_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    paddings: Sequence[Ix],
    positions: Sequence[Ix],
) -> Tensor | None:
    """An undilated convolution of an image in one group, if it is of that kind.

    `paddings` are those before each dimension, and `positions` the result's extents. Zero weights
    round a line up to a power of two. Floats past the window are masked, for they may be NaN.
    """
    is_plain = w.value is not None and w.dtype in dtypes.FLOATS
    forms = [None if t.body is None else as_quantized(t.body) for t in (x, w)]
    is_quantized = w.value is None and all(t and t.steps.dtype in dtypes.INTEGERS for t in forms)
    if x.rank != 4 or not (is_plain or (is_quantized and is_known(w))):
        return None
    if symbols_in(x.shape[1:], w.shape):
        return None
    filters, channels, height, width = map(highest, w.shape)
    batch, rows, columns = map(highest, (x.shape[0], *positions))
    unit = _VECTOR // math.gcd(_VECTOR, strides[1])
    depth = -(-channels // unit) * unit
    line = 1 << (width * depth - 1).bit_length()
    if (
        channels >= _VECTOR
        or batch * rows * columns * channels * height * width < _MANY_TERMS
        or height * width < _MANY_WINDOWS * math.prod(strides)
        or line > _MOST_PADDING * width * channels
        or line % depth
        or line % _VECTOR
    ):
        return None
    pixels = (columns - 1) * strides[1] + line // depth
    shape = (rows - 1) * strides[0] + height, -(-pixels // _VECTOR) * _VECTOR, depth

    def padded(n: Ix, place: Ix) -> Expr:
        row, column, c = unflatten(place, shape)
        return at_or(x, [n, c, row - paddings[0], column - paddings[1]], 0)

    image = compute([x.shape[0], math.prod(shape)], padded)  # Flat, so that no layout turns it.
    weights = compute(
        [filters, height, line], lambda f, tap, k: at_or(w, [f, k % depth, tap, k // depth], 0)
    )
    weights = weights if is_quantized else constant(value_of(weights))

    def element(n: Ix, f: Ix, row: Ix, column: Ix) -> Expr:
        def term(tap: Ix, k: Ix) -> Expr:
            place = flatten([row * strides[0] + tap, column * strides[1], k], shape)
            pixel: Expr = Load(image, (n, place))  # Indexing would inline the view.
            if not is_quantized:
                pixel = apply("where", less(k, width * depth), pixel, const(0, pixel.dtype))
            return pixel * weights[f, tap, k]

        total = sum_over([height, line], term)
        return total if bias is None else total + bias[f]

    return compute([x.shape[0], filters, rows, columns], element)
