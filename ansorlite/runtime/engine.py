"""Running a plan on the caller's own tensors, with a graph for each straight stretch."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ansorlite.errors import Error
from ansorlite.plan.kernel import Binary
from ansorlite.plan.plan import If, Launch, Plan, Step
from ansorlite.runtime.device import Device, Run, resolved
from ansorlite.runtime.memory import Memory
from ansorlite.runtime.tensors import concrete, is_ready, ready, symbol_sizes, torch_type

_SHAPES_KEPT = 64


@dataclass
class _Instance:
    """The plan at one set of sizes."""

    sizes: Mapping[str, int]
    #: The shape and the strides of each output.
    results: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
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
        # Allocating through a tensor of the right kind takes half as long as `torch.empty`.
        self._kinds = {
            name: torch.empty(0, dtype=torch_type(plan.buffers[buffer].dtype), device=device.where)
            for name, buffer in plan.outputs.items()
        }
        for buffer in plan.inputs.values():
            self._memory.ports[buffer].is_input = True
        self._follow_last_run()

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Results are fresh tensors, or those that `out` has for them."""
        where, ports = self._device.where, self._memory.ports
        with self._lock:
            if self._device.stream != self._last_handle:
                self._follow_last_run()
            instance = self._instance(inputs)
            given = {}
            for name, buffer in self._plan.inputs.items():
                given[buffer] = ready(inputs[name], where)
            results = self._results(instance, given, out)
            for buffer, tensor in given.items():
                ports[buffer].attach(tensor)
            try:
                if instance.run is None:
                    with torch.inference_mode(False):
                        instance.run = self._tree(self._plan.steps, instance.sizes)
                instance.run()
            finally:
                for port in ports.values():
                    port.tensor = None
        for name, target in out.items():
            if results[name] is target:
                torch.autograd.graph.increment_version(target)
            else:
                results[name] = target.copy_(results[name])
        return results

    def _instance(self, inputs: Mapping[str, torch.Tensor]) -> _Instance:
        plan = self._plan
        key = tuple([inputs[name].shape for name in plan.inputs])
        if (instance := self._instances.get(key)) is not None:
            self._instances.move_to_end(key)
            return instance
        declared = {name: plan.buffers[buffer].shape for name, buffer in plan.inputs.items()}
        sizes = symbol_sizes(declared, dict(zip(declared, key, strict=True)))
        shapes = {name: concrete(plan.buffers[b].shape, sizes) for name, b in plan.outputs.items()}
        results = {name: (s, torch.empty(s, device="meta").stride()) for name, s in shapes.items()}
        if len(self._instances) == _SHAPES_KEPT:
            self._instances.popitem(last=False)
        return self._instances.setdefault(key, _Instance(sizes, results))

    def _results(
        self, instance: _Instance, given: dict[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The tensors that the kernels will write, which are also added to `given`."""
        where, results = self._device.where, {}
        for name, (shape, strides) in instance.results.items():
            target = out.get(name)
            if target is not None and target.shape != shape:
                raise Error(
                    f"the array for {name!r} must have the shape {list(shape)}, "
                    f"not {list(target.shape)}"
                )
            if target is None or not is_ready(target, where) or _overlaps(target, given.values()):
                target = self._kinds[name].new_empty_strided(shape, strides)
            results[name] = given[self._plan.outputs[name]] = target
        return results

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
            if launches := [step for step in alike if isinstance(step, Launch)]:
                runs.append(stretch(launches))

        def run_all() -> None:
            for run in runs:
                run()

        return runs[0] if len(runs) == 1 else run_all

    def _follow_last_run(self) -> None:
        """Runs share the arena, so one on another stream waits for the one before."""
        if self._device.where.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            last, now = self._last_stream, torch.cuda.current_stream(self._device.where)
            if last is not None:
                now.wait_stream(last)
            self._last_stream, self._last_handle = now, now.cuda_stream


def _overlaps(tensor: torch.Tensor, others: Iterable[torch.Tensor]) -> bool:
    start = tensor.data_ptr()
    return any(-other.nbytes < other.data_ptr() - start < tensor.nbytes for other in others)
