"""Single fp16 operators against cuBLAS, cuDNN and PyTorch's fused kernels."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812

import ansorlite as al
from ansorlite.cli.display import live_progress
from benchmarks import harness

Vendor = Callable[..., torch.Tensor]
_LAUNCHES = 20

OPERATORS: dict[str, tuple[Callable[[], al.Task], Vendor]] = {
    "matmul-1024": (partial(al.tasks.matmul, 1024, 1024, 1024), torch.matmul),
    "matmul-4096": (partial(al.tasks.matmul, 4096, 4096, 4096), torch.matmul),
    "matmul-skinny": (partial(al.tasks.matmul, 16, 4096, 4096), torch.matmul),
    "matmul-batched": (partial(al.tasks.matmul, 256, 256, 128, batch=64), torch.matmul),
    "matmul-odd": (partial(al.tasks.matmul, 1000, 777, 1111), torch.matmul),
    "attention": (partial(al.tasks.attention, 4, 16, 1024, 64), F.scaled_dot_product_attention),
    "attention-causal": (
        partial(al.tasks.attention, 4, 16, 1024, 64, causal=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
    ),
    "softmax": (partial(al.tasks.softmax, 4096, 1000), partial(torch.softmax, dim=-1)),
    "layer-norm": (
        partial(al.tasks.layer_norm, 4096, 1024),
        lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    ),
}


def measure(options: argparse.Namespace, name: str) -> harness.Row:
    make, vendor = OPERATORS[name]
    task, began = make(), time.monotonic()
    with live_progress() as progress:
        kernel = al.auto_schedule(task, options.trials, log=options.log, progress=progress)
    seconds = time.monotonic() - began
    shapes = [x.shape for x in task.definition.inputs]
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    expected = vendor(*(x.double() for x in inputs))
    runs = {"ansorlite": partial(kernel, *inputs), "vendor": partial(vendor, *inputs)}
    graphs = {who: harness.graphed(run, _LAUNCHES) for who, run in runs.items()}
    times = harness.side_by_side(graphs, repeats=2, launches=_LAUNCHES)
    return {
        "tuning_s": round(seconds, 1),
        "trials": len(kernel.history),
        "schedule": kernel.schedule,
        "reported_us": kernel.latency_us,
        "error": float(f"{(kernel(*inputs) - expected).norm() / expected.norm():.2g}"),
        "times": times,
        "speedup": round(times["vendor"]["us"] / times["ansorlite"]["us"], 2),
    }


def main() -> None:
    parser = harness.parser(__doc__, OPERATORS)
    parser.add_argument("--trials", type=int, default=1000, help="0 applies the log")
    options = parser.parse_args()
    harness.fill(options, OPERATORS, partial(measure, options))


if __name__ == "__main__":
    main()
