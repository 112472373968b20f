"""GroupNorm and InstanceNorm of large images, in steps that suit any order in memory.

A group is scattered over a channels-last image, and there are too few groups to fill a GPU. So each
line of pixels gives its own mean and deviation for each channel, and a second step merges those. As
in Chan's parallel algorithm, no large squares are subtracted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ansorlite.ir.define import sqrt
from ansorlite.ir.expr import Expr, Load, apply, less
from ansorlite.ir.index import Ix, flatten, highest, product
from ansorlite.ir.tensor import Tensor, compute, constant, sum_over

#: Up to this many elements in a group, or pixels in a line, one kernel does better.
_SMALL_GROUP, _SHORT_LINE = 4096, 8


def large_image(x: Tensor, groups: Ix) -> Tensor | None:
    """`x`, or the tensor that it is a reshape of, if that is an image with large groups."""
    if x.rank == 3 and x.is_view and isinstance(x.body, Load):
        if x.body.offset != flatten(x.indices, x.shape) or x.body.tensor.shape[:1] != x.shape[:1]:
            return None
        x = x.body.tensor if x.body.tensor.size == x.size else x
    if x.rank < 4 or not isinstance(channels := x.shape[1], int) or not isinstance(groups, int):
        return None
    is_large = highest(product(x.shape[1:])) > _SMALL_GROUP * groups > 0
    return x if is_large and not channels % groups and highest(x.shape[-1]) > _SHORT_LINE else None


def standardise_image(x: Tensor, groups: Ix, epsilon: float) -> Tensor:
    batch, channels, *lines, length = x.shape
    share = channels // groups

    def of_line(*i: Ix) -> Expr:
        return _moments([length], lambda k: x[(*i[:-1], k)], lambda _: 0, i[-1])

    each_line = compute([batch, channels, *lines, 2], of_line)

    def of_group(n: Ix, c: Ix, which: Ix) -> Expr:
        def moment(number: int) -> Callable[..., Expr]:
            return lambda own, *line: each_line[(n, c // share * share + own, *line, number)]

        return _moments([share, *lines], moment(0), lambda *k: moment(1)(*k) ** 2, which, epsilon)

    # Repeated for each channel, so that the last step need not divide its index.
    moments = compute([batch, channels, 2], of_group)
    return compute(
        x.shape, lambda n, c, *i: (x[(n, c, *i)] - moments[n, c, 0]) * (1 / moments[n, c, 1])
    )


def _moments(
    extents: Sequence[Ix],
    value: Callable[..., Expr],
    variance: Callable[..., Expr | int],
    which: Ix,
    epsilon: float = 0,
) -> Expr:
    """The mean (0) or the deviation (1) of equal parts, each with a mean `value` and a variance."""
    count = product(extents)
    mean = sum_over(extents, value) / count
    squares = sum_over(extents, lambda *k: (value(*k) - mean) ** 2 + variance(*k))
    return apply("where", less(which, 1), mean, sqrt(squares / count + epsilon))


def for_each_channel(parameter: Tensor, channels: Ix) -> Tensor:
    """A value for each group, repeated for the channels in it."""
    share = channels // parameter.shape[0]
    if parameter.value is not None:
        return constant(np.repeat(parameter.value, highest(share)))
    return compute([channels], lambda c: parameter[c // share])
