"""Which function lowers each ONNX operator, by opset."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

from ansorlite.ir.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Body(Protocol):
    """A subgraph."""

    def __call__(self, *inputs: Tensor, only: Sequence[int] | None = None) -> list[Tensor]:
        """Lower it for these inputs, and give its outputs, or `only` those at some places."""

    def passes_on(self, given: int, output: int) -> bool:
        """Whether the output at one place is just the input at another."""

    def appends(self, given: int, output: int) -> int | None:
        """The axis along which the output adds to the input, if nothing else reads either."""


@dataclass(frozen=True, eq=False, repr=False)
class TensorList(Tensor):
    """A sequence. Only the operators on sequences look inside; branches and loops pass it on."""

    items: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Lowering:
    """Inputs arrive by position (None if left out) and attributes by keyword.

    A keyword named `outputs` receives the number of outputs that the node has, and one named
    `wanted` whether each is read. An attribute that is a graph arrives as a `Body`.
    """

    since: int
    function: Callable[..., Any]
    #: The function that its `**keywords` go on to.
    passing_to: Callable[..., Any] | None = None
    #: Whether all its inputs are broadcast together.
    broadcasts: bool = False

    @cached_property
    def keywords(self) -> set[str]:
        names = set(inspect.signature(self.function).parameters)
        if self.passing_to is not None:
            others = inspect.signature(self.passing_to).parameters.values()
            names.update(other.name for other in others if other.kind is other.KEYWORD_ONLY)
        return names


LOWERINGS: dict[str, list[Lowering]] = {}


def lowers(
    *operators: str,
    since: int = 1,
    passing_to: Callable[..., Any] | None = None,
    broadcasts: bool = False,
) -> Callable[[Function], Function]:
    """Register a function for these operators, from an opset until a later one replaces it."""

    def register(function: Function) -> Function:
        for operator in operators:
            lowering = Lowering(since, function, passing_to, broadcasts)
            LOWERINGS.setdefault(operator, []).append(lowering)
        return function

    return register


def find(operator: str, opset: int) -> Lowering | None:
    usable = (lowering for lowering in LOWERINGS.get(operator, ()) if lowering.since <= opset)
    return max(usable, key=lambda lowering: lowering.since, default=None)
