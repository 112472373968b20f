"""Making the last term of each long reduction count.

Among thousands of like terms, one that is dropped changes a sum by less than rounding does, and a
maximum not at all. The last is the one that a wrong mask or loop bound drops.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Load, Loaded, Reduce
from ansorlite.ir.index import Axis, Symbol, evaluate, on_arrays
from ansorlite.ir.node import Visit, rewriter, walk

_LONG = 64
#: Where an input has several reductions, the first of these decides its values.
_OPS = "sum", "max", "min"


def make_tails_count(
    definition: Definition,
    samples: Sequence[torch.Tensor],
    spreads: Sequence[float],
    sizes: Mapping[str, int],
    positive: bool,
) -> None:
    """Change the samples in place. `spreads` are their deviations, or bounds for integers."""
    nodes = walk(*definition.formulas)
    powers = (n.operands[0] for n in nodes if isinstance(n, Apply) and n.op == "exp")
    exponents = {load.tensor for power in powers for load in _own_loads(power)}
    indices = {x.tensor for n in nodes if isinstance(n, Loaded) for x in _own_loads(n.value)}
    totals = [n for n in nodes if isinstance(n, Reduce) and n.op in _OPS]
    has_masks, done = any("float" in y.dtype for y in definition.outputs), set(indices)
    for total in sorted(totals, key=lambda total: _OPS.index(total.op)):
        length = math.prod(evaluate(axis.extent, sizes) for axis in total.axes)
        loads = [x for x in _own_loads(total.body) if not x.free.isdisjoint(total.axes)]
        for load in loads if length > _LONG and not definition.earlier else ():
            slot = definition.inputs.index(load.tensor)
            values, spread = samples[slot].view(-1), spreads[slot]
            if load.tensor in done or (has_masks and not values.is_floating_point()):
                continue
            places = _last_places(load, total, sizes, values)
            if total.op != "sum":  # A row whose extreme is its tail says nothing of its rest.
                places = places[1::2]
            if not 0 < len(places) <= len(values) // 8:
                continue
            done.add(load.tensor)
            if not values.is_floating_point():
                _set_integers(values, places, total.op, int(spread))
                continue
            if total.op == "min":
                loud: Any = 0.25 if positive else -8.0
            elif total.op == "max":
                loud = 8.0
            elif load.tensor in exponents:
                loud = math.log(length) - 2
            else:
                loud = (math.sqrt(length) / 2) ** (1 / len(loads))
                loud *= values[places].sign() if len(loads) > 1 else 1
            values[places] = loud * spread + values[places] / 32


def _set_integers(values: torch.Tensor, places: torch.Tensor, op: str, bound: int) -> None:
    if op == "max":
        values.clamp_(max=bound - 2)
    elif op == "min":
        values.clamp_(min=1)
    values[places] = 0 if op == "min" else bound - 1


def _own_loads(value: Any) -> list[Load]:
    """The loads in a value that no further reduction encloses."""
    nodes = walk(value, stop=lambda node: isinstance(node, Reduce))
    return [node for node in nodes if isinstance(node, Load)]


def _last_places(
    load: Load, total: Reduce, sizes: Mapping[str, int], values: torch.Tensor
) -> torch.Tensor:
    """The offsets of the elements that a load reads for the last term of a reduction."""
    others, where = sorted(load.free.difference(total.axes), key=str), values.device
    extents = [evaluate(axis.extent, sizes) for axis in others]
    if math.prod(extents) > len(values) or any(isinstance(n, Loaded) for n in walk(load)):
        return torch.empty(0, dtype=torch.int64)

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Axis() if node in others:
                shape = [-1 if axis is node else 1 for axis in others]
                return torch.arange(extents[others.index(node)], device=where).reshape(shape)
            case Axis(_, extent):
                return visit(extent) - 1
            case Symbol(name):
                return sizes[name]
        return on_arrays(node, visit)

    visit = rewriter(rule)
    offset, inside = torch.tensor(0, device=where), torch.tensor(True, device=where)
    for index, extent in zip(map(visit, load.indices), map(visit, load.tensor.shape), strict=True):
        offset, inside = offset * extent + index, inside & (index >= 0) & (index < extent)
    places: torch.Tensor = offset[inside].unique()
    return places
