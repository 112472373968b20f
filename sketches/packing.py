"""Weights are rearranged when the model is built, into the order in which the kernel reads them."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import lru_cache

from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import TRUE, Expr, Load, inside
from ansorlite.ir.index import Axis, constant_part, highest, strides, terms
from ansorlite.ir.structure import loads_in, span
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import Packing
from ansorlite.plan.split_weights import is_split
from ansorlite.sketches.nest import Nest

_PAIR = Axis("pair", 2)


def packed_loads(nest: Nest) -> dict[Load, tuple[Load, Packing | None]]:
    """Map each weight read in one regular pattern to its packed load and its packing.

    A pair of products may read two matrices of one weight. Their columns then alternate.
    """
    results = [axis for tile in nest.tiles for axis in tile.axes]
    summed = [axis for sweep in nest.sweeps.values() for axis in sweep.tile.axes]
    columns = [*results, _PAIR]
    order = list(dict.fromkeys(columns + summed if nest.reduction_last else summed + columns))
    uses: dict[Tensor, list[Load]] = defaultdict(list)
    for load in loads_in(*nest.values):
        if load.tensor.constant and load.tensor not in _shared_weights(nest.definition):
            uses[load.tensor].append(load)
    packed, rounded = {}, _tf32_operands(nest)
    presplit = {x for sweep in nest.sweeps.values() for x in getattr(sweep, "presplit", ())}
    for weight, loads in uses.items():
        first, *others = loads = sorted(loads, key=lambda load: constant_part(load.offset))
        steps = terms(first.offset)
        if len(others) == 1 and not steps.keys().isdisjoint(summed):
            gap = others[0].offset - first.offset
            steps |= {_PAIR: gap} if isinstance(gap, int) else {}
        axes = [axis for axis in order if axis in steps]
        if len(others) == (_PAIR in steps) and len(axes) == len(steps) and _is_regular(loads, axes):
            shape = tuple(highest(axis.extent) for axis in axes)
            start, is_tf32 = constant_part(first.offset), first in rounded
            packing = Packing(shape, tuple(steps[a] for a in axes), start, is_tf32)
            is_whole = packing.strides == strides(shape) and packing.size == weight.size
            planes: tuple[int, ...] = ()
            if weight.dtype == "float32" and presplit.issuperset(loads):
                planes, shape, is_tf32 = (0,), (2, *shape), True
                packing = Packing(shape, (0, *packing.strides), start, is_tf32)
            copy = Tensor(weight.name, shape, weight.dtype, constant=True)
            for number, load in enumerate(loads):
                packed[load] = (
                    Load(copy, (*planes, *(number if a is _PAIR else a.index for a in axes))),
                    packing if is_tf32 or not is_whole else None,
                )
    return packed


def split_weights(nest: Nest) -> set[str]:
    """The names of the weights that are packed as their tf32 parts."""
    found = packed_loads(nest).values()
    return {load.tensor.name for load, packing in found if packing and is_split(packing)}


@lru_cache(maxsize=1024)
def _shared_weights(definition: Definition) -> set[Tensor]:
    """Those that several siblings read, as they do the gain of a norm. They stay as they are."""
    formulas = definition.formulas if definition.apart else ()
    counts = Counter(x for formula in formulas for x in {y.tensor for y in loads_in(formula)})
    return {tensor for tensor, count in counts.items() if count > 1}


def _tf32_operands(nest: Nest) -> set[Expr]:
    """The operands that go to the tensor cores in tf32, and are stored more exactly than that."""
    return {
        operand
        for total, sweep in nest.sweeps.items()
        if nest.definition.operand_type(total.dtype) == "tf32"
        for operand, _ in sweep.staged
        if operand.dtype == "float32"
    }


def _is_regular(loads: list[Load], axes: list[Axis]) -> bool:
    size = loads[0].tensor.size
    return (
        isinstance(size, int)
        and all(isinstance(axis.extent, int) for axis in axes)
        and all(step > 0 for step in terms(loads[0].offset).values())
        and span(axes) <= size
        and all(inside(load.indices, load.tensor.shape) is TRUE for load in loads)
    )
