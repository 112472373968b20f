"""Random operators, rewritten as a hash of each element's place and a seed.

The hash is spelled in ONNX's own operators, so the reference draws the same numbers as the kernels.
A session gives the seed a new value at each run; checks leave it as the file has it.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ansorlite.errors import Error
from ansorlite.frontend.nodes import opsets_of, subgraphs
from ansorlite.ir.size_rules import SEEDS

#: The name of the weight that holds the seed.
SEED = "ansorlite.seed"
OPERATORS = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip

_ROUNDS = 4
_STEP_APART = 48271  # Multiplies a seed before the number of a loop's step is added.
_LEVELS = 1 << 23  # A float32 holds each of these and a half.
_OLDEST_OPSET = 11  # Of Range.


def with_hashed_noise(model: onnx.ModelProto, *, drops: bool = True) -> onnx.ModelProto:
    """A copy without random operators, or the model itself if it has none.

    Those in a Scan or a function stay, and are refused: each pass would draw the same numbers.
    So does a Dropout in training mode, unless it `drops`.
    """
    opset = opsets_of(model.opset_import).get("", 0)
    if opset < _OLDEST_OPSET or not _find_random(model, drops):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # Before, each weight had to be an input too.
    copy.graph.initializer.append(numpy_helper.from_array(np.array(1, np.int64), SEED))
    random = _find_random(copy, drops)
    for graph, steps in reversed(list(_graphs(copy.graph))):
        each = (
            _Draw(n, opset, steps).nodes if tuple(n.output) in random else [n] for n in graph.node
        )
        written = onnx.GraphProto(node=[node for nodes in each for node in nodes])
        graph.ClearField("node")
        graph.MergeFrom(written)
    return copy


def _find_random(model: onnx.ModelProto, drops: bool) -> set[tuple[str, ...]]:
    """The outputs of each node that draws. A Dropout does if its mode is fixed as training."""
    graphs = [graph for graph, _ in _graphs(model.graph)]
    nodes = [node for graph in graphs for node in graph.node if node.domain in ("", "ai.onnx")]
    literals = {w.name: w for graph in graphs for w in graph.initializer}
    constants = (node for node in nodes if node.op_type == "Constant")
    literals |= {y: a.t for node in constants for y in node.output for a in node.attribute}

    def is_random(node: onnx.NodeProto) -> bool:
        if node.op_type != "Dropout":
            return node.op_type in OPERATORS and len(node.output) == 1
        mode = literals.get(node.input[2]) if len(node.input) == 3 and node.output else None
        return drops and mode is not None and any([*mode.raw_data, *mode.int32_data])

    return {tuple(node.output) for node in nodes if is_random(node)}


def _graphs(graph: onnx.GraphProto, *steps: str) -> Iterator[tuple[onnx.GraphProto, Sequence[str]]]:
    """Each with the names of the step numbers of the loops around it."""
    yield graph, steps
    for node in graph.node:
        for inner in subgraphs(node) if node.op_type in ("If", "Loop") else ():
            yield from _graphs(inner, *steps, *(x.name for x in inner.input[:1]))


class _Draw:
    """The nodes that take one random node's place."""

    def __init__(self, node: onnx.NodeProto, opset: int, steps: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._name, self._steps = node.output[0], steps
        self._options = options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        kind, like = node.op_type, next(iter(node.input), None)
        if (like is None) != (kind in ("RandomNormal", "RandomUniform")):
            raise Error(f"{kind} node {node.name or self._name!r} has the wrong number of inputs")
        shape = (
            np.array(options.get("shape", []), np.int64)
            if like is None
            else self._op("Shape", like)
        )
        if kind == "Multinomial":
            drawn = self._classes(node.input[0], shape, options.get("sample_size", 1))
        elif kind == "Dropout":
            self._drop(node, shape, opset)
            return
        elif kind == "Bernoulli":
            drawn = self._op(
                "Less", self._uniform(shape), self._op("Cast", like, to=TensorProto.FLOAT)
            )
        elif "Normal" in kind:
            drawn = self._scaled(
                self._normal(shape), options.get("scale", 1), options.get("mean", 0)
            )
        else:
            low, high = options.get("low", 0), options.get("high", 1)
            drawn = self._scaled(self._uniform(shape), high - low, low)
        usual = TensorProto.INT32 if kind == "Multinomial" else TensorProto.FLOAT
        if like is None or "dtype" in options or kind == "Multinomial":
            self._op("Cast", drawn, to=options.get("dtype", usual))
        elif opset >= 15:
            self._op("CastLike", drawn, like)
        else:
            self._op("Identity", drawn)
        self.nodes[-1].output[0], self.nodes[-1].name = self._name, node.name

    def _op(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Operands are names, arrays, integers, or floats for float32."""

        def name_of(x: Any) -> str:
            if isinstance(x, str):
                return x
            value = np.asarray(x, np.float32 if isinstance(x, float) else np.int64)
            return self._op("Constant", value=numpy_helper.from_array(value))

        inputs = list(map(name_of, operands))
        name = f"{self._name}/noise{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _drop(self, node: onnx.NodeProto, shape: Any, opset: int) -> None:
        op, (x, given, _) = self._op, node.input
        ratio = op("Cast", given or 0.5, to=TensorProto.FLOAT)
        kept = op("Less", ratio, self._uniform(shape))
        gain = op("Div", op("Cast", kept, to=TensorProto.FLOAT), op("Sub", 1.0, ratio))
        gain = op("CastLike", gain, x) if opset >= 15 else gain
        self.nodes.append(helper.make_node("Mul", [x, gain], [self._name], node.name))
        self.nodes += (helper.make_node("Identity", [kept], [y]) for y in node.output[1:] if y)

    def _scaled(self, x: str, factor: float, offset: float) -> str:
        return self._op("Add", self._op("Mul", x, float(factor)), float(offset))

    def _uniform(self, shape: Any) -> str:
        """Between 0 and 1, and never either: rounds of squaring modulo a prime."""
        op, own = self._op, self._options.get("seed")
        key: str | int = SEED if own is None else zlib.crc32(repr(own).encode())
        for step in self._steps:
            key = op("Mod", op("Add", op("Mul", key, _STEP_APART), step), SEEDS)
        stream = zlib.crc32(f"{self._name if own is None else ''} {len(self.nodes)}".encode())
        places = op("Range", 0, op("Size", op("ConstantOfShape", shape)), 1)
        x = op("Mod", op("Add", places, stream), SEEDS)
        for _ in range(_ROUNDS):
            x = op("Mod", op("Add", op("Add", op("Mul", x, x), places), key), SEEDS)
        level = op("Cast", op("Mod", x, _LEVELS), to=TensorProto.FLOAT)
        return op("Reshape", self._scaled(level, 1 / _LEVELS, 0.5 / _LEVELS), shape)

    def _normal(self, shape: Any) -> str:
        """By the Box-Muller transform."""
        op = self._op
        radius = op("Sqrt", op("Mul", op("Log", self._uniform(shape)), -2.0))
        return op("Mul", radius, op("Cos", op("Mul", self._uniform(shape), 2 * math.pi)))

    def _classes(self, logits: str, shape: Any, samples: int) -> str:
        """The largest logit, after Gumbel noise is added to each."""
        op = self._op
        batch, classes = (op("Gather", shape, [dim]) for dim in range(2))
        uniform = self._uniform(op("Concat", batch, [samples], classes, axis=0))
        rows = op("Cast", op("Reshape", logits, [0, 1, -1]), to=TensorProto.FLOAT)
        noisy = op("Sub", rows, op("Log", op("Neg", op("Log", uniform))))
        return op("ArgMax", noisy, axis=2, keepdims=0)
