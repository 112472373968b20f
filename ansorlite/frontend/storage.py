"""How each stored tensor is kept: the order of its dimensions, and its type."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Const, Expr, Load, Loaded
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import stride
from ansorlite.ir.tensor import Tensor

#: Constants below this rank are biases and gains: too few bytes to be worth any rounding.
_WEIGHT_RANK = 2


def dimension_order(stage: Tensor, formula: Expr) -> tuple[int, ...]:
    """Store a result the way its inputs are stored, with the axes that only weights read last.

    That makes convolutions channels-last and keeps the heads of attention side by side.
    `formula` is the stage's body in terms of stored tensors.
    """
    nodes = walk(formula, stop=lambda node: isinstance(node, Loaded))
    loads = [node for node in nodes if isinstance(node, Load) and not node.tensor.constant]
    steps = [max((stride(load, axis) for load in loads), default=0) for axis in stage.axes]
    return tuple(sorted(range(stage.rank), key=lambda d: (stage.shape[d] != 1, -steps[d])))


def stored_type(dtype: str, precision: str | None) -> str:
    if precision is None or dtypes.in_registers(dtype) != "float32":
        return dtype
    return dtypes.PRECISIONS[precision]


def constant_type(tensor: Tensor, precision: str | None) -> str:
    """Weights are narrowed unless a value would overflow, as the lowest fp32 in a mask would."""
    narrow = stored_type(tensor.dtype, precision)
    if narrow == tensor.dtype or narrow not in dtypes.HALVES:
        return narrow
    if sum(extent != 1 for extent in tensor.shape) < _WEIGHT_RANK or _overflows(tensor, narrow):
        return tensor.dtype
    return narrow


def result_type(stage: Tensor, formula: Expr, precision: str | None, *, feeds_product: bool) -> str:
    """The type of an intermediate result. Masks and statistics stay wide: they overflow first."""
    narrow = stored_type(stage.dtype, precision)
    if narrow not in dtypes.HALVES or feeds_product:
        return narrow
    nodes = walk(formula)
    sources = [node.tensor for node in nodes if isinstance(node, Load)]
    is_statistic = 16 * highest(stage.size) <= max(
        (highest(source.size) for source in sources if not source.constant), default=0
    )
    numbers = [node.value for node in nodes if isinstance(node, Const)]
    is_mask = stage.dtype != narrow and _too_large(numbers, narrow)
    return "float32" if is_statistic or is_mask else narrow


def _overflows(tensor: Tensor, dtype: str) -> bool:
    assert tensor.value is not None
    values = tensor.value
    extremes = [values.min(initial=0), values.max(initial=0)]
    if not np.isfinite(extremes).all():
        extremes = [np.abs(values[np.isfinite(values)]).max(initial=0)]
    return _too_large(map(float, extremes), dtype)


def _too_large(numbers: Iterable[float], dtype: str) -> bool:
    limit = dtypes.limits(dtype)[1]
    return any(math.isfinite(number) and abs(number) > limit for number in numbers)
