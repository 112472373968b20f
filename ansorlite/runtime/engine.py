"""Running a plan on the caller's own tensors, as one CUDA graph for each set of sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ansorlite.ir.index import strides
from ansorlite.runtime.archive import Package
from ansorlite.runtime.calling import check_target
from ansorlite.runtime.device import CallerTensor, Work
from ansorlite.runtime.index_faults import IndexFaults
from ansorlite.runtime.memory import Memory, Workspace
from ansorlite.runtime.sizes import symbol_sizes
from ansorlite.runtime.tensors import concrete, is_plain, is_ready, torch_type
from ansorlite.runtime.weights import Weights

_SHAPES_KEPT = 64


@dataclass(frozen=True)
class _Output:
    name: str
    caller: CallerTensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Allocating through a tensor of the right kind takes half as long as `torch.empty`.
    allocate: Callable[[], torch.Tensor]


@dataclass
class _Instance:
    """The plan at one set of sizes."""

    sizes: Mapping[str, int]
    outputs: Sequence[_Output]
    run: Work | None = None


class Engine:
    def __init__(self, package: Package, weights: Weights, workspace: Workspace) -> None:
        plan = self._plan = package.plan
        self._binaries, self._workspace, self._device = (
            package.binaries,
            workspace,
            workspace.device,
        )
        self._instances: OrderedDict[object, _Instance] = OrderedDict()
        self._memory = Memory(weights, workspace)
        with torch.inference_mode(False):
            self.faults = IndexFaults(plan.launches, self._device.where)
        self._checks_indices = any(launch.spec.fault_flags for launch in plan.launches)
        self._inputs = [
            (name, self._memory.caller_tensors[buffer], torch_type(plan.buffers[buffer].dtype))
            for name, buffer in plan.inputs.items()
        ]

    def takes(self, inputs: Any) -> bool:
        """Whether these are the model's inputs, as tensors that kernels can use as they lie."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            return False
        for name, _, dtype in self._inputs:
            if not is_plain(x := inputs.get(name), dtype) or not is_ready(x, self._device.where):
                return False
        return True

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Inputs must be `ready`. Results are fresh tensors, or those that `out` has for them."""
        shapes, results, workspace = [], {}, self._workspace
        with workspace.lock:
            if self._checks_indices:
                self.faults.check(earlier=True)
            if self._device.stream != workspace.stream:
                workspace.follow_last_run()
            try:
                for name, caller, _ in self._inputs:
                    caller.attach(inputs[name])
                    shapes.append(inputs[name].shape)
                instance = self._instance(tuple(shapes))
                for y in instance.outputs:
                    is_direct = y.name in out and self._can_write(out[y.name], y)
                    result = results[y.name] = out[y.name] if is_direct else y.allocate()
                    y.caller.attach(result)
                if instance.run is None:
                    with torch.inference_mode(False):
                        instance.run = self._record(instance.sizes)
                instance.run()
                if self._checks_indices and self._device.where.type == "cpu":
                    self.faults.check()
            finally:
                for caller in self._memory.caller_tensors.values():
                    caller.tensor = None
        for name in out:
            if results[name] is out[name]:
                torch.autograd.graph.increment_version(out[name])
            else:
                results[name] = out[name].copy_(results[name])
        return results

    def _instance(self, shapes: tuple[Sequence[int], ...]) -> _Instance:
        if (instance := self._instances.get(shapes)) is not None:
            self._instances.move_to_end(shapes)
            return instance
        plan, outputs = self._plan, []
        declared = {name: plan.buffers[buffer].shape for name, buffer in plan.inputs.items()}
        sizes = symbol_sizes(declared, dict(zip(declared, shapes, strict=True)))
        for name, buffer in plan.outputs.items():
            shape, dtype = concrete(plan.buffers[buffer].shape, sizes), plan.buffers[buffer].dtype
            kind = torch.empty(0, dtype=torch_type(dtype), device=self._device.where)
            allocate = partial(kind.new_empty_strided, shape, concrete(strides(shape), {}))
            outputs.append(
                _Output(name, self._memory.caller_tensors[buffer], shape, kind.dtype, allocate)
            )
        if len(self._instances) == _SHAPES_KEPT:
            self._instances.popitem(last=False)
        return self._instances.setdefault(shapes, _Instance(sizes, outputs))

    def _can_write(self, target: torch.Tensor, output: _Output) -> bool:
        """Whether kernels can use the caller's array, which must not overlap what else they use."""
        check_target(output.name, target, output.shape, output.dtype)
        start = target.data_ptr()
        return is_ready(target, self._device.where) and not any(
            caller.tensor is not None
            and -caller.tensor.nbytes < caller.address - start < target.nbytes
            for caller in self._memory.caller_tensors.values()
        )

    def _record(self, sizes: Mapping[str, int]) -> Work:
        plan = self._plan
        self._workspace.make_room(plan)
        running = [
            pair for pair in zip(plan.launches, plan.slots, strict=True) if pair[0].runs_at(sizes)
        ]
        bound = [
            self._memory.bind(
                plan,
                x,
                self._binaries.get(x.spec.digest),
                sizes,
                slot.track,
                self.faults.flags_of(x),
            )
            for x, slot in running
        ]
        return self._device.record(bound, [slot for _, slot in running]) if bound else lambda: None
