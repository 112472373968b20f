"""Loops in one saved plan whose steps have sizes that data decide."""

import io

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.interpreter import Interpreter
from support.building import saved_and_right
from support.graphs import ints, launches_of, model_of, normal

WEIGHTS = {
    "yes": np.array(True), "zero": np.int64(0), "half": np.float32(0.5), "none": normal(0),
    "front": ints(0), "second": ints(1), "far": ints(2**62), "most": np.int64(50),
    "two": ints(2),
}  # fmt: skip
FEEDS, RANGE = [{"x": 2 * normal(n)} for n in (1, 6, 12)], {"n": (1, 12)}


def file_of(body, outputs="y"):
    return model_of(body, {"x": ["n"]}, outputs, {k: x for k, x in WEIGHTS.items() if k in body})


@pytest.fixture
def saved(tmp_path, device):
    return lambda file: saved_and_right(tmp_path / "net.ansor", file, FEEDS, RANGE, device, 1e-5)


def test_a_greedy_suppression_shrinks_one_state_and_grows_another(saved, device):
    file = file_of(
        """rest, y = Loop(most, yes, x, none) <body = g (int64 i, bool on, float[?] left,
        float[?] kept) => (more, fewer, longer) { at = ArgMax(left) top = Gather(left, at)
        limit = Sub(top, half) apart = Less(left, limit) fewer = Compress(left, apart)
        longer = Concat<axis=0>(kept, top) n = Size(fewer) more = Greater(n, zero) }>"""
    )
    model = saved(file)
    for launch in launches_of(model) if device == "cpu" else ():
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None
    with pytest.raises(al.Error, match="outside its range of 0 to 2"):
        al.compile(file, shapes=RANGE | {"y": (0, 2)}, device="cpu").run(FEEDS[-1])


def test_only_some_steps_add_to_a_sequence(saved):
    body = """n = Size(x); first = SequenceConstruct(half)
        list = Loop(n, yes, first) <body = g (int64 i, bool on, seq(float) s) => (more, s2) {
            more = Identity(on) v = Gather(x, i) big = Greater(v, half)
            s2 = If(big) <then_branch = a () => (t) { t = SequenceInsert(s, v) },
                else_branch = b () => (e) { e = Identity(s) }> }>
        y = ConcatFromSequence<axis=0, new_axis=1>(list)"""
    saved(file_of(body))


POP = "head = Gather(v, zero) tail = Slice(v, second, far) OUT = Add(tail, head)"
DRAIN = """n = Size(x); k = Add(n, n); y = Loop(k, yes, x) <body = g (int64 i, bool on, float[?] v)
    => (more, w) { more = Identity(on) STEP }>"""


def test_what_a_step_demands_of_its_sizes_holds_only_where_it_is_taken(saved):
    guarded = f"""m = Size(v) some = Greater(m, zero) w = If(some) <then_branch = a () => (t) {{
        {POP.replace("OUT", "t")} }},
        else_branch = b () => (e) {{ e = Slice(x, front, second) }}>"""
    saved(file_of(DRAIN.replace("STEP", guarded)))
    file = file_of(DRAIN.replace("STEP", POP.replace("OUT", "w")))
    with pytest.raises(al.Error, match="outside its table"):
        al.compile(file, shapes=RANGE, device="cpu").run(FEEDS[1])


def test_a_state_that_doubles_is_refused():
    with pytest.raises(al.Error, match="grows by more in each step"):
        al.extract_tasks(file_of(DRAIN.replace("STEP", "w = Concat<axis=0>(v, v)")), shapes=RANGE)


def chunk_mask(x):
    n = x.size(0)
    y = torch.zeros(n, n)
    for i in range(n):
        y[i, max(i // 2 * 2 - 2, 0) : min(i // 2 * 2 + 2, n)] = 1.0
    return y @ x


def add_to_selected(x):
    y = torch.zeros_like(x)
    for i in range(x.size(0)):
        y[x[:, 0] >= x[i, 0]] += x[i]
    return y


def overlap_add(x):
    y = torch.zeros(2 * x.size(0) + 2)
    for i in range(x.size(0)):
        y[2 * i : 2 * i + 4] += x[i]
    return y


def sliding_cache(x):
    keys, total = torch.zeros(0, 4), torch.zeros(4)
    for i in range(x.size(0)):
        keys = torch.cat([keys, x[i : i + 1]])[-3:]
        total = total + keys.mean(0)
    return total


def chunked_scan(x):
    state, chunks = torch.zeros(4), []
    for i in range(0, x.size(0), 3):
        chunk = x[i : i + 3].cumsum(0) + state
        state = chunk[-1]
        chunks.append(chunk)
    return torch.cat(chunks)


def either_side_is_one(x):
    total = torch.zeros(4)
    for i in range(x.size(0)):
        a, b = x[: 1 + i % 2 * i], x[: 1 + (i + 1) % 2 * i]
        total = (total + torch.where(a > 0, b, x[i : i + 1]).cumsum(0).sum(0)).softmax(0)
    return total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("function", "most"),
    [
        (chunk_mask, 40), (add_to_selected, 40), (overlap_add, 5000), (sliding_cache, 5000),
        (chunked_scan, 40), (either_side_is_one, 40),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)  # fmt: skip
def test_a_scripted_loop_whose_slices_differ_between_steps(tmp_path, device, function, most):
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    script = torch.jit.script(function)
    torch.onnx.export(script, (torch.ones(3, 4),), file, dynamo=False, **options)
    feeds, path = [{"x": normal(n, 4)} for n in (1, 3, 8)], tmp_path / "net.ansor"
    model = saved_and_right(path, file.getvalue(), feeds, {"n": (1, most)}, device, 1e-5)
    assert model.executable.package.plan.size_rules.loops
    for launch in launches_of(model):
        assert len(launch.spec.source) < 100_000
        if device == "cpu" and most < 100:
            assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None


def test_sizes_that_do_not_broadcast_in_a_step_fail_the_run():
    step = "at = Unsqueeze(i, front) rest = Slice(x, at, far) w = Add(v, rest)"
    model = al.compile(file_of(DRAIN.replace("STEP", step)), shapes=RANGE, device="cpu")
    with pytest.raises(al.Error, match="Loop"):
        model.run(FEEDS[1])


def test_a_zero_that_data_give_to_a_reshape_copies_the_size(saved):
    step = """at = Unsqueeze(i, front) part = Slice(x, front, at) odd = Mod(at, two)
        end = Mul(at, odd) like = Slice(x, front, end) size = Shape(like)
        same = Reshape(part, size) sum = ReduceSum(same) w = Add(v, sum)"""
    saved(file_of(DRAIN.replace("STEP", step)))
