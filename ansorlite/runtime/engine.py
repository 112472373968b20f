"""Running a plan: one arena for its buffers, packed weights, and a graph for each stretch."""

from __future__ import annotations

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.plan.kernel import Binary, Packing
from ansorlite.plan.plan import If, Launch, Plan, Step
from ansorlite.runtime.device import Device, Run, Scratch
from ansorlite.runtime.tensors import (
    concrete,
    from_numpy,
    packed,
    settled,
    symbol_sizes,
    torch_type,
)

_SHAPES_KEPT = 64


@dataclass(frozen=True)
class Instance:
    """The plan at one set of sizes."""

    buffers: Mapping[str, torch.Tensor]
    run: Run


class Engine:
    def __init__(self, plan: Plan, device: Device, binaries: Mapping[str, Binary]) -> None:
        self.plan, self.device, self._binaries = plan, device, binaries
        self._lock = threading.Lock()
        self._weights: dict[tuple[str, Packing | None], torch.Tensor] = {}
        self._instances: OrderedDict[object, Instance] = OrderedDict()
        self._last_stream: torch.cuda.Stream | None = None
        self._scratch = Scratch(device.where)
        try:
            with torch.inference_mode(False):
                self._arena = torch.zeros(plan.arena_bytes, dtype=torch.uint8, device=device.where)
        except RuntimeError as error:
            raise Error(
                f"cannot allocate the model's {plan.arena_bytes:,} bytes: {error}"
            ) from error

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Results are copies, into `out` where it has a tensor for them."""
        with self._lock:
            self._follow_last_run()
            instance = self.instance({name: tensor.shape for name, tensor in inputs.items()})
            results = {name: instance.buffers[b] for name, b in self.plan.outputs.items()}
            for name, target in out.items():
                if target.shape != results[name].shape:
                    wanted, given = list(results[name].shape), list(target.shape)
                    raise Error(f"the array for {name!r} must have the shape {wanted}, not {given}")
            for name, buffer in self.plan.inputs.items():
                instance.buffers[buffer].copy_(inputs[name])
            instance.run()
            return {
                name: out[name].copy_(result) if name in out else result.clone()
                for name, result in results.items()
            }

    def instance(self, shapes: Mapping[str, Sequence[int]]) -> Instance:
        key = tuple(tuple(shapes[name]) for name in self.plan.inputs)
        if key not in self._instances:
            with torch.inference_mode(False):
                sizes = self.sizes(shapes)
                buffers = self.views(sizes)
                self._instances[key] = Instance(
                    buffers, self._tree(self.plan.steps, buffers, sizes)
                )
            if len(self._instances) > _SHAPES_KEPT:
                self._instances.popitem(last=False)
        self._instances.move_to_end(key)
        return self._instances[key]

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        declared = {name: self.plan.buffers[b].shape for name, b in self.plan.inputs.items()}
        return symbol_sizes(declared, shapes)

    def views(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        views = {}
        for name, start in self.plan.offsets.items():
            buffer = self.plan.buffers[name]
            shape = concrete(buffer.shape, sizes)
            end = start + math.prod(shape) * dtypes.ITEMSIZE[buffer.dtype]
            views[name] = self._arena[start:end].view(torch_type(buffer.dtype)).view(shape)
        return views

    def bind(
        self,
        launch: Launch,
        binary: Binary | None,
        buffers: Mapping[str, torch.Tensor],
        sizes: Mapping[str, int],
    ) -> Run:
        tensors = [
            self._weight(name, packing) if name in self.plan.constants else buffers[name]
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        tensors += [buffers[name] for name in launch.outputs]
        return self.device.bind(launch.spec, binary, tensors, sizes, self._scratch)

    def _weight(self, name: str, packing: Packing | None) -> torch.Tensor:
        if (name, packing) not in self._weights:
            weight = from_numpy(self.plan.constants[name]).to(self.device.where)
            self._weights[name, packing] = settled(packed(weight, packing))
        return self._weights[name, packing]

    def _tree(
        self, steps: Sequence[Step], buffers: Mapping[str, torch.Tensor], sizes: Mapping[str, int]
    ) -> Run:
        def branch(step: If) -> Run:
            arms = [self._tree(arm, buffers, sizes) for arm in (step.otherwise, step.then)]
            return lambda: arms[bool(buffers[step.condition].item())]()

        runs: list[Run] = []
        for straight, group in itertools.groupby(steps, key=lambda step: isinstance(step, Launch)):
            stretch = [
                branch(step)
                if isinstance(step, If)
                else self.bind(step, self._binaries.get(step.spec.digest), buffers, sizes)
                for step in group
            ]
            runs += [self.device.record(stretch)] if straight else stretch

        def run_all() -> None:
            for run in runs:
                run()

        return runs[0] if len(runs) == 1 else run_all

    def _follow_last_run(self) -> None:
        """Runs share the arena, so one on another stream waits for the one before."""
        last = self._last_stream
        if not self._arena.is_cuda or (last is not None and last.cuda_stream == self.device.stream):
            return
        if not torch.cuda.is_current_stream_capturing():
            self._last_stream = torch.cuda.current_stream(self.device.where)
            if last is not None:
                self._last_stream.wait_stream(last)
