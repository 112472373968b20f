"""Limits far above real models, so that a small file cannot ask for endless time or memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import onnx

from ansorlite.errors import Error
from ansorlite.ir.index import Ix, highest, product
from ansorlite.ir.size_text import shape_text

#: With functions expanded and loops written out.
MOST_NODES = 500_000
#: Of subgraphs and functions inside one another.
DEEPEST = 32
MOST_DIMENSIONS = 24
MOST_ELEMENTS = 1 << 40
#: In a constant that is computed, unless what it is made from is as large.
MOST_FOLDED = 1 << 28

_lowered: ContextVar[list[int] | None] = ContextVar("lowered", default=None)


class TooLarge(Error):
    """A size limit was passed. This ends the import at once; other refusals are collected."""


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise TooLarge(
            f"with its functions and loops written out, the graph has over {MOST_NODES:,} nodes"
        )


def check_shape(shape: Sequence[Ix]) -> None:
    if len(shape) > MOST_DIMENSIONS:
        raise Error(f"a tensor can have {MOST_DIMENSIONS} dimensions, not {len(shape)}")
    if highest(product(extent for extent in shape if extent != 0)) > MOST_ELEMENTS:
        raise Error(
            f"a tensor can have {MOST_ELEMENTS:,} elements, not the shape {shape_text(shape)}"
        )


def check_folded(elements: int, given: int = 0) -> None:
    if elements > max(MOST_FOLDED, given):
        raise Error(f"a constant of {elements:,} elements is over the limit of {MOST_FOLDED:,}")


def check_structure(model: onnx.ModelProto) -> None:
    """Count without expanding: functions that each call the next twice are few, but expand far."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    known: dict[tuple[str, str, str], tuple[int, int]] = {}

    def count_and_depth(nodes: Sequence[onnx.NodeProto], depth: int) -> tuple[int, int]:
        count, height = len(nodes), 0
        for node in nodes if depth <= DEEPEST else ():
            inner = [
                count_and_depth(a.g.node, depth + 1) for a in node.attribute if a.HasField("g")
            ]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in known:
                    known[key] = 0, 0  # A function that calls itself is refused by its name.
                    known[key] = count_and_depth(functions[key].node, depth + 1)
                inner.append(known[key])
            count += sum(size for size, _ in inner)
            height = max([height, *(below + 1 for _, below in inner)])
        if depth + height > DEEPEST:
            raise TooLarge(f"subgraphs and functions can be nested at most {DEEPEST} deep")
        return count, height

    check_nodes(count_and_depth(model.graph.node, 0)[0])


@contextmanager
def counting() -> Iterator[None]:
    token = _lowered.set([0])
    try:
        yield
    finally:
        _lowered.reset(token)


def count_lowered(more: int = 0) -> int:
    """How many nodes this import has lowered."""
    count = _lowered.get() or [0]
    count[0] += more
    check_nodes(count[0])
    return count[0]


def limit_steps(steps: int) -> Iterator[int]:
    """The steps of a loop. It is refused as soon as one shows that all would be too many."""
    before = count_lowered()
    for step in range(steps):
        yield step
        check_nodes(before + (count_lowered() - before) * steps // (step + 1))
