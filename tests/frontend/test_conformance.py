"""ONNX's own node cases, from the installed package: each is computed right, or refused."""

import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import ansorlite as al
from ansorlite.frontend import importer, registry

CASES_FOR_EACH = 12


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@cache
def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        values = [as_array(value) for side in case.data_sets[0] for value in side]
        if len(case.model.graph.node) == 1 and all(
            isinstance(v, np.ndarray | np.generic) for v in values
        ):
            found[case.model.graph.node[0].op_type].append(case)
    return found


def outputs_of(case):
    """Sizes and axes that a case passes as inputs become weights, as in an exported file."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    if case.model.opset_import[0].version < importer.OLDEST_OPSET:
        model.opset_import[0].version = importer.OLDEST_OPSET  # Unchanged since before then.
    inputs = dict(
        zip((x.name for x in model.graph.input), map(as_array, case.data_sets[0][0]), strict=True)
    )
    try:
        return al.compile(model, device="cpu").run(inputs)
    except al.Error as error:
        if "must be known when the model is built" not in str(error):
            raise
    for name in [
        name for name, x in inputs.items() if x.ndim == 0 or (x.ndim == 1 and x.dtype == np.int64)
    ]:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name)
        )
    return al.compile(model, device="cpu").run(inputs)


@pytest.mark.parametrize("operator", sorted(registry.LOWERINGS))
def test_cases_are_right_or_refused(operator):
    passed, refusals = 0, []
    for case in cases_by_operator()[operator]:
        if passed == CASES_FOR_EACH:
            break
        try:
            outputs = outputs_of(case)
        except al.Error as error:
            refusals.append(f"{case.name}: {error}")
            continue
        for got, wanted in zip(outputs.values(), map(as_array, case.data_sets[0][1]), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            if "float" in got.dtype.name:
                rtol = {"float16": 4e-3, "bfloat16": 3e-2}.get(got.dtype.name, case.rtol)
                pair = got.astype(float), wanted.astype(float)
                np.testing.assert_allclose(*pair, rtol=rtol, atol=1e-5, err_msg=case.name)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=case.name)
        passed += 1
    assert passed, refusals
