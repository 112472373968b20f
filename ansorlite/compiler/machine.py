"""Where a model runs, and which GPU its kernels are made for."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ansorlite.errors import Error
from ansorlite.plan.target import DEFAULT_TARGET, INTERPRETER, Target, named_target
from ansorlite.runtime.device import Device, open_device


@dataclass(frozen=True)
class Machine:
    device: Device
    target: Target

    @property
    def has_gpu(self) -> bool:
        return self.device.where.type == "cuda"

    def gpus(self, device: str | None) -> list[int]:
        """The GPUs to measure on: the one that was named by number, or else all of its model."""
        if not self.has_gpu:
            return []
        if ":" in str(device):
            return [self.device.where.index]
        numbers = range(torch.cuda.device_count())
        return [n for n in numbers if torch.cuda.get_device_name(n) == self.target.name]


def machine_for(device: str | None, target: str | None, *, untuned: bool = False) -> Machine:
    """Without a GPU or a target, an untuned model gets the huge tiles that interpret quickest."""
    opened = open_device(device)
    present: Target | None = getattr(opened, "target", None)
    if present is None:
        return Machine(
            opened,
            INTERPRETER if untuned and not target else named_target(target or DEFAULT_TARGET),
        )
    if target is not None and named_target(target).arch != present.arch:
        raise Error(
            f"the GPU here is a {present.name}; to build for {target!r}, use the device 'cpu'"
        )
    return Machine(opened, present)
