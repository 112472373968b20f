"""A kernel's parameters: how its tensors, sizes and scratch memory reach it."""

from __future__ import annotations

from typing import Any

from ansorlite.ir.index import Symbol
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import Argument
from ansorlite.sketches.blocks import TmaCopy
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.printer.scopes import Scopes


class Parameters:
    """Each method declares a parameter on first use, and gives the name that stands for it."""

    def __init__(self, nest: Nest, scopes: Scopes, index_type: str) -> None:
        self._nest, self._scopes, self.index_type = nest, scopes, index_type
        self._declared: dict[Any, Argument] = {}

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(sorted(self._declared.values(), key=lambda a: (a.role != "tensor", a.slot)))

    def opening(self) -> list[str]:
        """The kernel's first lines, once the rest has been printed."""
        return []

    def exit_past(self, count: str, may_be_none: bool) -> list[str]:
        """Lines that end the programs from number `count` on, which depends on the sizes."""
        return []

    def _slot(self, tensor: Tensor) -> int:
        definition = self._nest.definition
        return [t.name for t in definition.inputs + definition.outputs].index(tensor.name)

    def pointer(self, tensor: Tensor) -> str:
        argument = Argument(f"{tensor.name}_ptr", "tensor", tensor.dtype, self._slot(tensor))
        return self._declared.setdefault(tensor.name, argument).name

    def descriptor(self, transfer: TmaCopy) -> str:
        tensor, key = transfer.tensor, (transfer.tensor.name, transfer.window)
        if key not in self._declared:
            name = self._scopes.name(f"{tensor.name}_blocks")
            slot = self._slot(tensor)
            self._declared[key] = Argument(name, "tensor", tensor.dtype, slot, transfer.window)
        return self._declared[key].name

    def size(self, symbol: Symbol) -> str:
        slot = self._nest.definition.symbols.index(symbol)
        self._declared[symbol] = Argument(f"size_{symbol.name}", "size", self.index_type, slot)
        return f"size_{symbol.name}"

    def scratch(self, role: str, dtype: str, slot: int = 0) -> str:
        """`role` is "partials", "arrivals" or "faults"."""
        self._declared[role] = Argument(f"{role}_ptr", role, dtype, slot)
        return f"{role}_ptr"
