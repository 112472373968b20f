"""Scales, bounds, branches and loops that sizes or data decide, each inside one saved plan."""

import numpy as np
import onnx
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.compiler.sampling import with_working_samples
from ansorlite.measure.bench import Bench
from ansorlite.runtime.interpreter import Interpreter
from support.building import program_of, saved_and_right
from support.graphs import by_onnxruntime, integers, ints, launches_of, model_of, normal
from support.modules import Function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NUMBERS = {
    "nil": np.float32(0), "half": np.float32(0.5), "zero": np.int64(0), "one": np.int64(1),
    "first": ints(0), "second": ints(1), "yes": np.array(True), "no": np.array(False),
}  # fmt: skip
ROWS, ROW_RANGE = {"x": ["n", 4]}, {"n": (1, 9)}
ROW_FEEDS = [{"x": normal(n, 4)} for n in (1, 6, 9)]
IMAGE, IMAGE_RANGES = {"x": [1, 1, "h", "w"]}, {"h": (3, 12), "w": (3, 12)}
IMAGE_FEEDS = [{"x": normal(1, 1, *size)} for size in ((3, 3), (7, 10), (12, 5))]


@pytest.fixture
def saved(tmp_path, device):
    """The model, after it was saved, loaded and found right on each of the inputs."""

    def check(file, feeds, shapes=None):
        return saved_and_right(tmp_path / "net.ansor", file, feeds, shapes, device, atol=2e-5)

    return check


def file_of(body, inputs=ROWS, outputs="y", opset=17, **weights):
    used = {name: x for name, x in NUMBERS.items() if name in body}
    return model_of(body, inputs, outputs, used | weights, opset)


def rules_of(model):
    return model.executable.package.plan.size_rules


def test_unbind_drops_the_axis_although_it_gives_a_length(saved):
    body = "s = SplitToSequence<keepdims=0>(x, one); y = ConcatFromSequence<axis=1, new_axis=1>(s)"
    saved(file_of(body), ROW_FEEDS, ROW_RANGE)
    saved(file_of(body, {"x": [6, 4]}), ROW_FEEDS[1:2])


def test_a_ranged_sequence_is_mapped_and_edited(saved):
    body = """s = SplitToSequence(x); t = SequenceInsert(s, row); u = SequenceErase(t, zero)
        v = SequenceMap(u) <body = g (float[] p) => (float[] q) { q = Softmax(p) }>
        y = ConcatFromSequence<axis=0>(v)"""
    saved(file_of(body, row=normal(1, 4)), ROW_FEEDS, ROW_RANGE)


@pytest.mark.parametrize(
    ("opset", "resize"),
    [(10, 'Resize<mode="nearest">(x, scales)'), (17, 'Resize<mode="linear">(x, , scales)')],
)
def test_scales_may_follow_from_sizes(saved, opset, resize):
    body = f"s = Shape(x); f = Cast<to=1>(s); scales = Div(wanted, f); y = {resize}"
    file = file_of(body, IMAGE, opset=opset, wanted=np.float32([1, 1, 7.1, 10.1]))
    assert not rules_of(saved(file, IMAGE_FEEDS, IMAGE_RANGES)).has_phases


def test_a_scale_from_data_needs_a_bound(saved):
    body = 'scales = Concat<axis=0>(ones, s, s); y = Resize<mode="linear">(x, , scales)'
    file = file_of(body, {"x": [1, 1, 4, 5], "s": [1]}, ones=np.float32([1, 1]))
    with pytest.raises(al.Error, match=r"bound it in shapes: \{'y'"):
        al.extract_tasks(file)
    feeds = [{"x": normal(1, 1, 4, 5), "s": np.float32([s])} for s in (0.5, 1.1, 2.5)]
    saved(file, feeds, {"y": (0, 16)})


def test_an_affine_grid_takes_a_batch_of_one(saved):
    file = file_of(
        "s = Shape(x); y = AffineGrid(t, s)", {"x": ["n", 1, 3, "w"], "t": ["n", 2, 3]}, opset=20
    )
    feeds = [{"x": normal(n, 1, 3, w), "t": normal(n, 2, 3)} for n, w in ((1, 2), (3, 5))]
    saved(file, feeds, {"n": (1, 3), "w": (2, 5)})


def test_regions_decide_their_own_samples(saved):
    inputs = {"x": normal(1, 2, 9, 9), "boxes": [2, 4], "images": ints(0, 0)}
    file = file_of("y = RoiAlign<output_height=2>(x, boxes, images)", inputs)
    boxes = np.float32([[0, 1, 3, 2], [-1, 0.5, 1, 4]])
    saved(file, [inputs | {"boxes": boxes * scale} for scale in (1, 3)])


def test_steps_may_follow_from_sizes(saved):
    body = """n = Shape<end=1>(x); q = Div(n, three); step = Max(q, second)
        y = Slice(x, first, n, first, step); a = Squeeze(n); b = Squeeze(step)
        at = Range(zero, a, b); z = Gather(x, at)"""
    feeds = [{"x": normal(n, 4)} for n in (1, 7, 13, 20)]
    saved(file_of(body, outputs="y, z", three=ints(3)), feeds, {"n": (1, 20)})


def test_a_window_of_a_table_may_start_where_data_say(saved):
    body = """n = Shape<end=1>(x); end = Add(start, n); rows = Slice(table, start, end)
        a = Squeeze(start); b = Squeeze(end); at = Range(a, b, one); same = Gather(table, at)
        y = Sum(x, rows, same); z = Slice(x, start, far, first, back)"""
    weights = {"table": normal(16, 4), "far": ints(-99), "back": ints(-2)}
    file = file_of(body, ROWS | {"start": ints(0)}, "y, z", **weights)
    saved(
        file,
        [x | {"start": ints(n)} for x, n in zip(ROW_FEEDS, (15, 3, 0), strict=True)],
        ROW_RANGE,
    )


LONGEST = """top = ReduceMax<keepdims=0>(lengths); at = Range(zero, top, one)
    each = Unsqueeze(lengths, second); live = Less(at, each)"""


def test_a_length_is_bounded_by_the_batch_that_its_mask_meets(saved):
    file = file_of(f"{LONGEST}; y = Where(live, x, nil)", {"x": [2, "n"], "lengths": ints(1, 1)})
    feeds = [{"x": normal(2, n), "lengths": ints(1, n)} for n in (1, 9)]
    with pytest.raises(al.Error, match="cannot take"):
        saved(file, feeds, ROW_RANGE).run(feeds[1] | {"lengths": ints(2, 3)})
    fused = import_whole(open_network(file, shapes=ROW_RANGE))
    samples = with_working_samples(fused, torch.device("cpu")).samples
    assert by_onnxruntime(file, dict(samples))["y"].all()
    assert samples["lengths"].max() == samples["x"].shape[1] > 1


def test_the_range_of_an_outputs_dimension_bounds_what_decides_it(saved):
    file = file_of(f"{LONGEST}; y = Concat<axis=1>(live, live)", {"lengths": ints(1, 1)})
    file.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 9, [2, "frames"]))
    model = saved(file, [{"lengths": ints(2, n)} for n in (0, 10)], {"frames": (0, 21)})
    with pytest.raises(al.Error, match="is 11, outside its range of 0 to 10"):
        model(ints(2, 11))


def test_several_sizes_in_one_tensor_share_its_range(saved):
    body = "sides = Cast<to=7>(size); s = Concat<axis=0>(ones, sides); y = Resize(x, , , s)"
    file = file_of(body, {"x": [1, 1, 3, 4], "size": [2]}, ones=ints(1, 1))
    with pytest.raises(al.Error, match=r"bound it in shapes: \{'sides'"):
        al.extract_tasks(file)
    feeds = [{"x": normal(1, 1, 3, 4), "size": np.float32(s)} for s in ((2, 9), (7, 1))]
    saved(file, feeds, {"sides": (1, 9)})
    fused = import_whole(open_network(file, shapes={"sides": (1, 9)}))
    assert min(with_working_samples(fused, torch.device("cpu")).samples["size"]) >= 1


def test_an_input_may_be_a_list_of_sizes(saved):
    file = file_of("y = Pad(x, pads)", ROWS | {"pads": ints(0, 0, 0, 0)})
    with pytest.raises(al.Error, match=r"bound it in shapes: \{'pads'"):
        al.extract_tasks(file, shapes=ROW_RANGE)
    feeds = [x | {"pads": integers(0, 4, 4)} for x in ROW_FEEDS]
    with pytest.raises(al.Error, match="is 4, outside its range of 0 to 3"):
        saved(file, feeds, ROW_RANGE | {"pads": (0, 3)}).run(feeds[0] | {"pads": ints(0, 4, 0, 0)})


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_range_between_values_of_any_sign_needs_only_a_length(saved, dtype):
    ends = (1, 7, 2), (5, 0, -1), (-3, 4, 3), (5, 0, 1)
    feeds = [dict(zip("abc", map(np.array, map(dtype, x)), strict=True)) for x in ends]
    saved(file_of("y = Range(a, b, c)", feeds[0]), feeds, {"y": (0, 9)})


def test_sizes_may_pick_one_of_a_few_items_of_different_shapes(saved):
    body = """s = SequenceConstruct(x, row); n = Size(x); big = Greater(n, some)
        k = Cast<to=7>(big); at = Neg(k); y = SequenceAt(s, at)"""
    saved(file_of(body, row=normal(2), some=np.int64(9)), ROW_FEEDS, ROW_RANGE)


def test_the_mean_of_nothing_is_that_of_the_framework(saved):
    body = "m = Greater(x, nil); k = Compress(x, m); y = ReduceMean(k)"
    saved(file_of(body, {"x": [3]}), [{"x": np.float32([-1, n, -2])} for n in (-1, 4)])
    module, x = Function(lambda x: x[x > 0].mean()), torch.tensor([1.0, -2, 4])
    model = al.compile(module, inputs=x, device="cpu")
    assert model(x) == 2.5
    assert model(-x.abs()).isnan()


def test_an_outputs_rank_may_differ_between_sizes(saved):
    saved(file_of("s = Squeeze(x); y = Neg(s)"), ROW_FEEDS, ROW_RANGE)


@pytest.mark.parametrize("test", ["Greater", "Less"])
def test_a_selection_may_follow_branches_of_different_sizes(saved, test):
    body = f"""m = ReduceSum<keepdims=0>(x); c = {test}(m, nil)
        z = If(c) <then_branch = a () => (t) {{ t = Concat<axis=0>(x, x) }},
        else_branch = b () => (e) {{ e = Neg(x) }}>; q = Greater(z, nil); y = NonZero(q)"""
    saved(file_of(body, {"x": [4]}), [{"x": normal(4) + shift} for shift in (-9, 9)])


def test_many_ifs_on_data_compute_both_branches_unless_one_could_fail(saved):
    step = """m# = ReduceMean<keepdims=0>(IN); c# = Greater(m#, nil)
        OUT = If(c#) <then_branch = a () => (t#) { t# = Sub(IN, half) },
        else_branch = b () => (e#) { e# = Cos(IN) }>"""
    steps = (
        step.replace("#", str(n)).replace("IN", f"x{n}").replace("OUT", f"x{n + 1}")
        for n in range(5)
    )
    last = """m = Greater(x0, half); at = NonZero(m); k = Size(at); some = Greater(k, zero)
        y = If(some) <then_branch = a () => (t) { t = ArgMax<axis=1>(at) },
        else_branch = b () => (e) { e = Identity(none) }>"""
    file = file_of(f"{';'.join(steps)}; {last}", {"x0": [4]}, "x5, y", none=np.int64([[-1]]))
    model = saved(file, [{"x0": normal(4) + shift} for shift in (-9, 0.7, 2)])
    assert len(rules_of(model).branches) == 2


def test_a_loop_with_a_break_is_bounded_by_its_counter(saved):
    body = """last, count, y = Loop(endless, yes, x, zero) <body = g (int64 i, bool on, float[4] v,
        int64 n) => (more, w, next, row) { w = Mul(v, half) row = Neg(w) next = Add(n, one)
        top = ReduceMax<keepdims=0>(w) small = Less(top, half) early = Less(next, most)
        goes = If(small) <then_branch = a () => (t) { t = Identity(no) },
        else_branch = b () => (e) { e = Identity(yes) }> more = And(early, goes) }>"""
    file = file_of(body, {"x": [4]}, endless=np.int64(2**63 - 1), most=np.int64(12))
    assert rules_of(saved(file, [{"x": abs(normal(4)) * scale} for scale in (0, 5, 1e6)])).loops


def test_a_loop_is_bounded_by_a_test_of_what_grows(saved):
    body = """y = Loop(endless, yes, x) <body = g (int64 i, bool on, float[?] v) => (more, w) {
        total = ReduceSum(v) w = Concat<axis=0>(v, total) n = Size(w) short = Less(n, most)
        top = ReduceMax<keepdims=0>(w) small = Less(top, half) more = And(short, small) }>"""
    file = file_of(body, {"x": [1]}, endless=np.int64(2**63 - 1), most=np.int64(6))
    saved(file, [{"x": np.float32([start])} for start in (0, 0.2)])


def test_a_loop_over_a_batch_may_select_in_each_step(saved):
    body = """s = Shape(x); n = Gather(s, zero); empty = SequenceEmpty()
        parts = Loop(n, yes, empty) <body = g (int64 i, bool on, seq(float[?]) so) => (more, far) {
        more = Identity(on) row = Gather(x, i) m = Greater(row, nil) kept = Compress(row, m)
        far = SequenceInsert(so, kept) }> y = ConcatFromSequence<axis=0>(parts)"""
    assert not rules_of(saved(file_of(body), ROW_FEEDS, ROW_RANGE)).branches


def test_ragged_rows_are_defined_for_any_lengths():
    """A kernel is checked alone, on lengths and places that no run would give."""
    body = """s = SplitToSequence(x, three); y = SequenceAt(s, last)
        t = SequenceMap(s) <body = g (float[] p) => (float[] q) { q = Neg(p) }>
        z = ConcatFromSequence<axis=0>(t)"""
    file = file_of(body, outputs="y, z", three=np.int64(3), last=np.int64(-1))
    for launch in launches_of(al.compile(file, shapes={"n": (1, 20)}, device="cpu")):
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None


@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_few_of_a_long_row_take_few_passes(saved, largest):
    file = file_of(f"y, at = TopK<largest={largest}>(x, k)", {"x": [2, "n"]}, "y, at", k=ints(20))
    feeds = [{"x": normal(2, n).round(1)} for n in (20, 259, 700)]
    launches = launches_of(saved(file, feeds, {"n": (20, 5000)}))
    assert len({launch.outputs for launch in launches}) < 12


def test_a_loop_around_a_loop_is_written_out_for_each_count(saved):
    body = """s = Shape(x); n = Gather(s, zero); y = Loop(n, yes) <body = g (int64 i, bool on)
        => (more, z) { more = Identity(on) row = Gather(x, i) z = Loop(, yes, row) <body = h
        (int64 j, bool inner, float[4] v) => (big, w) { w = Mul(v, half)
        top = ReduceMax<keepdims=0>(w) big = Greater(top, half) }> }>"""
    saved(file_of(body), [{"x": 4 * normal(n, 4)} for n in (1, 2)], {"n": (1, 2)})


def test_dropout_draws_anew_in_each_step_of_a_loop():
    body = """y = Loop(steps, yes) <body = g (int64 i, bool on) => (more, z) {
        more = Identity(on) z = Dropout(x, ratio, yes) }>"""
    file = file_of(body, {"x": [100]}, steps=np.int64(40), ratio=np.float32(0.2))
    torch.manual_seed(0)
    y = al.compile(file, device="cpu")(np.ones(100, np.float32))
    assert set(y.flat) == {0, 1.25}
    assert abs(y.mean() - 1) < 0.03
    assert len(np.unique(y, axis=0)) == 40


def test_the_phase_of_a_bin_that_cancels_is_zero():
    body = """s = DFT<onesided=1>(x); re = Gather<axis=2>(s, zero); im = Gather<axis=2>(s, one)
        q = Div(im, re); y = Atan(q)"""
    x = np.float32([3, 1, 2, 4]).reshape(1, 4, 1)
    y = al.compile(file_of(body, {"x": x}), device="cpu")(x)
    np.testing.assert_allclose(y[0], np.angle(np.fft.rfft(x.ravel())), atol=1e-6)


def test_attention_whose_mask_zeroes_rows_is_one_kernel(saved):
    body = """t = Transpose(x); s = MatMul(x, t); b = Add(s, mask); p = Softmax(b)
        top = ReduceMax<axes=[1]>(mask); dead = Equal(top, low); w = Where(dead, nil, p)
        y = MatMul(w, x)"""
    file = file_of(body, ROWS | {"mask": ["n", "n"]}, low=np.float32(-np.inf))
    mask = np.where(np.tril(integers(0, 2, 6, 6), -1), 0, -np.inf).astype(np.float32)
    saved(file, [{"x": normal(6, 4), "mask": mask}], {"n": (5, 7)})
    labels = {call.label for call in program_of(file, shapes={"n": (5, 7)}).calls}
    assert all("Softmax" in label for label in labels if "MatMul" in label)
