"""Narrowing weights: which ones fp16 cannot hold, and the results that they make as extreme."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import factors
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.memo import cache_by_identity

Array = np.ndarray[Any, Any]

#: Constants below this rank are biases and gains: too few bytes to be worth any rounding.
_WEIGHT_RANK = 2
#: The relative error up to which a weight is narrowed: twice the most that a normal number suffers.
_ROUNDING_ERROR = 2.0**-10
_MOST_SPOILT = 0.75  # The share of channels that may suffer more.
_SMALLEST_NORMAL = 2.0**-14
_LARGE, _FIRST_FEW = 1 << 16, 32  # Elements.
#: Estimates of a result's size that leave its elements room on both sides, within fp16's range.
_LOWEST, _HIGHEST = 2.0**-10, 2.0**10
#: Operations that return about their operand while it is small.
_LINEAR_NEAR_ZERO = {"tanh", "erf", "sin", "tan", "asin", "atan", "sinh", "expm1", "log1p"}


def is_matrix(weight: Tensor) -> bool:
    """Whether it has enough long dimensions to be stored narrowly."""
    return sum(extent != 1 for extent in weight.shape) >= _WEIGHT_RANK


def overflows(values: Array, dtype: str) -> bool:
    """Whether a finite value is too large for the type."""
    return bool(_largest_finite(np.asarray(values)) > dtypes.limits(dtype)[1])


@cache_by_identity
def _largest_finite(values: Array) -> float:
    if _suits_torch(values):
        extremes = list(map(float, torch.aminmax(_as_torch(values))))
    else:
        extremes = [float(values.min(initial=0)), float(values.max(initial=0))]
    if not np.isfinite(extremes).all():
        return float(np.abs(values[np.isfinite(values)]).max(initial=0))
    return max(map(abs, extremes))


def cast_weight(values: Array, dtype: str) -> Array:
    """The values in that type and in C order. They are copied only if they are not so already."""
    kind = dtypes.to_numpy(dtype)
    if not (_suits_torch(values) and dtype in dtypes.FLOATS and values.dtype != kind):
        # NumPy's arithmetic turns an array of no dimensions into a scalar, which is no array.
        return np.asanyarray(values, kind, order="C")
    return _cast_large(values, dtype)


def in_float32(values: Array) -> torch.Tensor:
    """For a moment's use: unlike `cast_weight`, this keeps no copy."""
    if _suits_torch(values):
        return _as_torch(values).float()
    return torch.from_numpy(values.astype(np.float32))


@cache_by_identity
def _cast_large(values: Array, dtype: str) -> Array:
    result = np.empty(values.shape, dtypes.to_numpy(dtype))
    _as_torch(result).copy_(_as_torch(values))
    return result


def narrow_ahead(weights: Iterable[Array], precision: str | None) -> None:
    """Scan and cast now the weights that fusion will narrow, each on one core of its own.

    A loop that torch shares among the cores ends with its slowest thread. While a tuning run's
    workers start, hundreds of those take ten times as long.
    """
    if precision is None or (dtype := dtypes.PRECISIONS[precision]) not in dtypes.HALVES:
        return

    def narrow(values: Array) -> None:
        is_wide = values.dtype == np.float32 and values.squeeze().ndim >= _WEIGHT_RANK
        if is_wide and _suits_torch(values) and not overflows(values, dtype):
            cast_weight(values, dtype)

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, "narrowing", torch.set_num_threads, (1,)) as pool:
            list(pool.map(narrow, sorted(weights, key=lambda values: -values.size)))
    finally:
        torch.set_num_threads(threads)  # Threads that start later take the last setting.


def _suits_torch(values: Array) -> bool:
    """On large arrays of floats torch is many times as fast as NumPy, and uses every core."""
    is_float = values.dtype.name in ("float32", *dtypes.HALVES) and values.dtype.isnative
    return is_float and values.size >= _LARGE and values.flags.c_contiguous


def _as_torch(values: Array) -> torch.Tensor:
    """A view for as long as the array lives. Torch would warn of one that is read-only."""
    memory = (ctypes.c_char * values.nbytes).from_address(values.ctypes.data)
    bits = np.frombuffer(memoryview(memory), f"i{values.itemsize}").reshape(values.shape)
    return torch.from_numpy(bits).view(getattr(torch, values.dtype.name))


@cache_by_identity
def underflows(values: Array) -> bool:
    """Whether fp16 would cost the weight, or three quarters of its channels, their accuracy.

    Channels are tried along the first and the last long dimension. Dead ones do no harm, and some
    layers of a trained ResNet-50 have 39% of them.
    """
    values = np.atleast_2d(values.squeeze())
    if not values.size:
        return False
    for rows in values.reshape(len(values), -1), values.reshape(-1, values.shape[-1]).T:
        with np.errstate(all="ignore"):
            # Nearly always the first few elements show that the channels are large enough.
            low, parts = rows.shape[1] * _SMALLEST_NORMAL**2, (rows[:, :_FIRST_FEW], rows)
            if any(np.quantile(np.einsum("ij,ij->i", x, x), _MOST_SPOILT) > low for x in parts):
                continue
            exact = rows.astype(np.float64)
            norms = np.linalg.norm(exact, axis=1)
            errors = np.linalg.norm(exact - rows.astype(np.float16), axis=1)
        is_spoilt = np.isfinite(errors) & (errors > _ROUNDING_ERROR * norms)
        if is_spoilt.sum() > _MOST_SPOILT * np.count_nonzero(norms) or (
            np.linalg.norm(errors[is_spoilt]) > _ROUNDING_ERROR * np.linalg.norm(norms)
        ):
            return True
    return False


def out_of_range(graph: Graph) -> dict[Tensor, float]:
    """The fp32 weights that do not suit fp16, and the results that follow suit, with their sizes.

    A size is a typical element's, if all other activations are near 1.
    """
    multiplied = {
        factor.tensor
        for stage in graph.tensors
        for total in stage.reductions
        if total.op == "sum" and len(parts := factors(total.body)) > 1
        for factor in parts
        if isinstance(factor, Load)
    }
    sizes: dict[Tensor, float] = {}

    def size_of(tensor: Tensor) -> float:
        if tensor in sizes:
            return sizes[tensor]
        return 1.0 if tensor.value is None else _root_mean_square(tensor.value)

    for tensor in graph.tensors:
        if tensor.dtype != "float32":
            continue
        if tensor.body is not None:
            if any(source in sizes for source in tensor.sources) or _shrinks(tensor.body):
                size = _estimate(tensor.body, size_of)
                if 0 < size < _LOWEST or size > _HIGHEST:
                    sizes[tensor] = size
        elif tensor.value is not None and not tensor.kept:
            # A huge constant that is only added is a mask, which a softmax takes care of.
            if tensor in multiplied and overflows(tensor.value, "float16"):
                sizes[tensor] = _root_mean_square(tensor.value)
            elif underflows(tensor.value):
                sizes[tensor] = float(np.median(np.abs(tensor.value[tensor.value != 0])))
    return sizes


def _shrinks(formula: Expr) -> bool:
    """Whether it scales an element by a number that leaves little of it in fp16."""
    for node in walk(formula, stop=lambda node: isinstance(node, Load)):
        match node:
            case Apply("mul", (Const(factor), _) | (_, Const(factor))) if (
                abs(factor) < _SMALLEST_NORMAL / 4
            ):
                return True
            case Apply("div", (Load(), Const(divisor))) if abs(divisor) > 4 / _SMALLEST_NORMAL:
                return True
    return False


def _root_mean_square(values: Array) -> float:
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))


def _estimate(formula: Expr, size_of: Callable[[Tensor], float]) -> float:
    """The size of a formula's typical value."""
    sizes: dict[Any, float] = {}
    for node in walk(formula, stop=lambda node: not isinstance(node, Apply | Reduce)):
        size = 1.0
        match node:
            case Const(value):
                size = abs(value)
            case Load(tensor):
                size = size_of(tensor)
            case Reduce(op, _, body):
                size = sizes[body] * (math.sqrt(highest(node.extent)) if op == "sum" else 1)
            case Apply("mul", (a, b)):
                size = sizes[a] * sizes[b]
            case Apply("div", (a, b)):
                size = sizes[a] / (sizes[b] or 1)
            case Apply("add" | "sub", (a, b)):
                size = max(sizes[a], sizes[b])
            case Apply("max" | "min" | "where", (*_, a, b)):  # A number is a limit or a filler.
                size = max((sizes[x] for x in (a, b) if not isinstance(x, Const)), default=1)
            case Apply("sqrt", (a,)):
                size = math.sqrt(sizes[a])
            case Apply("neg" | "abs" | "cast", (a,)):
                size = sizes[a]
            case Apply(op, (a,)) if op in _LINEAR_NEAR_ZERO:
                size = min(sizes[a], 1)
        sizes[node] = size
    return sizes[formula]
