"""Control flow. The branch that is taken is inlined, and loops are written out step by step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import fold_constant, integers, is_known, is_true
from ansorlite.frontend.limits import limit_steps
from ansorlite.frontend.operators.shapes import move_dim, static
from ansorlite.frontend.passes import stack
from ansorlite.frontend.registry import Body, lowers
from ansorlite.ir.expr import const
from ansorlite.ir.tensor import Tensor, compute, constant, materialize, parameter

#: Each step is at least one launch.
MOST_STEPS = 4096


def check_steps(count: int) -> None:
    if count > MOST_STEPS:
        raise Unsupported(f"a loop is written out, so it can have at most {MOST_STEPS} steps")


def step_of(x: Tensor, number: int) -> Tensor:
    """One slice along the first dimension, read so that all steps can share their kernels."""
    at = number if is_known(x) else parameter(number)
    return fold_constant(compute(x.shape[1:], lambda *i: x[(at, *i)]))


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
    return [_zeros([0, *static(y)], y.dtype) for y in steps[0]]


def _zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return compute(shape, lambda *_: const(0, dtype))


@lowers("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return then_branch() if is_true(condition) else else_branch()


@lowers("Loop")
def loop(
    trips: Tensor | None, condition: Tensor | None, *initial: Tensor, body: Body, outputs: int
) -> list[Tensor]:
    (limit,) = integers(trips, "the trip count") or [2**63]
    going, states = constant(np.array(True)) if condition is None else condition, list(initial)
    steps: list[list[Tensor]] = []
    if condition is None:
        check_steps(limit)
    for number in limit_steps(limit) if limit <= MOST_STEPS and is_known(going) else range(limit):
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
    (count,) = {static(x)[0] for x in sequences}
    check_steps(count)
    steps = []
    for number in limit_steps(count):
        places = (count - 1 - number if back else number for back in backwards)
        slices = [step_of(x, place) for x, place in zip(sequences, places, strict=True)]
        results = _store_results(body(*states, *slices), states)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    if not steps:
        steps.append(
            body(*states, *(_zeros(static(x)[1:], x.dtype) for x in sequences))[len(states) :]
        )
    collected = _stack_steps(steps, count)
    axes, backwards = (
        each or [0] * len(collected) for each in (scan_output_axes, scan_output_directions)
    )
    return states + [
        move_dim(
            compute(y.shape, lambda n, *i, y=y: y[(count - 1 - n, *i)]) if back else y, 0, axis
        )
        for y, axis, back in zip(collected, axes, backwards, strict=True)
    ]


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
    batch, length = static(inputs[-1])[:2]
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
