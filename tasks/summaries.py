"""A GroupNorm's first statistics come from the epilogue of the product that makes its image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.expr import Load, cast
from ansorlite.ir.graph import Call
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.summaries import summarised_load


def with_summaries(calls: Sequence[Call]) -> list[Call]:
    """The calls, after each product has taken over one that only summarises boxes of its result."""
    counts = Counter(name for call in calls for name in call.outputs)
    kept, writers = dict(enumerate(calls)), dict[str, int]()
    for number, call in enumerate(calls):
        if len(call.inputs) == 1 and (first := writers.get(call.inputs[0])) is not None:
            producer = kept[first]
            if definition := _with_summary(producer.definition, call.definition):
                kept[first] = replace(
                    producer,
                    definition=definition,
                    outputs=producer.outputs + call.outputs,
                    label=f"{producer.label} with its moments",
                    nodes=(*(x for x in call.nodes if x not in producer.nodes), *producer.nodes),
                )
                del kept[number]
                continue
        if counts[call.outputs[0]] == 1 and not call.parts:
            writers[call.outputs[0]] = number
    return list(kept.values())


@lru_cache(maxsize=256)
def _with_summary(producer: Definition, summary: Definition) -> Definition | None:
    parts = producer, summary
    if any(len(x.outputs) > 1 or x.part or x.scatters or x.earlier for x in parts):
        return None
    (y,), (statistics,) = producer.outputs, summary.outputs
    if len(summary.stages) > 1 or summary.inputs[0].shape != y.shape:
        return None

    def as_stored(node: Any, _: Visit) -> Any:
        """Rounded, or a constant image would seem to differ from its own mean."""
        if isinstance(node, Load):
            return cast(cast(Load(y, node.indices), "float32"), y.dtype)
        return None

    own = replace(statistics, body=rewriter(as_stored)(statistics.body))
    both = canonical(producer.inputs, [y, own], producer.precision)
    return both if summarised_load(both) else None
