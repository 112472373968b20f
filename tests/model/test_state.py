"""State that sessions keep. The oracle is onnxruntime, with past and present passed by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli.main import app
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.state import State, StateDim, StatePair
from support.graphs import by_onnxruntime, ints, model_of, normal
from support.stand_ins import pretend_everything

DECODER = model_of(
    """key = MatMul(x, w); keys = Concat<axis=1>(cache, key); t = Transpose<perm=[0, 2, 1]>(keys)
    s = MatMul(x, t); p = Softmax(s); y = MatMul(p, keys)""",
    {"x": ["batch", "new", 8], "cache": ["batch", "past", 8]},
    "y, keys",
    {"w": normal(8, 8) / 3},
)
RANGES = {"batch": (1, 2), "new": (1, 4), "past": (0, 5)}
STEPS = [{"x": normal(2, count, 8, seed=n)} for n, count in enumerate([3, 1, 1])]


def follows_onnxruntime(session, file, steps, pairs, state):
    for step in steps:
        wanted = by_onnxruntime(file, step | state)
        state = {name: wanted.pop(output) for output, name in pairs.items()}
        got = session.run(step)
        assert list(got) == list(wanted)
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], 1e-4, 1e-5)
    for name, value in session.state.items():
        np.testing.assert_allclose(value.cpu(), state[name], 1e-4, 1e-5)


def decodes(session, steps=STEPS):
    empty = np.zeros((len(steps[0]["x"]), 0, 8), np.float32)
    follows_onnxruntime(session, DECODER, steps, {"keys": "cache"}, {"cache": empty})


@pytest.fixture(scope="module")
def decoder():
    return al.compile(DECODER, shapes=RANGES, state="auto", device="cpu")


def test_a_prompt_and_then_tokens_also_after_loading(device, tmp_path):
    model = al.compile(DECODER, shapes=RANGES, state="auto", device=device)
    assert (model.inputs, model.outputs) == (["x"], ["y"])
    decodes(model)
    model.save(tmp_path / "m.ansor")
    decodes(al.load(tmp_path / "m.ansor", device=device))
    model.reset()
    assert model.state["cache"].shape == (1, 0, 8)
    decodes(model, [{"x": step["x"][:1]} for step in STEPS])


def test_samples_need_no_state_and_tuning_keeps_the_pairs(monkeypatch):
    options = {"inputs": STEPS[0], "shapes": RANGES, "state": {"keys": "cache"}}
    assert al.extract_tasks(DECODER, **options)
    pretend_everything(monkeypatch)
    model = al.tune_network(DECODER, trials=0, device="cpu", **options)
    monkeypatch.undo()
    decodes(model)


def test_without_ranges_each_length_is_compiled():
    decodes(al.compile(DECODER, state="auto", device="cpu"), STEPS[:2])


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_a_partitioned_model_keeps_state_also_after_loading(tmp_path):
    file = model_of("y = Det(m); next_m = Add(m, x)", {"x": [2, 2], "m": [2, 2]}, "y, next_m")
    al.compile(file, state="auto", fallback="onnxruntime", device="cpu").save(tmp_path / "m")
    steps, start = [{"x": normal(2, 2, seed=n)} for n in range(3)], np.zeros((2, 2), np.float32)
    model = al.load(tmp_path / "m", device="cpu")
    follows_onnxruntime(model, file, steps, {"next_m": "m"}, {"m": start})


def test_sessions_do_not_disturb_one_another(decoder):
    others = [{"x": -step["x"][:1]} for step in STEPS]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(decodes, [decoder.session(), decoder.session()], [STEPS, others]))
    assert decoder.state["cache"].numel() == 0


def test_a_state_that_is_read_or_assigned_is_a_copy(decoder):
    first, second = decoder.session(), decoder.session()
    first.run(STEPS[0])
    saved = first.state
    second.state = {"cache": saved["cache"].numpy()}
    saved["cache"].zero_()
    np.testing.assert_array_equal(first(STEPS[1]["x"]), second(STEPS[1]["x"]))


@pytest.mark.parametrize(
    ("steps", "last", "message"),
    [
        ([STEPS[0], STEPS[0]], STEPS[1], "the state 'cache' is full: its dimension 1 is 6"),
        (STEPS[:1], {"x": normal(1, 1, 8)}, "is 1, but the state 'cache' has 2; reset"),
        (STEPS[:1], {"x": normal(2, 5, 8)}, "outside its range"),
        (STEPS[:1], STEPS[1] | {"cache": normal(2, 1, 8)}, r"the inputs are \['x'\]"),
    ],
)
def test_a_call_that_fails_leaves_the_state_as_it_was(decoder, steps, last, message):
    session = decoder.session()
    decodes(session, steps)
    before = session.state["cache"]
    with pytest.raises(al.Error, match=message):
        session.run(last)
    assert torch.equal(session.state["cache"], before)


def test_a_bad_index_leaves_the_state_as_it_was(device):
    inputs = {"i": ints(0), "total": [1]}
    file = model_of("y = Gather(t, i); new_total = Add(total, y)", inputs, "y, new_total", T)
    model = al.compile(file, state="auto", device=device)
    model(ints(1))
    with pytest.raises(al.Error, match="outside its table"):
        model(ints(3))
    assert model.state["total"].tolist() == [20]


def test_a_bad_index_that_shows_only_later_spoils_the_state():
    state = State([StatePair("y", "x", "float32", (StateDim(1),))], torch.device("cpu"))
    state.advance({"y": torch.ones(1)}, is_confirmed=False)
    with pytest.raises(IndexFault), state.step():
        raise IndexFault("in an earlier call")
    with pytest.raises(al.Error, match="reset it"):
        state.inputs_for({})
    state.reset()
    assert state.inputs_for({})["x"].tolist() == [0]


T = {"t": np.float32([10, 20, 30])}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, r"the state is \['cache'\]"),
        ({"cache": normal(2, 3, 7)}, r"is float32\[2, 3, 7\], so it cannot be the state 'cache'"),
        ({"cache": np.zeros((2, 3, 8))}, "is float64"),
    ],
)
def test_a_state_that_does_not_fit_is_not_assigned(decoder, state, message):
    with pytest.raises(al.Error, match=message):
        decoder.session().state = state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"cache": "keys"}}, "must map one of the outputs"),
        ({"state": {"keys": "cache", "y": "cache"}}, "one input to several outputs"),
        ({"state": True}, "state must be"),
        ({"state": "auto", "outputs": ["y"]}, "no output among"),
        ({"state": "auto", "shapes": RANGES | {"past": 3}}, "give it a range"),
        ({"state": "auto", "inputs": STEPS[0], "shapes": {}}, "give it a range"),
    ],
)
def test_pairs_that_do_not_match_are_refused_before_any_work(options, message):
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(DECODER, **{"shapes": RANGES} | options)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_a_recurrent_layer_starts_from_zeros(device):
    start = {"h0": zeros(1, 2, 4), "c0": zeros(1, 2, 4)}
    weights = {"w": normal(1, 16, 4), "r": normal(1, 16, 4, seed=1)}
    steps = [{"x": normal(2, 2, 4, seed=n)} for n in range(2)]
    body = 'y, h, c = LSTM<hidden_size=4>(x, w, r, "", "", h0, c0)'
    file = model_of(body, steps[0] | start, "y, h, c", weights)
    model = al.compile(file, state="auto", device=device)
    follows_onnxruntime(model, file, steps, {"h": "h0", "c": "c0"}, start)


def test_a_cache_of_fixed_size_is_updated():
    start = {"a": zeros(1, 4, 2)}
    steps = [{"x": normal(1, 1, 2, seed=n), "at": ints(n)} for n in range(3)]
    body = "b = TensorScatter(a, x, at); y = Neg(b)"
    file = model_of(body, steps[0] | start, "y, b", opset=24)
    follows_onnxruntime(
        al.compile(file, state="auto", device="cpu"), file, steps, {"b": "a"}, start
    )


def test_grouped_query_attention_grows_its_cache():
    body = """shape = Shape(mask); n = Gather(shape, one); total = Cast<to=6>(n)
        y, b, d = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, k, a, c, last, total)"""
    cache = [1, 1, "past", 16]
    inputs = {"q": [1, "new", 32], "k": [1, "new", 16], "mask": [1, "past + new"]}
    inputs |= {"last": np.int32([0]), "a": cache, "c": cache}
    file = model_of(body, inputs, "y, b, d", {"one": np.int64(1)})
    model = al.compile(file, shapes={"new": (1, 4), "past": (0, 8)}, state="auto", device="cpu")
    steps = [
        {"q": normal(1, new, 32), "k": normal(1, new, 16, seed=total), "mask": zeros(1, total)}
        | {"last": np.int32([total - 1])}
        for new, total in ((3, 3), (1, 4), (1, 5))
    ]
    start = dict.fromkeys("ac", zeros(1, 1, 0, 16))
    follows_onnxruntime(model, file, steps, {"b": "a", "d": "c"}, start)


@pytest.mark.parametrize(
    ("output", "name", "is_pair"),
    [
        ("present.0.key", "past_key_values.0.key", True),
        ("present_3", "past_3", True),
        ("hidden_next", "hidden", True),
        ("present.0.key", "past_key_values.1.key", False),
        ("output_ids", "input_ids", False),
        ("news", "s", False),
    ],
)
def test_names_pair_only_with_a_mark_of_time(output, name, is_pair):
    file = model_of("y = Tanh(x)", {"x": [2]})
    file.graph.input[0].name = file.graph.node[0].input[0] = name
    file.graph.output[0].name = file.graph.node[0].output[0] = output
    if is_pair:
        assert list(al.compile(file, state="auto", device="cpu").state) == [name]
    else:
        with pytest.raises(al.Error, match="name the pairs"):
            al.extract_tasks(file, state="auto")


@pytest.mark.parametrize("state", ["auto", "keys=cache"])
def test_the_command_line_saves_the_pairs(state, tmp_path):
    (tmp_path / "d.onnx").write_bytes(DECODER.SerializeToString())
    shapes = [f"--shape={name}={low}:{high}" for name, (low, high) in RANGES.items()]
    command = ["compile", str(tmp_path / "d.onnx"), "--state", state, "--device", "cpu", *shapes]
    result = CliRunner().invoke(app, [*command, "-o", str(tmp_path / "d.ansor")])
    assert result.exit_code == 0, result.output
    decodes(al.load(tmp_path / "d.ansor", device="cpu"))
