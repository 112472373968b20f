"""Flash attention: `sum(softmax(score) * value)` in one pass, by an online softmax.

The softmax's weights are never stored. Schedules call this sketch `stream`. With few queries, the
keys are split among programs, and the last to arrive combines their results (flash decoding).
Weights that are quantized must be final before they are applied, so those take two passes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, maximum, where
from ansorlite.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    Loaded,
    NotNegative,
    Position,
    Reduce,
    apply,
    as_index,
    cast,
    const,
    less,
)
from ansorlite.ir.index import Atom, Axis, Ix, Symbol, bounds, ceil_div, terms
from ansorlite.ir.node import Visit, replace_nodes, rewriter, substitute, walk
from ansorlite.ir.structure import SOFTMAX, SoftmaxAverage, softmax_average, span
from ansorlite.sketches.blocks import Carried, Lane, across, dot, lanes_of, looped, masked
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering, lane_of, step_of
from ansorlite.sketches.nest import Nest, Sweep, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.contract import (
    SMALLEST,
    ZERO,
    Axes,
    contract_all,
    depth_tile,
    main_product,
    tile_product,
)
from ansorlite.sketches.rules.map import COLUMNS, ROWS, block_limit
from ansorlite.sketches.rules.pieces import pieces_of
from ansorlite.sketches.rules.reduce import Accumulate

_LOWEST = const(-math.inf, "float32")
_WIDEST = 256
_HUGE = 2.0**23  # From here on, neighbouring floats are 1 or more apart.
_MOST_GATHERED = 1 << 14  # Elements that the last part to arrive holds at once.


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
    #: Whether a score is scaled and shifted in one instruction.
    fused_exponent: bool = False

    @property
    def is_step(self) -> bool:
        """Whether its queries are so few that reading the keys and values takes all the time."""
        return span(self.queries.axes) <= SMALLEST

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        """Over no keys the sum is 0, though its weights would be 0 / 0."""
        average = self._average(lowering)
        result: Expr = where(less(0, total.extent), average, const(0, average.dtype))
        return result

    def _average(self, lowering: Lowering) -> Expr:
        inside, keys = lowering.enter(self.tile), lane_of(self.tile)
        views = [inside.enter(x, 0) for x in self.width.cuts] if self.width.pieces else [inside]
        values = {
            lane_of(piece): view.operand(masked(inside.guard, view(self.form.value), ZERO))
            for piece, view in zip(self.width.cuts, views, strict=True)
        }
        rows = (lane_of(self.queries),) if self.queries.axes else ()
        dtype = lowering.nest.definition.operand_type(self.form.value.dtype)
        lowered = inside(self.form.score)
        scale = _scale_of(lowered)
        factor = scale * math.log2(math.e)

        def scores(lowered: Expr) -> Expr:
            result: Expr = where(inside.guard, _remove_scale(lowered, scale), _LOWEST)
            return result

        def weight(score: Expr, base: Expr) -> Expr:
            return apply("exp2", (score - base) * factor)

        def block_of_weights(score: Expr, base: Expr) -> Expr:
            """With `fused_exponent`, one multiply-add for each score.

            The base's product is rounded, which would overflow the exponential where scores are
            huge. There a power of two is the factor: such scores differ by more than rounding or
            not at all.
            """
            if not self.fused_exponent:
                return weight(score, base)
            exact = 2.0 ** math.floor(math.log2(factor))
            own = where(apply("abs", base) < _HUGE / factor, factor, exact)
            return apply("exp2", score * own - base * own)

        def mix(weights: Expr, lane: Lane, plus: Expr | None = None) -> Expr:
            if rows:
                return dot(weights, values[lane], plus, (*rows, keys, lane), dtype)
            mixed = across("sum", keys, weights * values[lane])
            return mixed if plus is None else plus + mixed

        def step(score: Expr, peak: Expr, mass: Expr, *sums: Expr) -> list[Expr]:
            """Without any sums, it finds only the statistics."""
            new_peak = maximum(peak, across("max", keys, score))
            weights, decay = block_of_weights(score, _base(new_peak)), weight(peak, _base(new_peak))
            new_mass = mass * decay + across("sum", keys, weights)
            new_sums = (mix(weights, x, acc * decay) for x, acc in zip(values, sums, strict=False))
            return [new_peak, new_mass, *new_sums]

        def sweep(
            score: Expr, starts: Sequence[Expr], stop: Ix | None, first: Ix
        ) -> Sequence[Expr]:
            shapes = [
                ("peak", rows),
                ("mass", rows),
                *(("acc", lanes_of(*rows, x)) for x in values),
            ]
            state = [
                Carried(name, step_of(self.tile), shape, start)
                for (name, shape), start in zip(shapes, starts, strict=False)
            ]
            return looped(state, partial(step, scores(score)), stop, first)

        def quantized_average(formula: Expr) -> Expr:
            score, lane, hole = scores(lowered), lane_of(self.width), inside(SOFTMAX)
            if self.tile.steps == 1:
                peak = across("max", keys, score)
                mass = across("sum", keys, weight(score, peak))
            else:
                peak, mass = sweep(lowered, (_LOWEST, ZERO), None, 0)
            share = weight(score, peak) * (1 / mass)
            final = replace_nodes(inside(formula), {hole: share})
            if self.tile.steps == 1:
                return mix(final, lane)
            running = Carried("acc", step_of(self.tile), lanes_of(*rows, lane), ZERO)
            return looped([running], lambda acc: [mix(final, lane, acc)])[0]

        if self.form.weight is not None:
            return quantized_average(self.form.weight)
        mass: Expr
        acc: Expr
        if self.tile.steps == 1:
            peak = across("max", keys, scores(lowered))
            weights = weight(scores(lowered), _base(peak) if self.tile.parts > 1 else peak)
            if lowering.nest.definition.precision is None and dtype in dtypes.HALVES:
                # Few roundings do not average out, so the mass is that of the rounded weights.
                weights = cast(weights, dtype)
            mass, acc = across("sum", keys, weights), mix(weights, lane_of(self.width))
        else:
            state: Sequence[Expr] = _LOWEST, ZERO, *[ZERO] * len(values)
            clear, stop = self._steps(lowering)
            if clear != 0 and self.causal is not None:
                state = sweep(inside(self.causal.open_score), state, clear, 0)
            peak, mass, *every = sweep(lowered, state, stop, clear)
            acc = every[self.width.piece or 0]
        if self.tile.parts > 1:
            part = Lane("parts", self.tile.parts, -1.0)
            peaks, masses, sums = (
                lowering.shared_out(each, self.tile)(part.index) for each in (peak, mass, acc)
            )
            peak = across("max", part, peaks)
            shares = weight(peaks, _base(peak))
            mass, acc = (across("sum", part, each * shares) for each in (masses, sums))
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
        stop = ceil_div(stop - lowering.part, self.tile.parts)
        return clear if self.peeled and bounds(clear)[0] >= 0 else 0, stop

    def inner(self, total: Reduce) -> tuple[Expr, ...]:
        return self.form.score, self.form.value

    @property
    def staged(self) -> tuple[tuple[Expr, int], ...]:
        return ((self.form.value, self.width.block * self.tile.block),) if self.queries.axes else ()

    @property
    def product_block(self) -> tuple[int, int] | None:
        return (self.queries.block, self.width.block) if self.queries.axes else None


def _base(peak: Expr) -> Expr:
    """What scores are taken relative to. While all are masked, other keys may yet not be."""
    result: Expr = where(equal(peak, _LOWEST), 0, peak)
    return result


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


class Streamed(NamedTuple):
    total: Reduce
    form: SoftmaxAverage
    #: There are none of the first, if each row of keys has one query.
    queries: Axes
    width: Axes
    #: Whether the queries are the product's rows.
    by_rows: bool = True


@lru_cache(maxsize=1024)
def streamed_form(totals: tuple[Reduce, ...], axes: Axes) -> Streamed | None:
    """The main product, if it is a softmax average."""
    if found := main_product(totals, axes):
        total, rows, columns = found
        if form := softmax_average(total):
            for queries, width in (rows, columns), (columns, rows):
                if form.score.free.isdisjoint(width) and form.value.free.isdisjoint(queries):
                    return Streamed(total, form, queries, width, queries is rows)
    elif len(totals) == 1 and totals[0].dtype != "float64" and (form := softmax_average(totals[0])):
        width = tuple(axis for axis in axes if axis not in form.score.free)
        if width and span(width) <= _WIDEST and form.value.free.issuperset(width):
            return Streamed(totals[0], form, (), width)
    return None


@lru_cache(maxsize=1024)
def _causal(score: Expr, queries: Axes, key: Axis) -> Causal | None:
    """Find a causal mask or a length: a condition on the key without which the score is -inf.

    A mask of the lowest finite number is none: on a wholly masked row, its keys still count.
    """
    found = []
    for condition in (node for node in walk(score) if isinstance(node, Expr)):
        for outcome, live in _key_limits(condition, key):
            steps = terms(live)
            rises = steps.pop(queries[0], 0) if queries else 0
            if steps.pop(key, 0) != -1 or rises < 0:
                continue
            is_data = any(isinstance(atom, Loaded) for atom in steps)
            if (rises or is_data) and all(_is_uniform(x, {key, *queries}) for x in steps):
                rest = _assume(score, condition, outcome)
                if isinstance(rest, Const) and rest.value == -math.inf:
                    causal = Causal(live + key.index, _assume(score, condition, ~outcome))
                    found.append(((is_data, rises), causal))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _is_uniform(atom: Atom, lanes: set[Axis]) -> bool:
    return isinstance(atom, Symbol | Loaded) and atom.free.isdisjoint(lanes)


def _key_limits(condition: Expr, key: Axis) -> list[tuple[Expr, Ix]]:
    """Each outcome of a condition, with an index that is 0 or more wherever it has the other."""
    match condition:
        case NotNegative(index):
            return [(FALSE, index), (TRUE, -index - 1)]
        case Apply("lt", (Position(index), length)) if index == key.index:
            return [(FALSE, as_index(length, key.extent + 1) - 1 - index)]
    return []


def _assume(score: Expr, condition: Expr, outcome: Expr) -> Any:
    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Apply) and node.op == "add":
            parts = map(visit, node.operands)
            return next((p for p in parts if isinstance(p, Const) and p.value == -math.inf), None)
        return outcome if node is condition else None

    return rewriter(rule)(score)


def stream_softmax(nest: Nest, choose: Choices) -> Nest:
    found = streamed_form(nest.outermost, nest.axes)
    assert found is not None
    total, form, *_, by_rows = found
    tiling = _tile_queries if found.queries else _tile_one_query
    nest, queries, keys, width = tiling(nest, choose, found)
    causal, is_online = None, form.weight is None
    if is_online and len(keys.axes) == 1 and keys.steps > 1:
        causal = _causal(form.score, queries.axes, keys.axes[0])
    keys = _split_keys(nest, choose, queries, keys, width) if is_online else keys
    sweep = Stream(keys, queries, width, form)
    in_halves = nest.definition.operand_type(form.value.dtype) in dtypes.HALVES
    if keys.steps > 1 and not sweep.is_step and in_halves and is_online:
        sweep = replace(sweep, fused_exponent=choose.whether("fused_exponent"))
    if causal is not None and keys.steps > 1 and choose.whether("skip_masked", default=True):
        same_sums = set(reductions_in((causal.open_score,))) <= set(reductions_in((form.score,)))
        may_peel = same_sums and keys.steps > 2 and keys.parts == 1
        peeled = may_peel and choose.whether("peel_diagonal", default=not sweep.is_step)
        sweep = replace(sweep, causal=causal, peeled=peeled)
        if by_rows and nest.group == 1 and nest.programs > nest.target.multiprocessors:
            nest = nest.but(last_rows_first=choose.whether("longest_first", default=True))
    nest = nest.sweeping(total, sweep)
    if not queries.axes:
        return _sum_scores(nest, form.score)
    nest = contract_all(nest, choose, (form.score,), queries, keys)
    # Triton 3.6 miscompiles the pieces in a loop that has another inside it.
    is_flat = all(x is sweep or x.tile.steps == 1 for x in nest.sweeps.values())
    is_plain = is_online and by_rows and keys.parts == 1 and nest.outermost == (total,)
    pieces = pieces_of(nest, width) if is_flat and is_plain else ()
    if pieces and not reductions_in((form.value,)) and choose.whether("cut_values", default=True):
        width = replace(width, block=sum(pieces), pieces=pieces)
        nest = nest.but(tiles=(*nest.tiles[:-1], width)).sweeping(
            total, replace(sweep, width=width)
        )
    nest = contract_all(nest, choose, (form.value,), keys, width)
    return contract_all(nest, choose, nest.values, *nest.tiles[1:])


def _tile_queries(nest: Nest, choose: Choices, found: Streamed) -> tuple[Nest, Tile, Tile, Tile]:
    wanted = 64, round_up(span(found.width))
    nest = tile_product(nest, choose, wanted if found.by_rows else wanted[::-1], may_swap=False)
    queries, width = nest.tiles[1:] if found.by_rows else nest.tiles[:0:-1]
    return nest, queries, depth_tile(nest, choose, found.total, queries, width), width


def _tile_one_query(nest: Nest, choose: Choices, found: Streamed) -> tuple[Nest, Tile, Tile, Tile]:
    """Tensor cores would have one row to work on, so plain sums take their place."""
    queries, width = (
        Tile("m", (), 1, ROWS),
        Tile("n", found.width, round_up(span(found.width)), COLUMNS),
    )
    batch = Tile("b", tuple(axis for axis in nest.axes if axis not in found.width))
    longest = min(round_up(span(found.total.axes)), block_limit(nest) // width.block)
    wanted = longest if nest.target.interpreted else 4096 // width.block
    block = choose.among("block_k", powers_of_two(min(SMALLEST, longest), longest), wanted)
    keys = Tile("k", memory_order(found.total), block, (ROWS + COLUMNS) / 2)
    return nest.but(tiles=(batch, queries, width)), queries, keys, width


def _sum_scores(nest: Nest, score: Expr) -> Nest:
    """Each key's score in one step."""
    for number, total in enumerate(reductions_in((score,))):
        if (length := span(total.axes)) <= _WIDEST:
            tile = Tile(f"d{number or ''}", memory_order(total), round_up(length), COLUMNS + 1)
            nest = nest.sweeping(total, Accumulate(tile))
    return nest


def _split_keys(nest: Nest, choose: Choices, queries: Tile, keys: Tile, width: Tile) -> Tile:
    """The parts take blocks of keys in turn, so that they share however many are live."""
    if nest.target.interpreted or len(nest.outermost) > 1:
        return keys
    room = 4 * nest.target.multiprocessors // max(nest.programs, 1)
    most = min(room, round_up(keys.steps), _MOST_GATHERED // (queries.block * width.block), 64)
    wanted = round_up(room // 2 + 1) // 2 if span(queries.axes) <= SMALLEST else 1
    parts = choose.among("split", powers_of_two(1, most), max(wanted, 1))
    return replace(keys, parts=parts, interleaved=True)
