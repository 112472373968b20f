"""A call on sizes that have a range becomes a few calls, each for a bucket of those sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Expr, Load, all_of, apply, const, within
from ansorlite.ir.extents import Bucket, rebuild_definition
from ansorlite.ir.graph import Call
from ansorlite.ir.index import (
    Ix,
    Shape,
    Symbol,
    bounds,
    evaluate,
    highest,
    lone_atom,
    product,
    symbols_in,
    terms,
)
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.structure import outermost_reductions, softmax_average
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.products import product_rows

#: Up to this many rows, a product only streams its weights.
FEW_ROWS = 16
ALL_ROWS = range(1 << 62)
#: The buckets of a product with that many weights end at each of these numbers of rows.
_HEAVY, _SKINNY = 1 << 16, (1, 8, FEW_ROWS)
_FEW_KEYS = 256
_MOST_BUCKETS = 12
#: A bucket's largest tensor grows by at most this factor, if that takes few enough buckets.
_SPREAD = 2
#: A range that ends within this share above a power of two is not cut there.
_SLIVER = 1 / 16
#: Elements. Below the first a launch takes all the time, and above the second the GPU is full.
_TINY, _HUGE = 1 << 14, 1 << 23

Box = tuple[Symbol, ...]


def in_buckets(call: Call, rows: range) -> list[Call]:
    """A call for each bucket. Together they serve these numbers of rows."""
    if not call.definition.symbols:
        return [call]
    call, variants = _with_own_symbols(call), []
    for definition, bucket in buckets_of(call.definition, rows):
        cut = [(own, value) for own, value in bucket if own.bounds != bounds(value)] or bucket
        ranges = ", ".join(f"{value} in {own.low}..{own.high}" for own, value in cut)
        label = f"{call.label} ({ranges})"
        variants.append(replace(call, definition=definition, label=label, bucket=bucket))
    return variants


def _with_own_symbols(call: Call) -> Call:
    """The parts of a fused call are never launched, so one bucket holds all their sizes."""
    bucket = tuple((symbol, symbol.index) for symbol in call.definition.symbols)
    return replace(call, bucket=bucket, parts=tuple(map(_with_own_symbols, call.parts)))


@lru_cache(maxsize=1024)
def buckets_of(definition: Definition, rows: range = ALL_ROWS) -> list[tuple[Definition, Bucket]]:
    """Definitions that together do its work. At any sizes, one has all its symbols in range.

    They serve only these numbers of `rows`, which `can_cut_rows` must allow.
    """
    general, values, is_in_rows = _general_form(definition)
    whole = tuple(values)
    if general.earlier:  # The number of steps changes nothing in a step.
        steps = symbols_in(general.outputs[0].shape[0])
        boxes = _refine(
            general, [whole], 4, tuple(x for x in whole if x not in steps), _batch_spread
        )
    elif is_in_rows:  # The other symbols say where results go, and change no amount of work.
        each = _rows_for_each(general, whole[0])
        is_heavy = any(x.constant and highest(x.size) >= _HEAVY for x in general.inputs)
        skinny = _SKINNY if is_heavy and product_rows(general) is not None else ()
        boxes = _refine(general, [whole], _MOST_BUCKETS, whole[:1])
        edges = sorted({rows.start, rows.stop, *(n + 1 for n in skinny if n + 1 in rows)})
        spans = [(-(-start // each), (stop - 1) // each) for start, stop in pairwise(edges)]
        boxes = [cut for box in boxes for ends in spans if (cut := _narrow(box, box[0], *ends))]
    elif isinstance(product_rows(general), int) and not symbols_in(_lengths(general)):
        boxes = [whole]
    elif (queries := step_symbol(general)) is not None:
        step, prompt = (_narrow(whole, queries, *ends) for ends in ((1, 1), (2, queries.high)))
        boxes = _refine(general, [step], _MOST_BUCKETS * 2 // 3, whole, _step_spread)
        boxes += _refine(general, [prompt], _MOST_BUCKETS // 2, whole)
    else:
        boxes = _refine(general, [whole], _MOST_BUCKETS, whole)
    return [
        (
            rebuild_definition(
                general, {old: new.index for old, new in zip(values, box, strict=True)}
            ),
            tuple(zip(box, values.values(), strict=True)),
        )
        for box in boxes
    ]


def can_cut_rows(definition: Definition, rows: Ix) -> bool:
    """Whether its buckets can be bounded by `rows`, which are the rows that it works on."""
    general, values, is_in_rows = _general_form(definition)
    symbol, count = next(iter(values.items()))
    return is_in_rows and count * _rows_for_each(general, symbol) == rows


def _rows_for_each(definition: Definition, symbol: Symbol) -> int:
    """The rows of a product or of a norm for each unit of the symbol."""
    rows = product_rows(definition) or product(definition.outputs[0].shape[:-1])
    return max(highest(rows) // max(symbol.high, 1), 1)


def _lengths(definition: Definition) -> Shape:
    return tuple(total.extent for stage in definition.stages for total in stage.reductions)


def step_symbol(definition: Definition) -> Symbol | None:
    """The number of queries, if it attends to other tokens too and that number may be 1."""
    for total in outermost_reductions(*definition.formulas):
        if form := softmax_average(total):
            for axis in sorted(total.free - form.value.free, key=str):
                symbol = lone_atom(axis.extent)
                if isinstance(symbol, Symbol) and symbol.low == 1 and axis.extent != total.extent:
                    return symbol
    return None


def _narrow(box: Box, symbol: Symbol, low: int, high: int) -> Box:
    """The box with that symbol kept within these ends. It is empty if nothing is left."""
    low, high = max(low, symbol.low), min(high, symbol.high)
    return tuple(Symbol(x.name, low, high) if x is symbol else x for x in box if low <= high)


def _refine(
    definition: Definition,
    boxes: list[Box],
    most: int,
    free: Box,
    spread: Callable[[Definition, Box], float] | None = None,
) -> list[Box]:
    """Cut the box whose work varies most, again and again, along one of the `free` symbols."""
    names, spread = frozenset(symbol.name for symbol in free), spread or _spread
    while len(boxes) < most:
        spreads = {x: spread(definition, x) for x in boxes if _cut(definition, x, names)}
        if max(spreads.values(), default=1) <= _SPREAD:
            break
        place = boxes.index(max(spreads, key=spreads.__getitem__))
        boxes[place : place + 1] = _cut(definition, boxes[place], names)
    return boxes


def _largest(tensors: Sequence[Tensor], box: Box, raised: Container[Symbol]) -> int:
    """The largest tensor's size, with the `raised` symbols at their highest and the rest lowest."""
    sizes = {symbol.name: symbol.high if symbol in raised else symbol.low for symbol in box}
    return max([1, *(evaluate(x.size, sizes) for x in tensors if not isinstance(x.size, int))])


def _spread(definition: Definition, box: Box) -> float:
    """A large input may be reduced to too few results to fill the GPU, so those count as well."""

    def ratio(tensors: Sequence[Tensor]) -> float:
        least, most = (min(max(_largest(tensors, box, each), _TINY), _HUGE) for each in ((), box))
        return most / least

    return max(ratio(definition.inputs + definition.stages), ratio(definition.outputs))


def _batch_spread(definition: Definition, box: Box) -> float:
    """How much the rows of a recurrence's step vary, where that calls for other tiles."""
    rows = product(definition.outputs[0].shape[-2:-1])
    least, most = (evaluate(rows, {x.name: x.bounds[end] for x in box}) for end in (0, 1))
    return most / max(least, 1) / 4


def _step_spread(definition: Definition, box: Box) -> float:
    """How much the work of attention varies, when it only reads its keys and values."""

    def work(sizes: dict[str, int]) -> int:
        keys = max(evaluate(length, sizes) for length in _lengths(definition))
        return max(keys, _FEW_KEYS) * max(evaluate(definition.outputs[0].size, sizes), 1)

    return work({x.name: x.high for x in box}) / work({x.name: x.low for x in box})


@lru_cache(maxsize=1024)
def _cut(definition: Definition, box: Box, names: frozenset[str]) -> list[Box]:
    """Halve the range that matters most at a power of two, which is what most callers ask for."""
    tensors = definition.inputs + definition.stages
    free = [symbol for symbol in box if symbol.name in names]
    if not free:
        return []
    symbol = max(free, key=lambda symbol: _largest(tensors, box, [symbol]))
    _, low, high = symbol.fields
    if high <= _SPREAD * max(low - 1, 0.5) * (1 + _SLIVER) or low == high:
        return []
    middle = 2 ** round(math.log2(max(low - 1, 0.5) * high) / 2 - 1e-9)
    cut = min(max(int(middle), low), high - 1)
    return [_narrow(box, symbol, low, cut), _narrow(box, symbol, cut + 1, high)]


class _Form(NamedTuple):
    definition: Definition
    #: Each of its symbols, in terms of the network's.
    values: dict[Symbol, Ix]
    #: Whether the first counts rows, which alone decide the amount of work.
    is_in_rows: bool


@lru_cache(maxsize=1024)
def _general_form(definition: Definition) -> _Form:
    general, values = _rename_symbols(definition)
    if (found := _in_rows(general)) is None:
        return _Form(general, values, is_in_rows=False)
    general, own = found
    outer = rewriter(lambda node, _: values.get(node))
    return _Form(general, {symbol: outer(value) for symbol, value in own.items()}, is_in_rows=True)


def _rename_symbols(definition: Definition) -> tuple[Definition, dict[Symbol, Ix]]:
    """A task's key is free of the names that a file gives to its dimensions."""
    shapes = [tensor.shape for tensor in definition.inputs + definition.stages]
    seen = [symbol for shape in shapes for extent in shape for symbol in symbols_in(extent)]
    own = {
        old: Symbol(f"n{number + 1}" if number else "n", old.low, old.high)
        for number, old in enumerate(dict.fromkeys([*seen, *definition.symbols]))
    }
    general = rebuild_definition(definition, {old: new.index for old, new in own.items()})
    return general, {new: old.index for old, new in own.items()}


def _in_rows(definition: Definition) -> tuple[Definition, dict[Symbol, Ix]] | None:
    """The definition with one symbol for a product such as `batch * sequence`, or None.

    Each symbol that is left comes with its value. Only a product with weights, or a write into a
    cache, may keep others beside the rows.
    """
    tensors = definition.inputs + definition.stages
    dims = {x: [d for d, n in enumerate(x.shape) if not isinstance(n, int)] for x in tensors}
    first, part = definition.outputs[0], definition.part
    extents = [first.shape[d] for d in dims[first]]
    if not extents or definition.earlier or (part and part.dim in dims[first]):
        return None
    count = product(extents)
    rows = Symbol("rows", *bounds(count))
    # What lies in memory can be seen as rows only if those dimensions are neighbours.
    stored = {*definition.inputs, *(definition.outputs if part else definition.stored)}
    runs = {
        x: own
        for x, own in dims.items()
        if own and product(x.shape[d] for d in own) == count
        if x not in stored or own[-1] - own[0] < len(own)
    }
    if not all(y in runs for y in definition.outputs):
        return None
    if part and part.dim > runs[first][0]:
        definition = replace(definition, part=replace(part, dim=part.dim - len(runs[first]) + 1))
    merged = rebuild_definition(definition, {}, runs, rows.index)
    if merged.symbols == (rows,):
        return merged, {rows: count}
    if not (definition.scatters or product_rows(definition)) or symbols_in(_lengths(definition)):
        return None
    # Any values of the symbols must make sense together, since checks try them so.
    outer, step = next(iter(terms(extents[0]).items()))
    inner = step * product(extents[1:])
    if not isinstance(outer, Symbol) or extents[0] != step * outer.index:
        return None
    if outer in symbols_in(inner) or bounds(inner)[0] < 1:
        return None
    merged = rebuild_definition(merged, {outer: (rows.index + inner - 1) // inner})
    others = {x: x.index for x in merged.symbols if x is not rows}
    return _with_zeros_past(merged, rows), {rows: count} | others


def _with_zeros_past(definition: Definition, rows: Symbol) -> Definition:
    """Rows may then end in the middle of an image, so that a window reads past the last one."""

    def guard(load: Load, visit: Visit) -> tuple[Expr, Load]:
        load = Load(copies[load.tensor], tuple(map(visit, load.indices)))
        pairs = zip(load.indices, load.tensor.shape, strict=True)
        return all_of([within(at, n) for at, n in pairs if n == rows.index]), load

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Apply("where", (condition, Load() as load, Const() as fill)):
                is_inside, load = guard(load, visit)
                return apply("where", visit(condition) & is_inside, load, fill)
            case Load():
                is_inside, load = guard(node, visit)
                return apply("where", is_inside, load, const(0, load.dtype))
        return None

    copies = {x: x for x in definition.inputs}
    for stage in definition.stages:
        copies[stage] = replace(stage, body=rewriter(rule)(stage.body))
    return definition.of_copies(definition.inputs, copies)
