"""Convolutions with very few filters, and those of an input with many channels."""

import pytest

from ansorlite.frontend.operators import few_filters, windows
from support.building import program_of
from support.graphs import agrees, model_of, normal


@pytest.mark.parametrize(
    ("sides", "window", "attributes"),
    [((6, 7), (3, 3), "<pads=[1,1,1,1]>"), ((6, 7), (2, 3), ""), ((20,), (7,), "<pads=[5,1]>")],
)
def test_few_filters_load_the_image_once(sides, window, attributes, monkeypatch):
    monkeypatch.setattr(few_filters, "_MANY_TERMS", 1)
    inputs = {"x": normal(2, 64, *sides)}
    weights = {"w": normal(3, 64, *window) / 20, "b": normal(3)}
    body = f"c = Conv{attributes}(x, w, b); y = Tanh(c)"
    agrees(body, inputs, weights=weights)
    first, _ = program_of(model_of(body, inputs, weights=weights)).calls
    assert first.definition.outputs[0].shape in ((2, 32, 6, 7), (2, 24, 6, 7), (2, 20, 24))


@pytest.mark.parametrize("body", ["y = Conv<pads=[1,1]>(x, w)", "t = Tanh(x); y = Conv(t, w)"])
def test_a_wide_input_is_turned_channels_last(body, monkeypatch):
    monkeypatch.setattr(windows, "_MANY_TERMS", 1)
    inputs, weights = {"x": normal(2, 40, 11)}, {"w": normal(32, 40, 3)}
    agrees(body, inputs, weights=weights)
    _, last = program_of(model_of(body, inputs, weights=weights), precision="fp16").calls
    assert (last.definition.inputs[0].shape, last.definition.inputs[0].dtype) == (
        (2, 11, 40),
        "float16",
    )
