"""Stacked recurrent layers as one recurrence, in which each layer is one time behind the one below.

A step's time is mostly the wait for the step before, so two layers then take about as long as one.
Every layer but the first multiplies its input inside the step, which pays only on tensor cores.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.operators.recurrent import Cell, History, Layer
from ansorlite.frontend.passes import stack
from ansorlite.ir.define import where
from ansorlite.ir.expr import Expr, Load, apply, const, less, within
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.recurrence import recur
from ansorlite.ir.tensor import Tensor, compute, constant, fresh_axes, sum_over, topological

#: Beyond these a program cannot hold its weights, or two steps' programs do not fit on the GPU.
_WIDEST, _MOST_UNITS = 512, 1024
_ROWS = 16  # Of the batch, in one program.


@dataclass(frozen=True)
class _Stack(Cell):
    """Layers in the place of directions. The weights read the layer below, and then their own."""

    @property
    def shape(self) -> list[Ix]:
        count, batch, _, _, size = self.projected.shape
        return [count + self.weights.shape[0], self.weights.shape[0], batch, size]

    def time(self, step: Ix, way: Ix) -> Ix:
        return step - 1 - way

    def given(self, gate: int) -> Tensor:
        """Only the first layer's input is known ahead."""
        zero = const(0, self.projected.dtype)
        return compute(
            self.shape,
            lambda s, d, b, n: apply(
                "where", less(d, 1), self.projected[s - 1, b, 0, gate, n], zero
            ),
        )

    def total(self, hidden: Tensor, at: Sequence[Ix], gate: Ix, unit: Ix) -> Expr:
        (step, way, row), size, zero = at, self.shape[-1], const(0, hidden.dtype)

        def term(k: Ix) -> Any:
            layer = way - 1 + k // size
            state = apply("where", less(-1, layer), hidden[step, layer, row, k % size], zero)
            return state * self.weights[way, gate, unit, k]

        return sum_over(2 * size, term)


def _is_on_top(upper: Layer, lower: Layer, hidden: Tensor) -> bool:
    """Whether one layer reads just the other's results, and can be computed beside it."""
    t, b, n = (axis.index for axis in fresh_axes(upper.x.shape))
    ahead = topological(upper.initial, stop=lambda x: isinstance(x, History))
    return (
        upper.kind == lower.kind
        and upper.cell.shape == lower.cell.shape
        and upper.x.shape[2] == lower.cell.shape[3]
        and upper.x[t, b, n] is Load(hidden, (t + 1, 0, b, n))
        and all(map(is_known, (upper.weights, upper.bias, upper.cell.weights, upper.cell.bias)))
        and all(map(is_known, (lower.cell.weights, lower.cell.bias)))
        and not any(isinstance(x, History) for x in ahead)
    )


def _fits(layers: Sequence[Layer]) -> bool:
    _, _, batch, size = map(highest, layers[0].cell.shape)
    return size <= _WIDEST and len(layers) * size * -(-batch // _ROWS) <= _MOST_UNITS


def _as_one(layers: Sequence[Layer]) -> list[Tensor]:
    """Each state of all the layers, by step and layer."""
    first, upper = layers[0], layers[1:]
    own = np.concatenate([value_of(x.cell.weights) for x in layers])
    below = np.stack(
        [np.zeros_like(own[0]), *(value_of(x.weights).reshape(own[0].shape) for x in upper)]
    )
    biases = [value_of(first.cell.bias), *(value_of(x.cell.bias) + value_of(x.bias) for x in upper)]
    fields: dict[str, Any] = {
        "weights": constant(np.concatenate([below, own], 3)),
        "bias": constant(np.concatenate(biases)),
    }
    cell, count = _Stack(**vars(first.cell) | fields), first.x.shape[0]
    is_due = compute([*cell.shape[:2], 1, 1], lambda s, d, *_: within(cell.time(s, d), count))

    def step(*states: Tensor) -> list[Tensor]:
        after = first.step(cell, *states)
        return [where(is_due, new, old) for new, old in zip(after, states, strict=True)]

    starts = zip(*(x.initial for x in layers), strict=True)
    return recur(cell.shape[0] - 1, [stack(x).reshape(cell.shape[1:]) for x in starts], step)


def with_wavefronts(graph: Graph) -> Graph:
    """The graph, with each run of layers that feed one another as one recurrence."""
    states: dict[Layer, dict[int, Tensor]] = {}
    for x in graph.tensors:
        if isinstance(x, History) and x.layer.projected in graph.readers:
            states.setdefault(x.layer, {})[x.number] = x
    runs: list[list[Layer]] = []
    for layer in sorted((x for x in states if 0 in states[x]), key=lambda x: states[x][0].age):
        below = runs[-1][-1] if runs else None
        if below and _fits([*runs[-1], layer]) and _is_on_top(layer, below, states[below][0]):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    views: dict[Tensor, Tensor] = {}
    origins = dict(graph.origins)
    for run in (run for run in runs if len(run) > 1):
        histories = _as_one(run)
        for stage in topological(histories, stop=origins.__contains__):
            origins.setdefault(stage, origins[states[run[-1]][0]])
        for way, layer in enumerate(run):
            for number, x in states[layer].items():
                views[x] = _of_layer(histories[number], way, x.shape)
    return _rewritten(replace(graph, origins=origins), views) if views else graph


def _of_layer(history: Tensor, way: int, shape: Sequence[Ix]) -> Tensor:
    return compute(shape, lambda s, _, *i: history[(s + way, way, *i)])


def _rewritten(graph: Graph, views: Mapping[Tensor, Tensor]) -> Graph:
    """The graph with these views in the place of some stages, also where the views read those."""
    copies: dict[Tensor, Tensor] = {}
    origins, waiting = dict(graph.origins), list(graph.outputs.values())

    def redirect(node: Any, visit: Visit) -> Any:
        if isinstance(node, Load) and copies[node.tensor] is not node.tensor:
            return copies[node.tensor][tuple(map(visit, node.indices))]
        return None

    while waiting:
        stage = views.get(waiting[-1], waiting[-1])
        if missing := [x for x in stage.sources if x not in copies]:
            waiting += missing
        elif (x := waiting.pop()) not in copies:
            is_same = all(copies[source] is source for source in stage.sources)
            copies[x] = stage if is_same else replace(stage, body=rewriter(redirect)(stage.body))
            if stage in origins:
                origins[copies[x]] = origins[stage]
    return replace(
        graph, outputs={name: copies[y] for name, y in graph.outputs.items()}, origins=origins
    )
