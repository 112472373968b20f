"""The checks that a kernel must pass on its own GPU before it goes into a model."""

from __future__ import annotations

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Bench
from ansorlite.measure.isolation import call_isolated
from ansorlite.measure.repeats import MOST_SECONDS, find_race
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.runtime.device import Device
from ansorlite.runtime.processes import Process, ProcessFault
from ansorlite.runtime.shortage import OutOfMemory, memory_for, release_cached_memory

#: A kernel that has not passed its check by then is taken to hang.
HANG_SECONDS = 60.0

#: In the checking process: the right answers for the next check.
_prepared: dict[Definition, Bench] = {}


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
    process: Process | None = None,
) -> str | None:
    """What is wrong with the kernel, if anything: its answers, a fault, or bits that vary.

    One that `is_right` by an earlier check is only run again and again, for at most `seconds`.
    """
    try:
        with memory_for("check a kernel"):
            try:
                call_isolated(device, _prepare, None if is_right else definition, process=process)
            except ProcessFault as fault:  # No kernel has run yet.
                raise Error(f"kernels cannot be checked on {device.where}: {fault}") from fault
            arguments = definition, spec, binary, is_right, seconds
            return call_isolated(device, _check, *arguments, seconds=HANG_SECONDS, process=process)
    except ProcessFault as fault:
        return f"it faulted: {fault}"
    except OutOfMemory as error:
        shapes = ", ".join(str(list(y.shape)) for y in definition.outputs)
        raise NoRoomToCheck(
            f"the GPU has too little free memory to check the kernel that computes {shapes}; "
            "that takes about three times the size that its tensors would have in fp32"
        ) from error


def _prepare(device: Device, definition: Definition | None) -> None:
    """Apart from the check, since it may take any time and is never the kernel's fault."""
    _prepared.clear()
    if definition is not None:
        _prepared[definition] = Bench(definition, device)


def _check(
    device: Device,
    definition: Definition,
    spec: KernelSpec,
    binary: Binary,
    is_right: bool,
    seconds: float,
) -> str | None:
    try:
        if not is_right:
            if definition not in _prepared:  # Another thread's check has come between.
                _prepare(device, definition)
            if complaint := _prepared.pop(definition).check(spec, binary):
                return complaint
        return find_race(definition, spec, binary, device, seconds)
    finally:
        release_cached_memory(device.where)
