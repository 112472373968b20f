"""Shapes, counts and control flow that depend on the values of inputs."""

import numpy as np
import pytest
import torch

import ansorlite as al
from support.graphs import agrees, by_onnxruntime, integers, ints, launches_of, model_of, normal


def test_a_shape_that_is_an_input_is_compiled_for_once_for_each_value():
    x = normal(2, 6)
    model = al.compile(
        model_of("r = Reshape(x, s); y = Neg(r)", {"x": x, "s": ints(3, 4)}), device="cpu"
    )
    sizes = []
    for shape, data in ((3, 4), x), ((4, 3), x), ((3, 4), 2 * x):
        np.testing.assert_array_equal(model(data, ints(*shape)), -data.reshape(shape))
        sizes.append(len(model.sources))
    assert sizes[0] < sizes[1] == sizes[2]
    out = np.empty((3, 4), np.float32)
    assert model.run({"x": x, "s": ints(3, 4)}, out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, -x.reshape(3, 4))
    assert isinstance(model(torch.tensor(x), torch.tensor([3, 4])), torch.Tensor)
    with pytest.raises(al.Error, match=r"Reshape node 'r': cannot reshape \[2, 6\] to \[5, 5\]"):
        model(x, ints(5, 5))
    with pytest.raises(al.Error, match="cannot be saved"):
        model.save("never.ansor")


def test_what_consumes_a_count_follows_it_and_what_came_before_runs_once():
    body = """p = MatMul(x, w); m = Greater(p, t); n = NonZero(m); i = Transpose(n)
        g = GatherND(p, i); y = Softmax(g)"""
    inputs = {"x": normal(20, 8), "t": np.array(0, np.float32)}
    weights = {"w": normal(8, 30)}
    model = agrees(body, inputs, "y, n", weights)
    assert sum("MatMul" in launch.label for launch in launches_of(model)) == 1
    for threshold in 4, 100:
        inputs["t"] = np.array(threshold, np.float32)
        got = model.run(inputs)
        for name, wanted in by_onnxruntime(model_of(body, inputs, "y, n", weights), inputs).items():
            np.testing.assert_allclose(got[name], wanted, 1e-4, strict=True)


def test_open_dimensions_and_values_together():
    model = al.compile(model_of("y = NonZero(x)", {"x": ["n"]}), device="cpu")
    for x in [0, 2, 0, np.nan], [], [1]:
        np.testing.assert_array_equal(model(np.float32(x)), np.nonzero(np.float32(x)))


@pytest.mark.parametrize("how", ["<sorted=0>", "<axis=0>"])
def test_unique(how):
    agrees(f"y, i, j, n = Unique{how}(x)", {"x": integers(0, 5, 150, 2)}, "y, i, j, n")


@pytest.mark.parametrize(
    ("centred", "count", "limits"), [(0, 300, "most, iou, low"), (1, 60, "all, iou")]
)
def test_suppression_is_the_greedy_choice(centred, count, limits):
    inputs = {"b": abs(normal(2, count, 4)), "s": normal(2, 3, count).round(1)}
    weights = {
        "most": ints(9),
        "all": ints(2**63 - 1),
        "iou": np.float32([0.3]),
        "low": np.float32([0.4]),
    }
    agrees(
        f"y = NonMaxSuppression<center_point_box={centred}>(b, s, {limits})", inputs, "y", weights
    )


def test_a_long_chain_of_overlapping_boxes_keeps_every_other_one():
    left = np.arange(50, dtype=np.float32)
    inputs = {
        "b": np.stack([0 * left, left, 0 * left + 1, left + 2], 1)[None],
        "s": -left[None, None],
    }
    weights = {"most": ints(99), "iou": np.float32([0.2])}
    model = agrees("y = NonMaxSuppression(b, s, most, iou)", inputs, "y", weights)
    assert model.run(inputs)["y"][:, 2].tolist() == list(range(0, 50, 2))


BRANCH = """e = Exp(x); s = ReduceSum<keepdims=0>(x); c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[] p) { p = Concat<axis=0>(e, w) },
        else_branch = b () => (float[] q) { n = Neg(e); q = If(c) <
            then_branch = d () => (float[] r) { r = Identity(w) },
            else_branch = f () => (float[] t) { t = Mul(n, x) }> }>"""


def test_branches_read_outer_values_and_may_differ_in_shape():
    for x in abs(normal(3)), -abs(normal(3)):
        agrees(BRANCH, {"x": x}, weights={"zero": np.float32(0), "w": normal(2)})


def test_a_branch_on_shapes_needs_no_run():
    body = """s = Size(x); c = Equal(s, three)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
            else_branch = b () => (float[] q) { q = MatMul(x, three) }>"""
    (task,) = al.extract_tasks(model_of(body, {"x": [3]}, weights={"three": np.int64(3)}))
    assert "neg" in str(task.definition)


DOUBLING = """y, all = Loop(most, go, x)
    <body = g (int64 i, bool c, float[3] v) => (bool on, float[3] w, float[3] z) {
        w = Add(v, v); t = ReduceMax<keepdims=0>(w); on = Less(t, limit)
        f = Cast<to=1>(i); z = Mul(w, f) }>"""


@pytest.mark.parametrize(("most", "limit"), [(99, 100), (3, 100), (99, 0)])
def test_a_loop_ends_by_its_count_or_by_its_data(most, limit):
    inputs = {"x": np.float32([1, 2, 3]), "limit": np.array(limit, np.float32)}
    agrees(DOUBLING, inputs, "y, all", {"most": np.int64(most), "go": np.array(True)})


def test_a_loop_of_no_steps_gives_its_inputs():
    inputs = {"x": normal(3), "limit": np.array(1, np.float32), "go": np.array(False)}
    expected = {"y": inputs["x"], "all": np.zeros((0, 3), np.float32)}
    agrees(DOUBLING, inputs, "y, all", {"most": np.int64(5)}, expected=expected)


def test_loops_that_would_be_absurd_are_refused(monkeypatch):
    weights = {"most": np.int64(10**6), "go": np.array(True), "limit": np.float32(np.inf)}
    with pytest.raises(al.Error, match="at most 4096 steps"):
        al.compile(model_of(DOUBLING.replace("most, go", 'most, ""'), {"x": [3]}, weights=weights))
    monkeypatch.setattr("ansorlite.frontend.segments.MOST_QUESTIONS", 4)
    with pytest.raises(al.Error, match="at most 4 values from data"):
        al.compile(model_of(DOUBLING, {"x": [3]}, weights=weights), device="cpu")(normal(3))


def test_a_scan_along_other_axes_and_backwards():
    body = """s, y = Scan(h, a, b) <num_scan_inputs=2, scan_input_axes=[1, 0],
        scan_input_directions=[1, 0], scan_output_axes=[-1], scan_output_directions=[1],
        body = g (float[2] old, float[2] p, float[2] q) => (float[2] new, float[2] z) {
            t = Mul(old, p); new = Add(t, q); z = Tanh(new) }>"""
    agrees(body, {"h": normal(2), "a": normal(2, 37), "b": normal(37, 2)}, "s, y")


def test_what_a_subgraph_cannot_do_is_named_at_once():
    with pytest.raises(al.Error, match=r"(?s)Det node 't'.*Det node 'z'"):
        al.compile(
            model_of(
                DOUBLING.replace("ReduceMax<keepdims=0>(w)", "Det(w)").replace(
                    "Mul(w, f)", "Det(w)"
                ),
                {"x": [3]},
            )
        )
