"""PyTorch's own operator samples (OpInfo), through `al.compile` and through `torch.compile`.

An operator's samples of several types go into one graph, since a graph costs far more than a
sample. Where it fails, each type is tried alone. An elementwise operator also gets infinities, NaN
and values of every magnitude, after it has been compiled for ordinary ones.
"""

from __future__ import annotations

import argparse
import functools
import gc
import json
import logging
import math
import multiprocessing
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch.utils import _pytree as pytree

import ansorlite as al
from ansorlite.dynamo.backend import backend
from ansorlite.errors import WrongAnswer

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "opinfo.json"
PAGE = ROOT / "docs" / "pytorch.md"

WAYS = "module", "backend"
#: From the best to the worst. "Caught" is a wrong answer that `compile` itself refused.
OUTCOMES = "right", "refused", "caught", "wrong", "crashed"
#: How many samples are drawn for each type, and the relative error that is allowed.
TYPES = {
    torch.float32: (6, 1e-4),
    torch.float64: (1, 1e-9),
    torch.float16: (1, 1e-2),
    torch.int64: (1, 1e-4),
    torch.bool: (1, 1e-4),
    torch.complex64: (1, 1e-4),
}
_LEFT_OUT = {
    "results are random": r"rand.*|normal.*|bernoulli|multinomial|uniform|cauchy|exponential"
    r"|geometric|log_normal|.*dropout.*|.*rrelu|.*fractional_max.*|.*_lowrank",
    "results are not initialised": r".*empty.*|resize_(as_)?",
    "only for sparse tensors or GPUs": r".*sparse.*|jiterator.*|.*(attention_forward|scaled_mm.*)",
}
_SIZES = 1e-12, 1e-8, 1e-3, 0.5, 1, 2, 3, 8, 20, 90, 200, 1e4, 2.0**29, 1e25, math.inf
_EXTREMES = [0.0, math.nan, *_SIZES, *(-size for size in _SIZES)]
_MOST_ELEMENTS = 20_000

Row = dict[str, Any]


@functools.cache
def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def exclusion(name: str) -> str | None:
    return next((why for why, names in _LEFT_OUT.items() if re.fullmatch(names, name)), None)


class _Calls(torch.nn.Module):
    """Calls an operator on each of some samples. Its inputs are all their tensors."""

    def __init__(self, function: Callable[..., Any], samples: Sequence[Any]) -> None:
        super().__init__()
        leaves, self.structure = pytree.tree_flatten(list(samples))
        self.places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        self.examples = [leaves[n] for n in self.places]
        self.leaves = [None if n in self.places else x for n, x in enumerate(leaves)]
        self.function = function
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        leaves = list(self.leaves)
        for place, x in zip(self.places, inputs, strict=True):
            leaves[place] = x
        samples = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves([self.function(*args, **kwargs) for args, kwargs in samples])
        return [y for y in results if isinstance(y, torch.Tensor)]


class _OnPairs(torch.nn.Module):
    """A module's inputs and results are real, so complex ones go in and out as pairs."""

    def __init__(self, calls: _Calls) -> None:
        super().__init__()
        self.calls, self.are_complex = calls, [x.is_complex() for x in calls.examples]
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        given = zip(inputs, self.are_complex, strict=True)
        return _pairs(self.calls(*(torch.view_as_complex(x) if z else x for x, z in given)))


def _pairs(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]


def _is_elementwise(op: Any) -> bool:
    return type(op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")


def _samples(op: Any, dtype: torch.dtype, seed: int) -> list[Any]:
    """Some of those that PyTorch can run, as arguments and keywords."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    every = [((x.input, *x.args), x.kwargs) for x in op.sample_inputs("cpu", dtype)]
    Random(seed).shuffle(every)
    usable = (sample for sample in every if _is_usable(op, sample))
    samples = [sample for _, sample in zip(range(TYPES[dtype][0]), usable, strict=False)]
    if samples and _is_elementwise(op) and dtype in (torch.float32, torch.float64):
        (_, *rest), keywords = samples[0]
        count, low = len(_EXTREMES), max(op.domain[0] or 0, 0) if hasattr(op, "domain") else 0
        x = torch.linspace(low + 0.1, low + 0.9, count, dtype=dtype)
        is_binary = type(op).__name__ == "BinaryUfuncInfo"
        samples.append(((x, x[:, None].clone()) if is_binary else (x, *rest), keywords))
    return samples


def _is_usable(op: Any, sample: Any) -> bool:
    tensors = [x for x in pytree.tree_leaves(sample) if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided or x.numel() > _MOST_ELEMENTS for x in tensors):
        return False
    has_ties = op.name == "topk" and len(tensors[0].unique()) < tensors[0].numel()
    if has_ties or sample[1].get("dropout_p"):  # PyTorch leaves these results open.
        return False
    try:
        calls = _Calls(op.op, [sample])
        first, second = (calls(*_copies(calls.examples)) for _ in range(2))
    except Exception:
        return False
    if any(y.dtype == torch.float16 and y.isinf().any() for y in first):
        return False  # PyTorch may have overflowed on the way, where a kernel holds fp32.
    return bool(first) and _mismatch(first, second, 0) is None  # It may draw random numbers.


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.detach().clone() for x in tensors]


def _extreme(x: torch.Tensor) -> torch.Tensor:
    is_grid = x.is_floating_point() and x.numel() == len(_EXTREMES) == len(x)
    return torch.tensor(_EXTREMES, dtype=x.dtype).view(x.shape) if is_grid else x


def _mismatch(got: Sequence[Any], expected: Sequence[Any], slack: float) -> str | None:
    """Each element may be off by a share of its own size and of the typical one."""
    if len(got) != len(expected):
        return f"{len(got)} results for {len(expected)}"
    for number, (y, wanted) in enumerate(zip(got, expected, strict=True)):
        sizes = wanted.abs() if wanted.is_floating_point() or wanted.is_complex() else None
        limits = {"rtol": 0.0, "atol": 0.0}
        if sizes is not None and (finite := sizes[sizes.isfinite()].double()).numel():
            share = slack * TYPES.get(wanted.dtype, (0, 2e-2))[1]
            limits = {"rtol": share, "atol": share * max(finite.median().item(), 0.1)}
        try:
            torch.testing.assert_close(torch.as_tensor(y), wanted, equal_nan=True, **limits)
        except AssertionError as error:
            return f"result {number}: {' '.join(str(error).split())}"
    return None


def _by_module(calls: _Calls) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What to run, and what it must agree with."""
    module = _OnPairs(calls)
    model = al.compile(module, inputs=tuple(_pairs(_copies(calls.examples))), device="cpu")
    return (
        lambda *x: list(model.run(dict(zip(model.inputs, _pairs(x), strict=True))).values()),
        lambda *x: module(*_pairs(x)),
    )


def _by_backend(calls: _Calls) -> tuple[Callable[..., Any], Callable[..., Any]]:
    torch.compiler.reset()
    return torch.compile(calls, backend=backend), calls


def _outcome(op: Any, way: str, samples: Sequence[Any]) -> tuple[str, str | None]:
    calls = _Calls(op.op, samples)
    trials = [calls.examples] + [list(map(_extreme, calls.examples))] * _is_elementwise(op)
    try:
        run, oracle = (_by_module if way == "module" else _by_backend)(calls)
        for inputs in trials:
            ours, theirs = _copies(inputs), _copies(inputs)
            if cause := _mismatch([*run(*ours), *ours], [*oracle(*theirs), *theirs], 1):
                return "wrong", cause
    except al.Error as error:
        return "caught" if isinstance(error, WrongAnswer) else "refused", str(error)
    except torch._dynamo.exc.TorchDynamoException as error:
        return "refused", f"by Dynamo itself: {error}"
    except Exception as error:
        return "crashed", repr(error)
    return "right", None


def run_operator(name: str, way: str, seed: int = 0) -> Row:
    """The outcome for each type that the operator has samples of."""
    op, outcomes, causes = operators()[name], {}, {}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        drawn = {dtype: samples for dtype in TYPES if (samples := _samples(op, dtype, seed))}
        for types, outcome, cause in _outcomes(op, way, drawn):
            for dtype in (str(dtype).removeprefix("torch.") for dtype in types):
                outcomes.setdefault(outcome, []).append(dtype)
            if cause:
                causes[dtype] = " ".join(cause.split())[:240]
    return outcomes | ({"causes": causes} if causes else {})


def _outcomes(
    op: Any, way: str, drawn: Mapping[torch.dtype, list[Any]]
) -> Iterator[tuple[list[torch.dtype], str, str | None]]:
    """An operator that is refused by its name for all real types is not tried type by type."""
    if not drawn:
        return
    outcome, cause = _outcome(op, way, [x for samples in drawn.values() for x in samples])
    is_unknown = re.search(r"the operator \S+ is not supported$", cause or "")
    if outcome == "right" or len(drawn) == 1 or is_unknown:
        yield list(drawn), outcome, cause
        return
    is_complex = "on complex numbers" in (cause or "") and torch.complex64 in drawn
    if is_complex:
        yield [torch.complex64], outcome, cause
    real = {dtype: samples for dtype, samples in drawn.items() if not dtype.is_complex}
    for part in [real] if is_complex else [dict([item]) for item in drawn.items()]:
        yield from _outcomes(op, way, part)


def verdict(row: Row) -> str:
    """An operator's worst outcome, but "right" if only other types than its first are refused."""
    worst = max((name for name in OUTCOMES if name in row), key=OUTCOMES.index, default="none")
    if worst == "refused" and "right" in row and "float32" not in row["refused"]:
        return "right in part"
    return worst


def summary(results: Mapping[str, Any]) -> str:
    counts = {way: Counter(map(verdict, results[way].values())) for way in WAYS}
    labels = {
        "right": "right in every type",
        "right in part": "right, but refused in some type other than fp32",
        "refused": "refused",
        "caught": "refused because the model disagreed with the module",
        "wrong": "wrong",
        "crashed": "crashed",
        "none": "no sample gives tensors, and the same ones twice",
    }
    lines = [f"| operators of torch {results['torch']} | `al.compile` | `torch.compile` |"]
    lines.append("|---|--:|--:|")
    lines += [f"| left out: {why} | {n} | {n} |" for why, n in sorted(results["left out"].items())]
    for name, label in labels.items():
        lines.append(f"| {label} | {' | '.join(str(counts[way][name]) for way in WAYS)} |")
    if any(lacking := [results["in scope"] - len(results[way]) for way in WAYS]):
        lines.append(f"| not run | {' | '.join(map(str, lacking))} |")
    return "\n".join(lines)


def filled(page: str, results: Mapping[str, Any]) -> str:
    return re.sub(
        "(?s)(<!-- opinfo -->\n).*?(<!-- end -->)", rf"\g<1>{summary(results)}\n\g<2>", page
    )


def _save(results: Mapping[str, Any], path: Path) -> None:
    """One operator to a line, and whole or not at all."""
    head = json.dumps({key: value for key, value in results.items() if key not in WAYS})[:-1]
    for way in WAYS:
        rows = (f"{json.dumps(n)}: {json.dumps(row)}" for n, row in sorted(results[way].items()))
        head += f', "{way}": {{\n' + ",\n".join(rows) + "\n}"
    partial = path.with_suffix(".partial")
    partial.write_text(head + "}\n")
    partial.replace(path)


def _start_worker() -> None:
    """The exporter would spend most of a second on its tables, at every export."""
    from torch.export import exported_program
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    torch.export.default_decompositions = functools.cache(torch.export.default_decompositions)
    exported_program._collect_all_valid_cia_ops = functools.cache(
        exported_program._collect_all_valid_cia_ops
    )
    torch.fx.config.do_not_emit_stack_traces = True
    torch.set_num_threads(1)
    gc.freeze()  # Or each collection walks PyTorch's table of samples.
    logging.disable(logging.CRITICAL)


def _work(job: tuple[str, str, int]) -> tuple[str, str, Row]:
    return job[0], job[1], run_operator(*job)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="operators, with * for any text")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to add to")
    parser.add_argument("--again", nargs="*", choices=OUTCOMES, help="all, or those outcomes")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seed", type=int, default=0, help="draws the samples")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.seconds
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    results = {way: {} for way in WAYS} | results | {"torch": torch.__version__.split("+")[0]}
    results["left out"] = Counter(filter(None, map(exclusion, operators())))
    results["in scope"] = len(operators()) - results["left out"].total()
    names = [n for n in operators() if any(fnmatch(n, p) for p in options.patterns or "*")]
    again = () if options.again is None else options.again or OUTCOMES
    jobs = [
        (name, way, options.seed)
        for name in names
        for way in options.ways
        if not exclusion(name)
        and (name not in results[way] or any(x in results[way][name] for x in again))
    ]
    with multiprocessing.get_context("fork").Pool(options.jobs, _start_worker) as pool:
        for name, way, row in pool.imap_unordered(_work, jobs):
            results[way][name] = row
            _save(results, options.results)
            print(way, name, verdict(row), row.get("causes", ""), flush=True)
            if time.monotonic() > deadline:
                break
    print(summary(results))
    if options.results == RESULTS:
        PAGE.write_text(filled(PAGE.read_text(), results))
    rows = (row for way in WAYS for row in results[way].values())
    return int(any(verdict(row) in ("wrong", "crashed") for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
