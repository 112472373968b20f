"""Telling a wrong answer from an honest difference between two valid evaluations.

A step, such as a rounding, a threshold or a selection, turns a difference in the last bit into a
large one, and an ill-conditioned network magnifies any. So outputs that differ are not yet wrong.
They are accepted if three things hold, in each of which no difference can spread:

1. every node, on the reference's own inputs, gives the reference's outputs;
2. the precision stays within its limit, once every step decides as it does in fp32;
3. every kernel, on the inputs that it really had, gives what its definition says.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import torch

from ansorlite.compiler.importing import Imported, import_network, simulate_samples
from ansorlite.compiler.network import Network
from ansorlite.errors import Error, WrongAnswer
from ansorlite.frontend import source
from ansorlite.frontend.folding import value_of
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.nodes import Node, live_nodes, weight
from ansorlite.ir.expr import Apply
from ansorlite.ir.graph import Program
from ansorlite.ir.tensor import Tensor
from ansorlite.measure.onnx_oracles import isolate_node, opinions_on
from ansorlite.measure.simulation import Simulation, simulate
from ansorlite.measure.stepping import run_one_by_one
from ansorlite.measure.tolerances import relative_error, tolerance_of
from ansorlite.runtime.executables import Planned
from ansorlite.runtime.tensors import Array, computed_part, concrete, sizes_for, to_numpy

Outputs = Mapping[str, Array]
#: Evaluates something by its formulas, given `real` or `at_step` as `simulate` takes them.
Simulator = Callable[..., Simulation]


def agrees_up_to_rounding(got: Outputs, simulator: Simulator) -> bool:
    """Whether the outputs are as near the formulas' as rounding could leave them.

    That is measured: in double precision, and with every step nudged up and then down.
    """
    plain = simulator()
    limit, error = tolerance_of(plain.definitions), relative_error(got, plain.outputs)
    if error <= limit:
        return True
    nudged = (
        partial(simulator, at_step=partial(_compute_nudged, sign * limit / 10)) for sign in (1, -1)
    )
    variants = (each().outputs for each in (partial(simulator, real=torch.float64), *nudged))
    return any(error <= limit + 4 * relative_error(other, plain.outputs) for other in variants)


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

    For an operator that only the user defines, that is their function. If it `checks`, each of
    our own nodes must agree with one of those implementations.
    """
    graph, wanted = network.model.graph, wanted_outputs(network.model, network.outputs)
    nodes, values = live_nodes(graph.node, wanted), dict(samples)
    weights = {w.name: w for w in graph.initializer}
    weights |= {w.values.name: w for w in graph.sparse_initializer}
    reads = Counter([*wanted, *(name for node in nodes for name in node.reads)])

    def value(name: str) -> Array:
        return values[name] if name in values else value_of(weight(weights[name]))

    for node in nodes:
        file, inputs = isolate_node(network.model, node.proto, {x: value(x) for x in node.reads})
        ours = partial(_simulate_file, network, file, inputs, where)
        opinions = opinions_on(file, inputs)
        if (first := next(opinions, None)) is None:
            first = ours(real=torch.float64).outputs
        elif checks and not any(np.isnan(x).any() for x in inputs.values()):
            first = _agreeing_opinion(node, first, opinions, ours)
        reads.subtract(node.reads)
        values = {name: x for name, x in (values | first).items() if reads[name] > 0}
    return {name: value(name) for name in wanted}


def _simulate_file(
    whole: Network, file: onnx.ModelProto, inputs: Outputs, where: torch.device, **how: object
) -> Simulation:
    alone = Network(
        file, None, source.ports(file), {}, None, None, inputs, operators=whole.operators
    )
    return simulate_samples(import_network(alone), where, **how)  # type: ignore[arg-type]


def _agreeing_opinion(
    node: Node, first: dict[str, Array], others: Iterator[dict[str, Array]], ours: Simulator
) -> dict[str, Array]:
    try:
        if agrees_up_to_rounding(first, ours):
            return first
    except Error:  # Alone and in fp32, it may be a node that we refuse.
        return first
    if second := next((other for other in others if agrees_up_to_rounding(other, ours)), None):
        return second
    error = relative_error(ours().outputs, first)
    raise WrongAnswer(
        f"{node} differs from the reference by {error:.2g} on the same inputs, in fp32. If the "
        "operator is your own, mend it or give it a name that ONNX does not define; if not, "
        "please report this, and use the fallback for the file meanwhile"
    )


def precision_error(imported: Imported, where: torch.device) -> float:
    """How far its precision takes the outputs from those in fp32, if no step decides otherwise."""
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

    wide = simulate_samples(imported.with_options(precision="fp32"), where, at_step=record)
    return relative_error(simulate_samples(imported, where, at_step=replay).outputs, wide.outputs)


def check_launches(planned: Planned, samples: Outputs, got: Outputs) -> None:
    """Run the kernels one at a time. Each must be right, and together give the bits in `got`."""
    plan, device = planned.package.plan, planned.machine.device
    plan = plan.at(sizes_for(plan, samples))
    buffers = run_one_by_one(replace(planned.package, plan=plan), device, samples)
    for launch in plan.launches:
        definition = launch.static_definition
        given = _by_name(definition.inputs, launch.inputs, buffers)
        stored = _by_name(definition.stored, launch.outputs, buffers)
        results = {name: to_numpy(computed_part(definition, y)) for name, y in stored.items()}
        alone = Program.of(replace(definition, part=None))
        inputs = {name: to_numpy(x) for name, x in given.items()}
        if not agrees_up_to_rounding(results, partial(simulate, alone, inputs, device.where)):
            raise WrongAnswer(
                f"the kernel for {launch.label} is wrong on the samples; please report it"
            )
    if any(to_numpy(buffers[b]).tobytes() != got[y].tobytes() for y, b in plan.outputs.items()):
        raise WrongAnswer(
            "the network gives other bits than its kernels do one at a time, so the fault lies in "
            "how they overlap or share memory; please report it"
        )


def _by_name(
    tensors: Sequence[Tensor], names: Sequence[str], buffers: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    pairs = zip(tensors, names, strict=True)
    return {x.name: buffers[name].reshape(concrete(x.shape, {})) for x, name in pairs}
