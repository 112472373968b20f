"""A model that is run in parts, some by its own kernels and some by onnxruntime."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ansorlite.compiler import calling
from ansorlite.compiler.composite import Composite
from ansorlite.compiler.model import Model
from ansorlite.errors import Error, expect
from ansorlite.ir import dtypes
from ansorlite.runtime.archive import Package, Shared
from ansorlite.runtime.foreign import Foreign, Part
from ansorlite.runtime.tensors import as_tensor, to_numpy, type_name


def is_numeric(value: Any) -> bool:
    """Whether kernels can read it."""
    return isinstance(value, np.ndarray) and value.dtype.name in dtypes.ALL


class SharedModel(Composite):
    def __init__(self, layout: Shared, runners: Sequence[Model | Foreign]) -> None:
        super().__init__(list(layout.inputs), layout.outputs)
        self._layout, self._runners = layout, runners

    @property
    def coverage(self) -> tuple[Part, ...]:
        parts: list[Part] = []
        for part, runner in zip(self._layout.coverage, self._runners, strict=True):
            own = runner.coverage if isinstance(runner, Model) else ()
            parts += own if any(each.engine != part.engine for each in own) else [part]
        return tuple(parts)

    @property
    def _packages(self) -> list[Package]:
        return [x for part in self._runners if isinstance(part, Model) for x in part._packages]

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        types, out = self._layout.inputs, {} if out is None else out
        calling.check_names(types, inputs)
        calling.check_out(out, self.outputs)
        numeric = {name: dtype for name, dtype in types.items() if dtype}
        given = {name: inputs[name] for name in numeric}
        known: dict[str, Any] = {**inputs, **calling.tensors_for(numeric, given)}
        for part in self._runners:
            values = {name: known[name] for name in part.inputs}
            if isinstance(part, Foreign):
                values = {n: to_numpy(x) if torch.is_tensor(x) else x for n, x in values.items()}
            known |= part.run(values)
        results = {n: copy.deepcopy(known[n]) if n in inputs else known[n] for n in self.outputs}
        tensors = {name: y for name, y in results.items() if torch.is_tensor(y)}
        tensors |= {n: as_tensor(y, n, y.dtype.name) for n, y in results.items() if is_numeric(y)}
        for name, array in out.items():
            expect(f"an output in out, {name!r},", tensors.get(name), torch.Tensor, "numeric")
            target, y = calling.target(array, name, type_name(tensors[name])), tensors.pop(name)
            if target.shape != y.shape:
                raise Error(f"{name!r} must have the shape {list(y.shape)}")
            target.copy_(y)
        return {**results, **calling.like(tensors, given.values()), **out}

    def _stored(self) -> Shared:
        parts = [part if isinstance(part, Foreign) else part._stored() for part in self._runners]
        return replace(self._layout, parts=tuple(parts))

    def __repr__(self) -> str:
        engines = " and ".join(dict.fromkeys(part.engine for part in self.coverage))
        return f"Model({self.inputs} -> {self.outputs}, run by {engines})"
