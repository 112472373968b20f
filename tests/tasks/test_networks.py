"""Real architectures, as both of PyTorch's exporters write them."""

import numpy as np
import onnx
import pytest
import torch
import torchvision

import ansorlite as al
from ansorlite.ir.definition import inliner
from ansorlite.ir.structure import outermost_reductions, softmax_average
from ansorlite.tasks import networks
from support.graphs import by_onnxruntime, model_of, normal, relative_error

SMALL_BERT = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 100,
    "initializer_range": 0.15,  # Large enough for the attention weights to differ.
}


def attention_calls(file, **options):
    def is_attention(definition):
        whole = inliner(definition.stages)(definition.outputs[0].body)
        return any(map(softmax_average, outermost_reductions(whole)))

    return sum(t.weight for t in al.extract_tasks(file, **options) if is_attention(t.definition))


def arrays(example):
    return {name: x.numpy() for name, x in example.inputs.items()}


def exported(example, dynamo, opset):
    file = example.to_onnx(dynamo=dynamo, opset=opset)
    assert onnx.load_from_string(file).opset_import[0].version == opset
    return file


@pytest.mark.parametrize(
    ("attention", "dynamo", "opset", "half"),
    [
        ("eager", False, 11, False),
        ("eager", False, 11, True),
        ("sdpa", False, 14, False),
        ("sdpa", False, 17, True),
        ("eager", True, 18, True),
        ("sdpa", True, 18, False),
        ("sdpa", True, 23, False),
        ("sdpa", True, 23, True),
    ],
)
def test_bert_has_one_attention_kernel_a_layer_and_is_right(attention, dynamo, opset, half):
    torch.manual_seed(0)
    example = networks.bert(2, 24, attn_implementation=attention, **SMALL_BERT)
    with torch.no_grad():
        expected = example.module(*example.inputs.values())
    if half:
        example.module.half()
    file = exported(example, dynamo, opset)
    model = al.compile(file, device="cpu")
    got = model.run(arrays(example))["output"]
    assert attention_calls(file) == 2
    assert sum(source.count("tl.dot(") == 2 for source in model.sources) == 2
    assert len(model.sources) <= 2 + 2 * 7
    declared = onnx.load_from_string(file).graph.output[0].type.tensor_type.elem_type
    assert got.dtype == onnx.helper.tensor_dtype_to_np_dtype(declared)
    assert relative_error(got, expected) < (5e-3 if half else 1e-5)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 23)])
def test_gpt2_keeps_its_own_answer_on_left_padded_prompts(dynamo, opset):
    torch.manual_seed(0)
    example = networks.gpt2(2, 12, n_layer=2, n_embd=32, n_head=2, initializer_range=0.15)
    example.inputs["attention_mask"][1, :5] = 0
    file, inputs = exported(example, dynamo, opset), arrays(example)
    got = al.compile(file, precision="fp16", device="cpu").run(inputs)["output"]
    assert attention_calls(file) == 2
    assert relative_error(got, by_onnxruntime(file, inputs)["output"]) < 5e-3


@pytest.mark.parametrize(
    "scores",
    [
        "t = Transpose<perm=[0,1,3,2]>(k); p = MatMul(q, t); s = Div(p, c)",
        "a = Mul(q, c); t = Transpose<perm=[0,1,3,2]>(k); b = Mul(t, c); s = MatMul(a, b)",
        "f = Reshape(k, flat); t = Transpose<perm=[0,2,1]>(f); b = Reshape(t, back);"
        "s = MatMul(q, b)",
        's = Einsum<equation="bhid,bhjd->bhij">(q, k)',
    ],
)
@pytest.mark.parametrize(
    "weights", ["w = Softmax(s)", "e = Softmax(s); n = IsNaN(e); w = Where(n, zero, e)"]
)
def test_every_spelling_of_attention_is_one_kernel(scores, weights):
    inputs = {name: normal(2, 3, 20, 16, seed=seed) for seed, name in enumerate("qkv")}
    constants = {
        "c": np.float32(0.7),
        "zero": np.float32(0),
        "flat": [6, 20, 16],
        "back": [2, 3, 16, 20],
    }
    file = model_of(f"{scores}; {weights}; y = MatMul(w, v)", inputs, weights=constants)
    model = al.compile(file, device="cpu")
    assert len(model.sources) == attention_calls(file) == 1
    assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "dynamo", "opset", "half", "kernels"),
    [
        ("resnet50", False, 11, False, 52),
        ("mobilenet_v2", True, 20, True, 54),
    ],
)
def test_image_classifiers_have_a_kernel_for_each_layer_and_are_right(
    name, dynamo, opset, half, kernels
):
    """Each of ResNet-50's four shortcut convolutions shares a kernel with its block's last."""
    torch.manual_seed(0)
    example = networks.image_classifier(torchvision.models.get_model(name), 1, 64)
    with torch.no_grad():
        expected = example.module(example.inputs["input"])
    if half:
        example = networks.Example(example.module.half(), {"input": example.inputs["input"].half()})
    model = al.compile(exported(example, dynamo, opset), device="cpu")
    assert len(model.sources) == kernels
    assert relative_error(model.run(arrays(example))["output"], expected) < (1e-2 if half else 1e-4)


def test_repeated_layers_are_one_weighted_task_on_channels_last_data():
    tasks = {task.name: task for task in al.extract_tasks("resnet18", precision="fp16")}
    block = tasks["Conv+Add+Relu 56x56x64 over 576"]
    assert block.weight == 2
    assert block.flops == 56 * 56 * 64 * (2 * 576 + 3)
    assert repr(block.definition.inputs[0]) == "x: float16[1, 56, 56, 64]"


def test_named_networks_are_seeded_and_leave_the_callers_generator_alone():
    state = torch.get_rng_state()
    assert networks.example("tiny").to_onnx() == networks.example("tiny").to_onnx()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 3e-3), ("fp16", 3e-3), ("bf16", 3e-2)]
)
def test_each_precision_keeps_the_files_types_at_the_edges(precision, tolerance, device):
    example = networks.example("tiny", batch=2)
    file, inputs = example.to_onnx(), arrays(example)
    got = al.compile(file, precision=precision, device=device).run(inputs)["output"]
    assert got.dtype == np.float32
    assert relative_error(got, by_onnxruntime(file, inputs)["output"]) < tolerance
