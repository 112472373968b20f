"""The backend's options, and compiling or tuning a graph's models with them."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

import ansorlite as al
from ansorlite.errors import Error, expect

_COMPILING = "log", "precision", "device", "target", "vendor"
_TUNING = "trials", "seconds", "seed", "early_stopping", "cost_model", "address", "progress"
#: Tracing and exporting both change tables of the whole process while they run.
TRACING = threading.RLock()


def is_weight(x: Any) -> bool:
    """Dynamo makes arguments of parameters and buffers, and marks the latter."""
    return isinstance(x, nn.Parameter) or bool(getattr(x, "_dynamo_static_input_type", None))


class Builder:
    """For one graph. Each set of sizes is tuned once; its other models are built from the log."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.freezes = options.pop("freeze", False)
        self._options = options
        self._tuned: set[object] = set()

    def at(self, sizes: object) -> Build:
        known = "freeze", *_COMPILING, *_TUNING
        if unknown := sorted(set(self._options).difference(known)):
            raise Error(f"unknown options {unknown}; ansorlite takes {list(known)}")
        expect("freeze", self.freezes, bool, "True or False")
        return Build(self, sizes, self.freezes)

    def model(
        self, module: nn.Module, inputs: Sequence[torch.Tensor], device: str, sizes: object
    ) -> al.Model:
        options: dict[str, Any] = {"device": device, **self._options, "inputs": tuple(inputs)}
        network = cast(Any, module)
        has_budget = any(options.get(name) is not None for name in ("trials", "seconds"))
        if has_budget and options.get("log") is None:
            self._folder = tempfile.TemporaryDirectory(prefix="ansorlite-")
            options["log"] = self._options["log"] = os.path.join(self._folder.name, "log.jsonl")
        if has_budget and sizes not in self._tuned:
            model = al.tune_network(network, **options)
            self._tuned.add(sizes)
            return model
        log = options.get("log", "")  # Without a GPU it stays empty, and it may have been removed.
        if has_budget and not (os.path.exists(log) and os.path.getsize(log)):
            options |= {"log": None, "vendor": False}
        return al.compile(network, **{k: v for k, v in options.items() if k not in _TUNING})


@dataclass(frozen=True)
class Build:
    """Makes the models of one set of sizes."""

    builder: Builder
    sizes: object
    freezes: bool

    def __call__(
        self, module: nn.Module, inputs: Sequence[torch.Tensor], devices: Sequence[torch.device]
    ) -> al.Model:
        device = next((str(x) for x in devices if x.type == "cuda"), "cpu")
        return self.builder.model(module, inputs, device, self.sizes)
