"""What cuBLAS and cuDNN are asked to compute. On the CPU, torch's own code takes their place."""

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import plan_of, program_of, runnable, spaces_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

QKV = "q = MatMul(x, w); k = MatMul(x, u); a = Transpose<perm=[0,2,1]>(k); y = MatMul(q, a)"
#: The body, and the shapes of `x`, `z` (inputs) and `w`, `u`, `b` (weights).
PRODUCTS = {
    "plain": ("y = MatMul(x, z)", {"x": (20, 24), "z": (24, 18)}),
    "bias": ("y = Gemm<transB=1>(x, w, b)", {"x": (20, 24), "w": (16, 24), "b": (16,)}),
    "transposed": ("y = Gemm<transA=1, alpha=0.5>(x, w)", {"x": (24, 20), "w": (24, 16)}),
    "epilogue": (
        "a = MatMul(x, w); c = Add(a, z); y = Relu(c)",
        {"x": (2, 9, 24), "w": (24, 17), "z": (2, 9, 17)},
    ),
    "batched": ("y = MatMul(x, z)", {"x": (3, 1, 10, 12), "z": (3, 2, 12, 7)}),
    "vector": ("y = MatMul(x, w)", {"x": (1, 40), "w": (40, 9)}),
    "einsum": ('y = Einsum<equation="abk,kcb->cab">(x, z)', {"x": (5, 3, 16), "z": (16, 6, 3)}),
    "siblings": (QKV, {"x": (2, 10, 16), "w": (16, 16), "u": (16, 16)}),
}
IMAGE = {"x": (2, 8, 9, 10), "w": (12, 8, 3, 3)}
CONVOLUTIONS = {
    "padded": ("y = Conv<pads=[1,1,1,1]>(x, w)", IMAGE),
    "epilogue": ("a = Conv<strides=[2,1]>(x, w, b); y = Relu(a)", IMAGE | {"b": (12,)}),
    "uneven": ("y = Conv<pads=[0,2,1,0], strides=[2,2], dilations=[1,2]>(x, w)", IMAGE),
    "grouped": ("y = Conv<group=2, pads=[1,1,1,1]>(x, w)", IMAGE | {"w": (12, 4, 3, 3)}),
    "depthwise": ("y = Conv<group=8, pads=[1,1,1,1]>(x, w)", IMAGE | {"w": (8, 1, 3, 3)}),
    "one image, filters given": ("y = Conv(x, z)", {"x": (1, 4, 7, 7), "z": (6, 4, 2, 3)}),
    "1-D": ("y = Conv<pads=[2,2]>(x, w)", {"x": (2, 6, 20), "w": (8, 6, 5)}),
    "3-D": ("y = Conv<strides=[1,2,1]>(x, w)", {"x": (2, 4, 5, 6, 5), "w": (8, 4, 3, 3, 2)}),
}
CASES = {("cuBLAS", name): case for name, case in PRODUCTS.items()}
CASES |= {("cuDNN", name): case for name, case in CONVOLUTIONS.items()}
SUMS = "MatMul", "Gemm", "Einsum", "Conv"
LIMITS = {"fp32": 1e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2}


def with_libraries(file, precision, device):
    """The model in which a library does all that one can."""
    program, machine = program_of(file, precision=precision), machine_for(device, None)
    spaces = spaces_of(program, machine.target)
    own = (spaces[call.definition] for call in program.calls)
    chosen = [next(iter(space.libraries.values()), space.candidate()) for space in own]
    plan = plan_of(program, machine.target, chosen)
    return runnable(plan, machine)


def file_and_inputs(body, shapes):
    values = {name: normal(*shape, seed=ord(name)) for name, shape in shapes.items()}
    inputs = {name: x for name, x in values.items() if name in "xz"}
    return model_of(body, inputs, weights={n: w for n, w in values.items() if n in "wub"}), inputs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("library", "name"), CASES)
def test_a_library_gives_onnxruntimes_answer(library, name, device):
    file, inputs = file_and_inputs(*CASES[library, name])
    for precision in LIMITS if device == "cuda" else ("fp32", "fp16"):
        model = with_libraries(file, precision, device)
        summing = {node.output[0] for node in file.graph.node if node.op_type in SUMS}
        assert summing <= {n for p in model.coverage if p.engine == library for n in p.nodes}
        first, again = (model.run(inputs)["y"] for _ in range(2))
        assert relative_error(first, by_onnxruntime(file, inputs)["y"]) < LIMITS[precision]
        np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize(
    "task",
    [
        lambda: al.tasks.softmax(8, 64),
        lambda: al.tasks.attention(1, 2, 32, 16),
        lambda: al.extract_tasks(
            model_of("y = MatMul(x, z)", {"x": ["n", 8], "z": (8, 8)}), shapes={"n": (1, 9)}
        )[0],
    ],
)
def test_no_library_is_offered_what_it_cannot_do(task):
    assert not Space(task().definition, TARGETS["h100"]).libraries


def test_a_model_that_calls_a_library_is_saved_whole(device, tmp_path):
    file, inputs = file_and_inputs(*CONVOLUTIONS["epilogue"])
    model = with_libraries(file, "fp16", device)
    model.save(tmp_path / "net.ansor")
    loaded = al.load(tmp_path / "net.ansor", device=device)
    assert loaded.coverage == model.coverage
    np.testing.assert_array_equal(loaded.run(inputs)["y"], model.run(inputs)["y"])


def test_a_call_of_a_library_is_neither_exported_nor_replaced(tmp_path):
    model = with_libraries(file_and_inputs(*PRODUCTS["plain"])[0], "fp32", "cpu")
    with pytest.raises(al.Error, match="calls cuBLAS, and only generated"):
        model.kernels[0].export(tmp_path / "k.py")
    with pytest.raises(al.Error, match="calls cuBLAS; compile without vendor"):
        model.with_kernel(0, tmp_path / "k.py")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_torchs_own_settings_neither_reach_a_call_nor_are_changed_by_it(monkeypatch):
    file, inputs = file_and_inputs("y = MatMul(x, z)", {"x": (256, 256), "z": (256, 256)})
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    got = with_libraries(file, "fp32", "cuda").run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 1e-5
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
def test_the_callers_own_graph_can_hold_a_library_call():
    file, inputs = file_and_inputs(*PRODUCTS["epilogue"])
    model, graph = with_libraries(file, "fp16", "cuda"), torch.cuda.CUDAGraph()
    x, z = (torch.from_numpy(x).cuda() for x in inputs.values())
    model(x, z)
    with torch.cuda.graph(graph):
        y = model(x, z)
    x.neg_()
    graph.replay()
    assert torch.equal(y, model(x, z))
