"""Lowering the nodes of one graph: the file's own, a branch, a loop's body or a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import onnx

from ansorlite.errors import Error, Unsupported, quantity
from ansorlite.frontend import functions, limits, noise, registry
from ansorlite.frontend.assumptions import ASSUMED, Reimport
from ansorlite.frontend.demands import broadcast_together, with_simplest_shape
from ansorlite.frontend.folding import Undecided, fold_constant
from ansorlite.frontend.late_values import (
    counted,
    derived_range,
    derived_ranges,
    integers_of,
    is_few_integers,
    is_ragged,
    needs_bound,
    planning,
    unbounded_source,
)
from ansorlite.frontend.nodes import Node, live_nodes, weight
from ansorlite.frontend.registry import TensorList
from ansorlite.frontend.sizes import sizes_in, static_sizes, tensor_of_sizes
from ansorlite.ir import dtypes
from ansorlite.ir.index import Ix
from ansorlite.ir.tensor import Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29
#: To these, a negative number means nothing special.
_TAKE_SIZES = "Range", "ConstantOfShape"


class Refused(Unsupported):
    #: The cause for each node, by its outputs.
    nodes: Mapping[tuple[str, ...], str] = MappingProxyType({})
    #: Whether a node is not valid at all, as against not supported.
    is_invalid = False


def shows_invalid_file(error: Error) -> bool:
    return error.is_invalid if isinstance(error, Refused) else not isinstance(error, Unsupported)


@dataclass
class Refusals:
    causes: list[tuple[Node | str, Error]] = field(default_factory=list)

    def add(self, subject: Node | str, error: Error) -> None:
        self.causes.append((subject, error))

    @property
    def nodes(self) -> dict[tuple[str, ...], str]:
        certain = ((node, error) for node, error in self.causes if type(error) is not Undecided)
        return {node.key: str(error) for node, error in certain if isinstance(node, Node)}

    def check(self) -> None:
        """Raise all at once: as `Undecided`, if a run could decide every one."""
        if count := len(self.causes):
            lines = (f"{subject}: {error}".replace("\n", "\n  ") for subject, error in self.causes)
            noun = "node" if all(isinstance(s, Node) for s, _ in self.causes) else "part"
            text = "\n  ".join([f"cannot compile {quantity(count, noun)}:", *lines])
            if all(type(error) is Undecided for _, error in self.causes):
                raise Undecided(text)
            refused = Refused(text)
            refused.nodes = self.nodes
            refused.is_invalid = any(shows_invalid_file(error) for _, error in self.causes)
            raise refused


def lowering_of(node: Node, library: functions.Library) -> registry.Lowering | None:
    """The node's lowering, or None to expand its function. Refuses what is unsupported."""
    if library.local(node) is not None:
        return None
    opset = library.opset(node)
    lowering, schema = registry.find(node.operator, opset), functions.schema_of(node, opset)
    if node.operator in library.operators:
        lowering = registry.Lowering(opset, library.operators[node.operator])
    if lowering is not None:
        known: Container[str] = lowering.keywords
    elif node.operator in functions.EXPANDED and schema is not None:
        known = schema.attributes
    elif node.operator in noise.OPERATORS:
        raise Unsupported("it is not supported inside a Scan or a function, or before opset 11")
    else:
        raise Unsupported("the operator is not supported")
    if not node.domain and opset != (nearest := min(max(opset, OLDEST_OPSET), NEWEST_OPSET)):
        other = functions.schema_of(node, nearest)
        is_same = schema and other and schema.since_version == other.since_version
        if not is_same or opset > onnx.defs.onnx_opset_version():
            raise Unsupported(
                f"the file has opset {opset}; export it with {OLDEST_OPSET} to {NEWEST_OPSET}"
            )
    if unknown := [a.name for a in node.proto.attribute if a.name not in known]:
        raise Unsupported(f"the attributes {unknown} are not supported")
    return lowering


def _check_types(node: Node, library: functions.Library, inputs: Sequence[Tensor | None]) -> None:
    """Floats of different widths may meet, since exporters write such files."""
    if node.domain or (schema := functions.schema_of(node, library.opset(node))) is None:
        return
    formals, bound = schema.inputs, dict[str, str]()
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"the operator does not take {len(inputs)} inputs")
    for number, x in enumerate(inputs):
        formal = formals[min(number, len(formals) - 1)]
        if x is not None and formal.is_homogeneous and "(" not in formal.type_str:
            first = bound.setdefault(formal.type_str, x.dtype)
            if first != x.dtype and not {first, x.dtype} <= set(dtypes.FLOATS):
                raise Error(f"its inputs must have one type, not {first} and {x.dtype}")


def _takes_sequences(node: Node) -> bool:
    return "Sequence" in node.operator or node.operator in ("Identity", "Loop")


def as_sizes(name: str, tensor: Tensor) -> Tensor:
    """Integers to which the user or the graph gives a range become symbols."""
    assumed = planning()
    if assumed is None or not (name in assumed.findings.bounded or name in assumed.ranges):
        return tensor
    if not is_few_integers(tensor) or (tensor.size != 1 and name not in assumed.findings.bounded):
        return tensor  # Unless a node needs them as sizes, the range is that of their count.

    def size(x: Tensor) -> Ix:
        if found := sizes_in(x):
            return found[0]
        ends = derived_range(x) if name in assumed.findings.bounded else None
        if (ends := ends or assumed.ranges.get(name)) is None:
            raise needs_bound(assumed, "data decide its result", name, is_size=False)
        return counted(assumed, x, ends, [name])

    return tensor_of_sizes(
        list(map(size, integers_of(tensor))), static_sizes(tensor.shape), tensor.dtype
    )


@dataclass(frozen=True)
class _Subgraph:
    """A `Body`."""

    outer: Scope
    graph: onnx.GraphProto
    is_branch: bool

    def __call__(self, *inputs: Tensor, only: Sequence[int] | None = None) -> list[Tensor]:
        graph, outer = self.graph, self.outer
        if len(inputs) != len(graph.input):
            raise Error(f"{graph.name!r} takes {len(graph.input)} inputs, not {len(inputs)}")
        wanted = [y.name for n, y in enumerate(graph.output) if only is None or n in only]
        nodes = live_nodes(graph.node, wanted)
        inner = Scope(ChainMap({}, outer.values), outer.library, outer.absent)
        inner.note = outer.note if self.is_branch else None
        inner.add_weights(graph, {name for node in nodes for name in node.reads}.union(wanted))
        inner.values.update(zip((x.name for x in graph.input), inputs, strict=True))
        node = assumed.node if (assumed := ASSUMED.get()) else ()
        try:
            return inner.run(nodes, wanted)
        finally:
            if assumed:
                assumed.node = node

    def passes_on(self, given: int, output: int) -> bool:
        name = self.graph.output[output].name
        for node in reversed(self.graph.node):
            if (node.domain, node.op_type, list(node.output)) == ("", "Identity", [name]):
                name = node.input[0]
        return bool(name == self.graph.input[given].name)

    def appends(self, given: int, output: int) -> int | None:
        results = [y.name for y in self.graph.output]
        nodes, name = live_nodes(self.graph.node, results), self.graph.input[given].name
        axis, casts = None, 0
        while name not in results:
            match [node for node in nodes if name in node.reads]:
                case [node] if node.operator == "Identity":
                    pass
                case [node] if node.operator == "Cast" and not casts:
                    casts += 1  # If the state keeps its type, that changes nothing.
                case [node] if node.operator == "Concat" and axis is None:
                    if name in node.inputs[1:]:
                        return None
                    axis = node.attributes.get("axis")
                case _:
                    return None
            name = node.outputs[0]
        is_read = results.count(name) > 1 or any(name in node.reads for node in nodes)
        return axis if name == results[output] and not is_read else None


@dataclass
class Scope:
    values: MutableMapping[str, Tensor]
    library: functions.Library
    #: The optional inputs of a function that its caller left out.
    absent: Container[str] = ()
    refusals: Refusals = field(default_factory=Refusals)
    #: What the refused nodes would have computed.
    lost: set[str] = field(default_factory=set)
    #: Is told of each node's results. The nodes of a branch count as the graph's own.
    note: Callable[[Node, Sequence[Tensor]], None] | None = None

    def add_weights(self, graph: onnx.GraphProto, used: Container[str]) -> None:
        self.values.update({w.name: weight(w) for w in graph.initializer if w.name in used})
        sparse = (w for w in graph.sparse_initializer if w.values.name in used)
        self.values.update({w.values.name: weight(w) for w in sparse})

    def lower(self, node: Node) -> None:
        """Add the node's results. A refusal is noted, so that later nodes get their turn."""
        limits.count_lowered(1)
        try:
            lowering = lowering_of(node, self.library)
            if self.lost.isdisjoint(node.reads):
                results = self._results_of(node, lowering)
                self.values.update(results)
                if self.note is not None:
                    self.note(node, list(results.values()))
                return
        except limits.TooLarge:
            raise
        except Error as error:
            self.refusals.add(node, self._with_advice(node, error))
        self.lost.update(filter(None, node.outputs))

    def _with_advice(self, node: Node, error: Error) -> Error:
        """Name the integer that needs a bound. If the graph gives one, import again with that."""
        if not isinstance(error, Undecided) or error.tensor is None or not (assumed := planning()):
            return error
        names = {tensor: name for name, tensor in reversed(list(self.values.items()))}
        if (name := unbounded_source(error.tensor, names)) is None:
            return error
        is_bounded = name in assumed.ranges or derived_ranges(self.values[name])
        if name not in assumed.findings.bounded and is_bounded:
            assumed.findings.bounded.add(name)
            raise Reimport(assumed.case)
        return needs_bound(assumed, str(error), name, is_size=node.operator in _TAKE_SIZES)

    def results(self, names: Sequence[str]) -> list[Tensor]:
        self.refusals.check()
        if undefined := [name for name in names if name not in self.values]:
            raise Error(f"no node computes the outputs {undefined}")
        return [self.values[name] for name in names]

    def _results_of(self, node: Node, lowering: registry.Lowering | None) -> dict[str, Tensor]:
        if undefined := [n for n in node.reads if n not in self.values and n not in self.absent]:
            raise Error(f"{undefined} is read before any node computes it")
        inputs = [self.values.get(name) for name in node.inputs]
        _check_types(node, self.library, inputs)
        if lowering is None:
            return self._expand_function(node, inputs)
        is_branch = node.operator == "If"
        attributes = {
            name: _Subgraph(self, value, is_branch) if isinstance(value, onnx.GraphProto) else value
            for name, value in node.attributes.items()
        }
        if "outputs" in lowering.keywords:
            attributes["outputs"] = len(node.outputs)
        if "wanted" in lowering.keywords:
            attributes["wanted"] = list(map(bool, node.outputs))
        if any(isinstance(x, TensorList) for x in inputs) and not _takes_sequences(node):
            raise Unsupported("it cannot be given a sequence")
        if assumed := ASSUMED.get():
            assumed.node = node.proto.output
        if lowering.broadcasts:
            inputs = broadcast_together(inputs)
        try:
            result = lowering.function(*inputs, **attributes)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Error(f"its inputs or attributes are not valid ({error})") from error
        results = list(result) if isinstance(result, list | tuple) else [result]
        if result is None or not all(isinstance(r, Tensor | None) for r in results):
            raise Error("its inputs or attributes are not valid")
        pairs = zip(node.outputs, results + [None] * len(node.outputs), strict=False)
        named = {name: tensor for name, tensor in pairs if name}
        if missing := [name for name, tensor in named.items() if tensor is None]:
            raise Unsupported(f"its outputs {missing} cannot be computed")
        made = {name: tensor for name, tensor in named.items() if tensor is not None}
        for tensor in made.values():
            limits.check_shape([1 if is_ragged(n) else n for n in tensor.shape])
        return {
            name: as_sizes(name, fold_constant(with_simplest_shape(y))) for name, y in made.items()
        }

    def _expand_function(self, node: Node, inputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        if (function := self.library.local(node)) is None:
            function = functions.body_of(node, self.library.opset(node), inputs)
        if len(inputs) > len(function.input) or any(node.outputs[len(function.output) :]):
            raise Error("it has more inputs or outputs than the operator")
        given = {n: x for n, x in zip(function.input, inputs, strict=False) if x is not None}
        inner = Scope(given, self.library.inside(function), set(function.input).difference(given))
        names = {y: own for y, own in zip(node.outputs, function.output, strict=False) if y}
        wanted = list(names.values())
        return dict(zip(names, inner.run(live_nodes(function.node, wanted), wanted), strict=True))

    def run(self, nodes: Sequence[Node], wanted: Sequence[str]) -> list[Tensor]:
        for node in nodes:
            self.lower(node)
        return self.results(wanted)
