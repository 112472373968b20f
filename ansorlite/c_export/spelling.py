"""How C spells text, records and formulas of sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ansorlite.errors import Error
from ansorlite.ir.index import Atom, Div, Index, Ix, Mod, Product, Symbol, signed_sum
from ansorlite.plan.dispatch import GRID_STEP, Tiles


def string(text: str) -> str:
    """A literal in which nothing can end it, start a comment or form a trigraph."""
    data = text.encode(errors="surrogatepass")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?*' else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'


def braces(*items: object) -> str:
    """An initializer. Sequences are nested, and truth values become numbers."""

    def spell(item: object) -> str:
        if isinstance(item, tuple | list):
            return braces(*item)
        return str(int(item) if isinstance(item, bool) else item)

    return f"{{{', '.join(map(spell, items)) or 0}}}"


def array(declaration: str, rows: Iterable[str]) -> str:
    """C has no empty arrays, so one without rows holds a zero."""
    if lines := "".join(f"    {row},\n" for row in rows):
        return f"static const {declaration}[] = {{\n{lines}}};"
    return f"static const {declaration}[1] = {{0}};"


def formula(value: Ix | Atom | Tiles, symbols: Sequence[Symbol]) -> str:
    """An expression in `sizes`, an array of the symbols' values."""
    match value:
        case int():
            return str(value)
        case Tiles(needed, top, floor):
            return f"shrunk_grid({formula(needed, symbols)}, {top}, {floor}, {GRID_STEP})"
        case Index(terms, offset):
            return signed_sum([(formula(atom, symbols), c) for atom, c in terms], offset)
        case Symbol(name):
            return f"sizes[{[symbol.name for symbol in symbols].index(name)}]"
        case Product(factors):
            return " * ".join(formula(factor, symbols) for factor in factors)
        case Div(operand, divisor) | Mod(operand, divisor):
            function = "quotient" if isinstance(value, Div) else "modulo"
            return f"{function}({formula(operand, symbols)}, {formula(divisor, symbols)})"
    raise Error(f"the size {value} cannot be exported")
