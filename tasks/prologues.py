"""Fusions that only a measurement can decide: a whole kernel computed inside a matrix product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import TRUE, Reduce, inside
from ansorlite.ir.graph import Call, Fusion
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import contraction, factors, loads_in, outermost_reductions, span
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.composing import inline_producer
from ansorlite.tasks.fusion import MAX_STAGES


def optional_fusions(calls: Sequence[Call], outputs: Collection[str]) -> dict[int, Fusion]:
    """The prologue fusions on offer, by the number of the product's call.

    A product can take over a call whose result only it reads.
    """
    readers = Counter(name for call in calls for name in call.inputs)
    writers = {call.outputs[0]: number for number, call in enumerate(calls)}
    fused: dict[tuple[Definition, Definition, int], Definition | None] = {}
    fusions = {}
    for number, consumer in enumerate(calls):
        for slot, name in enumerate(consumer.inputs):
            if name not in writers or name in outputs or readers[name] > 1:
                continue
            producer = calls[writers[name]]
            if producer.lookups and consumer.lookups:  # Their checks have the same numbers.
                continue
            if (key := (producer.definition, consumer.definition, slot)) not in fused:
                fused[key] = _fuse(*key)
            if (definition := fused[key]) is not None:
                inputs = producer.inputs + consumer.inputs[:slot] + consumer.inputs[slot + 1 :]
                label = f"{producer.label} into {consumer.label}"
                lookups = producer.lookups + consumer.lookups
                call = Call(definition, inputs, consumer.outputs, label, lookups=lookups)
                fusions[number] = Fusion(writers[name], call)
    return fusions


def _fuse(producer: Definition, consumer: Definition, slot: int) -> Definition | None:
    if (
        producer.part is not None
        or any(x.apart or x.scatters for x in (producer, consumer))
        or len(producer.stages) + len(consumer.stages) > MAX_STAGES
        or any(contraction(total) for stage in producer.stages for total in stage.reductions)
        or not _is_plain_operand(consumer, consumer.inputs[slot])
    ):
        return None
    return inline_producer(producer, consumer, slot)


def _is_plain_operand(consumer: Definition, x: Tensor) -> bool:
    """Whether it is read only as a factor of one matrix product, whose rows do not overlap."""
    formula = consumer.formulas[0]
    loads = [load for load in loads_in(formula) if load.tensor is x]
    if len(loads) != 1 or inside(loads[0].indices, x.shape) is not TRUE:
        return False
    return span(loads[0].free) <= highest(x.size) and any(
        loads[0] in factors(total.body)
        and not any(isinstance(node, Reduce) for node in walk(total.body))
        and contraction(total)
        for total in outermost_reductions(formula)
    )
