"""A recurrence is one kernel, with an output for each of its states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ansorlite.ir.definition import Definition, canonical, inliner, redirect_loads
from ansorlite.ir.expr import Expr
from ansorlite.ir.index import constant_part
from ansorlite.ir.recurrence import Earlier
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor, compute


def earlier_in(group: Sequence[Tensor]) -> list[Earlier]:
    """What stands for each state in the stages of one recurrence."""
    found = {x for stage in group for x in stage.sources if isinstance(x, Earlier)}
    return sorted(found, key=lambda x: x.number)


def state_number(reader: Tensor) -> int:
    """Which state a direct reader of a recurrence takes."""
    (load,) = loads_in(reader.body)
    return constant_part(load.indices[0])


def with_output_for_each_state(
    stacked: Definition, order: Sequence[int], slots: Sequence[int]
) -> Definition:
    """The recurrent form of a definition whose output has all states, with dimensions in `order`.

    Its inputs at `slots` are those states. Only reductions remain stages of their own, so that
    the outputs share them and the reference has few stages to take through each step.
    """
    (every,), earlier = stacked.outputs, [stacked.inputs[slot] for slot in slots]
    copies: dict[Tensor, Tensor] = {}
    inline = inliner(stage for stage in stacked.stages if not stage.reductions)
    for stage in (stage for stage in stacked.stages if stage.reductions and stage is not every):
        copies[stage] = replace(stage, body=_reading(inline(stage.body), copies))

    def state(number: int, like: Tensor) -> Tensor:
        made = compute(like.shape, lambda *i: every.at([(number, *i)[dim] for dim in order]))
        return replace(made, dtype=like.dtype, body=_reading(inline(made.body), copies))

    outputs = [state(number, x) for number, x in enumerate(earlier)]
    inputs = [x for x in stacked.inputs if x not in earlier]
    return canonical(inputs, outputs, stacked.precision, earlier=earlier)


def _reading(body: Expr, copies: Mapping[Tensor, Tensor]) -> Any:
    return redirect_loads(body, {x.tensor: x.tensor for x in loads_in(body)} | dict(copies))
