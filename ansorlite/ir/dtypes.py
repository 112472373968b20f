"""Element types, named as in NumPy, and the precisions that a user can ask for."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ansorlite.errors import Error, Unsupported, expect

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
ALL = ("bool", *INTEGERS, *FLOATS)

#: The type in which each precision stores tensors.
PRECISIONS = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def check_dtype(dtype: str) -> str:
    expect("a type", dtype, str, "a name such as 'float16'")
    if dtype not in ALL:
        raise Unsupported(f"the type {dtype} is not supported; the types are {', '.join(ALL)}")
    return dtype


def checked_precision(precision: str | None) -> str | None:
    if precision not in (None, *PRECISIONS):
        raise Error(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    return precision


def to_numpy(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


ITEMSIZE = {dtype: to_numpy(dtype).itemsize for dtype in ALL}


def in_registers(dtype: str) -> str:
    """The type of arithmetic on such values: 16-bit floats are only ever a way to store them."""
    return "float32" if dtype in HALVES else dtype


def promote(a: str, b: str) -> str:
    if {a, b} == set(HALVES):
        return "float32"
    return max(a, b, key=ALL.index)


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype == "bool":
        return False, True
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    highest = float(ml_dtypes.finfo(to_numpy(dtype)).max)
    return -highest, highest
