"""A concatenation that is quantized becomes one of quantized pieces.

Each piece's producer can then write its bytes straight into their place.
"""

from __future__ import annotations

from dataclasses import replace

from ansorlite.ir.definition import redirect_loads
from ansorlite.ir.expr import Apply, Expr, Load, NotNegative
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest
from ansorlite.ir.node import replace_nodes, walk
from ansorlite.ir.structure import is_quantizing, loads_in
from ansorlite.ir.tensor import Tensor, elementwise


def quantize_pieces(graph: Graph, original: Tensor, stage: Tensor) -> Tensor:
    """`stage` is a copy of the graph's `original`."""
    if (read := _joined_operand(original)) is None or read.tensor in graph.outputs.values():
        return stage
    whole = read.tensor
    if len(graph.readers[whole]) > 1 or not all(_costs_no_launch(x, graph) for x in whole.sources):
        return stage
    read = _joined_operand(stage)
    assert read is not None
    pieces = {
        x: elementwise(lambda value: replace_nodes(stage.body, {read: value}), x)
        for x in read.tensor.sources
    }
    return replace(stage, body=redirect_loads(read.tensor.at(read.indices), pieces))


def _joined_operand(stage: Tensor) -> Load | None:
    """What the stage quantizes by one scale, if that lays whole tensors end to end."""
    if stage.body is None or stage.reductions or not any(map(is_quantizing, walk(stage.body))):
        return None
    match [load for load in loads_in(stage.body) if load.free]:
        case [read] if read.indices == stage.indices and read.tensor.shape == stage.shape:
            whole = read.tensor
        case _:
            return None
    if whole.body is None or whole.kept or not _only_selects(whole.body):
        return None
    is_whole = sum(highest(x.size) for x in whole.sources) <= highest(whole.size)
    return read if is_whole and len(whole.sources) > 1 else None


def _only_selects(value: Expr) -> bool:
    match value:
        case Apply("where", (NotNegative(), first, second)):
            return _only_selects(first) and _only_selects(second)
    return isinstance(value, Load) and not loads_in(value.indices)


def _costs_no_launch(piece: Tensor, graph: Graph) -> bool:
    """Whether it is quantized by its own kernel, or else surely by the concatenation's."""
    readers = graph.readers[piece]
    return piece.body is not None and (len(readers) == 1 or any(x.reductions for x in readers))
