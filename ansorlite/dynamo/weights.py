"""Knowing whether weights have changed since a model was built with copies of them.

A tensor's version misses writes through `.data`, and reading every weight takes longer than a run.
So each is marked copy-on-write, with no other owner: nothing is ever copied, and PyTorch takes the
mark off at the first access that could write. Only then are the values read again.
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


class Watch:
    def __init__(self) -> None:
        self._stamp: object = None
        self._digest = b""

    def digest(self, weights: Sequence[torch.Tensor]) -> bytes:
        """Of their values. Their shapes, strides and types must be the same at each call."""
        if self._stamp != _stamp(weights) or not all(map(_is_marked, weights)):
            digest = hashlib.blake2b()
            for weight in weights:
                # Handing memory to NumPy would keep it from being marked.
                copy = weight.detach().to("cpu", copy=True).contiguous()
                digest.update(copy.reshape(-1).view(torch.uint8).numpy().data)
                _mark(weight)
            self._digest, self._stamp = digest.digest(), _stamp(weights)
        return self._digest


def _stamp(weights: Sequence[torch.Tensor]) -> object:
    return _last_marking, [*map(_address, weights)], [*map(torch.Tensor.storage_offset, weights)]


def _mark(weight: torch.Tensor) -> None:
    """Memory that NumPy or a file shares can change unseen. It gets no mark, and is always read."""
    global _last_marking
    if not _is_marked(weight) and weight.untyped_storage().resizable():
        with suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
            _last_marking = next(_markings)
