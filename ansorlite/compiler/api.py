"""Compiling a network without tuning it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ansorlite.compiler.assembly import assemble, plan_of, spaces_of
from ansorlite.compiler.choosing import choose
from ansorlite.compiler.machine import Machine, machine_for
from ansorlite.compiler.model import Model, OpenModel
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.staged import StagedModel
from ansorlite.compiler.untuned import first_choice
from ansorlite.cost_model.model import CostModel
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer
from ansorlite.frontend.source import Source
from ansorlite.ir.graph import Program
from ansorlite.plan.log import Log, PathLike
from ansorlite.runtime.archive import Package
from ansorlite.runtime.tensors import Array
from ansorlite.tasks.task import Task, tasks_of


def extract_tasks(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
) -> list[Task]:
    """The distinct fused subgraphs of a network, each weighted by how often it occurs."""
    return tasks_of(open_network(network, inputs, shapes, precision, outputs, keep_fp32).program)


def compile(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    log: PathLike | None = None,
    device: str | None = None,
    target: str | None = None,
) -> Model:
    """Compile with the best schedules that the log knows, and predicted ones for the rest."""
    machine = machine_for(device, target, untuned=log is None)
    opened = open_network(network, inputs, shapes, precision, outputs, keep_fp32)
    is_fixed = not opened.is_open and not _depends_on_values(opened)
    records = Log(log, must_exist=True, tasks=opened.program.task_keys if is_fixed else None)
    if is_fixed:
        return compiled(opened, machine, records)
    names = [y.name for y in opened.model.graph.output if outputs is None or y.name in outputs]

    def specialised(sized: Network) -> Model:
        if not _depends_on_values(sized):
            return compiled(sized, machine, records)
        importer = Importer(sized.model, sized.ports, sized.outputs)

        def stretch_after(answers: tuple[Array, ...]) -> Model:
            return _built(sized.extracted(importer.graph(answers)), machine, records)

        return StagedModel(sized.types, names, machine, stretch_after)

    if not opened.is_open:
        return specialised(opened)
    return OpenModel(opened.types, names, lambda sizes: specialised(opened.sized(sizes)))


def _depends_on_values(network: Network) -> bool:
    try:
        _ = network.program
    except Undecided:
        return True
    return False


def compiled(network: Network, machine: Machine, log: Log) -> Model:
    return _built(network.program, machine, log)


def _built(program: Program, machine: Machine, log: Log) -> Model:
    target = machine.target
    if log.path and not any(log.trials.get(definition.key) for definition in program.weights):
        warnings.warn(
            f"{log.path} has no record of this network at these shapes and this precision; "
            "it gets untuned schedules",
            stacklevel=3,
        )
    guess = partial(first_choice, CostModel.on(target), log)
    chosen = choose(log, program, spaces_of(program, target), target, guess)
    plan = plan_of(program, target, *chosen)
    return Model(assemble(plan, machine, log) if machine.has_gpu else Package(plan, {}), machine)
