"""What a plan's kernels work on: packed weights, an arena, scratch and the caller's tensors."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Mapping

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.extents import own_sizes
from ansorlite.plan.kernel import Binary
from ansorlite.plan.plan import Launch, Plan
from ansorlite.runtime.device import CallerTensor, Device, Operand, Scratch, Work
from ansorlite.runtime.tensors import concrete, torch_type
from ansorlite.runtime.weights import Weights


class Workspace:
    """An arena and scratch memory, for plans that run one after another."""

    def __init__(self, device: Device) -> None:
        self.device, self.lock = device, threading.Lock()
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


class Memory:
    """Binds launches to their operands. Versions of one network can share it."""

    def __init__(self, weights: Weights, workspace: Workspace) -> None:
        self._weights, self.workspace = weights, workspace
        #: By the buffers that are inputs or outputs.
        self.caller_tensors: dict[str, CallerTensor] = defaultdict(CallerTensor)

    def _buffer(self, plan: Plan, name: str, sizes: Mapping[str, int]) -> Operand:
        if name not in plan.offsets:
            return self.caller_tensors[name]
        buffer, start = plan.buffers[name], plan.offsets[name]
        shape = concrete(buffer.shape, sizes)
        end = start + math.prod(shape) * dtypes.ITEMSIZE[buffer.dtype]
        return self.workspace.arena[start:end].view(torch_type(buffer.dtype)).view(shape)

    def bind(
        self,
        plan: Plan,
        launch: Launch,
        binary: Binary | None,
        sizes: Mapping[str, int],
        track: int,
        fault_flags: torch.Tensor | None = None,
    ) -> Work:
        operands = [
            self._weights.tensor(name, packing)
            if name in self._weights
            else self._buffer(plan, name, sizes)
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        operands += [self._buffer(plan, name, sizes) for name in launch.outputs]
        own = own_sizes(launch.bucket, sizes)
        assert own is not None
        scratch = self.workspace.scratch[track].reporting_to(fault_flags)
        device = self.workspace.device
        return device.bind(launch.spec, binary, operands, own, scratch, launch.flags)
