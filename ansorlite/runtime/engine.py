"""Running a plan on the caller's own tensors, with a graph for each straight stretch."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ansorlite.errors import Error
from ansorlite.ir.index import strides
from ansorlite.plan.kernel import Binary
from ansorlite.plan.plan import If, Launch, Plan, Step
from ansorlite.runtime.device import Device, Port, Run, in_turn, resolved
from ansorlite.runtime.memory import Memory
from ansorlite.runtime.tensors import concrete, is_plain, is_ready, symbol_sizes, torch_type

_SHAPES_KEPT = 64


@dataclass(frozen=True)
class _Output:
    name: str
    port: Port
    shape: tuple[int, ...]
    #: Allocating through a tensor of the right kind takes half as long as `torch.empty`.
    allocate: Callable[[], torch.Tensor]


@dataclass
class _Instance:
    """The plan at one set of sizes."""

    sizes: Mapping[str, int]
    outputs: Sequence[_Output]
    run: Run | None = None


class Engine:
    def __init__(self, plan: Plan, device: Device, binaries: Mapping[str, Binary]) -> None:
        self._plan, self._device, self._binaries = plan, device, binaries
        self._lock = threading.Lock()
        self._instances: OrderedDict[object, _Instance] = OrderedDict()
        self._last_stream: torch.cuda.Stream | None = None
        self._last_handle = device.stream if device.where.type == "cpu" else None
        with torch.inference_mode(False):
            self._memory = Memory(plan.constants, device)
            self._memory.make_room(plan)
        self._inputs = [
            (name, self._memory.ports[buffer], torch_type(plan.buffers[buffer].dtype))
            for name, buffer in plan.inputs.items()
        ]
        self._follow_last_run()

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
        shapes, results = [], {}
        with self._lock:
            if self._device.stream != self._last_handle:
                self._follow_last_run()
            try:
                for name, port, _ in self._inputs:
                    port.attach(inputs[name])
                    shapes.append(inputs[name].shape)
                instance = self._instance(tuple(shapes))
                for y in instance.outputs:
                    is_direct = y.name in out and self._can_write(out[y.name], y)
                    result = results[y.name] = out[y.name] if is_direct else y.allocate()
                    y.port.attach(result)
                if instance.run is None:
                    with torch.inference_mode(False):
                        instance.run = self._tree(self._plan.steps, instance.sizes)
                instance.run()
            finally:
                for port in self._memory.ports.values():
                    port.tensor = None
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
            outputs.append(_Output(name, self._memory.ports[buffer], shape, allocate))
        if len(self._instances) == _SHAPES_KEPT:
            self._instances.popitem(last=False)
        return self._instances.setdefault(shapes, _Instance(sizes, outputs))

    def _can_write(self, target: torch.Tensor, output: _Output) -> bool:
        """Whether kernels can use the caller's array, which must not overlap what else they use."""
        if target.shape != output.shape:
            raise Error(
                f"the array for {output.name!r} must have the shape {list(output.shape)}, "
                f"not {list(target.shape)}"
            )
        start = target.data_ptr()
        return is_ready(target, self._device.where) and not any(
            port.tensor is not None and -port.tensor.nbytes < port.address - start < target.nbytes
            for port in self._memory.ports.values()
        )

    def _tree(self, steps: Sequence[Step], sizes: Mapping[str, int]) -> Run:
        plan, memory = self._plan, self._memory

        def branch(step: If) -> Run:
            arms = [self._tree(arm, sizes) for arm in (step.otherwise, step.then)]
            condition = memory.buffer(plan, step.condition, sizes)
            return lambda: arms[bool(resolved(condition).item())]()

        def stretch(launches: Sequence[Launch]) -> Run:
            slots = plan.slots[: len(launches)]  # A plan with several stretches has one track.
            bound = [
                memory.bind(plan, x, self._binaries.get(x.spec.digest), sizes, slot.track)
                for x, slot in zip(launches, slots, strict=True)
            ]
            return self._device.record(bound, slots)

        runs: list[Run] = []
        for _, group in itertools.groupby(steps, key=type):
            alike = list(group)
            runs += [branch(step) for step in alike if isinstance(step, If)]
            if launches := [x for x in alike if isinstance(x, Launch) and x.runs_at(sizes)]:
                runs.append(stretch(launches))
        return in_turn(runs)

    def _follow_last_run(self) -> None:
        """Runs share the arena, so one on another stream waits for the one before."""
        if self._device.where.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            last, now = self._last_stream, torch.cuda.current_stream(self._device.where)
            if last is not None:
                now.wait_stream(last)
            self._last_stream, self._last_handle = now, now.cuda_stream
