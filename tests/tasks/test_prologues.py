"""Fusions that need no measurement, and pieces of a concatenation that share a task."""

from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from ansorlite.tasks import prologue_kinds
from support.building import program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

ROWS = {"x": normal(8192, 16)}
MLP = "h = MatMul(x, up); r = Relu(h); m = MatMul(r, down); y = Add(m, x)"
NORMED = "n = LayerNormalization(x, gain); " + MLP.replace("(x, up)", "(n, up)")
LAYERS = {"up": normal(16, 72) / 4, "down": normal(72, 16) / 8, "gain": normal(16)}
IMAGE = {"x": normal(2, 8, 5, 5)}


def dense_block(layers):
    """Each layer normalises all the channels so far, and adds eight."""
    lines, weights = ["p0 = Conv(x, first)"], {"first": normal(16, 8, 1, 1) / 3}
    for n in range(layers):
        width, pieces = 16 + 8 * n, ", ".join(f"p{k}" for k in range(n + 1))
        lines += (
            f"j{n} = Concat<axis=1>({pieces})",
            f"b{n} = BatchNormalization(j{n}, g{n}, s{n}, m{n}, v{n}); r{n} = Relu(b{n})",
            f"c{n} = Conv(r{n}, u{n}); p{n + 1} = Conv<pads=[1,1,1,1]>(c{n}, w{n})",
        )
        weights |= {f"g{n}": normal(width), f"s{n}": normal(width, seed=1)}
        weights |= {f"m{n}": normal(width, seed=2), f"v{n}": 1 + normal(width, seed=3) ** 2}
        weights |= {f"u{n}": normal(24, width, 1, 1) / 6, f"w{n}": normal(8, 24, 3, 3, seed=n) / 15}
    pieces = ", ".join(f"p{k}" for k in range(layers + 1))
    lines.append(f"all = Concat<axis=1>({pieces}); y = Tanh(all)")
    return model_of(";".join(lines), IMAGE, weights=weights)


def error_of(model, file, inputs):
    return relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"])


def test_a_dense_layer_is_two_launches_and_its_windows_are_one_task(device, tmp_path):
    program = program_of(file := dense_block(5), precision="fp16")
    assert len(program.calls) == 2 + 2 * 5
    assert max(program.weights.values()) == 5
    al.compile(file, precision="fp16", device=device).save(tmp_path / "net.ansor")
    assert error_of(al.load(tmp_path / "net.ansor", device=device), file, IMAGE) < 3e-3


@pytest.mark.parametrize("body", [MLP, NORMED])
def test_a_narrow_mlp_is_one_launch(body, device):
    file = model_of(body, ROWS, weights=LAYERS)
    model = al.compile(file, precision="fp16", device=device)
    assert len(model.sources) == 1
    assert error_of(model, file, ROWS) < 2e-3


@pytest.mark.parametrize(("rows", "precision"), [(64, "fp16"), (8192, "fp32"), (8192, "tf32")])
def test_few_rows_and_wide_types_keep_two_launches(rows, precision):
    file = model_of(MLP, {"x": normal(rows, 16)}, weights=LAYERS)
    assert len(program_of(file, precision=precision).calls) == 2


def inverted_residual(stride, side=9):
    inputs = {"x": normal(2, 8, side, side + 1)}
    weights = {"u": normal(40, 8, 1, 1) / 3, "b": normal(40), "taps": normal(40, 1, 3, 3)}
    window = f"<group=40, pads=[1,1,1,1], strides=[{stride},{stride}]>"
    body = f"c = Conv(x, u, b); r = Relu(c); y = Conv{window}(r, taps, b)"
    return model_of(body, inputs, weights=weights), inputs


def test_a_strided_window_computes_a_widened_image_itself(device, monkeypatch):
    monkeypatch.setattr(prologue_kinds, "_LARGE_IMAGE", 1)
    file, inputs = inverted_residual(2, 20)
    model = al.compile(file, precision="fp16", device=device)
    assert len(model.sources) == 1
    assert error_of(model, file, inputs) < 2e-3
    assert len(program_of(inverted_residual(1, 20)[0], precision="fp16").calls) == 2


def test_no_call_is_part_of_two_offers():
    weights = {"up": normal(144, 288), "down": normal(288, 144)}
    body = "s = Softmax(x); " + MLP.replace("(x, up)", "(s, up)")
    program = program_of(
        model_of(body, {"x": normal(8192, 144)}, weights=weights), precision="fp16"
    )
    assert [(list(x.calls), x.dropped) for x in program.alternatives] == [([2], {1})]


def test_a_hidden_layer_that_overflows_is_still_widened(device):
    layers = LAYERS | {"up": LAYERS["up"] * 100, "down": LAYERS["down"] / 100}
    file, inputs = model_of(MLP, ROWS, weights=layers), {"x": ROWS["x"] * 1000}
    model = al.compile(file, inputs=inputs, precision="fp16", device=device)
    assert error_of(model, file, inputs) < 2e-3


def test_a_batch_norm_with_a_far_mean_cancels_no_digits(device):
    x = 1e5 + normal(2, 3, 4, 4)
    weights = {"g": normal(3), "s": normal(3, seed=1), "m": np.full(3, 1e5, np.float32)}
    weights["v"] = np.ones(3, np.float32)
    file = model_of("y = BatchNormalization<epsilon=0.0>(x, g, s, m, v)", {"x": x}, weights=weights)
    expected = (x.astype(float) - 1e5) * weights["g"][:, None, None] + weights["s"][:, None, None]
    assert relative_error(al.compile(file, device=device)(x), expected) < 1e-6


def test_random_schedules_of_these_tasks_are_right():
    weights = {"up": normal(96, 200), "down": normal(200, 96), "gain": normal(96)}
    wider = model_of(NORMED, {"x": normal(8192, 96)}, weights=weights)
    chain = program_of(wider, precision="fp16").calls
    layer = program_of(dense_block(5), precision="fp16").calls[3:5]
    for call in *chain, *layer:
        space = Space(call.definition, machine_for("cpu", "h100").target, chained=True)
        bench, random = Bench(space.definition, open_device("cpu")), Random(0)
        for spec in (space.sample(random).spec for _ in range(4)):
            assert bench.check_sample(spec, tiles=3) is None, spec.source
