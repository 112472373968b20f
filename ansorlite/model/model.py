"""A compiled network.

Its tools for looking inside are imported when they are used, so that `load` and `run` stay light.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from ansorlite.errors import Error, expect
from ansorlite.model.kernel import Kernel
from ansorlite.model.session import Session
from ansorlite.runtime import archive
from ansorlite.runtime.executables import Executable, Planned
from ansorlite.runtime.foreign import Part
from ansorlite.runtime.shortage import memory_for
from ansorlite.runtime.signature import (
    Header,
    Signature,
    TensorType,
    merge_types,
    with_declared_names,
)
from ansorlite.runtime.state import StatePair

if TYPE_CHECKING:
    from ansorlite.inspection.profile import Profile
    from ansorlite.inspection.report import Report


class Model:
    """Made by `compile`, `tune_network` and `load`."""

    def __init__(
        self,
        executable: Executable,
        report: Report | None = None,
        state: tuple[StatePair, ...] = (),
        header: Header | None = None,
    ) -> None:
        self.executable, self._pairs = executable, state
        #: What its ONNX file declared.
        self.header = header or Header()
        #: What tuning did and found; None for a model that was only compiled or loaded.
        self.report = report
        self._default, self._pool = Session(executable, self._pairs), WeakSet[Session]()

    @property
    def inputs(self) -> list[str]:
        return list(self._default.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self._default.outputs)

    @property
    def signature(self) -> Signature:
        """The type, shape and ranges of each input, output and state."""
        built = with_declared_names(self.executable.header, declared := self.header)
        inputs, outputs = built.inputs, built.outputs
        if not isinstance(self.executable, Planned):
            inputs = {
                name: merge_types(inputs.get(name), declared.inputs.get(name), TensorType(dtype))
                for name, dtype in self.executable.inputs.items()
            }
            outputs = {
                name: merge_types(outputs.get(name), declared.outputs.get(name), inputs.get(name))
                for name in self.outputs
            }
        return Signature(
            {name: inputs[name] for name in self.inputs},
            {name: outputs[name] for name in self.outputs},
            {pair.input: inputs[pair.input] for pair in self._pairs},
            built.ranges or declared.ranges,
        )

    @property
    def metadata(self) -> dict[str, str]:
        """The keys and values that the ONNX file came with."""
        return dict(self.header.metadata)

    @property
    def sources(self) -> list[str]:
        """The Triton source of each launch, in order."""
        packages = self.executable.packages
        return [launch.spec.source for package in packages for launch in package.plan.launches]

    @property
    def coverage(self) -> tuple[Part, ...]:
        """Which engine runs which nodes, in the order in which they run."""
        return self.executable.coverage

    def session(self) -> Session:
        """A way to run the model beside its other sessions. It shares their weights."""
        session = Session(self.executable, self._pairs, self._pool)
        if not self._pairs:  # Those with state may only be there to keep it, and take turns.
            self._pool.add(session)
        return session

    @property
    def state(self) -> dict[str, Any]:
        """That of the default session. See `Session.state`."""
        return self._default.state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._default.state = values

    def reset(self) -> None:
        """Empty the default session's state."""
        self._default.reset()

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name, from the model's default session. See `Session.run`."""
        return self._default.run(inputs, out)

    def __call__(self, *inputs: Any) -> Any:
        """Inputs by position. One output comes back as it is, several as a tuple."""
        return self._default(*inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        expect("path", path, str | os.PathLike, "a path")
        with memory_for("save the model"):
            archive.save(self.contents(), Path(path))

    def export(self, folder: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Write C source, kernels and weights that need only the NVIDIA driver.

        `name` begins the names of its files and functions. By default it is the folder's.
        """
        from ansorlite.c_export.folder import export

        expect("folder", folder, str | os.PathLike, "a path")
        with memory_for("export the model"):
            export(self.executable, self._pairs, Path(folder), name)

    def contents(self) -> archive.Package | archive.Partitioning:
        """What `save` writes. The values of the state belong to sessions, and are left out."""
        return replace(self.executable.contents(), state=self._pairs, header=self.header)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """One for each launch, in order."""
        planned = self._require_plan("Model.kernels")
        package = planned.package
        plans = (replace(package.plan, launches=(launch,)) for launch in package.plan.launches)
        return tuple(Kernel(replace(package, plan=plan), planned.machine) for plan in plans)

    def profile(self, inputs: Mapping[str, Any] | None = None) -> Profile:
        """Each launch's work and, on a GPU, its time inside the network."""
        from ansorlite.inspection.profile import profile

        planned = self._require_plan("a profile")
        with memory_for("profile the model"):
            return profile(planned.contents(), planned.machine, inputs)

    def with_kernel(self, launch: int, path: str | os.PathLike[str]) -> Model:
        """A new model, with an exported file's kernel for that launch. The file's code is run.

        The kernel is refused unless it agrees with the reference. On a GPU it is timed too.
        """
        from ansorlite.inspection.editing import with_kernel

        expect("path", path, str | os.PathLike, "a path")
        edited, latency_us = with_kernel(
            self._require_plan("replacing a kernel"), launch, Path(path)
        )
        model = Model(edited, state=self._pairs, header=self.header)
        model.kernels[launch].latency_us = latency_us
        return model

    def _require_plan(self, feature: str) -> Planned:
        if not isinstance(self.executable, Planned):
            raise Error(f"{feature} needs one set of kernels, but this model is {self.executable}")
        return self.executable

    def _repr_html_(self) -> str:
        from ansorlite.inspection.notebook import model_html

        plan = self.executable.package.plan if isinstance(self.executable, Planned) else None
        return model_html(repr(self), plan, self.report)

    def __repr__(self) -> str:
        return f"Model({self.inputs} -> {self.outputs}, {self.executable})"
