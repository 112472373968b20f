"""Trying kernels in another process, since one that faults leaves its process without CUDA."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

import torch

from ansorlite.runtime.device import Device
from ansorlite.runtime.driver import CudaError
from ansorlite.runtime.machine import open_device
from ansorlite.runtime.processes import Process, ProcessFault, ProcessPool, process_pool

Result = TypeVar("Result")


def call_isolated(
    device: Device,
    function: Callable[..., Result],
    *arguments: Any,
    seconds: float | None = None,
    process: Process | None = None,
) -> Result:
    """`function(device, *arguments)`, for a function of a module. The interpreter needs no process.

    Calls share one process until one of them faults, unless they are given their own. A kernel
    that faults, hangs or takes its process down raises `ProcessFault`.
    """
    name = str(device.where)
    if process is None and device.where.type != "cuda":
        return function(device, *arguments)
    process = process or _shared_process(name)
    result: Result = process.call(_call_on, name, function, arguments, seconds=seconds)
    return result


def warm_up(device: Device) -> None:
    """Start the shared process now. It takes seconds to import torch, which other work can hide."""
    if device.where.type == "cuda":
        _shared_process(str(device.where)).start()


def isolated_pool(device: Device, size: int) -> AbstractContextManager[ProcessPool]:
    """The shared process and others, for `call_isolated`. Each has a CUDA context of its own."""
    name = str(device.where)
    return process_pool(partial(_prepare, name), size, [_shared_process(name)])


def load_libraries(where: torch.device) -> None:
    """Have torch load what references use most, which it otherwise does during the first."""
    for dtype in torch.float64, torch.float32, torch.float16:
        x = torch.randn(64, 64, device=where).to(dtype)
        bool(((x @ x)[torch.arange(2, device=where).unique()].abs().sum() > 0).any())


@cache
def _shared_process(name: str) -> Process:
    return Process(partial(_prepare, name))


@cache
def _prepare(name: str) -> Device:
    device = open_device(name)
    if device.where.type == "cuda":
        torch.set_num_threads(1)  # The other cores are compiling.
        torch.cuda.set_device(device.where)
        load_libraries(device.where)
    return device


def _call_on(name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(_prepare(name), *arguments)
    except (CudaError, torch.AcceleratorError) as error:
        raise ProcessFault(str(error).partition("\n")[0]) from None
