"""Running a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ansorlite.runtime import calling
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.executables import Engines, Executable, Planned
from ansorlite.runtime.shortage import raise_if_out_of_memory


class Session:
    """Scratch memory and a stream order of its own, over a model's code and weights.

    Calls of one session take turns. Those of different sessions can run side by side.
    """

    def __init__(self, executable: Executable) -> None:
        self._executable, self._engines = executable, Engines(executable.machine.device)
        #: Once a model of one plan has run, tensors that lie ready go straight to its engine.
        self._direct: Engine | None = None

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name. Those named in `out` are written into the arrays given there."""
        try:
            if out is None and self._direct is not None and self._direct.takes(inputs):
                return self._direct.run(inputs, {})
            return self._convert_and_run(inputs, {} if out is None else out)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error, "run the model")
            raise

    def __call__(self, *inputs: Any) -> Any:
        """Inputs by position. One output comes back as it is, several as a tuple."""
        return calling.unwrap(self.run(calling.by_name(self._executable.inputs, inputs)))

    def _convert_and_run(self, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any]:
        executable, engines = self._executable, self._engines
        tensors = calling.tensors_for(executable.inputs, inputs)
        targets = calling.targets_for(executable.outputs, out)
        if self._direct is None:  # Otherwise its one engine sees to that.
            engines.raise_faults(earlier=True)
        results = executable.run(engines, tensors, targets)
        if self._direct is None and isinstance(executable, Planned) and inputs:
            self._direct = engines.of(executable)
        fresh = {name: y for name, y in results.items() if name not in out}
        home = calling.home_of(inputs.values())
        fresh = calling.results_on(home, fresh)
        is_fetched = fresh and (home is None or home.type == "cpu")
        if is_fetched or any(target.is_cpu for target in targets.values()):  # The run has ended.
            engines.raise_faults()
        return {name: out[name] if name in out else fresh[name] for name in results}
