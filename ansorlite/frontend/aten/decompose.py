"""Rewriting an exported program until it holds only operators that the exporter keeps."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ansorlite.errors import Unsupported
from ansorlite.frontend.aten import (  # noqa: F401  (they register themselves)
    attention,
    complex_numbers,
    indexing,
    layers,
    pointwise,
    reductions,
    strides,
    trusted,
)
from ansorlite.frontend.aten.rules import DECOMPOSITIONS, Rule, aten, is_empty


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A program without writes, of trusted operators. Any other is refused by its name."""
    if any(x.target._schema.is_mutable or x.target in strides.BY_ADDRESS for x in _calls(program)):
        program = program.run_decompositions({})  # While strides, and so aliases, are eager's.
    for graph in _graphs(program):
        strides.remove_dependence_on_strides(graph)
        attention.keep_harmless_masks(graph)
    stock: dict[Any, Rule] = {**decomposition_table, **torch.export.default_decompositions()}
    operators = {*stock, *DECOMPOSITIONS, *trusted.CONDITIONS, *complex_numbers.ON_PARTS}
    active: list[OpOverload] = []
    overloads = (op for op in operators if isinstance(op, OpOverload))
    program = program.run_decompositions(
        {op: partial(_apply, op, stock.get(op), active) for op in overloads}
    )
    for graph in _graphs(program):
        _replace_empty_results(graph)
    for node in _calls(program):
        _check(node)
    return program


def _graphs(program: ExportedProgram) -> list[fx.GraphModule]:
    return [x for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)]


def _calls(program: ExportedProgram) -> Iterator[Any]:
    nodes = (node for module in _graphs(program) for node in module.graph.nodes)
    return (node for node in nodes if isinstance(node.target, OpOverload))


def _apply(
    op: OpOverload, stock: Rule | None, active: list[OpOverload], /, *args: Any, **kwargs: Any
) -> Any:
    """Our own decomposition, or else the exporter's translation, or else PyTorch's decomposition.

    `NotImplemented` leaves the operator in the graph. `active` has those that PyTorch is
    decomposing now, since its decomposition can lead back to the operator itself.
    """
    is_complex = complex_numbers.is_needed(op, *args, *kwargs.values())
    own = (complex_numbers.ON_PARTS if is_complex else DECOMPOSITIONS).get(op)
    if own is not None and (result := own(*args, **kwargs)) is not NotImplemented:
        return result
    condition = trusted.CONDITIONS.get(op, lambda *_, **__: str(op) in trusted.ALWAYS)
    if not is_complex and condition(*args, **kwargs):
        return NotImplemented
    if stock is not None and active.count(op) < 2:
        active.append(op)
        try:
            if (result := stock(*args, **kwargs)) is not NotImplemented:
                return result
        finally:
            active.pop()
    is_known = own is not None or op in trusted.CONDITIONS
    how = " on complex numbers" if is_complex else " with these arguments" * is_known
    raise Unsupported(f"the operator {op} is not supported{how}")


def _check(node: Any) -> None:
    op = node.target
    if op in trusted.FIRST_RESULT_ONLY and any(y.args[1] and y.users for y in node.users):
        raise Unsupported(f"of the operator {op}, only the first result is supported")
    is_onnx = op.namespace in ("onnx", "onnx_symbolic")  # The module's own choice of an operator.
    if not is_onnx and str(op) not in trusted.ALWAYS and op not in trusted.CONDITIONS:
        raise Unsupported(f"the operator {op} is not supported")


def _replace_empty_results(module: fx.GraphModule) -> None:
    """ONNX reads a size of 0 as "keep this dimension" in places, so nothing computes them."""
    for node in module.graph.nodes:
        y = node.meta.get("val")
        if node.op != "call_function" or not isinstance(y, torch.Tensor) or y.is_complex():
            continue
        if is_empty(y) and not has_free_symbols(y):
            node.target, node.args = aten.full.default, (list(y.shape), 0)
            node.kwargs = {"dtype": y.dtype, "device": y.device}
    module.graph.eliminate_dead_code()
    module.recompile()
