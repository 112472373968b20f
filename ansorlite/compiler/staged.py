"""A model whose shapes or control flow depend on the values of its inputs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ansorlite.compiler import calling
from ansorlite.compiler.composite import Composite
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.errors import Error
from ansorlite.frontend.stretches import MOST_QUESTIONS, QUESTION
from ansorlite.runtime.archive import Package
from ansorlite.runtime.tensors import Array, ready, to_numpy

_STRETCHES_KEPT = MOST_QUESTIONS + 28


class StagedModel(Composite):
    """Runs stretch by stretch. Each is compiled for the values that those before it gave."""

    def __init__(
        self,
        types: Mapping[str, str],
        outputs: list[str],
        machine: Machine,
        stretch_after: Callable[[tuple[Array, ...]], Model],
    ) -> None:
        super().__init__(list(types), outputs)
        self._types, self._machine = dict(types), machine
        self._stretch_after = stretch_after
        self._stretches: OrderedDict[object, Model] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def _packages(self) -> list[Package]:
        return [package for model in self._stretches.values() for package in model._packages]

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        given = calling.tensors_for(self._types, inputs)
        known = {name: ready(x, self._machine.device.where) for name, x in given.items()}
        answers: tuple[Array, ...] = ()
        while QUESTION in (stretch := self._stretch(answers)).outputs:
            known |= stretch.run({name: known[name] for name in stretch.inputs})
            answers += (to_numpy(known[QUESTION]),)
        results = stretch.run({name: known[name] for name in stretch.inputs}, out)
        fresh = {name: y for name, y in results.items() if name not in (out or ())}
        return results | calling.like(fresh, inputs.values())

    def _stretch(self, answers: tuple[Array, ...]) -> Model:
        key = tuple(answer.tobytes() for answer in answers)
        with self._lock:
            if key not in self._stretches:
                self._stretches[key] = self._stretch_after(answers)
            self._stretches.move_to_end(key)
            if len(self._stretches) > _STRETCHES_KEPT:
                self._stretches.popitem(last=False)
            return self._stretches[key]

    def _stored(self) -> Package:
        raise Error("a model whose shapes or branches depend on its inputs' values cannot be saved")

    def __repr__(self) -> str:
        return f"Model({self.inputs} -> {self.outputs}, compiled for the values that it is given)"
