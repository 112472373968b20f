"""What a network says of its symbols, beyond the ranges of its inputs' dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ansorlite.ir import serial
from ansorlite.ir.index import Ix, Symbol


@dataclass(frozen=True)
class SizeRules:
    #: Each must be 0 or more at every call.
    guards: tuple[Ix, ...] = ()
    #: Symbols that are no dimension, each with the name of the input whose one element it is.
    readings: tuple[tuple[Symbol, str], ...] = ()

    def to_json(self) -> dict[str, Any]:
        symbols = tuple(symbol for symbol, _ in self.readings)
        inputs = [name for _, name in self.readings]
        return {"table": serial.encode([], self.guards, symbols), "inputs": inputs}

    @staticmethod
    def from_json(data: dict[str, Any]) -> SizeRules:
        guards, symbols = serial.decode(data["table"])
        return SizeRules(guards, tuple(zip(symbols, map(str, data["inputs"]), strict=True)))


NO_RULES = SizeRules()
