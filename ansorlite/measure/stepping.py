"""Running a plan one launch at a time, to read back all that its kernels store."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from ansorlite.ir.extents import own_sizes
from ansorlite.plan.plan import Launch
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import Device, Scratch
from ansorlite.runtime.tensors import (
    Array,
    concrete,
    corner,
    from_numpy,
    pack_weight,
    ready,
    torch_type,
    wait_until_written,
)


def run_one_by_one(
    package: Package,
    device: Device,
    inputs: Mapping[str, Array],
    watch: Callable[[Launch, Mapping[str, torch.Tensor]], None] | None = None,
) -> dict[str, torch.Tensor]:
    """Every buffer after a run in which none is reused and nothing overlaps, on the CPU.

    The plan is for one set of sizes. With `watch`, that sees the buffers after each launch instead,
    and only the outputs are copied back.
    """
    plan, where = package.plan, device.where
    given = {plan.inputs[name]: x for name, x in inputs.items()} | dict(plan.constants)
    buffers = {name: from_numpy(x) for name, x in given.items()}
    last_uses = {x: n for n, each in enumerate(plan.launches) for x in each.inputs + each.outputs}
    ends = {*plan.outputs.values(), *plan.caches}

    def zeros(name: str, place: torch.device | None = None) -> torch.Tensor:
        buffer = plan.buffers[name]
        return torch.zeros(concrete(buffer.shape, {}), dtype=torch_type(buffer.dtype), device=place)

    for holder, cache in plan.caches.items():
        buffers[holder] = zeros(holder)
        corner(buffers[holder], buffers[cache.input].shape).copy_(buffers[cache.input])
    for number, launch in enumerate(plan.launches):
        for name in launch.outputs:
            buffers[name] = ready(buffers[name], where) if name in buffers else zeros(name, where)
        operands = [
            wait_until_written(pack_weight(ready(buffers[name], where), packing))
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        results = [wait_until_written(buffers[name]) for name in launch.outputs]
        binary = package.binaries.get(launch.spec.digest)
        sizes = own_sizes(launch.bucket, {}) or {}
        run = device.bind(launch.spec, binary, operands + results, sizes, Scratch(where))
        run()
        if watch:
            watch(launch, buffers)
        for name in {x for x in launch.inputs + launch.outputs if last_uses[x] == number}:
            last = buffers.pop(name)
            if name in ends or not watch:
                buffers[name] = last.cpu()
    for holder, cache in plan.caches.items():
        present = buffers[cache.output] = zeros(cache.output)
        present.copy_(corner(buffers[holder], present.shape))
    return buffers
