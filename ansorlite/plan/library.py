"""A call of cuBLAS or cuDNN, as data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import metadata

CUBLAS, CUDNN = LIBRARIES = "cuBLAS", "cuDNN"


@cache
def library_version() -> str:
    """The libraries come with torch, so its version stands for theirs."""
    return f"torch-{metadata.version('torch')}"


@dataclass(frozen=True)
class View:
    """Elements of input number `slot`, by extents and strides, and then regrouped as `shape`."""

    slot: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LibraryCall:
    """cuBLAS takes `[batch, rows, depth]`, `[batch, columns, depth]` and perhaps a bias.

    cuDNN takes images and filters. They and its result have their channels last.
    """

    name: str
    version: str
    operands: tuple[View, ...]
    #: What the operands are converted to. It may be "tf32".
    operand_type: str
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    groups: int = 1
