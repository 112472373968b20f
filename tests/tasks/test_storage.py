"""Values that fp16 cannot hold stay wide by themselves, and ordinary ones stay narrow."""

import numpy as np
import pytest

import ansorlite as al
from support.building import program_of
from support.graphs import by_onnxruntime, ints, model_of, normal

X = normal(1, 8, 32)
WEIGHTS = {
    "w": normal(32, 32) / 5,
    "v": normal(32, 32, seed=1) / 5,
    "gain": normal(32),
    "eight": normal(8),
    "ones": np.full((32, 16), 1 / 32, np.float32),
    **{name: np.float32(number) for name, number in {"two": 2, "three": 3, "eps": 1e-6}.items()},
    "zero": np.float32(0),
    "six": np.float32(6),
    "last": ints(-1),
    "groups": ints(1, 2, -1),
    "image": ints(1, 8, 4, -1),
}
#: `h` and `g` are in the hundreds, and come straight from products.
PRODUCTS = "p = MatMul(x, w); h = Add(p, x); g = MatMul(x, v);"
ROOT = "e = Add(m, eps); r = Sqrt(e); y = Div(h, r)"
MEAN = "ReduceMean<axes=[-1]>"
LENGTHS = "a = ReduceL2<axes=[-1]>(h); b = ReduceL2<axes=[-1]>(g);"
NORMS = {
    "pow": f"s = Pow(h, two); m = {MEAN}(s); {ROOT}",
    "mul": f"s = Mul(h, h); m = {MEAN}(s); {ROOT}",
    "sum of squares": f"m = ReduceSumSquare<axes=[-1]>(h); {ROOT}",
    "length": "r = ReduceL2<axes=[-1]>(h); y = Div(h, r)",
    "lp": "y = LpNormalization(h)",
    "cubic": f"a = Abs(h); s = Pow(a, three); m = {MEAN}(s); t = Reciprocal(three);"
    "r = Pow(m, t); y = Div(h, r)",
    "moments": f"s = Mul(h, h); a = {MEAN}(s); b = {MEAN}(h); c = Mul(b, b); m = Sub(a, c); {ROOT}",
    "centred": f"b = {MEAN}(h); c = Sub(h, b); s = Pow(c, two); m = {MEAN}(s); {ROOT}",
    "reciprocal": f"s = Mul(h, h); m = {MEAN}(s); i = Reciprocal(m); r = Sqrt(i); y = Mul(h, r)",
    "two statistics": f"s = Mul(h, h); a = {MEAN}(s); b = ReduceMean<axes=[1]>(s);"
    f"m = Add(a, b); {ROOT}",
    "simplified": "y = SimplifiedLayerNormalization(h, gain)",
    "skip": "y = com.microsoft.SkipLayerNormalization(h, g, gain, gain)",
    "skip rms": "y = com.microsoft.SkipSimplifiedLayerNormalization(h, g, gain)",
    "instance": "y = InstanceNormalization(h, eight, eight)",
    "groups": "t = Reshape(h, groups); n = LpNormalization(t); y = Reshape(n, image)",
    "local response": "t = Reshape(h, image); y = LRN<size=3>(t)",
    "pooled squares": "s = Mul(h, h); m = AveragePool<kernel_shape=[3], pads=[1,1]>(s);" + ROOT,
    "global response": f"a = ReduceL2<axes=[1]>(h); b = {MEAN}(a); n = Div(a, b); y = Mul(h, n)",
    "cosine": f"s = Mul(h, g); d = ReduceSum(s, last); {LENGTHS} n = Mul(a, b); y = Div(d, n)",
    "cosines": f"t = Transpose<perm=[0,2,1]>(g); d = MatMul(h, t); {LENGTHS} n = Mul(a, b);"
    "q = Div(d, n); y = LpNormalization(q)",
    "einsum": f'd = Einsum<equation="bij,bij->bi">(h, h); m = Unsqueeze(d, last); {ROOT}',
    "mean by a product": f"s = Mul(h, h); d = MatMul(s, ones); m = {MEAN}(d); {ROOT}",
    "squared relu": "a = Relu(h); s = Mul(a, a); d = MatMul(s, v); y = LpNormalization(d)",
    "gram": "t = Transpose<perm=[0,2,1]>(h); d = MatMul(t, h); q = MatMul(d, v);"
    "y = LpNormalization(q)",
    "cube": f"s = Pow(h, three); m = {MEAN}(s); c = Sub(s, m); t = Tanh(c); y = Mul(h, t)",
}


def halved(arrays):
    return {k: x.astype(np.float16) if x.dtype == np.float32 else x for k, x in arrays.items()}


def error_of(got, expected):
    return np.linalg.norm(got.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def program_for(body, x=X, weights=WEIGHTS, precision="fp16"):
    return program_of(model_of(body, {"x": x}, weights=weights), precision=precision)


def stored_types(program):
    """Of the intermediate results, and of the weights that are matrices."""
    given = {*program.inputs.values(), *program.outputs.values()}
    inner = (buffer for name, buffer in program.buffers.items() if name not in given)
    return {buffer.dtype for buffer in inner if len(buffer.shape) > 1}


@pytest.mark.parametrize("way", ["fp16", "fp16 file with ranges"])
@pytest.mark.parametrize("name", NORMS)
def test_squares_of_hundreds_do_not_overflow(name, way, device):
    body, inputs = PRODUCTS + NORMS[name], {"x": X * 300}
    file = model_of(body, inputs, weights=WEIGHTS)
    expected = by_onnxruntime(file, inputs)["y"]
    options = {"precision": "fp16"}
    if way != "fp16":
        inputs, options = halved(inputs), {"shapes": {"batch": (1, 2)}}
        file = model_of(body, inputs, weights=halved(WEIGHTS))
        file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        if name in ("groups", "local response"):  # Their shapes name the batch.
            options = {"shapes": {"batch": (1, 1)}}
    assert error_of(al.compile(file, device=device, **options).run(inputs)["y"], expected) < 5e-3


@pytest.mark.parametrize("precision", ["fp16", None])
def test_the_squares_of_a_norm_are_computed_in_its_kernel(precision):
    body = (
        f"p = MatMul(x, w); h = Add(p, x); f = Cast<to=1>(h); s = Mul(f, f); m = {MEAN}(s);"
        "r = Sqrt(m); q = Div(f, r); n = Cast<to=10>(q); d = MatMul(n, v); y = Add(d, h)"
    )
    program = program_for(body, X.astype(np.float16), halved(WEIGHTS), precision)
    assert [call.nodes[0] for call in program.calls] == ["p", "f"]
    assert stored_types(program) == {"float16"}


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(h); a = Mul(h, s); n = Mul(a, g)",
        "a, b = Split<axis=-1>(h); c = Mul(a, b); n = Concat<axis=-1>(c, c)",
        "a = Add(h, three); c = Clip(a, zero, six); n = Mul(h, c)",
        "s = Sin(h); q = Pow(s, two); n = Add(h, q)",
        "a = Mul(h, x); b = Add(a, g); n = Mul(b, x)",
        "n = com.microsoft.FastGelu(h)",
        "t = Reshape(h, image); l = LRN<size=3>(t); s = Shape(h); n = Reshape(l, s)",
        f"a = ReduceL2<axes=[1]>(h); b = {MEAN}(a); q = Div(a, b); n = Mul(h, q)",
    ],
    ids=["swiglu", "split gate", "hardswish", "snake", "masks", "gelu", "lrn", "grn"],
)
def test_gates_and_normalised_values_go_to_the_tensor_cores_in_fp16(body):
    program = program_for(f"{PRODUCTS} {body}; y = MatMul(n, w)")
    assert {call.definition.precision for call in program.calls} == {"fp16"}
    assert not program.widened


def test_a_files_own_cast_to_fp32_is_respected(device):
    body = (
        "p = MatMul(x, w); f = Cast<to=1>(p); h = MatMul(f, large); r = Relu(h);"
        "d = MatMul(r, small); n = Cast<to=10>(d); y = MatMul(n, w)"
    )
    weights = halved(WEIGHTS) | {"large": normal(32, 32) * 1e3, "small": normal(32, 32) / 1e3}
    inputs = halved({"x": X * 100})
    file = model_of(body, inputs, weights=weights)
    got = al.compile(file, precision="fp16", device=device).run(inputs)["y"]
    assert error_of(got, by_onnxruntime(file, inputs)["y"]) < 5e-3
    calls = program_of(file, precision="fp16").calls
    assert [call.definition.precision for call in calls] == ["fp16", None, None, "fp16"]


LAYERS = "h = MatMul(x, a); r = Relu(h); k = MatMul(r, b); n = Tanh(k); y = MatMul(n, w)"
COLUMN = np.arange(32)


@pytest.mark.parametrize(
    ("first", "second", "widened"),
    [
        (1e-8, 1, {"h", "r", "k", "n", "y"}),
        (1e-6, 1e4, {"h", "r", "k"}),
        (1e-30, 1e29, {"h", "r", "k"}),
        (1e6, 1e-7, {"h", "r", "k"}),
        (np.where(COLUMN < 2, 1, 1e-8), np.where(COLUMN < 2, 0, 1e4)[:, None], set("hrkny")),
        (1e-3, 1e2, set()),
        (np.where(COLUMN < 8, 1e-12, 1), 0.1, set()),
        (np.where(normal(32, 32, seed=5) < 0, 1e-9, 1), 0.1, set()),
    ],
    ids=[
        "flushed",
        "subnormal",
        "far out",
        "huge",
        "most channels",
        "small",
        "dead channels",
        "tiny entries",
    ],
)
def test_weights_stay_wide_only_if_rounding_would_spoil_them(first, second, widened, device):
    scales = {"a": first, "b": second}
    weights = WEIGHTS | {k: np.float32(normal(32, 32) / 5 * scale) for k, scale in scales.items()}
    file = model_of(LAYERS, {"x": X}, weights=weights)
    got = al.compile(file, precision="fp16", device=device).run({"x": X})["y"]
    assert error_of(got, by_onnxruntime(file, {"x": X})["y"]) < 5e-3
    program = program_for(LAYERS, weights=weights)
    assert set(program.widened) == widened
    assert widened or stored_types(program) == {"float16"}
    assert not program_for(LAYERS, weights=weights, precision="bf16").widened


def test_an_ordinary_term_ends_what_tiny_weights_widen():
    body = "h = MatMul(x, a); r = Add(h, x); k = MatMul(r, v); y = MatMul(k, w)"
    program = program_for(body, weights=WEIGHTS | {"a": normal(32, 32) * np.float32(1e-8)})
    assert program.widened == {"h": "its weights would underflow in fp16"}
    assert [call.definition.precision for call in program.calls] == ["tf32", "fp16", "fp16"]


@pytest.mark.parametrize("step", ["Mul(h, gains)", "Mul(h, factor)", "Div(h, divisor)"])
def test_a_result_that_a_tiny_factor_would_flush_stays_wide(step, device):
    scales = {"gains": normal(32) / 1e9, "factor": 1e-9, "divisor": 1e9}
    weights = WEIGHTS | {name: np.float32(value) for name, value in scales.items()}
    file = model_of(f"h = MatMul(x, w); s = {step}; y = MatMul(s, v)", {"x": X}, weights=weights)
    got = al.compile(file, precision="fp16", device=device).run({"x": X})["y"]
    assert error_of(got, by_onnxruntime(file, {"x": X})["y"]) < 5e-3


def test_the_length_of_a_large_table_does_not_widen_its_rows():
    body = "e = Gather(table, ids); t = Tanh(e); p = MatMul(t, w); r = MatMul(p, v); y = Add(r, e)"
    weights = {"table": normal(70000, 2), "w": normal(2, 4), "v": normal(4, 2)}
    file = model_of(body, {"ids": ints(1, 2, 3)}, "y", weights)
    assert stored_types(program_of(file, precision="fp16")) == {"float16"}


#: Each gives `a`, angles of up to thousands of radians.
ANGLES = {
    "frequencies for each row": "t = Cast<to=1>(ids); u = Unsqueeze(t, last); a = Mul(u, matrix)",
    "a table of angles": "a = Gather(table, ids)",
    "features of coordinates": "a = MatMul(points, directions)",
    "a running phase": "s = Abs(speeds); a = CumSum(s, zero)",
}


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize("name", ANGLES)
def test_large_angles_are_not_rounded(name, precision, device):
    body = ANGLES[name] + "; s1 = Sin(a); c1 = Cos(a); p = MatMul(s1, w); y = Add(p, c1)"
    weights = {
        "w": WEIGHTS["w"],
        "last": ints(-1),
        "zero": np.int64(0),
        "matrix": normal(20, 32),
        "table": normal(3000, 32) * 1000,
        "directions": normal(3, 32) * 30,
    }
    every = {
        "ids": np.arange(2000, 2020),
        "points": normal(20, 3) * 30,
        "speeds": normal(20, 32) * 100,
    }
    inputs = {key: x for key, x in every.items() if key in body}
    file = model_of(body, inputs, "y", {key: x for key, x in weights.items() if key in body})
    got = al.compile(file, precision=precision, device=device).run(inputs)["y"]
    assert error_of(got, by_onnxruntime(file, inputs)["y"]) < 5e-3


def test_the_sine_of_a_layer_leaves_it_narrow():
    body = "h = MatMul(x, w); s = Sin(h); r = Add(s, h); g = MatMul(r, v); y = Sin(g)"
    assert stored_types(program_for(body)) == {"float16"}
