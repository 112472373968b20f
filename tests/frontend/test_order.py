"""Scans, sorts and scatters, on both sides of the length at which their algorithm changes."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.frontend import passes
from support.graphs import agrees, integers, ints, model_of, normal, run


@pytest.fixture(autouse=True)
def short_rows_are_sorted_in_passes(monkeypatch):
    monkeypatch.setattr(passes, "MOST_PAIRS", 0)


@pytest.mark.parametrize("length", [7, 700])
@pytest.mark.parametrize("how", ["", "<exclusive=1, reverse=1>"])
def test_cumulative_sums(length, how):
    inputs = {"x": normal(2, length, 3), "n": integers(-(2**40), 2**40, 1, length)}
    body = f"y = CumSum{how}(x, axis); z = CumSum{how}(n, axis)"
    agrees(body, inputs, "y, z", {"axis": np.int64(1)}, tolerance=1e-4)


def test_partial_sums_are_not_narrowed_and_an_infinity_does_not_reach_back():
    x = np.float32([*[1] * 3000, np.inf])
    got = run("y = CumSum(x, axis)", {"x": x}, weights={"axis": np.int64(0)}, precision="fp16")
    np.testing.assert_array_equal(got["y"], x.cumsum())


@pytest.mark.parametrize(("length", "k"), [(9, 1), (9, 9), (300, 300), (1100, 17), (1300, 300)])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_the_earlier_of_equals(length, k, largest):
    x = integers(0, length // 2, 2, length, 2, dtype=np.float32)
    agrees(f"y, i = TopK<axis=1, largest={largest}>(x, k)", {"x": x}, "y, i", {"k": ints(k)})


@pytest.mark.parametrize("length", [6, 300])
def test_nan_sorts_as_the_largest_value(length):
    x = normal(length)
    x[[1, 4]], x[2] = np.nan, np.inf
    got = run("y, i = TopK(x, k); a = ArgMax(x)", {"x": x}, "i, a", {"k": ints(length)})
    assert got["i"][:3].tolist() == [1, 4, 2]
    assert sorted(got["i"]) == list(range(length))
    assert got["a"].tolist() == [1]


def test_the_passes_of_a_long_sort_share_one_kernel():
    file = model_of("y, i = TopK(x, k)", {"x": [1, 150_000]}, "y, i", {"k": ints(3000)})
    tasks = al.extract_tasks(file)
    assert len(tasks) <= 5
    assert max(task.weight for task in tasks) == 18 * 19 // 2


@pytest.mark.parametrize(("length", "k"), [(8400, 300), (24_000, 300), (200_000, 1000)])
def test_a_detectors_best_boxes_need_no_full_sort(length, k):
    file = model_of("y, i = TopK(x, k)", {"x": [1, length]}, "y, i", {"k": ints(k)})
    assert sum(task.weight for task in al.extract_tasks(file)) <= 15


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_place_of_a_maximum_is_that_of_the_values_that_were_computed(precision):
    inputs = {"a": normal(5, 40), "b": normal(40, 300)}
    body = "p = MatMul(a, b); y = ArgMax<axis=1, keepdims=0>(p)"
    got = run(body, inputs, "y, p", precision=precision)
    np.testing.assert_array_equal(got["y"], got["p"].argmax(1))


def test_the_maximum_of_a_long_row_is_not_narrowed_before_it_is_looked_for():
    x = normal(1, 70_000)
    assert run("y = ArgMax<axis=1>(x)", {"x": x}, precision="fp16")["y"].item() == x.argmax()


def test_places_that_nothing_reads_cost_a_pool_nothing():
    def keys(outputs):
        body = f"r = Relu(x); {outputs} = MaxPool<kernel_shape=[2]>(r)"
        return [task.key for task in al.extract_tasks(model_of(body, {"x": [1, 2, 8]}))]

    assert keys("y, i") == keys("y")


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("count", [5, 400])
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatters_with_repeated_and_negative_indices(reduction, count, known):
    indices = {"i": integers(-6, 6, count, 2), "j": integers(-7, 7, 4, count, 2)}
    inputs = {"x": normal(6, 7, 3), "u": normal(count, 3), "v": normal(4, count, 2)}
    body = f"""y = ScatterND<reduction="{reduction}">(x, i, u)
        z = ScatterElements<axis=1, reduction="{reduction}">(x, j, v)"""
    x, join = inputs["x"], {"none": lambda _, b: b, "add": np.add, "max": np.maximum}[reduction]
    y, z = x.copy(), x.copy()
    for place, update in zip(map(tuple, indices["i"]), inputs["u"], strict=True):
        y[place] = join(y[place], update)
    for (a, b, c), place in np.ndenumerate(indices["j"]):
        z[a, place, c] = join(z[a, place, c], inputs["v"][a, b, c])
    given, weights = (inputs, indices) if known else (inputs | indices, {})
    agrees(body, given, "y, z", weights, 18, expected={"y": y, "z": z})


def test_an_update_counts_from_the_end_and_must_lie_inside():
    inputs = {"x": np.float32([1, 2, 3]), "i": ints(-3, 1)[:, None], "u": np.float32([7, 9])}
    assert run("y = ScatterND(x, i, u)", inputs)["y"].tolist() == [7, 9, 3]
    with pytest.raises(al.Error, match="ScatterND node 'y' was given an index outside"):
        run("y = ScatterND(x, i, u)", inputs | {"i": ints(-4, 1)[:, None]})


@pytest.mark.parametrize("order", [0, 1])
def test_a_pool_gives_the_places_of_its_maxima_across_batches_and_channels(order):
    window = f"kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], storage_order={order}"
    agrees(
        f"y, i = MaxPool<{window}>(x)", {"x": integers(0, 5, 2, 3, 7, 5, dtype=np.float32)}, "y, i"
    )
