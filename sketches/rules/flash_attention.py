"""Flash attention: `sum(softmax(score) * value)` in one pass, by an online softmax.

The softmax's weights are never stored. Schedules call this sketch `stream`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, maximum, where
from ansorlite.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    NotNegative,
    Reduce,
    apply,
    cast,
    const,
)
from ansorlite.ir.index import Axis, Ix, Symbol, bounds, terms
from ansorlite.ir.node import Visit, rewriter, substitute, walk
from ansorlite.ir.structure import SoftmaxAverage, softmax_average, span
from ansorlite.sketches.blocks import Carried, across, dot, lanes_of, looped, masked
from ansorlite.sketches.choices import Choices, round_up
from ansorlite.sketches.lowering import Lowering, lane_of, step_of
from ansorlite.sketches.nest import Nest, Sweep, Tile, reductions_in
from ansorlite.sketches.rules.contract import (
    ZERO,
    contract_all,
    depth_tile,
    main_product,
    tile_product,
)

_LOWEST = const(-math.inf, "float32")


@dataclass(frozen=True)
class Causal:
    """A mask that gives -inf to every key after a query's `last_key`."""

    last_key: Ix
    #: The score up to there.
    open_score: Expr


@dataclass(frozen=True)
class Stream(Sweep):
    """Keeps each row's highest score so far, and rescales its sums whenever that rises."""

    queries: Tile
    width: Tile
    form: SoftmaxAverage
    causal: Causal | None = None
    #: Whether the blocks that the mask does not touch get a loop of their own.
    peeled: bool = False

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        inside, keys = lowering.enter(self.tile), lane_of(self.tile)
        value = inside.operand(masked(inside.guard, inside(self.form.value), ZERO))
        lanes = lane_of(self.queries), keys, lane_of(self.width)
        dtype = lowering.nest.definition.operand_type(self.form.value.dtype)
        lowered = inside(self.form.score)
        scale = _scale_of(lowered)

        def scores(lowered: Expr) -> Expr:
            result: Expr = where(inside.guard, _remove_scale(lowered, scale), _LOWEST)
            return result

        def weight(score: Expr, base: Expr) -> Expr:
            # One fused multiply-add would be quicker, but overflows where scores are huge.
            return apply("exp2", (score - base) * (scale * math.log2(math.e)))

        def step(score: Expr, peak: Expr, mass: Expr, acc: Expr) -> list[Expr]:
            new_peak = maximum(peak, across("max", keys, score))
            base = where(equal(new_peak, _LOWEST), 0, new_peak)  # Later keys may be unmasked.
            weights, decay = weight(score, base), weight(peak, base)
            new_mass = mass * decay + across("sum", keys, weights)
            return [new_peak, new_mass, dot(weights, value, acc * decay, lanes, dtype)]

        def sweep(
            score: Expr, starts: Sequence[Expr], stop: Ix | None, first: Ix
        ) -> Sequence[Expr]:
            shapes = {"peak": lanes[:1], "mass": lanes[:1], "acc": lanes_of(lanes[0], lanes[2])}
            state = [
                Carried(name, step_of(self.tile), shape, start)
                for (name, shape), start in zip(shapes.items(), starts, strict=True)
            ]
            return looped(state, partial(step, scores(score)), stop, first)

        mass: Expr
        acc: Expr
        if self.tile.steps == 1:
            peak = across("max", keys, scores(lowered))
            weights = weight(scores(lowered), peak)
            if lowering.nest.definition.precision is None and dtype in dtypes.HALVES:
                # Few roundings do not average out, so the mass is that of the rounded weights.
                weights = cast(weights, dtype)
            mass, acc = across("sum", keys, weights), dot(weights, value, None, lanes, dtype)
        else:
            state: Sequence[Expr] = _LOWEST, ZERO, ZERO
            clear, stop = self._steps(lowering)
            if clear != 0 and self.causal is not None:
                state = sweep(inside(self.causal.open_score), state, clear, 0)
            peak, mass, acc = sweep(lowered, state, stop, clear)
        average: Expr = acc * (1 / mass)
        if self.form.guard == "nan":  # The mass is 0 or NaN exactly where the weights would be NaN.
            average = where(mass > 0, average, 0)
        elif self.form.guard == "empty":
            average = where(equal(peak, _LOWEST), 0, average)
        return average

    def _steps(self, lowering: Lowering) -> tuple[Ix, Ix | None]:
        """How many steps need no causal mask, and how many the block's last query needs."""
        if self.causal is None:
            return 0, None
        lane, last = lane_of(self.queries), lowering.index(self.causal.last_key)
        clear = (substitute(last, {lane: 0}) + 1) // self.tile.block
        stop = substitute(last, {lane: lane.extent - 1}) // self.tile.block + 1
        return clear if self.peeled and bounds(clear)[0] >= 0 else 0, stop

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


def _scale_of(score: Expr) -> float:
    """A positive factor of the whole score, which is cheaper to apply with the exponential's."""
    match score:
        case Apply("mul", (_, Const(factor))) if 2**-10 <= factor <= 1:
            return factor
        case Apply("where", (_, inner, Const(low)) | (_, Const(low), inner)) if low == -math.inf:
            return _scale_of(inner)
    return 1.0


def _remove_scale(score: Expr, scale: float) -> Expr:
    match score:
        case Apply("mul", (inner, Const(factor))) if factor == scale:
            return inner
        case Apply("where", (condition, a, b)) if scale != 1:
            return apply("where", condition, _remove_scale(a, scale), _remove_scale(b, scale))
    return score / scale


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
def _causal(score: Expr, query: Axis, key: Axis) -> Causal | None:
    """Find a causal mask: a condition on positions without which the score is -inf.

    A mask of the lowest finite number is none: on a wholly masked row, its keys still count.
    """
    for condition in (node for node in walk(score) if isinstance(node, NotNegative)):
        for outcome, live in (FALSE, condition.index), (TRUE, -condition.index - 1):
            steps = terms(live)
            is_causal = steps.pop(key, 0) == -1 and steps.pop(query, 0) > 0
            if is_causal and all(isinstance(atom, Symbol) for atom in steps):
                rest = _assume(score, condition, outcome)
                if isinstance(rest, Const) and rest.value == -math.inf:
                    return Causal(live + key.index, _assume(score, condition, ~outcome))
    return None


def _assume(score: Expr, condition: Expr, outcome: Expr) -> Any:
    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Apply) and node.op == "add":
            parts = map(visit, node.operands)
            return next((p for p in parts if isinstance(p, Const) and p.value == -math.inf), None)
        return outcome if node is condition else None

    return rewriter(rule)(score)


def stream_softmax(nest: Nest, choose: Choices) -> Nest:
    found = streamed_form(nest.outermost, nest.axes)
    product = main_product(nest.outermost, nest.axes)
    assert found is not None and product is not None
    total, form, by_rows = found
    wanted = 64, round_up(span(product[2] if by_rows else product[1]))
    nest = tile_product(nest, choose, wanted if by_rows else wanted[::-1], may_swap=False)
    queries, width = nest.tiles[1:] if by_rows else nest.tiles[:0:-1]
    keys = depth_tile(nest, choose, total, queries, width)
    causal = None
    if len(queries.axes) == len(keys.axes) == 1 and keys.steps > 1:
        causal = _causal(form.score, queries.axes[0], keys.axes[0])
    sweep = Stream(keys, queries, width, form)
    if causal is not None and choose.whether("skip_masked", default=True):
        same_sums = set(reductions_in((causal.open_score,))) <= set(reductions_in((form.score,)))
        peeled = same_sums and keys.steps > 2 and choose.whether("peel_diagonal", default=True)
        sweep = replace(sweep, causal=causal, peeled=peeled)
        if by_rows and nest.group == 1 and nest.programs > nest.target.multiprocessors:
            nest = nest.but(last_rows_first=choose.whether("longest_first", default=True))
    nest = nest.sweeping(total, sweep)
    nest = contract_all(nest, choose, (form.score,), queries, keys)
    nest = contract_all(nest, choose, (form.value,), keys, width)
    return contract_all(nest, choose, nest.values, *nest.tiles[1:])
