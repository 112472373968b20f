"""A PyTorch module as an ONNX model."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ansorlite.errors import Error, Unsupported, first_line
from ansorlite.frontend.aten.decompose import decompose
from ansorlite.frontend.aten.rules import aten
from ansorlite.ir import dtypes

_OPSET = 18


def named_inputs(module: nn.Module, inputs: Any) -> tuple[dict[str, Any], int]:
    """Example inputs by the names of `forward`'s parameters, and how many go by position."""
    if inputs is None:
        raise Error("a PyTorch module needs example inputs: a tensor, a tuple of them or a dict")
    if isinstance(inputs, Mapping):
        return dict(inputs), 0
    values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{number}" for number in range(len(names), len(values))]
    return dict(zip(names, values, strict=False)), len(values)


def to_onnx(module: nn.Module, inputs: Mapping[str, Any], by_position: int) -> onnx.ModelProto:
    """The module at the sizes of its inputs, with a copy of its weights as they are now.

    `torch.export` refuses a branch on a tensor's value, where tracing would keep one side of it.
    The exporter's optimiser stays off, because it takes a small epsilon for zero.
    """
    try:
        from onnxscript import optimizer
    except ImportError as error:
        raise Error("a PyTorch module needs onnxscript: pip install onnxscript") from error
    flat = _Flat(module, list(inputs), by_position)
    advice = "; it is in training mode, so call its eval()" * _is_training(module)
    try:
        with torch.inference_mode(False), torch.no_grad(), _quiet():
            examples = tuple(_example(name, x, module) for name, x in inputs.items())
            exported = decompose(torch.export.export(flat, examples, strict=False))
            _refuse_writes(exported)
            program = torch.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=flat.outputs(),
                opset_version=_OPSET,
                custom_translation_table={aten.scalar_tensor.default: _exact_scalar},
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except Unsupported as error:
        raise Unsupported(f"{first_line(error)}{advice}") from error
    except Error:
        raise
    except Exception as error:  # The module's own code runs, and PyTorch raises many kinds.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise Unsupported(
            f"PyTorch cannot export the module: {first_line(cause)}{advice}"
        ) from error
    assert program is not None
    with _quiet():
        optimizer.fold_constants(program.model)  # A split is exported as a sequence until then.
        optimizer.remove_unused_nodes(program.model)
    model: onnx.ModelProto = program.model_proto
    return model


def _refuse_writes(program: torch.export.ExportedProgram) -> None:
    for output in program.graph_signature.output_specs:
        if output.kind.name != "USER_OUTPUT":
            name = str(output.target).removeprefix("module.")
            raise Unsupported(f"the module changes {name!r} when it runs")


def _exact_scalar(
    number: Any, dtype: int = -1, layout: str = "", device: str = "", pin_memory: bool = False
) -> Any:
    """`aten.scalar_tensor` in ONNX. The exporter's own translation rounds the number to fp32."""
    from onnxscript import ir, opset18

    element_type = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    if not isinstance(number, int | float):  # It is read from a tensor.
        return opset18.Cast(number, to=element_type)
    value: Any = ir.tensor(np.array(number).astype(element_type.numpy()))
    return opset18.Constant(value=value)


def results_of(
    module: nn.Module, inputs: Mapping[str, Any], by_position: int
) -> dict[str, np.ndarray[Any, Any]]:
    """What the module itself computes, by the names of the exported file's outputs.

    It runs on copies of its inputs, weights and buffers, and multiplies floats at their full width.
    """
    flat = _Flat(module, list(inputs), by_position)
    with torch.inference_mode(False), torch.no_grad(), _full_precision(), _attributes_kept(module):
        examples = tuple(_example(name, x, module) for name, x in inputs.items())
        state = {name: x.clone() for name, x in [*flat.named_parameters(), *flat.named_buffers()]}
        results = torch.func.functional_call(flat, state, examples)
    return dict(zip(flat.outputs(), map(_array, results), strict=True))


def _array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(dtypes.to_numpy("bfloat16"))
    return tensor.numpy(force=True)


@contextmanager
def _full_precision() -> Iterator[None]:
    """cuDNN rounds operands to tf32 by default, and a program may ask the same of any product."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    settings = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    narrow = [(x, x.fp32_precision) for x in settings if x.fp32_precision in ("tf32", "bf16")]
    for setting, _ in narrow:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in narrow:
            setting.fp32_precision = precision


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """Undoes what `forward` assigns to its module, such as a count of calls or a cached table."""
    before = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    try:
        yield
    finally:
        for attributes, kept in before:
            attributes.clear()
            attributes.update(kept)


def _is_training(module: nn.Module) -> bool:
    return any(layer.training for layer in module.modules())


def _example(name: str, value: Any, module: nn.Module) -> torch.Tensor:
    """A copy, since one tensor given twice would be exported as one input."""
    if isinstance(value, np.ndarray | np.generic):
        where = next((weight.device for weight in module.parameters()), None)
        return torch.tensor(np.array(value), device=where)
    if not isinstance(value, torch.Tensor):
        raise Error(f"{name!r} must be a tensor or a NumPy array, not {type(value).__name__}")
    return value.detach().clone()


class _Flat(nn.Module):
    """Tensors in and tensors out, whatever they are nested in. A None is left out."""

    def __init__(self, module: nn.Module, names: Sequence[str], by_position: int) -> None:
        super().__init__()
        self.module, self.training = module, False
        self._names, self._by_position = names, by_position
        paths: list[str] = []  # Exporting undoes changes to attributes, but not to a closure.
        self._note, self._paths = paths.append, paths.copy

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keywords = dict(list(zip(self._names, inputs, strict=True))[self._by_position :])
        results = []
        for path, y in pytree.tree_leaves_with_path(
            self.module(*inputs[: self._by_position], **keywords)
        ):
            name = ".".join(str(step).strip(".[]'") for step in path)
            name = name if name[:1].isalpha() else ".".join(filter(None, ["output", name]))
            if isinstance(y, torch.Tensor) and y.is_complex():  # It would come back as pairs.
                raise Unsupported(f"the module's result {name!r} is complex")
            if isinstance(y, torch.Tensor):
                self._note(f"output.{name}" if name in self._names else name)
                results.append(y.clone())  # Or naming it could rename an input.
            elif y is not None:
                raise Unsupported(
                    f"the module's result {name!r} is a {type(y).__name__}, not a tensor"
                )
        if not results:
            raise Error("the module gives no tensor")
        return tuple(results)

    def outputs(self) -> list[str]:
        return list(dict.fromkeys(self._paths()))


@contextmanager
def _quiet() -> Iterator[None]:
    levels = {x: x.level for x in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
