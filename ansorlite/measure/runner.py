"""The actor that owns a GPU: it checks and times kernels alone, and times whole networks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Bench, Measurement
from ansorlite.measure.timing import time_us
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.plan import Plan
from ansorlite.plan.target import Target
from ansorlite.runtime.device import Run, open_device
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.tensors import from_numpy

_ROUND_US = 1000  # Each timing of a network covers about this much.


class Runner:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._benches: OrderedDict[Definition, Bench] = OrderedDict()

    def start(self) -> None:
        self._device = open_device("cuda")
        if (name := torch.cuda.get_device_name()) != self._target.name:
            raise Error(f"the worker has a {name}, but tuning is for a {self._target.name}")

    def prepare(self, definition: Definition) -> None:
        """Compute the right answers. Benches make way for new ones when memory gets short."""
        if definition not in self._benches:
            free, total = torch.cuda.mem_get_info()
            while self._benches and torch.cuda.memory_allocated() > min(total // 3, free * 2):
                self._benches.popitem(last=False)
            self._benches[definition] = Bench(definition, self._device)
        self._benches.move_to_end(definition)

    def measure(
        self, definition: Definition, spec: KernelSpec, binary: Binary, cold: bool, thorough: bool
    ) -> Measurement:
        self.prepare(definition)
        return self._benches[definition].measure(
            spec, binary, self._flush if cold else None, thorough
        )

    @cached_property
    def _flush(self) -> Run:
        """Reading, not writing, leaves nothing in the cache that must be written back."""
        filler = torch.zeros(self._target.l2_bytes // 2, dtype=torch.int32, device="cuda")

        def flush() -> None:
            filler.max()

        return flush

    def load_network(self, plan: Plan, inputs: Mapping[str, np.ndarray[Any, Any]]) -> None:
        self._engine = Engine(plan, self._device, {})
        self._buffers = self._engine.views({})
        self._bound: dict[tuple[int, str], Run] = {}
        for name, buffer in plan.inputs.items():
            self._buffers[buffer].copy_(from_numpy(inputs[name]))

    def time_networks(
        self,
        versions: Sequence[Sequence[str]],
        kernels: Mapping[str, tuple[KernelSpec, Binary]],
        rounds: int,
    ) -> list[list[float]]:
        """Time versions of the network by turns. Each names one of `kernels` for every launch."""
        launches = self._engine.plan.launches
        for number, digest in {pair for version in versions for pair in enumerate(version)}:
            if (number, digest) not in self._bound:
                spec, binary = kernels[digest]
                launch = replace(launches[number], spec=spec)
                self._bound[number, digest] = self._engine.bind(launch, binary, self._buffers, {})
        graphs = [
            self._device.record([self._bound[pair] for pair in enumerate(version)])
            for version in versions
        ]
        warm_up = min(times[-1] for times in time_us(graphs, rounds=2))
        return time_us(graphs, rounds, repeats=max(round(_ROUND_US / warm_up), 1))
