"""Loop and Scan.

A loop is taken all at once if it can be. Otherwise one of known length is written out step by step,
and any other is a loop in the plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.assumptions import Assumptions, Reimport, StartOver
from ansorlite.frontend.demands import demand_equal
from ansorlite.frontend.folding import (
    Undecided,
    extents,
    fold_constant,
    integers,
    is_known,
    is_true,
)
from ansorlite.frontend.growing import Growth, Step
from ansorlite.frontend.late_values import inside_loop, planning, repeat, size_from
from ansorlite.frontend.limits import limit_steps
from ansorlite.frontend.operators.counted_loops import (
    FEW_STEPS,
    MOST_COLLECTED,
    count_steps,
    is_few,
    loop_at_once,
)
from ansorlite.frontend.operators.selection import compress
from ansorlite.frontend.operators.sequences import Growing, grown_by
from ansorlite.frontend.operators.shapes import move_dim, scalar
from ansorlite.frontend.operators.slicing import strided_slice
from ansorlite.frontend.padding import Padding
from ansorlite.frontend.passes import stack
from ansorlite.frontend.registry import Body, TensorList, lowers
from ansorlite.frontend.sizes import (
    as_extent,
    larger,
    one_size,
    sizes_in,
    smaller,
    static_sizes,
)
from ansorlite.frontend.vectorizing import NotAtOnce, Rows, steps_at_once
from ansorlite.ir.define import minimum
from ansorlite.ir.expr import Expr, apply, const, position
from ansorlite.ir.index import Ix, bounds, highest
from ansorlite.ir.tensor import (
    Tensor,
    compute,
    constant,
    materialize,
    parameter,
    placeholder,
)

#: Each step is at least one launch.
MOST_STEPS = 4096
#: Each is a branch of the model.
_MOST_COUNTS = 8
_TOO_MANY = f"a loop in a plan can collect the results of {MOST_COLLECTED:,} steps"


def check_steps(count: int) -> None:
    if count > MOST_STEPS:
        raise Unsupported(f"a loop is written out, so it can have at most {MOST_STEPS} steps")


def step_of(x: Tensor, number: int) -> Tensor:
    """One slice along the first dimension, read so that all steps can share their kernels."""
    return fold_constant(_slice_at(x, number if is_known(x) else parameter(number)))


def _slice_at(x: Tensor, place: Ix | Expr) -> Tensor:
    return compute(x.shape[1:], lambda *i: x[(place, *i)])


def _store_results(results: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """A step's results, kept apart from the next step. What it only passes on stays as it is."""
    stored = {
        y: y if y in set(given) or is_known(y) else materialize(y) for y in dict.fromkeys(results)
    }
    return [stored[y] for y in results]


def _stack_steps(steps: Sequence[Sequence[Tensor]], count: int) -> list[Tensor]:
    """What the steps gave, stacked. A loop of no steps is given one, for the shapes alone."""
    columns = list(zip(*steps, strict=True))
    if any(len({(y.shape, y.dtype) for y in column}) > 1 for column in columns):
        raise Error("an output that is collected changes its shape or type from step to step")
    if count:
        return [stack(column) for column in columns]
    return [_zeros([0, *y.shape], y.dtype) for y in steps[0]]


def _zeros(shape: Sequence[Ix], dtype: str) -> Tensor:
    return compute(shape, lambda *_: const(0, dtype))


def with_rows(x: Tensor, first: Expr, rows: Tensor) -> Tensor:
    """`x` with `rows` in the place of its own from `first` on, as far as they fit."""

    def element(t: Ix, *i: Ix) -> Expr:
        row = position(t) - first
        return apply("where", (row >= 0) & (row < rows.shape[0]), rows[(row, *i)], x[(t, *i)])

    return compute(x.shape, element)


def _try_step(step: Step, states: Sequence[Tensor]) -> tuple[Growth | None, list[Tensor]]:
    """How the states grow, and tensors like those that a step gives to be collected."""
    with inside_loop():
        tried = step(placeholder([], "int64"), *states)[1:]
    return Growth.between(states, tried[: len(states)]), tried[len(states) :]


def _loop_in_plan(
    step: Step,
    going: Tensor,
    trips: Expr,
    states: Sequence[Tensor],
    growth: Growth | None,
    kinds: Sequence[Tensor],
    room: Ix,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The number of steps taken, the last states, and what the steps gave, with `room` for some.

    `step(number, *states)` gives whether to go on, the next states, and what is collected.
    """
    zero, kept, assumed = constant(np.array(0, np.int64)), len(states), planning()
    if (kinds or growth) and highest(room) > MOST_COLLECTED:
        raise Undecided(_TOO_MANY)
    if growth and assumed:
        longest = max(highest(room), 2)
        step, states = growth.padded_step(assumed, step, longest), growth.at(longest, states)

    def one_pass(carried: Sequence[Tensor]) -> list[Tensor]:
        number, stacks = carried[1], carried[2 + kept :]
        more, *results = step(number, *carried[2 : 2 + kept])
        rows = (y.reshape([1, *y.shape]) for y in results[kept:])
        filled = [with_rows(x, number[()], y) for x, y in zip(stacks, rows, strict=True)]
        is_going = compute([], lambda: scalar(more) & (number[()] + 1 < trips))
        return [is_going, number + 1, *results[:kept], *filled]

    first = compute([], lambda: scalar(going) & (trips > 0))
    empty = (_zeros([room, *y.shape], y.dtype) for y in kinds)
    _, taken, *last = repeat([first, zero, *states, *empty], one_pass)
    if growth:
        last[:kept] = growth.at(size_from(taken, room, "the number of steps"), last[:kept])
    return taken, last[:kept], last[kept:]


@lowers("Loop")
def loop(
    trips: Tensor | None, condition: Tensor | None, *initial: Tensor, body: Body, outputs: int
) -> list[Tensor]:
    going = constant(np.array(True)) if condition is None else condition
    if (assumed := planning()) is None:
        return _written_out(trips, condition, going, initial, body, outputs)
    counted, node, findings = None, tuple(assumed.node), assumed.findings
    with suppress(NotAtOnce):
        counted = count_steps(assumed, trips, condition, initial, body)
        return loop_at_once(assumed, counted, body)
    is_padded = node in findings.padded
    try:
        if not is_padded and is_known(going) and (trips is None or is_known(trips)):
            with suppress(_Open):
                return _written_out(trips, condition, going, initial, body, outputs)
    except Reimport as again:
        if len(again.cases) < 2 or not findings.selects:
            raise
        findings.padded.add(node)  # A branch for each step would be too many.
        raise StartOver from None
    try:
        return _open_loop(assumed, trips, condition, going, initial, body, pads=is_padded)
    except Undecided as error:
        least, most = bounds(counted.count) if counted and counted.is_exact else (0, 0)
        is_short = most <= FEW_STEPS and 0 < most - least < _MOST_COUNTS
        if counted and is_short:
            # Its body waits, as suppression for each image does: it is written out for each count.
            one_size(counted.count, most)
        if error.tensor is not None:
            raise
        if is_padded:  # Of that very type, which leaves the loop to segments.
            raise Undecided(str(error)) from error
    findings.padded.add(node)
    raise StartOver


def _open_loop(
    assumed: Assumptions,
    trips: Tensor | None,
    condition: Tensor | None,
    going: Tensor,
    initial: Sequence[Tensor],
    body: Body,
    *,
    pads: bool,
) -> list[Tensor]:
    """A Loop as a loop in the plan. If it `pads`, data may decide the sizes in a step."""
    yes = constant(np.ones([1] * going.rank, bool))
    lists = {n: x for n, x in enumerate(initial) if isinstance(x, TensorList)}
    fixed = {n: x for n, x in enumerate(initial) if body.passes_on(n + 2, n + 1)}
    lists = {n: x for n, x in lists.items() if n not in fixed}
    carried = [n for n in range(len(initial)) if n not in lists and n not in fixed]
    flags: dict[int, Tensor] = {}  # For a sequence that only some steps add to.

    def step(number: Tensor, *states: Tensor) -> list[Tensor]:
        """What it adds to a sequence is collected."""
        given = fixed | {n: Growing.like(x) for n, x in lists.items()}
        given |= dict(zip(carried, states, strict=True))
        more, *results = body(number, yes, *(given[n] for n in range(len(initial))))
        if condition is None and not (is_known(more) and is_true(more)):
            raise Undecided("the body may end a loop that was given no condition")
        added = {n: Growing.after_step(results[n]) for n in lists}
        flags.update({n: x.when for n, x in added.items() if x.when is not None})
        items = (x.items[0] for x in added.values())
        collected = *flags.values(), *items, *results[len(initial) :]
        return [more, *(results[n] for n in carried), *collected]

    states = [initial[n] for n in carried]
    growth, kinds = (None, []) if pads else _try_step(step, states)
    grown = list(itertools.compress(carried, map(any, growth.amounts))) if growth else []
    grown += (n for n in carried if pads and initial[n].rank)
    # A range for an output bounds the steps, unless the output is one number and so a size itself.
    single = [n for n, x in enumerate(initial) if x.size == 1 and n not in lists and n not in grown]
    names = [name for n, name in enumerate(assumed.node) if name and n not in single]
    allowed = [assumed.ranges[name][1] for name in names if name in assumed.ranges]

    def after(steps: Ix) -> dict[int, Tensor]:
        pairs = zip(carried, growth.after(steps) if growth else (), strict=False)
        return {n + 2: placeholder(shape, initial[n].dtype) for n, shape in pairs}

    def most() -> Ix:
        count, grows = None, after if growth else None
        if not pads:
            with suppress(NotAtOnce):
                count = count_steps(assumed, trips, condition, initial, body, grows).count
        if count is None:
            given = None if allowed and trips is not None and not sizes_in(trips) else trips
            (count,) = extents(given, "the trip count") or [2**62]
        room = as_extent(smaller(larger(count, 0), min(allowed, default=2**62)))
        if names and highest(room) > MOST_COLLECTED:
            raise Undecided(f"{_TOO_MANY}; bound them in shapes: {{{names[-1]!r}: (0, 1024)}}")
        return room

    if padding := Padding.find(assumed, step, states, most) if pads else None:
        states = padding.padded(states)
        kinds = _try_step(padding.padded_step, states)[1]
    room = most() if kinds or growth or allowed else 0
    limit = const(2**62, "int64") if trips is None else scalar(trips)
    if allowed:  # One step too many is taken, which makes the run fail.
        limit = minimum(limit, min(allowed) + 1)
    own_step = padding.padded_step if padding else step
    taken, states, stacks = _loop_in_plan(own_step, going, limit, states, growth, kinds, room)
    if allowed or (stacks and condition is not None):
        count = size_from(taken, room, "the number of steps")
        stacks = [strided_slice(y, [0], [count]) for y in stacks]
    last = fixed | dict(zip(carried, padding.unpadded(states) if padding else states, strict=True))
    rows = padding.rows_of(stacks) if padding else list(map(Rows, stacks))
    chosen, rows = dict(zip(flags, stacks, strict=False)), rows[len(flags) :]
    for (n, x), own in zip(lists.items(), rows, strict=False):
        last[n] = grown_by(x, _chosen_rows(own, chosen[n]) if n in chosen else own)
    if any(own.lengths is not None for own in rows[len(lists) :]):
        raise Undecided("an output that is collected changes its shape from step to step")
    return [*(last[n] for n in range(len(initial))), *(own.tensor for own in rows[len(lists) :])]


def _chosen_rows(rows: Rows, flags: Tensor) -> Rows:
    lengths = None if rows.lengths is None else compress(rows.lengths, flags, axis=0)
    return Rows(compress(rows.tensor, flags, axis=0), rows.dim, lengths)


class _Open(Exception):
    """Only a run can tell whether the loop goes on."""


def _written_out(
    trips: Tensor | None,
    condition: Tensor | None,
    going: Tensor,
    initial: Sequence[Tensor],
    body: Body,
    outputs: int,
) -> list[Tensor]:
    (limit,), states = integers(trips, "the trip count") or [2**63], list(initial)
    steps: list[list[Tensor]] = []
    if condition is None:
        check_steps(limit)
    for number in limit_steps(limit) if limit <= MOST_STEPS and is_known(going) else range(limit):
        if planning() and not is_known(going):
            raise _Open
        so_far = [*states, *itertools.chain(*steps)] if not is_known(going) else ()
        if not is_true(going, so_far):
            if condition is None:  # The specification goes on, and the usual runtimes stop.
                raise Unsupported("the body ends a loop that was given no condition")
            break
        check_steps(number + 1)
        going, *results = body(constant(np.array(number, np.int64)), going, *states)
        results = _store_results(results, states)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    count = len(steps)
    if not steps and outputs > len(states):
        steps.append(body(constant(np.array(0, np.int64)), going, *states)[1 + len(states) :])
    return states + (_stack_steps(steps, count) if steps else [])


@lowers("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    states, given = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes, backwards = (
        each or [0] * len(given) for each in (scan_input_axes, scan_input_directions)
    )
    sequences = [move_dim(x, axis, 0) for x, axis in zip(given, axes, strict=True)]
    count = sequences[0].shape[0]
    if not all(demand_equal(x.shape[0], count) for x in sequences):
        raise Error(f"the inputs {list(given)} are not of one length")
    states, collected = _scan(body, states, sequences, backwards)
    axes, backwards = (
        each or [0] * len(collected) for each in (scan_output_axes, scan_output_directions)
    )
    return states + [
        move_dim(
            compute(y.shape, lambda n, *i, y=y: y[(count - 1 - n, *i)]) if back else y, 0, axis
        )
        for y, axis, back in zip(collected, axes, backwards, strict=True)
    ]


def _scan(
    body: Body, states: list[Tensor], sequences: Sequence[Tensor], backwards: Sequence[int]
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and what the steps gave."""
    count, assumed, yes = sequences[0].shape[0], planning(), constant(np.array(True))

    def step(number: Tensor, *states: Tensor) -> list[Tensor]:
        place: Any = found[0] if (found := sizes_in(number)) else number[()]
        places = (count - 1 - place if back else place for back in backwards)
        return body(*states, *map(_slice_at, sequences, places))

    if assumed and not is_few(count):
        with suppress(NotAtOnce):
            last, rows = steps_at_once(assumed, count, states, step, if_ragged=False)
            if all(x.lengths is None for x in rows):
                return last, [x.tensor for x in rows]
    if isinstance(count, int) or not assumed:
        return _scan_written_out(body, states, sequences, backwards)

    def endless(*given: Tensor) -> list[Tensor]:
        return [yes, *step(*given)]

    tried = _try_step(endless, states)
    return _loop_in_plan(endless, yes, position(count), states, *tried, count)[1:]


def _scan_written_out(
    body: Body, states: list[Tensor], sequences: Sequence[Tensor], backwards: Sequence[int]
) -> tuple[list[Tensor], list[Tensor]]:
    (count,), steps = static_sizes(sequences[0].shape[:1]), []
    check_steps(count)
    for number in limit_steps(count):
        places = (count - 1 - number if back else number for back in backwards)
        slices = [step_of(x, place) for x, place in zip(sequences, places, strict=True)]
        results = _store_results(body(*states, *slices), states)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    if not steps:
        slices = [_zeros(x.shape[1:], x.dtype) for x in sequences]
        steps.append(body(*states, *slices)[len(states) :])
    return states, _stack_steps(steps, count)


@lowers("Scan", since=8)
def scan_in_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """Scan as opset 8 defines it, with a batch in front of every input and output."""
    if lengths is not None:
        raise Unsupported("sequence lengths are not supported")
    (batch,), length = static_sizes(inputs[-1].shape[:1]), highest(inputs[-1].shape[1])
    check_steps(batch * length)
    runs = [
        scan(
            *(step_of(x, n) for x in inputs),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        for n in range(batch)
    ]
    return _stack_steps(runs, batch)
