"""Operators that work element by element, and those that make tensors from numbers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ansorlite.frontend.aten.rules import (
    DECOMPOSITIONS,
    HALVES,
    as_type,
    aten,
    common_type,
    decomposes,
    device_of,
    in_floats,
    is_ordinary,
    keeps_its_digits,
    prims,
    real_type,
)

# Operands of one type


def _on_floats(op: Any, x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else op(as_type(x, real_type(x.dtype)))


_REAL = "acos acosh asin asinh atan atanh cos cosh erf exp log reciprocal rsqrt sin sinh sqrt tan"
for _name in [*_REAL.split(), "tanh", "sigmoid"]:
    _op = getattr(aten, _name).default
    DECOMPOSITIONS[_op] = partial(_on_floats, _op)


@decomposes(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)
def _rounding(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


def _binary(op: Any, is_arithmetic: bool, a: Any, b: Any) -> Any:
    """The operator on two tensors of one type. The exporter would round a number to fp32."""
    dtype = common_type(a, b)
    dtype = computed = real_type(dtype) if op is aten.div.Tensor else dtype
    if all(isinstance(x, Tensor) and x.dtype == dtype for x in (a, b)):
        return NotImplemented
    if is_arithmetic and dtype in HALVES:
        # PyTorch does not narrow a scalar, so a half may be scaled by 1e-8 or by 1e5.
        scalars = (x for x in (a, b) if not isinstance(x, Tensor) or x.dtype != dtype)
        computed = dtype if all(keeps_its_digits(x, dtype) for x in scalars) else torch.float32
    result = op(*(as_type(x, computed, device_of(a, b)) for x in (a, b)))
    return as_type(result, dtype) if is_arithmetic else result


def _register_binary(op: Any, is_arithmetic: bool) -> None:
    """Every form of the operator that has a number for an operand becomes this one."""
    packet = op.overloadpacket
    for form in {"Scalar", "Scalar_Tensor", "Tensor_Scalar"}.intersection(packet.overloads()):
        DECOMPOSITIONS[getattr(packet, form)] = partial(_binary, op, is_arithmetic)
    DECOMPOSITIONS[op] = partial(_binary, op, is_arithmetic)


_BITWISE = [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]
for _name in "mul", "div", "fmod", *_BITWISE:
    _register_binary(getattr(aten, _name).Tensor, is_arithmetic=True)
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _register_binary(getattr(aten, _name).Tensor, is_arithmetic=False)
for _op in aten.maximum.default, aten.minimum.default, aten.pow.Tensor_Tensor:
    _register_binary(_op, is_arithmetic=True)


decomposes(aten.__lshift__.Tensor, aten.__lshift__.Scalar)(torch.bitwise_left_shift)
decomposes(aten.__rshift__.Tensor, aten.__rshift__.Scalar)(torch.bitwise_right_shift)


def _scaled_sum(op: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    if common_type(a, b) == torch.bool:  # The exporter would count to two.
        return as_type(a, torch.bool, device_of(a, b)) | (b & bool(alpha))
    if isinstance(alpha, int | float) and alpha == 1:
        return _binary(op, True, a, b)
    dtype, where = common_type(a, b), device_of(a, b)
    wide = torch.float32 if dtype in HALVES else dtype
    a, b, alpha = (as_type(x, wide, where) for x in (a, b, alpha))
    return as_type(op(a, b * alpha), dtype)


decomposes(aten.add.Tensor, aten.add.Scalar)(partial(_scaled_sum, aten.add.Tensor))
decomposes(aten.sub.Tensor, aten.sub.Scalar)(partial(_scaled_sum, aten.sub.Tensor))


@decomposes(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: Any) -> Any:
    """PyTorch takes a root for a power of one half, which differs at minus infinity."""
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if x.dtype in HALVES and exponent not in range(-8, 9):
        return as_type(as_type(x, torch.float32) ** exponent, x.dtype)
    if x.is_floating_point() and isinstance(exponent, int | float):
        return NotImplemented
    return _binary(aten.pow.Tensor_Tensor, True, x, exponent)


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Any:
    """The exporter subtracts a rounded product, which is far off for large quotients."""

    def by_the_sign_of_the_divisor(a: Tensor, b: Tensor) -> Tensor:
        rest = torch.fmod(a, b)
        return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)

    if common_type(a, b).is_floating_point:
        return in_floats(by_the_sign_of_the_divisor)(a, b)
    return _binary(aten.remainder.Tensor, True, a, b)


@decomposes(aten.floor_divide.default)
def _floor_divide(a: Any, b: Any) -> Any:
    """The floor of the exact quotient, which a rounded quotient can pass."""

    def of_floats(a: Tensor, b: Tensor) -> Tensor:
        rest = torch.fmod(a, b)
        whole = (a - rest) / b - as_type((rest != 0) & ((rest < 0) != (b < 0)), a.dtype)
        return torch.where(b == 0, a / b, whole.floor() + (whole - whole.floor() > 0.5))

    if common_type(a, b).is_floating_point:
        return in_floats(of_floats)(a, b)
    return _binary(aten.floor_divide.default, True, a, b)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers as floats."""
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return aten.floor_divide.default(a, b)
    if common_type(a, b).is_floating_point:
        return torch.trunc(a / b)
    return aten.floor_divide.default(a - torch.fmod(a, b), b)


@decomposes(aten.where.self)
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    if a.dtype == b.dtype and condition.dtype == torch.bool:
        return NotImplemented
    dtype = common_type(a, b)
    return torch.where(as_type(condition, torch.bool), as_type(a, dtype), as_type(b, dtype))


@decomposes(aten.clamp.default)
def _clamp_to_numbers(x: Tensor, low: Any = None, high: Any = None) -> Any:
    return NotImplemented if is_ordinary(x) else _clamp(x, low, high)


@decomposes(aten.clamp.Tensor)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    for bound, limit in (low, torch.maximum), (high, torch.minimum):
        if bound is not None:
            x = limit(x, as_type(bound, common_type(x, bound), x.device))
    return x


def _logical(op: Any, a: Tensor, b: Tensor) -> Any:
    return op(as_type(a, torch.bool), as_type(b, torch.bool))


for _name in "and", "or", "xor":
    decomposes(getattr(aten, f"logical_{_name}").default)(
        partial(_logical, getattr(aten, f"bitwise_{_name}").Tensor)
    )

# Functions that the exporter computes by a formula that fails for some values


@decomposes(aten.isnan.default)
def _is_nan(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x != x


@decomposes(aten.sign.default)
def _sign(x: Tensor) -> Any:
    return x.clone() if x.dtype == torch.bool else as_type(x > 0, x.dtype) - as_type(x < 0, x.dtype)


@decomposes(aten.signbit.default)
def _sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes(aten.log1p.default)
@in_floats
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, 2 * torch.atanh(x / (2 + x)), torch.log(1 + x))


@decomposes(aten.expm1.default)
@in_floats
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, 2 * torch.sinh(x / 2) * torch.exp(x / 2), torch.exp(x) - 1)


decomposes(aten.exp2.default)(in_floats(lambda x: 2**x))


def _logarithm(base: int, x: Tensor) -> Any:
    """Exact for the powers of the base, since programs round such logarithms to integers."""
    wide = as_type(x, torch.float64)
    y = wide.log() / math.log(base)
    return as_type(torch.where(base ** y.round() == wide, y.round(), y), real_type(x.dtype))


decomposes(aten.log2.default)(partial(_logarithm, 2))
decomposes(aten.log10.default)(partial(_logarithm, 10))


def _scaled_tail(x: Tensor) -> Tensor:
    """`exp(x²) erfc(x)` from 2 upwards, by Laplace's continued fraction."""
    fraction = x
    for term in range(48 if x.dtype == torch.float64 else 14, 0, -1):
        fraction = x + term / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


@decomposes(aten.erfc.default)
@in_floats
def _erfc(x: Tensor) -> Tensor:
    return torch.where(x > 2, _scaled_tail(x) * torch.exp(-x * x), 1 - x.erf())


@decomposes(aten.special_erfcx.default)
@in_floats
def _erfcx(x: Tensor) -> Tensor:
    return torch.where(x > 2, _scaled_tail(x), (1 - x.erf()) * torch.exp(x * x))


@decomposes(aten.atan2.default)
@in_floats
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """With the angles that C gives for zeros and infinities."""
    slope = torch.where(y == 0, x.isnan() * x.abs().clamp(max=1), (y / x).abs())
    angle = torch.where(x.isinf() & y.isinf(), 1.0, slope).atan()
    angle = torch.where(x.signbit(), math.pi - angle, angle)
    return torch.where(y.signbit(), -angle, angle)


@decomposes(aten.hypot.default)
@in_floats
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Without squares that overflow."""
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = torch.where(large == 0, 0.0, large * (1 + (small / large) ** 2).sqrt())
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@decomposes(aten.angle.default)
@in_floats
def _angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, as_type(x < 0, x.dtype) * math.pi)


decomposes(aten.fmax.default)(lambda a, b: torch.where((a > b) | b.isnan(), a, b))
decomposes(aten.fmin.default)(lambda a, b: torch.where((a < b) | b.isnan(), a, b))


@decomposes(aten.fake_quantize_per_tensor_affine.default)
@decomposes(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def _fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Any:
    scale = as_type(scale, torch.float32, x.device)
    steps = (as_type(x, torch.float32) * scale.reciprocal()).round() + zero
    return as_type((steps.clamp(low, high) - zero) * scale, x.dtype)


@decomposes(aten.fake_quantize_per_channel_affine.default)
def _fake_quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *ends: int) -> Any:
    if zero.is_floating_point():
        return NotImplemented
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    return _fake_quantize(x, scale.reshape(shape), zero.reshape(shape), *ends)


# Tensors from numbers


@decomposes(aten.full.default)
def _full(size: Any, value: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (None, torch.float64) and not (isinstance(value, float) and abs(value) > 2**24):
        return NotImplemented
    dtype = dtype or common_type(value, value)
    return as_type(value, dtype, device).expand(size).contiguous()


@decomposes(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def _empty(size: Any, *_: Any, dtype: Any = None, device: Any = None, **__: Any) -> Any:
    return torch.full(size, 0, dtype=dtype or torch.get_default_dtype(), device=device)


@decomposes(aten.full_like.default)
def _full_like(x: Tensor, value: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.full(x.shape, value, dtype=dtype or x.dtype, device=device or x.device)


@decomposes(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The exporter does not broadcast the source."""
    return as_type(source, x.dtype).to(x.device).expand(x.shape).clone()


@decomposes(aten.fill.Scalar, aten.fill.Tensor)
def _fill(x: Tensor, value: Any) -> Any:
    return _copy(x, as_type(value, x.dtype, x.device))


@decomposes(aten.arange.start_step)
def _range(
    start: Any, end: Any, step: Any = 1, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    """The exporter counts in the result's own type, and reads a fraction as fp32."""
    is_whole = all(isinstance(x, int | torch.SymInt) for x in (start, end, step))
    if is_whole and dtype in (None, torch.int64):
        return NotImplemented
    if is_whole:
        return as_type(aten.arange.start_step(start, end, step, device=device), dtype)
    dtype = dtype or torch.get_default_dtype()
    count = math.ceil((end - start) / step)
    if not dtype.is_floating_point:
        start, step = int(start), int(step)
    return as_type(torch.arange(count, dtype=torch.float64, device=device) * step + start, dtype)


def _window(
    weights: tuple[float, ...], length: int, periodic: bool = True, *own: float, **keywords: Any
) -> Any:
    """A sum of cosines. ONNX's Hamming window has other weights."""
    dtype = keywords.get("dtype") or torch.get_default_dtype()
    places = torch.arange(length, dtype=torch.float64, device=keywords.get("device"))
    if length == 1:
        return as_type(places + 1, dtype)
    angles = places * (2 * math.pi / max(length - (not periodic), 1))
    terms = enumerate([*own, *weights[len(own) :]])
    return as_type(sum((-1) ** n * weight * (n * angles).cos() for n, weight in terms), dtype)


for _packet, _weights in (
    (aten.hann_window, (0.5, 0.5)),
    (aten.hamming_window, (0.54, 0.46)),
    (aten.blackman_window, (0.42, 0.5, 0.08)),
):
    for _form in _packet.overloads():
        if not _form.endswith("out"):
            DECOMPOSITIONS[getattr(_packet, _form)] = partial(_window, _weights)

# The primitives in which PyTorch's decompositions end, as the operators of the same meaning

_PRIMITIVES = """
abs ceil floor round trunc neg sign signbit tanh log1p expm1 exp2 log2 log10 erfc atan2 hypot
add sub mul fmod remainder pow maximum minimum fmax fmin eq ne lt le gt ge where isfinite
bitwise_and bitwise_or bitwise_xor bitwise_not
"""
for _name in [*_PRIMITIVES.split(), *_REAL.split()]:
    DECOMPOSITIONS[getattr(prims, _name).default] = getattr(torch, _name)
decomposes(prims.erfcx.default)(aten.special_erfcx.default)
decomposes(prims.shift_left.default)(torch.bitwise_left_shift)
decomposes(prims.shift_right_arithmetic.default)(torch.bitwise_right_shift)
decomposes(prims.convert_element_type.default)(as_type)
decomposes(prims.device_put.default)(lambda x, device, non_blocking=False: x.to(device))
decomposes(prims.empty_strided.default, prims.empty_permuted.default)(_empty)
decomposes(prims.fill.default)(_fill)


@decomposes(prims.div.default)
def _primitive_quotient(a: Any, b: Any) -> Any:
    dtype = common_type(a, b)
    is_whole = not dtype.is_floating_point and not dtype.is_complex
    return _divide(a, b, rounding_mode="trunc" if is_whole else None)


@decomposes(prims.iota.default)
def _iota(length: int, *, start: int, step: int, dtype: Any, device: Any, **_: Any) -> Any:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=device)
