"""The streaming softmax rule: `sum(softmax(score) * value)` in one pass, with no stored weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ansorlite.ir.define import equal, exp, maximum, where
from ansorlite.ir.expr import FALSE, TRUE, Apply, Const, Expr, NotNegative, Reduce, const
from ansorlite.ir.index import Axis, Ix, Symbol, terms
from ansorlite.ir.node import Visit, rewriter, substitute, walk
from ansorlite.ir.structure import SoftmaxAverage, softmax_average, span
from ansorlite.sketches.blocks import Carried, across, dot, lanes_of, looped, masked
from ansorlite.sketches.choices import Choices, round_up
from ansorlite.sketches.lowering import Lowering, lane_of, step_of
from ansorlite.sketches.nest import Nest, Sweep, Tile
from ansorlite.sketches.rules.contract import (
    ZERO,
    contract_all,
    depth_tile,
    main_product,
    tile_product,
)

_LOWEST = const(-math.inf, "float32")


@dataclass(frozen=True)
class Stream(Sweep):
    """Keeps each row's highest score so far, and rescales its sums whenever that rises."""

    queries: Tile
    width: Tile
    form: SoftmaxAverage
    #: The last key that a query can attend to, if all later ones score -inf.
    last_key: Ix | None = None

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        inside, keys = lowering.enter(self.tile), lane_of(self.tile)
        score = where(inside.guard, inside(self.form.score), _LOWEST)
        value = inside.operand(masked(inside.guard, inside(self.form.value), ZERO))
        lanes = lane_of(self.queries), keys, lane_of(self.width)
        dtype = lowering.nest.definition.operand_type(self.form.value.dtype)
        highest = across("max", keys, score)

        def step(peak: Expr, mass: Expr, acc: Expr) -> list[Expr]:
            new_peak = maximum(peak, highest)
            base = where(equal(new_peak, _LOWEST), 0, new_peak)  # Later keys may be unmasked.
            weights, decay = exp(score - base), exp(peak - base)
            new_mass = mass * decay + across("sum", keys, weights)
            return [new_peak, new_mass, dot(weights, value, acc * decay, lanes, dtype)]

        mass: Expr
        acc: Expr
        if self.tile.steps == 1:
            peak, weights = highest, exp(score - highest)
            mass, acc = across("sum", keys, weights), dot(weights, value, None, lanes, dtype)
        else:
            loop, row = step_of(self.tile), lanes[:1]
            state = [
                Carried("peak", loop, row, _LOWEST),
                Carried("mass", loop, row, ZERO),
                Carried("acc", loop, lanes_of(lanes[0], lanes[2]), ZERO),
            ]
            peak, mass, acc = looped(state, step, self._stop(lowering))
        average: Expr = acc * (1 / mass)
        if self.form.guard == "nan":  # The mass is 0 or NaN exactly where the weights would be NaN.
            average = where(mass > 0, average, 0)
        elif self.form.guard == "empty":
            average = where(equal(peak, _LOWEST), 0, average)
        return average

    def _stop(self, lowering: Lowering) -> Ix | None:
        """How many steps the block's last query needs."""
        if self.last_key is None:
            return None
        lane, last = lane_of(self.queries), lowering.index(self.last_key)
        stop: Ix = substitute(last, {lane: lane.extent - 1}) // self.tile.block + 1
        return stop

    def inner(self, total: Reduce) -> tuple[Expr, ...]:
        return self.form.score, self.form.value

    @property
    def staged(self) -> tuple[tuple[Expr, int], ...]:
        return ((self.form.value, self.width.block * self.tile.block),)

    @property
    def product_block(self) -> tuple[int, int]:
        return self.queries.block, self.width.block

    @property
    def can_split(self) -> bool:
        return False


@lru_cache(maxsize=1024)
def streamed_form(
    totals: tuple[Reduce, ...], axes: tuple[Axis, ...]
) -> tuple[Reduce, SoftmaxAverage, bool] | None:
    """The main product if it is a softmax average, and whether its queries are the rows."""
    if (found := main_product(totals, axes)) and (form := softmax_average(found[0])):
        total, rows, columns = found
        for queries, width in (rows, columns), (columns, rows):
            if form.score.free.isdisjoint(width) and form.value.free.isdisjoint(queries):
                return total, form, queries is rows
    return None


@lru_cache(maxsize=1024)
def _last_key(score: Expr, query: Axis, key: Axis) -> Ix | None:
    """Find a causal mask: a condition on positions without which the score is -inf.

    A mask of the lowest finite number is none: on a wholly masked row, its keys still count.
    """
    for condition in (node for node in walk(score) if isinstance(node, NotNegative)):
        for outcome, live in (FALSE, condition.index), (TRUE, -condition.index - 1):
            steps = terms(live)
            is_causal = steps.pop(key, 0) == -1 and steps.pop(query, 0) > 0
            if is_causal and all(isinstance(atom, Symbol) for atom in steps):
                rest = _given(score, condition, outcome)
                if isinstance(rest, Const) and rest.value == -math.inf:
                    return live + key.index
    return None


def _given(score: Expr, condition: Expr, outcome: Expr) -> Any:
    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Apply) and node.op == "add":
            parts = map(visit, node.operands)
            return next((p for p in parts if isinstance(p, Const) and p.value == -math.inf), None)
        return outcome if node is condition else None

    return rewriter(rule)(score)


def stream_softmax(nest: Nest, choose: Choices) -> Nest:
    found, product = (
        streamed_form(nest.outermost, nest.axes),
        main_product(nest.outermost, nest.axes),
    )
    assert found is not None and product is not None
    total, form, by_rows = found
    wanted = 64, round_up(span(product[2] if by_rows else product[1]))
    nest = tile_product(nest, choose, wanted if by_rows else wanted[::-1], may_swap=False)
    queries, width = nest.tiles[1:] if by_rows else nest.tiles[:0:-1]
    keys = depth_tile(nest, choose, total, queries, width)
    last_key = None
    if len(queries.axes) == len(keys.axes) == 1 and keys.steps > 1:
        last_key = _last_key(form.score, queries.axes[0], keys.axes[0])
    if last_key is not None and not choose.whether("skip_masked", default=True):
        last_key = None
    nest = nest.sweeping(total, Stream(keys, queries, width, form, last_key))
    nest = contract_all(nest, choose, (form.score,), queries, keys)
    nest = contract_all(nest, choose, (form.value,), keys, width)
    return contract_all(nest, choose, nest.values, *nest.tiles[1:])
