"""Telling a wrong answer from an honest difference between two valid evaluations.

A step, such as a rounding, a threshold or a selection, turns a difference in the last bit into a
large one, and an ill-conditioned network magnifies any. So outputs that differ are not yet wrong.
They are accepted if three things hold, in each of which no difference can spread:

1. every node alone gives what the reference gives on the same inputs, and fusion changes nothing;
2. the precision stays within its limit, once every step decides as it does in fp32;
3. every kernel, on the inputs that it really had, gives what its definition says.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import torch

from ansorlite.compiler.importing import Fused, Imported, import_network, simulate_samples
from ansorlite.compiler.network import Network
from ansorlite.errors import Error, WrongAnswer
from ansorlite.frontend import source
from ansorlite.frontend.folding import value_of
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.nodes import Node, live_nodes, weight
from ansorlite.frontend.segments import QUESTION
from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply
from ansorlite.ir.graph import Program
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.phases import phases_of, run_phases
from ansorlite.ir.size_rules import CHECKED_SEED
from ansorlite.ir.structure import is_quantizing
from ansorlite.ir.tensor import Tensor
from ansorlite.measure.onnx_oracles import isolate_node, opinions_on
from ansorlite.measure.reference import places_of
from ansorlite.measure.simulation import Simulation, simulate
from ansorlite.measure.stepping import run_one_by_one
from ansorlite.measure.tolerances import errors, relative_error, tolerance_of
from ansorlite.plan.plan import Launch
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import Device
from ansorlite.runtime.executables import Executable, Planned, Segmented
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import Array, concrete, filled, to_numpy
from ansorlite.tasks.memo import cache_by_identity

Outputs = Mapping[str, Array]
#: Evaluates something by its formulas, given the options of `simulate`.
Simulator = Callable[..., Simulation]

_FEW = 8  # Elements.
#: An output with this relative error in fp32 is rounding noise.
_UNDETERMINED = 0.1


def agrees_up_to_rounding(got: Outputs, simulator: Simulator) -> bool:
    """Whether each output is as near the formulas' as rounding could leave it.

    That is measured: in double precision, with every step nudged, and with noise in every sum.
    """
    plain = simulator()
    limit = tolerance_of(plain.definitions)
    excess = {name: errors(got[name], y)[0] - limit for name, y in plain.outputs.items()}
    variants: list[dict[str, object]] = [{"real": torch.float64}]
    variants += (
        {"at_step": partial(_compute_nudged, share)} for share in (limit / 10, -limit / 10)
    )
    variants += ({"shake": partial(_shake_sums, limit / 10, seed)} for seed in range(2))
    for how in variants:
        if not (excess := {name: error for name, error in excess.items() if error > 0}):
            return True
        other = simulator(**how).outputs
        excess = {
            name: error
            for name, error in excess.items()
            if error > 4 * errors(other[name], plain.outputs[name])[0]
        }
    return not excess


def _shake_sums(share: float, seed: int, definition: Definition, x: torch.Tensor) -> torch.Tensor:
    """Equal values stay equal, and whole numbers stay whole."""
    if not any(total.op == "sum" for stage in definition.stages for total in stage.reductions):
        return x
    noise = torch.sin((1 + seed) * 1e7 * torch.frexp(x.double()).mantissa).nan_to_num() * (
        x != x.round()
    )
    return (x * (1 + share * noise)).to(x.dtype)


def _compute_nudged(
    share: float, step: Apply, compute: Callable[..., torch.Tensor], *operands: torch.Tensor
) -> torch.Tensor:
    x, *others = operands
    if step.op in ("eq", "bits"):  # These find and sort the very values that they are given.
        return compute(*operands)
    size = x.nan_to_num(0.0, 0.0, 0.0).abs()
    is_inexact = x != x.round()  # A whole number is the result of a step, or was given.
    return compute(x + share * (size + size.median()) * is_inexact, *others)


def node_by_node(
    network: Network, samples: Outputs, where: torch.device, *, checks: bool
) -> dict[str, Array]:
    """The outputs, with each node run alone by the first implementation that can.

    For an operator that only the user defines, that is their function. If it `checks`, each node
    is run by our own formulas instead, and must agree with those implementations.
    """
    wanted = wanted_outputs(network.model, network.outputs)
    nodes = live_nodes(network.model.graph.node, wanted)
    checked = {node.key for node in nodes if checks}
    outputs = _run_nodes(network, nodes, wanted, samples, where, checked)
    return network.with_kept_state(samples, outputs)


def differs_by_ties(imported: Imported, wanted: Outputs, where: torch.device) -> bool:
    """Whether a network is quantized, and as near the reference as its ties could leave it.

    Nearly every such network is beyond the limit, so only the first node of each kind is checked.
    """
    if not isinstance(imported, Fused) or not any(map(has_ties, imported.program.weights)):
        return False
    network = imported.network
    nodes = live_nodes(network.model.graph.node, wanted_outputs(network.model, network.outputs))
    weights = {w.name: (w.data_type, *w.dims) for w in network.model.graph.initializer}
    firsts: dict[Hashable, int] = {}
    for number, node in enumerate(nodes):
        attributes = (x.SerializeToString() for x in node.proto.attribute if not x.HasField("t"))
        firsts.setdefault((node.operator, *attributes, *map(weights.get, node.inputs)), number)
    checked = {nodes[number].key for number in firsts.values()}
    _run_nodes(network, nodes[: max(firsts.values()) + 1], [], imported.samples, where, checked)
    return means_the_same(imported, wanted, where)


def means_the_same(imported: Imported, wanted: Outputs, where: torch.device) -> bool:
    """Whether its fused formulas give these outputs, with no precision of ours in the way."""
    is_narrow = any(y.dtype.name in dtypes.HALVES for y in wanted.values())
    wide = _in_precision(imported, None if is_narrow else "fp32")
    return agrees_up_to_rounding(wanted, partial(simulate_samples, wide, where))


@cache_by_identity
def _in_precision(imported: Imported, precision: str | None) -> Imported:
    return imported.with_options(precision=precision)


def has_ties(definition: Definition) -> bool:
    return any(map(is_quantizing, walk(*(stage.body for stage in definition.stages))))


def _run_nodes(
    network: Network,
    nodes: Sequence[Node],
    wanted: Sequence[str],
    samples: Outputs,
    where: torch.device,
    checked: Container[tuple[str, ...]],
) -> dict[str, Array]:
    """`checked` has the keys of the nodes that our own formulas run."""
    graph, values = network.model.graph, dict(samples)
    weights = {w.name: w for w in graph.initializer}
    weights |= {w.values.name: w for w in graph.sparse_initializer}
    reads = Counter([*wanted, *(name for node in nodes for name in node.reads)])

    def value(name: str) -> Array:
        return values[name] if name in values else value_of(weight(weights[name]))

    for node in nodes:
        file, inputs = isolate_node(network.model, node.proto, {x: value(x) for x in node.reads})
        results = _check_node(network, node, file, inputs, where) if node.key in checked else None
        if results is None:
            first = next(opinions_on(file, inputs), None)
            ours = partial(_simulate_file, network, file, inputs, where, real=torch.float64)
            results = first.outputs if first else ours().outputs
        reads.subtract(node.reads)
        values = {name: x for name, x in (values | results).items() if reads[name] > 0}
    return {name: value(name) for name in wanted}


def _simulate_file(
    whole: Network, file: onnx.ModelProto, inputs: Outputs, where: torch.device, **how: object
) -> Simulation:
    alone = Network(
        file, None, source.ports(file), {}, None, None, inputs, operators=whole.operators
    )
    return simulate_samples(import_network(alone), where, **how)  # type: ignore[arg-type]


def _check_node(
    whole: Network, node: Node, file: onnx.ModelProto, inputs: Outputs, where: torch.device
) -> dict[str, Array] | None:
    """Our outputs for it, or None if we refuse it when it stands alone and in fp32.

    Implementations differ in how NaN spreads, so zeros take its place for the comparison.
    """
    try:
        results = _simulate_file(whole, file, inputs, where).outputs
    except Error:
        return None
    clean = {
        name: np.where(np.isnan(x), 0, x) if x.dtype.kind == "f" else x
        for name, x in inputs.items()
    }
    ours, dissent = partial(_simulate_file, whole, file, clean, where), None
    for opinion in opinions_on(file, clean):
        if agrees_up_to_rounding(opinion.outputs, ours):
            return results
        dissent = dissent or (opinion if opinion.is_trusted else None)
    if dissent is None or _is_negligible(got := ours().outputs, dissent.outputs, clean):
        return results
    raise WrongAnswer(
        f"{node} differs from the reference by {relative_error(got, dissent.outputs):.2g} on the "
        "same inputs, in fp32. If the operator is your own, mend it or give it a name that ONNX "
        "does not define; if not, please report this, and use the fallback for the file meanwhile"
    )


def _is_negligible(got: Outputs, wanted: Outputs, inputs: Outputs) -> bool:
    """Whether they differ by a few last bits of the input, as approximations do in their tails."""
    sizes = [np.median(np.abs(x)) for x in inputs.values() if x.dtype.kind == "f" and x.size]
    bound = 1e-6 * min([16, *sizes]) if sizes else 0
    return all(
        got[name].shape == y.shape and np.allclose(got[name], y, 0, bound, equal_nan=True)
        for name, y in wanted.items()
    )


def holds_precision(imported: Imported, where: torch.device, limit: float) -> bool:
    """Whether each output stays that near its value in fp32, if no step decides otherwise.

    Two kinds of output may be near zero by cancellation, and have no relative error to speak of:
    one that fp32 does not determine either, and one of a few elements. For the latter, the limit
    applies to what its last sums read.
    """
    decisions = deque[torch.Tensor]()

    def record(_: Apply, compute: Callable[..., torch.Tensor], *x: torch.Tensor) -> torch.Tensor:
        decisions.append((decided := compute(*x)).cpu())
        return decided

    def replay(_: Apply, compute: Callable[..., torch.Tensor], *x: torch.Tensor) -> torch.Tensor:
        own = compute(*x)
        for number, earlier in enumerate(decisions):  # Fusion may differ a little between the two.
            if (earlier.shape, earlier.dtype) == (own.shape, own.dtype):
                del decisions[number]
                return earlier.to(own.device)
        return own

    def shake_last_sums(seed: int, definition: Definition, x: torch.Tensor) -> torch.Tensor:
        is_last = all(highest(y.size) <= _FEW for y in definition.outputs)
        return _shake_sums(limit, seed, definition, x) if is_last else x

    in_fp32 = partial(simulate_samples, _in_precision(imported, "fp32"), where)
    wide = in_fp32(at_step=record).outputs
    narrow = simulate_samples(imported, where, at_step=replay).outputs
    off = {name: error for name, y in wide.items() if (error := errors(narrow[name], y)[0]) > limit}
    if not off or math.inf in off.values():
        return not off
    exact = in_fp32(real=torch.float64).outputs
    shaken = [in_fp32(shake=partial(shake_last_sums, seed)).outputs for seed in range(3)]
    return all(
        errors(wide[name], exact[name])[0] > _UNDETERMINED
        or (
            wide[name].size <= _FEW and error <= max(errors(y[name], wide[name])[0] for y in shaken)
        )
        for name, error in off.items()
    )


def check_launches(executable: Executable, samples: Outputs) -> None:
    """Run the kernels one at a time. Each must be right, and they must give the model's bits."""
    known, answers = dict(samples), tuple[Array, ...]()
    while True:
        planned = executable.segment(answers) if isinstance(executable, Segmented) else executable
        assert isinstance(planned, Planned)
        inputs = {name: known[name] for name in planned.inputs}
        _check_plan(planned, inputs, got := planned.run_once(inputs))
        if QUESTION not in got:
            return
        known |= got
        answers += (got[QUESTION],)


def _check_plan(planned: Planned, samples: Outputs, got: Outputs) -> None:
    package, device = planned.package, planned.machine.device
    step = _step_phases if package.plan.size_rules.has_phases else _step
    stepped = step(package, device, samples)
    if any(stepped[name].tobytes() != y.tobytes() for name, y in got.items()):
        raise WrongAnswer(
            "the network gives other bits than its kernels do one at a time, so the fault lies in "
            "how they overlap or share memory; please report it"
        )


def _step_phases(package: Package, device: Device, samples: Outputs) -> Outputs:
    """A loop's kernels are checked in its first pass."""
    plan, seen = package.plan, set[int]()
    phases = phases_of(plan, plan.launches)

    def run_phase(number: int, inputs: Outputs, presets: Mapping[str, int]) -> Outputs:
        own, is_first = replace(package, plan=plan.in_phase(phases[number])), number not in seen
        seen.add(number)
        return _step(own, device, inputs, presets, checks=is_first)

    return run_phases(
        plan, phases, samples, run_phase, partial(np.array, dtype=np.int64), CHECKED_SEED
    )


def _step(
    package: Package,
    device: Device,
    inputs: Outputs,
    presets: Mapping[str, int] = {},
    *,
    checks: bool = True,
) -> Outputs:
    """The outputs after each launch in turn. Those of a branch that is not taken are `presets`."""
    plan = package.plan.at(sizes_for(package.plan, inputs))
    # A quantized network nearly always gets here, so only each kernel's first launch is checked.
    only_first, seen = any(has_ties(launch.definition) for launch in plan.launches), set[str]()

    def watch(launch: Launch, buffers: Mapping[str, torch.Tensor]) -> None:
        if checks and not (only_first and launch.spec.digest in seen):
            seen.add(launch.spec.digest)
            _check_launch(launch, buffers, device)

    buffers = run_one_by_one(replace(package, plan=plan), device, inputs, watch)
    return {
        y: to_numpy(buffers[x]) if x in buffers else filled(plan.buffers[x], presets.get(x, 0))
        for y, x in plan.outputs.items()
    }


def _check_launch(launch: Launch, buffers: Mapping[str, torch.Tensor], device: Device) -> None:
    definition, where = launch.static_definition, device.where
    given = _by_name(definition.inputs, launch.inputs, buffers)
    places = places_of(definition, [x.to(where) for x in given.values()], {}, where)
    homes = zip(definition.stored, launch.outputs, places, strict=True)
    results = {y.name: to_numpy(at.take(buffers[name])) for y, name, at in homes}
    alone = Program.of(definition.unplaced)
    inputs = {name: to_numpy(x) for name, x in given.items()}
    if not agrees_up_to_rounding(results, partial(simulate, alone, inputs, where)):
        raise WrongAnswer(
            f"the kernel for {launch.label} is wrong on the samples; please report it"
        )


def _by_name(
    tensors: Sequence[Tensor], names: Sequence[str], buffers: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    pairs = zip(tensors, names, strict=True)
    return {x.name: buffers[name].reshape(concrete(x.shape, {})) for x, name in pairs}
