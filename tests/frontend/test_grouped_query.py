"""GroupQueryAttention, against onnxruntime."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.ir.index import Symbol, evaluate, highest, larger_of
from ansorlite.ir.structure import outermost_reductions, softmax_average
from support.graphs import agrees, by_onnxruntime, ints, launches_of, model_of, normal

ORDER = "q k v past_k past_v last total cos sin times bias sink"
TABLES = {"cos": normal(12, 8), "sin": normal(12, 8, seed=1)}
OUTPUTS = "y, keys, values"
#: How onnxruntime-genai gets the lengths from the mask.
FROM_MASK = """count = ReduceSum(mask, axes); less = Sub(count, one); last = Cast<to=6>(less)
    shape = Shape(mask); length = Gather(shape, one); total = Cast<to=6>(length);"""


def node(names, attributes=""):
    inputs = ", ".join(name if name in names else '""' for name in ORDER.split())
    attributes = f"num_heads=4, kv_num_heads=2{attributes and ', '}{attributes}"
    return f"{OUTPUTS} = com.microsoft.GroupQueryAttention<{attributes}>({inputs})"


def step(lengths, new, past, depth=16, packed=False, dtype=np.float32):
    """The inputs for rows that have these lengths with their new tokens."""
    batch, widths = len(lengths), {"q": 8} if packed else {"q": 4, "k": 2, "v": 2}
    shapes = {name: (batch, new, heads * depth) for name, heads in widths.items()}
    if past is not None:
        shapes |= dict.fromkeys(["past_k", "past_v"], (batch, 2, past, depth))
    given = {x: normal(*s, dtype=dtype, seed=n) for n, (x, s) in enumerate(shapes.items())}
    return given | {"last": np.int32(lengths) - 1}


def total_of(length):
    return {"total": np.array(length, np.int32)}


def flash_attentions(model):
    return {
        launch.definition
        for launch in launches_of(model)
        for total in outermost_reductions(*launch.definition.formulas)
        if softmax_average(total)
    }


def assert_same(got, expected):
    for name, wanted in expected.items():
        np.testing.assert_allclose(got[name], wanted, 2e-5, 2e-5, strict=True, err_msg=name)


HIDING = np.where(np.arange(5) == 1, -np.inf, normal(1, 4, 3, 5)).astype(np.float32)
CASES = {
    "a padded prompt": (step([3, 1], 3, None), 3, "do_rotary=1"),
    "an empty past": (step([4, 1], 4, 0), 4, "local_window_size=2, scale=0.4"),
    "a growing past": (step([4, 2], 1, 3, packed=True), 4, "do_rotary=1, softcap=1.5"),
    "a shared buffer": (step([2, 5], 1, 7, depth=32), 5, "do_rotary=1, rotary_interleaved=1"),
    "a prompt in a buffer": (
        step([3, 2], 3, 6, depth=32) | {"times": ints(5, 9, 2, 1, 1, 7).reshape(2, 3)},
        3,
        "do_rotary=1, smooth_softmax=1",
    ),
    "a second prompt": (
        step([5], 2, 3) | {"times": ints(9, 4)[None], "sink": normal(4)},
        5,
        "do_rotary=1, local_window_size=3",
    ),
    "a bias": (step([5], 3, 7) | {"bias": HIDING}, 5, "softcap=2.0"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_onnxruntime_and_is_flash_attention(case):
    given, total, attributes = CASES[case]
    weights = total_of(total) | (TABLES if "do_rotary" in attributes else {})
    model = agrees(node(given | weights, attributes), given, OUTPUTS, weights)
    assert len(flash_attentions(model)) == 1


def test_half_precision():
    given = step([4, 2], 1, 5, dtype=np.float16)
    weights = total_of(4) | {name: table.astype(np.float16) for name, table in TABLES.items()}
    agrees(node(given | weights, "do_rotary=1"), given, OUTPUTS, weights, tolerance=1e-2)


def test_queries_and_keys_are_normalized_before_they_are_turned():
    given, weights = step([4], 2, 2), total_of(4) | TABLES
    gains = {"q_gain": normal(16), "k_gain": normal(16, seed=1)}
    normed = dict(given)
    for name in "qk":
        x = given[name].reshape(1, 2, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * gains[f"{name}_gain"]
        normed[name] = x.reshape(1, 2, -1)
    plain = model_of(node(given | weights, "do_rotary=1"), given, OUTPUTS, weights)
    body = (
        node(given | weights, "do_rotary=1, qk_norm_epsilon=0.5")[:-1] + ', "", "", q_gain, k_gain)'
    )
    agrees(body, given, OUTPUTS, weights | gains, expected=by_onnxruntime(plain, normed))


@pytest.mark.parametrize(
    ("shapes", "buffers"),
    [
        ({"past": (0, 4), "mask": [2, "past + new"]}, [0]),
        ({"past": 6, "all": (1, 6)}, [6]),
        ({"past": (0, 6), "all": (1, 7)}, [0, 6]),
    ],
    ids=["growing", "shared", "either"],
)
def test_one_saved_plan_takes_a_prompt_and_then_tokens(shapes, buffers, tmp_path):
    declared = {"q": [2, "new", 128], "mask": np.ones((2, 1), np.int64)}
    declared |= dict.fromkeys(["past_k", "past_v"], (2, 2, "past", 16))
    weights = TABLES | {"axes": ints(1), "one": np.array(1)}
    body = FROM_MASK + node({*declared, *weights, "last", "total"}, "do_rotary=1")
    file = model_of(body, declared, OUTPUTS, weights)
    file.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "all"
    al.compile(file, shapes=shapes | {"new": (1, 3)}, device="cpu").save(tmp_path / "net.ansor")
    model = al.load(tmp_path / "net.ansor", device="cpu")
    assert flash_attentions(model)
    for buffer in buffers:
        keys = values = np.full((2, 2, buffer, 16), np.nan, np.float32)
        mask = ints(1, 1, 1, 1, 1, 0).reshape(2, 3)
        for seed, new in enumerate([3, 1, 1]):
            given = {"q": normal(2, new, 128, seed=seed), "mask": mask}
            given |= {"past_k": keys, "past_v": values}
            got = model.run(given)
            assert_same(got, by_onnxruntime(file, given))
            keys, values, mask = (
                got["keys"],
                got["values"],
                np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
            )


def test_lengths_and_positions_out_of_range_fail_the_run():
    good = step([4], 2, 5) | total_of(4) | {"times": ints(2, 3)[None]}
    file = model_of(node(good | TABLES, "do_rotary=1"), good, OUTPUTS, TABLES)
    model = al.compile(file, device="cpu")
    for bad in (
        {"last": np.int32([5])} | total_of(6),  # The buffer is full.
        {"last": np.int32([4])},
        {"last": np.int32([0])},
        {"last": np.int32([-1])} | total_of(2),
        {"times": ints(2, 12)[None]},
        {"times": ints(-1, 0)[None]},
    ):
        with pytest.raises(al.Error, match="GroupQueryAttention"):
            model.run(good | bad)
    assert_same(model.run(good), by_onnxruntime(file, good))


@pytest.mark.parametrize(
    ("attributes", "total", "cause"),
    [
        ('k_quant_type="PER_TENSOR"', 4, "a quantized cache"),
        ("sliding_window_cache=1, qk_output=1", 4, "qk_output or sliding_window_cache"),
        ("causal=0", 4, "causal=0"),
        ("do_rotary=1", 4, "needs cos_cache"),
        ("", 6, "a past of 3 and 1 new tokens do not make a total length of 6"),
    ],
)
def test_what_cannot_be_done_is_named(attributes, total, cause):
    given, weights = step([4], 1, 3), total_of(total)
    with pytest.raises(al.Error, match=cause):
        al.extract_tasks(model_of(node(given | weights, attributes), given, OUTPUTS, weights))


def test_the_larger_of_two_ranged_sizes_is_a_size():
    size = larger_of(Symbol("a", 0, 6).index, Symbol("b", 2, 9).index)
    assert highest(size) == 9
    for a, b in np.ndindex(7, 8):
        assert evaluate(size, {"a": a, "b": b + 2}) == max(a, b + 2)
