"""A kernel's parameters: how its tensors, sizes and scratch memory reach it.

Sizes, and addresses that move, are loaded from a table that the host fills before the launch, so
one CUDA graph serves them all. The table is complete before any kernel of the graph starts, which
is why it may be read ahead of `gdc_wait`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ansorlite.ir.index import Axis, Symbol, product
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.kernel import Argument
from ansorlite.sketches.lowering import lane_of
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.printer.scopes import Scopes
from ansorlite.sketches.printer.spelling import stored_type, type_name
from ansorlite.sketches.tma import TmaCopy

_TENSORS = "tensor", "address"
WAIT = "tl.extra.cuda.gdc_wait()"


class Parameters:
    """Each method declares a parameter on first use, and gives the name that stands for it."""

    def __init__(self, nest: Nest, scopes: Scopes, index_type: str) -> None:
        self._nest, self._scopes, self.index_type = nest, scopes, index_type
        self._declared: dict[Any, Argument] = {}

    @property
    def arguments(self) -> tuple[Argument, ...]:
        declared = self._declared.values()
        return tuple(sorted(declared, key=lambda a: (a.role not in _TENSORS, a.slot)))

    def with_loads(self, body: list[str]) -> list[str]:
        """The kernel's lines, with those that read the table.

        Without sizes they follow the PDL wait, which a load ahead of it would delay.
        """
        lines = []
        for a in self.arguments:
            if a.role == "stored_size":
                lines.append(f"size_{a.symbol} = tl.load({a.name})")
            elif a.role == "address":
                kind = f"tl.pointer_type({type_name('uint8' if a.dtype == 'bool' else a.dtype)})"
                pointer = f"tl.multiple_of(tl.load({a.name}).to({kind}), 16)"
                lines.append(f"{a.name.removesuffix('_address')}_ptr = {pointer}")
        at = body.index(WAIT) + 1 if WAIT in body and not self._nest.definition.symbols else 0
        if any(f"{name}_ptr" in line for name in self._nest.indirect for line in body[:at]):
            at = 0
        return body[:at] + lines + body[at:]

    def exit_past(self, count: str, may_be_none: bool) -> list[str]:
        """Lines that end the programs from number `count` on, which depends on the sizes.

        If all could end at once, they wait first: the next kernel waits only for this one.
        """
        waits = may_be_none and self._nest.overlap != "off"
        wait = [f"    {WAIT}"] * waits
        return [f"if tl.program_id(0) >= {count}:", *wait, "    return"]

    def _slot(self, tensor: Tensor) -> int:
        definition = self._nest.definition
        return [t.name for t in definition.inputs + definition.outputs].index(tensor.name)

    def pointer(self, tensor: Tensor) -> str:
        dtype = stored_type(tensor.dtype, self._nest.target)
        argument = Argument(f"{tensor.name}_ptr", "tensor", dtype, self._slot(tensor))
        if tensor.name in self._nest.indirect:
            argument = replace(argument, name=f"{tensor.name}_address", role="address")
        self._declared.setdefault(tensor.name, argument)
        return f"{tensor.name}_ptr"

    def descriptor(self, transfer: TmaCopy) -> str:
        may_overrun = transfer.window.rows is None and self._ignores_stale_rows(transfer)
        tensor, window = transfer.tensor, replace(transfer.window, may_overrun=may_overrun)
        if (key := (tensor.name, window)) not in self._declared:
            name = self._scopes.name(f"{tensor.name}_blocks")
            dtype = stored_type(tensor.dtype, self._nest.target)
            self._declared[key] = Argument(name, "tensor", dtype, self._slot(tensor), window)
        return self._declared[key].name

    def _ignores_stale_rows(self, transfer: TmaCopy) -> bool:
        """Whether it stores, or else loads row `i` only for position `i` of a tile of the result.

        Rows past the tensor's end then feed only lanes that are past the result's end.
        """
        nest, down = self._nest, transfer.lanes[0]
        if transfer.window.may_overrun or transfer.tensor.name in (
            y.name for y in nest.definition.outputs
        ):
            return True
        is_reduced = any(lane_of(sweep.tile) is down for sweep in nest.sweeps.values())
        return not is_reduced and any(
            lane_of(tile) is down
            and tile.copies == 1
            and transfer.corner[0] - tile.start
            == Axis(f"{tile.name}_tile", tile.trips).index * tile.pitch
            and product(tile.extents) * transfer.window.columns == transfer.tensor.size
            for whole in nest.tiles
            for tile in whole.cuts
        )

    def size(self, symbol: Symbol) -> str:
        slot, name = self._nest.definition.symbols.index(symbol), f"size_{symbol.name}"
        self._declared[symbol] = Argument(f"{name}_ptr", "stored_size", self.index_type, slot)
        return name

    def scratch(self, role: str, dtype: str, slot: int = 0) -> str:
        """`role` is "partials", "arrivals" or "faults"."""
        self._declared[role] = Argument(f"{role}_ptr", role, dtype, slot)
        return f"{role}_ptr"
