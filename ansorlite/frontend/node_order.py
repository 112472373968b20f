"""Putting each node after those that it reads.

ONNX demands that order, but onnxruntime does not, and its converter to float16 does not keep it.
"""

from __future__ import annotations

import graphlib

import onnx

from ansorlite.errors import Error
from ansorlite.frontend.nodes import captured_names, subgraphs


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """A sorted copy, or the model itself if it needs none."""
    if _is_sorted(model.graph):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _sort(copy.graph)
    return copy


def _sources(graph: onnx.GraphProto) -> dict[int, set[int]]:
    """For each node, by its number, those that it reads."""
    given = {x.name for x in graph.input} | {w.name for w in graph.initializer}
    makers: dict[str, int] = {}
    for number, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise Error(f"the graph defines {name!r} twice")
            makers[name] = number
    return {
        number: {makers[name] for name in (*node.input, *captured_names(node)) if name in makers}
        for number, node in enumerate(graph.node)
    }


def _is_sorted(graph: onnx.GraphProto) -> bool:
    inner = (each for node in graph.node for each in subgraphs(node))
    is_late = any(max(own, default=-1) >= number for number, own in _sources(graph).items())
    return not is_late and all(map(_is_sorted, inner))


def _sort(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            _sort(inner)
    outputs = [tuple(node.output) for node in graph.node]
    try:
        order = graphlib.TopologicalSorter(_sources(graph)).static_order()
        places = {outputs[number]: place for place, number in enumerate(order)}
    except graphlib.CycleError as error:
        names = [name for number in error.args[1][1:9] for name in outputs[number]]
        raise Error(f"the graph has a cycle, through {names}") from None
    graph.node.sort(key=lambda node: places[tuple(node.output)])
