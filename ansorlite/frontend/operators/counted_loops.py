"""A Loop whose number of steps follows from sizes, by its trip count or by a counter of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ansorlite.frontend.assumptions import Assumptions
from ansorlite.frontend.cases import plainest
from ansorlite.frontend.late_values import is_ragged
from ansorlite.frontend.operators.sequences import Growing, grown_by
from ansorlite.frontend.operators.shapes import move_dim
from ansorlite.frontend.operators.slicing import concat
from ansorlite.frontend.ragged import end_to_end
from ansorlite.frontend.registry import Body, TensorList
from ansorlite.frontend.sizes import as_extent, larger, sizes_in, smaller, tensor_of_sizes
from ansorlite.frontend.vectorizing import NotAtOnce, Rows, Steps, steps_at_once
from ansorlite.ir import dtypes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.expr import Apply, Const, Expr, Load, apply, const, inside
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.tensor import Tensor, compute, constant, placeholder

#: A loop of up to this many steps is written out, which keeps each step's number known.
FEW_STEPS = 32
#: Too many to tabulate, which would take seconds for each question about a step.
_MOST_STEPS = 1 << 25
#: Each step of a loop in the plan copies what has been collected so far.
MOST_COLLECTED = 1 << 14

#: From a number of steps to what the body then takes, by its places: only their shapes count.
Grown = Callable[[Ix], dict[int, Tensor]]


def is_few(count: Ix) -> bool:
    return isinstance(count, int) and count <= FEW_STEPS


def _counters_at(counters: Mapping[int, Tensor], step: Ix) -> dict[int, Tensor]:
    return {
        place: tensor_of_sizes([(sizes_in(x) or [0])[0] + step], [1] * x.rank, x.dtype)
        for place, x in counters.items()
    }


def _find_counters(
    assumed: Assumptions, given: Sequence[Tensor], body: Body, carried: Sequence[int]
) -> dict[int, Tensor]:
    """The body's inputs that go up by one in each step, by their places."""
    found: dict[int, Tensor] = {}
    for place in carried:
        x, steps = given[place], Steps(assumed, _MOST_STEPS)
        if x.dtype in dtypes.INTEGERS and x.size == 1 and sizes_in(x):
            now, later = (_counters_at({place: x}, steps.symbol.index + n) for n in (0, 1))
            with suppress(NotAtOnce), steps.lowering():
                (y,) = body(
                    *(now.get(n, each) for n, each in _unknown(given, carried)), only=[place - 1]
                )
                found |= {place: x} if sizes_in(y) == sizes_in(later[place]) else {}
    return found


def _unknown(given: Sequence[Tensor], carried: Sequence[int]) -> list[tuple[int, Tensor]]:
    """The body's inputs by their places, with nothing known of those that change."""
    return [
        (n, placeholder(x.shape, x.dtype) if n in (0, *carried) else x) for n, x in enumerate(given)
    ]


def _steps_until_false(
    assumed: Assumptions,
    inputs: Sequence[tuple[int, Tensor]],
    body: Body,
    counters: Mapping[int, Tensor],
    growth: Grown | None,
) -> tuple[list[Ix], bool]:
    """Each limit that the body's condition puts on the steps, and whether it tests nothing else."""
    steps = Steps(assumed, _MOST_STEPS if growth is None else MOST_COLLECTED)
    known = {} if growth is None else growth(steps.symbol.index)
    known |= {0: steps.number} | _counters_at(counters, steps.symbol.index)
    with steps.lowering():
        (more,) = body(*(known.get(n, x) for n, x in inputs), only=[0])
        tests = [sizes_in(test) for test in ([more] if sizes_in(more) else _conjuncts(more))]
    lasts = [plainest(x[0] - 1) + steps.symbol.index for x in tests if x and x != [1]]
    limits = [larger(last + 2, 1) for last in lasts if not steps.varies(last)]
    return limits, all(tests) and len(limits) == len(lasts)


def _conjuncts(condition: Tensor) -> list[Tensor]:
    """A scripted loop with a `break` tests its counter and a flag."""

    def tests_in(value: Expr) -> list[Tensor]:
        return _conjuncts(value.tensor if isinstance(value, Load) else compute([], lambda: value))

    match condition.body:
        case Apply("and", (a, b)) | Apply("where", (a, b, Const(False))):
            return tests_in(a) + tests_in(b)
        case Apply("where", (a, Const(False), b)):
            return tests_in(~a) + tests_in(b)
    return [condition]


@dataclass(frozen=True)
class Counted:
    count: Ix
    #: Otherwise data may end it sooner.
    is_exact: bool
    #: The body's inputs in the first step, the places of those that change, and its counters.
    given: Sequence[Tensor]
    carried: Sequence[int]
    counters: Mapping[int, Tensor]


def count_steps(
    assumed: Assumptions,
    trips: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Tensor],
    body: Body,
    growth: Grown | None = None,
) -> Counted:
    """Raises `NotAtOnce` unless sizes bound the steps. Without `growth`, shapes must not change."""
    going = constant(np.array(True)) if condition is None else condition
    limit, starts = None if trips is None else sizes_in(trips), sizes_in(going)
    yes = constant(np.ones([1] * going.rank, bool))
    given = [constant(np.array(0, np.int64)), yes, *initial]
    carried = [n for n in range(2, len(given)) if not body.passes_on(n, n - 1)]
    counters = _find_counters(assumed, given, body, carried)
    allowed, is_exact = _steps_until_false(
        assumed, _unknown(given, carried), body, counters, growth
    )
    if condition is None and (allowed or not is_exact):
        raise NotAtOnce("the body ends a loop that was given no condition")
    if not (ends := [larger(n, 0) for n in (*(limit or ()), *allowed)]):
        raise NotAtOnce("sizes give the loop no end")
    count = as_extent(reduce(smaller, ends) * (starts[0] if starts else 1))
    is_exact = is_exact and bool(starts) and (trips is None or bool(limit))
    return Counted(count, is_exact, given, carried, counters)


def _emptied(x: Tensor, dim: int) -> Tensor:
    return compute([*x.shape[:dim], 0, *x.shape[dim + 1 :]], lambda *_: const(0, x.dtype))


def _piece_for(x: Tensor, dim: int, piece: Tensor) -> Tensor:
    """What a step appends to `x`. Where data decide a size that must be x's, a run checks it."""
    if (piece.dtype, piece.rank) != (x.dtype, x.rank):
        raise NotAtOnce("a state changes its type or its rank")
    shape = [*x.shape[:dim], piece.shape[dim], *x.shape[dim + 1 :]]
    gaps = [a - b for a, b in zip(piece.shape, shape, strict=True) if a != b]
    if not all(map(is_ragged, gaps)):
        raise NotAtOnce("a state changes its shape")
    fits = bounds_check(inside(gaps, [1] * len(gaps)))
    return compute(shape, lambda *i: apply("where", fits, piece[i], const(0, x.dtype)))


def _joined(pieces: Rows, dim: int) -> Tensor:
    if pieces.lengths is not None:
        return end_to_end(pieces.tensor, dim, pieces.lengths)
    count, *shape = pieces.tensor.shape
    shape[dim] *= count
    return move_dim(pieces.tensor, 0, dim).reshape(shape)


def loop_at_once(assumed: Assumptions, loop: Counted, body: Body) -> list[Tensor]:
    """The outputs of a Loop, with no wait between its steps. Raises `NotAtOnce` if it needs one.

    A state that the body only appends to is not carried: its pieces are collected and joined.
    """
    count, given, carried, counters = loop.count, loop.given, loop.carried, loop.counters
    if not loop.is_exact:
        raise NotAtOnce("data decide the number of steps")
    lists = {n: x for n in carried if isinstance(x := given[n], TensorList)}
    axes = {n: body.appends(n, n - 1) for n in carried if n not in lists}
    joins = {n: given[n].dim(axis) for n, axis in axes.items() if axis is not None}
    if count == 0 or (count == 1 and not joins) or highest(count) > _MOST_STEPS:
        raise NotAtOnce("the loop has too few or too many steps")
    states = [n for n in carried if n not in (*counters, *lists, *joins)]

    def step(number: Tensor, *own: Tensor) -> list[Tensor]:
        known = {0: number, **dict(zip(states, own, strict=True))}
        known |= _counters_at(counters, (sizes_in(number) or [0])[0])
        known |= {n: Growing.like(x) for n, x in lists.items()}
        known |= {n: _emptied(given[n], dim) for n, dim in joins.items()}
        results = [given[1], *body(*(known.get(n, x) for n, x in enumerate(given)))]
        grown = [Growing.after_step(results[n]) for n in lists]
        if any(x.when is not None for x in grown):
            raise NotAtOnce("only some steps add to a sequence")
        added = (x.items[0] for x in grown)
        pieces = (_piece_for(given[n], dim, results[n]) for n, dim in joins.items())
        return [*(results[n] for n in states), *pieces, *added, *results[len(given) :]]

    first = [given[n] for n in states]
    last, rows = steps_at_once(assumed, count, first, step, if_ragged=is_few(count))
    pieces, rows = rows[: len(joins)], rows[len(joins) :]
    if any(x.lengths is not None for x in rows[len(lists) :]):
        raise NotAtOnce("an output that is collected changes its shape from step to step")
    final = dict(zip(states, last, strict=True)) | _counters_at(counters, count)
    final |= {n: grown_by(x, own) for (n, x), own in zip(lists.items(), rows, strict=False)}
    for (n, dim), own in zip(joins.items(), pieces, strict=True):
        final[n] = concat(given[n], _joined(own, dim), axis=dim)
    kept = [final.get(n, x) for n, x in enumerate(given)]
    return [*kept[2:], *(x.tensor for x in rows[len(lists) :])]
