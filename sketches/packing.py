"""Weights are rearranged when the model is built, into the order in which the kernel reads them."""

from __future__ import annotations

from collections import defaultdict

from ansorlite.ir.expr import TRUE, Expr, Load, inside
from ansorlite.ir.index import Axis, constant_part, highest, strides, terms
from ansorlite.ir.structure import loads_in, span
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import Packing
from ansorlite.sketches.nest import Nest


def packed_loads(nest: Nest) -> dict[Load, tuple[Load, Packing | None]]:
    """Map each weight read in one regular pattern to its packed load and its packing."""
    results = [axis for tile in nest.tiles for axis in tile.axes]
    summed = [axis for sweep in nest.sweeps.values() for axis in sweep.tile.axes]
    order = list(dict.fromkeys(results + summed if nest.reduction_last else summed + results))
    uses: dict[Tensor, list[Load]] = defaultdict(list)
    for load in loads_in(*nest.values):
        uses[load.tensor].append(load)
    packed, rounded = {}, _tf32_operands(nest)
    for weight, (load, *others) in uses.items():
        steps = terms(load.offset)
        axes = [axis for axis in order if axis in steps]
        if weight.constant and not others and len(axes) == len(steps) and _is_regular(load, axes):
            shape = tuple(highest(axis.extent) for axis in axes)
            start, is_tf32 = constant_part(load.offset), load in rounded
            packing = Packing(shape, tuple(steps[a] for a in axes), start, is_tf32)
            is_whole = packing.strides == strides(shape) and packing.size == weight.size
            copy = Tensor(weight.name, shape, weight.dtype, constant=True)
            packed[load] = (
                Load(copy, tuple(a.index for a in axes)),
                packing if is_tf32 or not is_whole else None,
            )
    return packed


def _tf32_operands(nest: Nest) -> set[Expr]:
    """The operands that go to the tensor cores in tf32, and are stored more exactly than that."""
    return {
        operand
        for total, sweep in nest.sweeps.items()
        if nest.definition.operand_type(total.dtype) == "tf32"
        for operand, _ in sweep.staged
        if operand.dtype == "float32"
    }


def _is_regular(load: Load, axes: list[Axis]) -> bool:
    size = load.tensor.size
    return (
        isinstance(size, int)
        and all(isinstance(axis.extent, int) for axis in axes)
        and all(step > 0 for step in terms(load.offset).values())
        and span(axes) <= size
        and inside(load.indices, load.tensor.shape) is TRUE
    )
