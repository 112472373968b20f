"""A part of a network that onnxruntime runs. Its tensors pass through the host's memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ansorlite.errors import Error, expect
from ansorlite.ir import dtypes
from ansorlite.runtime.cores import cores
from ansorlite.runtime.signature import Header, TensorType

OURS = "ansorlite"
_SUFFIX = "ExecutionProvider"
#: The types whose names in onnxruntime are not NumPy's.
ONNX_NAMES = {"float32": "float", "float64": "double"}
ONNX_NAMES |= {name: name.replace("_", "") for name in dtypes.FLOAT8}


@dataclass(frozen=True)
class Part:
    """Nodes that one engine runs in one turn."""

    engine: str
    nodes: tuple[str, ...]
    #: Why each node was handed over.
    causes: tuple[str, ...] = ()


def onnxruntime() -> Any:
    # Left alone, onnxruntime reports each session to its makers. It reads this when imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(*arguments: Any) -> Any:
    """onnxruntime's own session, even where a program has put ours in its place."""
    return onnxruntime().capi.onnxruntime_inference_collection.InferenceSession(*arguments)


def providers_for(fallback: str | None, providers: Sequence[str] | None) -> tuple[str, ...] | None:
    if fallback not in (None, "onnxruntime"):
        raise Error(f"the only fallback is 'onnxruntime', not {fallback!r}")
    if fallback is None and providers is not None:
        raise Error("providers are those of the fallback; ask for the fallback too")
    return resolve_providers(["CPU"] if providers is None else providers) if fallback else None


def resolve_providers(providers: Sequence[str]) -> tuple[str, ...]:
    """Their full names. Any case will do, with or without the common ending."""
    expect("providers", providers, list | tuple, "a list such as ['CUDA', 'CPU']")
    present = {name.lower(): name for name in onnxruntime().get_available_providers()}
    keys = [str(name).lower().removesuffix(_SUFFIX.lower()) + _SUFFIX.lower() for name in providers]
    missing = [name for name, key in zip(providers, keys, strict=True) if key not in present]
    if missing or not keys:
        names = ", ".join(name.removesuffix(_SUFFIX) for name in present.values())
        raise Error(
            f"onnxruntime has the providers {names}, not {missing}; "
            "CUDA and TensorRT come with the package onnxruntime-gpu"
        )
    return tuple(dict.fromkeys(present[key] for key in keys))


@dataclass(frozen=True)
class Foreign:
    file: bytes
    providers: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]

    @property
    def engine(self) -> str:
        return f"onnxruntime ({', '.join(name.removesuffix(_SUFFIX) for name in self.providers)})"

    @cached_property
    def session(self) -> Any:
        """An onnxruntime session with the named providers only; by default it would add its CPU."""
        providers, options = resolve_providers(self.providers), onnxruntime().SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, cores()
        if f"CPU{_SUFFIX}" not in providers:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            session = open_session(self.file, options, list(providers))
        except Exception as error:  # Its errors have no common base.
            raise self._refusal(error) from error
        session.disable_fallback()
        if missing := [name for name in providers if name not in session.get_providers()]:
            raise Error(f"onnxruntime could not load {', '.join(missing)}; check its libraries")
        return session

    @property
    def header(self) -> Header:
        numeric = {f"tensor({ONNX_NAMES.get(name, name)})": name for name in dtypes.ALL}
        inputs, outputs = (
            {x.name: TensorType(numeric.get(x.type), tuple(x.shape) or None) for x in ends}
            for ends in (self.session.get_inputs(), self.session.get_outputs())
        )
        return Header(inputs, outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        session = self.session
        try:
            results = session.run(list(self.outputs), dict(inputs))
        except Exception as error:
            raise self._refusal(error) from error
        return dict(zip(self.outputs, results, strict=True))

    def _refusal(self, error: Exception) -> Error:
        cause = " ".join(str(error).split())
        return Error(f"{self.engine} cannot run the nodes {list(self.nodes[:8])}: {cause}")
