"""A Loop whose number of steps follows from sizes, by its trip count or by a counter of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ansorlite.frontend.assumptions import Assumptions
from ansorlite.frontend.cases import plainest
from ansorlite.frontend.operators.sequences import Growing, grown_by
from ansorlite.frontend.registry import Body, TensorList
from ansorlite.frontend.sizes import as_extent, larger, sizes_in, smaller, tensor_of_sizes
from ansorlite.frontend.vectorizing import NotAtOnce, Steps, steps_at_once
from ansorlite.ir import dtypes
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.tensor import Tensor, constant, placeholder

#: A loop of up to this many steps is written out, which keeps each step's number known.
FEW_STEPS = 32
_MOST_STEPS = 1 << 24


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
) -> Ix | None:
    """How many steps the body's condition allows, if the first is taken. None if it allows all."""
    steps = Steps(assumed, _MOST_STEPS)
    known = {0: steps.number} | _counters_at(counters, steps.symbol.index)
    with steps.lowering():
        (more,) = body(*(known.get(n, x) for n, x in inputs), only=[0])
        found = sizes_in(more)
    if found == [1]:
        return None
    if found and not steps.varies(last := plainest(found[0] - 1) + steps.symbol.index):
        return larger(last + 2, 1)
    raise NotAtOnce("data decide whether the loop goes on")


def loop_at_once(
    assumed: Assumptions,
    trips: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Tensor],
    body: Body,
) -> list[Tensor]:
    """The outputs of a Loop, with no wait between its steps. Raises `NotAtOnce` if it needs one."""
    going = constant(np.array(True)) if condition is None else condition
    limit, starts = None if trips is None else sizes_in(trips), sizes_in(going)
    if not starts or (trips is not None and not limit):
        raise NotAtOnce("data decide the number of steps")
    yes = constant(np.ones([1] * going.rank, bool))
    given = [constant(np.array(0, np.int64)), yes, *initial]
    carried = [n for n in range(2, len(given)) if not body.passes_on(n, n - 1)]
    counters = _find_counters(assumed, given, body, carried)
    allowed = _steps_until_false(assumed, _unknown(given, carried), body, counters)
    if condition is None and allowed is not None:
        raise NotAtOnce("the body ends a loop that was given no condition")
    if not (ends := [larger(n, 0) for n in (*(limit or ()), allowed) if n is not None]):
        raise NotAtOnce("the loop has no end")
    count = as_extent(smaller(ends[0], ends[-1]) * starts[0])
    if count in (0, 1) or highest(count) > _MOST_STEPS:
        raise NotAtOnce("the loop has too few or too many steps")
    lists = {n: x for n in carried if isinstance(x := given[n], TensorList)}
    states = [n for n in carried if n not in counters and n not in lists]

    def step(number: Tensor, *own: Tensor) -> list[Tensor]:
        known = {0: number, **dict(zip(states, own, strict=True))}
        known |= _counters_at(counters, (sizes_in(number) or [0])[0])
        known |= {n: Growing.like(x) for n, x in lists.items()}
        results = [yes, *body(*(known.get(n, x) for n, x in enumerate(given)))]
        added = (Growing.added_item(results[n]) for n in lists)
        return [*(results[n] for n in states), *added, *results[len(given) :]]

    first = [given[n] for n in states]
    last, rows = steps_at_once(assumed, count, first, step, if_ragged=is_few(count))
    if any(x.lengths is not None for x in rows[len(lists) :]):
        raise NotAtOnce("an output that is collected changes its shape from step to step")
    final = dict(zip(states, last, strict=True)) | _counters_at(counters, count)
    final |= {n: grown_by(x, own) for (n, x), own in zip(lists.items(), rows, strict=False)}
    kept = [final.get(n, x) for n, x in enumerate(given)]
    return [*kept[2:], *(x.tensor for x in rows[len(lists) :])]
