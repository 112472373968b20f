"""A compiled network."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ansorlite.compiler import calling, editing, notebook
from ansorlite.compiler.assembly import assemble
from ansorlite.compiler.kernel import Kernel
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.profile import Profile, profile
from ansorlite.errors import expect
from ansorlite.runtime import archive
from ansorlite.runtime.archive import Package, Shared
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.foreign import OURS, Part
from ansorlite.runtime.tensors import ready

if TYPE_CHECKING:
    from ansorlite.compiler.report import Report


class Model:
    """Made by `compile`, `tune_network` and `load`. Calls from several threads take turns."""

    #: What tuning did and found; None for a model that was only compiled or loaded.
    report: Report | None = None

    def __init__(self, package: Package, machine: Machine) -> None:
        self._package, self._machine = package, machine
        plan = package.plan
        self._types = {name: plan.buffers[buffer].dtype for name, buffer in plan.inputs.items()}
        self._output_types = {name: plan.buffers[b].dtype for name, b in plan.outputs.items()}

    @property
    def inputs(self) -> list[str]:
        return list(self._types)

    @property
    def outputs(self) -> list[str]:
        return list(self._output_types)

    @property
    def sources(self) -> list[str]:
        """The Triton source of each launch, in order."""
        return [x.spec.source for package in self._packages for x in package.plan.launches]

    @property
    def coverage(self) -> tuple[Part, ...]:
        """Which engine runs which nodes, in the order in which they run."""
        launches = (x for package in self._packages for x in package.plan.launches)
        turns = itertools.groupby(
            launches, lambda x: x.spec.library.name if x.spec.library else OURS
        )
        parts = (
            Part(who, tuple(dict.fromkeys(n for x in own for n in x.nodes))) for who, own in turns
        )
        return tuple(parts) or (Part(OURS, ()),)

    @property
    def _packages(self) -> list[Package]:
        """All that have been compiled for it."""
        return [self._package]

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._package.plan, self._machine.device, self._package.binaries)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name. Those named in `out` are written into the arrays given there."""
        is_direct = self._engine.takes(inputs)
        if is_direct and inputs and out is None:  # Each further step costs about a microsecond.
            return self._engine.run(inputs, {})
        tensors, where = inputs, self._machine.device.where
        if not is_direct:
            given = calling.tensors_for(self._types, inputs)
            tensors = {name: ready(x, where) for name, x in given.items()}
        out = {} if out is None else out
        calling.check_out(out, types := self._output_types)
        targets = {name: calling.target(out[name], name, types[name]) for name in out}
        results = self._engine.run(tensors, targets)
        fresh = calling.like({n: r for n, r in results.items() if n not in out}, inputs.values())
        return {name: out[name] if name in out else fresh[name] for name in results}

    def __call__(self, *inputs: Any) -> Any:
        """Inputs by position. One output comes back as it is, several as a tuple."""
        return calling.unwrapped(self.run(calling.by_name(self.inputs, inputs)))

    def save(self, path: str | os.PathLike[str]) -> None:
        expect("path", path, str | os.PathLike, "a path")
        archive.save(self._stored(), Path(path))

    def _stored(self) -> Package | Shared:
        if self._package.binaries:
            return self._package
        return assemble(self._package.plan, self._machine)  # The interpreter ran it without any.

    def _only_package(self, feature: str) -> Package:
        return self._package

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """One for each launch, in order."""
        package = self._only_package("Model.kernels")
        plans = (replace(package.plan, steps=(launch,)) for launch in package.plan.launches)
        return tuple(Kernel(replace(package, plan=plan), self._machine) for plan in plans)

    def profile(self, inputs: Mapping[str, Any] | None = None) -> Profile:
        """Each launch's work and, on a GPU, its time inside the network."""
        return profile(self._only_package("a profile"), self._machine, inputs)

    def with_kernel(self, launch: int, path: str | os.PathLike[str]) -> Model:
        """A new model, with an exported file's kernel for that launch. The file's code is run.

        The kernel is refused unless it agrees with the reference. On a GPU it is timed too.
        """
        expect("path", path, str | os.PathLike, "a path")
        package = self._only_package("replacing a kernel")
        package, latency_us = editing.with_kernel(package, self._machine, launch, Path(path))
        model = Model(package, self._machine)
        model.kernels[launch].latency_us = latency_us
        return model

    def _repr_html_(self) -> str:
        return notebook.model_html(repr(self), self._package.plan, self.report)

    def __repr__(self) -> str:
        plan = self._package.plan
        return (
            f"Model({self.inputs} -> {self.outputs}, {len(plan.launches)} kernels "
            f"for {plan.target.name}, on {self._machine.device.where})"
        )
