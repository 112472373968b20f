"""Quantized files give onnxruntime's answers, or NumPy's, and stay narrow while they do."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ansorlite as al
from ansorlite.compiler.network import open_network
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.inspection.verify import examine
from ansorlite.ir import dtypes
from ansorlite.measure.onnx_oracles import isolate_node, opinions_on
from benchmarks import decoders, quantizers
from support import quantized
from support.building import program_of
from support.graphs import (
    agrees,
    by_onnxruntime,
    integers,
    launches_of,
    model_of,
    normal,
    relative_error,
    run,
)
from support.quantized import FP8, IMAGE, TOKENS, pack, packed_weights


def stored_types(model):
    return [launch.definition.outputs[0].dtype for launch in launches_of(model)]


def weight_bytes(model):
    return sum(x.nbytes for x in model.executable.packages[0].plan.constants.values())


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")]
)
def test_a_residual_network_keeps_its_activations_in_bytes(form, activations):
    file = quantized.residual_network(form, activations)
    model = al.compile(file, device="cpu", precision="fp16")
    assert relative_error(model(IMAGE["x"]), by_onnxruntime(file, IMAGE)["y"]) < 0.02
    assert [dtypes.ITEMSIZE[kind] for kind in stored_types(model)] == [1] * 7 + [4]
    assert sum("out_dtype=tl.int32" in source for source in model.sources) == 5


@pytest.mark.parametrize(
    "make",
    [
        quantized.static_encoder,
        lambda: quantized.static_encoder("QOperator"),
        quantized.dynamic_encoder,
        lambda: quantized.dynamic_encoder("QUInt8", per_channel=True),
    ],
)
def test_an_encoder_layer_multiplies_integers(make):
    model = al.compile(file := make(), device="cpu")
    assert relative_error(model(TOKENS["x"]), by_onnxruntime(file, TOKENS)["y"]) < 0.01
    assert any("out_dtype=tl.int32" in source for source in model.sources)


def test_what_is_quantized_dynamically_is_stored_in_the_networks_precision():
    model = al.compile(file := quantized.dynamic_encoder(), device="cpu", precision="fp16")
    assert relative_error(model(TOKENS["x"]), by_onnxruntime(file, TOKENS)["y"]) < 0.02
    *inner, _ = (launch.definition.outputs[0] for launch in launches_of(model))
    assert {y.dtype for y in inner if y.size > 2} - {"int8"} == {"float16"}


def dynamic_product(rows, depth, columns, gain=1.0):
    body = """h = Softmax(x); g = Mul(h, gain); q, s, z = DynamicQuantizeLinear(g)
        i = MatMulInteger(q, w, z); f = Cast<to=1>(i); y = Mul(f, s)"""
    weights = {"w": integers(-60, 60, depth, columns, dtype=np.int8), "gain": np.float32(gain)}
    inputs = {"x": normal(rows, depth)}
    return model_of(body, inputs, weights=weights), inputs


@pytest.mark.parametrize("gain", [1e7, 1e-7])
def test_samples_keep_it_in_fp32_where_fp16_cannot_hold_it(gain):
    file, inputs = dynamic_product(8, 32, 16, gain)
    got = al.compile(file, inputs=inputs, device="cpu", precision="fp16").run(inputs)["y"]
    assert relative_error(got / gain, by_onnxruntime(file, inputs)["y"] / gain) < 0.01


@pytest.mark.parametrize(
    ("depth", "columns", "launches"), [(256, 256, 3), (256, 2048, 4), (1024, 128, 4)]
)
def test_a_narrow_product_quantizes_its_own_short_rows(depth, columns, launches):
    file, inputs = dynamic_product(640, depth, columns)
    model = al.compile(file, device="cpu", precision="fp16")
    assert len(launches_of(model)) == launches
    assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 0.01


def test_layers_that_differ_only_in_their_scales_share_a_task():
    layer = "q{0} = QuantizeLinear(h{0}, s{0}, z{0}); d{0} = DequantizeLinear(q{0}, s{0}, z{0});"
    layer += "v{0} = DequantizeLinear(w{0}, s{0}); h{1} = MatMul(d{0}, v{0});"
    weights = {f"s{n}": np.float32(0.01 * (n + 1)) for n in range(5)}
    weights |= {f"z{n}": np.int8(n + 1) for n in range(5)}
    weights |= {f"w{n}": integers(-9, 9, 32, 32, dtype=np.int8, seed=n) for n in range(5)}
    body = "".join(layer.format(n, n + 1) for n in range(5))
    program = program_of(model_of(body, {"h0": [16, 32]}, "h5", weights))
    assert max(program.weights.values()) >= 3


@pytest.mark.parametrize(
    ("window", "taps"),
    [
        ("pads=[1, 1, 1, 1]", (3, 3)),
        ("pads=[3, 0, 1, 2], strides=[2, 1]", (5, 3)),
        ("pads=[2, 2, 2, 2], dilations=[2, 2], group=2", (3, 3)),
        ("pads=[1, 2, 0, 1]", (1, 1)),
        ("pads=[4, 4, 4, 4], group=8", (9, 9)),
    ],
)
@pytest.mark.parametrize("weight_zero", [0, 7])
def test_padding_counts_as_the_zero_point(window, taps, weight_zero):
    group = int(window.partition("group=")[2] or 1)
    inputs = {"x": integers(0, 256, 2, 8, 6, 7, dtype=np.uint8)}
    weights = {"w": integers(0, 256, 8, 8 // group, *taps, dtype=np.uint8)}
    weights |= {"p": np.uint8(201), "q": np.uint8(128 + weight_zero)}
    agrees(f"y = ConvInteger<{window}>(x, w, p, q)", inputs, weights=weights)


def test_borders_follow_the_image_over_a_range_of_sizes():
    weights = {"w": integers(0, 256, 4, 4, 3, 3, dtype=np.uint8), "p": np.uint8(77)}
    body = "y = ConvInteger<pads=[1, 1, 1, 1], strides=[2, 1]>(x, w, p)"
    file = model_of(body, {"x": np.zeros((1, 4, 2, 2), np.uint8)}, weights=weights)
    for dim, name in zip(file.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dim.dim_param = name
    model = al.compile(file, shapes={"h": (1, 9), "w": (1, 9)}, device="cpu")
    for size in (1, 1), (2, 9), (7, 4), (8, 8):
        x = integers(0, 256, 1, 4, *size, dtype=np.uint8)
        np.testing.assert_array_equal(model(x), by_onnxruntime(file, {"x": x})["y"])


def test_zero_points_may_be_inputs_and_differ_by_row():
    a, b = integers(0, 256, 20, 70, dtype=np.uint8), integers(-128, 128, 70, 24, dtype=np.int8)
    p, q = integers(0, 256, 20, dtype=np.uint8), integers(-128, 128, 24, dtype=np.int8)
    expected = (a.astype(np.int32) - p[:, None]) @ (b.astype(np.int32) - q)
    agrees(
        "y = MatMulInteger(a, b, p, q)", {"a": a, "b": b, "p": p, "q": q}, expected={"y": expected}
    )


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.uint8(131), np.uint8(0), np.int16(9)])
def test_ties_go_to_even_whatever_the_zero_point(zero):
    x = np.array([*np.arange(-300, 300) * 1.5, np.inf, -np.inf, 1e30, np.nan], np.float32)
    low, high = dtypes.limits(zero.dtype.name)
    expected = np.clip(np.nan_to_num(np.rint(x / 3) + zero, nan=low), low, high).astype(zero.dtype)
    weights = {"s": np.float32(3), "z": zero}
    agrees("y = QuantizeLinear(x, s, z)", {"x": x}, "y", weights, 21, {"y": expected})


def test_a_transposed_convolution_of_quantized_operands():
    inputs = {"x": integers(-128, 128, 1, 8, 5, 5, dtype=np.int8)}
    weights = {
        "w": integers(-128, 128, 8, 4, 4, 4, dtype=np.int8),
        "s": np.float32(0.01),
        "z": np.int8(5),
    }
    body = """a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, s)
        y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(a, b)"""
    agrees(body, inputs, weights=weights)


_PARAMETERS = {
    "s": np.float32(0.031),
    "z": np.uint8(120),
    "t": np.float32(0.0173),
    "u": np.uint8(99),
}


@pytest.mark.parametrize(
    "node",
    [
        "QLinearMul(x, s, z, x, t, u, s, u)",
        "QLinearSigmoid(x, s, z, t, u)",
        "QLinearLeakyRelu<alpha=0.13>(x, s, z, t, u)",
        "QLinearConcat<axis=1>(t, u, x, s, z, x, t, u)",
        "QLinearAveragePool<kernel_shape=[3, 3], channels_last=1>(x, s, z, t, u)",
        "QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, u)",
    ],
)
def test_onnxruntimes_own_operators(node):
    inputs = {"x": integers(0, 256, 2, 5, 5, 8, dtype=np.uint8)}
    file = model_of(f"y = com.microsoft.{node}", inputs, weights=_PARAMETERS)
    got, expected = al.compile(file, device="cpu")(inputs["x"]), by_onnxruntime(file, inputs)["y"]
    assert got.dtype == np.uint8
    assert np.abs(got.astype(int) - expected).max() <= 1
    assert np.mean(got != expected) < 0.01


def test_the_fused_form_of_dynamic_quantization():
    weights = {"w": integers(0, 256, 64, 24, dtype=np.uint8), "s": 1e-3 + normal(24) ** 2 / 100}
    weights |= {"z": integers(100, 150, 24, dtype=np.uint8), "b": normal(24)}
    agrees("y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)", TOKENS, weights=weights)


@pytest.mark.parametrize(
    ("bits", "block", "depth"), [(4, 32, 128), (4, 16, 40), (8, 64, 100), (2, 128, 256)]
)
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("rows", [1, 19])
def test_packed_products(bits, block, depth, zeros, rows):
    packed, scales, steps = packed_weights(24, depth, bits, block)
    origins = np.full(scales.shape, 1 << (bits - 1))
    weights = {"w": packed, "s": scales, "b": normal(24)}
    if zeros == "packed":
        origins = integers(0, 1 << bits, *scales.shape)
        weights["z"] = pack(origins, bits)
    elif zeros == "float":
        origins = weights["z"] = normal(*scales.shape) + 3
    matrix = (steps - origins.repeat(block, 1)[:, :depth]) * scales.repeat(block, 1)[:, :depth]
    x, sizes = normal(rows, depth), f"K={depth}, N=24, bits={bits}, block_size={block}"
    body = (
        f'y = com.microsoft.MatMulNBits<{sizes}>(x, w, s, {"z" if zeros else chr(34) * 2}, "", b)'
    )
    expected = {"y": (x @ matrix.T + weights["b"]).astype(np.float32)}
    model = agrees(body, {"x": x}, weights=weights, expected=expected)
    assert len(launches_of(model)) == 1
    assert weight_bytes(model) <= packed.nbytes + 2 * scales.nbytes + 96


def test_an_accuracy_level_does_not_fail_the_comparison():
    packed, scales, _ = packed_weights(24, 64)
    body = "y = com.microsoft.MatMulNBits<K=64, N=24, block_size=32, accuracy_level={}>(x, w, s)"
    exact = by_onnxruntime(
        model_of(body.format(0), TOKENS, weights={"w": packed, "s": scales}), TOKENS
    )
    got = run(body.format(4), TOKENS, weights={"w": packed, "s": scales})
    assert relative_error(got["y"], exact["y"]) < 1e-5
    file = model_of(body.format(4), TOKENS, weights={"w": packed, "s": scales})
    assert examine(open_network(file, TOKENS), pipeline_for("cpu", None, None)).agrees


@pytest.mark.parametrize(
    ("attributes", "groups", "cause"),
    [
        ("weight_prepacked=1", "", "weight_prepacked"),
        ("bits=3", "", "3 bits"),
        ("bits=4", ', "", g', "g_idx"),
        ("bits=8", "", "does not hold 24 by 64"),
    ],
)
def test_a_packing_that_cannot_be_read_is_refused_by_name(attributes, groups, cause):
    packed, scales, _ = packed_weights(24, 64)
    weights = {"w": packed, "s": scales, "g": np.arange(64, dtype=np.int32) % 2}
    body = (
        f"y = com.microsoft.MatMulNBits<K=64, N=24, block_size=32, {attributes}>(x, w, s{groups})"
    )
    with pytest.raises(al.Error, match=cause):
        run(body, TOKENS, weights=weights)


def test_scales_of_another_shape_are_refused():
    packed, scales, _ = packed_weights(24, 64)
    body = "y = com.microsoft.MatMulNBits<K=64, N=24, block_size=32>(x, w, s)"
    with pytest.raises(al.Error, match="not 24 rows of 2 scales"):
        run(body, TOKENS, weights={"w": packed, "s": scales.T})
    weights = {"w": np.ones((25, 64), ml_dtypes.int4), "s": scales}
    body = "y = com.microsoft.GatherBlockQuantized<block_size=32>(w, ids, s)"
    with pytest.raises(al.Error, match="does not fit"):
        run(body, {"ids": integers(0, 25, 3)}, weights=weights, opset=21)


def test_blocks_in_order_pass_the_comparison_with_their_zero_points():
    (packed, scales, steps), origins = packed_weights(24, 64), integers(0, 16, 24, 2)
    weights = {"w": packed, "s": scales, "z": pack(origins, 4)}
    weights["g"] = np.arange(64, dtype=np.int32) // 32
    body = "y = com.microsoft.MatMulNBits<K=64, N=24, block_size=32>(x, w, s, z, g)"
    model = al.compile(model_of(body, TOKENS, weights=weights), inputs=TOKENS, device="cpu")
    matrix = (steps - origins.repeat(32, 1)) * scales.repeat(32, 1)
    assert relative_error(model(TOKENS["x"]), TOKENS["x"] @ matrix.T) < 1e-5


def test_onnxruntimes_own_quantizing_to_4_bits_has_a_reference_alone():
    body = "y = com.microsoft.QuantizeLinear(x, s, z)"
    values = {"x": normal(40), "s": np.array(0.2, np.float32), "z": np.array(7, ml_dtypes.uint4)}
    whole = model_of(body, values)
    got = next(opinions_on(*isolate_node(whole, whole.graph.node[0], values))).outputs["y"]
    wanted = (np.rint(values["x"] / values["s"]) + 7).clip(0, 15)
    np.testing.assert_array_equal(got.astype(np.float32), wanted)


@pytest.mark.parametrize("kind", ["int4", "uint4", "bytes"])
def test_a_packed_embedding(kind):
    steps, scales = integers(0, 16, 50, 64), 0.1 + normal(50, 2) ** 2
    tables = {"int4": (steps - 8).astype(ml_dtypes.int4), "uint4": steps.astype(ml_dtypes.uint4)}
    table = tables.get(kind, pack(steps, 4))
    body = "y = com.microsoft.GatherBlockQuantized<block_size=32>(w, ids, s)"
    model = agrees(
        body, {"ids": integers(-50, 50, 2, 7)}, weights={"w": table, "s": scales}, opset=21
    )
    assert weight_bytes(model) == 50 * 32 + scales.nbytes


@pytest.mark.parametrize("kind", ["int4", "uint4", "int8", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("how", "shape"), [("axis=1", ()), ("axis=1", (24,)), ("axis=0, block_size=16", (4, 24))]
)
def test_weights_behind_dequantize_stay_narrow(kind, how, shape):
    (low, high), dtype = map(int, dtypes.limits(kind)), dtypes.to_numpy(kind)
    weights = {"w": integers(low, high + 1, 64, 24).astype(np.float32).astype(dtype)}
    weights["s"] = ((1 + normal(*shape) ** 2) / high).astype(np.float32)
    weights["z"] = (integers(0, 5, *shape) * ("int" in kind)).astype(np.float32).astype(dtype)
    body = f"v = DequantizeLinear<{how}>(w, s, z); y = MatMul(x, v)"
    for inputs in TOKENS, {"x": normal(1, 64)}:
        (y,) = ReferenceEvaluator(model_of(body, inputs, "y", weights, 21)).run(None, inputs)
        model = agrees(body, inputs, "y", weights, 21, {"y": y}, tolerance=1e-4)
        bits = 4 if kind.endswith("4") else 8
        assert weight_bytes(model) <= 64 * 24 * bits // 8 + 5 * weights["s"].size


@pytest.mark.parametrize(
    ("kind", "size", "shape"),
    [("int4", 1e-8, (4, 24)), ("int8", 1e6, (4, 24)), ("uint16", 1, ()), ("int32", 1e-8, ())],
)
def test_steps_and_scales_beyond_fp16s_range_keep_their_digits(kind, size, shape):
    low, high = map(int, dtypes.limits(kind))
    steps = integers(low, high + 1, 64, 24)
    steps[0, 0], scales = high, np.float32((1 + normal(*shape) ** 2) * size / high)
    weights = {"w": steps.astype(dtypes.to_numpy(kind)), "s": np.asarray(scales)}
    body = f"v = DequantizeLinear<axis=0, block_size={16 * bool(shape)}>(w, s); y = MatMul(x, v)"
    file = model_of(body, TOKENS, "y", weights, 21)
    got = al.compile(file, precision="fp16", device="cpu").run(TOKENS)
    assert relative_error(got["y"] / size, by_onnxruntime(file, TOKENS)["y"] / size) < 1e-3


def test_a_convolution_reads_its_weights_as_bytes():
    weights = {"w": integers(-128, 128, 8, 3, 3, 3, dtype=np.int8), "s": 0.01 + normal(8) ** 2 / 99}
    body = "v = DequantizeLinear<axis=0>(w, s); y = Conv<pads=[1, 1, 1, 1]>(x, v)"
    assert weight_bytes(agrees(body, IMAGE, weights=weights)) == 8 * 27 + 8 * 4


@pytest.mark.parametrize("target", ["h100", "a100"])
def test_fp8_products_run_with_and_without_fp8_hardware(target):
    file, inputs = quantized.requantized_product(20, 40, 96, FP8, (0, 0))
    model = al.compile(file, device="cpu", target=target)
    (expected,) = ReferenceEvaluator(file).run(None, inputs)
    assert np.mean(model(inputs["x"]).view(np.uint8) != expected.view(np.uint8)) < 0.005
    assert ("max_num_imprecise_acc" in model.sources[0]) == (target == "h100")


@pytest.mark.parametrize("kind", dtypes.FLOAT8)
def test_every_8_bit_float_is_read_and_rounded_to_without_hardware(kind):
    dtype, number = dtypes.to_numpy(kind), 17 + list(dtypes.FLOAT8).index(kind)
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    ordered = np.sort(values[np.isfinite(values)])
    ties = (ordered[1:] + ordered[:-1]) / 2
    x = np.concatenate(
        [values, ties, ties * 1.001, ties * 0.999, [1e9, -np.inf, 1e-30]], dtype=np.float32
    )
    body = f"y = Cast<to=1>(codes); z = Cast<to={number}, saturate=0>(x)"
    got = run(body, {"codes": codes, "x": x}, "y, z", opset=21, target="a100")
    np.testing.assert_array_equal(got["y"], values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            got["z"].astype(np.float32), x.astype(dtype).astype(np.float32)
        )


def test_narrow_weights_stay_narrow_in_a_saved_model(tmp_path):
    for file, inputs in (
        quantized.packed_product(3, 256, 512),
        quantized.requantized_product(3, 256, 256, FP8, (0, 0)),
    ):
        model = al.compile(file, device="cpu")
        model.save(path := tmp_path / "model.ansor")
        assert path.stat().st_size < 1.3 * 256 * 256 + 8192
        loaded = al.load(path, device="cpu")
        assert loaded(inputs["x"]).tobytes() == model(inputs["x"]).tobytes()


def test_an_input_of_4_bits_is_refused_by_its_type():
    with pytest.raises(al.Error, match="int4 is supported only for weights"):
        run("y = Cast<to=1>(x)", {"x": np.zeros(4, ml_dtypes.int4)}, opset=21)


def test_a_4_bit_decoder_has_the_launches_and_the_state_of_a_float_one(tmp_path):
    floats, packed = tmp_path / "floats.onnx", tmp_path / "packed.onnx"
    decoders.export(decoders.seeded_model("tiny", "cpu", num_hidden_layers=1).float(), floats)
    quantizers.quantize_to_4_bits(floats, packed)
    options = {"shapes": {"batch": 1, "sequence": (1, 20), "past": (0, 24)}, "state": "auto"}
    programs = [program_of(x, precision="fp16", **options) for x in (floats, packed)]
    for count in 1, 4, 20:
        plain, narrow = (x.mix_at({"sequence": count, "past": 3}).total() for x in programs)
        assert narrow == plain
    plain, narrow = (sum(w.nbytes for w in x.constants.values()) for x in programs)
    assert narrow < 0.3 * plain
    session = al.compile(packed, device="cpu", precision="fp16", **options).session()
    past = {f"past_key_values.0.{x}": np.zeros((1, 2, 0, 16), np.float32) for x in ("key", "value")}
    for start, end in (0, 18), (18, 21), (21, 22):
        inputs = {"input_ids": integers(0, 128, 1, end - start)}
        inputs |= {
            "position_ids": np.arange(start, end)[None],
            "attention_mask": np.ones((1, end), int),
        }
        logits, *present = by_onnxruntime(onnx.load(packed), inputs | past).values()
        past = dict(zip(past, present, strict=True))
        assert relative_error(session.run(inputs)["logits"], logits) < 5e-3


@pytest.mark.parametrize("weight_zero", [128, 120])
def test_a_large_image_is_stored_as_bytes_and_padded_with_its_zero_point(weight_zero):
    inputs = {"x": integers(0, 256, 1, 3, 340, 340, dtype=np.uint8)}
    weights = {"w": integers(0, 256, 16, 3, 7, 7, dtype=np.uint8)}
    weights |= {"p": np.uint8(201), "q": np.uint8(weight_zero)}
    body = "y = ConvInteger<pads=[3, 3, 3, 3], strides=[2, 2]>(x, w, p, q)"
    model = al.compile(file := model_of(body, inputs, weights=weights), device="cpu")
    np.testing.assert_array_equal(model(inputs["x"]), by_onnxruntime(file, inputs)["y"])
    assert stored_types(model)[0] == "int8"
    assert launches_of(model)[-1].label.endswith("over 224")


def test_a_recurrent_layer_takes_quantized_weights():
    weights = {
        name: integers(-128, 128, 1, 64, 16, dtype=np.int8, seed=n) for n, name in enumerate("wr")
    }
    body = """a = DequantizeLinear(w, s); b = DequantizeLinear(r, s); q = QuantizeLinear(x, t, z)
        d = DequantizeLinear(q, t, z); y = LSTM<hidden_size=16>(d, a, b)"""
    weights |= {"s": np.float32(0.002), "t": np.float32(0.03), "z": np.int8(3)}
    assert len(launches_of(agrees(body, {"x": normal(12, 2, 16)}, weights=weights))) < 8


def test_a_loop_may_quantize_its_state():
    step = """g (float[4, 32] h, float[4, 32] item) => (float[4, 32] next) {
        q = QuantizeLinear(h, t, z); d = DequantizeLinear(q, t, z); v = DequantizeLinear(w, s)
        p = MatMul(d, v); next = Add(p, item) }"""
    weights = {"w": integers(-128, 128, 32, 32, dtype=np.int8), "s": np.float32(0.001)}
    weights |= {"t": np.float32(0.05), "z": np.int8(3)}
    inputs = {"start": normal(4, 32), "x": normal(10, 4, 32)}
    file = model_of(f"y = Scan<num_scan_inputs=1, body={step}>(start, x)", inputs, weights=weights)
    got = al.compile(file, device="cpu", inputs=inputs).run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 0.01


@pytest.mark.parametrize(
    "layer",
    [
        "u = Resize(a, , twice); v = Conv<pads=[1, 1, 1, 1]>(u, b)",
        "p = Pad(a, pads); v = Conv(p, b)",
        "c = Concat<axis=2>(a, a); v = Conv<group=1, strides=[2, 2]>(c, b)",
        "m = AveragePool<kernel_shape=[2, 2]>(a); v = Add(m, m)",
        "v = Mul(b, b)",
    ],
)
def test_other_operators_between_quantized_tensors(layer):
    inputs = {"x": integers(0, 256, 1, 16, 6, 6, dtype=np.uint8)}
    weights = {"w": integers(-128, 128, 2, 16, 3, 3, dtype=np.int8), "s": np.float32(0.01)}
    weights |= {"z": np.uint8(99), "twice": np.array([1, 1, 2, 2], np.float32)}
    weights |= {"pads": np.array([0, 0, 1, 2, 0, 0, 2, 1])}
    body = f"a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, s); {layer}; y = Relu(v)"
    agrees(body, inputs, "y, b", weights)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("dtype", "zeros"), [(np.int8, (3, -128)), (FP8, (0, 0))])
def test_quantized_attention_stores_no_scores(dtype, zeros, precision):
    file, inputs = quantized.quantized_attention(dtype=dtype, zeros=zeros)
    model = al.compile(file, device="cpu", precision=precision, target="h100")
    (expected,) = ReferenceEvaluator(file).run(None, inputs)
    assert np.mean(~np.isclose(model.run(inputs)["y"], expected, 1e-5, 1e-6)) < 0.03
    assert all(x.definition.outputs[0].size < 2 * 40 * 72 for x in launches_of(model))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_an_encoder_layers_attention_is_one_launch(form):
    labels = [call.label for call in program_of(quantized.static_encoder(form)).calls]
    assert len(labels) <= 7, labels
    assert any("Softmax" in label and "MatMul" in label for label in labels)


@pytest.mark.parametrize("zero", [0, 5, -128])
def test_scales_that_are_powers_of_two_give_exact_ties(zero):
    inputs = {"x": integers(-20, 20, 32, 32, dtype=np.int8)}
    weights = {"w": integers(-3, 4, 32, 32, dtype=np.int8), "z": np.int8(zero)}
    weights |= {"s": np.float32(0.25), "t": np.float32(0.5)}
    body = """a = DequantizeLinear(x, s); b = DequantizeLinear(w, s); p = MatMul(a, b)
        q = QuantizeLinear(p, s, z); d = DequantizeLinear(q, s, z); e = Add(d, a)
        y = QuantizeLinear(e, t, z)"""
    agrees(body, inputs, weights=weights)


@pytest.mark.parametrize(("scale", "zero", "divides"), [(0.3, 7, 0), (0.31, 7, 1), (0.3, 8, 1)])
def test_quantizing_again_by_the_same_scale_costs_nothing(scale, zero, divides):
    weights = {"s": np.float32(0.3), "z": np.uint8(7), "t": np.float32(scale), "u": np.uint8(zero)}
    body = "a = DequantizeLinear(x, s, z); b = Transpose(a); c = QuantizeLinear(b, s, z);"
    body += "d = DequantizeLinear(c, s, z); y = QuantizeLinear(d, t, u)"
    inputs = {"x": integers(0, 256, 16, 20, dtype=np.uint8)}
    (source,) = agrees(body, inputs, weights=weights).sources
    assert source.count("div_rn") <= 1 + divides


def test_16_bit_activations_cost_no_launch_for_each_layer():
    wide = program_of(quantized.residual_network("QDQ", "QInt16"))
    assert len(wide.calls) <= len(program_of(quantized.residual_network()).calls)


def test_interpolated_bytes_are_truncated():
    inputs, weights = (
        {"x": integers(0, 256, 1, 2, 5, 6, dtype=np.uint8)},
        np.array([1, 1, 2, 4], "f"),
    )
    agrees('y = Resize<mode="linear">(x, , twice)', inputs, weights={"twice": weights})


@pytest.mark.parametrize(("kind", "depth"), [(0, 64), (1, 64), (1, 25)])
def test_a_product_with_a_codebook(kind, depth):
    weights = {"w": integers(0, 256, 12 * depth, dtype=np.uint8)}
    weights["s"] = 0.1 + normal(-(-24 * depth // 32)) ** 2 / 9
    body = (
        f"y = com.microsoft.MatMulBnb4<K={depth}, N=24, block_size=32, quant_type={kind}>(x, w, s)"
    )
    model = agrees(body, {"x": normal(3, depth)}, weights=weights)
    assert weight_bytes(model) <= sum(x.nbytes for x in weights.values()) + 64


def test_the_quantized_forms_of_an_optimized_encoder():
    inputs = {"ids": integers(0, 20, 2, 7, dtype=np.int32)}
    inputs["mask"] = (np.arange(7) < [[7], [4]]).astype(np.int32)
    shapes = {"words": (20, 32), "places": (7, 32), "gain": (32,), "shift": (32,), "w": (32, 96)}
    weights = {
        name: integers(0, 256, *x, dtype=np.uint8, seed=len(name)) for name, x in shapes.items()
    }
    weights |= {"s": np.float32(0.004), "z": np.uint8(121), "bias": normal(96)}
    body = """e, ends = com.microsoft.QEmbedLayerNormalization(
            ids, "", words, places, "", gain, shift, mask, s, s, "", s, s, z, z, "", z, z)
        q, t, u = DynamicQuantizeLinear(e)
        y = com.microsoft.QAttention<num_heads=2>(q, w, bias, t, s, ends, u, z)"""
    agrees(body, inputs, "y, e", weights, tolerance=1e-4)


@pytest.mark.parametrize("columns", [(), (64,)])
def test_a_dynamically_quantized_lstm_has_exact_states(columns):
    w, r = (integers(-127, 128, 2, depth, 64, dtype=np.int8) for depth in (12, 16))
    scale, zero = (1 + normal(2, *columns) ** 2) / 400, integers(-5, 5, 2, *columns, dtype=np.int8)
    zero *= not columns  # onnxruntime allows no other for a column.
    inputs, options = {"x": normal(5, 3, 12)}, '<hidden_size=16, direction="bidirectional">'
    real = [(x - zero.reshape(2, 1, -1).astype("f")) * scale.reshape(2, 1, -1) for x in (w, r)]
    floats = {name: x.swapaxes(1, 2) for name, x in zip("wr", real, strict=True)}
    expected = by_onnxruntime(
        model_of(f"y = LSTM{options}(x, w, r)", inputs, weights=floats), inputs
    )
    body = (
        f'y = com.microsoft.DynamicQuantizeLSTM{options}(x, w, r, "", "", "", "", "", s, z, s, z)'
    )
    file = model_of(body, inputs, weights={"w": w, "r": r, "s": scale, "z": zero})
    got = al.compile(file, device="cpu", inputs=inputs).run(inputs)["y"]
    assert relative_error(got, expected["y"]) < 1e-5
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 0.05


def test_producers_quantize_the_pieces_of_a_concatenation():
    inputs = {"x": integers(-128, 128, 1, 16, 6, 6, dtype=np.int8)}
    weights = {"s": np.float32(0.0213), "t": np.float32(0.171), "z": np.int8(-9)}
    weights |= {"w": integers(-99, 99, 16, 16, 1, 1, dtype=np.int8), "r": np.float32(0.0031)}
    weights["v"] = integers(-99, 99, 16, 16, 3, 3, dtype=np.int8)
    body = """a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, r); c = DequantizeLinear(v, r)
        d = Conv(a, b); e = Conv<pads=[1, 1, 1, 1]>(a, c); f = Concat<axis=1>(d, e)
        y = QuantizeLinear(f, t, z)"""
    assert stored_types(agrees(body, inputs, weights=weights)) == ["int8", "int8"]


def test_a_transposed_convolutions_zero_point_needs_no_table_of_places():
    inputs = {"x": integers(-128, 128, 1, 16, 20, 20, dtype=np.int8)}
    weights = {"w": integers(-128, 128, 16, 8, 2, 2, dtype=np.int8), "z": np.int8(-128)}
    weights |= {"s": np.float32(0.0113), "t": np.float32(0.0971)}
    body = """a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, s)
        y = ConvTranspose<strides=[2, 2]>(a, b)"""
    assert weight_bytes(agrees(body, inputs, weights=weights)) < 2 * weights["w"].size


@pytest.mark.parametrize("zero", [0, 127, 131])
def test_a_quantized_table_with_one_zero_point_runs_with_open_dimensions(zero):
    weights = {"w": np.arange(256, dtype=np.uint8).reshape(32, 8)}
    weights |= {"s": np.float32(0.1), "z": np.uint8(zero)}
    feed = {"x": np.int64([1, 30])}
    file = model_of("g = Gather(w, x); y = DequantizeLinear(g, s, z)", feed, weights=weights)
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    got = al.compile(file, device="cpu").run(feed)["y"]
    np.testing.assert_allclose(got, (weights["w"][feed["x"]] - np.float32(zero)) * 0.1, 1e-6)


@pytest.mark.parametrize("window", ["kernel_shape=[2,2]", "kernel_shape=[3,3], pads=[1,1,1,1]"])
@pytest.mark.parametrize("counts_padding", [0, 1])
def test_a_quantized_pool_counts_an_overhang_as_onnxruntime_does(window, counts_padding):
    feed = {"x": np.full((1, 2, 5, 6), 108, np.uint8)}
    options = f"{window}, strides=[2, 2], ceil_mode=1, count_include_pad={counts_padding}"
    body = f"y = com.microsoft.QLinearAveragePool<{options}>(x, s, z, s, z)"
    file = model_of(body, feed, weights={"s": np.float32(1), "z": np.uint8(0)})
    got = al.compile(file, device="cpu").run(feed)["y"]
    np.testing.assert_array_equal(got, by_onnxruntime(file, feed)["y"], strict=True)
