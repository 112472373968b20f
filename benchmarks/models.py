"""Real models against onnxruntime: in the interpreter, or on the GPU if there is one."""

from __future__ import annotations

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ansorlite as al
from ansorlite.compiler.importing import import_whole, simulate_samples
from ansorlite.compiler.network import open_network
from ansorlite.ir.dtypes import PRECISIONS
from ansorlite.measure.tolerances import TOLERANCES, relative_error
from benchmarks import zoo

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "models.json"
PAGE = ROOT / "docs" / "models.md"
#: These miss the limit, as the page explains, and so run only when they are named.
BY_NAME = ("Kokoro, ranged",)

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported.


def compare(
    name: str,
    published: bool,
    precisions: Sequence[str],
    device: str | None = None,
    seconds: float = 0,
) -> dict[str, Any]:
    """The largest relative L2 error of any output in any run, for each precision.

    A model with ranges is saved and loaded, and first tuned if there are `seconds` for that.
    """
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        case = zoo.write_case(name, path := Path(folder) / "model.onnx", published)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [y.name for y in session.get_outputs()]
        expected = [dict(zip(names, session.run(None, x), strict=True)) for x in case.feeds]
        if not all(y.size > 1 and np.ptp(y) > 0 for run in expected for y in run.values()):
            raise SystemExit(f"an output of {name} does not vary, so the check would be vacuous")
        sizes = {"shapes": case.shapes} if case.shapes else {"inputs": case.feeds[0]}
        errors = {}
        for precision in precisions:
            if case.shapes and seconds:
                target = None if torch.cuda.is_available() else "h100"
                model = al.tune_network(
                    path, precision=precision, seconds=seconds, target=target, **sizes
                )
            else:
                model = al.compile(path, precision=precision, device=device, **sizes)
            if case.shapes:
                model.save(saved := Path(folder) / "model.ansor")
                model = al.load(saved, device=device)
            error = max(map(relative_error, map(model.run, case.feeds), expected))
            errors[precision] = float(f"{error:.2g}")
    tuning = {"tuning_s": seconds} if case.shapes and seconds else {}
    return {"weights": "published" if published else "seeded", "error": errors} | tuning


def distances_from_exact(name: str, published: bool) -> Iterator[dict[str, float]]:
    """For each run in fp32: the errors against the network's formulas in double precision."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        case = zoo.write_case(name, path := Path(folder) / "model.onnx", published)
        sizes = {"shapes": case.shapes} if case.shapes else {"inputs": case.feeds[0]}
        model = al.compile(path, precision="fp32", **sizes)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for feed in case.feeds:
            fused = import_whole(open_network(path, feed, case.shapes, "fp32"))
            exact = simulate_samples(fused, torch.device("cpu"), torch.float64).outputs
            theirs = dict(zip(exact, session.run(list(exact), feed), strict=True))
            both = {"ansorlite": model.run(feed), "onnxruntime": theirs}
            yield {who: float(f"{relative_error(y, exact):.2g}") for who, y in both.items()}


def is_right(row: Mapping[str, Any]) -> bool:
    return all(error <= TOLERANCES[PRECISIONS[p]] for p, error in row["error"].items())


def fill_page(page: str, results: Mapping[str, Any]) -> str:
    lines = ["| model | run on | weights | schedules | fp32 | fp16 |", "|---|---|---|---|--:|--:|"]
    for where, rows in results.items():
        for name, row in rows.items():
            errors = (
                f"{row['error'].get(p, 0):.1e}" * (p in row["error"]) for p in ("fp32", "fp16")
            )
            how = row["weights"], "tuned" if "tuning_s" in row else "untuned"
            cells = name, where, *how, *(e.replace("e-0", "e-") for e in errors)
            lines.append(f"| {' | '.join(cells)} |")
    table = "\n".join(lines)
    return re.sub(r"(?s)(<!-- models -->\n).*?(<!-- end -->)", rf"\g<1>{table}\n\g<2>", page)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(zoo.MODELS)}; by default all but Kokoro"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to add to")
    parser.add_argument("--again", action="store_true", help="also run models that have a result")
    parser.add_argument("--seeded", action="store_true", help="download no weights")
    parser.add_argument("--seconds", type=float, default=0, help="of tuning, for ranged models")
    parser.add_argument("--exact", action="store_true", help="print errors against float64 instead")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(zoo.MODELS):
        parser.error(f"unknown models {sorted(unknown)}")
    if options.exact:
        for name in options.names:
            published = name in zoo.PUBLISHED and not options.seeded
            print(name, *distances_from_exact(name, published), sep="\n")
        return 0
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the interpreter"
    rows, left_out = results.setdefault(where, {}), zoo.DOWNLOADED if options.seeded else BY_NAME
    names = options.names or [name for name in zoo.MODELS if name not in left_out]
    for name in names:
        if options.again or name not in rows:
            began, published = time.monotonic(), name in zoo.PUBLISHED and not options.seeded
            precisions = ["fp32", *["fp16"] * (name not in zoo.FP32_ONLY)]
            rows[name] = compare(name, published, precisions, seconds=options.seconds)
            print(name, rows[name], f"{time.monotonic() - began:.0f} s", flush=True)
            options.results.write_text(json.dumps(results, indent=1) + "\n")
    if options.results == RESULTS:
        PAGE.write_text(fill_page(PAGE.read_text(), results))
    return int(not all(is_right(rows[name]) for name in names))


if __name__ == "__main__":
    raise SystemExit(main())
