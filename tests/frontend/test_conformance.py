"""A seeded sample of ONNX's own node cases, and the command and the adapter that run them."""

import dataclasses
import json
from collections import defaultdict
from functools import cache
from random import Random

import numpy as np
import onnx
import pytest

from ansorlite.compiler.backend import Backend
from ansorlite.runtime.build import BuildError, build_all
from benchmarks import conformance
from support.graphs import launches_of

STORED = json.loads(conformance.RESULTS.read_text())["cases"]
CASES_FOR_EACH = 2


@cache
def cases_by_operator():
    found = defaultdict(list)
    for case in conformance.in_scope():
        if case.name in STORED:
            found[conformance.operator_of(case)].append(case)
    return found


@pytest.mark.parametrize("operator", sorted({row["operator"] for row in STORED.values()}))
def test_cases_come_out_as_the_docs_say(operator):
    if not (cases := cases_by_operator()[operator]):
        pytest.skip("the installed onnx has none of these cases")
    for case in Random(operator).sample(cases, min(CASES_FOR_EACH, len(cases))):
        row = conformance.run_case(case)
        assert row["outcome"] == STORED[case.name]["outcome"], (case.name, row)


def test_new_operations_and_algorithms_compile_for_a_gpu():
    specs = []
    for name in "bitshift_right_int8", "bitcast_float32_to_int32", "atanh", "top_k", "gridsample":
        case = conformance.all_cases()[f"test_{name}"]
        prepared = Backend.prepare(case.model, target="h100")
        got = prepared.run(case.data_sets[0][0])
        np.testing.assert_allclose(got[0], case.data_sets[0][1][0], case.rtol, case.atol)
        specs += [launch.spec for launch in launches_of(prepared.model)]
    assert [b for b in build_all(specs, 90).values() if isinstance(b, BuildError)] == []


def test_a_miss_is_wrong_unless_onnx_misses_too(monkeypatch):
    case = conformance.all_cases()["test_abs"]
    ((inputs, (y,)),) = case.data_sets
    spoiled = dataclasses.replace(case, data_sets=[(inputs, [y * np.float32(1.002)])])
    assert conformance.run_case(spoiled)["outcome"] == "faulty"
    monkeypatch.setattr("ansorlite.compiler.backend.Prepared.run", lambda *_: (y * 1.002,))
    assert conformance.run_case(case)["outcome"] == "wrong"


def test_the_command_takes_a_subset_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    file, ran, run_case = tmp_path / "results.json", [], conformance.run_case
    monkeypatch.setattr(conformance, "run_case", lambda c, **how: ran.append(c.name) or run_case(c))
    assert conformance.main(["test_abs", "--results", str(file)]) == 0
    assert conformance.main(["Abs", "test_det_2*", "--results", str(file)]) == 0
    assert ran == ["test_abs", "test_det_2d"]
    rows = json.loads(file.read_text())["cases"]
    assert [row["outcome"] for row in rows.values()] == ["passed", "refused"]


def test_the_adapter_runs_one_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = Backend.run_node(node, [np.float32([1, 5]), np.float32(2)])
    assert y.tolist() == [1, 2]
    assert Backend.supports_device("CPU")
    assert not Backend.supports_device("CUDA:99")
