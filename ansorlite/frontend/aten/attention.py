"""Attention. PyTorch gives zeros for a row that a mask hides whole; the exporter does not."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ansorlite.errors import Unsupported
from ansorlite.frontend.aten import trusted
from ansorlite.frontend.aten.rules import as_type, aten, decomposes, is_empty

_ATTENTION = aten.scaled_dot_product_attention.default


@decomposes(aten._safe_softmax.default)
def _softmax_or_zeros(scores: Tensor, dim: int, dtype: Any = None) -> Any:
    """A row that is all hidden gives zeros. This is the form that becomes flash attention."""
    dtype = dtype or scores.dtype
    if is_empty(scores):
        return as_type(scores, dtype).clone()
    scores = as_type(as_type(scores, dtype), torch.promote_types(dtype, torch.float32))
    peak = scores.amax(dim, keepdim=True)
    weights = (scores - peak).exp()
    weights = torch.where(peak == -math.inf, 0.0, weights / weights.sum(dim, keepdim=True))
    return as_type(weights, dtype)


@decomposes(_ATTENTION)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    if trusted.CONDITIONS[_ATTENTION](q, k, v, mask, dropout, is_causal, scale=scale):
        return NotImplemented
    if dropout:
        raise Unsupported(f"the operator {_ATTENTION} is not supported with dropout")
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if mask is not None and mask.dtype == torch.bool and not is_causal and scale > 0:
        return _as_exported(q, k, v, mask, scale, -math.inf)
    scores = q @ k.transpose(-1, -2) * scale
    if is_causal:
        queries, keys = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(keys > queries[:, None], -math.inf, scores)
    if mask is not None:
        bias = torch.where(mask, q.new_zeros([]), -math.inf) if mask.dtype == torch.bool else mask
        scores = scores + bias
    return as_type(_softmax_or_zeros(scores, -1), v.dtype) @ v


def _as_exported(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, hidden: float
) -> Tensor:
    """The exporter's formula, on which logs are keyed, with `hidden` added to hidden scores."""
    root = math.sqrt(scale) if q.dtype == torch.float64 else float(np.sqrt(np.float32(scale)))
    bias = torch.where(mask, q.new_zeros([]), hidden)
    weights = ((q * root) @ (k.transpose(-1, -2) * root) + bias).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ v


def keep_harmless_masks(module: fx.GraphModule) -> None:
    """Keep the exporter's finite score for a hidden key where a constant mask hides no whole row.

    That is a decoder's causal mask. The answer is the same, and so is the task that logs know.
    """
    constants: dict[fx.Node, None] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and all(x in constants for x in node.all_input_nodes):
            constants[node] = None
    interpreter = fx.Interpreter(module)

    def value_of(node: fx.Node) -> Any:
        if node not in interpreter.env:
            for source in node.all_input_nodes:
                value_of(source)
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[node]

    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        arguments: list[Any] = [*node.args, None]
        q, k, v, mask, *rest = arguments
        if mask not in constants or any(rest) or node.kwargs.get("enable_gqa"):
            continue
        example, shown = q.meta["val"], value_of(mask)
        scale = node.kwargs.get("scale", max(example.shape[-1], 1) ** -0.5)
        if shown.dtype == torch.bool and scale > 0 and shown.any(-1).all():
            node.target, node.kwargs = _as_exported, {}
            node.args = q, k, v, mask, scale, torch.finfo(example.dtype).min
    module.recompile()
