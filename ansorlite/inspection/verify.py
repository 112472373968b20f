"""Comparing a network with onnxruntime, and finding where the two part.

Asking for a tensor as an output would change fusion, layouts and types, and with them the kernels
under suspicion. So the very same kernels run one at a time, and what they store is read back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import torch

from ansorlite.compiler import comparison
from ansorlite.compiler.discrepancies import check_launches, has_ties
from ansorlite.compiler.importing import Fused, Imported, import_network, import_whole
from ansorlite.compiler.inlining import with_taken_branches
from ansorlite.compiler.network import Network
from ansorlite.compiler.pipeline import Pipeline
from ansorlite.errors import Error, WrongAnswer
from ansorlite.frontend.importer import import_graph
from ansorlite.frontend.large_weights import embed_weights
from ansorlite.frontend.nodes import Node, live_nodes
from ansorlite.ir import dtypes
from ansorlite.ir.definition import canonical
from ansorlite.ir.graph import Graph
from ansorlite.ir.tensor import Tensor
from ansorlite.measure.onnx_oracles import by_onnxruntime, rounds_activations
from ansorlite.measure.oracle import Oracle
from ansorlite.measure.reference import evaluate, places_of
from ansorlite.measure.stepping import run_one_by_one
from ansorlite.measure.tolerances import errors, tolerance_of
from ansorlite.plan.plan import Launch
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import Device
from ansorlite.runtime.executables import Executable, Planned
from ansorlite.runtime.tensors import (
    Array,
    to_numpy,
    torch_type,
)
from ansorlite.tasks.extract import extract_with_views

#: One element may be this many times further off than a whole tensor.
WORST_ELEMENT = 10
_HIGHEST_FP16 = dtypes.limits("float16")[1]


@dataclass(frozen=True)
class Comparison:
    tensor: str
    #: The relative L2 error, and that of the worst element.
    error: float
    worst: float
    agrees: bool


@dataclass(frozen=True)
class Divergence:
    """The first stored tensor that differs, the node that gives it, and the launch."""

    tensor: str
    node: str
    operator: str
    error: float
    worst: float
    launch: int
    fused_nodes: tuple[str, ...]
    #: "overflow", "kernel" or "rounding".
    cause: str
    detail: str
    #: After an overflow: every node that must be kept in fp32 for these inputs.
    keep_fp32: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    ran_on: str
    tolerance: float
    #: Whether a second run gave the same bits.
    repeatable: bool
    outputs: tuple[Comparison, ...]
    first: Divergence | None = None
    #: If it does not agree and `first` is None: why not.
    note: str = ""
    #: Whether it agrees only once values that lie on a tie may be quantized either way.
    differs_by_ties: bool = False


def examine(network: Network, pipeline: Pipeline, tolerance: float | None = None) -> Verdict:
    """The outputs of the model as a user would run it decide. The rest only explains.

    The model is built without the samples, so that it shows what a model made elsewhere would do.
    """
    pipeline = replace(pipeline, compares=False)
    imported = import_network(network.with_all_sizes())
    others = imported.on_other_branches() if isinstance(imported, Fused) else []
    others = [] if network.has_own_samples else others  # Those say which branch is meant.
    network = replace(network, given=None, has_own_samples=False, expected=None)
    model = pipeline.compile(network)
    for each in imported, *others:
        verdict = _judge(network, pipeline, model, each.samples, tolerance)
        if not verdict.agrees and verdict.repeatable and tolerance is None:
            verdict = _with_ties_allowed(verdict, each, pipeline, model)
        if not verdict.agrees:
            break
    return verdict


def _with_ties_allowed(
    verdict: Verdict, imported: Imported, pipeline: Pipeline, model: Executable
) -> Verdict:
    """A value on a tie may be quantized either way, and that spreads through a network.

    So a quantized network is right if each of its nodes and each of its kernels is.
    """
    plans = (package.plan for package in model.packages)
    is_quantized = any(has_ties(launch.definition) for plan in plans for launch in plan.launches)
    if not (is_quantized or any(map(rounds_activations, imported.network.model.graph.node))):
        return verdict
    if isinstance(imported, Fused):
        imported = pipeline.with_precision(imported)
    try:
        comparison.Comparison(imported, pipeline.machine.device.where).check_model(model)
        check_launches(model, imported.samples)
    except WrongAnswer:
        return verdict
    return replace(verdict, agrees=True, first=None, note="", differs_by_ties=True)


def _judge(
    network: Network,
    pipeline: Pipeline,
    model: Executable,
    samples: Mapping[str, Array],
    tolerance: float | None,
) -> Verdict:
    names, machine = [y.name for y in network.model.graph.output], pipeline.machine
    expected = by_onnxruntime(network.path or network.model, names, samples)
    expected = network.with_kept_state(samples, expected)
    got, again = model.run_once(samples), model.run_once(samples)
    if tolerance is None:
        definitions = [x.definition for package in model.packages for x in package.plan.launches]
        types = {tensor.dtype for d in definitions for tensor in d.inputs + d.stages}
        tolerance = 0.0 if types.isdisjoint(dtypes.FLOATS) else tolerance_of(definitions)
    outputs = tuple(_compare(name, got[name], expected[name], tolerance) for name in names)
    repeatable = all(got[name].tobytes() == again[name].tobytes() for name in names)
    ran_on = machine.target.name if machine.has_gpu else "Triton's interpreter"
    is_right = all(output.agrees for output in outputs)
    verdict = Verdict(is_right and repeatable, ran_on, tolerance, repeatable, outputs)
    if is_right:
        return verdict
    try:
        fixed = with_taken_branches(network.with_all_sizes(), samples)
        if fixed is not network:  # Its tensors can be named, but its kernels are others.
            model = pipeline.compile(fixed)
        if not isinstance(model, Planned) or model.package.plan.size_rules.has_phases:
            raise Error("shapes or branches depend on the inputs' values")
        fused = pipeline.with_precision(import_whole(fixed))
        first = _first(fused, samples, model.package, machine.device, tolerance)
        return replace(verdict, first=first)
    except Error as error:
        return replace(verdict, note=str(error))


def _compare(name: str, got: Array, wanted: Array, tolerance: float) -> Comparison:
    error, worst = errors(np.asarray(got), np.asarray(wanted))
    return Comparison(name, error, worst, error <= tolerance and worst <= WORST_ELEMENT * tolerance)


@dataclass(frozen=True)
class _Stored:
    """A tensor of the file that a launch leaves in memory."""

    name: str
    node: Node
    launch: int
    #: Its elements in terms of a stage, and that stage's in terms of a buffer.
    tensor: Tensor
    stage: Tensor
    view: Tensor
    buffer: Tensor

    def read(self, buffers: Mapping[str, torch.Tensor]) -> Array:
        values, cpu = [buffers[self.buffer.name]], torch.device("cpu")
        for source, view in (self.buffer, self.view), (self.stage, self.tensor):
            if view is not source:
                values = evaluate(canonical([source], [view]), values, {}, cpu)
        return to_numpy(values[0].to(torch_type(self.tensor.dtype)))


def _first(
    fused: Fused, samples: Mapping[str, Array], package: Package, device: Device, tolerance: float
) -> Divergence:
    network, launches = fused.network, package.plan.launches
    opened, stored = _stored_tensors(fused, launches)
    expected = by_onnxruntime(opened, [x.name for x in stored], samples)
    buffers = run_one_by_one(package, device, samples)
    found = ((x, _compare(x.name, x.read(buffers), expected[x.name], tolerance)) for x in stored)
    if (pair := next((pair for pair in found if not pair[1].agrees), None)) is None:
        raise Error(
            "every tensor is right when the kernels run one at a time, so the fault lies in how "
            "they overlap, share memory or serve a range; please report it"
        )
    x, compared = pair
    # A node can take several launches, of which only the last gives a tensor with a name.
    named = {other.launch for other in stored}
    suspects = [n for n in range(x.launch) if n not in named and x.node.name in launches[n].nodes]
    suspects.append(x.launch)
    overflows = list(_overflows(launches, stored, expected, buffers))
    keep: Sequence[str] = ()
    if own := [detail for number, _, detail in overflows if number in suspects]:
        cause, detail = "overflow", own[0]
        keep = [*sorted(network.keep_fp32), *(node for _, nodes, _ in overflows for node in nodes)]
    elif wrong := next(filter(None, (_complaint(launches[n], buffers) for n in suspects)), None):
        cause, detail = "kernel", f"on the inputs that the kernel was given, {wrong}"
    else:
        cause = "rounding"
        detail = (
            "the kernel is right for the inputs that it was given: either rounding has built up, "
            "or the two read the operator differently"
        )
    where = x.name, x.node.name, x.node.operator, compared.error, compared.worst, x.launch
    return Divergence(*where, launches[x.launch].nodes, cause, detail, tuple(dict.fromkeys(keep)))


def _stored_tensors(
    fused: Fused, launches: Sequence[Launch]
) -> tuple[onnx.ModelProto, list[_Stored]]:
    """The file with every tensor as an output, and those that are stored, in the order of a run."""
    network, outputs = fused.network, list(fused.program.outputs)
    nodes = live_nodes(network.model.graph.node, outputs)
    makers = {name: node for node in nodes for name in node.outputs if name}
    # As an output, a convolution would no longer take in its batch norm.
    normed = {node.inputs[0] for node in nodes if node.operator == "BatchNormalization"}
    hidden = {name for name in normed if name in makers and makers[name].operator == "Conv"}
    opened = onnx.ModelProto()
    opened.CopyFrom(network.model)
    inner = [name for name in makers if name not in hidden and name not in outputs]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    every = import_graph(opened, network.ports, operators=network.operators)
    graph = Graph(every.inputs, {name: every.outputs[name] for name in outputs}, every.origins)
    program, views = extract_with_views(
        graph, network.precision, network.keep_fp32, network.widened
    )
    if program.key != fused.program.key:
        raise Error("the file's tensors cannot be matched with those that are stored")
    found = []
    for name, node in makers.items():
        if (tensor := every.outputs.get(name)) is None:
            continue
        is_view = tensor not in views and tensor.is_view and len(tensor.sources) == 1
        if (stage := tensor.sources[0] if is_view else tensor) in views:
            (buffer,) = views[stage].sources
            writers = [n for n, x in enumerate(launches) if buffer.name in x.outputs]
            origin = graph.origins.get(stage, ("", ""))[1]
            if own := [n for n in writers if origin in launches[n].nodes] or writers:
                found.append(_Stored(name, node, own[-1], tensor, stage, views[stage], buffer))
    return embed_weights(opened), sorted(found, key=lambda x: x.launch)


def _largest(values: Array) -> float:
    sizes = np.abs(values.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0.0))


def _overflows(
    launches: Sequence[Launch],
    stored: Sequence[_Stored],
    expected: Mapping[str, Array],
    buffers: Mapping[str, torch.Tensor],
) -> Iterator[tuple[int, Sequence[str], str]]:
    """Each launch that rounds too large a value to fp16, with the nodes to keep, and the value."""

    def beyond(what: str, size: float) -> str:
        return f"{what} reaches {size:.6g}, and fp16 ends at {_HIGHEST_FP16:.0f}"

    for x in stored:
        if x.buffer.dtype == "float16" and (size := _largest(expected[x.name])) > _HIGHEST_FP16:
            nodes = launches[x.launch].nodes
            yield (
                x.launch,
                [x.node.name] if x.node.name in nodes else nodes[-1:],
                beyond("it", size),
            )
    named, true = {x.launch for x in stored}, {x.buffer.name: expected[x.name] for x in stored}
    for number, launch in enumerate(launches):
        definition = launch.definition
        if definition.operand_type("float32") != "float16":
            continue
        operands = definition.operands
        for operand, name in zip(definition.inputs, launch.inputs, strict=True):
            if operand in operands and operand.dtype == "float32":
                size = _largest(true.get(name, to_numpy(buffers[name])))
                if size > _HIGHEST_FP16:
                    yield number, launch.nodes[:1], beyond("an operand of its product", size)
        if number not in named and _turns_infinite(launch, buffers):
            yield number, launch.nodes[-1:], "a result inside the node is too large for fp16"


def _turns_infinite(launch: Launch, buffers: Mapping[str, torch.Tensor]) -> bool:
    results = (buffers[name] for name in launch.outputs)
    return any(y.dtype == torch.float16 and y.isinf().any() for y in results) and all(
        buffers[name].isfinite().all() for name in launch.inputs
    )


def _complaint(launch: Launch, buffers: Mapping[str, torch.Tensor]) -> str | None:
    definition, inputs = launch.definition, [buffers[name] for name in launch.inputs]
    cpu = torch.device("cpu")
    stored = zip(places_of(definition, inputs, {}, cpu), launch.outputs, strict=True)
    oracle = Oracle(definition.unplaced, cpu, inputs=inputs)
    return oracle.complaint([places.take(buffers[name]) for places, name in stored])
