"""A GroupNorm's first statistics, stored by the epilogue of the product before it."""

from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.frontend.operators import image_norms
from ansorlite.measure.bench import Bench
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from support.building import program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

PADS = "<pads=[1,1,1,1]>"
UP = 'Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
#: The image's sides, its channels, and what makes it.
PRODUCERS = {
    "window": ((2, 16, 16), 128, f"a = Conv{PADS}(h, w, b)"),
    "few channels": ((1, 32, 16), 72, f"a = Conv{PADS}(h, w, b)"),
    "shortcut": ((1, 8, 32), 128, f"c = Conv{PADS}(h, w, b); d = Conv(h, v); a = Add(c, d)"),
    "upsampled": ((1, 8, 16), 128, f"e = {UP}(h, , s); a = Conv{PADS}(e, w, b)"),
}


@pytest.fixture(autouse=True)
def _small_images_too(monkeypatch):
    monkeypatch.setattr(image_norms, "_FILLING", 1)


def network(name, mean=0.0, gain=1.0):
    (batch, *sides), width, producer = PRODUCERS[name]
    inputs = {"x": normal(batch, 3, *sides)}
    weights = {"u": normal(32, 3, 1, 1), "w": gain * normal(width, 32, 3, 3) / 30}
    weights |= {"v": normal(width, 32, 1, 1) / 9, "b": np.full(width, mean, np.float32)}
    weights |= {"g": normal(width), "s": np.array([1, 1, 2, 2], np.float32)}
    body = f"h = Conv(x, u); {producer}; y = GroupNormalization<num_groups=2>(a, g, g)"
    return model_of(body, inputs, weights=weights, opset=21), inputs


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_statistics_have_no_launch(name, device):
    file, inputs = network(name)
    model = al.compile(file, precision="fp16", device=device)
    assert len(model.sources) == 4
    assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 2e-3


@pytest.mark.parametrize(("mean", "gain", "limit"), [(40.0, 1.0, 1e-2), (300.1, 0.0, 1e-6)])
def test_a_large_mean_cancels_no_digits(mean, gain, limit, device):
    file, inputs = network("window", mean, gain)
    got = al.compile(file, precision="fp16", device=device).run(inputs)["y"]
    centred = network("window", 0.0, gain)[0]
    assert relative_error(got, by_onnxruntime(centred, inputs)["y"]) < limit


def test_wide_types_keep_the_launch():
    assert len(program_of(network("window")[0], precision="tf32").calls) == 5


@pytest.mark.parametrize("name", PRODUCERS)
def test_random_schedules_are_right(name):
    definition = program_of(network(name)[0], precision="fp16").calls[1].definition
    space = Space(definition, machine_for("cpu", "h100").target, chained=True)
    bench, random = Bench(definition, open_device("cpu")), Random(0)
    for spec in (space.sample(random).spec for _ in range(2)):
        assert bench.check_sample(spec, tiles=2) is None, spec.source


def test_a_mean_inside_a_variance_counts_once_among_the_operations():
    definition = program_of(network("window")[0], precision="fp16").calls[1].definition
    product = 2 * (2 * 16 * 16 * 128) * (32 * 3 * 3)
    assert product < definition.flops < 1.05 * product
