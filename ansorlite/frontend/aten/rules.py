"""The table of our own decompositions, and the tests of arguments that they share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

#: Takes an operator's arguments. Gives its results, or `NotImplemented` to pass on this call.
Rule = Callable[..., Any]

DECOMPOSITIONS: dict[Any, Rule] = {}
HALVES = torch.float16, torch.bfloat16


def decomposes(*operators: Any, table: dict[Any, Rule] = DECOMPOSITIONS) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(operators, rule))
        return rule

    return register


def leaves(*arguments: Any) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from leaves(*argument)
        else:
            yield argument


def is_empty(x: torch.Tensor) -> bool:
    """A size that depends on values does not count."""
    return statically_known_true(x.numel() == 0)


def is_ordinary(*arguments: Any, **keywords: Any) -> bool:
    """Whether the exporter's shortcuts hold: it writes constants in fp32, and expects elements.

    The first tensor must hold floats and have a dimension.
    """
    tensors = [x for x in leaves(*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
    if any(x.dtype == torch.float64 or is_empty(x) for x in tensors):
        return False
    return tensors[0].is_floating_point() and tensors[0].dim() > 0


def keeps_its_digits(number: Any, dtype: torch.dtype) -> bool:
    """Whether a Python number survives as a constant of a 16-bit type, to that type's precision."""
    if not isinstance(number, int | float):
        return False
    size, limits = abs(number), torch.finfo(dtype)
    return size == 0 or not np.isfinite(float(size)) or limits.tiny <= size <= limits.max


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type of a function such as `sin` of such values."""
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def common_type(a: Any, b: Any) -> torch.dtype:
    """The type to which PyTorch promotes two tensors or numbers."""
    stand_ins: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(stand_ins.get(type(x), x) for x in (a, b)))


def as_type(x: Any, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """A tensor of that type, from a tensor or from a number."""
    if not isinstance(x, torch.Tensor):
        return aten.scalar_tensor.default(x, dtype=dtype, device=device)
    return x if x.dtype == dtype else aten._to_copy.default(x, dtype=dtype)


def device_of(*arguments: Any) -> torch.device:
    """A CPU scalar may be an operand of a GPU's operator."""
    devices = [x.device for x in arguments if isinstance(x, torch.Tensor)]
    return max(devices, key=lambda device: device.type != "cpu")


def in_floats(formula: Rule) -> Rule:
    """The formula on its operands as floats of at least 32 bits, as PyTorch computes them."""

    @functools.wraps(formula)
    def rule(*operands: Any) -> Any:
        dtype = real_type(common_type(operands[0], operands[-1]))
        wide, where = torch.promote_types(dtype, torch.float32), device_of(*operands)
        return as_type(formula(*(as_type(x, wide, where) for x in operands)), dtype)

    return rule
