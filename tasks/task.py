"""A task: one definition to find a kernel for, and how much it matters."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ansorlite.errors import Error, expect
from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.expr import FALSE, inside
from ansorlite.ir.formula import formula
from ansorlite.ir.graph import Program
from ansorlite.ir.index import lone_atom
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor

_MOST_STAGES = 64


@dataclass(frozen=True, repr=False)
class Task:
    definition: Definition
    name: str
    #: How many times its network calls it.
    weight: int = 1
    #: The call of a registered workload that made it, in JSON.
    workload: str = field(default="", compare=False)

    @property
    def key(self) -> str:
        return self.definition.key

    @property
    def flops(self) -> int:
        return self.definition.flops

    def __repr__(self) -> str:
        return f"Task({self.name!r}, weight={self.weight}, flops={self.flops:,})"

    def _repr_html_(self) -> str:
        title, formulas = html.escape(repr(self)), html.escape(str(self.definition))
        return f"<p><b>{title}</b></p><pre>{formulas}</pre>"


def define(
    inputs: Sequence[Tensor],
    outputs: Tensor | Sequence[Tensor],
    *,
    name: str = "custom",
    precision: str | None = None,
) -> Task:
    """The task of computing `outputs` from `inputs`, the placeholders, in a single kernel."""
    expect("inputs", inputs, Sequence, "a list of placeholders")
    results = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    if not all(isinstance(tensor, Tensor) for tensor in [*inputs, *results]):
        raise Error("the inputs and outputs of a task are tensors from ansorlite.define")
    definition = canonical(inputs, results, precision)
    if len(definition.stages) > _MOST_STAGES:
        raise Error(
            f"{len(definition.stages)} stages are too many for a kernel; {_MOST_STAGES} fit"
        )
    for load in loads_in(*(stage.body for stage in definition.stages)):
        if inside(load.indices, load.tensor.shape) is FALSE:
            raise Error(f"{formula(load)} is outside {load.tensor!r}; indices do not wrap around")
    if len({symbol.name for symbol in definition.symbols}) < len(definition.symbols):
        raise Error("two symbols have one name but different ranges")
    given = {lone_atom(extent) for x in inputs for extent in x.shape}
    if hidden := [symbol.name for symbol in definition.symbols if symbol not in given]:
        raise Error(f"each symbol must be the whole of an input's dimension; {hidden} are not")
    return Task(definition, name)


def optional_tasks(program: Program) -> list[Task]:
    """The tasks that only its alternatives have."""
    offered = tasks_of(replace(program, calls=program.offered_calls))
    return [task for task in offered if task.definition not in program.weights]


def tasks_of(program: Program) -> list[Task]:
    """The distinct tasks of a network, in the order of their first calls."""
    labels = {call.definition: call.label for call in reversed(program.calls)}
    return [Task(d, labels[d], weight) for d, weight in program.weights.items()]
