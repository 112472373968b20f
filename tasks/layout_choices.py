"""Where a result's writer and a reader want different layouts, tuning may take the reader's.

One of the two must then transpose, and which does so more cheaply is for a measurement to say.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import lru_cache

from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.graph import Alternative, Call, readers_and_writers
from ansorlite.ir.index import Axis, Shape, highest, terms
from ansorlite.ir.node import free
from ansorlite.ir.structure import loads_of
from ansorlite.ir.tensor import Tensor, placeholder
from ansorlite.tasks.composing import inline_producer

#: With fewer elements only the launch takes time, and a shorter run fills no vector.
_LARGE, _SHORTEST_RUN = 1 << 15, 8


def optional_layouts(
    calls: Sequence[Call], ends: Container[str], add_buffer: Callable[[Shape, str], Tensor]
) -> list[Alternative]:
    """`ends` has the buffers of outputs and of state, whose layouts are given."""
    readers, writers = readers_and_writers(calls)
    offers = []
    for number, call in enumerate(calls):
        own, (name, *others) = call.definition, call.outputs
        is_shared = len(writers[name]) > 1
        if others or name in ends or is_shared or own.part or own.scatters or own.earlier:
            continue
        slots = {n: calls[n].inputs.index(name) for n in readers[name]}
        if len(slots) < len(readers[name]) or any(calls[n].definition.earlier for n in slots):
            continue
        wishes = {
            dim for n, slot in slots.items() for dim in _wished_last(calls[n].definition, slot)
        }
        for dim in sorted(wishes):
            (y,) = own.outputs
            order = (*(other for other in range(y.rank) if other != dim), dim)
            there, back = _transposes(own, order)
            turned = add_buffer(there.outputs[0].shape, y.dtype).name
            writer = inline_producer(own, there, 0)
            label = f"{call.label}, transposed"
            new = {number: replace(call, definition=writer, outputs=(turned,), label=label)}
            for n, slot in slots.items():
                inputs = (turned, *calls[n].inputs[:slot], *calls[n].inputs[slot + 1 :])
                reader = inline_producer(back, calls[n].definition, slot)
                label = f"{calls[n].label}, of a transpose"
                new[n] = replace(calls[n], definition=reader, inputs=inputs, label=label)
            offers.append(Alternative({n: replace(x, parts=()) for n, x in new.items()}))
    return offers


@lru_cache(maxsize=1024)
def _wished_last(reader: Definition, slot: int) -> frozenset[int]:
    """The dimensions of an input along which it would read runs, where it now reads across them.

    Its lanes follow its own innermost long axis, and those that it sums over.
    """
    x, y = reader.inputs[slot], reader.outputs[0]
    if highest(x.size) < _LARGE or highest(x.shape[-1]) < _SHORTEST_RUN or reader.apart:
        return frozenset()
    innermost, wishes = [axis for axis in y.axes if _is_long(axis)][-1:], set()
    for load in loads_of(x, reader.formulas[0]):
        lanes = load.free.intersection(innermost) | load.free.difference(y.axes)
        runs = [
            (highest(axis.extent), dim)
            for dim, index in enumerate(load.indices)
            for axis, step in terms(index).items()
            if isinstance(axis, Axis) and axis in lanes and abs(step) == 1 and _is_long(axis)
        ]
        if runs and lanes.isdisjoint(free(load.indices[-1])):
            wishes.add(max(runs)[1])
    return frozenset(wishes)


def _is_long(axis: Axis) -> bool:
    return highest(axis.extent) >= _SHORTEST_RUN


@lru_cache(maxsize=256)
def _transposes(writer: Definition, order: tuple[int, ...]) -> tuple[Definition, Definition]:
    """Copies of its result into that order of dimensions, and back."""
    (y,) = writer.outputs
    plain = placeholder(y.shape, y.dtype)
    there = plain.transpose(*order)
    turned = placeholder(there.shape, y.dtype)
    back = turned.transpose(*map(order.index, range(y.rank)))
    return canonical([plain], [there], writer.precision), canonical([turned], [back])
