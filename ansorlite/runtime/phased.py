"""Running a plan whose kernels compute sizes, repeat, or draw random numbers.

The GPU idles while the host goes from one phase to the next. So what passes between phases stays
at one address, and kernels write the numbers that the host waits for straight into its memory.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ansorlite.errors import Error
from ansorlite.ir.index import highest, product
from ansorlite.ir.phases import Phase, phases_of, run_phases
from ansorlite.ir.size_rules import CHECKED_SEED, SEEDS
from ansorlite.plan.plan import Plan, capacity
from ansorlite.runtime.archive import Package
from ansorlite.runtime.calling import check_target
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.memory import Workspace
from ansorlite.runtime.tensors import concrete, host_zeros, is_plain, is_ready, ready, torch_type
from ansorlite.runtime.weights import Weights

#: A buffer whose bound takes more is allocated at each run, at its true size.
_MOST_RESERVED_BYTES = 8 << 20
_number = partial(np.array, dtype=np.int64)


class _Mailbox:
    """One number in the host's memory, which a kernel writes."""

    def __init__(self, dtype: str, workspace: Workspace) -> None:
        self.memory = host_zeros(self, 1, torch_type(dtype), workspace.device.where)
        self._array, self._workspace = self.memory.numpy(), workspace

    def item(self) -> Any:
        self._workspace.wait()
        return self._array.item()


class PhasedEngine:
    """An engine for each phase. Between two of them the host waits for one number."""

    def __init__(
        self, package: Package, weights: Weights, workspace: Workspace, *, draws: bool
    ) -> None:
        """`draws` gives each run its own seed, from PyTorch's default generator."""
        plan = self._plan = package.plan
        phases, self._workspace = phases_of(plan, plan.launches), workspace
        self._draws = draws and plan.size_rules.seed is not None
        self._readings = {name for _, name in plan.size_rules.readings}
        self._types = {name: torch_type(plan.buffers[x].dtype) for name, x in plan.inputs.items()}
        with torch.inference_mode(False):
            mailboxes = {x: _Mailbox(plan.buffers[x].dtype, workspace) for x in _only_awaited(plan)}
            shared = {name: box.memory for name, box in mailboxes.items()}
            shared |= _reserve(plan, phases, workspace.device.where)
        self._mailboxes = [
            {name: box for name, box in mailboxes.items() if name in phase.fields["outputs"]}
            for phase in phases
        ]
        self._phases = [_without(phase, shared) for phase in phases]
        self.engines = [
            Engine(replace(package, plan=plan.in_phase(phase)), weights, workspace, shared=shared)
            for phase in self._phases
        ]
        #: The sizes that kernels computed in the last run, by their names.
        self.counted: dict[str, int] = {}

    def run_direct(self, inputs: Any, out: Any) -> dict[str, torch.Tensor] | None:
        """Like `run`; None unless it is given only tensors that kernels can use as they lie."""
        if out is not None or type(inputs) is not dict or not 0 < len(inputs) == len(self._types):
            return None
        where = self._workspace.device.where
        for name, dtype in self._types.items():
            if not (is_plain(x := inputs.get(name), dtype) and is_ready(x, where)):
                return None
        self._refuse_capture()
        for engine in self.engines:  # A loop's may not run this time.
            engine.faults.check(earlier=True)
        return self._run(inputs)

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        self._refuse_capture()
        where = self._workspace.device.where
        results = self._run(
            {x: v if x in self._readings else ready(v, where) for x, v in inputs.items()}
        )
        for name, target in out.items():
            check_target(name, target, results[name].shape, results[name].dtype)
            results[name] = target.copy_(results[name])
        return results

    def _refuse_capture(self) -> None:
        if self._workspace.device.capture is not None:
            raise Error("a model that waits for sizes or draws noise cannot be captured")

    def _run(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        seed = int(torch.randint(SEEDS, (), device="cpu")) if self._draws else CHECKED_SEED
        with self._workspace.lock:
            return run_phases(
                self._plan, self._phases, inputs, self._run_phase, _number, seed, self.counted
            )

    def _run_phase(
        self, number: int, inputs: Mapping[str, Any], presets: Mapping[str, int]
    ) -> dict[str, Any]:
        engine, out = self.engines[number], {}
        for name, value in presets.items() if self._plan.size_rules.branches else ():
            buffer, where = self._plan.buffers[name], self._workspace.device.where
            shape, dtype = concrete(buffer.shape, {}), torch_type(buffer.dtype)
            out[name] = torch.full(shape, value, dtype=dtype, device=where)
        if (results := engine.run_direct(inputs, out or None)) is None:
            tensors = {
                x: torch.from_numpy(v) if type(v) is np.ndarray else v for x, v in inputs.items()
            }
            results = engine.run(tensors, out)
        return results | self._mailboxes[number]


def _only_awaited(plan: Plan) -> set[str]:
    """The counts and loop conditions that kernels always write, and only the host reads."""
    rules = plan.size_rules
    if rules.branches or plan.calls_libraries:
        return set()
    used = {*plan.outputs.values(), *(x for launch in plan.launches for x in launch.inputs)}
    # A loop's condition before a pass and after it stand in for each other.
    groups = [*((name,) for _, name in rules.counts), *(loop[0] for loop in rules.loops)]
    return {name for group in groups if used.isdisjoint(group) for name in group}


def _reserve(plan: Plan, phases: Sequence[Phase], where: torch.device) -> dict[str, torch.Tensor]:
    """Flat memory for the small buffers that pass between phases, and that the host never sees."""
    rules = plan.size_rules
    seen = {*plan.outputs.values(), *rules.unless_written}
    seen.update(name for loop in rules.loops for pair in loop for name in pair)
    passed = {x: plan.buffers[x] for phase in phases for x in phase.fields["outputs"]}
    return {
        name: torch.zeros(highest(product(x.shape)), dtype=torch_type(x.dtype), device=where)
        for name, x in passed.items()
        if name not in seen and capacity(x) <= _MOST_RESERVED_BYTES
    }


def _without(phase: Phase, buffers: Container[str]) -> Phase:
    """The phase, without those buffers among its inputs and outputs."""
    ends = {
        side: {name: x for name, x in phase.fields[side].items() if x not in buffers}
        for side in ("inputs", "outputs")
    }
    return replace(phase, fields={**phase.fields, **ends})
