"""The calling convention of models and kernels: NumPy in gives NumPy out, tensors give tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ansorlite.errors import Error
from ansorlite.runtime.tensors import as_tensor, to_numpy

_NUMPY = np.ndarray, np.generic


def by_name(names: Collection[str], values: Sequence[Any]) -> dict[str, Any]:
    if len(values) != len(names):
        raise Error(f"the inputs are {list(names)}, but {len(values)} were given")
    return dict(zip(names, values, strict=True))


def tensors_for(types: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    if not isinstance(given, Mapping):
        raise Error(f"the inputs must be a dict with the names {list(types)}")
    if given.keys() != types.keys():
        raise Error(f"the inputs are {list(types)}, not {list(given)}")
    return {name: as_tensor(given[name], name, dtype) for name, dtype in types.items()}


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
