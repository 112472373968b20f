"""Small graphs of the kinds that compilers get wrong, with their right values."""

import numpy as np
import onnx
import pytest
import torch

import ansorlite as al
from support.graphs import by_onnxruntime, ints, model_of, normal, run

RAMP = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)


def close(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def test_same_padding_counts_dilation():
    x, w = normal(1, 3, 22, 27), normal(4, 3, 3, 3)
    got = run('y = Conv<auto_pad="SAME_UPPER", dilations=[2,2]>(x, w)', {"x": x, "w": w})
    close(got["y"], torch.conv2d(torch.tensor(x), torch.tensor(w), padding=2, dilation=2))


def test_transposed_same_padding_drops_the_last_row_and_column():
    x, w = normal(1, 1, 4, 4), normal(1, 2, 3, 3)
    got = run('y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', {"x": x, "w": w})
    close(got["y"], torch.conv_transpose2d(torch.tensor(x), torch.tensor(w), stride=2)[..., :8, :8])


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize(("stride", "taps"), [(1, 3), (2, 4), (3, 2), (3, 5)])
def test_transposed_convolutions_in_groups(stride, taps, dilation):
    inputs = {"x": normal(2, 4, 7), "w": normal(4, 3, taps), "b": normal(6)}
    window = f"group=2, strides=[{stride}], dilations=[{dilation}], pads=[1, 1]"
    got = run(f"y = ConvTranspose<{window}>(x, w, b)", inputs)["y"]
    close(
        got, torch.conv_transpose1d(*map(torch.tensor, inputs.values()), stride, 1, 0, 2, dilation)
    )


def test_a_ceil_mode_average_counts_padding_but_not_overhang():
    window = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1"
    got = run(f"y = AveragePool<{window}>(x)", {"x": RAMP}, opset=19)
    close(got["y"].ravel(), [1.5556, 3.3333, 2, 6.3333, 11, 6, 4.5, 7.5, 4])


def test_zero_padding_is_not_a_pools_padding():
    body = "p = Pad(x, pads); y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(p)"
    got = run(body, {"x": -RAMP}, weights={"pads": ints(0, 0, 1, 1, 0, 0, 1, 1)})
    np.testing.assert_array_equal(got["y"], np.zeros((1, 1, 2, 2)))


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_flattens_before_opset_13(opset, share):
    close(run("y = Softmax(x)", {"x": np.zeros((2, 3, 4), np.float32)}, opset=opset)["y"], share)


def test_negative_indices_count_from_the_end():
    inputs = {"x": np.float32([1, 2, 3, 4, 5]), "i": ints(-1, -3, 0, -5)}
    got = run("y = Gather(x, i)", inputs)["y"]
    np.testing.assert_array_equal(got, [5, 3, 1, 1])


def test_a_vector_operand():
    inputs = {"a": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "b": np.float32([0, 1, 2, 3])}
    close(run("y = MatMul(a, b)", inputs)["y"], [[14, 38, 62], [86, 110, 134]])


def test_fp16_weights_stored_as_bits_in_int32_data():
    model = model_of("y = Mul(x, w)", inputs := {"x": np.ones(3, np.float16)})
    bits = np.float16([1, -2, 0.5]).view(np.uint16).tolist()
    model.graph.initializer.add(
        name="w", data_type=onnx.TensorProto.FLOAT16, dims=[3], int32_data=bits
    )
    np.testing.assert_array_equal(al.compile(model, device="cpu").run(inputs)["y"], [1, -2, 0.5])


def test_variance_under_a_large_mean():
    inputs = {"x": np.float32([[80000, 80001, 80002, 80003]]), "g": np.ones(4, np.float32)}
    close(run("y = LayerNormalization(x, g)", inputs)["y"], [[-1.3416, -0.44721, 0.44721, 1.3416]])


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_spelled_out_norm_keeps_its_tiny_epsilon_and_its_large_squares(precision):
    body = """m = ReduceMean<axes=[-1]>(x); d = Sub(x, m); s = Mul(d, d)
        v = ReduceMean<axes=[-1]>(s); a = Add(v, e); r = Sqrt(a); y = Div(d, r)"""
    x = np.float32([[1, 1, 1, 1], [-1765, 1765, -1765, 1765]])
    got = run(body, {"x": x}, weights={"e": np.float32(1e-12)}, precision=precision)
    close(got["y"], [[0, 0, 0, 0], [-1, 1, -1, 1]])


def test_integer_division_truncates_and_mod_follows_the_divisor():
    got = run("q = Div(a, b); r = Mod(a, b)", {"a": ints(-7, 7, -1), "b": ints(2, -2, 32)}, "q, r")
    assert (got["q"].tolist(), got["r"].tolist()) == ([-3, -3, 0], [1, -1, 31])


def test_an_uneven_split():
    x = np.arange(10, dtype=np.float32)
    got = run("a, b, c = Split<num_outputs=3>(x)", {"x": x}, "a, b, c", opset=18)
    assert [part.tolist() for part in got.values()] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_nan_passes_through_and_large_values_do_not_overflow(device):
    body = "r = Relu(x); s = Softplus(x); m = ReduceMax<keepdims=0>(x)"
    got = run(body, {"x": np.float32([np.nan, -200, 200])}, "r, s, m", device=device)
    close(got["r"], [np.nan, 0, 200])
    close(got["s"], [np.nan, 0, 200])
    assert np.isnan(got["m"])


@pytest.mark.parametrize("keys", [20, 600])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_a_wholly_masked_row_keeps_the_files_own_answer(masked, keys, device):
    """-inf with the guard gives zeros, the lowest finite value the mean of the values."""
    body = """s = MatMul(q, k); m = Where(keep, zero, low); t = Add(s, m); p = Softmax(t)
        n = IsNaN(p); w = Where(n, zero, p); y = MatMul(w, v)"""
    keep = np.ones((18, keys), bool)
    keep[3], keep[5, :-1] = False, False
    inputs = {
        "q": normal(18, 16) / 4,
        "k": normal(16, keys),
        "v": normal(keys, 16) + 1,
        "keep": keep,
    }
    file = model_of(body, inputs, weights={"zero": np.float32(0), "low": np.float32(masked)})
    model = al.compile(file, precision="fp16", device=device)
    got = model.run(inputs)["y"]
    assert len(model.sources) == 1
    close(got, by_onnxruntime(file, inputs)["y"], 5e-3)
    close(got[3], 0 if masked == -np.inf else inputs["v"].mean(0), 5e-3)


def test_outputs_that_are_inputs_weights_repeats_or_empty():
    body = "a = Identity(x); b = Identity(x); c = Neg(w); d = Slice(x, one, one); e = Shape(x)"
    x, w = normal(3, 2), normal(4)
    got = run(body, {"x": x}, "a, b, c, d, e", {"w": w, "one": ints(1)})
    for name, expected in {"a": x, "b": x, "c": -w, "d": x[1:1], "e": ints(3, 2)}.items():
        np.testing.assert_array_equal(got[name], expected, strict=True)


def test_overhanging_lanes_stay_inside_a_broadcast_input():
    x, weights = normal(2, 2, 3, 1), {"wide": ints(2, 2, 3, 5), "flat": ints(10, 2, 3)}
    got = run("e = Expand(x, wide); y = Reshape(e, flat)", {"x": x}, weights=weights, target="h100")
    np.testing.assert_array_equal(got["y"], x.repeat(5, 3).reshape(10, 2, 3))


@pytest.mark.parametrize(
    "length", ["n = ReduceL2<axes=[-1]>(x)", "s = ReduceSumSquare<axes=[-1]>(x); n = Sqrt(s)"]
)
def test_a_short_sum_of_squares_is_not_stored_in_fp16(length):
    x, w = normal(4, 8) * 200, normal(8, 8)
    got = run(
        f"{length}; m = MatMul(x, w); y = Div(m, n)", {"x": x}, weights={"w": w}, precision="fp16"
    )
    close(got["y"], x @ w / np.linalg.norm(x, axis=1, keepdims=True), 5e-3)


@pytest.mark.parametrize("is_input", [False, True])
def test_masked_scores_that_are_stored_keep_the_lowest_fp32(is_input):
    mask = {"m": np.float32([[0], [np.finfo(np.float32).min], [0], [0]]).repeat(4, 1)}
    inputs = {"q": normal(4, 8), "k": normal(8, 4)} | (mask if is_input else {})
    body = "s = MatMul(q, k); t = Add(s, m); y = Softmax(t)"
    close(run(body, inputs, weights={} if is_input else mask, precision="fp16")["y"][1], 0.25)


@pytest.mark.parametrize("scale", [1e-5, 1e8])
def test_an_operand_is_scaled_into_range_before_it_is_narrowed(scale):
    x, weights = normal(4, 8), {"w": normal(8, 8), "c": np.float32(scale)}
    got = run(
        "s = Mul(x, c); y = MatMul(s, w)", {"x": x / scale}, weights=weights, precision="fp16"
    )
    close(got["y"], x @ weights["w"], 5e-3)


@pytest.mark.parametrize(
    ("body", "inputs", "weights", "expected"),
    [
        (
            "r = Range(a, b, c); y = Add(x, r)",
            {"x": np.zeros(3)},
            {"a": 1e9, "b": 1e9 + 3, "c": 1.0},
            [1e9, 1e9 + 1, 1e9 + 2],
        ),
        ("y = Pad(x, p, v)", {"x": np.ones(2)}, {"p": ints(1, 0), "v": 0.1}, [0.1, 1, 1]),
        (
            "p = Pad(e, n, v); y = Add(x, p)",
            {"x": np.ones(2)},
            {"e": np.ones(0), "n": ints(1, 1), "v": 5.0},
            [6, 6],
        ),
        ("y = Gemm(x, x, c)", {"x": ints(8193)[None]}, {"c": ints(2)}, [[8193**2 + 2]]),
        ("y = ReduceMean(x)", {"x": np.int32([2**30] * 4)}, {}, [2**30]),
        ("y = ReduceL2(x)", {"x": np.int32([50000, 0])}, {}, [50000]),
        ("y = Pow(x, n)", {"x": np.float16([-1, 1])}, {"n": ints(2049)}, [-1, 1]),
        (
            "y = Pow(x, n)",
            {"x": np.int32([3, 7, 10]), "n": np.int32([5, 11, 9])},
            {},
            [243, 7**11, 10**9],
        ),
        ("y = Sign(x)", {"x": np.uint8([0, 200])}, {}, [0, 1]),
        ("y = Sign(x)", {"x": np.uint64([0, 2**63])}, {}, [0, 1]),
        (
            "q = Div(x, z); y = Floor(q)",
            {
                "x": np.arange(1, 2000, dtype=np.float32) * 7,
                "z": np.arange(1, 2000, dtype=np.float32),
            },
            {},
            [7] * 1999,
        ),
        (f"y = Sum({', '.join(['x'] * 400)})", {"x": np.float32([1, 2])}, {}, [400, 800]),
    ],
    ids=range(12),
)
def test_exact_values_stay_exact(body, inputs, weights, expected, device):
    assert run(body, inputs, weights=weights, device=device)["y"].tolist() == expected


def test_attention_passes_nan_on_and_gives_zeros_only_for_a_masked_row():
    inputs = {name: normal(1, 1, 4, 16, seed=seed) for seed, name in enumerate("qkv")}
    inputs["q"][0, 0, 1, 0], inputs["m"] = np.nan, np.arange(4)[:, None].repeat(4, 1) != 2
    y = run("y = Attention(q, k, v, m)", inputs, opset=23)["y"][0, 0]
    assert np.isnan(y).all(1).tolist() == [False, True, False, False]
    assert (y == 0).all(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Gather<axis=3>(x, i)", "an index is out of range"),
        ("y = Flatten<axis=7>(x)", "axis 7 is out of range"),
        ("y = BatchNormalization(x, s, s, s, s)", "cannot reshape"),
        ("y = MaxPool<kernel_shape=[5,5]>(x)", "a window of 5 does not fit"),
    ],
)
def test_invalid_nodes_are_refused(body, message):
    with pytest.raises(al.Error, match=message):
        run(body, {"x": RAMP}, weights={"i": ints(0, 7, 1), "s": np.float32([1, 2, 3])})


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_counts_dilation_in_pools_too(padding):
    x, pads = normal(1, 2, 8), (2, 3) if padding == "SAME_UPPER" else (3, 2)
    window = f'kernel_shape=[3], dilations=[3], strides=[2], auto_pad="{padding}"'
    got = run(f"y = MaxPool<{window}>(x); z = AveragePool<{window}>(x)", {"x": x}, "y, z", opset=19)
    padded = np.pad(x, [(0, 0), (0, 0), pads], constant_values=np.nan)
    taps = np.lib.stride_tricks.sliding_window_view(padded, 7, 2)[:, :, ::2, ::3]
    close(got["y"], np.nanmax(taps, 3))
    close(got["z"], np.nanmean(taps, 3))


@pytest.mark.parametrize("opset", [18, 29])
def test_every_norm_keeps_its_variance_under_a_large_mean(opset):
    body = """a = InstanceNormalization(x, one, zero); c = MeanVarianceNormalization<axes=[2]>(x)
        b = GroupNormalization<num_groups=1>(x, one, zero)"""
    weights = {"one": np.float32([1]), "zero": np.float32([0])}
    got = run(body, {"x": np.float32([[[80000, 80001, 80002, 80003]]])}, "a, b, c", weights, opset)
    for y in got.values():
        close(y.ravel(), [-1.3416, -0.44721, 0.44721, 1.3416])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Selu(x)", [np.nan, -1.7581, 210.14]),
        ("Celu(x)", [np.nan, -1, 200]),
        ("Swish(x)", [np.nan, 0, 200]),
        ("Mish(x)", [np.nan, 0, 200]),
        ("ReduceLogSumExp(x, one)", [np.nan, -200, 200]),
        ("LogCumSumExp(x)", [np.nan] * 3),
    ],
)
def test_other_curves_pass_nan_on_and_do_not_overflow(node, expected):
    got = run(
        f"y = {node}", {"x": np.float32([[np.nan], [-200], [200]])}, "y", {"one": ints(1)}, 29
    )
    close(got["y"].ravel(), expected)


@pytest.mark.parametrize("opset", [11, 13])
def test_a_log_probability_near_zero_keeps_its_digits(opset, device):
    x = np.float32([[0, -20, -np.inf], [3, 3, -30], [1, np.nan, 2]])
    got = run("y = LogSoftmax(x)", {"x": x}, opset=opset, device=device)["y"]
    expected = [[-np.exp(-20), -20, -np.inf], np.array([0, 0, -33]) - np.log(2), [np.nan] * 3]
    np.testing.assert_allclose(got, expected, rtol=1e-5)
