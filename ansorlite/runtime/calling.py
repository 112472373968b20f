"""The calling convention of models and kernels: NumPy in gives NumPy out, tensors give tensors."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ansorlite.errors import Error, expect
from ansorlite.ir import dtypes
from ansorlite.runtime.tensors import as_tensor, from_numpy, to_numpy, type_name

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


def tensors_for(types: Mapping[str, str | None], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each input as a tensor of its type. One without a type, such as text, stays as it is."""
    check_names(types, given)
    return {
        name: as_tensor(given[name], name, dtype) if dtype else given[name]
        for name, dtype in types.items()
    }


def targets_for(names: Collection[str], out: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The caller's arrays for some outputs, as tensors that share their memory."""
    expect("out", out, Mapping, "a dict of arrays by name")
    if unknown := [name for name in out if name not in names]:
        raise Error(f"out has {unknown}, but the outputs are {list(names)}")
    targets = {name: as_tensor(array, name) for name, array in out.items()}
    for name, array in out.items():
        usable = targets[name].is_contiguous()
        if isinstance(array, np.ndarray):  # Otherwise the tensor is a copy of it.
            usable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
        if not usable:
            raise Error(f"the array for {name!r} must be writable and contiguous")
    return targets


def check_target(name: str, target: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if target.dtype != dtype:
        wanted = str(dtype).removeprefix("torch.")
        raise Error(f"{name!r} must have the type {wanted}, not {type_name(target)}")
    if target.shape != shape:
        raise Error(
            f"the array for {name!r} must have the shape {list(shape)}, not {list(target.shape)}"
        )


def home_of(inputs: Iterable[Any]) -> torch.device | None:
    """Where results go: to the device of the first input that is a tensor. None means NumPy."""
    for x in inputs:
        if isinstance(x, torch.Tensor):
            return x.device
        if hasattr(x, "__dlpack__") and not isinstance(x, _NUMPY):
            return from_dlpack(x).device
    return None


def results_on(home: torch.device | None, results: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor on that device, or as a NumPy array. Anything else stays as it is."""
    return {
        name: y if not torch.is_tensor(y) else to_numpy(y) if home is None else y.to(home)
        for name, y in results.items()
    }


def is_numeric(value: Any) -> bool:
    """Whether it is an array that kernels can read."""
    return isinstance(value, np.ndarray) and value.dtype.name in dtypes.ALL


def adopt(value: Any) -> Any:
    """A result of onnxruntime, as a tensor if it can be one."""
    return from_numpy(value) if is_numeric(value) else value


def clone(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else copy.deepcopy(value)


def unwrap(results: Mapping[str, Any]) -> Any:
    values = tuple(results.values())
    return values[0] if len(values) == 1 else values
