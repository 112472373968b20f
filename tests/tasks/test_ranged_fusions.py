"""A batch with a range gets the fusions and rewrites that a fixed one has."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.frontend.operators import few_filters, image_norms, stem
from ansorlite.measure.bench import Bench
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from ansorlite.tasks import masks, prologue_kinds
from support.building import program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

PADS, MOST = "pads=[1,1,1,1]", 5
#: Each has its inputs' shapes after the batch, its nodes and its weights' shapes.
NETWORKS = {
    "narrow MLP": (
        {"x": [24, 16]},
        "n = LayerNormalization(x, g); h = MatMul(n, u); r = Relu(h); y = MatMul(r, d)",
        {"g": [16], "u": [16, 72], "d": [72, 16]},
    ),
    "map before a product": (
        {"x": [8, 5, 5]},
        f"c = Conv<{PADS}>(x, w); t = Tanh(c); a = Conv(t, u); b = Conv(c, v); y = Mul(a, b)",
        {"w": [16, 8, 3, 3], "u": [24, 16, 1, 1], "v": [24, 16, 1, 1]},
    ),
    "inverted residual": (
        {"x": [8, 9, 10]},
        f"c = Conv(x, u); r = Relu(c); y = Conv<group=40, {PADS}, strides=[2,2]>(r, w)",
        {"u": [40, 8, 1, 1], "w": [40, 1, 3, 3]},
    ),
    "stem": (
        {"x": [3, 20, 22]},
        "y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w)",
        {"w": [16, 3, 7, 7]},
    ),
    "few filters": ({"x": [64, 6, 7]}, f"y = Conv<{PADS}>(x, w)", {"w": [3, 64, 3, 3]}),
    "group norm": (
        {"x": [3, 16, 16]},
        f"h = Conv(x, u); a = Conv<{PADS}>(h, w); y = GroupNormalization<num_groups=2>(a, g, g)",
        {"u": [32, 3, 1, 1], "w": [128, 32, 3, 3], "g": [128]},
    ),
    "padding mask": (
        {"x": [2, 20, 16], "k": [2, 16, 260], "v": [2, 260, 16], "mask": [1, 1, 260]},
        """f = Cast<to=1>(mask); bias = Log(f); s = MatMul(x, k); t = Add(s, bias)
        p = Softmax(t); y = MatMul(p, v)""",
        {},
    ),
}


@pytest.fixture(autouse=True)
def _small_sizes_too(monkeypatch):
    monkeypatch.setattr(prologue_kinds, "_MANY_ROWS", 1)
    monkeypatch.setattr(prologue_kinds, "_LARGE_IMAGE", 1)
    monkeypatch.setattr(stem, "_MANY_TERMS", 1)
    monkeypatch.setattr(few_filters, "_MANY_TERMS", 1)
    monkeypatch.setattr(image_norms, "_FILLING", 1)
    monkeypatch.setattr(masks, "_MANY_SCORES", 1)


def inputs_of(name, batch):
    inputs = {x: normal(batch, *shape) for x, shape in NETWORKS[name][0].items()}
    return {
        x: (value > -1).astype(np.int64) if x == "mask" else value for x, value in inputs.items()
    }


def file_of(name):
    _, body, weights = NETWORKS[name]
    weights = {w: normal(*shape) / 4 for w, shape in weights.items()}
    file = model_of(body, inputs_of(name, 1), weights=weights, opset=21)
    for x in file.graph.input:
        x.type.tensor_type.shape.dim[0].dim_param = "batch"
    return file


@pytest.mark.parametrize("name", NETWORKS)
def test_a_range_has_the_launches_of_its_highest_size(name, device):
    file, options = file_of(name), {"precision": "fp16", "shapes": {"batch": (1, MOST)}}
    ranged, fixed = (
        program_of(file, **options),
        program_of(file, inputs_of(name, MOST), precision="fp16"),
    )
    assert len(ranged.at({"batch": 3}).calls) == len(fixed.calls)
    target = machine_for("cpu", "h100").target
    for own, other in zip(ranged.at({"batch": MOST}).calls, fixed.calls, strict=True):
        space = Space(own.definition, target, chained=True)
        assert space.sketches[0] == Space(other.definition, target, chained=True).sketches[0]
        bench = Bench(own.definition, open_device("cpu"))
        assert bench.check_sample(space.candidate().spec, tiles=2) is None
    model = al.compile(file, inputs=inputs_of(name, 2), device=device, **options)
    for batch in 1, MOST:
        inputs = inputs_of(name, batch)
        assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 3e-3


def test_images_are_bucketed_by_their_pixels_and_each_bucket_passes_its_check():
    body = f"""h = Conv<{PADS}, strides=[2,2]>(x, u); a = Conv<{PADS}>(h, w); b = Conv(h, v)
    j = Concat<axis=1>(a, b); c = Conv<{PADS}>(j, t); e = Resize(c, , two); y = Add(e, x)"""
    weights = {"u": normal(16, 8, 3, 3), "w": normal(16, 16, 3, 3), "v": normal(8, 16, 1, 1)}
    weights = {name: w / 9 for name, w in (weights | {"t": normal(8, 24, 3, 3)}).items()}
    weights["two"] = np.array([1, 1, 2, 2], np.float32)
    file = model_of(body, {"x": [1, 8, "height", "width"]}, weights=weights)
    options = {"precision": "fp16", "shapes": {"height": (6, 90), "width": (6, 74)}}
    program, target = program_of(file, **options), machine_for("cpu", "h100").target
    for call in program.at({"height": 50, "width": 46}).calls[:4]:
        assert call.bucket[0][1] == 25 * 23
        spec = Space(call.definition, target, chained=True).candidate().spec
        assert Bench(call.definition, open_device("cpu")).check_sample(spec, tiles=2) is None
    model = al.compile(file, device="cpu", **options)
    for sides in (6, 74), (50, 46):
        inputs = {"x": normal(1, 8, *sides)}
        assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 3e-3
