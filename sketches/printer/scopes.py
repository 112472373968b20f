"""The text of a kernel as it grows: nested loops, variable names, and what is already computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ansorlite.ir.index import Axis
from ansorlite.ir.node import Node, free
from ansorlite.sketches.blocks import Lane

_INDENT = "    "


@dataclass(frozen=True)
class Value:
    """A Triton expression, the lanes that are its dimensions, and its actual type."""

    text: str
    lanes: tuple[Lane, ...] = ()
    dtype: str = "int32"
    #: Whether it needs parentheses to stand beside an operator.
    loose: bool = False

    @property
    def tight(self) -> str:
        return f"({self.text})" if self.loose else self.text

    def over(self, lanes: tuple[Lane, ...]) -> Value:
        """Reshape this value so that it broadcasts over more lanes."""
        if not self.lanes or self.lanes == lanes:
            return self
        dims = ", ".join(":" if lane in self.lanes else "None" for lane in lanes)
        return Value(f"{self.tight}[{dims}]", lanes, self.dtype)


@dataclass
class _Scope:
    #: The axes that change from one step of this loop to the next.
    axes: frozenset[Axis] = frozenset()
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)


class Scopes:
    """Each value is written in the outermost loop in which it can be computed."""

    def __init__(self, beside: Scopes | None = None) -> None:
        """The names of another branch of the kernel, `beside` this one, are not used again."""
        self._open = [_Scope()]
        self._names: Counter[str] = beside._names if beside else Counter()

    @property
    def depth(self) -> int:
        return len(self._open) - 1

    @property
    def known(self) -> dict[Any, Any]:
        return self._open[-1].known

    @property
    def lines(self) -> list[str]:
        return self._open[-1].lines

    def home(self, node: Node | int) -> int:
        axes = free(node)
        return max((n for n, scope in enumerate(self._open) if scope.axes & axes), default=0)

    @contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Write ahead of the loops that are deeper than this."""
        deeper = self._open[depth + 1 :]
        del self._open[depth + 1 :]
        yield
        self._open += deeper

    @contextmanager
    def loop(self, header: str, *axes: Axis) -> Iterator[None]:
        self._open.append(_Scope(frozenset(axes)))
        yield
        body = self._open.pop().lines
        self.lines.extend([header, *(_INDENT + line for line in body)])

    def name(self, role: str) -> str:
        self._names[role] += 1
        return role if self._names[role] == 1 else f"{role}_{self._names[role]}"

    def assign(self, role: str, value: Value) -> Value:
        if value.text.isidentifier():
            return value
        name = self.name(role)
        self.lines.append(f"{name} = {value.text}")
        return Value(name, value.lanes, value.dtype)
