"""Calls that differ only in where they put a piece of a concatenation become one task."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ansorlite.ir.definition import Definition, Scatter, canonical
from ansorlite.ir.expr import as_index, position
from ansorlite.ir.graph import Call
from ansorlite.ir.index import flatten, highest
from ansorlite.ir.tensor import Tensor, compute, placeholder

#: With fewer places, a task for each costs little, and each may store through a TMA descriptor.
_FEWEST_PLACES = 4


def with_loaded_starts(
    calls: Sequence[Call], add_weight: Callable[[np.ndarray, str], Tensor]
) -> list[Call]:
    """Such calls load their start, as the layers of a DenseNet block do."""
    starts: dict[tuple[Definition, int, int], set[int]] = defaultdict(set)
    for call in calls:
        if family := _family(call.definition):
            starts[family[0]].add(family[1])

    def loading(call: Call) -> Call:
        if not (family := _family(call.definition)) or len(starts[family[0]]) < _FEWEST_PLACES:
            return call
        unit = math.gcd(*starts[family[0]])  # The kernel must know how the start is aligned.
        start = add_weight(np.array([family[1] // unit], np.int32), "int32")
        definition = _scattered(*family[0], unit)
        return replace(call, definition=definition, inputs=(*call.inputs, start.name))

    return list(map(loading, calls))


def _family(definition: Definition) -> tuple[tuple[Definition, int, int], int] | None:
    """All that a placed definition is but its start, and that start."""
    if (part := definition.part) is None or definition.symbols:
        return None
    return (definition.unplaced, part.dim, part.extent), part.start


@lru_cache(maxsize=256)
def _scattered(definition: Definition, dim: int, extent: int, unit: int) -> Definition:
    """The definition with one more input: its start along `dim`, in multiples of `unit`."""
    (y,), start = definition.outputs, placeholder([1], "int32", constant=True)
    whole = [extent if d == dim else highest(length) for d, length in enumerate(y.shape)]
    first = as_index(start[0], (extent - highest(y.shape[dim])) // unit + 1) * unit
    places = compute(
        y.shape,
        lambda *i: position(flatten([at + first * (d == dim) for d, at in enumerate(i)], whole)),
    )
    scatter = Scatter(places, math.prod(whole))
    return canonical([*definition.inputs, start], [y], definition.precision, None, {0: scatter})
