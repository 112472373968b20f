"""The order in which a stored result's dimensions lie in memory."""

from __future__ import annotations

from ansorlite.ir.expr import Expr, Load, Loaded, Reduce
from ansorlite.ir.node import walk
from ansorlite.ir.structure import (
    loads_in,
    outermost_reductions,
    pairing,
    softmax_average,
    stride,
)
from ansorlite.ir.tensor import Tensor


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
    steps = [max((stride(load, axis) for load in loads), default=0) for axis in stage.axes]
    return tuple(sorted(range(stage.rank), key=lambda d: (stage.shape[d] != 1, -steps[d])))
