"""Folding batch norms into convolutions, or else into one multiplication and one addition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.nodes import Node
from ansorlite.ir import dtypes
from ansorlite.ir.tensor import Tensor, constant

#: In deviations. A mean further from zero is subtracted first, or digits would cancel.
_FURTHEST_MEAN = 32


def gain_and_shift(statistics: Sequence[Tensor], epsilon: float) -> tuple[Tensor, Tensor] | None:
    """`a` and `b` such that a batch norm with these known parameters is `x * a + b`."""
    if len(statistics) != 4 or not all(
        is_known(x) and x.shape == statistics[0].shape for x in statistics
    ):
        return None
    gamma, beta, mean, variance = (value_of(x).astype(float) for x in statistics)
    dtype = dtypes.in_registers(statistics[0].dtype)
    with np.errstate(all="ignore"):
        inverse = 1 / np.sqrt(variance + epsilon)
        gain, shift = (x.astype(dtype) for x in (gamma * inverse, beta - mean * gamma * inverse))
        is_safe = (np.abs(mean) * inverse <= _FURTHEST_MEAN) & np.isfinite([gain, shift])
    return (constant(gain), constant(shift)) if is_safe.all() else None


def fold_batch_norms(
    nodes: list[Node], values: dict[str, Tensor], wanted: Sequence[str]
) -> list[Node]:
    """Move each batch norm into the weights of the convolution that feeds it alone."""
    uses = Counter([*wanted, *(name for node in nodes for name in node.reads)])
    producers = {node.outputs[0]: node for node in nodes}
    replacements: dict[str, Node | None] = {}

    def stored_weight(name: str) -> Tensor | None:
        while name in producers and producers[name].operator == "Identity":
            name = producers[name].inputs[0]
        return values[name] if name in values and is_known(values[name]) else None

    for norm in nodes:
        if norm.operator != "BatchNormalization" or len(norm.inputs) != 5 or len(norm.outputs) > 1:
            continue
        conv, attributes = producers.get(norm.inputs[0]), norm.attributes
        if conv is None or conv.operator != "Conv" or uses[norm.inputs[0]] > 1:
            continue
        parameters = [stored_weight(name) for name in norm.inputs[1:] + conv.inputs[1:] if name]
        known = [tensor for tensor in parameters if tensor is not None]
        if len(known) < max(len(parameters), 5) or attributes.get("training_mode"):
            continue
        gamma, beta, mean, variance, weight, *bias = (value_of(t).astype(float) for t in known)
        if any(x.shape != weight.shape[:1] for x in (gamma, beta, mean, variance, *bias)):
            continue
        gain = gamma / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        scaled = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        shift = (sum(bias) - mean) * gain + beta
        dtype = value_of(known[4]).dtype
        if max(np.abs(scaled).max(), np.abs(shift).max()) > dtypes.limits(dtype.name)[1]:
            continue
        names = f"{norm.outputs[0]}\0weight", f"{norm.outputs[0]}\0bias"
        values.update(zip(names, (constant(x.astype(dtype)) for x in (scaled, shift)), strict=True))
        inputs = (conv.inputs[0], *names)
        replacements[conv.outputs[0]] = replace(conv, inputs=inputs, outputs=norm.outputs[:1])
        replacements[norm.outputs[0]] = None
    kept = (replacements.get(node.outputs[0], node) for node in nodes)
    return [node for node in kept if node is not None]
