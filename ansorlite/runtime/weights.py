"""Weights on a device. Plans that have the same weights hold them once."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch

from ansorlite.plan.kernel import Packing
from ansorlite.runtime.tensors import Array, from_numpy, pack_weight, ready, wait_until_written


@dataclass(frozen=True, eq=False)
class _Upload:
    #: Held so that its `id` is not given to another array.
    array: Array
    tensor: torch.Tensor


_uploads: WeakValueDictionary[tuple[int, Packing | None, torch.device], _Upload]
_uploads, _lock = WeakValueDictionary(), threading.Lock()


class Weights:
    """A plan's constants, each copied to the device and packed when a kernel first needs it."""

    def __init__(self, constants: Mapping[str, Array], where: torch.device) -> None:
        self._constants, self._where = constants, where
        self._held: set[_Upload] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._constants

    def tensor(self, name: str, packing: Packing | None) -> torch.Tensor:
        array = self._constants[name]
        with _lock:
            if (upload := _uploads.get(key := (id(array), packing, self._where))) is None:
                plain = ready(from_numpy(array), self._where)
                tensor = wait_until_written(pack_weight(plain, packing) if packing else plain)
                upload = _uploads[key] = _Upload(array, tensor)
            self._held.add(upload)
        return upload.tensor


class WeightPool:
    """Gives equal weights one array, for a network that is compiled for one size after another."""

    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[object, Array] = WeakValueDictionary()

    def intern(self, constants: Mapping[str, Array]) -> dict[str, Array]:
        return {name: self._first_copy(array) for name, array in constants.items()}

    def _first_copy(self, array: Array) -> Array:
        bits = array.reshape(-1).view(np.uint8)
        first = self._arrays.setdefault((array.dtype, array.shape, zlib.crc32(bits.data)), array)
        is_same = first is array or np.array_equal(first.reshape(-1).view(np.uint8), bits)
        return first if is_same else array
