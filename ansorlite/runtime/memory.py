"""What a plan's kernels work on: packed weights, an arena, scratch and the caller's tensors."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.index import highest, product
from ansorlite.plan.dispatch import own_values
from ansorlite.plan.kernel import Binary
from ansorlite.plan.plan import Launch, Plan
from ansorlite.runtime.device import Device, Scratch, Work
from ansorlite.runtime.frame import Frame, Operand, Varying
from ansorlite.runtime.tensors import concrete, torch_type
from ansorlite.runtime.weights import Weights


class Workspace:
    """An arena and scratch memory, for plans that run one after another."""

    def __init__(self, device: Device, is_alone: Callable[[], bool] = lambda: True) -> None:
        """Unless it `is_alone`, other runs are expected beside its own."""
        self.device, self.lock, self.is_alone = device, threading.RLock(), is_alone
        self.arena = torch.empty(0, dtype=torch.uint8, device=device.where)
        #: By graph branch.
        self.scratch: dict[int, Scratch] = defaultdict(lambda: Scratch(device.where))
        #: The raw handle of the stream on which it was last used.
        self.stream = device.stream if device.where.type == "cpu" else None
        self._last_stream: torch.cuda.Stream | None = None

    def make_room(self, plan: Plan) -> None:
        """Grow if need be. Launches that were bound before keep the memory that they have.

        So it grows by half at least, which bounds what all the earlier arenas hold.
        """
        if len(self.arena) < plan.arena_bytes:
            self.arena = self.arena.new_zeros(max(plan.arena_bytes, len(self.arena) * 3 // 2))
        for launch, slot in zip(plan.launches, plan.slots, strict=True):
            self.scratch[slot.track].make_room(launch.spec)

    def follow_last_run(self) -> None:
        """Have the caller's stream wait for the stream on which it was last used."""
        where = self.device.where
        if where.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            last, now = self._last_stream, torch.cuda.current_stream(where)
            if last is not None:
                now.wait_stream(last)
            self._last_stream, self.stream = now, now.cuda_stream

    def wait(self) -> None:
        """Return once its last run has ended."""
        if self._last_stream is not None:
            self._last_stream.synchronize()


class Memory:
    """Binds launches to their operands. Versions of one network can share it."""

    def __init__(
        self, weights: Weights, workspace: Workspace, shared: Mapping[str, torch.Tensor] = {}
    ) -> None:
        """`shared` has flat memory for the buffers that pass between the phases of a plan."""
        self._weights, self.workspace, self._shared = weights, workspace, shared
        #: By buffer: the holders of caches, and any input or output that never moves.
        self.fixed: dict[str, torch.Tensor] = {}

    def holder(self, plan: Plan, name: str) -> torch.Tensor:
        """The buffer in which a cache is updated. It takes no memory until it is needed."""
        if name not in self.fixed:
            buffer, where = plan.buffers[name], self.workspace.device.where
            with torch.inference_mode(False):
                shape, dtype = concrete(buffer.shape, {}), torch_type(buffer.dtype)
                self.fixed[name] = torch.zeros(shape, dtype=dtype, device=where)
        return self.fixed[name]

    def _buffer(self, plan: Plan, name: str, frame: Frame) -> Operand:
        if name in plan.caches or name in self.fixed:
            return self.holder(plan, name)
        buffer = plan.buffers[name]
        size = product(buffer.shape)
        if name in self._shared:
            memory = self._shared[name]
        elif name in plan.offsets:
            start = plan.offsets[name]
            end = start + highest(size) * dtypes.ITEMSIZE[buffer.dtype]
            memory = self.workspace.arena[start:end].view(torch_type(buffer.dtype))
        else:
            return Varying(frame, size, frame.buffers[name])
        return memory if isinstance(size, int) else Varying(frame, size, memory)

    def bind(
        self,
        plan: Plan,
        launch: Launch,
        binary: Binary | None,
        frame: Frame,
        track: int,
        fault_flags: torch.Tensor | None = None,
    ) -> Work:
        operands = [
            self._weights.tensor(name, packing)
            if name in self._weights
            else self._buffer(plan, name, frame)
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        operands += [self._buffer(plan, name, frame) for name in launch.outputs]
        sizes = {symbol.name: frame.number(value) for symbol, value in own_values(launch)}
        scratch = self.workspace.scratch[track].reporting_to(fault_flags)
        # The shared memory that an occupancy cap wastes would keep other runs' programs out.
        flags = launch.flags._replace(spaced=launch.flags.spaced and self.workspace.is_alone())
        return self.workspace.device.bind(launch.spec, binary, operands, sizes, scratch, flags)
