"""The files that hold an export's kernels and packed weights."""

from __future__ import annotations

import hashlib
import zlib
from typing import BinaryIO

import numpy as np

from ansorlite.plan.kernel import Packing
from ansorlite.plan.plan import ALIGNMENT, Plan
from ansorlite.runtime.tensors import from_numpy, pack_weight, to_numpy


class Blob:
    """Aligned pieces, one after another. The source holds its size and checksum."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file, self.size, self.crc32 = name, file, 0, 0
        self._offsets: dict[bytes, int] = {}

    def add(self, piece: bytes | memoryview) -> int:
        """Its offset. Equal pieces are stored once."""
        if (key := hashlib.sha256(piece).digest()) not in self._offsets:
            self._offsets[key] = self.size
            for data in piece, bytes(-len(piece) % ALIGNMENT):
                self._file.write(data)
                self.size, self.crc32 = self.size + len(data), zlib.crc32(data, self.crc32)
        return self._offsets[key]


def write_weights(plan: Plan, blob: Blob) -> dict[tuple[str, Packing | None], int]:
    """Each weight in every order in which a kernel reads it, and the offset of each."""
    uses = (use for x in plan.launches for use in zip(x.inputs, x.spec.packings, strict=True))
    offsets = {}
    for name, packing in dict.fromkeys(use for use in uses if use[0] in plan.constants):
        packed = to_numpy(pack_weight(from_numpy(plan.constants[name]), packing))
        offsets[name, packing] = blob.add(packed.reshape(-1).view(np.uint8).data)
    return offsets
