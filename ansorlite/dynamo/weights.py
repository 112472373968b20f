"""Knowing whether weights have changed since a model was built with copies of them.

A tensor's version misses writes through `.data`, and reading every weight takes longer than a run.
So each is marked copy-on-write, with no other owner: nothing is ever copied, and PyTorch takes the
mark off at the first access that could write. Only then are the values read again.

On a GPU, `torch._foreach_*`, fused optimizers and CUDA graphs write and leave the mark on.
So there a few elements of each weight are also read at every call, beside the network's run.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

_private: Any = torch._C
_is_marked, _address = _private._is_cow_tensor, _private._data_address
#: Marking a weight anew hides a write from all else that watch it, so each time they look again.
_markings = itertools.count(1)
_last_marking = 0
_SPOTS = 64  # Bytes of each weight, or up to twice as many.


class Watch:
    def __init__(self) -> None:
        self._stamp: object = None
        self._digest = b""
        self._spots: list[_Spots] = []

    def digest(self, weights: Sequence[torch.Tensor]) -> bytes:
        """Of their values. Their shapes, strides and types must be the same at each call."""
        if self._stamp != _stamp(weights) or not all(map(_is_marked, weights)):
            digest = hashlib.blake2b()
            places = {weight.device for weight in weights if weight.is_cuda and weight.numel()}
            self._spots = [_Spots([x for x in weights if x.device == where]) for where in places]
            for weight in weights:
                # Handing memory to NumPy would keep it from being marked.
                copy = weight.detach().to("cpu", copy=True).contiguous()
                digest.update(copy.reshape(-1).view(torch.uint8).numpy().data)
                _mark(weight)
            self._digest, self._stamp = digest.digest(), _stamp(weights)
        elif self._spots and not torch.cuda.is_current_stream_capturing():
            for spots in self._spots:
                spots.read()
        return self._digest

    def was_right(self) -> bool:
        """Whether the last digest was. It waits for the GPU, so ask once the network is queued."""
        if all(spots.are_as_before() for spots in self._spots):
            return True
        self._stamp = None
        return False


class _Spots:
    """Elements from all over some weights on one GPU, which a CUDA graph copies to the host."""

    @torch.inference_mode(False)
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._where, spots = weights[0].device, list(map(_spots_of, weights))
        self._gathered = torch.cat(spots)
        self._now = self._gathered.cpu().pin_memory()
        self._before, self._is_reading = self._now.numpy().tobytes(), False
        self._stream, self._graph = torch.cuda.Stream(self._where), torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            self._graph.capture_begin(capture_error_mode="relaxed")
            try:
                self._now.copy_(torch.cat(spots, out=self._gathered), non_blocking=True)
            finally:
                self._graph.capture_end()

    def read(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._where))
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        self._is_reading = True

    def are_as_before(self) -> bool:
        if not self._is_reading:
            return True
        self._stream.synchronize()
        self._is_reading = False
        return self._now.numpy().tobytes() == self._before


def _spots_of(weight: torch.Tensor) -> torch.Tensor:
    """Bytes from all the memory that it spans. An odd step meets each byte of a number."""
    reach = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    count = (reach + 1) * weight.itemsize * bool(weight.numel())
    step, start = count // _SPOTS | 1, int(weight.storage_offset()) * weight.itemsize
    empty = torch.empty(0, dtype=torch.uint8, device=weight.device)
    return empty.set_(weight.untyped_storage(), start, [-(-count // step)], [step])


def _stamp(weights: Sequence[torch.Tensor]) -> object:
    return _last_marking, [*map(_address, weights)], [*map(torch.Tensor.storage_offset, weights)]


def _mark(weight: torch.Tensor) -> None:
    """Memory that NumPy or a file shares can change unseen. It gets no mark, and is always read."""
    global _last_marking
    if not _is_marked(weight) and weight.untyped_storage().resizable():
        with suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
            _last_marking = next(_markings)
