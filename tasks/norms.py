"""With few rows, a norm is computed by the products that read it, and needs no launch."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache

from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Call, readers_and_writers
from ansorlite.ir.index import Ix, bounds, highest, product
from ansorlite.ir.structure import loads_in
from ansorlite.tasks.buckets import ALL_ROWS, FEW_ROWS, can_cut_rows
from ansorlite.tasks.composing import inline_producer
from ansorlite.tasks.fusion import MAX_STAGES
from ansorlite.tasks.products import plain_operand, product_rows

_LONGEST_ROW = 1 << 14  # Every program reads each row once more.
#: With one row, the sums are in fp32 and the norm's scale moves out of them. With more, tensor
#: cores get the very values that would have been stored.
_ROUNDINGS = {range(1, 2): "none", range(2, FEW_ROWS + 1): "result"}


def fold_norms(calls: Sequence[Call], outputs: Container[str]) -> list[tuple[Call, range]]:
    """Each call with the numbers of rows for which it is used."""
    readers, _ = readers_and_writers(calls)
    variants = [[(call, ALL_ROWS)] for call in calls]
    for number, norm in enumerate(calls):
        name, rows = norm.outputs[0], norm_rows(norm.definition)
        if rows is None or name in outputs:
            continue
        if not isinstance(rows, int):  # A decoder's last product may want the last token alone.
            rows = product_rows(calls[readers[name][0]].definition) or rows
        if not 1 <= bounds(rows)[0] <= FEW_ROWS:
            continue
        if not all(_can_host(calls[n], norm, rows) for n in readers[name]):
            continue
        spans = [
            own for own in _ROUNDINGS if bounds(rows)[0] < own.stop and own[0] <= highest(rows)
        ]
        folded = {
            n: [(_fold(norm, calls[n], _ROUNDINGS[own]), own) for own in spans]
            for n in readers[name]
        }
        many = [range(FEW_ROWS + 1, ALL_ROWS.stop)] * (highest(rows) > FEW_ROWS)
        involved = [x for own in folded.values() for x, _ in own]
        involved += [calls[n] for n in (number, *folded) if many]
        if len(spans + many) == 1 or all(can_cut_rows(x.definition, rows) for x in involved):
            for n, own in {number: [], **folded}.items():
                variants[n] = own + [(calls[n], span) for span in many]
    return [variant for own in variants for variant in own]


@lru_cache(maxsize=1024)
def norm_rows(definition: Definition) -> Ix | None:
    """How many rows it has, if it only works on each row with statistics of that row."""
    (y, *others), totals = definition.outputs, [t for x in definition.stages for t in x.reductions]
    if others or definition.scatters or definition.part or not totals or not y.rank:
        return None
    is_norm = all(t.extent == y.shape[-1] and len(loads_in(t)) == 1 for t in totals) and all(
        x.constant or x.size == y.size for x in definition.inputs
    )
    return product(y.shape[:-1]) if is_norm and highest(y.shape[-1]) <= _LONGEST_ROW else None


def _can_host(reader: Call, norm: Call, rows: Ix) -> bool:
    definition, slot = reader.definition, reader.inputs.index(norm.outputs[0])
    reading = (x for x in definition.stages if definition.inputs[slot] in x.sources)
    return (
        plain_operand(definition) == slot
        and product_rows(definition) == rows
        and all(stage.reductions for stage in reading)
        and len(norm.definition.stages) < MAX_STAGES // 2
    )


def _fold(norm: Call, reader: Call, rounding: str) -> Call:
    slot = reader.inputs.index(norm.outputs[0])
    parts = norm.definition, reader.definition
    return replace(
        reader,
        definition=inline_producer(*parts, slot, len(norm.lookups), rounding),
        inputs=norm.inputs + reader.inputs[:slot] + reader.inputs[slot + 1 :],
        label=f"{norm.label} into {reader.label}",
        nodes=tuple(dict.fromkeys(norm.nodes + reader.nodes)),
        lookups=norm.lookups + reader.lookups,
    )
