"""ONNX's node cases with a range for every dimension, compiled once and run at several sizes."""

from __future__ import annotations

import argparse
import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase

import ansorlite as al
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.measure.onnx_oracles import by_onnxruntime
from benchmarks import conformance
from benchmarks.conformance import Row, arrays_of, mismatch

RESULTS = conformance.RESULTS.with_name("conformance-ranges.json")
PAGE = conformance.ROOT / "docs" / "shapes.md"

#: "narrowed" compiled once, but refused a size that onnxruntime takes.
OUTCOMES = ("compiled once", "narrowed", "compiled for each size", "wrong", "crashed")

Feeds = dict[str, np.ndarray[Any, Any]]


def with_ranges(case: TestCase) -> tuple[onnx.ModelProto, Feeds, dict[str, tuple[int, int]]]:
    """Dimensions of one size share a symbol. Shapes, axes, scales and scalars become weights."""
    file, feeds, ranges = copy.deepcopy(case.model), {}, {}
    arrays = arrays_of(case.data_sets[0][0])
    for number, (value, x) in enumerate(zip(list(file.graph.input), arrays, strict=True)):
        is_list = x.ndim == 1 and (x.dtype.kind == "i" or value.name in ("scales", "roi"))
        is_first = number == 0 and conformance.operator_of(case) != "ConstantOfShape"
        if x.ndim == 0 or (is_list and not (is_first or x.shape == arrays[0].shape != (1,))):
            file.graph.initializer.append(onnx.numpy_helper.from_array(x, value.name))
            file.graph.input.remove(value)
            continue
        feeds[value.name] = x
        dims = value.type.tensor_type.shape.dim
        for dimension, size in zip(dims, x.shape, strict=True):
            if size > 1:
                dimension.dim_param, ranges[f"d{size}"] = f"d{size}", (1, size + 3)
    for value in file.graph.output:
        value.type.tensor_type.ClearField("shape")
    del file.graph.value_info[:]
    file.ir_version = max(file.ir_version, 4)
    return file, feeds, ranges


def other_sizes(name: str, feeds: Feeds, ranges: Mapping[str, Sequence[int]]) -> Iterator[Feeds]:
    """The inputs with every dimension changed, and then with one at a time, twice."""
    random = Random(name)
    for changed in ranges, *([random.choice(list(ranges))] for _ in range(2) if ranges):
        sizes = {d: random.choice([1, *range(ranges[d][1] - 4, ranges[d][1] + 1)]) for d in changed}
        yield {k: np.resize(x, [sizes.get(f"d{n}", n) for n in x.shape]) for k, x in feeds.items()}


def _differs(got: Sequence[Any], wanted: Sequence[Any]) -> bool:
    def is_close(a: Any, b: Any) -> bool:
        limit = 2e-2 if a.itemsize == 2 and a.dtype.kind != "i" else 2e-3
        wide = a.astype(float), b.astype(float)
        return a.shape == b.shape and np.allclose(*wide, limit, limit / 10, equal_nan=True)

    return not all(map(is_close, got, wanted))


def run_case(case: TestCase, device: str = "cpu") -> Row:
    """At its own size a case is held to its expected values, and at others to onnxruntime."""
    file, feeds, ranges = with_ranges(case)
    row: Row = {"operator": conformance.operator_of(case), "outcome": OUTCOMES[0]}
    try:
        import_whole(open_network(file, shapes=ranges))
    except al.Error as error:
        return row | {"outcome": OUTCOMES[2], "cause": " ".join(str(error).split())[-200:]}
    model, names = (
        al.compile(file, shapes=ranges, device=device),
        [y.name for y in file.graph.output],
    )
    if cause := mismatch(case, list(model.run(feeds).values()), case.data_sets[0][1]):
        return row | {"outcome": "wrong", "cause": cause}
    for given in other_sizes(case.name, feeds, ranges) if ranges else ():
        shapes = [list(x.shape) for x in given.values()]
        try:
            wanted = list(by_onnxruntime(file, names, given).values())
        except al.Error:
            continue
        try:
            got = list(model.run(given).values())
        except al.Error as error:
            if _run_at_one_size(file, given, device) is not None:
                row |= {"outcome": "narrowed", "cause": f"at {shapes}: {error}"}
            continue
        # Where onnxruntime reads an operator differently, the ranges are not to blame.
        if _differs(got, wanted):
            fixed = _run_at_one_size(file, given, device)
            if fixed is None or _differs(got, fixed):
                return row | {"outcome": "wrong", "cause": f"at {shapes}"}
    return row


def _run_at_one_size(file: onnx.ModelProto, given: Feeds, device: str) -> list[Any] | None:
    try:
        return list(al.compile(file, device=device).run(given).values())
    except al.Error:
        return None


def summary(rows: Mapping[str, Row]) -> str:
    counts = Counter(row["outcome"] for row in rows.values())
    lines = [f"| of {len(rows):,} cases that pass at their own size | count |", "|---|--:|"]
    for outcome in OUTCOMES:
        lines.append(f"| {outcome} | {counts[outcome]:,} ({counts[outcome] / len(rows):.1%}) |")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="operators or cases, with * for any text")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to add to")
    parser.add_argument("--again", action="store_true", help="also run cases that have a result")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    fixed = json.loads(conformance.RESULTS.read_text())["cases"]
    rows = json.loads(options.results.read_text())["cases"] if options.results.exists() else {}
    names = [
        name
        for name, row in fixed.items()
        if row["outcome"] == "passed" and (options.again or name not in rows)
        if any(fnmatch(x, p) for p in options.patterns or "*" for x in (name, row["operator"]))
    ]
    try:
        for name in names:
            try:
                with warnings.catch_warnings(action="ignore"):
                    rows[name] = run_case(conformance.all_cases()[name], options.device)
            except Exception as error:
                rows[name] = fixed[name] | {"outcome": "crashed", "cause": repr(error)[:300]}
            if rows[name]["outcome"] != OUTCOMES[0]:
                print(f"{name}: {rows[name]['outcome']}: {rows[name]['cause']}", flush=True)
    finally:
        conformance.save({"onnx": onnx.__version__, "cases": rows}, options.results)
    print(table := summary(rows))
    if options.results == RESULTS:
        marked = r"(?s)(<!-- ranged cases -->\n).*?(<!-- end -->)"
        PAGE.write_text(re.sub(marked, rf"\g<1>{table}\n\g<2>", PAGE.read_text()))
    return int(any(rows[name]["outcome"] in OUTCOMES[3:] for name in names))


if __name__ == "__main__":
    raise SystemExit(main())
