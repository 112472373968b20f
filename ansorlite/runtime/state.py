"""State: outputs that a session keeps on its device, and feeds back as the next call's inputs."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ansorlite.errors import Error, expect
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.tensors import as_tensor, ready, torch_type, type_name

SPOILED = "the state comes from a call with a bad index; reset it, or assign one"
NOT_CAPTURED = "a model with state cannot be captured in a CUDA graph"


@dataclass(frozen=True)
class StateDim:
    """One dimension of a state. With neither `size` nor `follows`, it starts empty and grows."""

    size: int | None = None
    #: The caller's input, and its dimension, that has the same size: the batch, for one.
    follows: tuple[str, int] | None = None
    #: The top of its range, if it has one.
    most: int | None = None


@dataclass(frozen=True)
class StatePair:
    """An output, and the input that it becomes."""

    output: str
    input: str
    dtype: str
    dims: tuple[StateDim, ...]

    def start(self, inputs: Mapping[str, Any], where: torch.device) -> torch.Tensor:
        """Its value before the first call."""
        return torch.zeros(self.starting_shape(inputs), dtype=torch_type(self.dtype), device=where)

    def starting_shape(self, inputs: Mapping[str, Any]) -> tuple[int, ...]:
        """Without the caller's `inputs`, the batch is 1."""

        def size(dim: StateDim) -> int:
            if dim.follows is None:
                return dim.size or 0
            name, axis = dim.follows
            shape = getattr(inputs.get(name), "shape", ())
            return int(shape[axis]) if axis < len(shape) else 1

        return tuple(map(size, self.dims))

    def check_output(self, dtype: str, shape: Sequence[object]) -> None:
        is_grown = dtype == self.dtype and len(shape) == len(self.dims)
        advice = "; if a dimension grows, give it a range in shapes, such as (0, 4096)" * is_grown
        self.check(f"the output {self.output!r}", dtype, shape, advice)

    def check(self, subject: str, dtype: str, shape: Sequence[object], advice: str = "") -> None:
        """Raise an error unless a value of that type and shape can be this state."""
        sizes = [dim.size for dim in self.dims]
        fits = len(shape) == len(sizes) and all(
            size in (None, given) for size, given in zip(sizes, shape, strict=True)
        )
        if dtype != self.dtype or not fits:
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise Error(
                f"{subject} is {dtype}[{', '.join(map(str, shape))}], so it cannot be the state "
                f"{self.input!r}, which is {self.dtype}[{wanted}]{advice}"
            )

    def check_room(self, value: torch.Tensor, inputs: Mapping[str, Any]) -> None:
        for axis, (dim, size) in enumerate(zip(self.dims, value.shape, strict=True)):
            if dim.follows is not None:
                name, other = dim.follows
                if inputs[name].shape[other : other + 1] not in ((size,), ()):
                    raise Error(
                        f"dimension {other} of {name!r} is {inputs[name].shape[other]}, but the "
                        f"state {self.input!r} has {size}; reset the session to change it"
                    )
            elif dim.most is not None and size > dim.most:
                raise Error(
                    f"the state {self.input!r} is full: its dimension {axis} is {size}, and its "
                    f"range ends at {dim.most}; reset the session, or compile for a wider range"
                )


def pair_from_json(data: Mapping[str, Any]) -> StatePair:
    dims = (
        StateDim(dim["size"], dim["follows"] and tuple(dim["follows"]), dim["most"])
        for dim in data["dims"]
    )
    return StatePair(data["output"], data["input"], data["dtype"], tuple(dims))


def checked_values(pairs: Sequence[StatePair], given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What a user assigns as a state, as tensors."""
    expect("the state", given, Mapping, "a dict of arrays by name")
    if given.keys() != {pair.input for pair in pairs}:
        raise Error(f"the state is {[pair.input for pair in pairs]}, not {list(given)}")
    values = {pair.input: as_tensor(given[pair.input], pair.input) for pair in pairs}
    for pair in pairs:
        pair.check("the value", type_name(values[pair.input]), values[pair.input].shape)
    return values


class State:
    """The values of one session of a model that is more than one plan; see also `resident.py`.

    They change only when a call has succeeded.
    """

    def __init__(self, pairs: Sequence[StatePair], where: torch.device) -> None:
        self._pairs, self._where = pairs, where
        self._values: dict[str, torch.Tensor] = {}
        #: Whether the call that left them was not waited for, and whether it then proved bad.
        self._is_unconfirmed = self._is_spoiled = False
        self._lock = threading.Lock()

    def inputs_for(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """What goes with the caller's `inputs`."""
        if self._where.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Error(NOT_CAPTURED)
        if not self._current:
            return self._starts(inputs)
        for pair in self._pairs:
            pair.check_room(value := self._values[pair.input], inputs)
            if value.is_cuda:  # It is freed after this call, which may be on another stream.
                value.record_stream(torch.cuda.current_stream(self._where))
        return self._values

    def _starts(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {pair.input: pair.start(inputs, self._where) for pair in self._pairs}

    @property
    def _current(self) -> dict[str, torch.Tensor]:
        if self._is_spoiled:
            raise Error(SPOILED)
        return self._values

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a whole call, so that each one reads what the one before it left."""
        with self._lock:
            try:
                yield
            except IndexFault:
                self._is_spoiled = self._is_unconfirmed
                raise

    def advance(self, results: Mapping[str, torch.Tensor], *, is_confirmed: bool) -> None:
        """`results` may have the inputs too. An output of no elements leaves its input as it is."""
        values = {}
        for pair in self._pairs:
            if (y := results[pair.output]).numel() or pair.input not in results:
                pair.check_output(type_name(y), y.shape)
            else:
                y = results[pair.input]
            values[pair.input] = ready(y, self._where)
        self._values = values
        self._is_unconfirmed = not is_confirmed

    def reset(self) -> None:
        self._replace({})

    def read(self) -> dict[str, torch.Tensor]:
        with self._lock:
            values = self._current or self._starts({})
            return {name: value.clone() for name, value in values.items()}

    def assign(self, values: Mapping[str, Any]) -> None:
        checked = checked_values(self._pairs, values)
        self._replace({name: ready(x, self._where).clone() for name, x in checked.items()})

    def _replace(self, values: dict[str, torch.Tensor]) -> None:
        with self._lock:
            self._values, self._is_unconfirmed, self._is_spoiled = values, False, False
