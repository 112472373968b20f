"""A stand-in for `onnxruntime.InferenceSession`, for programs that were written for it.

The compiler is imported only for an ONNX file, so a saved model needs neither onnx nor onnxruntime.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ansorlite.errors import Error, Unsupported, expect
from ansorlite.ir import dtypes
from ansorlite.model.loading import load, path_or_bytes_of
from ansorlite.model.model import Model
from ansorlite.runtime import archive, calling
from ansorlite.runtime.foreign import ONNX_NAMES, onnxruntime
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.signature import TensorType, merge_types

PROVIDER = "AnsorliteExecutionProvider"
_ON_GPU = "CUDAExecutionProvider", "TensorrtExecutionProvider"


class NodeArg(NamedTuple):
    name: str
    #: Such as "tensor(float)".
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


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
        source = path_or_bytes_of("the model", path_or_bytes)
        for ignored in "disabled_optimizers", "enable_fallback", "read_config_from_model":
            options.pop(ignored, None)
        if device := _device_in(providers or (), provider_options or ()):
            options.setdefault("device", device)
        kind = _SavedFile if archive.is_saved_model(source) else _OnnxFile
        self._file, self._sess_options = kind(source, options), sess_options

    @property
    def model(self) -> Model | None:
        """The model that it runs. A file that needs samples has none before its first run."""
        return self._file.model

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs as NumPy arrays, or with None all of them."""
        try:
            wanted = self._outputs_among(output_names)
            results = self._file.run(self._arrays_of(input_feed))
        except Error as error:
            if type(error) not in (Error, IndexFault) and not getattr(error, "is_invalid", False):
                raise
            theirs = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
            raise _invalid_argument(getattr(theirs, "InvalidArgument", None))(*error.args) from None
        arrays = calling.results_on(None, {name: results[name] for name in wanted})
        return [arrays[name] for name in wanted]

    def _outputs_among(self, names: Iterable[str] | None) -> list[str]:
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise Error(f"output_names must be a list of names, or None, not {names!r}")
        outputs, wanted = list(self._file.outputs), [] if names is None else list(names)
        if unknown := [name for name in wanted if name not in outputs]:
            raise Error(f"the outputs are {outputs}, not {unknown}")
        return wanted or outputs

    def _arrays_of(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """As in onnxruntime, None is no value, and an optional input needs none."""
        expect("input_feed", feed, Mapping, "a dict of arrays by name")
        inputs, others = self._file.inputs, self._file.header.other_types
        given = {name: None for name in inputs if others.get(name, "").startswith("optional")}
        given |= {name: x for name, x in feed.items() if x is not None}
        calling.check_names(inputs, given)
        return {name: _array(name, given[name], x.dtype) for name, x in inputs.items()}

    def get_inputs(self) -> list[NodeArg]:
        return self._node_args(self._file.inputs)

    def get_outputs(self) -> list[NodeArg]:
        declared = self._file.header.outputs
        types = {name: merge_types(declared.get(name), y) for name, y in self._file.outputs.items()}
        return self._node_args(types)

    def _node_args(self, types: Mapping[str, TensorType]) -> list[NodeArg]:
        """A dimension that the file gives no name has none here either."""
        others, inputs = self._file.header.other_types, self._file.inputs
        unnamed = {f"{name}[{n}]" for name, x in inputs.items() for n in range(len(x.shape or ()))}
        return [
            NodeArg(
                name,
                others.get(name, f"tensor({ONNX_NAMES.get(kind, kind)})"),
                [None if dim in unnamed else dim for dim in x.shape or ()],
            )
            for name, x in types.items()
            for kind in [x.dtype or "undefined"]
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none, since weights are packed when a model is built."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        about: Mapping[str, Any] = self._file.header.about
        return ModelMetadata(dict(self._file.header.metadata), **about)

    def get_session_options(self) -> Any:
        return self._sess_options or onnxruntime().SessionOptions()

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """It has one provider and no other to fall back on, so this changes nothing."""

    disable_fallback = enable_fallback = set_providers


class _SavedFile:
    def __init__(self, source: Path | bytes, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - {"device"}):
            raise Error(f"a saved model is already compiled, so it takes no {unknown}")
        self.model = load(source, **options)
        self.header, self.run, signature = self.model.header, self.model.run, self.model.signature
        self.inputs, self.outputs = signature.inputs, signature.outputs


class _OnnxFile:
    """An ONNX file, which is compiled again if a feed shows what its open inputs did not.

    That is which nodes onnxruntime must run, a rank, or that one name stands for several sizes.
    """

    def __init__(self, source: Path | bytes, options: Mapping[str, Any]) -> None:
        from ansorlite.api import compile
        from ansorlite.compiler.headers import header_of
        from ansorlite.compiler.network import open_network
        from ansorlite.frontend.files import open_file

        file, options = open_file(source), {"fallback": "onnxruntime", **options}
        header = self.header = header_of(open_network(file, providers=()))
        self.inputs, self._lock = header.inputs, threading.Lock()
        self.outputs: Mapping[str, TensorType] = {
            name: header.outputs.get(name, TensorType())
            for name in options.get("outputs") or header.outputs
        }
        self._has_fallback = options["fallback"] is not None
        #: The names that have stood for several sizes; None if the caller's `shapes` settles that.
        self._parted: set[object] | None = None if options.get("shapes") else set()
        self._compile: Callable[..., Model] | None = None
        self.model: Model | None = None
        if all(map(_is_fixed, self.inputs.values())) or options.keys() & {"inputs", "state"}:
            self.model = compile(file, **options)
        else:
            self._compile = partial(compile, file, **options)
            with suppress(*[Unsupported] * self._has_fallback):
                self.model = self._compile(fallback=None)
        if self.model is not None:
            self.inputs, self.outputs = self.model.signature.inputs, self.model.signature.outputs
        #: By the ranks of the inputs for which the file gives none.
        self._models: dict[tuple[int, ...], Model | None] = {(): self.model}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        unranked = (name for name, x in self.inputs.items() if x.dtype and x.shape is None)
        ranks = tuple(getattr(feed[name], "ndim", 0) for name in unranked if self._compile)
        if (tried := self._models.get(ranks)) is not None:
            try:
                return tried.run(feed)
            except Error as error:
                is_refused = isinstance(error, Unsupported) and self._has_fallback
                if self._compile is None or not (is_refused or self._clashes_in(feed)):
                    raise
        with self._lock:
            if self._models.get(ranks) is tried:
                results = self._compile_for(feed)
                self._models[ranks] = self.model
                return results
        return self.run(feed)

    def _clashes_in(self, feed: Mapping[str, Any]) -> set[object]:
        """The names to which it is the first to give several sizes."""
        sizes = defaultdict(set)
        for name, x in self.inputs.items():
            for dim, size in zip(x.shape or (), getattr(feed[name], "shape", ()), strict=False):
                sizes[dim].add(size)
        found = (dim for dim, own in sizes.items() if isinstance(dim, str) and len(own) > 1)
        return set() if self._parted is None else set[object](found) - self._parted

    def _compile_for(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Gives its outputs. The new model is kept only if it has run."""
        build = self._compile
        assert build is not None
        if parted := self._clashes_in(feed) | (self._parted or set()):
            shapes = {
                name: [f"{name}[{n}]" if dim in parted else dim for n, dim in enumerate(x.shape)]
                for name, x in self.inputs.items()
                if x.dtype and x.shape
            }
            build = partial(build, shapes=shapes)
        try:
            results = (model := build(fallback=None)).run(feed)
        except Unsupported:
            if not self._has_fallback:
                raise
            results = (model := build(inputs=feed)).run(feed)
        self.model, self._parted = model, parted or self._parted
        return results


def _is_fixed(x: TensorType) -> bool:
    return bool(x.dtype) and x.shape is not None and all(isinstance(n, int) for n in x.shape)


def _device_in(providers: Sequence[Any], options: Sequence[Mapping[str, Any]]) -> str | None:
    """The GPU that onnxruntime's own arguments name, unless it is the first."""
    pairs = [x for x in providers if not isinstance(x, str)]
    for provider, own in *pairs, *zip(providers, options, strict=False):
        if provider in _ON_GPU and str(number := (own or {}).get("device_id") or 0) != "0":
            return f"cuda:{number}"
    return None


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


@cache
def _invalid_argument(theirs: type[Exception] | None) -> type[Error]:
    """An `Error` that is also what onnxruntime raises for a bad call, where that is imported."""
    bases = (Error, ValueError, theirs) if theirs else (Error, ValueError)
    return type("InvalidArgument", bases, {"__reduce__": lambda self: (Error, self.args)})
