"""A GPU as a device, on which cubins are launched through the CUDA driver."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import cast

import torch
from cuda.bindings import driver

from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags
from ansorlite.plan.target import Target, peaks_of
from ansorlite.runtime.device import (
    Allocator,
    Scratch,
    Work,
    allocator_on,
    arguments_of,
    in_turn,
    launched_tiles,
)
from ansorlite.runtime.driver import call
from ansorlite.runtime.frame import Frame, Number, Operand, Variable, Varying
from ansorlite.runtime.graphs import CudaGraph, TableWriter
from ansorlite.runtime.launches import BoundLaunch, Function
from ansorlite.runtime.library import bind_library

_ALLOCATE_HERE: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@cache
def gpu(number: int) -> Gpu:
    return Gpu(number)


class Gpu:
    def __init__(self, number: int) -> None:
        self.where, self._number = torch.device("cuda", number), number
        self.target = _target(number)
        self.context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, number))
        with self.current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.recording = int(call(driver.cuStreamCreate, int(flags)))
        self.recording_lock = threading.Lock()
        self._functions: weakref.WeakKeyDictionary[Binary, Function] = weakref.WeakKeyDictionary()

    @contextmanager
    def current(self) -> Iterator[None]:
        """The driver works on the calling thread's context, which may be another GPU's or none."""
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @property
    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._number)

    @property
    def capture(self) -> int | None:
        if not torch.cuda.is_current_stream_capturing():
            return None
        return int(call(driver.cuStreamGetCaptureInfo, self.stream)[1])

    @property
    def allocator(self) -> Allocator:
        """Inductor's skips torch's dispatcher and is quicker, but serves only the current GPU."""
        if torch._C._cuda_getDevice() == self._number:
            return _ALLOCATE_HERE
        return allocator_on(self.where)

    def function(self, binary: Binary) -> Function:
        """The loaded code, which stays for as long as the binary or a launch of it lives."""
        function = self._functions.get(binary)
        if function is None:
            with self.current():
                function = self._functions[binary] = Function(binary, self.target)
        return function

    def bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        tensors: Sequence[Operand],
        sizes: Mapping[str, Number],
        scratch: Scratch,
        flags: LaunchFlags = PLAIN,
    ) -> Work:
        if spec.library:
            return bind_library(self, spec, binary, tensors, sizes, scratch)
        assert binary is not None
        values = arguments_of(spec, tensors, sizes, scratch)
        moving = (x for x in (*tensors, *sizes.values()) if isinstance(x, Varying | Variable))
        table = next((x.frame.table for x in moving), None)
        return BoundLaunch(self, spec, binary, values, launched_tiles(spec, sizes), flags, table)

    def record(
        self, runs: Sequence[Work], slots: Sequence[Slot] = (), frame: Frame | None = None
    ) -> Work:
        writer = TableWriter(self, frame) if frame and frame.loaded else None
        if not runs or not all(map(_is_kernel, runs)):  # Libraries are called between graphs.
            parts: list[Work] = []
            for is_kernel, group in itertools.groupby(runs, _is_kernel):
                alike = list(group)
                parts += [self.record(alike)] if is_kernel else alike
            return partial(writer.ahead_of, in_turn(parts)) if writer else in_turn(parts)
        return CudaGraph(self, cast(Sequence[BoundLaunch], runs), slots, writer)


def _is_kernel(run: Work) -> bool:
    return isinstance(run, BoundLaunch)


def _target(number: int) -> Target:
    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, which, call(driver.cuDeviceGet, number)))

    card = torch.cuda.get_device_properties(number)
    identity = card.name, card.major * 10 + card.minor, card.multi_processor_count
    memories = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), card.L2_cache_size
    rates = map(attribute, ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    return Target(*identity, *memories, *peaks_of(*identity, *rates))
