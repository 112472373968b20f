"""The value of each of a network's symbols at a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.extents import highest_sizes
from ansorlite.ir.graph import Program
from ansorlite.ir.index import Shape, Symbol, evaluate, lone_atom, symbols_in
from ansorlite.ir.size_rules import SizeRules, satisfy
from ansorlite.ir.size_text import condition_text
from ansorlite.plan.plan import Plan
from ansorlite.runtime.tensors import concrete


def symbol_sizes(
    declared: Mapping[str, Shape], given: Mapping[str, Sequence[int]], known: Mapping[str, int] = {}
) -> dict[str, int]:
    """The size of each symbol, from inputs whose shapes are checked against those declared."""
    sizes = dict(known)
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
    """The size of each of a network's symbols for these arrays, if the network takes them.

    Reading an input that lies on a GPU waits for it. Sizes that only a run can give are taken
    to be as high as they can be.
    """
    declared = {name: network.buffers[buffer].shape for name, buffer in network.inputs.items()}
    rules, read = network.size_rules, {}
    for symbol, name in rules.readings:
        if tuple(inputs[name].shape) != declared[name]:
            raise _misshapen(name, declared[name], inputs[name].shape, {})
        value = read[symbol.name] = int(inputs[name].item())
        if not symbol.low <= value <= symbol.high:
            raise Error(f"{name!r} is {value}, outside its range of {symbol.low} to {symbol.high}")
    sizes = symbol_sizes(declared, {name: inputs[name].shape for name in declared}, read)
    if counted := [symbol for symbol, _ in rules.counts]:
        sizes |= highest_sizes(counted)
        sizes = satisfy(rules.guards, counted, sizes) or sizes
    check_guards(rules, network.symbols, sizes)
    return sizes


def check_guards(rules: SizeRules, symbols: Sequence[Symbol], sizes: Mapping[str, int]) -> None:
    """Refuse sizes that lie in range, but that the file itself cannot take."""
    if not (broken := [guard for guard in rules.guards if evaluate(guard, sizes) < 0]):
        return
    nearest = rules.nearest(symbols, sizes)
    for own in rules.branches if nearest else ():
        if all(evaluate(condition, nearest or {}) >= 0 for condition in own):
            broken += [condition for condition in own if evaluate(condition, sizes) < 0]
    blamed = {symbol.name for symbol in symbols_in(*broken)}
    names = [n for n in sizes if n in blamed or (nearest and nearest[n] != sizes[n])]

    def listed(values: Mapping[str, int]) -> str:
        return ", ".join(f"{name} = {values[name]}" for name in names)

    message = f"the network cannot take {listed(sizes)}"
    if demands := list(dict.fromkeys(filter(None, map(condition_text, broken)))):
        message += f", since it needs {' and '.join(demands)}"
    raise Error(message + (f"; the nearest that it takes is {listed(nearest)}" if nearest else ""))
