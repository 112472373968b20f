"""Running a plan whose kernels compute sizes, repeat, or draw random numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ansorlite.errors import Error
from ansorlite.ir.phases import phases_of, run_phases
from ansorlite.ir.size_rules import CHECKED_SEED, SEEDS
from ansorlite.runtime.archive import Package
from ansorlite.runtime.calling import check_target
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.memory import Workspace
from ansorlite.runtime.tensors import concrete, ready, torch_type
from ansorlite.runtime.weights import Weights


class PhasedEngine:
    """An engine for each phase. Between two of them the host waits for one number."""

    def __init__(
        self, package: Package, weights: Weights, workspace: Workspace, *, draws: bool
    ) -> None:
        """`draws` gives each run its own seed, from PyTorch's default generator."""
        plan = self._plan = package.plan
        self._phases, self._workspace = phases_of(plan, plan.launches), workspace
        self._draws = draws and plan.size_rules.seed is not None
        plans = map(plan.in_phase, self._phases)
        self.engines = [Engine(replace(package, plan=own), weights, workspace) for own in plans]

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        device = self._workspace.device
        if device.capture is not None:
            raise Error("a model that waits for sizes or draws noise cannot be captured")
        read = {name for _, name in self._plan.size_rules.readings}
        given = {x: v if x in read else ready(v, device.where) for x, v in inputs.items()}
        seed = int(torch.randint(SEEDS, (), device="cpu")) if self._draws else CHECKED_SEED
        with self._workspace.lock:
            results = run_phases(self._plan, self._phases, given, self._run_phase, _number, seed)
        for name, target in out.items():
            check_target(name, target, results[name].shape, results[name].dtype)
            results[name] = target.copy_(results[name])
        return results

    def _run_phase(
        self, number: int, inputs: Mapping[str, Any], presets: Mapping[str, int]
    ) -> dict[str, torch.Tensor]:
        out = {}
        for name, value in presets.items() if self._plan.size_rules.branches else ():
            buffer, where = self._plan.buffers[name], self._workspace.device.where
            shape, dtype = concrete(buffer.shape, {}), torch_type(buffer.dtype)
            out[name] = torch.full(shape, value, dtype=dtype, device=where)
        return self.engines[number].run(inputs, out)


def _number(value: int) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.int64, device="cpu")
