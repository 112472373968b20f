"""The order in which a stored result's dimensions lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.ir.expr import Expr, Load, Loaded, Reduce
from ansorlite.ir.index import Axis, Div, Mod, highest, lone_atom, terms
from ansorlite.ir.node import free, walk
from ansorlite.ir.structure import (
    loads_in,
    outermost_reductions,
    pairing,
    softmax_average,
    stride,
    weights_of,
)
from ansorlite.ir.tensor import Tensor

_MANY_CHANNELS = 16


def dimension_order(stage: Tensor, formula: Expr) -> tuple[int, ...]:
    """Store a result the way its inputs are stored, with the axes that only weights read last.

    That makes convolutions channels-last and keeps the heads of attention side by side.
    `formula` is the stage's body in terms of stored tensors.
    """
    nodes = walk(formula, stop=lambda node: isinstance(node, Loaded))
    loads = [node for node in nodes if isinstance(node, Load) and not node.tensor.constant]
    # Attention follows its queries. Its keys and values may be a cache, which has its own order.
    nested = (x for x in nodes if isinstance(x, Reduce) and outermost_reductions(x.body))
    if any(map(softmax_average, outermost_reductions(formula))):
        keys = {axis for total in nested for axis in total.axes}
        loads = [load for load in loads if load.free.isdisjoint(keys)] or loads
    elif pairing(formula, stage.axes):  # A rotary embedding's tables say nothing of the order.
        loads = [load for load in loads_in(*outermost_reductions(formula)) if load in loads]
    weights = [node for node in nodes if isinstance(node, Load) and node.tensor.constant]
    steps = [_step(axis, loads, weights) for axis in stage.axes]
    return tuple(sorted(range(stage.rank), key=lambda d: (stage.shape[d] != 1, -steps[d])))


def order_for_readers(
    stage: Tensor, order: tuple[int, ...], readers: Sequence[Tensor]
) -> tuple[int, ...]:
    """That order, unless a window over the stage needs another.

    A convolution wants many channels last, so an image that comes in channels-first is turned by
    the first kernel that it meets. A window with another channel at each tap wants them first.
    """
    for total in (total for reader in readers for total in reader.reductions):
        for load in (x for x in loads_in(total) if x.tensor is stage and len(total.axes) > 1):
            sliding = [at for at in load.indices if 0 < len(free(at) - total.free) < len(free(at))]
            summed = [dim for dim, at in enumerate(load.indices) if lone_atom(at) in total.axes]
            if sliding and weights_of(total) and len(summed) == 1:
                is_wide = highest(stage.shape[summed[0]]) >= _MANY_CHANNELS
                return tuple(sorted(order, key=lambda dim: is_wide and dim in summed))
            if sliding and len(readers) == 1 and free(load.indices[order[-1]]) >= {*total.axes}:
                return (order[0], order[-1], *order[1:-1]) if stage.rank > 3 else order
    return order


def _step(axis: Axis, loads: Sequence[Load], weights: Sequence[Load]) -> int:
    """How far a step along the axis moves in the inputs.

    An upsampled image moves only at every few steps. So do grouped filters, but those are told
    apart by their weights, and go last.
    """
    if step := max((stride(load, axis) for load in loads), default=0):
        return step
    offsets = (load.offset for load in weights)
    if axis in walk(*offsets, stop=lambda node: isinstance(node, Mod | Loaded)):
        return 0
    return max((_repeated_stride(load, axis) for load in loads), default=0)


def _repeated_stride(load: Load, axis: Axis) -> int:
    """The stride of a load that has each element several times in a row."""
    for atom, coefficient in terms(load.offset).items():
        if isinstance(atom, Div) and terms(atom.operand).get(axis) == 1:
            return abs(coefficient)
    return 0
