"""The value of each of a network's symbols at a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.graph import Program
from ansorlite.ir.index import Shape, Symbol, lone_atom
from ansorlite.plan.plan import Plan
from ansorlite.runtime.tensors import concrete


def symbol_sizes(
    declared: Mapping[str, Shape], given: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The size of each symbol, from inputs whose shapes are checked against those declared."""
    sizes: dict[str, int] = {}
    for name, shape in declared.items():
        if len(shape) != len(given[name]):
            raise _misshapen(name, shape, given[name], sizes)
        for extent, size in zip(shape, given[name], strict=True):
            if isinstance(symbol := lone_atom(extent), Symbol):
                if not symbol.low <= size <= symbol.high:
                    raise Error(
                        f"dimension {symbol.name!r} of {name!r} is {size}, "
                        f"outside its range of {symbol.low} to {symbol.high}"
                    )
                sizes.setdefault(symbol.name, size)
    for name, shape in declared.items():
        try:
            wanted = concrete(shape, sizes)
        except KeyError as symbol:
            raise Error(f"no input has a dimension that is {symbol} alone") from None
        if wanted != tuple(given[name]):
            raise _misshapen(name, shape, given[name], sizes)
    return sizes


def _misshapen(name: str, shape: Shape, given: Sequence[int], sizes: Mapping[str, int]) -> Error:
    wanted = ", ".join(str(sizes.get(str(extent), extent)) for extent in shape)
    return Error(f"{name!r} must have the shape [{wanted}], not {list(given)}")


def sizes_for(network: Program | Plan, inputs: Mapping[str, Any]) -> dict[str, int]:
    """The size of each of a network's symbols, for these arrays."""
    declared = {name: network.buffers[buffer].shape for name, buffer in network.inputs.items()}
    return symbol_sizes(declared, {name: inputs[name].shape for name in declared})
