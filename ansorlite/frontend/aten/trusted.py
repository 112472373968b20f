"""The operators whose translation to ONNX means what they mean, and the calls for which it does.

Everything else is decomposed into these, or refused. `benchmarks/opinfo.py` checks the list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ansorlite.frontend.aten.rules import aten, is_ordinary

#: By name, since some exist only once their library is imported. Our own decompositions come
#: first, and leave to these only operands of one type, and arguments in their plain form.
ALWAYS = {
    *(
        f"aten.{name}" if "." in name else f"aten.{name}.default"
        for name in """
        abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isnan log neg reciprocal
        relu round rsqrt sigmoid sin sinh sqrt tan tanh trunc bitwise_not logical_not
        add.Tensor sub.Tensor mul.Tensor div.Tensor fmod.Tensor remainder.Tensor pow.Tensor_Tensor
        pow.Tensor_Scalar maximum minimum where.self clamp
        eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
        bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor
        bitwise_left_shift.Tensor bitwise_right_shift.Tensor
        scalar_tensor full arange.start_step _to_copy clone alias lift_fresh_copy
        view _unsafe_view permute transpose.int t expand squeeze squeeze.dim unsqueeze slice.Tensor
        select.int cat split.Tensor split_with_sizes unbind.int flip roll repeat tril triu
        constant_pad_nd floor_divide
        gather index_select embedding index.Tensor index_put scatter.src scatter_add
        scatter_reduce.two slice_scatter masked_scatter nonzero
        repeat_interleave.Tensor bincount _unique _unique2 unique_dim
        sum.dim_IntList mean.dim prod.dim_int amax amin max.dim min.dim argmax argmin cumsum
        all.dim any.dim
        _softmax _log_softmax sort topk mm bmm mv dot convolution
        avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
        view_as_real view_as_complex _fft_r2c _fft_c2c _fft_c2r
        sym_size.int sym_constrain_range_for_size _assert_scalar _assert_tensor_metadata
        _assert_async _assert_async.msg
        """.split()  # noqa: SIM905
    ),
    "torchvision.nms.default",
    "torchvision.roi_align.default",
    "torchvision.deform_conv2d.default",
    "quantized_decomposed.dequantize_per_tensor.default",
    "quantized_decomposed.dequantize_per_channel.default",
    "quantized_decomposed.quantize_per_channel.default",
}

#: The exporter makes up their other results.
FIRST_RESULT_ONLY = {aten._native_batch_norm_legit_no_training.default}

Condition = Callable[..., bool]


def _ordinary_and(condition: Condition) -> Condition:
    return lambda *args, **kwargs: is_ordinary(*args, **kwargs) and condition(*args, **kwargs)


def _has_a_size_for_each_of(count: int) -> Condition:
    """PyTorch repeats a lone stride or padding for every dimension, and the exporter does not."""

    def holds(*arguments: Any) -> bool:
        return all(len(x) in (0, count) for x in arguments if isinstance(x, Sequence))

    return holds


def _scales_are_whole(x: torch.Tensor, size: Any, *rest: Any) -> bool:
    """With other factors, ONNX and PyTorch place the samples differently."""
    return all(factor == int(factor) for factor in rest[-1] or ())


def _repeats_pixels(x: torch.Tensor, size: Any, factors: Any) -> bool:
    """With other ratios, which pixel is the nearest depends on how a quotient is rounded."""
    ratios = factors or [new / old for new, old in zip(size, x.shape[2:], strict=True)]
    return all(ratio in (1, 2, 4, 8, 16, 32) for ratio in ratios)


def _is_plain_antialiasing(x: torch.Tensor, size: Any, corners: bool, *scales: Any) -> bool:
    ratios = (new / old for new, old in zip(size, x.shape[2:], strict=True))
    return not corners and all(s in (None, r) for s, r in zip(scales, ratios, strict=False))


def _is_plain_recurrence(
    x: torch.Tensor, state: Any, weights: Any, biased: bool, layers: int, dropout: float,
    is_training: bool, *_: Any,
) -> bool:  # fmt: skip
    is_projected = isinstance(state, Sequence) and state[0].shape != state[1].shape
    return not is_projected and not (is_training and dropout)


def _is_plain_norm(
    x: torch.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> bool:
    return order in (1, 2) and bool(dim) and dtype is None


def _uses_own_statistics(x: torch.Tensor, weight: Any, bias: Any, mean: Any, *rest: Any) -> bool:
    return mean is None and rest[1]


def _is_plain_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, dropout: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> bool:  # fmt: skip
    """With a mask, the exporter gives a mean or NaN, not zeros, for a row that is all hidden."""
    has_heads = q.dim() == k.dim() == v.dim() == 4 and k.shape[1] == v.shape[1]
    return has_heads and mask is None and not dropout and (scale is None or scale > 0)


#: These are trusted where their condition holds, and decomposed elsewhere.
CONDITIONS: dict[Any, Condition] = {
    **dict.fromkeys(
        [
            getattr(aten, name).default
            for name in """
            gelu silu mish hardswish hardsigmoid hardtanh relu6 leaky_relu selu celu softplus
            _prelu_kernel glu layer_norm _native_batch_norm_legit_no_training matmul addmm bilinear
            einsum pixel_shuffle pixel_unshuffle
            """.split()  # noqa: SIM905
        ],
        is_ordinary,
    ),
    aten.masked_fill.Scalar: is_ordinary,
    aten.elu.default: _ordinary_and(lambda x, alpha=1, scale=1, input_scale=1: input_scale == 1),
    aten.linear.default: _ordinary_and(lambda x, weight, bias=None: weight.dim() == 2),
    aten.baddbmm.default: _ordinary_and(lambda *_, beta=1, alpha=1: beta != 0),
    aten.group_norm.default: _ordinary_and(lambda x, *_: x.dim() > 2),
    aten.instance_norm.default: _ordinary_and(_uses_own_statistics),
    aten.linalg_vector_norm.default: _ordinary_and(_is_plain_norm),
    aten.logsumexp.default: _ordinary_and(lambda x, dim, keepdim=False: bool(dim)),
    aten.stack.default: lambda xs, dim=0: len({x.dtype for x in xs}) == 1,
    aten.unfold.default: lambda x, dim, size, step: x.dim() > 0 and size > 0,
    aten._local_scalar_dense.default: lambda x: x.dtype != torch.float64,
    aten.im2col.default: _ordinary_and(lambda x, *_: x.dim() == 4),
    aten.col2im.default: _ordinary_and(lambda x, *_: x.dim() == 3),
    aten.scaled_dot_product_attention.default: _ordinary_and(_is_plain_attention),
    aten.lstm.input: _ordinary_and(_is_plain_recurrence),
    aten.gru.input: _ordinary_and(_is_plain_recurrence),
    **dict.fromkeys(
        [aten.grid_sampler.default, aten.grid_sampler_2d.default],
        _ordinary_and(lambda x, grid, mode, *_: mode != 2),  # Bicubic differs at the border.
    ),
    **{
        getattr(aten, f"{name}{rank}d").default: _ordinary_and(_has_a_size_for_each_of(rank))
        for name in ("conv", "max_pool")
        for rank in (1, 2, 3)
    },
    **{
        getattr(aten, f"{name}_pad{rank}d").default: lambda x, pads: min(pads) >= 0
        for name in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    aten.avg_pool1d.default: is_ordinary,
    **dict.fromkeys(
        [aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec],
        _ordinary_and(_repeats_pixels),
    ),
    **dict.fromkeys(
        [aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec, aten.upsample_trilinear3d.vec],
        _ordinary_and(_scales_are_whole),
    ),
    **dict.fromkeys(
        [aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default],
        _ordinary_and(_is_plain_antialiasing),
    ),
}
