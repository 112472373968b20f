"""Tiny Hugging Face decoders with seeded weights, exported under the names that optimum gives."""

import io
import warnings
from functools import cache

import numpy as np
import onnx
import torch
import transformers
from onnx import helper

from support.graphs import by_onnxruntime

VOCABULARY = 96
#: For every file of this module, less the names that a file lacks: see `ranges_for`.
RANGES = {"batch": (1, 2), "sequence": (1, 8), "past": (0, 24), "source": (1, 8)}

_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 4}
#: By name: the model type, the size of a head, and what else its configuration has.
FAMILIES = {
    "llama": ("llama", 64, _GROUPED),
    "qwen2": ("qwen2", 64, _GROUPED),
    "qwen3": ("qwen3", 128, _GROUPED),
    "gemma": ("gemma", 256, {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", 256, {"num_key_value_heads": 1, "attn_logit_softcapping": 5.0, **_WINDOW}),
    "gemma3": ("gemma3_text", 256, {"num_key_value_heads": 1, **_WINDOW}),
    "phi": ("phi", 64, {}),
    "phi3": ("phi3", 96, {}),
    "gpt2": ("gpt2", 64, {}),
}


def _seeded(kind, config, attention):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Zero biases and unit gains would hide faults.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def causal_model(family, attention="sdpa", layers=1, **changes):
    model_type, head, options = FAMILIES[family]
    options = {"num_attention_heads": 2, "max_position_embeddings": 64} | options
    options.setdefault("num_key_value_heads", options["num_attention_heads"])
    options |= {"hidden_size": options["num_attention_heads"] * head, "head_dim": head}
    options |= {"intermediate_size": 160, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    options |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(model_type, **options | changes)
    return _seeded(transformers.AutoModelForCausalLM, config, attention)


def _cache_of(tensors):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def _tensors_of(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _names(prefix, layers, part=""):
    return [f"{prefix}.{n}{part}.{kind}" for n in range(layers) for kind in ("key", "value")]


class _Wrapper(torch.nn.Module):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def forward(self, *inputs):
        return self.step(*inputs)


def _export(model, step, inputs, outputs, exporter):
    """`inputs` has an example and the names of the free dimensions, by each input's name."""
    module, example = _Wrapper(model, step).eval(), tuple(x for x, _ in inputs.values())
    axes = {name: dims for name, (_, dims) in inputs.items()}
    names = {"input_names": list(inputs), "output_names": outputs}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if exporter == "tracing":
            file = io.BytesIO()
            torch.onnx.export(module, example, file, dynamo=False, dynamic_axes=axes, **names)
            return onnx.load_from_string(file.getvalue())
        free = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in axes.values())
        program = torch.onnx.export(module, example, dynamic_shapes=(free,), verbose=False, **names)
    file = program.model_proto
    for value in file.graph.input:
        for number, name in axes[value.name].items():
            value.type.tensor_type.shape.dim[number].dim_param = name
    return file


@cache
def causal_file(family, exporter="tracing", attention="sdpa", layers=1, **changes):
    """A step of a decoder-only model. The exporter is "tracing" or "dynamo".

    Gemma 2 has only "eager" attention.
    """
    model = causal_model(family, attention, layers, **changes)

    def step(ids, mask, places, *past):
        cache = _cache_of(past)
        options = {"attention_mask": mask, "position_ids": places, "past_key_values": cache}
        return model(ids, **options).logits, *_tensors_of(cache)

    ids, tokens = torch.arange(6).view(2, 3), {0: "batch", 1: "sequence"}
    shape = 2, model.config.num_key_value_heads, 5, model.config.head_dim
    inputs = {
        "input_ids": (ids, tokens),
        "attention_mask": (torch.ones(2, 8).long(), {0: "batch", 1: "past + 1"}),
        "position_ids": (ids.clone(), tokens),
    }
    for name in _names("past_key_values", layers):
        inputs[name] = torch.randn(shape), {0: "batch", 2: "past"}
    return _export(model, step, inputs, ["logits", *_names("present", layers)], exporter)


def seq2seq_model(family, attention="eager", layers=1):
    if family == "whisper":
        options = {"decoder_layers": layers, "encoder_layers": layers, "max_target_positions": 28}
        options |= {"decoder_attention_heads": 2, "encoder_attention_heads": 2, "init_std": 0.08}
        options |= {"decoder_ffn_dim": 160, "encoder_ffn_dim": 16, "pad_token_id": 0}
        options |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        config = transformers.WhisperConfig(vocab_size=VOCABULARY, d_model=128, **options)
        return _seeded(transformers.AutoModelForSpeechSeq2Seq, config, attention)
    options = {"num_layers": layers, "num_heads": 2, "d_kv": 64, "d_ff": 160}
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=128, **options)
    return _seeded(transformers.AutoModelForSeq2SeqLM, config, attention)


@cache
def seq2seq_file(family, cached, exporter="tracing", attention="eager", layers=1):
    """The decoder of "whisper" or "t5": its first step, or one that reads both kinds of cache."""
    model, count = seq2seq_model(family, attention, layers), 2 * layers
    inputs = {"input_ids": (torch.arange(6).view(2, 3), {0: "batch", 1: "sequence"})}
    if not cached:
        inputs["encoder_hidden_states"] = torch.randn(2, 7, 128), {0: "batch", 1: "source"}
    if family == "t5":
        inputs["encoder_attention_mask"] = torch.ones(2, 7).long(), {0: "batch", 1: "source"}
    for part, name, length in [(".decoder", "past", 5), (".encoder", "source", 7)] * cached:
        for each in _names("past_key_values", layers, part):
            inputs[each] = torch.randn(2, 2, length, 64), {0: "batch", 2: name}

    def step(*tensors):
        given, past = dict(zip(inputs, tensors, strict=True)), tensors[-2 * count :] * cached
        own, cross = _cache_of(past[:count]), _cache_of(past[count:])
        # With a cache, only the shape of the encoder's result matters.
        states = past[-1].transpose(1, 2).flatten(2) if cached else given["encoder_hidden_states"]
        logits = model(
            attention_mask=given.get("encoder_attention_mask"),
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(states),
            decoder_input_ids=given["input_ids"],
            past_key_values=transformers.EncoderDecoderCache(own, cross),
        ).logits
        return logits, *_tensors_of(own), *(() if cached else _tensors_of(cross))

    outputs = ["logits", *_names("present", layers, ".decoder")]
    outputs += [] if cached else _names("present", layers, ".encoder")
    return _export(model, step, inputs, outputs, exporter)


@cache
def merged_file(family, exporter="tracing", attention="eager", layers=1):
    """Both steps of `seq2seq_file` under one If on `use_cache_branch`, with the weights outside.

    As in optimum's files, the cached step gives empty tensors for the outputs that it lacks.
    """
    first, cached = (seq2seq_file(family, c, exporter, attention, layers) for c in (False, True))
    inputs = {x.name: x for file in (first, cached) for x in file.graph.input}
    weights, branches = {}, {}
    for branch, file in ("else_branch", first), ("then_branch", cached):
        graph = onnx.compose.add_prefix_graph(file.graph, f"{branch}/", rename_inputs=False)
        shared = {}
        for w in graph.initializer:
            key = tuple(w.dims), onnx.numpy_helper.to_array(w).tobytes()
            shared[w.name] = weights.setdefault(key, w).name
        for node in graph.node:
            node.input[:] = [shared.get(name, name) for name in node.input]
        for y in first.graph.output[len(graph.output) :]:
            empty = onnx.numpy_helper.from_array(np.zeros((0, 2, 1, 64), np.float32))
            graph.node.append(helper.make_node("Constant", [], [f"no {y.name}"], value=empty))
            graph.output.append(helper.make_tensor_value_info(f"no {y.name}", 1, None))
        branches[branch] = helper.make_graph(graph.node, branch, [], graph.output)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    outputs = [helper.make_tensor_value_info(y.name, 1, None) for y in first.graph.output]
    choice = helper.make_node("If", [flag.name], [y.name for y in outputs], "optimum", **branches)
    graph = helper.make_graph(
        [choice], "merged", [*inputs.values(), flag], outputs, weights.values()
    )
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def ranges_for(file):
    names = {dim.dim_param for x in file.graph.input for dim in x.type.tensor_type.shape.dim}
    return {name: ends for name, ends in RANGES.items() if name in names}


def generation_steps(file, prompt=5, tokens=2):
    """Each call's inputs and onnxruntime's outputs: a left-padded prompt, then single tokens."""
    random, ports = np.random.default_rng(0), {x.name: x for x in file.graph.input}
    mask = np.ones((2, prompt), np.int64)
    mask[0, :2] = 0
    known = {"encoder_hidden_states": random.standard_normal((2, 6, 128), np.float32)}
    known["encoder_attention_mask"] = (np.arange(6) < [[4], [6]]).astype(np.int64)
    for name in (name for name in ports if name.startswith("past")):
        _, heads, _, depth = (dim.dim_value for dim in ports[name].type.tensor_type.shape.dim)
        shape = 2, heads, 6 * (".encoder" in name), depth
        known[name] = random.standard_normal(shape, np.float32)
    for step, new in enumerate([prompt] + [1] * tokens):
        known["input_ids"] = random.integers(3, VOCABULARY, (2, new))
        known["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, -new:]
        known |= {"attention_mask": mask, "use_cache_branch": np.array([step > 0])}
        inputs = {name: known[name] for name in ports}
        outputs = by_onnxruntime(file, inputs)
        yield inputs, outputs
        known |= {y.replace("present", "past_key_values"): x for y, x in outputs.items() if x.size}
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
