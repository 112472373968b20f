"""Tensors and their formulas as JSON. Decoding builds nodes of a fixed list and runs nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import Apply, Const, Load, Loaded, NotNegative, Position, Reduce
from ansorlite.ir.index import Axis, Div, Index, Mod, Product, Symbol
from ansorlite.ir.node import Node
from ansorlite.ir.tensor import Tensor

#: By the tags that files hold and task keys hash, which stay whatever the classes are called.
_KINDS: dict[str, Any] = {
    "Tensor": Tensor,
    "Axis": Axis,
    "Symbol": Symbol,
    "Div": Div,
    "Mod": Mod,
    "Product": Product,
    "Loaded": Loaded,
    "Index": Index,
    "Const": Const,
    "Position": Position,
    "NotNegative": NotNegative,
    "Load": Load,
    "Apply": Apply,
    "Reduce": Reduce,
    "BoundsCheck": BoundsCheck,
}
_TAGS = {kind: tag for tag, kind in _KINDS.items()}
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def encode(tensors: Sequence[Tensor], *extras: Any, with_checks: bool = True) -> dict[str, Any]:
    """A table in which `"#3"` stands for row 3, so that shared parts are written once."""
    rows: list[list[Any]] = []
    numbers: dict[Node | Tensor, str] = {}

    def write(value: Any) -> Any:
        if isinstance(value, tuple):
            return [write(item) for item in value]
        if isinstance(value, float):
            return {"float": repr(value)}  # JSON has no infinity.
        if not isinstance(value, Node | Tensor):
            return value
        if isinstance(value, BoundsCheck) and not with_checks:
            return write(value.condition)
        if value not in numbers:
            if isinstance(value, Tensor):
                fields = value.name, value.shape, value.dtype, value.axes, value.body
                rows.append([_TAGS[Tensor], *write(fields), value.constant])
            else:
                rows.append([_TAGS[type(value)], *write(value.fields)])
            numbers[value] = f"#{len(rows) - 1}"
        return numbers[value]

    return {"roots": write((*tensors, *extras)), "nodes": rows}


def decode(data: dict[str, Any]) -> list[Any]:
    """The roots of a table. A malformed one raises ValueError, TypeError or a LookupError."""
    rows: list[Any] = []

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(read(item) for item in value)
        if isinstance(value, dict):
            return float(value["float"])
        if isinstance(value, str) and value.startswith("#"):
            return rows[int(value[1:])]
        if isinstance(value, str) and not _WORD.fullmatch(value):
            raise ValueError(f"{value!r} is not a name")  # Names are printed into kernels.
        return value

    for kind, *fields in data["nodes"]:
        node = _KINDS[kind](*read(fields))
        if isinstance(node, Tensor | Const | Apply):
            dtypes.check_dtype(node.dtype)
        if isinstance(node, Apply) and node.op not in (*scalars.OPERATIONS, "cast"):
            raise ValueError(f"{node.op} is not an operation")
        rows.append(node)
    return list(read(data["roots"]))
