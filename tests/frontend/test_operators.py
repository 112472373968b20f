"""Operators against onnxruntime or torch, with the attributes and opsets that ONNX's cases omit."""

import numpy as np
import pytest
import torch
import torchvision

import ansorlite as al
from support.graphs import agrees, by_onnxruntime, integers, ints, model_of, normal, run

IMAGE = normal(2, 3, 7, 10)


@pytest.mark.parametrize(
    ("opset", "body", "weights"),
    [
        (7, "y = Clip<min=-0.5>(x)", {}),
        (7, "y = Pad<pads=[0,0,1,2,0,0,2,0], value=1.5>(x)", {}),
        (9, 'y = Pad<pads=[0,0,1,2,0,0,2,0], mode="reflect">(x)', {}),
        (9, "y = Slice<starts=[1,-4], ends=[99,-1], axes=[2,3]>(x)", {}),
        (9, "y, i = TopK<k=2, axis=1>(x)", {}),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)", {}),
        (9, 'y = Upsample<mode="linear">(x, s)', {"s": np.float32([1, 1, 2, 2.5])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 0.45])}),
        (10, 'y = Resize<mode="linear">(x, s)', {"s": np.float32([1, 1, 0.6, 2])}),
        (7, "y = BatchNormalization<spatial=0>(x, p, p, p, p)", {"p": abs(normal(3, 7, 10))}),
        (7, "y = Dropout<ratio=0.3>(x)", {}),
        (11, "y = Hardmax<axis=2>(x)", {}),
        (7, "y = LogSoftmax<axis=2>(x)", {}),
        (7, "y = ReduceLogSumExp<axes=[1,3]>(x)", {}),
        (9, "y = MeanVarianceNormalization<axes=[2,3]>(x)", {}),
        (7, "y = LRN<size=3, alpha=0.5>(x)", {}),
        (7, "y = LpNormalization<axis=1, p=1>(x)", {}),
        (11, "y = LpPool<kernel_shape=[2,3], p=3, pads=[1,0,0,1]>(x)", {}),
        (14, "y = LayerNormalization<axis=-1>(x, g, g)", {"g": normal(10)}),
        (
            11,
            "y = ConvTranspose<strides=[2,3], output_shape=[12,29]>(x, w)",
            {"w": normal(3, 2, 3, 3)},
        ),
        (17, "y = CumSum(x, a)", {"a": np.int32(-3)}),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_each_opset_has_its_own_rules(opset, body, weights):
    agrees(body, {"x": IMAGE}, "y", weights, opset, tolerance=1e-4)


def test_a_group_norm_of_opset_18_has_a_scale_for_each_group():
    x, gain = normal(2, 6, 5), normal(3)
    wanted = torch.group_norm(torch.tensor(x), 3, *[torch.tensor(gain.repeat(2))] * 2).numpy()
    body = "y = GroupNormalization<num_groups=3>(x, g, g)"
    agrees(body, {"x": x}, "y", {"g": gain}, 18, {"y": wanted})


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize(
    "mode", ['"nearest", nearest_mode="floor"', '"linear"', '"cubic", exclude_outside=1']
)
def test_resizing_up_and_down(mode, transform):
    body = f'y = Resize<mode={mode}, coordinate_transformation_mode="{transform}">(x, "", "", s)'
    agrees(body, {"x": IMAGE}, weights={"s": ints(2, 3, 16, 4)}, opset=19)


def test_doubling_an_image_is_index_arithmetic_in_the_next_kernel():
    weights = {"s": np.float32([1, 1, 2, 2]), "w": normal(4, 3, 3, 3)}
    model = agrees('r = Resize(x, "", s); y = Conv(r, w)', {"x": IMAGE}, weights=weights)
    assert len(model.sources) == 1


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_a_grid_that_leaves_the_image(mode, padding, corners):
    grid = normal(2, 5, 6, 2) * 1.5
    wanted = torch.nn.functional.grid_sample(
        *map(torch.tensor, (IMAGE, grid)), mode, padding, bool(corners)
    )
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)'
    agrees(body, {"x": IMAGE, "g": grid}, opset=16, expected={"y": wanted.numpy()})


@pytest.mark.parametrize(
    ("opset", "samples", "mode"), [(10, 2, "avg"), (16, 0, "avg"), (16, 0, "max")]
)
def test_regions_of_interest(opset, samples, mode):
    regions = np.float32([[0, 0, 19, 13], [3.3, 2.1, 3.9, 9], [-6, 5, 30, 40], [4, 4, 4, 4]])
    how = f'output_height=3, output_width=2, sampling_ratio={samples}, mode="{mode}"'
    agrees(
        f"y = RoiAlign<spatial_scale=0.5, {how}>(x, r, n)",
        {"x": IMAGE, "r": regions, "n": ints(1, 0, 1, 0)},
        opset=opset,
    )


def test_a_deformable_convolution_in_groups():
    inputs = {
        "x": normal(2, 4, 6, 5),
        "w": normal(6, 2, 2, 3),
        "o": normal(2, 24, 3, 5),
        "b": normal(6),
        "m": normal(2, 12, 3, 5),
    }
    x, w, offsets, bias, mask = map(torch.tensor, inputs.values())
    wanted = torchvision.ops.deform_conv2d(x, offsets, w, bias, (2, 1), (0, 1), mask=mask).numpy()
    body = "y = DeformConv<group=2, offset_group=2, strides=[2,1], pads=[0,1,0,1]>(x, w, o, b, m)"
    agrees(body, inputs, opset=19, expected={"y": wanted})


@pytest.mark.parametrize("length", [9, 16])
def test_a_real_transform_and_its_inverse(length):
    x = normal(2, 12, 1)
    spectrum = np.fft.rfft(x, length, 1)
    expected = {
        "f": np.concatenate([spectrum.real, spectrum.imag], 2),
        "y": np.fft.irfft(spectrum, length, 1),
    }
    body = "f = DFT<onesided=1>(x, n); y = DFT<onesided=1, inverse=1>(f, n)"
    agrees(body, {"x": x}, "f, y", {"n": np.int64(length)}, 20, expected)


@pytest.mark.parametrize(
    ("operator", "gates", "how", "more"),
    [
        (
            "RNN",
            1,
            """activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.1, 0.3],
            activation_beta=[0.4]""",
            "",
        ),
        ("GRU", 3, "linear_before_reset=1, clip=0.8", ""),
        ("GRU", 3, "linear_before_reset=0", ""),
        ("LSTM", 4, "clip=0.8", ", c, p"),
        ("LSTM", 4, "input_forget=1", ", c"),
    ],
)
def test_recurrent_layers_in_both_directions_with_lengths(operator, gates, how, more):
    inputs = {
        "x": normal(5, 3, 4),
        "n": np.int32([5, 2, 0]),
        "h": normal(2, 3, 6),
        "c": normal(2, 3, 6, seed=1),
    }
    weights = {
        "w": normal(2, gates * 6, 4),
        "r": normal(2, gates * 6, 6) / 2,
        "b": normal(2, gates * 12),
        "p": normal(2, 18),
    }
    outputs = "y, last, memory" if more else "y, last"
    body = f"""{outputs} = {operator}<hidden_size=6, direction="bidirectional", {how}>(
        x, w, r, b, n, h{more})"""
    agrees(body, inputs, outputs, weights)


def test_the_steps_of_a_long_layer_share_their_kernels():
    weights = {"w": normal(1, 64, 8), "r": normal(1, 64, 16)}
    file = model_of("y = LSTM<hidden_size=16>(x, w, r)", {"x": [100, 2, 8]}, weights=weights)
    tasks = al.extract_tasks(file)
    assert len(tasks) < 14
    assert max(len(task.definition.inputs) for task in tasks) <= 16


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
@pytest.mark.parametrize("depth", [40, 768, 521])
def test_integer_products_are_exact_at_every_precision(depth, precision):
    a = integers(200, 256, 2, 20, depth, dtype=np.uint8)
    b = integers(-128, -90, depth, 24, dtype=np.int8)
    weights = {"b": b, "p": np.uint8(1), "q": integers(100, 128, 24, dtype=np.int8)}
    file = model_of("y = MatMulInteger(a, b, p, q)", {"a": a}, weights=weights)
    model = al.compile(file, device="cpu", precision=precision)
    np.testing.assert_array_equal(
        model(a), (a - np.int32(1)) @ (b - weights["q"].astype(np.int32)), strict=True
    )


@pytest.mark.parametrize(("depth", "group"), [(48, 2), (1, 6), (31, 1)])
def test_quantized_convolutions(depth, group):
    inputs = {"x": integers(0, 256, 1, depth * group, 6, 5, dtype=np.uint8)}
    weights = {
        "w": integers(0, 256, 6, depth, 3, 3, dtype=np.uint8),
        "z": np.uint8(120),
        "s": np.float32(2**-6),
    }
    weights |= {
        "t": np.float32(2.0) ** -integers(3, 6, 6, dtype=np.float32),
        "o": np.float32(2),
        "b": integers(-999, 999, 6, dtype=np.int32),
    }
    window = f"<group={group}, pads=[1,1,1,0], strides=[2,1]>"
    body = (
        f"i = ConvInteger{window}(x, w, z, z); y = QLinearConv{window}(x, s, z, w, t, z, o, z, b)"
    )
    agrees(body, inputs, "i, y", weights)


def test_a_dynamically_quantized_layer():
    weights = {"w": integers(0, 256, 10, 5, dtype=np.uint8), "t": abs(normal(5)) / 99}
    body = """q, s, z = DynamicQuantizeLinear(x); i = MatMulInteger(q, w, z); f = Cast<to=1>(i)
        both = Mul(s, t); y = Mul(f, both); d = DequantizeLinear(q, s, z)"""
    for x in IMAGE, 0 * IMAGE:
        agrees(body, {"x": x}, "q, s, y, d", weights)


def test_quantized_weights_are_dequantized_when_the_model_is_built():
    weights = {"q": integers(-128, 128, 10, 4, dtype=np.int8), "s": abs(normal(4))}
    model = agrees(
        "w = DequantizeLinear(q, s); y = MatMul(x, w)",
        {"x": IMAGE},
        weights=weights,
        tolerance=1e-3,
    )
    assert len(model.sources) == 1


def test_powers_of_64_bit_integers_are_exact():
    inputs = {"x": ints(3, -7, -1, -1, 0, 5, 2), "n": ints(39, 21, 2**40 + 1, -2, 0, -1, 62)}
    agrees("y = Pow(x, n)", inputs, expected={"y": ints(3**39, -(7**21), -1, 1, 1, 0, 2**62)})


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ('y = Resize<mode="linear">(n, "", s)', 19, "no agreed rounding"),
        ("y = Attention(x, x, x, one)", 24, "a mask of one key"),
        ("y = ConvTranspose<output_shape=[7, 10]>(x, w)", 10, "no agreed side"),
        ("y, m = Dropout(x)", 9, r"outputs \['m'\] cannot be computed"),
        ("y = DFT(x, long)", 20, "at most 4096 points"),
    ],
)
def test_what_has_no_agreed_answer_or_no_sensible_kernel_is_refused(body, opset, message):
    weights = {
        "s": np.float32([1, 1, 1, 0.7]),
        "one": np.ones((7, 1), bool),
        "w": normal(3, 1, 2, 2),
        "long": np.int64(10**5),
    }
    with pytest.raises(al.Error, match=message):
        run(body, {"x": IMAGE, "n": IMAGE.astype(np.int32)}, body.split(" =")[0], weights, opset)


@pytest.mark.parametrize(
    ("opset", "how", "real"),
    [
        (19, "", "float32"),
        (21, "", "float32"),
        (23, "", "float16"),
        (23, "<precision=1>", "float32"),
    ],
)
def test_fp16_is_quantized_by_a_division_in_the_type_that_its_opset_gives(opset, how, real, device):
    x, weights = normal(2000, dtype=np.float16), {"s": np.float16(0.0371), "z": np.int8(3)}
    levels = {
        kind: (np.rint(x.astype(kind) / weights["s"].astype(kind)) + 3).clip(-128, 127)
        for kind in ("float16", "float32")
    }
    assert (levels["float16"] != levels["float32"]).any()
    got = run(f"y = QuantizeLinear{how}(x, s, z)", {"x": x}, "y", weights, opset, device=device)
    np.testing.assert_array_equal(got["y"], levels[real])


@pytest.mark.parametrize(("operator", "gates", "first"), [("RNN", 1, ""), ("GRU", 3, '"Sigmoid",')])
def test_a_recurrent_threshold_defaults_to_one_as_the_operators_does(operator, gates, first):
    """onnxruntime takes 0 against the specification, so it is told the value."""
    inputs = {"x": normal(4, 3, 5)}
    weights = {"w": normal(1, gates * 6, 5), "r": normal(1, gates * 6, 6) / 4}
    body = f'y = {operator}<hidden_size=6, activations=[{first} "ThresholdedRelu"]>(x, w, r)'
    told = (body.replace("]>", f"], activation_alpha=[{alpha}]>") for alpha in (0.0, 1.0))
    zero, one = (by_onnxruntime(model_of(text, inputs, "y", weights), inputs) for text in told)
    assert not np.allclose(zero["y"], one["y"])
    agrees(body, inputs, weights=weights, expected=one)
