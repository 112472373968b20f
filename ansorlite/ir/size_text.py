"""Sizes as error messages show them: by the user's own dimensions, not by our arithmetic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ansorlite.ir.index import Index, Ix, Mod, Product, Symbol, affine, lone_atom, symbols_in, terms


def dimension_names(*roots: Any) -> str:
    """The ranged dimensions that occur in some sizes or formulas, as `height, width`."""
    return ", ".join(dict.fromkeys(symbol.name for symbol in symbols_in(*roots)))


def size_text(size: Any) -> str:
    """A simple size as it is (`past + 1`), and any other by what it depends on: `f(height)`."""
    if not isinstance(size, Index) or size.free or _is_simple(size):
        return str(size)
    return f"f({dimension_names(size)})"


def shape_text(shape: Iterable[Any]) -> str:
    return f"[{', '.join(size_text(x) if isinstance(x, Index) else repr(x) for x in shape)}]"


def condition_text(index: Ix) -> str | None:
    """`index >= 0` as a demand on dimensions, if it is a simple one."""
    if isinstance(index, int):
        return None
    if isinstance(rest := lone_atom(-index), Mod) and _is_simple(rest.operand):
        whole = rest.operand.offset // rest.divisor if isinstance(rest.divisor, int) else 0
        return (
            f"{rest.operand - whole * rest.divisor} to be a multiple of {size_text(rest.divisor)}"
        )
    if not all(isinstance(atom, Symbol) for atom in terms(index)):
        return None
    more = affine({atom: c for atom, c in index.terms if c > 0}, index.offset)
    if isinstance(less := more - index, int):
        return f"{more - index.offset} to be at least {-index.offset}"
    return f"{less} to be at most {more}"


def _is_simple(size: Index) -> bool:
    """Whether it is a sum of dimensions, or one product of them, with no division."""
    atoms = [atom for atom, _ in size.terms]
    if len(atoms) == 1 and isinstance(atoms[0], Product):
        atoms = list(atoms[0].factors)
    return all(isinstance(atom, Symbol) for atom in atoms) and size.terms[0][1] > 0
