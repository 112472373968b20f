"""Hugging Face decoders of published sizes with seeded weights, and their ONNX files."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from torch import nn

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def _llama_like(kind: str, *sizes: int, theta: float, tied: bool, **more: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True)) | {
        "model_type": kind,
        "max_position_embeddings": 8192,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        **more,
    }


CONFIGS = {
    "llama-1b": _llama_like("llama", 16, 2048, 8192, 32, 8, 128256, theta=5e5, tied=True),
    "smollm2": _llama_like("llama", 30, 576, 1536, 9, 3, 49152, theta=1e5, tied=True),
    "llama-8b": _llama_like("llama", 32, 4096, 14336, 32, 8, 128256, theta=5e5, tied=False),
    "qwen2-0.5b": _llama_like("qwen2", 24, 896, 4864, 14, 2, 151936, theta=1e6, tied=True),
    "qwen3-0.6b": _llama_like("qwen3", 28, 1024, 3072, 16, 8, 151936, theta=1e6, tied=True),
    "gemma-2b": _llama_like("gemma", 18, 2048, 16384, 8, 1, 256000, theta=1e4, tied=True),
    "phi3-mini": _llama_like("phi3", 32, 3072, 8192, 32, 32, 32064, theta=1e4, tied=False),
    # GPT-2 has 1,024 positions, too few for the ranges that all rows share.
    "gpt2": {"model_type": "gpt2", "n_positions": 8192},
    # Only for trying the benchmark itself.
    "tiny": _llama_like("llama", 2, 64, 96, 4, 2, 128, theta=1e4, tied=True, initializer_range=0.1),
}


def seeded_model(name: str, device: str, **changes: Any) -> Any:
    """The decoder in fp16. Its weights are the same in every process that uses such a device."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name] | changes)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim == 1:  # Gains of one and biases of zero would hide their own omission.
            weight += 0.1 * torch.randn_like(weight)
    return model


def cache_shape(config: Any, batch: int, length: int) -> tuple[int, int, int, int]:
    """Of one layer's keys, or its values."""
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return batch, getattr(config, "num_key_value_heads", heads), length, width


class _Traced(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def export(model: Any, path: Path, all_logits: bool = False) -> None:
    """Write one step with its past and present, and the last token's logits or all.

    The graph is that of PyTorch's TorchScript exporter, which copies each weight many times. So it
    is given the weights as inputs, and they are then stored as it would store them.
    """
    layers = range(model.config.num_hidden_layers)
    caches = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    past, present = ([f"{time}.{x}" for x in caches] for time in ("past_key_values", "present"))

    def step(ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, *rest: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in layers:
            cache.update(rest[2 * layer], rest[2 * layer + 1], layer)
        given = {"attention_mask": mask, "position_ids": places, "past_key_values": cache}
        logits = model(ids, **given, logits_to_keep=0 if all_logits else 1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    with torch.device(model.device):
        inputs = {
            "input_ids": torch.ones(2, 3, dtype=torch.int64),
            "attention_mask": torch.ones(2, 8, dtype=torch.int64),
            "position_ids": torch.arange(5, 8).repeat(2, 1),
            **{x: torch.zeros(cache_shape(model.config, 2, 5), dtype=model.dtype) for x in past},
        }
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids")}
    axes["logits"] = {0: "batch", 1: "sequence"} if all_logits else {0: "batch"}
    axes["attention_mask"] = {0: "batch", 1: "past + sequence"}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {name: {0: "batch", 2: "past + sequence"} for name in present}
    weights, draft = dict(model.named_parameters()), path.with_suffix(".draft")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Traced(step).eval(),
            (*inputs.values(), *weights.values()),
            draft,
            input_names=[*inputs, *weights],
            output_names=["logits", *present],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    file = onnx.load(draft, format="protobuf")
    _store_weights(file.graph, weights, path.with_suffix(".data"))
    draft.write_bytes(file.SerializeToString())
    draft.replace(path)


def _store_weights(graph: onnx.GraphProto, given: Mapping[str, torch.Tensor], path: Path) -> None:
    """Turn those inputs into external data, with the operators that read only a weight folded."""
    weights, readers = dict(given), defaultdict(list)
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]].permute(*node.attribute[0].ints)
        else:
            for name in node.input:
                readers[name].append(node)
    for number in reversed(range(len(graph.node))):
        if graph.node[number].output[0] in weights:
            del graph.node[number]
    for number in reversed(range(len(graph.input))):
        if graph.input[number].name in weights:
            del graph.input[number]
    with path.open("wb") as data:
        for name in filter(readers.__contains__, weights):
            values = weights[name].contiguous().cpu().numpy()
            kind = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
            tensor = graph.initializer.add(name=name, dims=values.shape, data_type=kind)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.name, "offset": data.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(values.data)
