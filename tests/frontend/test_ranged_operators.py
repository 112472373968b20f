"""Operators whose formulas depend on sizes, compiled once for ranges, against onnxruntime."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ansorlite as al
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.frontend.cases import Case
from ansorlite.ir.index import Symbol, bounds, evaluate, larger_of, smaller_of
from ansorlite.ir.size_tables import fit_formula
from ansorlite.measure.simulation import simulate
from support.graphs import by_onnxruntime, ints, model_of, normal

CPU = torch.device("cpu")


def assert_formulas_right(file, shapes, feeds):
    program = import_whole(open_network(file, shapes=shapes)).program
    for inputs in feeds:
        got = simulate(program, inputs, CPU).outputs
        for name, wanted in by_onnxruntime(file, inputs).items():
            np.testing.assert_allclose(got[name], wanted, 1e-4, 1e-4, strict=True)
    return program


@pytest.mark.parametrize("scale", [2, 0.5, 1 / 3, 1.4, 1.05])
@pytest.mark.parametrize(
    "how",
    [
        'mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
        'mode = "linear", coordinate_transformation_mode = "align_corners"',
    ],
)
def test_resize_by_a_scale(scale, how):
    weights = {"s": np.float32([1, 1, 1, scale])}
    file = model_of(f"y = Resize<{how}>(x, , s)", {"x": [1, 1, 2, "n"]}, weights=weights)
    sizes = 3, 10, 19, 20, 45, 85, 99
    assert_formulas_right(file, {"n": (3, 99)}, ({"x": normal(1, 1, 2, n)} for n in sizes))


@pytest.mark.parametrize(
    "how",
    [
        'mode = "nearest"',
        'mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"',
        'mode = "cubic", exclude_outside = 1',
        'mode = "linear", antialias = 1',
    ],
)
def test_resize_to_the_size_of_another_input(how):
    inputs = {"x": [1, 1, 2, "n"], "like": [1, 1, 2, "m"]}
    file = model_of(f"s = Shape(like); y = Resize<{how}>(x, , , s)", inputs, opset=19)
    pairs = itertools.product((2, 6, 7, 30), (1, 6, 14, 21))
    feeds = [{"x": normal(1, 1, 2, n), "like": normal(1, 1, 2, m)} for n, m in pairs]
    shapes = {"n": (2, 30), "m": (1, 21)}
    assert_formulas_right(file, shapes, feeds)
    got = al.compile(file, shapes=shapes, device="cpu").run(feeds[10])["y"]
    np.testing.assert_allclose(got, by_onnxruntime(file, feeds[10])["y"], 1e-4, 1e-4)


SIZE = "s = Shape<end=1>(x); n = Squeeze(s)"


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, zero, three)",
        "t = Neg(three); y = Slice(x, t, far)",
        f"{SIZE}; t = Sub(s, three); y = Slice(x, t, far)",
        "k = Shape<end=1>(x); m = Min(k, three); y, i = TopK<axis=0>(x, m)",
        f"{SIZE}; f = Cast<to=1>(n); y = Range(half, f, half)",
        f"{SIZE}; f = Cast<to=1>(s); g = Mul(f, half); c = Ceil(g); e = Cast<to=7>(c);"
        " y = Slice(x, zero, e)",
        f"{SIZE}; t = Neg(s); p = Mod(t, three); q = Concat<axis=0>(zero, zero, p, zero);"
        " z = Pad(x, q); y = Reshape(z, rows)",
    ],
)
def test_sizes_that_are_clamped_or_rounded_need_no_branch(body):
    weights = {"zero": ints(0), "three": ints(3), "far": ints(2**62), "rows": ints(-1, 3, 2)}
    file = model_of(body, {"x": ["n", 2]}, weights=weights | {"half": np.float32(0.5)})
    feeds = ({"x": normal(n, 2)} for n in (1, 2, 3, 4, 7, 300))
    rules = assert_formulas_right(file, {"n": (1, 300)}, feeds).size_rules
    assert not rules.branches and not rules.guards


def test_a_reshape_that_halves_demands_even_sizes():
    body = "y = SpaceToDepth<blocksize=2>(x)"
    file = model_of(body, {"x": ["b", 1, "h", "w"]})
    feeds = ({"x": normal(2, 1, *size)} for size in ((2, 6), (8, 4)))
    rules = assert_formulas_right(file, {"b": (1, 2), "h": (1, 9), "w": (1, 9)}, feeds).size_rules
    allowed = [n for n in range(2, 9) if rules.allows({"b": 1, "h": n, "w": 2})]
    assert allowed == [2, 4, 6, 8]


def test_a_scatter_sorts_a_number_of_updates_that_varies():
    inputs = {"x": ["n"], "u": ["m"], "at": ["m"]}
    file = model_of('i = Cast<to=7>(at); y = ScatterElements<reduction="add">(x, i, u)', inputs)
    random = np.random.default_rng(0)
    feeds = (
        {"x": normal(n), "u": normal(m), "at": random.integers(-n, n, m).astype(np.float32)}
        for n, m in ((1, 1), (7, 300), (40, 129))
    )
    assert_formulas_right(file, {"n": (1, 40), "m": (1, 300)}, feeds)


@settings(max_examples=60)
@given(st.integers(-5, 9), st.integers(-20, 20), st.integers(1, 40), st.integers(0, 50))
def test_a_fitted_formula_has_the_values_of_its_table(slope, offset, divisor, first):
    n, counted = Symbol("n", first, first + 200), np.arange(first, first + 201)
    values = (slope * counted + offset) // divisor * 3 + (counted > first + 90)
    formula = fit_formula(values, n.index, first, most_pieces=201)
    assert [evaluate(formula, {"n": int(x)}) for x in counted[::7]] == values[::7].tolist()


A, B = Symbol("a", 1, 9), Symbol("b", 0, 6)
SIZES = st.recursive(
    st.sampled_from([A.index, B.index]) | st.integers(-4, 9),
    lambda parts: st.one_of(
        *(st.builds(f, parts, parts) for f in (larger_of, smaller_of, lambda x, y: x - y)),
        st.builds(lambda x, y: x * y + x, parts, parts),
        st.builds(lambda x, y: x // y * y, parts, st.integers(2, 4)),
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(SIZES, SIZES)
def test_a_simplified_case_has_exactly_the_sizes_of_its_facts(zero, positive):
    case = Case.of([A, B]).given(zero, -zero, positive).simplified()
    for a, b in itertools.product(range(1, 10), range(7)):
        sizes = {"a": a, "b": b}
        assert bounds(zero)[0] <= evaluate(zero, sizes) <= bounds(zero)[1]
        holds = evaluate(zero, sizes) == 0 and evaluate(positive, sizes) >= 0
        assert holds == (case is not None and all(evaluate(c, sizes) >= 0 for c in case.conditions))


def test_a_short_time_transform_of_a_signal_of_rank_two():
    weights = {"hop": np.int64(3), "window": normal(8), "points": np.int64(8)}
    file = model_of("y = STFT(x, hop, window, points)", {"x": [2, "n"]}, weights=weights)
    assert_formulas_right(file, {"n": (1, 40)}, ({"x": normal(2, n)} for n in (8, 21, 40)))


def test_the_starts_of_a_flattened_masks_rows_need_no_lookup():
    body = """width = Shape<start=1>(x); starts = Mul(rows, width); n = Squeeze(width)
        columns = Range(zero, n, one); at = Add(starts, columns); flat = Reshape(x, all)
        y = Gather(flat, at)"""
    weights = {"rows": np.arange(8)[:, None], "zero": 0, "one": 1, "all": ints(-1)}
    file = model_of(body, {"x": [8, "total"]}, weights=weights)
    model = al.compile(file, shapes={"total": (1, 9)}, device="cpu")
    assert not any(launch.lookups for launch in model.executable.package.plan.launches)
    np.testing.assert_array_equal(model.run({"x": normal(8, 5)})["y"], normal(8, 5))
