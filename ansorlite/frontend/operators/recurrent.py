"""Recurrent layers. The inputs of all steps are projected at once, and the steps share kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend import registry
from ansorlite.frontend.demands import demand_equal, demand_shape, with_shape
from ansorlite.frontend.late_values import planning, repeat
from ansorlite.frontend.operators.control import MOST_STEPS, check_steps, step_of, with_rows
from ansorlite.frontend.operators.products import einsum
from ansorlite.frontend.operators.shapes import move_dim, reshaped, strided_slice
from ansorlite.frontend.passes import stack
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import static_sizes
from ansorlite.ir.define import equal, maximum, minimum, tanh, where
from ansorlite.ir.expr import TRUE, Expr, const, less
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import Tensor, compute, materialize, parameter

Activation = Callable[[Tensor], Tensor]
#: From a step's projected input and the states to the next states, the hidden one first.
Step = Callable[..., list[Tensor]]

#: The activations, with how many of alpha and beta each takes.
_PARAMETERS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1,
    "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip
_NOT_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
}

#: Of a layer whose length varies: the steps in one pass of the plan's loop.
_STEPS_AT_ONCE = 32


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta if it needs them."""
    left, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for given in names:
        name = {known.lower(): known for known in _PARAMETERS}[given.lower()]
        options = {key: left[key].pop(0) for key in list(left)[: _PARAMETERS[name]] if left[key]}
        function = _NOT_OPERATORS.get(name) or registry.LOWERINGS[name][0].function
        found.append(partial(function, **options))
    return list(found)


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    direction: int
    size: Ix
    weights: Tensor
    #: What is added to the product with the hidden state.
    bias: Tensor
    activations: Sequence[Activation]
    clip: float | None

    def gates(self, x: Tensor, first: int, count: int = 1, axis: int = -1) -> Tensor:
        return strided_slice(x, [first * self.size], [(first + count) * self.size], [axis])

    def recurrence(self, hidden: Tensor, first: int, count: int) -> Tensor:
        weights = self.gates(self.weights, first, count, axis=0)
        return einsum(hidden, weights, equation="bk,nk->bn") + self.gates(self.bias, first, count)

    def activate(self, number: int, x: Tensor) -> Tensor:
        bounded = x if self.clip is None else minimum(maximum(x, -self.clip), self.clip)
        return self.activations[number](bounded)


def _part(x: Tensor, number: int) -> Tensor:
    return compute(x.shape[1:], lambda *i: x[(number, *i)])


def _written_out(
    step: Step, inputs: Tensor, states: list[Tensor], lengths: Tensor | None, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state at every time, and the last states."""
    (count,), hidden = static_sizes(inputs.shape[:1]), {}
    check_steps(count)
    for time in reversed(range(count)) if backwards else range(count):
        new = step(step_of(inputs, time), *states)
        if lengths is not None:
            on = compute([inputs.shape[1], 1], lambda b, _, time=time: parameter(time) < lengths[b])
            new = [where(on, after, before) for after, before in zip(new, states, strict=True)]
        states = list(map(materialize, new))
        hidden[time] = states[0]
    if not count:
        return compute([0, *states[0].shape], lambda *_: const(0, inputs.dtype)), states
    return stack([hidden[time] for time in range(count)]), states


def _in_a_loop(
    step: Step, inputs: Tensor, states: list[Tensor], lengths: Tensor | None, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """The same by a loop in the plan. In its last pass, steps past the end change nothing."""
    count, batch, width = inputs.shape
    at_once = min(highest(count), _STEPS_AT_ONCE)

    def one_step(number: Expr, states: Sequence[Tensor]) -> list[Tensor]:
        time = count - 1 - number if backwards else number
        on = compute(
            [batch, 1],
            lambda b, _: (number < count) & (TRUE if lengths is None else time < lengths[b]),
        )
        new = step(compute([batch, width], lambda b, n: inputs[time, b, n]), *states)
        return [
            materialize(where(on, y, x).astype(x.dtype)) for y, x in zip(new, states, strict=True)
        ]

    def one_pass(carried: Sequence[Tensor]) -> list[Tensor]:
        _, done, y, *states = carried
        hidden = []
        for number in range(at_once):
            states = one_step(done[()] + parameter(number), states)
            hidden.append(states[0])
        return [
            done + at_once < count,
            done + at_once,
            with_rows(y, done[()], stack(hidden)),
            *states,
        ]

    nothing = compute([count, *states[0].shape], lambda *_: const(0, states[0].dtype))
    start = [compute([], lambda: less(0, count)), compute([], lambda: 0), nothing, *states]
    _, _, y, *states = one_pass(start) if at_once == highest(count) else repeat(start, one_pass)
    return compute(y.shape, lambda t, *i: y[(count - 1 - t if backwards else t, *i)]), states


def _layer(
    step: Callable[..., list[Tensor]],
    gates: int,
    usual: list[str],
    given: Sequence[Any],
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """`step(cell, projected input, *states)` gives the next states, the hidden one first."""
    x, w, r, bias, lengths = given
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = move_dim(x, 1, 0) if layout else x
    (count, batch, depth), ways = x.shape, len(backwards)
    size = hidden_size or r.shape[2]

    def or_zeros(tensor: Tensor | None, *shape: Ix) -> Tensor:
        if tensor is not None and not demand_shape(tensor.shape, shape):
            raise Error(f"{tensor!r} must have the shape {shape_text(shape)}")
        return (
            compute(shape, lambda *_: const(0, x.dtype))
            if tensor is None
            else with_shape(tensor, shape)
        )

    w, r = or_zeros(w, ways, gates * size, depth), or_zeros(r, ways, gates * size, size)
    biases = or_zeros(bias, ways, 2 * gates * size).reshape([ways, 2, gates * size])
    starts = [
        or_zeros(move_dim(s, 1, 0) if layout and s is not None else s, ways, batch, size)
        for s in initial
    ]
    lengths = None if lengths is None else reshaped(lengths, [batch])
    functions = _activations(activations or usual * ways, activation_alpha, activation_beta)
    sequences, finals = [], []
    for way, back in enumerate(backwards):
        own = functions[way * len(usual) :][: len(usual)]
        cell = _Cell(way, size, _part(r, way), _part(_part(biases, way), 1), own, clip)
        projected = einsum(x, _part(w, way), equation="tbk,nk->tbn") + _part(_part(biases, way), 0)
        projected, states = materialize(projected), [_part(start, way) for start in starts]
        is_fixed = isinstance(count, int) and (count <= MOST_STEPS or not planning())
        run = _written_out if is_fixed else _in_a_loop
        y, states = run(partial(step, cell), projected, states, lengths, back)
        if lengths is not None:
            y = compute(y.shape, lambda t, b, n, y=y: where(lengths[b] > t, y[t, b, n], 0))
            is_empty = equal(lengths, 0).reshape([batch, 1])
            states = [where(is_empty, 0, state) for state in states]
        sequences.append(y)
        finals.append(states)
    y, last = move_dim(stack(sequences), 0, 1), map(stack, zip(*finals, strict=True))
    return [move_dim(y, 2, 0), *(move_dim(s, 1, 0) for s in last)] if layout else [y, *last]


@lowers("RNN", passing_to=_layer)
def plain_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    def step(cell: _Cell, given: Tensor, h: Tensor) -> list[Tensor]:
        return [cell.activate(0, given + cell.recurrence(h, 0, 1))]

    return _layer(step, 1, ["Tanh"], (x, w, r, bias, lengths), [hidden], **shared)


@lowers("GRU", passing_to=_layer)
def gated_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, *, linear_before_reset: int = 0, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    def step(cell: _Cell, given: Tensor, h: Tensor) -> list[Tensor]:
        sums = materialize(cell.recurrence(h, 0, 3 if linear_before_reset else 2))
        update, reset = (
            cell.activate(0, cell.gates(given, n) + cell.gates(sums, n)) for n in (0, 1)
        )
        past = (
            reset * cell.gates(sums, 2) if linear_before_reset else cell.recurrence(reset * h, 2, 1)
        )
        return [(1 - update) * cell.activate(1, cell.gates(given, 2) + past) + update * h]

    return _layer(step, 3, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), [hidden], **shared)


@lowers("LSTM", passing_to=_layer)
def long_short_term_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, memory: Tensor | None = None, peepholes: Tensor | None = None,
    *, input_forget: int = 0, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    def step(cell: _Cell, given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = materialize(given + cell.recurrence(h, 0, 4))

        def gate(number: int, seen: Tensor) -> Tensor:
            total = cell.gates(sums, number)
            if peepholes is not None:
                demand_equal(peepholes.shape[1], 3 * cell.size)
                total += cell.gates(_part(peepholes, cell.direction), number) * seen
            return cell.activate(0, total)

        entering = gate(0, c)
        staying = 1 - entering if input_forget else gate(2, c)
        c = materialize(staying * c + entering * cell.activate(1, cell.gates(sums, 3)))
        return [gate(1, c) * cell.activations[2](c), c]

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _layer(step, 4, usual, (x, w, r, bias, lengths), [hidden, memory], **shared)
