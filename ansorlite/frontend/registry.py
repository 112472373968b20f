"""Which function lowers each ONNX operator, by opset."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """Inputs arrive by position (None if left out) and attributes by keyword.

    A keyword named `outputs` receives the number of outputs that the node has.
    """

    since: int
    function: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


LOWERINGS: dict[str, list[Lowering]] = {}


def lowers(*operators: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a function for these operators, from an opset until a later one replaces it."""

    def register(function: Function) -> Function:
        for operator in operators:
            LOWERINGS.setdefault(operator, []).append(Lowering(since, function))
        return function

    return register


def find(operator: str, opset: int) -> Lowering | None:
    usable = (lowering for lowering in LOWERINGS.get(operator, ()) if lowering.since <= opset)
    return max(usable, key=lambda lowering: lowering.since, default=None)
