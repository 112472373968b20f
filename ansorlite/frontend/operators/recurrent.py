"""Recurrent layers. The inputs of all steps are projected at once, and the steps are one kernel.

Inside a step, tensors have the dimensions step, direction, batch and hidden unit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend import registry
from ansorlite.frontend.demands import demand_shape, with_shape
from ansorlite.frontend.operators.products import einsum
from ansorlite.frontend.operators.shapes import move_dim, reshaped
from ansorlite.frontend.passes import stack
from ansorlite.frontend.registry import lowers
from ansorlite.ir.define import equal, maximum, minimum, tanh, where
from ansorlite.ir.expr import Expr, const, less, position
from ansorlite.ir.index import Ix
from ansorlite.ir.recurrence import recur
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import Tensor, compute, materialize, sum_over

Activation = Callable[[Tensor], Tensor]

#: The activations, with how many of alpha and beta each takes.
_PARAMETERS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1,
    "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip
_NOT_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
}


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
class Cell:
    """A layer's directions, side by side."""

    #: By time, batch, direction, gate and unit.
    projected: Tensor
    #: By direction, gate, unit and input; and what is added to the product with them.
    weights: Tensor
    bias: Tensor
    backwards: Sequence[bool]
    #: Those of each direction.
    activations: Sequence[Sequence[Activation]]
    clip: float | None
    #: The steps for each time: 2 if one product needs the result of another.
    turns: int

    @property
    def shape(self) -> list[Ix]:
        count, batch, ways, _, size = self.projected.shape
        return [self.turns * count + 1, ways, batch, size]

    def time(self, step: Ix, way: Ix) -> Ix:
        count, is_back = self.projected.shape[0], way + self.backwards[0]
        forwards = (step + self.turns - 1) // self.turns - 1
        return forwards + is_back * (count - 1 - 2 * forwards)

    def given(self, gate: int) -> Tensor:
        return compute(
            self.shape, lambda s, d, b, n: self.projected[self.time(s, d), b, d, gate, n]
        )

    def total(self, hidden: Tensor, at: Sequence[Ix], gate: Ix, unit: Ix) -> Expr:
        """One unit's product with the hidden state at a step, direction and row."""
        return sum_over(
            self.shape[-1], lambda k: hidden[(*at, k)] * self.weights[at[1], gate, unit, k]
        )

    def recurrence(
        self, hidden: Tensor, count: int, gate_at: Callable[[Ix, Ix], Ix] = lambda _, g: g
    ) -> list[Tensor]:
        """That many products with the hidden state. `gate_at(step, number)` picks their gates."""

        def product(s: Ix, d: Ix, b: Ix, g: Ix, n: Ix) -> Any:
            gate = gate_at(s, g)
            return self.total(hidden, (s, d, b), gate, n) + self.bias[d, gate, n]

        sums = compute([*self.shape[:-1], count, self.shape[-1]], product)
        return [compute(self.shape, lambda *i, g=g: sums[(*i[:3], g, i[3])]) for g in range(count)]

    def activate(self, number: int, x: Tensor, *, clips: bool = True) -> Tensor:
        if clips and self.clip is not None:
            x = minimum(maximum(x, -self.clip), self.clip)
        first, last = (own[number] for own in (self.activations[0], self.activations[-1]))
        if repr(first) == repr(last):
            return first(x)
        ahead, back = first(x), last(x)
        return compute(x.shape, lambda *i: where(less(i[1], 1), ahead[i], back[i]))


@dataclass(frozen=True, eq=False)
class Layer:
    """A forward layer that can share its steps with others of its `kind`. See `wavefronts.py`."""

    kind: Hashable
    #: Its input, the weights and bias for that, and the stored product.
    x: Tensor
    weights: Tensor
    bias: Tensor
    projected: Tensor
    cell: Cell
    initial: Sequence[Tensor]
    step: Callable[..., list[Tensor]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class History(Tensor):
    """One state of such a layer, at its start and after each step."""

    layer: Layer
    number: int


def _of_shape(tensor: Tensor | None, dtype: str, *shape: Ix) -> Tensor:
    """Zeros, if it is left out."""
    if tensor is None:
        return compute(shape, lambda *_: const(0, dtype))
    if not demand_shape(tensor.shape, shape):
        raise Error(f"{tensor!r} must have the shape {shape_text(shape)}")
    return with_shape(tensor, shape)


def recurrent_layer(
    step: Callable[..., list[Tensor]],
    gates: int,
    usual: list[str],
    given: Sequence[Any],
    initial: Sequence[Tensor | None],
    turns: int = 1,
    kind: Hashable = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """The hidden state at every time, and the last states.

    `step(cell, *states)` gives the next states, the hidden one first. Layers of one `kind` have the
    same step, which only adds each gate's two products.
    """
    x, w, r, bias, lengths = given
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = move_dim(x, 1, 0) if layout else x
    (count, batch, depth), ways = x.shape, len(backwards)
    size = hidden_size or r.shape[2]
    w = _of_shape(w, x.dtype, ways, gates * size, depth).reshape([ways * gates * size, depth])
    r = _of_shape(r, x.dtype, ways, gates * size, size).reshape([ways, gates, size, size])
    biases = _of_shape(bias, x.dtype, ways, 2 * gates * size).reshape([ways, 2, gates, size])
    first, second = (
        compute([ways, gates, size], lambda d, g, n, k=k: biases[d, k, g, n]) for k in (0, 1)
    )
    starts = [
        _of_shape(move_dim(s, 1, 0) if layout and s is not None else s, x.dtype, ways, batch, size)
        for s in initial
    ]
    lengths = None if lengths is None else reshaped(lengths, [batch])
    functions = _activations(activations or usual * ways, activation_alpha, activation_beta)
    each = [functions[way * len(usual) :][: len(usual)] for way in range(ways)]
    projected = materialize(einsum(x, w, equation="tbk,nk->tbn") + first.reshape([first.size]))
    by_gate = projected.reshape([count, batch, ways, gates, size])
    cell = Cell(by_gate, r, second, backwards, each, clip, turns)

    def step_within_lengths(*states: Tensor) -> list[Tensor]:
        after = step(cell, *states)
        if lengths is None:
            return after
        on = compute(cell.shape, lambda s, d, b, _: position(cell.time(s, d)) < lengths[b])
        return [where(on, new, old) for new, old in zip(after, states, strict=True)]

    states = recur(turns * count, starts, step_within_lengths)
    if kind and direction == "forward" and lengths is None and count != 0:
        layer = Layer((kind, repr(each), clip), x, w, first, projected, cell, starts, step)
        states = [
            History("t", s.shape, s.dtype, s.axes, s.body, kept=True, layer=layer, number=n)
            for n, s in enumerate(states)
        ]
    hidden = states[0]

    def in_time(way: int) -> Tensor:
        """One direction's hidden states, in the order of the input."""
        return compute(
            [count, batch, size],
            lambda t, b, n: hidden[turns * (count - t if backwards[way] else t + 1), way, b, n],
        )

    y = move_dim(stack(list(map(in_time, range(ways)))), 0, 1)
    last = [compute(s.shape[1:], lambda *i, s=s: s[(turns * count, *i)]) for s in states]
    if lengths is not None:
        y = compute(y.shape, lambda t, d, b, n, y=y: where(lengths[b] > t, y[t, d, b, n], 0))
        last = [where(equal(lengths, 0).reshape([batch, 1]), 0, state) for state in last]
    return [move_dim(y, 2, 0), *(move_dim(s, 1, 0) for s in last)] if layout else [y, *last]


@lowers("RNN", passing_to=recurrent_layer)
def plain_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    def step(cell: Cell, h: Tensor) -> list[Tensor]:
        return [cell.activate(0, cell.given(0) + cell.recurrence(h, 1)[0])]

    return recurrent_layer(
        step, 1, ["Tanh"], (x, w, r, bias, lengths), [hidden], kind="RNN", **shared
    )


@lowers("GRU", passing_to=recurrent_layer)
def gated_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, *, linear_before_reset: int = 0, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    """The hidden state is held twice: as the product's operand, and with all its digits."""

    def step(cell: Cell, operand: Tensor, h: Tensor) -> list[Tensor]:
        *sums, past = cell.recurrence(operand, 3)
        update, reset = (cell.activate(0, cell.given(n) + total) for n, total in enumerate(sums))
        return [(1 - update) * cell.activate(1, cell.given(2) + reset * past) + update * h] * 2

    def half_step(cell: Cell, operand: Tensor, h: Tensor, earlier: Tensor) -> list[Tensor]:
        """An odd step finds the gates and resets the state. An even one has the last product."""
        sums = cell.recurrence(operand, 2, lambda s, g: g + 1 - s % 2)
        update, reset = (cell.activate(0, cell.given(n) + total) for n, total in enumerate(sums))
        new = (1 - earlier) * cell.activate(1, cell.given(2) + sums[1]) + earlier * h
        is_odd = compute([cell.shape[0], 1, 1, 1], lambda s, *_: less(0, s % 2))
        return [where(is_odd, reset * h, new), where(is_odd, h, new), update]

    given, usual = (x, w, r, bias, lengths), ["Sigmoid", "Tanh"]
    if linear_before_reset:
        y, _, last = recurrent_layer(step, 3, usual, given, [hidden, hidden], **shared)
    else:
        y, _, last, _ = recurrent_layer(
            half_step, 3, usual, given, [hidden, hidden, None], 2, **shared
        )
    return [y, last]


@lowers("LSTM", passing_to=recurrent_layer)
def long_short_term_layer(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
    hidden: Tensor | None = None, memory: Tensor | None = None, peepholes: Tensor | None = None,
    *, input_forget: int = 0, **shared: Any,
) -> list[Tensor]:  # fmt: skip
    def step(cell: Cell, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = [cell.given(n) + total for n, total in enumerate(cell.recurrence(h, 4))]
        _, ways, _, size = cell.shape

        def gate(number: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return cell.activate(0, sums[number])
            every = _of_shape(peepholes, x.dtype, ways, 3 * size)
            own = compute([ways, 1, size], lambda d, _, n: every[d, number * size + n])
            return cell.activate(0, sums[number] + own * seen)

        entering = gate(0, c)
        staying = 1 - entering if input_forget else gate(2, c)
        c = staying * c + entering * cell.activate(1, sums[3])
        return [gate(1, c) * cell.activate(2, c, clips=False), c]

    given, usual = (x, w, r, bias, lengths), ["Sigmoid", "Tanh", "Tanh"]
    kind = ("LSTM", input_forget) if peepholes is None else None
    return recurrent_layer(step, 4, usual, given, [hidden, memory], kind=kind, **shared)
