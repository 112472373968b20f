"""The checks that a kernel must pass on its own GPU before it goes into a model."""

from __future__ import annotations

import torch

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Bench
from ansorlite.measure.isolation import KernelFault, call_isolated
from ansorlite.measure.repeats import MOST_SECONDS, find_race
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.runtime.device import Device
from ansorlite.runtime.shortage import OutOfMemory, memory_for

#: A kernel that has not passed its check by then is taken to hang.
HANG_SECONDS = 60.0

#: In the checking process: the right answers for the next check.
_prepared: list[Bench | None] = [None]


class NoRoomToCheck(Error):
    """The GPU's memory cannot hold a kernel's right answers."""


def check_kernel(
    device: Device,
    definition: Definition,
    spec: KernelSpec,
    binary: Binary,
    *,
    is_right: bool = False,
    seconds: float = MOST_SECONDS,
) -> str | None:
    """What is wrong with the kernel, if anything: its answers, a fault, or bits that vary.

    One that `is_right` by an earlier check is only run again and again, for at most `seconds`.
    """
    try:
        with memory_for("check a kernel"):
            try:
                call_isolated(device, _prepare, None if is_right else definition)
            except KernelFault as fault:  # No kernel has run yet.
                raise Error(f"kernels cannot be checked on {device.where}: {fault}") from fault
            arguments = definition, spec, binary, seconds
            return call_isolated(device, _check, *arguments, seconds=HANG_SECONDS)
    except KernelFault as fault:
        return f"it faulted: {fault}"
    except OutOfMemory as error:
        shapes = ", ".join(str(list(y.shape)) for y in definition.outputs)
        raise NoRoomToCheck(
            f"the GPU has too little free memory to check the kernel that computes {shapes}; "
            "that takes about three times the size that its tensors would have in fp32"
        ) from error


def _prepare(device: Device, definition: Definition | None) -> None:
    """Apart from the check, since it may take any time and is never the kernel's fault."""
    _prepared[0] = Bench(definition, device) if definition else None


def _check(
    device: Device, definition: Definition, spec: KernelSpec, binary: Binary, seconds: float
) -> str | None:
    try:
        complaint = _prepared[0] and _prepared[0].check(spec, binary)
        _prepared[0] = None
        return complaint or find_race(definition, spec, binary, device, seconds)
    finally:
        _prepared[0] = None
        if device.where.type == "cuda" and torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()  # The caller is about to need it.
