"""The other ways to run a network, each at its best and in fp16."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from ansorlite.runtime.tensors import type_name
from ansorlite.tasks import networks

#: onnxruntime's providers, with the options that give each a CUDA graph.
PROVIDERS: dict[str, dict[str, str]] = {
    "CUDAExecutionProvider": {"enable_cuda_graph": "1", "prefer_nhwc": "1"},
    "TensorrtExecutionProvider": {"trt_cuda_graph_enable": "1", "trt_fp16_enable": "1"},
}
#: torch.compile's, without CUDA graphs of its own: every contender is captured in the same way.
MODES = {"max-autotune": "max-autotune-no-cudagraphs", "default": "default"}


def eager(example: networks.Example) -> partial[torch.Tensor]:
    """Channels-last, with batch norms folded and cuDNN autotuning."""
    torch.backends.cudnn.benchmark = True
    module = copy.deepcopy(example.module)
    for parent in list(module.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    inputs = [x.half() if x.is_floating_point() else x for x in example.inputs.values()]
    inputs = [(x.contiguous(**layout) if x.ndim == 4 else x).cuda() for x in inputs]
    return partial(module.half().to(**layout).cuda(), *inputs)


def benchmark_in_turns(turn: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, Inductor times each of its candidates during a `turn`."""
    from torch._inductor.runtime.benchmarking import benchmarker

    timed = benchmarker.benchmark_gpu

    def in_turn(candidate: Callable[[], Any], *arguments: Any, **options: Any) -> Any:
        candidate()  # Its first call compiles it, which nobody else should have to wait for.
        with turn():
            return timed(candidate, *arguments, **options)

    benchmarker.benchmark_gpu = in_turn


def compiled(
    plain: partial[torch.Tensor], mode: str, turn: Callable[[], AbstractContextManager[None]]
) -> partial[torch.Tensor]:
    """Compile with freezing, in one of the `MODES`."""
    from torch._inductor import config

    config.freezing = True
    benchmark_in_turns(turn)
    module = torch.compile(copy.deepcopy(plain.func), mode=MODES[mode])
    module(*plain.args)
    return partial(module, *plain.args)


def on_provider(
    file: bytes,
    inputs: Mapping[str, torch.Tensor],
    output: torch.Tensor,
    provider: str,
    options: Mapping[str, str],
) -> Callable[[], torch.Tensor]:
    """An onnxruntime session that is bound to these tensors, and does not wait for its results."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=[(provider, dict(options))])
    if session.get_providers()[0] != provider:
        raise RuntimeError("the provider could not be loaded")
    binding, settings = session.io_binding(), onnxruntime.RunOptions()
    settings.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for name, x in {**inputs, "output": output}.items():
        bind = binding.bind_output if x is output else binding.bind_input
        bind(name, x.device.type, x.device.index or 0, type_name(x), list(x.shape), x.data_ptr())

    def run() -> torch.Tensor:
        session.run_with_iobinding(binding, settings)
        return output

    return run


def onnxruntime_peers(
    example: networks.Example, like: torch.Tensor
) -> dict[str, Callable[[], torch.Tensor] | str]:
    """Each provider's run on the current stream, or why there is none."""
    import onnxruntime

    found: dict[str, Callable[[], torch.Tensor] | str] = dict.fromkeys(PROVIDERS, "not installed")
    if installed := set(PROVIDERS).intersection(onnxruntime.get_available_providers()):
        inputs = {n: x.half() if x.is_floating_point() else x for n, x in example.inputs.items()}
        inputs = {name: x.cuda() for name, x in inputs.items()}
        with torch.enable_grad():
            file = networks.Example(copy.deepcopy(example.module).half().cuda(), inputs).to_onnx()
        stream = {"user_compute_stream": str(torch.cuda.current_stream().cuda_stream)}
        for name in installed:
            try:
                output = like.new_empty(like.shape)
                run = on_provider(file, inputs, output, name, PROVIDERS[name] | stream)
                run()
                found[name] = run
            except Exception as error:  # Its errors have no common base.
                found[name] = f"failed: {str(error).splitlines()[0]}"
    return found
