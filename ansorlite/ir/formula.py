"""Expressions as text for people: in comments, tables and error messages."""

from __future__ import annotations

from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import Apply, Const, Expr, Load, NotNegative, Position, Reduce
from ansorlite.ir.index import Index, affine

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "dequantize": "*",
    "div": "/",
    "idiv": "//",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}


def inequality(index: Index) -> tuple[int | Index, str, int | Index]:
    """`index >= 0` with no negative coefficient on either side."""
    added = affine({atom: c for atom, c in index.terms if c > 0})
    taken = affine({atom: -c for atom, c in index.terms if c < 0})
    if taken == 0:
        return added, ">=", -index.offset
    return taken, "<", added + index.offset + 1


def formula(value: Expr, depth: int = 12) -> str:
    """The expression, elided below `depth` levels: shared parts would be written out each time."""
    if depth == 0:
        return "..."
    match value:
        case Const(number):
            return f"{number:g}"
        case Position(index):
            return f"({index})"
        case NotNegative(index):
            return "({} {} {})".format(*inequality(index))
        case Load(tensor, indices):
            return f"{tensor.name}[{', '.join(map(str, indices))}]"
        case BoundsCheck(condition):
            return f"checked({formula(condition, depth - 1)})"
        case Reduce(op, axes, body):
            ranges = ", ".join(f"{axis} < {axis.extent}" for axis in axes)
            return f"{op}({formula(body, depth - 1)} for {ranges})"
        case Apply(op, operands, dtype):
            texts = [formula(operand, depth - 1) for operand in operands]
            if op in INFIX:
                return f"({texts[0]} {INFIX[op]} {texts[1]})"
            return f"{dtype if op == 'cast' else op}({', '.join(texts)})"
    return type(value).__name__
