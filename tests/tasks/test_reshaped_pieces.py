"""Detection heads, whose levels are reshaped and joined; and products that differ in a bias."""

import pytest

import ansorlite as al
from support.building import program_of, saved_and_right
from support.graphs import agrees, by_onnxruntime, ints, model_of, normal, relative_error

X = {"x": normal(2, 8, 6, 4)}
WEIGHTS = {
    "u": normal(12, 8, 1, 1),
    "v": normal(12, 8, 2, 2),
    "p": normal(4, 8, 3, 3),
    "q": normal(4, 8, 2, 2),
    "by_channel": ints(2, 12, -1),
    "by_16": ints(2, 16, -1),
    "by_box": ints(2, -1, 4),
    "m": normal(4, 3),
}
LEVELS = "a = Conv(x, u); b = Conv<strides=[2,2]>(x, v);"
LAST = "s = Transpose<perm=[0,2,3,1]>(a); t = Transpose<perm=[0,2,3,1]>(b);"
FLAT = "c = Reshape(a, by_channel); d = Reshape(b, by_channel);"
#: With the number of launches.
HEADS = {
    "an output": (f"{FLAT} y = Concat<axis=2>(c, d)", 2),
    "read on": (f"{FLAT} j = Concat<axis=2>(d, c); y = Softmax<axis=1>(j)", 3),
    "anchors": (
        f"{LAST} c = Reshape(s, by_box); d = Reshape(t, by_box); j = Concat<axis=1>(c, d);"
        "y = MatMul(j, m)",
        3,
    ),
    "nested": (
        "e = Conv<pads=[1,1,1,1]>(x, p); f = Conv<strides=[2,2]>(x, q); g = Concat<axis=1>(e, a);"
        "h = Concat<axis=1>(f, b); c = Reshape(g, by_16); d = Reshape(h, by_16);"
        "y = Concat<axis=2>(c, d)",
        4,
    ),
    "a piece twice": (f"{FLAT} y = Concat<axis=2>(c, d, c)", 3),
}


@pytest.mark.parametrize("name", HEADS)
def test_reshaped_pieces_are_written_in_place(name):
    body, count = HEADS[name]
    agrees(LEVELS + body, X, weights=WEIGHTS)
    calls = program_of(model_of(LEVELS + body, X, weights=WEIGHTS)).calls
    assert sum(len(call.outputs) for call in calls) == count


@pytest.mark.parametrize(
    ("shape", "ranges", "sizes"),
    [
        ([2, 8, "h", "w"], {"h": (2, 9), "w": (2, 6)}, [(2, 8, 9, 6), (2, 8, 2, 5), (2, 8, 4, 3)]),
        (["n", 8, 6, 4], {"n": (1, 5)}, [(5, 8, 6, 4), (2, 8, 6, 4)]),
    ],
)
def test_so_are_pieces_whose_sizes_have_ranges(shape, ranges, sizes, tmp_path, device):
    weights = WEIGHTS | {"by_channel": ints(0, 12, -1), "k": normal(5, 12) / 8}
    levels = "a = Conv(x, u); b = Conv<pads=[0, 1, 1, 0]>(x, v);"
    body = f"{levels} {FLAT} j = Concat<axis=2>(c, d); y = MatMul(k, j)"
    file = model_of(body, {"x": shape}, weights=weights)
    assert not any("Concat" in call.label for call in program_of(file, shapes=ranges).calls)
    feeds = [{"x": normal(*each)} for each in sizes]
    saved_and_right(tmp_path / "net.ansor", file, feeds, ranges, device, 1e-4)


@pytest.mark.parametrize("order", ["k, q", "q, k"])
def test_a_product_without_a_bias_joins_those_with_one(order, device):
    inputs = {"x": normal(20, 16)}
    weights = {name: normal(16, 24, seed=n) for n, name in enumerate(("wq", "wk", "wv"))}
    weights |= {"bq": normal(24), "bv": normal(24, seed=1)}
    body = (
        "k = MatMul(x, wk); a = MatMul(x, wq); q = Add(bq, a); b = MatMul(x, wv); v = Add(bv, b);"
        f"s = Gemm<transB=1>({order}); y = MatMul(s, v)"
    )
    file = model_of(body, inputs, weights=weights)
    assert program_of(file).calls[0].definition.outputs[0].shape == (20, 3, 24)
    got = al.compile(file, device=device).run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 1e-5
