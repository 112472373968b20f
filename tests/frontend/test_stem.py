"""Wide windows over large images of few channels, which are stored padded and channels-last."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import ansorlite as al
from ansorlite.frontend.operators import stem
from support.building import program_of
from support.graphs import agrees, model_of, normal

#: Channels, the window, and the other attributes.
CASES = {
    "ResNet": (3, (7, 7), "strides=[2,2], pads=[3,3,3,3]"),
    "AlexNet": (4, (11, 11), "strides=[4,4], pads=[2,2,2,2]"),
    "uneven": (4, (5, 6), "strides=[1,2], pads=[0,4,3,1]"),
    "unpadded": (3, (8, 8), "strides=[3,2]"),
    "unit strides": (7, (3, 4), 'auto_pad="SAME_UPPER"'),
}


@pytest.mark.parametrize("name", CASES)
def test_a_line_of_a_window_is_a_run_of_memory(name, monkeypatch):
    monkeypatch.setattr(stem, "_MANY_TERMS", 1)
    channels, window, attributes = CASES[name]
    inputs = {"x": normal(2, channels, 19, 22)}
    weights = {"w": normal(5, channels, *window), "b": normal(5)}
    body = f"t = Tanh(x); y = Conv<{attributes}>(t, w, b)"
    agrees(body, inputs, weights=weights)
    first, _ = program_of(model_of(body, inputs, weights=weights)).calls
    assert first.definition.outputs[0].rank == 2


@pytest.mark.parametrize(("batch", "launches"), [(1, 1), (8, 2)])
def test_only_a_large_image_pays_for_the_launch(batch, launches):
    body = f"y = Conv<{CASES['ResNet'][2]}>(x, w)"
    file = model_of(body, {"x": normal(batch, 3, 224, 224)}, weights={"w": normal(64, 3, 7, 7)})
    assert len(program_of(file, precision="fp16").calls) == launches


def test_a_nan_reaches_only_the_windows_that_hold_it(monkeypatch):
    monkeypatch.setattr(stem, "_MANY_TERMS", 1)
    x, w = normal(1, 3, 20, 24), normal(5, 3, 7, 7)
    x[0, 1, 9, 12] = np.nan
    file = model_of(f"y = Conv<{CASES['ResNet'][2]}>(x, w)", {"x": x}, weights={"w": w})
    assert len(program_of(file).calls) == 2
    expected = F.conv2d(torch.from_numpy(x), torch.from_numpy(w), stride=2, padding=3)
    np.testing.assert_allclose(al.compile(file, device="cpu")(x), expected, atol=1e-4)
