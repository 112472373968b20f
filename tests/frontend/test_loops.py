"""Loops that are taken all at once, sequences that they build, and bounds that the graph gives."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.interpreter import Interpreter
from support.building import saved_and_right
from support.graphs import by_onnxruntime, integers, ints, model_of, normal
from support.modules import Function

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def saved_plan(tmp_path):
    """The plan of a model that was saved, loaded and found right on each of the inputs."""

    def check(file, feeds, shapes=None, device="cpu"):
        model = saved_and_right(tmp_path / "net.ansor", file, feeds, shapes, device, atol=1e-5)
        return model.executable.package.plan

    return check


def name_to_bound(file, shapes):
    with pytest.raises(al.Error, match=r"bound \w+ in shapes") as refusal:
        al.extract_tasks(file, shapes=shapes)
    return str(refusal.value).split("shapes: {'")[1].split("'")[0]


def traced(module, inputs, **axes):
    file, given = io.BytesIO(), tuple(map(torch.from_numpy, inputs.values()))
    options = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(module.eval(), given, file, dynamo=False, **options)
    return file.getvalue()


@pytest.mark.parametrize(("mode", "most"), [("sum", 16), ("mean", 1000), ("max", 16)])
def test_the_bags_of_an_embedding_share_their_kernels(saved_plan, mode, most):
    feeds = [
        {"i": integers(0, 10, count), "starts": ints(*starts)}
        for count, starts in ((6, [0, 2, 2]), (11, [0, 7, 8, 10]))
    ]
    file = traced(nn.EmbeddingBag(10, 4, mode=mode), feeds[0], i={0: "n"}, starts={0: "bags"})
    plan = saved_plan(file, feeds, {"n": (1, most), "bags": (1, 5)})
    assert not plan.size_rules.loops
    assert len(plan.size_rules.counts) == (most > 256)


def test_weighted_bags_share_their_kernels(saved_plan):
    feed = {"i": integers(0, 10, 6), "starts": ints(0, 2, 2), "weights": normal(6)}
    axes = {"i": {0: "n"}, "starts": {0: "bags"}, "weights": {0: "n"}}
    file = traced(nn.EmbeddingBag(10, 4, mode="sum"), feed, **axes)
    assert not saved_plan(file, [feed], {"n": (1, 16), "bags": (1, 50)}).size_rules.has_phases


def test_an_index_outside_a_bags_table_fails_the_run():
    inputs = {"i": ints(1, 2, 3), "starts": ints(0, 2)}
    model = al.compile(traced(nn.EmbeddingBag(4, 2), inputs), device="cpu")
    with pytest.raises(al.Error, match="outside its table"):
        model.run(inputs | {"i": ints(1, 2, 4)})


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "include_last_offset": True},
        {"mode": "mean", "padding_idx": 3},
        {"mode": "max"},
    ],
)
def test_an_embedding_bag_of_a_module_keeps_its_meaning(options):
    module = nn.EmbeddingBag(5, 3, **options).eval()
    inputs = torch.tensor([4, 3, 0, 3, 1, 2]), torch.tensor([0, 3, 3, 4, 6])
    model = al.compile(module, inputs=inputs, device="cpu")
    torch.testing.assert_close(model(*inputs), module(*inputs))


def test_durations_repeat_the_frames_of_a_sequence_of_free_length(saved_plan):
    feeds = [{"x": normal(1, len(d), 3), "d": ints(*d)} for d in ([2, 0, 3], [1, 4, 1, 1, 2])]
    module = Function(lambda x, d: torch.repeat_interleave(x, d, 1))
    file = traced(module, feeds[0], x={1: "n"}, d={0: "n"})
    shapes = {"n": (2, 8), name_to_bound(file, {"n": (2, 8)}): (0, 9)}
    saved_plan(file, feeds, shapes)
    model = al.compile(file, shapes=shapes, device="cpu")
    for durations, cause in ([5, 5, 0], "outside its range"), ([1, -2, 2], "outside its table"):
        with pytest.raises(al.Error, match=cause):
            model.run(feeds[0] | {"d": ints(*durations)})


def test_a_size_that_the_graph_bounds_needs_no_range(saved_plan):
    body = """s = Sigmoid(x); d = Mul(s, three); c = Ceil(d); t = ReduceSum<keepdims=0>(c)
        total = Cast<to=7>(t); y = Range(zero, total, one)"""
    file = model_of(body, {"x": ["n"]}, weights={"three": np.float32(3), "zero": 0, "one": 1})
    feeds = [{"x": normal(4)}, {"x": np.full(6, 99, np.float32)}]
    ((symbol, _),) = saved_plan(file, feeds, {"n": (1, 6)}).size_rules.counts
    assert symbol.high == 18


WEIGHTS = {"w": normal(4, 4) / 2, "u": normal(4, 4, seed=1), "h": normal(2, 4), "one": 1, "zero": 0}
STEP = "a = MatMul(p, w); b = MatMul(row, u); c = Add(a, b); q = Tanh(c); out = Neg(q)"


@pytest.mark.parametrize("length", [40, "n"])
def test_a_scan_that_carries_a_state_is_one_launch(saved_plan, length, device):
    body = f"""last, y = Scan(h, x) <num_scan_inputs=1, scan_input_directions=[1],
        body = g (p, row) => (q, out) {{ {STEP} }}>"""
    file, is_free = model_of(body, {"x": [length, 2, 4]}, "last, y", WEIGHTS), length == "n"
    feeds = [{"x": normal(n, 2, 4)} for n in ((1, 5) if is_free else (length,))]
    plan = saved_plan(file, feeds, {"n": (1, 100)} if is_free else None, device)
    assert not plan.size_rules.has_phases
    assert sum(bool(launch.definition.earlier) for launch in plan.launches) == 1


def test_a_while_loop_with_a_counter_needs_no_wait(saved_plan):
    body = f"""size = Shape<end=1>(x); n = Squeeze(size); going = Less(one, n)
        none = SequenceEmpty()
        t, end, last, list = Loop("", going, one, n, h, none) <body = g (int64 i, bool on,
        int64 k, int64 m, float[2, 4] p, seq(float[2, 4]) s) => (more, k2, m2, q, s2) {{
            half = Div(k, two); row = Gather(x, half); {STEP}; s2 = SequenceInsert(s, out)
            k2 = Add(k, one); m2 = Identity(m); more = Less(k2, m) }}>
        y = ConcatFromSequence<axis=1>(list)"""
    file = model_of(body, {"x": ["n", 2, 4]}, "t, last, y", WEIGHTS | {"two": 2})
    plan = saved_plan(file, [{"x": normal(n, 2, 4)} for n in (2, 7)], {"n": (2, 10)})
    assert not plan.size_rules.has_phases


def test_a_loop_that_data_end_can_branch_and_add_to_a_sequence(saved_plan):
    body = """none = SequenceEmpty(); last, list = Loop(most, yes, x, none) <body = g (int64 i,
        bool on, float[3] v, seq(float[3]) s) => (more, w, s2) {
            total = ReduceSum<keepdims=0>(v); up = Greater(total, limit)
            w = If(up) <then_branch = a () => (t) { t = Mul(v, half) },
                else_branch = b () => (e) { e = Neg(v) }>
            s2 = SequenceInsert(s, w); more = Identity(up) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(list)"""
    weights = {"most": 9, "yes": True, "limit": np.float32(1), "half": np.float32(0.5)}
    file = model_of(body, {"x": [3]}, "last, y", weights)
    plan = saved_plan(file, [{"x": np.float32([1, 2, n])} for n in (-3, 4, 900)])
    assert plan.size_rules.loops


def test_a_dimension_with_a_range_is_cut_into_a_sequence(saved_plan):
    body = """s = SplitToSequence<axis=1>(x, three); last = SequenceAt(s, back)
        count = SequenceLength(s); y = ConcatFromSequence<axis=1>(s)"""
    file = model_of(body, {"x": [2, "n"]}, "last, count, y", {"three": 3, "back": -1})
    saved_plan(file, [{"x": normal(2, n)} for n in (1, 6, 8)], {"n": (1, 9)})


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_resize_keeps_the_aspect_of_an_image_of_any_size(saved_plan, policy):
    body = f'y = Resize<mode="linear", axes=[2, 3], keep_aspect_ratio_policy="{policy}">(x,,, to)'
    file = model_of(body, {"x": [1, 1, "h", "w"]}, weights={"to": ints(7, 8)}, opset=18)
    feeds = [{"x": normal(1, 1, *size)} for size in ((5, 12), (11, 4))]
    saved_plan(file, feeds, {"h": (4, 12), "w": (4, 12)})


def test_many_selections_are_joined_under_one_size(saved_plan):
    picks = (f"m{n} = Greater(x, t{n}); k{n} = Compress(x, m{n})" for n in range(18))
    body = f"{'; '.join(picks)}; y = Concat<axis=0>({', '.join(f'k{n}' for n in range(18))})"
    file = model_of(body, {"x": [6]}, weights={f"t{n}": np.float32(n / 8 - 1) for n in range(18)})
    plan = saved_plan(file, [{"x": normal(6)}, {"x": np.full(6, -9, np.float32)}])
    assert plan.buffers[plan.outputs["y"]].shape == (plan.size_rules.counts[-1][0].index,)


def test_a_branch_that_a_step_does_not_take_may_look_outside_its_table(saved_plan):
    body = """size = Shape<end=1>(x); n = Squeeze(size)
        y = Loop(n, yes) <body = g (int64 i, bool on) => (more, out) {
            more = Identity(on); next = Add(i, one); has_next = Less(next, n)
            out = If(has_next) <then_branch = a () => (t) { t = Gather(x, next) },
                else_branch = b () => (e) { e = Gather(x, zero) }> }>"""
    file = model_of(body, {"x": ["n", 2]}, weights={"yes": True, "one": 1, "zero": 0})
    plan = saved_plan(file, [{"x": normal(n, 2)} for n in (1, 4)], {"n": (1, 5)})
    assert not plan.size_rules.has_phases


class Greedy(nn.Module):
    """Attends to all its tokens, and adds the likeliest until that is 0."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(6, 4), nn.Parameter(torch.randn(16, 4))
        self.head = nn.Linear(4, 6)

    def forward(self, tokens):
        total, step = torch.zeros(6), 0
        while step < 6 and bool(tokens[-1] != 0):
            x = self.words(tokens) + self.places[: tokens.size(0)]
            logits = self.head(((x @ x.t()).softmax(-1) @ x).mean(0) + x[-1])
            tokens = torch.cat([tokens, logits.argmax(0, keepdim=True)])
            total, step = total + logits, step + 1
        return tokens, total


def test_the_tokens_of_a_greedy_decoder_grow_inside_one_plan(saved_plan):
    torch.manual_seed(0)
    feeds = [{"tokens": ints(*x)} for x in ([3, 1], [2, 0], [5, 4, 2], [1, 2])]
    file = traced(torch.jit.script(Greedy()), feeds[0], tokens={0: "n"})
    assert len({len(next(iter(by_onnxruntime(file, x).values()))) for x in feeds}) > 2
    name = name_to_bound(file, {"n": (2, 4)})
    assert saved_plan(file, feeds, {"n": (2, 4), name: (0, 6)}).size_rules.loops
    model = al.compile(file, shapes={"n": (2, 4), name: (0, 1)}, device="cpu")
    with pytest.raises(al.Error, match="outside its range of 0 to 1"):
        list(map(model.run, feeds))


def appending(piece, first, axis=0):
    """Each step makes a `piece` of its `row` of x and its `size`, and appends that to `first`."""
    body = f"""count = Shape<end=1>(x); n = Squeeze(count)
        y = Loop(n, yes, first) <body = g (int64 i, bool on, float[] so_far) => (go, more) {{
            row = Gather(x, i); size = Gather(sizes, i); end = Slice(size, zero, one); {piece}
            more = Concat<axis={axis}>(so_far, piece); go = Identity(on) }}>"""
    weights = {"yes": np.array(True), "first": normal(*first), "zero": ints(0), "one": ints(1)}
    weights |= {"flat": ints(-1), "many": ints(60), "corner": ints(0, 0), "twos": ints(2, 2)}
    file = model_of(body, {"x": ["n", 16, 9], "sizes": integers(2, 9, 1, 2)}, "y", weights, 19)
    file.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    return file


def resized(options):
    return f"""sides = Min(size, many); whole = Resize<{options}>(row, "", "", sides)
        part = Slice(whole, corner, twos); piece = Unsqueeze(part, zero)"""


CUT = "cut = Slice(row, zero, end, one)"
APPENDED = {
    "rows": ("piece = Relu(row)", (3, 9)),
    "columns": ("piece = Relu(row)", (16, 0), -1),
    "ragged": (f"{CUT}; piece = Relu(cut)", (16, 1), 1),
    "flattened": (
        f"{CUT}; v = Reshape(cut, flat); s = Slice(v, zero, many); piece = ReduceSum(s)",
        (0,),
    ),
    "nearest": (resized('mode="nearest"'), (0, 2, 2)),
    "cubic": (resized('mode="cubic", exclude_outside=1'), (0, 2, 2)),
}


@pytest.mark.parametrize("name", APPENDED)
def test_a_state_that_steps_only_append_to_needs_no_loop(saved_plan, name):
    feeds = [{"x": normal(n, 16, 9), "sizes": integers(2, 12, n, 2)} for n in (5, 0, 1)]
    assert not saved_plan(appending(*APPENDED[name]), feeds, {"n": (0, 5)}).size_rules.loops


@pytest.mark.parametrize(
    ("piece", "first"),
    [
        ("piece = ReduceSum(so_far, zero)", (2, 9)),
        ("whole = ConstantOfShape(size); c = Cos(whole); piece = ReduceSum(c)", (0, 1)),
        (resized('mode="linear", antialias=1'), (0, 2, 2)),
    ],
    ids=["reads its state", "reduces without a bound", "antialiases"],
)
def test_other_loops_that_append_are_still_right(piece, first):
    file, inputs = appending(piece, first), {"x": normal(3, 16, 9), "sizes": integers(2, 12, 3, 2)}
    got = al.compile(file, shapes={"n": 3}, device="cpu").run(inputs)["y"]
    np.testing.assert_allclose(got, by_onnxruntime(file, inputs)["y"], 1e-4, 1e-5, strict=True)


def test_a_piece_that_does_not_fit_its_state_fails_the_run():
    model = al.compile(
        appending(f"{CUT}; piece = Relu(cut)", (1, 4)), shapes={"n": 2}, device="cpu"
    )
    assert model(normal(2, 16, 9), np.full((2, 2), 4)).shape == (33, 4)
    with pytest.raises(al.Error, match="Loop"):
        model(normal(2, 16, 9), np.int64([[4, 4], [5, 5]]))


@pytest.mark.parametrize("last", [0, 1])
def test_an_extreme_of_a_ragged_row_keeps_its_ties(saved_plan, last):
    pick = f"at = ArgMin<axis=1, select_last_index={last}>(cut); piece = Cast<to=1>(at)"
    feed = {"x": normal(5, 16, 9).round(), "sizes": integers(1, 12, 5, 2)}
    plan = saved_plan(appending(f"{CUT}; {pick}", (0, 1)), [feed], {"n": (0, 5)})
    assert not plan.size_rules.loops


def test_keypoint_r_cnn_finds_all_its_keypoints_at_once(saved_plan, device):
    def detections(count):
        boxes = np.sort(abs(normal(count, 2, 2)), 1).reshape(count, 4) * 6
        return {"maps": normal(count, 2, 3, 3), "boxes": boxes}

    find = Function(lambda maps, boxes: heatmaps_to_keypoints(maps, boxes.clamp(0, 12)))
    feeds = list(map(detections, (3, 0, 9)))
    file = traced(find, feeds[0], maps={0: "n"}, boxes={0: "n"})
    plan = saved_plan(file, feeds, {"n": (0, 9)}, device)
    assert not plan.size_rules.has_phases
    for launch in (x for x in plan.launches if "bitcast" in x.spec.source):
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None


def test_mask_r_cnn_pastes_all_its_masks_at_once(saved_plan, device):
    def detections(count, height, width):
        corners = np.sort(np.random.default_rng(count).random((count, 2, 2)), 1) * [width, height]
        boxes = np.float32(corners).reshape(count, 4)
        return {"masks": normal(count, 1, 4, 4), "boxes": boxes, "image": normal(height, width)}

    paste = Function(lambda m, b, x: paste_masks_in_image(m, b, torch._shape_as_tensor(x)))
    feeds = [detections(*sizes) for sizes in ((3, 20, 30), (0, 8, 8), (1, 40, 9), (6, 13, 40))]
    file = traced(paste, feeds[0], masks={0: "n"}, boxes={0: "n"}, image={0: "h", 1: "w"})
    plan = saved_plan(file, feeds, {"n": (0, 6), "h": (8, 40), "w": (8, 40)}, device)
    assert not plan.size_rules.has_phases
    for launch in plan.launches:
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: (x > 0).sum() + 1].mean(),
        lambda x: (x[: (x > 0).sum()].sum(), (x > 0).sum()),
        lambda x: (lambda y: y[: (y > 1).sum()].sum())(x[: (x > 0).sum()]),
    ],
    ids=["mean", "beside its count", "cut twice"],
)
def test_a_size_shares_no_launch_with_what_needs_it(saved_plan, function):
    feeds = [{"x": x} for x in (normal(5) + 1, -abs(normal(1)), abs(normal(9)) + 2)]
    saved_plan(traced(Function(function), feeds[0], x={0: "n"}), feeds, {"n": (1, 9)})


@pytest.mark.parametrize(
    "after", [lambda y: nn.functional.pad(y, (0, 0, 1, 2)), lambda y: y.sum(0)], ids=["pad", "sum"]
)
def test_an_empty_lookup_of_at_most_one_row_has_no_bad_index(saved_plan, after):
    def function(x):
        first = x[x[:, 0] > 0][:1]
        return after(first[first[:, 3].argsort()])

    feeds = [{"x": abs(normal(5, 4))}, {"x": -abs(normal(3, 4))}]
    saved_plan(traced(Function(function), feeds[0], x={0: "n"}), feeds, {"n": (1, 9)})


def test_noise_in_a_scan_is_refused_with_that_cause():
    body = "y = Scan<num_scan_inputs=1, body=g (float[4] v) => (o) { o = RandomNormalLike(v) }>(x)"
    with pytest.raises(al.Error, match="not supported inside a Scan"):
        al.extract_tasks(model_of(body, {"x": normal(3, 4)}))
