"""Checking and timing one kernel at a time, in this process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from ansorlite.errors import WrongAnswer
from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import Sizes, sizes_to_check
from ansorlite.ir.index import evaluate
from ansorlite.measure.guard_bands import GuardBands, guarded_memory, same_bytes
from ansorlite.measure.oracle import Oracle
from ansorlite.measure.timing import time_us
from ansorlite.plan.kernel import Binary, KernelSpec, Packing
from ansorlite.runtime.device import Device, Scratch, Work, arguments_of, grid_of
from ansorlite.runtime.library import LibraryError
from ansorlite.runtime.tensors import pack_weight, wait_until_written

_ROUNDS = 5
_ROUND_US = 200  # A round has about this much work, within the limits below.
_MOST_LAUNCHES = 20
#: A trial's rounds take at most this long. A hopeless kernel can be a thousand times slower than
#: the best, and the end of a run waits for the trials that the GPU holds.
_TRIAL_US = 30_000
_MOST_COPIED_BYTES = 256 << 20
STRAY = "the kernel writes outside its outputs"


@dataclass(frozen=True)
class Measurement:
    outcome: str
    times_us: tuple[float, ...] = ()
    message: str = ""


class Bench:
    """One definition's sample inputs and right answers, on a device."""

    def __init__(self, definition: Definition, device: Device, sizes: Sizes | None = None) -> None:
        """Kernels run at `sizes`.

        By default they are timed at the highest, and checked at some others too.
        """
        self._definition, self._device = definition, device
        self._oracle = Oracle(definition, device.where, sizes)
        self._copies: dict[tuple[int, Packing | None], list[torch.Tensor]] = {}
        self._rounding: dict[str, Oracle] = {}
        self._originals = [x.clone() for x in self._oracle.inputs]
        others = [] if sizes else sizes_to_check(definition)[1:]
        self._smaller = [Bench(definition, device, each) for each in others]

    def check(self, spec: KernelSpec, binary: Binary | None) -> str | None:
        """What is wrong with the kernel, if anything."""
        outputs, scratch, guard_bands = guarded_memory(
            spec, self._oracle.poisoned_outputs(), self._device
        )
        try:
            self._bind(spec, binary, outputs, scratch)()
        except (WrongAnswer, LibraryError) as error:  # The interpreter checks each access.
            return str(error)
        return self._complaint(spec, outputs, guard_bands) or self._elsewhere(
            Bench.check, spec, binary
        )

    def _elsewhere(self, check: Callable[..., str | None], *arguments: Any) -> str | None:
        for bench in self._smaller:
            if complaint := check(bench, *arguments):
                return f"at the sizes {bench._oracle.sizes}, {complaint}"
        return None

    def check_sample(self, spec: KernelSpec, tiles: int) -> str | None:
        """Check a kernel in the interpreter, on the first and last tiles and some between."""
        from ansorlite.runtime.interpreter import interpret

        oracle, count = self._oracle, grid_of(spec, self._oracle.sizes)[0]
        chosen: Sequence[int] = range(count)
        if self._definition.earlier and count > tiles:  # A step waits for all of the one before.
            steps = evaluate(self._definition.outputs[0].shape[0], oracle.sizes)
            chosen = range(min(count // steps * 2 + tiles, count))
        elif count > tiles:
            chosen = [0, *Random(0).sample(chosen[1:-1], tiles - 2), count - 1]
        outputs = oracle.poisoned_outputs()
        written = [torch.full_like(output, count <= tiles, dtype=torch.bool) for output in outputs]

        def watch(tensor: torch.Tensor, elements: np.ndarray[Any, Any]) -> None:
            for output, marks in zip(outputs, written, strict=True):
                if tensor is output:
                    marks.view(-1)[elements.astype(np.int64)] = True

        scratch = Scratch(self._device.where)
        values = arguments_of(spec, self._inputs(spec) + outputs, oracle.sizes, scratch)
        try:
            interpret(spec, values, chosen, watch)
        except WrongAnswer as error:
            return str(error)
        if count and any(y.numel() for y in outputs) and not any(m.any() for m in written):
            return "the kernel wrote nothing"
        return oracle.complaint(outputs, written) or self._elsewhere(
            Bench.check_sample, spec, tiles
        )

    def measure(
        self,
        spec: KernelSpec,
        binary: Binary,
        flush: Work | None,
        thorough: bool = False,
        only_weights: bool = True,
    ) -> Measurement:
        """Check, time, and check what the timed launches left.

        With `flush`, each launch finds its weights in memory, not in the cache, as it would in a
        network whose weights outgrow the cache. Without `only_weights`, so it does every input.
        """
        outputs, scratch, guard_bands = guarded_memory(
            spec, self._oracle.poisoned_outputs(), self._device
        )
        once = self._bind(spec, binary, outputs, scratch)
        once()
        complaint = self._complaint(spec, outputs, guard_bands) or self._elsewhere(
            Bench.check, spec, binary
        )
        if complaint:
            return Measurement("wrong", message=complaint)
        alone = time_us([once], rounds=1)[0][0]
        if alone > _TRIAL_US / _ROUNDS:  # Another process may have had the GPU.
            alone = min(alone, time_us([once], rounds=1)[0][0])
        count = max(min(int(_ROUND_US / alone), _MOST_LAUNCHES), 2) * (10 if thorough else 1)
        rounds = 3 * _ROUNDS if thorough else min(_ROUNDS, int(_TRIAL_US / (alone * count)))
        runs, times = [once] * count, [alone]
        cold = [n for n, x in enumerate(self._definition.inputs) if x.constant or not only_weights]
        size = sum(self._oracle.inputs[n].nbytes for n in cold)
        if rounds and size and flush is not None:
            count = max(min(count, _MOST_COPIED_BYTES // size, _MOST_LAUNCHES), 1)
            copies = (dict.fromkeys(cold, copy) for copy in range(count))
            runs = [self._bind(spec, binary, outputs, scratch, each) for each in copies]
        if rounds:
            totals = time_us([self._device.record(runs)], 1 + rounds, before=flush)[0][1:]
            times = [total / count for total in totals]
        if complaint := self._complaint(spec, outputs, guard_bands):
            return Measurement("wrong", message=f"when launched again and again, {complaint}")
        return Measurement("ok", tuple(round(time, 3) for time in times))

    def _complaint(
        self, spec: KernelSpec, outputs: Sequence[torch.Tensor], guard_bands: GuardBands
    ) -> str | None:
        """After a bad kernel the inputs are mended, so that no later one is blamed."""
        pairs = list(zip(self._oracle.inputs, self._originals, strict=True))
        is_tidy = guard_bands.are_intact and all(same_bytes(*pair) for pair in pairs)
        if complaint := self._judge(spec).complaint(outputs) if is_tidy else STRAY:
            for x, original in pairs:
                x.copy_(original)
            self._copies.clear()
        return complaint

    def _judge(self, spec: KernelSpec) -> Oracle:
        """cuDNN rounds its sums to 16 bits before a kernel does the rest."""
        oracle, call = self._oracle, spec.library
        if call is None or not spec.arguments or call.dtype not in dtypes.HALVES:
            return oracle
        if call.dtype not in self._rounding:
            given = self._device.where, oracle.sizes, self._originals
            self._rounding[call.dtype] = Oracle(self._definition, *given, call.dtype)
        return self._rounding[call.dtype]

    def _inputs(self, spec: KernelSpec, copies: Mapping[int, int] = {}) -> list[torch.Tensor]:
        """`copies` says which copy to take of some inputs."""
        tensors = list(self._oracle.inputs)
        for slot, packing in enumerate(spec.packings):
            if packing is not None or slot in copies:
                made = self._copies.setdefault((slot, packing), [])
                while len(made) <= copies.get(slot, 0):
                    made.append(wait_until_written(pack_weight(tensors[slot], packing)))
                tensors[slot] = made[copies.get(slot, 0)]
        return tensors

    def _bind(
        self,
        spec: KernelSpec,
        binary: Binary | None,
        outputs: Sequence[torch.Tensor],
        scratch: Scratch,
        copies: Mapping[int, int] = {},
    ) -> Work:
        tensors = [*self._inputs(spec, copies), *outputs]
        return self._device.bind(spec, binary, tensors, self._oracle.sizes, scratch)
