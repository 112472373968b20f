"""The actor that owns a GPU: it checks and times kernels alone, and times whole networks."""

from __future__ import annotations

import gc
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

import torch

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import STRAY, Bench, Measurement
from ansorlite.measure.isolation import load_libraries
from ansorlite.measure.timing import affordable_rounds, paced_us, time_us
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.plan import Plan
from ansorlite.plan.target import Target
from ansorlite.runtime.device import Work
from ansorlite.runtime.frame import Frame
from ansorlite.runtime.machine import open_device
from ansorlite.runtime.memory import Memory, Workspace
from ansorlite.runtime.tensors import (
    Array,
    concrete,
    corner,
    from_numpy,
    ready,
    to_numpy,
    torch_type,
)
from ansorlite.runtime.weights import Weights

if TYPE_CHECKING:
    from ansorlite.runtime.gpu import Gpu

_ROUND_US = 1000  # Each timing of a network covers about this much.
_LEAST_PACED = 4


class GpuWorker:
    """A Ray actor with one GPU, and a `Bench` for each task that it has lately measured."""

    def __init__(self, wanted: str | None) -> None:
        """`wanted` is the name of the only model of GPU that it may work on."""
        self._wanted = wanted
        self._weights_key: str | None = None
        self._benches: OrderedDict[Definition, Bench] = OrderedDict()

    def start(self) -> Target:
        self._device = open_device("cuda")
        card = self._target = cast("Gpu", self._device).target
        if self._wanted not in (None, card.name):
            raise Error(f"the worker has a {card.name}, but tuning is for a {self._wanted}")
        load_libraries(self._device.where)
        gc.freeze()  # Or each full collection would walk all of torch's objects.
        return card

    def prepare(self, definition: Definition) -> None:
        """Compute the right answers. Benches make way for new ones when memory gets short."""
        if definition not in self._benches:
            free, total = torch.cuda.mem_get_info()
            while self._benches and torch.cuda.memory_allocated() > min(total // 3, free * 2):
                self._benches.popitem(last=False)
            self._benches[definition] = Bench(definition, self._device)
        self._benches.move_to_end(definition)

    def measure(
        self, definition: Definition, spec: KernelSpec, binary: Binary, cold: str, thorough: bool
    ) -> Measurement:
        self.prepare(definition)
        flush = None if cold == "nothing" else self._flush
        result = self._benches[definition].measure(spec, binary, flush, thorough, cold != "inputs")
        if result.message.endswith(STRAY):  # It may have hit any task's right answers too.
            self._benches.clear()
        return result

    @cached_property
    def _flush(self) -> Work:
        """Reading, not writing, leaves nothing in the cache that must be written back."""
        filler = torch.zeros(self._target.l2_bytes // 2, dtype=torch.int32, device="cuda")

        def flush() -> None:
            filler.max()

        return flush

    def load_network(
        self,
        plan: Plan,
        inputs: Mapping[str, Array],
        weights_key: str,
        constants: Mapping[str, Array],
    ) -> None:
        """The weights, `constants`, stay on the GPU for as long as `weights_key` is the same.

        A cache that `inputs` lacks is filled with random values.
        """
        where = self._device.where
        if weights_key != self._weights_key:
            self._weights, self._weights_key = Weights(constants, where), weights_key
        self._memory = Memory(self._weights, Workspace(self._device))
        self._bound: dict[object, Work] = {}
        tensors = self._memory.fixed
        tensors |= {plan.inputs[name]: ready(from_numpy(x), where) for name, x in inputs.items()}
        for name in set(plan.outputs.values()) - {cache.output for cache in plan.caches.values()}:
            shape, dtype = concrete(plan.buffers[name].shape, {}), plan.buffers[name].dtype
            tensors[name] = torch.empty(shape, dtype=torch_type(dtype), device=where)
        self._fill_caches(plan)

    def _fill_caches(self, plan: Plan) -> None:
        """Timed runs update the caches in place, as a session does, and so need no copies."""
        generator = torch.Generator(self._device.where).manual_seed(0)
        for name, cache in plan.caches.items():
            holder = self._memory.holder(plan, name)
            if (past := self._memory.fixed.get(cache.input)) is not None:
                corner(holder, past.shape).copy_(past)
            elif holder.is_floating_point():
                holder.normal_(generator=generator)

    def _graph(self, plan: Plan, binaries: Mapping[str, Binary]) -> Work:
        runs, memory = [], self._memory
        for launch, slot in zip(plan.launches, plan.slots, strict=True):
            digest, names = launch.spec.digest, launch.inputs + launch.outputs
            places = memory.workspace.arena.data_ptr(), *map(plan.offsets.get, names)
            if (key := (digest, names, places, slot.track, launch.flags)) not in self._bound:
                self._bound[key] = memory.bind(plan, launch, binaries[digest], Frame(), slot.track)
            runs.append(self._bound[key])
        return self._device.record(runs, plan.slots)

    def run_network(self, plan: Plan, binaries: Mapping[str, Binary]) -> dict[str, Array]:
        """The outputs of a version of the loaded network."""
        self._memory.workspace.make_room(plan)
        self._fill_caches(plan)
        self._graph(plan, binaries)()
        tensors = dict(self._memory.fixed)
        for holder, cache in plan.caches.items():
            present = plan.buffers[cache.output]
            held = corner(tensors[holder], concrete(present.shape, {}))
            tensors[cache.output] = held.to(torch_type(present.dtype))
        return {name: to_numpy(tensors[buffer]) for name, buffer in plan.outputs.items()}

    def time_networks(
        self, versions: Sequence[Plan], binaries: Mapping[str, Binary], rounds: int
    ) -> list[list[float]]:
        """Time versions of the loaded network by turns. They need not carry its weights."""
        for plan in versions:
            self._memory.workspace.make_room(plan)
        graphs = [self._graph(plan, binaries) for plan in versions]
        warm_up = min(times[-1] for times in time_us(graphs, rounds=2))
        repeats, rounds = max(round(_ROUND_US / warm_up), 1), affordable_rounds(rounds, warm_up)
        if any(plan.calls_libraries for plan in versions):  # Each such call takes the host's time.
            return paced_us(graphs, rounds, max(repeats, _LEAST_PACED))
        return time_us(graphs, rounds, repeats)
