"""ansorlite behind the interface of `onnx.backend`, which ONNX's own test runner drives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend import base

import ansorlite as al
from ansorlite.runtime import calling


class Prepared(base.BackendRep):
    def __init__(self, model: al.Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs are one array, a list of them or a dict. Outputs come in the file's order."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = calling.by_name(self.model.inputs, listed)
        return tuple(self.model.run(inputs).values())


class Backend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:N". Further keywords are those of `compile`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        for tolerance in "rtol", "atol":  # The test runner passes on what was meant for itself.
            options.pop(tolerance, None)
        return Prepared(al.compile(model, device=device.lower(), **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        helper, graph = onnx.helper, onnx.GraphProto(node=[node])
        named = calling.by_name(list(filter(None, node.input)), list(map(np.asarray, inputs)))
        for name, x in named.items():
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        opset = helper.make_opsetid(
            "", options.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), named, device, **options
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.partition(":")
        return kind == "CPU" or (kind == "CUDA" and int(number or 0) < torch.cuda.device_count())
