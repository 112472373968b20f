"""Which pixels Resize takes, and how many, against onnxruntime and PyTorch."""

from random import Random

import numpy as np
import pytest
import torch

import ansorlite as al
from support.graphs import agrees, by_onnxruntime, ints, model_of, normal, run

SCALES = [1 / 3, 2 / 3, 0.8, 1.1, 4 / 3, 1.6, 0.3, 0.6, 0.7, 0.9, 1.2, 2.3, 1 / 6, 10 / 3, 3, 0.5]
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
DRAWS = 12


def ramp(length):
    return np.arange(length, dtype=np.float32).reshape(1, 1, length)


def same_pixels(nodes, opset):
    """Each node is its text, a length and its weights. It resizes a constant: no kernel runs."""
    lines, weights = [], {}
    for number, (text, length, own) in enumerate(nodes):
        lines.append(f"y# = {text}".replace("#", str(number)))
        weights |= {f"{name}{number}": value for name, value in (own | {"x": ramp(length)}).items()}
    outputs = [f"y{number}" for number in range(len(nodes))]
    lines.append(f"y = Concat<axis=2>({', '.join(outputs)})")
    file = model_of(";".join(lines), {}, "y", weights, opset)
    got = al.compile(file, device="cpu").run({})
    np.testing.assert_array_equal(got["y"], by_onnxruntime(file, {})["y"], strict=True)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nearest_pixels_are_onnxruntimes(transform, rounding):
    random, nodes = Random(transform + rounding), []
    how = f'coordinate_transformation_mode="{transform}", nearest_mode="{rounding}"'
    for _ in range(DRAWS):
        length = random.choice([10, 14, 30, 60, 224, random.randrange(10, 700)])
        start, end = random.choice([(0, 1), (0.2, 1), (0.1, 0.7), (-0.2, 1.3)])
        region = {"r": np.float32([0, 0, start, 1, 1, end])}
        scales = {"s": np.float32([1, 1, random.choice(SCALES)])}
        sizes = {"s": ints(1, 1, length + random.choice([-1, 1]) * random.randrange(1, length))}
        nodes.append((f"Resize<{how}>(x#, r#, s#)", length, region | scales))
        nodes.append((f'Resize<{how}>(x#, r#, "", s#)', length, region | sizes))
    if transform == "tf_crop_and_resize":  # onnxruntime does not crop if the size stays.
        nodes = [node for node in nodes if int(node[1] * node[2]["s"][2]) != node[1]]
    same_pixels(nodes, 19)


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_nearest_pixels_before_opset_11(operator, opset):
    scales = [scale for scale in SCALES if scale > 1 or operator == "Resize"]
    text = f"{operator}(x#, s#)"
    same_pixels([(text, n, {"s": np.float32([1, 1, s])}) for s in scales for n in (10, 60)], opset)


@pytest.mark.parametrize("scale", [1 / 3, 2 / 3, 0.8, 1.1, 4 / 3, 1.6, 0.7, 0.9])
def test_nearest_pixels_and_their_number_are_pytorchs(scale):
    x = normal(1, 2, 10, 60)
    wanted = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=scale).numpy()
    body = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", s)'
    weights = {"s": np.float32([1, 1, scale, scale])}
    np.testing.assert_array_equal(run(body, {"x": x}, weights=weights)["y"], wanted, strict=True)


@pytest.mark.parametrize("scales", [(1.05, 1.05), (2, 1.05), (0.5, 1.05), (0.7, 0.9)])
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('Resize<mode="linear">(x, "", s)', 19),
        ('Resize<mode="cubic">(x, "", s)', 19),
        ('Resize(x, "", s)', 19),
        ('Resize<mode="linear">(x, s)', 10),
    ],
)
def test_a_scale_counts_unless_the_whole_shape_stays(node, opset, scales):
    weights = {"s": np.float32([1, 1, *scales])}
    agrees(f"y = {node}", {"x": normal(1, 2, 10, 19)}, weights=weights, opset=opset)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio(policy):
    body = f'y = Resize<axes=[2,3], keep_aspect_ratio_policy="{policy}">(x, "", "", s)'
    agrees(body, {"x": normal(1, 1, 30, 45)}, weights={"s": ints(21, 20)}, opset=19)


@pytest.mark.parametrize(
    ("scale", "message"),
    [(0, "positive"), (-1, "positive"), (np.nan, "positive"), (1e9, "over the limit")],
)
def test_a_senseless_scale_is_refused(scale, message):
    with pytest.raises(al.Error, match=message):
        run('y = Resize(x, "", s)', {"x": ramp(9)}, weights={"s": np.float32([1, 1, scale])})
