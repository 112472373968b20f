"""Models that have no one set of kernels, and hand each call on to other models."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ansorlite.compiler import calling, notebook
from ansorlite.compiler.model import Model
from ansorlite.errors import Error
from ansorlite.runtime.archive import Package, Shared

Shapes = Mapping[str, tuple[int, ...]]


class Composite(Model):
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = inputs, outputs

    @property
    def inputs(self) -> list[str]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self._outputs)

    def _only_package(self, feature: str) -> Package:
        raise Error(
            f"{feature} needs one set of kernels, but this model is shared with onnxruntime "
            "or depends on the sizes or values of its inputs; give every dimension a size or "
            "a range, if that is the cause"
        )

    def _repr_html_(self) -> str:
        return notebook.model_html(repr(self), None, self.report)


class OpenModel(Composite):
    """A network with open dimensions, which is compiled for each set of sizes that it is given."""

    def __init__(
        self,
        types: Mapping[str, str],
        outputs: list[str],
        specialise: Callable[[Shapes], Model],
        first: Mapping[Any, Model] | None = None,
    ) -> None:
        """`first` has a model by the shapes of its inputs. It is the one that is saved."""
        super().__init__(list(types), outputs)
        self._types, self._specialise = dict(types), specialise
        self._first = first or {}
        self._models: dict[object, Model] = dict(self._first)
        self._lock = threading.Lock()

    @property
    def _packages(self) -> list[Package]:
        return [x for model in dict.fromkeys(self._models.values()) for x in model._packages]

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        shapes = {
            name: tuple(x.shape) for name, x in calling.tensors_for(self._types, inputs).items()
        }
        with self._lock:
            if (key := tuple(shapes.values())) not in self._models:
                self._models[key] = self._specialise(shapes)
        return self._models[key].run(inputs, out)

    def _stored(self) -> Package | Shared:
        for model in self._first.values():
            return model._stored()
        raise Error("a model with open dimensions cannot be saved; give each a size or a range")

    def __repr__(self) -> str:
        return f"Model({self.inputs} -> {self.outputs}, with open dimensions)"
