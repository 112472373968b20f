"""The passes that turn a quantized graph, as ONNX defines it, into one that kernels run well."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ansorlite.frontend.folding import is_known, is_quantized_weight, loaded_constant, value_of
from ansorlite.frontend.narrow.attention import attention_stages
from ansorlite.frontend.narrow.pieces import quantize_pieces
from ansorlite.frontend.narrow.products import narrow_product, without_padding
from ansorlite.frontend.narrow.requantizing import Requantizer, unchanged_steps
from ansorlite.frontend.narrow.weights import NarrowWeights
from ansorlite.ir import dtypes
from ansorlite.ir.definition import inliner, redirect_loads
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce, apply, cast, const, reduction
from ansorlite.ir.graph import Graph
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.quantization import as_quantized, dequantize, is_dynamic_range
from ansorlite.ir.recurrence import step_stages
from ansorlite.ir.structure import is_statistic, loads_in
from ansorlite.ir.tensor import Tensor, constant, topological

#: Gets a tensor of the graph, and its copy that reads what has already been rewritten.
Rewrite = Callable[[Tensor, Tensor], Tensor]


def keep_narrow(graph: Graph) -> Graph:
    """A graph with nothing quantized in it is returned as it is."""
    if not any(map(_is_narrow, graph.tensors)):
        return graph
    graph = _rewrite_stages(graph, _in_whole_bytes)
    graph = _rewrite_stages(graph, partial(quantize_pieces, graph), skips_steps=True)
    graph = _rewrite_stages(graph, _keep_steps(graph), skips_steps=True)
    graph = _rewrite_stages(graph, _narrow_operands(graph), skips_steps=True)
    graph = _rewrite_stages(graph, _fold_weights(graph))
    graph = _rewrite_stages(graph, _recompute_range_scalars(), skips_steps=True)
    graph = _rewrite_stages(graph, _dequantize_in_readers(graph), skips_steps=True)
    graph = _rewrite_stages(graph, requantizer := Requantizer(graph), skips_steps=True)
    origins = {x: requantizer.origins.get(x, node) for x, node in graph.origins.items()}
    return replace(graph, origins=origins)


def _is_narrow(tensor: Tensor) -> bool:
    is_read_narrow = tensor.body is not None and as_quantized(tensor.body) is not None
    return is_read_narrow or tensor.dtype in ("int8", *dtypes.SUB_BYTE)


def _rewrite_stages(graph: Graph, rewrite: Rewrite, *, skips_steps: bool = False) -> Graph:
    """New stages come from the same node as the stage that they were made for.

    The steps of a recurrence are one kernel, in which nothing more can be stored.
    """
    skipped = step_stages(graph.tensors) if skips_steps else set()
    copies: dict[Tensor, Tensor] = {}
    origins = dict(graph.origins)
    for tensor in graph.tensors:
        copy = tensor
        if any(copies[source] is not source for source in tensor.sources):
            copy = replace(tensor, body=redirect_loads(tensor.body, copies))
        copies[tensor] = copy = copy if tensor in skipped else rewrite(tensor, copy)
        if tensor in origins:
            for stage in topological([copy], stop=origins.__contains__):
                origins.setdefault(stage, origins[tensor])
    outputs = {name: copies[y] for name, y in graph.outputs.items()}
    live = topological(outputs.values(), stop=lambda _: False)
    return replace(graph, outputs=outputs, origins={x: origins[x] for x in live if x in origins})


def _with_body(stage: Tensor, body: Expr) -> Tensor:
    return stage if body is stage.body else replace(stage, body=cast(body, stage.dtype))


def _in_whole_bytes(_: Tensor, tensor: Tensor) -> Tensor:
    """An integer weight keeps its array, whose type tells how tightly it can be packed."""
    if (held := dtypes.SUB_BYTE.get(tensor.dtype)) is None:
        return tensor
    if tensor.value is not None and held in dtypes.FLOAT8:
        values = tensor.value.astype(np.float32).astype(dtypes.to_numpy(held))
        return replace(tensor, dtype=held, value=values)

    def rule(node: Any, _: Visit) -> Any:
        is_sub_byte = isinstance(node, Const) and node.dtype in dtypes.SUB_BYTE
        return const(node.value, held) if is_sub_byte else None

    return replace(tensor, dtype=held, body=rewriter(rule)(tensor.body))


def _keep_steps(graph: Graph) -> Rewrite:
    """Bytes stay as they are through a max pool, and through DQ and Q by one scale.

    Quantizers put such a pair around every reshape, transpose and pool.
    """
    views, in_attention = set[Tensor](), attention_stages(graph)

    def rewrite(tensor: Tensor, stage: Tensor) -> Tensor:
        if not views.isdisjoint(stage.sources):
            stage = _with_body(stage, inliner(views.intersection(stage.sources))(stage.body))
        if (steps := unchanged_steps(stage)) is not None:
            views.add(stage := _with_body(stage, steps))
        elif isinstance(total := stage.body, Reduce) and tensor not in in_attention:
            peak = _maximum_of_steps(total, stage)
            stage = stage if peak is None else _with_body(stage, peak)
        return stage

    return rewrite


def _narrow_operands(graph: Graph) -> Rewrite:
    weights, in_attention = NarrowWeights(), attention_stages(graph)

    def rewrite(tensor: Tensor, stage: Tensor) -> Tensor:
        def rule(node: Any, _: Visit) -> Any:
            if not isinstance(node, Reduce):
                return weights.inline(node) if isinstance(node, Load) else None
            found = narrow_product(node, stage, weights, in_halves=tensor in in_attention)
            return weights.scale_after_sum(node) if found is None else found

        return stage if stage.body is None else _with_body(stage, rewriter(rule)(stage.body))

    return rewrite


def _fold_weights(graph: Graph) -> Rewrite:
    """A quantized weight that a recurrence reads is left a stage, and is computed now."""
    outputs = set(graph.outputs.values())

    def rewrite(tensor: Tensor, stage: Tensor) -> Tensor:
        is_left = tensor not in outputs and is_quantized_weight(stage)
        return constant(value_of(stage)) if is_left else stage

    return rewrite


def _maximum_of_steps(total: Reduce, stage: Tensor) -> Expr | None:
    """A max pool of dequantized values, as a pool of the bytes themselves."""
    if total.op != "max":
        return None
    value, inside = without_padding(total.body, -np.inf)
    if (parts := as_quantized(value)) is None or parts.steps.dtype != "int8":
        return None
    if not isinstance(scale := parts.scale, Load) or not is_known(scale.tensor):
        return None
    varies = any(not x.free.isdisjoint(total.axes) for x in (scale, parts.zero))
    if varies or not (value_of(scale.tensor) > 0).all():
        return None
    steps = apply("where", inside, parts.steps, dtypes.limits("int8")[0])
    # GPUs compare words. Bytes would be widened again after each comparison.
    peak = cast(reduction("max", total.axes, cast(steps, "int32")), "int8")
    peaks = Tensor("t", stage.shape, "int8", stage.axes, peak)
    return dequantize(peaks[stage.indices], parts.zero, scale)


def _recompute_range_scalars() -> Rewrite:
    """Each reader works out a dynamic scale and zero point itself, from the ends of the range."""
    scalars: set[Tensor] = set()

    def rewrite(_: Tensor, stage: Tensor) -> Tensor:
        match stage.body:
            case Apply("mul", (Load() as x, Const() as c) | (Const() as c, Load() as x)):
                if x.tensor in scalars:  # A weight's scale: loaded, so that layers share a task.
                    number = np.array(c.value, dtypes.to_numpy(c.dtype))
                    stage = _with_body(stage, x * loaded_constant(number)[()])
        if not scalars.isdisjoint(stage.sources):
            stage = _with_body(stage, inliner(scalars.intersection(stage.sources))(stage.body))
        given = [x for x in stage.sources if not x.constant]
        is_scalar = stage.size == 1 and not stage.reductions and not stage.kept
        if is_scalar and given and all(map(is_dynamic_range, given)):
            scalars.add(stage)
        return stage

    return rewrite


def _dequantize_in_readers(graph: Graph) -> Rewrite:
    """Readers take the bytes and not their floats, unless those must be stored and bytes need not.

    Floats must be stored for a product or a window that cannot take the bytes.
    """
    stored, dequantized, in_attention = set[Tensor](), set[Tensor](), attention_stages(graph)
    for stage in graph.tensors:
        parts = None if stage.body is None or stage.kept else as_quantized(stage.body)
        if parts is not None and len(loads := loads_in(parts.steps)) == 1:
            steps, readers = loads[0].tensor, graph.readers[stage]
            has_floats = stage in graph.outputs.values() or any(
                x.reductions and not is_statistic(x) for x in readers
            )
            has_bytes = steps.body is None or any(x.reductions for x in graph.readers[steps])
            if has_bytes or not has_floats:
                dequantized.add(stage)
            is_reduced = any(x.reductions for x in readers) and stage not in in_attention
            if steps.body is not None and is_reduced and not has_floats:
                stored.add(steps)
    copies: set[Tensor] = set()

    def rewrite(tensor: Tensor, stage: Tensor) -> Tensor:
        if not stage.reductions and not copies.isdisjoint(stage.sources):
            stage = _with_body(stage, inliner(copies.intersection(stage.sources))(stage.body))
        if tensor in dequantized:
            copies.add(stage)
        return replace(stage, kept=True) if tensor in stored else stage

    return rewrite
