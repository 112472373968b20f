"""Prologue fusion: a whole kernel computed inside the one that alone reads its result.

Some are taken at once. The others are offered, and tuning decides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Alternative, Call
from ansorlite.tasks.composing import inline_producer
from ansorlite.tasks.fusion import MAX_STAGES
from ansorlite.tasks.prologue_kinds import SURE, may_pay


class _Fusion(NamedTuple):
    #: The numbers of the two calls, and of the consumer's input that it then computes.
    producer: int
    consumer: int
    slot: int
    call: Call


def with_sure_fusions(calls: Sequence[Call], ends: Collection[str]) -> list[Call]:
    """The calls, after every product has taken the prologues that need no measurement.

    `ends` has the buffers of outputs and of state.
    """
    fused = list(calls)
    for is_sure in SURE:
        taken: set[int] = set()
        kept = dict(enumerate(fused))
        for first, second, slot, call in _fusions(fused, ends):
            producer, consumer = call.parts
            if (
                taken.isdisjoint((first, second))
                and is_sure(producer.definition, consumer.definition, slot)
                and _stays_narrow(call, producer)
            ):
                taken |= {first, second}
                kept[second] = call
                del kept[first]
        fused = list(kept.values())
    return fused


def optional_fusions(calls: Sequence[Call], ends: Collection[str]) -> list[Alternative]:
    """The prologue fusions on offer to tuning. No call is part of two."""
    offers = {fusion.consumer: fusion for fusion in _fusions(calls, ends)}
    producers = {fusion.producer for fusion in offers.values()}
    return [
        Alternative({second: call}, frozenset([first]), not call.parts[0].definition.operands)
        for first, second, _, call in offers.values()
        if second not in producers
    ]


def _fusions(calls: Sequence[Call], ends: Collection[str]) -> Iterator[_Fusion]:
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
                yield _Fusion(writers[name], number, slot, call)


@lru_cache(maxsize=1024)
def _fuse(producer: Definition, consumer: Definition, slot: int) -> Definition | None:
    if (
        producer.part is not None
        or any(len(x.outputs) > 1 or x.scatters or x.earlier for x in (producer, consumer))
        or len(producer.stages) + len(consumer.stages) > MAX_STAGES
    ):
        return None
    return inline_producer(producer, consumer, slot) if may_pay(producer, consumer, slot) else None


def _stays_narrow(fused: Call, producer: Call) -> bool:
    """Whether the operand is rounded just as it would have been when stored."""
    stored = producer.definition.outputs[0].dtype
    return dtypes.ITEMSIZE[stored] <= 2 and set(fused.definition.operands.values()) == {stored}
