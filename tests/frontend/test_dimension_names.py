"""A dimension that is named as a sum stands for what the graph needs."""

import pytest

import ansorlite as al
from support.graphs import by_onnxruntime, model_of, normal, relative_error

RANGES = {"batch": (1, 4), "source": (1, 4), "new": (1, 4), "past": (0, 8)}
ALL_NEW = "keys = Concat<axis=1>(cache, x); y = Mul(keys, mask)"
ONE_NEW = "top = ReduceMax<axes=[1]>(x); keys = Concat<axis=1>(cache, top); y = Mul(keys, mask)"


def decoder(body, name="past + 1"):
    lengths = {"encoded": "source", "x": "new", "cache": "past", "mask": name}
    return model_of(body, {x: ["batch", length, 4] for x, length in lengths.items()})


def feed(new, past, mask=None):
    lengths = {"encoded": 2, "x": new, "cache": past, "mask": mask or past + new}
    return {x: normal(2, length, 4, seed=len(x)) for x, length in lengths.items()}


def sizes(new, past):
    return {"batch": 2, "source": 2, "new": new, "past": past}


def task_keys(file, **options):
    return [task.key for task in al.extract_tasks(file, **options)]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"inputs": feed(3, 2)}, [(3, 2)]),
        ({"shapes": sizes(3, 2)}, [(3, 2)]),
        ({"shapes": sizes(3, 0)}, [(3, 0)]),
        ({"shapes": sizes(3, 2), "inputs": feed(3, 2)}, [(3, 2)]),
        ({"shapes": RANGES}, [(3, 0), (1, 5)]),
        ({"shapes": RANGES | {"past + 1": (1, 12)}}, [(4, 8), (1, 5)]),
        ({"shapes": RANGES, "inputs": feed(2, 3)}, [(4, 1)]),
        ({"shapes": {"new": (1, 4)}, "inputs": feed(1, 2)}, [(3, 2), (1, 2)]),
    ],
)
def test_the_number_in_a_name_may_stand_for_all_the_new_tokens(options, steps, tmp_path):
    file = decoder(ALL_NEW)
    al.compile(file, device="cpu", **options).save(tmp_path / "net.ansor")
    model = al.load(tmp_path / "net.ansor", device="cpu")
    for given in (feed(*step) for step in steps):
        assert relative_error(model.run(given)["y"], by_onnxruntime(file, given)["y"]) < 1e-6


@pytest.mark.parametrize("body", [ONE_NEW, "y = Relu(mask)"])
@pytest.mark.parametrize("shapes", [RANGES, sizes(3, 2)])
def test_a_name_that_the_graph_allows_is_kept(body, shapes):
    file, given = decoder(body), feed(3, 2, mask=3)
    model = al.compile(file, shapes=shapes, device="cpu")
    assert relative_error(model.run(given)["y"], by_onnxruntime(file, given)["y"]) < 1e-6
    with pytest.raises(al.Error, match="'mask' must have the shape"):
        model.run(feed(3, 2))


def test_a_misnamed_dimension_gives_the_tasks_of_the_true_name():
    true, false = decoder(ALL_NEW, "past + new"), decoder(ALL_NEW)
    assert task_keys(false, shapes=RANGES) == task_keys(true, shapes=RANGES)


def test_sizes_that_conflict_are_refused():
    with pytest.raises(al.Error, match=r"'mask' is 9 in the sample, but past \+ 1 is 3, .* is 5"):
        task_keys(decoder(ALL_NEW), shapes=RANGES, inputs=feed(3, 2, mask=9))
    with pytest.raises(al.Error, match=r"Mul.*\[2, 5, 4\], \[2, 9, 4\] do not broadcast"):
        task_keys(decoder(ALL_NEW), shapes=sizes(3, 2), inputs=feed(3, 2, mask=9))
    twice = decoder("keys = Concat<axis=1>(cache, x, x); y = Mul(keys, mask)")
    with pytest.raises(al.Error, match=r"Mul.*do not broadcast"):
        task_keys(twice, shapes=RANGES | {"past": (1, 8)})


@pytest.mark.parametrize("inputs", [None, feed(3, 5)])
def test_a_dimension_without_a_range_is_found_to_be_a_sum(inputs):
    true, plain = decoder(ALL_NEW, "past + new"), decoder(ALL_NEW, "total")
    assert task_keys(plain, shapes=RANGES, inputs=inputs) == task_keys(true, shapes=RANGES)


def test_a_sum_that_the_graph_leaves_free_keeps_its_own_range():
    file, given = decoder("y = Relu(mask)"), feed(3, 2, mask=7)
    model = al.compile(file, inputs=feed(3, 2), shapes={"past + 1": (1, 9)}, device="cpu")
    assert relative_error(model.run(given)["y"], by_onnxruntime(file, given)["y"]) < 1e-6


def test_a_total_that_the_graph_leaves_free_has_room_for_the_past_and_the_new():
    file = decoder("y = Relu(mask)", "total_length")
    model = al.compile(file, shapes=RANGES, device="cpu")
    assert len(model.executable.packages) == 1
    given = feed(4, 8)
    assert relative_error(model.run(given)["y"], by_onnxruntime(file, given)["y"]) < 1e-6
