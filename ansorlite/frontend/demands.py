"""What operators demand of sizes. If only some sizes in range meet a demand, it becomes a guard."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ansorlite.frontend.assumptions import ASSUMED, Reimport
from ansorlite.frontend.sizes import (
    SizeDependent,
    is_equal,
    is_nonzero,
    known_sign,
    simplest,
)
from ansorlite.frontend.step_sizes import demand_of_step, is_padded, stretched_in_step
from ansorlite.ir.expr import Expr, apply, const, inside
from ansorlite.ir.index import Div, Ix, Shape, symbols_in, with_symbols
from ansorlite.ir.node import walk
from ansorlite.ir.tensor import Tensor, compute


def demand_at_most(a: Ix, b: Ix) -> bool:
    """Whether `a <= b` is possible. From then on it is assumed."""
    if (answer := known_sign(b - a)) is not None or (assumed := ASSUMED.get()) is None:
        return bool(answer)
    assumed.watch(assumed.case, a - b, False)
    assumed.demand(b - a)
    return True


def demand_equal(a: Ix, b: Ix) -> bool:
    """Whether `a == b` is possible. From then on it is assumed."""
    if a == b:
        return True
    differs = known_sign(is_nonzero(a - b) - 1)
    if differs is not None or (assumed := ASSUMED.get()) is None:
        return differs is False
    if is_padded(a - b):
        demand_of_step(a - b, b - a)
        return True
    assumed.watch(assumed.case, a - b, True)
    if (fact := assumed.minima.get((a, b), assumed.minima.get((b, a)))) is not None:
        raise Reimport(assumed.case.given(fact))  # Then the minimum is not needed at all.
    assumed.demand_zero(a - b)
    return True


def demand_shape(shape: Sequence[Ix], wanted: Sequence[Ix]) -> bool:
    return len(shape) == len(wanted) and all(map(demand_equal, shape, wanted))


def plainest_of(*extents: Ix) -> Ix:
    """The shortest formula among extents that are equal."""
    return min(extents, key=lambda extent: len(walk(extent)))


def guarded_read(x: Tensor, indices: Sequence[Ix]) -> Expr:
    """An element that may lie inside the tensor only because of a guard.

    A kernel is checked on its own, at sizes that know no guards, so it must be defined there too.
    """
    assumed = ASSUMED.get()
    if assumed is None or not assumed.case.facts:
        return x[indices]
    return apply("where", inside(indices, x.shape), x[indices], const(0, x.dtype))


def with_shape(x: Tensor, shape: Sequence[Ix]) -> Tensor:
    """The tensor under other formulas for its extents, which are known to be equal."""
    return x if x.shape == tuple(shape) else compute(shape, lambda *i: guarded_read(x, i))


def with_simplest_shape(x: Tensor) -> Tensor:
    if (shape := tuple(e if isinstance(e, int) else simplest(e) for e in x.shape)) == x.shape:
        return x
    return compute(shape, lambda *i: x[i] if x.body is None or x.kept else x.at(i))


def broadcast_extent(a: Ix, b: Ix) -> Ix | None:
    """What two extents other than 1 broadcast to, if they can.

    Two that vary are mostly taken to be equal: with a branch for each way in which one might be 1,
    a few inputs whose dimensions are named apart would have dozens. It is asked only if samples
    show them to differ, or if one is the quotient of another dimension, as a head's size is.
    """
    if (assumed := ASSUMED.get()) is None:
        return a if demand_equal(a, b) else None
    if is_padded(a - b) and known_sign(is_nonzero(a - b) - 1) is None:
        raise SizeDependent("it may broadcast a size that data decide in a loop's step")
    assumed.watch(assumed.case, a - b, True)
    asks = isinstance(a, int) or isinstance(b, int) or assumed.differs_in_sample(a, b)
    ones = [extent for extent in (a, b) if known_sign(is_nonzero(extent - 1) - 1) is None]
    parts = walk(*(with_symbols(extent, assumed.case.origins) for extent in ones))
    is_unrelated = symbols_in(a) != symbols_in(b) and assumed.minima.keys().isdisjoint(
        [(a, b), (b, a)]
    )
    asks |= is_unrelated and any(isinstance(part, Div) for part in parts)
    if is_equal(a, b) if asks and ones else demand_equal(a, b):
        return plainest_of(a, b)
    return a if is_equal(b, 1) else b if demand_equal(a, 1) else None


def broadcastable(*shapes: Sequence[Ix]) -> list[Shape]:
    """The shapes, with one formula for the extents that broadcasting needs to be equal."""
    found = [list(shape) for shape in shapes]
    for dim in range(-max(map(len, shapes), default=0), 0):
        long = [shape for shape in found if len(shape) >= -dim]
        for first, second in itertools.combinations(long, 2):
            a, b = first[dim], second[dim]
            if a != b and 1 not in (a, b) and (whole := broadcast_extent(a, b)) is not None:
                for shape in (shape for shape in long if shape[dim] in (a, b)):
                    shape[dim] = whole if is_equal(shape[dim], whole) else 1
    return list(map(tuple, found))


def broadcast_together(inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    given = stretched_in_step([x for x in inputs if x is not None])
    found = map(with_shape, given, broadcastable(*(x.shape for x in given)))
    return [None if x is None else next(found) for x in inputs]
