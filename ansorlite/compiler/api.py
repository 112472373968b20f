"""Compiling a network, and looking at its tasks, without tuning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ansorlite.compiler.building import model_for
from ansorlite.compiler.division import divide
from ansorlite.compiler.machine import machine_for
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import open_network
from ansorlite.errors import Error, expect
from ansorlite.frontend.files import Source
from ansorlite.frontend.functions import Operators
from ansorlite.plan.log import Log, PathLike
from ansorlite.plan.target import DEFAULT_TARGET, named_target
from ansorlite.runtime.foreign import providers_for
from ansorlite.sketches.space import OwnRule, Space
from ansorlite.tasks.task import Task, tasks_of


def extract_tasks(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    operators: Operators | None = None,
) -> list[Task]:
    """The distinct fused subgraphs of a network, each weighted by how often it occurs."""
    opened = open_network(network, inputs, shapes, precision, outputs, keep_fp32, operators)
    return tasks_of(opened.program)


def space_of(task: Task, *, target: str = DEFAULT_TARGET, rules: Sequence[OwnRule] = ()) -> Space:
    """The schedules among which `auto_schedule` searches."""
    expect("task", task, Task, "a task from ansorlite.tasks")
    return Space(task.definition, named_target(target), rules=rules)


def compile(
    network: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    operators: Operators | None = None,
    fallback: str | None = None,
    providers: Sequence[str] | None = None,
    vendor: bool = False,
    log: PathLike | None = None,
    device: str | None = None,
    target: str | None = None,
) -> Model:
    """Compile with the best schedules that the log knows, and predicted ones for the rest."""
    if vendor and log is None:
        raise Error("cuBLAS and cuDNN are used only where a log shows that they won; give the log")
    machine = machine_for(device, target, untuned=log is None)
    others = providers_for(fallback, providers)
    opened = open_network(network, inputs, shapes, precision, outputs, keep_fp32, operators, others)
    if not (division := divide(opened, machine)).parts:
        return model_for(opened, machine, log, vendor)
    records = Log(log, must_exist=True, vendor=vendor)
    made = [model_for(part, machine, records) for part in division.tunable]
    return division.model(machine, records, made)
