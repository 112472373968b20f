"""Choosing the kind of model that a network needs, and building it without tuning."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache, partial

from ansorlite.compiler.assembly import assemble, plan_of, spaces_of
from ansorlite.compiler.choosing import choose
from ansorlite.compiler.composite import OpenModel, Shapes
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import Network, Unranged
from ansorlite.compiler.staged import StagedModel
from ansorlite.compiler.untuned import first_choice, unless_it_spills
from ansorlite.cost_model.model import CostModel
from ansorlite.errors import Error
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer, wanted_outputs
from ansorlite.frontend.source import Port
from ansorlite.ir.graph import Program
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.plan import Plan
from ansorlite.plan.target import Target
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build_all
from ansorlite.runtime.tensors import Array


def model_for(
    network: Network, machine: Machine, log: PathLike | Log | None, vendor: bool = False
) -> Model:
    """With one set of kernels if that can serve every input. Else it compiles as it runs."""
    names, types = wanted_outputs(network.model, network.outputs), network.types
    cause = None if network.is_open else _obstacle(network)
    is_whole = not network.is_open and cause is None
    if not isinstance(records := log, Log):
        tasks = network.program.task_keys if is_whole else None
        records = Log(records, must_exist=True, vendor=vendor, tasks=tasks)
    if is_whole:
        return compiled(network, machine, records)
    if network.is_open:
        return OpenModel(types, names, specialiser(network.sized, machine, records))
    if network.has_ranges:
        warnings.warn(f"each new size will be compiled when it is run, since {cause}", stacklevel=3)
        return OpenModel(types, names, specialiser(network.fixed, machine, records))
    importer = Importer(network.model, network.ports, network.outputs, None, network.operators)

    def stretch_after(answers: tuple[Array, ...]) -> Model:
        return _built(network.extracted(importer.graph(answers)), machine, records)

    return StagedModel(types, names, machine, stretch_after)


def _obstacle(network: Network) -> Error | None:
    try:
        _ = network.program
    except (Undecided, Unranged) as error:
        return error
    return None


def specialiser(
    narrowed: Callable[[Shapes], Network], machine: Machine, log: Log
) -> Callable[[Shapes], Model]:
    models: dict[tuple[Port, ...], Model] = {}

    def specialised(shapes: Shapes) -> Model:
        network = narrowed(shapes)
        if (key := tuple(network.ports)) not in models:
            models[key] = model_for(network, machine, log)
        return models[key]

    return specialised


def compiled(network: Network, machine: Machine, log: Log) -> Model:
    return _built(network.program, machine, log)


def _built(program: Program, machine: Machine, log: Log) -> Model:
    if log.path and not any(log.trials.get(definition.key) for definition in program.weights):
        warnings.warn(
            f"{log.path} has no record of this network at these shapes and this precision; "
            "it gets untuned schedules",
            stacklevel=3,
        )
    plan = planned(program, machine.target, log, builds=machine.has_gpu)
    return Model(assemble(plan, machine, log) if machine.has_gpu else Package(plan, {}), machine)


def planned(program: Program, target: Target, log: Log, *, builds: bool = True) -> Plan:
    """If it `builds`, the kernels are in the cache afterwards, and guesses that spill are gone."""
    guess = cache(partial(first_choice, CostModel.on(target), log))
    choice = partial(choose, log, program, spaces_of(program, target), target)
    chosen = choice(guess)
    if builds:
        build_all((candidate.spec for candidate in chosen.candidates), target.arch)
        chosen = choice(lambda space: unless_it_spills(guess(space), space))
    return plan_of(program, target, *chosen)
