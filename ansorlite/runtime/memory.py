"""What a plan's kernels work on: packed weights, an arena, scratch and the caller's tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.extents import own_sizes
from ansorlite.plan.kernel import Binary, Packing
from ansorlite.plan.plan import Launch, Plan
from ansorlite.runtime.device import Device, Operand, Port, Run, Scratch
from ansorlite.runtime.tensors import Array, concrete, from_numpy, packed, settled, torch_type


class Memory:
    """Versions of one network can share it, if they run one after another."""

    def __init__(self, constants: Mapping[str, Array], device: Device) -> None:
        self._constants, self._device = constants, device
        self._weights: dict[tuple[str, Packing | None], torch.Tensor] = {}
        self._scratch: dict[int, Scratch] = defaultdict(lambda: Scratch(device.where))
        self.arena = torch.empty(0, dtype=torch.uint8, device=device.where)
        #: By the buffers that are inputs or outputs.
        self.ports: dict[str, Port] = defaultdict(Port)

    def make_room(self, plan: Plan) -> None:
        """Grow if need be. Launches that were bound before keep the memory that they have."""
        try:
            if len(self.arena) < plan.arena_bytes:
                self.arena = self.arena.new_zeros(plan.arena_bytes)
        except RuntimeError as error:
            raise Error(
                f"cannot allocate the model's {plan.arena_bytes:,} bytes: {error}"
            ) from error
        for launch, slot in zip(plan.launches, plan.slots, strict=True):
            self._scratch[slot.track].make_room(launch.spec)

    def buffer(self, plan: Plan, name: str, sizes: Mapping[str, int]) -> Operand:
        if name not in plan.offsets:
            return self.ports[name]
        buffer, start = plan.buffers[name], plan.offsets[name]
        shape = concrete(buffer.shape, sizes)
        end = start + math.prod(shape) * dtypes.ITEMSIZE[buffer.dtype]
        return self.arena[start:end].view(torch_type(buffer.dtype)).view(shape)

    def bind(
        self,
        plan: Plan,
        launch: Launch,
        binary: Binary | None,
        sizes: Mapping[str, int],
        track: int,
    ) -> Run:
        operands = [
            self._weight(name, packing)
            if name in self._constants
            else self.buffer(plan, name, sizes)
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        operands += [self.buffer(plan, name, sizes) for name in launch.outputs]
        own = own_sizes(launch.bucket, sizes)
        assert own is not None
        scratch = self._scratch[track]
        return self._device.bind(launch.spec, binary, operands, own, scratch, launch.spaced)

    def _weight(self, name: str, packing: Packing | None) -> torch.Tensor:
        if (name, packing) not in self._weights:
            weight = from_numpy(self._constants[name]).to(self._device.where, copy=True)
            self._weights[name, packing] = settled(packed(weight, packing) if packing else weight)
        return self._weights[name, packing]
