"""Attention with Q and DQ inside it, which is to stay one kernel.

Its products take the steps, less their zero points, as 16-bit floats. Those hold them exactly, and
so do fp32 sums of their products. No sums of rows are then needed, and the values may lie in
memory as they do in floats.
"""

from __future__ import annotations

from collections.abc import Collection

from ansorlite.ir.graph import Graph
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor

_MOST_STAGES = 32


def attention_stages(graph: Graph) -> set[Tensor]:
    """Each product, softmax and product in a row, with all that lies between them."""
    found: set[Tensor] = set()
    for stage in filter(is_product, graph.tensors):
        for weights in stage.sources:
            found.update(_stages_from_scores(stage, weights, graph))
    return found


def is_product(stage: Tensor) -> bool:
    return any(total.op == "sum" and len(loads_in(total)) > 1 for total in stage.reductions)


def _stages_from_scores(average: Tensor, weights: Tensor, graph: Graph) -> Collection[Tensor]:
    sizes = weights.size, weights.size // average.reductions[0].extent
    cone, waiting = {average}, [weights]
    while waiting and len(cone) < _MOST_STAGES:
        stage = waiting.pop(0)
        is_private = stage not in graph.outputs.values() and cone.issuperset(graph.readers[stage])
        if stage not in cone and stage.body is not None and is_private and stage.size in sizes:
            cone.add(stage)
            waiting += () if is_product(stage) else stage.sources
    statistics = [x.reductions[0].op for x in cone if x.reductions and not is_product(x)]
    return cone if sorted(statistics) == ["max", "sum"] and sum(map(is_product, cone)) == 2 else ()
