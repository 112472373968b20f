"""GroupNorm and InstanceNorm of images, in steps that suit any order in memory.

One program takes a small group whole. A large one is scattered over a channels-last image, and
there are too few to fill a GPU. So each line of pixels gives its own mean and deviation for each
channel, and a second step merges those. As in Chan's parallel algorithm, no large squares are
subtracted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ansorlite.ir.define import sqrt
from ansorlite.ir.expr import Expr, Load, apply, cast, less
from ansorlite.ir.index import Ix, Mod, ceil_div, flatten, highest, product, symbols_in
from ansorlite.ir.node import walk
from ansorlite.ir.summaries import BOXES
from ansorlite.ir.tensor import Tensor, compute, constant, sum_over

#: Up to this many elements in a group, or pixels in a line, one kernel does better.
_SMALL_GROUP, _SHORT_LINE = 4096, 8
#: A signal of one dimension is cut into lines of this length.
_LINE = 128
#: An image is cut into boxes if that leaves its producer tiles that are wide and many enough.
_FEWEST_CHANNELS, _FILLING = 64, 3 << 19


def grouped_image(x: Tensor, groups: Ix) -> Tensor | None:
    """`x`, or the tensor that it is a reshape of, if that has channels in so many groups."""
    if x.rank == 3 and x.is_view and isinstance(x.body, Load):
        source = x.body.tensor
        if (
            x.body.offset == flatten(x.indices, x.shape)
            and (source.shape[:1], source.size) == (x.shape[:1], x.size)
            and has_groups(source, groups)
        ):
            return source
    return x if has_groups(x, groups) else None


def has_groups(x: Tensor, groups: Ix) -> bool:
    if x.rank < 3 or not isinstance(channels := x.shape[1], int) or not isinstance(groups, int):
        return False
    return groups > 0 and not channels % groups and highest(x.size) > 0


def has_large_groups(x: Tensor, groups: Ix) -> bool:
    is_large = highest(product(x.shape[1:])) > _SMALL_GROUP * highest(groups)
    return is_large and highest(x.shape[-1]) > _SHORT_LINE


def standardise_image(x: Tensor, groups: Ix, epsilon: float) -> Tensor:
    batch, channels, *pixels = x.shape
    share = channels // groups
    if not has_large_groups(x, groups):
        return _in_one_kernel(x, groups, epsilon)
    each_line = _moments_of_boxes(x, box) if (box := _box(x)) else _moments_of_lines(x)

    def of_group(n: Ix, place: Ix) -> Expr:
        def moment(number: int) -> Callable[..., Expr]:
            first = place % channels // share * share
            return lambda own, *line: each_line[(n, first + own, *line, number)]

        def average(value: Callable[..., Expr]) -> Expr:
            lines = [share, *each_line.shape[2:-1]]
            if len(pixels) > 1:
                return sum_over(lines, value) / product(lines)
            total = sum_over(lines, lambda *k: value(*k) * _length_of_line(pixels[0], k[1]))
            return total / (share * pixels[0])

        mean = average(moment(0))
        variance = average(lambda *k: (moment(0)(*k) - mean) ** 2 + moment(1)(*k) ** 2)
        return apply("where", less(place, channels), mean, 1 / sqrt(variance + epsilon))

    # Each channel's mean and then its scale, so that the last step loads both as vectors.
    moments = compute([batch, 2 * channels], of_group)
    return compute(
        x.shape, lambda n, c, *i: (x[(n, c, *i)] - moments[n, c]) * moments[n, channels + c]
    )


def _in_one_kernel(x: Tensor, groups: Ix, epsilon: float) -> Tensor:
    batch, channels, *pixels = x.shape
    share = channels // groups

    def average(y: Tensor) -> Tensor:
        def of_group(n: Ix, group: Ix) -> Expr:
            total = sum_over([share, *pixels], lambda c, *i: y[(n, group * share + c, *i)])
            return total / (share * product(pixels))

        return compute([batch, groups], of_group)

    mean = average(x)
    centred = compute(x.shape, lambda n, c, *i: x[(n, c, *i)] - mean[n, c // share])
    scale = 1 / sqrt(average(centred * centred) + epsilon)
    return compute(x.shape, lambda n, c, *i: centred[(n, c, *i)] * scale[n, c // share])


def _moments_of_lines(x: Tensor) -> Tensor:
    """`[batch, channel, *line, 2]`: the mean and the deviation of each line."""
    length = x.shape[-1]

    def of_line(n: Ix, c: Ix, *place: Ix) -> Expr:
        *line, which = place

        def average(value: Callable[[Expr], Expr]) -> Expr:
            if x.rank > 3:
                return sum_over(length, lambda k: value(x[(n, c, *line, k)])) / length

            def term(k: Ix) -> Expr:
                at = line[0] * _LINE + k
                return apply("where", less(at, length), value(x[n, c, at]), 0)

            return sum_over(_LINE, term) / _length_of_line(length, line[0])

        return _moment(average, which)

    lines = x.shape[2:-1] or [ceil_div(length, _LINE)]
    return compute([*x.shape[:2], *lines, 2], of_line)


def _box(x: Tensor) -> list[tuple[int, int]] | None:
    """The side and the step, down and across, of boxes that are tiles of the image's producer.

    A sub-pixel or transposed convolution has a tile for each phase, whose pixels are a step apart.
    """
    if x.rank != 4 or x.body is None or symbols_in(x.shape[1:]):
        return None
    channels, *pixels = map(highest, x.shape[1:])
    size = BOXES[0] if channels % 128 == 0 else BOXES[1]
    if highest(x.size) < _FILLING or channels < _FEWEST_CHANNELS:
        return None
    moduli = [node for node in walk(x.body) if isinstance(node, Mod)]
    down, across = (
        next((highest(node.divisor) for node in moduli if node.free == {axis}), 1)
        for axis in x.axes[2:]
    )
    width = math.gcd(size, pixels[1] // across)
    is_exact = pixels[0] % (size // width * down) == pixels[1] % (width * across) == 0
    return [(size // width, down), (width, across)] if is_exact else None


def _moments_of_boxes(x: Tensor, box: Sequence[tuple[int, int]]) -> Tensor:
    """`[batch, channel, row, phase, column, phase, 2]`: the mean and the deviation of each box."""
    sides, steps = zip(*box, strict=True)

    def of_box(n: Ix, c: Ix, *place: Ix) -> Expr:
        def pixel(*offsets: Ix) -> Expr:
            each = zip(place[0:4:2], sides, offsets, steps, place[1:4:2], strict=True)
            return x[(n, c, *((at * side + k) * step + phase for at, side, k, step, phase in each))]

        def average(value: Callable[[Expr], Expr]) -> Expr:
            return sum_over(sides, lambda *k: value(pixel(*k))) / math.prod(sides)

        return _moment(average, place[-1])

    counts = [(n // (side * step), step) for n, (side, step) in zip(x.shape[2:], box, strict=True)]
    return compute([*x.shape[:2], *counts[0], *counts[1], 2], of_box)


def _moment(average: Callable[[Callable[[Expr], Expr]], Expr], which: Ix) -> Expr:
    """The mean (0) or the deviation (1) of the values over which `average` takes a function."""
    mean = average(lambda v: v)
    return apply("where", less(which, 1), mean, sqrt(average(lambda v: (v - mean) ** 2)))


def _length_of_line(length: Ix, line: Ix) -> Expr:
    """Of a signal of that length. The last line may be short."""
    rest = length - line * _LINE
    return cast(apply("where", less(rest, _LINE), rest, _LINE), "float32")


def for_each_channel(parameter: Tensor, channels: Ix) -> Tensor:
    """A value for each group, repeated for the channels in it."""
    share = channels // parameter.shape[0]
    if parameter.value is not None:
        return constant(np.repeat(parameter.value, highest(share)))
    return compute([channels], lambda c: parameter[c // share])
