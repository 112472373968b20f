"""A convolution of a nearest-upsampled image, as sub-pixel convolutions of the original.

Taps that fall on one original pixel have their weights added. Each phase of the result then has
a smaller window of its own: after doubling, 2 x 2 in place of 3 x 3, which is 4/9 of the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ansorlite.frontend.folding import Array
from ansorlite.frontend.operators.shapes import at_or
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Expr, NotNegative
from ansorlite.ir.index import Axis, Div, Ix, highest, lone_atom
from ansorlite.ir.node import substitute, walk
from ansorlite.ir.tensor import Tensor, compute, constant, sum_over


@dataclass(frozen=True)
class _Phases:
    """A window of unit stride along a dimension that has each pixel `count` times."""

    count: int
    taps: int
    before: int

    @property
    def merged_taps(self) -> int:
        return (self.taps - 1) // self.count + 1

    def first_pixel(self, phase: Ix) -> Ix:
        """Where a phase's window begins in the original, from the result's own pixel there."""
        first, second = (-self.before // self.count, (1 - self.before) // self.count)
        if self.count == 2:  # Affine, as a TMA descriptor's corner should be.
            return first + phase * (second - first)
        return (phase - self.before) // self.count

    def merging(self) -> Array:
        """`[tap, merged tap, phase]` is 1 where that tap is added into that merged one."""
        tap, merged, phase = np.indices((self.taps, self.merged_taps, self.count), sparse=True)
        pixel = (phase + tap - self.before) // self.count - (phase - self.before) // self.count
        return np.asarray(pixel == merged)


def _repeats(x: Tensor, dim: int) -> int:
    """How many times in a row a view has each element along a dimension."""
    axis = x.axes[dim]
    for node in walk(x.body):
        match node:
            case Div(operand, int(count)) if lone_atom(operand) is axis and not axis.extent % count:
                pixel, phase = Axis("pixel", axis.extent // count), Axis("phase", count)
                body = substitute(x.body, {axis: pixel.index * count + phase.index})
                if phase not in body.free:
                    return count
    return 1


def upsampled_and_rest(x: Tensor, w: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """If `x` joins an upsampled image to other channels: those two pieces, with their weights.

    A sum of two convolutions then needs no enlarged copy of that image.
    """
    match x.body:
        case Apply("where", (NotNegative(last), _, _)) if w.value is not None and not x.kept:
            end, channels = last + x.indices[1] + 1, x.shape[1]
            if isinstance(end, int) and isinstance(channels, int) and 0 < end < channels:
                cuts = [(0, end), (end, channels)]
                for own in cuts, cuts[::-1]:
                    first, second = (_channels(x, *cut) for cut in own)
                    if first.is_view and any(_repeats(first, d) > 1 for d in range(2, x.rank)):
                        a, b = (constant(w.value[:, start:stop].copy()) for start, stop in own)
                        return [(first, a), (second, b)]
    return None


def _channels(x: Tensor, start: int, stop: int) -> Tensor:
    shape = x.shape[0], stop - start, *x.shape[2:]
    return compute(shape, lambda n, c, *i: x.at([n, start + c, *i]))


def subpixel_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, paddings: Sequence[Ix], positions: Sequence[Ix]
) -> Tensor | None:
    """A convolution of unit strides and dilations in one group, if its input is upsampled.

    `paddings` are those before each dimension, and `positions` the result's extents.
    """
    if not x.is_view or w.value is None or w.dtype not in dtypes.FLOATS:
        return None
    dims = []
    for dim, (before, length) in enumerate(zip(paddings, positions, strict=True), 2):
        count, taps = _repeats(x, dim), highest(w.shape[dim])
        # Otherwise some phases have fewer taps, and a zero in their place would spread a NaN.
        if not isinstance(before, int) or (taps - 1) % count or length % count != 0:
            return None
        if count > 1 and highest(length) <= count:
            return None
        dims.append(_Phases(count, taps, before))
    if all(each.merged_taps == each.taps for each in dims):
        return None
    if (merged := _merged_weights(w.value, dims)) is None:
        return None
    counts = [each.count for each in dims]
    original = compute(
        [*x.shape[:2], *(n // count for n, count in zip(x.shape[2:], counts, strict=True))],
        lambda n, c, *i: x[(n, c, *(at * count for at, count in zip(i, counts, strict=True)))],
    )

    def of_phase(n: Ix, f: Ix, *at: Ix) -> Expr:
        pixels, phases = at[::2], at[1::2]

        def term(c: Ix, *taps: Ix) -> Expr:
            each = zip(dims, pixels, phases, taps, strict=True)
            place = [pixel + own.first_pixel(phase) + tap for own, pixel, phase, tap in each]
            return at_or(original, [n, c, *place], 0) * merged[(f, c, *_in_turn(taps, phases))]

        return sum_over([w.shape[1], *(each.merged_taps for each in dims)], term)

    pixels = [length // count for length, count in zip(positions, counts, strict=True)]
    by_phase = compute([x.shape[0], w.shape[0], *_in_turn(pixels, counts)], of_phase)
    # Without a sum the result would be a view, and `by_phase` would be stored in its own shape.
    shift = bias if bias is not None else constant(np.zeros(highest(w.shape[0]), w.value.dtype))

    def element(n: Ix, f: Ix, *place: Ix) -> Expr:
        digits = ((at // count, at % count) for at, count in zip(place, counts, strict=True))
        return by_phase[(n, f, *(digit for pair in digits for digit in pair))] + shift[f]

    return compute([x.shape[0], w.shape[0], *positions], element)


def _in_turn(first: Sequence[Ix], second: Sequence[Ix]) -> list[Ix]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _merged_weights(weights: Array, dims: Sequence[_Phases]) -> Tensor | None:
    """`[filter, channel, tap, phase, tap, phase, ...]`, unless their type cannot hold the sums."""
    merged = weights.astype(dtypes.in_registers(weights.dtype.name))
    with np.errstate(all="ignore"):
        for each in dims:
            merged = np.tensordot(merged, each.merging().astype(merged.dtype), (2, 0))
        merged = merged.astype(weights.dtype)
    return constant(merged) if np.isfinite(merged).all() else None
