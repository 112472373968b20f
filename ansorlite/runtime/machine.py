"""Where a model runs, and which GPU its kernels are made for."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from ansorlite.errors import Error
from ansorlite.plan.target import DEFAULT_TARGET, INTERPRETER, Target, named_target
from ansorlite.runtime.device import Device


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


def open_device(name: str | None) -> Device:
    """The default is the current GPU if there is one, and else the interpreter."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name is None else str(name)
    if name == "cpu":
        from ansorlite.runtime.interpreter import Interpreter

        return Interpreter()
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise Error(f"unknown device {name!r}; use 'cuda', 'cuda:N' or 'cpu'")
    if not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA GPU; check the driver, or use the device 'cpu'")
    number = int(found[1]) if found[1] else torch.cuda.current_device()
    if number >= torch.cuda.device_count():
        raise Error(f"there is no {name}: {torch.cuda.device_count()} GPUs are visible")
    from ansorlite.runtime.gpu import gpu

    return gpu(number)


def machine_for(device: str | None, target: str | None, *, untuned: bool = False) -> Machine:
    """Where to run and what to compile for.

    Without a GPU or a target, an untuned model gets the huge tiles that interpret quickest.
    """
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
