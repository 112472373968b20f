"""Element types, named as in NumPy, and the precisions that a user can ask for."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ansorlite.errors import Error, Unsupported, expect


class Minifloat(NamedTuple):
    """How a float of one byte is encoded. Codes are given without their sign bit."""

    mantissa_bits: int
    bias: int
    highest_code: int
    #: What an overflow gives: NaN, or infinity where the type has one.
    overflow_code: int
    #: 128 in a type that has no negative zero, and uses its place.
    nan_code: int


FLOAT8 = {
    "float8_e4m3fn": Minifloat(3, 7, 126, 127, 127),
    "float8_e4m3fnuz": Minifloat(3, 8, 127, 128, 128),
    "float8_e5m2": Minifloat(2, 15, 123, 124, 127),
    "float8_e5m2fnuz": Minifloat(2, 16, 127, 128, 128),
}
HALVES = ("float16", "bfloat16")
FLOATS = (*FLOAT8, *HALVES, "float32", "float64")
BYTES = ("int8", "uint8")
INTEGERS = (*BYTES, "int16", "uint16", "int32", "uint32", "int64", "uint64")
#: The types that kernels load and store.
ALL = ("bool", *INTEGERS, *FLOATS)
#: Types of less than a byte, each with the type that holds its values once a file is imported.
SUB_BYTE = {
    "int2": "int8",
    "uint2": "uint8",
    "int4": "int8",
    "uint4": "uint8",
    "float4_e2m1fn": "float8_e4m3fn",
}

#: The type in which each precision stores tensors.
PRECISIONS = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def check_dtype(dtype: str) -> str:
    expect("a type", dtype, str, "a name such as 'float16'")
    if dtype in SUB_BYTE:
        raise Unsupported(f"the type {dtype} is supported only for weights and quantized values")
    if dtype not in ALL:
        raise Unsupported(f"the type {dtype} is not supported; the types are {', '.join(ALL)}")
    return dtype


def checked_precision(precision: str | None) -> str | None:
    if precision not in (None, *PRECISIONS):
        raise Error(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    return precision


def to_numpy(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


ITEMSIZE = {dtype: to_numpy(dtype).itemsize for dtype in ALL}


def in_registers(dtype: str) -> str:
    """The type of arithmetic on such values: narrow floats are only ever a way to store them."""
    return "float32" if dtype.startswith(("float4", "float8", *HALVES)) else dtype


def promote(a: str, b: str) -> str:
    if a == b:
        return a
    if a in FLOATS and b in FLOATS and ITEMSIZE[a] == ITEMSIZE[b]:
        return "float32"
    return max(a, b, key=ALL.index)


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype == "bool":
        return False, True
    if "int" in dtype:
        known = ml_dtypes.iinfo(to_numpy(dtype))
        return int(known.min), int(known.max)
    highest = float(ml_dtypes.finfo(to_numpy(dtype)).max)
    return -highest, highest
