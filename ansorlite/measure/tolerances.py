"""How far a network's outputs are from its reference's, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.measure.samples import MASK_VALUES
from ansorlite.runtime.tensors import Array

#: The relative L2 error beyond which a network's answer counts as wrong, by its narrowest type.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2}


def tolerance_of(definitions: Iterable[Definition]) -> float:
    """The file's own 16-bit types count too, since onnxruntime rounds to them."""
    kinds = {"float32"}
    for definition in definitions:
        kinds.add(definition.operand_type("float32"))
        kinds |= {tensor.dtype for tensor in definition.inputs + definition.stages}
        totals = (total for stage in definition.stages for total in stage.reductions)
        if any(total.dtype in dtypes.FLOAT8 for total in totals):  # Their sums keep as few digits.
            kinds.add("float16")
    return max(TOLERANCES.get(kind, 0.0) for kind in kinds)


def relative_error(
    got: Mapping[str, Array], expected: Mapping[str, Array], state: Container[str] = ()
) -> float:
    """The largest relative L2 error of any output.

    The floats in `state` count as one output, with each scaled to the same norm. They are inner
    values of the network, and one layer's may be ill-conditioned without harm to the results.
    """
    each = {name: errors(got[name], wanted)[0] for name, wanted in expected.items()}
    inner = [
        x for x, y in expected.items() if x in state and y.size and y.dtype.name in dtypes.FLOATS
    ]
    whole = math.hypot(*map(each.pop, inner)) / math.sqrt(len(inner) or 1)
    return max([whole, *each.values()])


def errors(got: Array, wanted: Array) -> tuple[float, float]:
    """The relative L2 error, and the worst element's against its own size plus the typical one.

    NaN and infinities must match exactly. For integers and bools both are the share that differs.
    """
    if got.shape != wanted.shape:
        return math.inf, math.inf
    if np.array_equal(got, wanted):
        return 0.0, 0.0
    if wanted.dtype.name not in dtypes.FLOATS:
        share = float(np.count_nonzero(got != wanted)) / max(wanted.size, 1)
        return share, share
    a, b = (x.astype(np.float64).reshape(-1) for x in (got, wanted))
    if not (finite := np.isfinite(b)).all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf, math.inf
        a, b = a[finite], b[finite]
    with np.errstate(all="ignore"):  # In place, as a network's tensors are large.
        off, size = np.abs(np.subtract(a, b, out=a), out=a), np.abs(b, out=b)
        masks = size >= MASK_VALUES  # Their values would drown all others in a norm.
        plain = ~masks if masks.any() else slice(None)
        norm, apart = (float(np.linalg.norm(x[plain])) for x in (size, off))
        size += norm / math.sqrt(size[plain].size) if norm else 1.0
        each = np.divide(off, size, out=off)
        whole = np.max([apart / (norm or 1.0), each[masks].max(initial=0.0)])
    if not np.isfinite(whole):
        return math.inf, math.inf
    return float(whole), float(each.max(initial=0.0))
