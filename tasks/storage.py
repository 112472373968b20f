"""The type in which each stored tensor is kept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest
from ansorlite.ir.node import Node, walk
from ansorlite.ir.quantization import is_dynamic_range
from ansorlite.ir.structure import (
    contraction,
    factors,
    loads_in,
    operands,
)
from ansorlite.ir.tensor import Tensor, topological
from ansorlite.tasks.fusion import only_widens
from ansorlite.tasks.magnitudes import is_matrix, out_of_range, overflows
from ansorlite.tasks.powers import Powers

_PERIODIC = {"sin", "cos", "tan"}
#: A product over at most this many terms combines coordinates, and a longer one is a layer.
_MOST_COORDINATES = 8


def stored_type(dtype: str, precision: str | None) -> str:
    if precision is None or dtypes.in_registers(dtype) != "float32" or dtype in dtypes.FLOAT8:
        return dtype
    return dtypes.PRECISIONS[precision]


def constant_type(tensor: Tensor, precision: str | None) -> str:
    """Weights are narrowed unless a value would overflow, as the lowest fp32 in a mask would."""
    narrow = stored_type(tensor.dtype, precision)
    if tensor.kept and not _are_ordinary_block_scales(tensor):
        return tensor.dtype
    if narrow == tensor.dtype or narrow not in dtypes.HALVES:
        return narrow
    assert tensor.value is not None
    return narrow if is_matrix(tensor) and not overflows(tensor.value, narrow) else tensor.dtype


def _are_ordinary_block_scales(tensor: Tensor) -> bool:
    """Whether it is a matrix of fp32 scales, of which none would lose digits to fp16's range."""
    if tensor.dtype != "float32" or tensor.value is None or not is_matrix(tensor):
        return False
    sizes = np.abs(tensor.value)
    return not ((sizes > 0) & (sizes < np.finfo(np.float16).smallest_normal)).any()


class Precisions:
    """The network's precision, and where it does not apply.

    All that a node in `keep_fp32` reads and gives is in fp32, and so is what the file itself casts
    to fp32, and angles. Operands outside fp16's range are multiplied in tf32, which has as many
    digits. `groups` has each stored stage with all that is fused into it.
    """

    def __init__(
        self,
        graph: Graph,
        powers: Powers,
        groups: Mapping[Tensor, Sequence[Tensor]],
        precision: str | None,
        keep_fp32: Collection[str],
        unfit: Mapping[str, str],
    ) -> None:
        """`unfit` has the nodes whose result or operands left fp16's range on samples, and how."""
        self._graph, self._powers = graph, powers
        self._precision, self._groups = precision, groups
        wide = {stage for stage, (_, node) in graph.origins.items() if node in keep_fp32}
        self._kept = {root for root, group in groups.items() if not wide.isdisjoint(group)}
        self._read = {x for root in self._kept for stage in groups[root] for x in stage.sources}
        self._upcast = _upcast(graph, powers) if precision in ("fp16", "bf16") else set()
        self._upcast |= _angles(graph) if precision not in (None, "fp32") else set()
        self._extreme = out_of_range(graph) if precision == "fp16" else {}
        self._causes = unfit
        seen = {stage for stage, (_, node) in graph.origins.items() if node in unfit}
        self._unfit = {root for root, group in groups.items() if not seen.isdisjoint(group)}
        self._in_unfit = {stage for root in self._unfit for stage in groups[root]}

    def storage_precision(self, tensor: Tensor) -> str | None:
        if any(tensor in each for each in (self._kept, self._read, self._extreme, self._unfit)):
            return "fp32"
        return None if tensor in self._upcast else self._precision

    def compute_precision(self, root: Tensor) -> str | None:
        """A kernel's precision: fp32 where tensor cores would round a result kept in fp32."""
        group = self._groups[root]
        rounds = any(stage.reductions for stage in group) and any(
            source in self._kept for stage in group for source in stage.sources
        )
        if root in self._kept or rounds:
            return "fp32"
        products = [stage for stage in group if _products(stage)]
        precision = self._precision if self._upcast.isdisjoint(products) else None
        if not any(map(self._operand_fault, products)):
            return precision
        return "fp32" if precision is None and _any_fp32(products) else "tf32"

    def wide_nodes(self) -> dict[str, str]:
        """The cause for each node whose product or result leaves fp16 unasked, by its name."""
        causes: dict[Tensor, str | None] = {}
        for root, group in self._groups.items():
            for stage in group:
                weights = (
                    x for x in stage.sources if x in self._extreme and x.constant and is_matrix(x)
                )
                causes[stage] = next(map(self._range_fault, weights), self._operand_fault(stage))
            if root in self._extreme and not causes[root]:
                causes[root] = self._range_fault(root, "its result")
        origins = self._graph.origins
        found = {origins[s][1]: cause for s, cause in causes.items() if cause and s in origins}
        return {**found, **self._causes}

    def _reads_unfit(self, stage: Tensor, operands: Sequence[Tensor]) -> bool:
        """An operand that keeps the file's type is suspect only if the product was found unfit."""
        for x in topological(operands, stop=self._groups.__contains__):
            is_own_type = (
                x.kept or x in self._graph.inputs.values() or x in self._graph.outputs.values()
            )
            if x in self._unfit or (stage in self._in_unfit and is_own_type):
                return True
        return False

    def _is_product(self, operand: Expr) -> bool:
        """Whether it multiplies several tensors, as in an Einsum of three."""
        loads = (factor for factor in factors(operand) if isinstance(factor, Load))
        return sum(bool(self._powers.of(load).degree) for load in loads) > 1

    def _range_fault(self, tensor: Tensor, subject: str = "its weights") -> str:
        return f"{subject} would {'overflow' if self._extreme[tensor] > 1 else 'underflow'} in fp16"

    def _operand_fault(self, stage: Tensor) -> str | None:
        """Why the stage's products cannot have the fp16 operands that they otherwise would."""
        precision = None if stage in self._upcast else self._precision
        for total in _products(stage):
            if stored_type(total.dtype, precision) != "float16":
                continue
            loads = loads_in(total)
            for load in loads:
                if load.tensor in self._extreme:
                    return self._range_fault(load.tensor, "an operand")
            if self._unfit and self._reads_unfit(stage, [load.tensor for load in loads]):
                return "an operand leaves fp16's range on the samples"
            roles = contraction(total)
            sides = (roles and operands(total, roles.rows, roles.columns)) or ()
            if any(self._powers.of(operand).is_square for operand in (*loads, *sides[:2])):
                return "an operand is a square, which may overflow in fp16"
            if any(self._is_product(side) for side in sides[:2]):
                return "an operand is a product, which may overflow in fp16"
        return None


class ResultTypes:
    """The types of intermediate results. Squares, masks and statistics stay wide."""

    def __init__(
        self,
        graph: Graph,
        powers: Powers,
        is_stored: Callable[[Tensor], bool],
        precisions: Precisions,
    ) -> None:
        self._powers, self._precisions = powers, precisions
        weighted = (stage for stage in graph.tensors if stage.reductions and len(stage.sources) > 1)
        readers = (*weighted, *filter(is_dynamic_range, graph.tensors))  # For a product of bytes.
        self._operands = {x for stage in readers for x in topological(stage.sources, is_stored)}
        scores = (tensor for tensor in graph.tensors if _is_shifted_by_its_maximum(tensor, graph))
        self._scores = set(topological(scores, stop=lambda tensor: bool(tensor.reductions)))

    def of(self, stage: Tensor, formula: Expr) -> str:
        """`formula` is the stage's body in terms of stored tensors."""
        narrow = stored_type(stage.dtype, self._precisions.storage_precision(stage))
        if narrow not in dtypes.HALVES:
            return narrow
        power = self._powers[stage]
        if power.is_square:
            return "float32"
        if stage in self._operands and stage not in self._scores:
            return narrow
        nodes, size = walk(formula), highest(stage.size)
        is_statistic = power.is_product or any(
            node.op in ("sum", "prod")
            and len(loads := loads_in(node)) == 1
            and highest(loads[0].tensor.size) > size
            for node in nodes
            if isinstance(node, Reduce)
        )
        # Integers that are never cast, such as a table's length, are no values of the result.
        kinds = dtypes.ALL if any(map(_casts_integers, nodes)) else dtypes.FLOATS
        constants = (node for node in nodes if isinstance(node, Const) and node.dtype in kinds)
        numbers = np.array([node.value for node in constants], float)
        is_mask = stage in self._scores or overflows(numbers, narrow)
        return "float32" if is_statistic or is_mask else narrow


def _casts_integers(node: Node) -> bool:
    match node:
        case Apply("cast", (value,), dtype):
            return dtype in dtypes.FLOATS and value.dtype in dtypes.INTEGERS
    return False


def _products(stage: Tensor) -> list[Reduce]:
    """A stage's sums over several operands, which tensor cores might compute."""
    return [total for total in stage.reductions if total.op == "sum" and len(loads_in(total)) > 1]


def _any_fp32(stages: Iterable[Tensor]) -> bool:
    return any(total.dtype == "float32" for stage in stages for total in _products(stage))


def _upcast(graph: Graph, powers: Powers) -> set[Tensor]:
    """What the file computes in fp32 after a cast from 16 bits, and the weights that it reads.

    In a file with 16-bit products, a cast from integers is just as deliberate. A softmax's average
    of 16-bit values has their range again, so it ends that stretch.
    """
    narrow = set(dtypes.HALVES)
    if any(stage.dtype in narrow and _products(stage) for stage in graph.tensors):
        narrow.update(dtypes.INTEGERS)
    found: set[Tensor] = set()
    for stage in graph.tensors:
        if stage.dtype == "float32" and stage not in powers.weights:
            if _averages_halves(stage, powers):
                continue
            nodes = walk(stage.body, stop=lambda node: isinstance(node, Load))
            casts = (node for node in nodes if isinstance(node, Apply) and node.op == "cast")
            if not found.isdisjoint(stage.sources) or any(
                cast.dtype == "float32" and cast.operands[0].dtype in narrow for cast in casts
            ):
                found.add(stage)
    read = (x for stage in found for x in stage.sources if x in powers.weights)
    return found.union(x for x in topological(read, lambda _: False) if x.dtype == "float32")


def _averages_halves(stage: Tensor, powers: Powers) -> bool:
    """Whether it is a product of bounded weights, as a softmax gives, and widened 16-bit values."""
    kinds = sorted((only_widens(x), powers[x].degree) for x in stage.sources)
    return bool(_products(stage)) and kinds == [(False, 0), (True, 1)]


def _angles(graph: Graph) -> set[Tensor]:
    """What a sine's argument is made of, back to the last layer, whose result is rounded anyway.

    Rounding grows with an angle, but its sine does not: in fp16, position 1,000 of a rotary
    embedding would be off by a quarter of a radian.
    """
    activations: set[Tensor] = set()
    read: list[Tensor] = []
    for stage in (x for x in graph.tensors if x.body is not None):
        if any(highest(total.extent) > _MOST_COORDINATES for total in _products(stage)) or (
            not stage.reductions and not activations.isdisjoint(stage.sources)
        ):
            activations.add(stage)
        for node in walk(stage.body, stop=lambda node: isinstance(node, Load)):
            if isinstance(node, Apply) and node.op in _PERIODIC:
                read += [load.tensor for load in loads_in(node)]
    parts = topological(read, activations.__contains__)
    return {x for x in parts if x.dtype == "float32" and x not in activations}


def _is_shifted_by_its_maximum(tensor: Tensor, graph: Graph) -> bool:
    """Whether it is what a softmax is taken of, and so may have a mask in it."""
    readers = graph.readers[tensor]
    peaks = [stage for stage in readers if [total.op for total in stage.reductions] == ["max"]]
    peaks = [stage for stage in peaks if stage.shape != tensor.shape]  # Those are max pools.
    peaks = [stage for stage in peaks if not is_dynamic_range(stage)]
    return any(peak in reader.sources for peak in peaks for reader in readers)
