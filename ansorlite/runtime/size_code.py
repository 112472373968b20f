"""Arithmetic on sizes, compiled to straight-line Python, since it is done anew at every call.

The code holds numbers and names of our own making, and no text from a network.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ansorlite.ir.index import Ix, Shape, Symbol, lone_atom
from ansorlite.plan.dispatch import Tiles, shrunk_grid, substitute

#: The value of each of a plan's symbols, in their order.
Values = tuple[int, ...]


class SizeCode:
    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._names = {symbol: f"s{number}" for number, symbol in enumerate(symbols)}
        self._renaming = tuple(
            (symbol.name, Symbol(name, symbol.low, symbol.high).index)
            for symbol, name in self._names.items()
        )

    def _text(self, value: Any) -> str:
        if isinstance(value, Tiles):
            return f"shrunk_grid({self._text(value.needed)}, {value.top}, {value.floor})"
        if isinstance(value, tuple | list):
            return _tuple(map(self._text, value))
        return str(substitute(value, self._renaming))

    def evaluator(self, *values: Any) -> Callable[..., Any]:
        """From the symbols' values to these, which are indices, grids, or tuples of them."""
        return _define(self._names.values(), [f"return {self._text(values)}"])

    def classifier(self, cuts: Mapping[Ix, Sequence[int]]) -> Callable[..., Values]:
        """From the symbols' values to how many of its cuts each index has reached."""
        counts = (f"bisect_right({tuple(own)}, {self._text(x)})" for x, own in cuts.items())
        return _define(self._names.values(), [f"return {_tuple(counts)}"])

    def solver(
        self, shapes: Sequence[Shape], readings: Sequence[Symbol], guards: Iterable[Ix]
    ) -> Callable[..., Values | None]:
        """From these shapes, and then the readings, to the symbols' values.

        Unless they surely fit it gives None or raises ValueError, and `sizes.py` must decide.
        """
        parameters = [f"x{number}" for number in range(len(shapes))]
        parameters += [self._names[symbol] for symbol in readings]
        lines, known, tests = [], set(readings), []
        for number, shape in enumerate(shapes):
            dims = [f"x{number}_{dim}" for dim in range(len(shape))]
            for dim, extent in enumerate(shape):
                if isinstance(symbol := lone_atom(extent), Symbol) and symbol not in known:
                    known.add(symbol)
                    dims[dim] = self._names[symbol]
                else:
                    tests.append(f"{dims[dim]} == {self._text(extent)}")
            lines.append(f"{_tuple(dims)} = x{number}")
        if known != self._names.keys():
            return _define(parameters, ["return None"])
        ranges = [f"{s.low} <= {name} <= {s.high}" for s, name in self._names.items()]
        tests += (f"{self._text(guard)} >= 0" for guard in dict.fromkeys(guards))
        fits = " and ".join(ranges + tests) or "True"
        return _define(parameters, [*lines, f"if {fits}: return {_tuple(self._names.values())}"])


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _define(parameters: Iterable[str], lines: Sequence[str]) -> Callable[..., Any]:
    source = "\n    ".join([f"def function({', '.join(parameters)}):", *lines])
    namespace: dict[str, Any] = {"bisect_right": bisect_right, "shrunk_grid": shrunk_grid}
    exec(compile(source, "<ansorlite sizes>", "exec"), namespace)
    function: Callable[..., Any] = namespace.pop("function")
    return function
