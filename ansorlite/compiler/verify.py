"""The oracle for a whole network: onnxruntime on the original file."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

import numpy as np

from ansorlite.compiler.network import Network
from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.runtime.tensors import Array

#: The relative L2 error beyond which a network's answer counts as wrong, by its narrowest type.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2}


def reference_outputs(network: Network) -> dict[str, Array]:
    # Left alone, onnxruntime reports each session to its makers. It reads this when imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 4
    names = list(network.program.outputs)
    try:
        model = network.path or network.model.SerializeToString()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, dict(network.samples)), strict=True))
    except Exception as error:  # Its errors have no common base.
        raise Error(f"onnxruntime cannot run the file: {str(error).splitlines()[0]}") from error


def tolerance(network: Network) -> float:
    """The file's own 16-bit types count too, since onnxruntime rounds to them."""
    kinds = {buffer.dtype for buffer in network.program.buffers.values()}
    kinds.add("tf32" if network.precision == "tf32" else "float32")
    for call in network.program.calls:
        kinds |= {call.definition.operand_type("float32")}
        kinds |= {stage.dtype for stage in call.definition.stages}
    return max(TOLERANCES.get(kind, 0.0) for kind in kinds)


def relative_error(got: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The largest relative L2 error of any output. NaN and infinities must match exactly.

    For integers and bools it is the share of the elements that differ.
    """
    errors = [0.0]
    for name, wanted in expected.items():
        a, b = got[name].astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(b)
        if a.shape != b.shape or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        if wanted.dtype.name not in dtypes.FLOATS:
            errors.append(np.count_nonzero(got[name] != wanted) / max(wanted.size, 1))
            continue
        error = float(np.linalg.norm(a[finite] - b[finite])) / (
            float(np.linalg.norm(b[finite])) or 1.0
        )
        errors.append(math.inf if math.isnan(error) else error)
    return max(errors)
