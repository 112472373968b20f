"""ONNX's own node cases, from the installed package, on generated kernels."""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import ansorlite as al
import ansorlite.frontend.operators  # They register themselves.
from ansorlite.compiler.backend import Backend
from ansorlite.errors import WrongAnswer
from ansorlite.frontend import functions, registry
from ansorlite.frontend.nodes import subgraphs
from ansorlite.ir import dtypes

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "conformance.json"
PAGE = ROOT / "docs" / "operators.md"

_RANDOM = re.compile("Bernoulli|Multinomial|Random.*")
#: A case is "faulty" if ONNX's own evaluator misses its expected values too.
OUTCOMES = ("passed", "refused", "faulty", "wrong", "crashed")

Row = dict[str, Any]


@cache
def all_cases() -> dict[str, TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        return {case.name: case for case in collect_testcases(None)}


def arrays_of(values: Sequence[Any]) -> list[Any]:
    decoded = (
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values
    )
    return [np.asarray(v) if isinstance(v, np.generic | int | float) else v for v in decoded]


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _nodes(inner)


def exclusion(case: TestCase) -> str | None:
    """Why the case is out of scope, if it is."""
    graph, nodes = case.model.graph, list(_nodes(case.model.graph))
    ends = (value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
    if not all(ends) or any(node.op_type.startswith("Optional") for node in nodes):
        return "optionals, and sequences as inputs or outputs"
    kinds = {array.dtype for side in case.data_sets[0] for array in arrays_of(side)}
    if any(kind.kind in "OUS" for kind in kinds):
        return "strings"
    if any(kind.name not in (*dtypes.ALL, *dtypes.SUB_BYTE) for kind in kinds):
        return "other element types"
    if "training" in case.name or any("training" in node.domain for node in nodes):
        return "training"
    return "random operators" if any(_RANDOM.fullmatch(node.op_type) for node in nodes) else None


def in_scope() -> list[TestCase]:
    return [case for case in all_cases().values() if exclusion(case) is None]


def operator_of(case: TestCase) -> str:
    """A case that spells out an operator's definition counts for that operator."""
    source = all_cases().get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case)
    node = source.model.graph.node[-1]
    return ".".join(filter(None, (node.domain, node.op_type)))


def mismatch(case: TestCase, got: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """How the results differ, by ONNX's own test runner at the case's tolerances; else None."""
    try:
        Runner.assert_similar_outputs(arrays_of(expected), arrays_of(got), case.rtol, case.atol)
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


def _fault(case: TestCase, inputs: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """How ONNX's own evaluator fails the case, if it does."""
    given, wanted = arrays_of(inputs), arrays_of(expected)
    widened = [x.astype(float) if x.dtype.name in dtypes.FLOATS else x for x in given]
    for how, arrays in ("as it is", given), ("in double precision", widened):
        feeds = dict(zip((x.name for x in case.model.graph.input), arrays, strict=True))
        with contextlib.suppress(TypeError, RuntimeError):  # Constants are not widened.
            got = ReferenceEvaluator(case.model).run(None, feeds)
            if mismatch(
                case, [y.astype(w.dtype) for y, w in zip(got, wanted, strict=True)], wanted
            ):
                return f"ONNX's evaluator fails it {how}"
    return None


def _widened(array: Any) -> Any:
    if array.dtype.name not in dtypes.SUB_BYTE:
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int32)


def with_whole_bytes(case: TestCase) -> TestCase:
    """A model's inputs and outputs have whole bytes, so any narrower ones get a Cast."""
    model = copy.deepcopy(case.model)
    graph, first, last = model.graph, [], []
    for port in (*graph.input, *graph.output):
        kind = port.type.tensor_type.elem_type
        example = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(kind))
        if (wide := _widened(example)) is not example:
            inner, port.name = port.name, f"{port.name}_wide"
            outer = port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
                wide.dtype
            )
            if any(port.name == x.name for x in graph.input):
                first.append(onnx.helper.make_node("Cast", [port.name], [inner], to=kind))
            else:
                last.append(onnx.helper.make_node("Cast", [inner], [port.name], to=outer))
    if not first + last:
        return case
    nodes = [*first, *graph.node, *last]
    graph.ClearField("node")
    graph.node.extend(nodes)
    data = [tuple(list(map(_widened, arrays_of(side))) for side in each) for each in case.data_sets]
    return replace(case, model=model, data_sets=data)


def run_case(case: TestCase, device: str = "CPU", **options: Any) -> Row:
    row: Row = {"operator": operator_of(case)}
    case = with_whole_bytes(case)
    try:
        prepared = Backend.prepare(case.model, device, **options)
        for inputs, expected in case.data_sets:
            if cause := mismatch(case, prepared.run(arrays_of(inputs)), expected):
                fault = _fault(case, inputs, expected)
                return row | {"outcome": "faulty" if fault else "wrong", "cause": fault or cause}
    except al.Error as error:
        outcome = "wrong" if isinstance(error, WrongAnswer) else "refused"
        return row | {"outcome": outcome, "cause": " ".join(str(error).split())}
    except Exception as error:
        return row | {"outcome": "crashed", "cause": repr(error)[:300]}
    return row | {"outcome": "passed"}


def summary(results: Mapping[str, Any]) -> str:
    counts = Counter(row["outcome"] for row in results["cases"].values())
    total, excluded = counts.total(), results["excluded"]
    lines = [
        f"| cases of onnx {results['onnx']}, on the device {results['device']} | count |",
        "|---|--:|",
        *(f"| left out: {reason} | {count} |" for reason, count in sorted(excluded.items())),
        f"| **run** | **{total:,}** |",
        f"| passed | {counts['passed']:,} ({counts['passed'] / max(total, 1):.1%}) |",
        *(f"| {outcome} | {counts[outcome]} |" for outcome in OUTCOMES[1:]),
    ]
    return "\n".join(lines)


def operator_table(results: Mapping[str, Any]) -> str:
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for row in results["cases"].values():
        outcomes[row["operator"]][row["outcome"]] += 1
    lowered = {*registry.LOWERINGS, *functions.EXPANDED}
    complete = [f"{op} ({n.total()})" for op, n in sorted(outcomes.items()) if set(n) == {"passed"}]
    lines = ["| cases | operators |", "|---|---|", f"| all pass | {', '.join(complete)} |"]
    for operator, counts in sorted(outcomes.items()):
        if set(counts) != {"passed"}:
            tally = ", ".join(f"{counts[name]} {name}" for name in OUTCOMES if counts[name])
            lines.append(
                f"| {tally} | {operator}{'' if operator in lowered else ' (not supported)'} |"
            )
    lines.append(f"| ONNX has none | {', '.join(sorted(lowered - set(outcomes)))} |")
    return "\n".join(lines)


def fill_page(page: str, results: Mapping[str, Any]) -> str:
    for name, table in ("summary", summary(results)), ("operators", operator_table(results)):
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{table}\n\g<2>", page)
    return page


def save(results: Mapping[str, Any], path: Path) -> None:
    """One case to a line, and whole or not at all."""
    head = json.dumps({key: value for key, value in results.items() if key != "cases"})
    rows = (
        f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(results["cases"].items())
    )
    partial = path.with_suffix(".partial")
    partial.write_text(head[:-1] + ', "cases": {\n' + ",\n".join(rows) + "\n}}\n")
    partial.replace(path)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="operators or cases, with * for any text")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to add to")
    parser.add_argument("--again", action="store_true", help="also run cases that have a result")
    parser.add_argument("--sample", type=int, help="run only this many, drawn with --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="CPU", help="CPU (the interpreter), CUDA or CUDA:N")
    parser.add_argument("--target", help="interpret the kernels that this GPU would get")
    parser.add_argument("--precision", help="as for compile; the default keeps each case's types")
    options = parser.parse_args(arguments)
    cases = [
        case
        for case in in_scope()
        if any(
            fnmatch(name, p)
            for p in options.patterns or "*"
            for name in (case.name, operator_of(case))
        )
    ]
    if not cases:
        parser.error(f"no case in scope matches {options.patterns}")
    if options.sample is not None:
        cases = Random(options.seed).sample(cases, min(options.sample, len(cases)))
    how = {"device": options.device, "target": options.target, "precision": options.precision}
    setting = {"onnx": onnx.__version__, **how}
    excluded = Counter(filter(None, map(exclusion, all_cases().values())))
    results: dict[str, Any] = setting | {"excluded": excluded, "cases": {}}
    if options.results.exists():
        stored = json.loads(options.results.read_text())
        if any(stored[key] != value for key, value in setting.items()):
            parser.error(f"{options.results} is not of a run with {setting}; name another file")
        results["cases"] = stored["cases"]
    try:
        for number, case in enumerate(cases):
            if options.again or case.name not in results["cases"]:
                row = results["cases"][case.name] = run_case(case, **how)
                if row["outcome"] != "passed":
                    print(f"{case.name}: {row['outcome']}: {row['cause']}", flush=True)
                if number % 50 == 0:
                    save(results, options.results)
    finally:
        save(results, options.results)
    print(summary(results))
    if options.results == RESULTS:
        PAGE.write_text(fill_page(PAGE.read_text(), results))
    return int(any(results["cases"][case.name]["outcome"] in OUTCOMES[3:] for case in cases))


if __name__ == "__main__":
    raise SystemExit(main())
