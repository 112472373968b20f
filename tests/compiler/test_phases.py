"""Sizes that data decide, loops and noise, inside one plan that is saved."""

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.discrepancies import check_launches
from ansorlite.compiler.importing import import_whole, simulate_samples
from ansorlite.compiler.network import open_network
from ansorlite.inspection import profile
from ansorlite.measure.bench import Measurement
from ansorlite.measure.timing import affordable_rounds
from support.building import program_of
from support.graphs import by_onnxruntime, ints, model_of, normal
from support.stand_ins import pretend_everything

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def assert_saved_and_right(tmp_path, device):
    def check(file, feeds, shapes=None):
        al.compile(file, shapes=shapes, device=device).save(tmp_path / "net.ansor")
        model = al.load(tmp_path / "net.ansor", device=device)
        check_launches(model.executable, feeds[-1])
        for inputs in feeds:
            wanted = by_onnxruntime(file, inputs)
            fused = import_whole(open_network(file, inputs, shapes))
            for got in model.run(inputs), simulate_samples(fused, torch.device("cpu")).outputs:
                assert list(got) == list(wanted)
                for name in wanted:
                    np.testing.assert_allclose(got[name], wanted[name], 1e-4, 1e-4, strict=True)
        return model

    return check


ZERO = {"zero": np.float32(0)}
KEEP = "m = Greater(x, zero); at = NonZero(m); t = Transpose(at); k = GatherND(x, t)"


def test_a_selection_of_any_size_feeds_what_follows(assert_saved_and_right):
    file = model_of(f"{KEEP}; y = Softmax(k)", {"x": ["n", 3]}, "y, at", ZERO)
    feeds = [{"x": x} for x in (normal(4, 3), -abs(normal(2, 3)), abs(normal(6, 3)))]
    model = assert_saved_and_right(file, feeds, {"n": (1, 6)})
    assert model.profile(feeds[0]).kernels
    with pytest.raises(al.Error, match="must have the shape"):
        model.run(feeds[0], out={"y": np.zeros(13, np.float32)})


def test_a_profile_is_at_the_sizes_that_its_inputs_give(monkeypatch):
    model = al.compile(model_of(f"{KEEP}; y = Exp(k)", {"x": [4, 3]}, weights=ZERO), device="cpu")
    package, machine = model.executable.package, model.executable.machine
    monkeypatch.setattr(type(machine), "has_gpu", True)
    monkeypatch.setattr(profile, "_profile", lambda own, *_: profile.static_profile(own))
    five = {"x": np.float32(np.arange(12).reshape(4, 3) - 6)}
    for inputs, shape in (five, "float32[5]"), (None, "float32[12]"):
        assert profile.profile(package, machine, inputs).kernels[-1].outputs == (shape,)


@pytest.mark.parametrize(("round_us", "rounds"), [(300, 21), (1e5, 10), (7e5, 3)])
def test_a_run_that_is_slow_at_its_bounds_is_timed_few_times(round_us, rounds):
    assert affordable_rounds(21, round_us) == rounds


def test_tensors_are_checked_and_results_outlive_later_runs(device):
    file = model_of(f"{KEEP}; y = Neg(k)", {"x": [4, 3]}, "y, at", ZERO)
    model, feeds = al.compile(file, device=device), [normal(4, 3) + n for n in (0, 9, -9, 1)]
    sessions = [model, model.session()] * 2
    results = [run(torch.from_numpy(x).to(device)) for run, x in zip(sessions, feeds, strict=True)]
    for (y, at), x in zip(results, feeds, strict=True):
        np.testing.assert_array_equal(y.cpu(), -x[x > 0])
        np.testing.assert_array_equal(at.cpu(), np.nonzero(x > 0))
    x = torch.from_numpy(feeds[0]).to(device)
    assert torch.equal(model(x.T.contiguous().T)[0], results[0][0])
    for wrong, cause in (x[:2], "must have the shape"), (x.double(), "must have the type"):
        with pytest.raises(al.Error, match=cause):
            model(wrong)


def test_a_bound_from_the_user_is_checked_at_each_run(assert_saved_and_right):
    file = model_of(f"{KEEP}; y = Neg(k)", {"x": [4, 3]}, weights=ZERO)
    few = np.float32(np.arange(12).reshape(4, 3) - 7)
    model = assert_saved_and_right(file, [{"x": few}], {"at": (0, 4)})
    with pytest.raises(al.Error, match="'at_size' is 5, outside its range of 0 to 4"):
        model(few + 1)
    assert model(few - 1).tolist() == [-1, -2, -3]


def test_a_length_from_durations_needs_a_bound_and_the_error_says_how(assert_saved_and_right):
    body = (
        "d = Abs(x); c = Ceil(d); s = ReduceSum<keepdims=0>(c); frames = Cast<to=7>(s);"
        "r = Range(none, frames, one); f = Cast<to=1>(r); y = Mul(f, s)"
    )
    file = model_of(body, {"x": [5]}, weights={"none": np.int64(0), "one": np.int64(1)})
    with pytest.raises(al.Error, match=r"bound it in shapes: \{'frames': \(0, 4096\)\}"):
        al.extract_tasks(file)
    assert_saved_and_right(file, [{"x": normal(5) * n} for n in (0, 1, 4)], {"frames": (0, 40)})


def test_a_computed_k_and_a_computed_end(assert_saved_and_right):
    count = "m = Greater(x, zero); i = Cast<to=7>(m); k = ReduceSum(i)"
    body = f"{count}; y, at = TopK(x, k); e = Neg(k); z = Slice(x, first, e)"
    file = model_of(body, {"x": [7]}, "y, z", ZERO | {"first": ints(1)})
    assert_saved_and_right(file, [{"x": normal(7) + shift} for shift in (-1, 0, 9)])


def test_suppression_converges_however_long_the_chain(assert_saved_and_right):
    weights = {"most": ints(50), "overlap": np.float32([0.3]), "floor": np.float32([0.1])}
    inputs = {"boxes": [1, "n", 4], "scores": [1, 2, "n"]}
    file = model_of(
        "y = NonMaxSuppression(boxes, scores, most, overlap, floor)", inputs, "y", weights
    )

    def row_of(count, top):
        boxes = np.float32([[[0, n, 1, n + 2.5] for n in range(count)]])
        return {
            "boxes": boxes,
            "scores": np.float32([[np.linspace(top, top / 2, count), normal(count)]]),
        }

    nothing = row_of(3, 1) | {"scores": np.zeros((1, 2, 3), np.float32)}
    assert_saved_and_right(file, [row_of(24, 1), row_of(5, 0.15), nothing], {"n": (1, 24)})


ON_DATA = model_of(
    "h = MatMul(x, w); s = ReduceSum<keepdims=0>(h); c = Greater(s, zero);"
    "y = If(c) <then_branch = a () => (t) { m = Greater(h, zero); t0 = NonZero(m) "
    "t = Cast<to=1>(t0) }, else_branch = b () => (e) { e = Softmax(h) }>",
    {"x": [3, 8]},
    weights=ZERO | {"w": normal(8, 8)},
)


def test_a_branch_on_data_shares_what_comes_before(assert_saved_and_right):
    assert_saved_and_right(ON_DATA, [{"x": normal(3, 8)}, {"x": -normal(3, 8)}])
    assert sum("MatMul" in call.label for call in program_of(ON_DATA).calls) == 1


def test_tuning_takes_a_plan_with_phases(monkeypatch):
    pretend_everything(monkeypatch, measure=lambda *_: Measurement("ok", (2.0,) * 3))
    monkeypatch.setattr("ansorlite.measure.checking.Bench.check", lambda *_: None)
    model = al.tune_network(ON_DATA, trials=60, device="cpu")
    assert all(task.trials for task in model.report.tasks) and model.report.error < 1e-5


HALVING = (
    "y, all = Loop(most, going, x) <body = g (int64 i, bool on, float[3] v) => (more, w, kept) {"
    " w = Mul(v, half); top = ReduceMax<keepdims=0>(w); more = Greater(top, half);"
    " f = Cast<to=1>(i); kept = Add(w, f) }>"
)


def test_a_loop_ends_when_its_data_say(assert_saved_and_right):
    weights = {"half": np.float32(0.5), "most": np.int64(6)}
    file = model_of(HALVING, {"x": [3], "going": np.array(True)}, "y, all", weights)
    feeds = [{"x": abs(normal(3)) * n, "going": np.array(True)} for n in (0.1, 9, 1000)]
    model = assert_saved_and_right(file, feeds)
    y, steps = model(normal(3), np.array(False))
    assert np.array_equal(y, normal(3)) and steps.shape == (0, 3)


def test_a_recurrent_layer_of_free_length_is_a_loop(assert_saved_and_right):
    weights = {"w": normal(2, 4, 3), "r": normal(2, 4, 4) / 2}
    layer = 'RNN<hidden_size=4, direction="bidirectional">'
    body = f"n = Cast<to=6>(lengths); y, h = {layer}(x, w, r, , n)"
    file = model_of(body, {"x": ["time", 2, 3], "lengths": [2]}, "y, h", weights)
    feeds = [{"x": normal(35, 2, 3), "lengths": np.float32([35, 20])}]
    assert_saved_and_right(file, feeds, {"time": (1, 40)})
    short, long = (program_of(file, shapes={"time": (top // 2 + 1, top)}) for top in (64, 1024))
    assert len(long.calls) <= len(short.calls) + 4


def test_noise_differs_between_runs_unless_it_is_seeded(tmp_path, device):
    body = (
        "a = RandomNormalLike<mean=1.0, scale=2.0>(x); b = RandomUniformLike<low=-1.0>(x);"
        "c = RandomUniformLike<seed=3.0>(x); p = Sigmoid(x); d = Bernoulli(p)"
    )
    file, x = model_of(body, {"x": ["n", 50]}, "a, b, c, d"), np.ones((200, 50), np.float32)
    al.compile(file, inputs={"x": x}, shapes={"n": (1, 200)}, device=device).save(tmp_path / "net")
    model = al.load(tmp_path / "net", device=device)
    torch.manual_seed(0)
    (a, b, c, d), again = model(x), model(x)
    moments = a.mean(), a.std(), b.mean(), b.std(), c.mean(), d.mean()
    np.testing.assert_allclose(moments, [1, 2, 0, 3**-0.5, 0.5, 0.731], atol=0.06)
    draws = [y.ravel() for y in (a, b, c, d, again[0], again[1], np.roll(b, 1))]
    assert abs(np.corrcoef(draws) - np.eye(7)).max() < 0.05
    assert np.array_equal(c, again[2])
    torch.manual_seed(0)
    assert np.array_equal(a, model(x)[0])


def test_classes_are_drawn_by_their_logits():
    file = model_of("y = Multinomial<sample_size=4000>(x)", {"x": [1, 3]})
    torch.manual_seed(0)
    drawn = al.compile(file, device="cpu")(np.log(np.float32([[1, 3, 6]])))
    np.testing.assert_allclose(np.bincount(drawn[0]) / 4000, [0.1, 0.3, 0.6], atol=0.03)


def test_sequences_of_known_length(assert_saved_and_right):
    body = (
        "s = SplitToSequence<axis=1, keepdims=0>(x); a = SequenceAt(s, last); n = Neg(a);"
        "t = SequenceInsert(s, n, one); u = SequenceErase(t); k = SequenceLength(u);"
        "v = SequenceMap(u, a) <body = g (float[] p, float[] q) => (float[] r) { r = Add(p, q) }>;"
        "y = ConcatFromSequence<axis=-1, new_axis=1>(v)"
    )
    weights = {"last": np.int64(-1), "one": np.int64(1)}
    file = model_of(body, {"x": ["n", 3]}, "y, k", weights)
    assert_saved_and_right(file, [{"x": normal(n, 3)} for n in (1, 4)], {"n": (1, 4)})
    with pytest.raises(al.Error, match="a sequence cannot be an output"):
        al.compile(model_of("y = SplitToSequence(x)", {"x": [2]}), device="cpu")
