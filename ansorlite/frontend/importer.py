"""From an ONNX model with settled shapes to a graph of stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import onnx

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend import operators, registry  # noqa: F401  (operators register themselves)
from ansorlite.frontend.batch_norms import fold_batch_norms
from ansorlite.frontend.folding import ASK, Array
from ansorlite.frontend.functions import Library
from ansorlite.frontend.nodes import Node, needed, subgraphs
from ansorlite.frontend.scope import Refusals, Scope, lowering_of
from ansorlite.frontend.source import Port, dtype_of, open_dimensions, stored_types
from ansorlite.frontend.stretches import Pause, Stretches
from ansorlite.ir import dtypes
from ansorlite.ir.graph import Graph
from ansorlite.ir.tensor import Tensor, compute, placeholder, topological


def import_graph(
    model: onnx.ModelProto,
    inputs: Sequence[Port],
    outputs: Sequence[str] | None = None,
    answers: Sequence[Array] | None = None,
) -> Graph:
    """Lower every node that the outputs need, or refuse and list all that stand in the way.

    With `answers`, the graph is the stretch that follows them: see `stretches.py`.
    """
    if missing := open_dimensions(inputs):
        raise Error(f"the sizes of {missing} are not known; give them in shapes, or sample inputs")
    wanted = _wanted(model, outputs)
    nodes = needed(model.graph.node, wanted)
    given = {p.name: placeholder([int(d) for d in p.dims], p.dtype, name=p.name) for p in inputs}
    values, origins = dict(given), dict[Tensor, tuple[str, str]]()
    scope = Scope(values, Library.of(model))
    scope.add_weights(model.graph, {name for node in nodes for name in node.reads} | set(wanted))
    nodes = fold_batch_norms(nodes, values, wanted)
    reads = Counter([*wanted, *(name for node in nodes for name in node.reads)])
    stretches = Stretches(answers or (), lambda: [t for n, t in values.items() if reads[n]])

    def made_by(node: Node, results: Sequence[Tensor]) -> None:
        for stage in topological(results, stop=origins.__contains__):
            origins.setdefault(stage, (node.operator, node.name))

    token = ASK.set(None if answers is None else stretches.ask)
    try:
        for node in nodes:
            made_by(node, scope.lower(node))
            reads.subtract(node.reads)
    except Pause as pause:
        results = pause.results
        made_by(node, list(results.values()))
    else:
        declared = {y.name: y.type.tensor_type.elem_type for y in model.graph.output}
        computed = zip(wanted, scope.results(wanted), strict=True)
        results = {name: _as_declared(name, y, declared[name]) for name, y in computed}
    finally:
        ASK.reset(token)
    scope.refusals.check()
    graph = stretches.cut(Graph(given, results, origins))
    return Graph(graph.inputs, _own_stages(dict(graph.outputs)), graph.origins)


def check_operators(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
    """Refuse what can be refused before any shape is known."""
    wanted, refusals = _wanted(model, outputs), Refusals()
    nodes = needed(model.graph.node, wanted)
    _check_nodes(nodes, Library.of(model), refusals)
    used = {name for node in nodes for name in node.reads}.union(wanted)
    for holder, element_type in stored_types(model.graph, used):
        try:
            dtype_of(element_type)
        except Unsupported as error:
            refusals.add(holder, error)
    refusals.check()


def _check_nodes(nodes: Sequence[Node], library: Library, refusals: Refusals) -> None:
    for node in nodes:
        try:
            lowering_of(node, library)
        except Unsupported as error:
            refusals.add(str(node), error)
            continue
        for graph in subgraphs(node.proto):
            _check_nodes(needed(graph.node, [y.name for y in graph.output]), library, refusals)
        if (function := library.local(node)) is not None:
            wanted = [own for own, y in zip(function.output, node.outputs, strict=False) if y]
            _check_nodes(needed(function.node, wanted), library.inside(function), refusals)


def _wanted(model: onnx.ModelProto, outputs: Sequence[str] | None) -> list[str]:
    names = [output.name for output in model.graph.output]
    if outputs is not None and (not outputs or not set(outputs) <= set(names)):
        raise Error(f"outputs must be some of {names}, not {list(outputs)}")
    return [name for name in names if outputs is None or name in outputs]


def _as_declared(name: str, output: Tensor, element_type: int) -> Tensor:
    dtype = dtype_of(element_type) if element_type else output.dtype
    if dtype != output.dtype and not {dtype, output.dtype} <= set(dtypes.FLOATS):
        raise Error(f"output {name!r} is declared as {dtype}, but is computed as {output.dtype}")
    return output.astype(dtype)


def _own_stages(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give each output a stage of its own, even one that is an input, a weight or a repeat."""
    taken: set[Tensor] = set()
    for name, tensor in outputs.items():
        if tensor.body is None or tensor.constant or tensor in taken:
            outputs[name] = compute(tensor.shape, lambda *i, source=tensor: source[i])
        taken.add(outputs[name])
    return outputs
