"""Operators on complex tensors, as operators on their real and imaginary parts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ansorlite.frontend.aten import indexing, pointwise, reductions, strides  # noqa: F401
from ansorlite.frontend.aten.rules import (
    DECOMPOSITIONS,
    Rule,
    as_type,
    aten,
    common_type,
    decomposes,
    device_of,
    leaves,
    prims,
)

ON_PARTS: dict[Any, Rule] = {op: r for op, r in DECOMPOSITIONS.items() if op.namespace == "prims"}
_on_parts = partial(decomposes, table=ON_PARTS)
#: The exporter holds a complex tensor as pairs, which is all that these need.
_ON_PAIRS = {
    aten.view_as_real.default,
    aten._fft_c2c.default,
    aten._fft_c2r.default,
    aten._assert_tensor_metadata.default,
    aten.sym_size.int,
}


def is_needed(op: Any, *arguments: Any) -> bool:
    """Whether the call has a complex tensor, number or type."""
    return op not in _ON_PAIRS and any(map(_is_complex, leaves(*arguments)))


def _is_complex(x: Any) -> bool:
    dtype = x.dtype if isinstance(x, Tensor) else x
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(x, complex)


def _parts(x: Any) -> tuple[Any, Any]:
    if not isinstance(x, Tensor):
        return x.real, x.imag
    if not x.is_complex():
        return x, torch.zeros_like(x)
    pairs = torch.view_as_real(x)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _promoted_parts(*operands: Any) -> list[Any]:
    dtype, where = common_type(*operands).to_real(), device_of(*operands)
    return [as_type(part, dtype, where) for x in operands for part in _parts(x)]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return _joined(length * angle.cos(), length * angle.sin())


decomposes(aten.complex.default)(_joined)
decomposes(aten.polar.default)(_polar)


def _on_each_part(op: Any, data: tuple[int, ...], *arguments: Any, **keywords: Any) -> Any:
    """For an operator that only moves or adds the values of its arguments at the places `data`."""
    if any(isinstance(x, complex) for x in keywords.values()):
        return NotImplemented
    if isinstance(keywords.get("dtype"), torch.dtype):
        if not keywords["dtype"].is_complex:
            return NotImplemented
        keywords["dtype"] = keywords["dtype"].to_real()

    def part(x: Any, which: int) -> Any:
        return [part(y, which) for y in x] if isinstance(x, list | tuple) else _parts(x)[which]

    real, imaginary = (
        op(*(part(x, which) if n in data else x for n, x in enumerate(arguments)), **keywords)
        for which in (0, 1)
    )
    if isinstance(real, Tensor):
        return _joined(real, imaginary)
    return list(map(_joined, real, imaginary))


_LINEAR = {
    (0,): """
    alias clone lift_fresh_copy permute transpose.int t expand squeeze squeeze.dim
    squeeze.dims unsqueeze slice.Tensor select.int split.Tensor split_with_sizes unbind.int cat
    stack flip roll repeat tril triu unfold gather index_select index.Tensor neg _neg_view
    scalar_tensor sum sum.dim_IntList mean mean.dim cumsum
    """,
    (0, 1): "slice_scatter select_scatter",
    (0, 2): "index_put constant_pad_nd",
    (0, 3): "scatter.src scatter_add",
    (1,): "full",
    (1, 2): "where.self",
}
for _data, _names in _LINEAR.items():
    for _name in _names.split():
        _packet, _, _form = _name.partition(".")
        _op = getattr(getattr(aten, _packet), _form or "default")
        ON_PARTS[_op] = partial(_on_each_part, _op, _data)
_on_parts(aten.view.default, aten._unsafe_view.default)(partial(_on_each_part, torch.reshape, (0,)))
_FOR_ANY_TYPE = (
    aten.full_like.default,
    aten.detach.default,
    aten.copy.default,
    aten.fill.Scalar,
    aten.fill.Tensor,
    aten.empty.memory_format,
)
for _op in *_FOR_ANY_TYPE, *strides.BY_ADDRESS, aten.diagonal_scatter.default:
    ON_PARTS[_op] = DECOMPOSITIONS[_op]
decomposes(aten._neg_view.default)(torch.neg)


@_on_parts(aten._to_copy.default)
def _converted(x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    real, imaginary = (part.to(device or x.device) for part in _parts(x))
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    if not (dtype := dtype or x.dtype).is_complex:
        return as_type(real, dtype).clone()
    return _joined(as_type(real, dtype.to_real()), as_type(imaginary, dtype.to_real()))


@_on_parts(aten._conj.default, aten._conj_physical.default, prims.conj_physical.default)
def _conjugate(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _joined(real, -imaginary)


def _sum(sign: int, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    a, b, c, d = _promoted_parts(x, y if alpha == 1 else y * alpha)
    return _joined(a + c, b + d) if sign > 0 else _joined(a - c, b - d)


_on_parts(aten.add.Tensor, aten.add.Scalar)(partial(_sum, 1))
_on_parts(aten.sub.Tensor, aten.sub.Scalar)(partial(_sum, -1))


def _product(multiply: Rule, x: Any, y: Any) -> Tensor:
    a, b, c, d = _promoted_parts(x, y)
    return _joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


_on_parts(aten.mul.Tensor, aten.mul.Scalar)(partial(_product, torch.mul))
for _op in aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default:
    ON_PARTS[_op] = partial(_product, _op)


@_on_parts(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    y = _product(lambda a, b: aten.convolution.default(a, b, None, *rest), x, weight)
    return y if bias is None else y + bias.reshape([-1] + [1] * (weight.dim() - 2))


@_on_parts(aten.div.Tensor, aten.div.Scalar)
def _quotient(x: Any, y: Any) -> Tensor:
    """The divisor is scaled first, or its square could overflow."""
    a, b, c, d = _promoted_parts(x, y)
    size = torch.maximum(c.abs(), d.abs())
    c, d = (torch.where(size == 0, unit, part / size) for unit, part in ((1.0, c), (0.0, d)))
    divisor = (c * c + d * d) * size
    return _joined((a * c + b * d) / divisor, (b * c - a * d) / divisor)


@_on_parts(aten.eq.Tensor, aten.eq.Scalar)
def _equal(x: Any, y: Any) -> Any:
    a, b, c, d = _promoted_parts(x, y)
    return (a == c) & (b == d)


@_on_parts(aten.exp.default)
def _exp(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _polar(real.exp(), imaginary)


_on_parts(aten.ne.Tensor, aten.ne.Scalar)(lambda x, y: ~_equal(x, y))
_on_parts(aten.reciprocal.default)(partial(_quotient, 1))
_on_parts(aten.abs.default)(lambda z: torch.hypot(*_parts(z)))
_on_parts(aten.angle.default)(lambda z: torch.atan2(*_parts(z)[::-1]))
_on_parts(aten.isnan.default)(lambda z: z != z)
_on_parts(prims.real.default)(lambda z: _parts(z)[0])
_on_parts(prims.imag.default)(lambda z: _parts(z)[1])
