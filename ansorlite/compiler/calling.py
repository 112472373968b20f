"""The calling convention of models and kernels: NumPy in gives NumPy out, tensors give tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ansorlite.errors import Error, expect
from ansorlite.runtime.tensors import as_tensor, to_numpy

_NUMPY = np.ndarray, np.generic


def by_name(names: Collection[str], values: Sequence[Any]) -> dict[str, Any]:
    if len(values) != len(names):
        raise Error(f"the inputs are {list(names)}, but {len(values)} were given")
    return dict(zip(names, values, strict=True))


def check_names(names: Collection[str], given: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise Error(f"the inputs must be a dict with the names {list(names)}")
    if given.keys() != set(names):
        raise Error(f"the inputs are {list(names)}, not {list(given)}")


def tensors_for(types: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    check_names(types, given)
    return {name: as_tensor(given[name], name, dtype) for name, dtype in types.items()}


def check_out(out: Mapping[str, Any], names: Collection[str]) -> None:
    expect("out", out, Mapping, "a dict of arrays by name")
    if unknown := [name for name in out if name not in names]:
        raise Error(f"out has {unknown}, but the outputs are {list(names)}")


def target(array: Any, name: str, dtype: str) -> torch.Tensor:
    """The caller's array for an output, as a tensor that shares its memory."""
    tensor = as_tensor(array, name, dtype)
    usable = tensor.is_contiguous()
    if isinstance(array, np.ndarray):  # Otherwise the tensor is a copy of it.
        usable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not usable:
        raise Error(f"the array for {name!r} must be writable and contiguous")
    return tensor


def like(results: dict[str, Any], given: Iterable[Any]) -> dict[str, Any]:
    """Results of the kind, and on the device, of the first input that is not NumPy's."""
    for x in given:
        if not isinstance(x, _NUMPY):
            where = (x if isinstance(x, torch.Tensor) else from_dlpack(x)).device
            return {name: y if y.device == where else y.to(where) for name, y in results.items()}
    return {name: to_numpy(result) for name, result in results.items()}


def unwrapped(results: Mapping[str, Any]) -> Any:
    values = tuple(results.values())
    return values[0] if len(values) == 1 else values
