"""How each stored tensor is kept: the order of its dimensions, and its type."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Const, Expr, Load, Loaded, Reduce
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import loads_in, stride
from ansorlite.ir.tensor import Tensor, topological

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


class Precisions:
    """The network's precision, but fp32 for all that a node which is kept wide reads and gives.

    `groups` has each stored stage with all that is fused into it.
    """

    def __init__(
        self,
        graph: Graph,
        groups: Mapping[Tensor, Sequence[Tensor]],
        precision: str | None,
        keep_fp32: Collection[str],
    ) -> None:
        self._precision, self._groups = precision, groups
        wide = {stage for stage, (_, node) in graph.origins.items() if node in keep_fp32}
        self._kept = {root for root, group in groups.items() if not wide.isdisjoint(group)}
        self._read = {x for root in self._kept for stage in groups[root] for x in stage.sources}

    def stored(self, tensor: Tensor) -> str | None:
        return "fp32" if tensor in self._kept or tensor in self._read else self._precision

    def computed(self, root: Tensor) -> str | None:
        """A product would round a kept result on its way to the tensor cores."""
        group = self._groups[root]
        rounds = any(stage.reductions for stage in group) and any(
            source in self._kept for stage in group for source in stage.sources
        )
        return "fp32" if root in self._kept or rounds else self._precision


class ResultTypes:
    """The types of intermediate results. Masks and statistics stay wide: they overflow first."""

    def __init__(
        self, graph: Graph, is_stored: Callable[[Tensor], bool], precisions: Precisions
    ) -> None:
        self._precisions = precisions
        weighted = (stage for stage in graph.tensors if stage.reductions and len(stage.sources) > 1)
        self._operands = {x for stage in weighted for x in topological(stage.sources, is_stored)}
        scores = (tensor for tensor in graph.tensors if _is_shifted_by_its_maximum(tensor, graph))
        self._scores = set(topological(scores, stop=lambda tensor: bool(tensor.reductions)))

    def of(self, stage: Tensor, formula: Expr) -> str:
        """`formula` is the stage's body in terms of stored tensors."""
        narrow = stored_type(stage.dtype, self._precisions.stored(stage))
        if narrow not in dtypes.HALVES:
            return narrow
        if stage in self._operands and stage not in self._scores:
            return narrow
        nodes, size = walk(formula), highest(stage.size)
        is_statistic = any(
            node.op in ("sum", "prod")
            and len(loads := loads_in(node)) == 1
            and highest(loads[0].tensor.size) > size
            for node in nodes
            if isinstance(node, Reduce)
        )
        numbers = [node.value for node in nodes if isinstance(node, Const)]
        is_mask = stage in self._scores or _too_large(numbers, narrow)
        return "float32" if is_statistic or is_mask else narrow


def _is_shifted_by_its_maximum(tensor: Tensor, graph: Graph) -> bool:
    """Whether it is what a softmax is taken of, and so may have a mask in it."""
    readers = graph.readers[tensor]
    peaks = [stage for stage in readers if [total.op for total in stage.reductions] == ["max"]]
    return any(peak in reader.sources for peak in peaks for reader in readers)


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
