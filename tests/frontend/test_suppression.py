"""Non-maximum suppression on more boxes than one block, one word or one pass of rounds holds."""

import numpy as np
import pytest

import ansorlite as al
from support.graphs import by_onnxruntime, integers, ints, model_of


def crowd(batch, classes, count):
    corners = integers(0, 30, batch, count, 2)
    boxes = np.concatenate([corners, corners + integers(4, 12, batch, count, 2, seed=1)], 2)
    scores = integers(0, 50, batch, classes, count) / 50  # With ties.
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def assert_right(feeds, shapes, *floor, device="cpu"):
    weights = {"most": ints(40), "overlap": np.float32([0.3]), "floor": np.float32(floor)}
    body = f"y = NonMaxSuppression(boxes, scores, most, overlap{', floor' * len(floor)})"
    ranged = {"boxes": ["batch", "count", 4], "scores": ["batch", 3, "count"]}
    file = model_of(body, ranged if shapes else feeds[0], weights=weights)
    model = al.compile(file, shapes=shapes, device=device)
    for inputs in feeds:
        np.testing.assert_array_equal(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"])


def test_many_boxes_keep_their_clashes_as_bits(device):
    assert_right([crowd(1, 1, 530)], None, device=device)


def test_each_image_and_class_has_its_own_candidates():
    shapes = {"batch": (1, 2), "count": (1, 300)}
    assert_right([crowd(2, 3, 290), crowd(1, 3, 1)], shapes, 0.85)


@pytest.mark.parametrize("count", [7, 40])
def test_a_chain_of_boxes_takes_as_many_rounds_as_it_needs(count):
    left = np.arange(count, dtype=np.float32)
    boxes = np.stack([left * 0, left, left * 0 + 1, left + 2], 1)
    assert_right([{"boxes": boxes[None], "scores": -left[None, None]}], None)


def test_no_score_is_too_low_or_too_high_and_none_may_pass(device):
    feeds = [crowd(1, 2, 70) for _ in range(2)]
    feeds[0]["scores"][0, 0, :3] = np.inf, -np.inf, np.nan
    feeds[1]["scores"][:] = -np.inf
    assert_right(feeds, None, -np.inf, device=device)
