"""Reductions, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.batch_norms import gain_and_shift
from ansorlite.frontend.demands import demand_equal
from ansorlite.frontend.folding import integers
from ansorlite.frontend.operators.image_norms import (
    for_each_channel,
    grouped_image,
    has_groups,
    has_large_groups,
    standardise_image,
)
from ansorlite.frontend.operators.shapes import Ints, at_or, reshaped
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, exp, log, softmax, sqrt, where
from ansorlite.ir.expr import Expr, apply, cast
from ansorlite.ir.index import Ix, highest, product
from ansorlite.ir.tensor import Tensor, compute, elementwise, sum_over

Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _length(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else x.astype("float64")
    return (real * real).reduce("sum", axes, keepdims, lambda total, _: cast(sqrt(total), x.dtype))


def _log_sum_exp(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else x.astype("float64")
    peak = elementwise(lambda top: where(abs(top) < math.inf, top, 0), real.max(axes, True))
    total: Tensor = log(exp(real - peak).sum(axes, keepdims))
    return (total + peak.reshape(total.shape)).astype(x.dtype)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": Tensor.sum,
    "ReduceMean": Tensor.mean,
    "ReduceMax": Tensor.max,
    "ReduceMin": lambda x, axes, keep: x.reduce("min", axes, keep),
    "ReduceProd": lambda x, axes, keep: x.reduce("prod", axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
    "ReduceL1": lambda x, axes, keep: abs(x).sum(axes, keep),
    "ReduceL2": _length,
    "ReduceLogSum": lambda x, axes, keep: log(x.sum(axes, keep)).astype(x.dtype),
    "ReduceLogSumExp": _log_sum_exp,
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


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (abs(x) ** p).sum(range(2, x.rank), keepdims=True) ** (1 / p)


@lowers("Softmax", since=13)
def softmax_along(x: Tensor, *, axis: int = -1) -> Tensor:
    return softmax(x, axis)


@lowers("Softmax")
def softmax_from(x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax(x, list(range(x.dim(axis), x.rank)))


@lowers("LogSoftmax", since=13)
def log_softmax_along(x: Tensor, *, axis: int | list[int] = -1) -> Tensor:
    """The maximum's own 1 stays out of the sum, which would round away all that is far below it."""
    shifted = x - x.max(axis, keepdims=True)
    peaks = equal(shifted, 0).astype(x.dtype).sum(axis, keepdims=True)
    others = elementwise(lambda v: where(equal(v, 0), 0, exp(v)), shifted).sum(axis, keepdims=True)
    return elementwise(
        lambda v, n, rest: v - apply("log1p", rest + (n - 1)), shifted, peaks, others
    )


@lowers("LogSoftmax")
def log_softmax_from(x: Tensor, *, axis: int = 1) -> Tensor:
    return log_softmax_along(x, axis=list(range(x.dim(axis), x.rank)))


def standardise(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised tensor, its mean and its inverse deviation.

    Two passes keep a large mean from cancelling digits.
    """
    dims = list(axes)
    mean = x.mean(dims, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdims=True)
    inverse = elementwise(lambda v: 1 / sqrt(v + epsilon), variance)
    return centred * inverse, mean, inverse


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return reshaped(parameter, [x.shape[1] if x.rank > 1 else 1, *[1] * (x.rank - 2)])


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Normalise in two passes; ONNX before opset 29 subtracts two large squares."""
    centred = x - x.mean(axes or None, keepdims=True)
    result: Tensor = centred / (sqrt((centred * centred).mean(axes or None, True)) + epsilon)
    return result


@lowers("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = {1: _REDUCERS["ReduceL1"], 2: _length}[p](x, [axis], True)
    return elementwise(lambda v, n: where(equal(n, 0), 0, v / n), x, length)


@lowers("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        squares = sum_over(size, lambda k: at_or(x, [n, c + k - (size - 1) // 2, *place], 0) ** 2)
        return x[(n, c, *place)] / (bias + alpha / size * squares) ** beta

    return compute(x.shape, element)


@lowers(
    "LayerNormalization", broadcasts=True
)  # onnxruntime writes it into files of opsets before 17 too.
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    unit, mean, inverse = standardise(x, range(x.dim(axis), x.rank), epsilon)
    y = unit * scale if bias is None else unit * scale + bias
    return y, mean.astype("float32"), inverse.astype("float32")


@lowers("RMSNormalization", since=23, broadcasts=True)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    square = (x * x).mean(range(x.dim(axis), x.rank), keepdims=True)
    return (x * elementwise(lambda v: 1 / sqrt(v + epsilon), square) * scale).astype(scale.dtype)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if (
        scale.shape == bias.shape == x.shape[1:2]
        and (image := grouped_image(x, x.shape[1])) is not None
        and (image is not x or has_large_groups(x, x.shape[1]))
    ):
        scale, bias = (for_each_channel(p, image.shape[1]) for p in (scale, bias))
        return reshaped(
            group_norm(image, scale, bias, num_groups=highest(x.shape[1]), epsilon=epsilon), x.shape
        )
    unit = standardise(x, range(2, x.rank), epsilon)[0]
    return unit * per_channel(scale, x) + per_channel(bias, x)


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
    demand_equal(x.shape[1] % num_groups, 0)
    if has_groups(x, num_groups):
        unit = standardise_image(x, num_groups, epsilon)
    else:
        groups = reshaped(x, [x.shape[0], num_groups, product(x.shape[1:]) // num_groups])
        unit = reshaped(standardise(groups, [2], epsilon)[0], x.shape)
    gain, shift = per_channel(scale, x), per_channel(bias, x)
    # Exporters write ones and zeros here, and the real values after.
    return unit if _is_all(scale, 1) and _is_all(bias, 0) else unit * gain + shift


def _is_all(parameter: Tensor, number: int) -> bool:
    return parameter.value is not None and bool((parameter.value == number).all())


@lowers("GroupNormalization", since=18)
def group_norm_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """Before opset 21, each group has one scale and one bias."""
    if not scale.shape == bias.shape == (num_groups,):
        raise Error(f"the scale and the bias need one value for each of {num_groups} groups")
    scale, bias = (for_each_channel(p, x.shape[1]) for p in (scale, bias))
    return group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@lowers("BatchNormalization")
def batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> Tensor:
    if training_mode or outputs > 1:  # Before opset 14, further outputs mean training.
        raise Unsupported("training mode is not supported")
    if spatial and (affine := gain_and_shift(statistics, epsilon)):
        gain, shift = (per_channel(p, x) for p in affine)
        return elementwise(lambda v, a, b: v * a + b, x, gain, shift).astype(x.dtype)
    return elementwise(
        lambda v, scale, bias, mean, variance: (
            (v - mean) * (scale / sqrt(variance + epsilon)) + bias
        ),
        x,
        *(per_channel(p, x) if spatial else p.reshape(x.shape[1:]) for p in statistics),
    ).astype(x.dtype)
