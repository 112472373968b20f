"""Running a plan on the caller's own tensors, as one CUDA graph for each set of launches.

A decoder has new sizes at every call, so nothing here is kept by size, and the path through
`run_direct` and `_run` is written for the host's time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.index import evaluate, strides
from ansorlite.plan.dispatch import conditions_of, cuts_of, own_values, room_guards
from ansorlite.plan.graph_branches import slots_among
from ansorlite.runtime.archive import Package
from ansorlite.runtime.calling import check_target
from ansorlite.runtime.device import Work
from ansorlite.runtime.frame import Frame, Table
from ansorlite.runtime.index_faults import IndexFault, IndexFaults
from ansorlite.runtime.memory import Memory, Workspace
from ansorlite.runtime.resident import ResidentState, Shapes
from ansorlite.runtime.size_code import SizeCode, Values
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.state import NOT_CAPTURED, SPOILED, StatePair
from ansorlite.runtime.tensors import corner, is_plain, is_ready, ready, torch_type
from ansorlite.runtime.weights import Weights

_GRAPHS_KEPT = 256
_ALIGNMENT = 16
_NOTHING: dict[str, torch.Tensor] = {}
_Tensor, _STRIDED = torch.Tensor, torch.strided


@dataclass(frozen=True)
class _Graph:
    """The launches that run at some sizes."""

    frame: Frame
    #: From the symbols' values to the frame's formulas, each output's shape and strides, and the
    #: state's next shapes.
    work_out: Callable[..., tuple[Values, Sequence[Any], Shapes]]
    run: Work


class Engine:
    def __init__(
        self,
        package: Package,
        weights: Weights,
        workspace: Workspace,
        pairs: Sequence[StatePair] = (),
        shared: Mapping[str, torch.Tensor] = {},
    ) -> None:
        """It keeps the state of `pairs`. The caller passes all other inputs and gets all else.

        `shared` is the memory of buffers that other engines use too.
        """
        plan = self._plan = package.plan
        self._binaries, self._workspace = package.binaries, workspace
        self._device, self._where = workspace.device, workspace.device.where
        self._memory = Memory(weights, workspace, shared)
        self.state = ResidentState(plan, pairs, self._memory)
        self._has_state, self._is_on_host = bool(pairs), self._where.type == "cpu"
        self._needs_tensors = self._is_on_host or plan.calls_libraries
        with torch.inference_mode(False):
            self.faults = IndexFaults(plan.launches, self._where)
        self._checks_indices = any(launch.spec.fault_flags for launch in plan.launches)

        fed, kept = {pair.input for pair in pairs}, {pair.output for pair in pairs}
        inputs = {name: buffer for name, buffer in plan.inputs.items() if name not in fed}
        outputs = {name: buffer for name, buffer in plan.outputs.items() if name not in kept}
        self._buffers = [*inputs.values(), *outputs.values(), *self.state.buffers]
        self._readings = [name for _, name in plan.size_rules.readings]
        used = {name for launch in plan.launches for name in launch.inputs}
        #: The type of each, and its NumPy type if it is a reading that may stay on the host.
        self._inputs = [
            (name, torch_type(dtype), dtypes.to_numpy(dtype) if is_flag else None)
            for name, buffer in inputs.items()
            for dtype in [plan.buffers[buffer].dtype]
            for is_flag in [name in self._readings and buffer not in used]
        ]
        self._can_be_direct = any(flag is None for _, _, flag in self._inputs)
        self._types = {name: torch_type(plan.buffers[y].dtype) for name, y in outputs.items()}
        shapes = (plan.buffers[buffer].shape for buffer in outputs.values())
        self._layouts = [(shape, strides(shape)) for shape in shapes]
        #: The holder of each cache that the caller passes, by the names of its two ends.
        before = {cache.input: holder for holder, cache in plan.caches.items()}
        after = {cache.output: holder for holder, cache in plan.caches.items()}
        self._copied_in = {name: before[x] for name, x in inputs.items() if x in before}
        self._copied_out = {name: after[y] for name, y in outputs.items() if y in after}

        self._code, self._room = SizeCode(plan.symbols), list(room_guards(plan))
        self._solve = self._code.solver(
            [plan.buffers[x].shape for x in inputs.values()]
            + [group.before for group in self.state.groups],
            [symbol for symbol, _ in plan.size_rules.readings],
            [*plan.size_rules.guards, *(guard for _, guard in self._room)],
        )
        self._classify = self._code.classifier(cuts_of(plan))
        self._by_class: dict[Values, _Graph] = {}
        self._by_launches: dict[tuple[int, ...], _Graph] = {}
        self._table: Table | None = None

    def run_direct(self, inputs: Any, out: Any) -> dict[str, torch.Tensor] | None:
        """Like `run`; None unless it is given tensors that kernels can use as they lie."""
        if out is not None and not self._are_targets(out):
            return None
        if type(inputs) is not dict or len(inputs) != len(self._inputs) or not self._can_be_direct:
            return None
        where, shapes, addresses = self._where, [], []
        for name, dtype, flag_type in self._inputs:
            x = inputs.get(name)
            if (
                type(x) is _Tensor
                and x.dtype is dtype
                and x.device == where
                and x.layout is _STRIDED
                and x.is_contiguous()
                and not (x.requires_grad or x.is_neg() or (address := x.data_ptr()) % _ALIGNMENT)
            ):
                addresses.append(address)
            elif flag_type is not None and type(x) is np.ndarray and x.dtype == flag_type:
                addresses.append(0)
            else:
                return None
            shapes.append(x.shape)
        if not out:
            return self._run(inputs, inputs, shapes, addresses, _NOTHING)
        return _delivered(self._run(inputs, inputs, shapes, addresses, out), out)

    def _are_targets(self, out: Any) -> bool:
        return type(out) is dict and all(
            name in self._types and is_plain(y, self._types[name]) and is_ready(y, self._where)
            for name, y in out.items()
        )

    def run(
        self, inputs: Mapping[str, torch.Tensor], out: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Results are fresh tensors, or those that `out` has for them."""
        usable = {
            name: ready(inputs[name], self._where)
            if flag_type is None and name not in self._copied_in
            else inputs[name]
            for name, _, flag_type in self._inputs
        }
        shapes = [x.shape for x in usable.values()]
        addresses = [x.data_ptr() for x in usable.values()]
        return _delivered(self._run(inputs, usable, shapes, addresses, out), out)

    def replay(self) -> Work:
        """The launches of the last run again, on the GPU. Its tensors must still be alive."""
        return self._last.run

    def _run(
        self,
        given: Mapping[str, Any],
        usable: Mapping[str, Any],
        shapes: list[Any],
        addresses: list[int],
        out: Mapping[str, torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """`given` are the inputs as they came, since reading one on the host costs no wait."""
        workspace, state = self._workspace, self.state
        before: Shapes = ()
        with workspace.lock:
            if self._checks_indices:
                try:
                    self.faults.check(earlier=True)
                except IndexFault:
                    state.is_spoiled |= state.is_unconfirmed
                    raise
            if self._device.stream != workspace.stream:
                workspace.follow_last_run()
            if self._has_state:
                if state.is_spoiled or self._device.capture is not None:
                    raise Error(SPOILED if state.is_spoiled else NOT_CAPTURED)
                before = state.shapes or state.starting_shapes(given)
            try:
                readings = [_element(given[x]) for x in self._readings] if self._readings else ()
                sizes = self._solve(*shapes, *before, *readings)
            except (ValueError, ZeroDivisionError):
                sizes = None
            if sizes is None:
                sizes = self._checked_sizes(given, before)
            graph = self._by_class.get(self._classify(*sizes)) or self._graph_at(sizes)
            numbers, layouts, after = graph.work_out(*sizes)
            results: dict[str, torch.Tensor] = {}
            lengths = [usable[name].nbytes for name, _, _ in self._inputs] if out else []
            allocate = self._device.allocator
            for (name, dtype), (shape, steps) in zip(self._types.items(), layouts):  # noqa: B905
                if out:
                    if (y := out.get(name)) is not None:
                        check_target(name, y, shape, dtype)
                    if y is None or not self._can_write(y, addresses, lengths):
                        y = allocate(shape, steps, dtype)
                    lengths.append(y.nbytes)
                else:
                    y = allocate(shape, steps, dtype)
                results[name] = y
                addresses.append(y.data_ptr())
            if self._has_state:
                if state.shapes is None:
                    state.start(before)
                addresses += state.addresses(after)
                state.sizes = sizes
            frame, self._last = graph.frame, graph
            frame.numbers = (*addresses, *numbers)
            if self._needs_tensors or self._copied_in:
                self._run_with_tensors(graph, sizes, usable, results, state.tensors(before, after))
            else:
                graph.run()
            if self._has_state:
                state.advance(before, after)
        return results

    def _run_with_tensors(
        self,
        graph: _Graph,
        sizes: Values,
        inputs: Mapping[str, Any],
        results: Mapping[str, torch.Tensor],
        states: Sequence[torch.Tensor],
    ) -> None:
        frame, holder = graph.frame, partial(self._memory.holder, self._plan)
        for name, buffer in self._copied_in.items():
            corner(holder(buffer), inputs[name].shape).copy_(inputs[name])
        frame.sizes = self._named(sizes)
        frame.tensors = [*(inputs[x] for x, _, _ in self._inputs), *results.values(), *states]
        try:
            graph.run()
        finally:
            frame.tensors = ()
        try:
            if self._is_on_host:
                self.faults.check()
        except IndexFault:
            self.state.spoil_if_overwritten()
            raise
        for name, buffer in self._copied_out.items():
            results[name].copy_(corner(holder(buffer), results[name].shape))

    def _named(self, sizes: Values) -> dict[str, int]:
        return {symbol.name: size for symbol, size in zip(self._plan.symbols, sizes, strict=True)}

    def _checked_sizes(self, inputs: Mapping[str, Any], state: Shapes) -> Values:
        """The slow way to the symbols' values, which says what is wrong."""
        plan = self._plan
        sizes = sizes_for(plan, {**inputs, **self.state.stand_ins(state, inputs)})
        for buffer, guard in self._room:
            if evaluate(guard, sizes) < 0:
                name = next(name for name, x in plan.inputs.items() if x == buffer)
                raise Error(
                    f"the state {name!r} is full at the sizes {sizes}; reset the session, or "
                    "compile for a wider range"
                )
        return tuple(sizes[symbol.name] for symbol in plan.symbols)

    def _can_write(self, target: torch.Tensor, starts: list[int], lengths: list[int]) -> bool:
        """Whether kernels can use the caller's array, which must not overlap what else they use."""
        start, length = target.data_ptr(), target.nbytes
        for other, other_length in zip(starts, lengths, strict=True):
            if -other_length < other - start < length:
                return False
        return is_ready(target, self._where)

    def _graph_at(self, sizes: Values) -> _Graph:
        value_of = cache(partial(evaluate, sizes=self._named(sizes)))
        running = tuple(
            number
            for number, launch in enumerate(self._plan.launches)
            if all(low <= value_of(value) <= high for value, low, high in conditions_of(launch))
        )
        if running not in self._by_launches:
            if len(self._by_launches) == _GRAPHS_KEPT:
                del self._by_launches[next(iter(self._by_launches))]
                self._by_class.clear()
            with torch.inference_mode(False):
                self._by_launches[running] = self._record(running)
        return self._by_class.setdefault(self._classify(*sizes), self._by_launches[running])

    def _record(self, running: Sequence[int]) -> _Graph:
        plan = self._plan
        if self._table is None:
            self._workspace.make_room(plan)
            every = {value for launch in plan.launches for _, value in own_values(launch)}
            self._table = Table(len(self._buffers) + len(every), self._where)
        launches, slots = [plan.launches[n] for n in running], slots_among(plan.slots, running)
        stored = (value for launch in launches for _, value in own_values(launch))
        frame = Frame(self._buffers, stored, self._table)
        bound = [
            self._memory.bind(
                plan,
                launch,
                self._binaries.get(launch.spec.digest),
                frame,
                slot.track,
                self.faults.flags_of(launch),
            )
            for launch, slot in zip(launches, slots, strict=True)
        ]
        after = [group.after for group in self.state.groups]
        work_out = self._code.evaluator(list(frame.formulas), self._layouts, after)
        return _Graph(frame, work_out, self._device.record(bound, slots, frame))


def _delivered(
    results: dict[str, torch.Tensor], out: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Copies the results that could not be written where they were wanted."""
    for name, target in out.items():
        if results[name] is not target:
            results[name] = target.copy_(results[name])
    if out:
        torch.autograd.graph.increment_version(list(out.values()))
    return results


def _element(array: Any) -> int:
    if any(size != 1 for size in array.shape):
        raise ValueError
    return int(array.item())
