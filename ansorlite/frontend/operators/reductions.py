"""Reductions, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ansorlite.errors import Unsupported
from ansorlite.frontend.folding import integers
from ansorlite.frontend.operators.shapes import Ints
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes
from ansorlite.ir.define import exp, log, softmax, sqrt
from ansorlite.ir.expr import cast
from ansorlite.ir.index import product
from ansorlite.ir.tensor import Tensor, elementwise

Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _length(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else x.astype("float64")
    return (real * real).reduce("sum", axes, keepdims, lambda total, _: cast(sqrt(total), x.dtype))


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": Tensor.sum,
    "ReduceMean": Tensor.mean,
    "ReduceMax": Tensor.max,
    "ReduceMin": lambda x, axes, keep: x.reduce("min", axes, keep),
    "ReduceProd": lambda x, axes, keep: x.reduce("prod", axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
    "ReduceL1": lambda x, axes, keep: abs(x).sum(axes, keep),
    "ReduceL2": _length,
}


def _reduce_operator(reducer: Reducer) -> Callable[..., Tensor]:
    def lowering(
        x: Tensor, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        default = [] if noop_with_empty_axes else list(range(x.rank))
        return reducer(x, integers(axes, "axes") or default, bool(keepdims))

    return lowering


for _operator, _reducer in _REDUCERS.items():
    lowers(_operator)(_reduce_operator(_reducer))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank), keepdims=True)


@lowers("Softmax", since=13)
def softmax_along(x: Tensor, *, axis: int = -1) -> Tensor:
    return softmax(x, axis)


@lowers("Softmax")
def softmax_from(x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax(x, list(range(x.dim(axis), x.rank)))


@lowers("LogSoftmax", since=13)
def log_softmax_along(x: Tensor, *, axis: int | list[int] = -1) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    result: Tensor = shifted - log(exp(shifted).sum(axis, keepdims=True))
    return result


@lowers("LogSoftmax")
def log_softmax_from(x: Tensor, *, axis: int = 1) -> Tensor:
    return log_softmax_along(x, axis=list(range(x.dim(axis), x.rank)))


def standardised(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the inverse deviation. Two passes keep a large mean from eating digits."""
    dims = list(axes)
    mean = x.mean(dims, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdims=True)
    inverse = elementwise(lambda v: 1 / sqrt(v + epsilon), variance)
    return centred * inverse, mean, inverse


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter.reshape([x.shape[1] if x.rank > 1 else 1, *[1] * (x.rank - 2)])


@lowers("LayerNormalization", since=17)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    unit, mean, inverse = standardised(x, range(x.dim(axis), x.rank), epsilon)
    y = unit * scale if bias is None else unit * scale + bias
    return y, mean.astype("float32"), inverse.astype("float32")


@lowers("RMSNormalization", since=23)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    square = (x * x).mean(range(x.dim(axis), x.rank), keepdims=True)
    return (x * elementwise(lambda v: 1 / sqrt(v + epsilon), square) * scale).astype(scale.dtype)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    unit = standardised(x, range(2, x.rank), epsilon)[0]
    return unit * _per_channel(scale, x) + _per_channel(bias, x)


@lowers("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    groups = x.reshape([x.shape[0], num_groups, product(x.shape[1:]) // num_groups])
    unit = standardised(groups, [2], epsilon)[0].reshape(x.shape)
    return unit * _per_channel(scale, x) + _per_channel(bias, x)


@lowers("BatchNormalization")
def batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise Unsupported("training mode is not supported")
    return elementwise(
        lambda v, scale, bias, mean, variance: (
            (v - mean) * (scale / sqrt(variance + epsilon)) + bias
        ),
        x,
        *(_per_channel(parameter, x) for parameter in statistics),
    ).astype(x.dtype)
