"""A stand-in for `onnxruntime.InferenceSession`, for programs that were written for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ansorlite.errors import Error, expect
from ansorlite.ir import dtypes
from ansorlite.model.loading import load
from ansorlite.runtime import archive, calling
from ansorlite.runtime.foreign import ONNX_NAMES
from ansorlite.runtime.signature import TensorType

PROVIDER = "AnsorliteExecutionProvider"


class NodeArg(NamedTuple):
    name: str
    #: Such as "tensor(float)".
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        """Open a saved model, or compile an ONNX file with the `options` of `compile`.

        It runs on the GPU if there is one. Of onnxruntime's own settings, only `device_id` counts.
        """
        expect("the model", path_or_bytes, str | os.PathLike | bytes, "a path or bytes")
        for ignored in "disabled_optimizers", "enable_fallback", "read_config_from_model":
            options.pop(ignored, None)
        settings = [*(x[1] for x in providers or () if isinstance(x, tuple | list))]
        for each in filter(None, [*settings, *(provider_options or ())]):
            if int(each.get("device_id", 0)):
                options.setdefault("device", f"cuda:{each['device_id']}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        if archive.is_saved_model(source):
            if unknown := sorted(options.keys() - {"device"}):
                raise Error(f"a saved model is already compiled, so it takes no {unknown}")
            #: The `Model` that it runs.
            self.model = load(source, **options)
        else:
            from ansorlite.api import compile

            options.setdefault("fallback", "onnxruntime")
            self.model = compile(path_or_bytes, **options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs as NumPy arrays, or with None all of them."""
        model, types = self.model, self.model.executable.inputs
        expect("output_names", output_names, list | tuple | None, "a list of names, or None")
        if unknown := [name for name in output_names or () if name not in model.outputs]:
            raise Error(f"the outputs are {model.outputs}, not {unknown}")
        calling.check_names(model.inputs, input_feed)
        results = model.run({name: _array(name, x, types[name]) for name, x in input_feed.items()})
        wanted = output_names or model.outputs
        arrays = calling.results_on(None, {name: results[name] for name in wanted})
        return [arrays[name] for name in wanted]

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self.model.signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self.model.signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none, since weights are packed when a model is built."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(self.model.metadata)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}


def _array(name: str, value: Any, dtype: str | None) -> Any:
    """As in onnxruntime, lists take the input's type, and an `OrtValue` stands for its array."""
    if type(value).__name__ == "OrtValue":
        return value.numpy()
    if dtype is None or not isinstance(value, list):
        return value
    try:
        return np.array(value, dtypes.to_numpy(dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise Error(f"{name!r} is no array of {dtype}: {error}") from error


def _node_args(types: Mapping[str, TensorType]) -> list[NodeArg]:
    return [
        NodeArg(name, f"tensor({ONNX_NAMES.get(kind, kind)})", list(x.shape or ()))
        for name, x in types.items()
        for kind in [x.dtype or "undefined"]
    ]
