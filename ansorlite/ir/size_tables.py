"""Sizes as tables of their values. Ranges are bounded, so trying every size settles a question."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ansorlite.ir.index import Ix, Symbol, indicator, on_arrays
from ansorlite.ir.node import rewriter

Table = np.ndarray[Any, Any]

_MOST_POINTS = 17_000_000  # Two dimensions of up to 4,096.
_DENOMINATORS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 1024, 4096)


def grid_of(symbols: Sequence[Symbol]) -> dict[str, Table] | None:
    """Every value of each symbol, along a dimension of its own. None if there are too many."""
    counts = [symbol.high - symbol.low + 1 for symbol in symbols]
    if math.prod(counts) > _MOST_POINTS:
        return None
    places = np.indices(counts, sparse=True)
    return {s.name: place + s.low for s, place in zip(symbols, places, strict=True)}


def tabulate(index: Ix, sizes: Mapping[str, Any]) -> Table:
    """An index at many sizes at once."""
    visit = rewriter(lambda n, inner: sizes[n.name] if type(n) is Symbol else on_arrays(n, inner))
    with np.errstate(divide="ignore"):
        return np.asarray(visit(index))


def fit_formula(values: Table, variable: Ix, first: int, most_pieces: int = 1) -> Ix | None:
    """An index that has these values as `variable` counts up from `first`, if one is found.

    It is `c * ((a * variable + b) // d) + e`, in which `b` may change from piece to piece.
    """
    start = int(values[0])
    if not (unit := int(np.gcd.reduce(values - start))):
        return start
    steps = (values - start) // unit
    jumps = np.flatnonzero(np.diff(steps)) + 1
    slopes = [Fraction(int(steps[-1]), len(steps) - 1)]
    if len(jumps) > 1:
        slopes.append(Fraction(int(steps[jumps[-1]] - steps[jumps[0]]), int(jumps[-1] - jumps[0])))
    tried = {slope.limit_denominator(d) for slope in slopes for d in _DENOMINATORS} | {Fraction(0)}
    best = None
    for slope in sorted(tried, key=lambda slope: (slope.denominator, abs(slope))):
        if pieces := _pieces(steps, first, slope, most_pieces):
            best, most_pieces = (slope, pieces), len(pieces) - 1
    if best is None:
        return None
    slope, ((_, offset), *later) = best
    total = variable * slope.numerator + offset
    for place, other in later:
        total, offset = total + indicator(variable - first - place) * (other - offset), other
    return total // slope.denominator * unit + start


def _pieces(steps: Table, first: int, slope: Fraction, most: int) -> list[tuple[int, int]] | None:
    """Where each piece begins, and its `b`."""
    least = steps * slope.denominator - (np.arange(len(steps)) + first) * slope.numerator
    pieces, place = list[tuple[int, int]](), 0
    while len(pieces) < most:
        highs, lows = np.maximum.accumulate(least[place:]), np.minimum.accumulate(least[place:])
        length = int(np.count_nonzero(highs - lows < slope.denominator))
        pieces.append((place, int(highs[length - 1])))
        if (place := place + length) == len(steps):
            return pieces
    return None
