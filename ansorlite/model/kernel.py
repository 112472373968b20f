"""One tuned kernel, called directly on the caller's tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ansorlite.errors import Error, expect
from ansorlite.runtime import calling
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import Scratch
from ansorlite.runtime.files import replacing
from ansorlite.runtime.index_faults import IndexFaults
from ansorlite.runtime.machine import Machine
from ansorlite.runtime.shortage import memory_for
from ansorlite.runtime.sizes import symbol_sizes
from ansorlite.runtime.tensors import concrete, pack_weight, ready, torch_type

if TYPE_CHECKING:
    from ansorlite.inspection.report import Trial


class Kernel:
    """Made by `auto_schedule`, or taken from `Model.kernels`."""

    def __init__(
        self,
        package: Package,
        machine: Machine,
        history: Sequence[Trial] = (),
        latency_us: float | None = None,
        predicted_us: float | None = None,
        spread_us: float | None = None,
    ) -> None:
        (self._launch,), self._device = package.plan.launches, machine.device
        self.package = package
        self._binary = package.binaries.get(self._launch.spec.digest)
        #: A call packs weights just before the launch, which therefore must not start early.
        self._spec = replace(self._launch.spec, overlapped=False)
        self._scratches: dict[int, tuple[int | None, Scratch]] = {}
        #: Every trial of the run, in the order in which they ended.
        self.history = list(history)
        #: As measured on the GPU; None without one.
        self.latency_us = latency_us
        #: Half the distance between the quartiles of those timings.
        self.spread_us = spread_us
        #: The cost model's figure, given only when nothing could be measured.
        self.predicted_us = predicted_us

    @property
    def source(self) -> str:
        return self._launch.spec.source

    @property
    def schedule(self) -> str:
        return str(self._launch.schedule)

    @property
    def nodes(self) -> list[str]:
        """The names of the ONNX nodes that it computes."""
        return list(self._launch.nodes)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Triton file with a launcher and a benchmark, which does not need ansorlite."""
        from ansorlite.inspection.exporting import export_text

        expect("path", path, str | os.PathLike, "a path")
        try:
            with replacing(Path(path)) as file:
                file.write(export_text(self._launch).encode())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise Error(f"cannot export the kernel as {str(path)!r}: {cause}") from error

    @memory_for("run the kernel")
    def __call__(self, *inputs: Any) -> Any:
        """Weights that the kernel wants packed are packed on every call; a `Model` does it once."""
        definition, spec, where = self._launch.definition, self._spec, self._device.where
        types = {x.name: x.dtype for x in definition.inputs}
        given = calling.tensors_for(types, calling.by_name(list(types), inputs))
        declared = {x.name: x.shape for x in definition.inputs}
        sizes = symbol_sizes(declared, {name: tensor.shape for name, tensor in given.items()})
        if hidden := [symbol.name for symbol in definition.symbols if symbol.name not in sizes]:
            raise Error(f"its inputs do not show {hidden}, so it runs only inside its network")
        tensors = [ready(tensor, where) for tensor in given.values()]
        for slot, packing in enumerate(spec.packings):
            if packing is not None:
                tensors[slot] = pack_weight(tensors[slot], packing)
        results = {}
        make = torch.zeros if definition.scatters else torch.empty
        for y, stored in zip(definition.outputs, definition.stored, strict=True):
            whole = make(concrete(stored.shape, sizes), dtype=torch_type(y.dtype), device=where)
            tensors.append(whole)
            if part := definition.part:
                whole = whole.narrow(part.dim, part.start, concrete(y.shape, sizes)[part.dim])
            results[y.name] = whole
        self._faults.check(earlier=True)
        scratch = self._scratch()
        scratch.make_room(spec)
        scratch = scratch.reporting_to(self._faults.flags_of(self._launch))
        self._device.bind(spec, self._binary, tensors, sizes, scratch)()
        results = calling.results_on(home := calling.home_of(inputs), results)
        if home is None or "cpu" in (home.type, where.type):  # The launch has ended.
            self._faults.check()
        return calling.unwrap(results)

    @cached_property
    def _faults(self) -> IndexFaults:
        return IndexFaults([self._launch], self._device.where)

    def _scratch(self) -> Scratch:
        """Calls on one stream share it. A graph has its own, since it can be replayed anywhere."""
        stream, capture = self._device.stream, self._device.capture
        if stream not in self._scratches or self._scratches[stream][0] != capture:
            self._scratches[stream] = capture, Scratch(self._device.where)
        return self._scratches[stream][1]

    def _repr_html_(self) -> str:
        from ansorlite.inspection.notebook import kernel_html

        return kernel_html(self._launch, self.latency_us, self.predicted_us, self.history)

    def __repr__(self) -> str:
        if self.latency_us is not None:
            return f"Kernel({self.schedule}, {self.latency_us:.2f} us measured)"
        return f"Kernel({self.schedule}, not measured)"
