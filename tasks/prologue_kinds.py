"""Which kernels are worth computing inside their only reader, and which surely are.

The operand then passes through registers, and each tile of columns computes it again. So a fusion
is sure only where one tile spans the columns, or where what is repeated is very little.
"""

from __future__ import annotations

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import TRUE, Apply, Reduce, cast, inside
from ansorlite.ir.index import Axis, flatten, highest, lone_atom, terms
from ansorlite.ir.node import walk
from ansorlite.ir.structure import (
    contraction,
    factors,
    loads_in,
    loads_of,
    outermost_reductions,
    span,
    weights_of,
)
from ansorlite.tasks.norms import norm_rows
from ansorlite.tasks.products import plain_operand, product_rows

#: The columns of the usual tile, and of the widest one.
_NARROW, _WIDEST = 128, 256
#: A chain gives each tile of rows one program, so it needs this many rows to fill a GPU.
_MANY_ROWS = 1 << 13
_FEW_OPERATIONS = 8
_FEW_VALUES = 1 << 16
#: Either gives a multiprocessor 16,384 values at most: as one of 128, or in a tile of 32 rows.
_FEW_REPEATED, _SHORT_ROW = 1 << 21, 512
#: For a product inside a window: its result's elements, its terms, and what follows it.
_LARGE_IMAGE, _FEW_CHANNELS, _CHEAP = 1 << 24, 32, {"add", "mul", "max", "min", "cast"}
_MOST_TAPS, _MOST_REPEATS = 9, 2.5


def may_pay(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether the consumer could gain by computing its input `slot` itself."""
    if (total := _product_of(consumer, slot)) is None:
        return _is_sure_expansion(producer, consumer, slot)
    if total not in outermost_reductions(consumer.formulas[0]):
        return _is_sure_norm(producer, consumer, slot)
    return not producer.operands or _can_chain(producer, consumer, total)


def _product_of(consumer: Definition, slot: int) -> Reduce | None:
    """The one matrix product that reads an input, if it is a factor whose rows do not overlap."""
    formula, x = consumer.formulas[0], consumer.inputs[slot]
    loads = loads_of(x, formula)
    if len(loads) != 1 or inside(loads[0].indices, x.shape) is not TRUE:
        return None
    if span(loads[0].free) > highest(x.size):
        return None
    outermost = outermost_reductions(formula)
    inner = (
        n for total in outermost if weights_of(total) for n in outermost_reductions(total.body)
    )
    for total in (*outermost, *inner):
        is_leaf = not outermost_reductions(total.body)
        operands = (loads[0], cast(loads[0], "int32")) if x.dtype == "int8" else loads
        if is_leaf and not set(operands).isdisjoint(factors(total.body)) and contraction(total):
            return total
    return None


def _columns(total: Reduce) -> int | None:
    """Of a product with weights."""
    weights = weights_of(total)
    return span(total.free & weights[0].free) if weights else None


def _can_chain(first: Definition, second: Definition, total: Reduce) -> bool:
    """Whether the first product widens narrow rows and the second narrows them, as an MLP does."""
    totals = outermost_reductions(first.formulas[0])
    rows, columns = product_rows(first), _columns(total)
    return (
        plain_operand(first) is not None
        and first.precision == second.precision
        and set(first.operands.values()) <= set(dtypes.HALVES)
        and len(outermost_reductions(second.formulas[0])) == 1
        and rows is not None
        and highest(rows) >= _MANY_ROWS
        and rows == product_rows(second)
        and columns is not None
        and max(columns, *(span(x.axes) for x in totals)) <= min(_WIDEST, span(total.axes) // 2)
    )


def _has_one_tile(consumer: Definition, slot: int) -> bool:
    """Whether the usual tile spans all the columns."""
    totals = outermost_reductions(consumer.formulas[0])
    return len(totals) == 1 and (_columns(totals[0]) or _NARROW + 1) <= _NARROW


def _is_sure_chain(producer: Definition, consumer: Definition, slot: int) -> bool:
    return bool(producer.operands) and _has_one_tile(consumer, slot)


def _is_sure_norm(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether it is the norm before a chain, which loads each of its rows once, and whole."""
    total = _product_of(consumer, slot)
    return (
        total is not None
        and total not in outermost_reductions(consumer.formulas[0])
        and norm_rows(producer) is not None
        and total.extent == producer.outputs[0].shape[-1]
    )


def _is_sure_expansion(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether it widens a few channels into an image too large for the cache, for a strided window.

    Each tap then computes that product for itself, as at the start of an inverted residual.
    """
    x, (formula, *_) = consumer.inputs[slot], consumer.formulas
    if highest(x.size) < _LARGE_IMAGE or plain_operand(producer) is None or consumer.operands:
        return False
    operations = {node.op for node in walk(*producer.formulas) if isinstance(node, Apply)}
    products = outermost_reductions(*producer.formulas)
    match products, outermost_reductions(formula), loads_of(x, formula):
        case [product], [window], [load] if x.dtype in dtypes.HALVES:
            return (
                span(product.axes) <= _FEW_CHANNELS
                and operations <= _CHEAP
                and set(producer.operands.values()) == {x.dtype}
                and _columns(product) == x.shape[-1]
                and lone_atom(load.indices[-1]) in window.free
                and all(isinstance(atom, Axis) for atom in terms(load.offset))
                and load.free == {*window.axes, *window.free} == {*window.axes, *formula.free}
                and span(window.axes) <= _MOST_TAPS
                and span(load.free) <= _MOST_REPEATS * highest(x.size)
            )
    return False


def _repeats_little(consumer: Definition, slot: int) -> bool:
    """Whether all tiles together read few values of that operand, and its rows are short."""
    if (total := _product_of(consumer, slot)) is None or (columns := _columns(total)) is None:
        return False
    repeated = highest(consumer.inputs[slot].size) * -(-columns // _NARROW)
    return repeated <= _FEW_REPEATED and span(total.axes) <= _SHORT_ROW


def _is_sure_quantization(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether it only quantizes so few values that doing it in every tile beats a launch."""
    (y,), (formula,) = producer.outputs, producer.formulas
    large = [x for x in loads_in(formula) if span(x.free) >= highest(y.size)]
    return (
        y.dtype == "int8"
        and (highest(y.size) <= _FEW_VALUES or _repeats_little(consumer, slot))
        and not outermost_reductions(formula)
        and len(large) == 1
        and large[0].offset == flatten(y.indices, y.shape)
    )


def _is_sure_map(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether it is a few operations on one tensor that already lies as the operand would."""
    (y,), (formula,) = producer.outputs, producer.formulas
    nodes = walk(formula)
    large = [x for x in loads_in(formula) if span(x.free) >= highest(y.size)]
    return (
        _has_one_tile(consumer, slot)
        and not any(isinstance(node, Reduce) for node in nodes)
        and sum(isinstance(node, Apply) for node in nodes) <= _FEW_OPERATIONS
        and len(large) == 1
        and large[0].dtype == y.dtype
        and all(isinstance(atom, Axis) for x in loads_in(formula) for atom in terms(x.offset))
        and terms(large[0].offset).get(y.axes[-1]) == 1
    )


#: The kinds that need no measurement, in the order in which they are taken.
SURE = _is_sure_expansion, _is_sure_chain, _is_sure_norm, _is_sure_map, _is_sure_quantization
