"""Generated samples reach every branch, far positions, and what data decide."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.errors import WrongAnswer
from ansorlite.measure.samples import network_inputs
from support.building import program_of
from support.graphs import ints, model_of, normal
from support.stand_ins import pretend_everything

WRONG_RELU = {"Relu": lambda x: al.define.maximum(x, 0.1)}
ROW = np.ones((2, 5), np.int64)
ANGLES = "f = Cast<to=1>(places); u = Unsqueeze(f, last); a = Mul(u, rates); s = Sin(a)"
WEIGHTS = {"last": ints(2), "rates": np.float32([1, 0.1, 0.01, 0.001]), "one": ints(1)}


@pytest.fixture
def pretending(monkeypatch):
    pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.compiler.assembly.check_kernel", lambda *_, **__: None)


@pytest.mark.parametrize("wrong", ["then", "else"])
def test_tuning_compares_the_branch_that_the_samples_do_not_take(wrong, pretending):
    then, other = ("Relu", "Neg") if wrong == "then" else ("Neg", "Relu")
    branches = f"then_branch = a () => (t) {{ t = {then}(x) }}, "
    branches += f"else_branch = b () => (e) {{ e = {other}(x) }}"
    inputs = {"x": normal(4, 8), "flag": np.array([wrong == "else"])}
    file = model_of(f"y = If(flag) <{branches}>", inputs)
    with pytest.raises(WrongAnswer, match="differs from onnxruntime"):
        al.tune_network(file, inputs=inputs, trials=4, operators=WRONG_RELU, device="cpu")


def test_a_sine_that_is_right_only_near_zero_is_found(pretending):
    rounded = {"Sin": lambda x: al.define.sin(x.astype("float16").astype("float32"))}
    file = model_of(ANGLES, {"places": ROW}, "s", WEIGHTS)
    al.tune_network(file, inputs={"places": ROW}, trials=0, operators=rounded, device="cpu")
    with pytest.raises(WrongAnswer, match="Sin node"):
        al.tune_network(file, trials=0, operators=rounded, device="cpu")


def test_positions_count_up_from_far_and_masks_stay_ones():
    masked = "m = Cast<to=1>(mask); v = Unsqueeze(m, last); p = Mul(s, v); y = Cos(p)"
    file = model_of(f"{ANGLES}; {masked}", {"places": ROW, "mask": ROW}, "y", WEIGHTS)
    samples = network_inputs(program_of(file))
    assert (np.diff(samples["places"]) == 1).all() and samples["places"].min() >= 2048
    assert (samples["mask"] == 1).all()


def test_a_mask_from_which_positions_are_counted_stays_ones():
    file = model_of(f"places = CumSum(mask, one); {ANGLES}", {"mask": ROW}, "s", WEIGHTS)
    assert (network_inputs(program_of(file))["mask"] == 1).all()


def test_positions_that_reach_a_table_by_way_of_arithmetic_stay_small():
    body = f"{ANGLES}; at = Add(places, one); rows = Gather(table, at); y = Add(s, rows)"
    file = model_of(body, {"places": ROW}, "y", WEIGHTS | {"table": normal(6, 4)})
    places = network_inputs(program_of(file))["places"]
    assert places.max() <= 5 and len(np.unique(places)) > 1


def test_an_image_of_bytes_is_not_flat():
    body = "f = Cast<to=1>(image); x = Div(f, top); y = Conv(x, w)"
    weights = {"top": np.float32(255), "w": normal(4, 3, 3, 3)}
    file = model_of(body, {"image": np.ones((1, 3, 8, 8), np.uint8)}, "y", weights)
    assert len(np.unique(network_inputs(program_of(file))["image"])) > 64


SELECTION = "m = Greater(x, zero); at = NonZero(m); t = Transpose(at); k = GatherND(x, t)"
#: It doubles its values until the largest is over 1, which never happens if all are negative.
DOUBLING = (
    'k = Loop("", going, start) <body = g (int64 i, bool on, float[3] v) => (more, w) {'
    " w = Add(v, v); top = ReduceMax<keepdims=0>(w); more = Less(top, one) }>"
)
SCALARS = {"zero": np.float32(0), "one": np.float32(1), "going": np.array(True)}


@pytest.mark.parametrize(
    ("body", "x", "shapes"),
    [(SELECTION, [8, 8], {"at": (0, 16)}), (f"start = Sub(x, one); {DOUBLING}", [3], None)],
    ids=["a bound that usual samples break", "a loop that they never end"],
)
def test_counts_and_loops_are_compared_without_inputs(body, x, shapes, pretending, monkeypatch):
    monkeypatch.setattr("ansorlite.compiler.sampling._MOST_PHASES", 16)
    monkeypatch.setattr("ansorlite.compiler.sampling._MOST_SECONDS", 0)
    file = model_of(f"{body}; n = Neg(k); y = Relu(n)", {"x": x}, "y", SCALARS)
    assert al.tune_network(file, shapes=shapes, trials=0, device="cpu").report.error < 1e-5
    with pytest.raises(WrongAnswer, match="Relu node"):
        al.compile(file, shapes=shapes, operators=WRONG_RELU, device="cpu")


def test_a_network_that_no_samples_suit_says_so(pretending):
    body = "e = Exp(x); m = Greater(e, zero); y = NonZero(m)"
    file, options = model_of(body, {"x": [8]}, "y", SCALARS), {"shapes": {"y": (0, 4)}}
    with pytest.warns(UserWarning, match=r"only its kernels are checked.*give sample inputs"):
        al.compile(file, **options, device="cpu")
    with pytest.raises(al.Error, match=r"give sample inputs.*outside its range"):
        al.tune_network(file, **options, trials=0, device="cpu")
