"""Bound launches as a CUDA graph, and the write of the table that precedes each run."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from cuda.bindings import driver

from ansorlite.plan.graph_branches import Slot
from ansorlite.runtime.device import Work
from ansorlite.runtime.driver import beside_capture, call, capture_after, captured_last, refusal
from ansorlite.runtime.frame import Frame
from ansorlite.runtime.launches import BoundLaunch

if TYPE_CHECKING:
    from ansorlite.runtime.gpu import Gpu

#: A loop that keeps its last result, or fills two input buffers in turn, alternates between a few
#: sets of addresses. Each gets its own copy of the graph, which then needs no updating.
_GRAPH_COPIES = 4
#: The bindings take a fifth of a launch's time to make a handle from a number.
_stream_handle = lru_cache(maxsize=64)(driver.CUstream)


class TableWriter:
    """Writes a frame's numbers to its table in stream order, unless they are already there."""

    def __init__(self, gpu: Gpu, frame: Frame) -> None:
        assert frame.table is not None
        self._gpu, self._frame, self._table, self._span = gpu, frame, frame.table, frame.span
        cells = frame.table.cells[frame.span]
        self._pack = struct.Struct(f"{len(cells)}q").pack_into
        self._host = (ctypes.c_int64 * len(cells))()
        self._target = driver.CUdeviceptr(cells.data_ptr())
        self._source, self._bytes = ctypes.addressof(self._host), cells.nbytes

    def enqueue(self, stream: Any) -> None:
        """The driver has read pageable memory by the time that the call returns."""
        table, numbers = self._table, self._frame.numbers[self._span]
        if (wanted := (self._span.start, numbers)) != table.written:
            self._pack(self._host, 0, *numbers)
            (status,) = driver.cuMemcpyHtoDAsync(self._target, self._source, self._bytes, stream)
            if status:
                raise refusal(driver.cuMemcpyHtoDAsync, status)
            table.written = wanted

    def ahead_of(self, work: Work) -> None:
        """Do work whose launches read the frame's numbers.

        Launches that a user captures read a snapshot, so their graph needs no node that writes.
        """
        gpu, table = self._gpu, self._table
        if gpu.capture is None:
            with gpu.current():
                self.enqueue(gpu.stream)
            work()
            return
        first, numbers = key = self._span.start, self._frame.numbers[self._span]
        if key not in table.snapshots:
            beside = torch.cuda.ExternalStream(gpu.recording, gpu.where)
            with gpu.recording_lock, beside_capture(), torch.cuda.stream(beside):
                table.snapshots[key] = torch.tensor((0,) * first + numbers, device=gpu.where)
        table.start = table.snapshots[key].data_ptr()
        try:
            work()
        finally:
            table.start = table.cells.data_ptr()


def _capture(
    launches: Sequence[BoundLaunch], slots: Sequence[Slot], stream: int
) -> list[list[Any]]:
    """Launch into a capturing stream. For each launch, the nodes whose end is its end."""
    start, branches = captured_last(stream), any(slot.track for slot in slots)
    tails: dict[int, list[Any]] = {}
    ends: list[list[Any]] = []
    for launch, slot in zip(launches, slots or [Slot(0, (), 0)] * len(launches), strict=True):
        waits = tails.get(slot.track, []) + [node for n in slot.after for node in ends[n]]
        waits = list({int(node): node for node in waits}.values()) or start
        if not launch.is_empty:
            if branches:
                capture_after(stream, waits)
            launch.enqueue(stream, may_overlap=slot.track in tails and len(waits) == 1)
            waits = captured_last(stream)
        tails[slot.track] = waits
        ends.append(waits)
    if branches:
        capture_after(stream, list({int(n): n for tail in tails.values() for n in tail}.values()))
    return ends


class CudaGraph:
    """Recorded launches. What they take by value is the key to a few instances of the graph."""

    def __init__(
        self,
        gpu: Gpu,
        launches: Sequence[BoundLaunch],
        slots: Sequence[Slot],
        writer: TableWriter | None,
    ) -> None:
        self._gpu, self._launches, self._slots, self._writer = gpu, launches, slots, writer
        variables = [x for launch in launches if not launch.is_empty for x in launch.variables]
        self._frame = variables[0].frame if variables else Frame()
        self._positions = sorted({variable.position for variable in variables})
        self._key_of: Callable[[Any], Any]
        self._key_of = itemgetter(*self._positions) if variables else itemgetter(slice(0))
        self._graph: Any = None
        self._context = int(gpu.context)
        #: Each with the frame's numbers as its nodes have them, oldest first.
        self._copies: dict[Any, tuple[Any, tuple[int, ...]]] = {}
        if not variables:
            with gpu.current():
                self._record()

    def __call__(self) -> None:
        stream = self._gpu.stream
        if is_elsewhere := int(driver.cuCtxGetCurrent()[1] or 0) != self._context:
            call(driver.cuCtxPushCurrent, self._gpu.context)  # `current` costs two microseconds.
        try:
            if torch.cuda.is_current_stream_capturing():  # A graph cannot be launched into another.
                capture: Any = partial(_capture, self._launches, self._slots, stream)
                capture() if self._writer is None else self._writer.ahead_of(capture)
            else:
                key = self._key_of(self._frame.numbers)
                executable, _ = self._copies.get(key) or self._copy_for(key)
                handle = _stream_handle(stream)
                if self._writer is not None:
                    self._writer.enqueue(handle)
                if status := driver.cuGraphLaunch(executable, handle)[0]:
                    raise refusal(driver.cuGraphLaunch, status)
        finally:
            if is_elsewhere:
                driver.cuCtxPopCurrent()

    def _record(self) -> None:
        """With variables, this is left to the first run, when the frame holds real numbers."""
        stream, mode = self._gpu.recording, driver.CUstreamCaptureMode
        with self._gpu.recording_lock:
            call(driver.cuStreamBeginCapture, stream, mode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                nodes = _capture(self._launches, self._slots, stream)
            finally:
                graph = call(driver.cuStreamEndCapture, stream)
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        self._users = [
            (launch, own[0], positions)
            for launch, own in zip(self._launches, nodes, strict=True)
            if not launch.is_empty and (positions := [x.position for x in launch.variables])
        ]
        self._graph, self._recorded = graph, self._frame.numbers

    def _copy_for(self, key: Any) -> tuple[Any, tuple[int, ...]]:
        if self._graph is None:
            self._record()
        if len(self._copies) < _GRAPH_COPIES:
            executable, old = call(driver.cuGraphInstantiate, self._graph, 0), self._recorded
            weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False
        else:
            executable, old = self._copies.pop(next(iter(self._copies)))
        numbers = self._frame.numbers
        changed = {n for n in self._positions if numbers[n] != old[n]}
        for launch, node, positions in self._users:
            if not changed.isdisjoint(positions):
                launch.update(executable, node)
        return self._copies.setdefault(key, (executable, numbers))
