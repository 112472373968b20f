"""Running a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from ansorlite.runtime import calling
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.executables import Engines, Executable, Planned
from ansorlite.runtime.phased import PhasedEngine
from ansorlite.runtime.resident import ResidentState
from ansorlite.runtime.shortage import raise_if_out_of_memory
from ansorlite.runtime.state import State, StatePair


class Session:
    """State, scratch memory and a stream order of its own, over a model's code and weights.

    Calls of one session take turns. Those of different sessions can run side by side.
    """

    def __init__(
        self, executable: Executable, state: Sequence[StatePair] = (), pool: Sized = ()
    ) -> None:
        """`pool` has the sessions that are meant to run side by side, this one among them."""
        self._executable, device = executable, executable.machine.device
        self._engines = Engines(device, draws=True, is_alone=lambda: len(pool) < 2)
        self._pairs, self._has_state = state, bool(state)
        self._copied_state = State(state, executable.machine.device.where)
        fed, kept = {pair.input for pair in state}, {pair.output for pair in state}
        #: The type of each input that the caller gives, and the outputs that the caller gets.
        self.inputs = {name: x for name, x in executable.inputs.items() if name not in fed}
        self.outputs = [name for name in executable.outputs if name not in kept]

    @cached_property
    def _direct(self) -> Engine | None:
        """The engine of a model of one plan, to which tensors that lie ready go straight."""
        executable = self._executable
        if not isinstance(executable, Planned) or executable.package.plan.size_rules.has_phases:
            return None
        if any(name not in self.inputs for _, name in executable.package.plan.size_rules.readings):
            return None  # The host reads some of the state, which is therefore passed as an input.
        return self._engines.of(executable, self._pairs)

    @cached_property
    def _phased(self) -> PhasedEngine | None:
        """The same for a plan with phases, unless it has state, which is then passed as inputs."""
        executable = self._executable
        if isinstance(executable, Planned) and executable.package.plan.size_rules.has_phases:
            return None if self._has_state else self._engines.in_phases(executable)
        return None

    @property
    def _state(self) -> State | ResidentState:
        return self._copied_state if self._direct is None else self._direct.state

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name. Those named in `out` are written into the arrays given there."""
        try:
            engine = self._direct or self._phased
            if engine is not None and (results := engine.run_direct(inputs, out)) is not None:
                return results
            with self._state.step() if self._has_state else nullcontext():
                return self._convert_and_run(inputs, {} if out is None else out)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error, "run the model")
            raise

    def __call__(self, *inputs: Any) -> Any:
        """Inputs by position. One output comes back as it is, several as a tuple."""
        return calling.unwrap(self.run(calling.by_name(self.inputs, inputs)))

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state, by the inputs' names. Assign it to any session to resume from it."""
        return self._state.read()

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._state.assign(values)

    def reset(self) -> None:
        """Return to the state before the first call: empty, or zeros where its size is fixed."""
        self._state.reset()

    def _convert_and_run(self, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any]:
        executable, engines, state = self._executable, self._engines, self._state
        tensors = calling.tensors_for(self.inputs, inputs)
        targets = calling.targets_for(self.outputs, out)
        if self._direct is None:  # Otherwise its one engine sees to that.
            engines.raise_faults(earlier=True)
        if self._has_state and isinstance(state, State):
            tensors |= state.inputs_for(tensors)
        results = executable.run(engines, tensors, targets)
        fresh = {name: results[name] for name in self.outputs if name not in out}
        home = calling.home_of(inputs.values())
        fresh = calling.results_on(home, fresh)
        is_fetched = bool(fresh) and (home is None or home.type == "cpu")
        if has_ended := is_fetched or any(target.is_cpu for target in targets.values()):
            engines.raise_faults()
        is_confirmed = has_ended or not executable.machine.has_gpu
        if isinstance(state, ResidentState):
            state.is_unconfirmed = self._has_state and not is_confirmed
        elif self._has_state:
            state.advance(tensors | results, is_confirmed=is_confirmed)
        return {name: out[name] if name in out else fresh[name] for name in self.outputs}
