"""What a model runs: one plan, or a way from each call to the plans that serve it.

Executables hold code and weights, which sessions share. All that a run changes is in `Engines`.
"""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ansorlite.errors import Error
from ansorlite.runtime import calling
from ansorlite.runtime.archive import Package, Partitioning
from ansorlite.runtime.device import Device
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.foreign import OURS, Foreign, Part
from ansorlite.runtime.machine import Machine
from ansorlite.runtime.memory import Workspace
from ansorlite.runtime.phased import PhasedEngine
from ansorlite.runtime.signature import Header, header_of_plan, merge_types
from ansorlite.runtime.state import StatePair
from ansorlite.runtime.tensors import Array, ready, to_numpy
from ansorlite.runtime.weights import Weights

Shapes = Mapping[str, tuple[int, ...]]
Targets = Mapping[str, torch.Tensor]

_SIZES_KEPT = 64


class Engines:
    """A session's state: one workspace, and an engine for each plan that it has run."""

    def __init__(
        self, device: Device, *, draws: bool = False, is_alone: Callable[[], bool] = lambda: True
    ) -> None:
        """Without `draws`, random operators give the same numbers at each run, as checks need."""
        self._workspace = Workspace(device, is_alone)
        self._lock, self._draws = threading.Lock(), draws
        self._phased: WeakKeyDictionary[Planned, PhasedEngine] = WeakKeyDictionary()
        self._engines: WeakKeyDictionary[Planned, Engine] = WeakKeyDictionary()

    def of(self, planned: Planned, state: Sequence[StatePair] = ()) -> Engine:
        """`state` is what the engine keeps, if this is the first time that it is asked for."""
        with self._lock:
            if planned not in self._engines:
                parts = planned.package, planned.weights, self._workspace, state
                self._engines[planned] = Engine(*parts)
            return self._engines[planned]

    def in_phases(self, planned: Planned) -> PhasedEngine:
        with self._lock:
            if planned not in self._phased:
                parts = planned.package, planned.weights, self._workspace
                self._phased[planned] = PhasedEngine(*parts, draws=self._draws)
            return self._phased[planned]

    def raise_faults(self, *, earlier: bool = False) -> None:
        """Raise an error if a kernel has reported an index outside its table."""
        with self._lock:
            inner = (engine for each in self._phased.values() for engine in each.engines)
            for engine in (*self._engines.values(), *inner):
                engine.faults.check(earlier=earlier)


class Executable(ABC):
    machine: Machine
    #: The type of each; None if only onnxruntime can read it.
    inputs: Mapping[str, str | None]
    outputs: Sequence[str]

    @abstractmethod
    def run(self, engines: Engines, inputs: Mapping[str, Any], out: Targets) -> dict[str, Any]:
        """Numeric inputs and results are tensors. Those named in `out` are written there."""

    @property
    @abstractmethod
    def packages(self) -> list[Package]:
        """The packages that have been compiled for this executable and are still held."""

    @abstractmethod
    def contents(self) -> Package | Partitioning:
        """What a saved model holds."""

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def header(self) -> Header:
        """What is known of its inputs and outputs before any call."""
        return Header()

    @property
    def coverage(self) -> tuple[Part, ...]:
        """Which engine runs which nodes, in the order in which they run."""
        launches = (x for package in self.packages for x in package.plan.launches)
        turns = itertools.groupby(
            launches, lambda x: x.spec.library.name if x.spec.library else OURS
        )
        parts = (
            Part(who, tuple(dict.fromkeys(n for x in own for n in x.nodes))) for who, own in turns
        )
        return tuple(parts) or (Part(OURS, ()),)

    def run_once(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A run on NumPy arrays, in a session of its own."""
        engines = Engines(self.machine.device)
        results = self.run(engines, calling.tensors_for(self.inputs, inputs), {})
        arrays = calling.results_on(None, results)
        engines.raise_faults()
        return arrays


class Planned(Executable):
    """One plan, which serves every input."""

    def __init__(
        self, package: Package, machine: Machine, build: Callable[[], Package] | None = None
    ) -> None:
        """`build` compiles a plan that so far only the interpreter runs, when that is needed."""
        self.package, self.machine, self._build = package, machine, build
        plan = package.plan
        self.inputs = {name: plan.buffers[buffer].dtype for name, buffer in plan.inputs.items()}
        self.outputs = list(plan.outputs)
        self.weights = Weights(plan.constants, machine.device.where)

    def run(self, engines: Engines, inputs: Mapping[str, Any], out: Targets) -> dict[str, Any]:
        if self.package.plan.size_rules.has_phases:
            return engines.in_phases(self).run(inputs, out)
        return engines.of(self).run(inputs, out)

    @property
    def packages(self) -> list[Package]:
        return [self.package]

    @property
    def header(self) -> Header:
        return header_of_plan(self.package.plan)

    def contents(self) -> Package:
        return self._build() if self._build else self.package

    def __str__(self) -> str:
        plan, where = self.package.plan, self.machine.device.where
        return f"{len(plan.launches)} kernels for {plan.target.name}, on {where}"


class _Recent:
    """The executables that were used last, each compiled when it is first asked for."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._kept: OrderedDict[Hashable, Executable] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Executable]) -> Executable:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            self._kept.move_to_end(key)
            if len(self._kept) > self._limit:
                self._kept.popitem(last=False)
            return self._kept[key]

    @property
    def packages(self) -> list[Package]:
        with self._lock:
            return [x for each in dict.fromkeys(self._kept.values()) for x in each.packages]


class Specializing(Executable):
    """A network with open dimensions, which is compiled for each set of sizes that it is given."""

    def __init__(
        self,
        inputs: Mapping[str, str],
        outputs: Sequence[str],
        machine: Machine,
        specialize: Callable[[Shapes], Executable],
        first: tuple[Shapes, Executable] | None = None,
        how_to_save: str = "",
    ) -> None:
        """`first` is for some shapes of the inputs. It is always kept, and is what is saved.

        Without it nothing can be saved, and the refusal ends with the advice `how_to_save`.
        """
        self._how_to_save = how_to_save
        self.inputs, self.outputs, self.machine = inputs, outputs, machine
        self._specialize, self._first, self._recent = specialize, first, _Recent(_SIZES_KEPT)

    def at(self, shapes: Shapes) -> Executable:
        if self._first and self._first[0] == shapes:
            return self._first[1]
        key = tuple(shapes[name] for name in self.inputs)
        return self._recent.get(key, lambda: self._specialize(shapes))

    def run(self, engines: Engines, inputs: Mapping[str, Any], out: Targets) -> dict[str, Any]:
        shapes = {name: tuple(inputs[name].shape) for name in self.inputs}
        return self.at(shapes).run(engines, inputs, out)

    @property
    def packages(self) -> list[Package]:
        return (self._first[1].packages if self._first else []) + self._recent.packages

    def contents(self) -> Package | Partitioning:
        if self._first is None:
            raise Error(f"a model with open dimensions cannot be saved; {self._how_to_save}")
        return self._first[1].contents()

    def __str__(self) -> str:
        return "compiled for each size of its open dimensions"


class Segmented(Executable):
    """Runs segment by segment, each compiled for the values that those before it gave."""

    def __init__(
        self,
        inputs: Mapping[str, str],
        outputs: Sequence[str],
        machine: Machine,
        segment_after: Callable[[tuple[Array, ...]], Executable],
        question: str,
        limit: int,
    ) -> None:
        """The next segment depends on the output `question`, which the last one lacks.

        `limit` segments are kept.
        """
        self.inputs, self.outputs, self.machine = inputs, outputs, machine
        self._segment_after, self._question, self._recent = segment_after, question, _Recent(limit)

    def run(self, engines: Engines, inputs: Mapping[str, Any], out: Targets) -> dict[str, Any]:
        known = {name: ready(inputs[name], self.machine.device.where) for name in self.inputs}
        answers: tuple[Array, ...] = ()
        while self._question in (segment := self.segment(answers)).outputs:
            known |= segment.run(engines, known, {})
            answers += (to_numpy(known[self._question]),)
            engines.raise_faults()
        return segment.run(engines, known, out)

    def segment(self, answers: tuple[Array, ...]) -> Executable:
        key = tuple(answer.tobytes() for answer in answers)
        return self._recent.get(key, lambda: self._segment_after(answers))

    @property
    def packages(self) -> list[Package]:
        return self._recent.packages

    def contents(self) -> Package:
        raise Error("a model whose shapes or branches depend on its inputs' values cannot be saved")

    def __str__(self) -> str:
        return "compiled for the values that it is given"


class Partitioned(Executable):
    """Runs part by part, some with its own kernels and some with onnxruntime."""

    def __init__(
        self, layout: Partitioning, parts: Sequence[Executable | Foreign], machine: Machine
    ) -> None:
        self.inputs, self.outputs, self.machine = layout.inputs, layout.outputs, machine
        self._layout, self._parts = layout, parts

    def run(self, engines: Engines, inputs: Mapping[str, Any], out: Targets) -> dict[str, Any]:
        known = dict(inputs)
        for part in self._parts:
            values = {name: known[name] for name in part.inputs}
            if isinstance(part, Foreign):
                arrays = calling.results_on(None, values)
                engines.raise_faults()
                known |= {name: calling.adopt(y) for name, y in part.run(arrays).items()}
            else:
                known |= part.run(engines, calling.tensors_for(part.inputs, values), {})
        results = {n: calling.clone(known[n]) if n in inputs else known[n] for n in self.outputs}
        for name, target in out.items():
            if not torch.is_tensor(y := results[name]):
                raise Error(f"out has {name!r}, which is not a tensor of numbers")
            calling.check_target(name, target, y.shape, y.dtype)
            results[name] = target.copy_(y)
        return results

    @property
    def coverage(self) -> tuple[Part, ...]:
        found: list[Part] = []
        for covered, part in zip(self._layout.coverage, self._parts, strict=True):
            own = part.coverage if isinstance(part, Executable) else ()
            found += own if any(each.engine != covered.engine for each in own) else [covered]
        return tuple(found)

    @property
    def packages(self) -> list[Package]:
        return [x for part in self._parts if isinstance(part, Executable) for x in part.packages]

    @property
    def header(self) -> Header:
        headers = [part.header for part in self._parts]
        return Header(
            {name: merge_types(*(x.inputs.get(name) for x in headers)) for name in self.inputs},
            {name: y for header in headers for name, y in header.outputs.items()},
            {name: ends for header in headers for name, ends in header.ranges.items()},
        )

    def contents(self) -> Partitioning:
        parts = [part if isinstance(part, Foreign) else part.contents() for part in self._parts]
        return replace(self._layout, parts=tuple(parts))

    def __str__(self) -> str:
        return f"run by {' and '.join(dict.fromkeys(part.engine for part in self.coverage))}"
