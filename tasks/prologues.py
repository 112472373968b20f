"""Prologue fusion: a whole kernel computed inside the matrix product that alone reads its result.

The operand then passes through registers, and each tile of columns computes it again. So this is
done at once only where one tile spans the columns. Elsewhere it is offered, and tuning decides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import TRUE, Apply, Load, Reduce, cast, inside
from ansorlite.ir.graph import Call, Fusion
from ansorlite.ir.index import Axis, flatten, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.structure import (
    contraction,
    factors,
    loads_in,
    outermost_reductions,
    span,
    weights_of,
)
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.composing import inline_producer
from ansorlite.tasks.fusion import MAX_STAGES
from ansorlite.tasks.products import plain_operand, product_rows

#: The columns of the usual tile, and of the widest one.
_NARROW, _WIDEST = 128, 256
#: A chain gives each tile of rows one program, so it needs this many rows to fill a GPU.
_MANY_ROWS = 1 << 13
_FEW_OPERATIONS = 8
_FEW_VALUES = 1 << 16


def with_sure_fusions(calls: Sequence[Call], ends: Collection[str]) -> list[Call]:
    """The calls, after every product has taken the prologues that need no measurement.

    `ends` has the buffers of outputs and of state.
    """
    fused = list(calls)
    for is_sure in _is_sure_chain, _is_sure_map, _is_sure_quantization:
        taken: set[int] = set()
        kept = dict(enumerate(fused))
        for number, (fusion, slot) in _fusions(fused, ends):
            producer, consumer = fused[fusion.producer], fused[number]
            if (
                taken.isdisjoint((fusion.producer, number))
                and is_sure(producer.definition, consumer.definition, slot)
                and _stays_narrow(fusion.call, producer)
            ):
                taken |= {fusion.producer, number}
                kept[number] = fusion.call
                del kept[fusion.producer]
        fused = list(kept.values())
    return fused


def optional_fusions(calls: Sequence[Call], ends: Collection[str]) -> dict[int, Fusion]:
    """The prologue fusions on offer to tuning, by the number of the product's call.

    Tuning may take any of them together, so no call is part of two.
    """
    offers = {number: fusion for number, (fusion, _) in _fusions(calls, ends)}
    producers = {fusion.producer for fusion in offers.values()}
    return {number: fusion for number, fusion in offers.items() if number not in producers}


def _fusions(
    calls: Sequence[Call], ends: Collection[str]
) -> Iterator[tuple[int, tuple[Fusion, int]]]:
    """The number of each call that can take over another, with the input that it then computes."""
    readers = Counter(name for call in calls for name in call.inputs)
    writers = {call.outputs[0]: number for number, call in enumerate(calls)}
    for number, consumer in enumerate(calls):
        for slot, name in enumerate(consumer.inputs):
            if name not in writers or name in ends or readers[name] > 1:
                continue
            producer = calls[writers[name]]
            if producer.lookups and consumer.lookups:  # Their checks have the same numbers.
                continue
            between = calls[writers[name] + 1 : number]
            if any(y in producer.inputs for x in between for y in x.outputs if y in ends):
                continue
            if (definition := _fuse(producer.definition, consumer.definition, slot)) is not None:
                call = Call(
                    definition,
                    producer.inputs + consumer.inputs[:slot] + consumer.inputs[slot + 1 :],
                    consumer.outputs,
                    f"{producer.label} into {consumer.label}",
                    tuple(dict.fromkeys(producer.nodes + consumer.nodes)),
                    lookups=producer.lookups + consumer.lookups,
                    parts=(producer, consumer),
                )
                yield number, (Fusion(writers[name], call), slot)


@lru_cache(maxsize=1024)
def _fuse(producer: Definition, consumer: Definition, slot: int) -> Definition | None:
    if (
        producer.part is not None
        or any(x.apart or x.scatters or x.earlier for x in (producer, consumer))
        or len(producer.stages) + len(consumer.stages) > MAX_STAGES
        or (total := _product_of(consumer, slot)) is None
    ):
        return None
    is_nested = total not in outermost_reductions(consumer.formulas[0])
    if producer.operands and (is_nested or not _can_chain(producer, consumer, total)):
        return None
    return inline_producer(producer, consumer, slot)


def _product_of(consumer: Definition, slot: int) -> Reduce | None:
    """The one matrix product that reads an input, if it is a factor whose rows do not overlap."""
    formula, x = consumer.formulas[0], consumer.inputs[slot]
    loads = _loads_of(formula, x)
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


def _loads_of(formula: object, x: Tensor) -> list[Load]:
    return [load for load in loads_in(formula) if load.tensor is x]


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


def _stays_narrow(fused: Call, producer: Call) -> bool:
    """Whether the operand is rounded just as it would have been when stored."""
    stored = producer.definition.outputs[0].dtype
    return dtypes.ITEMSIZE[stored] <= 2 and set(fused.definition.operands.values()) == {stored}


def _has_one_tile(consumer: Definition, slot: int) -> bool:
    """Whether the usual tile spans all the columns."""
    totals = outermost_reductions(consumer.formulas[0])
    return len(totals) == 1 and (_columns(totals[0]) or _NARROW + 1) <= _NARROW


def _is_sure_chain(producer: Definition, consumer: Definition, slot: int) -> bool:
    return bool(producer.operands) and _has_one_tile(consumer, slot)


def _is_sure_quantization(producer: Definition, consumer: Definition, slot: int) -> bool:
    """Whether it only quantizes so few values that doing it in every tile beats a launch."""
    (y,), (formula,) = producer.outputs, producer.formulas
    large = [x for x in loads_in(formula) if span(x.free) >= highest(y.size)]
    return (
        y.dtype == "int8"
        and highest(y.size) <= _FEW_VALUES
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
