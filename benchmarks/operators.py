"""Single fp16 operators against cuBLAS, cuDNN and PyTorch's fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812
from torch.nn.attention import SDPBackend, sdpa_kernel

import ansorlite as al
from ansorlite.frontend.operators import windows
from ansorlite.search.driver import tune
from ansorlite.search.settings import Settings
from ansorlite.tasks import catalogue
from benchmarks import harness

Vendor = Callable[..., torch.Tensor]
_LAUNCHES = 20
_GROUPS = 32


def convolution(
    image: tuple[int, ...], weight: tuple[int, ...], *, transposed: bool = False, **options: int
) -> tuple[Callable[[], al.Task], Vendor]:
    """A convolution as a task and in PyTorch, both with channels-last images and weights."""
    rank = len(image) - 2
    first, last = (0, rank + 1, *range(1, rank + 1)), (0, *range(2, rank + 2), 1)

    def make() -> al.Task:
        x, w = (al.define.placeholder(shape, "float16") for shape in (image, weight))
        y = (windows.conv_transpose if transposed else windows.conv)(
            x.transpose(*first),
            w.transpose(*first),
            strides=[options.get("stride", 1)] * rank,
            pads=[options.get("padding", 0)] * 2 * rank,
            dilations=[options.get("dilation", 1)] * rank,
            group=options.get("groups", 1),
        )
        return al.tasks.define([x, w], y.transpose(*last))

    def vendor(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        function = getattr(F, f"conv{'_transpose' * transposed}{max(rank, 2)}d")
        if rank > 1:
            return function(x.permute(first), w.permute(first), **options).permute(last)
        # PyTorch's conv1d would first copy the image to channels-first.
        flat = options | {"padding": (0, options.get("padding", 0))}
        x, w = (each[:, None].permute(0, 3, 1, 2) for each in (x, w))
        return function(x, w, **flat)[:, :, 0].permute(last)

    return make, vendor


def group_norm(x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x.movedim(3, 1), _GROUPS, gain, bias).movedim(1, 3)


def attention_by(backend: SDPBackend, vendor: Vendor, *inputs: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return vendor(*inputs)


OPERATORS: dict[str, tuple[Callable[[], al.Task], Vendor]] = {
    "matmul-1024": (partial(al.tasks.matmul, 1024, 1024, 1024), torch.matmul),
    "matmul-4096": (partial(al.tasks.matmul, 4096, 4096, 4096), torch.matmul),
    "matmul-skinny": (partial(al.tasks.matmul, 16, 4096, 4096), torch.matmul),
    "matmul-batched": (partial(al.tasks.matmul, 256, 256, 128, batch=64), torch.matmul),
    "matmul-odd": (partial(al.tasks.matmul, 1000, 777, 1111), torch.matmul),
    "conv-1d": convolution((16, 2048, 256), (256, 5, 256), padding=2),
    "conv-2d": convolution((32, 28, 28, 128), (128, 3, 3, 128), padding=1),
    "conv-3d": convolution((4, 8, 28, 28, 64), (128, 3, 3, 3, 64), padding=1),
    "conv-grouped": convolution((32, 14, 14, 512), (512, 3, 3, 16), padding=1, groups=32),
    "conv-depthwise": convolution((32, 28, 28, 192), (192, 5, 5, 1), padding=2, groups=192),
    "conv-dilated": convolution((8, 64, 64, 128), (128, 3, 3, 128), padding=2, dilation=2),
    "conv-transposed": convolution(
        (16, 16, 16, 256), (256, 4, 4, 128), transposed=True, stride=2, padding=1
    ),
    "conv-large": convolution((1, 256, 256, 128), (128, 3, 3, 128), padding=1),
    "conv-depthwise-7": convolution((32, 56, 56, 96), (96, 7, 7, 1), padding=3, groups=96),
    "conv-groups-of-4": convolution((32, 56, 56, 128), (128, 3, 3, 4), padding=1, groups=32),
    "attention": (partial(al.tasks.attention, 4, 16, 1024, 64), F.scaled_dot_product_attention),
    "attention-causal": (
        partial(al.tasks.attention, 4, 16, 1024, 64, causal=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
    ),
    "attention-40": (partial(al.tasks.attention, 4, 16, 1024, 40), F.scaled_dot_product_attention),
    "attention-128": (
        partial(al.tasks.attention, 4, 16, 1024, 128),
        F.scaled_dot_product_attention,
    ),
    "attention-long": (
        partial(al.tasks.attention, 1, 16, 4096, 64),
        F.scaled_dot_product_attention,
    ),
    "softmax": (partial(al.tasks.softmax, 4096, 1000), partial(torch.softmax, dim=-1)),
    "layer-norm": (
        partial(al.tasks.layer_norm, 4096, 1024),
        lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    ),
    "group-norm": (partial(catalogue.group_norm, 2, 64, 64, 320, _GROUPS), group_norm),
}


def measure(task: al.Task, kernel: al.Kernel, vendor: Vendor) -> harness.Row:
    shapes = [x.shape for x in task.definition.inputs]
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    expected = vendor(*(x.double() for x in inputs))
    runs = {"ansorlite": partial(kernel, *inputs), "vendor": partial(vendor, *inputs)}
    if task.name.startswith("attention"):
        for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
            runs[f"vendor, {backend.name}"] = partial(attention_by, backend, vendor, *inputs)
    if vendor is group_norm:  # Its kernel is for channels-first, which this spares it the copy to.
        planes = inputs[0].movedim(3, 1).contiguous().movedim(1, 3)
        runs["vendor, channels-first"] = partial(vendor, planes, *inputs[1:])
    graphs = {who: harness.capture_graph(run, _LAUNCHES) for who, run in runs.items()}
    times = harness.side_by_side(graphs, repeats=2, launches=_LAUNCHES)
    fastest = min(time["us"] for who, time in times.items() if who != "ansorlite")
    return {
        "schedule": kernel.schedule,
        "reported_us": kernel.latency_us,
        "error": float(f"{(kernel(*inputs) - expected).norm() / expected.norm():.2g}"),
        "times": times,
        "speedup": round(fastest / times["ansorlite"]["us"], 2),
    }


def main() -> None:
    parser = harness.parser(__doc__, OPERATORS)
    parser.add_argument("--trials", type=int, default=500, help="for each row; 0 applies the log")
    parser.add_argument("--seconds", type=float, help="of tuning, for all rows together")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    results = harness.Results(options, OPERATORS, default=OPERATORS)
    if not (tasks := [replace(OPERATORS[n][0](), name=n) for n in results.lacking("times")]):
        return
    budget = {"trials": options.trials * len(tasks), "seconds": options.seconds, "log": options.log}
    settings = Settings(**budget, task_scheduler="round-robin", device="cuda", progress=True)
    outcome = tune(lambda: tasks, settings)
    if outcome.signal is not None:
        raise SystemExit("stopped; the same command resumes")
    kernels, log = outcome.results(), outcome.run.database.log
    for task, kernel in zip(tasks, kernels, strict=True):
        row = measure(task, kernel, OPERATORS[task.name][1])
        results.add(task.name, {"trials_in_log": len(log.trials[task.key])} | row)


if __name__ == "__main__":
    main()
