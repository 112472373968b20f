"""State that stays where a plan's kernels leave it, so that a step copies none of it.

A cache is updated in place. Any other state has two buffers, which take turns as input and output.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ansorlite.errors import Error
from ansorlite.ir.index import Shape, Symbol, highest, lone_atom, product
from ansorlite.plan.plan import Plan
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.memory import Memory
from ansorlite.runtime.state import SPOILED, StatePair, checked_values
from ansorlite.runtime.tensors import concrete, corner, torch_type

Shapes = tuple[tuple[int, ...], ...]


class _Buffers:
    """Flat memory for each state of a group."""

    def __init__(self, pairs: Sequence[StatePair], size: int, where: torch.device) -> None:
        self.size = size
        with torch.inference_mode(False):
            self.tensors = [
                torch.empty(size, dtype=torch_type(pair.dtype), device=where) for pair in pairs
            ]
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]

    def shaped(self, shape: Sequence[int]) -> list[torch.Tensor]:
        return [tensor[: math.prod(shape)].view(shape) for tensor in self.tensors]


@dataclass
class _Group:
    """States that always have the same shape, as the layers of a decoder do."""

    pairs: Sequence[StatePair]
    before: Shape
    after: Shape
    #: What holds each, if they are caches. Otherwise they lie in `live`, and go to `spare`.
    holders: Sequence[str]
    live: _Buffers
    spare: _Buffers


class ResidentState:
    """The state of one session of one plan. It changes only when a call has succeeded."""

    def __init__(self, plan: Plan, pairs: Sequence[StatePair], memory: Memory) -> None:
        self._plan, self._pairs, self._memory = plan, pairs, memory
        self._workspace, self._where = memory.workspace, memory.workspace.device.where
        self._is_on_gpu = self._where.type == "cuda"
        holders = {(cache.input, cache.output): name for name, cache in plan.caches.items()}
        alike: dict[Any, dict[StatePair, str]] = defaultdict(dict)
        for pair in pairs:
            ends = plan.inputs[pair.input], plan.outputs[pair.output]
            shapes = (plan.buffers[name].shape for name in ends)
            alike[*shapes, pair.dims, ends in holders][pair] = holders.get(ends, "")
        none = _Buffers((), -1, self._where)
        self.groups = [
            _Group(list(own), before, after, list(own.values()) * is_cache, none, none)
            for (before, after, _, is_cache), own in alike.items()
        ]
        self._alternating = [(n, group) for n, group in enumerate(self.groups) if not group.holders]
        #: The plan's buffers whose addresses `addresses` gives.
        self.buffers = [
            name
            for _, group in self._alternating
            for name in [plan.inputs[pair.input] for pair in group.pairs]
            + [plan.outputs[pair.output] for pair in group.pairs]
        ]
        #: That of each group; None before the first call.
        self.shapes: Shapes | None = None
        #: Whether the call that left it was not waited for, and whether it then proved bad.
        self.is_unconfirmed = self.is_spoiled = False
        #: The symbols' values at the last launch.
        self.sizes: tuple[int, ...] = ()
        self._steps = 0

    def starting_shapes(self, inputs: Mapping[str, Any]) -> Shapes:
        return tuple(group.pairs[0].starting_shape(inputs) for group in self.groups)

    def stand_ins(self, shapes: Shapes, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Tensors that have only the state's shapes, which are checked against the caller's."""
        found: dict[str, torch.Tensor] = {}
        for group, shape in zip(self.groups, shapes, strict=True):
            group.pairs[0].check_room(value := torch.empty(shape, device="meta"), inputs)
            found |= {pair.input: value for pair in group.pairs}
        return found

    def start(self, shapes: Shapes) -> None:
        """Fill in the zeros that the first call reads."""
        for group, shape in zip(self.groups, shapes, strict=True):
            for place in self._places(group, shape):
                place.zero_()

    def addresses(self, after: Shapes) -> list[int]:
        """Where a step that leaves these shapes reads and writes what is no cache."""
        addresses = []
        for number, group in self._alternating:
            if group.spare.size < (size := math.prod(after[number])):
                group.spare = self._larger(group, group.spare, size)
            addresses += group.live.addresses + group.spare.addresses
        return addresses

    def tensors(self, before: Shapes, after: Shapes) -> list[torch.Tensor]:
        """What lies at those addresses."""
        return [
            tensor
            for number, group in self._alternating
            for tensor in group.live.shaped(before[number]) + group.spare.shaped(after[number])
        ]

    def advance(self, before: Shapes, after: Shapes) -> None:
        """An output of no elements, which a branch gives for what it skips, changes nothing."""
        for number, group in self._alternating:
            if all(after[number]):
                group.live, group.spare = group.spare, group.live
        if not all(map(all, after)):
            after = tuple(new if all(new) else old for old, new in zip(before, after, strict=True))
        self.shapes, self.is_unconfirmed = after, self._is_on_gpu
        self._steps += 1

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a call that can still fail once its kernels have run."""
        with self._workspace.lock:
            shapes, lives = self.shapes, [group.live for group in self.groups]
            was_unconfirmed, steps = self.is_unconfirmed, self._steps
            try:
                yield
            except BaseException as error:
                self.is_spoiled |= was_unconfirmed and isinstance(error, IndexFault)
                if self._steps != steps:
                    self.shapes, self.is_unconfirmed = shapes, was_unconfirmed
                    self.spoil_if_overwritten()
                    for group, live in zip(self.groups, lives, strict=True):
                        if group.spare is live:
                            group.live, group.spare = live, group.live
                raise

    def spoil_if_overwritten(self) -> None:
        """After a launch that failed: a branch may have filled a cache anew, not added to it."""
        if self.shapes is None or not self._plan.size_rules.readings:
            return
        sizes = {x.name: size for x, size in zip(self._plan.symbols, self.sizes, strict=True)}
        for group, before in zip(self.groups, self.shapes, strict=True):
            dims = zip(group.pairs[0].dims, map(lone_atom, group.before), strict=True)
            own = [x.name for dim, x in dims if isinstance(x, Symbol) and not dim.follows]
            after = concrete(group.after, sizes)
            extends = after != concrete(group.after, sizes | {x: sizes[x] - 1 for x in own})
            self.is_spoiled |= bool(group.holders) and all(before) and all(after) and not extends

    def reset(self) -> None:
        with self._workspace.lock:
            self.shapes, self.is_unconfirmed, self.is_spoiled = None, False, False

    def read(self) -> dict[str, torch.Tensor]:
        with self._workspace.lock:
            if self.is_spoiled:
                raise Error(SPOILED)
            if self.shapes is None:
                return {pair.input: pair.start({}, self._where) for pair in self._pairs}
            self._workspace.follow_last_run()
            values = {
                pair: place.new_empty(shape, dtype=torch_type(pair.dtype)).copy_(place)
                for group, shape in zip(self.groups, self.shapes, strict=True)
                for pair, place in zip(group.pairs, self._places(group, shape), strict=True)
            }
            return {pair.input: values[pair] for pair in self._pairs}

    def assign(self, given: Mapping[str, Any]) -> None:
        values = checked_values(self._pairs, given)
        shapes = tuple(self._common_shape(group, values) for group in self.groups)
        with self._workspace.lock:
            self._workspace.follow_last_run()
            places = list(map(self._places, self.groups, shapes))
            for group, own in zip(self.groups, places, strict=True):
                for pair, place in zip(group.pairs, own, strict=True):
                    place.copy_(values[pair.input])
            self.shapes, self.is_unconfirmed, self.is_spoiled = shapes, False, False

    def _common_shape(self, group: _Group, values: Mapping[str, torch.Tensor]) -> tuple[int, ...]:
        first = group.pairs[0].input
        shape = tuple(values[first].shape)
        for name in (pair.input for pair in group.pairs):
            if values[name].shape != shape:
                raise Error(
                    f"the states {first!r} and {name!r} must have the same shape, not "
                    f"{list(shape)} and {list(values[name].shape)}"
                )
        for room in (list(map(highest, self._plan.buffers[x].shape)) for x in group.holders):
            if all(shape) and any(size > most for size, most in zip(shape, room, strict=True)):
                raise Error(f"the state {first!r} has room for {room}, not for {list(shape)}")
        return shape

    def _places(self, group: _Group, shape: Sequence[int]) -> list[torch.Tensor]:
        """Where the group's values lie if they have that shape."""
        if group.holders:
            return [corner(self._memory.holder(self._plan, x), shape) for x in group.holders]
        if group.live.size < (size := math.prod(shape)):
            group.live = self._larger(group, group.live, size)
        return group.live.shaped(shape)

    def _larger(self, group: _Group, old: _Buffers, size: int) -> _Buffers:
        """Twice what is needed, so that a state which grows at each step is seldom moved."""
        most = max(highest(product(shape)) for shape in (group.before, group.after))
        new = _Buffers(group.pairs, max(size, min(2 * size, most)), self._where)
        if self._is_on_gpu:  # They may have been allocated on another stream.
            for tensor in old.tensors:
                tensor.record_stream(torch.cuda.current_stream(self._where))
        return new
