"""Weights as bytes in the safetensors format, written and read one at a time.

The safetensors library needs a file of its own or all the bytes in memory, and these lie in a zip.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from ansorlite.runtime.tensors import Array

_CHUNK_BYTES = 1 << 22
_LENGTH_BYTES = 8  # Of the number that the file starts with, which is the length of its header.


def write_weights(file: IO[bytes], weights: Mapping[str, Array]) -> None:
    entries, end = {}, 0
    for name, array in weights.items():
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": "U8", "shape": [array.nbytes], "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for array in weights.values():
        file.writelines(_chunks(array.reshape(-1).view(np.uint8)))


def read_weights(file: IO[bytes], size: int) -> dict[str, Array]:
    """Each weight's bytes, from a file of `size` bytes. Raises `ValueError` if it is damaged."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if (room := size - _LENGTH_BYTES - length) < 0:
        raise ValueError("the header of its weights is cut short")
    places = sorted((x["data_offsets"], name) for name, x in json.loads(file.read(length)).items())
    starts, ends = ([offsets[side] for offsets, _ in places] for side in (0, 1))
    if [0, *ends] != [*starts, room] or ends != sorted(ends):
        raise ValueError("its weights do not fill their file")
    weights = {name: np.empty(end - start, np.uint8) for (start, end), name in places}
    for array in weights.values():
        for chunk in _chunks(array):
            chunk[:] = file.read(len(chunk))
    return weights


def _chunks(content: Array) -> Iterator[memoryview]:
    return (content.data[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES))
