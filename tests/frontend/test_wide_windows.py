"""Windows of thousands of taps, and other operators with many terms: formulas must stay small."""

import numpy as np
import pytest

import ansorlite as al
from support.graphs import agrees, by_onnxruntime, ints, model_of, normal, run

WIDE = "kernel_shape=[1001], pads=[500, 500]"


@pytest.mark.parametrize("counts_padding", [0, 1])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ([400], "kernel_shape=[301], pads=[150, 150]"),
        ([400], "kernel_shape=[301], strides=[7]"),
        ([90], "kernel_shape=[500], pads=[499, 20], strides=[9], ceil_mode=1"),
        ([200], "kernel_shape=[41], pads=[37, 20], dilations=[3], strides=[2]"),
        ([99], 'kernel_shape=[64], strides=[5], auto_pad="SAME_LOWER"'),
        ([40, 9], "kernel_shape=[35, 3], pads=[17, 1, 9, 1], strides=[4, 2], ceil_mode=1"),
        ([6, 5, 7], "kernel_shape=[33, 2, 34], pads=[16, 0, 17, 16, 1, 15], strides=[2, 2, 2]"),
    ],
    ids=range(7),
)
def test_a_wide_average_counts_its_taps(shape, window, counts_padding):
    body = f"y = AveragePool<{window}, count_include_pad={counts_padding}>(x)"
    agrees(body, {"x": normal(1, 2, *shape) + 3}, opset=19)


def test_a_wide_average_over_a_range_of_lengths(device):
    file = model_of("y = AveragePool<kernel_shape=[301], pads=[150,150]>(x)", {"x": [1, 2, "n"]})
    model = al.compile(file, shapes={"n": (1, 400)}, device=device)
    for length in 1, 170, 400:
        inputs = {"x": normal(1, 2, length) + 3}
        np.testing.assert_allclose(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"], 1e-4)


@pytest.mark.parametrize(
    "node",
    [
        f"AveragePool<{WIDE}>(x)",
        f"MaxPool<{WIDE}>(x)",
        f"LpPool<{WIDE}>(x)",
        f"Conv<{WIDE}, group=2>(x, w)",
        f"ConvTranspose<{WIDE}, group=2>(x, w)",
        'Resize<mode="linear", antialias=1, exclude_outside=1, axes=[2]>(x, "", "", two)',
    ],
    ids=lambda node: node.split("<")[0],
)
def test_a_wide_window_is_a_loop(node):
    inputs, weights = {"x": normal(1, 2, 600)}, {"w": normal(2, 1, 1001) / 30, "two": ints(2)}
    file = model_of(f"y = {node}", inputs, "y", weights, 19)
    model = al.compile(file, device="cpu", target="h100")
    assert sum(map(len, model.sources)) < 3000
    got = al.compile(file, device="cpu").run(inputs)["y"]
    np.testing.assert_allclose(got, by_onnxruntime(file, inputs)["y"], 1e-4, 1e-4)


@pytest.mark.parametrize(("result", "axis"), [("ij", ()), ("j", 0), ("", (0, 1))])
def test_an_einsum_of_hundreds_of_operands(result, axis):
    inputs = {"a": 1 + normal(3, 4) / 300, "b": 1 + normal(4) / 300}
    equation, operands = ",".join(["ij", "j"] * 200), ", ".join(["a", "b"] * 200)
    got = run(f'y = Einsum<equation="{equation}->{result}">({operands})', inputs)["y"]
    a, b = (x.astype(float) for x in inputs.values())
    np.testing.assert_allclose(got, ((a * b) ** 200).sum(axis), 1e-4)
