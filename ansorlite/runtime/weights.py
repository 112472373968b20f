"""Weights on a device. Plans that have the same weights hold them once."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import numpy as np
import torch

from ansorlite.plan.kernel import Packing
from ansorlite.runtime.tensors import Array, from_numpy, pack_weight, ready, wait_until_written

_FINGERPRINT_BYTES = 256


@dataclass(frozen=True, eq=False)
class _Upload:
    #: Held so that its `id` is not given to another array.
    array: Array
    #: One-dimensional, and shared by all uploads with the same bytes.
    elements: torch.Tensor


_uploads: WeakValueDictionary[tuple[int, Packing | None, torch.device], _Upload]
_uploads, _lock = WeakValueDictionary(), threading.Lock()
_by_fingerprint: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()


class Weights:
    """A plan's constants, each copied to the device and packed when a kernel first needs it.

    Weights that are packed to the same bytes share their memory. So do the two copies of a tied
    embedding, if the product reads its transposed one in the order of the table.
    """

    def __init__(self, constants: Mapping[str, Array], where: torch.device) -> None:
        self._constants, self._where = constants, where
        self._held: set[_Upload] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._constants

    @property
    def nbytes(self) -> int:
        """What they take on the device. Uploads that share their memory count once."""
        return sum({x.elements.data_ptr(): x.elements.nbytes for x in self._held}.values())

    def tensor(self, name: str, packing: Packing | None) -> torch.Tensor:
        array = self._constants[name]
        order = packing and _simplest(packing, array.size)
        with _lock:
            if (upload := _uploads.get(key := (id(array), order, self._where))) is None:
                plain = ready(from_numpy(array), self._where)
                tensor = wait_until_written(pack_weight(plain, order) if order else plain)
                elements = _first_with_bytes(tensor.as_strided([tensor.numel()], [1]))
                upload = _uploads[key] = _Upload(array, elements)
            self._held.add(upload)
        return upload.elements.view(packing.shape if packing else array.shape)


def _simplest(packing: Packing, size: int) -> Packing | None:
    """The same order of elements in the fewest dimensions; None if it is the weight's own."""
    shape: list[int] = []
    strides: list[int] = []
    for extent, stride in zip(packing.shape, packing.strides, strict=True):
        if extent != 1 and strides and strides[-1] == extent * stride:
            shape[-1], strides[-1] = shape[-1] * extent, stride
        elif extent != 1:
            shape.append(extent)
            strides.append(stride)
    simplest = replace(packing, shape=tuple(shape), strides=tuple(strides))
    return None if simplest == Packing((size,), (1,), 0) else simplest


def _first_with_bytes(elements: torch.Tensor) -> torch.Tensor:
    """An upload with the same bytes that is still in use, or else this one."""
    if not len(elements):
        return elements
    content = elements.view(torch.uint8)
    sample = content[:: len(content) // _FINGERPRINT_BYTES | 1].cpu().numpy().tobytes()
    key = elements.device, elements.dtype, len(elements), sample
    first = _by_fingerprint.setdefault(key, elements)
    return first if first is elements or torch.equal(first.view(torch.uint8), content) else elements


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
