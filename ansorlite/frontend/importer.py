"""From an ONNX model, whose dimensions have sizes or ranges, to a graph of stages."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx

import ansorlite.frontend.operators  # noqa: F401  (they register themselves)
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend import limits
from ansorlite.frontend.assumptions import ASSUMED, Assumptions, Findings, Watcher
from ansorlite.frontend.batch_norms import fold_batch_norms
from ansorlite.frontend.cases import Case
from ansorlite.frontend.demands import demand_at_most
from ansorlite.frontend.folding import ASK, Array
from ansorlite.frontend.functions import Library, Operators
from ansorlite.frontend.hidden import Hidden
from ansorlite.frontend.narrow import keep_narrow
from ansorlite.frontend.nodes import Node, live_nodes, subgraphs
from ansorlite.frontend.noise import SEED
from ansorlite.frontend.operators.quantized import element_type
from ansorlite.frontend.registry import TensorList
from ansorlite.frontend.scope import Refusals, Scope, as_sizes, lowering_of
from ansorlite.frontend.segments import Pause, Segmenter
from ansorlite.frontend.sizes import tensor_of_sizes
from ansorlite.frontend.source import (
    Port,
    Range,
    dtype_of,
    open_dimensions,
    read_symbols,
    stored_types,
    symbolic_shapes,
)
from ansorlite.ir import dtypes
from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import Symbol, symbols_in, with_symbols
from ansorlite.ir.tensor import Tensor, compute, placeholder, topological


def import_graph(
    model: onnx.ModelProto,
    inputs: Sequence[Port],
    outputs: Sequence[str] | None = None,
    ranges: Mapping[str, Range] | None = None,
    operators: Operators | None = None,
) -> Graph:
    """Lower every node that the outputs need, or refuse and list all that stand in the way."""
    return Importer(model, inputs, outputs, ranges, operators).graph()


class Importer:
    """Lowers a model. After a question, it can go on from the node that asked."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[Port],
        outputs: Sequence[str] | None = None,
        ranges: Mapping[str, Range] | None = None,
        operators: Operators | None = None,
        *,
        draws: bool = False,
    ) -> None:
        """`draws` leaves the seed of random operators to each run."""
        self._ranges, self._draws, self._serial = ranges or {}, draws, itertools.count()
        #: The sizes that data decide, as far as any pass has met them.
        self.counts: dict[str, Symbol] = {}
        self.findings = Findings()
        #: Of the inputs.
        self.shapes = symbolic_shapes(inputs, ranges or {})
        #: The symbols that are an input's value, with its name. `flags` are the conditions.
        self.readings = read_symbols(inputs, ranges or {})
        self._types = {port.name: port.dtype for port in inputs}
        self.flags = [s for s, name in self.readings.items() if self._types[name] == "bool"]
        extents = (extent for shape in self.shapes.values() for extent in shape)
        self.symbols = [*dict.fromkeys(s for x in extents for s in symbols_in(x)), *self.readings]
        self._wanted = wanted_outputs(model, outputs)
        #: The dimensions that only outputs have and that were given a range, by output and axis.
        self.output_ranges = {
            (y.name, axis): self._ranges[dim.dim_param]
            for y in model.graph.output
            for axis, dim in enumerate(y.type.tensor_type.shape.dim)
            if y.name in self._wanted and dim.dim_param in self._ranges
            if dim.dim_param not in open_dimensions(inputs)
        }
        self._given_ranges = self._ranges
        self._declared = {y.name: y.type.tensor_type.elem_type for y in model.graph.output}
        self._given = {
            p.name: placeholder(self.shapes[p.name], p.dtype, name=p.name) for p in inputs
        }
        nodes, first = live_nodes(model.graph.node, self._wanted), dict(self._given)
        used = {name for node in nodes for name in node.reads}.union(self._wanted)
        self._start = Scope(first, Library.of(model, operators))
        self._start.add_weights(model.graph, used)
        self._nodes = fold_batch_norms(nodes, first, self._wanted)
        self._restart()

    def start_over(self, bounds: Mapping[str, Range], *, selects: bool) -> None:
        """Forget what passes have found. `bounds` names tensors, as the user's ranges may."""
        self._ranges, self.findings = {**bounds, **self._given_ranges}, Findings(selects=selects)
        self.counts.clear()

    def _restart(self) -> None:
        values, names = dict(self._start.values), (n for node in self._nodes for n in node.reads)
        reads = self._reads = Counter([*self._wanted, *names])
        self._scope, self._next = Scope(values, self._start.library, note=self._made_by), 0
        self._origins: dict[Tensor, tuple[str, str]] = {}
        hidden = self._hidden = Hidden()
        if self._draws and SEED in values:
            hidden.seed = hidden.add("seed", values[SEED])
            values[SEED] = hidden.read(hidden.seed)
        self._segmenter = Segmenter(lambda: [t for name, t in values.items() if reads[name]])

    def graph_in(
        self, case: Case, sample: Sizes | None = None, watch: Watcher = lambda *_: None
    ) -> tuple[Case, Graph]:
        """The graph for the sizes of a case, and the case with what the graph demands of them.

        Raises `Reimport` if the case must be split, or can be written more simply.
        """
        for name, shape in self.shapes.items():
            own = [with_symbols(extent, case.values) for extent in shape]
            self._given[name] = placeholder(own, self._types[name], name=name)
        self._start.values.update(self._given)
        flags = {self._given[self.readings[flag]]: case.values[flag] for flag in self.flags}
        for symbol, name in self.readings.items():
            if isinstance(value := case.values[symbol], int) or symbol not in self.flags:
                x = self._given[name]
                self._start.values[name] = tensor_of_sizes([value], [1] * x.rank, x.dtype)
        self._restart()
        shared = self._ranges, self.counts, self._serial, self._hidden, self.findings
        token = ASSUMED.set(assumed := Assumptions(case, flags, sample, watch, *shared))
        try:
            for name in (name for name in self._given if name in self.findings.bounded):
                self._scope.values[name] = as_sizes(name, self._scope.values[name])
            graph = self.graph()
            self._demand_output_ranges(graph)
        except Error:
            assumed.settle()
            raise
        finally:
            ASSUMED.reset(token)
        assumed.settle()
        return assumed.case.simplified() or assumed.case, graph

    def graph(self, answers: Sequence[Array] | None = None) -> Graph:
        """The imported graph, or with `answers` the segment after them: see `segments.py`."""
        if not self._segmenter.resume(answers or ()):
            self._restart()
            self._segmenter.resume(answers or ())
        token = ASK.set(None if answers is None else self._segmenter.ask)
        try:
            with limits.counting():
                for node in self._nodes[self._next :]:
                    self._segmenter.mark()
                    self._scope.lower(node)
                    self._reads.subtract(node.reads)
                    self._next += 1
        except Pause as pause:
            results = pause.results
            self._made_by(node, list(results.values()))
        else:
            self._refuse_sequences()
            computed = zip(self._wanted, self._scope.results(self._wanted), strict=True)
            results = {name: _as_declared(name, y, self._declared[name]) for name, y in computed}
        finally:
            ASK.reset(token)
        self._scope.refusals.check()
        graph = self._segmenter.cut(Graph(dict(self._given), results, self._origins))
        whole = Graph(graph.inputs, _own_stages(dict(graph.outputs)), graph.origins)
        return keep_narrow(self._hidden.added_to(whole))

    def _demand_output_ranges(self, graph: Graph) -> None:
        for (name, axis), (low, high) in self.output_ranges.items():
            for size in graph.outputs[name].shape[axis : axis + 1]:
                if not (demand_at_most(low, size) and demand_at_most(size, high)):
                    raise Error(f"dimension {axis} of {name!r} is never from {low} to {high}")

    def _refuse_sequences(self) -> None:
        given = {x for x in self._wanted if isinstance(self._scope.values.get(x), TensorList)}
        for node in (node for node in self._nodes if not given.isdisjoint(node.outputs)):
            self._scope.refusals.add(node, Unsupported("a sequence cannot be an output"))

    def _made_by(self, node: Node, results: Sequence[Tensor]) -> None:
        for copy in self._hidden.outputs.values():
            if origin := next(filter(None, map(self._origins.get, copy.sources)), None):
                self._origins.setdefault(copy, origin)
        items = (x for y in results if isinstance(y, TensorList) for x in y.items)
        made = [*results, *items, *self._hidden.outputs.values()]
        for stage in topological(made, stop=self._origins.__contains__):
            self._origins.setdefault(stage, (node.operator, node.name))


def refusals_of(
    model: onnx.ModelProto, outputs: Sequence[str] | None, operators: Operators | None
) -> Refusals:
    """What can be refused before any shape is known."""
    wanted = wanted_outputs(model, outputs)
    nodes = live_nodes(model.graph.node, wanted)
    refusals = _refusals_among(nodes, Library.of(model, operators))
    used = {name for node in nodes for name in node.reads}.union(wanted)
    for where, number in stored_types(model.graph, used):
        try:
            (element_type if where.startswith("weight") else dtype_of)(number)
        except Unsupported as error:
            refusals.add(where, error)
    return refusals


def _refusals_among(nodes: Sequence[Node], library: Library) -> Refusals:
    refusals = Refusals()
    for node in nodes:
        try:
            lowering_of(node, library)
            inner = Refusals()
            for graph in subgraphs(node.proto):
                body = live_nodes(graph.node, [y.name for y in graph.output])
                inner.causes += _refusals_among(body, library).causes
            if (function := library.local(node)) is not None:
                wanted = [own for own, y in zip(function.output, node.outputs, strict=False) if y]
                body = live_nodes(function.node, wanted)
                inner.causes += _refusals_among(body, library.inside(function)).causes
            inner.check()
        except Unsupported as error:
            refusals.add(node, error)
    return refusals


def wanted_outputs(model: onnx.ModelProto, outputs: Sequence[str] | None) -> list[str]:
    names = [output.name for output in model.graph.output]
    if outputs is not None and (not outputs or any(name not in names for name in outputs)):
        raise Error(f"outputs must be some of {names}, not {list(outputs)}")
    return [name for name in names if outputs is None or name in outputs]


def _as_declared(name: str, output: Tensor, declared: int) -> Tensor:
    dtype = dtype_of(declared) if declared else dtypes.check_dtype(output.dtype)
    if dtype != output.dtype and not {dtype, output.dtype} <= set(dtypes.FLOATS):
        raise Error(f"output {name!r} is declared as {dtype}, but is computed as {output.dtype}")
    return output.astype(dtype)


def copy_of(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda *i: tensor[i])


def _own_stages(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give each output a stage of its own, even one that is an input, a weight or a repeat."""
    taken: set[Tensor] = set()
    for name, tensor in outputs.items():
        if tensor.body is None or tensor.constant or tensor in taken:
            outputs[name] = copy_of(tensor)
        taken.add(outputs[name])
    return outputs
